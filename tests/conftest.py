import gc
import os
import re
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness.forked import get_shared_launcher

from dia_tools.core.threads import THREADS

ROOT = Path(__file__).parent.parent
# One dia command whose only shell syntax is quoting.
SIMPLE_COMMAND = re.compile(r"dia-\w+( ([\w.,:=+/ -]|'[^']*')*)?")
# The workers already occupy every core; tests of threading select their own thread counts.
THREADS.set(1)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
# As in `Command.main`: fewer collections, and reuse of large buffers, save about a tenth.
gc.set_threshold(200_000)
bytes(30 << 20)
# The commands suppress warnings, but deprecations must still fail the tests.
os.environ["PYTHONWARNINGS"] = "ignore,error::DeprecationWarning,error::FutureWarning"


@pytest.fixture(scope="session")
def data():
    """The directory of real frames."""
    directory = os.environ.get("DIA_TEST_DATA")
    if not directory:
        pytest.skip("needs real frames, which are not in the repository: set DIA_TEST_DATA")
    return Path(directory).resolve()


def run_shell(line, cwd, status=0, stdin=b"", forked=False):
    """Run a bash line with the checkout's commands on PATH, and check its exit status.

    With `forked`, the commands and `python -m` are forked from the launcher, without start-up time.
    They then ignore the shell's signals, limits and PYTHONPATH.
    """
    bin_directory = get_shared_launcher().bin_directory if forked else ROOT / "bin"
    result = subprocess.run(
        ["bash", "-o", "pipefail", "-c", line],
        cwd=cwd,
        input=stdin,
        capture_output=True,
        env={**os.environ, "PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}"},
        timeout=240,
    )
    result.stderr = result.stderr.decode(errors="replace")
    _assert_status(result.returncode, status, result.stderr)
    return result


def run_line(line, cwd, status=0, stdin=b"", forked=False):
    """Like `run_shell`, but fork a SIMPLE_COMMAND from the launcher to avoid start-up time."""
    if not SIMPLE_COMMAND.fullmatch(line):
        return run_shell(line, cwd, status, stdin, forked)
    result = get_shared_launcher().run(line, cwd, stdin)
    _assert_status(result.status, status, result.stderr)
    return result


def _assert_status(status, expected_status, stderr):
    assert "Traceback" not in stderr, stderr
    assert status == expected_status, stderr


@pytest.fixture(scope="session")
def shell_in():
    """shell_in(line, directory, ...) is `run_line`, for module- and session-scoped fixtures."""
    return run_line


@pytest.fixture
def shell(tmp_path):
    """shell(line, ...) is `run_line` in `tmp_path`; stdout is bytes, stderr is text."""
    return lambda line, **options: run_line(line, tmp_path, **options)


@pytest.fixture
def fork_benchmark_commands(monkeypatch):
    """Make the benchmark helpers fork their commands from the launcher to avoid start-up time."""

    def run_forked(command, cwd, input=b"", **_):
        line = shlex.join([command[0].name, *map(str, command[1:])])
        result = get_shared_launcher().run(line, cwd, input)
        stderr = result.stderr.encode()
        return subprocess.CompletedProcess(command, result.status, result.stdout, stderr)

    monkeypatch.setattr("benchmarks.pipe.subprocess", SimpleNamespace(run=run_forked))
