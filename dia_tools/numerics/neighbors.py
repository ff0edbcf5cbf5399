"""Fixed-radius neighbor search on a hash grid, which avoids the slow import of scipy.spatial."""

import numpy as np

from dia_tools.core.arrays import Array


def find_close_pairs(first: Array, second: Array, radius: float) -> tuple[Array, Array, Array]:
    """Return indices into the (n, 2) `first` and `second`, and distances, within `radius`."""
    valid_second = np.flatnonzero(np.all(np.abs(second) < 2**30 * radius, axis=1))
    valid_first = np.flatnonzero(np.all(np.abs(first) < 2**30 * radius, axis=1))

    def compute_keys(points: Array) -> Array:
        cells = np.floor(points / radius).astype(np.int64)
        return (cells[:, 1] << 32) + cells[:, 0]

    sorted_keys = compute_keys(second[valid_second])
    order = np.argsort(sorted_keys, kind="stable")
    sorted_keys = sorted_keys[order]
    query_keys = (compute_keys(first[valid_first])[:, None] + (np.arange(-1, 2) << 32)).ravel()
    starts = np.searchsorted(sorted_keys, query_keys - 1, "left")
    counts = np.searchsorted(sorted_keys, query_keys + 1, "right") - starts
    i = np.repeat(np.repeat(valid_first, 3), counts)
    j = valid_second[
        order[np.arange(counts.sum()) + np.repeat(starts - counts.cumsum() + counts, counts)]
    ]
    distance = np.hypot(*(first[i] - second[j]).T)
    is_close = distance <= radius
    return i[is_close], j[is_close], distance[is_close]


def match_mutual_nearest(first: Array, second: Array, radius: float) -> tuple[Array, Array]:
    """Return indices into `first` (ascending) and `second` of mutual nearest neighbors."""
    i, j, distance = find_close_pairs(first, second, radius)
    order = np.argsort(distance, kind="stable")
    i, j = i[order], j[order]
    best_of_first = np.unique(i, return_index=True)[1]
    is_best_of_second = np.zeros(len(j), bool)
    is_best_of_second[np.unique(j, return_index=True)[1]] = True
    mutual = best_of_first[is_best_of_second[best_of_first]]
    return i[mutual], j[mutual]


def select_separated(points: Array, radius: float) -> Array:
    """Return a mask of the `points` that have no preceding point within `radius`."""
    i, j, _ = find_close_pairs(points, points, radius)
    is_separated = np.ones(len(points), bool)
    is_separated[i[j < i]] = False
    return is_separated
