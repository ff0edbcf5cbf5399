"""File type detection and CSV text for the report."""

from pathlib import Path

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.table import Table
from dia_tools.io.delimited.cells import ERRORS
from dia_tools.io.delimited.writer import format_header_line, format_row_lines
from dia_tools.io.tables import get_texts
from dia_tools.learn.labels import parse_labels


def is_fits(path: str) -> bool:
    """Return whether `path` is a regular file with a FITS or gzip signature. Pipes are not read."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return file.read(9).startswith((b"SIMPLE  =", b"\x1f\x8b"))


def get_row_ids(table: Table) -> Array:
    """Return the id column of `table` as text, or 1-based row numbers if it is absent."""
    if "id" in table:
        return get_texts(table, "id")
    return np.array([str(row + 1) for row in range(len(table))], object)


def parse_ids_and_labels(candidates: Table) -> Table:
    """Return `candidates` with id as text and the label column, if present, as numbers."""
    added = {"id": get_row_ids(candidates)}
    if "label" in candidates:
        source = f"{candidates.name}, column 'label'"
        added["label"] = parse_labels(get_texts(candidates, "label"), source)
    return candidates.with_columns(added)


def format_unlabeled_lines(candidates: Table) -> list[str]:
    """Return the CSV header and rows of `candidates` without label, which the page appends."""
    column_names = [name for name in candidates.columns if name.lower() != "label"]
    lines = [
        format_header_line(column_names),
        *(row for rows in format_row_lines(candidates, column_names) for row in rows),
    ]
    return [line.decode("utf-8", ERRORS) for line in lines]
