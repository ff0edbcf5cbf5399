"""Pixel layouts of raw frames: data and overscan sections, and three-plane color images."""

import re
from typing import Any

import numpy as np
from astropy.io import fits

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array, Box, Shape
from dia_tools.io.fits_reader import get_card_value, get_image_shape, warn

COLOR_COUNT = 3
_SECTION = re.compile(r"\[([1-9]\d*):([1-9]\d*),([1-9]\d*):([1-9]\d*)\]")
# A smaller data section may be that of one amplifier, in a frame assembled from several.
_MIN_DATA_FRACTION = 0.75
_OVERSCAN_QUANTILE = 0.16  # of the sky: an overscan's median is at least 1σ below the sky's
_SAMPLE_SIZE = 100_000
_MIN_PLATEAU_PIXELS = 3


def mask_sections(pixels: Array, header: fits.Header) -> Array | None:
    """Return NO_DATA outside DATASEC and TRIMSEC, or else inside BIASSEC; None if there is none.

    Trimming, binning and resampling leave these cards stale. They are ignored if one exceeds the
    frame. BIASSEC alone, and a small data section, must exclude pixels darker than the sky.
    """
    shape = pixels.shape[0], pixels.shape[1]
    boxes = {
        keyword: box
        for keyword in ("DATASEC", "TRIMSEC", "BIASSEC")
        if (box := _parse_section(str(header.get(keyword)), shape))
    }
    bias_box = boxes.pop("BIASSEC", None)
    selected_boxes = list(boxes.values()) or ([bias_box] if bias_box else [])
    if not selected_boxes or any(y.stop > shape[0] or x.stop > shape[1] for y, x in selected_boxes):
        return None
    is_data = np.ones(shape, bool)
    for box in selected_boxes:
        is_inside = np.zeros(shape, bool)
        is_inside[box] = True
        is_data &= is_inside if boxes else ~is_inside
    data_count = np.count_nonzero(is_data)
    if data_count in (0, is_data.size):
        return None
    if not boxes or data_count < _MIN_DATA_FRACTION * is_data.size:
        excluded_level = _compute_quantile(pixels[~is_data], 0.5)
        if not excluded_level < _compute_quantile(pixels[is_data], _OVERSCAN_QUANTILE):
            return None
    return ~is_data * np.uint8(bits.NO_DATA)


def _parse_section(text: str, shape: Shape) -> Box | None:
    """Return the slices of the 1-based, inclusive IRAF section `text`; None if it is not one."""
    text = "".join(text.split()).replace("[*", f"[1:{shape[1]}").replace("*]", f"1:{shape[0]}]")
    if not (match := _SECTION.fullmatch(text)):
        return None
    x1, x2, y1, y2 = map(int, match.groups())
    return slice(min(y1, y2) - 1, max(y1, y2)), slice(min(x1, x2) - 1, max(x1, x2))


def _compute_quantile(values: Array, quantile: float) -> float:
    sample = values[:: len(values) // _SAMPLE_SIZE + 1]
    return float(np.quantile(np.nan_to_num(sample, nan=-np.inf), quantile, method="lower"))


def is_color_cube(hdu: Any) -> bool:
    """Return whether `hdu` has three planes, along an axis not declared as anything but color."""
    shape = get_image_shape(hdu)
    axis_type = str(get_card_value(hdu.header, "CTYPE3", "")).strip().upper()
    return len(shape) == 3 and shape[0] == COLOR_COUNT and axis_type in ("", "RGB")


def average_colors(planes: Array, header: fits.Header, name: str) -> tuple[Array, Array]:
    """Return the mean of the color `planes`, and SATURATED where any plane has a plateau."""
    if not any("RGB" in str(get_card_value(header, k)) for k in ("CTYPE3", "COLORSPC", "CSPACE")):
        message = f"{name}: its three planes are taken as red, green and blue, and averaged"
        warn(message)
    mask = np.zeros(planes.shape[1:], np.uint8)
    for plane in planes:
        is_maximum = plane == np.fmax.reduce(plane, axis=None)
        if _MIN_PLATEAU_PIXELS <= np.count_nonzero(is_maximum) < plane.size / 2:
            mask[is_maximum] = bits.SATURATED
    with np.errstate(all="ignore"):
        return planes.mean(axis=0), mask
