"""Light curves from dia-phot measurements or from detections linked by dia-group."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError, UsageError
from dia_tools.core.table import Table
from dia_tools.photometry.curves import compute_independent_errors
from dia_tools.plot.layout import (
    Options,
    Series,
    add_legend,
    create_panels,
    draw_empty_message,
    find_varying_columns,
    format_cell,
)
from dia_tools.score.grouping import group_rows

_MIN_TIMED_FRACTION = 0.9  # above it, the rows without a time are left out


def draw_light_curve(figure: Figure, table: Table, options: Options) -> None:
    """Draw magnitudes and limits where they describe every epoch, and otherwise signed fluxes.

    A source that is folded or is fainter than in the reference is drawn with its total flux, if
    `table` has it.
    """
    if options.value not in ("", "flux", "mag", "total"):
        raise UsageError(f"--value {options.value}: expected flux, mag or total for a light curve")
    is_forced = "sign" not in table
    if not is_forced and "object_id" not in table and not options.panels:
        raise InputError(f"{table.name}: no object_id column; run dia-group on the candidates")
    calibrated = np.isfinite(table.get("mag")) | np.isfinite(table.get("mag_limit"))
    if options.value == "mag" and not calibrated.any():
        raise InputError(f"{table.name}: has no magnitudes; run dia-calibrate, or use --value flux")
    if options.value == "total" and np.isnan(table.get("total_flux")).all():
        raise InputError(f"{table.name}: has no total_flux, which dia-series writes")
    times, time_label = _compute_times(table)
    if options.period and time_label == "Epoch":
        raise InputError(f"{table.name}: cannot be folded without distinct values of mjd")
    flux, error, flux_label = _scale_fluxes(table, is_forced)
    # mag_limit is at 5σ, and limits are drawn at the threshold that decided the detections.
    threshold = np.nan_to_num(table.get("min_snr"), nan=5)
    limits = table.get("mag_limit") + 2.5 * np.log10(5 / threshold)
    columns = {"time": times, "flux": flux, "flux_err": error, "is_calibrated": calibrated}
    table = table.with_columns(columns | {"min_snr": threshold, "mag_limit": limits})
    target = [name for name in ("id" if is_forced else "object_id",) if name in table]
    series = Series(table, options.by or find_varying_columns(table, ["filter", "method"]))

    for axes, subset in create_panels(figure, table, options.panels or target, (6.4, 3.8)):
        measured = np.isfinite(subset["flux"])
        if not measured.any():
            draw_empty_message(axes)
            continue
        prefers_total = not options.value and (options.period or _is_fading(subset).any())
        has_total = np.isfinite(subset.get("total_flux"))[measured].all()
        is_total = options.value == "total" or bool(prefers_total and has_total)
        subset = _select_totals(subset) if is_total else subset
        supports_magnitudes = bool(
            np.isfinite(subset.get("mag")).any()
            and subset["is_calibrated"][measured].all()
            and not _is_fading(subset).any()
        )
        in_magnitudes = options.value == "mag" or (options.value != "flux" and supports_magnitudes)
        if options.period:
            subset = _fold_curve(subset, options.period)
            time_label = f"Phase (period {options.period:.8g} d)"
        draw_rows = _draw_magnitudes if in_magnitudes else _draw_fluxes
        for rows, style_options in series.split_rows(subset):
            draw_rows(axes, rows, style_options | {"linestyle": "none"})
        if in_magnitudes:
            axes.invert_yaxis()
        elif not is_total:
            axes.axhline(0, color="0.5", linewidth=0.8, zorder=1)
        _add_marker_legend(axes, subset, in_magnitudes)
        if is_total:
            label = "Magnitude" if in_magnitudes else "Total flux"
        else:
            label = "Difference magnitude" if in_magnitudes else flux_label
        if band := _get_common_text(subset, "filter"):
            label += f" ({band})"
        axes.set(xlabel=time_label, ylabel=label)
        if not options.panels and "object_name" in subset:
            axes.set_title(
                _get_common_text(subset, "object_name")
                or f"Object {_get_common_text(subset, 'id')}"
            )
        axes.ticklabel_format(useOffset=False)
        axes.locator_params(axis="x", integer=time_label == "Epoch")


def _get_common_text(rows: Table, name: str) -> str:
    values = set(rows[name]) if name in rows else ()
    return format_cell(*values) if len(values) == 1 else ""


def _select_totals(rows: Table) -> Table:
    """Return `rows` with the total flux and magnitude in place of those of the difference."""
    columns = {name: rows.get(f"total_{name}") for name in ("flux", "mag", "mag_err")}
    return rows.with_columns(columns | {"flux_err": compute_independent_errors(rows)})


def _fold_curve(rows: Table, period: float) -> Table:
    """Return `rows` for two cycles, with the phase as their time and 0 at maximum light."""
    times = rows.get("bjd_tdb") if np.isfinite(rows.get("bjd_tdb")).all() else rows["time"]
    phases = (
        (times - times[np.nanargmax(rows["flux"] - np.nan_to_num(rows["flux_err"]))]) / period % 1
    )
    return rows.take(np.tile(np.arange(len(rows)), 2)).with_columns(
        {"time": np.append(phases, phases + 1)}
    )


def _compute_times(table: Table) -> tuple[Array, str]:
    """Return times in days and the axis label; epoch numbers if mjd is missing or constant."""
    mjd = table.get("mjd")
    frames, first_rows = group_rows(table, ["image_id"])
    times = mjd[np.isfinite(mjd)]
    if len(times) > _MIN_TIMED_FRACTION * len(mjd) and (np.ptp(times) > 0 or len(first_rows) == 1):
        start = np.floor(times.min())
        return mjd - start, f"MJD − {start:.0f}"
    if "image_id" not in table:
        return np.arange(len(table)) + 1.0, "Epoch"
    # Linked detections have no meaningful row order, so they are sorted by image_id.
    indices = frames if "sign" in table else np.argsort(np.argsort(first_rows))[frames]
    return 1.0 + indices, "Epoch"


def _scale_fluxes(table: Table, is_forced: bool) -> tuple[Array, Array, str]:
    """Return flux, error and axis label. Detections are scaled to the first row's zero point."""
    flux, error, zp = table["flux"], np.abs(table.get("flux_err")), table.get("zp")
    if is_forced:
        return flux, error, "Difference flux"
    if not np.isfinite(zp).all():
        return flux, error, "Difference flux, each in its frame's units"
    scale = 10 ** (0.4 * (zp[0] - zp))
    return flux * scale, error * scale, f"Difference flux, zero point {zp[0]:.2f}"


