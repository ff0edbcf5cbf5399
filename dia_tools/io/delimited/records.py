"""Compact storage of table rows as text, and conversion of their columns to arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.columns import NUMERIC_COLUMNS, REGISTRY, get_registered_names
from dia_tools.core.errors import InputError
from dia_tools.io.delimited import cells

SEPARATOR = "\0"  # the reader rejects input that contains it
MISSING_SENTINEL = -999  # Pan-STARRS
_VALID_RANGES = {"ra": (-180, 360), "dec": (-90, 90), "x": (-1e9, 1e9), "y": (-1e9, 1e9)}


@dataclass(frozen=True)
class Block:
    """Consecutive rows of one file. One string per column takes a tenth of a list's memory."""

    columns: dict[str, str]  # name: cells joined by SEPARATOR
    path: str
    line_numbers: Array
    is_decimal_comma_likely: bool

    def __len__(self) -> int:
        return len(self.line_numbers)

    def get_cells(self, name: str) -> list[str]:
        return self.columns[name].split(SEPARATOR) if len(self) else []

    def parse_numbers(self, name: str, parse_cell: Callable[[str], float]) -> Array:
        """Return column `name` as floats, with NaN for missing or infinite values."""
        texts = self.get_cells(name)
        try:
            values = np.array([float(text) if text else math.nan for text in texts])
        except ValueError:
            has_commas = cells.has_decimal_commas(texts, is_likely=self.is_decimal_comma_likely)
            values = np.empty(len(texts))
            for row, text in enumerate(texts):
                try:
                    values[row] = parse_cell(text.replace(",", ".") if has_commas else text)
                except ValueError as error:
                    raise self.build_error(name, row, str(error)) from None
        values[np.isinf(values)] = np.nan
        return values

    def build_error(self, name: str, row: int, cause: str) -> InputError:
        cell = self.get_cells(name)[row][:40]
        return InputError(f"{self.path}, line {self.line_numbers[row]}: {name} '{cell}' {cause}")

    def format_rows(self, names: Sequence[str]) -> Iterator[str]:
        """Return the CSV text of the columns `names` for each row."""
        columns = [
            map(cells.quote_cell, self.get_cells(name))
            if cells.needs_quotes(self.columns[name])
            else self.get_cells(name)
            for name in names
        ]
        return map(",".join, zip(*columns, strict=True))


class Records:
    """A selection of the rows of blocks with the same columns; implements `core.table.Source`."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.names: Sequence[str] = list(blocks[0].columns)
        self._blocks, self._registered_names = blocks, get_registered_names(self.names)
        self._row_indices = np.arange(sum(map(len, blocks)))
        self._full_columns: dict[str, Array] = {}  # shared by all selections
        self._selected_columns = self._full_columns

    def __len__(self) -> int:
        return len(self._row_indices)

    def take(self, rows: Array | slice) -> Records:
        selection = copy(self)
        selection._row_indices, selection._selected_columns = self._row_indices[rows], {}
        return selection

    def get_values(self, name: str) -> Array:
        """Return column `name`, read-only: floats if it is registered as numeric, else text."""
        if name not in self._full_columns:
            self._full_columns[name] = (
                self._parse_numbers(name, name)
                if name in NUMERIC_COLUMNS and name in self._registered_names
                else self._parse_texts(name)
            )
        if name not in self._selected_columns:
            self._selected_columns[name] = self._full_columns[name][self._row_indices]
        self._selected_columns[name].flags.writeable = False
        return self._selected_columns[name]

    def get_numbers(self, name: str, meaning: str) -> Array:
        """Return column `name` parsed by the rules of the registered column `meaning`."""
        return self._parse_numbers(name, meaning)[self._row_indices]

    def get_texts(self, name: str) -> Array:
        """Return column `name` as text, even if it is numeric."""
        return self._parse_texts(name)[self._row_indices]

    def format_rows(self, names: Sequence[str]) -> Iterator[str]:
        """Return the CSV text of the columns `names` for each selected row."""
        lines = (line for block in self._blocks for line in block.format_rows(names))
        if self._selected_columns is self._full_columns:
            return lines
        indices = self._row_indices.tolist()
        selected = set(indices)
        lines_by_index = {index: line for index, line in enumerate(lines) if index in selected}
        return (lines_by_index[index] for index in indices)

    def _parse_texts(self, name: str) -> Array:
        # The cache makes equal cells share one string.
        convert = cache(cells.unescape_formula if name in self._registered_names else str)
        texts = (convert(cell) for block in self._blocks for cell in block.get_cells(name))
        return np.fromiter(texts, object)

    def _parse_numbers(self, name: str, meaning: str) -> Array:
        is_angle = meaning in ("ra", "dec")
        parse_cell = (
            partial(cells.parse_angle, hours=meaning == "ra") if is_angle else cells.parse_number
        )
        low, high = _VALID_RANGES.get(meaning, (-np.inf, np.inf))
        parts = [block.parse_numbers(name, parse_cell) for block in self._blocks]
        for block, values in zip(self._blocks, parts, strict=True):
            if is_angle:
                values[values == MISSING_SENTINEL] = np.nan
            if len(invalid_rows := np.flatnonzero((values < low) | (values > high))):
                raise block.build_error(name, invalid_rows[0], f"is outside {low:g} to {high:g}")
        return np.concatenate(parts) - (meaning in REGISTRY and REGISTRY[meaning].is_position)
