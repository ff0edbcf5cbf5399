"""The per-outcome table of `dia-score --list`."""

from collections.abc import Mapping

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.table import Table
from dia_tools.score.matching import RUN_COLUMNS
from dia_tools.score.outcomes import Outcomes

MEASURED_COLUMNS = ("id", "flux", "flux_err", "snr", "mag", "p_real")
_TRUTH_COLUMNS = {"flux": "true_flux", "mag": "true_mag", "snr_ideal": "snr_ideal"}


def list_outcomes(outcomes: Outcomes, keys: Mapping[str, Array]) -> Table:
    """Return one row per injection, at its true position, and one per artifact."""
    injected, accepted = outcomes.source >= 0, outcomes.get_accepted_mask()
    conditions = [outcomes.candidate < 0, injected & accepted, injected, accepted]
    labels = np.select(conditions, ["missed", "tp", "rejected", "fp"], "tn")
    names = [name for name in RUN_COLUMNS if name in outcomes.runs]
    columns = {name: outcomes.get_candidate_values(name) for name in (*names, "x", "y")}
    columns["outcome"] = labels.astype(object)
    for name in MEASURED_COLUMNS:
        if name in outcomes.candidates:
            columns[name] = outcomes.get_measured(name)
    for name, output_name in _TRUTH_COLUMNS.items():
        if name in outcomes.truth:
            columns[output_name] = outcomes.get_truth_values(name)
    return Table({**keys, **columns})
