"""The work directory of a batch: the inputs of Make and the merged output tables.

Each Make prerequisite is a small file that is rewritten only when its content changes. The content
includes the size and modification time of each frame, so replacement by an older file is detected.
"""

import json
import os
import shlex
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np

from dia_tools import __version__
from dia_tools.batch.lock import lock_directory
from dia_tools.batch.pairs import PairJob
from dia_tools.batch.slurm import check_no_queued_jobs
from dia_tools.core.errors import DataError, InputError, UsageError
from dia_tools.core.table import Table
from dia_tools.io.streams import open_output
from dia_tools.io.tables import write_table

# frames.sh identifies a pair directory, so it is deleted last.
_PAIR_FILES = ("difference.fits", "features.csv", "candidates.csv", "failed", "log", "frames.sh")
_FRAMES_PER_SHARD = 10  # each shard prepares the reference, which costs about two frames


@dataclass(frozen=True)
class StageOptions:
    """Command-line arguments of each pipeline stage."""

    subtract: Sequence[str] = ()
    detect: Sequence[str] = ()
    classify: Sequence[str] = ()
    keep_differences: bool = False


def write_plan(directory: Path, jobs: Sequence[PairJob], options: StageOptions) -> int:
    """Lock `directory` and update its Makefile and prerequisites for `jobs`.

    Return the number of pairs whose results were deleted because they are no longer in `jobs`.
    """
    _claim_directory(directory, ("candidates.csv", "pairs.csv", "failures.csv"))
    runnable = {job.key: job for job in jobs if not job.error}
    contents = {
        "settings/keep.sh": f"keep={'1' * options.keep_differences}\n",
        "settings/detect.sh": _format_bash_arrays(subtract=options.subtract, detect=options.detect),
        "settings/classify.sh": _format_bash_arrays(classify=options.classify),
        "settings/keys": "".join(f"{key}\n" for key in runnable),
        "settings/pairs.json": json.dumps([[job.key, job.ref, job.new, job.error] for job in jobs]),
    }
    _write_settings(directory, "work.mk", contents)
    for key, job in runnable.items():
        _update_pair(directory / "pairs" / key, job, options.keep_differences)
    scripts = directory.glob("pairs/*/frames.sh")
    obsolete = [script.parent for script in scripts if script.parent.name not in runnable]
    for pair_directory in obsolete:
        for name in _PAIR_FILES:
            (pair_directory / name).unlink(missing_ok=True)
        if not any(pair_directory.iterdir()):  # the user may have added files
            pair_directory.rmdir()
    return len(obsolete)


