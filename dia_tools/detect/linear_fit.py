"""Weighted linear least squares, vectorized over a stack of stamps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.detect.cutouts import flatten_stamps

_RIDGE = 1e-5  # regularizes the normal matrix if a term is zero or duplicated


@dataclass(frozen=True)
class StampFit:
    amplitudes: Array  # (terms, n)
    errors: Array  # (terms, n)
    residuals: Array  # (n, pixels), in σ; 0 where the weight is 0
    degrees_of_freedom: Array

    @property
    def chi2(self) -> Array:
        """Return χ² per degree of freedom."""
        return np.square(self.residuals, dtype=float).sum(axis=1) / self.degrees_of_freedom


def fit_stamps(stamps: Array, weight: Array, terms: Sequence[Array | float]) -> StampFit:
    """Minimize Σ weight² (stamp - Σ aₖ termₖ)² over a, for each stamp. `weight` is 1/σ."""
    pixel_indices = np.flatnonzero(flatten_stamps(weight).any(axis=0))
    weights = flatten_stamps(weight)[:, pixel_indices].astype(float)
    design = np.empty((len(stamps), len(terms), len(pixel_indices)))
    for index, term in enumerate(terms):
        design[:, index] = (
            flatten_stamps(np.broadcast_to(term, stamps.shape))[:, pixel_indices] * weights
        )
    target = flatten_stamps(stamps)[:, pixel_indices] * weights
    normal = design @ design.transpose(0, 2, 1)
    diagonal = np.einsum("nkk->nk", normal)
    diagonal += _RIDGE * diagonal + 1e-30
    covariance = np.linalg.inv(normal)
    amplitudes = covariance @ (design @ target[:, :, None])
    return StampFit(
        amplitudes[:, :, 0].T,
        np.sqrt(np.einsum("nkk->kn", covariance)),
        target - (amplitudes.transpose(0, 2, 1) @ design)[:, 0],
        np.maximum(np.count_nonzero(weights, axis=1) - len(terms), 1),
    )


def compute_gradients(stamps: Array) -> tuple[Array, Array]:
    """Return ∂/∂x and ∂/∂y of each stamp."""
    gradient_y, gradient_x = np.gradient(stamps, axis=(1, 2))
    return gradient_x, gradient_y
