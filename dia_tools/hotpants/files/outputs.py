"""Images, header cards, kernel tables and stamp lists, in the layout of HOTPANTS."""

import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from astropy.io import fits

from dia_tools import __version__
from dia_tools.core.arrays import Array
from dia_tools.core.frame import Metadata
from dia_tools.hotpants.kernel_table import choose_kernel_form, fit_table_column
from dia_tools.hotpants.subtraction import RegionResult, Result
from dia_tools.io.fits_layout import BLOCK_SIZE
from dia_tools.io.fits_writer import Cards, Plane, escape_text, write_planes
from dia_tools.io.streams import open_output

type Scaling = tuple[float, float]  # BSCALE and BZERO of 16-bit pixels

STAMP_SUFFIXES = "", ".all", ".skipped"
_TABLE_NAME = "Convolution Kernel Information"
_OBJECT_NAMES = {
    "convolved": "Convolved Image",
    "scaled": "Noise-scaled (sigma) Difference Image",
    "noise": "HOTPanTS Noise Image",
    "mask": "Hotpants output Mask Image",
}


@dataclass(frozen=True)
class OutputLayout:
    """The contents of the difference file, and the pixel encoding of all images."""

    command: str
    paths: dict[str, str]  # of TARGET, TEMPLATE, DIFFIM, and KERFILE if there is one
    extensions: tuple[str, ...]  # in order: convolved, scaled, noise
    kernel_table: bool  # as the last extension
    scaling: Scaling | None
    noise_scaling: Scaling | None


@contextmanager
def open_fits_output(path: str) -> Iterator[Any]:
    """Open `path` for writing; as in CFITSIO, the suffix .gz selects compression."""
    with open_output(path, binary=True) as stream:
        if not path.endswith(".gz"):
            yield stream
            return
        with gzip.GzipFile("", "wb", compresslevel=1, fileobj=stream, mtime=0) as compressed:
            yield compressed


def write_output(
    stream: BinaryIO, name: str, result: Result, meta: Metadata, layout: OutputLayout
) -> None:
    """Write the file `name`: difference, kernel, convolved, scaled, noise or mask.

    Images have the header of `meta`.
    """
    if name == "kernel":
        primary = fits.PrimaryHDU()
        primary.header.update(_build_region_cards(result))
        primary.header["KERINFO"] = True, "the extension holds the kernel"
        stream.write(primary.header.tostring().encode() + _encode_table(result))
    elif name == "difference":
        cards = _build_difference_cards(result, layout)
        primary = _build_plane(result.planes.difference, layout.scaling, cards, meta)
        extensions = [_build_product(result, key, layout, None) for key in layout.extensions]
        write_planes(stream, [primary, *extensions])
        if layout.kernel_table:
            stream.write(_encode_table(result))
    else:
        write_planes(stream, [_build_product(result, name, layout, meta)])


def write_stamps(stream: BinaryIO, result: Result, suffix: str) -> None:
    """Write DS9 boxes. The skipped list is empty, since poor stamps are only down-weighted."""
    size, color = 2 * result.stamp_radius + 1, "yellow" if suffix else "green"
    for region in result.regions:
        stream.write(b"#   X    Y\n")
        for x, y in np.rint(region.match.kernel.stars + 1) if suffix != ".skipped" else ():
            stream.write(f"image;box({x:4.0f},{y:4.0f},{size},{size}) # color={color}\n".encode())


def _build_difference_cards(result: Result, layout: OutputLayout) -> Cards:
    return {
        "SOFTNAME": ("dia-hotpants", "the program that made this difference"),
        "SOFTVERS": (__version__, "its dia-tools release"),
        **_build_region_cards(result),
        "DIFFCMD": (escape_text(layout.command), ""),
        **{keyword: (escape_text(path), "") for keyword, path in layout.paths.items()},
        "PHOTNORM": (result.request.normalise, "units: template, image or unconvolved"),
        "NREGION": (len(result.regions), "number of regions"),
        "MASKVAL": (_format_fill(result.request.fill), "value of bad pixels"),
        "KERINFO": (layout.kernel_table, "whether the last extension holds the kernel"),
        **(_build_form_cards(result) if "KERFILE" in layout.paths else {}),
    }


