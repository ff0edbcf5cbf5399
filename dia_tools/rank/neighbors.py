"""Pairs of positions and catalog sources, each source with a radius of its own."""

from itertools import chain

import numpy as np
from scipy.spatial import KDTree

from dia_tools.core.arrays import Array
from dia_tools.core.wcs import compute_unit_vectors
from dia_tools.group.positions import ARCSEC_PER_RADIAN, convert_chord_to_arc

_BATCH_SIZE = 100_000  # sources; bounds the memory of the lists of neighbors


def find_sky_pairs(
    positions: tuple[Array, Array], sources: tuple[Array, Array], radii: Array
) -> tuple[Array, Array, Array]:
    """Return the position index, source index and separation of all pairs within `radii`.

    `positions` and `sources` are (ra, dec) in degrees; `radii` and separations are in arcseconds.
    The tree holds the positions, so the cost is linear in the number of sources.
    """
    tree = KDTree(ARCSEC_PER_RADIAN * compute_unit_vectors(*positions))
    parts = []
    for start in range(0, max(len(radii), 1), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        points = ARCSEC_PER_RADIAN * compute_unit_vectors(sources[0][batch], sources[1][batch])
        neighbors = tree.query_ball_point(points, radii[batch])
        rows = np.fromiter(chain.from_iterable(neighbors), int)
        source_rows = np.repeat(np.arange(len(points)), np.fromiter(map(len, neighbors), int))
        chords = np.linalg.norm(tree.data[rows] - points[source_rows], axis=1)
        parts.append((rows, start + source_rows, convert_chord_to_arc(chords)))
    rows, source_rows, separations = map(np.concatenate, zip(*parts, strict=True))
    return rows, source_rows, separations


def find_group_minima(groups: Array, values: Array, count: int) -> Array:
    """Return the index of the lowest of `values` in each of `count` groups; -1 for an empty one."""
    order = np.lexsort((values, groups))
    present_groups, starts = np.unique(groups[order], return_index=True)
    indices = np.full(count, -1)
    indices[present_groups] = order[starts]
    return indices
