"""Tests of the Make behavior that docs/batch.md specifies."""

import csv
import os
import shlex

import pytest

from dia_tools.core.threads import get_default_thread_count


def format_expected_table(*frames, model="bundled"):
    rows = [f"{frame},{n},{model}\n" for frame in frames for n in (1, 2)]
    return "image_id,id,model_id\n" + "".join(rows)


def read_failures(project):
    rows = csv.DictReader(project.read_table("failures.csv").splitlines())
    return {row["new"].rpartition("/")[2]: row["cause"] for row in rows}


def test_make_rerun_processes_only_changed_frames(project):
    project.write_frames("a", "c")
    project.run_make()
    assert project.read_table() == format_expected_table("a", "c")
    assert project.pop_calls() == ["classify a", "classify c", "subtract a", "subtract c"]
    project.run_make()
    assert project.pop_calls() == []

    project.write_frames("b")
    project.run_make()
    assert project.pop_calls() == ["classify b", "subtract b"]
    assert project.read_table() == format_expected_table("a", "b", "c")

    project.write_files({"nights/a.fits": "older"})
    os.utime(project.directory / "nights/a.fits", (1e9, 1e9))
    (project.directory / "nights/c.fits").unlink()
    project.run_make()
    assert project.pop_calls() == ["classify older", "subtract older"]
    assert project.read_table() == format_expected_table("older", "b")


def test_make_new_model_reclassifies_and_new_option_recomputes(project):
    project.write_frames("a")
    project.run_make()
    project.pop_calls()
    for model in ("first", "second"):
        project.write_files({"ours.npz": model})
        project.run_make("MODEL=ours.npz")
        assert project.pop_calls() == ["classify a"]
        assert project.read_table() == format_expected_table("a", model=model)
    project.run_make("MODEL=ours.npz SUBTRACT='--method bramich' KEEP=1")
    assert project.pop_calls() == ["classify a", "subtract a"]
    assert b"--method\0bramich\0" in (project.state_directory / "arguments").read_bytes()
    assert [path.read_text() for path in project.directory.glob("dia-out/pairs/*/*.fits")] == [
        "a\n"
    ]


@pytest.mark.parametrize("jobs", ["-j", "-j64", "-j2"])
def test_make_parallel_job_count_is_limited_to_cores(project, jobs):
    cores = min(get_default_thread_count(), 2)
    project.write_frames(*"abcde")
    project.run(f"SLURM_CPUS_PER_TASK=2 PAUSE=0.2 make {jobs} NIGHTS=nights REFERENCES=ref.fits")
    load = [line.split() for line in (project.state_directory / "load").read_text().splitlines()]
    assert max(int(running) for running, _ in load) == cores
    assert {threads for _, threads in load} == {"1"}
    assert project.read_table() == format_expected_table(*"abcde")


def test_make_failed_pairs_are_reported_and_skipped(project):
    project.write_frames("a", "bad", "crash", "unrelated", "z")
    stderr = project.run_make("-j2").stderr
    assert project.read_table() == format_expected_table("a", "z")
    causes = read_failures(project)
    assert causes["bad.fits"].endswith("bad.fits: not a FITS file") and causes["bad.fits"] in stderr
    assert causes["unrelated.fits"] == "dia-subtract: no stars match"
    assert "crashed with status 139" in causes["crash.fits"] and len(causes) == 3

    project.pop_calls()
    project.write_files({"nights/crash.fits": "repaired"})
    project.run_make()
    assert project.pop_calls() == ["classify repaired", "subtract bad", "subtract repaired"]
    assert set(read_failures(project)) == {"bad.fits", "unrelated.fits"}


def test_make_all_pairs_failed_exits_nonzero(project):
    project.write_frames("bad")
    assert "every pair failed" in project.run_make(status=2).stderr
    assert not (project.directory / "dia-out/candidates.csv").exists()


