"""Measurement of the sky level and noise, without header values."""

import math

import cv2
import numpy as np

from dia_tools.core.arrays import Array, Shape
from dia_tools.core.image import PixelData
from dia_tools.core.mesh import Mesh
from dia_tools.numerics.background import (
    CellGrid,
    compute_cell_medians,
    compute_cell_statistics,
    denoise_cells,
    fill_gaps,
    fit_trend,
    median_filter_cells,
    smooth_cells,
)
from dia_tools.numerics.correlation import measure_correlation
from dia_tools.numerics.robust import compute_clipped_moments, compute_median, compute_quantile

SKY_CELL, _CELL_PER_FWHM = 64, 8  # the former in pixels
_SKY_SAMPLES, _NOISE_SAMPLES = 12, 24  # per cell and axis
_LARGE_SIZE, _LARGE_NOISE_SAMPLES = 2**22, 16  # pixels; many cells are averaged in such a frame
_MIN_LAG = 2  # pixels this far apart are independent even after one resampling
_MAX_EQUAL_FRACTION = 0.15  # of sky pixel pairs; above it the counts are too few to be Gaussian
_BOX_SIZES = 1, 3, 5, 9, 15  # pixels; the largest suffices for 0.02 counts per pixel
_MIN_CORRELATION, _CORRELATION_SAMPLES = 0.25, 50_000  # a weaker correlation barely lowers σ
_MAX_NOISE_FACTOR = 1.3  # allows for noise that differs between pixels, as after demosaicing
_CROWDED_SKEW = 2.8  # upper over lower half-width of the pixel distribution
_FLOOR_QUANTILE, _FLOOR_OFFSET = 0.05, 1.9  # that quantile lies 1.64σ below an empty sky
_GLOBAL_SAMPLES, _FLOOR_SAMPLES = 64, 8  # per cell and axis
_CORRELATED_BOX = 5  # pixels; wider than a resampling kernel
_SIGMA_QUANTILES = 0.16, 0.5, 0.84  # -1σ, 0 and +1σ of a Gaussian
_SKY_SMOOTHING = 0.7  # σ in cells; suppresses the sampling noise of single cells
_TREND_ORDER = 3  # follows vignetting and moonlight
_NOISE_CELLS = 8  # per axis; resolves vignetting
_SIGMA_EFFICIENCY = 1.5  # a clipped σ of n samples has a relative variance of 1 / (1.5 n)


def choose_cell_size(fwhm: float) -> float:
    """Return the size in pixels of sky cells that do not follow the wings of stars of `fwhm`."""
    return max(SKY_CELL, _CELL_PER_FWHM * fwhm)


def build_global_grid(shape: Shape) -> CellGrid:
    """Return a grid of one cell, for statistics of a whole frame of `shape`."""
    return CellGrid.build(shape, math.inf, _GLOBAL_SAMPLES)


def measure_background(pixels: Array, mask: Array, cell: float = SKY_CELL) -> tuple[Mesh, Mesh]:
    """Return the sky level and its σ. The σ is NaN if no part of the frame has noise.

    Skies of a few counts per pixel are measured on box averages, whose noise is nearly Gaussian.
    """
    grid = build_global_grid(pixels.shape)
    for size in _BOX_SIZES:
        averages, flags = _average_boxes(pixels, mask, size)
        values, shifted = (grid.sample(averages, 0, step) for step in (0, size + _MIN_LAG))
        is_usable = grid.sample(flags) == 0
        if np.sum((values == shifted) & is_usable) <= _MAX_EQUAL_FRACTION * is_usable.sum():
            break
    sky, noise = (
        measure_sky(averages, flags, cell),
        _measure_noise(averages, flags, max(size, _MIN_LAG)),
    )
    if size == 1 and (correlation := measure_smoothing(pixels, mask, sky)) > _MIN_CORRELATION:
        # Smoothing lowers the noise of a pixel by 1 + 2ρ, but not that on the scale of a star.
        # Box averages measure the latter directly, but crowding inflates them.
        boxes = _average_boxes(pixels, mask, _CORRELATED_BOX)
        box_noise = _measure_noise(*boxes, _CORRELATED_BOX + _MIN_LAG) * _CORRELATED_BOX
        noise *= min(np.median(box_noise / noise), _MAX_NOISE_FACTOR * (1 + 2 * correlation))
    return sky, Mesh(noise * size, pixels.shape)


