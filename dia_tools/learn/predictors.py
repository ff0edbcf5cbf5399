"""Fitted estimators stored as arrays. Each computes raw scores from a standardized matrix."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dia_tools.core.arrays import Array

NEIGHBOR_COUNT = 7
_BLOCK_SIZE = 1 << 15  # rows × trees per traversal, sized to fit the CPU cache


def _is_finite_vector(values: Array, kind: str, length: int) -> bool:
    has_layout = values.shape == (length,) and values.dtype.kind == kind
    return has_layout and bool(np.isfinite(values).all())


@dataclass(frozen=True)
class TreeEnsemble:
    """Decision trees whose leaf values are summed.

    A row takes the right child if its feature exceeds the threshold. Children have higher indices
    than their parent; both children of a leaf are the leaf itself.
    """

    kind: ClassVar[str] = "trees"
    roots: Array
    feature: Array
    threshold: Array
    children: Array  # the children of node i are at 2i (left) and 2i + 1 (right)
    value: Array

    def compute_scores(self, matrix: Array) -> Array:
        feature, children = self.feature.astype(np.intp), self.children.astype(np.intp)
        scores = np.empty(len(matrix))
        rows_per_block = max(_BLOCK_SIZE // len(self.roots), 1)
        for start in range(0, len(matrix), rows_per_block):
            rows = matrix[start : start + rows_per_block].astype(float)
            starts = np.arange(len(rows))[:, None] * rows.shape[1]
            node, previous = np.tile(self.roots.astype(np.intp), (len(rows), 1)), None
            while previous is None or (node != previous).any():
                right = rows.take(starts + feature.take(node)) > self.threshold.take(node)
                node, previous = children.take(2 * node + right), node
            scores[start : start + rows_per_block] = self.value.take(node).sum(axis=1)
        return scores

    def is_valid(self, feature_count: int) -> bool:
        count = self.feature.size
        return bool(
            _is_finite_vector(self.roots, "i", max(self.roots.size, 1))
            and _is_finite_vector(self.feature, "i", count)
            and _is_finite_vector(self.children, "i", 2 * count)
            and _is_finite_vector(self.threshold, "f", count)
            and _is_finite_vector(self.value, "f", count)
            and np.all((self.roots >= 0) & (self.roots < count))
            and np.all((self.feature >= 0) & (self.feature < feature_count))
            and np.all((self.children >= np.arange(2 * count) // 2) & (self.children < count))
        )


@dataclass(frozen=True)
class NearestNeighbors:
    """The fraction of real sources among the `NEIGHBOR_COUNT` nearest training rows."""

    kind: ClassVar[str] = "neighbours"
    points: Array
    labels: Array

    def compute_scores(self, matrix: Array) -> Array:
        from scipy.spatial import KDTree

        return self.labels[KDTree(self.points).query(matrix, NEIGHBOR_COUNT)[1]].mean(axis=1)

    def is_valid(self, feature_count: int) -> bool:
        count = max(self.labels.size, NEIGHBOR_COUNT)
        return (
            _is_finite_vector(self.labels, "b", count)
            and self.points.shape == (count, feature_count)
            and _is_finite_vector(self.points.ravel(), "f", count * feature_count)
        )


@dataclass(frozen=True)
class LinearFunction:
    """The decision function weights · x + intercept."""

    kind: ClassVar[str] = "linear"
    weights: Array
    intercept: Array

    def compute_scores(self, matrix: Array) -> Array:
        return (matrix * self.weights).sum(axis=1) + self.intercept

    def is_valid(self, feature_count: int) -> bool:
        return _is_finite_vector(self.weights, "f", feature_count) and _is_finite_vector(
            self.intercept, "f", 1
        )


type Predictor = TreeEnsemble | NearestNeighbors | LinearFunction
PREDICTOR_TYPES: dict[str, type[Predictor]] = {
    cls.kind: cls for cls in (TreeEnsemble, NearestNeighbors, LinearFunction)
}
