"""The region of the sky to fetch for a frame."""

import math
from dataclasses import dataclass

import numpy as np

from dia_tools.core.errors import InputError
from dia_tools.core.frame import Frame
from dia_tools.core.wcs import TanWcs, make_fit_grid
from dia_tools.io.pointing import read_pixel_scale, read_pointing

# Default margins in arcminutes: for dithers, and for the error of a mount.
_WCS_MARGIN, _POINTING_MARGIN = 1.0, 10.0


@dataclass(frozen=True)
class Field:
    """A circle and a north-up rectangle, each of which contains the frame. Angles in degrees."""

    ra: float
    dec: float
    radius: float
    width: float  # in the tangent plane
    height: float
    pixel_scale: float  # arcseconds


def locate_field(
    frame: Frame,
    center: tuple[float, float] | None = None,
    pixel_scale: float | None = None,
    margin: float | None = None,
) -> Field:
    """Return the field of `frame`, extended by `margin` arcminutes.

    It comes from the WCS, unless there is none or `center` (degrees) or `pixel_scale` (arcseconds)
    is given. The header's pointing and scale are the defaults of those two.
    """
    meta, shape = frame.meta, frame.pixels.shape
    wcs_field = _measure_wcs_field(frame, (_WCS_MARGIN if margin is None else margin) / 60)
    if wcs_field and not (center or pixel_scale):
        return wcs_field
    center = center or ((wcs_field.ra, wcs_field.dec) if wcs_field else read_pointing(meta.header))
    scale = pixel_scale or (wcs_field.pixel_scale if wcs_field else read_pixel_scale(meta.header))
    if center is None or scale is None:
        options = {"--center": center, "--pixel-scale": scale}
        raise InputError(
            f"{meta.name}: no WCS, and no unambiguous pointing and pixel scale in the header; give "
            + " and ".join(option for option, value in options.items() if value is None)
        )
    radius = math.hypot(*shape) / 2 * scale / 3600
    radius += (_POINTING_MARGIN if margin is None else margin) / 60
    return Field(*center, radius, 2 * radius, 2 * radius, scale)


def _measure_wcs_field(frame: Frame, margin: float) -> Field | None:
    """Return the field from the WCS of `frame`, plus `margin` degrees; None without a valid WCS."""
    if frame.meta.wcs is None:
        return None
    grid = make_fit_grid(frame.pixels.shape)
    ra, dec = frame.meta.wcs.to_sky(*grid.T)
    index = len(grid) // 2
    center = float(ra[index]), float(dec[index])
    plane = np.column_stack(TanWcs(*center, (0, 0), (1, 0, 0, 1)).to_pixels(ra, dec))
    if not np.isfinite(plane).all():
        return None
    scale = 3600 * np.hypot(*plane[index + 1]) / np.hypot(*(grid[index + 1] - grid[index]))
    width, height = 2 * (np.abs(plane).max(axis=0) + margin)
    return Field(*center, float(np.hypot(*plane.T).max() + margin), width, height, float(scale))
