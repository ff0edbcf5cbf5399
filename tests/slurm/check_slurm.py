"""The pipeline on a real SLURM (`make test-slurm`). pytest does not collect this file name."""

import os
import shlex
from pathlib import Path

import pytest
from seasons import EPOCH_COUNT, expose_epoch
from slurm.cluster import MAX_ARRAY_SIZE, start_cluster, wait_until

from dia_tools.io.simulations import save_frame
from dia_tools.io.tables import read_table
from dia_tools.series.files import REPORT, TABLES

# Blocks the subtraction of one frame while the file `hold` exists.
BLOCKING_WRAPPER = """#!/usr/bin/env bash
echo "${{*: -1}}" >> {state_directory}/subtracted
if [[ $* == *new-04* && -e {state_directory}/hold ]]; then
    echo "${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID" > {state_directory}/task
    mv {state_directory}/task {state_directory}/held
    while [ -e {state_directory}/hold ]; do sleep 0.1; done
fi
exec {executable} "$@"
"""


@pytest.fixture
def cluster(monkeypatch):
    with start_cluster() as running:
        for name in set(os.environ) - set(running.environment):
            monkeypatch.delenv(name)
        monkeypatch.setenv("SLURM_CONF", running.environment["SLURM_CONF"])
        yield running


def test_slurm_cancelled_array_resumes_and_matches_local_output(cluster, shell, tmp_path):
    shell("dia-simulate -o night --size 300 --epochs 5 --transients 8 --seed 1")
    shell("head -c 9000 night/new-01.fits > night/truncated.fits; dia-batch makefile -o Makefile")
    frames = "NIGHTS=night REFERENCES=night/ref.fits"
    shell(f"make -j {frames} OUT=by-make")

    wrapper = tmp_path / "bin" / "dia-subtract"
    wrapper.parent.mkdir()
    executable = Path(__file__).parents[2] / "bin" / "dia-subtract"
    wrapper.write_text(
        BLOCKING_WRAPPER.format(
            state_directory=shlex.quote(str(tmp_path)), executable=shlex.quote(str(executable))
        )
    )
    wrapper.chmod(0o755)
    output_directory = tmp_path / "by slurm %j $x 'é'"
    options = f"OUT={shlex.quote(output_directory.name)} SBATCH=--time=5"
    submit = f"PATH=$PWD/bin:$PATH make slurm {frames} {options}"

    (tmp_path / "hold").touch()
    assert f"of {MAX_ARRAY_SIZE} tasks" in shell(submit).stderr
    wait_until((tmp_path / "held").exists, "a task to reach its second pair", 60)
    assert "still in the queue" in shell(submit, status=2).stderr
    cluster.run("scancel", (tmp_path / "held").read_text().strip())
    cluster.wait_for_queue()
    assert "new_04" in (output_directory / "slurm/run-001/merge.log").read_text()
    assert not (output_directory / "candidates.csv").exists()

    for name in ("hold", "subtracted"):
        (tmp_path / name).unlink()
    shell(submit)
    cluster.wait_for_queue()
    reprocessed = {Path(line).name for line in (tmp_path / "subtracted").read_text().splitlines()}
    assert reprocessed == {"new-04.fits", "truncated.fits"}
    for name in ("candidates.csv", "pairs.csv", "failures.csv"):
        assert (output_directory / name).read_bytes() == (tmp_path / "by-make" / name).read_bytes()
    assert (
        "truncated"
        in (output_directory / "failures.csv").read_text().splitlines()[1].rpartition("dia-")[2]
    )
    rows = (output_directory / "candidates.csv").read_text().splitlines()[1:]
    assert len({row.partition(",")[0] for row in rows}) == 5


def test_slurm_series_matches_local_output(cluster, shell, tmp_path):
    (tmp_path / "frames").mkdir()
    for index in range(EPOCH_COUNT):
        save_frame(tmp_path / f"frames/e{index:02}.fits", expose_epoch(index))
    shell("head -c 9000 frames/e00.fits > frames/truncated.fits; dia-batch makefile -o Makefile")
    shell("make slurm NIGHTS=frames REFERENCES=auto SERIES='--at 41,46' SBATCH=--time=5")
    cluster.wait_for_queue()
    output_directory = tmp_path / "dia-out"
    assert {path.name for path in output_directory.glob("shards/*")} == {"1", "2"}
    shell("dia-series auto frames/*.fits --at 41,46 -o local")
    for name in (*TABLES, REPORT):
        assert (output_directory / name).read_bytes() == (tmp_path / "local" / name).read_bytes()
    causes = read_table(output_directory / "epochs.csv")["failure_cause"]
    assert list(causes == "") == [True] * EPOCH_COUNT + [False]
