"""Tests of dia-array with stub SLURM commands. `make test-slurm` uses a real SLURM."""

import shlex

import pytest

GENERIC_MAKEFILE = """
PARTS := $(addprefix part-,1 2 3 4 5 6 7)
whole: $(PARTS) ; cat $^ > $@
tasks: ; printf '%s\\n' $(PARTS)
part-%: ; echo $*'$(SUFFIX)' > $@
"""


@pytest.fixture
def cluster(project):
    project.write_stub("scontrol", "echo 'MaxArraySize            = 3'")
    # The queue is in a hidden partition, which squeue lists only with --all.
    project.write_stub("squeue", '[[ " $* " == *" --all "* ]] && cat "$STATE/queue" || true')
    project.write_stub(
        "sbatch",
        'echo "$*" >> "$STATE/calls"; echo "$((100 + $(wc -l < "$STATE/calls")));c"',
    )
    project.write_files({"any.mk": GENERIC_MAKEFILE})
    return project


def test_array_generic_makefile_is_chunked_merged_and_resubmitted(cluster):
    submit = (
        "dia-array --sbatch '-t 5' --merge-sbatch '-t 60' --max-running 2 -- -f any.mk 'SUFFIX=y x'"
    )
    assert cluster.run(submit).stdout == b"102\n"
    merge, array = cluster.pop_calls()
    assert "-t 5 --array=0-2%2" in array and "-t 5 -t 60 --dependency=afterany:101" in merge
    cluster.run("for n in 0 2; do SLURM_ARRAY_TASK_ID=$n bash slurm/run-001/task.sh; done")
    assert "part-4\npart-5\npart-6" in cluster.run("bash slurm/run-001/merge.sh", status=1).stderr
    assert not (cluster.directory / "whole").exists()

    cluster.run(submit)
    assert (cluster.directory / "slurm/run-002/targets").read_text() == "part-4\npart-5\npart-6\n"
    cluster.run("for n in 0 1 2; do SLURM_ARRAY_TASK_ID=$n bash slurm/run-002/task.sh; done")
    cluster.run("cd / && bash ~-/slurm/run-002/merge.sh")
    assert (cluster.directory / "whole").read_text() == "".join(f"{n}y x\n" for n in range(1, 8))


def test_make_slurm_with_queued_jobs_fails(cluster):
    cluster.write_frames("a", "b")
    cluster.run_make("slurm ARRAY='--per-task 2' SBATCH='--comment \"a b\"'")
    assert "--comment a b --array=0-0" in cluster.pop_calls()[1]
    assert len(cluster.run_make("-s pending").stdout.splitlines()) == 2
    (cluster.state_directory / "queue").write_text("7\n101\n")
    cluster.write_frames("c")
    for goal in ("slurm", "candidates"):
        assert "scancel 101" in cluster.run_make(goal, status=2).stderr
    assert len(cluster.run_make("-s pending").stdout.splitlines()) == 2
    assert cluster.pop_calls() == []


def test_make_slurm_preserves_quoting_in_array_options(cluster):
    cluster.write_stub(
        "sbatch", 'printf "<%s>" "$@" >> "$STATE/calls"; echo >> "$STATE/calls"; echo 1'
    )
    cluster.write_frames("a", "b")
    options = """--merge-sbatch '--time=60 --comment "a  $(touch ran) *"' --per-task=2"""
    cluster.run_make(f"slurm SBATCH=--mem=2G ARRAY={shlex.quote(options)}")
    merge, array = cluster.pop_calls()
    assert "<--mem=2G><--time=60><--comment><a  $(touch ran) *><--dependency" in merge
    assert "<--mem=2G><--array=0-0>" in array
    cluster.run("SLURM_ARRAY_TASK_ID=0 bash dia-out/slurm/run-001/task.sh")
    cluster.run("bash dia-out/slurm/run-001/merge.sh")
    assert len(cluster.read_table().splitlines()) == 5
    assert "No closing quotation" in cluster.run_make('slurm ARRAY="\'"', status=2).stderr


def test_array_sbatch_error_is_reported(cluster):
    cluster.write_stub("sbatch", "echo 'sbatch: error: invalid partition' >&2; exit 1")
    message = cluster.run("dia-array -- -f any.mk", status=1).stderr
    assert message == "dia-array: sbatch: error: invalid partition\n"


def test_array_log_path_is_escaped(cluster):
    assert "backslash" in cluster.run(r"dia-array -o 'a\b' -- -f any.mk", status=2).stderr
    cluster.run("dia-array -o 100%j -- -f any.mk")
    assert "/100%%j/run-001/task-%a.log" in cluster.pop_calls()[1]
