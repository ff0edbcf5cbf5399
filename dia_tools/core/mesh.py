"""A smooth surface over a frame, stored as one value per cell."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from dia_tools.core.arrays import Array, Box, Shape

_SUPPORT = 4  # cells per axis that contribute to one pixel
_UNIFORM_TOLERANCE = 1e-3  # range / median below which a noise or flux scale is treated as constant


def count_cells(length: int, cell_size: float) -> int:
    """Return the number of equal cells of about `cell_size` pixels along `length` pixels."""
    return max(round(length / cell_size), 1)


def compute_cell_centers(length: int, cell_count: int) -> Array:
    """Return the center coordinates of `cell_count` equal cells along `length` pixels."""
    return (np.arange(cell_count) + 0.5) * length / cell_count - 0.5


@lru_cache(maxsize=32)
def compute_pixel_weights(length: int, cell_count: int) -> Array:
    """Return (length, cell_count) Catmull-Rom weights, extrapolated linearly at the ends."""
    if cell_count == 1:
        return np.ones((length, 1), np.float32)
    position = (np.arange(length) + 0.5) * cell_count / length - 0.5
    nearest = np.floor(position).astype(int)[:, None] + np.arange(-1, 3)
    distance = np.abs(position[:, None] - nearest)
    inner_weights = (1.5 * distance - 2.5) * distance * distance + 1
    outer_weights = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    padded = np.zeros((length, cell_count + 4))
    np.put_along_axis(
        padded, nearest + 2, np.where(distance < 1, inner_weights, outer_weights), axis=1
    )
    extrapolation = np.pad(np.eye(cell_count), ((2, 2), (0, 0)), "reflect", reflect_type="odd")
    outside = [0, 1, -2, -1]
    return (padded[:, 2:-2] + padded[:, outside] @ extrapolation[outside]).astype(np.float32)


@dataclass(frozen=True)
class Mesh:
    """A cubic interpolant of `values` at the centers of equal cells that tile `shape`."""

    values: Array
    shape: Shape

    @cached_property
    def median(self) -> float:
        return float(np.sort(self.values, axis=None)[self.values.size // 2])

    def over(self, box: Box = (slice(None), slice(None))) -> Array:
        """Return the surface on the pixels of `box`, as a new float32 array."""
        y_weights, first_cell, row_values = self._factors
        start, stop, _ = box[0].indices(self.shape[0])
        cells = slice(first_cell[start], first_cell[stop - 1] + _SUPPORT)
        return self._apply_floor(y_weights[box[0], cells] @ row_values[cells, box[1]])

    def evaluate_factor(self, box: Box) -> Array:
        """Return `over(box)`, or a broadcastable scalar if the surface is uniform."""
        return np.array(self.median, np.float32) if self._is_uniform else self.over(box)

    def at(self, x: Array, y: Array) -> Array:
        """Return the surface at the pixels nearest to (`x`, `y`)."""
        y_weights, first_cell, row_values = self._factors
        row = np.clip(np.rint(y).astype(int), 0, self.shape[0] - 1)[:, None]
        column = np.clip(np.rint(x).astype(int), 0, self.shape[1] - 1)[:, None]
        cells = first_cell[row] + np.arange(min(_SUPPORT, len(row_values)))
        return self._apply_floor(
            np.sum(y_weights[row, cells] * row_values[cells, column], axis=1, dtype=float)
        )

    def evaluate_stamps(self, x: Array, y: Array, radius: int) -> Array:
        """Return float32 stamps of the tangent plane of the surface at each (`x`, `y`)."""
        x, y = np.rint(x).clip(1, self.shape[1] - 2), np.rint(y).clip(1, self.shape[0] - 2)
        offsets = np.arange(-radius, radius + 1, dtype=np.float32)
        value, x_difference, y_difference = (
            values.astype(np.float32)[:, None, None]
            for values in (
                self.at(x, y),
                self.at(x + 1, y) - self.at(x - 1, y),
                self.at(x, y + 1) - self.at(x, y - 1),
            )
        )
        return (value + y_difference / 2 * offsets[:, None]) + x_difference / 2 * offsets

    def resample(self, cells: tuple[int, ...]) -> Mesh:
        """Return the same surface on a mesh with `cells` rows and columns."""
        x, y = Mesh(np.empty(cells), self.shape).get_cell_centers()
        return Mesh(self.at(x.ravel(), y.ravel()).reshape(cells), self.shape)

    def get_cell_centers(self) -> tuple[Array, Array]:
        """Return x and y of the cell centers, each shaped like `values`."""
        y, x = map(compute_cell_centers, self.shape, self.values.shape, strict=True)
        x, y = np.meshgrid(x, y)
        return x, y

    @cached_property
    def _factors(self) -> tuple[Array, Array, Array]:
        """Return the weights and first cell index of each row, and `values` interpolated in x."""
        y_weights, x_weights = map(
            compute_pixel_weights, self.shape, self.values.shape, strict=True
        )
        cell_count = len(self.values)
        row_centers = np.arange(len(y_weights)) + 0.5
        first_cell = np.floor(row_centers * cell_count / len(y_weights) - 1.5).astype(int)
        row_values = (self.values - self.median).astype(np.float32) @ x_weights.T
        return (
            y_weights,
            first_cell.clip(0, max(cell_count - _SUPPORT, 0)),
            row_values + np.float32(self.median),
        )

    @cached_property
    def _is_uniform(self) -> bool:
        return bool(np.ptp(self.values) <= _UNIFORM_TOLERANCE * abs(self.median))

    @cached_property
    def _floor(self) -> float | None:
        """Return a lower bound that keeps a positive surface positive if the spline overshoots."""
        minimum = float(self.values.min())
        return minimum / 2 if 0 < 2 * minimum < self.values.max() else None

    def _apply_floor(self, surface: Array) -> Array:
        return surface if self._floor is None else np.maximum(surface, self._floor, out=surface)