@pytest.mark.parametrize("signal", ["TERM", "KILL"])
def test_make_interrupted_run_resumes(project, signal):
    project.write_frames("a", "slow", "z")
    (project.state_directory / "hold").touch()
    project.run(
        "set -m; make NIGHTS=nights REFERENCES=ref.fits & "
        'until [ -e "$STATE/waiting" ]; do sleep 0.02; done; '
        f"kill -{signal} -- -$!; ! wait $!"
    )
    assert not (project.directory / "dia-out/candidates.csv").exists()
    (project.state_directory / "hold").unlink()
    project.pop_calls()
    project.run_make()
    assert project.pop_calls() == ["classify slow", "classify z", "subtract slow", "subtract z"]
    assert project.read_table() == format_expected_table("a", "slow", "z")
    assert not list(project.directory.glob("dia-out/**/*.part"))


@pytest.mark.parametrize("first_run", ["make NIGHTS=nights REFERENCES=ref.fits", "make -C dia-out"])
def test_make_concurrent_run_fails_without_changing_results(project, first_run):
    project.write_frames("a", "slow")
    project.write_files({"other/b.fits": "b"})
    (project.state_directory / "hold").touch()
    plan = "dia-batch plan -o dia-out --references ref.fits --nights"
    make = "make REFERENCES=ref.fits NIGHTS=other"
    second_runs = [make, f"{make} slurm", f"{plan} other", "make -C dia-out"]
    process = project.run(
        f"{plan} nights; {first_run} & "
        'until [ -e "$STATE/waiting" ]; do sleep 0.02; done; '
        + "".join(f'{line} > /dev/null; echo "status $?" >&2; ' for line in second_runs)
        + 'rm "$STATE/hold"; wait $!'
    )
    assert process.stderr.count("locked by another run") == process.stderr.count("status 2") == 4
    assert project.read_table() == format_expected_table("a", "slow")


def test_make_saved_differences_match_current_frames(project):
    def read_differences():
        paths = project.directory.glob("dia-out/pairs/*/difference.fits")
        return sorted(path.read_text().strip() for path in paths)

    project.write_frames("a", "b", "c", "d")
    project.run_make()
    project.run_make("KEEP=1")
    project.pop_calls()
    project.run_make()
    assert (project.pop_calls(), read_differences()) == ([], ["a", "b", "c", "d"])

    (project.directory / "nights/b.fits").unlink()
    project.write_files({"nights/c.fits": "changed", "nights/d.fits": "bad", "nights/e.fits": "e"})
    project.run_make("--dry-run")
    assert read_differences() == ["a", "b", "c", "d"]
    assert "deleted the results of 1 pairs" in project.run_make().stderr
    assert read_differences() == ["a", "changed"]
    assert not list(project.directory.glob("dia-out/pairs/b-*"))

    project.pop_calls()
    project.run_make("KEEP=1")
    assert project.pop_calls() == ["classify e", "subtract bad", "subtract e"]
    assert read_differences() == ["a", "changed", "e"]


def test_make_killed_stage_leaves_no_truncated_table(project):
    project.write_frames("a")
    (project.state_directory / "kill-detect").touch()
    project.run_make(status=2)
    assert not list(project.directory.glob("dia-out/**/*.csv"))


def test_make_special_characters_in_names_are_not_interpreted(project):
    names = [
        "-a b",
        "é;$(touch ran)",
        "`touch ran`'\"",
        "#%:*=\\",
        "$(shell touch ran)",
        "x\ny",
        "\udcff",
    ]
    directory = "o u$t'%# $(shell touch ran)"
    project.write_files({f"{directory}/in/{name}.fits": f"f{n}" for n, name in enumerate(names)})
    project.write_files({f"{directory}/in/=cmd|bad.fits": "bad", f"{directory}/model": "odd"})
    quoted = shlex.quote(directory)
    project.run(
        f"make -j2 NIGHTS={quoted}/in REFERENCES=ref.fits OUT={quoted}/out MODEL={quoted}/model "
        "SUBTRACT='$(touch ran) `touch ran` ;'"
    )
    lines = (project.directory / directory / "out/candidates.csv").read_text().splitlines()
    assert (
        sorted(lines[1:])
        == format_expected_table(*(f"f{n}" for n in range(7)), model="odd").split()[1:]
    )
    with (project.directory / directory / "out/pairs.csv").open() as pairs_file:
        assert not any(cell[:1] in tuple("=+-@") for row in csv.reader(pairs_file) for cell in row)
    assert not list(project.directory.rglob("ran"))


