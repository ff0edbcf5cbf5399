"""The outcome of each injected source and each candidate (Sánchez et al. 2019, Figure 1)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError
from dia_tools.core.table import Table
from dia_tools.score import MATCH_RADIUS
from dia_tools.score.grouping import find_common_values, group_rows, take_or_missing
from dia_tools.score.matching import RUN_COLUMNS, find_expected_sources, get_signs, match_truth

_CANDIDATE_KEY = (*RUN_COLUMNS, "id", "x", "y")


@dataclass(frozen=True)
class Outcomes:
    """One entry for each injection in each difference, then one for each artifact."""

    candidates: Table
    truth: Table
    candidate: Array  # row of `candidates`; -1 for a missed injection
    source: Array  # row of `truth`; -1 for an artifact
    run: Array  # row of `runs`
    runs: Table  # one row per difference, including those without candidates
    experiment: Array  # per run: index of its combination of method and variant columns

    def get_measured(self, name: str) -> Array:
        return take_or_missing(self.candidates[name], self.candidate)

    def get_truth_values(self, name: str) -> Array:
        return take_or_missing(self.truth[name], self.source)

    def get_accepted_mask(self) -> Array:
        """Return which entries were detected and, if is_real is present, classified as real."""
        if "is_real" not in self.candidates:
            return self.candidate >= 0
        return take_or_missing(self.candidates.get_required("is_real"), self.candidate) > 0

    def get_candidate_values(self, name: str) -> Array:
        """Return column `name` per entry, from the truth for injections and else the candidates.

        An entry without a value inherits the value common to its difference, or else to its
        experiment. Artifacts thus get the frame's seeing and missed sources its filter.
        """
        if name in self.runs:
            return self.runs[name][self.run]
        injected, detected = self.source >= 0, self.candidate >= 0
        if name in self.truth and name in self.candidates:
            return np.where(injected, self.get_truth_values(name), self.get_measured(name))
        if name not in self.truth and name not in self.candidates:
            raise InputError(
                f"neither {self.candidates.name} nor {self.truth.name} has a column '{name}'"
            )
        values = self.get_truth_values(name) if name in self.truth else self.get_measured(name)
        has_value = injected if name in self.truth else detected
        runs, run_count = self.run[has_value], len(self.runs)
        run_values = find_common_values(values[has_value], runs, run_count)
        experiment_values = find_common_values(values[has_value], self.experiment[runs], run_count)
        run_has_value = np.bincount(runs, minlength=run_count) > 0
        inherited = np.where(run_has_value, run_values, experiment_values[self.experiment])
        return np.where(has_value, values, inherited[self.run])


def find_outcomes(
    candidates: Table, truth: Table, radius: float = MATCH_RADIUS, by: Sequence[str] = ()
) -> Outcomes:
    """Match `candidates` to `truth`. Columns in `by` may distinguish analyses of a difference."""
    _check_image_ids(candidates, truth)
    variant_columns = _find_variant_columns(candidates, by)
    run_columns = [name for name in (*RUN_COLUMNS, *variant_columns) if name in candidates]
    matches = match_truth(candidates, truth, radius, run_columns=run_columns)
    candidate_runs, first_rows = group_rows(candidates, run_columns)
    experiment = ["method", *variant_columns]
    runs = _add_empty_runs(candidates.select(run_columns).take(first_rows), truth, experiment)
    expected = find_expected_sources(runs, truth)
    run = np.repeat(np.arange(len(runs)), [len(sources) for sources in expected])
    source = np.concatenate(expected)

    matched, artifacts = np.flatnonzero(matches >= 0), np.flatnonzero(matches < 0)
    matched_keys = (candidate_runs * len(truth) + matches)[matched].tolist()
    row_by_key = dict(zip(matched_keys, matched.tolist(), strict=True))
    expected_keys = (run * len(truth) + source).tolist()
    candidate = np.array([row_by_key.get(key, -1) for key in expected_keys], int)
    if get_signs(truth).any():
        truth = truth.with_columns({"sign": get_signs(truth)})
    return Outcomes(
        candidates,
        truth,
        np.concatenate([candidate, artifacts]),
        np.concatenate([source, np.full(len(artifacts), -1)]),
        np.concatenate([run, candidate_runs[artifacts]]),
        runs,
        group_rows(runs, experiment)[0],
    )


def _get_image_ids(table: Table) -> set[str]:
    return set(table["image_id"]) if "image_id" in table else {""}


def _check_image_ids(candidates: Table, truth: Table) -> None:
    candidate_ids, truth_ids = _get_image_ids(candidates), _get_image_ids(truth)
    are_named = candidate_ids and truth_ids and "" not in candidate_ids | truth_ids
    if are_named and candidate_ids.isdisjoint(truth_ids):
        raise InputError(
            f"{truth.name} describes {min(truth_ids)}, but {candidates.name} comes from "
            f"{min(candidate_ids)}; pass the truth of these frames, or remove its image_id column"
        )


def _find_variant_columns(candidates: Table, by: Sequence[str]) -> list[str]:
    """Return the columns in `by` that differ between copies of a candidate, such as model_id."""

    def count_keys(*names: str) -> int:
        return len(group_rows(candidates, (*_CANDIDATE_KEY, *names))[1])

    if (unique_count := count_keys()) == len(candidates):
        return []
    names = [name for name in by if count_keys(name) > unique_count]
    if "id" in candidates and count_keys(*names) < len(candidates):
        raise InputError(
            f"{candidates.name}: some candidates appear twice; pass each file once, or name the "
            "column that distinguishes the copies, as in --by model_id"
        )
    return names


def _add_empty_runs(runs: Table, truth: Table, experiment: Sequence[str]) -> Table:
    """Return `runs` plus a row for each frame of `truth` without candidates in an experiment."""
    if not runs.columns:  # without key columns there is a single difference
        return Table({"": np.zeros(1)})
    groups, first_rows = group_rows(runs, experiment)
    image_ids = runs["image_id"] if "image_id" in runs else np.full(len(runs), "", object)
    template_rows, frames = [], []
    for group, first_row in enumerate(first_rows if len(first_rows) else [-1]):
        present = set(image_ids[groups == group])
        absent = [] if "" in present else sorted(_get_image_ids(truth) - {""} - present)
        absent = absent if absent or present else [""]
        template_rows += [first_row] * len(absent)
        frames += absent
    rows = np.array(template_rows, int)
    added = {
        name: take_or_missing(values, rows if name in experiment else np.full(len(rows), -1))
        for name, values in runs.columns.items()
    }
    return Table.concatenate([runs, Table({**added, "image_id": np.array(frames, object)})])