def measure_smoothing(pixels: Array, mask: Array, sky: Mesh) -> float:
    """Return the correlation of adjacent pixels due to resampling, or 0 if faint stars cover the
    sky, which correlates the pixels too."""
    grid = build_global_grid(pixels.shape)
    signal = np.where(grid.sample(mask), np.nan, grid.sample(pixels) - grid.evaluate(sky)).ravel()
    lower, median, upper = (compute_quantile(signal, fraction) for fraction in _SIGMA_QUANTILES)
    is_crowded = upper - median > _CROWDED_SKEW * (median - lower)
    return 0.0 if is_crowded else measure_correlation(pixels, mask, _CORRELATION_SAMPLES)


def _average_boxes(pixels: Array, mask: Array, size: int) -> tuple[Array, Array]:
    """Return the means of boxes of `size` pixels per axis, and a mask of the incomplete ones."""
    if size == 1:
        return pixels, mask
    averages = cv2.blur(np.where(mask, np.float32(0), pixels), (size, size))
    return averages, cv2.dilate(mask, np.ones((size, size), np.uint8))


def measure_sky(pixels: Array, mask: Array, cell: float = SKY_CELL) -> Mesh:
    """Return the sky level of `pixels`, smoothed over about two cells of `cell` pixels."""
    grid = CellGrid.build(pixels.shape, cell, _SKY_SAMPLES)
    samples = np.where(grid.sample(mask), np.nan, grid.sample(pixels))
    # A gradient would widen each cell's distribution, and a median filter flattens it at the edges.
    trend = fit_trend(fill_gaps(compute_cell_medians(samples).astype(float)), _TREND_ORDER)
    level, _, _ = compute_cell_statistics(samples - grid.evaluate(Mesh(trend, pixels.shape)))
    level = smooth_cells(median_filter_cells(fill_gaps(level)), _SKY_SMOOTHING)
    return Mesh(trend + level, pixels.shape)


def measure_sky_floor(data: PixelData) -> Mesh:
    """Return the sky, lowered to the minima between the stars where faint stars cover it."""
    grid = CellGrid.build(data.shape, SKY_CELL, _FLOOR_SAMPLES)
    signal = grid.sample(data.pixels) - grid.evaluate(data.sky)
    signal[grid.sample(data.mask) != 0] = np.nan
    noise = data.noise.resample(grid.cells).values
    minima = compute_quantile(signal, _FLOOR_QUANTILE) + _FLOOR_OFFSET * noise
    return Mesh(data.sky.values + np.minimum(median_filter_cells(fill_gaps(minima)), 0), data.shape)


def _measure_noise(pixels: Array, mask: Array, lag: int) -> Array:
    """Return σ per cell from second differences, to which gradients and crowding add little."""
    grid = CellGrid.build(
        pixels.shape,
        np.clip(max(pixels.shape) / _NOISE_CELLS, SKY_CELL, 2 * SKY_CELL),
        _NOISE_SAMPLES if pixels.size < _LARGE_SIZE else _LARGE_NOISE_SAMPLES,
    )
    center = np.where(grid.sample(mask), np.nan, grid.sample(pixels))
    neighbors = [(0, lag), (0, -lag), (lag, 0), (-lag, 0)]
    differences = np.sum([grid.sample(pixels, *step) - center for step in neighbors], axis=0)
    curvature = differences / np.float32(np.sqrt(20))
    # In white noise the mean of the five pixels is independent of their curvature, so a cut on
    # that mean removes the stars without biasing σ.
    level = center + differences / 5
    _, sigma, _ = compute_cell_statistics(curvature)
    is_sky = level < (compute_clipped_moments(level)[0] + np.nan_to_num(sigma) / 2)[..., None]
    _, sigma, count = compute_cell_statistics(np.where(is_sky, curvature, np.nan))
    if np.isnan(sigma).all():
        return np.full((1, 1), np.nan)
    error = 1 / np.sqrt(_SIGMA_EFFICIENCY * compute_median(count[sigma > 0]))
    # Odd reflection preserves the steep rise in the corners of a flat-fielded, vignetted frame.
    padded = np.pad(np.log(fill_gaps(sigma)), 1, "reflect", reflect_type="odd")
    filtered = median_filter_cells(padded)[1:-1, 1:-1]
    return np.exp(denoise_cells(filtered, error))
