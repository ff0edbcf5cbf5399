"""The description of one table column."""

from typing import NamedTuple


class Column(NamedTuple):
    name: str
    unit: str
    format: str  # a printf conversion without its %: "d", ".3f", ".6g"; "s" is text
    meaning: str
    is_position: bool = False  # a pixel coordinate: 0-based in memory, 1-based in files
