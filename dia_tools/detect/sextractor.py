"""SExtractor measurements (Bertin & Arnouts 1996) of each candidate, computed with sep.

sep is run on a strip of stamps instead of the frame. A strip is smaller than sep's pixel stack
(300,000) and a stamp is too small to deblend into 1,024 sub-objects, so neither limit is exceeded.
"""

import numpy as np
import sep

from dia_tools.core.arrays import Array
from dia_tools.detect.cutouts import Cutouts, flatten_stamps
from dia_tools.numerics.stamps import FWHM_PER_SIGMA, make_gaussian, make_offsets, resize_stamps

MAX_STRIP_PIXELS = 290_000
MARGIN = 4  # zero padding per stamp; exceeds the filter radius
MIN_AREA = 3
APERTURE = 2.0  # diameter of FLUX_APER, in FWHM
KRON_FACTOR, KRON_MIN_RADIUS, KRON_MAX_RADIUS = 2.5, 3.5, 6.0  # SExtractor's defaults
BLENDED, TRUNCATED, APERTURE_CUT = 2, 8, 16  # SExtractor's FLAGS bits

_MAX_RADIUS = 40
_FLUXES = ("flux_iso", "flux_aper", "flux_auto", "flux_max", "threshold")
_ERRORS = ("fluxerr_iso", "fluxerr_aper", "fluxerr_auto")
_MOMENTS = ("x2", "y2", "xy", "cxx", "cyy", "cxy", "a", "b")


def make_detection_filter(fwhm: float) -> tuple[Array, float]:
    """Return a Gaussian kernel of 3 to 7 pixels and the isophote in units of pixel noise.

    The isophote is twice the filtered noise, so that a 5σ point source is detected at any seeing.
    """
    kernel = make_gaussian(min(max(round(fwhm / 2), 1), 3), fwhm / FWHM_PER_SIGMA)
    return kernel, 2 * float(np.linalg.norm(kernel))


def measure_objects(cutouts: Cutouts) -> dict[str, Array]:
    """Return SExtractor columns, with positive fluxes; NaN for undetected candidates."""
    radius = min(cutouts.radius, _MAX_RADIUS)
    pixels, weight = (
        np.ascontiguousarray(resize_stamps(resize_stamps(stamps, radius), radius + MARGIN))
        for stamps in (cutouts.pixels, cutouts.weight)
    )
    size, center = pixels.shape[-1], radius + MARGIN
    variance = np.divide(1, weight * weight, np.zeros_like(weight), where=weight > 0)
    kernel, isophote = make_detection_filter(cutouts.fwhm)
    objects, labels = sep.extract(
        pixels.reshape(-1, size),
        isophote,
        minarea=MIN_AREA,
        filter_kernel=kernel,
        clean=False,  # cleaning could merge objects from different stamps
        segmentation_map=True,
    )
    labels = labels.reshape(pixels.shape)
    distance = np.where(labels > 0, np.hypot(*make_offsets(center)), np.inf)
    closest = flatten_stamps(distance).argmin(axis=1)
    detected = np.flatnonzero(flatten_stamps(distance).min(axis=1) <= max(cutouts.fwhm / 2, 1))
    label = flatten_stamps(labels)[detected, closest[detected]]
    matched = objects[label - 1]
    footprint = labels[detected] == label[:, None, None]

    x, y = matched["x"] - center, matched["y"] - center - detected * size
    dx, dy = make_offsets(center)
    radius_squared = (dx - x[:, None, None]) ** 2 + (dy - y[:, None, None]) ** 2
    max_radius = np.maximum(radius - np.maximum(np.abs(x), np.abs(y)), 1)
    strip, strip_variance = pixels.reshape(-1, size), variance.reshape(-1, size)
    values = _measure_apertures(strip, strip_variance, matched, max_radius, cutouts.fwhm)
    window = np.exp(-radius_squared / (2 * values.pop("window")[:, None, None] ** 2))
    window_sigma = np.sqrt((window**2 * variance[detected]).sum(axis=(1, 2)))
    extent = np.where(footprint, np.maximum(np.abs(dx), np.abs(dy)), 0).max(axis=(1, 2))
    values["object_flags"] += BLENDED * (matched["flag"] & sep.OBJ_MERGED > 0)
    values["object_flags"] += TRUNCATED * (extent >= radius)
    values |= {
        "flux_iso": matched["flux"],
        "fluxerr_iso": np.sqrt((variance[detected] * footprint).sum(axis=(1, 2))),
        "flux_max": matched["peak"],
        "threshold": np.full(len(matched), isophote),
        "isoarea_image": matched["tnpix"],
        "snr_win": (window * pixels[detected]).sum(axis=(1, 2)) / np.maximum(window_sigma, 1e-30),
        "fwhm_image": _measure_core_fwhm(pixels[detected] * footprint, radius_squared, isophote),
        "theta_image": np.degrees(matched["theta"]),
        "elongation": matched["a"] / matched["b"],
        "ellipticity": 1 - matched["b"] / matched["a"],
        **{f"{name}_image": matched[name] for name in _MOMENTS},
    }
    for name in (*_FLUXES, *_ERRORS):
        values[name] = values[name] * cutouts.noise[detected]
    origins = {
        "x": np.rint(cutouts.x[detected]),
        "y": np.rint(cutouts.y[detected]) - detected * size,
    }
    for axis, origin in origins.items():
        for suffix, field in (("", ""), ("min", "min"), ("max", "max"), ("peak", "cpeak")):
            values[f"{axis}{suffix}_image"] = matched[axis + field] + origin - center
    columns = {name: np.full(len(pixels), np.nan) for name in values}
    for name, column in columns.items():
        column[detected] = values[name]
    return columns


