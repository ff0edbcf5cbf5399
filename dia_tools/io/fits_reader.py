"""Opening of FITS files and pipes, and decoding of pixels."""

import gzip
import math
import os
import re
import stat
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from dia_tools.core.arrays import Array
from dia_tools.core.errors import DiaError, DiaWarning, InputError
from dia_tools.core.threads import parallel_map, split_batches
from dia_tools.io.fits_layout import FileContent, count_hdus
from dia_tools.io.fits_writer import FORMAT_VERSION
from dia_tools.io.streams import describe_path, open_input, open_temporary_file, reopen_for_reading

MAX_PIXELS = 2**30
MAX_AXIS_LENGTH = 32766  # OpenCV indexes pixels with 16 bits when it resamples
MAX_STREAM_BYTES = 32 * 2**30
MAX_DECOMPRESSED_BYTES = 4 * 2**30

_STRIP_PIXELS = 2**18
_SCALING = "BSCALE", "BZERO", "BLANK", "BSOFTEN", "BOFFSET"


@dataclass(frozen=True)
class FitsFile:
    name: str  # used in error messages
    path: str  # without [EXT]
    hdus: list[Any]
    selected_hdu: Any | None  # selected by [EXT]

    @property
    def primary_hdu(self) -> Any:
        """The primary HDU, or for a dia-tools file the one that was primary before fpack."""
        return next((hdu for hdu in self.hdus[:2] if "DIAKIND" in hdu.header), self.hdus[0])

    @property
    def kind(self) -> Any:
        """One of "frame", "pair" and "difference" for a dia-tools file, else None."""
        return self.primary_hdu.header.get("DIAKIND")


@contextmanager
def open_fits(argument: str) -> Iterator[FitsFile]:
    """Open FILE, FILE[EXT] or "-". Errors from astropy in the `with` block become InputError."""
    path, extension = argument, None
    match = re.fullmatch(r"(.+)\[([^\[\]]+)\]", argument, re.DOTALL)
    if match and not os.path.exists(argument):  # noqa: PTH110
        path, extension = match.groups()
    name = describe_path(argument)
    with ExitStack() as stack:
        source = stack.enter_context(open_input(path))
        # Only astropy's: the filters are global, and other threads may be issuing a DiaWarning.
        stack.enter_context(warnings.catch_warnings(action="ignore", category=AstropyWarning))
        try:
            content = _open_content(source, name, stack)
            hdu_count, is_padded = count_hdus(content)
            hdu_list = fits.open(
                stack.enter_context(reopen_for_reading(content.file)),
                memmap=True,
                do_not_scale_image_data=True,
                uint=False,
                ignore_missing_end=True,  # bytes after the last HDU are allowed
            )
            # Not closed, since close() would read beyond the validated HDUs.
            hdus = [hdu_list[index] for index in range(hdu_count)]
            for header in (hdu.header for hdu in hdus if "EXTNAME" in hdu.header):
                header.cards["EXTNAME"].verify("silentfix+ignore")  # its quotes may be missing
            selected_hdu = None if extension is None else _select_hdu(hdus, extension, name)
            file = FitsFile(name, path, hdus, selected_hdu)
            _check_bundle(file, is_padded)
            yield file
        except DiaError, MemoryError:
            raise
        except EOFError as error:
            raise InputError(f"{name}: truncated gzip data; copy or regenerate it") from error
        except Exception as error:  # astropy raises many exception types for damaged files
            if isinstance(error, OSError) and error.errno:
                error.filename = error.filename or name
                raise
            raise InputError(f"{name}: damaged FITS file ({str(error)[:150]})") from error


def _open_content(source: Any, name: str, stack: ExitStack) -> FileContent:
    limit = MAX_STREAM_BYTES
    if source.peek(2)[:2] in (b"\x1f\x8b", b"\x1f"):
        source, limit = gzip.GzipFile(fileobj=source), MAX_DECOMPRESSED_BYTES
    elif stat.S_ISREG(os.fstat(source.fileno()).st_mode):
        return FileContent(source, name)
    return FileContent(stack.enter_context(open_temporary_file()), name, source, limit)


