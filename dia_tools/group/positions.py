"""Positions as Cartesian points whose Euclidean distances are in arcseconds or pixels."""

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError
from dia_tools.core.table import Table
from dia_tools.core.wcs import compute_unit_vectors

ARCSEC_PER_RADIAN = 180 * 3600 / np.pi


def has_sky_position(table: Table) -> Array:
    """Return a mask of the rows of `table` that have finite ra and dec."""
    if "ra" not in table or "dec" not in table:
        return np.zeros(len(table), bool)
    return np.isfinite(table["ra"] + table["dec"])


def use_sky_coordinates(table: Table, coordinates: str | None) -> bool:
    """Return whether `coordinates` is "sky" or, if it is None, whether `table` has ra and dec."""
    if coordinates:
        return coordinates == "sky"
    has_position = has_sky_position(table)
    if has_position.any() and not has_position.all():
        raise InputError(
            f"{table.name}: {(~has_position).sum()} of {len(table)} rows have no ra and dec; "
            "if all frames share one grid, use --coordinates pixels"
        )
    return bool(has_position.any()) or ("x" not in table and "ra" in table)


def compute_points(table: Table, on_sky: bool) -> Array:
    """Return (n, 3) points on a sphere, in arcseconds, if `on_sky`; else (n, 2) pixel positions.

    The sphere avoids the discontinuities at ra = 0 and at the poles.
    """
    if not on_sky:
        return np.column_stack([table.get_required("x"), table.get_required("y")])
    ra, dec = table.get_required("ra"), table.get_required("dec")
    return ARCSEC_PER_RADIAN * compute_unit_vectors(ra, dec)


def compute_position_angles(points: Array, velocities: Array) -> Array:
    """Return the direction of `velocities` at `points` of `compute_points`, in degrees.

    It is measured from north through east on the sky, and from +y through -x in pixels.
    """
    if points.shape[1] == 2:
        east, north = -velocities[:, 0], velocities[:, 1]
    else:  # both components are multiplied by cos dec
        east = np.cross(points, velocities)[:, 2] / ARCSEC_PER_RADIAN
        north = velocities[:, 2]
    return np.degrees(np.arctan2(east, north)) % 360


def convert_chord_to_arc(chord: Array) -> Array:
    """Return the great-circle separation for a `chord` length, both in arcseconds."""
    return 2 * ARCSEC_PER_RADIAN * np.arcsin(np.minimum(chord / (2 * ARCSEC_PER_RADIAN), 1))


def compute_link_radius(fwhm: float) -> float:
    """Return max(0.75 `fwhm`, 2 px), over 4σ of the offset between two 5σ detections."""
    return max(0.75 * fwhm, 2.0)


def compute_default_radius(table: Table, on_sky: bool) -> float:
    """Return the linking radius for the median FWHM of `table`, in arcseconds if `on_sky`."""
    radius_pixels = compute_link_radius(_compute_positive_median(table, "diff_fwhm", 4.0))
    if not on_sky:
        return radius_pixels
    scale = _compute_positive_median(table, "pixel_scale", 0.0)
    return radius_pixels * scale if scale else 2.0


def _compute_positive_median(table: Table, name: str, default: float) -> float:
    values = table[name][table[name] > 0] if name in table else ()
    return float(np.median(values)) if len(values) else default
