"""Matching of objects to known stars and asteroids."""

import warnings
from collections.abc import Iterable

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.errors import DiaWarning
from dia_tools.core.table import Table
from dia_tools.group.observations import Objects
from dia_tools.group.sky import offset_positions
from dia_tools.rank.neighbors import find_group_minima, find_sky_pairs
from dia_tools.score.grouping import list_group_members, take_or_missing

_MAX_EXTRAPOLATION = 12  # hours
_MOTION_ERROR = 0.05  # fraction of the extrapolated path: curvature and diurnal parallax
_MAX_POSITION_ERROR = 30  # arcseconds; a larger circle would veto unrelated objects


def match_vetoes(objects: Objects, catalogs: Iterable[Table], radius: float) -> dict[str, Array]:
    """Return the veto columns for the nearest source of the `read_vetoes` tables `catalogs`.

    A star vetoes an object within `radius` arcseconds. Asteroids veto an object only if each of its
    detections coincides with one, since an asteroid may pass over a real transient.
    """
    positions, detections = objects.compute_positions(), objects.detections
    parts, asteroid_tables = [], []
    for sources in catalogs:
        if "ra_rate" in sources:
            asteroid_tables.append(sources)
            continue
        radii = np.full(len(sources), radius)
        neighbors = find_sky_pairs(positions, (sources["ra"], sources["dec"]), radii)
        parts.append(_list_matches("catalog", sources, *neighbors))
    if asteroid_tables:
        asteroids = Table.concatenate(asteroid_tables)
        rows, sources, separations = _match_asteroids(detections, asteroids, radius)
        unmatched_objects = np.delete(detections["object"], rows)
        matches = _list_matches(
            "asteroid", asteroids, detections["object"][rows], sources, separations
        )
        parts.append(matches.take(~np.isin(matches["object"], unmatched_objects)))
    pairs = Table.concatenate(parts)
    best = find_group_minima(pairs["object"], pairs["veto_separation"], len(objects))
    return {name: take_or_missing(pairs[name], best) for name in pairs.columns if name != "object"}


def _list_matches(
    reason: str, sources: Table, object_indices: Array, rows: Array, separations: Array
) -> Table:
    """Return the veto columns for the pairs of `object_indices` and `rows` of `sources`."""
    columns = {"object": object_indices, "veto_reason": np.full(len(rows), reason, object)}
    return Table({**columns, "veto_name": sources["name"][rows], "veto_separation": separations})


def _match_asteroids(detections: Table, asteroids: Table, radius: float) -> tuple[Array, ...]:
    """Return the detection, asteroid and separation of each pair, at the time of the detection."""
    epochs, epoch_indices = np.unique(detections.get_required("mjd"), return_inverse=True)
    parts, covered_count = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))], 0
    for mjd, rows in zip(epochs, list_group_members(epoch_indices), strict=True):
        hours = 24 * (mjd - asteroids["mjd"])
        indices = np.flatnonzero(np.abs(hours) <= _MAX_EXTRAPOLATION)
        covered_count += len(indices) > 0
        nearby = asteroids.take(indices)
        east, north = (nearby[name] * hours[indices] for name in ("ra_rate", "dec_rate"))
        error = nearby["position_error"] + _MOTION_ERROR * np.hypot(east, north)
        pair_rows, sources, separations = find_sky_pairs(
            (detections["ra"][rows], detections["dec"][rows]),
            offset_positions(nearby["ra"], nearby["dec"], east, north),
            radius + np.minimum(error, _MAX_POSITION_ERROR),
        )
        parts.append((rows[pair_rows], indices[sources], separations))
    if len(asteroids) and covered_count < len(epochs):
        warnings.warn(
            f"{len(epochs) - covered_count} of {len(epochs)} epochs have no asteroid positions "
            f"within {_MAX_EXTRAPOLATION} hours; give a --veto list for each night",
            DiaWarning,
            stacklevel=1,
        )
    return tuple(map(np.concatenate, zip(*parts, strict=True)))
