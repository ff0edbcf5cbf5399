"""Peak detection and Gaussian-weighted moments."""

from typing import NamedTuple

import cv2
import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.image import PixelData
from dia_tools.core.sources import Sources
from dia_tools.numerics.robust import SIGMA_PER_MAD, compute_quantile
from dia_tools.numerics.stamps import FWHM_PER_SIGMA, cut_stamps
from dia_tools.numerics.tiles import Tile, concatenate_parts, map_tiles

SMOOTHING_SIGMA = 1.2  # pixels; near the matched filter for a FWHM of 1.5 to 6
_SMOOTHED_NOISE = 1 / (2 * np.sqrt(np.pi) * SMOOTHING_SIGMA)  # of unit white noise
_BACKGROUND_SIZE, _BACKGROUND_STEP = 28, 4  # pixels: local background box, and its sampling
_PEAK_THRESHOLD = 5.0  # σ
_MAX_MOMENT_RATIO = 0.95  # weighted over window variance; at 1 the source is infinitely wide
_MIN_WINDOW_VARIANCE = 1.1  # px²; with less, moments depend on the subpixel position
_SHAPE_ERROR = 1.3  # of ln FWHM, times the S/N
_BORDER_NOISE = 1.2  # σ; the scatter of a short border reaches this by chance
_MAX_PEAKS = 3000


class Peaks(NamedTuple):
    """Local maxima of the smoothed pixels, highest first."""

    x: Array
    y: Array
    height: Array


def find_local_maxima(values: Array, floor: float, radius: int = 1) -> Array:
    """Return a mask of the pixels above `floor` that no pixel within `radius` exceeds."""
    return (values > floor) & (
        values >= cv2.dilate(values, np.ones((2 * radius + 1,) * 2, np.uint8))
    )


