"""Clustering of detections into objects by position."""

import numpy as np
from scipy.spatial import KDTree

from dia_tools.core.arrays import Array
from dia_tools.core.table import Table
from dia_tools.group.moving_objects import find_tracks
from dia_tools.group.positions import (
    compute_default_radius,
    compute_points,
    compute_position_angles,
    has_sky_position,
)
from dia_tools.score.grouping import compute_ranks, group_rows


def group_detections(
    table: Table, on_sky: bool, radius: float | None = None, link_pairs: bool = True
) -> Table:
    """Return `table` with object and track columns appended.

    `radius` is in arcseconds if `on_sky`, else in pixels. With `link_pairs`, a displaced
    positive-negative pair in one difference is a track too.
    """
    positions = compute_points(table, on_sky)
    radius = radius or compute_default_radius(table, on_sky)
    objects = _link_detections(table, positions, radius)
    epochs = group_rows(table, ["image_id" if "image_id" in table else "mjd"])[0]
    visit_rows = np.unique(objects * len(table) + epochs, return_index=True)[1]
    n_epochs = np.bincount(objects[visit_rows])[objects]
    tracks, velocities = find_tracks(
        table, positions, epochs, visit_rows, objects, radius, link_pairs
    )
    return table.with_columns(
        {
            "object_id": objects + 1,
            "n_epochs": n_epochs,
            "is_mover": tracks >= 0,
            "track_id": np.where(tracks >= 0, tracks + 1, np.nan),
            "track_speed": np.linalg.norm(velocities, axis=1),
            "track_angle": compute_position_angles(positions, velocities),
        }
    )


def identify_objects(table: Table) -> Array:
    """Return an object identifier for each row of `table`, or NaN if it cannot be determined.

    Sky positions take precedence over `object_id`, which is unique only within one dia-group run.
    Pixel positions are the last choice, because frames may not share a grid.
    """
    on_sky = bool(len(table) and has_sky_position(table).all())
    has_pixels = len(table) and np.isfinite(table.get("x") + table.get("y")).all()
    if not on_sky and ("object_id" in table or not has_pixels):
        return table.get("object_id")
    return _link_detections(
        table, compute_points(table, on_sky), compute_default_radius(table, on_sky)
    )


def _link_detections(table: Table, positions: Array, radius: float) -> Array:
    """Return the 0-based object index of each of `positions`, in order of decreasing |snr|.

    The unassigned detection of highest |snr| seeds an object at the centroid of the unassigned
    detections within `radius`; each detection is then assigned to the nearest centroid. Unlike
    friends-of-friends, this does not chain in crowded fields. The cost is linear in the epoch count
    and the result is independent of row order.
    """
    if not len(positions):
        return np.zeros(0, int)
    order = np.lexsort((*positions.T, -np.nan_to_num(np.abs(table.get("snr")))))
    centers = positions[order]
    tree = KDTree(centers, copy_data=True)
    is_seed = tree.query(centers, [2], distance_upper_bound=2 * radius)[0][:, 0] > 2 * radius
    is_unassigned = ~is_seed
    for row in np.flatnonzero(is_unassigned):
        if is_unassigned[row]:
            neighbors = np.array(tree.query_ball_point(centers[row], radius))
            centers[row] = tree.data[neighbors[is_unassigned[neighbors]]].mean(axis=0)
            is_unassigned[tree.query_ball_point(centers[row], radius)] = is_unassigned[row] = False
            is_seed[row] = True
    return compute_ranks(KDTree(centers[is_seed]).query(positions)[1])
