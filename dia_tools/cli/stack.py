"""dia-stack"""

from functools import partial
from typing import Any

import click

from dia_tools.cli.command import INPUT, command, format_history_line, output_option
from dia_tools.cli.frame_options import add_plane_options
from dia_tools.cli.progress import show_progress
from dia_tools.core.errors import DataError, UsageError


@command(
    "dia-stack",
    examples="""
    # A reference from last year's frames
    dia-stack 2025/*.fits -o ref.fits
    # The ten deepest frames of a night with clouds, calibrated
    dia-stack night/*.fits --best 10 --skip-bad | dia-calibrate --catalog gaia.csv -o ref.fits
    # With a weight file for each frame and one mask for all
    dia-stack a.fits b.fits --weight a.wt.fits --weight b.wt.fits --mask bad.fits -o ref.fits
    """,
)
@click.argument("frames", nargs=-1, type=INPUT, metavar="FRAME...")
@output_option
@click.option(
    "--best",
    type=click.IntRange(min=1),
    metavar="N",
    help="Use the N frames that give the greatest point-source depth over the field.",
)
@click.option(
    "--skip-bad",
    is_flag=True,
    help="Skip, with a message, frames that are blank or cannot be aligned.",
)
@click.option(
    "--keep-outliers",
    is_flag=True,
    help="Disable outlier rejection, which removes trails, asteroids and flares.",
)
@add_plane_options("a frame", without=("psf",), multiple=True)
def main(
    frames: tuple[str, ...],
    output: str,
    best: int | None,
    skip_bad: bool,
    keep_outliers: bool,
    **planes: tuple[Any, ...],
) -> None:
    """Co-add frames of one field, on the first one's grid and in its flux units.

    Frames are aligned and scaled by their stars, and weighted by their point-source depth. Cosmic
    rays and trails are rejected, with a tolerance for differences in seeing. The output is a frame
    with noise (SIGMA) and flag (MASK) planes and an effective gain and saturation. Intermediate
    planes are stored in TMPDIR, at 11 to 19 bytes per pixel and frame.

    Give --mask, --weight and the like once for all frames, or once for each, in their order.
    """
    frames = frames or ("-",)
    for name, values in planes.items():
        if len(values) not in (0, 1, len(frames)):
            raise UsageError(
                f"--{name} is given {len(values)} times for {len(frames)} frames; give it once, or "
                "once for each"
            )
        if values == ("-",) and len(frames) > 1:
            raise UsageError(f"--{name} cannot come from standard input for several frames")

    from dia_tools.io.frames import FrameOptions, read_frame
    from dia_tools.io.scratch import open_scratch_file
    from dia_tools.io.streams import open_output
    from dia_tools.stack import combine_frames, register_frames
    from dia_tools.stack.files import write_stack

    readers = []
    for index, path in enumerate(frames):
        options = {name: values[index % len(values)] for name, values in planes.items() if values}
        readers.append(partial(read_frame, path, FrameOptions(**options)))
    with open_output(output, binary=True, spooled=False) as stream, open_scratch_file() as store:
        results = list(show_progress(register_frames(readers, store), "Aligning", len(frames)))
        errors = [result for result in results if isinstance(result, DataError)]
        aligned = [result for result in results if not isinstance(result, DataError)]
        if errors and len(aligned) < 2:
            raise errors[0]
        if errors and not skip_bad:
            raise DataError(f"{errors[0]} (--skip-bad skips this frame)")
        write_stack(
            stream, combine_frames(aligned, best, not keep_outliers, store), format_history_line()
        )
    for error in errors:
        click.echo(f"dia-stack: left out {error}", err=True)
    if len(filters := sorted({frame.meta.filter for frame in aligned} - {""})) > 1:
        click.echo(f"dia-stack: the filters differ: {', '.join(map(repr, filters))}", err=True)
