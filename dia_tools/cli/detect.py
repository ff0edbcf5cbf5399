import click

from dia_tools.cli.command import INPUT, command, output_option


@command(
    "dia-detect",
    examples="""
    # Candidates at 5 sigma:
    dia-subtract ref.fits new.fits | dia-detect > candidates.csv
    # The paper's plain pixel threshold on S_corr:
    dia-detect diff.fits --route pixels --threshold 3.5
    """,
)
@click.argument("difference", metavar="[DIFF]", type=INPUT, default="-")
@output_option
@click.option(
    "--threshold",
    type=click.FloatRange(2, 1e6),
    default=5.0,
    show_default=True,
    metavar="SIGMA",
    help="Minimum significance of a candidate.",
)
@click.option(
    "--route",
    type=click.Choice(["score", "difference", "sep", "pixels"]),
    default="score",
    show_default=True,
    help="score: peaks of SCORE. The others are the paper's: extraction on the difference, "
    "extraction on SCORE, and a plain threshold on SCORE's pixels.",
)
def main(difference: str, output: str, threshold: float, route: str) -> None:
    """Find the sources that brightened or faded in a difference, and measure them.

    Writes one CSV row for each candidate, most significant first: its position, time, total PSF
    flux and error, then the measurements that dia-features needs. With no candidate, the table is
    a header alone.
    """
    from dia_tools.detect import detect
    from dia_tools.io.bundles import read_difference
    from dia_tools.io.streams import open_output
    from dia_tools.io.tables import write_table

    if difference == "-":  # loads while the previous stage of the pipe runs
        import astropy.wcs  # noqa: F401

    with open_output(output) as stream:
        write_table(stream, detect(read_difference(difference), threshold, route))
