"""Least squares over stamps, for coefficients that vary as polynomials over the frame.

Stamp i gives target ≈ Σ_b c_b(x_i, y_i) column_b. Holding the polynomials constant across a stamp
reduces it to one Gram matrix, which suffices to solve and cross-validate any model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dia_tools.core.arrays import Array, Shape
from dia_tools.core.kernel import evaluate_monomials, list_exponents

_FOLD_COUNT, _MAX_ORDER = 4, 6
_STAMPS_PER_TERM = 3
_MIN_CHI2_DECREASE = 3.0  # in cross-validated χ², required to accept a larger model


@dataclass(frozen=True)
class FieldModel:
    size: int  # leading columns that are used
    strength: float = 0.0  # multiplies the penalty
    varying: int = 0  # leading columns whose coefficients vary
    order: int = 0


def compute_gram_matrices(columns: Array, weights: Array) -> Array:
    """Return the float64 (n, k, k) weighted Gram matrices of (n, k, pixels) `columns`."""
    scaled = columns * np.sqrt(weights, dtype=float)[:, None, :]
    return scaled @ scaled.transpose(0, 2, 1)


def marginalize_columns(grams: Array, precision: Array) -> Array:
    """Return `grams` with their leading columns marginalized per stamp under Gaussian priors.

    `precision` is (n, columns) of 1/σ²; 0 gives a flat prior.
    """
    k = precision.shape[-1]
    nuisance_block = grams[:, :k, :k] * (1 + 1e-9 * np.eye(k)) + (
        precision[..., None] + 1e-30
    ) * np.eye(k)
    return grams[:, k:, k:] - grams[:, k:, :k] @ (np.linalg.inv(nuisance_block) @ grams[:, :k, k:])


@dataclass(frozen=True)
class Equations:
    grams: Array  # (n, columns + 1, columns + 1); the target is the last column
    weights: Array  # (n,) robust weights, at most 1
    pixels: Array  # (n,) usable pixels
    x: Array
    y: Array
    shape: Shape
    penalty: Array  # (columns,) adds strength × Σ penalty c² to χ²

    def solve(self, model: FieldModel) -> Array:
        """Return the coefficients of `model`, shaped (spatial terms, columns)."""
        return self._solve_normal_equations(
            model, *(part.sum(axis=0) for part in self._build_normal_equations(model))
        )

    def evaluate_at_stamps(self, coefficients: Array) -> Array:
        return self._monomials[:, : len(coefficients)] @ coefficients

    def cross_validate(self, model: FieldModel) -> Array:
        """Return (n, columns) out-of-fold coefficients; in-sample if there is only one stamp."""
        if len(self.x) < 2:
            return self.evaluate_at_stamps(self.solve(model))
        matrices, vectors = self._build_normal_equations(model)
        matrix, vector = matrices.sum(axis=0), vectors.sum(axis=0)
        stamp_coefficients = np.empty((len(self.x), len(self.penalty)))
        for fold, members in enumerate(self._folds):
            coefficients = self._solve_normal_equations(
                model, matrix - matrices[fold], vector - vectors[fold]
            )
            stamp_coefficients[members] = self.evaluate_at_stamps(coefficients)[members]
        return stamp_coefficients

    def compute_chi2(self, stamp_coefficients: Array) -> Array:
        """Return χ² per pixel of each stamp, given (n, columns) `stamp_coefficients`."""
        residual = np.column_stack([stamp_coefficients, -np.ones(len(stamp_coefficients))])[
            :, None, :
        ]
        chi2 = (residual @ self.grams @ residual.transpose(0, 2, 1))[:, 0, 0]
        return np.maximum(chi2 / self.pixels, 0.02)

    def choose(
        self,
        models: Sequence[FieldModel],
        varying_counts: Sequence[int],
        orders: tuple[int, int],
    ) -> FieldModel:
        """Return the model with the lowest cross-validated loss, by greedy search.

        `models` are spatially constant, simplest first. `varying_counts` are candidate numbers of
        spatially varying columns, and `orders` is the range of spatial orders.
        """
        min_order, max_order = orders
        if min_order:
            models = [
                replace(m, varying=min(varying_counts[-1], m.size), order=min_order) for m in models
            ]
        if len(self.x) < 2:
            return models[0]
        best, best_loss = models[0], self._compute_loss(models[0])

        def try_model(trial: FieldModel) -> bool:
            nonlocal best, best_loss
            if (
                trial == best
                or (loss := self._compute_loss(trial)) > best_loss - _MIN_CHI2_DECREASE
            ):
                return False
            best, best_loss = trial, loss
            return True

        for trial in models[1:]:
            try_model(trial)
        failures = 0
        for order in range(max(min_order, 1), max_order + 1):
            if failures == 2 or (
                order > min_order and len(self.x) < _STAMPS_PER_TERM * len(list_exponents(order))
            ):
                break
            varying_count = best.varying or min(varying_counts[0], best.size)
            failures = (
                0
                if order == min_order
                or try_model(replace(best, varying=varying_count, order=order))
                else failures + 1
            )
            for candidate_count in varying_counts if best.order == order else ():
                if best.varying < candidate_count <= best.size and not try_model(
                    replace(best, varying=candidate_count)
                ):
                    break
        # Retry the larger bases, which may be significant once spatial variation is modeled.
        for trial in models if best.order else ():
            if trial.size > best.size:
                varying_count = max(best.varying, min(varying_counts[0], trial.size))
                try_model(replace(best, size=trial.size, varying=varying_count))
        return best

    def _compute_loss(self, model: FieldModel) -> float:
        # The logarithm gives each stamp a free noise level, so that no outlier dominates.
        return float(self.pixels @ np.log(self.compute_chi2(self.cross_validate(model))))

    @cached_property
    def _folds(self) -> list[slice]:
        count = len(self.x) if len(self.x) <= 2 * _FOLD_COUNT else _FOLD_COUNT
        return [slice(fold, None, count) for fold in range(count)]

    @cached_property
    def _monomials(self) -> Array:
        """Those of a lower order are the leading columns."""
        return evaluate_monomials(self.x, self.y, self.shape, _MAX_ORDER)

    @cached_property
    def _fold_grams(self) -> Array:
        return np.stack(
            [np.einsum("n,nij->ij", self.weights[f], self.grams[f]) for f in self._folds]
        )

    def _build_normal_equations(self, model: FieldModel) -> tuple[Array, Array]:
        """Return the normal matrix and vector of each fold, ordered by spatial term."""
        size, varying_count = model.size, model.varying
        terms = self._monomials[:, 1 : len(list_exponents(model.order))]
        term_count = terms.shape[1]
        total = size + term_count * varying_count
        matrices = np.empty((len(self._folds), total, total))
        vectors = np.empty((len(self._folds), total))
        matrices[:, :size, :size] = self._fold_grams[:, :size, :size]
        vectors[:, :size] = self._fold_grams[:, :size, -1]
        for fold, members in enumerate(self._folds if total > size else []):
            grams, weighted = self.grams[members], terms[members].T * self.weights[members]
            cross = np.tensordot(weighted, grams[:, :varying_count], 1).reshape(total - size, -1)
            matrices[fold, size:, :size], vectors[fold, size:] = cross[:, :size], cross[:, -1]
            matrices[fold, :size, size:] = cross[:, :size].T
            products = weighted[:, None] * terms[members].T
            varying = np.tensordot(products, grams[:, :varying_count, :varying_count], 1)
            matrices[fold, size:, size:] = varying.swapaxes(1, 2).reshape(total - size, -1)
        return matrices, vectors

    def _solve_normal_equations(self, model: FieldModel, matrix: Array, vector: Array) -> Array:
        size, varying_count, term_count = (
            model.size,
            model.varying,
            len(list_exponents(model.order)) - 1,
        )
        penalty = np.concatenate(
            [self.penalty[:size], np.tile(self.penalty[:varying_count], term_count)]
        )
        diagonal = np.abs(matrix.diagonal())
        ridge = model.strength * penalty + 1e-10 * diagonal + 1e-14 * diagonal.max() + 1e-30
        solution = np.linalg.solve(matrix + np.diag(ridge), vector)
        coefficients = np.zeros((term_count + 1, len(self.penalty)))
        coefficients[0, :size] = solution[:size]
        coefficients[1:, :varying_count] = solution[size:].reshape(term_count, varying_count)
        return coefficients
