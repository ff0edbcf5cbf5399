"""Parsing of delimited text, including spreadsheet and archive exports, into blocks of rows."""

import csv
import io
from collections.abc import Collection, Generator, Iterator
from itertools import chain
from typing import BinaryIO

import numpy as np

from dia_tools.core.columns import NUMERIC_COLUMNS, REGISTRY, get_registered_names
from dia_tools.core.errors import InputError
from dia_tools.io.delimited import cells
from dia_tools.io.delimited.header import (
    Header,
    check_names,
    count_subheader_lines,
    find_header,
    parse_header,
)
from dia_tools.io.delimited.records import SEPARATOR, Block

BLOCK_SIZE = 1 << 19  # characters; bounds the memory of the cells that `csv` allocates
MAX_LINE_LENGTH = 1 << 20  # characters; the limit for a cell is that of `csv`, 131,072
MAX_TITLE_LINES = 50
MAX_COMMENT_LINES = 5000

_SUMMARY_LABELS = ("total", "sum", "grand total", "average")
_DELETE_NUMERIC = str.maketrans("", "", f"0123456789.-e+{SEPARATOR}")


class TableReader:
    """A parser for one input stream, which may hold several tables joined with `cat`."""

    def __init__(self, stream: BinaryIO, name: str, expected_names: Collection[str]) -> None:
        self._text = io.TextIOWrapper(stream, "utf-8-sig", cells.ERRORS, newline="")
        self._name, self._expected_names = name, expected_names
        self._line_number, self._line = 0, ""  # the last line consumed; "" at EOF
        self._offset = 0  # characters consumed

    def read_blocks(self) -> Iterator[Block]:
        """Yield the rows in blocks of about BLOCK_SIZE characters. A block may be empty."""
        try:
            header: Header | None
            header, lines = self._read_header()
            while header:
                header = yield from self._read_rows(header, lines)
        except (ValueError, csv.Error) as error:
            location = f", line {self._line_number}" if self._line_number else ""
            message = str(error)
            if "field larger" in message:
                message = (
                    f"a cell is longer than the limit of {csv.field_size_limit()} characters; "
                    "check for an unclosed quote"
                )
            raise InputError(f"{self._name}{location}: {message}") from None

    def _read_header(self) -> tuple[Header, Iterator[str]]:
        """Return the first header and an iterator over the lines below it."""
        lines: list[str] = []
        title_count = 0
        while title_count <= MAX_TITLE_LINES and len(lines) < MAX_COMMENT_LINES:
            if not (line := self._read_line()):
                break
            lines.append(line)
            title_count += bool(line.strip()) and not line.startswith("#")
        index, header = find_header(lines, self._expected_names)
        check_names(header.names)
        index += count_subheader_lines(lines[index + 1 : index + 3], header)
        self._line_number = index + 1
        return header, self._track_lines(chain(lines[index + 1 :], iter(self._read_line, "")))

    def _read_line(self) -> str:
        line = self._text.readline(MAX_LINE_LENGTH + 1)
        if line.startswith("SIMPLE  ="):
            raise ValueError("is FITS, not a CSV table; dia-detect makes a table from a difference")
        if SEPARATOR in line:
            raise ValueError("is not UTF-8 text; save it as CSV UTF-8, uncompressed")
        if len(line) > MAX_LINE_LENGTH:
            raise ValueError(f"a line is longer than the limit of {MAX_LINE_LENGTH} characters")
        return line

    def _track_lines(self, lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            self._line_number, self._line = self._line_number + 1, line
            self._offset += len(line)
            yield line
        self._line = ""

    def _read_rows(
        self, header: Header, lines: Iterator[str]
    ) -> Generator[Block, None, Header | None]:
        """Yield the blocks under `header`; return the next header, or None at EOF."""
        rows: list[list[str]] = []
        line_numbers: list[int] = []
        block_end, row_start = self._offset + BLOCK_SIZE, self._line_number + 1
        next_header = None
        for row in csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_padded):
            if not self._line:  # `csv` reads past the last line only inside a quoted cell
                self._line_number = row_start
                raise ValueError("a quoted cell is never closed; the file may be truncated")
            row_start = self._line_number + 1
            if next_header := self._parse_repeated_header(header, row):
                break
            if not self._is_data_row(header, row):
                continue
            rows.append(row)
            line_numbers.append(self._line_number)
            if self._line[-1] not in "\r\n":
                _check_last_cell(header, rows)
            elif self._offset >= block_end:
                yield _build_block(header, rows, self._name, line_numbers)
                rows, line_numbers, block_end = [], [], self._offset + BLOCK_SIZE
        yield _build_block(header, rows, self._name, line_numbers)
        return next_header

    def _parse_repeated_header(self, header: Header, row: list[str]) -> Header | None:
        """Return the header of a concatenated table if `row` is one, else None."""
        if len(row) == len(header.names) and any(cell[:1].isdigit() for cell in row):
            return None
        candidate = parse_header(self._line, self._expected_names)
        if candidate is None or candidate.names == header.names:
            return candidate
        if candidate.match_count < 2 or any(map(cells.is_number, candidate.names)):
            return None
        if candidate.delimiter == " " != header.delimiter:
            return None
        check_names(candidate.names)
        return candidate

    def _is_data_row(self, header: Header, row: list[str]) -> bool:
        """Return False for an empty row or a comment; raise if `row` does not fit `header`."""
        width = len(header.names)
        if not any(cell.strip().strip("-") for cell in row):
            return False
        if len(row) != width and self._line.startswith("#"):
            return False
        # Spreadsheets capitalize the label; a lower-case one in a complete row may be a value.
        label = row[0].strip()
        if label.lower() in _SUMMARY_LABELS and not (label.islower() and all(row)):
            raise ValueError(f"a '{label}' row is a summary, not a source; remove it")
        if len(row) < width:
            cause = "a cell is missing" if self._line[-1] in "\r\n" else "the file is truncated"
            raise ValueError(f"{len(row)} cells under a header of {width}; {cause}")
        if any(map(str.strip, row[width:])):
            raise ValueError(
                f"{len(row)} cells under a header of {width}; quote cells that contain "
                f"{header.delimiter!r}, and end each concatenated file with a line break"
            )
        return True


