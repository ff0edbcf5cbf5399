"""The objects of a series: detections, co-add peaks, stars and given positions, merged."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.table import Table
from dia_tools.group.motion import Motion
from dia_tools.group.objects import group_detections
from dia_tools.group.positions import compute_link_radius
from dia_tools.numerics.neighbors import find_close_pairs, match_mutual_nearest, select_separated
from dia_tools.numerics.stamps import FWHM_PER_SIGMA
from dia_tools.score.grouping import compute_ranks, list_group_members
from dia_tools.series.coadd import Peak
from dia_tools.series.reference import Reference

# Repeated detections make an object even if the classifier rejects each, unless it is certain.
_MIN_REJECTED_EPOCHS, _MIN_REJECTED_PROBABILITY = 3, 0.2
_REGISTRATION_ERROR = 0.05  # pixels per axis and epoch
_WING_RADIUS = 2.5  # FWHM within which a weak peak may be a residual of a strong source
_WING_FRACTION = 0.15  # of that source's flux
_STUDENT_DOF = 4
# The columns of an object, with their values where it has no detection.
_DEFAULTS = {
    **{"object_name": "", "object_origin": "", "x": np.nan, "y": np.nan, "position_err": np.nan},
    **{"p_real": np.nan, "is_real": np.nan, "n_epochs": 0.0, "coadd_snr": np.nan, "is_mover": 0.0},
    **{"track_speed": np.nan, "track_angle": np.nan, "motion": None, "coadd_stamp": ""},
    **{"stamp_epoch": -1, "stamp_row": -1},
}


@dataclass(frozen=True)
class Objects:
    """The objects, with object_id and the columns of `_DEFAULTS`."""

    table: Table
    radius: float  # of the linking, in the reference's pixels

    def compute_positions(self, mjd: float) -> Array:
        """Return the (n, 2) positions at `mjd`; NaN for a moving object outside its track."""
        points = np.column_stack([self.table["x"], self.table["y"]])
        for row in np.flatnonzero(self.table["is_mover"]):
            motion = self.table["motion"][row]
            is_tracked = motion.start <= mjd <= motion.end
            points[row] = motion.predict_positions(np.array([mjd]))[0] if is_tracked else np.nan
        return points

    def identify_points(self, points: Array, mjd: float) -> Array:
        """Return the object_id nearest to each of `points`, or NaN if none is within `radius`."""
        rows, objects, distance = find_close_pairs(points, self.compute_positions(mjd), self.radius)
        order = np.argsort(-distance, kind="stable")
        identifiers = np.full(len(points), np.nan)
        identifiers[rows[order]] = objects[order] + 1
        return identifiers


def build_objects(
    reference: Reference,
    detections: Table,
    peaks: Iterable[Peak],
    targets: Table,
    include_stars: bool,
    fwhm: float,
) -> Objects:
    """Return the `targets`, then the detected objects, the co-add `peaks` and the stars.

    `detections` has x, y on the reference's grid and flux in its units. A source that is in several
    of these sets is one object, at the target's position if it has one.
    """
    radius = compute_link_radius(fwhm)
    detections = _reject_wings(detections, fwhm)
    detected = _summarize_detections(reference, detections, radius)
    faint = _add_peaks(detected, detections, peaks, radius, fwhm)
    tables = [
        detected.take((detected["is_real"] > 0) | (detected["p_real"] > _MIN_REJECTED_PROBABILITY)),
        faint,
    ]
    if include_stars:
        stars = reference.sources[reference.stars]
        is_new = ~_is_near(stars, _get_fixed_points(Table.concatenate(tables)), radius)
        x, y = stars[is_new].T
        tables.append(_make_objects(len(x), object_origin="star", x=x, y=y))
    table = Table.concatenate(tables)
    points = np.column_stack([targets["x"], targets["y"]])
    rows, counterparts = match_mutual_nearest(points, _get_fixed_points(table), radius)
    given = _make_objects(len(targets), object_origin="target", **targets.columns)
    for name in _DEFAULTS.keys() - {"object_origin", "position_err", *targets.columns}:
        given[name][rows] = table[name][counterparts]
    others = table.take(np.setdiff1d(np.arange(len(table)), counterparts))
    table = Table.concatenate([given, others])
    return Objects(table.with_columns({"object_id": np.arange(1.0, len(table) + 1)}), radius)


def _make_objects(count: int, **columns: object) -> Table:
    """Return `count` objects with `columns`, which are arrays or scalars, and else `_DEFAULTS`."""
    table = {}
    for name, default in _DEFAULTS.items():
        table[name] = np.empty(count, type(default) if isinstance(default, int | float) else object)
        table[name][:] = columns.get(name, default)
    return Table(table)


def _get_fixed_points(objects: Table) -> Array:
    points = np.column_stack([objects["x"], objects["y"]])
    return np.where(objects["is_mover"][:, None] > 0, np.nan, points)


def _is_near(points: Array, others: Array, radius: float) -> Array:
    return np.isin(np.arange(len(points)), find_close_pairs(points, others, radius)[0])


def _reject_wings(detections: Table, fwhm: float) -> Table:
    """Return `detections` without the PSF residuals beside much stronger ones of their epoch."""
    is_wing = np.zeros(len(detections), bool)
    points, flux = np.column_stack([detections["x"], detections["y"]]), np.abs(detections["flux"])
    for rows in list_group_members(compute_ranks(detections["epoch"])):
        weak, strong, _ = find_close_pairs(points[rows], points[rows], _WING_RADIUS * fwhm)
        is_wing[rows[weak[flux[rows[weak]] < _WING_FRACTION * flux[rows[strong]]]]] = True
    return detections.take(~is_wing)


def _summarize_detections(reference: Reference, detections: Table, radius: float) -> Table:
    """Return a row for each fixed or moving object among `detections`, strongest first."""
    points = np.column_stack([detections["x"], detections["y"]])
    on_sky = reference.image.meta.wcs is not None
    ra, dec = reference.convert_to_sky(points).T
    detections = group_detections(
        detections.with_columns({"ra": ra, "dec": dec}),
        on_sky,
        radius * (reference.pixel_scale if on_sky else 1),
        link_pairs=False,  # a variable star near an artifact would lose its whole light curve
    )
    is_moving = detections["is_mover"] & (detections["flux"] > 0)
    keys = np.where(is_moving, -detections["track_id"], detections["object_id"])
    strength = np.abs(detections["snr"])
    groups = list_group_members(compute_ranks(keys))
    objects = []
    for rows in sorted(groups, key=lambda rows: -strength[rows].max()):
        members = detections.take(rows[np.argsort(-strength[rows], kind="stable")])
        epoch_count = len(np.unique(members["epoch"]))
        if not members["is_real"].any() and epoch_count < _MIN_REJECTED_EPOCHS:
            continue
        best = members["has_stamps"].argmax()
        columns = {
            "object_origin": "detection",
            "p_real": np.sort(members["p_real"])[-_MIN_REJECTED_EPOCHS:].mean(),
            "is_real": members["is_real"].max(),
            "n_epochs": epoch_count,
            "stamp_epoch": members["epoch"][best] if members["has_stamps"][best] else -1,
            "stamp_row": members["row"][best],
        }
        fit = _fit_track if is_moving[rows[0]] else _fit_position
        objects.append(_make_objects(1, **columns, **fit(members)))
    return Table.concatenate([_make_objects(0), *objects])


def _compute_position_errors(fwhm: Array | float, snr: Array) -> Array:
    """Return the error per axis of the peak of a matched filter, √2 σ_PSF / SNR for a Gaussian."""
    return np.hypot(2**0.5 * fwhm / FWHM_PER_SIGMA / snr, _REGISTRATION_ERROR)


def _fit_position(members: Table) -> dict[str, object]:
    """Return the weighted mean position of the detections `members`, with Student's t errors."""
    points = np.column_stack([members["x"], members["y"]])
    variance = _compute_position_errors(members["fwhm"], members["snr"]) ** 2
    weights = 1 / variance
    for _ in range(4):
        x, y = np.average(points, axis=0, weights=weights)
        squares = np.sum((points - (x, y)) ** 2, axis=1)
        weights = (_STUDENT_DOF + 2) / (_STUDENT_DOF * variance + squares)
    inflation = max(np.sum(weights * squares) / (2 * max(len(points) - 1, 1)), 1)
    error = np.sqrt(inflation / np.minimum(weights, 1 / variance).sum())
    return {"x": x, "y": y, "position_err": error}


