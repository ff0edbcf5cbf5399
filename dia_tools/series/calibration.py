"""The flux scale and the errors of each epoch, from stars and blank positions in all epochs.

An epoch's flux is F / c, and its variance is

    (k σ_independent)² + (κ σ_reference)² + (s F)²

c is a smooth fit to its stars' flux ratios, and s their scatter. k is the scatter of the control
positions about their means over the epochs, and κ the scatter of those means.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dia_tools.core.arrays import Array, Shape
from dia_tools.core.mesh import Mesh
from dia_tools.detect.photometry import Photometry
from dia_tools.numerics.robust import (
    SIGMA_PER_MAD,
    compute_clipped_moments,
    compute_quantile,
    compute_weighted_median,
)
from dia_tools.numerics.smooth_field import fit_smooth_field
from dia_tools.series.flux_maps import FluxMaps
from dia_tools.series.reference import CLASS_EDGES, Reference

_SCALE_PRIOR = 0.03  # σ of ln c: the uncertainty of the extrapolated wings of a PSF
_STAR_SCATTER = 0.01  # of ln flux; brighter stars have equal weights in a median
_MIN_EPOCHS = 5  # that separate a star's own offset and variability from an epoch's scatter
_MIN_OFFSET_STARS = 15  # with fewer, the noise of a fitted offset exceeds the bias
_VARIABLE_SCATTER = 2.5  # relative to the other controls
_PRIOR_CONTROL_COUNT = 10  # weight of the next fainter class in the factor of a class
_ITERATIONS = 3


@dataclass(frozen=True)
class Correction:
    """The calibration of one epoch."""

    scales: Array  # c, as the values of a mesh; a mesh itself would keep its caches in memory
    relative_errors: Array  # s, including the error of c; likewise
    psf_scale: float  # the part of c that is the normalization of the PSF, and not cloud
    independent_factors: Array  # k, by class of static S/N
    reference_factors: Array  # κ, likewise
    sky_error: float  # as in `Epoch`
    ref_error: float

    def measure_fluxes(
        self, maps: FluxMaps, reference: Reference, points: Array, static_flux: Array
    ) -> tuple[Photometry, Array]:
        """Return the calibrated photometry at `points`, and the reference's part of its error.

        `static_flux` is the flux of the reference at `points`.
        """
        raw, classes = maps.measure_fluxes(points), reference.get_classes(points)
        independent, common = reference.split_errors(raw.error, points, self.ref_error)
        shape = reference.image.shape
        x, y = np.nan_to_num(points).clip(0, max(shape)).T
        scale, relative_error = (
            Mesh(values, shape).at(x, y) for values in (self.scales, self.relative_errors)
        )
        flux, sky_error = raw.flux / scale, raw.sky_error * self.error_scales[0] / scale
        common = common * self.reference_factors[classes] / scale
        independent = independent * self.independent_factors[classes] / scale
        variance = independent**2 + common**2 + (relative_error * flux) ** 2
        if max(self.scales.size, maps.ratios.size) > 1:
            # Under patchy cloud one subtraction cannot tell a variable star from a gap in the
            # cloud, but c can. The reference is therefore subtracted again, with c.
            flux += static_flux * (self.psf_scale * maps.evaluate_ratios(points) / scale - 1)
            cloud_variance = (relative_error * (static_flux + flux)) ** 2
            variance = np.maximum(variance, sky_error**2 + cloud_variance)
        return Photometry(flux, np.sqrt(variance), sky_error, raw.flags), common

    @property
    def scale(self) -> float:
        """The mean of c over the reference."""
        return float(self.scales.mean())

    @property
    def error_scales(self) -> Array:
        """The factor on the total error of a faint source, by class."""
        fraction = (self.ref_error / self.sky_error) ** 2
        return np.sqrt(
            (1 - fraction) * self.independent_factors**2 + fraction * self.reference_factors**2
        )


def fit_flux_offset(flux: Array, errors: Array, expected: Array) -> float:
    """Return b of the robust fit flux = a expected + b to the stars of one epoch.

    In poor seeing the wings of the neighbors raise the sky of each star. Without b, the faint stars
    would then lower the flux scale by several percent. Stars whose `flux` is NaN are ignored.
    """
    is_used = np.isfinite(flux)
    if is_used.sum() < _MIN_OFFSET_STARS:
        return 0.0
    flux, expected = flux[is_used], expected[is_used]
    weights = 1 / (errors[is_used] ** 2 + (_STAR_SCATTER * expected) ** 2)
    offset = 0.0
    for _ in range(_ITERATIONS):
        scale = compute_weighted_median((flux - offset) / expected, weights * expected**2)
        offset = compute_weighted_median(flux - scale * expected, weights)
    return offset


def fit_flux_scales(
    star_ratios: Array, points: Array, shape: Shape
) -> Iterator[tuple[Array, Array, float]]:
    """Yield the first three fields of each epoch's `Correction`, from the stars at `points`.

    `star_ratios` is (3, epochs, stars), as in `Measurements`. All epochs together give
    each star's constant offset, which is the error of its flux in the reference, and its excess
    variance, which down-weights variables. The remainder is fitted by a Gaussian process.
    """
    ratios, errors, local_ratios = star_ratios
    is_known = np.isfinite(ratios).sum(axis=0) >= _MIN_EPOCHS
    # Faint stars are many, and biased by the sky, so they must not decide a median.
    weights = np.nan_to_num(1 / (_compute_row_medians(errors.T) ** 2 + _STAR_SCATTER**2))
    residuals = ratios - _compute_weighted_medians(ratios, weights)[:, None]
    offsets = np.where(is_known, _compute_row_medians(residuals.T), np.nan)
    offsets = np.nan_to_num(offsets - _compute_weighted_medians(offsets[None], weights))
    levels = _compute_weighted_medians(ratios - offsets, weights)
    residuals = np.abs(ratios - offsets - levels[:, None])
    scatter = SIGMA_PER_MAD * _compute_weighted_medians(residuals, weights)
    expected = errors**2 + scatter[:, None] ** 2
    excess = (SIGMA_PER_MAD * _compute_row_medians(residuals.T)) ** 2
    excess = np.fmax(excess - 2 * _compute_row_medians(expected.T), 0) * is_known
    values, noise = ratios + local_ratios - offsets, np.sqrt(errors**2 + excess)
    for index, is_used in enumerate(np.isfinite(values)):
        if not is_used.any():
            yield np.ones((1, 1)), np.full((1, 1), _SCALE_PRIOR), 1.0
            continue
        x, y = points[is_used].T
        field = fit_smooth_field(x, y, values[index, is_used], noise[index, is_used], shape)
        # The subtraction's own flux ratio is the prior, which matters if the stars are few.
        weight = 1 / (1 + (field.level_error / _SCALE_PRIOR) ** 2)
        error = np.maximum(field.offset_error.values, field.level_error * weight**0.5)
        scales = np.exp(weight * field.level + field.offset.values)
        yield scales, np.hypot(error, field.scatter), float(np.exp(weight * levels[index]))


def _compute_weighted_medians(values: Array, weights: Array) -> Array:
    """Return the median of the numbers in each row of `values`, with `weights` per column."""
    medians = np.full(len(values), np.nan)
    for index, row in enumerate(values):
        if (is_used := np.isfinite(row)).any():
            medians[index] = compute_weighted_median(row[is_used], weights[is_used])
    return medians


def _compute_row_medians(values: Array) -> Array:
    """Return the median of each row of `values`; NaN for a row without numbers."""
    return compute_quantile(np.pad(values, ((0, 0), (0, 1)), constant_values=np.nan))


def fit_error_factors(controls: Array, classes: Array) -> tuple[Array, Array]:
    """Return k as (epochs, classes) and κ as (classes,), from (3, epochs, positions) `controls`."""
    flux, independent, common = controls
    factors = np.ones((len(flux), len(CLASS_EDGES) + 1))
    mean = compute_quantile(flux.T)
    with np.errstate(invalid="ignore", divide="ignore"):
        for _ in range(_ITERATIONS):
            variance = (independent * factors[:, classes]) ** 2
            # Huber's weights: one outlier does not move the mean of its position.
            weights = np.fmin(3 * np.sqrt(variance) / np.abs(flux - mean), 1) / variance
            total = np.nansum(weights, axis=0)
            mean = np.nansum(weights * flux, axis=0) / total
            freedom = 1 - weights / total
            pulls = np.where(freedom > 0.01, (flux - mean) / independent / np.sqrt(freedom), np.nan)
            spread = SIGMA_PER_MAD * compute_quantile(np.abs(pulls / factors[:, classes]).T)
            is_constant = (spread < _VARIABLE_SCATTER) | (len(flux) < _MIN_EPOCHS)
            factors = _fit_class_scatter(np.where(is_constant, pulls, np.nan), classes)
        mean_common = np.nansum(weights * common, axis=0) / total
        # κ solves scatter(mean / √(1 / Σw + κ² σ_reference²)) = 1 in each class.
        trials = np.geomspace(min(np.median(factors[:, 0]), 1), 30, 120)
        pulls = mean / np.sqrt(1 / total + (trials[:, None] * mean_common) ** 2)
    scatter = _fit_class_scatter(np.where(is_constant, pulls, np.nan), classes)
    return factors, trials[np.minimum(np.sum(scatter > 1, axis=0), len(trials) - 1)]


def _fit_class_scatter(pulls: Array, classes: Array) -> Array:
    """Return the clipped rms of each row of `pulls` by class, shrunk toward the previous class."""
    variances = [np.ones(len(pulls))]
    for index in range(len(CLASS_EDGES) + 1):
        samples = np.pad(pulls[:, classes == index], ((0, 0), (0, 1)), constant_values=np.nan)
        mean, sigma, count = compute_clipped_moments(samples)
        total = np.nan_to_num(count * (mean**2 + sigma**2)) + _PRIOR_CONTROL_COUNT * variances[-1]
        variances.append(total / (count + _PRIOR_CONTROL_COUNT))
    return np.sqrt(variances[1:]).T
