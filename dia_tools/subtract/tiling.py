"""Spatially varying convolution of a frame, tile by tile in Fourier space."""

from dataclasses import dataclass

import cv2
import numpy as np

from dia_tools.core.arrays import Array, Box, Shape
from dia_tools.core.kernel import KernelField, list_exponents, normalize_coordinate
from dia_tools.numerics.fourier import compute_rfft, get_fast_length, transform_kernels
from dia_tools.numerics.tiles import Tile, compute_even_step

_MAX_FFT_SIZE = 384  # larger spectra exceed the CPU cache


@dataclass(frozen=True)
class Tiling:
    """Overlap-save tiling that is exact for filters of total radius `margin`."""

    step: Shape
    margin: int
    size: Shape  # FFT shape

    @staticmethod
    def build(shape: Shape, margin: int) -> Tiling:
        max_step = max(_MAX_FFT_SIZE, get_fast_length(10 * margin)) - 2 * margin
        rows, columns = (compute_even_step(length, max_step) for length in shape)
        size = get_fast_length(rows + 2 * margin), get_fast_length(columns + 2 * margin)
        return Tiling((rows, columns), margin, size)

    def transform_kernels(self, kernels: Array) -> Array:
        return transform_kernels(kernels.astype(np.float32), self.size)

    def pad_tile(self, tile: Tile, pixels: Array, fill: float | None = None) -> Array:
        """Pad the `pixels` of `tile.box` to the FFT shape, by reflection or with `fill`."""
        top, left = (self.margin - span.start for span in tile.inner)
        bottom, right = self.size[0] - top - pixels.shape[0], self.size[1] - left - pixels.shape[1]
        border = cv2.BORDER_REFLECT if fill is None else cv2.BORDER_CONSTANT
        return cv2.copyMakeBorder(pixels, top, bottom, left, right, border, value=(fill or 0,))

    def get_core(self, tile: Tile, padding: int = 0) -> Box:
        """Return the slices of `tile.core`, extended by `padding`, in a padded array."""
        rows, columns = (
            slice(self.margin - padding, self.margin + span.stop - span.start + padding)
            for span in tile.core
        )
        return rows, columns


class Convolver:
    """Computes Σ_t K_t ⊗ (uⁱ vʲ image): the kernel is evaluated at each input pixel."""

    def __init__(self, field: KernelField, tiling: Tiling) -> None:
        self._field, self._tiling = field, tiling
        self._spectra = (
            tiling.transform_kernels(field.terms)
            if field.radius
            else field.terms.astype(np.float32)
        )

    def compute_spectrum(self, tile: Tile, padded: Array) -> Array:
        v, u = (
            normalize_coordinate(np.arange(size) + span.start - self._tiling.margin, length).astype(
                np.float32
            )
            for span, size, length in zip(tile.core, padded.shape, self._field.shape, strict=True)
        )
        total = compute_rfft(padded)
        total *= self._spectra[0]
        for (i, j), kernel in zip(
            list_exponents(self._field.order)[1:], self._spectra[1:], strict=True
        ):
            weighted = padded * u**i if i else padded
            term = compute_rfft(weighted * (v**j)[:, None] if j else weighted)
            term *= kernel
            total += term
        return total
