import csv
import io

import numpy as np
import pytest

from dia_tools.core.errors import InputError
from dia_tools.core.table import Table
from dia_tools.score import counts
from dia_tools.score.matching import match_truth
from dia_tools.score.outcomes import find_outcomes

TRUTH = """image_id,x,y,flux,mag,snr_ideal,seeing
a,10,10,500,18.2,50,2
a,20,20,-80,20.2,8,2
a,30,30,60,20.4,6,2
a,40,40,10,22.4,1,2
b,10,10,100,20.1,10,10
"""
# Accepted and rejected injections, a duplicate, the wrong sign, and a rejected artifact.
CANDIDATES = """image_id,id,x,y,filter,flux,snr,mag,method,p_real,is_real
a,1,10.2,10,r,490,49,18.2,zackay,0.99,1
a,2,20,21,r,-70,-7,20.3,zackay,0.30,0
a,3,12,10,r,60,6,20.4,zackay,0.80,1
a,4,30,30,r,-55,-5.5,20.6,zackay,0.60,1
a,5,90,90,r,50,5,20.7,zackay,0.10,0
"""


@pytest.fixture
def run_score(shell, tmp_path):
    (tmp_path / "truth.csv").write_text(TRUTH)

    def run_command(options="", candidates=CANDIDATES):
        process = shell(f"dia-score --truth truth.csv {options}", stdin=candidates.encode())
        return list(csv.DictReader(io.StringIO(process.stdout.decode())))

    return run_command


def join_cells(rows, names):
    return [" ".join(row[name] for name in names.split()) for row in rows]


def make_table(**columns):
    return Table(
        {
            name: np.array(values, object if isinstance(values[0], str) else float)
            for name, values in columns.items()
        }
    )


def test_score_counts_detection_and_classification(run_score):
    rows = run_score()
    assert list(rows[0])[:6] == ["tp", "fp", "fn", "precision", "recall", "f1"]
    assert join_cells(rows, "injected missed recovered artifacts tp fp fn tn") == [
        "5 3 2 3 1 2 4 1"
    ]
    assert join_cells(rows, "precision recall f1") == ["0.3333 0.2000 0.2500"]
    assert join_cells(rows, "tpr fnr fpr f1_unclassified") == ["0.4000 0.6000 0.6000 0.4000"]
    assert join_cells(rows, "detectable recall_detectable f1_ceiling") == ["4 0.2500 0.8889"]


@pytest.mark.parametrize(
    ("truth_options", "duplicate_count"),
    [
        ("--truth truth.csv --truth truth.csv", 5),
        ("--truth <(cat truth.csv truth.csv truth.csv)", 10),
        ("--truth <(head -4 truth.csv) --truth <(sed '2d; s/,20,20/,20.0,20.0/' truth.csv)", 2),
    ],
)
def test_score_duplicate_truth_rows_count_once(run_score, shell, truth_options, duplicate_count):
    process = shell(f"dia-score {truth_options}", stdin=CANDIDATES.encode(), forked=True)
    rows = list(csv.DictReader(io.StringIO(process.stdout.decode())))
    assert join_cells(rows, "injected tp fp fn recall") == ["5 1 2 4 0.2000"]
    assert f"ignored {duplicate_count} duplicate rows" in process.stderr


def test_match_truth_duplicate_source_matches_one_candidate():
    candidates = make_table(x=[0, 1], y=[0, 0])
    assert match_truth(candidates, make_table(x=[0, 0], y=[0, 0])).tolist() == [0, -1]
    assert match_truth(candidates, make_table(x=[0, 0], y=[0, 0], flux=[5, 9])).tolist() == [0, 1]


def test_score_by_column_inherits_values_within_frame(run_score):
    assert join_cells(run_score("--by seeing,Filter"), "seeing Filter tp fp fn") == [
        "2 r 1 2 3",
        "10 r 0 0 1",
    ]


def test_score_duplicate_candidates_require_distinguishing_column(run_score, shell):
    lines = CANDIDATES.split()
    duplicated = [lines[0] + ",classifier"] + [
        f"{line},{classifier}" for classifier in ("rf", "knn") for line in lines[1:]
    ]
    rows = run_score("--by classifier", "\n".join(duplicated))
    assert join_cells(rows, "classifier tp fp fn") == ["knn 1 2 4", "rf 1 2 4"]
    failed = shell("dia-score --truth truth.csv", stdin="\n".join(duplicated).encode(), status=1)
    assert "appear twice" in failed.stderr


