"""One run of dia-series on a small season without a WCS, with four unusable frames."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from fields import expose_frame
from seasons import EPOCH_COUNT, SIZE, expose_epoch, expose_reference

from dia_tools.io.simulations import save_frame
from dia_tools.io.tables import read_table


@pytest.fixture(scope="session")
def season(tmp_path_factory, shell_in):
    directory = tmp_path_factory.mktemp("season")
    frames = directory / "frames"
    frames.mkdir()
    save_frame(directory / "ref.fits", expose_reference())
    for index in range(EPOCH_COUNT):
        save_frame(frames / f"e{index:02}.fits", expose_epoch(index))
    save_frame(frames / "overcast.fits", expose_frame(np.zeros((SIZE, SIZE)), 0, "overcast"))
    (frames / "truncated.fits").write_bytes((frames / "e00.fits").read_bytes()[:9000])
    shutil.copy(frames / "e01.fits", frames / "repeated.fits")
    shutil.copy(directory / "ref.fits", frames / "template.fits")
    paths = " ".join(f"frames/{path.name}" for path in sorted(frames.iterdir()))
    command = f"dia-series ref.fits {paths} --at 41,46"
    stderr = shell_in(f"{command} -o out", directory).stderr
    names = "objects", "lightcurves", "epochs", "candidates"
    tables = {name: read_table(directory / f"out/{name}.csv") for name in names}
    return SimpleNamespace(directory=directory, command=command, stderr=stderr, **tables)


@pytest.fixture
def season_copy(season, tmp_path):
    """A copy of the season's directory, in which `shell` runs."""
    shutil.copytree(season.directory, tmp_path, dirs_exist_ok=True)
    return tmp_path
