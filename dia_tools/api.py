"""The Python interface: the stages of the pipe as functions of files, HDUs and arrays.

Later stages and astropy's table, WCS and NDData packages are imported on first use, since the
commands import this module.
"""

import io
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits

from dia_tools.align import align
from dia_tools.core import difference
from dia_tools.core.image import Image, Pair
from dia_tools.core.threads import parallel_map
from dia_tools.io.checks import report_filter_mismatch
from dia_tools.io.frames import FrameOptions
from dia_tools.io.inputs import is_path, load_frame
from dia_tools.photometry.reference import inherit_zero_point
from dia_tools.prepare import prepare

__all__ = [
    "Difference",
    "Series",
    "align_images",
    "find_transients",
    "prepare_image",
    "subtract_images",
    "subtract_pair",
    "subtract_series",
]

_FRAME_OPTIONS = [field.name for field in fields(FrameOptions)]


@dataclass(frozen=True)
class Difference(difference.Difference):
    """New minus reference, on the new frame's grid and in its units, with astropy conversions."""

    @property
    def wcs(self) -> Any:
        """The `astropy.wcs.WCS` of every plane, or None."""
        from astropy.wcs import WCS

        if self.meta.wcs is None:
            return None
        return WCS(fits.Header(self.meta.wcs.to_cards()), fix=False)

    def to_hdulist(self) -> fits.HDUList:
        """Return the HDUs that dia-subtract writes."""
        from dia_tools.io.bundles import write_difference

        stream = io.BytesIO()
        write_difference(stream, self, f"{__name__} method={self.method}")
        stream.seek(0)
        return fits.open(stream, lazy_load_hdus=False)

    def find_transients(self, threshold: float = 5.0, route: str = "score") -> Any:
        """Return the rows of dia-detect as an `astropy.table.Table`, with 1-based positions."""
        from dia_tools.detect import ROUTES, detect
        from dia_tools.io.astropy_tables import convert_table

        _check_choice("route", route, ROUTES)
        _check_range("threshold", threshold, 2, 1e6)
        flux_unit = None if self.meta.header is None else self.meta.header.get("BUNIT")
        return convert_table(detect(self, threshold, route), flux_unit)


@dataclass(frozen=True)
class Series:
    """The tables of dia-series in `directory`, read as `astropy.table.Table`s on first use."""

    directory: Path

    candidates = cached_property(lambda self: self._read_table("candidates"))
    objects = cached_property(lambda self: self._read_table("objects"))
    lightcurves = cached_property(lambda self: self._read_table("lightcurves"))
    epochs = cached_property(lambda self: self._read_table("epochs"))

    def _read_table(self, name: str) -> Any:
        from dia_tools.io.astropy_tables import convert_table
        from dia_tools.io.tables import read_table

        return convert_table(read_table(self.directory / f"{name}.csv"), None)


def find_transients(
    ref: Any,
    new: Any,
    method: str = "hotpants",
    *,
    threshold: float = 5.0,
    route: str = "score",
    **options: Any,
) -> Any:
    """Return the rows of `dia-subtract REF NEW | dia-detect` as an `astropy.table.Table`.

    Positions are 1-based, as in the CSV, and missing values are masked. `threshold` is in σ. The
    other arguments are those of `subtract_images`.
    """
    return subtract_images(ref, new, method, **options).find_transients(threshold, route)


def subtract_images(
    ref: Any,
    new: Any,
    method: str = "hotpants",
    *,
    convolve: str | None = None,
    order: int | None = None,
    kernel_radius: int | None = None,
    **options: Any,
) -> Difference:
    """Return `new` minus `ref`. The arguments are those of `align_images` and `subtract_pair`."""
    return subtract_pair(align_images(ref, new, **options), method, convolve, order, kernel_radius)


def prepare_image(image: Any, **options: Any) -> Image:
    """Return `image` measured once, for use in any number of subtractions.

    `options` are those of `align_images` without the prefix: `mask`, `gain` and so on.
    """
    return prepare(load_frame(image, "image", FrameOptions(**options)), overwrite=is_path(image))


