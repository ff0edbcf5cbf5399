"""dia-phot"""

from functools import cache, partial
from pathlib import Path

import click

from dia_tools.cli.command import INPUT, command, output_option
from dia_tools.cli.curve_options import add_light_curve_options, read_target_options
from dia_tools.cli.progress import show_progress
from dia_tools.core.errors import UsageError


@command(
    "dia-phot",
    examples="""
    # A light curve with limits
    dia-phot diffs/*.fits --radec 13:09:48.1,-23:22:53 > curve.csv
    # Without a WCS, at a pixel of the first difference
    dia-phot diffs/*.fits --at 264.5,228.5 | dia-plot lightcurve -o curve.png
    # Every detected object at every epoch
    dia-group nights/*.csv | dia-phot diffs/*.fits --catalog - > curves.csv
    """,
)
@click.argument("differences", nargs=-1, type=INPUT, metavar="DIFF...")
@add_light_curve_options("the first difference")
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=5.0,
    show_default=True,
    metavar="SIGMA",
    help="Minimum S/N for a magnitude. Every row has the 5 sigma limit.",
)
@output_option
def main(
    differences: tuple[str, ...],
    at: tuple[str, ...],
    radec: tuple[str, ...],
    catalog: str | None,
    name_column: str | None,
    coordinates: str | None,
    is_binned: bool,
    threshold: float,
    output: str,
) -> None:
    """Measure PSF fluxes at fixed positions in every difference: light curves, with limits.

    Writes a row for each position and epoch. Fluxes are signed, new minus reference, and in the
    first difference's units. Positions are transformed between epochs by matching stars, so no WCS
    is required. The zero point and sky positions are medians over the epochs. A position outside a
    frame has flags 1 and no flux; one near a masked pixel has a flux and that pixel's flags.
    Magnitudes and limits require a zero point in at least one epoch of each filter.
    """
    if bool(at) + bool(radec) + (catalog is not None) != 1:
        raise UsageError("give the positions by one of --at, --radec and --catalog")
    differences = differences or ("-",)

    from dia_tools.io.bundles import read_difference
    from dia_tools.io.streams import open_output
    from dia_tools.io.tables import write_table
    from dia_tools.photometry.curves import assign_nights, bin_curves
    from dia_tools.photometry.forced import measure_light_curves

    (targets,) = read_target_options(at, radec, catalog, name_column, coordinates)
    # Each difference is read twice, so a pipe is cached.
    readers = [partial(read_difference, path) for path in differences]
    cached_readers = [
        read if Path(path).is_file() else cache(read)
        for path, read in zip(differences, readers, strict=True)
    ]
    with open_output(output) as stream:
        table = measure_light_curves(cached_readers, targets, threshold, show_progress)
        if is_binned:
            table = bin_curves(table, assign_nights(table["mjd"]), threshold)
        write_table(stream, table)
    if len(references := set(table["ref_id"])) > 1:
        click.echo(
            f"dia-phot: the differences have {len(references)} references, and each flux is the "
            "change from the reference of its epoch (see ref_id)",
            err=True,
        )