def _is_fading(rows: Table) -> Array:
    """Return a mask of the rows with a significant negative flux: no magnitude, and no limit."""
    return rows["flux"] < -rows["min_snr"] * np.nan_to_num(rows["flux_err"])


def _draw_points(
    axes: Axes, rows: Table, y: Array, error: Array, style_options: dict[str, Any]
) -> None:
    flagged = rows.get("flags") > 0
    open_style: dict[str, Any] = style_options | {"markerfacecolor": "white", "label": ""}
    for mask, point_style in ((~flagged, style_options), (flagged, open_style)):
        axes.errorbar(rows["time"][mask], y[mask], error[mask], **point_style)


def _draw_fluxes(axes: Axes, rows: Table, style_options: dict[str, Any]) -> None:
    _draw_points(axes, rows, rows["flux"], rows["flux_err"], style_options)


def _draw_magnitudes(axes: Axes, rows: Table, style_options: dict[str, Any]) -> None:
    mag, is_fading = rows.get("mag"), _is_fading(rows)
    _draw_points(
        axes, rows, np.where(is_fading, np.nan, mag), np.abs(rows.get("mag_err")), style_options
    )
    for mask, marker in ((np.isnan(mag) & ~is_fading, "v"), (is_fading, "x")):
        limits = rows.get("mag_limit")[mask]
        axes.plot(rows["time"][mask], limits, marker, color=style_options["color"], alpha=0.5)


def _add_marker_legend(axes: Axes, rows: Table, in_magnitudes: bool) -> None:
    is_fading, mag = _is_fading(rows), rows.get("mag")
    is_plotted = np.isfinite(mag) & ~is_fading if in_magnitudes else np.isfinite(rows["flux"])
    limits = ~is_plotted & ~is_fading & np.isfinite(rows.get("mag_limit")) & in_magnitudes
    for mask, marker, fill, label in (
        (is_plotted & (rows.get("flags") > 0), "o", "none", "near a masked pixel"),
        (limits, "v", "full", f"{rows['min_snr'].max():g}σ limit"),
        (is_fading & in_magnitudes, "x", "full", "fainter than the reference"),
    ):
        if mask.any():
            axes.plot([], [], marker, color="0.5", fillstyle=fill, label=label)
    add_legend(axes)
