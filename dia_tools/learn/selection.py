"""Feature selection per algorithm, after Sánchez et al. (2019), section 4.3.1.

Each function takes standardized training rows. A `Selection` holds the selected column indices and
the importance of every column.
"""

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import RFECV, mutual_info_classif
from sklearn.metrics import f1_score, make_scorer
from sklearn.svm import LinearSVC

from dia_tools.core.arrays import Array
from dia_tools.learn.folds import split_folds

type Selection = tuple[Array, Array]

INFORMATIVE_FRACTION = 0.3
MAX_CORRELATION = 0.9
PERMUTATION_FOLDS, ELIMINATION_FOLDS = 10, 6
_MAX_PERMUTED_ROWS = 2000  # per test fold


def select_by_information(matrix: Array, labels: Array, seed: int) -> Selection:
    """Select the 30% of the features that have the highest mutual information with `labels`."""
    information = mutual_info_classif(matrix, labels, random_state=seed)
    count = int(np.ceil(INFORMATIVE_FRACTION * len(information)))
    return np.sort(np.argsort(-information, kind="stable")[:count]), information


def select_by_permutation(
    matrix: Array, labels: Array, groups: Array, forest: RandomForestClassifier, seed: int
) -> Selection:
    """Select uncorrelated features whose permutation importance exceeds a random control's.

    Importance is the increase in the held-out Brier score of `forest`. A feature is selected if its
    mean over the folds exceeds the control's by two standard errors.
    """
    rng = np.random.default_rng(seed)
    uncorrelated = _select_uncorrelated(matrix, labels)
    with_control = np.column_stack([matrix[:, uncorrelated], rng.random(len(matrix), np.float32)])
    feature_count = with_control.shape[1]
    brier_increases = []
    for train, test in split_folds(labels, groups, PERMUTATION_FOLDS, seed)[0]:
        forest.fit(with_control[train], labels[train])
        test = rng.permutation(test)[:_MAX_PERMUTED_ROWS]
        permuted = np.tile(with_control[test], (feature_count + 1, 1, 1))
        for column in range(feature_count):
            permuted[column, :, column] = rng.permutation(with_control[test, column])
        p_real = forest.predict_proba(permuted.reshape(-1, feature_count))[:, 1].reshape(
            feature_count + 1, -1
        )
        brier = np.square(p_real - labels[test]).mean(axis=1)
        brier_increases.append(brier[:-1] - brier[-1])
    excesses = np.array(brier_increases)[:, :-1] - np.array(brier_increases)[:, -1:]
    excess, error = excesses.mean(axis=0), excesses.std(axis=0, ddof=1) / np.sqrt(len(excesses))
    importance = np.zeros(matrix.shape[1])
    importance[uncorrelated] = excess.clip(0)
    return uncorrelated[(excess > 2 * error) | (excess == excess.max())], importance


def select_by_elimination(
    matrix: Array, labels: Array, groups: Array, svm: LinearSVC, seed: int
) -> Array:
    """Return the columns with the best cross-validated F1 in recursive feature elimination."""
    if matrix.shape[1] == 1:
        return np.array([0])
    folds = split_folds(labels, groups, ELIMINATION_FOLDS, seed)[0]
    search = RFECV(svm, step=1, cv=folds, scoring=make_scorer(f1_score, zero_division=0))
    return np.flatnonzero(search.fit(matrix, labels).support_)


def _select_uncorrelated(matrix: Array, labels: Array) -> Array:
    """Return, from each set of rank-correlated columns, the one most correlated with `labels`."""
    from scipy.stats import rankdata

    correlation = np.abs(np.corrcoef(np.column_stack([rankdata(matrix, axis=0), labels]).T))
    selected: list[int] = []
    for column in np.argsort(-correlation[-1, :-1], kind="stable"):
        if np.all(correlation[column, selected] < MAX_CORRELATION):
            selected.append(column)
    return np.sort(selected)
