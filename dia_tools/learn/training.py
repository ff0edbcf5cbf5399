"""Training with cross-validation. Scaling and selection use only a fold's training rows."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sklearn
from joblib import Parallel, delayed
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from dia_tools.core.arrays import Array
from dia_tools.core.columns.features import SETS
from dia_tools.core.errors import DataError
from dia_tools.core.table import Table
from dia_tools.core.threads import THREADS
from dia_tools.learn.algorithms import ALGORITHMS, FitResult, TrainingSample
from dia_tools.learn.folds import split_objects
from dia_tools.learn.model import Model, Scaling, build_feature_matrix, compute_probability
from dia_tools.learn.prior import add_prior, compute_prior_scores, find_likely_variables

MIN_PER_CLASS = 10
MIN_FOREST_ROWS = 100  # with fewer rows, the 20-row leaf minimum prevents splits in a fold
MIN_VARIANCE = 0.1  # applied after standardization, so it removes only constant features
DEFAULT_FALSE_ALARM = 0.01  # false positive rate for gbdt
_LOG_ODDS_ALGORITHMS = ("svm", "gbdt")  # the others return vote fractions


@dataclass(frozen=True)
class Settings:
    algorithm: str = "gbdt"
    features: Sequence[str] = SETS["portable"]
    folds: int = 5
    group_by: str = "image_id"
    false_alarm: float | None = None  # target false positive rate; None selects the default
    trees: int | None = None
    seed: int = 0
    prior: Model | None = None  # boosted trees whose log-odds are added to a gbdt model's
    bogus_is_presumed: bool = False  # bogus labels are unvetted and may include variable stars


@dataclass(frozen=True)
class TrainingResult:
    model: Model
    estimator: Any  # scikit-learn's, fitted to standardized features; excludes the prior
    held_out: Array  # out-of-fold p_real per row
    folds: Table  # fold, tp, fp, fn, tn, precision, recall, f1, features
    importances: Table  # feature, importance, selected, folds_selected; most important first
    grouping: str  # of the folds: "frame and object", "object" or "row"


def train(
    candidates: Table,
    labels: Array,
    settings: Settings = Settings(),  # noqa: B008 (frozen)
    progress: Callable[[Iterable[Any], int], Iterable[Any]] = lambda fits, count: fits,
) -> TrainingResult:
    """Train and cross-validate a classifier on `candidates`; `labels` is true for real sources.

    Rows with equal `object_id`, which dia-group appends, are assigned to the same fold.
    `progress(fits, count)` may wrap the iterator of fits in a progress bar.
    """
    matrix, labels, frames = _extract_training_data(candidates, labels, settings)
    objects = np.unique(candidates.get("object_id"), return_inverse=True, equal_nan=False)[1]
    folds, groups, grouping = split_objects(labels, frames, objects, settings.folds, settings.seed)

    prior = settings.prior if settings.algorithm == "gbdt" else None
    prior_scores = compute_prior_scores(prior, candidates, labels) if prior else None
    training_mask = np.ones(len(labels), bool)
    if prior and prior_scores is not None and settings.bogus_is_presumed:
        training_mask = ~find_likely_variables(prior, prior_scores, labels, MIN_PER_CLASS)

    subsets = [rows[training_mask[rows]] for rows, _ in folds] + [np.flatnonzero(training_mask)]
    jobs = (
        delayed(_fit_algorithm)(matrix[rows], labels[rows], groups[rows], settings)
        for rows in subsets
    )
    # Processes, not threads: liblinear has one random generator per process.
    pool = Parallel(min(THREADS.get(), len(subsets)), return_as="generator", max_nbytes=None)
    *fold_results, (scaling, final_fit) = progress(pool(jobs), len(subsets))

    scores = np.empty(len(labels))
    for (_, test), (fold_scaling, fold_fit) in zip(folds, fold_results, strict=True):
        scores[test] = fold_fit.predictor.compute_scores(
            fold_scaling.standardize_matrix(matrix[test][:, fold_fit.columns])
        )
    scores += 0 if prior_scores is None else prior_scores
    calibration = (
        _fit_calibration(scores[training_mask], labels[training_mask])
        if settings.algorithm in _LOG_ODDS_ALGORITHMS
        else None
    )
    held_out = compute_probability(scores, calibration)
    threshold = _select_threshold(held_out[~labels & training_mask], calibration, settings)

    fits = [fold_fit for _, fold_fit in fold_results]
    confusion = _tabulate_confusion(held_out > threshold, labels, [test for _, test in folds], fits)
    importances = _tabulate_importances(settings.features, final_fit, fits)
    summary = {
        "real": int(labels.sum()),
        "bogus": int((~labels).sum()),
        "set_aside": int((~training_mask).sum()),
        "groups": int(frames.max() + 1),
        "grouped": grouping != "row",
        "scikit-learn": sklearn.__version__,
        "folds": {name: values.tolist() for name, values in confusion.columns.items()},
        "importances": {name: values.tolist() for name, values in importances.columns.items()},
    }
    features = tuple(settings.features[column] for column in final_fit.columns)
    model = Model(
        settings.algorithm, features, scaling, final_fit.predictor, calibration, threshold, summary
    )
    if prior and prior_scores is not None:
        model = add_prior(model, prior)
    return TrainingResult(model, final_fit.estimator, held_out, confusion, importances, grouping)


def fit_model(candidates: Table, labels: Array, settings: Settings) -> tuple[Model, Table]:
    """Return a model and its importances, without cross-validation or calibration of p_real.

    The model uses the estimator's own decision boundary. Callers evaluate it on a separate test
    set.
    """
    scaling, fitted = _fit_algorithm(
        *_extract_training_data(candidates, labels, settings), settings
    )
    features = tuple(settings.features[column] for column in fitted.columns)
    calibration = (1.0, 0.0) if settings.algorithm in _LOG_ODDS_ALGORITHMS else None
    model = Model(settings.algorithm, features, scaling, fitted.predictor, calibration, 0.5)
    return model, _tabulate_importances(settings.features, fitted, [fitted])


def compute_threshold(bogus: Array, false_alarm: float) -> float:
    """Return the lowest threshold exceeded by at most the fraction `false_alarm` of `bogus`."""
    return float(np.quantile(bogus, 1 - false_alarm, method="higher"))


def _extract_training_data(
    candidates: Table, labels: Array, settings: Settings
) -> tuple[Array, Array, Array]:
    labels = np.asarray(labels, bool)
    matrix = build_feature_matrix(candidates, settings.features)
    _check_class_counts(candidates.name, labels, settings.algorithm)
    names = candidates[settings.group_by] if settings.group_by in candidates else labels * 0
    groups = np.unique(names.astype(str), return_inverse=True)[1]
    return matrix, labels, groups


def _check_class_counts(name: str, labels: Array, algorithm: str) -> None:
    real, bogus = int(labels.sum()), int((~labels).sum())
    counts = f"{name}: {real} real and {bogus} bogus candidates"
    if min(real, bogus) < MIN_PER_CLASS:
        advice = "add frames, or lower dia-detect's --threshold"
        if real == 0:
            advice = "check that the labels belong to these frames"
        raise DataError(f"{counts}; training requires {MIN_PER_CLASS} of each: {advice}")
    if algorithm == "rf" and len(labels) < MIN_FOREST_ROWS:
        raise DataError(f"{counts}; rf requires {MIN_FOREST_ROWS} rows: add frames, or use gbdt")


def _fit_algorithm(
    matrix: Array, labels: Array, groups: Array, settings: Settings
) -> tuple[Scaling, FitResult]:
    scaling = Scaling.fit(matrix)
    scaled = scaling.standardize_matrix(matrix)
    varying = np.flatnonzero(scaled.var(axis=0) > MIN_VARIANCE)
    if not len(varying):
        raise DataError("cannot train: every feature is constant or empty")
    sample = TrainingSample(scaled[:, varying], labels, groups)
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the dual SVM, at the paper's 1e-5
        fitted = ALGORITHMS[settings.algorithm](sample, settings.trees, settings.seed)
    importance = np.zeros(matrix.shape[1])
    importance[varying] = fitted.importance
    columns = varying[fitted.columns]
    return scaling.select_columns(columns), replace(fitted, columns=columns, importance=importance)


def _fit_calibration(scores: Array, labels: Array) -> tuple[float, float]:
    """Return the Platt scaling (slope, offset) of held-out `scores`, with a positive slope."""
    with threadpool_limits(1):
        fit = LogisticRegression().fit(scores[:, None], labels)
    return max(float(fit.coef_[0, 0]), 1e-6), float(fit.intercept_[0])


def _select_threshold(
    bogus: Array, calibration: tuple[float, float] | None, settings: Settings
) -> float:
    if settings.false_alarm is not None:
        return compute_threshold(bogus, settings.false_alarm)
    if settings.algorithm == "gbdt":
        # For well-separated classes the quantile is near 0 and would accept unseen artifact types.
        return max(compute_threshold(bogus, DEFAULT_FALSE_ALARM), 0.5)
    return 0.5 if calibration is None else float(compute_probability(np.zeros(1), calibration)[0])


def _tabulate_confusion(
    predicted: Array, labels: Array, test_indices: list[Array], fits: list[FitResult]
) -> Table:
    cells = [np.bincount(2 * labels[test] + predicted[test], minlength=4) for test in test_indices]
    tn, fp, fn, tp = np.transpose(cells)
    return Table(
        {
            "fold": np.arange(len(test_indices)) + 1,
            **{"tp": tp, "fp": fp, "fn": fn, "tn": tn},
            "precision": tp / np.maximum(tp + fp, 1),
            "recall": tp / np.maximum(tp + fn, 1),
            "f1": 2 * tp / np.maximum(2 * tp + fp + fn, 1),
            "features": np.array([len(fit.columns) for fit in fits]),
        }
    )


def _tabulate_importances(
    names: Sequence[str], final_fit: FitResult, fits: list[FitResult]
) -> Table:
    index = np.arange(len(names))
    columns = {
        "feature": np.array(names, object),
        "importance": (final_fit.importance / (final_fit.importance.sum() or 1)).round(5),
        "selected": np.isin(index, final_fit.columns).astype(int),
        "folds_selected": np.sum([np.isin(index, fit.columns) for fit in fits], axis=0),
    }
    return Table(columns).take(np.argsort(-final_fit.importance, kind="stable"))
