"""Measurements of the surroundings of a candidate: masks, edges, trails and neighbors."""

import math

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.columns.measurements import FLANK_RADII
from dia_tools.core.mask import BAD, BLEED, COSMIC, NO_DATA, SATURATED
from dia_tools.core.table import Table
from dia_tools.detect.cutouts import Cutouts, flatten_stamps
from dia_tools.numerics.neighbors import find_close_pairs
from dia_tools.numerics.robust import compute_quantile
from dia_tools.numerics.stamps import cut_stamps, make_offsets, sample_stamps

SEARCH_RADIUS = 10  # FWHM; for neighbors, masked pixels and edges
_NEIGHBOR_SNR = 5  # fixed, so that the count does not depend on a lower detection threshold
_RAY_ANGLES = np.arange(32) * (2 * np.pi / 32)
_RAY_RADII = np.array([1.5, 2.25, 3, 4, 5, 6])  # FWHM


def count_neighbors(candidates: Table, fwhm: float) -> Array:
    """Return the number of other significant candidates within SEARCH_RADIUS × `fwhm` of each."""
    points = np.column_stack([candidates["x"], candidates["y"]])
    is_significant = np.abs(candidates["snr"]) >= _NEIGHBOR_SNR
    counts = [
        np.bincount(
            find_close_pairs(batch, points[is_significant], SEARCH_RADIUS * fwhm)[0],
            minlength=len(batch),
        )
        for batch in np.array_split(points, min(len(points) // 500 + 1, 32))  # limits memory
    ]
    return np.concatenate(counts) - 1.0 * is_significant


def measure_surroundings(cutouts: Cutouts) -> dict[str, Array]:
    core = cutouts.distance <= max(0.75 * cutouts.fwhm, 1.5)
    neighborhood = cutouts.distance <= 3 * cutouts.fwhm

    def compute_masked_fraction(bits: int, area: Array) -> Array:
        return flatten_stamps((cutouts.mask & bits != 0) & area).sum(axis=1) / flatten_stamps(
            area
        ).sum(axis=1)

    max_distance = SEARCH_RADIUS * cutouts.fwhm
    radius = min(math.ceil(max_distance), 128)
    distance = np.hypot(*make_offsets(radius)).astype(np.float32)
    mask = cut_stamps(cutouts.difference.mask, cutouts.x, cutouts.y, radius, NO_DATA)

    def measure_distance(bits: int) -> Array:
        result = np.full(len(mask), max_distance)
        indices = np.flatnonzero(np.bitwise_or.reduce(flatten_stamps(mask), axis=1) & bits)
        result[indices] = np.where(mask[indices] & bits, distance, max_distance).min(axis=(1, 2))
        return result

    return {
        "masked_core": compute_masked_fraction(0xFF & ~COSMIC, core),
        "cosmic_core": compute_masked_fraction(COSMIC, core),
        "masked_near": compute_masked_fraction(0xFF, neighborhood),
        "saturation_distance": measure_distance(SATURATED | BLEED),
        "edge_distance": measure_distance(NO_DATA),
        "cosmic_distance": measure_distance(COSMIC),
        "bad_distance": measure_distance(BAD),
        **_measure_flanks(cutouts),
        **_measure_rays(cutouts),
    }


def _measure_flanks(cutouts: Cutouts) -> dict[str, Array]:
    """Sample the flux map at opposite points around each candidate.

    On a trail, a bad column or the edge of a ghost, one pair equals the central flux unless a point
    source is superimposed.
    """
    flux = cutouts.score * cutouts.cut_plane(cutouts.difference.flux_error)
    dx, dy = (phase[:, None] for phase in cutouts.phase)
    columns = {}
    for name, radius in FLANK_RADII.items():
        offsets = min(radius * cutouts.fwhm, cutouts.radius - 2) * np.exp(1j * _RAY_ANGLES)
        ring = sample_stamps(flux, dx + offsets.real, dy + offsets.imag)
        forward, backward = np.split(ring, 2, axis=1)
        columns[f"{name}_flank_flux"] = (forward + backward).max(axis=1) / 2
        columns[f"{name}_ridge_flux"] = np.minimum(forward, backward).max(axis=1)
        columns[f"{name}_valley_flux"] = (forward + backward).min(axis=1) / 2
    return columns


def _measure_rays(cutouts: Cutouts) -> dict[str, Array]:
    """Sample the score along rays from each candidate.

    The median along a ray rejects a single neighbor but responds to trails, spikes and bad columns.
    """
    plane, radii = cutouts.difference.score, cutouts.fwhm * _RAY_RADII[:, None]
    height, width = plane.shape
    x = cutouts.x[:, None, None] + radii * np.cos(_RAY_ANGLES)
    y = cutouts.y[:, None, None] + radii * np.sin(_RAY_ANGLES)
    row, column = (
        np.rint(coordinate).astype(int).clip(0, length - 1)
        for coordinate, length in ((y, height), (x, width))
    )
    score = np.nan_to_num(plane[row, column]) * cutouts.sign[:, None, None]
    rays = compute_quantile(score[:, 1:].transpose(0, 2, 1))
    forward, backward = np.split(rays, 2, axis=1)
    return {
        "ring_score": compute_quantile(score[:, 0]),
        "ring_peak": score[:, 0].max(axis=1),
        "ray_score": rays.max(axis=1),
        "ridge_score": np.minimum(forward, backward).max(axis=1),
        "field_score": compute_quantile(flatten_stamps(score[:, 2:])),
        "field_scatter": compute_quantile(np.abs(flatten_stamps(score[:, 2:])), 0.6827),
    }
