import numpy as np
import pytest
from external.scenes import make_external, render_moffat

from dia_tools.align import align
from dia_tools.core.columns.features import CONDITIONS, OPTIONAL, PORTABLE, SETS
from dia_tools.core.frame import Frame
from dia_tools.detect import detect
from dia_tools.external import ExternalDifference, import_difference
from dia_tools.learn.features import add_features
from dia_tools.learn.files import BUNDLED, read_model
from dia_tools.learn.model import classify
from dia_tools.learn.training import Settings, train
from dia_tools.score.matching import match_truth
from dia_tools.simulate import Config, simulate_pair
from dia_tools.subtract import METHODS
from training.examples import (
    AUGMENTED_STREAM,
    collect_examples,
    generate_augmented_examples,
    generate_frame_examples,
)


@pytest.fixture(scope="module")
def simulated_field():
    sources = {"transients": 10, "core_transients": 6, "bright_transients": 3, "fading": 10}
    artifacts = {
        "cosmic_rays": 30,
        "hot_pixels": 30,
        "satellites": 1,
        "ghosts": 1,
        "bad_columns": 1,
    }
    config = Config(
        seed=901, size=640, variables=8, asteroids=4, min_snr=10, **sources, **artifacts
    )
    simulation = simulate_pair(config)
    return simulation.truth, align(simulation.ref, simulation.new)


def test_bundled_model_is_small_and_uses_only_portable_features():
    assert BUNDLED.stat().st_size < 2e6
    columns = (*PORTABLE, *CONDITIONS, *OPTIONAL)
    assert set(read_model().features) <= {column.name for column in columns}


@pytest.mark.parametrize("method", METHODS)
def test_bundled_model_accepts_all_source_types_and_rejects_artifacts(simulated_field, method):
    truth, pair = simulated_field
    candidates = classify(add_features(detect(METHODS[method](pair))), read_model())
    match, accepted = match_truth(candidates, truth), candidates["is_real"] > 0
    is_significant = (match >= 0) & (np.abs(candidates["snr"]) >= 7)
    assert set(truth["kind"][match[is_significant & accepted]]) == set(truth["kind"])
    # At a 2% error rate, more than 3 errors in 45 rows has a probability of 1%.
    assert np.sum(is_significant & ~accepted) <= 3
    assert np.sum(accepted & (match < 0)) <= 3 < np.sum(match < 0) / 3


@pytest.mark.parametrize("generate", [generate_augmented_examples, generate_frame_examples])
def test_training_examples_are_reproducible_and_contain_both_classes(generate):
    first, second = (collect_examples(generate, AUGMENTED_STREAM, 1) for _ in range(2))
    assert 0 < first["label"].mean() < 1
    for name in SETS["portable"]:
        np.testing.assert_array_equal(first[name], second[name])


def test_bundled_model_rejects_glint_chain_and_accepts_isolated_source():
    external = make_external(size=90, flux=0)
    positions = np.array([*((5 + 16 * n, 20 + 3 * n) for n in range(6)), (45, 70)], float)
    sources = render_moffat(90, *positions.T, 2500, 2.5)
    frames = (Frame(frame.pixels + sources) for frame in (external.difference, external.new))
    candidates = detect(import_difference(ExternalDifference(*frames, external.ref)))
    candidates = classify(add_features(candidates), read_model())
    is_isolated = candidates["y"] > 60
    is_inner_glint = ~is_isolated & (np.abs(candidates["x"] - 45) < 30)
    assert list(candidates["is_real"][is_isolated]) == [1]
    assert list(candidates["is_real"][is_inner_glint]) == [0] * 4


def test_train_on_positive_sources_accepts_fading_sources():
    depth = {"ref_exposure": 600, "ref_seeing": 1.6, "new_seeing": 2.4}
    sources = {"transients": 0, "hostless": 80, "fading": 40, "min_snr": 8}
    simulation = simulate_pair(Config(seed=902, size=640, satellites=2, **depth, **sources))
    candidates = add_features(detect(METHODS["hotpants"](align(simulation.ref, simulation.new)), 4))
    is_real = match_truth(candidates, simulation.truth) >= 0
    training_mask = is_real == (candidates["sign"] > 0)
    model = train(
        candidates.take(training_mask), is_real[training_mask], Settings(folds=2, trees=50)
    ).model
    fading = classify(candidates.take(is_real & (candidates["sign"] < 0)), model)
    # A feature that leaks the sign would reject all of them.
    assert len(fading) > 25 and fading["is_real"].mean() > 0.5


def test_train_with_presumed_bogus_excludes_unlisted_variables():
    sources = {"transients": 0, "hostless": 60, "variables": 40, "min_snr": 10}
    simulation = simulate_pair(Config(seed=903, size=640, satellites=1, **sources))
    candidates = add_features(detect(METHODS["hotpants"](align(simulation.ref, simulation.new)), 4))
    kind = np.append(simulation.truth["kind"], "bogus")[match_truth(candidates, simulation.truth)]

    def compute_variable_recall(presumed):
        settings = Settings(folds=2, trees=100, prior=read_model(), bogus_is_presumed=presumed)
        model = train(candidates, kind == "hostless", settings).model
        return classify(candidates.take(kind == "variable"), model)["is_real"].mean()

    assert compute_variable_recall(False) < 0.5 < compute_variable_recall(True)


@pytest.mark.parametrize("seeing", [1.5, 3.0])
def test_bundled_model_accepts_heavily_saturated_transients(seeing):
    sources = {"transients": 0, "bright_transients": 12, "max_overexposure": 100}
    config = Config(seed=904, size=512, ref_seeing=seeing, new_seeing=seeing, **sources)
    simulation = simulate_pair(config)
    candidates = add_features(detect(METHODS["hotpants"](align(simulation.ref, simulation.new))))
    accepted = candidates.take(classify(candidates, read_model())["is_real"] > 0)
    assert np.sum(simulation.truth["flux"] > 10 * 60000 * 1.5 * (seeing / 0.7) ** 2) >= 2
    assert np.sum(match_truth(accepted, simulation.truth) >= 0) >= 11
