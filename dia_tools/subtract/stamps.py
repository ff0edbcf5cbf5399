"""Selection of stars and extraction of stamps for the kernel fit."""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array, Shape
from dia_tools.core.errors import DataError
from dia_tools.core.image import Image
from dia_tools.numerics.neighbors import select_separated
from dia_tools.numerics.photometry import cut_signal_stamps, render_psf_stamps, sum_products
from dia_tools.numerics.robust import compute_mad_sigma
from dia_tools.numerics.smooth_field import fit_smooth_field
from dia_tools.numerics.stamps import (
    FWHM_PER_SIGMA,
    cut_stamps,
    make_radii,
    measure_core_fwhm,
    resize_stamps,
    smooth_stamps,
)

MIN_KERNEL_RADIUS, MAX_KERNEL_RADIUS = 10, 24  # pixels
MAX_FWHM_RATIO = 1.08  # source / target FWHM above which matching is a deconvolution
_WING_EXTENT = 2.3  # core FWHM beyond the half maximum at which a PSF is negligible
_HALO_FRACTION = 0.025  # of the flux by which two PSFs may differ outside the kernel
_STAMP_COUNT_RANGE, _MAX_CANDIDATES = (50, 160), 1500
_MAX_PIXEL_PRODUCTS = 2e8  # stamps × stamp pixels × kernel pixels, which sets the fit's cost
_MIN_STATIC_FRACTION = 0.2  # of the sources above _BRIGHT_SNR, that must nearly cancel
_BRIGHT_SNR, _MIN_STARS = 20.0, 10
_INITIAL_RATIO_ERROR = 0.02  # of the flux ratio from the measured PSFs
_WINDOW_SIGMA, _WINDOW_LEVEL = 0.6, 8  # FWHM of smoothing; sky σ at which the weight reaches 1
_MIN_WINDOW = 0.15  # sky pixels must still constrain the wings, which hold much of the sum
_CHANGE_THRESHOLD, _MIN_CHANGE_FRACTION = 4.5, 0.15  # σ; of the static structure around it
_BACKGROUND_WIDTH = 2.5  # times the σ of a point source
_MIN_REMAINING_FRACTION = 0.3  # of a change, in the residual of a fit that includes it
_MAX_COINCIDENT_CHANGES = 2  # stamps that may have a change at one offset from their stars
MAX_RESIDUAL_FRACTION = 0.2  # of a typical star, above which a subtraction has failed
_CORRELATED_NOISE_LIMIT = 0.4  # residual σ / target σ; at least 1 for independent frames


@dataclass(frozen=True)
class Stamps:
    """Sky-subtracted stamps with `target` ≈ kernel ⊗ `source`, in units of target sky noise."""

    target: Array  # (n, size, size)
    source: Array  # padded by the kernel radius and multiplied by `scales`
    weight: Array  # like `target`: inverse variance of the residual, 0 where unusable
    window: Array  # like `target`: a further weight of at most 1
    psf: Array  # like `target`: a point source at each star
    source_variance: Array  # (n,) sky variance of `source`
    x: Array
    y: Array
    scales: Array  # (n,) initial estimate of target units per source unit
    scale_error: float  # relative error of their mean
    shape: Shape
    target_fwhm: float
    source_fwhm: float
    names: str  # of the two frames, for messages

    @property
    def radius(self) -> int:
        return int(self.target.shape[-1]) // 2

    @property
    def is_deconvolution(self) -> bool:
        return self.source_fwhm > MAX_FWHM_RATIO * self.target_fwhm

    @property
    def kernel_radius(self) -> int:
        return int(self.source.shape[-1]) // 2 - self.radius


def measure_kernel_extent(first: Image, second: Image) -> float:
    """Return the radius in pixels that covers both PSFs and any halo that only one of them has."""
    radius = max(first.psf.radius, second.psf.radius)
    psfs = [resize_stamps(image.psf.terms[0], radius) for image in (first, second)]
    radii = make_radii(radius)
    extent = max(radii[p > p.max() / 2].max() + _WING_EXTENT * measure_core_fwhm(p) for p in psfs)
    ring_sums = np.bincount(np.rint(radii).astype(int).ravel(), (psfs[0] - psfs[1]).ravel())
    outer_difference = np.abs(np.cumsum(ring_sums[::-1]))[::-1]
    return float(max(extent, np.flatnonzero(outer_difference > _HALO_FRACTION).max(initial=0) + 2))


def choose_kernel_radius(first: Image, second: Image) -> int:
    extent = math.ceil(measure_kernel_extent(first, second))
    return min(max(extent, MIN_KERNEL_RADIUS), MAX_KERNEL_RADIUS)


