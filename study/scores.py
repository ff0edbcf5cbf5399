"""The study's scores: dia-score's counts, overall and in the groups of Figures 5 and 8."""

import numpy as np

from dia_tools.core.table import Table
from dia_tools.score.counts import LEADING_COLUMNS, compute_scores
from dia_tools.score.listing import list_outcomes
from dia_tools.score.outcomes import find_outcomes

CONFIGURATION = ("new_seeing", "exposure_time", "aperture")
_BREAKDOWNS = {
    "configurations": CONFIGURATION,
    "fields": ("star_slope", "star_density"),
    "scales": ("plate_scale",),
}
_CLASSIFIER_COLUMNS = (*LEADING_COLUMNS, "tn", "recall_detectable", "recall_low", "recall_high")


def compute_score_tables(candidates: Table, truth: Table, note: str) -> dict[str, Table]:
    """Return the score tables by name.

    A non-empty `note` is the reason why training failed; the classifier's columns are then empty.
    """
    outcomes = find_outcomes(candidates, truth)
    tables = {}
    if "aperture" in truth:
        for name, columns in _BREAKDOWNS.items():
            tables[name] = compute_scores(
                outcomes, {column: outcomes.get_candidate_values(column) for column in columns}
            )
        contrast = outcomes.get_truth_values("mag") - outcomes.get_truth_values("host_mag")
        # Bins have unit width; rounding in the files can put a value just outside the range.
        bin_centers = {
            "transient_minus_host_mag": np.floor(contrast).clip(-4, 0) + 0.5,
            "half_light_radii": np.floor(outcomes.get_truth_values("host_distance")).clip(0, 4)
            + 0.5,
        }
        tables["hosts"] = compute_scores(outcomes, bin_centers, outcomes.source >= 0)
    else:
        unknown = np.full(len(outcomes.run), np.nan)
        tables["configurations"] = compute_scores(outcomes, dict.fromkeys(CONFIGURATION, unknown))
    tables["scores"] = compute_scores(outcomes)
    return {name: _add_note(table, note) for name, table in tables.items()}


def list_figure_outcomes(candidates: Table, truth: Table) -> Table:
    """Return the columns of `dia-score --list` that Figures 2 to 4 use."""
    columns = ("outcome", "snr", "flux", "mag", "true_flux", "true_mag", "snr_ideal")
    return list_outcomes(find_outcomes(candidates, truth), {}).select(columns)


def make_empty_importances() -> Table:
    return Table(
        {"feature": np.empty(0, object), "importance": np.empty(0), "selected": np.empty(0)}
    )


def _add_note(table: Table, note: str) -> Table:
    blank = dict.fromkeys(_CLASSIFIER_COLUMNS if note else (), np.full(len(table), np.nan))
    return table.with_columns({**blank, "note": np.full(len(table), note, object)})
