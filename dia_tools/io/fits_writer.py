"""Single-pass writing of multi-extension FITS, suitable for pipes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

import numpy as np
from astropy.io import fits

from dia_tools import __version__
from dia_tools.core.arrays import Array
from dia_tools.io.fits_layout import BLOCK_SIZE

FORMAT_VERSION = 1
_CHUNK_BYTES = 2**20

Cards = Mapping[str, tuple[Any, str]]  # keyword: value, comment. A value of None writes no card.


@dataclass(frozen=True)
class Plane:
    name: str | None
    values: Array
    cards: Cards = field(default_factory=dict)
    inherited: Sequence[fits.Card] = ()  # from `standardize_headers`; overridden by `cards`


def escape_text(text: str) -> str:
    """Return `text` as the printable ASCII that cards allow; `unescape_text` is the inverse."""
    escaped = text.encode("unicode_escape").decode()
    # A trailing & would continue the string, and astropy ends it at a quote before a slash.
    return re.sub(r"&$|'(?= */)", lambda match: rf"\x{ord(match[0]):x}", escaped)


def unescape_text(text: str) -> str:
    return text.encode().decode("unicode_escape")


def write_bundle(stream: BinaryIO, kind: str, planes: list[Plane], history: Sequence[str]) -> None:
    """Write `planes` as a dia-tools file of `kind` frame, pair or difference."""
    cards = {
        **planes[0].cards,
        "DIAKIND": (kind, "what this dia-tools file holds"),
        "DIAFMT": (FORMAT_VERSION, "its format version"),
        "DIANEXT": (len(planes) - 1, "extensions that follow"),
        "DIAVERS": (__version__, "dia-tools release that wrote it"),
        **{f"DIACMD{n}": (escape_text(line), "") for n, line in enumerate(history[-99:], 1)},
    }
    lines = [fits.Card("HISTORY", escape_text(line)) for line in history[-1:] if line]
    planes[0] = replace(planes[0], cards=cards, inherited=[*planes[0].inherited, *lines])
    write_planes(stream, planes)


def write_planes(stream: BinaryIO, planes: list[Plane]) -> None:
    """Write the first of `planes` as the primary HDU and the others as image extensions.

    Each plane is removed from the list once written. If the caller has no other reference to it,
    the file reuses its memory, which is several times faster than allocating new pages.
    """
    is_primary = True
    while planes:
        stream.write(_format_header(planes[0], is_primary))
        _write_values(stream, planes.pop(0).values)
        is_primary = False
    stream.flush()  # a full disk must be reported before any other output is published


def _format_header(plane: Plane, is_primary: bool) -> bytes:
    values = plane.values
    structure: dict[str, Any] = {"SIMPLE": True} if is_primary else {"XTENSION": "IMAGE"}
    structure["BITPIX"] = 8 * values.itemsize * (-1 if values.dtype.kind == "f" else 1)
    structure["NAXIS"] = values.ndim
    structure |= {f"NAXIS{axis}": n for axis, n in enumerate(values.shape[::-1], 1)}
    structure |= {"EXTEND": True} if is_primary else {"PCOUNT": 0, "GCOUNT": 1}
    if values.dtype == np.uint16:
        structure |= {"BSCALE": 1, "BZERO": 32768}
    if plane.name:
        structure["EXTNAME"] = plane.name
    cards = [fits.Card(*item) for item in structure.items()]
    cards += [card for card in plane.inherited if card.keyword not in plane.cards]
    for keyword, (value, comment) in plane.cards.items():
        if value is not None and (isinstance(value, str) or np.isfinite(value)):
            has_comment_space = not isinstance(value, str) or len(value) + len(comment) < 60
            cards.append(fits.Card(keyword, value, comment if has_comment_space else ""))
    card_images = list(map(_format_card, cards))
    if any(image[80:88] == "CONTINUE" for image in card_images):
        card_images.append(fits.Card("LONGSTRN", "OGIP 1.0", "strings may run on").image)
    text = "".join(card_images) + "END"
    return text.ljust(len(text) + -len(text) % BLOCK_SIZE).encode("ascii")


def _format_card(card: fits.Card) -> str:
    """Return the image of `card`. Long strings are split here: astropy may split a '' escape."""
    if card.image[80:88] != "CONTINUE":
        return str(card.image)
    prefix, remainder, lines = card.image.partition("=")[0] + "= ", str(card.value), []
    while remainder:
        count = max(77 - len(prefix), 1)
        while count > 1 and count + remainder[:count].count("'") > 77 - len(prefix):
            count -= 1
        part, remainder = remainder[:count].replace("'", "''"), remainder[count:]
        lines.append(f"{prefix}'{part}{'&' * bool(remainder)}'".ljust(80))
        prefix = "CONTINUE  "
    return "".join(lines)


def _write_values(stream: BinaryIO, values: Array) -> None:
    """Write `values` big-endian through a cache-sized buffer, twice as fast as a full copy."""
    flat_values = values.reshape(-1)
    step = _CHUNK_BYTES // values.itemsize
    buffer = np.empty(step, values.dtype.newbyteorder(">"))
    for start in range(0, flat_values.size, step):
        part = flat_values[start : start + step]
        chunk = buffer[: part.size]
        chunk[:] = part ^ 0x8000 if values.dtype == np.uint16 else part
        stream.write(chunk.view(np.uint8).data)
    stream.write(bytes(-values.nbytes % BLOCK_SIZE))
