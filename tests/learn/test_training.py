import io
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from dia_tools.core.errors import DataError, InputError
from dia_tools.core.table import Table
from dia_tools.core.threads import THREADS
from dia_tools.group.objects import identify_objects
from dia_tools.learn import files as model_files
from dia_tools.learn.folds import split_folds, split_objects
from dia_tools.learn.model import build_feature_matrix, classify
from dia_tools.learn.training import Settings, fit_model, train

ALGORITHMS = ["knn", "rf", "svm", "gbdt"]


@pytest.fixture(scope="module", autouse=True)
def single_process():
    token = THREADS.set(1)
    yield
    THREADS.reset(token)


@pytest.fixture(scope="module")
def training_results(dataset, single_process):
    table, labels, names = dataset
    return {
        algorithm: train(table, labels, Settings(algorithm, names, folds=3, trees=20))
        for algorithm in ALGORITHMS
    }


def serialize_model(model):
    model_files.write_model(output_stream := io.BytesIO(), model)
    return output_stream.getvalue()


def deserialize_model(content, directory):
    (directory / "m.npz").write_bytes(content)
    return model_files.read_model(directory / "m.npz")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_read_model_predictions_match_estimator(training_results, dataset, tmp_path, algorithm):
    result = training_results[algorithm]
    model = deserialize_model(serialize_model(result.model), tmp_path)
    rng = np.random.default_rng(1)
    rows = Table(
        {n: np.append(dataset[0][n], rng.permutation(dataset[0][n]) * 1.1) for n in dataset[2]}
    )
    matrix = model.scaling.standardize_matrix(build_feature_matrix(rows, model.features))
    if algorithm in ("knn", "rf"):
        expected = result.estimator.predict_proba(matrix.astype(float))[:, 1]
        np.testing.assert_allclose(model.predict(rows), expected, atol=1e-12)
    else:
        expected = result.estimator.decision_function(matrix.astype(float))
        np.testing.assert_allclose(model.predictor.compute_scores(matrix), expected, atol=1e-12)
    if algorithm != "gbdt":
        predictions = classify(rows, model)["is_real"]
        np.testing.assert_array_equal(predictions, result.estimator.predict(matrix.astype(float)))
    assert model.id == result.model.id
    assert len(model.predict(rows.take(slice(0)))) == 0


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_train_selects_informative_features(training_results, dataset, algorithm):
    result = training_results[algorithm]
    assert result.importances["feature"][0] in ("strong", "duplicate")
    assert not {"constant", "empty"} & set(result.model.features)
    # The Bayes error rate for classes separated by 3σ is 7%.
    assert np.mean((result.held_out > 0.5) != dataset[1]) < 0.1
    assert sum(result.folds[cell].sum() for cell in ("tp", "fp", "fn", "tn")) == len(dataset[1])


@pytest.mark.parametrize("algorithm", ["knn", "svm"])
def test_fit_model_predictions_match_train(training_results, dataset, algorithm):
    model, _ = fit_model(*dataset[:2], Settings(algorithm, dataset[2]))
    predictions = [
        classify(dataset[0], variant)["is_real"]
        for variant in (model, training_results[algorithm].model)
    ]
    np.testing.assert_array_equal(*predictions)


def test_classify_all_features_missing_returns_nan(training_results, dataset):
    row = classify(
        Table({name: np.array([np.nan]) for name in dataset[2]}), training_results["rf"].model
    )
    assert np.isnan(row["p_real"][0])
    assert row["is_real"][0] == 0


def test_train_separable_classes_uses_minimum_threshold(dataset):
    table = Table({"gap": dataset[0]["noise"] + 20.0 * dataset[1]})
    assert train(table, dataset[1], Settings("gbdt", ["gap"], 2, trees=20)).model.threshold == 0.5


def test_train_adds_prior_log_odds_unless_labels_contradict_prior(
    training_results, dataset, tmp_path
):
    table, labels, _ = dataset
    prior, settings = (
        training_results["gbdt"].model,
        Settings("gbdt", ["weak", "uniform"], 2, trees=5),
    )
    without_prior = train(table, labels, settings).model
    with_prior = deserialize_model(
        serialize_model(train(table, labels, replace(settings, prior=prior)).model), tmp_path
    )
    total, *parts = (
        model.predictor.compute_scores(
            model.scaling.standardize_matrix(build_feature_matrix(table, model.features))
        )
        for model in (with_prior, without_prior, prior)
    )
    np.testing.assert_allclose(total, sum(parts), atol=1e-12)
    assert "prior" not in train(table, ~labels, replace(settings, prior=prior)).model.summary


def test_random_forest_drops_correlated_and_uninformative_features(training_results):
    assert set(training_results["rf"].model.features) in ({"strong", "weak"}, {"duplicate", "weak"})


def test_train_random_labels_gives_chance_accuracy():
    rng = np.random.default_rng(2)
    table = Table({f"n{index}": rng.normal(size=200) for index in range(60)})
    labels = rng.random(200) < 0.5
    result = train(table, labels, Settings("knn", list(table.columns), folds=3))
    assert abs(np.mean((result.held_out > 0.5) == labels) - 0.5) < 3 * 0.5 / np.sqrt(200)
    assert result.grouping == "row"


