import os
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from dia_tools.io.tables import read_table

OUTPUTS = ("objects.csv", "lightcurves.csv", "candidates.csv", "epochs.csv", "report.html")


def read_outputs(directory):
    return {name: (directory / name).read_bytes() for name in OUTPUTS}


def list_records(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("epochs/*/*.npz")}


def copy_records(source, target, omitted_count):
    """Give `target` the records of `source` but the largest few, which keeps a run short."""
    shutil.copytree(source / "epochs", target / "epochs")
    for path in sorted(list_records(target), key=lambda path: path.stat().st_size)[-omitted_count:]:
        path.unlink()


def test_series_killed_run_resumes_with_identical_outputs(season, season_copy, shell):
    copy_records(season_copy / "out", season_copy / "new", 5)
    initial_count = len(list_records(season_copy / "new"))
    program, *arguments = shlex.split(season.command)
    line = [Path(__file__).parents[2] / "bin" / program, *arguments, "--threads=2", "-o", "new"]
    with subprocess.Popen(line, cwd=season_copy) as process:
        while len(list_records(season_copy / "new")) == initial_count and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    finished = list_records(season_copy / "new")
    assert initial_count < len(finished) < initial_count + 5
    shell(f"{season.command} -o new")  # waits forever if a worker has survived with the lock
    assert finished.items() <= list_records(season_copy / "new").items()
    assert read_outputs(season_copy / "new") == read_outputs(season.directory / "out")


def test_series_changed_frame_repeats_only_that_epoch(season, season_copy, shell):
    before, frame = list_records(season_copy / "out"), season_copy / "frames/e00.fits"
    status = frame.stat()
    shutil.copy(season_copy / "frames/overcast.fits", frame)
    os.utime(frame, ns=(status.st_atime_ns, status.st_mtime_ns))
    shell(f"{season.command} frames/missing.fits -o out")
    after, epochs = list_records(season_copy / "out"), read_table(season_copy / "out/epochs.csv")
    assert before.items() < after.items() and len(after) == len(before) + 1
    causes = dict(zip(epochs["frame_file"], epochs["failure_cause"], strict=True))
    assert "no stars" in causes["frames/e00.fits"] and "No such" in causes["frames/missing.fits"]


def test_series_changed_option_replaces_records_and_kept_differences(season_copy, shell):
    line = "dia-series ref.fits frames/e06.fits -o out"
    shell(f"{line} --keep-differences")
    (difference,) = (season_copy / "out/differences").iterdir()
    shell(f"{line} --method zackay")
    assert len(list_records(season_copy / "out")) == 1
    x, y = (read_table(season_copy / "out/candidates.csv")[axis][0] + 1 for axis in "xy")
    shell(f"dia-phot out/differences/{difference.name} --at {x},{y} -o phot.csv")
    single, epochs = (
        read_table(season_copy / "phot.csv"),
        read_table(season_copy / "out/epochs.csv"),
    )
    curves = read_table(season_copy / "out/lightcurves.csv")
    assert single["method"][0] == curves["method"][0] == "zackay"
    assert curves["flux"][0] * epochs["flux_scale"][0] == pytest.approx(single["flux"][0], rel=0.01)


def test_batch_series_gives_outputs_of_dia_series(season, season_copy, shell):
    shell("dia-batch makefile -o Makefile")
    copy_records(season_copy / "out", season_copy / "dia-out", 2)
    process = shell("make -j2 NIGHTS=frames REFERENCES=ref.fits SERIES='--at 41,46'")
    assert b"shard 2 of 2" in process.stdout
    assert read_outputs(season_copy / "dia-out") == read_outputs(season.directory / "out")
    assert shell("make --no-print-directory pending").stdout == b""


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("ref.fits frames/overcast.fits -o out", 3, "every frame failed"),
        ("auto frames/e00.fits frames/overcast.fits -o out", 3, "fewer than two frames"),
        ("ref.fits frames/e00.fits --radec 150,-30 -o out", 1, "no WCS"),
        ("ref.fits frames/e00.fits --catalog out/objects.csv -o out", 2, "is an input"),
        ("ref.fits frames/e00.fits -o frames", 2, "would be replaced"),
        ("ref.fits frames/e00.fits --shard 3/2 -o out", 2, "I from 1 to N"),
    ],
)
def test_series_invalid_input_prints_cause(season_copy, shell, arguments, status, cause):
    (season_copy / "frames/objects.csv").write_text("x,y\n")
    stderr = shell(f"dia-series {arguments}", status=status).stderr
    assert cause in stderr and stderr.count("\n") == 1
