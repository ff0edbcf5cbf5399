"""The map from the pixels of one frame to those of another, and its least-squares refit."""

from dataclasses import dataclass

import numpy as np

from dia_tools.core.arrays import Array, Box, Shape
from dia_tools.core.kernel import evaluate_monomials, list_exponents, normalize_coordinate

ORDER = 5
_EXPONENTS = list_exponents(ORDER)
_INVERSION_STEPS = 8
# Models of the correction, simplest first, with the minimum star count of each. Optical distortion
# is radial, which needs far fewer terms than a general polynomial of the same order.
MODELS = {
    "shift": 1,
    "similarity": 3,
    "affine": 8,
    "radial": 10,
    "polynomial 2": 18,
    "radial off-centre": 18,
    "radial 5": 24,
    "polynomial 3": 30,
    "polynomial 4": 45,
    "polynomial 5": 63,
}
_RADIAL_TERM_COUNTS = {"radial": 3, "radial off-centre": 6, "radial 5": 7}


@dataclass(frozen=True)
class Transform:
    """x + iy in the target frame, as a polynomial over a source frame of `shape`."""

    coefficients: Array  # complex, one for each of `list_exponents(ORDER)`
    shape: Shape

    @staticmethod
    def fit(source: Array, target: Array, shape: Shape, order: int) -> Transform:
        """Return the polynomial of `order` that best maps the points `source` to `target`."""
        terms = evaluate_monomials(source[:, 0], source[:, 1], shape, order)
        fitted = np.linalg.lstsq(terms, to_complex(target))[0]
        return Transform(np.pad(fitted, (0, len(_EXPONENTS) - len(fitted))), shape)

    @staticmethod
    def identity(shape: Shape, is_mirrored: bool = False) -> Transform:
        height, width = shape
        x, y = np.zeros((2, len(_EXPONENTS)))
        x[:2], y[[0, 2]] = ((width - 1) / 2, width / 2), ((height - 1) / 2, height / 2)
        return Transform((-x if is_mirrored else x) + 1j * y, shape)

    def __call__(self, points: Array) -> Array:
        terms = evaluate_monomials(points[:, 0], points[:, 1], self.shape, ORDER)
        return (terms @ self.coefficients).view(float).reshape(-1, 2)

    def invert_points(self, points: Array) -> Array:
        """Return the source positions of target `points`. Outside the source frame, where the
        polynomial is not constrained, it is continued linearly."""
        size = np.array(self.shape[::-1], float)
        center = size[None] / 2
        inverse = np.linalg.inv(
            np.diff(self(center + [[-1, 0], [1, 0], [0, -1], [0, 1]]), axis=0)[::2] / 2
        )
        result = center + (points - self(center)) @ inverse
        for _ in range(_INVERSION_STEPS):
            inside = result.clip(0, size)
            result = inside + (points - self(inside)) @ inverse
        return result

    def translate(self, dx: float, dy: float) -> Transform:
        offset = np.eye(len(_EXPONENTS))[0] * complex(dx, dy)
        return Transform(self.coefficients + offset, self.shape)

    def compute_area(self, points: Array) -> Array:
        """Return the target pixels per source pixel: the absolute determinant of the Jacobian."""
        along_x, along_y = (self(points + step) - self(points - step) for step in np.eye(2) / 2)
        return np.abs(along_x[:, 0] * along_y[:, 1] - along_x[:, 1] * along_y[:, 0])

    def map_box(self, box: Box) -> tuple[Array, Array]:
        """Return the target x and y of each pixel of `box`, in float32."""
        y_powers, x_powers = (
            normalize_coordinate(np.arange(span.start, span.stop), length)[:, None]
            ** np.arange(ORDER + 1)
            for span, length in zip(box, self.shape, strict=True)
        )
        table = np.zeros((ORDER + 1, ORDER + 1), complex)
        table[tuple(np.transpose(_EXPONENTS)[::-1])] = self.coefficients
        # The large offset is added last, so that float32 loses no precision in the sums.
        rows = table @ x_powers.T
        steps, first = (y_powers - y_powers[0]).astype(np.float32), y_powers[0] @ rows
        x, y = (steps @ part(rows).astype(np.float32) for part in (np.real, np.imag))
        x += first.real.astype(np.float32)
        y += first.imag.astype(np.float32)
        return x, y

    def list_corrections(self, model: str, axis: complex) -> Array:
        """Return the (coefficients, k) changes that `model` allows, for an optical `axis`."""
        monomials = np.eye(len(_EXPONENTS), dtype=complex)
        if model == "similarity":  # a + b z, which preserves the parity of z
            return np.column_stack([monomials[:, 0], self.coefficients])
        if model not in _RADIAL_TERM_COUNTS:
            order = int(model[-1]) if model.startswith("polynomial") else int(model == "affine")
            return monomials[:, : len(list_exponents(order))]
        y, x = np.mgrid[0:1:7j, 0:1:7j].reshape(2, -1) * np.array(self.shape)[:, None]
        terms = evaluate_monomials(x, y, self.shape, ORDER)
        w = terms[:, :3] @ self.coefficients[:3] - axis
        w /= np.abs(w).max()
        square = np.abs(w) ** 2
        functions = [w**0, w, w * square, w.conj(), w * w, square, w * square**2]
        return np.linalg.lstsq(terms, np.column_stack(functions[: _RADIAL_TERM_COUNTS[model]]))[0]

    def refit(
        self, corrections: Array, source: Array, target: Array, weights: Array
    ) -> tuple[Transform, Array]:
        """Return this transform plus the sum of `corrections` that best maps `source` to `target`,
        and the complex leave-one-out residual of each point."""
        design = evaluate_monomials(source[:, 0], source[:, 1], self.shape, ORDER) @ corrections
        residuals = to_complex(target - self(source))
        root_weights = np.sqrt(weights)
        solver = np.linalg.pinv(design * root_weights[:, None]) * root_weights
        solution = solver @ residuals
        leverage = np.einsum("nk,kn->n", design, solver).real
        residuals = (residuals - design @ solution) / np.maximum(1 - leverage, 1e-3)
        return Transform(self.coefficients + corrections @ solution, self.shape), residuals


def to_complex(points: Array) -> Array:
    return points[:, 0] + 1j * points[:, 1]
