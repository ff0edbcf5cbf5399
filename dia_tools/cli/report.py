"""dia-report."""

from dataclasses import replace
from typing import TYPE_CHECKING

import click

from dia_tools.cli.command import INPUT, command, output_option
from dia_tools.cli.progress import show_progress
from dia_tools.core.errors import InputError

if TYPE_CHECKING:
    from dia_tools.report.page import Page


@command(
    "dia-report",
    examples="""
    # One difference
    dia-report candidates.csv --image diff.fits -o report.html
    # A season, with linked objects and a forced light curve
    dia-report objects.csv lightcurve.csv --image diffs/*.fits -o season.html
    # The order and reasons of dia-rank, and the objects on the sky map
    dia-report ranked.csv season/lightcurves.csv --skymap bayestar.fits -o ranked.html
    # Train on the labels saved from the page
    dia-train marks.csv --label-column label -o mine.npz
    # Circles for DS9
    dia-report candidates.csv --format ds9 -o candidates.reg
    """,
)
@click.argument("files", nargs=-1, type=INPUT, metavar="[CSV]...")
@click.option(
    "--image",
    "images",
    type=INPUT,
    multiple=True,
    metavar="DIFF...",
    help="The differences that the candidates came from, for stamps and quality statistics.",
)
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["html", "ds9"]),
    help="Default: ds9 if the output's name ends in .reg, else html.",
)
@click.option(
    "--coordinates",
    type=click.Choice(["sky", "pixels"]),
    help="Coordinates of DS9 regions. Default: sky, if the rows have it.",
)
@click.option(
    "--limit",
    type=click.IntRange(min=1),
    metavar="N",
    help="Show only the N highest-ranked objects. Default: 5000 on a page, all as regions.",
)
@click.option(
    "--skymap", type=INPUT, metavar="FITS", help="Show the objects on this HEALPix sky map."
)
@click.option("--title", default="Candidates", metavar="TEXT", help="The page's heading.")
@output_option
def main(
    files: tuple[str, ...],
    images: tuple[str, ...],
    output_format: str | None,
    coordinates: str | None,
    limit: int | None,
    skymap: str | None,
    title: str,
    output: str,
) -> None:
    """Write a self-contained HTML page for vetting candidates, or DS9 regions.

    The page works offline. It lists the quality statistics of each difference, then the objects by
    rank, with the new, reference, difference and significance stamps of their best detection.
    Detections that dia-group has linked are one object; they, or light-curve tables among the
    inputs, give its light curve.

    Keys: j and k select an object; r labels it real, b bogus, and u clears the label; s saves the
    labeled objects' rows as marks.csv, with a label column for dia-train.
    """
    from dia_tools.group.positions import use_sky_coordinates
    from dia_tools.io.streams import open_output
    from dia_tools.io.tables import read_tables_by_schema
    from dia_tools.report import files as report_files
    from dia_tools.report.candidates import build_page
    from dia_tools.report.light_curves import is_photometry
    from dia_tools.report.page import MAX_ROWS, rank_candidates, render_page
    from dia_tools.report.regions import format_regions

    # A shell expands `--image *.fits` into one option and many arguments.
    extra_images = [path for path in files if images and report_files.is_fits(path)]
    tables, images = [path for path in files if path not in extra_images], (*images, *extra_images)
    loaded_tables = read_tables_by_schema(tables)
    photometry = [table for table in loaded_tables if is_photometry(table)]
    candidate_tables = [table for table in loaded_tables if not is_photometry(table)]
    if len(candidate_tables) > 1:
        raise InputError(
            f"{candidate_tables[1].name}: columns differ from {candidate_tables[0].name}; "
            "pass candidates from one pipeline stage"
        )
    candidates = candidate_tables[0] if candidate_tables else photometry[0].take(slice(0))
    if (output_format or ("ds9" if output.endswith(".reg") else "html")) == "ds9":
        table = (
            candidates.take(rank_candidates(candidates)[:limit])
            if candidate_tables
            else photometry[0]
        )
        text = format_regions(
            table, report_files.get_row_ids(table), use_sky_coordinates(table, coordinates)
        )
    else:
        from dia_tools.io.bundles import read_difference

        differences = map(
            read_difference, show_progress(images, "Cutting stamps") if images else ()
        )
        page = build_page(candidates, limit or MAX_ROWS, differences, photometry, title)
        text = render_page(page if skymap is None else _add_sky_map(page, skymap))
    with open_output(output) as output_stream:
        output_stream.write(text.encode())


def _add_sky_map(page: Page, path: str) -> Page:
    from dia_tools.rank.files import read_skymap
    from dia_tools.rank.skymap import sample_level_grid
    from dia_tools.report.sky_map import build_sky_map

    ra, dec = map(page.rows.get_required, ("ra", "dec"))
    grid = sample_level_grid(read_skymap(path), ra, dec)
    return replace(page, sky_map=build_sky_map(grid.ra, grid.dec, grid.levels, grid.object_ra))
