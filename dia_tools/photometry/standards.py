"""Photometric calibration of a frame on the stars of a catalog."""

from dataclasses import replace

import numpy as np

from dia_tools.align.catalog import register_catalog
from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.frame import Frame
from dia_tools.core.image import Image
from dia_tools.core.table import Table
from dia_tools.core.threads import parallel_map, split_batches
from dia_tools.numerics.fourier import convolve_stamps
from dia_tools.numerics.neighbors import find_close_pairs
from dia_tools.numerics.photometry import cut_signal_stamps, render_psf_stamps, sum_products
from dia_tools.numerics.robust import compute_clipped_moments, compute_median, compute_quantile
from dia_tools.numerics.sources import compute_local_level
from dia_tools.numerics.stamps import make_offsets, make_radii
from dia_tools.numerics.tiles import concatenate_parts
from dia_tools.photometry.zero_point import Calibration, fit_zero_point
from dia_tools.prepare.frame import prepare
from dia_tools.prepare.psf import measure_aperture

_BLEND_ERROR = 0.5  # fraction of the predicted blending
# With fewer stars an outlier could determine the color term, or the fit would lose most of them.
_MIN_COLOR_STARS, _MIN_COLOR_FRACTION, _MIN_COLOR_SNR = 10, 0.5, 10
_BATCH_PIXELS = 1_000_000
_APERTURE_RADIUS, _SKY_RADII = 2, (2.5, 3.5)  # FWHM
_SKY_SECTORS = 8  # of the annulus; their median ignores a neighbor
_BRIGHT_QUANTILE = 0.8  # of the S/N; the stars above it give a preliminary zero point
_CONTROL_COUNT, _CONTROL_DISTANCE = 120, 6  # the latter in FWHM from a star
_GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))  # its multiples cover all directions evenly


def calibrate(
    frame: Frame,
    catalog: Table,
    magnitude: Array,
    color: Array | None = None,
    default_color: Array | None = None,
) -> tuple[Frame, Calibration, Table]:
    """Return `frame` with its zero point and WCS, the fit, and the table of the catalog's stars.

    `catalog` has ra, dec or x, y. The frame records the aperture correction of its PSF, which a
    subtraction then reuses, so an error in the PSF's wings cancels in magnitudes.
    `default_color` replaces a `color` of None if enough of the measured stars have a value.
    """
    rows = np.argsort(magnitude, kind="stable")[: np.isfinite(magnitude).sum()]
    uncalibrated = replace(frame, meta=replace(frame.meta, psf_aperture=None))
    image, indices, points = register_catalog(prepare(uncalibrated), catalog.take(rows))
    rows, (x, y) = rows[indices], points.T
    flux, error, flags = measure_star_fluxes(image, x, y)
    expected = 10 ** (-0.4 * (magnitude[rows] - magnitude[rows[0]]))
    blend = predict_blending(image, points, points, expected) / expected
    is_bright = flux / error >= np.nanquantile(flux / error, _BRIGHT_QUANTILE)
    expected *= compute_median((flux / (expected * (1 + blend)))[is_bright])
    flux -= _measure_flux_bias(image, points, expected)
    flux, error = flux / (1 + blend), np.hypot(error, _BLEND_ERROR * blend * flux) / (1 + blend)
    valid_flux = np.where(flags & ~np.uint8(bits.COSMIC), np.nan, flux)
    if color is None and default_color is not None:
        has_color = np.isfinite(default_color[rows][valid_flux > _MIN_COLOR_SNR * error])
        if has_color.sum() >= max(_MIN_COLOR_STARS, _MIN_COLOR_FRACTION * len(has_color)):
            color = default_color
    colors = None if color is None else color[rows]
    calibration, residual, is_inlier = fit_zero_point(
        magnitude[rows], valid_flux, error, colors, points, image.shape, frame.meta.name
    )
    meta = replace(
        image.meta,
        zero_point=round(calibration.zero_point, 5),
        zero_point_error=calibration.error,
        zero_point_map=calibration.variation,
        psf_aperture=measure_aperture(image.psf, image.fwhm),
    )
    stars = {
        "image_id": np.full(len(rows), meta.image_id, object),
        "id": rows + 1.0,
        "x": x,
        "y": y,
        "flux": flux,
        "flux_err": error,
        "mag": meta.evaluate_zero_point(x, y, image.shape)[0]
        - 2.5 * np.log10(np.where(flux > 0, flux, np.nan)),
        "flags": flags.astype(float),
        "catalog_mag": magnitude[rows],
        "mag_residual": residual,
        "is_inlier": is_inlier,
    }
    return replace(frame, meta=meta), calibration, Table(stars, catalog.name)


