"""The dia-export command."""

import math
from collections.abc import Callable
from dataclasses import MISSING, fields
from typing import Any

import click

from dia_tools.cli.command import INPUT, command, output_option
from dia_tools.core.errors import UsageError

# option: type, metavar, help. Each is a field of the settings of the formats that its help names.
_REPORT_OPTIONS = {
    "name": (str, "TEXT", "tns, ades, aavso: the object's name, or the prefix of several."),
    "reporter": (str, "TEXT", "tns, ades: the authors."),
    "group-id": (click.IntRange(0), "N", "tns: the reporting group and data source; 0 for none."),
    "instrument-id": (click.IntRange(0), "N", "tns: the instrument. Default: 0, other."),
    "mag-system": (click.Choice(["ab", "vega"]), None, "tns: that of the calibration catalog."),
    "archive-remarks": (str, "TEXT", "tns: the template, for objects without a non-detection."),
    "observatory": (str, "CODE", "ades: the MPC code."),
    "aperture": (click.FloatRange(0.01, 100), "METERS", "ades: the telescope's diameter."),
    "design": (str, "TEXT", "ades: the telescope's design. Default: reflector."),
    "detector": (click.Choice(["CCD", "CMOS"]), None, "ades: the detector. Default: CCD."),
    "astrometric-catalog": (str, "CODE", "ades: the catalog of the WCS, such as Gaia3."),
    "observer-code": (str, "CODE", "aavso: the observer's code."),
    "chart": (str, "TEXT", "aavso: the chart id or the catalog of the comparison stars."),
}


def _add_report_options(function: Callable[..., None]) -> Callable[..., None]:
    for name, (value_type, metavar, help_text) in reversed(_REPORT_OPTIONS.items()):
        option = click.option(f"--{name}", type=value_type, metavar=metavar, help=help_text)
        function = option(function)
    return function


@command(
    "dia-export",
    examples="""
    # A TNS report of the best object
    dia-export tns ranked.csv --top 1 --reporter 'A. Observer' --group-id 0 --mag-system ab
    # One star's light curve for the AAVSO
    dia-export aavso lightcurves.csv --id 7 --name 'SS Cyg' --observer-code TST01 --chart APASS
    # The ten best objects for DS9, and the whole table for TOPCAT
    dia-export regions ranked.csv --top 10 -o best.reg
    dia-export votable ranked.csv -o ranked.vot
    """,
)
@click.argument(
    "format_name",
    type=click.Choice(["tns", "ades", "aavso", "regions", "votable", "ecsv"]),
    metavar="FORMAT",
)
@click.argument("table", type=INPUT, default="-", metavar="[CSV]")
@output_option
@click.option("--top", type=click.IntRange(1), metavar="N", help="Export the first N objects.")
@click.option(
    "--id", "ids", multiple=True, metavar="ID", help="Export this object_id or id. May be repeated."
)
@click.option(
    "--rank",
    "ranks",
    type=click.IntRange(1),
    multiple=True,
    metavar="N",
    help="Export this object_rank, which is unique across fields, unlike ids. May be repeated.",
)
@click.option(
    "--band",
    "bands",
    multiple=True,
    metavar="FILTER=CODE",
    help="tns, ades, aavso: the recipient's code for a filter name. May be repeated.",
)
@_add_report_options
@click.option(
    "--template-mag",
    multiple=True,
    metavar="FILTER=MAG",
    help="aavso: the star's magnitude in the template, or none if it is absent. May be repeated. "
    "Default: the table's total_mag is reported.",
)
@click.option("--xml", is_flag=True, help="ades: write XML instead of pipe-separated values.")
def main(
    format_name: str,
    table: str,
    output: str,
    top: int | None,
    ids: tuple[str, ...],
    ranks: tuple[int, ...],
    bands: tuple[str, ...],
    template_mag: tuple[str, ...],
    xml: bool,
    **options: Any,
) -> None:
    """Write a table in the FORMAT that a recipient takes.

    FORMAT is tns (a discovery report for the Transient Name Server, with the last non-detection),
    ades (astrometry of moving objects for the Minor Planet Center), aavso (a variable star's light
    curve), regions (DS9), votable or ecsv. Unless they are named by --id or --rank, tns omits
    vetoed, rejected and moving objects. Nothing is sent.
    """
    from dia_tools.export import aavso, ades, tables, tns
    from dia_tools.export.selection import select_objects
    from dia_tools.io.streams import open_output
    from dia_tools.io.tables import read_table

    magnitudes = _parse_assignments("--template-mag", template_mag, _parse_magnitude)
    options |= {"template_mag": magnitudes or None, "xml": xml or None}
    types = {"tns": tns.TnsSettings, "ades": ades.AdesSettings, "aavso": aavso.AavsoSettings}
    settings = _build_settings(format_name, types.get(format_name), options)
    codes = _parse_assignments("--band", bands, str)
    objects = select_objects(read_table(table), ids, ranks, top, is_discovery=format_name == "tns")
    formatters = {
        "tns": lambda: tns.format_tns(objects, settings, codes),
        "ades": lambda: ades.format_ades(objects.table, settings, codes),
        "aavso": lambda: aavso.format_aavso(objects, settings, codes),
        "regions": lambda: tables.format_object_regions(objects),
        "votable": lambda: tables.format_votable(objects.table),
        "ecsv": lambda: tables.format_ecsv(objects.table),
    }
    with open_output(output) as stream:
        stream.write(formatters[format_name]().encode(errors="replace"))


def _build_settings(format_name: str, settings_type: Any, options: dict[str, Any]) -> Any:
    """Return the dataclass `settings_type` from `options`, which must have its required fields."""
    values = {name: value for name, value in options.items() if value not in (None, "")}
    definitions = fields(settings_type) if settings_type else ()
    required = {f.name for f in definitions if f.default is f.default_factory is MISSING}
    problems = {
        "does not take": values.keys() - {definition.name for definition in definitions},
        "requires": required - values.keys(),
    }
    for problem, names in problems.items():
        if names:
            option_list = ", ".join(f"--{name.replace('_', '-')}" for name in sorted(names))
            raise UsageError(f"{format_name} {problem} {option_list}")
    return settings_type and settings_type(**values)


def _parse_assignments[T](
    option: str, arguments: tuple[str, ...], parse: Callable[[str], T]
) -> dict[str, T]:
    """Return the parsed value for each filter in `arguments`, which have the form FILTER=VALUE."""
    values = {}
    for argument in arguments:
        try:
            filter_name, text = argument.rsplit("=", 1)
            values[filter_name] = parse(text)
        except ValueError:
            raise UsageError(f"{option} is '{argument}'; expected FILTER=VALUE") from None
    return values


def _parse_magnitude(text: str) -> float:
    if text == "none":
        return math.inf
    if not abs(magnitude := float(text)) < 40:
        raise ValueError(text)
    return magnitude
