"""One-to-one matching of candidates to true sources."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.table import Table
from dia_tools.numerics.neighbors import find_close_pairs
from dia_tools.score import MATCH_RADIUS
from dia_tools.score.grouping import group_rows, list_group_members

RUN_COLUMNS = ("image_id", "ref_id", "method")  # the key of a difference image
_SOURCE_COLUMNS = ("image_id", "x", "y", "flux", "mag")  # the key of a true source


def match_truth(
    candidates: Table,
    truth: Table,
    radius: float = MATCH_RADIUS,
    *,
    run_columns: Sequence[str] = RUN_COLUMNS,
) -> Array:
    """Return the index of the `truth` row that matches each candidate, or -1 for an artifact.

    Within each difference, identified by `run_columns`, pairs within `radius` pixels are matched
    one to one in order of distance. Signs must agree; negative flux denotes a fading source.
    """
    runs, first_rows = group_rows(candidates, run_columns)
    positions, true_positions = (
        np.column_stack([table.get_required("x"), table.get_required("y")])
        for table in (candidates, truth)
    )
    signs, true_signs = get_signs(candidates), get_signs(truth)
    expected = find_expected_sources(candidates.take(first_rows), truth)
    matches = np.full(len(candidates), -1)
    for rows, sources in zip(list_group_members(runs), expected, strict=True):
        # The grid search spans 2**30 cells, so cells smaller than a pixel could exclude points.
        i, j, distance = find_close_pairs(positions[rows], true_positions[sources], max(radius, 1))
        is_valid = (distance <= radius) & (signs[rows[i]] * true_signs[sources[j]] >= 0)
        i, j = match_greedily(i[is_valid], j[is_valid], distance[is_valid])
        matches[rows[i]] = sources[j]
    return matches


def find_expected_sources(runs: Table, truth: Table) -> list[Array]:
    """Return the indices of the `truth` rows that are expected in each of the differences `runs`.

    A source is expected in the differences of its image_id, or in all if either image_id is absent.
    """
    unique_rows = find_unique_sources(truth)
    if "image_id" not in truth or "image_id" not in runs:
        return [unique_rows] * len(runs)
    rows_by_frame = defaultdict(list)
    for row, frame in zip(unique_rows, truth["image_id"][unique_rows], strict=True):
        rows_by_frame[frame].append(row)
    return [
        np.array(rows_by_frame[frame] + rows_by_frame[""], int) if frame else unique_rows
        for frame in runs["image_id"]
    ]


def find_unique_sources(truth: Table) -> Array:
    """Return the indices of the `truth` rows that do not repeat an earlier row's source."""
    return np.sort(group_rows(truth, _SOURCE_COLUMNS)[1])


def get_signs(table: Table) -> Array:
    """Return 1 for a brightening, -1 for a fading and 0 where `table` has no signed column."""
    sign = np.zeros(len(table))
    for name in ("sign", "flux", "snr"):
        if name in table and not sign.all():
            sign = np.where(sign == 0, np.sign(np.nan_to_num(table[name])), sign)
    return sign


def find_nearest_within(first: Array, second: Array, radius: float) -> Array:
    """Return the index of the nearest `second` within `radius` of each of `first`, or -1."""
    from scipy.spatial import KDTree

    distance, rows = KDTree(second).query(first, distance_upper_bound=radius)
    return np.where(np.isfinite(distance), rows, -1)


def match_greedily(left: Array, right: Array, distance: Array) -> tuple[Array, Array]:
    """Return a one-to-one subset of the pairs (`left`, `right`), in order of `distance`."""
    order = np.lexsort((right, left, distance))
    matches: dict[int, int] = {}
    used = set()
    for left_index, right_index in zip(left[order].tolist(), right[order].tolist(), strict=True):
        if left_index not in matches and right_index not in used:
            matches[left_index] = right_index
            used.add(right_index)
    return np.array(list(matches), int), np.array(list(matches.values()), int)
