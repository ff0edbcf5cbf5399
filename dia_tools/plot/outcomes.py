"""Figures 2 to 4 of Sánchez et al. (2019), from the rows of `dia-score --list`."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError
from dia_tools.core.table import Table
from dia_tools.numerics.robust import compute_mad_sigma, compute_median
from dia_tools.plot import layout
from dia_tools.plot.layout import Options, Series, add_legend, create_panels, find_varying_columns
from dia_tools.score.grouping import list_group_members

_OUTCOMES = {"Recovered": ("tp", "rejected"), "Artifacts": ("fp", "tn"), "Missed": ("missed",)}
_MIN_BIN_COUNT = 5
_DECIMAL_FORMATTER = FuncFormatter(lambda value, _: f"{value:g}")


def draw_significance(figure: Figure, table: Table, options: Options) -> None:
    """Draw histograms of |snr| for recovered sources and artifacts (Figure 2)."""
    snr = np.abs(table["snr"][np.isfinite(table["snr"]) & (table["snr"] != 0)])
    low, high = np.log10([snr.min(initial=3), snr.max(initial=10)])
    edges = np.logspace(max(low, 0), high + 1e-6, 41)
    panels = options.panels or find_varying_columns(table, ["method"])
    for axes, subset in create_panels(figure, table, panels):
        for name, color in (("Artifacts", layout.COLORS[1]), ("Recovered", layout.COLORS[0])):
            values = np.abs(_select_outcomes(subset, name)["snr"]).clip(edges[0])
            counts = np.histogram(values[np.isfinite(values)], edges)[0]
            label = f"{name} ({counts.sum():,})"
            axes.stairs(counts, edges, fill=True, alpha=0.55, color=color, label=label)
            axes.set_ylim(0.7, max(axes.get_ylim()[1], 2 * counts.max(), 10))
        for cut, line_style in ((3.5, "--"), (5, ":")):
            axes.axvline(cut, color="k", linestyle=line_style, linewidth=1, label=f"{cut}σ")
        axes.set(xscale="log", yscale="log", xlabel="Significance (σ)", ylabel="Candidates")
        axes.xaxis.set_major_formatter(_DECIMAL_FORMATTER)
        add_legend(axes, loc="upper right")


def draw_residuals(figure: Figure, table: Table, options: Options) -> None:
    """Draw the median and robust σ of measured minus true magnitude per 1 mag bin (Figure 3)."""
    series = Series(table, options.by or find_varying_columns(table, ["method"]))
    for axes, subset in create_panels(figure, table, options.panels):
        subset, mag_label = _add_magnitudes(subset)
        recovered = _select_outcomes(subset, "Recovered")
        for series_index, (rows, style_options) in enumerate(series.split_rows(recovered)):
            rows = rows.take(np.isfinite(rows["mag"] - rows["true_mag"]))
            bin_edges, bins = np.unique(np.floor(rows["true_mag"]), return_inverse=True)
            offsets, sizes = rows["mag"] - rows["true_mag"], np.bincount(bins)
            residuals = [offsets[group] for group in list_group_members(bins)]
            populated = np.flatnonzero(sizes >= min(_MIN_BIN_COUNT, sizes.max(initial=0)))
            axes.errorbar(
                bin_edges[populated] + 0.5 + 0.05 * series_index,  # offset to avoid overlap
                [compute_median(residuals[index]) for index in populated],
                [compute_mad_sigma(residuals[index]) for index in populated],
                **style_options,
            )
        axes.axhline(0, color="0.5", linewidth=0.8, zorder=1)
        axes.set(xlabel=f"Injected {mag_label}", ylabel="Measured − injected (mag)")
        add_legend(axes)


def draw_luminosity(figure: Figure, table: Table, options: Options) -> None:
    """Draw cumulative counts of injected, recovered, artifact and missed sources (Figure 4)."""
    series = Series(table, options.by or find_varying_columns(table, ["method"]))
    subsets = layout.split_table(table, options.panels, layout.MAX_PANELS // 3, "panels")
    figure.set_size_inches(12, 3.7 * len(subsets))
    grid = figure.subplots(len(subsets), 3, sharex="row", sharey="row", squeeze=False)
    for row, (label, subset) in zip(grid, subsets, strict=True):
        subset, mag_label = _add_magnitudes(subset)
        finite_mags = subset["true_mag"][np.isfinite(subset["true_mag"])]
        if not len(finite_mags):
            for axes in row:
                layout.draw_empty_message(axes)
            continue
        limits = np.linspace(np.floor(finite_mags.min()) - 2, np.ceil(finite_mags.max()) + 1, 200)
        curves = list(series.split_rows(subset))
        injected = np.max([_count_brighter(rows["true_mag"], limits) for rows, _ in curves], axis=0)
        for axes, name in zip(row, _OUTCOMES, strict=True):
            axes.fill_between(limits, injected, color="0.88", label="injected")
            for rows, style_options in curves:
                mags = _select_outcomes(rows, name)["mag" if name == "Artifacts" else "true_mag"]
                axes.plot(limits, _count_brighter(mags, limits), **style_options | {"marker": ""})
            axes.set(title=", ".join(filter(None, (name, label))), xlabel=mag_label.capitalize())
        row[0].set(yscale="log", ylabel="Number brighter", ylim=(0.7, 2 * max(len(subset), 5)))
        add_legend(row[0], loc="upper left")


def _select_outcomes(table: Table, name: str) -> Table:
    if unknown := set(table["outcome"]).difference(*_OUTCOMES.values()):
        raise InputError(f"{table.name}: unknown outcome '{min(unknown)[:30]}'")
    return table.take(np.isin(table["outcome"].astype(str), _OUTCOMES[name]))


def _count_brighter(mags: Array, limits: Array) -> Array:
    return np.searchsorted(np.sort(mags), limits, "right")


def _add_magnitudes(table: Table) -> tuple[Table, str]:
    """Return `table` with mag and true_mag, instrumental unless all are calibrated, and a label."""
    flux_columns = {"mag": "flux", "true_mag": "true_flux"}
    if not any(name in table for name in ("true_mag", "true_flux")):
        raise InputError(f"{table.name}: no true_mag or true_flux; add mag or flux to the truth")
    if not any(
        (np.isnan(table.get(mag)) & (np.abs(table.get(flux)) > 0)).any()
        for mag, flux in flux_columns.items()
    ):
        return table.with_columns({mag: table.get(mag) for mag in flux_columns}), "magnitude"
    with np.errstate(divide="ignore"):
        mags = {mag: -2.5 * np.log10(np.abs(table.get(flux))) for mag, flux in flux_columns.items()}
    return table.with_columns(mags), "instrumental magnitude"
