"""Robust Gaussian-process regression of a logarithmic flux ratio over a frame.

    value = level + g(x, y) + scatter + noise

g has a squared-exponential covariance and describes cloud or a poor flat field. The scatter is
white and describes color terms. Variable stars are outliers, and may be the majority.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from dia_tools.core.arrays import Array, Shape
from dia_tools.core.mesh import Mesh

_OUTLIER_FRACTIONS, _FRACTION_LOG_PRIORS = np.array([0.1, 0.6]), np.log([0.99, 0.01])
_OUTLIER_SIGMA = 0.6  # the Cauchy scale grows with the fraction, as transients then dominate
_SCATTERS = np.geomspace(5e-4, 0.25, 16)
_SCATTER_PRIOR = 0.003  # scale of the half-Cauchy prior
_MIN_FIELD_SIGMA, _MIN_FIELD_POINTS, _MAX_FIELD_POINTS = 0.003, 8, 220
_LENGTHS = 0.09, 0.15, 0.25, 0.45, 1.2  # correlation lengths, as fractions of the frame
_WHITE_FRACTIONS = 0.03, 0.1, 0.3, 0.6, 0.9  # of the total scatter
_AMPLITUDES = 1.0, 3.0  # of g, relative to the total scatter; a gradient needs the larger one
_MIN_LOG_EVIDENCE = 4.0  # for a field against a constant
_MESH_CELLS = 16
_LEVEL_TRIALS = 48


@dataclass(frozen=True)
class SmoothField:
    level: float  # mean over the frame
    level_error: float
    offset: Mesh  # g; a single cell of 0 if it is not significant
    offset_error: Mesh
    held_out_error: Mesh  # the same without the nearest value
    scatter: float
    inlier_probability: Array  # of each value

    @property
    def is_constant(self) -> bool:
        return self.offset.values.size == 1


def fit_smooth_field(x: Array, y: Array, values: Array, errors: Array, shape: Shape) -> SmoothField:
    """Return the posterior of the model, given `values` with 1σ `errors` at pixels (x, y)."""
    level, level_error, scatter, inliers = _fit_constant(values, errors)
    zero = Mesh(np.zeros((1, 1)), shape)
    constant = SmoothField(level, level_error, zero, zero, zero, scatter, inliers)
    if scatter < _MIN_FIELD_SIGMA or np.sum(errors < 2 * scatter) < _MIN_FIELD_POINTS:
        return constant
    rows = np.sort(np.argsort(errors, kind="stable")[:_MAX_FIELD_POINTS])
    points = (x + 1j * y) / np.sqrt(np.prod(shape))
    squared_distances = np.abs(points[rows, None] - points[rows]) ** 2
    residuals = values[rows] - level

    def build_covariance(length: float, amplitude: float, distances: Array) -> Array:
        return amplitude**2 * np.exp(distances / (-2 * length**2)) + _OUTLIER_SIGMA**2

    def compute_noise(white: float, inliers: Array) -> Array:
        return errors[rows] ** 2 + white**2 + (inliers < 0.5) * _OUTLIER_SIGMA**2

    def compute_log_evidence(length: float, amplitude: float, white: float) -> float:
        covariance = build_covariance(length, amplitude, squared_distances)
        covariance += np.diag(compute_noise(white, probabilities))
        # The factor of the bordered matrix has the whitened residuals in its last row.
        factor = np.linalg.cholesky(np.block([[covariance, residuals[:, None]], [residuals, 1e12]]))
        return float(-np.sum(factor[-1, :-1] ** 2) / 2 - np.log(factor.diagonal()[:-1]).sum())

    probabilities, white = inliers[rows], scatter / 3
    baseline = max(compute_log_evidence(1, 0, a * scatter) for a in _AMPLITUDES)
    for iteration in range(2):
        trials = product(_LENGTHS, scatter * np.array(_AMPLITUDES), [white])
        length, amplitude, _ = max(trials, key=lambda trial: compute_log_evidence(*trial))
        evidence, white = max(
            (compute_log_evidence(length, amplitude, f * scatter), f * scatter)
            for f in _WHITE_FRACTIONS
        )
        if not iteration and evidence < baseline + _MIN_LOG_EVIDENCE:
            return constant
        for _ in range(3):
            noise = compute_noise(white, probabilities)
            precision = np.linalg.inv(
                build_covariance(length, amplitude, squared_distances) + np.diag(noise)
            )
            # Leave-one-out residuals and variances (Rasmussen & Williams 2006, eq. 5.12).
            variance = 1 / precision.diagonal() - noise + errors[rows] ** 2 + white**2
            probabilities = _compute_likelihoods(
                precision @ residuals / precision.diagonal(), variance
            )[1]

    centers = Mesh(np.empty((_MESH_CELLS,) * 2), shape).get_cell_centers()
    nodes = (centers[0] + 1j * centers[1]).ravel() / np.sqrt(np.prod(shape))
    node_distances = np.abs(nodes[:, None] - points[rows]) ** 2
    cross = build_covariance(length, amplitude, node_distances)
    mean = cross @ precision @ residuals
    variance = amplitude**2 + _OUTLIER_SIGMA**2 - np.sum(cross @ precision * cross, axis=1)
    # A change of a source is known only as well as the other sources predict its value.
    held_out = np.maximum(variance, (1 / precision.diagonal() - noise)[node_distances.argmin(1)])
    offset, offset_error, held_out_error = (
        Mesh(nodal.reshape(_MESH_CELLS, -1), shape)
        for nodal in (mean - mean.mean(), *np.sqrt([variance.clip(1e-8), held_out.clip(1e-8)]))
    )
    level += float(mean.mean())
    variance = errors**2 + white**2 + offset_error.at(x, y) ** 2
    inliers = _compute_likelihoods(values - level - offset.at(x, y), variance)[1]
    return SmoothField(
        level,
        float(offset_error.values.min()),
        offset,
        offset_error,
        held_out_error,
        white,
        inliers,
    )


def _compute_likelihoods(
    residuals: Array, variance: Array, fraction: Array = _OUTLIER_FRACTIONS[0]
) -> tuple[Array, Array]:
    """Return the log likelihood of each residual under the mixture, and its inlier probability."""
    squares, outlier_variance = residuals**2, variance + (_OUTLIER_SIGMA + fraction) ** 2
    inlier = np.exp(np.maximum(squares / (-2 * variance), -200)) * (
        (1 - fraction) / np.sqrt(variance)
    )
    total = inlier + fraction * np.sqrt(outlier_variance) / (outlier_variance + squares)
    return np.log(total), inlier / total


def _fit_constant(values: Array, errors: Array) -> tuple[float, float, float, Array]:
    """Return the level, its error, the scatter and the inlier probabilities of a constant.

    The posterior is evaluated at the modes that precise values lead to, so that its variance
    includes any ambiguity about which values are the outliers.
    """
    starts = values[np.argsort(errors, kind="stable")[:_LEVEL_TRIALS]]
    levels = np.quantile(starts, np.linspace(0, 1, min(len(starts), 5)), method="nearest")[
        :, None, None
    ]
    variance, fractions = errors**2 + _SCATTERS[:, None] ** 2, _OUTLIER_FRACTIONS[:, None, None]
    for _ in range(3):
        weights = (
            _compute_likelihoods(values - levels[..., None], variance, fractions)[1] / variance
            + 1e-12
        )
        levels = np.sum(weights * values, axis=-1) / weights.sum(axis=-1)
    likelihood, inliers = _compute_likelihoods(values - levels[..., None], variance, fractions)
    level_variance = 1 / weights.sum(axis=-1)
    log_posterior = (
        likelihood.sum(axis=-1) + np.log(level_variance) / 2 + _FRACTION_LOG_PRIORS[:, None]
    )
    log_posterior += np.log(_SCATTERS / (1 + (_SCATTERS / _SCATTER_PRIOR) ** 2))
    posterior = np.exp(log_posterior - np.logaddexp.reduce(log_posterior, axis=None))
    best = np.unravel_index(np.argmax(posterior), posterior.shape)
    level_error = np.sqrt(np.sum(posterior * (level_variance + (levels - levels[best]) ** 2)))
    scatter = np.exp(np.sum(posterior * np.log(_SCATTERS)))
    return float(levels[best]), float(level_error), float(scatter), inliers[best]
