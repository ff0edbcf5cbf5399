"""A column-oriented table of candidates, truth or scores."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError


def normalize_column_name(name: str) -> str:
    """Return `name` in the registry's form: `Image ID` becomes `image_id`."""
    return name.lower().replace(" ", "_").replace("-", "_")


class Source(Protocol):
    """The rows of a file in their original text form."""

    names: Sequence[str]

    def __len__(self) -> int: ...

    def get_values(self, name: str) -> Array: ...

    def get_numbers(self, name: str, meaning: str) -> Array: ...

    def get_texts(self, name: str) -> Array: ...

    def format_rows(self, names: Sequence[str]) -> Iterator[str]: ...

    def take(self, rows: Array | slice) -> Source: ...


class SourceColumns(Mapping[str, Array]):
    """The columns of `source`, parsed on first access and overridden by `added`.

    The writer copies unmodified columns from `source` as text, which preserves every digit.
    """

    def __init__(self, source: Source, added: Mapping[str, Array]) -> None:
        self.source, self.added = source, added
        self._names = dict.fromkeys([*source.names, *added])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return self.resolve_name(str(name)) in self._names

    def __getitem__(self, name: str) -> Array:
        name = self.resolve_name(name)
        if name not in self._names:
            raise KeyError(name)
        return self.added[name] if name in self.added else self.source.get_values(name)

    def resolve_name(self, name: str) -> str:
        """Return the column name that equals `name` up to case and separators, if it is unique."""
        if name in self._names:
            return name
        normalized = normalize_column_name(name)
        matches = [
            candidate for candidate in self._names if normalize_column_name(candidate) == normalized
        ]
        return matches[0] if len(matches) == 1 else name


@dataclass(frozen=True)
class Table:
    """Ordered columns of equal length: numbers (NaN where missing) or text (dtype object).

    Pixel positions are 0-based. Columns from a file are read-only; `with_columns` and `take`
    preserve their original text for the writer.
    """

    columns: Mapping[str, Array] = field(default_factory=dict)
    name: str = "table"  # used in error messages

    def __len__(self) -> int:
        if isinstance(self.columns, SourceColumns):
            return len(self.columns.source)
        return len(next(iter(self.columns.values()), ()))

    def __contains__(self, column: str) -> bool:
        return column in self.columns

    def __getitem__(self, column: str) -> Array:
        if column not in self.columns:
            names = list(self.columns)
            name_list = ", ".join(name[:30] for name in names[:6]) + ", ..." * (len(names) > 6)
            raise InputError(f"{self.name}: no column '{column}' (it has {name_list or 'none'})")
        return self.columns[column]

    def get(self, column: str) -> Array:
        """Return the numeric `column`, or all NaN if the table lacks it."""
        return self[column] if column in self else np.full(len(self), np.nan)

    def get_required(self, column: str) -> Array:
        """Return the numeric `column`; raise InputError if any value is missing."""
        empty_rows = np.flatnonzero(np.isnan(self[column]))
        if len(empty_rows):
            raise InputError(
                f"{self.name}: '{column}' is empty in {len(empty_rows)} of {len(self)} rows, "
                f"first in row {empty_rows[0] + 1}; fill or remove them"
            )
        return self[column]

    def with_columns(self, added: Mapping[str, Array]) -> Table:
        """Return a copy with the `added` columns appended, or replaced at their index."""
        if isinstance(columns := self.columns, SourceColumns):
            return Table(SourceColumns(columns.source, {**columns.added, **added}), self.name)
        return Table({**columns, **added}, self.name)

    def take(self, rows: Array | slice) -> Table:
        if isinstance(columns := self.columns, SourceColumns):
            added = {name: values[rows] for name, values in columns.added.items()}
            return Table(SourceColumns(columns.source.take(rows), added), self.name)
        return Table({name: values[rows] for name, values in columns.items()}, self.name)

    def select(self, names: Sequence[str]) -> Table:
        """Return a table of the existing columns among `names`, releasing the source text."""
        return Table({name: self[name] for name in names if name in self}, self.name)

    @staticmethod
    def concatenate(tables: Sequence[Table]) -> Table:
        """Return the rows of all `tables`, which must have the same columns."""
        names = tables[0].columns
        return Table({n: np.concatenate([t[n] for t in tables]) for n in names}, tables[0].name)
