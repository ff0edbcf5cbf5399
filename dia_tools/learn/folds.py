"""Stratified cross-validation folds."""

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from dia_tools.core.arrays import Array
from dia_tools.core.errors import DataError

type Folds = list[tuple[Array, Array]]  # (training indices, test indices) per fold
_MIN_TRAINING_ROWS = 4  # per class


def split_folds(labels: Array, groups: Array, fold_count: int, seed: int) -> tuple[Folds, bool]:
    """Return at most `fold_count` folds, and whether each of `groups` lies in a single fold.

    Rows are split individually if there is one group, or if grouping would leave a training set
    with fewer than `_MIN_TRAINING_ROWS` rows of a class.
    """
    fold_count = min(fold_count, np.bincount(labels, minlength=2).min())
    group_count = len(np.unique(groups))
    if group_count > 1 and fold_count > 1:
        splitter = StratifiedGroupKFold(
            min(fold_count, group_count), shuffle=True, random_state=seed
        )
        folds = [fold for fold in splitter.split(labels, labels, groups) if len(fold[1])]
        class_counts = [np.bincount(labels[train], minlength=2) for train, _ in folds]
        if np.min(class_counts) >= _MIN_TRAINING_ROWS:
            return folds, True
    row_splitter = StratifiedKFold(fold_count, shuffle=True, random_state=seed)
    return list(row_splitter.split(labels, labels)), False


def split_objects(
    labels: Array, frames: Array, objects: Array, fold_count: int, seed: int
) -> tuple[Folds, Array, str]:
    """Return folds that never divide an object, the group of each row, and the grouping's name.

    `frames` and `objects` are dense indices per row. Groups are frames if possible, with all rows
    of an object assigned to one of its frames at random; otherwise they are objects.
    """
    order = np.random.default_rng(seed).permutation(len(frames))
    representatives = order[np.unique(objects[order], return_index=True)[1]]
    groups = frames[representatives][objects]
    folds, is_grouped = split_folds(labels, groups, fold_count, seed)
    if is_grouped:
        return folds, groups, "frame and object"
    if len(representatives) == len(objects):  # each object has one row
        return folds, groups, "row"
    folds, is_grouped = split_folds(labels, objects, fold_count, seed)
    if not is_grouped:
        raise DataError(
            f"too few distinct objects for cross-validation ({len(set(objects[labels]))} real, "
            f"{len(set(objects[~labels]))} bogus); add candidates at other positions"
        )
    return folds, objects, "object"
