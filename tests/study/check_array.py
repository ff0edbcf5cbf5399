"""The study on a SLURM cluster: `make test-slurm`. The file name excludes it from `make test`."""

import os

from slurm.cluster import start_cluster


def test_study_slurm_array_matches_make_output(run_study, tmp_path, monkeypatch):
    variables = "PAIRS=4 SIZE=256 TREES=10 ROWS=100"
    run_study(tmp_path / "make", f"-j2 {variables}")
    output_directory = tmp_path / "by slurm"
    with start_cluster() as cluster:
        for name in set(os.environ) - set(cluster.environment):
            monkeypatch.delenv(name)
        monkeypatch.setenv("SLURM_CONF", cluster.environment["SLURM_CONF"])
        assert (
            "of 2 tasks"
            in run_study(output_directory, f"{variables} SLURM=1 SBATCH=--time=10").stderr
        )
        cluster.wait_for_queue()
    results = [*(tmp_path / "make").glob("*.csv"), *(tmp_path / "make").glob("figures/*")]
    assert len(results) == 13
    for path in results:
        assert (
            output_directory / path.relative_to(tmp_path / "make")
        ).read_bytes() == path.read_bytes()
