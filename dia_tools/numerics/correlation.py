"""Noise correlation between adjacent pixels, as caused by resampling."""

import cv2
import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.numerics.robust import compute_clipped_moments, compute_median

_MAX_CORRELATION = 0.65  # three taps cannot exceed 1 / √2


def compute_smoothing_taps(correlation: float) -> Array:
    """Return unit-sum taps ∝ (t, 1, t) that give white noise `correlation` = 2t / (1 + 2t²)."""
    tap = correlation / (1 + np.sqrt(1 - 2 * correlation**2))
    return np.array([tap, 1, tap]) / (1 + 2 * tap)


def smooth_separable(pixels: Array, x_taps: Array, y_taps: Array) -> Array:
    return cv2.sepFilter2D(pixels, -1, x_taps, y_taps, borderType=cv2.BORDER_REFLECT)


def measure_correlation(pixels: Array, mask: Array, sample_count: int = 500_000) -> float:
    """Return the correlation ρ of adjacent pixels in a row, from the fainter half of a sample.

    Second differences have variance σ² (6 - 8ρ) at lag 1 and about 6σ² at lag 2.
    """
    rows = slice(None, None, max(pixels.size // sample_count, 1))
    width = pixels.shape[1] // 5 * 5
    segments = pixels[rows, :width].reshape(-1, 5).astype(float)
    segments = segments[~mask[rows, :width].reshape(-1, 5).any(axis=1)]
    level = segments.sum(axis=1)
    segments = segments[level <= compute_median(level)]
    if len(segments) < 200:
        return 0.0
    sigma_lag1, sigma_lag2 = (
        compute_clipped_moments(segments @ taps)[1] for taps in ([0, 1, -2, 1, 0], [1, 0, -2, 0, 1])
    )
    if not sigma_lag2:
        return 0.0
    variance_ratio = (sigma_lag1 / sigma_lag2) ** 2
    return float(np.clip(0.75 * (1 - variance_ratio), 0, _MAX_CORRELATION))
