"""Matching of the sky in the presence of detector artifacts, and the evidence that it yields."""

from collections.abc import Iterator

import numpy as np

from dia_tools.align.correlation import correlate_images
from dia_tools.align.initial_transforms import InitialTransform, compute_wcs_transform
from dia_tools.align.matching import (
    Match,
    find_match,
    refine_transform,
    select_overlap,
    verify_transform,
)
from dia_tools.align.source_list import SourceList
from dia_tools.core.arrays import Array
from dia_tools.core.errors import DataError
from dia_tools.core.image import Image
from dia_tools.core.transform import Transform
from dia_tools.numerics.neighbors import find_close_pairs, match_mutual_nearest
from dia_tools.numerics.robust import compute_median
from dia_tools.prepare.star_model import FIXED_EVIDENCE, UNMATCHED_EVIDENCE

_FIXED_RADIUS = 0.6  # pixels within which a source has not moved on the detector
_BRIGHT_SNR = 15  # a source of this S/N is detected in any comparable frame
_BRIGHT_COUNT = 1000
_SECURE_SNR = 8  # a source of this expected S/N is rarely missed
_MATCHED_EVIDENCE = 0.02  # an artifact has a counterpart only by chance
_SIZE_CHANGE = 0.15  # of ln FWHM
_EMPTY_FRACTION = 0.1  # of the other frame's stars; so few may be clusters of hot pixels
_WIDTH_RATIO = 1.25  # between sizes that belong to different populations
_MIN_ORPHANS, _ORPHAN_FRACTION = 8, 0.2  # unmatched sources that contradict an identity match


def select_populations(image: Image) -> Iterator[SourceList]:
    """Yield the subsets of sources that may be the sky, most probable first."""
    sources = SourceList.from_image(image)
    is_sky = image.sources.artifact_probability[sources.rows] < 0.5
    yield sources.take(is_sky)
    yield sources.take(sources.size > _WIDTH_RATIO * image.fwhm)  # if the "stars" are artifacts
    yield sources  # if the "artifacts" are stars


def match_sky(new: Image, ref: Image, is_same_grid: bool = False) -> Match:
    """Return the match of the sky in two images; with `is_same_grid`, only near the identity."""
    names = f"{ref.meta.name} and {new.meta.name}"
    new_lists, ref_lists = list(select_populations(new)), list(select_populations(ref))
    identity = InitialTransform(Transform.identity(new.shape), "identity", 0)
    for new_index, ref_index in ((0, 0), (1, 0), (0, 1), (1, 1), (2, 2)):
        lists = new_lists[new_index], ref_lists[ref_index]
        if is_same_grid and (match := verify_transform(identity, *lists)):
            return match
        if not is_same_grid and (
            match := find_match(*lists, is_exhaustive=new_index + ref_index == 0)
        ):
            return _reject_fixed_pattern(match, new_lists[-1], ref_lists[-1], names)
    if not is_same_grid:
        start = compute_wcs_transform(new_lists[0], ref_lists[0]) or identity.transform
        if (transform := correlate_images(new, ref, start)) is not None:
            initial = InitialTransform(transform, "correlation", 0)
            if match := refine_transform(initial, new_lists[0], ref_lists[0]):
                return _reject_fixed_pattern(match, new_lists[-1], ref_lists[-1], names)
    for image, other in ((ref, new), (new, ref)):
        count, other_count = (np.sum(i.sources.star_probability > 0.5) for i in (image, other))
        if count <= _EMPTY_FRACTION * other_count:
            raise DataError(
                f"{image.meta.name}: no stars that match: {count} star-like sources, against "
                f"{other_count} in {other.meta.name}; is it a dark, a flat field or overcast?"
            )
    if is_same_grid:
        raise DataError(
            f"{names}: their stars do not lie on the same pixels; resample the template first, or "
            "use dia-subtract, which aligns"
        )
    advice = "and that each WCS is right" if new.meta.wcs and ref.meta.wcs else "or give both a WCS"
    raise DataError(
        f"{names}: no trustworthy match between their {len(ref.sources)} and {len(new.sources)} "
        f"sources; check that they show the same field, {advice}"
    )