def predict_blending(image: Image, points: Array, stars: Array, flux: Array) -> Array:
    """Return the PSF flux that `stars` of the given `flux` add at other `points`."""
    psf, radius = image.psf.terms[0], min(int(_SKY_RADII[0] * image.fwhm), image.psf.radius)
    overlap = convolve_stamps(psf, psf[::-1, ::-1], radius) / np.sum(psf**2)
    rows, neighbors, distance = find_close_pairs(points, stars, radius)
    dx, dy = np.rint(stars[neighbors] - points[rows]).astype(int).T + radius
    return np.bincount(
        rows, overlap[dy, dx].clip(0) * flux[neighbors] * (distance > 0), len(points)
    )


def _measure_flux_bias(image: Image, stars: Array, flux: Array) -> float:
    """Return the typical flux at control positions between the `stars`, where it should be 0.

    In a crowded field the annuli contain more light from neighbors than the typical aperture does.
    """
    angles = _GOLDEN_ANGLE * np.arange(_CONTROL_COUNT)
    points = np.resize(stars, (_CONTROL_COUNT, 2))
    points += _CONTROL_DISTANCE * image.fwhm * np.column_stack([np.cos(angles), np.sin(angles)])
    measured, error, flags = measure_star_fluxes(image, *points.T)
    blend = predict_blending(image, points, stars, flux)
    is_usable = (flags == 0) & (blend <= max(compute_median(blend), compute_median(error)))
    if not is_usable.any():
        return 0.0
    mean, sigma, count = compute_clipped_moments((measured - blend)[is_usable])
    # Shrinkage toward 0 keeps the noise of the mean out of sparse fields.
    return float(mean * max(1 - sigma**2 / max(count * mean**2, 1e-300), 0))


def measure_star_fluxes(image: Image, x: Array, y: Array) -> tuple[Array, ...]:
    """Return the total flux Σ (I - sky) P / Σ P², its error, and the mask bits within one FWHM.

    The sky is the median level of the sectors of an annulus, minus the PSF's own signal there.
    """
    radius, unit = min(int(_SKY_RADII[1] * image.fwhm) + 3, image.psf.radius), image.noise.median
    radii = make_radii(radius)
    annulus = np.flatnonzero((radii > radius * _SKY_RADII[0] / _SKY_RADII[1]).ravel())
    annulus = annulus[np.argsort(np.arctan2(*make_offsets(radius)).flat[annulus], kind="stable")]
    sectors = annulus[: len(annulus) // _SKY_SECTORS * _SKY_SECTORS].reshape(_SKY_SECTORS, -1)

    def measure_batch(rows: slice) -> tuple[Array, ...]:
        signal, variance, flags = cut_signal_stamps(image, x[rows], y[rows], radius, unit)
        model = render_psf_stamps(image.psf, x[rows], y[rows], radius)
        weights = model * (radii < _APERTURE_RADIUS * image.fwhm + 1)
        weights /= sum_products(weights, model)[:, None, None]
        flux, noise = sum_products(signal, weights), image.noise.at(x[rows], y[rows]) / unit
        residuals = np.where(flags & bits.NO_DATA, np.nan, signal - flux[:, None, None] * model)
        samples = residuals.reshape(len(flux), radii.size)[:, sectors] / noise[:, None, None]
        levels = compute_local_level(samples.reshape(-1, sectors.shape[1]))
        level = noise * np.nan_to_num(compute_quantile(levels.reshape(-1, _SKY_SECTORS)))
        return (
            unit * (flux - level * weights.sum(axis=(1, 2))),
            unit * np.sqrt(sum_products(variance, weights**2), dtype=float),
            np.bitwise_or.reduce(flags[:, radii <= image.fwhm], axis=1),
        )

    return concatenate_parts(
        parallel_map(measure_batch, split_batches(len(x), _BATCH_PIXELS // radii.size))
    )
