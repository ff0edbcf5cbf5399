"""Offsets and means of sky positions, valid at the poles and across right ascension 0."""

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.wcs import compute_unit_vectors
from dia_tools.group.positions import ARCSEC_PER_RADIAN


def convert_to_angles(vectors: Array) -> tuple[Array, Array]:
    """Return ra and dec in degrees of the (n, 3) `vectors`, which need not be normalized."""
    x, y, z = vectors.T
    return np.degrees(np.arctan2(y, x)) % 360, np.degrees(np.arctan2(z, np.hypot(x, y)))


def offset_positions(ra: Array, dec: Array, east: Array, north: Array) -> tuple[Array, Array]:
    """Return `ra` and `dec` (degrees) moved by `east` and `north` arcseconds on the sky."""
    return convert_to_angles(
        ARCSEC_PER_RADIAN * compute_unit_vectors(ra, dec)
        + east[:, None] * compute_unit_vectors(ra + 90, 0 * dec)
        + north[:, None] * compute_unit_vectors(ra, dec + 90)
    )
