"""Light curves for the report, from forced photometry or else from linked detections."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.table import Table
from dia_tools.group.observations import collect_objects
from dia_tools.group.positions import compute_default_radius, compute_points, has_sky_position
from dia_tools.report.files import get_row_ids
from dia_tools.report.json_values import convert_to_json_list
from dia_tools.score.grouping import list_group_members
from dia_tools.score.matching import find_nearest_within, match_truth

type Curve = dict[str, Any]
_PHOTOMETRY_COLUMNS = (
    *("image_id", "id", "x", "y", "mjd", "flux", "flux_err", "mag_limit", "zp", "flags"),
)
# The points of a curve by its rank; they bound the size of a page of 5,000 objects.
_POINT_COUNTS, _RANK_EDGES = (1000, 200, 60), (50, 500)
_EXTREME_FRACTION = 0.1  # of the points of a thinned curve


def is_photometry(table: Table) -> bool:
    """Return whether `table` is the output of dia-phot rather than a candidate table."""
    return all(name in table for name in _PHOTOMETRY_COLUMNS) and "sign" not in table


def build_light_curves(
    candidates: Table, objects: Sequence[Array], photometry: Sequence[Table]
) -> tuple[list[Curve], Array]:
    """Return the curves, and the curve index or -1 of each of `objects`, which list their rows."""
    curves: list[Curve] = []
    curve_by_row = np.full(len(candidates), -1)
    for table in photometry:
        names = get_row_ids(table)
        targets, rows = collect_objects(table).indices, _match_photometry(candidates, table)
        curve_by_row[rows >= 0] = len(curves) + targets[rows[rows >= 0]]
        ranks = {curve_by_row[rows].max(): rank for rank, rows in enumerate(objects)}
        for group in list_group_members(targets):
            rank = ranks.get(len(curves), len(curves))
            curves.append(build_curve(table.take(group), names[group[0]], rank))
    indices = np.array([curve_by_row[rows].max() for rows in objects], int)
    for rank, rows in enumerate(objects):
        if indices[rank] < 0 and len(rows) > 1 and "flux" in candidates:
            indices[rank] = len(curves)
            curves.append(build_curve(candidates.take(np.sort(rows)), None, rank))
    return curves, indices


def _match_photometry(candidates: Table, photometry: Table) -> Array:
    """Return the index of a `photometry` row at each candidate's position, or -1."""
    if not len(candidates):
        return np.empty(0, int)
    if has_sky_position(candidates).all() and has_sky_position(photometry).all():
        points, targets = (compute_points(table, True) for table in (candidates, photometry))
        return find_nearest_within(points, targets, compute_default_radius(candidates, on_sky=True))
    if "object_id" in candidates and "object_id" in photometry:  # the tables of one series
        rows = {key: row for row, key in enumerate(photometry["object_id"].tolist())}
        return np.array([rows.get(key, -1) for key in candidates["object_id"].tolist()], int)
    valid_rows = np.flatnonzero(np.isfinite(photometry["x"] + photometry["y"]))
    rows = match_truth(candidates, photometry.select(["image_id", "x", "y"]).take(valid_rows))
    return np.append(valid_rows, -1)[rows]


def build_curve(rows: Table, target: str | None, rank: int) -> Curve:
    """Return the page's curve of `rows`: forced photometry of `target`, or detections if None."""
    zp, mjd = rows.get("zp"), rows.get("mjd")
    # Forced fluxes share one zero point; detection fluxes are in per-frame units.
    is_scaled = target is not None or bool(np.isfinite(zp).all())
    scale = 10 ** (0.4 * (zp[0] - zp)) if is_scaled and target is None else 1
    is_timed = bool(np.isfinite(mjd).mean() > 0.5 and np.nanmax(mjd) > np.nanmin(mjd))
    times = mjd if is_timed else np.arange(len(rows)) + 1.0
    flux, error = rows["flux"] * scale, rows.get("flux_err") * scale
    measured = np.flatnonzero(np.isfinite(flux + times))
    count = _POINT_COUNTS[np.searchsorted(_RANK_EDGES, rank, "right")]
    shown = measured[_thin_points(flux[measured], error[measured], count)]
    filters = rows["filter"][shown].tolist() if "filter" in rows else []
    start = float(np.floor(np.nanmin(times))) * is_timed
    return {
        "target": target,
        "scaled": is_scaled,
        "start": start if is_timed else None,
        "count": len(measured),
        "time": np.round(times[shown] - start, 5).tolist(),
        "flux": convert_to_json_list(flux[shown], 5),
        "error": convert_to_json_list(error[shown], 3),
        "filter": filters if len(set(filters)) > 1 else filters[:1],
    }


def _thin_points(flux: Array, error: Array, count: int) -> Array:
    """Return at most `count` indices: evenly spaced ones, and those of the most deviant fluxes."""
    if len(flux) <= count:
        return np.arange(len(flux))
    extreme_count = int(_EXTREME_FRACTION * count)
    extremes = np.argsort(-np.abs(flux - np.median(flux)) / error, kind="stable")[:extreme_count]
    return np.union1d(extremes, np.linspace(0, len(flux) - 1, count - extreme_count).astype(int))
