"""A reference from the best frames of a series."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from astropy.io.fits import Header

from dia_tools.core.errors import DataError
from dia_tools.core.frame import Frame
from dia_tools.stack import AlignedFrame, Stack, combine_frames, register_frames
from dia_tools.stack.frames import Store

MAX_CANDIDATES = 48  # frames that are aligned to choose from; it bounds the time and scratch space
_MEMBER_FRACTION = 1 / 3
_MIN_GRID_COVERAGE = 0.8


def stack_best_frames(readers: Sequence[Callable[[], Frame]], store: Store) -> Stack:
    """Return the stack of the deepest third of `readers`, taken from their sharper half.

    The grid is that of the first usable frame, unless the others cover little of it.
    """
    frames, coverage = _align_frames(readers, store)
    if np.median(list(coverage.values())) < _MIN_GRID_COVERAGE:
        index = sorted(coverage, key=coverage.__getitem__)[(len(coverage) - 1) // 2]
        reordered = [readers[index], *readers[:index], *readers[index + 1 :]]
        trial, trial_coverage = _align_frames(reordered, store)
        if sum(trial_coverage.values()) > sum(coverage.values()):
            frames = trial
    count = max(round(_MEMBER_FRACTION * len(frames)), 2)
    sharpest = sorted(frames, key=lambda frame: frame.fwhm)[: max(len(frames) // 2, count)]
    stack = combine_frames(sharpest, count, store=store)
    # The header must be that of the grid, whichever frames were chosen.
    grid = frames[0].meta
    header = {
        "wcs": grid.wcs,
        "is_wcs_verified": grid.is_wcs_verified,
        "header": grid.header or Header(),
    }
    return replace(stack, frame=replace(stack.frame, meta=replace(stack.frame.meta, **header)))


def _align_frames(
    readers: Sequence[Callable[[], Frame]], store: Store
) -> tuple[list[AlignedFrame], dict[int, float]]:
    """Return the frames that can be aligned, and the coverage of each by index of its reader."""
    results = list(register_frames(readers, store))
    frames = {n: result for n, result in enumerate(results) if isinstance(result, AlignedFrame)}
    if len(frames) < 2:
        cause = next((f": {error}" for error in results if isinstance(error, DataError)), "")
        raise DataError(f"auto: fewer than two frames can be stacked into a reference{cause}")
    return list(frames.values()), {n: frame.coverage.mean() for n, frame in frames.items()}
