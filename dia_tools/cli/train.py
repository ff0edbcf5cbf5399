"""dia-train."""

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from dia_tools.cli.command import (
    INPUT,
    OUTPUT,
    command,
    format_history_line,
    output_option,
    split_names,
)
from dia_tools.cli.progress import show_progress
from dia_tools.core.errors import InputError, UsageError
from dia_tools.score import MATCH_RADIUS

if TYPE_CHECKING:
    from dia_tools.core.arrays import Array
    from dia_tools.core.table import Table


@command(
    "dia-train",
    examples="""
    # From frames with injected sources
    dia-train features.csv --truth truth.csv -o mine.npz
    # The paper's random forest on the paper's features
    dia-train features.csv --truth truth.csv --algorithm rf --features paper -o forest.npz
    # From a label column, at a false positive rate of 0.001
    dia-train vetted.csv --label-column label --false-alarm 0.001 -o mine.npz
    """,
)
@click.argument("tables", nargs=-1, type=INPUT, metavar="[CSV]...")
@click.option(
    "--truth",
    "truth_paths",
    type=INPUT,
    multiple=True,
    metavar="CSV",
    help=f"True sources: a candidate within {MATCH_RADIUS:g} px of one is real, any other bogus. "
    "May be repeated.",
)
@click.option(
    "--label-column",
    metavar="NAME",
    help="Take labels from this column: 1 or 0, real or bogus. Empty cells are skipped.",
)
@click.option(
    "--algorithm",
    type=click.Choice(["knn", "rf", "svm", "gbdt"]),
    default="gbdt",
    show_default=True,
    help="The paper's nearest neighbours, random forest or linear SVM; or boosted trees.",
)
@click.option(
    "--features",
    default="portable",
    show_default=True,
    metavar="NAMES",
    help="Comma-separated input features. 'portable' expands to the f_* columns, "
    "'paper' to SExtractor's measurements and the frame statistics.",
)
@click.option(
    "--false-alarm",
    type=click.FloatRange(0, 1, max_open=True),
    metavar="RATE",
    help="Set the threshold to accept this fraction of the held-out bogus rows. Default: 0.01 for "
    "gbdt, with a threshold of at least 0.5; otherwise the estimator's decision boundary.",
)
@click.option(
    "--from-scratch",
    is_flag=True,
    help="Do not use a prior. By default, gbdt on the portable features adds the log-odds of the "
    "bundled model, which rejects artifact types that a small training set lacks.",
)
@click.option(
    "--folds", type=click.IntRange(2, 100), default=5, metavar="K", help="Fold count. Default: 5."
)
@click.option(
    "--group-by",
    metavar="NAME",
    help="Keep rows that share this column in one fold, unless that would divide an object. "
    "Default: image_id.",
)
@click.option(
    "--trees",
    type=click.IntRange(1, 10_000),
    metavar="N",
    help="Tree count. Default: 800 for rf, 300 for gbdt.",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    default=0,
    metavar="S",
    help="Random seed. Default: 0.",
)
@click.option(
    "--write-importances", type=OUTPUT, metavar="CSV", help="Write every feature's importance."
)
@click.option(
    "--write-folds", type=OUTPUT, metavar="CSV", help="Write each fold's confusion matrix."
)
@output_option
def main(
    tables: tuple[str, ...],
    truth_paths: tuple[str, ...],
    label_column: str | None,
    algorithm: str,
    features: str,
    false_alarm: float | None,
    from_scratch: bool,
    folds: int,
    group_by: str | None,
    trees: int | None,
    seed: int,
    write_importances: str | None,
    write_folds: str | None,
    output: str,
) -> None:
    """Train a real-bogus model for dia-classify.

    Reads the output of dia-features. Scales and selects features inside each fold of a stratified
    cross-validation grouped by frame and object, then trains on all rows. Prints each fold's
    confusion matrix and the selected features to standard error. The model file contains arrays and
    no pickles.
    """
    if bool(truth_paths) == bool(label_column):
        raise UsageError("exactly one of --truth and --label-column is required")
    from dia_tools.core.columns.features import SETS
    from dia_tools.io.streams import open_output
    from dia_tools.learn.files import read_model, write_model

    terms = split_names(features)
    names = list(dict.fromkeys(name for term in terms for name in SETS.get(term, [term])))
    if not names or label_column in names:
        raise UsageError("--features must name at least one column and exclude --label-column")

    with ExitStack() as outputs:
        output_stream = outputs.enter_context(open_output(output, binary=True))
        table_streams = [
            path and outputs.enter_context(open_output(path))
            for path in (write_importances, write_folds)
        ]
        uses_prior = (
            algorithm == "gbdt" and not from_scratch and set(SETS["portable"]) <= set(names)
        )
        prior = read_model() if uses_prior else None
        required_features = [*names, *(prior.features if prior else ())]
        candidates, labels = _read_labeled_rows(
            tables, required_features, truth_paths, label_column, group_by
        )

        from dia_tools.io.tables import write_table
        from dia_tools.learn.summary import format_training_summary
        from dia_tools.learn.training import Settings, train

        settings = Settings(algorithm, names, folds, _GROUP_COLUMN, false_alarm, trees, seed)
        settings = replace(settings, prior=prior, bogus_is_presumed=bool(truth_paths))
        result = train(
            candidates, labels, settings, lambda fits, n: show_progress(fits, "Training", n)
        )
        summary = {**result.model.summary, "command": format_history_line()}
        write_model(output_stream, replace(result.model, summary=summary))
        for stream, table in zip(table_streams, (result.importances, result.folds), strict=True):
            if stream:
                write_table(stream, table)
    click.echo(format_training_summary(result), err=True)


_GROUP_COLUMN = " group"  # cannot collide: column names read from files have no leading space


def _read_labeled_rows(
    tables: tuple[str, ...],
    features: list[str],
    truth_paths: tuple[str, ...],
    label_column: str | None,
    group_by: str | None,
) -> tuple[Table, Array]:
    """Return the `features`, group and object of the labeled rows of `tables`, and their labels."""
    import numpy as np

    from dia_tools.core.table import Table
    from dia_tools.group.objects import identify_objects
    from dia_tools.io.tables import get_numbers, get_texts, read_table
    from dia_tools.learn.labels import parse_labels
    from dia_tools.learn.model import require_features
    from dia_tools.score.matching import match_truth

    table = read_table(tables)
    require_features(table, features)
    columns = {name: get_numbers(table, name) for name in features if name in table}
    columns["object_id"] = identify_objects(table)
    if group_by or "image_id" in table:
        columns[_GROUP_COLUMN] = get_texts(table, group_by or "image_id")
    if label_column:
        labels = parse_labels(
            get_texts(table, label_column), f"{table.name}, column '{label_column}'"
        )
    else:
        truth = read_table(truth_paths)
        if "image_id" in table and "image_id" not in truth and len(set(table["image_id"])) > 1:
            raise InputError(f"{truth.name}: an image_id column is required for multiple frames")
        labels = 1.0 * (match_truth(table, truth) >= 0)
    is_labeled = np.isfinite(labels)
    return Table(columns, table.name).take(is_labeled), labels[is_labeled] > 0