def write_series_plan(
    directory: Path, options: Sequence[str], ref: str, frames: Sequence[str]
) -> None:
    """Lock `directory` and update its Makefile, which runs dia-series in shards of `frames`."""
    _claim_directory(directory, ())  # dia-series protects its own outputs
    shard_count = -(-len(frames) // _FRAMES_PER_SHARD)
    contents = {
        "settings/series.sh": _format_bash_arrays(series=[*options, "--", ref, *frames]),
        "settings/keys": "".join(f"{number}\n" for number in range(1, shard_count + 1)),
    }
    _write_settings(directory, "series.mk", contents)


def _claim_directory(directory: Path, outputs: Sequence[str]) -> None:
    """Lock `directory`; raise UsageError if it is in use, or has files that are not a batch's."""
    if not (directory / "settings" / "folder.sh").exists():
        for name in ("Makefile", *outputs):
            if (directory / name).exists():
                raise UsageError(f"{directory / name}: would be replaced; use another directory")
    lock_directory(directory)
    check_no_queued_jobs(directory / "slurm")


def _write_settings(directory: Path, makefile: str, contents: dict[str, str]) -> None:
    write_if_changed(directory / "settings/folder.sh", f"cd {shlex.quote(str(Path.cwd()))}\n")
    write_if_changed(directory / "Makefile", files(__package__).joinpath(makefile).read_text())
    for name, text in contents.items():
        write_if_changed(directory / name, text)


def _update_pair(pair_directory: Path, job: PairJob, keep_difference: bool) -> None:
    """Write the arguments of `job`, and delete its features if it must run again regardless."""
    script = _format_bash_arrays(frames=[*job.options, job.ref, job.new])
    write_if_changed(pair_directory / "frames.sh", script)
    status, _ = _read_failure(pair_directory)
    lacks_difference = keep_difference and not (pair_directory / "difference.fits").exists()
    # Only DataError is deterministic; retry other failures, such as a full disk.
    if status != DataError.status and (status or lacks_difference):
        (pair_directory / "features.csv").unlink(missing_ok=True)


def merge_results(directory: Path) -> list[str]:
    """Write candidates.csv, pairs.csv and failures.csv; return a line for each failure."""
    rows = []
    for key, ref, new, error in json.loads((directory / "settings" / "pairs.json").read_text()):
        cause = error or _read_failure(directory / "pairs" / key)[1]
        cells = new, ref, "" if error else f"pairs/{key}", cause
        rows.append([os.fsencode(cell).decode(errors="replace") for cell in cells])
    pairs = Table(
        dict(zip(("new", "ref", "folder", "cause"), np.array(rows, object).T, strict=True))
    )
    failures = pairs.take(pairs["cause"] != "")
    for name, table in (("pairs.csv", pairs), ("failures.csv", failures)):
        with open_output(str(directory / name)) as output_stream:
            write_table(output_stream, table)
    if len(failures) == len(pairs):
        raise InputError(
            f"every pair failed (see failures.csv); first error: {failures['cause'][0]}"
        )
    tables = [directory / name / "candidates.csv" for name in pairs["folder"][pairs["cause"] == ""]]
    _concatenate_tables(tables, directory / "candidates.csv")
    return [
        cause if new and new in cause else f"{new}: {cause}"
        for new, cause in zip(failures["new"], failures["cause"], strict=True)
    ]


def _concatenate_tables(tables: Iterable[Path], target: Path) -> None:
    first_header = b""
    with open_output(str(target)) as output_stream:
        for table in tables:
            with table.open("rb") as source:
                header = source.readline()
                if not header or header != (first_header or header):
                    raise InputError(
                        f"{table}: columns differ from other pairs; remove its directory"
                    )
                output_stream.write(b"" if first_header else header)
                first_header = header
                shutil.copyfileobj(source, output_stream)


def _read_failure(pair_directory: Path) -> tuple[int, str]:
    """Return the exit status and message of a failed pair, or (0, "") if it has not failed."""
    if not (pair_directory / "failed").exists():
        return 0, ""
    status, _, cause = os.fsdecode((pair_directory / "failed").read_bytes()).strip().partition(" ")
    return int(status or 1), cause or "interrupted"


def _format_bash_arrays(**arrays: Sequence[str]) -> str:
    """Return bash assignments of `arrays`, after a comment with the version and file states."""
    states = [get_file_state(argument) for arguments in arrays.values() for argument in arguments]
    lines = [f"{name}=({shlex.join(arguments)})\n" for name, arguments in arrays.items()]
    return f"# dia-tools {__version__} {' '.join(filter(None, states))}\n" + "".join(lines)


def get_file_state(argument: str) -> str:
    """Return "size@mtime" of the file that a command-line `argument` names, or "" if none."""
    path = argument.partition("=")[2] if argument.startswith("--") else argument
    for candidate in (path, path.rpartition("[")[0]):
        if os.path.isfile(candidate):  # noqa: PTH113 (unlike Path.is_file, it never raises)
            status = Path(candidate).stat()
            return f"{status.st_size}@{status.st_mtime_ns}"
    return ""


def write_if_changed(path: Path, text: str) -> None:
    content = os.fsencode(text)
    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_output(str(path)) as output_stream:
            output_stream.write(content)
