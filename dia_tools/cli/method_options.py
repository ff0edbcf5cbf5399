"""The options of a subtraction, which dia-subtract and dia-series share."""

import click

from dia_tools.cli.command import combine_options

add_method_options = combine_options(
    click.option(
        "--method",
        type=click.Choice(["zackay", "bramich", "hotpants"]),
        default="hotpants",
        show_default=True,
        help="zackay: each frame filtered by the other's PSF. bramich: a kernel of free pixels. "
        "hotpants: Alard and Lupton's kernel of Gaussians.",
    ),
    click.option(
        "--convolve",
        type=click.Choice(["ref", "new"]),
        help="The frame that a kernel method convolves. Default: the sharper.",
    ),
    click.option(
        "--order",
        type=click.IntRange(0, 5),
        metavar="N",
        help="Order of the kernel's variation over the frame. Default: from held-out stars.",
    ),
    click.option(
        "--kernel-radius",
        type=click.IntRange(3, 40),
        metavar="PIXELS",
        help="Default: 2.8 FWHM of the broader frame.",
    ),
)


def check_method_options(method: str, convolve: str | None) -> None:
    """Raise UsageError if `convolve` does not apply to `method`."""
    if convolve and method == "zackay":
        raise click.UsageError("--convolve is for the kernel methods; zackay filters both frames")
