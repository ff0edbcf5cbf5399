"""Training and held-out scoring of the four classifiers (section 4.3 of the paper)."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from dia_tools.cli.command import command
from dia_tools.core.arrays import Array
from dia_tools.core.columns.features import SETS
from dia_tools.core.errors import DataError
from dia_tools.core.table import Table
from dia_tools.io.tables import get_numbers, read_table
from dia_tools.learn.model import classify
from dia_tools.learn.training import Settings, fit_model
from dia_tools.score.matching import match_truth
from study.files import list_task_directories, prepend_columns, read_settings, write_tables
from study.plan import EXPERIMENT_COUNT
from study.routes import COLUMNS, MEASUREMENT_COLUMNS, ROUTES
from study.scores import compute_score_tables, list_figure_outcomes, make_empty_importances
from study.status import select_used

# The paper's classifiers use its feature set; boosted trees use the default of dia-train.
FEATURES = {"knn": "paper", "rf": "paper", "svm": "paper", "gbdt": "portable"}
TRAINING_FRACTION = 0.2

type Split = tuple[Array, Array]  # training mask and test mask over the candidates


def run_pooled_trial(dataset: str, route: str) -> dict[str, Table]:
    """Return the scores of `route` on `dataset` under two-fold cross-validation by group."""
    directories = select_used(list_task_directories("epochs" if dataset == "real" else "pairs"))
    if not directories:
        raise DataError(f"every {dataset} pair was discarded; pairs.csv lists the causes")
    candidates, truth = _read_tables(directories, route)
    group = candidates["group"].astype(int)
    is_even = group % 2 == 0
    tables = _run_trial(candidates, truth, truth, [(is_even, ~is_even), (~is_even, is_even)])
    tables = {
        "outcomes": list_figure_outcomes(candidates.select(MEASUREMENT_COLUMNS), truth),
        **tables,
    }
    return {
        name: prepend_columns(table, dataset=dataset, method=route)
        for name, table in tables.items()
    }


def run_experiment(number: int) -> dict[str, Table]:
    """Return the scores of experiment `number`, trained on a fifth of its pairs."""
    paths = list_task_directories("pairs")
    directories = select_used([p for p in paths if int(p.name) % EXPERIMENT_COUNT == number])
    if len(directories) < 2:
        raise DataError(f"experiment {number} has {len(directories)} usable pairs; increase PAIRS")
    train_count = math.ceil(TRAINING_FRACTION * len(directories))
    test_truth = read_table([directory / "truth.csv" for directory in directories[train_count:]])
    parts = defaultdict(list)
    for route in ROUTES:
        candidates, truth = _read_tables(directories, route)
        train_mask = candidates["group"] < train_count
        # There are too few pairs for grouped folds, so features are selected by row, as published.
        candidates = candidates.select(COLUMNS)
        tables = _run_trial(candidates, truth, test_truth, [(train_mask, ~train_mask)])
        for name in ("importances", "configurations", "scores"):
            parts[name].append(prepend_columns(tables[name], dataset="simulated", method=route))
    return {name: Table.concatenate(group) for name, group in parts.items()}


def _read_tables(directories: Sequence[Path], route: str) -> tuple[Table, Table]:
    """Return the candidates, with a `group` column (pair or sky strip), and the truth."""
    parts = []
    for number, directory in enumerate(directories):
        table = read_table(directory / f"{route}.csv")
        group = get_numbers(table, "strip") if "strip" in table else np.full(len(table), number)
        parts.append(table.select(COLUMNS).with_columns({"group": group}))
    truth = read_table([directory / "truth.csv" for directory in directories])
    return Table.concatenate(parts), truth


def _run_trial(
    candidates: Table, truth: Table, test_truth: Table, splits: Sequence[Split]
) -> dict[str, Table]:
    labels = match_truth(candidates, truth) >= 0
    is_tested = np.any([test for _, test in splits], axis=0)
    parts = defaultdict(
        list, importances=[prepend_columns(make_empty_importances(), classifier="")]
    )
    for classifier in ("none", *FEATURES):
        is_real, note = np.ones(len(candidates)), ""
        if classifier != "none":
            try:
                is_real, importances = _train_and_classify(candidates, labels, splits, classifier)
                parts["importances"].append(prepend_columns(importances, classifier=classifier))
            except DataError as error:
                note = str(error)
        classified = candidates.select(MEASUREMENT_COLUMNS).with_columns({"is_real": is_real})
        for name, table in compute_score_tables(
            classified.take(is_tested), test_truth, note
        ).items():
            parts[name].append(prepend_columns(table, classifier=classifier))
    return {name: Table.concatenate(group) for name, group in parts.items()}


def _train_and_classify(
    candidates: Table, labels: Array, splits: Sequence[Split], classifier: str
) -> tuple[Array, Table]:
    """Return the predicted class of each candidate, and the importances of the last model."""
    if not all(train_mask.any() for train_mask, _ in splits):
        raise DataError("a training fold has no candidates; add pairs or frames")
    training_settings = read_settings("training")
    features = SETS[FEATURES[classifier]]
    trees = training_settings["trees"] if classifier == "rf" else None
    settings = Settings(classifier, features, group_by="group", trees=trees)
    is_real = np.zeros(len(candidates))
    for train_mask, test_mask in splits:
        shuffled = np.random.default_rng(0).permutation(np.flatnonzero(train_mask))
        rows = np.sort(shuffled[: training_settings["rows"]])
        model, importances = fit_model(candidates.take(rows), labels[rows], settings)
        is_real[test_mask] = classify(candidates.take(test_mask), model)["is_real"]
    return is_real, importances.select(list(make_empty_importances().columns))


@command("study", examples="python -m study.trials simulated-Z")
@click.argument("name")
def main(name: str) -> None:
    """Run the trial simulated-ROUTE, real-ROUTE or experiment-NUMBER."""
    kind, _, argument = name.partition("-")
    is_experiment = kind == "experiment"
    tables = run_experiment(int(argument)) if is_experiment else run_pooled_trial(kind, argument)
    write_tables(Path("trials", name), tables)


if __name__ == "__main__":
    main()
