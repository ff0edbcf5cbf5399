import csv
import shlex
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def run_study(shell_in):
    """Return run_make(output_directory, variables, status=0), equivalent to `make study`."""

    def run_make(output_directory, variables, forked=False, **options):
        path = "$PATH" if forked else f"{shlex.quote(str(Path(sys.executable).parent))}:$PATH"
        output = shlex.quote(str(output_directory))
        line = f"PATH={path} make -f study/Makefile OUT={output} {variables}"
        return shell_in(line, ROOT, forked=forked, **options)

    return run_make


@pytest.fixture(scope="session")
def read_rows():
    return lambda path: list(csv.DictReader(path.read_text().splitlines()))
