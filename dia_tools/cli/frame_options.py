"""Per-frame options: --{ref,new}-{mask,weight,sigma,var,psf,gain,saturation}."""

from collections.abc import Callable

import click

from dia_tools.cli.command import INPUT

type Function = Callable[..., None]

_POSITIVE_FLOAT = click.FloatRange(0, 1e30, min_open=True)
OPTIONS = {
    "mask": (INPUT, "FILE", "Bad pixels of {} (not 0), added to its own."),
    "weight": (INPUT, "FILE", "Inverse variance of {}, at any scale."),
    "sigma": (INPUT, "FILE", "Noise (sigma) of {}."),
    "var": (INPUT, "FILE", "Variance of {}."),
    "psf": (INPUT, "FILE", "Image of a star in {}, on its pixels."),
    "gain": (_POSITIVE_FLOAT, "E/UNIT", "Gain of {}. Default: header and pixels."),
    "saturation": (_POSITIVE_FLOAT, "LEVEL", "Saturation of {}. Default: header and pixels."),
}
_FRAME_LABELS = {"ref": "the reference", "new": "the new frame"}


def add_plane_options(
    frame: str, prefix: str = "", without: tuple[str, ...] = (), multiple: bool = False
) -> Callable[[Function], Function]:
    """Return a decorator that adds the `FrameOptions` options; `frame` is used in their help."""

    def add_options(function: Function) -> Function:
        for name, (value_type, metavar, help_text) in reversed(OPTIONS.items()):
            if name not in without:
                function = click.option(
                    f"--{prefix}{name}",
                    type=value_type,
                    metavar=metavar,
                    multiple=multiple,
                    help=help_text.format(frame),
                )(function)
        return function

    return add_options


def add_frame_options(function: Function) -> Function:
    """Add the per-frame options to `function` with the prefixes `ref-` and `new-`."""
    for frame, label in reversed(_FRAME_LABELS.items()):
        function = add_plane_options(label, f"{frame}-")(function)
    return function
