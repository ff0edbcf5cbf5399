"""Validated access to the planes and cards of a pair or a difference."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError
from dia_tools.io.fits_reader import FitsFile, decode_pixels, get_stored_values, open_fits
from dia_tools.io.fits_writer import Cards

FWHM_RANGE = 0.05, 200  # pixels; far beyond any measured value
MASK_CARDS = {f"BIT{bit}": (name, f"meaning of value {bit}") for bit, name in bits.NAMES.items()}
SCATTER_CARD = "REGSCAT", "[px] registration scatter per axis"
MAX_ABS_VALUE = 1e31
_PRODUCERS = {"pair": "dia-align", "difference": "dia-subtract"}

type RecordKeywords = dict[str, tuple[str, str]]  # field: keyword, comment


class Bundle:
    """The extensions of `file` by name. A missing or impossible value raises InputError."""

    def __init__(self, file: FitsFile) -> None:
        self.name, self.header = file.name, file.primary_hdu.header
        self._hdus = {hdu.name: hdu for hdu in reversed(file.hdus)}

    def __contains__(self, name: str) -> bool:
        return name in self._hdus

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise InputError(f"{self.name}: the {name} extension is missing; regenerate it")
        return self._hdus[name]

    def read_plane(self, name: str) -> Array:
        dtype = np.uint8 if name.endswith("MASK") else np.float32
        return decode_pixels(self[name], self.name, dtype)

    def map_plane(self, name: str) -> Array:
        """Return plane `name` memory-mapped, or decoded if another program changed its encoding."""
        header, native_types = self[name].header, (8,) if name.endswith("MASK") else (-32, -64)
        is_scaled = (header.get("BSCALE", 1), header.get("BZERO", 0)) != (1, 0)
        if is_scaled or header["BITPIX"] not in native_types:
            return self.read_plane(name)
        return get_stored_values(self[name], self.name)

    def read_small_plane(self, name: str) -> Array:
        """Return plane `name` as float64, checked to be finite."""
        values = decode_pixels(self[name], self.name, np.float64)
        self.check_values(name, (np.abs(values) < MAX_ABS_VALUE).all())
        return values

    def read_card(self, name: str, keyword: str, low: float, high: float = math.inf) -> float:
        """Return `keyword` of HDU `name`, checked to be in (low, high]; infinity if absent."""
        value = float(self[name].header.get(keyword, math.inf))
        self.check_values(keyword, low < value <= high)
        return value

    def read_record(self, record_type: Any, keywords: RecordKeywords) -> Any:
        """Return the dataclass `record_type` from the primary header. An absent float is NaN."""
        values = {}
        for field in fields(record_type):
            keyword, convert = keywords[field.name][0], field.type
            assert callable(convert)
            self.check_values(keyword, convert is float or keyword in self.header)
            values[field.name] = convert(self.header.get(keyword, math.nan))
        return record_type(**values)

    def check_values(self, location: str, is_valid: Any) -> None:
        if not is_valid:
            message = f"{self.name}: damaged: impossible values in {location}; regenerate it"
            raise InputError(message)

    def check_shapes(self, *planes: Array | None) -> None:
        shapes = {plane.shape for plane in planes if plane is not None}
        if len(shapes) > 1 or len(shapes.pop()) != 2:
            raise InputError(f"{self.name}: its planes differ in size; regenerate it")


@contextmanager
def open_bundle(path: str, kind: str) -> Iterator[Bundle]:
    """Open `path`; raise InputError unless it is a dia-tools file of `kind` pair or difference."""
    with open_fits(path) as file:
        if (actual_kind := file.kind or "frame") != kind:
            raise InputError(
                f"{file.name}: contains a {actual_kind}, not a {kind}; "
                f"this command reads the output of {_PRODUCERS[kind]}"
            )
        yield Bundle(file)


def build_record_cards(record: Any, keywords: RecordKeywords) -> Cards:
    """Return the header cards of the dataclass `record`; `Bundle.read_record` is the inverse."""
    return {key: (getattr(record, name), comment) for name, (key, comment) in keywords.items()}
