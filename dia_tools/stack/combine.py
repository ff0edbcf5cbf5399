"""The weighted mean of aligned frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched

import cv2
import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError
from dia_tools.core.frame import Frame, Metadata
from dia_tools.core.image import compute_variance
from dia_tools.core.mesh import Mesh
from dia_tools.core.threads import parallel_map
from dia_tools.stack.frames import BINNING, AlignedFrame, Rows, Store
from dia_tools.stack.outliers import compute_median_template, find_outliers

_UNUSABLE = bits.NO_DATA | bits.INTERPOLATED
_HAS_USABLE_PIXEL = 128  # a bit that `core.mask` does not define
_FLAGS = np.arange(256)
# An interpolated or rejected pixel contributes only where no frame has a usable one.
_WEIGHT_BY_FLAGS = np.select([_FLAGS & bits.NO_DATA > 0, _FLAGS & _UNUSABLE > 0], [0, 1e-9], 1)
_STRIP_PIXELS = 2**16
_UNCOVERED_WEIGHT = 0.01  # of the median frame weight; bounds the penalty for uncovered sky


@dataclass(frozen=True)
class Member:
    """The contribution of one frame to a stack."""

    image_id: str
    scale: float
    fwhm: float
    weight: float  # fraction of the total
    rejected_fraction: float  # of its area


@dataclass(frozen=True)
class Stack:
    frame: Frame
    members: list[Member]


def combine_frames(
    frames: Sequence[AlignedFrame],
    best: int | None = None,
    reject: bool = True,
    store: Store = np.asarray,
) -> Stack:
    """Return Σ wᵢ Sᵢ / Σ wᵢ plus the mean sky, with variance Σ wᵢ² Vᵢ / (Σ wᵢ)².

    Sᵢ is the sky-subtracted signal. wᵢ is constant over a frame, so the PSF does not depend on
    brightness. `best` limits the number of frames, and `reject` enables outlier rejection.
    """
    _reject_duplicates(frames)
    grid_meta, shape = frames[0].meta, frames[0].shape
    if best is not None:
        frames = _select_best_frames(frames, best)
    weights = np.array([frame.weight for frame in frames])
    weights /= weights.sum()
    outliers: list[tuple[Rows | None, float]] = [(None, 0.0)] * len(frames)
    if reject and len(frames) > 1:
        template = compute_median_template(frames)

        def store_outliers(frame: AlignedFrame) -> tuple[Rows | None, float]:
            mask = find_outliers(frame, template)
            return store(mask), np.count_nonzero(mask) / mask.size

        batches = batched(frames, 2, strict=False)  # to bound the memory
        outliers = [item for batch in batches for item in parallel_map(store_outliers, batch)]
    sky = Mesh(np.tensordot(weights, [frame.sky for frame in frames], 1), shape)
    pixels, sigma, mask = _average_frames(frames, weights, [mask for mask, _ in outliers], sky)
    members = [
        Member(frame.meta.image_id, frame.scale, frame.fwhm, weight, fraction)
        for frame, weight, (_, fraction) in zip(frames, weights, outliers, strict=True)
    ]
    meta = _build_metadata(grid_meta, frames, weights, sky)
    return Stack(Frame(pixels, meta, mask, sigma), members)


def _reject_duplicates(frames: Sequence[AlignedFrame]) -> None:
    names: dict[str, str] = {}
    for meta in (frame.meta for frame in frames if frame.meta.image_id):
        pixel_hash = meta.image_id.rpartition("-")[2]
        if pixel_hash in names:
            raise InputError(f"{meta.name}: the same exposure as {names[pixel_hash]}; give it once")
        names[pixel_hash] = meta.name


def _select_best_frames(frames: Sequence[AlignedFrame], count: int) -> list[AlignedFrame]:
    """Return `count` frames, chosen greedily to maximize the mean of log Σ wᵢ over the grid.

    That is the mean limiting magnitude, so a frame gains nothing where it has no data.
    """
    floor = _UNCOVERED_WEIGHT * np.median([frame.weight for frame in frames])
    total, remaining = np.full(frames[0].coverage.shape, floor), dict(enumerate(frames))
    for _ in frames[:count]:
        gains = {n: np.sum(f.coverage * np.log1p(f.weight / total)) for n, f in remaining.items()}
        frame = remaining.pop(max(gains, key=gains.__getitem__))
        total += frame.weight * frame.coverage
    return [frame for index, frame in enumerate(frames) if index not in remaining]


def _average_frames(
    frames: Sequence[AlignedFrame], weights: Array, outliers: Sequence[Rows | None], sky: Mesh
) -> tuple[Array, Array, Array]:
    """Return the pixels, σ and mask of the stack."""
    shape, unit = frames[0].shape, np.float32(frames[0].unit)
    pixels, sigma, mask = (np.empty(shape, dtype) for dtype in (np.float32, np.float32, np.uint8))
    step = max(_STRIP_PIXELS // shape[1] // BINNING, 1) * BINNING

    def average_strip(start: int) -> None:
        rows = slice(start, min(start + step, shape[0]))
        box, size = (rows, slice(None)), (rows.stop - start, shape[1])
        signal_sum, variance_sum, weight_sum = np.zeros((3, *size), np.float32)
        all_flags, usable_flags = np.zeros((2, *size), np.uint8)
        for frame, frame_weight, outlier_mask in zip(frames, weights, outliers, strict=True):
            flags, signal = frame.mask[rows], frame.signal[rows]
            if outlier_mask is not None:
                cells = outlier_mask[start // BINNING : -(-rows.stop // BINNING)]
                is_outlier = cv2.resize(cells, None, None, BINNING, BINNING, cv2.INTER_NEAREST)
                flags = flags | is_outlier[: size[0], : size[1]] * np.uint8(bits.COSMIC)
            weight = cv2.LUT(flags, (_WEIGHT_BY_FLAGS * frame_weight).astype(np.float32))
            noise = Mesh(frame.noise, shape).over(box) if frame.sigma is None else frame.sigma[rows]
            variance = compute_variance(signal, noise, frame.gain)
            weight_sum += weight
            cv2.accumulateProduct(signal, weight, signal_sum)
            cv2.accumulateProduct(variance, weight * weight, variance_sum)
            all_flags |= flags
            usable_flags |= (flags | _HAS_USABLE_PIXEL) * (flags & _UNUSABLE == 0)
        is_empty = weight_sum == 0
        weight_sum[is_empty] = np.nan
        pixels[rows] = (signal_sum / weight_sum + sky.over(box)) * unit
        sigma[rows] = np.sqrt(np.maximum(variance_sum, 0)) / weight_sum * unit
        all_flags &= ~np.uint8(bits.NO_DATA)
        mask[rows] = np.where(usable_flags, usable_flags & bits.SATURATED, all_flags)
        mask[rows][is_empty] = bits.NO_DATA

    parallel_map(average_strip, range(0, shape[0], step))
    return pixels, sigma, mask


def _build_metadata(
    grid_meta: Metadata, frames: Sequence[AlignedFrame], weights: Array, sky: Mesh
) -> Metadata:
    """Return `grid_meta` with the time, gain, saturation and zero point of the stack."""
    unit = frames[0].unit
    times, exposures = np.array([(f.meta.mjd, f.meta.exposure) for f in frames], float).T
    has_time = np.isfinite(times)
    zero_points = [
        frame.meta.zero_point - 2.5 * math.log10(frame.scale)
        for frame in frames
        if frame.meta.zero_point is not None
    ]
    gains = np.array([frame.gain for frame in frames])
    saturation = (min(frame.max_signal for frame in frames) + sky.median) * unit
    mjd = float(np.average(times[has_time], weights=weights[has_time])) if has_time.any() else None
    return replace(
        grid_meta,
        name="the stack",
        image_id="",
        mjd=mjd,
        exposure=float(exposures.sum()) if np.isfinite(exposures).all() else None,
        zero_point=float(np.median(zero_points)) if zero_points else None,
        gain=float(1 / np.sum(weights**2 / gains) / unit) if np.isfinite(gains).all() else None,
        saturation=saturation if math.isfinite(saturation) else None,
        history=(),
        zero_point_error=None,
        zero_point_map=None,
        psf_aperture=None,
    )
