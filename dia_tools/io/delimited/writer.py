"""CSV formatting of tables: one header row, commas, missing values empty."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import batched, groupby

import numpy as np

from dia_tools.core.columns import NUMERIC_COLUMNS, REGISTRY
from dia_tools.core.table import SourceColumns, Table
from dia_tools.io.delimited.cells import ERRORS, escape_formula, quote_cell

_BATCH_ROWS = 10_000


def format_header_line(names: Sequence[str]) -> bytes:
    return ",".join(map(quote_cell, names)).encode("utf-8", ERRORS)


def format_row_lines(table: Table, names: Sequence[str]) -> Iterator[list[bytes]]:
    """Yield batches of CSV lines, without line breaks, for the columns `names` of `table`."""

    def select_formatter(name: str) -> Callable[[Table, Sequence[str]], Iterator[str]]:
        columns = table.columns
        if isinstance(columns, SourceColumns) and columns.resolve_name(name) not in columns.added:
            return _format_source_text
        values = table[name]
        is_exact = values.dtype.kind in "iu" and np.abs(values).max(initial=0) < 10**15
        return _format_numbers if is_exact or values.dtype.kind in "fb" else _format_texts

    parts = [formatter(table, list(run)) for formatter, run in groupby(names, select_formatter)]
    for rows in batched(zip(*parts, strict=True), _BATCH_ROWS, strict=False):
        yield [",".join(row).encode("utf-8", ERRORS) for row in rows]


def _format_source_text(table: Table, names: Sequence[str]) -> Iterator[str]:
    assert isinstance(table.columns, SourceColumns)
    return table.columns.source.format_rows(list(map(table.columns.resolve_name, names)))


def _format_numbers(table: Table, names: Sequence[str]) -> Iterator[str]:
    formats = [
        "%" + REGISTRY[name].format.replace("d", ".0f")
        if name in NUMERIC_COLUMNS
        else ("%.7g" if table[name].dtype == np.float32 else "%.15g")
        for name in names
    ]
    origins = [name in NUMERIC_COLUMNS and REGISTRY[name].is_position for name in names]
    for start in range(0, len(table), _BATCH_ROWS):
        values = np.array([table[name][start : start + _BATCH_ROWS] for name in names], float).T
        values += origins
        values[np.isinf(values)] = np.nan
        # One format call per batch is several times faster than one per cell.
        template = "\n".join([",".join(formats)] * len(values))
        yield from (template % tuple(values.ravel().tolist())).replace("nan", "").split("\n")


def _format_texts(table: Table, names: Sequence[str]) -> Iterator[str]:
    @cache
    def format_cell(name: str, text: str) -> str:
        return quote_cell(escape_formula(text) if name in REGISTRY else text)

    for row in zip(*(table[name].tolist() for name in names), strict=True):
        texts = ("" if value is None or value != value else str(value) for value in row)
        yield ",".join(map(format_cell, names, texts, strict=True))
