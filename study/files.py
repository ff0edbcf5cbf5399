"""File access in the output directory, the working directory of every step except the plan."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dia_tools.core.table import Table
from dia_tools.io.streams import open_output
from dia_tools.io.tables import write_table


def read_settings(name: str) -> dict[str, Any]:
    return json.loads(Path("settings", f"{name}.json").read_text())


def list_task_directories(kind: str) -> list[Path]:
    """Return the directories of `kind`, "pairs" or "epochs", in sample order."""
    return [Path(kind, name) for name in Path("settings", kind).read_text().split()]


def write_tables(directory: Path, tables: Mapping[str, Table]) -> None:
    """Write each table to NAME.csv in order. The last one must be the Make target."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        with open_output(str(directory / f"{name}.csv")) as output_stream:
            write_table(output_stream, table)


def prepend_columns(table: Table, **constants: str | float) -> Table:
    """Return `table` preceded by constant columns; one row if `table` has no columns."""
    count = len(table) if table.columns else 1
    leading = {
        name: np.full(count, value, object if isinstance(value, str) else float)
        for name, value in constants.items()
    }
    return Table(leading | {name: table[name] for name in table.columns if name not in constants})
