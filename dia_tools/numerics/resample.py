"""Resampling a plane at arbitrary positions by cubic B-splines.

OpenCV's own Lanczos filter rounds positions to 1/32 pixel, which leaves dipoles on bright stars.
Its bilinear filter does not, and four bilinear look-ups make one B-spline (Sigg & Hadwiger 2005).
"""

import cv2
import numpy as np

from dia_tools.core.arrays import Array, Box, Shape

_POLE = np.sqrt(3) - 2
_PREFILTER = _POLE ** np.abs(
    np.arange(-7, 8)
)  # impulse response of the recursive prefilter, to 10⁻⁴


class Sampler:
    """Interpolates planes of `shape` at the float32 positions (`x`, `y`) of one tile.

    Each position represents a square of `pitch` pixels; if `pitch` > 1, the plane is averaged over
    it.
    """

    def __init__(self, x: Array, y: Array, shape: Shape, pitch: float) -> None:
        self._taps = np.convolve(_PREFILTER, _make_box_taps(pitch))
        self._taps /= self._taps.sum()
        self._flag_radius = int(pitch / 2 + 1.25)
        margin = len(self._taps) // 2 + 3
        rows, columns = (
            slice(
                *np.clip(
                    [int(coordinates.min()) - margin, int(coordinates.max()) + margin + 1],
                    0,
                    length,
                )
            )
            for coordinates, length in zip((y, x), shape, strict=True)
        )
        self.box: Box = rows, columns
        self._is_inside = all(
            0 < span.start < span.stop < length
            for span, length in zip(self.box, shape, strict=True)
        )
        self.is_empty = rows.start == rows.stop or columns.start == columns.stop
        self._x, self._y = x - np.float32(columns.start), y - np.float32(rows.start)

    def sample_spline(self, pixels: Array) -> Array:
        """Return the cubic B-spline interpolation of `pixels`, the cutout at `self.box`."""
        coefficients = cv2.sepFilter2D(pixels, -1, self._taps, self._taps)
        left, right, right_weight = _compute_lookups(self._x)
        top, bottom, bottom_weight = _compute_lookups(self._y)

        def interpolate_row(y: Array) -> Array:
            return _blend_in_place(
                _interpolate_bilinear(coefficients, left, y),
                _interpolate_bilinear(coefficients, right, y),
                right_weight,
            )

        return _blend_in_place(interpolate_row(top), interpolate_row(bottom), bottom_weight)

    def sample_linear(self, pixels: Array) -> Array:
        return _interpolate_bilinear(pixels, self._x, self._y)

    def sample_flags(self, pixels: Array, dilated_bits: int, fill_value: int) -> Array:
        """Return the bits of the nearest pixel, ORed with `dilated_bits` of contributing pixels."""
        if self._is_inside and not pixels.any():
            return np.zeros(self._x.shape, np.uint8)
        pixels = pixels.copy()
        footprint = np.ones((2 * self._flag_radius + 1,) * 2, np.uint8)
        for bit in (1 << index for index in range(8) if dilated_bits >> index & 1):
            if (bit_plane := pixels & bit).any():
                pixels |= cv2.dilate(bit_plane, footprint)
        return cv2.remap(
            pixels, self._x, self._y, cv2.INTER_NEAREST, None, cv2.BORDER_CONSTANT, (fill_value,)
        )


def _make_box_taps(pitch: float) -> Array:
    """Return filter taps that widen a pixel to `pitch`, with variance (pitch² - 1) / 12."""
    if pitch < 1.1:
        return np.ones(1)
    if pitch < 3:
        outer_tap = (pitch**2 - 1) / 24
        return np.array([outer_tap, 1 - 2 * outer_tap, outer_tap])
    radius = int(pitch / 2 + 0.5)
    return np.clip(pitch / 2 + 0.5 - np.abs(np.arange(-radius, radius + 1)), 0, 1)


def _compute_lookups(position: Array) -> tuple[Array, Array, Array]:
    """Return two positions and a weight whose blended linear interpolations equal the spline."""
    integer_part = np.floor(position)
    t = position - integer_part
    t_squared = t * t
    t_cubed = t_squared * t
    weight = ((t_squared + t) * 3 - t_cubed * 2 + 1) * (1 / 6)  # sum of the two right-hand weights
    second_weight = t_cubed * 0.5 - t_squared + 2 / 3
    return (
        integer_part - 1 + second_weight / (1 - weight),
        integer_part + 1 + t_cubed / (weight * 6),
        weight,
    )


def _interpolate_bilinear(plane: Array, x: Array, y: Array) -> Array:
    return cv2.remap(plane, x, y, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT_101)


def _blend_in_place(first: Array, second: Array, weight: Array) -> Array:
    second -= first
    second *= weight
    second += first
    return second
