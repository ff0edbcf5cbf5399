"""The status of each simulated pair and real epoch: used, or discarded with a cause."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from dia_tools.cli.command import command
from dia_tools.core.table import Table
from dia_tools.io.tables import read_table
from study.files import list_task_directories, prepend_columns, write_tables


def make_status_table(
    status: str, cause: str = "", zero_point_error: float = np.nan, frame: str = ""
) -> Table:
    """Return a one-row table. `status` is "used", "saturated" or "useless".

    For a used pair, `cause` is the error of any route that failed.
    """
    error = round(zero_point_error, 4)
    return prepend_columns(Table(), frame=frame, status=status, zero_point_error=error, cause=cause)


def read_statuses(directories: Sequence[Path]) -> Table:
    table = read_table([directory / "status.csv" for directory in directories], ("status", "cause"))
    return Table({"folder": np.array(list(map(str, directories)), object), **table.columns})


def select_used(directories: Sequence[Path]) -> list[Path]:
    table = read_statuses(directories)
    return [Path(name) for name in table["folder"][table["status"] == "used"]]


@command("study", examples="python -m study.status")
def main() -> None:
    """Write pairs.csv and discards.csv, and print the count of each status."""
    status_tables, counts = [], []
    for dataset, kind in (("simulated", "pairs"), ("real", "epochs")):
        if not list_task_directories(kind):
            continue
        table = read_statuses(list_task_directories(kind))
        status_counts = Counter(table["status"])
        numbers = {status: status_counts[status] for status in ("used", "saturated", "useless")}
        failure_count = int(np.sum((table["status"] == "used") & (table["cause"] != "")))
        status_tables.append(prepend_columns(table, dataset=dataset))
        counts.append(
            prepend_columns(Table(), dataset=dataset, **numbers, used_but_failed=failure_count)
        )
        summary = ", ".join(f"{count} {status}" for status, count in numbers.items())
        click.echo(
            f"study: {kind}: {summary}; {failure_count} with a route failure (see pairs.csv)",
            err=True,
        )
    write_tables(
        Path(), {"discards": Table.concatenate(counts), "pairs": Table.concatenate(status_tables)}
    )


if __name__ == "__main__":
    main()
