"""The three classifiers of Sánchez et al. (2019), section 4.3, and gradient-boosted trees.

Each function selects features, fits a scikit-learn estimator and converts it to a `Predictor`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC

from dia_tools.core.arrays import Array
from dia_tools.learn import selection
from dia_tools.learn.predictors import (
    NEIGHBOR_COUNT,
    LinearFunction,
    NearestNeighbors,
    Predictor,
    TreeEnsemble,
)

FOREST_TREE_COUNT, BOOSTED_TREE_COUNT = 800, 300
_SELECTION_TREE_COUNT = 50  # sufficient, because importances are averaged over ten forests


@dataclass(frozen=True)
class TrainingSample:
    """Scaled training rows."""

    matrix: Array
    labels: Array
    groups: Array


@dataclass(frozen=True)
class FitResult:
    columns: Array  # indices of the selected features
    importance: Array  # one value per feature, selected or not
    estimator: Any
    predictor: Predictor


def fit_nearest_neighbors(sample: TrainingSample, tree_count: int | None, seed: int) -> FitResult:
    columns, information = selection.select_by_information(sample.matrix, sample.labels, seed)
    points = sample.matrix[:, columns]
    estimator = KNeighborsClassifier(NEIGHBOR_COUNT).fit(points.astype(float), sample.labels)
    return FitResult(columns, information, estimator, NearestNeighbors(points, sample.labels))


def fit_random_forest(sample: TrainingSample, tree_count: int | None, seed: int) -> FitResult:
    def build_forest(tree_count: int) -> RandomForestClassifier:
        return RandomForestClassifier(
            tree_count, max_features=7, min_samples_leaf=20, random_state=seed
        )

    tree_count = tree_count or FOREST_TREE_COUNT
    forest = build_forest(min(tree_count, _SELECTION_TREE_COUNT))
    columns, importance = selection.select_by_permutation(
        sample.matrix, sample.labels, sample.groups, forest, seed
    )
    estimator = build_forest(tree_count).set_params(max_features=min(7, len(columns)))
    estimator.fit(sample.matrix[:, columns], sample.labels)
    nodes = [
        (t.children_left < 0, t.feature, t.threshold, t.children_left, t.children_right, vote)
        for t in (member.tree_ for member in estimator.estimators_)
        for vote in [t.value[:, 0, 1] / tree_count]
    ]
    return FitResult(columns, importance, estimator, _concatenate_trees(nodes))


def fit_linear_svm(sample: TrainingSample, tree_count: int | None, seed: int) -> FitResult:
    def build_svm(dual: bool) -> LinearSVC:
        return LinearSVC(
            tol=1e-5, dual=dual, class_weight="balanced", max_iter=10_000, random_state=seed
        )

    # Selection needs hundreds of fits; the primal problem has the same solution and is faster.
    columns = selection.select_by_elimination(
        sample.matrix, sample.labels, sample.groups, build_svm(False), seed
    )
    estimator = build_svm(True).fit(sample.matrix[:, columns], sample.labels)
    importance = np.zeros(sample.matrix.shape[1])
    importance[columns] = np.abs(estimator.coef_[0])
    return FitResult(
        columns, importance, estimator, LinearFunction(estimator.coef_[0], estimator.intercept_)
    )


def fit_boosted_trees(sample: TrainingSample, tree_count: int | None, seed: int) -> FitResult:
    """Fit boosted trees. Each split samples 20% of the features, so that no feature dominates."""
    estimator = HistGradientBoostingClassifier(
        max_iter=tree_count or BOOSTED_TREE_COUNT,
        learning_rate=0.06,
        max_depth=8,
        max_leaf_nodes=48,
        min_samples_leaf=int(np.clip(np.bincount(sample.labels).min() // 4, 2, 20)),
        l2_regularization=1.0,
        max_features=0.2,
        early_stopping=False,
        random_state=seed,
    ).fit(sample.matrix, sample.labels)
    # scikit-learn has no public API for these trees; a test compares the predictions.
    node_arrays = [stage[0].nodes for stage in estimator._predictors]
    field_names = ("is_leaf", "feature_idx", "num_threshold", "left", "right", "value")
    predictor = _concatenate_trees([[nodes[name] for name in field_names] for nodes in node_arrays])
    predictor.value[: len(node_arrays[0])] += estimator._baseline_prediction.item()
    splits = np.concatenate([nodes[nodes["is_leaf"] == 0] for nodes in node_arrays])
    feature_count = sample.matrix.shape[1]
    gain = np.bincount(splits["feature_idx"], splits["gain"], feature_count)
    return FitResult(np.arange(feature_count), gain, estimator, predictor)


ALGORITHMS: dict[str, Callable[[TrainingSample, int | None, int], FitResult]] = {
    "knn": fit_nearest_neighbors,
    "rf": fit_random_forest,
    "svm": fit_linear_svm,
    "gbdt": fit_boosted_trees,
}


def _concatenate_trees(trees: Sequence[Sequence[Array]]) -> TreeEnsemble:
    """Return one ensemble from per-tree (is_leaf, feature, threshold, left, right, value)."""
    is_leaf, feature, threshold, left, right, value = map(np.concatenate, zip(*trees, strict=True))
    sizes = [len(tree[0]) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    children = np.column_stack([left, right]) + np.repeat(roots, sizes)[:, None]
    leaves = np.flatnonzero(is_leaf)
    children[leaves] = leaves[:, None]
    return TreeEnsemble(
        roots.astype(np.int32),
        np.where(is_leaf, 0, feature).astype(np.int32),
        np.where(is_leaf, 0.0, threshold),
        children.ravel().astype(np.int32),
        np.where(is_leaf, value, 0.0),
    )
