"""dia-series."""

import re
from pathlib import Path
from typing import Any

import click

from dia_tools.cli.command import INPUT, command
from dia_tools.cli.curve_options import add_light_curve_options, read_target_options
from dia_tools.cli.frame_options import add_frame_options
from dia_tools.cli.method_options import add_method_options, check_method_options
from dia_tools.cli.progress import show_progress
from dia_tools.core.errors import UsageError


@command(
    "dia-series",
    examples="""
    # A season against its own best frames; run it again when there are more
    dia-series auto frames/*.fits -o season
    # A known supernova, in calibrated magnitudes and nightly means
    dia-series ref.fits frames/*.fits --radec 13:09:48.1,-23:22:53 --calibrate ps1.csv --bin -o sn
    # Every star, and the light curve of one of them folded on its period
    dia-series auto frames/*.fits --stars -o field
    dia-plot lightcurve field/lightcurves.csv --where id=1 --period 5.366 -o cepheid.pdf
    """,
)
@click.argument("ref", type=INPUT)
@click.argument("frames", nargs=-1, required=True, type=INPUT, metavar="FRAME...")
@click.option(
    "-o",
    "--output",
    "directory",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="The directory for the results and the epochs' records.",
)
@add_light_curve_options("the reference")
@click.option("--stars", is_flag=True, help="Measure every star of the reference too.")
@click.option(
    "--calibrate",
    type=INPUT,
    metavar="CSV",
    help="Fit the reference's zero point on this star catalog, as dia-calibrate does.",
)
@click.option(
    "--mag-column",
    metavar="COLUMN",
    help="That catalog's magnitudes. Default: those in the reference's filter.",
)
@click.option(
    "--threshold",
    type=click.FloatRange(2, 1e6),
    default=5.0,
    show_default=True,
    metavar="SIGMA",
    help="Minimum significance of a candidate, and minimum S/N for a magnitude.",
)
@click.option("--model", type=INPUT, help="A model from dia-train. Default: the bundled model.")
@click.option("--keep-differences", is_flag=True, help="Write each one to DIR/differences.")
@click.option(
    "--shard",
    metavar="I/N",
    help="Only record every N-th frame, from the I-th. A later run without it writes the results.",
)
@add_method_options
@add_frame_options
def main(
    ref: str,
    frames: tuple[str, ...],
    directory: Path,
    calibrate: str | None,
    shard: str | None,
    **options: Any,
) -> None:
    """Find what changes in a series of frames, and measure it in every one of them.

    Each FRAME is aligned, subtracted from REF, searched and classified. REF may be `auto`, for a
    stack of the best frames. Positions are on the reference's grid and fluxes in its units, so no
    WCS is needed. The --new-* options apply to every frame.

    \b
    DIR/objects.csv      a row for each object: position, first detection, rate, chi2, period
    DIR/lightcurves.csv  a row for each object and epoch, detected or not
    DIR/candidates.csv   every detection of every epoch
    DIR/epochs.csv       seeing, depth and footprint of each frame, or why it failed
    DIR/report.html      the objects with their stamps and light curves

    A frame that fails is only reported; the exit status is 3 if all fail. Running again processes
    only the frames that are new or have changed, or all if the reference or an option has.
    """
    check_method_options(options["method"], options["convolve"])
    if options["mag_column"] and not calibrate:
        raise UsageError("--mag-column needs --calibrate")
    if ref == "auto" and any(v is not None for k, v in options.items() if k.startswith("ref_")):
        raise UsageError("the --ref-* options do not apply to auto; use --new-*")
    match = re.fullmatch(r"(\d+)/(\d+)", shard or "")
    if shard is not None and not (match and 1 <= int(match[1]) <= int(match[2])):
        raise UsageError(f"--shard is '{shard}'; give I/N with I from 1 to N, such as 2/8")

    from dia_tools.io.catalogs import read_catalog
    from dia_tools.series.options import SeriesOptions
    from dia_tools.series.run import run_series

    names = "at", "radec", "catalog", "name_column", "coordinates"
    targets = read_target_options(*map(options.pop, names))
    standards = None if calibrate is None else read_catalog(calibrate)
    settings = SeriesOptions.from_keywords(targets=targets, standards=standards, **options)
    part = None if match is None else (int(match[1]) - 1, int(match[2]))
    run_series(ref, frames, directory, settings, part, show_progress)
