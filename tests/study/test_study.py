import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from dia_tools.core.errors import DataError
from dia_tools.core.table import Table
from dia_tools.io.simulations import save_frame, save_table
from dia_tools.simulate import GRID_SIZE, Config, simulate_epochs, simulate_pair
from dia_tools.subtract import METHODS
from study import trials
from study.files import prepend_columns, write_tables
from study.plan import find_epochs, sample_grid_indices
from study.real import STRIP_COUNT, run_epoch
from study.routes import COLUMNS, ROUTES
from study.simulated import run_pair
from study.status import make_status_table

SMALL = Config(size=160, stars=40, transients=8, faintest_star=18).remove_misalignment()


def test_sample_grid_indices_is_balanced_nested_and_distinct():
    assert sorted(sample_grid_indices(GRID_SIZE)) == list(range(GRID_SIZE))
    assert sample_grid_indices(540)[:30] == sample_grid_indices(30)
    assert set(Counter(index % 27 for index in sample_grid_indices(540)).values()) == {20}


def test_study_writes_scores_and_figures_and_resumes(run_study, read_rows, tmp_path):
    output_directory, variables = tmp_path / "a study; $x 'é'", "-j2 PAIRS=1 SIZE=200"
    run_study(output_directory, variables, forked=True)
    scores = read_rows(output_directory / "scores.csv")
    assert [(row["method"], row["classifier"]) for row in scores] == [
        (route, name) for route in ROUTES for name in ("none", "knn", "rf", "svm", "gbdt")
    ]
    truth = read_rows(output_directory / f"pairs/{sample_grid_indices(1)[0]}/truth.csv")
    bright = sum(float(row["snr_ideal"]) > 10 for row in truth)
    for row in scores:
        assert int(row["injected"]) == len(truth) and int(row["recovered"]) >= bright > 0
        # One pair cannot be split into training and test sets, so classifier scores are empty.
        assert (row["f1"] == "") == (row["note"] != "") == (row["classifier"] != "none")
    assert {path.name[7] for path in output_directory.glob("figures/figure-*.png")} == set(
        "2345678"
    )
    assert not list(output_directory.rglob("*.fits"))

    mtimes = {path: path.stat().st_mtime_ns for path in output_directory.rglob("*")}
    run_study(output_directory, variables, forked=True)
    assert mtimes == {path: path.stat().st_mtime_ns for path in output_directory.rglob("*")}

    # A new interpreter must find the study's modules from the output directory.
    expected = read_rows(output_directory / "pairs.csv")
    (output_directory / "pairs.csv").unlink()
    run_study(output_directory, variables)
    assert read_rows(output_directory / "pairs.csv") == expected


def test_study_rejects_directory_with_unrelated_tables(run_study, tmp_path):
    (tmp_path / "scores.csv").write_text("existing")
    assert "set OUT to another directory" in run_study(tmp_path, "PAIRS=1", status=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]


@pytest.mark.parametrize(
    ("overrides", "status"),
    [
        ({"new_sky": 10}, "saturated"),
        ({"stars": 300, "brightest_star": 9, "faintest_star": 11}, "saturated"),
        ({"stars": 1}, "useless"),
    ],
)
def test_run_pair_discards_saturated_and_uncalibrated_pairs(overrides, status):
    tables = run_pair(replace(SMALL, **overrides))
    assert list(tables) == ["status"] and tables["status"]["status"][0] == status


def test_run_pair_failed_method_keeps_truth(monkeypatch):
    def raise_data_error(pair):
        raise DataError("no kernel")

    monkeypatch.setitem(METHODS, "bramich", raise_data_error)
    tables = run_pair(SMALL)
    assert [route for route in ROUTES if not len(tables[route])] == ["B"]
    assert len(tables["truth"]) == 8 and tables["status"]["cause"][0] == "bramich: no kernel"
    # The fitted zero point differs from the simulator's, by the error of the PSF's wings.
    assert 0 < abs(tables["status"]["zero_point_error"][0]) < 0.1


