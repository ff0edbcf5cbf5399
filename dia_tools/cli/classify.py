"""dia-classify."""

import click

from dia_tools.cli.command import INPUT, command, output_option


@command(
    "dia-classify",
    examples="""
    # With the bundled model, which needs no training
    dia-detect diff.fits | dia-features | dia-classify > candidates.csv
    # With a custom model, writing only the real candidates
    dia-classify features.csv --model mine.npz --only-real
    """,
)
@click.argument("tables", nargs=-1, type=INPUT, metavar="[CSV]...")
@click.option(
    "--model",
    "model_path",
    type=INPUT,
    metavar="MODEL",
    help="A model from dia-train. Default: the bundled model, trained on simulations.",
)
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1),
    metavar="P",
    help="Set is_real to 1 if p_real exceeds P. Default: the model's threshold.",
)
@click.option("--only-real", is_flag=True, help="Omit the rows whose is_real is 0.")
@output_option
def main(
    tables: tuple[str, ...],
    model_path: str | None,
    threshold: float | None,
    only_real: bool,
    output: str,
) -> None:
    """Classify candidates as real sources or artifacts.

    Reads the output of dia-features and appends model_id, p_real and is_real (1 or 0). Other
    columns are copied. Memory use is independent of the row count.
    """
    from dia_tools.core.table import Table
    from dia_tools.io.streams import open_output
    from dia_tools.io.tables import get_numbers, read_chunks, write_chunks
    from dia_tools.learn.files import read_model
    from dia_tools.learn.model import classify, require_features

    model = read_model(model_path)

    def classify_chunk(chunk: Table) -> Table:
        require_features(chunk, model.features)
        names = [name for name in model.features if name in chunk]
        features = Table({name: get_numbers(chunk, name) for name in names}, chunk.name)
        predictions = classify(features, model, threshold).select(("model_id", "p_real", "is_real"))
        classified = chunk.with_columns(predictions.columns)
        return classified.take(predictions["is_real"] > 0) if only_real else classified

    with open_output(output) as output_stream:
        write_chunks(output_stream, map(classify_chunk, read_chunks(tables)))
