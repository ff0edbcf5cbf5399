"""Additive patterns of the readout: bias steps between amplifiers, and row or column banding."""

from collections.abc import Iterator
from operator import itemgetter

import cv2
import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.mesh import Mesh
from dia_tools.numerics.robust import compute_clipped_moments, compute_mad_sigma, compute_quantile

_SAMPLE_COUNT = 128  # pixels sampled per half line; limits the run time
_SOURCE_SIZE, _SOURCE_LEVEL = 7, 0.6  # pixels averaged, and their level in σ, that mark a source
_TREND_WIDTH = 30  # lines; wider structure is part of the sky model
_CLIP = 4  # σ; limits the effect of stars
_BANDING_RATIO = 2.0  # scatter of the sum of both halves over that of their difference
_STEP_THRESHOLD = 6.0  # σ; noise exceeds it in 2 of 10⁹ lines
_STEP_WIDTH, _STEP_TOLERANCE = 6, 0.35  # lines on each side that confirm a step; fractional
_WIDTHS = 1, 2, 3, _STEP_WIDTH  # of the strips that measure a step
_MAX_STEP_COUNT = 16  # per axis; more steps are not boundaries between amplifiers


def remove_readout_offsets(pixels: Array, mask: Array, sky: Mesh, noise: float) -> bool:
    """Subtract significant steps and bands from `pixels` in place; return whether there were any.

    Steps are searched in each half of the lines, since amplifiers are often quadrants.
    """
    edges, has_bands = [], False
    for orient_plane in (np.asarray, np.transpose):
        plane, flags = orient_plane(pixels), orient_plane(mask)
        quarter = plane.shape[1] // 4
        halves = np.s_[:, : plane.shape[1] // 2], np.s_[:, plane.shape[1] // 2 :]
        first, second, inner = (
            _measure_line_differences(plane[part], flags[part], noise)
            for part in (*halves, np.s_[:, quarter:-quarter])
        )
        # A band is equal in the left and right halves of a line and, unlike a central galaxy, in
        # its inner and outer halves.
        total = first + second
        scatter = max(compute_mad_sigma(first - second), compute_mad_sigma(total - 2 * inner))
        if compute_mad_sigma(total) > _BANDING_RATIO * scatter > 0:
            signal = np.where(flags, np.nan, plane - orient_plane(sky.over()))
            plane -= _measure_bands(signal, noise)[:, None]
            has_bands = True
        steps = {
            int(index)
            for half, difference in zip(halves, (first, second), strict=True)
            for index in _find_steps(plane[half], flags[half], difference)
        }
        edges.append([0, *(sorted(steps) if len(steps) <= _MAX_STEP_COUNT else ()), len(plane)])
    if has_steps := max(map(len, edges)) > 2:
        _remove_block_offsets(pixels, mask, *edges)
    return has_bands or has_steps


def _measure_line_differences(lines: Array, flags: Array, noise: float) -> Array:
    """Return the clipped mean difference between adjacent lines; NaN for mostly masked lines."""
    step = max(lines.shape[1] // _SAMPLE_COUNT, 1)
    lines, flags = lines[:, ::step], flags[:, ::step]
    is_valid = (flags[1:] | flags[:-1]) == 0
    differences = np.where(is_valid, np.diff(lines, axis=0), 0).clip(-_CLIP * noise, _CLIP * noise)
    count = np.count_nonzero(is_valid, axis=1)
    return differences.sum(axis=1) / np.where(count > lines.shape[1] / 2, count, np.nan)


def _measure_bands(signal: Array, noise: float) -> Array:
    """Return the mean of each line away from sources, minus the trend over many lines."""
    signal = signal / np.float32(noise)
    offsets = np.nan_to_num(compute_quantile(signal))
    smoothed = cv2.blur(np.nan_to_num(signal - offsets[:, None]), (_SOURCE_SIZE,) * 2)
    is_source = cv2.dilate((smoothed > _SOURCE_LEVEL).view(np.uint8), np.ones((_SOURCE_SIZE,) * 2))
    offsets = np.nan_to_num(compute_clipped_moments(np.where(is_source, np.nan, signal))[0])
    return noise * (offsets - cv2.GaussianBlur(offsets[:, None], (0, 0), _TREND_WIDTH)[:, 0])


def _find_steps(lines: Array, flags: Array, differences: Array) -> Iterator[int]:
    """Yield the index of each line after a significant step that is not a bad line or a trail."""
    is_jump = np.abs(differences) > _STEP_THRESHOLD * compute_mad_sigma(differences)
    for index in np.flatnonzero(is_jump) + 1:
        if 2 * _STEP_WIDTH <= index <= len(lines) - 2 * _STEP_WIDTH:
            height = _measure_step(lines, flags, index, 1)[0]
            step, error = _measure_step(lines, flags, index, _STEP_WIDTH)
            if abs(step - height) + error < _STEP_TOLERANCE * abs(height):
                yield index


def _measure_step(lines: Array, flags: Array, index: int, width: int) -> tuple[float, float]:
    """Return the step before line `index` and its error, from strips of `width` lines.

    The differences to the next strips outwards measure the gradient of the sky; they disagree next
    to a few bad lines.
    """
    rows = slice(index - 2 * width, index + 2 * width)
    strips = np.where(flags[rows], np.nan, lines[rows]).reshape(4, width, -1).mean(axis=1)
    differences = np.diff(strips, axis=0)
    before, step, after = compute_quantile(differences)
    error = compute_mad_sigma(differences[1]) / lines.shape[1] ** 0.5 + abs(before - after)
    return float(step - np.median([before, after, 0])), error


def _remove_block_offsets(pixels: Array, mask: Array, rows: list[int], columns: list[int]) -> None:
    """Subtract from each block between the edges `rows` and `columns` the offset that best fits
    the steps to its neighbors. The mean level is unchanged."""
    indices = np.arange((len(rows) - 1) * (len(columns) - 1)).reshape(len(rows) - 1, -1)
    identity, equations = np.eye(indices.size), []
    for plane, flags, blocks, edges, spans in (
        (pixels, mask, indices, rows, columns),
        (pixels.T, mask.T, indices.T, columns, rows),
    ):
        for i, j in np.ndindex(blocks[1:].shape):
            part = np.s_[:, spans[j] : spans[j + 1]]
            # Wide strips average the noise, and narrow ones contain less starlight.
            steps = [_measure_step(plane[part], flags[part], edges[i + 1], w) for w in _WIDTHS]
            step = min(steps, key=itemgetter(1))[0]
            equations.append([*(identity[blocks[i + 1, j]] - identity[blocks[i, j]]), step])
    system = np.array(equations)
    system = system[np.isfinite(system[:, -1])]
    offsets = np.linalg.lstsq(system[:, :-1], system[:, -1])[0].reshape(indices.shape)
    offsets -= np.average(offsets, weights=np.outer(np.diff(rows), np.diff(columns)))
    for (i, j), offset in np.ndenumerate(offsets):
        pixels[rows[i] : rows[i + 1], columns[j] : columns[j + 1]] -= np.float32(offset)