@pytest.fixture
def training_calls(tmp_path, monkeypatch):
    """Write ten pairs separable by elongation; return a log of (image ids, row count) per fit."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trials, "ROUTES", ["Z"])
    monkeypatch.setattr(trials, "FEATURES", {"knn": "paper"})
    indices, is_real = range(0, 270, 27), np.arange(40) < 15
    Path("settings").mkdir()
    Path("settings/pairs").write_text(" ".join(map(str, indices)))
    Path("settings/training.json").write_text(json.dumps({"trees": 5, "rows": 100}))
    for index in indices:
        positions = {"id": np.arange(40.0), "x": 10.0 * np.arange(40), "y": np.zeros(40)}
        candidates = dict.fromkeys(COLUMNS, np.ones(40)) | positions | {"elongation": 2.0 - is_real}
        truth = Table({"x": np.append(positions["x"][is_real], -50), "y": np.zeros(16)})
        tables = {"Z": Table(candidates), "truth": truth}
        tables = {
            name: prepend_columns(table, image_id=f"frame{index}") for name, table in tables.items()
        }
        write_tables(Path("pairs", str(index)), {**tables, "status": make_status_table("used")})

    trained, fit = [], trials.fit_model

    def record_fit(candidates, *arguments):
        trained.append((set(candidates["image_id"]), len(candidates)))
        return fit(candidates, *arguments)

    monkeypatch.setattr(trials, "fit_model", record_fit)
    return trained


def get_counts(scores):
    return np.column_stack([scores["tp"], scores["fp"], scores["fn"]]).tolist()


def test_run_pooled_trial_scores_all_pairs_in_two_folds(training_calls):
    assert get_counts(trials.run_pooled_trial("simulated", "Z")["scores"]) == [
        [150, 250, 10],
        [150, 0, 10],
    ]
    (first, rows), (second, _) = training_calls
    assert len(first) == len(second) == 5 and not first & second and rows == 100


def test_run_pooled_trial_has_no_training_leakage(training_calls):
    # With elongation inverted in one fold, only data leakage could give a true positive.
    for path in [Path(f"pairs/{index}/Z.csv") for index in range(0, 270, 54)]:
        table = trials.read_table(path)
        write_tables(
            path.parent, {"Z": table.with_columns({"elongation": 3 - table["elongation"]})}
        )
    assert get_counts(trials.run_pooled_trial("simulated", "Z")["scores"])[1] == [0, 250, 160]


def test_run_experiment_trains_on_a_fifth_of_pairs(training_calls):
    assert get_counts(trials.run_experiment(0)["scores"]) == [[120, 200, 8], [120, 0, 8]]
    assert training_calls == [({"frame0", "frame27"}, 80)]


def test_run_epoch_stacks_calibrates_and_pairs_within_field(tmp_path):
    static = replace(SMALL, size=240, transients=0)
    nights = list(simulate_epochs(static, 3))
    frames = {
        "a/1": nights[0].new,
        "a/2": nights[1].new,
        "b/elsewhere": simulate_pair(replace(static, seed=1, ra=10, stars=8, galaxies=0)).new,
        "c/1": nights[2].new,
    }
    for name, frame in frames.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        save_frame(tmp_path / f"{name}.fits", frame)
    stars = nights[0].stars
    save_table(
        tmp_path / "stars.csv", stars.select(["ra", "dec"]).with_columns({"mag": stars["mag"] + 3})
    )
    epochs = [list(map(str, files)) for files in find_epochs(tmp_path, stack=True)]
    assert [len(files) for files in epochs] == [2, 1, 1]

    tables = run_epoch(epochs, 0, 1, str(tmp_path / "stars.csv"))
    truth, candidates = tables["truth"], tables["A"]
    assert 12 <= len(truth) <= 15 and tables["status"]["cause"][0] == ""
    zero_point = truth["mag"] + 2.5 * np.log10(truth["flux"])
    assert np.allclose(zero_point, nights[0].new.meta.zero_point + 3, rtol=0, atol=0.1)
    matched = trials.match_truth(candidates, truth)
    bright = np.flatnonzero(truth["snr_ideal"] > 10)
    assert len(bright) > 3 and set(bright) <= set(matched)
    assert np.array_equal(
        candidates["strip"], np.floor(candidates["x"] * STRIP_COUNT / 240).clip(0)
    )
    with pytest.raises(DataError, match="no other frame aligns"):
        run_epoch(epochs[:2], 1, 1, "")
