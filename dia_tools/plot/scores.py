"""Figures 5 to 8 of Sánchez et al. (2019): heat maps, box plots and feature importances."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError
from dia_tools.core.table import Table
from dia_tools.plot import layout
from dia_tools.plot.layout import COLORS, Options, create_panels, escape_text, label_groups

_MAX_CELLS_PER_AXIS = 60
_MODEL_COLUMNS = "file", "dataset", "method", "classifier"
_CUMULATIVE_IMPORTANCE, _MAX_FEATURES = 0.9, 24


def draw_heat_map(figure: Figure, table: Table, options: Options) -> None:
    """Draw the column `options.value`, by default f1, as a heat map (Figures 5 and 8)."""
    name = options.value or "f1"
    options = _assign_default_axes(table, options, name)
    row_labels, row_indices = _index_axis(table, options.rows, "rows")
    column_labels, column_indices = _index_axis(table, options.columns, "columns")
    finite_values = table[name][np.isfinite(table[name])]
    low, high = (finite_values.min(), finite_values.max()) if len(finite_values) else (0, 1)
    number_format = ".3f" if low >= 0 and high <= 1 else ".3g"
    size = max(2.8 + 0.47 * len(column_labels), 4.8), max(1.8 + 0.24 * len(row_labels), 3.8)

    table = table.with_columns({" row": row_indices, " column": column_indices})
    for axes, subset in create_panels(figure, table, options.panels, size):
        if len(label_groups(subset, [" row", " column"])) < len(subset):
            raise InputError(
                f"{table.name}: multiple rows map to one cell; add the distinguishing "
                "columns to --rows, --columns or --panels, or select rows with --where"
            )
        cells = np.full((len(row_labels), len(column_labels)), np.nan)
        cells[subset[" row"], subset[" column"]] = subset[name]
        image = axes.imshow(cells, "viridis", aspect="auto", vmin=low, vmax=high)
        for row, column in np.argwhere(np.isfinite(cells)):
            value = cells[row, column]
            text_color = "black" if value > low + 0.55 * (high - low) else "white"
            text = f"{value:{number_format}}"
            axes.text(column, row, text, ha="center", va="center", size=7, color=text_color)
        axes.set_xticks(range(len(column_labels)), column_labels)
        for label in axes.get_xticklabels() if max(map(len, column_labels)) > 6 else ():
            label.set(rotation=60, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(row_labels)), row_labels)
        axes.set_ylabel(escape_text(", ".join(options.rows)))
        axes.set_xlabel(escape_text(", ".join(options.columns)))
        axes.grid(False)
        figure.colorbar(image, label=escape_text(name), aspect=5 * size[1])


def draw_learning(figure: Figure, table: Table, options: Options) -> None:
    """Draw box plots of F1 per classifier against the unclassified F1 (Figure 6).

    Rows whose `dataset` is "real" are drawn as circles and excluded from the boxes.
    """
    by = options.by or [name for name in ("classifier", "model_id") if name in table][:1]
    if "classifier" in table:
        table = table.take(table["classifier"] != "none")
    if not len(table):
        raise InputError(f"{table.name}: no rows to plot: classifier is 'none' in every row")
    names = options.panels or layout.find_varying_columns(table, ["method"])
    for axes, subset in create_panels(figure, table, names, (3.4, 3.8)):
        subsets = layout.split_table(subset, by, layout.MAX_SERIES, "boxes")
        for position, (_, rows) in enumerate(subsets):
            _draw_box(axes, rows, position)
        _draw_baseline(axes, subsets[0][1])
        axes.set_xticks(range(len(subsets)), [label for label, _ in subsets])
        axes.set(ylabel="F1", xlim=(-0.6, len(subsets) - 0.4), ylim=(0, 1.02))
        axes.grid(False, axis="x")
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=min(len(figure.axes), 3))


def draw_importances(figure: Figure, table: Table, options: Options) -> None:
    """Draw a polar bar chart of the selected features with 90% of the importance (Figure 7)."""
    names = options.panels or layout.find_varying_columns(table, _MODEL_COLUMNS)
    for axes, subset in create_panels(figure, table, names, (6.0, 5.2), projection="polar"):
        if len(set(subset["feature"])) < len(subset):
            raise InputError(f"{table.name}: contains multiple models; separate them with --panels")
        is_positive = np.isfinite(subset["importance"]) & (subset["importance"] > 0)
        subset = subset.take(is_positive & (subset.get("selected") != 0))
        if not len(subset):
            layout.draw_empty_message(axes)
            continue
        subset = subset.take(np.argsort(-subset["importance"], kind="stable"))
        fractions = subset["importance"] / subset["importance"].sum()
        count = int(np.searchsorted(fractions.cumsum(), _CUMULATIVE_IMPORTANCE)) + 1
        count = min(count, _MAX_FEATURES)
        angles = np.arange(count) * 2 * np.pi / count
        axes.bar(angles, fractions[:count], min(5 / count, 0.9), color=COLORS[5], alpha=0.6)
        axes.set_title(axes.get_title(), pad=24, weight="bold")
        axes.set(theta_offset=np.pi / 2, theta_direction=-1, rlabel_position=-180 / max(count, 2))
        axes.set_xticks(angles, [layout.format_cell(name) for name in subset["feature"][:count]])
        for label, x_offset in zip(axes.get_xticklabels(), np.sin(angles), strict=True):
            label.set(ha="center" if abs(x_offset) < 0.1 else "left" if x_offset > 0 else "right")
        axes.yaxis.set_major_locator(MaxNLocator(4))


def _assign_default_axes(table: Table, options: Options, value: str) -> Options:
    """Return `options` with methods and classifiers as default columns and other keys as rows."""
    keys = layout.find_score_keys(table, [value, *options.rows, *options.columns, *options.panels])
    analyses = [name for name in keys if name in ("method", "classifier", "model_id")]
    if options.rows:
        return replace(options, columns=options.columns or keys)
    columns = options.columns or (analyses if 0 < len(analyses) < len(keys) else keys[-1:])
    return replace(options, rows=[name for name in keys if name not in columns], columns=columns)


def _index_axis(table: Table, names: Sequence[str], axis_name: str) -> tuple[list[str], Array]:
    """Return the labels of a heat map axis over the columns `names`, and each row's index on it."""
    layout.split_table(table, names, _MAX_CELLS_PER_AXIS, axis_name)  # checks the limit
    groups, indices = label_groups(table, names, include_names=False), np.zeros(len(table), int)
    for index, (_, rows) in enumerate(groups):
        indices[rows] = index
    return [label for label, _ in groups], indices


