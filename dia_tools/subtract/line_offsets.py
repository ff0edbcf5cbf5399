"""Offsets of whole rows or columns of a difference, such as a bias ramp along one edge."""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dia_tools.core.arrays import Array
from dia_tools.numerics.robust import compute_mad_sigma, compute_quantile
from dia_tools.subtract.engine import RawDifference

_SAMPLE_COUNT = 64  # pixels per line, at most
_MIN_SAMPLE_COUNT = 24  # independent pixels per line, so that no source covers half of them
_TREND_RADIUS, _TREND_STEP = 96, 8  # lines; wider structure is left to the background mesh
_THRESHOLD = 5 * 1.25  # 5σ of a median, times √n


def remove_line_offsets(planes: RawDifference, flux_per_level: float, fwhm: float) -> None:
    """Subtract in place the median of each line, around the lines where it is significant."""
    for orient in (np.asarray, np.transpose):
        flux = orient(planes.flux)
        sample = np.s_[:, :: max(flux.shape[1] // _SAMPLE_COUNT, int(2 * fwhm), 1)]
        values = np.where(orient(planes.mask)[sample], np.nan, flux[sample])
        counts = np.count_nonzero(np.isfinite(values), axis=1)
        medians = np.where(counts >= _MIN_SAMPLE_COUNT, compute_quantile(values), np.nan)
        sigma = compute_mad_sigma((values - medians[:, None])[::4])
        offsets = np.nan_to_num(medians - _compute_trend(medians))
        is_significant = np.abs(offsets) * np.sqrt(counts) > _THRESHOLD * sigma
        if is_significant.any():
            footprint = np.ones((2 * int(3 * fwhm) + 1, 1), np.uint8)
            rows = np.flatnonzero(cv2.dilate(is_significant[:, None].view(np.uint8), footprint))
            # All pixels of these lines give a more precise median than the sample.
            values = np.where(orient(planes.mask)[rows], np.nan, flux[rows])
            offsets = np.nan_to_num(offsets[rows] + compute_quantile(values) - medians[rows])
            flux[rows] -= offsets[:, None]
            orient(planes.pixels)[rows] -= offsets[:, None] / flux_per_level


def _compute_trend(values: Array) -> Array:
    """Return the running median of `values`. A gradient is removed first, for the ends."""
    slope = np.nan_to_num(compute_quantile(values[_TREND_STEP:] - values[:-_TREND_STEP]))
    ramp = slope * np.arange(len(values)) / _TREND_STEP
    padded = np.pad(values - ramp, _TREND_RADIUS, constant_values=np.nan)
    return ramp + compute_quantile(sliding_window_view(padded, 2 * _TREND_RADIUS + 1)[:, ::4])
