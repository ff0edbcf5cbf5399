"""Fixtures for the conftest.py of tests/io, tests/faults and tests/properties."""

import csv
import io
import shutil
import subprocess

import numpy as np
import pytest
from astropy.io import fits
from hypothesis import Phase, settings

from harness import field
from harness.forked import get_shared_launcher

__all__ = ["runner", "launcher", "stages"]

# Shrinking is disabled: it would take minutes per failure.
FAST_SETTINGS = settings(
    max_examples=4,
    derandomize=True,
    deadline=None,
    database=None,
    phases=(Phase.explicit, Phase.generate),
)


@pytest.fixture(scope="session")
def launcher():
    return get_shared_launcher()


@pytest.fixture(scope="session")
def stages(launcher, tmp_path_factory):
    """A directory with every file of `field.READERS`."""
    directory = tmp_path_factory.getbasetemp() / "stages"
    if not (directory / "model.npz").exists():  # each conftest has its own copy of the fixture
        directory.mkdir(exist_ok=True)
        field.build_files(launcher, directory)
        CommandRunner(launcher, directory).run(f"{field.TRAIN} knn training.csv -o model.npz")
    return directory


@pytest.fixture
def runner(launcher, stages, tmp_path):
    """A CommandRunner in a per-test copy of `stages`, in the directory that `shell` uses."""
    shutil.copytree(stages, tmp_path, dirs_exist_ok=True)
    return CommandRunner(launcher, tmp_path)


class CommandRunner:
    def __init__(self, launcher, directory):
        self.launcher, self.directory = launcher, directory

    def __truediv__(self, name):
        return self.directory / name

    def run(self, line, stdin=b""):
        result = self.launcher.run(line, self.directory, stdin)
        assert result.status == 0, f"{line}: {result.stderr}"
        return result.stdout

    def assert_fails(self, line, *substrings, status=1, max_file_bytes=None):
        """Assert that `line` exits with `status`, one error line with `substrings`, no output."""
        paths_before = set(self.directory.iterdir())
        result = self.launcher.run(line, self.directory, max_file_bytes=max_file_bytes)
        assert (result.status, result.stderr.count("\n")) == (status, 1), f"{line}: {result.stderr}"
        assert result.stderr.startswith(line.split()[0] + ": ")
        assert all(substring in result.stderr for substring in substrings), (
            f"{line}: {result.stderr}"
        )
        assert not result.stdout and set(self.directory.iterdir()) == paths_before
        return result

    def detect_candidates(self, arguments):
        """Return the dia-detect rows for `dia-subtract ARGUMENTS -o out.fits`."""
        self.run(f"dia-subtract {arguments} -o out.fits")
        return parse_rows(self.run("dia-detect out.fits"))

    def read_frame(self, name="new.fits"):
        """Return the pixels and header of frame `name` without the dia-tools cards."""
        pixels, header = fits.getdata(self / name, header=True)
        for keyword in ("DIA*", "HISTORY", "LONGSTRN", "EXTNAME", "BSCALE", "BZERO"):
            del header[keyword]
        return pixels.astype(np.float32), header

    def verify_fits(self, *names):
        if not shutil.which("fitsverify"):
            pytest.skip("needs fitsverify")
        result = subprocess.run(["fitsverify", *names], cwd=self.directory, capture_output=True)
        assert result.returncode == 0, (result.stderr + result.stdout).decode(errors="replace")


def parse_rows(table):
    return list(csv.DictReader(io.StringIO(table.decode(errors="surrogateescape"), newline="")))


def get_columns(table, *names):
    return np.array([[float(row[name] or "nan") for name in names] for row in table]).squeeze()
