from typing import Any

import click

from dia_tools.cli.command import INPUT, command, format_history_line, output_option
from dia_tools.cli.frame_options import add_frame_options


@command(
    "dia-align",
    examples="""
    # From two exposures to classified candidates:
    dia-align ref.fits new.fits | dia-subtract | dia-detect | dia-features | dia-classify
    # One detector of a mosaic, with separate weight files:
    dia-align 'ref.fits[N3]' 'new.fits[N3]' --ref-weight 'ref.wt.fits[N3]' -o pair.fits
    """,
)
@click.argument("ref", type=INPUT)
@click.argument("new", type=INPUT)
@output_option
@add_frame_options
def main(ref: str, new: str, output: str, **options: Any) -> None:
    """Resample a reference onto a new frame's grid, and write both as a pair.

    Sky, noise, gain, saturation and seeing are measured first, and defects are masked. The stars
    then set the transform, whatever the rotation, scale, mirroring or distortion; a WCS only helps.
    Frames that already share a grid are not resampled. If the match cannot be trusted, the exit
    status is 3. FILE[EXT] picks an extension.
    """
    from dia_tools.align.files import write_pair
    from dia_tools.api import align_images
    from dia_tools.io.streams import open_output

    with open_output(output, binary=True, spooled=False) as stream:
        write_pair(stream, align_images(ref, new, **options), format_history_line())
