"""A Moffat PSF from the few sources of a cutout, where an empirical PSF cannot be measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.numerics.robust import compute_mad_sigma
from dia_tools.numerics.sources import SMOOTHING_SIGMA, find_local_maxima
from dia_tools.numerics.stamps import cut_stamps, make_offsets

FWHM_RANGE = 1.2, 25.0  # pixels
# Fractions of point sources, broader sources and narrower artifacts among the peaks. The rows are
# equally probable; for static sources they range from an extragalactic field to the Galactic plane.
STATIC_FRACTIONS = np.array([[0.1, 0.88, 0.02], [0.5, 0.48, 0.02], [0.85, 0.13, 0.02]])
CHANGE_FRACTIONS = np.array([[0.55, 0.2, 0.25]])

_BETA = 3.0  # typical of ground-based stars
_SCALE = 4 * (2 ** (1 / _BETA) - 1)  # the profile is (1 + _SCALE r² / FWHM²)^-β
_TYPICAL_FWHM, _TYPICAL_SCATTER = 2.8, 0.55  # pixels; σ of ln FWHM
_PRIOR_SCATTERS = np.array([[0.08], [0.45]])  # σ of ln FWHM: an accurate or a single-source value
_PROFILE_ERROR = 0.02  # of the peak, per pixel: a star is not exactly a Moffat profile
_SHAPE_SCATTER = 0.04  # of ln FWHM and of the shear, between the stars of one cutout
_SHEAR_SCATTER = 0.06  # prior σ of each shear component of a PSF
_BROADER_SCALE = 0.5  # of the exponential distribution of ln (galaxy size / FWHM)
# ln FWHM and its density for artifacts, most of which are narrower than any star.
_ARTIFACT_DENSITY = np.log([1.2, 1.6]), (1.0, 0.15)
_PEAK_THRESHOLD = 5.0  # σ
_ITERATIONS = 8
_LOG_GRID = np.linspace(*np.log(FWHM_RANGE), 300)


@dataclass(frozen=True)
class SourceShapes:
    """Moffat fits to peaks, and the prior class fractions of those peaks."""

    log_fwhm: Array
    shear: Array  # complex; its modulus is half the logarithm of the axis ratio
    error: Array  # 1σ of `log_fwhm` and of each component of `shear`
    fractions: Array


@dataclass(frozen=True)
class MoffatPsf:
    fwhm: float
    shear: complex
    star_count: float  # expected number of point sources among those that constrained it

    def render(self) -> Array:
        """Return the centered profile with unit sum, out to 5 FWHM."""
        dx, dy = make_offsets(int(5 * self.fwhm) + 2)
        squared = _compute_squared_radii(dx, dy, np.array(self.shear))
        values = (1 + _SCALE * squared / self.fwhm**2) ** -_BETA
        return values / values.sum()


def locate_peaks(signal: Array, max_count: int) -> tuple[Array, Array]:
    """Return x and y of the highest significant peaks of `signal`, which may contain NaN."""
    smoothed = cv2.GaussianBlur(np.nan_to_num(signal), (0, 0), SMOOTHING_SIGMA)
    smoothed -= cv2.blur(smoothed, (15, 15))
    step = max(signal.shape[0] // 256, 1)
    noise = compute_mad_sigma((smoothed + 0 * signal)[::step, ::step])
    y, x = np.nonzero(find_local_maxima(smoothed, _PEAK_THRESHOLD * noise, radius=2))
    order = np.argsort(-smoothed[y, x], kind="stable")[:max_count]
    return x[order], y[order]


def measure_shapes(signal: Array, noise: float, fractions: Array, max_count: int) -> SourceShapes:
    """Fit a Moffat profile to at most `max_count` peaks of `signal`, whose pixel σ is `noise`."""
    x, y = locate_peaks(signal, max_count)
    radius = 4
    for _ in range(3):
        stamps = cut_stamps(signal, x, y, radius, np.nan).astype(float) / noise
        log_fwhm, shear, error = _fit_profiles(stamps)
        # The smaller sources are the stars; their stamps must include the wings.
        fwhm = math.exp(np.quantile(log_fwhm, 0.3)) if len(log_fwhm) else 0
        if fwhm < radius:
            break
        radius = min(math.ceil(1.4 * fwhm), 4 * radius)
    return SourceShapes(log_fwhm, shear, error, fractions)


def estimate_psf(samples: Sequence[SourceShapes], fwhm_prior: float | None) -> MoffatPsf:
    """Return the PSF with the posterior median FWHM, given `samples` and `fwhm_prior`.

    Each peak is a point source (of the PSF's size and nearly round), a broader source or a
    narrower artifact. The likelihood is the product of these mixtures over the peaks.
    """
    prior = _compute_normal_density(_LOG_GRID - math.log(_TYPICAL_FWHM), _TYPICAL_SCATTER)
    if fwhm_prior is not None:
        offsets = _LOG_GRID - math.log(np.clip(fwhm_prior, *FWHM_RANGE))
        prior *= _compute_normal_density(offsets, _PRIOR_SCATTERS).sum(axis=0)
    likelihoods, point_probabilities = zip(*map(_evaluate_mixture, samples), strict=True)
    log_posterior = np.log(prior + 1e-300) + sum(likelihoods)
    cumulative = np.cumsum(np.exp(log_posterior - log_posterior.max()))
    index = np.searchsorted(cumulative, cumulative[-1] / 2)
    is_point = np.concatenate(point_probabilities)[:, index]
    weights = is_point / np.concatenate([sample.error for sample in samples]) ** 2
    shears = np.concatenate([sample.shear for sample in samples])
    shear = np.sum(weights * shears) / (weights.sum() + _SHEAR_SCATTER**-2)
    return MoffatPsf(math.exp(_LOG_GRID[index]), complex(shear), float(is_point.sum()))


def _compute_normal_density(offset: Array, sigma: Array | float) -> Array:
    return np.exp(-0.5 * (offset / sigma) ** 2) / (math.sqrt(2 * math.pi) * sigma)


def _evaluate_mixture(shapes: SourceShapes) -> tuple[Array, Array]:
    """Return, per trial FWHM, the ln likelihood of `shapes` and each peak's star probability."""
    excess, error = shapes.log_fwhm[:, None] - _LOG_GRID, shapes.error[:, None]
    shear_sigmas = np.hypot(error, _SHEAR_SCATTER * np.array([1, 3, 3])[:, None, None])
    is_broader = (1 + np.tanh(excess / (1.25 * error))) / 2  # a step, blurred by the error
    size_densities = [
        _compute_normal_density(excess, error),
        is_broader * np.exp(-np.abs(excess) / _BROADER_SCALE) / _BROADER_SCALE + 1e-4,
        (1 - is_broader) * np.interp(shapes.log_fwhm, *_ARTIFACT_DENSITY)[:, None],
    ]
    shear_densities = _compute_normal_density(np.abs(shapes.shear)[:, None], shear_sigmas)
    densities = size_densities * (shear_densities / shear_sigmas + 1e-4)
    mixtures = np.tensordot(shapes.fractions, densities, 1)  # (fraction rows, peaks, trial FWHM)
    row_likelihoods = np.log(mixtures).sum(axis=1)
    likelihood = np.logaddexp.reduce(row_likelihoods)
    row_weights = np.exp(row_likelihoods - likelihood) * shapes.fractions[:, :1]
    return likelihood, densities[0] * np.sum(row_weights[:, None] / mixtures, axis=0)


def _compute_squared_radii(dx: Array, dy: Array, shear: Array) -> Array:
    """Return r² of an ellipse of unit area and complex `shear`."""
    quadrupole = shear.real * (dx**2 - dy**2) + shear.imag * 2 * dx * dy
    return np.sqrt(1 + 4 * np.abs(shear) ** 2) * (dx**2 + dy**2) - 2 * quadrupole


def _fit_profiles(stamps: Array) -> tuple[Array, Array, Array]:
    """Return ln FWHM, shear and their error for each of the `stamps` that a Moffat profile fits.

    `stamps` have unit noise. The fit is Gauss-Newton in height, sky, x, y, ln FWHM and shear.
    """
    count, radius = len(stamps), stamps.shape[-1] // 2
    grid_x, grid_y = (np.ravel(axis) for axis in np.broadcast_arrays(*make_offsets(radius)))
    is_inside = np.hypot(grid_x, grid_y) < radius + 0.5
    grid_x, grid_y = grid_x[is_inside], grid_y[is_inside]
    values = stamps.reshape(count, len(is_inside))[:, is_inside]
    is_valid, values = np.isfinite(values), np.nan_to_num(values)
    peak = np.maximum(values[:, len(grid_x) // 2, None], 1)
    weight = is_valid / (1 + _PROFILE_ERROR**2 * peak * np.maximum(values, 0.1 * peak))
    parameters = np.zeros((7, count, 1))
    parameters[0], parameters[4] = peak, math.log(0.6 * radius)
    for _ in range(_ITERATIONS):
        height, sky, x, y, log_fwhm, *shear = parameters
        dx, dy, scale = grid_x - x, grid_y - y, _SCALE * np.exp(-2 * log_fwhm)
        squared = _compute_squared_radii(dx, dy, shear[0] + 1j * shear[1])
        profile = (1 + scale * squared) ** -_BETA
        slope = 2 * _BETA * scale * height * profile / (1 + scale * squared)
        shapes = dx, dy, squared, dx**2 - dy**2, 2 * dx * dy
        design = np.stack([profile, np.ones_like(dx), *(slope * shape for shape in shapes)], 1)
        residuals = values - height * profile - sky
        weighted = design * weight[:, None]
        normal = weighted @ design.transpose(0, 2, 1)
        # The ridge is a weak prior on the nonlinear parameters, which bounds a faint source's step.
        covariance = np.linalg.inv(normal + np.diag([1e-12, 1e-12, 1, 1, 2, 8, 8]))
        step = (covariance @ (weighted @ residuals[..., None])).transpose(1, 0, 2)
        parameters += np.concatenate([step[:2], step[2:].clip(-0.4, 0.4)])
    height, _, x, y, log_fwhm, *shear = parameters[..., 0]
    chi2 = np.sum(weight * residuals**2, axis=1) / np.maximum(is_valid.sum(axis=1) - 7, 1)
    error = np.hypot(np.sqrt(covariance[:, 4, 4] * np.maximum(chi2, 1)), _SHAPE_SCATTER)
    is_fitted = (height > 0) & (np.hypot(x, y) < radius / 2) & (is_valid.mean(axis=1) > 0.8)
    return log_fwhm[is_fitted], (shear[0] + 1j * shear[1])[is_fitted], error[is_fitted]
