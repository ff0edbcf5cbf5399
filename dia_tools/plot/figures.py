"""The registry of plot kinds, and rendering to PNG or PDF."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from matplotlib import style
from matplotlib.figure import Figure

from dia_tools.core.errors import InputError, UsageError
from dia_tools.core.table import Table
from dia_tools.plot import curves, lightcurve, outcomes, scores
from dia_tools.plot.layout import Options, draw_empty_message, escape_text


@dataclass(frozen=True)
class PlotKind:
    draw: Callable[[Figure, Table, Options], None]
    required_columns: tuple[str, ...]
    producer: str  # the command that writes those columns


KINDS = {
    "lightcurve": PlotKind(lightcurve.draw_light_curve, ("flux",), "dia-phot"),
    "significance": PlotKind(outcomes.draw_significance, ("outcome", "snr"), "dia-score --list"),
    "residuals": PlotKind(outcomes.draw_residuals, ("outcome",), "dia-score --list"),
    "luminosity": PlotKind(outcomes.draw_luminosity, ("outcome",), "dia-score --list"),
    "heatmap": PlotKind(scores.draw_heat_map, (), "dia-score --by"),
    "learning": PlotKind(scores.draw_learning, ("f1", "f1_unclassified"), "dia-score --by"),
    "importances": PlotKind(
        scores.draw_importances, ("feature", "importance"), "dia-train --write-importances"
    ),
    "completeness": PlotKind(
        curves.draw_completeness, ("bin_low", "bin_high", "recall"), "dia-score --completeness"
    ),
    "precision-recall": PlotKind(
        curves.draw_precision_recall, ("cut", "precision", "recall", "f1"), "dia-score --sweep"
    ),
}

MAX_PIXELS = 10**8
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "legend.fontsize": 8,
    "lines.markersize": 4.5,
    "lines.linewidth": 1.3,
    "pdf.fonttype": 42,  # TrueType; journals reject the default Type 3 fonts
}


def draw(kind: str, table: Table, options: Options = Options(), title: str = "") -> Figure:  # noqa: B008 (frozen)
    """Return a figure of `table`; `kind` is a key of KINDS. An empty table gives a placeholder."""
    if missing := [name for name in KINDS[kind].required_columns if name not in table]:
        raise InputError(
            f"{table.name}: no column '{missing[0]}'; {kind} requires the output of "
            f"{KINDS[kind].producer}"
        )
    with _use_style():
        figure = Figure(figsize=(4, 3), layout="constrained")
        if len(table):
            KINDS[kind].draw(figure, table, options)
        else:
            draw_empty_message(figure.add_subplot())
        if title:
            figure.suptitle(escape_text(title))
    return figure


def render_figure(figure: Figure, file_format: str, dpi: int = 150) -> bytes:
    """Return `figure` encoded as `file_format` ("png" or "pdf"), without a timestamp."""
    if file_format == "png" and figure.get_size_inches().prod() * dpi**2 > MAX_PIXELS:
        raise UsageError(f"the image would exceed {MAX_PIXELS:,} pixels; lower --dpi, or use PDF")
    content = io.BytesIO()
    metadata = {"CreationDate": None} if file_format == "pdf" else {}
    with _use_style():
        figure.savefig(content, format=file_format, dpi=dpi, metadata=metadata)
    return content.getvalue()


@contextmanager
def _use_style() -> Iterator[None]:
    # A user's matplotlibrc must not affect the output.
    with style.context(_STYLE, after_reset=True):
        yield
