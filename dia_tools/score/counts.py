"""Counts and rates of Sánchez et al. (2019), Figure 1 and Table 2."""

from collections.abc import Mapping, Sequence

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError
from dia_tools.core.table import Table
from dia_tools.score.grouping import group_rows, take_or_missing
from dia_tools.score.outcomes import Outcomes

DETECTABLE_SNR = 5.0
LEADING_COLUMNS = ("tp", "fp", "fn", "precision", "recall", "f1")
CUTS = {
    "p_real": np.arange(101) / 100,
    "snr": np.array([*np.arange(3, 10, 0.5), 10, 12, 15, 20, 30, 50, 100]),
}
SNR_EDGES = (0, 2, 3, 4, 5, 6, 7, 10, 15, 20, 50, 100, np.inf)


def compute_scores(
    outcomes: Outcomes,
    keys: Mapping[str, Array] | None = None,
    include_mask: Array | None = None,
    cut_column: str | None = None,
) -> Table:
    """Return one row of metrics per distinct combination of `keys`, which are per-outcome arrays.

    Only outcomes in `include_mask` are counted. With `cut_column`, a key of CUTS, each group has
    one row per cut, accepting the candidates whose absolute value is at least that cut.
    """
    rows = np.arange(len(outcomes.run)) if include_mask is None else np.flatnonzero(include_mask)
    labels = Table({name: values[rows] for name, values in (keys or {}).items()})
    if labels.columns:
        sort_keys = {name: _convert_numeric_text(labels[name]) for name in labels.columns}
        groups, first_rows = group_rows(Table(sort_keys), list(sort_keys))
    else:
        groups, first_rows = np.zeros(len(rows), int), np.zeros(1, int)
    injected, detected = outcomes.source[rows] >= 0, outcomes.candidate[rows] >= 0
    ideal_snr = get_ideal_snr(outcomes)[rows]

    def build_table(accepted: Array, **extra_columns: Array) -> Table:
        columns = _compute_metrics(groups, len(first_rows), injected, detected, accepted, ideal_snr)
        leading = {name: columns.pop(name) for name in LEADING_COLUMNS}
        return Table({**leading, **labels.take(first_rows).columns, **extra_columns, **columns})

    if cut_column is None:
        return build_table(outcomes.get_accepted_mask()[rows])
    outcomes.candidates.get_required(cut_column)
    value, cuts = np.abs(outcomes.get_measured(cut_column))[rows], CUTS[cut_column]
    swept = Table.concatenate(
        [build_table(value >= cut, cut=np.full(len(first_rows), cut)) for cut in cuts]
    )
    return swept.take(np.arange(len(swept)).reshape(len(cuts), -1).T.ravel())


def select_outcomes(outcomes: Outcomes, min_snr: float | None, bin_low: Array | None) -> Array:
    """Return a mask that excludes injections below `min_snr` and outcomes with NaN `bin_low`."""
    mask = np.ones(len(outcomes.run), bool) if bin_low is None else ~np.isnan(bin_low)
    if min_snr is not None:
        outcomes.truth.get_required("snr_ideal")
        mask &= ~(get_ideal_snr(outcomes) < min_snr)
    return mask


def get_ideal_snr(outcomes: Outcomes) -> Array:
    """Return |snr_ideal| per outcome; NaN for artifacts or if the truth lacks the column."""
    return np.abs(take_or_missing(outcomes.truth.get("snr_ideal"), outcomes.source))


