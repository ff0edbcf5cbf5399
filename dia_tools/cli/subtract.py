from typing import Any

import click

from dia_tools.cli.command import INPUT, command, format_history_line, output_option
from dia_tools.cli.frame_options import add_frame_options
from dia_tools.cli.method_options import add_method_options, check_method_options


@command(
    "dia-subtract",
    examples="""
    # Two frames, aligned first if they need it:
    dia-subtract ref.fits new.fits -o diff.fits
    # In a pipe, by Zackay's method:
    dia-align ref.fits new.fits | dia-subtract --method zackay | dia-detect
    # With PSFs from files:
    dia-subtract ref.fits new.fits --ref-psf ref.psf.fits --new-psf new.psf.fits -o diff.fits
    """,
)
@click.argument("inputs", metavar="[PAIR | REF NEW]", type=INPUT, nargs=-1)
@output_option
@add_method_options
@add_frame_options
def main(
    inputs: tuple[str, ...],
    output: str,
    method: str,
    convolve: str | None,
    order: int | None,
    kernel_radius: int | None,
    **options: Any,
) -> None:
    """Subtract a reference from a new frame, and write the difference with its significance.

    Takes a pair from dia-align, or two frames, which are aligned first if they need it. Noise,
    PSFs, flux ratio and kernel come from the data. The difference is in the new frame's units and
    on its grid; its extension SCORE holds the significance of a point source at each pixel, and
    its header the quality statistics. If stars leave large residuals, the status is 3.
    """
    if len(inputs) > 2:
        raise click.UsageError("give one pair, or a reference and a new frame")
    if len(inputs) < 2 and any(value is not None for value in options.values()):
        raise click.UsageError("a pair is already prepared: give --ref-* and --new-* to dia-align")
    check_method_options(method, convolve)

    import dia_tools.subtract  # noqa: F401  loads while the previous stage of a pipe runs
    from dia_tools.align.files import read_pair
    from dia_tools.api import align_images, subtract_pair
    from dia_tools.io.bundles import write_difference
    from dia_tools.io.streams import open_output

    with open_output(output, binary=True, spooled=False) as stream:
        # Nested calls release each stage's planes as early as possible.
        write_difference(
            stream,
            subtract_pair(
                align_images(*inputs, **options) if inputs[1:] else read_pair((*inputs, "-")[0]),
                method,
                convolve,
                order,
                kernel_radius,
            ),
            format_history_line(),
        )
