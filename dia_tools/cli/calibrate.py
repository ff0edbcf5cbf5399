"""The dia-calibrate command."""

from typing import Any

import click

from dia_tools.cli.command import INPUT, OUTPUT, command, format_history_line, output_option
from dia_tools.cli.frame_options import add_plane_options
from dia_tools.core.errors import UsageError


@command(
    "dia-calibrate",
    examples="""
    # Calibrated magnitudes and limits for everything downstream
    dia-calibrate new.fits --catalog gaia.csv | dia-align ref.fits - | dia-subtract | dia-detect
    # Pan-STARRS with another color than the default, and the stars for a plot
    dia-calibrate new.fits --catalog ps1.csv --color g,i --write-stars fit.csv -o out.fits
    """,
)
@click.argument("frame", type=INPUT, default="-")
@click.option(
    "--catalog",
    type=INPUT,
    required=True,
    metavar="CSV",
    help="Stars with magnitudes, and ra, dec or x, y.",
)
@output_option
@click.option(
    "--mag-column",
    metavar="COLUMN",
    help="The catalog's magnitudes, by column or band. Default: those in the frame's filter; else "
    "a column named mag, Gaia's G, or the only ones.",
)
@click.option(
    "--color",
    metavar="COLUMN[,COLUMN]",
    help="The color of the color term: a column, the difference of two columns or bands, or none. "
    "Default: the catalog's color next to the frame's band, if it has one.",
)
@click.option(
    "--write-stars",
    type=OUTPUT,
    metavar="CSV",
    help="Write each star's flux and residual, and whether it is an inlier, to CSV.",
)
@add_plane_options("the frame")
def main(
    frame: str,
    catalog: str,
    output: str,
    mag_column: str | None,
    color: str | None,
    write_stars: str | None,
    **planes: Any,
) -> None:
    """Fit a FRAME's zero point on a catalog's stars, and write the frame with it in its header.

    Stars are matched by their pattern, so the WCS may be wrong or missing; it is then solved, near
    the header's pointing if it has one. A RANSAC fit rejects variables, blends and galaxies. The
    header gets MAGZP and its error, a map of its variation under cloud, the slope, the color term,
    the scatter and the valid range of magnitudes; one line on standard error summarizes them. The
    pixels and the image_id are unchanged. If the fit is not reliable, the exit status is 3.
    """
    if color is not None and color.count(",") > 1:
        raise UsageError(f"--color is '{color}'; give one column, or two as g,r")

    from dia_tools.io.bands import get_magnitudes, select_magnitude_column
    from dia_tools.io.catalogs import read_catalog
    from dia_tools.io.frames import FrameOptions, read_frame
    from dia_tools.io.streams import open_output
    from dia_tools.io.tables import write_table
    from dia_tools.photometry.colors import select_colors
    from dia_tools.photometry.files import write_calibrated
    from dia_tools.photometry.standards import calibrate

    with open_output(output, binary=True, spooled=False) as stream:
        stars, exposure = read_catalog(catalog), read_frame(frame, FrameOptions(**planes))
        band = mag_column or select_magnitude_column(stars, exposure.meta.filter)
        colors, default_colors = None, None if color else select_colors(stars, band)
        if color and color != "none":
            first, *second = (get_magnitudes(stars, name.strip()) for name in color.split(","))
            colors = first - sum(second)
        exposure, fit, measured = calibrate(
            exposure, stars, get_magnitudes(stars, band), colors, default_colors
        )
        if write_stars:
            with open_output(write_stars) as table:
                write_table(table, measured)
        write_calibrated(stream, exposure, fit, band, format_history_line())
    term = "" if fit.color_term is None else f"color term {fit.color_term:.3f}, "
    click.echo(
        f"dia-calibrate: {exposure.meta.name}: zero point {fit.zero_point:.3f} ± {fit.error:.3f} "
        f"in {band}, slope {fit.slope:.3f}, {term}scatter {fit.scatter:.3f}; {fit.inlier_count} of "
        f"{fit.inlier_count + fit.outlier_count} stars fit, "
        f"from {fit.brightest:.1f} to {fit.faintest:.1f} mag",
        err=True,
    )
