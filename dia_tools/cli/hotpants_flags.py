"""HOTPANTS's flags and argument parsing, as click options."""

import math
from collections.abc import Callable
from typing import Any

import click

from dia_tools.cli.command import INPUT, OUTPUT, Command

MAX_REGIONS = 100  # the cards have two digits for a region's number
_MAX_GAUSSIANS, _MAX_DEGREE, _MAX_FUNCTIONS = 9, 12, 300


class _Number(click.ParamType):
    """A finite number in a range. As in HOTPANTS, an integer flag truncates 7.5 to 7."""

    name = "number"

    def __init__(self, kind: type, minimum: float = -1e38, maximum: float = 1e38) -> None:
        self.kind, self.minimum, self.maximum = kind, minimum, maximum

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = click.FLOAT.convert(value, param, ctx)
        if not math.isfinite(number) or not self.minimum <= self.kind(number) <= self.maximum:
            self.fail(f"{value} is not between {self.minimum:g} and {self.maximum:g}", param, ctx)
        return self.kind(number)


class _Letter(click.Choice):
    """A choice by its first letter, so that `-c template` equals `-c t`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(value[:1], param, ctx)


class _Gaussians(click.ParamType):
    name = "gaussians"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        count, *tokens = value.split() or [""]
        if len(tokens) != 2 * _Number(int, 1, _MAX_GAUSSIANS).convert(count, param, ctx):
            self.fail(f"{count} Gaussians need a degree and a sigma each", param, ctx)
        degrees = [_Number(int, 0, _MAX_DEGREE).convert(token, param, ctx) for token in tokens[::2]]
        sigmas = [_Number(float, 0.05, 100).convert(token, param, ctx) for token in tokens[1::2]]
        if sum((degree + 1) * (degree + 2) // 2 for degree in degrees) > _MAX_FUNCTIONS:
            self.fail(f"more than the limit of {_MAX_FUNCTIONS} basis functions", param, ctx)
        return tuple(zip(sigmas, degrees, strict=True))


_REAL, _POSITIVE, _INTEGER = _Number(float), _Number(float, 1e-30), _Number(int, 0, 10**6)
_REGION_COUNT = _Number(int, 1, MAX_REGIONS)
_FRAME_FLAGS = {
    "u": (_REAL, "LEVEL", "Saturation level of the {}. Default: header and pixels."),
    "uk": (_REAL, "LEVEL", "Exclude the {}'s pixels at or above LEVEL from the fit."),
    "l": (_REAL, "LEVEL", "Lower valid limit of the {}. Default: 10 sigma below the sky."),
    "g": (_POSITIVE, "E/UNIT", "Gain of the {}. Default: header and pixels."),
    "r": (_Number(float, 0), "E", "Read noise of the {}. Default: the measured sky noise."),
    "p": (_REAL, "LEVEL", "Pedestal to subtract from the {}."),
    "ni": (INPUT, "FILE", "Noise (sigma) of the {}, instead of gain and read noise."),
    "mi": (INPUT, "FILE", "Mask of the {}: nonzero is not fitted; bit 0x80 is also filled."),
}
# Flag: type (None for a switch), its values' names, help, and any default.
_FLAGS: dict[str, tuple[Any, ...]] = {
    "inim": (INPUT, "FILE", "The image."),
    "tmplim": (INPUT, "FILE", "The template, on the image's pixels."),
    "outim": (OUTPUT, "FILE", "The difference, image minus template."),
    **{
        name[0] + suffix: (kind, metavar, text.format(name))
        for name in ("template", "image")
        for suffix, (kind, metavar, text) in _FRAME_FLAGS.items()
    },
    "c": (_Letter("tib"), "t|i|b", "Convolve the template, the image or (default) the sharper."),
    "sconv": (None, "", "Convolve the same frame in every region."),
    "n": (_Letter("tiu"), "t|i|u", "Units: the template's, image's or unconvolved frame's.", "t"),
    "r": (_Number(int, 1, 40), "PIXELS", "Kernel radius. Default: from the seeing."),
    "ng": (_Gaussians(), "N DEGREE SIGMA...", "Basis of N Gaussians. Default: from the seeing."),
    "ko": (_Number(int, 0, 5), "N", "The kernel's spatial order. Default: cross-validated."),
    "bgo": (_Number(int, 0, 8), "N", "The background's order. Default: a smooth mesh."),
    "gd": ((_INTEGER,) * 4, "XMIN XMAX YMIN YMAX", "Use pixels MIN + 1 to MAX; 0 is the edge."),
    "nrx": (_REGION_COUNT, "N", "Regions in x, each with a separate kernel.", 1),
    "nry": (_REGION_COUNT, "N", "Regions in y.", 1),
    "rf": (INPUT, "FILE", "Regions, as lines XMIN:XMAX,YMIN:YMAX counted from 0."),
    "rkw": ((str, _REGION_COUNT), "KEY N", "Regions, from the N header cards KEY0, KEY1, ..."),
    "nsx": (_Number(int, 1, 10**4), "N", "Select stars from N cells in x per region."),
    "nsy": (_Number(int, 1, 10**4), "N", "Cells in y. If only one is given, the other is 10."),
    "nss": (_Number(int, 1), "N", "Stars from each cell. Default: 1 if -nsx or -nsy is given."),
    "rss": (_Number(int, 2, 80), "PIXELS", "A stamp's radius. Default: from the seeing."),
    "ssf": (INPUT, "FILE", "Stars to fit, as lines that begin with x and y."),
    "cmp": (INPUT, "FILE", "As -ssf, after one header line."),
    "afssc": (_INTEGER, "0|1", "Whether to find stars in the cells with none listed.", 1),
    "kfm": (_Number(float, 0, 1), "FRACTION", "Minimum kernel weight on good pixels.", 0.99),
    "mous": (_REAL, "N", "If negative, flag bad pixels but do not fill them.", 1),
    "fi": (float, "VALUE", "Fill value of bad pixels; bad in the inputs too.", 1e-30),
    "fin": (float, "VALUE", "Fill value in the noise image.", 0.0),
    "convvar": (None, "", "Convolve the variance by the kernel, not by its square."),
    "okn": (None, "", "Raise the noise of flagged but usable pixels to their scatter."),
    "oci": (OUTPUT, "FILE", "Write the convolved frame."),
    "ond": (OUTPUT, "FILE", "Write difference / noise."),
    "oni": (OUTPUT, "FILE", "Write the noise."),
    "omi": (OUTPUT, "FILE", "Write the mask."),
    "oki": (OUTPUT, "FILE", "Write the kernel table."),
    "savexy": (OUTPUT, "FILE", "Write the stamps as DS9 boxes, and FILE.all and FILE.skipped."),
    "cim": (None, "", "Add the convolved frame to the difference's file."),
    "ndm": (None, "", "Add difference / noise, after the convolved frame."),
    "nim": (None, "", "Add the noise, after difference / noise."),
    "allm": (None, "", "Equivalent to -cim -ndm -nim."),
    "hki": (None, "", "Add the kernel table as the last extension."),
    "sht": (None, "", "Store images as 16-bit integers."),
    "obs": (_POSITIVE, "BSCALE", "BSCALE for -sht.", 1),
    "obz": (_REAL, "BZERO", "BZERO for -sht.", 0),
    "nsht": (None, "", "Store the noise as 16-bit integers."),
    "nbs": (_POSITIVE, "BSCALE", "BSCALE for -nsht.", 1),
    "nbz": (_REAL, "BZERO", "BZERO for -nsht.", 0),
    "nc": (None, "", "Do not replace an existing file."),
    "v": (_REAL, "LEVEL", "0 prints only warnings and errors.", 1),
}
_IGNORED_FLAGS: dict[str, tuple[Any, ...]] = {
    "ft": (_REAL, "SIGMA", "stars are chosen by their signal-to-noise ratio"),
    "sft": (_REAL, "FACTOR", "fainter stars are used if bright ones are few"),
    "nft": (_REAL, "FRACTION", "as -sft"),
    "ks": (_REAL, "SIGMA", "poor stamps are down-weighted, not rejected"),
    "ssig": (_REAL, "SIGMA", "statistics are clipped at 3 sigma"),
    "fom": (_Letter("vsh"), "v|s|h", "seeing and cross-validation select the direction"),
    "kcs": (_REAL, "PIXELS", "the kernel varies from pixel to pixel"),
    "mins": (_REAL, "FRACTION", "the mask margin follows from the kernel radius"),
    "sum": (None, "", "HOTPANTS 5.1.11 also ignores it"),
    "ef": (str, "FILE", "as -sum"),
}
_UNSUPPORTED_FLAGS = {
    "-ki": "a stored kernel cannot be applied; omit -ki to fit one",
    "-pca": "basis images cannot be used; omit -pca, or give -ng",
}


def add_hotpants_flags(function: Callable[..., None]) -> Callable[..., None]:
    """Return `function` with a click option for each flag."""
    for name, (kind, metavar, text, *default) in reversed((_FLAGS | _IGNORED_FLAGS).items()):
        attributes: dict[str, Any] = {"metavar": metavar}
        attributes |= {"is_flag": True} if kind is None else {"type": kind}
        attributes["help"] = f"No effect: {text}." if name in _IGNORED_FLAGS else text
        attributes["required"] = name in ("inim", "tmplim", "outim")
        if default:
            attributes |= {"default": default[0], "show_default": True}
        function = click.option(f"-{name}", name, **attributes)(function)
    return function


class HotpantsCommand(Command):
    """Parses flags case-insensitively and without clustering (click reads -nope as -n ope).

    Stores the arguments that affect the result in `ctx.meta["arguments"]`.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {name: p for p in self.get_params(ctx) for name in p.opts}
        remaining, tokens, recorded = list(args), [], []
        while remaining:
            token = remaining.pop(0)
            name = token.lower()
            if name in _UNSUPPORTED_FLAGS:
                raise click.UsageError(f"{token} is not supported: {_UNSUPPORTED_FLAGS[name]}")
            if name.partition("=")[0] == "--threads" and "=" in name:
                tokens.append(name)
                continue
            if name not in options:
                raise click.UsageError(
                    f"{'unknown flag' if token[:1] == '-' else 'unexpected argument'} {token}"
                )
            count = 0 if getattr(options[name], "is_flag", False) else options[name].nargs
            if name == "-ng":
                count = next((n for n, w in enumerate(remaining) if w[:1] == "-"), len(remaining))
            values, remaining = remaining[:count], remaining[count:]
            tokens += [name, " ".join(values)] if name == "-ng" else [name, *values]
            recorded += [] if name == "--threads" else [token, *values]
        ctx.meta["arguments"] = recorded
        return super().parse_args(ctx, tokens)
