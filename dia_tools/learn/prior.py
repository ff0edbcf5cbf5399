"""Combination of boosted trees with a prior model.

A model trained on a few clean frames accepts the artifact types that they lack. Adding the log-odds
of a broadly trained model preserves its rejection of those types.
"""

from dataclasses import astuple, replace

import numpy as np
from sklearn.metrics import roc_auc_score

from dia_tools.core.arrays import Array
from dia_tools.core.table import Table
from dia_tools.learn.model import Model, Scaling, build_feature_matrix, compute_probability
from dia_tools.learn.predictors import TreeEnsemble

MIN_PRIOR_AUC = 0.8  # below this, the labels describe classes other than real and bogus
_VARIABLE_PROBABILITY = 0.9  # one variable that remains bogus teaches a small model to reject all


def compute_prior_scores(prior: Model, candidates: Table, labels: Array) -> Array | None:
    """Return the log-odds of `prior` per row, or None if its ROC AUC on `labels` is too low."""
    scores = prior.predictor.compute_scores(
        prior.scaling.standardize_matrix(build_feature_matrix(candidates, prior.features))
    )
    return scores if roc_auc_score(labels, scores) >= MIN_PRIOR_AUC else None


def find_likely_variables(
    prior: Model, scores: Array, labels: Array, min_bogus_count: int
) -> Array:
    """Return a mask of the bogus-labeled rows that `prior` classifies as real with high confidence.

    Training on them would reject variable stars and raise the threshold toward 1. The mask is all
    false if fewer than `min_bogus_count` bogus rows would remain.
    """
    is_variable = ~labels & (compute_probability(scores, prior.calibration) > _VARIABLE_PROBABILITY)
    return is_variable & (np.sum(~labels & ~is_variable) >= min_bogus_count)


def add_prior(model: Model, prior: Model) -> Model:
    """Return a model that sums the scores of `model` and `prior`, each with its own scaling."""
    trees, prior_trees = model.predictor, prior.predictor
    assert isinstance(trees, TreeEnsemble) and isinstance(prior_trees, TreeEnsemble)
    offset_trees = replace(
        prior_trees,
        roots=prior_trees.roots + len(trees.feature),
        feature=prior_trees.feature + len(model.features),
        children=prior_trees.children + len(trees.feature),
    )
    return replace(
        model,
        features=model.features + prior.features,
        scaling=Scaling(*_concatenate_fields(astuple(model.scaling), astuple(prior.scaling))),
        predictor=TreeEnsemble(*_concatenate_fields(astuple(trees), astuple(offset_trees))),
        summary={**model.summary, "prior": prior.id},
    )


def _concatenate_fields(first: tuple[Array, ...], second: tuple[Array, ...]) -> list[Array]:
    return [np.concatenate(pair) for pair in zip(first, second, strict=True)]
