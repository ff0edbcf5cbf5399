"""The bits of HOTPANTS's 16-bit mask, and their propagation through a convolution."""

import cv2
import numpy as np

from dia_tools.core.arrays import Array

BAD_VALUE = 0x1
SATURATED = 0x2
LOW = 0x4
NOT_A_NUMBER = 0x8
BAD_CONVOLUTION = 0x10  # the kernel weight on bad pixels exceeds the limit
INPUT_MASK = 0x20
USABLE_CONVOLUTION = 0x40  # the kernel overlaps flagged pixels, within that limit
INPUT_BAD = 0x80
OUTPUT_BAD = 0x8000


def select_ok_pixels(mask: Array) -> Array:
    """Return True for the pixels that HOTPANTS calls OK: flagged, but not bad."""
    return (mask & 0xFF != 0) & (mask & OUTPUT_BAD == 0)


def propagate_flags(flags: Array) -> Array:
    """Return the input `flags` with OUTPUT_BAD set wherever INPUT_BAD is."""
    return flags | (flags & INPUT_BAD) * np.uint16(OUTPUT_BAD // INPUT_BAD)


def convolve_flags(flags: Array, kernel: Array, min_good_fraction: float) -> Array:
    """Return the output flags of a frame with `flags` after convolution with `kernel`."""
    result = propagate_flags(flags)
    dilated = cv2.dilate((flags != 0).view(np.uint8), np.ones(kernel.shape, np.uint8))
    left, top, width, height = cv2.boundingRect(dilated)
    box = np.s_[top : top + height, left : left + width]
    bad_fraction = (flags[box] & INPUT_BAD != 0).astype(np.float32)
    if bad_fraction.any():
        weights = np.abs(kernel[::-1, ::-1]) / np.abs(kernel).sum()  # OpenCV correlates
        bad_fraction = cv2.filter2D(bad_fraction, -1, weights, borderType=cv2.BORDER_CONSTANT)
    is_bad = bad_fraction > max(1 - min_good_fraction, 1e-6)  # above the filter's round-off
    result[box] |= dilated[box] * np.where(
        is_bad, np.uint16(BAD_CONVOLUTION | OUTPUT_BAD), np.uint16(USABLE_CONVOLUTION)
    )
    return result
