"""Detection of bad columns and rows as segments that are offset from both neighboring lines."""

from functools import partial
from itertools import pairwise

import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.image import PixelData
from dia_tools.core.threads import parallel_map
from dia_tools.numerics.robust import SIGMA_PER_MAD, compute_quantile
from dia_tools.numerics.sources import Peaks

_SEGMENT_LENGTH = 64  # pixels of a line that are tested together
_THRESHOLD, _GROWTH_THRESHOLD = 5.5, 2.5  # σ; the latter next to a segment that is already bad
_CLIP, _CLIPPED_SIGMA = 2, 0.85  # σ at which differences are clipped, and their σ / √2 after that
_SPIKE_PEAK = 200  # σ; a higher peak has diffraction spikes that resemble a bad line
_SPIKE_WIDTH, _SPIKE_SEGMENTS = 3, 4  # pixels from the star's line; maximum length of a spike


def mask_bad_lines(data: PixelData, peaks: Peaks) -> None:
    """Set BAD on offset segments, except for the diffraction spikes of the bright `peaks`."""
    noise = data.noise.median
    x, y = peaks.x, peaks.y
    is_bright = data.pixels[y.astype(int), x.astype(int)] - data.sky.at(x, y) > _SPIKE_PEAK * noise
    for pixels, mask, star_lines, star_positions in (
        (data.pixels, data.mask, x[is_bright], y[is_bright]),
        (data.pixels.T, data.mask.T, y[is_bright], x[is_bright]),
    ):
        edges = np.linspace(0, len(pixels), max(len(pixels) // _SEGMENT_LENGTH, 1) + 1).astype(int)
        spans = [slice(*pair) for pair in pairwise(edges)]
        segments = [pixels[span] for span in spans]
        offsets = np.stack(parallel_map(partial(_measure_offsets, noise=noise), segments))
        is_bad = np.abs(offsets) > _THRESHOLD
        for segment, line in np.argwhere(offsets > _THRESHOLD):
            is_near = np.abs(star_lines - line) <= _SPIKE_WIDTH
            is_near &= (
                np.abs(star_positions - edges[segment]) < _SPIKE_SEGMENTS / 2 * _SEGMENT_LENGTH
            )
            if is_near.any() and np.sum(offsets[:, line] > _THRESHOLD) <= _SPIKE_SEGMENTS:
                is_bad[segment, line] = False
        padded = np.pad(is_bad, ((1, 1), (0, 0)))
        is_bad |= (padded[:-2] | padded[2:]) & (np.abs(offsets) > _GROWTH_THRESHOLD)
        for segment, line in np.argwhere(is_bad):
            flags = mask[spans[segment], line]
            flags[flags == 0] = bits.BAD


def _measure_offsets(pixels: Array, noise: float) -> Array:
    """Return each column's smaller offset in σ from the columns at ±2; 0 if the signs differ."""
    differences = pixels[:, 2:] - pixels[:, :-2]
    # Clipping limits the effect of a star that crosses the segment.
    mean = differences.clip(-_CLIP * noise, _CLIP * noise, out=differences).mean(axis=0)
    mean /= noise * _CLIPPED_SIGMA * np.sqrt(2 / len(pixels))
    mean /= max(SIGMA_PER_MAD * float(compute_quantile(np.abs(mean))), 1)
    # The two lines at each edge are compared with the lines two and four pixels inwards.
    left = np.concatenate([-mean[:2] - mean[2:4], mean])
    right = np.concatenate([-mean, mean[-2:] + mean[-4:-2]])
    return np.sign(left) * np.minimum(np.abs(left), np.abs(right)) * (left * right > 0)