def _build_block(
    header: Header, rows: list[list[str]], path: str, line_numbers: list[int]
) -> Block:
    """Return `rows` by column, with the cells of registered columns in their output form."""
    columns = dict.fromkeys(header.names, "")
    transposed = zip(*rows, strict=False)  # rows may end in extra empty cells
    columns |= zip(header.names, map(SEPARATOR.join, transposed), strict=False)
    registered_names = [name for name in columns if name in get_registered_names(columns)]
    numeric_names = [name for name in registered_names if name in NUMERIC_COLUMNS]
    numeric_cells = (cell for name in numeric_names for cell in columns[name].split(SEPARATOR))
    is_likely = header.delimiter == ";"
    has_commas = cells.has_decimal_commas(numeric_cells, is_likely=is_likely)
    for name in registered_names:
        text = columns[name]
        if name in NUMERIC_COLUMNS:
            # Only cells with other characters, or a trailing dash, need normalization.
            if text.translate(_DELETE_NUMERIC) or f"-{SEPARATOR}" in text + SEPARATOR:
                text = SEPARATOR.join(map(cells.normalize_number, text.split(SEPARATOR)))
                columns[name] = text.replace(",", ".") if has_commas else text
        else:
            columns[name] = SEPARATOR.join(map(cells.normalize_text, text.split(SEPARATOR)))
    return Block(columns, path, np.array(line_numbers), is_likely or has_commas)


def _check_last_cell(header: Header, rows: list[list[str]]) -> None:
    """Reject a dia-tools table with no final line break whose last cell is the column's shortest.

    The commands always write the line break, but editors may drop it, so it alone proves nothing.
    """
    if "image_id" not in header.names or header.names[-1] not in REGISTRY or len(rows) < 4:
        return
    *lengths, last_length = (len(row[len(header.names) - 1].strip().lstrip("-")) for row in rows)
    if last_length < min(lengths):
        raise ValueError("the last cell appears truncated; if it is complete, add a line break")
