"""The gnomonic projection with SIP distortion, which most optical frames use."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dia_tools.core.arrays import Array, Shape
from dia_tools.core.kernel import list_exponents

_INVERSION_STEPS, _INVERSION_TOLERANCE = 30, 0.01  # the latter in pixels
_FIT_TOLERANCE, _MAX_FIT_ORDER = 0.02, 5  # the former in pixels
_FIT_GRID_SIZE = 11  # odd, so that the frame's center is a node


def compute_unit_vectors(ra: Array, dec: Array) -> Array:
    """Return Cartesian unit vectors, along a new last axis, of `ra` and `dec` in degrees."""
    ra, dec = np.radians(ra), np.radians(dec)
    return np.stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)], axis=-1)


@dataclass(frozen=True)
class TanWcs:
    """(ξ, η) = matrix · (u + A(u, v), v + B(u, v)), with (u, v) the offset from `center`.

    See Calabretta & Greisen (2002) for TAN, and Shupe et al. (2005) for SIP.
    """

    ra: float  # degrees, of the tangent point
    dec: float
    center: tuple[float, float]  # 0-based pixel coordinates of the tangent point
    matrix: tuple[float, float, float, float]  # CD1_1, CD1_2, CD2_1, CD2_2; degrees per pixel
    sip: tuple[tuple[int, int, float, float], ...] = ()  # p, q, A_p_q, B_p_q

    def to_sky(self, x: Array, y: Array) -> tuple[Array, Array]:
        offsets = np.stack([x - self.center[0], y - self.center[1]], axis=-1)
        plane = (offsets + self._compute_distortion(offsets)) @ self._radian_matrix.T
        vectors = np.moveaxis(plane @ self._basis[:2] + self._basis[2], -1, 0)
        ra = np.degrees(np.arctan2(vectors[1], vectors[0])) % 360
        return ra, np.degrees(np.arctan2(vectors[2], np.hypot(vectors[0], vectors[1])))

    def to_pixels(self, ra: Array, dec: Array) -> tuple[Array, Array]:
        """Return NaN in the far hemisphere, and where the distortion cannot be inverted."""
        local = compute_unit_vectors(ra, dec) @ self._basis.T
        plane = local[..., :2] / np.where(local[..., 2:] > 0, local[..., 2:], np.nan)
        offsets = undistorted = plane @ np.linalg.inv(self._radian_matrix).T
        with np.errstate(all="ignore"):
            for _ in range(_INVERSION_STEPS if self.sip else 0):
                offsets = undistorted - self._compute_distortion(offsets)
            residual = np.abs(offsets + self._compute_distortion(offsets) - undistorted)
        offsets = np.where(residual.max(-1, keepdims=True) < _INVERSION_TOLERANCE, offsets, np.nan)
        return offsets[..., 0] + self.center[0], offsets[..., 1] + self.center[1]

    def to_cards(self) -> dict[str, Any]:
        suffix = "-SIP" if self.sip else ""
        cards: dict[str, Any] = {"CTYPE1": f"RA---TAN{suffix}", "CTYPE2": f"DEC--TAN{suffix}"}
        cards |= {"RADESYS": "ICRS", "CRVAL1": self.ra, "CRVAL2": self.dec}
        cards |= {"CRPIX1": self.center[0] + 1, "CRPIX2": self.center[1] + 1}
        cards |= zip(("CD1_1", "CD1_2", "CD2_1", "CD2_2"), self.matrix, strict=True)
        for p, q, a, b in self.sip:
            order = max(p + q, cards.get("A_ORDER", 2))
            cards |= {"A_ORDER": order, "B_ORDER": order, f"A_{p}_{q}": a, f"B_{p}_{q}": b}
        return cards

    @property
    def _basis(self) -> Array:
        """Unit vectors toward east, toward north and to the tangent point."""
        ra, dec = self.ra, self.dec
        return compute_unit_vectors(np.array([ra + 90, ra, ra]), np.array([0, dec + 90, dec]))

    @property
    def _radian_matrix(self) -> Array:
        return np.radians(self.matrix).reshape(2, 2)

    def _compute_distortion(self, offsets: Array) -> Array | float:
        u, v = offsets[..., :1], offsets[..., 1:]
        return sum(u**p * v**q * np.array([a, b]) for p, q, a, b in self.sip)


def make_fit_grid(shape: Shape) -> Array:
    """Return the (n, 2) pixels whose sky positions `fit_wcs` takes."""
    steps = np.linspace(0, 1, _FIT_GRID_SIZE)
    return np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2) * np.subtract(shape[::-1], 1)


def fit_wcs(ra: Array, dec: Array, shape: Shape) -> TanWcs | None:
    """Return the lowest-order map of `make_fit_grid` to (ra, dec); None if they are mostly NaN."""
    grid, is_known = make_fit_grid(shape), np.isfinite(ra + dec)
    index = len(grid) // 2
    if not is_known[index] or is_known.mean() < 0.5:
        return None
    tangent_point, center = (float(ra[index]), float(dec[index])), tuple(grid[index].tolist())
    plane = np.column_stack(TanWcs(*tangent_point, (0, 0), (1, 0, 0, 1)).to_pixels(ra, dec))[
        is_known
    ]
    u, v = (grid[is_known] - center).T / max(shape)
    for order in range(1, _MAX_FIT_ORDER + 1):
        exponents = list_exponents(order)[1:]
        design = np.column_stack([u**p * v**q for p, q in exponents])
        solution = np.linalg.lstsq(design, plane)[0]
        inverse = np.linalg.inv(solution[:2] / max(shape))
        if np.abs((design @ solution - plane) @ inverse).max() < _FIT_TOLERANCE:
            break
    solution /= float(max(shape)) ** np.sum(exponents, axis=1)[:, None]
    sip = [
        (p, q, a, b)
        for (p, q), (a, b) in zip(exponents, (solution @ inverse).tolist(), strict=True)
    ]
    return TanWcs(*tangent_point, center, tuple(solution[:2].T.ravel().tolist()), tuple(sip[2:]))
