"""Refinement of an initial transform on all sources, and the test of its significance."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dia_tools.align.initial_transforms import InitialTransform, propose_transforms
from dia_tools.align.source_list import SourceList, is_on_frame
from dia_tools.core.arrays import Array
from dia_tools.core.transform import MODELS, Transform, to_complex
from dia_tools.numerics.neighbors import match_mutual_nearest
from dia_tools.numerics.robust import compute_mad_sigma, compute_median, fit_excess_scatter

_FALSE_MATCH_PROBABILITY = 1e-4
_MIN_MATCHED_FRACTION, _BRIGHT_COUNT = 0.4, 60  # of the brightest sources in the common field
_CONCLUSIVE_FRACTION, _MAX_ALTERNATIVES = 0.85, 4
_SCALE_RANGE = 0.1, 10
_MAX_ROUNDS = 10
_RIGID_MODELS = {name: MODELS[name] for name in ("shift", "similarity")}
_DEPTHS = 3, 12, 50, 400  # numbers of brightest sources at which significance is tested
_MAX_FAILED_MODELS = 4  # consecutive models without improvement that end the search
_SCATTER_SAMPLE = 200


@dataclass(frozen=True)
class Match:
    transform: Transform
    model: str
    origin: str
    new: SourceList  # the matched sources, row by row
    ref: SourceList
    scatter: float  # new pixels per axis, in excess of centroid noise
    precision: float  # error of the mean offset, in new pixels
    fraction: float = 0.0  # of the bright sources in the overlap that are matched

    def compute_displacements(self, points: Array) -> Array:
        """Return how many pixels the sky at `points` has moved on the detector."""
        return np.hypot(*(self.transform(points) - points).T)


def find_match(new: SourceList, ref: SourceList, *, is_exhaustive: bool = True) -> Match | None:
    """Return the refitted initial transform that matches the most of the bright sources."""
    matches = []
    for initial in propose_transforms(new, ref, is_exhaustive) if new and ref else ():
        if (match := verify_transform(initial, new, ref)) is not None:
            matches.append(match)
            # A wrong transform can match one part of the field, so a low fraction needs a second.
            if match.fraction >= _CONCLUSIVE_FRACTION or len(matches) == _MAX_ALTERNATIVES:
                break
        if matches and initial.origin == "triangles":
            break
    return max(matches, key=lambda match: match.fraction, default=None)


def verify_transform(initial: InitialTransform, new: SourceList, ref: SourceList) -> Match | None:
    """Return `initial` refitted on all the sources it matches; None if that could be chance."""
    scale = math.sqrt(float(initial.transform.compute_area(np.array([new.shape[::-1]]) / 2)[0]))
    if not _SCALE_RANGE[0] < scale < _SCALE_RANGE[1]:
        return None
    radius = max(0.6 * max(ref.fwhm, scale * new.fwhm), 2.0, 1.5 * scale)
    if not _is_significant(initial, initial.transform, new, ref, radius, max_probability=1.0):
        return None
    transform, match = initial.transform, None
    # A free polynomial would fit chance pairs outside the region where `initial` is accurate.
    for models in (_RIGID_MODELS, MODELS):
        match_count = 0
        for _ in range(_MAX_ROUNDS):
            new_rows, ref_rows = match_mutual_nearest(transform(new.points), ref.points, radius)
            # Each round extends further into a distorted field, until no more sources match.
            if len(new_rows) <= max(initial.constraint_count, 1.01 * match_count):
                break
            match = _fit_best_model(initial, new.take(new_rows), ref.take(ref_rows), scale, models)
            transform, match_count = match.transform, len(new_rows)
    if match is None:
        return None
    tests = [(transform, radius / 2)]
    if len(match.new) <= 4:  # so few are significant only by the accuracy of `initial` itself
        residuals = np.hypot(*(initial.transform(match.new.points) - match.ref.points).T)
        tolerance = (1.2 + initial.constraint_count) * residuals.max() + 0.1 * max(scale, 1)
        tests.append((initial.transform, tolerance))
    if not any(
        _is_significant(initial, t, new, ref, r, _FALSE_MATCH_PROBABILITY) for t, r in tests
    ):
        return None
    # The knots of two satellite trails match too, but they are collinear.
    points = match.new.points
    normal = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)[2][-1]
    if (
        initial.constraint_count
        and len(points) >= 8
        and compute_mad_sigma(points @ normal) < new.fwhm
    ):
        return None
    fraction = _compute_matched_fraction(transform, new, ref, radius / 2)
    return replace(match, fraction=fraction) if fraction >= _MIN_MATCHED_FRACTION else None


def refine_transform(initial: InitialTransform, new: SourceList, ref: SourceList) -> Match | None:
    """Return `initial`, which the pixels have verified, refitted on the sources that it matches."""
    scale = math.sqrt(float(initial.transform.compute_area(np.array([new.shape[::-1]]) / 2)[0]))
    radius = max(ref.fwhm, scale * new.fwhm) / 2 + 1
    new_rows, ref_rows = match_mutual_nearest(initial.transform(new.points), ref.points, radius)
    if not len(new_rows):
        return None
    return _fit_best_model(initial, new.take(new_rows), ref.take(ref_rows), scale, _RIGID_MODELS)


def select_overlap(
    transform: Transform, new: SourceList, ref: SourceList
) -> tuple[SourceList, SourceList]:
    """Return the sources of each list that lie within the other frame."""
    return (
        new.take(is_on_frame(transform(new.points), ref.shape)),
        ref.take(is_on_frame(transform.invert_points(ref.points), new.shape)),
    )


def _compute_matched_fraction(
    transform: Transform, new: SourceList, ref: SourceList, radius: float
) -> float:
    """Return the fraction of bright sources that have a counterpart, in the better of the lists."""
    new, ref = select_overlap(transform, new, ref)
    matched_rows = match_mutual_nearest(transform(new.points), ref.points, radius)
    fractions = [0.0]
    for sources, matched in zip((new, ref), matched_rows, strict=True):
        rows = np.flatnonzero(~sources.is_flagged | (np.sum(~sources.is_flagged) < 5))
        # The fainter half may be missing from a shallower frame.
        count = np.clip(np.count_nonzero(sources.snr[rows] > 10) // 2, 2, _BRIGHT_COUNT)
        if len(rows):
            fractions.append(np.isin(rows[:count], matched).mean())
    return max(fractions)


def _is_significant(
    initial: InitialTransform,
    transform: Transform,
    new: SourceList,
    ref: SourceList,
    radius: float,
    max_probability: float,
) -> bool:
    """Return whether, at any depth, unrelated fields match this well below `max_probability`."""
    ref_count = len(ref)
    new, ref = select_overlap(transform, new, ref)
    if not new or not ref:
        return False
    mapped = transform(new.points[: _DEPTHS[-1]])
    area = min(
        math.prod(ref.shape) * len(ref) / ref_count,
        math.prod(new.shape) * compute_median(transform.compute_area(new.points[:9])),
    )
    for depth in _DEPTHS:
        pair_count = len(mapped[:depth]) * len(ref.points[:depth])
        expected = pair_count * math.pi * radius**2 / area
        excess = (
            len(match_mutual_nearest(mapped[:depth], ref.points[:depth], radius)[0])
            - initial.constraint_count
        )
        if excess > 2 * expected:
            # A Poisson probability; each match that defines the transform could have been any pair.
            log_probability = excess * math.log(expected) - expected - math.lgamma(excess + 1)
            if log_probability + initial.constraint_count * math.log(pair_count) < math.log(
                max_probability
            ):
                return True
    return False


def _fit_best_model(
    initial: InitialTransform,
    new: SourceList,
    ref: SourceList,
    scale: float,
    models: dict[str, int],
) -> Match:
    """Return the correction of `initial` with the best leave-one-out likelihood."""
    error, pixel = np.hypot(new.error * scale, ref.error), max(scale, 1.0)
    best, best_loss, failure_count = None, math.inf, 0
    scatter, residuals = 0.3 * pixel, np.zeros(len(new), complex)
    for model, min_count in models.items():
        if len(new) < min_count or failure_count == _MAX_FAILED_MODELS:
            break
        if model == "shift" and initial.constraint_count == 2 and len(new) >= MODELS["similarity"]:
            continue  # the scale and rotation of `initial` are inaccurate
        corrections = initial.transform.list_corrections(model, complex(*ref.shape[::-1]) / 2)
        for _ in range(3):
            # Student's t weights, for blends and moving objects.
            weights = 1 / (error**2 + scatter**2 + np.abs(residuals) ** 2 / 6)
            transform, residuals = initial.transform.refit(
                corrections, new.points, ref.points, weights
            )
            if len(new) <= 3:
                residuals = to_complex(ref.points - transform(new.points))
            sample = residuals[:_SCATTER_SAMPLE]
            errors = np.tile(error[:_SCATTER_SAMPLE], 2)
            scatter = fit_excess_scatter(
                np.append(sample.real, sample.imag), errors, 0.1 * pixel, 2 * pixel
            )
        variance = error**2 + scatter**2
        loss = np.sum(np.log(variance) + 3 * np.log1p(np.abs(residuals) ** 2 / (4 * variance)))
        failure_count += 1
        # Among few sources, one that moved can favor a wrong model.
        if loss < best_loss - (3 if len(new) > 12 else 8):
            precision = float(weights.sum() ** -0.5 / scale)
            best = Match(transform, model, initial.origin, new, ref, scatter / scale, precision)
            best_loss, failure_count = loss, 0
    assert best is not None
    return best
