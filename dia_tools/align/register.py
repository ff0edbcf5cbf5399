"""Two images to a pair: match their sources, revise both, and resample the reference."""

import warnings
from dataclasses import replace

import numpy as np

from dia_tools.align.initial_transforms import InitialTransform
from dia_tools.align.matching import Match, verify_transform
from dia_tools.align.sky_match import compute_pair_evidence, match_sky, select_populations
from dia_tools.align.warp import warp_image
from dia_tools.core.errors import DiaWarning
from dia_tools.core.frame import Frame, Metadata
from dia_tools.core.image import Image, Pair, Registration
from dia_tools.core.threads import parallel_map
from dia_tools.core.transform import Transform
from dia_tools.core.wcs import fit_wcs, make_fit_grid
from dia_tools.numerics.robust import compute_median
from dia_tools.prepare.frame import MAX_REVISIONS, differ_in_width, prepare, revise_image

_SAME_GRID_RANGE = 0.02, 0.1  # pixels rms below which resampling would do more harm than good
_WCS_TOLERANCE = 1.0  # pixels by which two WCSs may disagree
_MAX_OFFSET = 1e9  # pixels; stands for a position in the far hemisphere


def align(ref: Frame | Image, new: Frame | Image, overwrite: bool = False) -> Pair:
    """Return `ref` on the grid of `new`. Raises DataError unless the sources verify a match.

    Prepared images are used as they are. With `overwrite`, the frames' pixel arrays are reused.
    """
    images = parallel_map(lambda frame: prepare(frame, overwrite), (new, ref))
    if images[0].meta.image_id in (members := images[1].meta.member_ids):
        warnings.warn(
            f"{new.meta.name} is one of the {len(members)} frames of {ref.meta.name}, so a change "
            f"that is only in it is measured about {1 / len(members):.0%} too small",
            DiaWarning,
            stacklevel=1,
        )
    return register(images[0], images[1])


def register(image: Image, counterpart: Image, is_same_grid: bool = False) -> Pair:
    """Return both images, revised by each other's sources, on the grid of `image`.

    With `is_same_grid`, the counterpart is only checked to lie on that grid, and not resampled.
    """
    match = match_sky(image, counterpart, is_same_grid)
    new, ref = image, counterpart
    for _ in range(MAX_REVISIONS):
        previous, evidence = (new, ref), compute_pair_evidence(new, ref, match)
        new, ref = parallel_map(
            lambda item: revise_image(*item), zip(previous, evidence, strict=True)
        )
        if not any(
            differ_in_width(a.fwhm, b.fwhm) for a, b in zip((new, ref), previous, strict=True)
        ):
            break
        if (refitted := _refit_match(match, new, ref)) is None:
            break
        match = refitted
    # Order by the lower S/N, so that a bright transient does not promote its host.
    points = match.new.points[np.argsort(-np.minimum(match.new.snr, match.ref.snr), kind="stable")]
    new = replace(new, meta=_choose_wcs(new, ref.meta, match))
    transform, model = (
        (Transform.identity(new.shape), "identity") if is_same_grid else _snap_to_grid(match)
    )
    if model != "identity" or ref.shape != new.shape:
        ref = warp_image(
            ref, transform, points.mean(axis=0), is_integer=transform is not match.transform
        )
    return Pair(
        new, ref, points, Registration(model, match.origin, len(points), match.scatter), transform
    )


def _refit_match(match: Match, new: Image, ref: Image) -> Match | None:
    """Return `match` for images whose sources have been measured again."""
    initial = InitialTransform(match.transform, match.origin, 0)
    lists = next(select_populations(new)), next(select_populations(ref))
    refined = verify_transform(initial, *lists)
    if refined is None:
        return None
    return replace(refined, model=match.model if refined.model == "shift" else refined.model)


def _snap_to_grid(match: Match) -> tuple[Transform, str]:
    """Return the transform and its model's name, as an integer shift if it is close to one."""
    offsets = match.transform(match.new.points) - match.new.points
    shift = np.rint(offsets.mean(axis=0))
    remainder = np.sqrt(np.mean(np.sum((offsets - shift) ** 2, axis=1)))
    if remainder > np.clip(3 * match.precision, *_SAME_GRID_RANGE):
        return match.transform, match.model
    transform = Transform.identity(match.transform.shape).translate(*shift)
    return transform, "whole-pixel shift" if shift.any() else "identity"


def _choose_wcs(new: Image, ref: Metadata, match: Match) -> Metadata:
    """Return the metadata of `new`, with the reference's WCS if its own is missing or contradicts
    that one. A reference usually has a plate solution, but a new frame only a pointing."""
    if ref.wcs is None or new.meta.is_wcs_verified:
        return new.meta
    if new.meta.wcs is not None:
        mapped = np.column_stack(ref.wcs.to_pixels(*new.meta.wcs.to_sky(*match.new.points.T)))
        errors = np.nan_to_num(np.hypot(*(mapped - match.ref.points).T), nan=np.inf)
        scale = max(np.sqrt(match.transform.compute_area(match.new.points[:1])[0]), 1)
        offset = compute_median(errors.clip(0, _MAX_OFFSET)) / scale
        if offset < _WCS_TOLERANCE + 3 * compute_median(match.ref.error) / scale:
            return new.meta
        warnings.warn(
            f"{new.meta.name}: its WCS is {offset:.3g} px from that of {ref.name}, which is used "
            "instead; dia-calibrate verifies a WCS against a catalog",
            DiaWarning,
            stacklevel=1,
        )
    wcs = fit_wcs(*ref.wcs.to_sky(*match.transform(make_fit_grid(new.shape)).T), new.shape)
    return (
        new.meta if wcs is None else replace(new.meta, wcs=wcs, is_wcs_verified=ref.is_wcs_verified)
    )