def _measure_apertures(
    strip: Array, variance: Array, objects: Array, max_radius: Array, fwhm: float
) -> dict[str, Array]:
    """Measure fixed and Kron apertures, limited to `max_radius`, the distance to the stamp edge."""
    x, y, a = objects["x"], objects["y"], objects["a"]
    ellipse = a, np.minimum(objects["b"], a), objects["theta"].clip(-np.pi / 2, np.pi / 2)
    fixed = sep.sum_circle(strip, x, y, np.minimum(APERTURE * fwhm / 2, max_radius), var=variance)
    kron, _ = sep.kron_radius(strip, x, y, *ellipse, np.minimum(KRON_MAX_RADIUS, max_radius / a))
    requested_scale = np.fmax(KRON_FACTOR * kron, KRON_MIN_RADIUS)
    scale = np.minimum(requested_scale, max_radius / a)
    auto = sep.sum_ellipse(strip, x, y, *ellipse, scale, var=variance, subpix=1)
    half_light_radius, _ = sep.flux_radius(strip, x, y, scale * a, 0.5, normflux=auto[0], subpix=1)
    return {
        "flux_aper": fixed[0],
        "fluxerr_aper": fixed[1],
        "flux_auto": auto[0],
        "fluxerr_auto": auto[1],
        "object_flags": APERTURE_CUT * (scale < requested_scale),
        "window": np.fmax(2 * half_light_radius / FWHM_PER_SIGMA, 0.5),
    }


def _measure_core_fwhm(pixels: Array, radius_squared: Array, isophote: float) -> Array:
    """Return the FWHM of a Gaussian fitted to the pixels above 20% of the peak.

    The fit is linear in ln(value) against r², weighted by value². sep provides no FWHM, and
    isophotal moments depend on brightness.
    """
    peak = pixels.max(axis=(1, 2), keepdims=True, initial=isophote)
    is_core = pixels > np.maximum(peak / 5, isophote)
    relative = np.where(is_core, pixels / peak, 1)
    weight = relative**2 * is_core
    total = np.maximum(weight.sum(axis=(1, 2), keepdims=True), 1e-30)
    centered = radius_squared - (weight * radius_squared).sum(axis=(1, 2), keepdims=True) / total
    covariance = (weight * centered * np.log(relative)).sum(axis=(1, 2))
    variance = (weight * centered**2).sum(axis=(1, 2))
    is_decreasing = (covariance < 0) & (variance > 1e-9)
    return np.sqrt(
        np.divide(
            -4 * np.log(2) * variance,
            covariance,
            np.full(len(variance), np.nan),
            where=is_decreasing,
        )
    )
