"""Estimation of smooth background and noise surfaces on a grid of cells."""

from dataclasses import dataclass

import cv2
import numpy as np

from dia_tools.core.arrays import Array, Shape
from dia_tools.core.kernel import evaluate_monomials
from dia_tools.core.mesh import Mesh, compute_pixel_weights, count_cells
from dia_tools.core.threads import parallel_map
from dia_tools.numerics.robust import compute_clipped_moments, compute_median, compute_quantile

_MAX_SAMPLES, _MEDIAN_STRIDE = 50_000, 5  # the stride shares no factor with the row length
_CELLS_PER_ORDER = 2  # per axis; with fewer, a polynomial would follow a single galaxy


@dataclass(frozen=True)
class CellGrid:
    """A regular sample of pixels in each cell of a mesh."""

    shape: Shape
    rows: Array  # (cell rows, samples per axis)
    columns: Array  # (cell columns, samples per axis)

    @staticmethod
    def build(shape: Shape, cell_size: float, max_samples: int) -> CellGrid:
        def compute_indices(length: int) -> Array:
            cell_count = count_cells(length, cell_size)
            sample_count = min(max_samples, length // cell_count)
            count, center = cell_count * sample_count, (length - 1) / 2
            offsets = (np.arange(count) - (count - 1) / 2) * length / count
            # Rounding toward the center selects the same pixels in a flipped frame.
            indices = np.rint(center + offsets * (1 - 1e-9))
            return indices.astype(int).reshape(cell_count, sample_count)

        return CellGrid(shape, compute_indices(shape[0]), compute_indices(shape[1]))

    def sample(self, plane: Array, dy: int = 0, dx: int = 0) -> Array:
        """Return (cell rows, cell columns, samples) of `plane`, offset and reflected at edges."""

        def shift_indices(index: Array, step: int, length: int) -> Array:
            index = np.abs(index.ravel() + step)
            return (length - 1 - np.abs(length - 1 - index)).clip(0)

        rows, columns = (
            shift_indices(self.rows, dy, self.shape[0]),
            shift_indices(self.columns, dx, self.shape[1]),
        )
        row_offsets = rows.reshape(len(self.rows), 1, -1, 1) * self.shape[1]
        return plane.take(row_offsets + columns.reshape(len(self.columns), 1, -1)).reshape(
            *self.cells, -1
        )

    def sample_means(self, plane: Array) -> Array:
        """Return the local mean of `plane` around each sample, shaped as by `sample`."""
        size = self.columns.size, self.rows.size
        return self.group_by_cell(cv2.resize(plane, size, interpolation=cv2.INTER_AREA))

    @property
    def cells(self) -> Shape:
        return len(self.rows), len(self.columns)

    def evaluate(self, mesh: Mesh) -> Array:
        """Return `mesh` at the sample positions."""
        y_weights, x_weights = map(
            compute_pixel_weights, self.shape, mesh.values.shape, strict=True
        )
        values = mesh.values.astype(np.float32)
        return self.group_by_cell(
            y_weights[self.rows.ravel()] @ values @ x_weights[self.columns.ravel()].T
        )

    def dilate(self, flags: Array, distance: float) -> Array:
        """Return the per-sample `flags` dilated by approximately `distance` pixels."""
        radius = round(distance * self.rows.size / self.shape[0])
        footprint = np.ones((2 * radius + 1,) * 2, np.uint8)
        return (
            self.group_by_cell(cv2.dilate(self.arrange_plane(flags).view(np.uint8), footprint)) > 0
        )

    def arrange_plane(self, samples: Array) -> Array:
        """Return per-cell `samples` as one plane; the inverse of `group_by_cell`."""
        cells = samples.reshape(*self.cells, self.rows.shape[1], -1)
        return cells.swapaxes(1, 2).reshape(self.rows.size, -1)

    def group_by_cell(self, values: Array) -> Array:
        cells = values.reshape(*self.rows.shape, *self.columns.shape).swapaxes(1, 2)
        return cells.reshape(len(self.rows), len(self.columns), -1)


def compute_cell_medians(samples: Array) -> Array:
    """Return the median of each cell, from a subset of its `samples` if there are many cells."""
    return compute_quantile(samples[..., :: _MEDIAN_STRIDE if samples.size > _MAX_SAMPLES else 1])


def compute_cell_statistics(samples: Array) -> tuple[Array, Array, Array]:
    """Return the clipped mean, σ and count per cell; NaN if too few `samples` are not NaN."""
    parts = parallel_map(compute_clipped_moments, np.array_split(samples, min(len(samples), 16)))
    mean, sigma, count = (np.concatenate(part).astype(float) for part in zip(*parts, strict=True))
    is_valid = (count >= min(0.2 * samples.shape[-1], count.max())) & (count > 0) & (sigma > 0)
    return np.where(is_valid, mean, np.nan), np.where(is_valid, sigma, np.nan), count


def fill_gaps(values: Array, default: float = 0.0) -> Array:
    """Fill NaN cells iteratively with the mean of their neighbors; `default` if all are NaN."""
    if np.isnan(values).all():
        return np.full(values.shape, default)
    while (gaps := np.isnan(values)).any():
        total, count = (
            cv2.boxFilter(plane, -1, (3, 3), normalize=False, borderType=cv2.BORDER_CONSTANT)
            for plane in (np.where(gaps, 0, values), (~gaps).astype(float))
        )
        values = np.where(gaps & (count > 0.5), total / np.maximum(count, 0.5), values)
    return values


def median_filter_cells(values: Array) -> Array:
    """Return the 3 × 3 median of `values`, which rejects cells biased by a bright object."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(values, 1, "edge"), (3, 3))
    return np.sort(windows.reshape(*values.shape, 9), axis=-1)[..., 4]


def fit_trend(values: Array, max_order: int = 1) -> Array:
    """Return the least-absolute-deviations polynomial through the cells `values`."""
    order = int(np.clip(min(values.shape) // _CELLS_PER_ORDER, 1, max_order))
    y, x = np.indices(values.shape).reshape(2, -1)
    terms = evaluate_monomials(x, y, values.shape, order)
    offsets = values.ravel() - compute_median(values)
    residuals, floor = np.zeros(values.size), 1e-3 * np.ptp(values) or 1.0
    for _ in range(8):
        weighted = terms.T / (np.abs(residuals) + floor)
        residuals = offsets - terms @ np.linalg.lstsq(weighted @ terms, weighted @ offsets)[0]
    return values - residuals.reshape(values.shape)


def smooth_cells(values: Array, width: float = 1.0) -> Array:
    """Return `values` smoothed by a Gaussian of σ = `width` cells, preserving linear trends."""
    radius = int(3 * width)
    padded = np.pad(values, radius, "reflect", reflect_type="odd")
    smoothed = cv2.GaussianBlur(padded, (2 * radius + 1,) * 2, width)
    return smoothed[radius:-radius, radius:-radius]


def denoise_cells(values: Array, error: Array | float) -> Array:
    """Return the structure in `values` that is significant against `error`, coarse to fine."""
    model = np.full(values.shape, compute_median(values))
    for width in (3.0, 1.0, 0.0):
        detail, noise = values - model, np.broadcast_to(error, values.shape)
        if width:
            blur = (0, 0), width
            detail = cv2.GaussianBlur(detail, *blur, borderType=cv2.BORDER_REFLECT)
            noise = noise / min(3.5 * width, values.size**0.5)
        # Weight by the local power, so that extended structure is not attenuated.
        chi2 = (detail / noise) ** 2
        power = np.maximum(cv2.blur(chi2, (3, 3)) / 2, chi2 / 6)
        model += detail * (1 - 1 / np.maximum(power, 1))
    return model