def choose_stars(target: Image, source: Image, points: Array, kernel_radius: int) -> Array:
    """Return the brightest unsaturated `points`, separated and distributed over the frame."""
    x, y = points.T
    is_usable = np.ones(len(points), bool)
    for image in (target, source):
        flags = cut_stamps(image.mask, x, y, int(image.fwhm) + 1, bits.NO_DATA)
        is_usable &= ~(flags & (bits.SATURATED | bits.NO_DATA)).any(axis=(1, 2))
    points = points[is_usable][:_MAX_CANDIDATES]
    points = points[select_separated(points, kernel_radius)]
    max_count = int(
        np.clip(_MAX_PIXEL_PRODUCTS / (2 * kernel_radius + 1) ** 4, *_STAMP_COUNT_RANGE)
    )
    cell = (points / target.shape[::-1] * 4).astype(int) @ [1, 4]
    rank_in_cell = np.count_nonzero(np.tril(cell[:, None] == cell, -1), axis=1)
    # Select half by brightness and half for uniform coverage of a 4 × 4 grid.
    rank_in_cell[: max_count // 2] = 0
    return points[np.sort(np.argsort(rank_in_cell, kind="stable")[:max_count])]


def cut_fit_stamps(
    target: Image, source: Image, stars: Array, kernel_radius: int, radius: int | None
) -> Stamps:
    """Return stamps of `radius` (None: automatic) at the bright, static `stars`."""
    names = f"{target.meta.name} and {source.meta.name}"
    x, y, scales, scale_error = _select_static_sources(target, source, stars, names)
    # With few stars, wider stamps are needed to separate kernel wings from the background.
    radius = radius or round(kernel_radius * np.clip(np.sqrt(20 / len(x)), 1, 1.7))
    unit, scale = target.noise.median, float(np.median(scales))
    signal, variance, flags = cut_signal_stamps(target, x, y, radius, unit)
    source_signal, source_variance, source_flags = cut_signal_stamps(
        source, x, y, radius + kernel_radius, unit / scale
    )
    source_signal *= (scales / scale).astype(np.float32)[:, None, None]
    is_usable = (make_radii(radius) <= radius + 0.5) & (flags == 0)
    # Weights that follow the noise of their own pixel would bias the fit at low counts.
    smoothing_size = 3 if target.effective_gain * unit > 3 else 7
    variance = _blur_stamps(variance, smoothing_size) + resize_stamps(
        _blur_stamps(source_variance, smoothing_size), radius
    )
    for mask_bits, distance in (
        (bits.SATURATED | bits.NO_DATA, int(0.8 * kernel_radius)),
        (bits.INTERPOLATED, 1),
    ):
        is_flagged = (source_flags & mask_bits).reshape(-1, source_flags.shape[-1])
        dilated = cv2.dilate(is_flagged, np.ones((2 * distance + 1,) * 2, np.uint8))
        is_usable &= resize_stamps(dilated.reshape(source_flags.shape), radius) == 0
    sky_variance = (source.noise.at(x, y) * scales / unit) ** 2
    window = _make_window(source_signal, np.sqrt(sky_variance), target.fwhm)
    residuals = (signal - resize_stamps(source_signal, radius))[is_usable][::7]
    if compute_mad_sigma(residuals) < _CORRELATED_NOISE_LIMIT and smoothing_size == 3:
        sky_variance *= 0  # copies of one exposure: identical noise causes no bias
    return Stamps(
        signal,
        source_signal,
        is_usable / variance,
        resize_stamps(window, radius),
        render_psf_stamps(target.psf, x, y, radius),
        sky_variance,
        x,
        y,
        scales,
        scale_error,
        target.shape,
        target.fwhm,
        source.fwhm,
        names,
    )


def find_changed_pixels(stamps: Stamps, prediction: Array, held_out: Array) -> Array:
    """Return a mask of the pixels of `stamps` near a source that differs from `prediction`.

    Such a source imprints itself on the kernel, and so lowers its own flux. It is complete in the
    residual of the `held_out` prediction, whose own errors vanish from that of the fit.
    """
    sigma = min(stamps.target_fwhm, stamps.source_fwhm) / FWHM_PER_SIGMA
    is_usable = (stamps.weight > 0) & np.isfinite(prediction)

    def smooth(planes: Array, width: float) -> Array:
        """Return the Gaussian-weighted mean of the usable pixels around each pixel."""
        values = np.where(is_usable, planes, 0).astype(np.float32)
        return smooth_stamps(values, width) / (
            smooth_stamps(is_usable.astype(np.float32), width) + 1e-3
        )

    # The band-pass filter selects point sources, whatever the level of their host.
    fit_residuals, residuals, static = (
        smooth(planes, sigma) - smooth(planes, _BACKGROUND_WIDTH * sigma)
        for planes in (stamps.target - prediction, stamps.target - held_out, prediction)
    )
    is_change = residuals**2 * stamps.weight * (4 * np.pi * sigma**2) > _CHANGE_THRESHOLD**2
    is_change &= fit_residuals * residuals > _MIN_REMAINING_FRACTION * residuals**2
    structure = np.minimum(smooth_stamps(np.abs(static), sigma), smooth(prediction, sigma))
    is_change &= np.abs(residuals) > _MIN_CHANGE_FRACTION * structure
    # A residual that several stars share is an error of the prediction.
    is_change &= is_change.sum(axis=0) <= max(_MAX_COINCIDENT_CHANGES, len(is_change) // 16)
    footprint = (make_radii(int(3 * sigma)) < 3 * sigma).view(np.uint8)
    is_change = np.array([cv2.dilate(stamp.view(np.uint8), footprint) for stamp in is_change]) > 0
    return is_change & (is_change.mean() < 0.5)


def _make_window(signal: Array, noise: Array, fwhm: float) -> Array:
    """Return weights that follow the smoothed `signal`, up to 1.

    Sky pixels carry no information on the kernel, but their noise biases it toward smoothing.
    """
    level = smooth_stamps(signal, _WINDOW_SIGMA * fwhm)
    level /= _WINDOW_LEVEL * noise[:, None, None]
    window = level.clip(_MIN_WINDOW, 1)
    # The cores of the brightest stars keep their full weight against the priors.
    return np.minimum(window / np.sort(window.max(axis=(1, 2)))[-3:][0], 1)


def _blur_stamps(stamps: Array, size: int) -> Array:
    return cv2.blur(stamps.reshape(-1, stamps.shape[-1]), (size, size)).reshape(stamps.shape)


def _select_static_sources(
    target: Image, source: Image, points: Array, names: str
) -> tuple[Array, Array, Array, float]:
    """Return x, y, the smooth flux ratio and its error, for the bright, unchanged `points`.

    Each frame is measured through the other's PSF, so the ratio holds for galaxies too.
    """
    (x, y), radius = points.T, int(2 * max(target.fwhm, source.fwhm)) + 2
    fluxes, errors = [], []
    for image, other in ((target, source), (source, target)):
        signal, variance, _ = cut_signal_stamps(image, x, y, radius, image.noise.median)
        # The other frame's PSF, reflected through each source's position.
        weights = render_psf_stamps(
            replace(other.psf, terms=other.psf.terms[:, ::-1, ::-1]), x, y, radius
        )
        fluxes.append(sum_products(signal, weights).astype(float))
        errors.append(np.sqrt(sum_products(variance, weights**2)) / np.maximum(fluxes[-1], 1e-9))
    error = np.hypot(*errors)
    is_detected = error < 0.3
    if not is_detected.any():
        raise DataError(
            f"{names}: no unsaturated source for PSF matching; check the masks and saturation"
        )
    x, y, error = x[is_detected], y[is_detected], error[is_detected]
    ratios = (
        fluxes[0][is_detected]
        / fluxes[1][is_detected]
        * (target.noise.median / source.noise.median)
    )
    field = fit_smooth_field(
        x, y, np.log(ratios), np.hypot(error, _INITIAL_RATIO_ERROR), target.shape
    )
    is_static = field.inlier_probability >= min(0.5, field.inlier_probability.max())
    is_bright = error < 1 / _BRIGHT_SNR
    log_ratios = field.level + field.offset.at(x, y)
    scatter = field.scatter
    if is_bright.sum() >= 2 * _MIN_STARS:
        # The fit's heavy tails understate the width of a distribution that has no core.
        residuals = (np.log(ratios) - log_ratios)[is_bright]
        scatter = max(scatter, float(np.quantile(np.abs(residuals), _MIN_STATIC_FRACTION)))
    if scatter > MAX_RESIDUAL_FRACTION:
        raise DataError(
            f"{names}: the flux ratios of their stars scatter by {scatter:.0%}, "
            f"and {1 - is_static.mean():.0%} are outliers; check that both are linear images in "
            "similar filters"
        )
    is_selected = is_static & (is_bright | (error <= np.sort(error[is_static])[:_MIN_STARS][-1]))
    return x[is_selected], y[is_selected], np.exp(log_ratios[is_selected]), field.level_error