def assign_bins(outcomes: Outcomes, name: str, edges: Sequence[float] = ()) -> dict[str, Array]:
    """Return `bin_low` and `bin_high` per outcome; NaN outside `edges`.

    Injections are binned by the truth column `name`, and artifacts by its measured counterpart.
    """
    name = "snr_ideal" if name == "snr" else name
    true_values = outcomes.truth[name]
    if true_values.dtype == object or (len(true_values) and np.isnan(true_values).all()):
        raise InputError(f"{outcomes.truth.name}: column '{name}' is not numeric; use snr or flux")
    values = outcomes.get_truth_values(name)
    measured_name = "snr" if name == "snr_ideal" else name
    if measured_name in outcomes.candidates and outcomes.candidates[measured_name].dtype != object:
        values = np.where(outcomes.source >= 0, values, outcomes.get_measured(measured_name))
    if name in ("snr_ideal", "flux"):
        values, true_values = np.abs(values), np.abs(true_values)
    finite_values = true_values[np.isfinite(true_values)]
    bounds = np.array(edges if len(edges) else _compute_default_edges(name, finite_values), float)
    index = np.digitize(values, bounds)
    padded = np.concatenate([[np.nan], bounds, [np.nan]])
    inside = (index > 0) & (index < len(bounds))
    return {
        "bin_low": np.where(inside, padded[index], np.nan),
        "bin_high": np.where(inside, padded[index + 1], np.nan),
    }


def _compute_default_edges(name: str, values: Array) -> Sequence[float] | Array:
    if name == "snr_ideal" or not len(values):
        return SNR_EDGES
    low, high = values.min(), values.max()
    if name == "flux" and values.any():
        low, high = np.log10([values[values > 0].min(), high])
        return 10 ** (np.arange(np.floor(4 * low), np.floor(4 * high) + 2) / 4)
    if name.endswith("mag") and high - low < 100:
        return np.arange(np.floor(2 * low), np.floor(2 * high) + 2) / 2
    return np.linspace(low, np.nextafter(high, np.inf), 11)


def _convert_numeric_text(values: Array) -> Array:
    """Return text `values` as floats if all are numeric, so that 2 sorts before 10."""
    if values.dtype != object:
        return values
    try:
        numbers = {text: float(text or "nan") for text in set(values)}
    except ValueError:
        return values
    if len(set(numbers.values())) < len(numbers):  # long identifiers that round to one float
        return values
    return np.array([numbers[text] for text in values])


def _compute_metrics(
    groups: Array,
    group_count: int,
    injected: Array,
    detected: Array,
    accepted: Array,
    ideal_snr: Array,
) -> dict[str, Array]:
    """Return the metrics per group. F1 = 2 TP / (2 TP + FP + FN); rates are per injection."""

    def count_per_group(mask: Array) -> Array:
        return np.bincount(groups[mask], minlength=group_count).astype(float)

    sources, artifacts = count_per_group(injected), count_per_group(~injected)
    recovered = count_per_group(injected & detected)
    tp, fp = count_per_group(injected & accepted), count_per_group(~injected & accepted)
    is_detectable = ideal_snr >= DETECTABLE_SNR
    detectable = np.where(
        count_per_group(np.isfinite(ideal_snr)) == sources, count_per_group(is_detectable), np.nan
    )
    with np.errstate(invalid="ignore", divide="ignore"):
        # The 1σ Wilson (1927) interval, whose width is nonzero at recall 0 and 1.
        center, half_width = tp + 0.5, np.sqrt(tp * (sources - tp) / sources + 0.25)
        return {
            "tp": tp,
            "fp": fp,
            "fn": sources - tp,
            "precision": tp / (tp + fp),
            "recall": tp / sources,
            "f1": 2 * tp / (tp + fp + sources),
            "tn": artifacts - fp,
            "injected": sources,
            "missed": sources - recovered,
            "recovered": recovered,
            "artifacts": artifacts,
            "tpr": recovered / sources,
            "fnr": (sources - recovered) / sources,
            "fpr": np.where(sources > 0, artifacts / sources, np.nan),
            "f1_unclassified": 2 * recovered / (recovered + artifacts + sources),
            "detectable": detectable,
            "recall_detectable": count_per_group(is_detectable & accepted) / detectable,
            "f1_ceiling": 2 * detectable / (detectable + sources),
            "recall_low": (center - half_width) / (sources + 1),
            "recall_high": (center + half_width) / (sources + 1),
        }