def test_make_reads_spreadsheet_manifest(project):
    project.write_files({"m/a, b.fits": "a", "m/mask.fits": "0"})
    rows = ["\ufeffNote;New; REF ;new_mask;ref_gain", "x;missing.fits;../ref.fits;;", ";;;;"]
    rows += ["y;unpaired.fits;;;", *['z;"a, b.fits";../ref.fits;mask.fits;2.5'] * 2]
    project.write_files({"m/pairs.csv": "\r\n".join(rows)})
    project.run("make MANIFEST=m/pairs.csv")
    assert project.read_table() == format_expected_table("a")
    assert set(read_failures(project)) == {"missing.fits", "unpaired.fits"}
    arguments = (project.state_directory / "arguments").read_text().split("\0")
    assert arguments[:2] == [f"--new-mask={project.directory}/m/mask.fits", "--ref-gain=2.5"]
    project.pop_calls()
    project.write_files({"m/mask.fits": "a new mask"})
    project.run("make MANIFEST=m/pairs.csv")
    assert "subtract a" in project.pop_calls()


def test_make_matches_references_by_name_prefix(project):
    frames = ["1/m31-a.FIT", "1/m31_east.fits.fz", "1/m3_a.fits", "2/m3/07.fits", "2/m33.fits"]
    project.write_files({f"nights/{name}": "x" for name in [*frames, "1/.m3_b.fits", "1/m3.txt"]})
    project.write_files({f"nights/refs/{name}.fits": "r" for name in ("m3", "m31", "m31_east")})
    project.run("ln -s 2 nights/0-latest; ln -s .. nights/1/loop")
    project.run("make NIGHTS=nights REFERENCES=nights/refs")
    rows = list(csv.DictReader(project.read_table("pairs.csv").splitlines()))
    assert [row["new"].partition("/nights/")[2] for row in rows] == frames
    references = [row["ref"].rpartition("/")[2] for row in rows]
    assert references == ["m31.fits", "m31_east.fits", "m3.fits", "m3.fits", ""]
    assert "no reference" in read_failures(project)["m33.fits"]


def test_makefile_can_be_included(project):
    project.write_frames("a")
    makefile_text = (
        "DIRECTORY = nights\nNIGHTS = $(DIRECTORY)\nREFERENCES = ref.fits\ninclude dia.mk\n"
    )
    project.write_files(
        {"Makefile": makefile_text + "count: candidates\n\twc -l < $(OUT)/candidates.csv"}
    )
    assert "exists" in project.run("dia-batch makefile -o Makefile", status=2).stderr
    assert project.run("dia-batch makefile -o dia.mk; make -s count").stdout.split()[-1] == b"3"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "set either MANIFEST"),
        ("MANIFEST=ref.fits", "ref.fits"),
        ("NIGHTS=none REFERENCES=ref.fits", "none: no such directory"),
        ("NIGHTS=nights REFERENCES=ref.fits OUT=.", "would be replaced"),
        ("NIGHTS=nights REFERENCES=ref.fits MODEL=none", "none: no such file"),
    ],
)
def test_make_invalid_settings_print_cause(project, arguments, cause):
    project.write_frames("a")
    assert cause in project.run(f"make {arguments}", status=2).stderr.splitlines()[0]
    assert project.pop_calls() == []
