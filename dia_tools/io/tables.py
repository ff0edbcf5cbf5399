"""Reading and writing of CSV tables; docs/tables.md specifies the format.

Registered columns are float64 (NaN where empty; positions 0-based) or text; all others are text.
A column is parsed on first use, and an unmodified column is written with its original text.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from os import PathLike, fspath
from typing import BinaryIO

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.columns import REGISTRY
from dia_tools.core.errors import InputError
from dia_tools.core.table import Source, SourceColumns, Table
from dia_tools.io.delimited.cells import parse_number
from dia_tools.io.delimited.reader import TableReader
from dia_tools.io.delimited.records import Block, Records
from dia_tools.io.delimited.writer import format_header_line, format_row_lines
from dia_tools.io.streams import STANDARD_STREAM, describe_path, open_input

type Paths = str | PathLike[str] | Sequence[str | PathLike[str]]
MIN_CHUNK_ROWS = 5000  # so that many small files do not produce many small chunks


def read_table(paths: Paths, expected: Collection[str] = ()) -> Table:
    """Return all rows of the files `paths`, or of standard input if `paths` is empty.

    `expected` lists further lower-case column names that distinguish the header from a title.
    """
    files = _list_paths(paths)
    return _build_table(list(_check_schema(_read_blocks(files, expected))), files)


def read_chunks(paths: Paths) -> Iterator[Table]:
    """Yield the rows of `paths` in chunks, or one empty table if there are no rows."""
    files = _list_paths(paths)
    blocks: list[Block] = []
    row_count = 0
    for block in _check_schema(_read_blocks(files)):
        blocks.append(block)
        row_count += len(block)
        if row_count >= MIN_CHUNK_ROWS:
            yield _build_table(blocks, files)
            blocks, row_count = [], 0
    if blocks:
        yield _build_table(blocks, files)


def read_columns(paths: Paths, names: Sequence[str]) -> Table:
    """Return the existing columns among `names`, without keeping the others in memory."""
    return Table.concatenate([chunk.select(names) for chunk in read_chunks(paths)])


def read_tables_by_schema(paths: Paths) -> list[Table]:
    """Return one table for each distinct set of columns in the files `paths`."""
    groups: dict[frozenset[str], list[Block]] = {}
    for block in _read_blocks(_list_paths(paths)):
        groups.setdefault(frozenset(block.columns), []).append(block)
    return [_build_table(blocks, list({b.path: 0 for b in blocks})) for blocks in groups.values()]


def write_table(stream: BinaryIO, table: Table) -> None:
    write_chunks(stream, [table])


def write_chunks(stream: BinaryIO, tables: Iterable[Table]) -> None:
    """Write the rows of all `tables` to `stream` under the header of the first."""
    names = None
    for table in tables:
        if names is None:
            names = list(table.columns)
            stream.write(format_header_line(names) + b"\n")
        stream.writelines(b"\n".join([*lines, b""]) for lines in format_row_lines(table, names))


def get_numbers(table: Table, name: str, meaning: str = "") -> Array:
    """Return column `name` as float64, parsed like the registered column `meaning` if given."""
    if location := _find_source_column(table, name):
        source, name = location
        return source.get_numbers(name, meaning or name)
    if table[name].dtype != object:
        return table[name].astype(float)
    try:
        return np.array([parse_number(str(cell)) for cell in table[name]], float)
    except ValueError as error:
        raise InputError(f"{table.name}: a value of '{name}' {error}") from None


def get_texts(table: Table, name: str) -> Array:
    """Return column `name` as the file's text, which preserves every digit of a long identifier."""
    if location := _find_source_column(table, name):
        source, name = location
        return source.get_texts(name)
    return table[name].astype(str).astype(object)


def _find_source_column(table: Table, name: str) -> tuple[Source, str] | None:
    if isinstance(columns := table.columns, SourceColumns):
        name = columns.resolve_name(name)
        if name in columns and name not in columns.added:
            return columns.source, name
    return None


def _list_paths(paths: Paths) -> list[str]:
    files = [fspath(paths)] if isinstance(paths, str | PathLike) else [fspath(p) for p in paths]
    return files or [STANDARD_STREAM]


def _read_blocks(files: Sequence[str], expected: Collection[str] = ()) -> Iterator[Block]:
    """Yield the non-empty blocks of `files`, or the first empty one if there are no rows."""
    first_block, has_rows = None, False
    for path in files:
        with open_input(path) as stream:
            reader = TableReader(stream, describe_path(path), {*REGISTRY, *expected})
            for block in reader.read_blocks():
                if len(block):
                    has_rows = True
                    yield block
                elif first_block is None:
                    first_block = block
    if first_block is not None and not has_rows:
        yield first_block


def _check_schema(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yield `blocks`; raise InputError at the first whose set of columns differs."""
    first_names: set[str] = set()
    for block in blocks:
        first_names = first_names or set(block.columns)
        if names := sorted(first_names ^ set(block.columns)):
            name_list = ", ".join(name[:30] for name in names[:4]) + ", ..." * (len(names) > 4)
            raise InputError(
                f"{block.path}, line {block.line_numbers[0]}: other columns than the rows before "
                f"({name_list}); only tables of one stage can be concatenated"
            )
        yield block


def _build_table(blocks: Sequence[Block], files: Sequence[str]) -> Table:
    name = describe_path(files[0]) + (f" and {len(files) - 1} more" if len(files) > 1 else "")
    return Table(SourceColumns(Records(blocks), {}), name)
