"""Rejection of cosmic rays, trails and ghosts by comparison with the median of the frames.

As in Gruen, Seitz & Bernstein (2014), the tolerance is the noise plus a term proportional to the
local signal, which allows for differences in seeing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.mesh import Mesh
from dia_tools.numerics.robust import compute_mad_sigma
from dia_tools.numerics.stamps import FWHM_PER_SIGMA, cut_stamps
from dia_tools.numerics.tiles import Tile, map_tiles
from dia_tools.stack.frames import BINNING, AlignedFrame, bin_plane

_THRESHOLD, _GROWTH_THRESHOLD = 5.0, 2.5  # σ
_PROFILE_TOLERANCE = 1.4  # factor on the stellar profile, in addition to the seeing term
_MAX_FLAGGED_STAR_FRACTION = 0.05
_MAX_NOISE_RATIO = 3.0  # to the median noise; the median is unweighted
_MAX_SAMPLES = 2**19  # cells of all frames in memory per thread
_FOOTPRINT = np.ones((3, 3), np.uint8)


@dataclass(frozen=True)
class MedianTemplate:
    """Per-cell statistics over all frames."""

    median: Array
    variance: Array  # of that median
    sources: Array  # the lower median where it is significant; 0 elsewhere
    min_fwhm: float
    max_fwhm: float


def compute_median_template(frames: Sequence[AlignedFrame]) -> MedianTemplate:
    """Return the median of `frames`, without those whose noise would dominate it."""
    max_noise = _MAX_NOISE_RATIO * np.median([frame.median_noise for frame in frames])
    frames = [frame for frame in frames if frame.median_noise <= max_noise]
    height, width = (-(-length // BINNING) for length in frames[0].shape)
    median, lower, variance = (np.empty((height, width), np.float32) for _ in range(3))
    noise = float(np.median([frame.median_noise for frame in frames])) / BINNING

    def sort_strip(tile: Tile) -> None:
        rows = tile.core[0]
        planes = np.stack([frame.binned[rows] for frame in frames])
        count = len(frames) - np.isnan(planes).sum(axis=0, dtype=np.int32).ravel()
        ordered = np.ascontiguousarray(planes.reshape(len(frames), -1).T)
        ordered.sort()
        starts = np.arange(0, ordered.size, len(frames))
        below, above = (
            np.nan_to_num(ordered.ravel()[starts + rank], copy=False).reshape(-1, width)
            for rank in (np.maximum(count - 1, 0) // 2, count // 2)
        )
        lower[rows], median[rows] = below, (below + above) / 2
        variance[rows] = (noise**2 * np.pi / 2 / (count + 0.5)).reshape(-1, width)

    map_tiles(
        sort_strip, (height, width), step=(max(_MAX_SAMPLES // (len(frames) * width), 1), width)
    )
    # The median of two frames contains half of any outlier, so the lower median is used.
    is_source = cv2.blur(lower, (3, 3)) > np.sqrt(variance)
    sources = np.maximum(lower, 0, out=lower)
    sources *= cv2.dilate(is_source.view(np.uint8), _FOOTPRINT)
    seeing = [frame.fwhm for frame in frames]
    return MedianTemplate(median, variance, sources, min(seeing), max(seeing))


def find_outliers(frame: AlignedFrame, template: MedianTemplate) -> Array:
    """Return 1 for each cell of `frame` to reject, else 0."""
    cells = frame.binned[:].copy()
    is_missing = np.isnan(cells)
    cells[is_missing] = template.median[is_missing]
    noise = Mesh(frame.noise, cells.shape).over()
    if frame.sigma is not None:
        noise = cv2.medianBlur(bin_plane(frame.sigma[:]), 5)  # removes the photon noise of outliers
    noise = np.sqrt(noise * noise / BINNING**2 + template.variance)
    residual = (cells - template.median) / noise
    # Correlated noise and crowding raise the scatter above the prediction.
    sample = np.s_[:: len(cells) // 128 + 1, :: cells.shape[1] // 128 + 1]
    cell_sigma, smooth_sigma = (
        np.fmax(compute_mad_sigma(plane[sample][~is_missing[sample]]), min_sigma)
        for plane, min_sigma in ((residual, 0.8), (cv2.blur(residual, (3, 3)), 0.8 / 3))
    )
    is_negative = (residual < -_THRESHOLD * cell_sigma) & (cells < -_THRESHOLD * cell_sigma * noise)

    min_fwhm, max_fwhm = template.min_fwhm, template.max_fwhm
    blur = np.sqrt(max(1.2 * frame.fwhm**2 - min_fwhm**2, 0)) / FWHM_PER_SIGMA / BINNING
    envelope = cv2.GaussianBlur(template.sources, (0, 0), max(blur, 0.5))
    envelope = np.maximum(envelope, template.sources, out=envelope) / noise
    residual += template.sources / noise
    is_negative &= residual + envelope < 0  # excludes the ringing of resampled stars
    # The peak of a star scales as FWHM⁻², and its far wings approximately as FWHM².
    tolerance = _PROFILE_TOLERANCE * max(frame.fwhm / min_fwhm, max_fwhm / frame.fwhm) ** 2
    stars = (frame.stars + 0.5) / BINNING - 0.5
    x, y = stars[cut_stamps(envelope, stars[:, 0], stars[:, 1], 0).ravel() > 2].T  # in the template
    for _ in range(4):
        excess = cv2.scaleAdd(envelope, -tolerance, residual)
        smooth = cv2.blur(excess, (3, 3))
        is_outlier = (excess > _THRESHOLD * cell_sigma) | (smooth > _THRESHOLD * smooth_sigma)
        is_outlier |= is_negative
        is_flagged = cut_stamps(is_outlier, x, y, int(frame.fwhm / BINNING) + 1).any(axis=(1, 2))
        if is_flagged.sum() <= 2 + len(x) * (_MAX_FLAGGED_STAR_FRACTION + 3 * is_outlier.mean()):
            break
        tolerance *= 2  # outliers concentrated on stars indicate a different PSF shape
    is_candidate = smooth > _GROWTH_THRESHOLD * smooth_sigma
    return _grow_regions(is_outlier.view(np.uint8), is_candidate.view(np.uint8))


def _grow_regions(seeds: Array, candidates: Array) -> Array:
    """Return the `seeds` and the `candidates` connected to them, dilated by one cell."""
    count, regions = cv2.connectedComponents(cv2.bitwise_or(seeds, candidates))
    labels = np.asarray(regions, np.int32)
    has_seed = np.zeros(count, np.uint8)
    has_seed[labels[seeds > 0]] = 1
    return cv2.dilate(has_seed.take(labels), _FOOTPRINT)