def _reject_fixed_pattern(match: Match, new: SourceList, ref: SourceList, names: str) -> Match:
    """Return `match`, unless it pairs artifacts that are fixed on the detector and not the sky."""
    if match.compute_displacements(match.new.points).max() > _FIXED_RADIUS:
        return match
    rows = match_mutual_nearest(new.points, ref.points, new.fwhm / 2)
    distances = np.hypot(*(new.points[rows[0]] - ref.points[rows[1]]).T)
    is_fixed = distances < _FIXED_RADIUS / 3 + 3 * np.hypot(new.error[rows[0]], ref.error[rows[1]])
    fixed = new.take(rows[0][is_fixed]), ref.take(rows[1][is_fixed])
    if not fixed[0]:
        return match
    others = new.exclude(fixed[0]), ref.exclude(fixed[1])
    # Long lists are truncated, at a different depth in each frame.
    limits = [max(_BRIGHT_SNR, s.snr[_BRIGHT_COUNT:][:1].sum()) for s in (new, ref)]
    bright = [
        s.take((s.snr > limit) & ~s.is_flagged) for s, limit in zip(others, limits, strict=True)
    ]
    fixed_count, fixed_size = np.sum(fixed[0].snr > limits[0]), compute_median(fixed[0].size)
    is_narrower = _WIDTH_RATIO * fixed_size < compute_median(bright[0].size)
    min_orphans = max(_MIN_ORPHANS, _ORPHAN_FRACTION * fixed_count)
    if min(map(len, bright)) < (3 if is_narrower else min_orphans):
        return match
    wider = [sources.take(sources.size > _WIDTH_RATIO * fixed_size) for sources in others]
    if (
        sky := find_match(*others, is_exhaustive=False) or find_match(*wider, is_exhaustive=False)
    ) is not None:
        # In a crowded field the others are blends, whose centroids scatter without a net motion.
        displacements = sky.compute_displacements(sky.new.points)
        has_moved = displacements.max() > (
            0.3 if is_narrower and len(sky.new) >= _MIN_ORPHANS / 2 else 3
        )
        return sky if has_moved and compute_median(displacements) > 2.5 * sky.scatter else match
    # Sources that are too wide for cosmic rays and have nothing nearby in the other frame.
    orphan_counts = [
        np.sum(
            ~np.isin(
                np.arange(len(sources)),
                find_close_pairs(sources.points, other.points, sources.fwhm)[0],
            )
            & (_WIDTH_RATIO * sources.size > np.quantile(matched.size, 0.75))
        )
        for sources, other, matched in zip(bright, (ref, new), fixed, strict=True)
    ]
    if min(orphan_counts) >= min_orphans:
        raise DataError(
            f"{names}: only defects fixed on the detector match, while {min(orphan_counts)} bright "
            "sources in each frame have no counterpart; check that they show the same field"
        )
    return match


def compute_evidence(
    image: Image, overlap: SourceList, matched: SourceList, has_moved: Array, detection_limit: float
) -> Array:
    """Return P(match result | artifact) / P(match result | sky) for each source of `image`.

    `overlap` are the sources that the counterpart covers; it would have detected those with an
    S/N above `detection_limit`. A match is evidence only if the source `has_moved` on the detector.
    """
    evidence = np.ones(len(image.sources))
    evidence[overlap.rows[overlap.snr > max(detection_limit, _SECURE_SNR)]] = UNMATCHED_EVIDENCE
    evidence[matched.rows] = np.where(has_moved, _MATCHED_EVIDENCE, 1)
    return evidence


def compute_pair_evidence(new: Image, ref: Image, match: Match) -> list[Array]:
    """Return the evidence for the sources of both images, including those fixed on the detector."""
    lists = SourceList.from_image(new), SourceList.from_image(ref)
    radius = max(2.0, lists[1].fwhm / 2)
    rows = match_mutual_nearest(match.transform(lists[0].points), lists[1].points, radius)
    matched = [sources.take(indices) for sources, indices in zip(lists, rows, strict=True)]
    has_moved = match.compute_displacements(matched[0].points) > radius
    # An artifact has the same size in both frames, while stars follow the seeing.
    has_moved |= np.abs(np.log(matched[0].size / matched[1].size)) > _SIZE_CHANGE
    overlaps = select_overlap(match.transform, *lists)
    depth = compute_median(match.new.snr / match.ref.snr)
    evidence = [
        compute_evidence(image, overlap, sources, has_moved, _SECURE_SNR * ratio)
        for image, overlap, sources, ratio in zip(
            (new, ref), overlaps, matched, (depth, 1 / depth), strict=True
        )
    ]

    others = [sources.exclude(m) for sources, m in zip(lists, (match.new, match.ref), strict=True)]
    rows = match_mutual_nearest(others[0].points, others[1].points, _FIXED_RADIUS)
    is_fixed = match.compute_displacements(others[0].points[rows[0]]) > _FIXED_RADIUS
    expected = len(others[0]) * len(others[1]) * np.pi * _FIXED_RADIUS**2 / np.prod(new.shape)
    if is_fixed.sum() >= 4 + 10 * expected:
        for values, sources, indices in zip(evidence, others, rows, strict=True):
            values[sources.rows[indices[is_fixed]]] = FIXED_EVIDENCE
    return evidence
