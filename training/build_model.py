"""Rebuild the bundled model from simulations: `make model`."""

import sys
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))

from dia_tools.core.columns.features import CONDITIONS, OPTIONAL, PORTABLE
from dia_tools.core.table import Table
from dia_tools.io.streams import open_output
from dia_tools.learn.files import BUNDLED, write_model
from dia_tools.learn.training import Settings, train
from training import examples

THRESHOLD = 0.8  # even odds where artifacts are four times as frequent as in training
DETECTION_THRESHOLD = 5
FEATURES = [column.name for column in (*PORTABLE, *CONDITIONS, *OPTIONAL)]
SETTINGS = Settings("gbdt", FEATURES, folds=3, trees=900)
TRAINING_SETS = (  # generator, seed, number of fields
    (examples.generate_training_examples, examples.TRAINING_STREAM, 420),
    (examples.generate_hard_examples, examples.HARD_STREAM, 150),
    (examples.generate_cutout_examples, examples.CUTOUT_STREAM, 170),
    (examples.generate_cloudy_examples, examples.CLOUDY_STREAM, 30),
    (examples.generate_frame_examples, examples.FRAME_STREAM, 130),
)


def build_model(table):
    """Return a model trained on the labeled `table`, with cross-validated counts by kind."""
    result = train(table, table["label"], SETTINGS)
    is_detected = np.abs(table["snr"]) >= DETECTION_THRESHOLD
    by_kind = {
        kind: {"rows": int(rows.sum()), "kept": int(np.sum(result.held_out[rows] > THRESHOLD))}
        for kind in sorted(set(table["kind"]))
        for rows in [is_detected & (table["kind"] == kind)]
    }
    # The per-fold counts refer to the threshold that is replaced here.
    summary = {name: value for name, value in result.model.summary.items() if name != "folds"}
    return replace(result.model, threshold=THRESHOLD, summary=summary | {"held_out": by_kind})


@click.command()
@click.option("--fraction", default=1.0, help="Simulate only this fraction of the fields.")
@click.option("-o", "--output", default=str(BUNDLED), help="Default: the bundled model's file.")
def main(fraction, output):
    tables = [
        examples.collect_examples(generate, stream, max(round(fraction * field_count), 1))
        for generate, stream, field_count in TRAINING_SETS
    ]
    model = build_model(Table.concatenate(tables))
    with open_output(output, binary=True) as output_stream:
        write_model(output_stream, model)
    summary = model.summary
    click.echo(f"{model.id}: {summary['real']} real and {summary['bogus']} bogus candidates")
    click.echo(f"Accepted in cross-validation, at S/N {DETECTION_THRESHOLD} or more:")
    for kind, count in summary["held_out"].items():
        click.echo(f"  {kind:16}{count['kept']:6d} of {count['rows']:6d}")


if __name__ == "__main__":
    main()