def find_peaks(data: PixelData) -> Peaks:
    """Return the highest peaks that lie 5σ above the local background."""
    floor = 0.6 * _PEAK_THRESHOLD * _SMOOTHED_NOISE * data.noise.median

    def search_tile(tile: Tile) -> tuple[Array, ...]:
        contrast: Array = cv2.GaussianBlur(data.pixels[tile.box], (7, 7), SMOOTHING_SIGMA)
        size = contrast.shape[::-1]
        coarse = cv2.resize(contrast, [-(-length // _BACKGROUND_STEP) for length in size])
        background = cv2.blur(coarse, (_BACKGROUND_SIZE // _BACKGROUND_STEP,) * 2)
        contrast -= cv2.resize(background, size)
        is_peak = find_local_maxima(contrast, floor, radius=2)[tile.inner]
        return *tile.get_coordinates(is_peak), contrast[tile.inner][is_peak]

    y, x, height = concatenate_parts(map_tiles(search_tile, data.shape, _BACKGROUND_SIZE // 2 + 2))
    order = np.argsort(-height, kind="stable")[:_MAX_PEAKS]
    threshold = _PEAK_THRESHOLD * _SMOOTHED_NOISE * data.noise.at(x[order], y[order])
    order = order[height[order] > threshold]
    return Peaks(*(values[order].astype(float) for values in (x, y, height)))


def measure_sources(
    data: PixelData, x: Array, y: Array, fwhm: float, is_adaptive: bool = False
) -> Sources:
    """Return the moments at (x, y) under a circular Gaussian window of `fwhm` pixels.

    A source of variance C seen through a window of variance w has moments M = (1/C + 1/w)⁻¹.
    If `is_adaptive`, each window converges to its source's C, with `fwhm` as the upper limit.
    Where the centroid or the window does not converge, `snr` is 0.
    """
    radius = int(1.5 * fwhm) + (0 if is_adaptive else 2)
    sky_noise = data.noise.at(x, y)
    stamps, border_scatter = _cut_normalized_stamps(data, x, y, radius, sky_noise)
    steps = np.arange(-radius, radius + 1, dtype=np.float32)
    center = np.stack([x - np.rint(x), y - np.rint(y)]).astype(np.float32)
    max_window = max((fwhm / FWHM_PER_SIGMA) ** 2, _MIN_WINDOW_VARIANCE)
    window = np.full(len(x), SMOOTHING_SIGMA**2 if is_adaptive else max_window, np.float32)
    for remaining in reversed(range(8 if is_adaptive else 5)):
        offsets = steps - center[:, :, None]
        weight = np.exp(np.maximum(offsets * offsets / (-2 * window[:, None]), -40))
        along_x, along_y = np.stack([weight, weight * offsets, weight * offsets * offsets], axis=2)
        sums = along_y @ stamps @ along_x.transpose(0, 2, 1)
        total = np.maximum(sums[:, 0, 0], 1e-3)
        mean = np.stack([sums[:, 0, 1], sums[:, 1, 0]]) / total
        diagonal = np.stack([sums[:, 0, 2], sums[:, 2, 0]]) / total - mean**2
        xy = sums[:, 1, 1] / total - mean[0] * mean[1]
        step = _compute_newton_step(mean, diagonal / window, xy / window)
        center = (center + step).clip(-radius / 2, radius / 2)
        ratio = (diagonal.sum(axis=0) / (2 * window)).clip(1e-3, _MAX_MOMENT_RATIO)
        variance = window * ratio / (1 - ratio)
        if is_adaptive and remaining:
            # Alone, `variance` oscillates on a ring and 2M converges slowly on a Gaussian.
            window = np.sqrt(variance * 2 * ratio * window).clip(_MIN_WINDOW_VARIANCE, max_window)
    ellipticity = (diagonal[0] - diagonal[1] + 2j * xy) / (2 * ratio * window)
    minor_ratio = (ratio * (1 - np.abs(ellipticity))).clip(1e-3, _MAX_MOMENT_RATIO)
    is_valid = (np.hypot(*step) < 0.1) & (np.hypot(*center) < 1.5 + np.sqrt(window))
    is_valid &= minor_ratio < _MAX_MOMENT_RATIO
    if is_adaptive:  # a trail widens its window without limit
        is_valid &= variance < 1.06 * window
    else:  # a trail fills the window along its length only
        is_valid &= (2 * ratio - minor_ratio < 0.9) | (minor_ratio > 0.7)
    snr = total / np.sqrt(np.pi * window + 2 / 3 * total / (data.effective_gain * sky_noise))
    # Structure on the border, unlike noise, does not average out over the window.
    confusion = np.sqrt(np.fmax(border_scatter**2 - _BORDER_NOISE**2, 0)) * np.pi * window / total
    return Sources(
        np.rint(x) + center[0],
        np.rint(y) + center[1],
        total / (1 - ratio) * sky_noise,
        np.where(is_valid, snr, 0).astype(float),
        FWHM_PER_SIGMA * np.sqrt(variance, dtype=float),
        FWHM_PER_SIGMA * np.sqrt(window * minor_ratio / (1 - minor_ratio), dtype=float),
        ellipticity.astype(complex),
        _SHAPE_ERROR * np.hypot(1 / snr, confusion, dtype=float),
        *np.full((2, len(x)), np.nan),
    )


def _cut_normalized_stamps(
    data: PixelData, x: Array, y: Array, radius: int, noise: Array
) -> tuple[Array, Array]:
    """Return stamps minus the plane through their border, and its scatter, over `noise`."""
    stamps = cut_stamps(data.pixels, x, y, radius, np.nan)
    stamps -= data.sky.at(x, y).astype(np.float32)[:, None, None]
    stamps /= noise[:, None, None].astype(np.float32)

    def cut_edges() -> Array:
        return np.stack([stamps[:, 0], stamps[:, -1], stamps[:, :, 0], stamps[:, :, -1]], axis=1)

    # The gradient of a host or nebula would shift the centroid and widen an adaptive window.
    slopes = np.nan_to_num(np.diff(compute_quantile(cut_edges()).reshape(-1, 2, 2))) / (2 * radius)
    ramps = slopes * np.arange(-radius, radius + 1, dtype=np.float32)
    stamps -= ramps[:, 0, :, None] + ramps[:, 1, None, :]
    border = cut_edges().reshape(len(x), 4 * (2 * radius + 1))
    level = compute_local_level(border)
    stamps -= level[:, None, None]
    return np.nan_to_num(stamps, copy=False), SIGMA_PER_MAD * compute_quantile(
        np.abs(border - level[:, None])
    )


def compute_local_level(samples: Array) -> Array:
    """Return the background of each row of `samples`, which are in σ and may contain NaN.

    This is the mean after clipping to the median ± 3.5σ. Unlike the median itself, it is unbiased
    for skies of under one count per pixel; bright neighbors are excluded, not clipped.
    """
    median = compute_quantile(samples)
    offsets = samples - median[:, None]
    is_sky = np.abs(offsets) < 3.5
    return median + np.where(is_sky, offsets, 0).sum(axis=1) / np.maximum(is_sky.sum(axis=1), 1)


def _compute_newton_step(mean: Array, diagonal: Array, xy: Array) -> Array:
    """Return (I - M / w)⁻¹ mean, the step to the centroid, damped where M approaches w."""
    xx, yy = np.clip(1 - diagonal, 0, 1) + 0.05
    xy = xy.clip(-0.9 * np.sqrt(xx * yy), 0.9 * np.sqrt(xx * yy))
    step = np.stack([yy * mean[0] + xy * mean[1], xx * mean[1] + xy * mean[0]]) / (xx * yy - xy**2)
    return step.clip(-1, 1)