def align_images(ref: Any, new: Any, **options: Any) -> Pair:
    """Return `ref` resampled onto the grid of `new`; raise DataError if no match is verified.

    Each image is a path (FILE or FILE[EXT]), an HDU, an HDUList, an array, a masked array, a
    CCDData, a `Frame` or the result of `prepare_image`; it is not modified. `options` are
    {ref,new}_{mask,weight,sigma,var,psf}, which are paths, and {ref,new}_{gain,saturation}.
    """
    inputs = [
        (image, role, FrameOptions(*(options.pop(f"{role}_{n}", None) for n in _FRAME_OPTIONS)))
        for role, image in (("ref", ref), ("new", new))
    ]
    if options:
        raise TypeError(f"unexpected keyword argument {next(iter(options))!r}")
    frames = parallel_map(lambda arguments: load_frame(*arguments), inputs)
    report_filter_mismatch(frames[0].meta, frames[1].meta)
    return align(frames.pop(0), frames.pop(), overwrite=is_path(ref) and is_path(new))


def subtract_pair(
    pair: Pair,
    method: str = "hotpants",
    convolve: str | None = None,
    order: int | None = None,
    kernel_radius: int | None = None,
) -> Difference:
    """Return the difference of an aligned `pair`. The arguments are dia-subtract's options."""
    from dia_tools.subtract import METHODS, Settings

    if not isinstance(pair, Pair):
        raise TypeError(f"pair must be the result of align_images, not {type(pair).__name__}")
    _check_method(method, convolve, order, kernel_radius)
    result = METHODS[method](pair, Settings(convolve, order, kernel_radius))
    result = inherit_zero_point(result, pair.ref.meta)
    return Difference(**{field.name: getattr(result, field.name) for field in fields(result)})


def subtract_series(
    ref: Any,
    frames: Iterable[Any],
    output_directory: str | os.PathLike[str] | None = None,
    method: str = "hotpants",
    *,
    at: Iterable[tuple[float, float]] = (),
    radec: Iterable[tuple[float, float]] = (),
    catalog: str | os.PathLike[str] | None = None,
    calibrate: str | os.PathLike[str] | None = None,
    bin: bool = False,
    **options: Any,
) -> Series:
    """Run dia-series on `frames` against `ref`, which may be "auto", and return its tables.

    The images are those of `align_images`; only frames given as paths are resumed. Without
    `output_directory`, a temporary one lasts as long as the result. `at` has 1-based x, y and
    `radec` degrees. `options` are dia-series's others: stars, threshold, model, mag_column,
    keep_differences, and those of `subtract_images`.
    """
    from dia_tools.io.catalogs import read_catalog
    from dia_tools.io.targets import parse_pixel_targets, parse_sky_targets, read_targets
    from dia_tools.series.options import SeriesOptions
    from dia_tools.series.run import run_series

    if is_path(frames) or not (frames := list(frames)):
        raise ValueError(f"frames is {frames!r}; expected a sequence of at least one image")
    _check_method(method, *map(options.get, ("convolve", "order", "kernel_radius")))
    _check_range("threshold", options.get("threshold", 5), 2, 1e6)
    targets = [
        parse(texts)
        for parse, pairs in ((parse_pixel_targets, at), (parse_sky_targets, radec))
        if (texts := [f"{first},{second}" for first, second in pairs])
    ]
    targets += [] if catalog is None else [read_targets(os.fspath(catalog), None, None)]
    standards = None if calibrate is None else read_catalog(os.fspath(calibrate))
    settings = SeriesOptions.from_keywords(
        method=method, targets=targets, standards=standards, is_binned=bin, **options
    )
    series = Series(Path(output_directory or tempfile.mkdtemp(prefix="dia-series-")))
    if not output_directory:
        weakref.finalize(series, shutil.rmtree, series.directory)
    run_series(ref, frames, series.directory, settings)
    return series


def _check_method(method: str, convolve: Any, order: Any, kernel_radius: Any) -> None:
    from dia_tools.subtract import METHODS

    _check_choice("method", method, METHODS)
    _check_choice("convolve", convolve, (None,) if method == "zackay" else (None, "ref", "new"))
    _check_choice("order", order, (None, *range(6)))
    if kernel_radius is not None:
        _check_range("kernel_radius", kernel_radius, 3, 40)


def _check_choice(name: str, value: Any, choices: Any) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} is {value!r}; expected {' or '.join(map(repr, choices))}")


def _check_range(name: str, value: Any, minimum: float, maximum: float) -> None:
    if not (isinstance(value, int | float | np.number) and minimum <= value <= maximum):
        raise ValueError(f"{name} is {value!r}; expected a number from {minimum} to {maximum:g}")
