"""The dia-fetch command."""

import os
from importlib.util import find_spec
from pathlib import Path

import click

from dia_tools.cli.command import INPUT, command, format_history_line, output_option
from dia_tools.core.errors import DiaError, InputError, UsageError
from dia_tools.fetch.surveys import GALAXIES, IMAGE_SURVEYS, STAR_CATALOGS, VARIABLES

_SURVEYS = {"stars": tuple(STAR_CATALOGS), "template": tuple(IMAGE_SURVEYS)}
# Arcminutes: an asteroid's path in 12 hours, and the largest offset from a 9th-magnitude host.
_DEFAULT_MARGINS = {"asteroids": 15.0, "galaxies": 15.0}


@command(
    "dia-fetch",
    examples="""
    # Calibrate a frame, and subtract a survey's image of its field
    dia-fetch stars new.fits -o stars.csv
    dia-fetch template new.fits -o ref.fits
    dia-calibrate new.fits --catalog stars.csv | dia-subtract ref.fits - -o diff.fits
    # Known asteroids from one observatory, for dia-rank --veto
    dia-fetch asteroids new.fits --observatory 807 -o asteroids.csv
    """,
)
@click.argument(
    "kind",
    type=click.Choice(["stars", "template", "variables", "galaxies", "asteroids"]),
    metavar="KIND",
)
@click.argument("frame", type=INPUT, default="-")
@output_option
@click.option(
    "--survey",
    metavar="NAME",
    help=f"For stars: {', '.join(STAR_CATALOGS)}; by default the first with the band, else gaia. "
    f"For a template: {', '.join(IMAGE_SURVEYS)}; by default ps1, or skymapper in the far south.",
)
@click.option("--band", metavar="LETTER", help="The band. Default: from the frame's filter.")
@click.option(
    "--center", metavar="RA,DEC", help="The frame's center. Default: its WCS or its pointing."
)
@click.option(
    "--pixel-scale",
    type=click.FloatRange(0.01, 1000),
    metavar="ARCSEC",
    help="The frame's pixel scale. Default: its WCS or its header.",
)
@click.option(
    "--margin",
    type=click.FloatRange(0, 600),
    metavar="ARCMIN",
    help="Extend the field. Default: 15 for galaxies and asteroids; else 1, or 10 without a WCS.",
)
@click.option(
    "--mag-limit",
    type=click.FloatRange(0, 30),
    default=20,
    show_default=True,
    metavar="MAG",
    help="The faintest stars.",
)
@click.option(
    "--max-rows",
    type=click.IntRange(1),
    default=200_000,
    show_default=True,
    metavar="N",
    help="Fail if a VizieR catalog has N or more sources in the field.",
)
@click.option(
    "--observatory",
    default="500",
    metavar="CODE",
    help="The MPC code for asteroid positions. Default: 500, the geocenter.",
)
@click.option(
    "--scaling",
    type=click.Choice(["linear", "asinh"]),
    help="How the survey stores a template's fluxes. Default: asinh for ps1, except in g.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e5, min_open=True),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="The time limit for one request.",
)
@click.option(
    "--retries",
    type=click.IntRange(0, 20),
    default=3,
    show_default=True,
    metavar="N",
    help="Repeat a failed request up to N times.",
)
@click.option("--no-cache", is_flag=True, help="Neither read nor write $XDG_CACHE_HOME/dia-tools.")
@click.option(
    "--server",
    envvar="DIA_FETCH_SERVER",
    metavar="URL",
    help="Send all requests to this mirror, as SCHEME://HOST. Default: $DIA_FETCH_SERVER, or else "
    "the services of CDS and IMCCE.",
)
def main(
    kind: str,
    frame: str,
    output: str,
    survey: str | None,
    band: str | None,
    center: str | None,
    pixel_scale: float | None,
    margin: float | None,
    mag_limit: float,
    max_rows: int,
    observatory: str,
    scaling: str | None,
    timeout: float,
    retries: int,
    no_cache: bool,
    server: str | None,
) -> None:
    """Download a catalog or a template for the field and time of a FRAME.

    KIND is stars, variables, galaxies or asteroids, which are written as CSV, or template, which is
    a linear FITS image with a WCS and a zero point. This is the only command that uses the network,
    and it requires the "online" extra. The exit status is 1 if the service gives no valid reply,
    and 3 if the reply is truncated or the field is outside the survey.
    """
    if survey is not None and survey not in _SURVEYS.get(kind, ()):
        choices = ", ".join(_SURVEYS.get(kind, ())) or "no --survey"
        raise UsageError(f"--survey is '{survey}'; {kind} takes {choices}")
    if not (observatory.isascii() and observatory.isalnum() and len(observatory) in (3, 4)):
        raise UsageError(f"--observatory is '{observatory}'; give an MPC code, such as 807 or W84")
    if find_spec("astroquery") is None:
        raise DiaError("astroquery is not installed: pip install 'dia-tools[online]'")

    from dia_tools.fetch import catalogs
    from dia_tools.fetch.client import Client
    from dia_tools.fetch.field import locate_field
    from dia_tools.io.frames import read_frame
    from dia_tools.io.keywords import parse_band
    from dia_tools.io.streams import open_output
    from dia_tools.io.tables import write_table

    cache_root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    client = Client(timeout, retries, None if no_cache else cache_root / "dia-tools", server)
    with open_output(output, binary=kind == "template") as stream:
        exposure = read_frame(frame)
        meta, band = exposure.meta, band or parse_band(exposure.meta.filter)
        margin = _DEFAULT_MARGINS.get(kind) if margin is None else margin
        field = locate_field(exposure, _parse_center(center), pixel_scale, margin)
        query = catalogs.Query(client, field, meta.mjd, mag_limit, max_rows)
        if kind == "template":
            from dia_tools.fetch.template import fetch_template, select_image_survey
            from dia_tools.photometry.files import write_calibrated

            is_asinh = scaling == "asinh" if scaling else None
            template, fit = fetch_template(
                query, survey or select_image_survey(field), band, is_asinh
            )
            write_calibrated(stream, template, fit, f"{band}mag", format_history_line())
            summary = f"{template.meta.name}, zero point {fit.zero_point:.3f} ± {fit.error:.3f},"
        else:
            if kind == "stars":
                kind = f"{(survey := survey or catalogs.select_star_catalog(band))} stars"
                table = catalogs.fetch_stars(query, survey)
            elif kind != "asteroids":
                table = catalogs.fetch_catalog(query, GALAXIES if kind == "galaxies" else VARIABLES)
            elif meta.mjd is None:
                raise InputError(f"{meta.name}: no time of exposure; add MJD-OBS or DATE-OBS")
            else:
                table = catalogs.fetch_asteroids(query, observatory)
            write_table(stream, table)
            summary = f"{len(table)} {kind}"
    click.echo(
        f"dia-fetch: {summary} within {60 * field.radius:.1f} arcmin of {field.ra:.4f}, "
        f"{field.dec:+.4f}",
        err=True,
    )


def _parse_center(text: str | None) -> tuple[float, float] | None:
    from dia_tools.io.targets import parse_sky_targets

    if text is None:
        return None
    try:
        target = parse_sky_targets([text])
    except UsageError as error:
        raise UsageError(str(error).replace("--radec", "--center")) from None
    return float(target["ra"][0]), float(target["dec"][0])
