"""dia-features."""

import click

from dia_tools.cli.command import INPUT, command, output_option


@command(
    "dia-features",
    examples="""
    # Between detection and classification
    dia-detect diff.fits | dia-features | dia-classify > candidates.csv
    # One table from a night's detections, ready for dia-train
    dia-features night/*.csv -o features.csv
    """,
)
@click.argument("tables", nargs=-1, type=INPUT, metavar="[CSV]...")
@output_option
def main(tables: tuple[str, ...], output: str) -> None:
    """Append classifier features to dia-detect's candidates.

    The f_* columns are ratios that are independent of the flux unit, the seeing and the candidate's
    sign, so a model trained on one telescope applies to another. The columns that Sánchez et al.
    (2019) derive from SExtractor's measurements and five per-pair log_* columns are also appended.
    Other columns are copied. Memory use is independent of the row count.
    """
    from dia_tools.io.streams import open_output
    from dia_tools.io.tables import read_chunks, write_chunks
    from dia_tools.learn.features import add_features

    with open_output(output) as output_stream:
        write_chunks(output_stream, map(add_features, read_chunks(tables)))
