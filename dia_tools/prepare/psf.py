"""The PSF of an image, from its stars: a mean stamp, wings to infinity, and spatial variation."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.errors import DataError, InputError
from dia_tools.core.image import Image, compute_variance
from dia_tools.core.kernel import KernelField, Psf, evaluate_monomials, make_moffat
from dia_tools.core.sources import Sources
from dia_tools.numerics.field_fit import (
    Equations,
    FieldModel,
    compute_gram_matrices,
    marginalize_columns,
)
from dia_tools.numerics.photometry import cut_signal_stamps, sum_products
from dia_tools.numerics.robust import compute_median, compute_quantile
from dia_tools.numerics.sources import compute_local_level
from dia_tools.numerics.stamps import (
    FWHM_PER_SIGMA,
    cut_stamps,
    differentiate_stamps,
    distort_stamps,
    make_gaussian,
    make_offsets,
    make_radii,
    resize_stamps,
    shift_stamps,
)
from dia_tools.prepare.smoothing import smooth_psf

_STAR_COUNT_RANGE, _MAX_PIXELS = (15, 100), 600_000  # the latter over all stamps, for speed
_RADIUS_PER_FWHM, _RADIUS_RANGE = 4.5, (12, 90)
_MIN_SNR, _BRIGHT_SNR = 8, 25  # fainter stars are used only where there are few bright ones
_MIN_STAR_PROBABILITY = 0.5
_BACKGROUND_RADIUS = 0.75  # fraction of the stamp radius beyond which a star's sky is measured
_MODEL_ERROR = 0.01  # fraction of a pixel's signal; keeps the brightest star from dominating
_NEIGHBOR_TOLERANCE, _NEIGHBOR_THRESHOLD = 0.3, 1.3  # fraction of the signal; σ of a 3 × 3 mean
_MODE_PRIORS = np.array([0.3, 0.3, 0.3, 0.01, 0.01])  # σ of the coefficients of `_make_modes`
_MAX_CHI2_RATIO = 1.3  # to the median, above which a star is down-weighted
_NEIGHBOR_WEIGHT = 1e-4  # not 0, so that a pixel flagged in every star still has a mean
_SHIFT_MARGIN = 3  # pixels that the subpixel shift of a stamp corrupts
_MIN_STAR_COUNT, _MAX_SNR_RANGE = 9, 10  # limits of the faint stars that supplement bright ones
_CENTROID_LEVEL = 0.05  # of the peak; excludes the noise of a supplied PSF
_TINY = 1e-30  # avoids a division by zero for a masked stamp
_APERTURE_PER_FWHM = 1.2
_MAX_APERTURE_RATIO = 1.4  # a larger change of the aperture correction is no error of the wings
_MAX_PEDESTAL = 0.25  # fraction of a supplied PSF's sum that may be constant without being sky


def psf_of(image: Image) -> Psf:
    """Return the supplied PSF of `image`, or else the PSF measured on its stars."""
    radius = int(np.clip(_RADIUS_PER_FWHM * image.fwhm + 1, *_RADIUS_RANGE))
    if image.supplied_psf is not None:
        return KernelField(
            resize_stamps(image.supplied_psf, radius)[None].astype(float), image.shape
        )
    stars = _select_stars(image, radius)
    if not stars:
        return KernelField(make_moffat(radius, image.fwhm)[None], image.shape)
    stamps = _cut_star_stamps(image, stars, radius)
    best = np.flatnonzero(stars.snr >= min(4 * _BRIGHT_SNR, stars.snr.max() / 3))[:25]
    mean = compute_quantile(np.moveaxis(stamps.signal[best] / stamps.flux[best, None, None], 0, -1))
    for _ in range(2):
        modes = _make_modes(mean)
        equations = _build_mode_equations(stamps, mean, modes, image, stars)
        model = equations.choose([FieldModel(len(modes), 1.0)], (3, len(modes)), (0, 3))
        coefficients = equations.solve(model)
        variation = np.tensordot(coefficients[1:], modes, 1)
        terms = evaluate_monomials(stars.x, stars.y, image.shape, model.order)[:, 1:]
        mean += np.tensordot(coefficients[0], modes, 1)
        local = np.tensordot(terms, variation, 1)
        mean = smooth_psf(*_stack_stars(stamps, mean, local, equations.weights), image.fwhm)
    terms = np.concatenate([mean[None], variation])
    if image.meta.psf_aperture is not None:  # the zero point is valid for this normalization
        aperture_radius, fraction = image.meta.psf_aperture
        scale = fraction / _sum_aperture(mean, aperture_radius)
        if not 1 / _MAX_APERTURE_RATIO < scale < _MAX_APERTURE_RATIO:
            raise DataError(
                f"{image.meta.name}: its zero point was measured with a PSF {scale:.2f} times as "
                "concentrated as that of its stars; calibrate it again, or give its PSF"
            )
        terms *= scale
    return KernelField(terms, image.shape)


def measure_aperture(psf: Psf, fwhm: float) -> tuple[float, float]:
    """Return a radius in pixels, and the fraction of the total flux that `psf` has within it."""
    radius = round(max(_APERTURE_PER_FWHM * fwhm, 2), 2)
    return radius, round(_sum_aperture(psf.terms[0], radius), 5)


def _sum_aperture(stamp: Array, radius: float) -> float:
    """Return the sum under a Gaussian window of σ = `radius` / 2, to which the wings add little."""
    return float(np.sum(stamp * np.exp(-2 * (make_radii(len(stamp) // 2) / radius) ** 2)))


def normalize_supplied_psf(psf: Array, name: str) -> Array:
    """Return `psf` without any sky, with unit sum, and with its centroid on the central pixel."""
    border = compute_median(np.concatenate([psf[0], psf[-1], psf[:, 0], psf[:, -1]]))
    if abs(border) * psf.size > _MAX_PEDESTAL * psf.sum():
        psf = psf - np.float32(border)
    total = float(psf.sum(dtype=float))
    if not 0 < total < math.inf:
        raise InputError(f"{name}: its PSF does not have a positive, finite sum")
    rows, columns = np.nonzero(psf > _CENTROID_LEVEL * psf.max())
    x, y = np.average([columns, rows], axis=1, weights=psf[rows, columns])[:, None]
    stamp = cut_stamps(psf / np.float32(total), x, y, max(psf.shape) // 2 + 1)
    return shift_stamps(stamp, np.rint(x) - x, np.rint(y) - y)[0]


@dataclass(frozen=True)
class _StarStamps:
    """Stars shifted to the centers of their stamps, in units of the sky noise."""

    signal: Array
    weight: Array  # inverse variance; 0 where masked
    flux: Array


def _select_stars(image: Image, radius: int) -> Sources:
    """Return the brightest unmasked sources that the star model classifies as stars."""
    max_count = int(np.clip(_MAX_PIXELS / (2 * radius + 1) ** 2, *_STAR_COUNT_RANGE))
    sources = image.sources[image.sources.snr > _MIN_SNR]
    threshold = min(_MIN_STAR_PROBABILITY, sources.star_probability.max(initial=0) / 2)
    stars = sources[sources.star_probability > threshold][: 3 * max_count]
    flags = cut_stamps(image.mask, stars.x, stars.y, int(1.5 * image.fwhm) + 1, bits.NO_DATA)
    is_clean = ~(flags & (bits.SATURATED | bits.NO_DATA)).any(axis=(1, 2))
    is_core_clean = is_clean & ~resize_stamps(flags, min(int(image.fwhm / 2), 2)).any(axis=(1, 2))
    stars = stars[is_core_clean if is_core_clean.sum() > 3 else is_clean][:max_count]
    if not stars:
        return stars
    return stars[
        stars.snr
        >= min(_BRIGHT_SNR, max(stars.snr[:_MIN_STAR_COUNT][-1], stars.snr[0] / _MAX_SNR_RANGE))
    ]


def _cut_star_stamps(image: Image, stars: Sources, radius: int) -> _StarStamps:
    x, y, unit = stars.x, stars.y, image.noise.median
    signal, _, flags = cut_signal_stamps(image, x, y, radius + _SHIFT_MARGIN, unit)
    noise = (image.noise.at(x, y) / unit).astype(np.float32)[:, None]
    is_outer = make_radii(radius + _SHIFT_MARGIN) > _BACKGROUND_RADIUS * radius
    outer = np.where(flags[:, is_outer] & bits.NO_DATA, np.nan, signal[:, is_outer]) / noise
    level = np.nan_to_num(compute_local_level(outer))[:, None]
    # In a crowded field the noise of a star's wings is that of faint neighbors, not of photons.
    sky_sigma = noise * np.fmax(level - compute_quantile(outer, 0.16)[:, None], 1)
    signal -= (level * noise)[:, :, None] * (flags & bits.NO_DATA == 0)
    signal = resize_stamps(shift_stamps(signal, np.rint(x) - x, np.rint(y) - y), radius)
    window = make_gaussian(radius, image.fwhm / FWHM_PER_SIGMA)
    flux = np.tensordot(signal, window, 2) / np.sum(window**2)
    expected = np.maximum(flux, 0)[:, None, None] * window
    variance = compute_variance(expected, sky_sigma[:, :, None], image.effective_gain * unit)
    return _StarStamps(signal, (resize_stamps(flags, radius) == 0) / variance, flux)


def _make_modes(psf: Array) -> Array:
    """Return how `psf` changes at constant flux under dilation, two shears, a second-order
    dilation and a blur."""
    dx, dy = make_offsets(len(psf) // 2)
    dilation = distort_stamps(psf, dx, dy)
    laplacian = sum(
        differentiate_stamps(differentiate_stamps(psf, axis), axis) for axis in (-2, -1)
    )
    blur = laplacian / (4 * np.pi * np.sum(psf**2))
    shears = distort_stamps(psf, dx, -dy), distort_stamps(psf, dy, dx)
    return np.stack([dilation, *shears, distort_stamps(dilation, dx, dy), blur])


def _build_mode_equations(
    stamps: _StarStamps, mean: Array, modes: Array, image: Image, stars: Sources
) -> Equations:
    """Model each star as flux × (mean + Σ c mode), with free flux, position and background."""
    radius = min(int(2 * image.fwhm) + 1, len(mean) // 2)
    nuisance = [
        np.ones_like(mean),
        mean,
        differentiate_stamps(mean, -2),
        differentiate_stamps(mean, -1),
    ]
    functions, signal, weight = (
        resize_stamps(values, radius).reshape(len(values), -1)
        for values in (np.concatenate([nuisance, modes]), stamps.signal, stamps.weight)
    )
    flux = (signal * weight) @ functions[1] / np.maximum(weight @ functions[1] ** 2, _TINY)
    weight = weight / (1 + weight * (_MODEL_ERROR * flux[:, None] * functions[1]) ** 2)
    columns = np.concatenate([flux[:, None, None] * functions, signal[:, None]], axis=1)
    grams = marginalize_columns(
        compute_gram_matrices(columns, weight), np.zeros((len(stars), len(nuisance)))
    )
    pixel_counts = np.maximum(np.count_nonzero(weight, axis=1), 1)
    # A star that no combination of modes fits has a neighbor.
    chi2 = marginalize_columns(grams, np.ones((len(stars), len(modes))))[:, 0, 0] / pixel_counts
    robust_weights = (
        np.minimum(_MAX_CHI2_RATIO * compute_median(chi2) / np.maximum(chi2, _TINY), 1) ** 2
    )
    return Equations(
        grams, robust_weights, pixel_counts, stars.x, stars.y, image.shape, _MODE_PRIORS**-2
    )


def _stack_stars(
    stamps: _StarStamps, mean: Array, local: Array, robust_weights: Array
) -> tuple[Array, Array]:
    """Return the mean star, without its `local` variation and its neighbors, and the error."""
    model, weight = mean + local, stamps.weight
    flux = sum_products(stamps.signal * weight, model) / np.maximum(
        sum_products(model * weight, model), _TINY
    )
    flux = flux[:, None, None]
    weight = weight / (1 + weight * (_MODEL_ERROR * flux * model) ** 2)
    tolerance = np.sqrt(1 / np.maximum(weight, _TINY) + (_NEIGHBOR_TOLERANCE * flux * model) ** 2)
    residuals = ((stamps.signal - flux * model) / tolerance).astype(np.float32)
    is_outlier = np.abs(cv2.blur(residuals.reshape(-1, len(mean)), (3, 3))) > _NEIGHBOR_THRESHOLD
    is_neighbor = cv2.dilate(is_outlier.view(np.uint8), np.ones((5, 5), np.uint8))
    weight = (
        weight
        * np.where(is_neighbor.reshape(weight.shape), _NEIGHBOR_WEIGHT, 1)
        * robust_weights[:, None, None]
    )
    total = np.sum(weight * flux**2, axis=0) + _TINY
    return np.sum(weight * flux * (stamps.signal - flux * local), axis=0) / total, total**-0.5