def _check_bundle(file: FitsFile, is_padded: bool) -> None:
    """Reject a dia-tools file of a later version, or without all extensions and its padding.

    Other files are exempt: some cameras omit the padding, and a survey file's NEXTEND is stale
    once a detector has been extracted.
    """
    header = file.primary_hdu.header
    if header.get("DIAFMT", 0) > FORMAT_VERSION:
        raise InputError(
            f"{file.name}: format version {header['DIAFMT']} is newer than this release's "
            f"{FORMAT_VERSION}; upgrade dia-tools"
        )
    extension_count = len(file.hdus) - 1 - file.hdus.index(file.primary_hdu)
    if extension_count < header.get("DIANEXT", 0):
        raise InputError(
            f"{file.name}: truncated after {extension_count} of {header['DIANEXT']} extensions; "
            "regenerate it, or delete the card DIANEXT if they were removed intentionally"
        )
    if file.kind and not is_padded:
        raise InputError(f"{file.name}: truncated in its last block; copy or regenerate it")


def _select_hdu(hdus: list[Any], extension: str, name: str) -> Any:
    extname, _, version = (part.strip().upper() for part in extension.partition(","))
    for index, hdu in enumerate(hdus):
        if extname == str(index) or (hdu.name.upper() == extname and version in ("", str(hdu.ver))):
            return hdu
    raise InputError(f"{name}: no such extension; the file has {format_extensions(hdus, hdus)}")


def warn(message: str) -> None:
    warnings.warn(message, DiaWarning, stacklevel=2)


def format_extensions(subset: list[Any], hdus: list[Any]) -> str:
    return ", ".join(f"[{hdus.index(hdu)}] {hdu.name}".strip() for hdu in subset)


def get_card_value(header: fits.Header, keyword: str, default: Any = None) -> Any:
    """Return the value of `keyword`, or `default` if the card is absent, empty or unparsable."""
    try:
        value = header.get(keyword)
    except fits.VerifyError:
        return default
    return default if value is None else value


def get_image_shape(hdu: Any) -> tuple[int, ...]:
    """Return the shape of `hdu` without extra axes of length one, or () if it has no image."""
    if not hdu.is_image or isinstance(hdu, fits.GroupsHDU) or not math.prod(hdu.shape or [0]):
        return ()
    shape = list(hdu.shape)
    while len(shape) > 2 and 1 in shape:
        shape.remove(1)
    return tuple(shape)


def format_shape(shape: tuple[int, ...]) -> str:
    return " × ".join(map(str, shape[::-1]))


def get_stored_values(hdu: Any, name: str) -> Array:
    """Return the unscaled array of `hdu`, memory-mapped where possible."""
    shape = get_image_shape(hdu)
    if math.prod(shape) > MAX_PIXELS or max(shape) > MAX_AXIS_LENGTH:
        raise InputError(
            f"{name}: {format_shape(shape)} pixels exceeds the limit of {MAX_AXIS_LENGTH} per axis "
            f"or {MAX_PIXELS} in total; split the image"
        )
    return np.asarray(hdu.data).reshape(shape)


def decode_pixels(hdu: Any, name: str, dtype: type = np.float32) -> Array:
    """Return BZERO + BSCALE × stored values in a new native-endian array, with NaN for BLANK."""
    # An unparsable scaling card raises, since a default would give wrong pixels.
    cards = {key: float(value) for key in _SCALING if (value := hdu.header.get(key)) is not None}
    scale, zero, offset = cards.get("BSCALE") or 1, cards.get("BZERO", 0), cards.get("BOFFSET", 0)
    is_integer = hdu.header["BITPIX"] > 0
    blank = int(hdu.header["BLANK"]) if is_integer and "BLANK" in cards else None
    stored = get_stored_values(hdu, name)
    values: Array = np.empty(stored.shape, dtype)
    working_dtype: Any = np.float32 if stored.itemsize <= 2 and scale == 1 else np.float64

    def decode_rows(rows: slice) -> None:
        with np.errstate(all="ignore"):
            if (scale, zero) == (1, 0):
                values[rows] = stored[rows]
            elif (scale, zero) == (1, 2**63):  # uint64, which float64 would round to 1024s
                values[rows] = stored[rows].astype(np.uint64) ^ np.uint64(2**63)
            else:
                values[rows] = stored[rows].astype(working_dtype) * scale + zero
            if is_integer and (softening := cards.get("BSOFTEN")):
                # Pan-STARRS stores the asinh of its fluxes.
                values[rows] = offset + 2 * softening * np.sinh(0.4 * math.log(10) * values[rows])
        if blank is not None:
            values[rows][stored[rows] == blank] = np.nan if values.dtype.kind == "f" else 1

    row_count = max(1, _STRIP_PIXELS * len(stored) // stored.size)
    parallel_map(decode_rows, split_batches(len(stored), row_count))
    return values
