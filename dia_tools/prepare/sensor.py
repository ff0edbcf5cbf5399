"""Detection of padding, overscan and color mosaics from the pixel values."""

import math

import cv2
import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.numerics.robust import (
    SIGMA_PER_MAD,
    compute_mad_sigma,
    compute_median,
    compute_quantile,
)
from dia_tools.numerics.sources import find_local_maxima
from dia_tools.prepare.background import measure_sky

_PADDING_TOLERANCE = 0.2  # σ; lossy compression dithers a constant by up to σ / 8
# Against a block of sky having the padding value by chance: 25 for independent pixels, times the
# four pixels over which resampling spreads a photon.
_PADDING_LOG_ODDS = 4 * 25
_PADDING_BLOCK = 5, 31  # pixels per axis: the smallest block, and one that suits any sky
_PADDING_CONTRAST = 4  # minimum ratio of the noise next to padding to the noise within it
_MAX_PADDING_VALUES, _MIN_PADDING_SAMPLES = 2, 6  # fewer flat samples occur by chance
_PADDING_STRIDES, _LARGE_FRAME_PIXELS = (4, 8), 2**22  # the coarser stride limits the run time
_EQUAL_PROBABILITY_RANGE = 1e-3, 0.99  # keeps the logarithm finite and nonzero
_BORDER_SIZE = 17  # pixels; the dilation that selects the sky next to padding
_MAX_OVERSCAN_FRACTION = 1 / 8  # of an axis
_OVERSCAN_STEP, _OVERSCAN_NOISE = 4.0, 0.8  # σ below the sky; fraction of the sky noise
_FAINT_STEP, _SOURCE_LEVEL = 0.8, 3  # σ of a pixel; a step's own error is 0.2 σ
_MIN_SOURCES, _MAX_SOURCE_RATIO = 5, 0.1  # expected in a strip; a lower ratio to that is no sky
_MIN_STEP_CONTRAST = 2  # to the change of level on either side, which a gradient has too
_MAX_OFFSET_LINES = 4
_CHANNEL_CONTRAST, _CHANNEL_SIGNIFICANCE = 0.25, 8  # σ of a pixel; σ of a channel's median
_CHANNEL_SIGNAL, _MIN_CHANNEL_PIXELS = 8, 50  # σ of the pixels that calibrate a channel; count
_TAPS = np.array([0.25, 0.5, 0.25], np.float32)  # their average has no mosaic pattern
_RESPONSE_CONTRAST = 0.08  # between channels; in a monochrome frame, noise gives less
_CHANNEL_SLICES = [np.s_[row::2, column::2] for row in (0, 1) for column in (0, 1)]
_CHANNEL_CLIP = 3  # σ; limits the effect of stars on the channel offsets
_MAX_SHARPNESS = 1.35  # that of a Gaussian of FWHM 2.7 px, which spans enough cells of a mosaic
_HOT_PIXEL_SHARPNESS = 2.5  # a single pixel has 4
_MIN_RESPONSE = 0.1  # limits the noise amplification of a channel without signal
_MIN_PLATEAU_PIXELS = 3  # fewer pixels share the maximum by chance
_SAMPLE_LINES = 96  # limits the run time


