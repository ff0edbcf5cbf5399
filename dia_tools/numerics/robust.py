"""Outlier-resistant statistics."""

import math

import numpy as np

from dia_tools.core.arrays import Array

SIGMA_PER_MAD = 1.4826


def compute_quantile(values: Array, quantile: float = 0.5) -> Array:
    """Return the midpoint `quantile` along the last axis, ignoring NaN; NaN if all are NaN.

    numpy's vectorized sort makes this several times faster than `np.nanmedian`.
    """
    ordered = np.sort(values, axis=-1)
    if ordered.size and not np.isnan(ordered[..., -1]).any():  # NaN sorts last
        index = (ordered.shape[-1] - 1) * quantile
        below, above = ordered[..., math.floor(index)], ordered[..., math.ceil(index)]
        return below + (above - below) / 2
    rank = np.maximum(np.count_nonzero(ordered == ordered, axis=-1) - 1, 0) * quantile
    below, above = (
        np.take_along_axis(ordered, np.asarray(index, int)[..., None], axis=-1)[..., 0]
        for index in (np.floor(rank), np.ceil(rank))
    )
    return below + (above - below) / 2


def compute_median(values: Array) -> float:
    """Return the median of all `values`, ignoring NaN; NaN if there are none."""
    return float(compute_quantile(np.ravel(values))) if np.size(values) else np.nan


def compute_weighted_median(values: Array, weights: Array) -> float:
    """Return the median of the `values` that have positive `weights`."""
    rows = np.flatnonzero(weights > 0)
    rows = rows[np.argsort(values[rows])]
    cumulative = np.cumsum(weights[rows])
    return float(values[rows[np.searchsorted(cumulative, cumulative[-1] / 2)]])


def compute_mad_sigma(values: Array) -> float:
    """Return the Gaussian σ that corresponds to the median absolute deviation of `values`."""
    return SIGMA_PER_MAD * compute_median(np.abs(values - compute_median(values)))


def compute_clipped_moments(values: Array, clip: float = 3.0) -> tuple[Array, Array, Array]:
    """Return mean, σ and count along the last axis, of `values` within `clip` σ of the median.

    Unlike the median and MAD, these are not quantized for integer input.
    """
    median = compute_quantile(values)
    offsets = values - median[..., None]
    distance = np.abs(offsets)
    limit = clip * compute_quantile(distance, 0.8) / 1.2816
    is_inlier = distance <= limit[..., None]
    count = np.count_nonzero(is_inlier, axis=-1)
    # Normalize by `limit`, so that squares stay in float32 range at any pixel scale.
    unit = np.where(limit > 0, limit, 1)
    offsets = np.where(is_inlier, offsets / unit[..., None], 0)
    mean = offsets.sum(axis=-1) / np.maximum(count, 1)
    variance = np.einsum("...i,...i->...", offsets, offsets) / np.maximum(count, 1) - mean**2
    variance_fraction = 0.9733  # of a Gaussian truncated at 3σ
    return median + mean * unit, np.sqrt(np.maximum(variance, 0) / variance_fraction) * unit, count


def fit_excess_scatter(
    values: Array, errors: Array, prior_mean: float, outlier_sigma: float
) -> float:
    """Return the maximum a posteriori s for zero-mean `values` of variance `errors`² + s².

    The model has 10% outliers of σ = `outlier_sigma` and an exponential prior on s with mean
    `prior_mean`.
    """
    trial = prior_mean * np.concatenate([[0], np.geomspace(0.01, 30, 48)])[:, None]

    def compute_density(variance: Array) -> Array:
        return np.exp(np.maximum(values**2 / (-2 * variance), -300)) / np.sqrt(variance)

    outliers = 0.1 * compute_density(errors**2 + outlier_sigma**2)
    likelihood = np.log(0.9 * compute_density(errors**2 + trial**2) + outliers)
    return float(trial[np.argmax(likelihood.sum(axis=1) - trial[:, 0] / prior_mean), 0])
