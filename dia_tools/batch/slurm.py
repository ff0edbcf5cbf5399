"""Submission of a Makefile's targets as a SLURM job array, followed by its default goal."""

import math
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dia_tools.core.errors import DiaError, UsageError

_TARGETS_PER_CALL = 5000  # keeps the command line well below ARG_MAX
_PARENT_MAKE_VARIABLES = ("MAKEFLAGS", "MFLAGS", "MAKELEVEL", "MAKEOVERRIDES")


@dataclass(frozen=True)
class SubmitOptions:
    """Extra sbatch arguments and limits on the size of the job array."""

    sbatch: Sequence[str] = ()
    merge_sbatch: Sequence[str] = ()
    per_task: int = 1
    max_tasks: int | None = None
    max_running: int | None = None


@dataclass(frozen=True)
class Submission:
    directory: Path  # contains the scripts and logs
    task_count: int
    array_job: str | None
    merge_job: str


def list_pending_targets(make_arguments: Sequence[str]) -> list[str]:
    """Return the targets printed by the goal `tasks` that are missing or out of date."""
    make = ["make", "--no-print-directory", *make_arguments]
    targets = list(
        dict.fromkeys(filter(None, _run_command([*make, "--silent", "tasks"]).split("\n")))
    )
    finished = set()
    for preamble in range(0, len(targets), _TARGETS_PER_CALL):
        batch = targets[preamble : preamble + _TARGETS_PER_CALL]
        output = _run_command([*make, "--dry-run", "--", *batch], LC_ALL="C")
        finished |= set(re.findall(r"^make: [`'](.*)' is up to date\.$", output, re.M))
        finished |= set(re.findall(r"^make: Nothing to be done for [`'](.*)'\.$", output, re.M))
    return [target for target in targets if target not in finished]


def submit_array(
    directory: Path, make_arguments: Sequence[str], submit_options: SubmitOptions
) -> Submission:
    """Submit an array for the pending targets, and a dependent job that builds the default goal."""
    if "\\" in str(directory.absolute()):
        raise UsageError(
            f"{directory}: SLURM cannot write logs to a path with a backslash; rename it"
        )
    check_no_queued_jobs(directory)
    targets = list_pending_targets(make_arguments)
    max_tasks = min(_query_max_array_size(), submit_options.max_tasks or math.inf)
    per_task = max(submit_options.per_task, math.ceil(len(targets) / max_tasks))
    task_count = math.ceil(len(targets) / per_task)

    run_numbers = [int(p.name[4:]) for p in directory.glob("run-*") if p.name[4:].isdecimal()]
    run_directory = (directory / f"run-{max(run_numbers, default=0) + 1:03}").absolute()
    run_directory.mkdir(parents=True)
    (run_directory / "targets").write_bytes(
        os.fsencode("".join(f"{target}\n" for target in targets))
    )
    arguments = shlex.join(make_arguments)
    array_job, dependency = None, []
    if task_count:
        throttle = f"%{submit_options.max_running}" if submit_options.max_running else ""
        array_job = _submit_script(
            run_directory,
            "task-%a",
            [*submit_options.sbatch, f"--array=0-{task_count - 1}{throttle}"],
            f"mapfile -t -s $((SLURM_ARRAY_TASK_ID * {per_task})) -n {per_task} targets "
            f"< {shlex.quote(str(run_directory / 'targets'))}\n"
            f'exec make --no-print-directory --keep-going {arguments} -- "${{targets[@]}}"\n',
        )
        dependency = [f"--dependency=afterany:{array_job}"]
    merge_job = _submit_script(
        run_directory,
        "merge",
        [*submit_options.sbatch, *submit_options.merge_sbatch, *dependency],
        f"pending=$(dia-array --list -- {arguments})\n"
        'if [ -n "$pending" ]; then\n'
        "    printf 'not merged; resubmit the pending targets:\\n%s\\n' \"$pending\" >&2\n"
        "    exit 1\n"
        "fi\n"
        f"exec make --no-print-directory {arguments}\n",
    )
    return Submission(run_directory, task_count, array_job, merge_job)


def _submit_script(run_directory: Path, log_name: str, options: Sequence[str], body: str) -> str:
    name = log_name.partition("-")[0]
    script = run_directory / f"{name}.sh"
    preamble = f"#!/usr/bin/env bash\nset -euo pipefail\ncd {shlex.quote(str(Path.cwd()))}\n"
    script.write_bytes(os.fsencode(preamble + body))
    # SLURM reads % as a pattern anywhere in the log's path, including directory names.
    log_pattern = f"{str(run_directory).replace('%', '%%')}/{log_name}.log"
    required_options = ["--parsable", f"--output={log_pattern}"]
    output = _run_command(
        ["sbatch", f"--job-name=dia-{name}", *options, *required_options, str(script)]
    )
    job = output.strip().partition(";")[0]
    with (run_directory / "jobs").open("a") as record:
        print(job, file=record)
    return job


def check_no_queued_jobs(directory: Path) -> None:
    """Raise UsageError if a job submitted from `directory` is pending or running."""
    submitted = {job for jobs in directory.glob("run-*/jobs") for job in jobs.read_text().split()}
    if not submitted:
        return
    # Without --all, squeue omits the jobs in hidden partitions.
    output = _run_command(["squeue", "--all", "--me", "--noheader", "--format=%F"])
    if queued := submitted & set(output.split()):
        jobs = " ".join(sorted(queued))
        raise UsageError(f"an earlier submission is still in the queue; wait, or: scancel {jobs}")


def _query_max_array_size() -> int:
    """Return the smaller of the cluster's MaxArraySize and max_array_tasks."""
    config = _run_command(["scontrol", "show", "config"])
    limits = re.findall(r"(?:^MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config, re.M)
    if not (max_size := min(map(int, limits), default=0)):
        raise DiaError("this cluster allows no job arrays; run make -j in one job")
    return max_size


def _run_command(arguments: Sequence[str], **variables: str) -> str:
    environment = {
        name: text for name, text in os.environ.items() if name not in _PARENT_MAKE_VARIABLES
    }
    process = subprocess.run(
        arguments, env=environment | variables, stdin=subprocess.DEVNULL, capture_output=True
    )
    if process.returncode:
        raise DiaError(process.stderr.decode(errors="replace").strip() or f"{arguments[0]} failed")
    return os.fsdecode(process.stdout)
