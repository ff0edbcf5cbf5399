"""The mapping between the pixels of a simulated frame and the sky."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dia_tools.core.arrays import Array, Shape
from dia_tools.simulate.galsim_loader import load_galsim


def make_rotation_matrix(degrees: float) -> Array:
    """Return the matrix of a counterclockwise rotation by `degrees`."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cos, -sin], [sin, cos]])


@dataclass(frozen=True)
class Pointing:
    """A gnomonic projection: (ξ, η) = matrix · d (1 + cubic |d|²).

    d is the offset from the frame's center in pixels; ξ and η increase east and north, in degrees.
    """

    shape: Shape
    ra: float
    dec: float
    matrix: Array
    cubic: float = 0.0

    @property
    def center(self) -> tuple[float, float]:
        return (self.shape[1] - 1) / 2, (self.shape[0] - 1) / 2

    @property
    def pixel_scale(self) -> float:
        """Arcseconds per pixel, at the center."""
        return float(np.sqrt(abs(np.linalg.det(self.matrix))) * 3600)

    def to_sky(self, x: Array, y: Array) -> tuple[Array, Array]:
        dx, dy = np.subtract(x, self.center[0]), np.subtract(y, self.center[1])
        distortion = 1 + self.cubic * (dx**2 + dy**2)
        east, north = (np.radians(a * dx + b * dy) * distortion for a, b in self.matrix)
        ra, dec = self._make_tangent_point().deproject_rad(-east, north, "gnomonic")
        return np.degrees(ra) % 360, np.degrees(dec)

    def to_pixels(self, ra: Array, dec: Array) -> tuple[Array, Array]:
        west, north = self._make_tangent_point().project_rad(
            np.radians(ra), np.radians(dec), "gnomonic"
        )
        dx, dy = (np.degrees(b * north - a * west) for a, b in np.linalg.inv(self.matrix))
        inverse_distortion = np.ones_like(dx)
        if self.cubic:
            # Newton's method. Barrel distortion has no inverse below -4/27, far outside the frame.
            cubic_term = np.maximum(self.cubic * (dx**2 + dy**2), -0.14)
            for _ in range(8):
                inverse_distortion = inverse_distortion - (
                    inverse_distortion + cubic_term * inverse_distortion**3 - 1
                ) / (1 + 3 * cubic_term * inverse_distortion**2)
        return dx * inverse_distortion + self.center[0], dy * inverse_distortion + self.center[1]

    def to_cards(self) -> dict[str, float | str]:
        """Return the FITS cards of this TAN projection, with SIP terms for the distortion."""
        x, y = self.center
        numbers = {"CRVAL1": self.ra, "CRVAL2": self.dec, "CRPIX1": x + 1, "CRPIX2": y + 1}
        numbers |= {f"CD{i + 1}_{j + 1}": self.matrix[i][j] for i in range(2) for j in range(2)}
        cards: dict[str, float | str] = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN"}
        cards |= {"RADESYS": "ICRS"} | {key: float(value) for key, value in numbers.items()}
        if self.cubic:
            cards.update(CTYPE1="RA---TAN-SIP", CTYPE2="DEC--TAN-SIP", A_ORDER=3, B_ORDER=3)
            cards |= dict.fromkeys(("A_3_0", "A_1_2", "B_2_1", "B_0_3"), float(self.cubic))
        return cards

    def to_frame(self, other: Pointing, x: Array, y: Array) -> tuple[Array, Array]:
        """Return pixel positions (`x`, `y`) of this frame in the pixels of `other`."""
        return (x, y) if other is self else other.to_pixels(*self.to_sky(x, y))

    def compute_jacobian(self, other: Pointing, x: Array, y: Array) -> Array:
        """Return the derivative of `to_frame` at each position, with shape (n, 2, 2)."""
        origin = np.stack(self.to_frame(other, x, y), axis=-1)
        steps = [np.stack(self.to_frame(other, x + i, y + j), -1) for i, j in ((1, 0), (0, 1))]
        return np.stack([step - origin for step in steps], axis=-1)

    def contains(self, x: Array, y: Array, *, margin: float = 0) -> Array:
        """Return whether each position is at least `margin` pixels inside the frame."""
        inside_x = np.abs(x - self.center[0]) <= self.shape[1] / 2 - margin
        return inside_x & (np.abs(y - self.center[1]) <= self.shape[0] / 2 - margin)

    def translate(self, dx: float, dy: float) -> Pointing:
        """Return this pointing translated by (`dx`, `dy`) pixels, with parallel axes."""
        x, y = np.array([self.center[0] + dx]), np.array([self.center[1] + dy])
        ra, dec = self.to_sky(x, y)
        shifted = replace(self, ra=float(ra[0]), dec=float(dec[0]), cubic=0.0)
        meridian_convergence = replace(self, cubic=0.0).compute_jacobian(shifted, x, y)[0]
        return replace(shifted, matrix=self.matrix @ meridian_convergence, cubic=self.cubic)

    def _make_tangent_point(self) -> Any:
        galsim = load_galsim()
        return galsim.CelestialCoord(self.ra * galsim.degrees, self.dec * galsim.degrees)
