"""Operations on stacks of square cutouts, shaped (n, size, size)."""

import math

import cv2
import numpy as np
from numpy.lib.stride_tricks import as_strided

from dia_tools.core.arrays import Array

FWHM_PER_SIGMA = 2.3548200450309493


def cut_stamps(plane: Array, x: Array, y: Array, radius: int, fill: float = 0) -> Array:
    """Return native-endian stamps at the pixels nearest (`x`, `y`), with `fill` off `plane`."""
    column, row = np.rint(x).astype(int), np.rint(y).astype(int)
    size = 2 * radius + 1
    height, width = plane.shape
    inside = (row >= radius) & (row < height - radius)
    inside &= (column >= radius) & (column < width - radius)
    if inside.any():
        shape = height - 2 * radius, width - 2 * radius, size, size
        windows = as_strided(plane, shape, 2 * plane.strides, writeable=False)
        stamps = windows[(row - radius) * inside, (column - radius) * inside]
    else:
        stamps = np.empty((len(column), size, size), plane.dtype)
    stamps = stamps.astype(plane.dtype.newbyteorder("="), copy=False)
    if not inside.all():
        offsets = np.arange(-radius, radius + 1)
        rows = (row[~inside, None] + offsets)[:, :, None]
        columns = (column[~inside, None] + offsets)[:, None, :]
        on_plane = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        values = plane[rows.clip(0, height - 1), columns.clip(0, width - 1)]
        stamps[~inside] = np.where(on_plane, values, fill)
    return stamps


def make_offsets(radius: int) -> tuple[Array, Array]:
    """Return dx and dy from the stamp center, as a broadcastable row and column."""
    offsets = np.arange(-radius, radius + 1, dtype=float)
    return offsets[None, :], offsets[:, None]


def resize_stamps(stamps: Array, radius: int) -> Array:
    """Return centered `stamps` cropped or zero-padded to `radius`."""
    padding = radius - stamps.shape[-1] // 2
    if padding < 0:
        return stamps[..., -padding:padding, -padding:padding]
    return np.pad(stamps, [(0, 0)] * (stamps.ndim - 2) + [(padding, padding)] * 2)


def shift_stamps(stamps: Array, dx: Array, dy: Array) -> Array:
    """Return `stamps` shifted by (`dx`, `dy`) pixels, by Lanczos-5 interpolation."""
    size = stamps.shape[-1]
    lags = np.arange(1 - size, size)
    index = np.arange(size)[:, None] - np.arange(size) + size - 1

    def make_shift_matrices(shift: Array) -> Array:
        distance = lags - np.asarray(shift)[:, None]
        taps = np.sinc(distance) * np.sinc(distance / 5) * (np.abs(distance) < 5)
        return (taps / taps.sum(axis=1, keepdims=True)).astype(stamps.dtype)[:, index]

    return make_shift_matrices(dy) @ stamps @ make_shift_matrices(dx).transpose(0, 2, 1)


def smooth_stamps(stamps: Array, sigma: float) -> Array:
    """Return `stamps` convolved with a Gaussian of `sigma` pixels, reflected at their edges."""
    return np.array([cv2.GaussianBlur(stamp, (0, 0), sigma) for stamp in stamps])


def sample_stamps(stamps: Array, dx: Array, dy: Array) -> Array:
    """Interpolate each stamp bilinearly at its row of offsets (`dx`, `dy`) from the center."""
    (column, x_fraction), (row, y_fraction) = (
        np.divmod(offset + stamps.shape[-1] // 2, 1) for offset in (dx, dy)
    )
    stamp_index, row, column = np.arange(len(stamps))[:, None], row.astype(int), column.astype(int)
    below, above = (
        (1 - x_fraction) * stamps[stamp_index, row_index, column]
        + x_fraction * stamps[stamp_index, row_index, column + 1]
        for row_index in (row, row + 1)
    )
    return (1 - y_fraction) * below + y_fraction * above


def make_gaussian(radius: int, sigma: float) -> Array:
    """Return a circular Gaussian of unit sum."""
    dx, dy = make_offsets(radius)
    values = np.exp(-(dx**2 + dy**2) / (2 * sigma**2))
    return values / values.sum()


def make_radii(radius: int) -> Array:
    """Return the distance of each stamp pixel from the center."""
    return np.hypot(*make_offsets(radius))


def make_taper(radius: int, flat_fraction: float = 0.7) -> Array:
    """Return a circular window: 1 within `flat_fraction` × (`radius` + 1), then cos² to 0."""
    ramp = (make_radii(radius) / (radius + 1) - flat_fraction) / (1 - flat_fraction)
    return np.cos(np.pi / 2 * ramp.clip(0, 1)) ** 2


def compute_ring_means(stamp: Array) -> Array:
    """Return the mean of `stamp` at each integer radius, including the corners."""
    ring = np.rint(make_radii(len(stamp) // 2)).astype(int).ravel()
    return np.bincount(ring, stamp.ravel()) / np.bincount(ring)


def measure_fwhm(stamp: Array) -> float:
    """Return the diameter of the circle with the area in which `stamp` exceeds half its peak."""
    oversampling = 5
    phases = (np.arange(oversampling) - oversampling // 2) / oversampling
    dx, dy = (grid.ravel() for grid in np.meshgrid(phases, phases))
    samples = shift_stamps(stamp[None], dx, dy)
    pixel_count = np.count_nonzero(samples > samples.max() / 2)
    return 2 * math.sqrt(pixel_count / math.pi) / oversampling


def differentiate_stamps(stamps: Array, axis: int) -> Array:
    """Return the fourth-order derivative along `axis`; 0 on a border of two pixels."""
    moved = np.moveaxis(stamps, axis, 0)
    result = np.zeros_like(moved)
    result[2:-2] = (8 * (moved[3:-1] - moved[1:-3]) - (moved[4:] - moved[:-4])) / 12
    return np.moveaxis(result, 0, axis)


def distort_stamps(stamps: Array, dx: Array, dy: Array) -> Array:
    """Return the flux-conserving change of `stamps` under the displacement field (`dx`, `dy`)."""
    return -differentiate_stamps(stamps * dx, -1) - differentiate_stamps(stamps * dy, -2)


def measure_core_fwhm(psf: Array) -> float:
    """Return the FWHM of a Gaussian with the same gradients as `psf`.

    For a ring or a double star this is the width of the structure, not its extent.
    """
    gradient_power = sum(np.sum(np.diff(psf, axis=axis) ** 2) for axis in (0, 1))
    return float(FWHM_PER_SIGMA * np.sqrt(np.sum(psf**2) / gradient_power))
