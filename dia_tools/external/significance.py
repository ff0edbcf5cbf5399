"""The matched-filter flux of an external difference, and its error."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.kernel import Psf
from dia_tools.core.mesh import Mesh
from dia_tools.numerics.fourier import convolve_stamps
from dia_tools.numerics.robust import (
    compute_clipped_moments,
    compute_mad_sigma,
    compute_median,
    fit_excess_scatter,
)
from dia_tools.numerics.sources import find_local_maxima
from dia_tools.numerics.stamps import FWHM_PER_SIGMA, cut_stamps, resize_stamps

_MIN_COVERAGE = 0.05  # of Σ P² on valid pixels; avoids a division by zero inside masked areas
_SOURCE_SIGMA, _SOURCE_MARGIN = 2.0, 9  # pixels: smoothing and dilation of a source mask
_MAX_LAG = 2  # pixels, of the noise autocovariance
_LAG_MODEL_ERROR = 0.1  # of the logarithm of the noise scale predicted from those lags
_SAMPLE_SIZE = 512  # pixels per axis that suffice for a noise statistic
_MAX_STATIC_SNR, _MAX_CHANGE_SNR = 4, 3.5  # pixels beyond either are not empty sky
_MIN_STAR_SNR, _MIN_STARS, _MAX_STARS = 30, 10, 300  # for a fit of the static errors
_PRIOR_FLUX_ERROR, _PRIOR_POSITION_ERROR = 0.005, 0.008  # fraction; FWHM
_OUTLIER_SIGMA = 0.3  # of variable stars' fractional change, and of moving stars' shift in FWHM


@dataclass(frozen=True)
class MatchedFilter:
    """F = Σ D P / Σ P² over the valid pixels, for a spatially varying PSF P."""

    psf: Psf
    is_valid: Array
    norm: Array  # Σ P² over the valid pixels
    coverage: Array  # `norm` over Σ P² of all pixels

    @classmethod
    def build(cls, psf: Psf, fwhm: float, is_valid: Array) -> MatchedFilter:
        # The radius of dia-detect's photometry, so that both give the same flux.
        psf = Psf(resize_stamps(psf.terms, min(int(2 * fwhm) + 2, psf.radius)), psf.shape)
        nodes = Mesh(np.empty((2 * psf.order + 1,) * 2), psf.shape).get_cell_centers()
        total = Mesh(np.sum(psf.at(*nodes) ** 2, axis=(2, 3)), psf.shape).over()
        coverage = _average_over_psf(is_valid.astype(np.float32), psf).clip(_MIN_COVERAGE)
        return cls(psf, is_valid, total * coverage, coverage)

    @property
    def area(self) -> float:
        """Number of pixels per independent flux measurement."""
        return 1 / float(np.sum(self.psf.terms[0] ** 2))

    def compute_flux(self, signal: Array) -> Array:
        """Return F at each pixel of `signal`, in which NaN counts as 0."""
        signal = np.where(self.is_valid, np.nan_to_num(signal), np.float32(0))
        flux = np.zeros_like(signal)
        x, y = np.arange(signal.shape[1]), np.arange(signal.shape[0])
        # Each monomial uⁱvʲ is the product of its values on the two axes, at u = 1 and v = 1.
        x_factors = self.psf.evaluate_monomials(x, np.full(len(x), len(y) - 0.5)).astype("f4")
        y_factors = self.psf.evaluate_monomials(np.full(len(y), len(x) - 0.5), y).astype("f4")
        for index, term in enumerate(self.psf.terms):
            flux += _correlate(signal, term) * x_factors[:, index] * y_factors[:, index, None]
        return flux / self.norm

    def compute_variance(self, variance: Array) -> Array:
        """Return the variance of F for independent pixels of `variance`."""
        mean = _average_over_psf(np.where(self.is_valid, variance, np.float32(0)), self.psf)
        return np.maximum(mean / self.coverage, variance.min()) / self.norm


def measure_cutout_background(pixels: Array) -> float:
    """Return the mean m of `pixels` away from sources, times max(1 - (3σ / m)², 0).

    A difference is nominally free of background. In a cutout, subtracting an insignificant m of
    error σ would add noise to the flux.
    """
    offsets = pixels - np.float32(compute_median(pixels))
    smoothed = cv2.GaussianBlur(np.nan_to_num(offsets), (0, 0), _SOURCE_SIGMA) + 0 * offsets
    is_source = np.abs(smoothed) > _MAX_CHANGE_SNR * compute_mad_sigma(smoothed)
    is_source = cv2.dilate(is_source.view(np.uint8), np.ones((_SOURCE_MARGIN,) * 2, np.uint8)) > 0
    sky = pixels[~is_source & np.isfinite(pixels)].astype(float)
    if not sky.any():
        return 0.0
    mean, sigma, count = compute_clipped_moments(sky)
    return float(mean - 9 * sigma**2 / count / mean) if mean**2 * count > 9 * sigma**2 else 0.0


def select_sky(snr: Array, static_snr: Array, matched: MatchedFilter) -> Array:
    """Return a mask of the pixels far from sources and changes; all valid pixels if too few."""
    step = max(len(snr) // _SAMPLE_SIZE, 1)
    scale = max(compute_clipped_moments(snr[::step][matched.is_valid[::step]])[1], 1)
    is_source = (np.abs(snr) > _MAX_CHANGE_SNR * scale) | (static_snr > _MAX_STATIC_SNR * scale)
    footprint = np.ones((2 * round(math.sqrt(matched.area) / 2) + 1,) * 2, np.uint8)
    is_sky = matched.is_valid & (cv2.dilate(is_source.view(np.uint8), footprint) == 0)
    return is_sky if is_sky.sum() > 0.2 * matched.is_valid.sum() else matched.is_valid


def measure_noise_scales(
    normalized: Array, snr: Array, is_sky: Array, matched: MatchedFilter
) -> tuple[float, float]:
    """Return the σ of the `normalized` pixels and that of the white-noise `snr` on `is_sky`.

    For the second, the scatter of `snr` is combined with the prediction σ √(Σ ρ(l) A(l)) from the
    noise correlation ρ and the PSF's autocorrelation A at short lags l, which is the more precise
    on a small cutout.
    """
    step = max(snr.size // _SAMPLE_SIZE**2, 1)
    pixel_scale, measured_scale = (
        float(compute_clipped_moments(plane[is_sky][::step])[1]) for plane in (normalized, snr)
    )
    center = tuple(slice(max(n - _SAMPLE_SIZE, 0) // 2, (n + _SAMPLE_SIZE) // 2) for n in snr.shape)
    noise = np.where(is_sky[center], normalized[center], 0).clip(-3 * pixel_scale, 3 * pixel_scale)
    covariance = cv2.matchTemplate(np.pad(noise, _MAX_LAG), noise, cv2.TM_CCORR)
    psf = matched.psf.terms[0]
    overlap = convolve_stamps(psf, psf[::-1, ::-1], _MAX_LAG) * matched.area
    factor = np.sum(covariance * overlap) / max(covariance[_MAX_LAG, _MAX_LAG], 1e-30)
    predicted_scale = pixel_scale * math.sqrt(max(factor, 0.5))
    variance = matched.area / (1.2 * is_sky.sum())  # of ln `measured_scale`
    weight = _LAG_MODEL_ERROR**2 / (_LAG_MODEL_ERROR**2 + variance)
    return pixel_scale, float(measured_scale**weight * predicted_scale ** (1 - weight))


def fit_static_errors(
    flux: Array, error: Array, static_flux: Array, is_unmasked: Array, fwhm: float
) -> tuple[float, float]:
    """Return the fractional flux scatter and the position scatter in pixels of static sources.

    `flux`, `error` and `static_flux` are matched-filter maps. With few sources, return the priors.
    """
    y, x = np.nonzero(find_local_maxima(static_flux, 0, 2) & (static_flux > _MIN_STAR_SNR * error))
    y, x = (values[is_unmasked[y, x]] for values in (y, x))
    y, x = (values[np.argsort(-static_flux[y, x], kind="stable")[:_MAX_STARS]] for values in (y, x))
    if len(x) < _MIN_STARS:
        return _PRIOR_FLUX_ERROR, _PRIOR_POSITION_ERROR * fwhm
    fractions = cut_stamps(flux, x, y, 1) / static_flux[y, x, None, None].astype(float)
    errors = error[y, x] / static_flux[y, x].astype(float)
    # A shift d of a source, Gaussian of σ = w after filtering, has a relative gradient d / w².
    width = math.sqrt(2) * fwhm / FWHM_PER_SIGMA
    gradients = np.append(*(np.diff(v[:, ::2]) / 2 for v in (fractions[:, 1], fractions[:, :, 1])))
    shifts, shift_errors = gradients * width**2 / fwhm, np.tile(errors, 2) * width / fwhm
    return (
        fit_excess_scatter(fractions[:, 1, 1], errors, _PRIOR_FLUX_ERROR, _OUTLIER_SIGMA),
        fit_excess_scatter(shifts, shift_errors, _PRIOR_POSITION_ERROR, _OUTLIER_SIGMA) * fwhm,
    )


def _correlate(plane: Array, kernel: Array) -> Array:
    return cv2.filter2D(plane, -1, kernel.astype(np.float32), borderType=cv2.BORDER_CONSTANT)


def _average_over_psf(plane: Array, psf: Psf) -> Array:
    """Return the local mean of `plane`, weighted by the square of the central `psf`."""
    weights = psf.terms[0] ** 2
    return _correlate(plane, weights / weights.sum())