def _fit_track(members: Table) -> dict[str, object]:
    members = members.take(np.isfinite(members["mjd"]))
    motion = Motion.fit(members["mjd"], np.column_stack([members["x"], members["y"]]))
    noise = np.median(_compute_position_errors(members["fwhm"], members["snr"]))
    return {
        **{name: members[name][0] for name in ("x", "y", "track_speed", "track_angle")},
        "position_err": max(motion.scatter / 2**0.5, noise),
        "is_mover": 1,
        "motion": motion,
    }


def _add_peaks(
    detected: Table, detections: Table, all_peaks: Iterable[Peak], radius: float, fwhm: float
) -> Table:
    """Return the objects that only `all_peaks` reveal, and refine the faint `detected` ones."""
    by_pixel: dict[tuple[int, int], Peak] = {}  # a persistent source is a peak in every window
    for peak in all_peaks:
        pixel = round(peak.x), round(peak.y)
        by_pixel[pixel] = max(by_pixel.get(pixel, peak), peak, key=lambda item: item.snr)
    peaks = sorted(by_pixel.values(), key=lambda peak: -peak.snr)
    x, y, snr = np.reshape([(peak.x, peak.y, peak.snr) for peak in peaks], (-1, 3)).T
    error = _compute_position_errors(fwhm, snr)
    stamps = np.array([peak.stamp for peak in peaks], object)
    columns = {"x": x, "y": y, "position_err": error, "coadd_snr": snr, "coadd_stamp": stamps}
    table = _make_objects(len(peaks), object_origin="coadd", **columns)
    table = table.take(select_separated(np.column_stack([x, y]), 2 * radius))
    points = _get_fixed_points(table)
    rows, objects = match_mutual_nearest(points, _get_fixed_points(detected), radius)
    is_better = table["position_err"][rows] < detected["position_err"][objects]
    for name in ("x", "y", "position_err", "coadd_snr"):
        detected[name][objects[is_better]] = table[name][rows[is_better]]
    accepted = detections.take(detections["is_real"] > 0)
    known = np.vstack([np.column_stack([t["x"], t["y"]]) for t in (detected, accepted)])
    return table.take(~_is_near(points, known, _WING_RADIUS * fwhm))
