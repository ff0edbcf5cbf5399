"""dia-inject"""

from typing import Any

import click

from dia_tools.cli.command import INPUT, OUTPUT, command, format_history_line, output_option
from dia_tools.cli.curve_options import add_position_options, read_target_options
from dia_tools.cli.frame_options import add_plane_options
from dia_tools.core.errors import InputError, UsageError

EXAMPLES = """
# Measure the recall on 15 copied stars
dia-inject new.fits --write-truth truth.csv -o fake.fits
dia-subtract ref.fits fake.fits | dia-detect | dia-score --truth truth.csv
# Near galaxies and on stars, against a deep reference
dia-inject new.fits --write-truth t.csv --where galaxies --where stars --ref-noise 0.2 > fake.fits
# Would a source of magnitude 21.5 have been detected at this position on its host?
dia-inject new.fits --radec 13:09:48.1,-23:22:53 --mag 21.5 --write-truth t.csv -o fake.fits
"""


@command("dia-inject", examples=EXAMPLES)
@click.argument("frame", type=INPUT, default="-")
@click.option(
    "--write-truth", type=OUTPUT, required=True, metavar="CSV", help="Write the truth table to CSV."
)
@output_option
@click.option(
    "--count",
    type=click.IntRange(1, 10**5),
    default=15,
    metavar="N",
    help="Number of sources. Default: 15.",
)
@click.option(
    "--source",
    type=click.Choice(["stars", "psf"]),
    default="stars",
    help="Copies of stars in the frame (the default), or its PSF model.",
)
@click.option(
    "--where",
    type=click.Choice(["random", "galaxies", "stars"]),
    multiple=True,
    default=["random"],
    help="Anywhere (the default), within three half-light radii of a galaxy, or on a star. "
    "May be repeated.",
)
@add_position_options("FRAME")
@click.option(
    "--mag",
    type=float,
    multiple=True,
    help="The magnitude instead of a random S/N: once for all sources, or once for each. "
    "Default: the catalog's mag or flux, if it has one.",
)
@click.option("--min-snr", type=float, default=3.0, help="Minimum ideal S/N. Default: 3.")
@click.option(
    "--max-snr",
    type=float,
    default=100.0,
    help="Maximum ideal S/N; its logarithm is drawn uniformly. Default: 100.",
)
@click.option(
    "--ref-noise",
    type=float,
    default=1.0,
    metavar="RATIO",
    help="Noise of the reference divided by that of FRAME, for the ideal S/N. Default: 1.",
)
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Random seed. It is combined with the image_id, so positions differ between frames.",
)
@add_plane_options("the frame")
def main(
    frame: str,
    write_truth: str,
    output: str,
    count: int,
    source: str,
    where: tuple[str, ...],
    at: tuple[str, ...],
    radec: tuple[str, ...],
    catalog: str | None,
    mag: tuple[float, ...],
    min_snr: float,
    max_snr: float,
    ref_noise: float,
    seed: int,
    **planes: Any,
) -> None:
    """Add fake transients, with their photon noise, to a real FRAME.

    The positions are random unless --at, --radec or --catalog gives them. The output retains the
    header and planes of FRAME and has a new image_id, which the truth table repeats. The exit
    status is 3 if stars cannot be told from artifacts and no --psf is given.
    """
    if bool(at) + bool(radec) + (catalog is not None) > 1:
        raise UsageError("give the positions by one of --at, --radec and --catalog")

    from dia_tools.io.catalogs import read_catalog
    from dia_tools.io.frames import FrameOptions, read_frame, write_frame
    from dia_tools.io.streams import open_output
    from dia_tools.io.tables import write_table
    from dia_tools.simulate.inject import Injection, inject

    targets = None
    if catalog is not None:
        targets = read_catalog(catalog).select(["x", "y", "ra", "dec", "mag", "flux"])
        if not len(targets):
            raise InputError(f"{targets.name}: has no positions")
    elif at or radec:
        (targets,) = read_target_options(at, radec)
    injection = Injection(count, source, where, min_snr, max_snr, ref_noise, seed, targets, mag)
    injected, truth = inject(read_frame(frame, FrameOptions(**planes)), injection)
    # The truth file is complete before the frame is piped, so a later stage can read it.
    with open_output(output, binary=True) as stream, open_output(write_truth) as table:
        write_frame(stream, injected, format_history_line())
        write_table(table, truth)
