"""Structural validation of a FITS file before astropy opens it: truncation and size limits.

astropy scans a damaged file to its end for an END card, and treats truncation at an HDU boundary
as EOF. A pipe or a gzip stream is spooled only as far as its headers require.
"""

import math
import os
import re
from typing import Any, BinaryIO

from dia_tools.core.errors import InputError
from dia_tools.io.streams import preallocate_file

BLOCK_SIZE = 2880
MAX_HEADER_CARDS = 36_000
MAX_FILE_CARDS = 360_000
MAX_HDUS = 2_000
MAX_TRAILING_BYTES = 2**24

_CARD_SIZE = 80
_BUFFER_SIZE, _PREALLOCATION_SIZE = 2**20, 2**26
_STRUCTURE = re.compile(rb"(BITPIX|Z?NAXIS\d*|[PG]COUNT|TFIELDS) *= *([-+]?\d+(?![^ /\0]))?")
_OTHER_FORMATS = {
    b"BZh": "is compressed with bzip2; use <(bzcat FILE)",
    b"\xfd7zXZ": "is compressed with xz; use <(xzcat FILE)",
    b"\x1f\x9d": "is compressed with compress(1); use <(zcat FILE)",
    b"image_id,": "is a CSV table, not FITS; check the order of the commands",
}


class FileContent:
    """Random access to `file`, to which at most `limit` bytes of `source` are copied on demand."""

    def __init__(self, file: BinaryIO, name: str, source: Any = None, limit: int = 0) -> None:
        self.file, self.name, self._source, self._limit = file, name, source, limit
        self._size = os.fstat(file.fileno()).st_size
        self._buffer = memoryview(bytearray(_BUFFER_SIZE if source else 0))

    def read(self, start: int, count: int) -> bytes:
        return os.pread(self.file.fileno(), max(self.ensure_size(start + count) - start, 0), start)

    def ensure_size(self, end: int) -> int:
        """Make the first `end` bytes readable, and return how many of them exist."""
        if self._source and end > self._limit + MAX_TRAILING_BYTES:
            raise InputError(
                f"{self.name}: larger than the limit of {self._limit >> 30} GiB for a stream; "
                "decompress it to a file, or split it"
            )
        while self._source and self._size < end:
            stop = min(end, self._size + _PREALLOCATION_SIZE)
            with preallocate_file(self.file, stop):
                while self._size < stop and (count := self._source.readinto(self._buffer)):
                    self._size += self.file.write(self._buffer[:count])
                self.file.flush()
            if self._size < stop:  # EOF
                break
        return min(end, self._size)


def count_hdus(content: FileContent) -> tuple[int, bool]:
    """Return the number of HDUs, and whether the last is padded; raise if any is truncated."""
    name, start, card_count = content.name, 0, 0
    magic = content.read(0, 9)
    if not magic or not b"SIMPLE  =".startswith(magic):
        causes = (cause for prefix, cause in _OTHER_FORMATS.items() if magic.startswith(prefix))
        raise InputError(f"{name}: {next(causes, 'not a FITS file')}")
    for hdu_count in range(1, MAX_HDUS + 1):
        structure, data_start = _read_header(content, start)
        card_count += (data_start - start) // _CARD_SIZE
        if card_count > MAX_FILE_CARDS:
            raise InputError(f"{name}: more than the limit of {MAX_FILE_CARDS} cards in total")
        end = data_start + _compute_data_size(structure, name)
        if (size := content.ensure_size(end)) < end:
            raise InputError(f"{name}: truncated at byte {size} of {end}; copy or regenerate it")
        start = end + -end % BLOCK_SIZE
        next_keyword = content.read(start, 9)
        if next_keyword == b"SIMPLE  =":
            raise InputError(f"{name}: several FITS files are concatenated; give one at a time")
        if not next_keyword or not b"XTENSION=".startswith(next_keyword):
            size = content.ensure_size(start + MAX_TRAILING_BYTES)
            if size == start + MAX_TRAILING_BYTES:
                raise InputError(f"{name}: damaged FITS file (no header at byte {start})")
            return hdu_count, size >= start
    raise InputError(f"{name}: more than the limit of {MAX_HDUS} extensions")


def _read_header(content: FileContent, start: int) -> tuple[dict[str, int], int]:
    """Return the size keywords of the HDU at offset `start`, and the offset of its data."""
    name, structure = content.name, dict[str, int]()
    for offset in range(start, start + _CARD_SIZE * MAX_HEADER_CARDS, BLOCK_SIZE):
        block = content.read(offset, BLOCK_SIZE)
        if len(block) < BLOCK_SIZE:
            raise InputError(f"{name}: truncated inside a header; copy or regenerate it")
        for card_start in range(0, BLOCK_SIZE, _CARD_SIZE):
            if block[card_start : card_start + 8].rstrip(b" \0") == b"END":
                return structure, offset + BLOCK_SIZE
            if match := _STRUCTURE.match(block, card_start, card_start + _CARD_SIZE):
                keyword, value = match[1].decode(), int(match[2] or -1)  # -1: not an integer
                if structure.setdefault(keyword, value) != value:
                    raise InputError(f"{name}: damaged FITS file (two values of {keyword})")
    raise InputError(f"{name}: a header has no END within the limit of {MAX_HEADER_CARDS} cards")


def _compute_data_size(structure: dict[str, int], name: str) -> int:
    """Return an HDU's data size in bytes, by equation 2 of the FITS standard 4.0."""

    def get_value(keyword: str, default: int = -1, maximum: int = 2**62) -> int:
        if not 0 <= (number := structure.get(keyword, default)) <= maximum:
            raise InputError(f"{name}: damaged FITS file ({keyword} is missing or invalid)")
        return number

    if structure.get("BITPIX") not in (8, 16, 32, 64, -32, -64):
        raise InputError(f"{name}: damaged FITS file (BITPIX is missing or invalid)")
    for keyword in ("ZNAXIS", "TFIELDS"):  # astropy would loop that many times
        get_value(keyword, 0, 999)
    axes = [get_value(f"NAXIS{axis + 1}") for axis in range(get_value("NAXIS", maximum=999))]
    if len(axes) > 1 and axes[0] == 0 and "GCOUNT" in structure:  # random groups
        del axes[0]
    count = get_value("GCOUNT", 1) * (get_value("PCOUNT", 0) + math.prod(axes)) if axes else 0
    return min(count * abs(structure["BITPIX"]) // 8, 2**62)
