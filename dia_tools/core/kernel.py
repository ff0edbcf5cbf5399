"""Spatially varying kernels: PSFs and matching kernels."""

import math
from dataclasses import dataclass

import numpy as np

from dia_tools.core.arrays import Array, Shape


def list_exponents(order: int) -> list[tuple[int, int]]:
    """Return the exponents of (u, v) up to degree `order`: 1, u, v, u², uv, v², ..."""
    return [(degree - j, j) for degree in range(order + 1) for j in range(degree + 1)]


def normalize_coordinate(position: Array | float, length: int) -> Array:
    """Map the pixel coordinate `position` to [-1, 1] on an axis of `length` pixels."""
    return (np.asarray(position, float) + 0.5) * 2 / length - 1


def evaluate_monomials(x: Array | float, y: Array | float, shape: Shape, order: int) -> Array:
    """Return the monomials up to degree `order` at (`x`, `y`), along a new last axis."""
    u, v = normalize_coordinate(x, shape[1]), normalize_coordinate(y, shape[0])
    monomials = np.ones((len(list_exponents(order)), *np.broadcast(u, v).shape))
    for degree in range(1, order + 1):
        start = degree * (degree + 1) // 2
        monomials[start : start + degree] = u * monomials[start - degree : start]
        monomials[start + degree] = v * monomials[start - 1]
    return monomials.transpose(*range(1, monomials.ndim), 0)


@dataclass(frozen=True)
class KernelField:
    """K(x, y) = Σ uⁱ vʲ terms[t], with normalized coordinates u, v; see `list_exponents`.

    Each term is a centered square of odd size; terms[0] is K at the frame center.
    """

    terms: Array
    shape: Shape

    @property
    def order(self) -> int:
        return (math.isqrt(8 * len(self.terms) + 1) - 3) // 2

    @property
    def radius(self) -> int:
        return int(self.terms.shape[-1]) // 2

    def evaluate_monomials(self, x: Array | float, y: Array | float) -> Array:
        """Return the coefficient of each term at (`x`, `y`)."""
        return evaluate_monomials(x, y, self.shape, self.order)

    def at(self, x: Array | float, y: Array | float) -> Array:
        """Return the kernel at (`x`, `y`), with shape (..., size, size)."""
        return np.tensordot(self.evaluate_monomials(x, y), self.terms, 1)


Psf = KernelField
"""The image of a point source of unit total flux. Its sum is the flux fraction in the stamp."""


def make_moffat(radius: int, fwhm: float, beta: float = 3.0) -> Array:
    """Return a circular Moffat profile with unit sum. β = 3 is typical of ground-based stars."""
    squares = (np.arange(-radius, radius + 1) / fwhm) ** 2
    values = (1 + 4 * (2 ** (1 / beta) - 1) * (squares + squares[:, None])) ** -beta
    return values / values.sum()
