"""dia-group."""

from pathlib import Path

import click

from dia_tools.cli.command import INPUT, command, output_option

DISTANCE = click.FloatRange(0, 1e6, min_open=True)


@command(
    "dia-group",
    examples="""
    # Link a season's candidates
    dia-group nights/*/candidates.csv > objects.csv
    # Name the nearest galaxy or known variable within 30 arcseconds
    dia-group candidates.csv --catalog galaxies.csv --catalog vsx.tsv --match-radius 30
    # Frames that share one pixel grid and have no reliable WCS
    dia-group candidates.csv --coordinates pixels --radius 2
    """,
)
@click.argument("tables", nargs=-1, type=INPUT, metavar="[CSV]...")
@click.option(
    "--coordinates",
    type=click.Choice(["sky", "pixels"]),
    help="Link by ra and dec, or by x and y. Default: sky, if the rows have it.",
)
@click.option(
    "--radius",
    type=DISTANCE,
    metavar="R",
    help="Link within R arcseconds, or pixels. Default: 0.75 of the differences' FWHM.",
)
@click.option(
    "--catalog",
    "catalogs",
    type=INPUT,
    multiple=True,
    metavar="CSV",
    help="Append the nearest source of this local catalog. May be repeated.",
)
@click.option(
    "--name-column",
    metavar="COLUMN",
    help="The catalog's identifier column. Default: name, source_id, objID or similar.",
)
@click.option(
    "--match-radius",
    type=DISTANCE,
    metavar="R",
    help="Leave the match empty beyond R arcseconds, or pixels. Default: no limit.",
)
@output_option
def main(
    tables: tuple[str, ...],
    coordinates: str | None,
    radius: float | None,
    catalogs: tuple[str, ...],
    name_column: str | None,
    match_radius: float | None,
    output: str,
) -> None:
    """Link detections between epochs and match them to local catalogs.

    Appends object_id, shared by the detections at one position, and n_epochs, the number of
    distinct new frames among them. Detections with constant velocity over three epochs, and
    displaced positive-negative pairs in one difference, get is_mover 1 and a track_id. Row order is
    preserved.
    """
    import numpy as np

    from dia_tools.group.crossmatch import Catalog, cross_match
    from dia_tools.group.objects import group_detections
    from dia_tools.group.positions import use_sky_coordinates
    from dia_tools.io.catalogs import get_source_names, read_catalog
    from dia_tools.io.streams import open_output
    from dia_tools.io.tables import read_table, write_table

    loaded_catalogs = []
    for path in catalogs:
        sources = read_catalog(path)
        loaded_catalogs.append(
            Catalog(Path(path).stem, sources, get_source_names(sources, name_column))
        )
    table = read_table(tables)
    on_sky = use_sky_coordinates(table, coordinates)
    table = group_detections(table, on_sky, radius)
    if loaded_catalogs:
        table = cross_match(table, loaded_catalogs, not on_sky, match_radius or np.inf)
    with open_output(output) as output_stream:
        write_table(output_stream, table)
    if not on_sky and not coordinates and "image_id" in table and len(set(table["image_id"])) > 1:
        click.echo(
            "dia-group: no ra and dec; linked by x and y, which is valid only if the new frames "
            "share one grid (--coordinates pixels suppresses this warning)",
            err=True,
        )
