"""The saturation level of a frame, and the masks of saturated cores and bleed trails."""

import math

import cv2
import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.image import PixelData
from dia_tools.numerics.correlation import compute_smoothing_taps
from dia_tools.numerics.robust import compute_median
from dia_tools.numerics.sources import Peaks
from dia_tools.numerics.stamps import FWHM_PER_SIGMA, cut_stamps
from dia_tools.numerics.tiles import Tile, concatenate_parts, find_bounding_box, map_tiles
from dia_tools.prepare.background import measure_smoothing

_PEAK_COUNT, _STAMP_RADIUS = 60, 6
_TOP_LEVEL, _CORE_LEVEL, _BASE_LEVEL = 0.95, 0.4, 0.2  # fractions of a peak that define areas
# Above 0.75 of its peak, a Gaussian has 31% of its core area, and a galaxy less.
_SHOULDER_LEVEL, _MIN_SHOULDER_RATIO = 0.75, 0.36
_MIN_BASE_AREA = 6  # pixels; smaller peaks are cosmic rays
# The top area of a focused star is 6% of its core area. Defocus increases this ratio, so it is
# also compared with that of the fainter stars.
_FLAT_AREA_RATIO, _FLAT_AREA_FACTOR, _MIN_TOP_AREA = 0.18, 4, 5
_MIN_EQUAL_PIXELS, _MIN_EQUAL_STARS = 3, 5  # at exactly one value
_MIN_HEIGHT, _MIN_COMPARISON_HEIGHT = 100, 20  # σ, of a saturated and of a comparison star
_BRIGHT_FRACTION, _FAINT_FRACTION = 0.7, 0.6  # of the highest peak
# Fractions of a plateau below which pixels are linear: for an exact plateau, one divided by a
# flat field, and one with resampling ripples.
_EXACT_MARGIN, _FLAT_MARGIN, _RESAMPLED_MARGIN = 0.97, 0.9, 0.85
_RESAMPLED_TOLERANCE, _RESAMPLED_AREA_RATIO = 0.08, 1.5  # relative height; relative core area
_PEAK_LOSS_RANGE = 0.04, 0.4  # a smaller loss is within the margins above
_TRAIL_LENGTH, _TRAIL_WIDTH = 7, 11  # pixels: minimum length and maximum width of a bleed trail
_TRAIL_CONTRAST = 0.03  # of the saturation level: maximum signal next to a trail
_TRAIL_MARGIN = 16  # pixels of tile overlap; exceeds both trail dimensions
_STAR_THRESHOLD = 5  # σ of the signal next to a saturated run that identifies the star
_MIN_RESOLVED_AREA, _MIN_STAR_AREA = 12, 3  # pixels of core; for a usable area ratio, and area
_EXACT_TOLERANCE = 1e-3  # of the highest peak; plateaus this similar were clipped digitally
_MIN_ENLARGED_COUNT, _PEAKS_PER_ENLARGED = 3, 3  # fewer enlarged peaks can be blends or galaxies


def measure_saturation(data: PixelData, peaks: Peaks) -> float:
    """Return the pixel value above which the detector is saturated, or infinity.

    Stars saturate where the brightest `peaks` have flat tops. The header's level applies unless
    there is a lower plateau, or unless it lies far below the unsaturated stars.
    """
    x, y, sky, noise = (
        peaks.x[:_PEAK_COUNT],
        peaks.y[:_PEAK_COUNT],
        data.sky.median,
        data.noise.median,
    )
    stamps = cut_stamps(data.pixels, x, y, _STAMP_RADIUS, np.nan)
    stamps = stamps.reshape(len(x), (2 * _STAMP_RADIUS + 1) ** 2)
    values, local_sky = np.fmax.reduce(stamps, axis=1), data.sky.at(x, y)
    heights = values - local_sky
    equal_area = np.sum(stamps == values[:, None], axis=1)
    top_area, shoulder_area, core_area, base_area = (
        np.sum(stamps >= (local_sky + fraction * heights)[:, None], axis=1)
        for fraction in (_TOP_LEVEL, _SHOULDER_LEVEL, _CORE_LEVEL, _BASE_LEVEL)
    )
    max_height = heights[base_area >= _MIN_BASE_AREA].max(initial=0)
    is_bright = heights > max(_BRIGHT_FRACTION * max_height, _MIN_HEIGHT * noise)
    is_comparison = (heights < _FAINT_FRACTION * max_height) & (
        heights > _MIN_COMPARISON_HEIGHT * noise
    )
    area_ratio = top_area / np.maximum(core_area, 1)
    median_ratio = np.nan_to_num(
        compute_median(area_ratio[is_comparison & (core_area > _MIN_RESOLVED_AREA)])
    )
    is_flat = (top_area >= _MIN_TOP_AREA) & (
        area_ratio > max(_FLAT_AREA_RATIO, _FLAT_AREA_FACTOR * median_ratio)
    )
    is_clipped = equal_area >= _MIN_EQUAL_PIXELS
    # Where crowding inflates the noise, the level is the maximum common to several stars.
    is_at_maximum = is_clipped & (values == values.max(initial=0))
    is_saturated = ((is_flat | is_clipped) & is_bright) | (
        is_at_maximum & (is_at_maximum.sum() >= _MIN_EQUAL_STARS)
    )
    if is_saturated.any():
        is_exact = (
            np.ptp(values[is_saturated]) < _EXACT_TOLERANCE * max_height
            and is_clipped[is_saturated].any()
        )
        height = (_EXACT_MARGIN if is_exact else _FLAT_MARGIN) * (values[is_saturated].min() - sky)
    else:
        median_area = compute_median(core_area[is_comparison & (core_area > _MIN_STAR_AREA)])
        is_enlarged = core_area >= _RESAMPLED_AREA_RATIO * median_area
        is_enlarged &= shoulder_area > _MIN_SHOULDER_RATIO * core_area
        height = _measure_resampled_plateau(heights, is_enlarged, is_bright)
    header_height = (data.meta.saturation or math.inf) - sky
    if header_height > max(_MIN_COMPARISON_HEIGHT * noise, max_height / 2):
        height = min(height, _EXACT_MARGIN * header_height)
    return float(sky + height)


