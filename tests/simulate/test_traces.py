"""Injected and simulated sources in one difference must be indistinguishable to a classifier."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score

from dia_tools.align import align
from dia_tools.detect import detect
from dia_tools.learn.features import add_features
from dia_tools.numerics.neighbors import match_mutual_nearest
from dia_tools.prepare import prepare
from dia_tools.simulate import Config, simulate_pair
from dia_tools.simulate.inject import Injection, inject
from dia_tools.subtract import METHODS, Settings

COUNT = 250
SNR_RANGE = {"min_snr": 8, "max_snr": 200}
MAX_CHANCE_AUC = 0.5 + 3.5 * np.sqrt(1 / (6 * COUNT))  # the AUC's error is √((n + m) / 12nm)


@cache
def simulate_field(seeing):
    conditions = {"ref_seeing": seeing, "new_seeing": seeing, "ref_sky": 19}
    config = Config(size=800, transients=0, hostless=COUNT, **conditions, **SNR_RANGE)
    simulation = simulate_pair(config)
    return simulation, prepare(simulation.ref)


@cache
def inject_sources(seeing, source):
    return inject(simulate_field(seeing)[0].new, Injection(COUNT, source, **SNR_RANGE))


def measure_auc(seeing, source, broaden=0.0):
    """Return the out-of-bag AUC of a random forest trained to identify the injected sources."""
    (simulation, ref), (frame, fakes) = simulate_field(seeing), inject_sources(seeing, source)
    if broaden:
        added = frame.pixels - simulation.new.pixels
        curvature = np.roll(added, 1, 0) + np.roll(added, -1, 0) - 2 * added
        frame = replace(frame, pixels=frame.pixels + broaden * curvature)
    candidates = add_features(detect(METHODS["hotpants"](align(ref, frame), Settings(order=0))))
    features = np.column_stack(
        [candidates[name] for name in candidates.columns if name.startswith("f_")]
    )
    true, fake = (
        match_mutual_nearest(
            np.c_[candidates["x"], candidates["y"]], np.c_[truth["x"], truth["y"]], 2
        )[0]
        for truth in (simulation.truth, fakes)
    )
    assert min(len(true), len(fake)) > 0.9 * COUNT
    labels = np.r_[np.zeros(len(true)), np.ones(len(fake))]
    forest = RandomForestClassifier(100, min_samples_leaf=3, oob_score=True, random_state=0)
    forest.fit(features[np.r_[true, fake]], labels)
    return roc_auc_score(labels, forest.oob_decision_function_[:, 1])


@pytest.mark.parametrize(("seeing", "source"), [(2.4, "stars"), (2.4, "psf"), (1.0, "stars")])
def test_injected_sources_are_indistinguishable(seeing, source):
    assert measure_auc(seeing, source) < MAX_CHANCE_AUC


def test_broadened_sources_are_distinguishable():
    assert measure_auc(2.4, "stars", broaden=0.1) > MAX_CHANCE_AUC