def _build_product(result: Result, name: str, layout: OutputLayout, meta: Metadata | None) -> Plane:
    cards: dict[str, tuple[Any, str]] = {"OBJECT": (_OBJECT_NAMES[name], "")}
    if name == "noise":
        cards["GAIN"], cards["RDNOISE"] = (1.0, "the pixels are sigmas"), (0.0, "")
        cards["MASKVAL"] = (_format_fill(result.request.noise_fill), "value of bad pixels")
        for number, region in enumerate(result.regions):
            cards[f"NSCALO{number:02}"] = (_format_number(region.statistics.noise_scale), "")
    scaling = {"noise": layout.noise_scaling, "mask": None}.get(name, layout.scaling)
    return _build_plane(getattr(result.planes, name), scaling, cards, meta)


def _build_plane(
    values: Array, scaling: Scaling | None, cards: Cards, meta: Metadata | None
) -> Plane:
    if scaling:
        stored = np.nan_to_num((values - np.float32(scaling[1])) / np.float32(scaling[0]))
        values = np.rint(stored.clip(-32768, 32767, out=stored), out=stored).astype(np.int16)
        cards = {"BSCALE": (scaling[0], ""), "BZERO": (scaling[1], ""), **cards}
    return Plane(None, values, cards, () if meta is None else list(meta.header.cards))


def _build_region_cards(result: Result) -> Cards:
    return {
        f"{stem}{index:02}": card
        for index, region in enumerate(result.regions)
        for stem, card in _describe_region(region).items()
    }


def _describe_region(region: RegionResult) -> Cards:
    """Return the cards of `region` without their index; HOTPANTS writes numbers as strings."""
    kernel, statistics = region.match.kernel, region.statistics
    rows, columns = kernel.region
    numbers = {
        "KSUM": (kernel.mean_sum, "sum of the kernel"),
        "SSSIG": (statistics.unconvolved_chi2[0], "stamps' chi2 against the inputs' variances"),
        "SSSCAT": (statistics.unconvolved_chi2[1], "its scatter"),
        "FSIG": (statistics.stamp_chi2[0], "stamps' chi2 against the noise image"),
        "FSCAT": (statistics.stamp_chi2[1], "its scatter"),
        "X2NRM": (statistics.chi2, "chi2 per good pixel"),
    }
    for suffix, pixels, kind in (("", statistics.good, "good"), ("O", statistics.ok, "OK")):
        numbers[f"DMEAN{suffix}"] = (pixels.mean, f"mean difference, {kind} pixels")
        numbers[f"DSIGE{suffix}"] = (pixels.scatter, f"measured noise, {kind} pixels")
        numbers[f"DSIG{suffix}"] = (pixels.noise, f"predicted noise, {kind} pixels")
    if region.match.request.rescale_ok_noise:
        numbers["NSCALO"] = (statistics.noise_scale, "factor on the noise of OK pixels, if above 1")
    return {
        "REGION": (f"[{columns.start + 1}:{columns.stop},{rows.start + 1}:{rows.stop}]", ""),
        "CONVOL": ("TEMPLATE" if kernel.convolved == "ref" else "IMAGE", "the convolved frame"),
        **{stem: (_format_number(value), comment) for stem, (value, comment) in numbers.items()},
        "NX2NRM": (str(statistics.chi2_pixel_count), "pixels sampled for X2NRM"),
    }


def _format_number(value: float) -> str:
    return f"{value:.4e}" if 0 < abs(value) < 0.01 else f"{value:.4f}"


def _format_fill(fill: float) -> float | str:
    return fill if np.isfinite(fill) else str(fill).upper()


def _build_form_cards(result: Result) -> Cards:
    form = choose_kernel_form(result)
    cards: dict[str, tuple[Any, str]] = {"NGAUSS": (len(form.gaussians), "Gaussians in the basis")}
    for number, (sigma, degree) in enumerate(form.gaussians, 1):
        cards[f"DGAUSS{number}"] = (degree, "polynomial degree")
        cards[f"SGAUSS{number}"] = (float(sigma), "[px] Gaussian sigma")
    return cards | {
        "FWKERN": (2 * form.radius + 1, "[px] kernel width"),
        "CKORDER": (form.kernel_order, "spatial order of the kernel"),
        "BGORDER": (form.background_order, "spatial order of the background"),
    }


def _encode_table(result: Result) -> bytes:
    table = fits.BinTableHDU.from_columns(
        [
            fits.Column(f"Region{index}", "D", array=fit_table_column(result, region))
            for index, region in enumerate(result.regions)
        ]
    )
    table.header.update(EXTNAME=_TABLE_NAME, OBJECT=_TABLE_NAME, PHOTNORM=result.request.normalise)
    table.header.update(_build_form_cards(result))
    table.writeto(buffer := io.BytesIO())
    return buffer.getvalue()[BLOCK_SIZE:]  # without astropy's empty primary header
