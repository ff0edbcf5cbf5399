"""The trained classifier and its application to candidates."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.columns.features import OPTIONAL
from dia_tools.core.errors import InputError
from dia_tools.core.table import Table
from dia_tools.core.threads import parallel_map
from dia_tools.learn.predictors import Predictor

_OPTIONAL_NAMES = frozenset(column.name for column in OPTIONAL)
_ROWS_PER_TASK = 2000
_MAX_DEVIATIONS = 1e6  # keeps standardized outliers finite in float32


@dataclass(frozen=True)
class Scaling:
    """Standardization, (value - mean) / deviation, with `median` imputed for missing values."""

    median: Array
    mean: Array
    deviation: Array

    @classmethod
    def fit(cls, matrix: Array) -> Scaling:
        finite_columns = [column[np.isfinite(column)] for column in matrix.T]
        median = np.array([np.median(values) if len(values) else 0.0 for values in finite_columns])
        filled = np.where(np.isfinite(matrix), matrix, median)
        # The standard deviation of a constant column is rounding error; do not divide by it.
        is_variable = filled.max(axis=0) > filled.min(axis=0)
        return cls(median, filled.mean(axis=0), np.where(is_variable, filled.std(axis=0), 1.0))

    def standardize_matrix(self, matrix: Array) -> Array:
        """Return the standardized `matrix` as float32, the precision of scikit-learn's forests."""
        scaled = (np.where(np.isfinite(matrix), matrix, self.median) - self.mean) / self.deviation
        return scaled.clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS).astype(np.float32)

    def select_columns(self, columns: Array) -> Scaling:
        return Scaling(self.median[columns], self.mean[columns], self.deviation[columns])


@dataclass(frozen=True)
class Model:
    algorithm: str
    features: tuple[str, ...]
    scaling: Scaling
    predictor: Predictor
    calibration: tuple[float, float] | None  # log-odds (slope, offset); None if the score is p
    threshold: float  # real if p_real exceeds it
    summary: Mapping[str, Any] = field(default_factory=dict)  # training statistics

    def get_arrays(self) -> dict[str, Array]:
        parts = (self.scaling, self.predictor)
        return {item.name: getattr(part, item.name) for part in parts for item in fields(part)}

    @cached_property
    def id(self) -> str:
        """Return the algorithm name and a hash of all parameters that affect the predictions."""
        digest = hashlib.sha256(
            json.dumps([self.features, self.calibration, self.threshold]).encode()
        )
        for values in self.get_arrays().values():
            digest.update(values.astype("<f8").tobytes())
        return f"{self.algorithm}-{digest.hexdigest()[:8]}"

    def predict(self, candidates: Table) -> Array:
        """Return p_real for each row of `candidates`, or NaN where all features are missing."""
        matrix = build_feature_matrix(candidates, self.features)
        parts = np.array_split(
            self.scaling.standardize_matrix(matrix), len(matrix) // _ROWS_PER_TASK + 1
        )
        scores = np.concatenate(parallel_map(self.predictor.compute_scores, parts))
        is_empty = np.isnan(matrix[:, [name in candidates for name in self.features]]).all(axis=1)
        return np.where(is_empty, np.nan, compute_probability(scores, self.calibration))


def classify(candidates: Table, model: Model, threshold: float | None = None) -> Table:
    """Return `candidates` with model_id, p_real and is_real appended."""
    p_real = model.predict(candidates)
    is_real = p_real > (model.threshold if threshold is None else threshold)
    names = np.full(len(candidates), model.id, object)
    return candidates.with_columns({"model_id": names, "p_real": p_real, "is_real": 1.0 * is_real})


def compute_probability(scores: Array, calibration: tuple[float, float] | None) -> Array:
    if calibration is None:
        return scores.clip(0, 1)
    slope, offset = calibration
    return np.exp(-np.logaddexp(0, -(slope * scores + offset)))


def build_feature_matrix(table: Table, names: Sequence[str]) -> Array:
    """Return the columns `names` of `table` as a matrix; an absent optional feature is 0."""
    require_features(table, names)
    columns = [table[name] if name in table else np.zeros(len(table)) for name in names]
    return np.stack(columns, axis=1, dtype=float)


def require_features(table: Table, names: Sequence[str]) -> None:
    """Raise InputError if `table` lacks one of `names` that is not optional."""
    required = [name for name in dict.fromkeys(names) if name not in _OPTIONAL_NAMES]
    if missing := [name for name in required if name not in table]:
        suffix = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise InputError(
            f"{table.name}: missing features {', '.join(missing[:3])}{suffix}; "
            "run dia-features first"
        )
