"""Execution of the dia-* commands as subprocesses."""

import subprocess
import tempfile
from pathlib import Path

from dia_tools.io.tables import read_table

BIN = Path(__file__).parent.parent / "bin"


def run_pipe(directory, *stages):
    """Return the output of a pipeline; each stage is [command name without "dia-", *arguments]."""
    output = b""
    for name, *arguments in stages:
        command = [BIN / f"dia-{name}", "--threads", "1", *map(str, arguments)]
        process = subprocess.run(command, cwd=directory, input=output, capture_output=True)
        if process.returncode:
            raise SystemExit(process.stderr.decode())
        output = process.stdout
    return output


def read_pipe_table(directory, *stages):
    with tempfile.NamedTemporaryFile() as file:
        run_pipe(directory, *stages[:-1], [*stages[-1], "-o", file.name])
        return read_table(file.name)


def run_classifier_pipe(directory, frames, *options):
    return read_pipe_table(
        directory, ["subtract", *frames], ["detect"], ["features"], ["classify", *options]
    )
