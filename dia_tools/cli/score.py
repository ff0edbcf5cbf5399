"""dia-score."""

from itertools import pairwise

import click

from dia_tools.cli.command import INPUT, command, output_option, split_names
from dia_tools.core.columns import scores
from dia_tools.core.errors import UsageError
from dia_tools.score import MATCH_RADIUS


@command(
    "dia-score",
    examples="""
    # Precision, recall and F1 of one run
    dia-score candidates.csv --truth truth.csv
    # Many frames, one row for each method
    dia-score */candidates.csv --truth <(cat */truth.csv) --by method
    # Completeness against magnitude
    dia-score candidates.csv --truth truth.csv --completeness mag
    # Precision and recall at every cut on p_real
    dia-score candidates.csv --truth truth.csv --sweep
    # Bright sources that were missed or rejected
    dia-score candidates.csv --truth truth.csv --list --min-snr 10 | grep -E 'missed|rejected'
    """,
)
@click.argument("tables", nargs=-1, type=INPUT, metavar="[CSV]...")
@click.option(
    "--truth",
    "truth_paths",
    type=INPUT,
    multiple=True,
    required=True,
    metavar="CSV",
    help="The true sources: x, y and optionally image_id, flux, mag, snr_ideal. May be repeated.",
)
@click.option(
    "--by",
    multiple=True,
    metavar="COLUMN,...",
    help="One row for each value of these columns of either table. May be repeated.",
)
@click.option(
    "--completeness",
    metavar="COLUMN",
    help="One row for each bin of mag, snr, flux or another numeric truth column.",
)
@click.option("--bins", metavar="EDGE,...", help="The bin edges for --completeness.")
@click.option(
    "--sweep",
    is_flag=True,
    help="One row for each cut on p_real, or on the absolute snr if there is no p_real.",
)
@click.option("--list", "as_list", is_flag=True, help="One row for each injection and artifact.")
@click.option(
    "--min-snr",
    type=click.FloatRange(min=0),
    metavar="S",
    help="Exclude injections whose snr_ideal is below S, whether detected or not.",
)
@click.option(
    "--radius",
    type=click.FloatRange(0, 1000, min_open=True),
    default=MATCH_RADIUS,
    show_default=True,
    metavar="PIXELS",
    help="Maximum distance between a candidate and its true source.",
)
@output_option
def main(
    tables: tuple[str, ...],
    truth_paths: tuple[str, ...],
    by: tuple[str, ...],
    completeness: str | None,
    bins: str | None,
    sweep: bool,
    as_list: bool,
    min_snr: float | None,
    radius: float,
    output: str,
) -> None:
    """Compute precision, recall and F1 of candidates against a truth table.

    Each injected source is counted as missed or recovered at detection, and as tp or fn after
    classification; each artifact as fp or tn. Matches are one to one and require equal signs.
    Candidates with is_real 0 are rejected. Frames without candidates contribute missed sources.
    """
    names = split_names(",".join(by))
    edges = _parse_bin_edges(bins) if bins else []
    if edges and not completeness:
        raise UsageError("--bins requires --completeness COLUMN")
    if as_list and sweep:
        raise UsageError("--list and --sweep are mutually exclusive")
    for name in {column.name for column in scores.COLUMNS}.intersection(names):
        raise UsageError(f"--by {name}: conflicts with an output column; rename the input column")

    from dia_tools.io.streams import open_output
    from dia_tools.io.tables import get_numbers, read_columns, read_table, write_table
    from dia_tools.score import counts
    from dia_tools.score.listing import MEASURED_COLUMNS, list_outcomes
    from dia_tools.score.matching import RUN_COLUMNS, find_unique_sources
    from dia_tools.score.outcomes import find_outcomes

    required_columns = [*RUN_COLUMNS, "x", "y", "sign", "is_real", *MEASURED_COLUMNS, *names]
    required_columns += [completeness] if completeness else []
    candidates, truth = read_columns(tables, required_columns), read_table(truth_paths)
    if completeness and completeness != "snr":
        truth = truth.with_columns({completeness: get_numbers(truth, completeness)})
    outcomes = find_outcomes(candidates, truth, radius, names)
    keys = {name: outcomes.get_candidate_values(name) for name in names}
    if completeness:
        keys |= counts.assign_bins(outcomes, completeness, edges)
    include_mask = counts.select_outcomes(outcomes, min_snr, keys.get("bin_low"))
    if as_list:
        result = list_outcomes(outcomes, keys).take(include_mask)
    else:
        cut_column = "p_real" if "p_real" in candidates else "snr"
        result = counts.compute_scores(outcomes, keys, include_mask, cut_column if sweep else None)
    with open_output(output) as output_stream:
        write_table(output_stream, result)
    if duplicate_count := len(truth) - len(find_unique_sources(truth)):
        click.echo(f"dia-score: {truth.name}: ignored {duplicate_count} duplicate rows", err=True)


def _parse_bin_edges(text: str) -> list[float]:
    try:
        edges = [float(edge) for edge in text.split(",")]
    except ValueError:
        edges = []
    if len(edges) < 2 or not all(low < high for low, high in pairwise(edges)):
        raise UsageError(f"--bins {text}: expected two or more increasing numbers, as in 3,5,7,10")
    return edges
