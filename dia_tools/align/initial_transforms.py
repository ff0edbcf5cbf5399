"""Initial transforms, cheapest first. Each is only a hypothesis until the sources verify it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dia_tools.align.source_list import SourceList, is_on_frame
from dia_tools.align.triangles import match_triangles
from dia_tools.core.arrays import Array
from dia_tools.core.transform import ORDER, Transform
from dia_tools.core.wcs import make_fit_grid
from dia_tools.numerics.neighbors import find_close_pairs, match_mutual_nearest

_VOTER_COUNT = 80
_ASTROALIGN_STAR_COUNT = 30
_MIN_TOLERANCE, _TOLERANCE_PER_FWHM = 2.5, 0.25  # the former in pixels
_MIN_DISTORTION_NODES = 24  # grid nodes on the reference that a polynomial of ORDER needs


@dataclass(frozen=True)
class InitialTransform:
    transform: Transform
    origin: str
    constraint_count: int  # matches that define it, and therefore are no evidence for it


def propose_transforms(
    new: SourceList, ref: SourceList, is_exhaustive: bool
) -> Iterator[InitialTransform]:
    """Yield hypotheses for the map from the pixels of `new` to those of `ref`.

    astroalign needs seconds to fail, so it runs only if `is_exhaustive`.
    """
    # A WCS includes the small rotation that a fit to a few sources would miss.
    if (from_wcs := compute_wcs_transform(new, ref)) is not None:
        yield InitialTransform(from_wcs, "WCS", 0)
        yield from _vote_on_offset(from_wcs, "WCS and offset", new, ref)
    identity = Transform.identity(new.shape)
    yield InitialTransform(identity, "identity", 0)
    yield from _vote_on_offset(identity, "offset", new, ref)
    for is_mirrored in (False, True):
        for new_rows, ref_rows in match_triangles(new.points, ref.points, is_mirrored):
            similarity = _fit_similarity(
                new, is_mirrored, new.points[new_rows], ref.points[ref_rows]
            )
            yield InitialTransform(similarity, "triangles", 2)
    for is_mirrored in (False, True) if is_exhaustive else ():
        if (candidate := _run_astroalign(new, ref, is_mirrored)) is not None:
            yield InitialTransform(candidate, "astroalign", 2)


def compute_wcs_transform(new: SourceList, ref: SourceList) -> Transform | None:
    if new.wcs is None or ref.wcs is None:
        return None
    grid = make_fit_grid(new.shape)
    mapped = np.column_stack(ref.wcs.to_pixels(*new.wcs.to_sky(*grid.T)))
    is_valid = np.all(np.abs(mapped) < 1e6, axis=1)
    if is_valid.mean() < 0.5:
        return None
    # The distortion terms of a WCS are meaningless far outside its frame.
    is_near = is_on_frame(mapped, ref.shape, 0.25)
    rows = is_near if is_near.sum() >= _MIN_DISTORTION_NODES else is_valid
    return Transform.fit(grid[rows], mapped[rows], new.shape, ORDER if is_near.mean() > 0.5 else 1)


def _vote_on_offset(
    start: Transform, origin: str, new: SourceList, ref: SourceList
) -> Iterator[InitialTransform]:
    """Yield `start` translated by the most frequent offset between bright sources."""
    offsets = (ref.points[:_VOTER_COUNT, None] - start(new.points[:_VOTER_COUNT])).reshape(-1, 2)
    tolerance = max(_MIN_TOLERANCE, _TOLERANCE_PER_FWHM * ref.fwhm)
    rows, neighbor_rows, _ = find_close_pairs(offsets, offsets, tolerance)
    if len(rows) > len(offsets):
        dx, dy = np.median(offsets[neighbor_rows[rows == np.bincount(rows).argmax()]], axis=0)
        yield InitialTransform(start.translate(dx, dy), origin, 1)


def _fit_similarity(sources: SourceList, is_mirrored: bool, new: Array, ref: Array) -> Transform:
    start = Transform.identity(sources.shape, is_mirrored)
    return start.refit(start.list_corrections("similarity", 0j), new, ref, np.ones(len(new)))[0]


def _run_astroalign(new: SourceList, ref: SourceList, is_mirrored: bool) -> Transform | None:
    import astroalign

    source, target = new.points[:_ASTROALIGN_STAR_COUNT], ref.points[:_ASTROALIGN_STAR_COUNT]
    start = Transform.identity(new.shape, is_mirrored)(source)
    try:
        similarity, _ = astroalign.find_transform(start, target)
    except astroalign.MaxIterError, ValueError, TypeError, IndexError:
        return None
    # astroalign shuffles without a seed. Using only its matches makes the result reproducible.
    mapped = similarity(start)
    for _ in range(3):
        new_rows, ref_rows = match_mutual_nearest(mapped, target, 2 * _MIN_TOLERANCE)
        if len(new_rows) < 3:
            return None
        fitted = _fit_similarity(new, is_mirrored, source[new_rows], target[ref_rows])
        mapped = fitted(source)
    return fitted