def _measure_resampled_plateau(heights: Array, is_enlarged: Array, is_bright: Array) -> float:
    """Return the height of a plateau with resampling ripples, or infinity.

    Saturated stars have equal `heights`, and cores that are both wider and flatter.
    """
    height = compute_median(np.sort(heights)[-_MIN_EQUAL_STARS:])
    is_at_plateau = is_bright & (np.abs(heights - height) < _RESAMPLED_TOLERANCE * height)
    enlarged_count = np.sum(is_at_plateau & is_enlarged)
    min_count = max(_MIN_ENLARGED_COUNT, is_at_plateau.sum() / _PEAKS_PER_ENLARGED)
    return _RESAMPLED_MARGIN * height if enlarged_count >= min_count else math.inf


def correct_for_smoothing(data: PixelData, level: float, fwhm: float) -> float:
    """Return the lowest peak of a star that was clipped at `level` and then resampled.

    Smoothing of variance v, measured from the noise correlation, lowers the peak of a star of
    variance σ² by the fraction v / σ².
    """
    if math.isinf(level):
        return level
    taps = compute_smoothing_taps(measure_smoothing(data.pixels, data.mask, data.sky))
    loss = min(2 * taps[0] / (fwhm / FWHM_PER_SIGMA) ** 2, _PEAK_LOSS_RANGE[1])
    return level - loss * (level - data.sky.median) if loss > _PEAK_LOSS_RANGE[0] else level


def mask_saturation(data: PixelData, level: float) -> None:
    """Set SATURATED on the pixels at or above `level`, and BLEED on their trails."""
    pixels, mask, empty_indices = data.pixels, data.mask, (np.empty(0, int), np.empty(0, int))
    noise = data.noise.median

    def find_saturated(tile: Tile) -> tuple[Array, ...]:
        flags = mask[tile.core]
        if pixels[tile.core].max() < level and not (flags & bits.SATURATED).any():
            return empty_indices
        is_above_level = (pixels[tile.core] >= level) & (flags & bits.NO_DATA == 0)
        return tile.get_coordinates(is_above_level | (flags & bits.SATURATED != 0))

    def find_trails(tile: Tile) -> tuple[Array, ...]:
        saturated = mask[tile.box] & bits.SATURATED
        if not saturated.any():
            return empty_indices
        is_trail, box = np.zeros(saturated.shape, bool), find_bounding_box(saturated, _TRAIL_MARGIN)
        sky = compute_median(pixels[tile.box][::8, ::8])
        is_trail[box] = _find_bleed_trails(saturated[box], pixels[tile.box][box], level, sky, noise)
        return tile.get_coordinates(is_trail[tile.inner])

    rows, columns = concatenate_parts(map_tiles(find_saturated, data.shape))
    mask[rows, columns] = bits.SATURATED
    if len(rows):
        mask[concatenate_parts(map_tiles(find_trails, data.shape, margin=_TRAIL_MARGIN))] = (
            bits.BLEED
        )


def _find_bleed_trails(
    saturated: Array, pixels: Array, level: float, sky: float, noise: float
) -> Array:
    """Return a mask of the thin saturated runs with no adjacent signal, and their borders."""
    is_trail = np.zeros(saturated.shape, bool)
    block = np.ones((3, 3), np.uint8)
    for direction in (1, -1):
        longitudinal = np.ones((_TRAIL_LENGTH, 1)[::direction], np.uint8)
        runs = cv2.morphologyEx(saturated, cv2.MORPH_OPEN, longitudinal, borderValue=(0,))
        if not runs.any():
            continue
        transverse = np.ones((1, _TRAIL_WIDTH)[::direction], np.uint8)
        adjacent_signal = cv2.morphologyEx(pixels, cv2.MORPH_OPEN, transverse) - sky
        # The adjacent signal of a narrow star is low too, but is the maximum along its trail.
        labels = np.asarray(cv2.connectedComponents(runs)[1], np.int32)
        is_run, maxima = runs > 0, np.zeros(labels.max() + 1, adjacent_signal.dtype)
        np.maximum.at(maxima, labels[is_run], adjacent_signal[is_run])
        is_star = is_run & (
            adjacent_signal > np.maximum(maxima[labels] / 2, _STAR_THRESHOLD * noise)
        )
        is_low_signal = (adjacent_signal < _TRAIL_CONTRAST * (level - sky)) & (
            cv2.dilate(is_star.view(np.uint8), block) == 0
        )
        is_trail |= (cv2.dilate((is_run & is_low_signal).view(np.uint8), block) > 0) & is_low_signal
    return is_trail
