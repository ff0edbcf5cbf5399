import csv
import io
import sys

import numpy as np
import pytest
from detect.synthetic import make_candidates, make_difference, render_star

from dia_tools.core.columns.features import CONDITIONS, DERIVED, OPTIONAL, PORTABLE, SETS
from dia_tools.detect.measure import measure_candidates
from dia_tools.io.tables import write_table
from dia_tools.learn.features import add_features

TRAIN = "dia-train --threads 1 --folds 2 --trees 10 --features strong,weak,noise"


def save_table(path, table):
    with path.open("wb") as output_stream:
        write_table(output_stream, table)


def parse_rows(process):
    return list(csv.DictReader(io.StringIO(process.stdout.decode())))


def measure_test_sources(fwhm=3.0, unit=1.0, swap=False):
    """Return measurements of a variable star and a dipole whose geometry scales with `fwhm`."""
    shape, centers = (round(40 * fwhm),) * 2, np.array([10.0, 30.0]) * fwhm
    flux = 1e4 * fwhm
    new = render_star(shape, centers[0], centers[0], 2 * flux, fwhm) + render_star(
        shape, centers[1], centers[1], flux, fwhm
    )
    ref = render_star(shape, centers[0], centers[0], flux, fwhm) + render_star(
        shape, centers[1] + fwhm, centers[1], flux, fwhm
    )
    difference = make_difference(*((ref, new) if swap else (new, ref)), fwhm=fwhm, unit=unit)
    return measure_candidates(difference, make_candidates(difference, centers, centers))


@pytest.fixture(scope="module")
def directory(tmp_path_factory, dataset, shell_in):
    directory = tmp_path_factory.mktemp("learn")
    table, labels, _ = dataset
    label_texts = np.where(labels, "Real", "bogus").astype(object)
    label_texts[:30] = ""
    save_table(directory / "dataset.csv", table.with_columns({"label": label_texts}))
    truth = table.select(["image_id", "x", "y"]).take(labels)
    save_table(directory / "a.csv", truth.take(slice(50)))
    save_table(directory / "b.csv", truth.take(slice(50, None)))
    line = (
        f"{TRAIN} dataset.csv --truth a.csv --truth b.csv -o m.npz --write-importances i.csv 2> log"
    )
    shell_in(line, directory, forked=True)
    return directory


def test_add_features_is_invariant_to_flux_unit():
    baseline, scaled = (
        add_features(measure_test_sources()),
        add_features(measure_test_sources(unit=1e-15)),
    )
    for name in SETS["portable"]:
        np.testing.assert_allclose(scaled[name], baseline[name], atol=0.01, err_msg=name)


@pytest.mark.parametrize("change", [{"fwhm": 6.0}, {"swap": True}])
def test_add_features_is_invariant_to_seeing_and_sign(change):
    baseline, other = (
        add_features(measure_test_sources()),
        add_features(measure_test_sources(**change)),
    )
    for name in ("snr", "bright_flux", "faint_flux", "change", "dipole_balance", "local_flux"):
        np.testing.assert_allclose(
            other[f"f_{name}"], baseline[f"f_{name}"], atol=0.15, err_msg=name
        )


def test_features_command_appends_columns_and_preserves_others(shell, tmp_path):
    table = measure_test_sources().with_columns({"note": np.array(["007", "a,b"], object)})
    save_table(tmp_path / "c.csv", table)
    rows = parse_rows(shell("cat c.csv c.csv | dia-features | dia-features", forked=True))
    assert list(rows[0]) == [
        *table.columns,
        *(column.name for column in (*DERIVED, *PORTABLE, *CONDITIONS, *OPTIONAL)),
    ]
    assert [row["note"] for row in rows] == ["007", "a,b"] * 2
    assert all(rows[0][name] for name in SETS["portable"])
    header = shell("head -1 c.csv | dia-features | dia-classify", forked=True).stdout
    assert header.endswith(b",is_real\n")


def test_classify_command_accepts_table_without_optional_features(shell, tmp_path):
    table = add_features(measure_test_sources())
    zeros = {column.name: np.zeros(len(table)) for column in OPTIONAL}
    save_table(tmp_path / "zeros.csv", table.with_columns(zeros))
    save_table(tmp_path / "absent.csv", table.select([n for n in table.columns if n not in zeros]))
    expected, actual = (
        [row["p_real"] for row in parse_rows(shell(f"dia-classify {name}.csv"))]
        for name in ("zeros", "absent")
    )
    assert actual == expected and all(expected)


def test_train_command_reports_folds_and_importances(directory, dataset):
    report = (directory / "log").read_text()
    assert f"{dataset[1].sum()} real and {(~dataset[1]).sum()} bogus" in report
    assert "2 folds, split by frame" in report
    assert (directory / "i.csv").read_text().splitlines()[1].startswith("strong,")


def test_classify_command_imports_neither_sklearn_nor_scipy(directory, dataset, shell_in):
    code = "from dia_tools.cli.classify import main; main()"
    process = shell_in(
        f"{sys.executable} -X importtime -c '{code}' dataset.csv --model m.npz", directory
    )
    assert "sklearn" not in process.stderr
    assert "scipy" not in process.stderr
    p_real = np.array([float(row["p_real"]) for row in parse_rows(process)])
    assert np.mean((p_real > 0.5) == dataset[1]) > 0.9
    accepted = shell_in(
        "dia-classify dataset.csv --model m.npz --threshold 0.5 --only-real", directory
    )
    assert len(parse_rows(accepted)) == np.sum(p_real > 0.5)


def test_train_command_output_is_independent_of_thread_count(directory, dataset, shell_in):
    line = f"{TRAIN} --algorithm svm --label-column label dataset.csv"
    serial, parallel = shell_in(line, directory), shell_in(f"{line} --threads 2", directory)
    assert serial.stdout == parallel.stdout
    assert f"{dataset[1][30:].sum()} real" in serial.stderr


def test_train_command_single_real_object_fails(dataset, shell, tmp_path):
    table, labels, _ = dataset
    columns = {"x": np.where(labels, -50, table["x"]), "label": 1.0 * labels}
    save_table(tmp_path / "c.csv", table.with_columns(columns))
    message = shell(f"{TRAIN} c.csv --label-column label -o m.npz", status=3).stderr
    assert f"(1 real, {np.sum(~labels)} bogus)" in message


@pytest.mark.parametrize(
    ("line", "status", "expected_text"),
    [
        ("dia-features dataset.csv", 1, "dia-detect"),
        ("dia-classify dataset.csv", 1, "dia-features"),
        ("dia-classify dataset.csv --model dataset.csv", 1, "not a model"),
        ("dia-classify dataset.csv --model <(head -c 900 m.npz)", 1, "damaged"),
        ("dia-classify dataset.csv --model absent.npz", 1, "absent.npz"),
        ("dia-train dataset.csv", 2, "--truth"),
        ("dia-train dataset.csv --truth a.csv", 1, "dia-features"),
        (f"{TRAIN} dataset.csv --label-column image_id", 1, "invalid label"),
        (f"{TRAIN} dataset.csv --label-column absent", 1, "absent"),
        (f"grep -v Real dataset.csv | {TRAIN} --label-column label", 3, "0 real"),
    ],
)
def test_commands_invalid_input_prints_one_line_and_writes_no_file(
    directory, shell_in, line, status, expected_text
):
    message = shell_in(f"{line} -o out", directory, status, forked=True).stderr
    assert expected_text in message
    assert message.count("\n") == 1
    assert not (directory / "out").exists()
