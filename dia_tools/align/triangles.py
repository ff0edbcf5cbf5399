"""Similarity transforms by votes among small triangles of sources.

Hundreds of sources are used, at several depths, which allows small overlaps and other scales.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.transform import to_complex
from dia_tools.numerics.neighbors import find_close_pairs

_DEPTHS = 10, 25, 60, 150, 400  # numbers of brightest sources
_NEIGHBOR_COUNT = 5
_SHAPE_TOLERANCE = 0.012
_SIMILARITY_TOLERANCE = 0.025  # in the logarithm of the scale, and in radians
_POSITION_TOLERANCE, _MIN_EDGE_LENGTH = 2, 3  # pixels
_MAX_SINGLE_VOTE_COUNT = 12  # matching triangles up to which a single vote is worth verifying
_PROPOSAL_COUNT = 3


def match_triangles(new: Array, ref: Array, is_mirrored: bool) -> Iterator[tuple[Array, Array]]:
    """Yield rows of the (n, 2) points `new` and `ref` that may be the same sources, best first."""
    source, target = to_complex(new), to_complex(ref)
    source = -source.conj() if is_mirrored else source
    new_rows, ref_rows = _build_triangles(source), _build_triangles(target)
    i, j, _ = find_close_pairs(
        _compute_shapes(source[new_rows]), _compute_shapes(target[ref_rows]), _SHAPE_TOLERANCE
    )
    new_rows, ref_rows = new_rows[i], ref_rows[j]
    source, target = source[new_rows], target[ref_rows]
    factor = (target[:, 1] - target[:, 0]) / (source[:, 1] - source[:, 0])
    logarithm = np.column_stack([np.log(np.abs(factor)), np.angle(factor)])
    first, second, _ = find_close_pairs(logarithm, logarithm, _SIMILARITY_TOLERANCE)
    predicted = (source[second, 0] - source[first, 0]) * factor[first]
    residual = np.abs(target[second, 0] - target[first, 0] - predicted)
    is_consistent = residual < _POSITION_TOLERANCE + _SIMILARITY_TOLERANCE * np.abs(predicted)
    first, second = first[is_consistent], second[is_consistent]
    votes = np.bincount(first, minlength=1)
    for _ in range(_PROPOSAL_COUNT):
        if votes.max() < (2 if len(votes) > _MAX_SINGLE_VOTE_COUNT else 1):
            return
        voters = second[first == votes.argmax()]
        votes[voters] = 0
        pairs = np.unique(
            np.column_stack([new_rows[voters].ravel(), ref_rows[voters].ravel()]), axis=0
        )
        yield pairs[:, 0], pairs[:, 1]


def _build_triangles(points: Array) -> Array:
    """Return (n, 3) rows of neighboring points, ordered by the length of the opposite edge."""
    triangles = [np.empty((0, 3), int)]
    for depth in sorted({min(depth, len(points)) for depth in _DEPTHS}):
        nearest = np.argsort(np.abs(points[:depth, None] - points[:depth]), axis=1, kind="stable")
        for first, second in combinations(range(1, min(_NEIGHBOR_COUNT + 1, depth)), 2):
            triangles.append(nearest[:, [0, first, second]])
    rows = np.unique(np.sort(np.concatenate(triangles), axis=1), axis=0)
    lengths = np.abs(np.roll(points[rows], 1, axis=1) - np.roll(points[rows], -1, axis=1))
    return np.take_along_axis(rows, np.argsort(lengths, axis=1), axis=1)[
        lengths.min(axis=1) > _MIN_EDGE_LENGTH
    ]


def _compute_shapes(vertices: Array) -> Array:
    """Return the position of the third vertex when the first two are at 0 and 1."""
    third = (vertices[:, 2] - vertices[:, 0]) / (vertices[:, 1] - vertices[:, 0])
    return np.column_stack([third.real, third.imag])