def test_split_folds_assigns_each_group_to_one_fold(dataset):
    frames = np.arange(len(dataset[1])) % 6
    folds, grouped = split_folds(dataset[1], frames, 10, 0)
    assert grouped
    assert len(folds) == 6
    assert all(not set(frames[train]) & set(frames[test]) for train, test in folds)
    assert not split_folds(dataset[1], dataset[1], 5, 0)[1]


@pytest.mark.parametrize(("frame_count", "grouping"), [(1, "object"), (6, "frame and object")])
def test_split_objects_never_divides_an_object(frame_count, grouping):
    objects = np.concatenate([np.tile(np.arange(20), 6), np.arange(20, 140)])
    frames = np.arange(240) // 20 % frame_count
    folds, _, actual_grouping = split_objects(objects % 2 == 0, frames, objects, 3, 0)
    assert (actual_grouping, len(folds)) == (grouping, 3)
    for training_rows, test_rows in folds:
        assert not set(objects[training_rows]) & set(objects[test_rows])
        if frame_count > 1:  # single detections stay with their frame
            first, second = (rows[rows >= 120] for rows in (training_rows, test_rows))
            assert not set(frames[first]) & set(frames[second])


@pytest.mark.parametrize("identifier", ["sky", "pixels", "object_id"])
def test_train_repeated_objects_with_random_labels_gives_chance_accuracy(identifier):
    rng = np.random.default_rng(3)
    object_count, frame_count = 100, 8
    objects = np.tile(np.arange(object_count), frame_count)
    frames = np.repeat(np.arange(frame_count), object_count)
    labels = objects % 2 == 0
    jitter = rng.normal(0, 0.2, len(objects))
    dithered = {"x": 20.0 * objects + jitter + 7 * frames, "y": 9.0 * frames}
    identifiers = {
        # Separate dia-group runs number the same object differently in each frame.
        "sky": {"ra": (20 * objects + jitter) / 3600, "dec": 0 * jitter, **dithered}
        | {"object_id": (objects + frames) % object_count},
        "pixels": {"x": 20 * objects + jitter, "y": 0 * jitter},
        "object_id": {"object_id": objects, **dithered},
    }
    table = Table({"image_id": frames, "f": rng.permutation(object_count)[objects] + jitter / 100})
    settings = Settings("knn", ["f"])
    assert train(table, labels, settings).folds["f1"].min() == 1  # the leak, without objects
    object_ids = identify_objects(Table(identifiers[identifier]))
    result = train(table.with_columns({"object_id": object_ids}), labels, settings)
    accuracy = np.mean((result.held_out > 0.5) == labels)
    assert abs(accuracy - 0.5) < 3 * 0.5 / np.sqrt(object_count)


def test_boosted_trees_are_calibrated_and_meet_false_alarm_rate(dataset):
    table, labels, names = dataset
    result = train(table, labels, Settings("gbdt", names, 3, false_alarm=0.05, trees=20))
    assert result.folds["fp"].sum() == int(0.05 * (np.sum(~labels) - 1))
    for rows in (result.held_out < 0.5, result.held_out >= 0.5):
        p_real = result.held_out[rows]
        assert abs(labels[rows].sum() - p_real.sum()) < 3 * np.sqrt(np.sum(p_real * (1 - p_real)))


@pytest.mark.parametrize(
    ("rows", "algorithm", "expected_text"),
    [("real", "knn", "0 bogus"), (slice(15), "svm", "10 of each"), (slice(70), "rf", "100 rows")],
)
def test_train_too_few_rows_raises_data_error(dataset, rows, algorithm, expected_text):
    table, labels, names = dataset
    rows = labels if rows == "real" else rows
    with pytest.raises(DataError, match=expected_text):
        train(table.take(rows), labels[rows], Settings(algorithm, names))


def test_read_model_corrupted_file_never_returns_different_model(training_results, tmp_path):
    model = training_results["svm"].model
    content = serialize_model(model)
    for offset in range(1, len(content), 7):
        changed = content[:offset] + bytes([content[offset] ^ 0x15]) + content[offset + 1 :]
        with pytest.raises(InputError, match="damaged"):
            deserialize_model(content[:offset], tmp_path)
        try:
            assert deserialize_model(changed, tmp_path).id == model.id  # unused zip field
        except InputError as error:
            assert "m.npz" in str(error)


def test_read_model_rejects_newer_oversized_and_cyclic_models(
    training_results, tmp_path, monkeypatch
):
    with zipfile.ZipFile(newer := io.BytesIO(), "w") as archive:
        archive.writestr("description.json", json.dumps({"format": 2}))
    with pytest.raises(InputError, match="newer"):
        deserialize_model(newer.getvalue(), tmp_path)

    model = training_results["gbdt"].model
    cyclic = replace(model.predictor, children=np.zeros_like(model.predictor.children))
    with pytest.raises(InputError, match="damaged"):
        deserialize_model(serialize_model(replace(model, predictor=cyclic)), tmp_path)

    content = serialize_model(model)
    monkeypatch.setattr(model_files, "MAX_BYTES", len(content))
    with pytest.raises(InputError, match="limit"):
        deserialize_model(content, tmp_path)
