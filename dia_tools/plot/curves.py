"""Completeness and precision–recall curves, from dia-score's --completeness and --sweep."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dia_tools.core.errors import InputError
from dia_tools.core.table import Table
from dia_tools.plot import layout
from dia_tools.plot.layout import Options, Series, add_legend, create_panels, find_score_keys

Curves = Iterator[tuple[Table, dict[str, Any]]]


def draw_completeness(figure: Figure, table: Table, options: Options) -> None:
    """Draw the recall in each bin, with its 1σ interval."""
    low, high = table.get_required("bin_low"), table["bin_high"]
    table = table.with_columns({"bin_center": np.where(np.isfinite(high), (low + high) / 2, low)})
    for axes, curves in _create_curve_panels(figure, table, options, "bin_low"):
        for rows, style_options in curves:
            rows = rows.take(np.isfinite(rows["recall"]))
            axes.plot(rows["bin_center"], rows["recall"], **style_options)
            band = rows.get("recall_low"), rows.get("recall_high")
            color = style_options["color"]
            axes.fill_between(rows["bin_center"], *band, color=color, alpha=0.15, linewidth=0)
        if 0 < 20 * table["bin_center"].min() < table["bin_center"].max():
            axes.set_xscale("log")
        name = layout.escape_text(options.value) or "Bin of the injected quantity"
        axes.set(xlabel=name, ylabel="Completeness", ylim=(-0.02, 1.02))
        add_legend(axes)


def draw_precision_recall(figure: Figure, table: Table, options: Options) -> None:
    """Draw precision against recall over all cuts, and mark the cut with the highest F1."""
    for axes, curves in _create_curve_panels(figure, table, options, "cut"):
        for rows, style_options in curves:
            best_index = int(np.nan_to_num(rows["f1"]).argmax())
            annotation = f"F1 {rows['f1'][best_index]:.3f} at cut {rows['cut'][best_index]:g}"
            style_options["label"] = ": ".join(filter(None, (style_options["label"], annotation)))
            axes.plot(rows["recall"], rows["precision"], markevery=[best_index], **style_options)
        axes.set(xlabel="Recall", ylabel="Precision", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        add_legend(axes, loc="lower left")


def _create_curve_panels(
    figure: Figure, table: Table, options: Options, sort_column: str
) -> Iterator[tuple[Axes, Curves]]:
    """Yield each panel's axes and curves; by default, one curve per dia-score --by group."""
    series = Series(table, options.by or find_score_keys(table, ["bin_center", *options.panels]))

    def iterate_curves(subset: Table) -> Curves:
        for rows, style_options in series.split_rows(subset):
            unique_values, order = np.unique(rows[sort_column], return_index=True)
            if len(unique_values) < len(rows):
                raise InputError(
                    f"{table.name}: duplicate {sort_column} values in one curve; name the "
                    "distinguishing columns with --by, or select rows with --where"
                )
            yield rows.take(order), style_options

    for axes, subset in create_panels(figure, table, options.panels):
        yield axes, iterate_curves(subset)