def _split_by_dataset(rows: Table, name: str) -> tuple[Array, Array]:
    """Return the finite values of column `name` for simulated rows and for real rows."""
    is_real = rows["dataset"] == "real" if "dataset" in rows else np.zeros(len(rows), bool)
    is_finite = np.isfinite(rows[name])
    return rows[name][is_finite & ~is_real], rows[name][is_finite & is_real]


def _draw_box(axes: Axes, rows: Table, position: int) -> None:
    simulated, real = _split_by_dataset(rows, "f1")
    if len(simulated):
        axes.boxplot(
            simulated,
            positions=[position],
            widths=0.55,
            whis=(0, 100),
            patch_artist=True,
            boxprops={"facecolor": COLORS[5]},
            medianprops={"color": "black"},
            label="" if position else "after learning: quartiles and extremes",
        )
    if len(real):
        label = "" if position else "real frames, after learning"
        axes.plot(np.full(len(real), position), real, "o", color=COLORS[1], label=label, zorder=3)


def _draw_baseline(axes: Axes, rows: Table) -> None:
    simulated, real = _split_by_dataset(rows, "f1_unclassified")
    if len(simulated):
        low, median, high = np.percentile(simulated, [25, 50, 75])
        axes.axhspan(low, high, color="0.88", zorder=0, label="before learning: quartiles")
        axes.axhline(median, color="0.3", linewidth=1, zorder=1, label="before learning: median")
    if len(real):
        label = "real frames, before learning"
        axes.axhline(float(np.median(real)), color=COLORS[1], linestyle=":", label=label)
