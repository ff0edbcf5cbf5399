"""Moving objects: linear tracklets over three epochs, or displaced pairs in one difference.

Both can occur by coincidence, so a match is accepted only if the expected number of false matches
at the local candidate density is small.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from dia_tools.core.arrays import Array
from dia_tools.core.table import Table
from dia_tools.group.motion import MAX_FLUX_RATIO, Detections
from dia_tools.score.grouping import compute_ranks, group_rows, list_group_members
from dia_tools.score.matching import RUN_COLUMNS, get_signs

# Limits on the expected number of false matches per detection and epoch triplet
MAX_TRACKLET_FALSE_RATE = 2e-4
MAX_CONFIRMED_FALSE_RATE = 3e-3  # if a fourth epoch confirms the tracklet
MAX_DIPOLE_FALSE_RATE = 0.01
_ENDPOINT_COUNT = 32  # nearest neighbors tested as the last point of a tracklet
_FIELD_MARGIN = 3600  # maximum gap between frames of one field, in arcseconds or pixels


def find_tracks(
    table: Table,
    positions: Array,
    epochs: Array,
    visit_rows: Array,
    objects: Array,
    radius: float,
    link_pairs: bool = True,
) -> tuple[Array, Array]:
    """Return the track index of each row, or -1, and its velocity in `positions` per hour.

    `visit_rows` indexes one row per object and epoch, so that multiple methods count once.
    `link_pairs` enables displaced pairs, whose velocity is NaN.
    """
    accepted, epoch_counts = table.get("is_real") != 0, np.bincount(objects[visit_rows])
    eligible = accepted & (get_signs(table) >= 0)
    times, flux = table.get("mjd") * 24, np.abs(table.get("flux"))
    if np.isfinite(table.get("zp")).all():
        flux = flux * 10 ** (-0.4 * table.get("zp"))
    rows = visit_rows[((get_signs(table) >= 0) & np.isfinite(times))[visit_rows]]
    rows = rows[np.argsort(times[rows], kind="stable")]
    detections = Detections(
        times[rows], positions[rows], flux[rows], objects[rows], epoch_counts, radius
    )
    rows = rows[eligible[rows] & (epoch_counts[objects[rows]] < 3)]  # slow objects may link twice
    frames = [rows[indices] for indices in list_group_members(compute_ranks(epochs[rows]))]
    tracklets = _select_significant_tracklets(
        list(_find_tracklets(frames, positions, times, flux, radius)), len(table)
    )

    # Links join objects, so all detections of an object share its track.
    links = [np.empty((0, 2), int)]
    velocities = np.full((len(epoch_counts), positions.shape[1]), np.nan)
    for seed in (*objects[tracklets], *detections.find_drifting_objects()[:, None]):
        if np.isfinite(velocities[seed]).all():
            continue
        members, motion = detections.extend_track(np.unique(seed))
        length = np.linalg.norm(motion.coefficients[1]) * (motion.end - motion.start)
        if length > 2 * radius and motion.scatter < radius / 2:
            velocities[members] = motion.coefficients[1]
            links.append(np.column_stack([members[1:], members[:-1]]))
    if link_pairs:
        is_single = eligible & (epoch_counts[objects] == 1)
        pairs = _find_displaced_pairs(table, positions, is_single, accepted, radius)
        links += [objects[rows] for rows in pairs]
    edges = np.concatenate(links)
    graph = coo_array((np.ones(len(edges)), edges.T), shape=(len(table), len(table)))
    linked = np.isin(objects, edges)
    tracks = np.full(len(table), -1)
    tracks[linked] = compute_ranks(connected_components(graph, directed=False)[1][objects[linked]])
    return tracks, velocities[objects]


def _find_tracklets(
    frames: list[Array], positions: Array, times: Array, flux: Array, radius: float
) -> Iterator[tuple[Array, Array]]:
    """Yield (n, 3) row indices of constant-velocity triplets, and their expected false matches.

    Each epoch is combined with two of the next three epochs of the same field.
    """
    frames = sorted(frames, key=lambda rows: times[rows[0]])
    trees = [KDTree(positions[rows]) for rows in frames]
    frame_times = np.array([times[rows[0]] for rows in frames])
    lower_bounds = np.array([tree.mins for tree in trees])
    upper_bounds = np.array([tree.maxes for tree in trees])
    for a, starts in enumerate(frames):
        window = slice(a + 1, a + 5000)
        gaps = np.maximum(
            lower_bounds[window] - upper_bounds[a], lower_bounds[a] - upper_bounds[window]
        ).max(axis=1)
        is_eligible = (gaps < _FIELD_MARGIN) & (frame_times[window] > frame_times[a])
        for b, c in combinations(a + 1 + np.flatnonzero(is_eligible)[:3], 2):
            if frame_times[b] == frame_times[c]:
                continue
            ranks = np.arange(1, min(_ENDPOINT_COUNT, len(frames[c])) + 1)
            distance, ends = trees[c].query(positions[starts], ranks)
            time_fraction = (frame_times[b] - frame_times[a]) / (frame_times[c] - frame_times[a])
            origins = positions[starts, None]
            predicted = origins + time_fraction * (trees[c].data[ends] - origins)
            residual, midpoints = trees[b].query(predicted, distance_upper_bound=radius)
            i, j = np.nonzero((residual < radius) & (distance > 2 * radius))
            rows = np.column_stack([starts[i], frames[b][midpoints[i, j]], frames[c][ends[i, j]]])
            area = np.pi * np.maximum(residual[i, j], radius / 10) ** 2
            false_rate = ranks[j] * area * _estimate_density(trees[b], predicted[i, j])
            has_flux_mismatch = flux[rows].max(axis=1) > MAX_FLUX_RATIO * flux[rows].min(axis=1)
            is_valid = (false_rate < MAX_CONFIRMED_FALSE_RATE) & ~has_flux_mismatch
            yield rows[is_valid], false_rate[is_valid]


def _select_significant_tracklets(batches: list[tuple[Array, Array]], row_count: int) -> Array:
    """Return the tracklets that are significant alone or share two detections with another."""
    if not batches:
        return np.empty((0, 3), int)
    rows, false_rate = map(np.concatenate, zip(*batches, strict=True))
    segments = compute_ranks((rows[:, [0, 0, 1]] * row_count + rows[:, [1, 2, 2]]).ravel())
    confirmed = (np.bincount(segments)[segments] > 1).reshape(-1, 3).any(axis=1)
    return rows[confirmed | (false_rate < MAX_TRACKLET_FALSE_RATE)]


def _find_displaced_pairs(
    table: Table, positions: Array, eligible: Array, accepted: Array, radius: float
) -> Iterator[Array]:
    """Yield (n, 2) row indices of opposite sign and similar flux, beyond registration error."""
    sign, flux = get_signs(table), np.abs(table.get("flux"))
    is_significant = ~(np.abs(table.get("snr")) < 7)
    for rows in list_group_members(group_rows(table, RUN_COLUMNS)[0]):
        positive = rows[eligible[rows] & is_significant[rows] & (sign[rows] > 0)]
        negative = rows[accepted[rows] & (sign[rows] < 0)]
        if len(positive) and len(negative):
            tree = KDTree(positions[negative])
            displacement, nearest = tree.query(positions[positive])
            pairs = np.column_stack([positive, negative[nearest]])
            has_similar_flux = flux[pairs].max(axis=1) < 1.3 * flux[pairs].min(axis=1)
            # About 10% of unrelated neighbors pass the flux test.
            false_rate = (
                0.1 * np.pi * displacement**2 * _estimate_density(tree, positions[positive])
            )
            is_in_range = (displacement > 2 * radius) & (displacement < 15 * radius)
            yield pairs[has_similar_flux & is_in_range & (false_rate < MAX_DIPOLE_FALSE_RATE)]


def _estimate_density(tree: KDTree, positions: Array) -> Array:
    """Return the surface density of `tree` at `positions`, excluding the nearest point."""
    count = min(12, tree.n)
    radius = tree.query(positions, [count])[0][:, 0]
    return (count - 1) / (np.pi * np.maximum(radius, 1e-9) ** 2)
