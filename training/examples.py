"""Labeled candidates from random fields, processed by the same stages as a user's frames."""

import warnings
from contextlib import suppress

import numpy as np
from joblib import Parallel, delayed
from threadpoolctl import threadpool_limits

from dia_tools.align import align
from dia_tools.core.errors import DataError, DiaWarning
from dia_tools.core.table import Table
from dia_tools.core.threads import THREADS
from dia_tools.detect import detect
from dia_tools.external import import_difference
from dia_tools.learn.features import add_features
from dia_tools.score import MATCH_RADIUS
from dia_tools.score.matching import match_truth
from dia_tools.simulate.truth import is_near_regions
from dia_tools.subtract import METHODS
from training.augmentation import augment_pair, underestimate_errors
from training.fields import (
    draw_cosmic_ray_config,
    draw_extreme_source_config,
    draw_rich_config,
    simulate_random_field,
)
from training.surveys import simulate_survey

# Seeds of independent sequences of fields: those for training, then the held-out ones.
TRAINING_STREAM, HARD_STREAM, CUTOUT_STREAM, FRAME_STREAM, CLOUDY_STREAM = range(21, 26)
AUGMENTED_STREAM, SURVEY_TEST_STREAM, TEST_STREAMS = 2, 3, range(101, 106)
THRESHOLD = 4.5
CUTOUTS_PER_FIELD = 20  # so that a task is long enough for a process pool
_MIN_CHAIN_SCORE = 3.5  # σ; a glint without visible neighbors cannot be told from a transient
MAX_ROWS_PER_KIND = 10  # per difference, so that no single trail or bad frame dominates a class
# The paper's routes report cosmic rays and source wings that the default route suppresses.
ROUTE_PROBABILITIES = {"score": 0.7, "sep": 0.1, "difference": 0.1, "pixels": 0.1}


def collect_examples(generate, stream, count):
    """Return the concatenated tables that `generate` yields for `count` fields of `stream`.

    Column `label` is true for a real source; `kind` names the source or artifact type.
    """
    pool = Parallel(min(THREADS.get(), count))
    fields = pool(delayed(process_field)(generate, stream, n) for n in range(count))
    return Table.concatenate([table for tables in fields for table in tables])


def generate_test_examples(rng, index):
    """Yield all candidates of a random field, without augmentation, under default options."""
    simulation = simulate_random_field(rng)
    yield _label_simulated_candidates(
        simulation, detect(_select_method(index)(align(simulation.ref, simulation.new)))
    )


def generate_augmented_examples(rng, index):
    """Yield the candidates of an augmented random field, from a random detection route."""
    simulation = simulate_random_field(rng)
    yield _extract_augmented_candidates(
        simulation, align(simulation.ref, simulation.new), _select_method(index), rng
    )


def generate_training_examples(rng, index):
    """Yield the candidates of a random field with augmentation, then without by another method.

    Simulated artifacts that the masks miss are rare, but the most difficult to classify.
    """
    simulation = simulate_random_field(rng, draw_rich_config)
    pair = align(simulation.ref, simulation.new)
    yield _extract_augmented_candidates(simulation, pair, _select_method(index), rng)
    yield _extract_candidates(simulation, pair, _select_method(index + 1), rng)


def generate_hard_examples(rng, index):
    """Yield the candidates of a field rich in rare artifacts (even `index`) or sources (odd)."""
    simulation = simulate_random_field(
        rng, draw_extreme_source_config if index % 2 else draw_cosmic_ray_config
    )
    yield _extract_candidates(
        simulation, align(simulation.ref, simulation.new), _select_method(index), rng
    )


def generate_cutout_examples(rng, index, is_cloudy=False):
    """Yield the candidates of simulated alert cutouts, processed by dia-import."""
    for _ in range(CUTOUTS_PER_FIELD):
        with suppress(DataError):
            yield import_survey(simulate_survey(rng, True, is_cloudy), rng)[1]


def generate_cloudy_examples(rng, index):
    """Yield the candidates of alert cutouts that were taken through cloud."""
    return generate_cutout_examples(rng, index, is_cloudy=True)


def generate_frame_examples(rng, index):
    """Yield the candidates of another program's simulated difference of whole frames."""
    yield import_survey(simulate_survey(rng, is_cutout=False), rng)[1]


