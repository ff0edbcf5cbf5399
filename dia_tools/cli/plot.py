"""dia-plot."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from dia_tools.cli.command import INPUT, command, output_option
from dia_tools.core.errors import InputError, UsageError

if TYPE_CHECKING:
    from dia_tools.core.table import Table

KINDS = (
    *("lightcurve", "significance", "residuals", "luminosity", "heatmap", "learning"),
    *("importances", "completeness", "precision-recall"),
)
_FORMATS = ("png", "pdf")
_PER_FILE_KINDS = ("importances", "completeness", "precision-recall")
_COLUMNS_METAVAR = "COLUMN,..."


@command(
    "dia-plot",
    examples="""
    # A light curve with its limits
    dia-phot diff-*.fits --at 280,224 | dia-plot lightcurve -o curve.png
    # A variable star of a series, folded
    dia-plot lightcurve season/lightcurves.csv --where id=3 --period 5.366 -o folded.pdf
    # Completeness against magnitude, a curve for each method
    dia-score all.csv --truth truth.csv --by method --completeness mag > bins.csv
    dia-plot completeness bins.csv --value 'r magnitude' -o completeness.pdf
    # Significance of sources and artifacts
    dia-score candidates.csv --truth truth.csv --list | dia-plot significance -o significance.png
    # F1 of every method and classifier
    dia-plot heatmap scores.csv --rows method --columns classifier -o f1.png
    """,
)
@click.argument("kind", type=click.Choice(KINDS), metavar="KIND")
@click.argument("tables", nargs=-1, type=INPUT, metavar="[CSV]...")
@click.option("--by", default="", metavar=_COLUMNS_METAVAR, help="A curve or a box for each value.")
@click.option("--panels", default="", metavar=_COLUMNS_METAVAR, help="A panel for each value.")
@click.option(
    "--where",
    multiple=True,
    metavar="COLUMN=VALUE,...",
    help="Draw only rows that have one of these values. May be repeated.",
)
@click.option("--rows", default="", metavar=_COLUMNS_METAVAR, help="The rows of a heat map.")
@click.option("--columns", default="", metavar=_COLUMNS_METAVAR, help="The columns of a heat map.")
@click.option(
    "--value",
    default="",
    metavar="NAME",
    help="lightcurve: flux or mag of the difference, or total (default: mag if calibrated, but "
    "total for a source that fades or is folded). heatmap: the column to show (default: f1). "
    "completeness: the x-axis label.",
)
@click.option(
    "--period",
    type=click.FloatRange(1e-6, 1e6),
    metavar="DAYS",
    help="Fold a light curve on this period.",
)
@click.option("--title", default="", help="A title above the figure.")
@click.option(
    "--format",
    "file_format",
    type=click.Choice(_FORMATS),
    help="Default: the output's suffix, or png if it has none.",
)
@click.option(
    "--dpi",
    type=click.IntRange(30, 600),
    default=150,
    metavar="N",
    help="PNG resolution. Default: 150.",
)
@output_option
def main(
    kind: str,
    tables: tuple[str, ...],
    where: tuple[str, ...],
    value: str,
    period: float | None,
    title: str,
    file_format: str | None,
    dpi: int,
    output: str,
    **layout_options: str,
) -> None:
    """Draw a figure from the tables of the other commands, as PNG or PDF.

    \b
    KIND              shows                                 from
    lightcurve        flux or magnitude against time        dia-series, dia-phot, dia-group
    significance      sources and artifacts by S/N          dia-score --list
    residuals         measured minus true magnitude         dia-score --list
    luminosity        cumulative luminosity functions       dia-score --list
    heatmap           F1, or another column, in cells       dia-score --by
    learning          F1 before and after a classifier      dia-score --by
    importances       feature importances                   dia-train --write-importances
    completeness      recall in bins                        dia-score --completeness
    precision-recall  both, for every cut                   dia-score --sweep
    """
    file_format = file_format or Path(output).suffix[1:].lower() or "png"
    if file_format not in _FORMATS:
        raise UsageError(f"{output}: the suffix must be .png or .pdf unless --format is set")
    if invalid := [text for text in where if "=" not in text[1:]]:
        raise UsageError(f"--where {invalid[0]}: expected COLUMN=VALUE")

    from dia_tools.io.streams import open_output
    from dia_tools.io.tables import get_numbers, get_texts
    from dia_tools.plot.figures import draw, render_figure
    from dia_tools.plot.layout import Options

    with open_output(output, binary=True) as output_stream:
        table = _read_tables(tables, add_file_column=kind in _PER_FILE_KINDS)
        if "id" in table:  # dia-phot ids are catalog names, not numbers
            table = table.with_columns({"id": get_texts(table, "id")})
        for condition in where:
            table = _filter_rows(table, condition)
        numeric = [name for name in ("importance", "selected") if name in table]
        numeric = {"heatmap": [value or "f1"], "importances": numeric}.get(kind, [])
        table = table.with_columns({name: get_numbers(table, name) for name in numeric})
        names = {option: _split_names(text) for option, text in layout_options.items()}
        figure = draw(kind, table, Options(value=value, period=period, **names), title)
        output_stream.write(render_figure(figure, file_format, dpi))


def _split_names(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _read_tables(paths: tuple[str, ...], add_file_column: bool) -> Table:
    """Return the rows of `paths`; `add_file_column` adds a `file` column for multiple inputs."""
    import numpy as np

    from dia_tools.core.table import Table
    from dia_tools.io.tables import read_table

    expected = ("feature", "importance")
    if not add_file_column or len(paths) < 2:
        return read_table(paths, expected)
    parts = [read_table(path, expected) for path in paths]
    return Table.concatenate(
        [part.with_columns({"file": np.full(len(part), part.name, object)}) for part in parts]
    )


def _filter_rows(table: Table, condition: str) -> Table:
    import numpy as np

    name, _, value_list = condition.partition("=")
    cells, requested = table[name.strip()], [item.strip() for item in value_list.split(",")]
    try:
        mask = np.isin(cells, np.array(requested, cells.dtype))
    except ValueError:
        raise UsageError(f"--where {condition}: the column is numeric") from None
    if len(table) and not mask.any():
        raise InputError(f"{table.name}: no row has {condition}; the first has {cells[0]}")
    return table.take(mask)