def test_score_completeness_counts_per_bin(run_score):
    rows = run_score("--completeness mag")
    assert join_cells(rows, "bin_low bin_high injected recovered artifacts") == [
        *("18 18.5 1 1 0", "20 20.5 3 1 1", "20.5 21 0 0 2", "22 22.5 1 0 0")
    ]
    rows = run_score("--completeness snr --bins 7,20,inf")
    assert join_cells(rows, "bin_low bin_high injected tp") == ["7 20 2 0", "20  1 1"]


def test_score_sweep_counts_per_cut(run_score):
    rows = {row["cut"]: row for row in run_score("--sweep")}
    assert join_cells([rows[cut] for cut in ("0", "0.3", "0.31", "0.9", "1")], "tp fp") == [
        *("2 3", "2 2", "1 2", "1 0", "0 0")
    ]


def test_score_list_writes_one_row_per_outcome(run_score):
    assert join_cells(run_score("--list --min-snr 7"), "image_id x outcome true_flux") == [
        *("a 10.000 tp 500", "a 20.000 rejected -80", "b 10.000 missed 100"),
        *("a 12.000 fp ", "a 30.000 fp ", "a 90.000 tn "),
    ]


def test_score_without_candidates_counts_all_missed(run_score):
    assert join_cells(run_score("", CANDIDATES.split()[0]), "tp fp fn precision f1") == [
        "0 0 5  0.0000"
    ]


@pytest.mark.parametrize(
    ("options", "candidates", "status", "cause"),
    [
        ("", "", 1, "standard input"),
        ("", "ra,dec\n1,2\n", 1, "no column 'x'"),
        ("", "x,y\n1,\n", 1, "'y' is empty"),
        ("", "image_id,x,y\nc,1,2\n", 1, "truth.csv describes a, but standard input comes from c"),
        ("--bins 3,1 --completeness snr", "", 2, "increasing"),
        ("--truth -", "", 2, "standard input"),
    ],
)
def test_score_invalid_input_prints_cause(
    run_score, shell, tmp_path, options, candidates, status, cause
):
    line = f"dia-score --truth truth.csv -o out.csv {options}"
    message = shell(line, stdin=candidates.encode(), status=status).stderr
    assert cause in message and message.count("\n") == 1
    assert not (tmp_path / "out.csv").exists()


def test_match_truth_is_one_to_one_per_difference():
    truth = make_table(x=[0, 2.5], y=[0, 0])
    candidates = make_table(x=[1, 0.5, -1, 0, 5.6], y=[0] * 5, method=["z", "z", "z", "b", "b"])
    assert match_truth(candidates, truth).tolist() == [1, 0, -1, 0, -1]


def test_match_truth_requires_equal_frame_and_sign():
    truth = make_table(image_id=["a", "b"], x=[0, 0], y=[0, 0], flux=[-5, 5])
    candidates = make_table(
        image_id=list("aabbc"), x=[0, 2, 0, 2, 0], y=[0] * 5, sign=[1, -1, 1, -1, 1]
    )
    assert match_truth(candidates, truth).tolist() == [-1, 0, 1, -1, -1]


def test_find_outcomes_counts_every_frame_for_each_method():
    truth = make_table(image_id=["a", "b"], x=[0, 0], y=[0, 0])
    candidates = make_table(image_id=list("aba"), x=[0, 0, 0], y=[0, 0, 0], method=list("zzh"))
    outcomes = find_outcomes(candidates, truth)
    scores = counts.compute_scores(outcomes, {"method": outcomes.get_candidate_values("method")})
    assert (scores["method"].tolist(), scores["fn"].tolist()) == (["h", "z"], [1, 0])
    with pytest.raises(InputError, match="has a column 'color'"):
        outcomes.get_candidate_values("color")


@pytest.mark.parametrize("rows", [0, 1])
def test_find_outcomes_accepts_position_only_tables(rows):
    positions = make_table(x=[0, 9], y=[0, 9])
    scores = counts.compute_scores(find_outcomes(positions.take(slice(rows)), positions))
    assert (scores["tp"][0], scores["fn"][0]) == (rows, 2 - rows)
    scores = counts.compute_scores(find_outcomes(positions, positions.take(slice(rows))))
    assert (scores["tp"][0], scores["fp"][0]) == (rows, 2 - rows)


def test_compute_scores_recall_interval_matches_wilson():
    from scipy.optimize import brentq

    truth = make_table(x=np.arange(10) * 10, y=np.zeros(10))
    scores = counts.compute_scores(find_outcomes(truth.take(slice(8)), truth))
    low = brentq(lambda p: (0.8 - p) ** 2 - p * (1 - p) / 10, 0, 0.8)
    assert scores["recall_low"][0] == pytest.approx(low)