def import_survey(survey, rng):
    """Return the imported difference of `survey`, and its labeled candidates."""
    with warnings.catch_warnings(action="ignore", category=DiaWarning):
        difference = import_difference(survey.external)
    candidates = detect(difference, THRESHOLD)
    kind = np.full(len(candidates), "noise", object)
    table = _label_candidates(candidates, survey.truth, kind, survey.regions)
    return difference, _select_training_rows(table, survey.truth, rng)


def _select_method(index):
    return METHODS[sorted(METHODS)[index % len(METHODS)]]


def _extract_candidates(simulation, pair, method, rng):
    table = _label_simulated_candidates(simulation, detect(method(pair), THRESHOLD))
    return _select_training_rows(table, simulation.truth, rng)


def _extract_augmented_candidates(simulation, pair, method, rng):
    augmented_pair, regions = augment_pair(pair, simulation.truth, rng)
    difference = underestimate_errors(method(augmented_pair), rng)
    route = rng.choice(list(ROUTE_PROBABILITIES), p=list(ROUTE_PROBABILITIES.values()))
    table = _label_simulated_candidates(simulation, detect(difference, THRESHOLD, route), regions)
    return _select_training_rows(table, simulation.truth, rng)


def process_field(generate, stream, index):
    tables, token = [], THREADS.set(1)
    with threadpool_limits(1), suppress(DataError):  # a rejected field yields no candidates
        for table in generate(np.random.default_rng([stream, index]), index):
            tables.append(table)
    THREADS.reset(token)
    return tables


def _label_simulated_candidates(simulation, candidates, regions=None):
    kind = simulation.artifact_kinds(candidates["x"], candidates["y"])
    return _label_candidates(candidates, simulation.truth, kind, regions)


def _label_candidates(candidates, truth, kind, regions):
    """Return `candidates` with features and labels. Later `regions` override the given `kind`."""
    x, y, fwhm = candidates["x"], candidates["y"], candidates["diff_fwhm"].max(initial=0)
    match = match_truth(candidates, truth, radius=max(MATCH_RADIUS, 0.7 * fwhm))
    is_real = match >= 0
    for name in dict.fromkeys(regions["kind"]) if regions else ():
        kind[is_near_regions(regions.take(regions["kind"] == name), x, y, max(fwhm, 2))] = name
    bright = truth.take(truth["snr_ideal"] > 30)
    bright = bright.with_columns({"radius": np.full(len(bright), 3 * fwhm)})
    kind[is_near_regions(bright, x, y, 0) & np.isin(kind, ["noise", "star", "galaxy"])] = (
        "source_wing"
    )
    kind[is_real] = truth["kind"][match[is_real]]
    true_flux = np.append(truth["flux"], np.nan)[match]
    return add_features(candidates).with_columns(
        {"label": is_real, "kind": kind, "true_flux": true_flux}
    )


def _select_training_rows(table, truth, rng):
    """Return `table` without ambiguous rows, and with at most MAX_ROWS_PER_KIND per artifact."""
    is_real, error = table["label"], table["flux_err"]
    true_flux = np.abs(table["true_flux"])
    flux = np.abs(table["flux"])
    is_source_dominated = (true_flux > 2.5 * error) & (flux < 1.5 * true_flux + 2 * error)
    is_above_artifact = (true_flux > 4 * error) & (flux < 3 * true_flux)  # on a trail or ghost
    distances = np.hypot(table["x"][:, None] - truth["x"], table["y"][:, None] - truth["y"])
    same_sign = table["sign"][:, None] * truth["flux"] > 0
    is_second_peak = ((distances < 1.2 * table["diff_fwhm"][:, None]) & same_sign).any(axis=1)
    keep_mask = np.where(is_real, is_source_dominated | is_above_artifact, ~is_second_peak)
    keep_mask &= (table["kind"] != "glint") | (table["chain_score"] > _MIN_CHAIN_SCORE)
    # Without the frame that contains it, a dip has the appearance of a real change.
    keep_mask &= (table["kind"] != "dip") | (table["lacks_faint_frame"] == 0)
    for name in sorted(set(table["kind"][~is_real])):
        rows = np.flatnonzero(keep_mask & (table["kind"] == name))
        keep_mask[rng.permutation(rows)[MAX_ROWS_PER_KIND:]] = False
    return table.take(keep_mask)