def _sample_rows(plane: Array) -> Array:
    """Return rows at an odd stride, which samples both rows of a color mosaic."""
    return plane[:: len(plane) // _SAMPLE_LINES | 1]


def _measure_pixel_noise(pixels: Array, flags: Array, value: int = 1) -> float:
    """Return σ where `flags` equal `value`, from fourth differences, to which stars add little."""
    rows = np.where(_sample_rows(flags) == value, _sample_rows(pixels), np.nan)
    differences = np.abs(np.diff(rows, 4, axis=1)) / math.sqrt(70)
    return SIGMA_PER_MAD * float(np.nan_to_num(compute_median(differences[differences > 0])))


def mask_padding(pixels: Array, mask: Array) -> None:
    """Set NO_DATA on areas of one constant value, such as a border of zeros.

    A value nearer to the maximum than to the sky is the plateau of a saturated star.
    """
    tolerance = _PADDING_TOLERANCE * _measure_pixel_noise(pixels, mask, 0)
    step = _PADDING_STRIDES[pixels.size >= _LARGE_FRAME_PIXELS]
    height, width = pixels.shape
    blocks = np.stack(
        [pixels[i : height - 2 + i : step, j : width - 2 + j : step] for i, j in np.ndindex(3, 3)]
    )
    subsampled = blocks[0]
    values = subsampled[np.ptp(blocks, axis=0) <= 2 * tolerance]
    finite = subsampled[np.isfinite(subsampled)]
    values = np.sort(values[values < (finite.max(initial=-np.inf) + compute_median(finite)) / 2])
    for _ in range(_MAX_PADDING_VALUES):
        if len(values) < _MIN_PADDING_SAMPLES:
            break
        value = values[len(values) // 2]
        values = values[np.abs(values - value) > 2 * tolerance]
        is_equal = (np.abs(pixels - value) <= tolerance).view(np.uint8)
        # In a photon-counting frame most sky pixels are equal too, so the block must be larger.
        sky_flags = is_equal[_apply_opening(is_equal, _PADDING_BLOCK[1]) == 0]
        probability = np.clip(sky_flags.mean() if len(sky_flags) else 0, *_EQUAL_PROBABILITY_RANGE)
        size = math.sqrt(_PADDING_LOG_ODDS / -math.log(probability))
        is_padding = _apply_opening(is_equal, max(int(size) | 1, _PADDING_BLOCK[0])) > 0
        # Crowding inflates the tolerance, but a dark region of sky is as noisy as its border.
        dilated = cv2.dilate(is_padding.view(np.uint8), np.ones((_BORDER_SIZE,) * 2, np.uint8))
        border_noise = _measure_pixel_noise(pixels, (dilated > 0) & ~is_padding)
        if _PADDING_CONTRAST * _measure_pixel_noise(pixels, is_padding) <= border_noise:
            mask[is_padding] |= bits.NO_DATA


def _apply_opening(flags: Array, size: int) -> Array:
    """Return the morphological opening of `flags` by a square of `size` pixels."""
    return cv2.morphologyEx(flags, cv2.MORPH_OPEN, np.ones((size, size), np.uint8))


def mask_overscan(pixels: Array, mask: Array) -> None:
    """Set NO_DATA on edge strips that are unilluminated, or offset by the start of the readout."""
    for plane, flags in ((pixels, mask), (pixels.T, mask.T)):
        for edge in (np.s_[:], np.s_[:, ::-1]):
            flags[edge][:, : _find_overscan_width(plane[edge], flags[edge])] |= bits.NO_DATA


def _find_overscan_width(plane: Array, flags: Array) -> int:
    """Return the number of leading columns of `plane` that are not sky."""
    margin = np.s_[:, : int(plane.shape[1] * _MAX_OVERSCAN_FRACTION) + 8]
    lines = np.where(_sample_rows(flags[margin]), np.nan, _sample_rows(plane[margin])).T
    # Both colors of a mosaic count equally, and only lines of the same colors are compared.
    level = (compute_quantile(lines[:, ::2]) + compute_quantile(lines[:, 1::2])) / 2
    noise = compute_quantile(np.abs(lines[:, 2:] - lines[:, :-2]))  # 0.95 σ
    steps = level[5:-2] - level[1:-6]
    source_columns = None
    for index in np.flatnonzero(steps > _FAINT_STEP * noise[4:-3])[::-1] + 1:
        outer, inner = slice(0, index + 1), slice(index + 3, index + 7)
        sky_noise, outer_level = compute_median(noise[inner]), compute_median(level[outer])
        step = compute_median(level[inner]) - outer_level
        has_less_noise = compute_median(noise[outer]) < _OVERSCAN_NOISE * sky_noise
        if min(step, steps[index - 1]) > _OVERSCAN_STEP * sky_noise and has_less_noise:
            return int(index) + 2
        # If the sky is fainter than the read noise, only its stars distinguish it from overscan.
        trend = abs(level[index + 6] - level[index + 3]) + abs(level[index] - outer_level)
        if step > max(_FAINT_STEP * sky_noise, _MIN_STEP_CONTRAST * trend) and sky_noise:
            if source_columns is None:
                source_columns = _find_source_columns(plane, flags, sky_noise)
            area_fraction = np.count_nonzero(flags[:, :index] == 0) / np.count_nonzero(flags == 0)
            expected_count = len(source_columns) * area_fraction
            count = np.count_nonzero(source_columns < index)
            if count <= _MAX_SOURCE_RATIO * (expected_count - _MIN_SOURCES):
                return int(index) + 2
    # A gradient of the sky, unlike an offset of the first lines, continues inwards.
    steps = np.abs(level[2:] - level[:-2])
    is_offset = steps[:-2] > _OVERSCAN_STEP * (noise[2:-2] + steps[2:])
    is_offset &= noise[2:-2] > 0  # with under one count per pixel, the medians are rounded
    return int(np.flatnonzero(is_offset[:_MAX_OFFSET_LINES]).max(initial=-1)) + 1


def _find_source_columns(plane: Array, flags: Array, noise: float) -> Array:
    """Return the column of each maximum that is broader than a hot pixel."""
    rows = slice(_MAX_OFFSET_LINES, -_MAX_OFFSET_LINES)
    signal = np.nan_to_num(plane[rows] - compute_quantile(_sample_rows(plane).T))
    smoothed = cv2.blur(cv2.medianBlur(signal, 3), (3, 3))
    smoothed -= cv2.blur(smoothed, (_BORDER_SIZE,) * 2)
    return np.nonzero(find_local_maxima(smoothed, _SOURCE_LEVEL * noise) & (flags[rows] == 0))[1]


def equalize_color_channels(pixels: Array, mask: Array, is_declared: bool = False) -> None:
    """Equalize the sky level and the response of the four channels of a color mosaic, in place.

    A mosaic is recognized by its channels' sky levels, or, if it `is_declared` in the header, by
    their responses: the median ratio of bright pixels to their [1 2 1] × [1 2 1] average.
    """
    samples = [
        _sample_rows(np.where(_sample_rows(mask[p]), np.nan, _sample_rows(pixels[p])))
        for p in _CHANNEL_SLICES
    ]
    noise = compute_mad_sigma(np.diff(samples[0], axis=1)) / math.sqrt(2)
    contrast = max(_CHANNEL_CONTRAST, _CHANNEL_SIGNIFICANCE / math.sqrt(samples[0].size)) * noise
    height, width = (min(sample.shape[axis] for sample in samples) for axis in (0, 1))
    first = samples[0][:height, :width]
    # Means of clipped differences, since a median of integer counts is rounded.
    limit = _CHANNEL_CLIP * noise
    offsets = [
        np.nan_to_num(s[:height, :width] - first).clip(-limit, limit).mean() for s in samples
    ]
    if not np.ptp(offsets) > contrast > 0:
        # Demosaiced frames often retain the card.
        signal = pixels - measure_sky(pixels, mask).over() if is_declared else None
        if signal is None or np.ptp(_measure_responses(signal, mask, noise)) < _RESPONSE_CONTRAST:
            return
    plateau = pixels >= np.nanmax(pixels)
    if np.count_nonzero(plateau) >= _MIN_PLATEAU_PIXELS:  # scaling would split its level
        mask[plateau] |= bits.SATURATED
    skies = [
        measure_sky(np.ascontiguousarray(pixels[p]), mask[p].copy()).over() for p in _CHANNEL_SLICES
    ]
    for phase, sky in zip(_CHANNEL_SLICES, skies, strict=True):
        pixels[phase] -= sky
    responses = _measure_responses(pixels, mask, noise)
    for phase, response in zip(_CHANNEL_SLICES, responses / responses.mean(), strict=True):
        pixels[phase] /= np.float32(response)
    sky = np.mean([sky[: skies[-1].shape[0], : skies[-1].shape[1]] for sky in skies], axis=0)
    _smooth_undersampled_mosaic(pixels, mask, _CHANNEL_SIGNAL * noise)
    pixels += cv2.resize(sky, pixels.shape[::-1])


def _measure_responses(signal: Array, mask: Array, noise: float) -> Array:
    """Return each channel's response in the sky-subtracted `signal`; 1 without bright pixels."""
    average = cv2.sepFilter2D(np.where(mask, np.float32(np.nan), signal), -1, _TAPS, _TAPS)
    is_bright = average > _CHANNEL_SIGNAL * noise
    ratios = [signal[p][is_bright[p]] / average[p][is_bright[p]] for p in _CHANNEL_SLICES]
    if min(map(len, ratios)) < _MIN_CHANNEL_PIXELS:
        return np.ones(len(ratios))
    return np.array([compute_median(ratio) for ratio in ratios]).clip(_MIN_RESPONSE)


def _smooth_undersampled_mosaic(signal: Array, mask: Array, threshold: float) -> None:
    """Replace `signal` with its average if stars are so sharp that their flux would depend on their
    color and position in the mosaic. Sharpness is signal / average at the peaks."""
    is_valid = mask & (bits.NO_DATA | bits.BAD) == 0
    total, weight = (
        cv2.sepFilter2D(np.where(is_valid, values, np.float32(0)), -1, _TAPS, _TAPS)
        for values in (signal, np.float32(1))
    )
    average = total / np.maximum(weight, 1e-3)
    is_peak = find_local_maxima(average, threshold) & (mask == 0)
    ratios = signal[is_peak] / average[is_peak]
    if compute_median(ratios[ratios < _HOT_PIXEL_SHARPNESS]) > _MAX_SHARPNESS:
        np.copyto(signal, average, where=is_valid)
