"""Grouping of table rows by column values."""

from collections.abc import Sequence

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.table import Table


def compute_ranks(values: Array) -> Array:
    """Return the dense rank of each of `values`. All NaNs share the last rank."""
    if values.dtype != object:
        return np.unique(values, return_inverse=True)[1]
    ranks = {value: rank for rank, value in enumerate(sorted(set(values)))}
    return np.fromiter(map(ranks.__getitem__, values), int, len(values))


def group_rows(table: Table, names: Sequence[str]) -> tuple[Array, Array]:
    """Return the group index of each row, and the first row of each group.

    Rows are grouped by the columns `names`; columns that `table` lacks are ignored.
    """
    groups = np.zeros(len(table), int)
    for name in names:
        if name in table:
            groups = compute_ranks(groups * len(table) + compute_ranks(table[name]))
    return groups, np.unique(groups, return_index=True)[1]


def take_or_missing(values: Array, rows: Array) -> Array:
    """Return `values[rows]`, with NaN or an empty string where the index is -1."""
    is_text = values.dtype == object
    return np.append(values, np.array([""], object) if is_text else np.nan)[rows]


def find_common_values(values: Array, groups: Array, count: int) -> Array:
    """Return the value common to all rows of each of `count` groups, or a missing value."""
    rows = np.full(count, -1)
    rows[groups] = np.arange(len(values))
    ranks = compute_ranks(values)
    rows[groups[ranks != ranks[rows[groups]]]] = -1
    return take_or_missing(values, rows)


def list_group_members(groups: Array) -> list[Array]:
    """Return the row indices of each group; `groups` holds 0-based group indices."""
    return np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups)))[:-1]
