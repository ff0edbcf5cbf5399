"""Shared plot layout: panels, series, labels and colors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dia_tools.core.arrays import Array
from dia_tools.core.columns import scores
from dia_tools.core.errors import InputError
from dia_tools.core.table import Table
from dia_tools.score.grouping import group_rows, list_group_members

MAX_PANELS, MAX_SERIES = 24, 30
# The Okabe-Ito palette, distinguishable under common color vision deficiencies.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv"
_LINE_STYLES = ("-", "--", "-.", ":")
_MAX_LABEL_LENGTH = 40


@dataclass(frozen=True)
class Options:
    """Column names that arrange a figure. An empty field selects the plot kind's default."""

    by: Sequence[str] = ()  # one series per value
    panels: Sequence[str] = ()
    rows: Sequence[str] = ()  # heat map axes
    columns: Sequence[str] = ()
    value: str = ""
    period: float | None = None  # days, on which to fold a light curve


def escape_text(text: str) -> str:
    """Return the printable characters of `text`, with mathtext delimiters escaped."""
    return "".join(filter(str.isprintable, text)).replace("$", r"\$")


def format_cell(value: Any) -> str:
    """Return `value` as a label, truncated if long and empty if missing."""
    if isinstance(value, str):
        return escape_text(value[:_MAX_LABEL_LENGTH]) + "…" * (len(value) > _MAX_LABEL_LENGTH)
    return "" if np.isnan(value) else f"{value:.10g}"


def find_varying_columns(table: Table, names: Sequence[str]) -> list[str]:
    """Return the columns in `names` that have more than one value in `table`."""
    return [name for name in names if len(group_rows(table, [name])[1]) > 1]


def find_score_keys(table: Table, excluded: Sequence[str]) -> list[str]:
    """Return the varying non-metric columns of `table`, such as those of dia-score --by."""
    non_keys = {column.name for column in scores.COLUMNS} | {"note", *excluded}
    return find_varying_columns(table, [name for name in table.columns if name not in non_keys])


def label_groups(
    table: Table, names: Sequence[str], include_names: bool = True
) -> list[tuple[str, Array]]:
    """Return (label, row indices) for each combination of values of the columns `names`.

    Numbers are in ascending order and text in order of appearance. With `include_names`, numeric
    labels are prefixed with the column name.
    """
    ranks = Table({name: _compute_sort_keys(table[name]) for name in names})
    group_indices = group_rows(ranks, names)[0] if names else np.zeros(len(table), int)

    def format_value(name: str, row: int) -> str:
        text = format_cell(table[name][row])
        return (
            f"{escape_text(name)} {text}" if include_names and text and _is_number(text) else text
        )

    return [
        (", ".join(filter(None, (format_value(name, rows[0]) for name in names))), rows)
        for rows in list_group_members(group_indices)
    ]


def split_table(
    table: Table, names: Sequence[str], max_count: int, element_name: str
) -> list[tuple[str, Table]]:
    groups = label_groups(table, names)
    if len(groups) > max_count:
        raise InputError(
            f"{table.name}: {len(groups)} values of {', '.join(names)} exceed the limit of "
            f"{max_count} {element_name}; select rows with --where {names[0]}=VALUE"
        )
    return [(label, table.take(rows)) for label, rows in groups]


def create_panels(
    figure: Figure,
    table: Table,
    names: Sequence[str],
    size: tuple[float, float] = (5.6, 4.0),
    **axes_options: Any,
) -> Iterator[tuple[Axes, Table]]:
    """Yield titled axes of `size` inches and their rows, for each value of the columns `names`."""
    subsets = split_table(table, names, MAX_PANELS, "panels")
    column_count = len(subsets) if len(subsets) < 4 else int(np.ceil(np.sqrt(len(subsets))))
    row_count = -(-len(subsets) // column_count)
    figure.set_size_inches(size[0] * column_count, size[1] * row_count)
    for index, (label, subset) in enumerate(subsets, 1):
        axes = figure.add_subplot(row_count, column_count, index, **axes_options)
        axes.set_title(label)
        yield axes, subset


class Series:
    """Line styles for each value of the columns `names`, consistent between panels."""

    def __init__(self, table: Table, names: Sequence[str]) -> None:
        self.names = names
        self.labels = [label for label, _ in split_table(table, names, MAX_SERIES, "series")]

    def split_rows(self, subset: Table) -> Iterator[tuple[Table, dict[str, Any]]]:
        """Yield the rows of each series in `subset` and its keyword arguments for `Axes.plot`."""
        for label, rows in label_groups(subset, self.names):
            index = self.labels.index(label)
            style_options = {
                "label": " " * label.startswith("_") + label,  # legends omit labels starting with _
                "color": COLORS[index % len(COLORS)],
                "marker": _MARKERS[index % len(_MARKERS)],
                "linestyle": _LINE_STYLES[index % len(_LINE_STYLES)],
            }
            yield subset.take(rows), style_options


def add_legend(axes: Axes, **options: Any) -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(**options)


def draw_empty_message(axes: Axes) -> None:
    axes.set_axis_off()
    axes.text(0.5, 0.5, "Nothing to draw", ha="center", transform=axes.transAxes)


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _compute_sort_keys(values: Array) -> Array:
    if values.dtype != object:
        return values
    distinct = list(dict.fromkeys(values))
    if all(_is_number(text or "0") for text in distinct):
        distinct.sort(key=lambda text: float(text or "inf"))
    order = {text: rank for rank, text in enumerate(distinct)}
    return np.fromiter(map(order.__getitem__, values), int, len(values))
