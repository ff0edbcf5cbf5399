"""HEALPix probability maps, flat or multi-order (Singer & Price 2016; Singer et al. 2016)."""

from dataclasses import dataclass
from typing import NamedTuple

import astropy_healpix as healpix
import numpy as np
from astropy import units
from scipy.special import erfcx

from dia_tools.core.arrays import Array

MAX_LEVEL = 29  # the finest HEALPix grid that int64 can index
_MIN_DISTANCE_RATIO = -25  # μ / σ below which the recurrence for the moments loses its precision
_GRID_STEP, _GRID_LEVEL, _GRID_MARGIN = 0.5, 0.9, 1.0  # degrees, probability, degrees


@dataclass(frozen=True)
class SkyMap:
    """Pixels with a probability density. A multi-order map's are sorted by their nested index."""

    density: Array  # per steradian
    area: Array | float  # steradians
    ordering: str  # "nested" or "ring"
    index_ranges: Array | None  # (2, n) start and stop at MAX_LEVEL, for a multi-order map
    distance_parameters: tuple[Array, Array] | None  # DISTMU and DISTSIGMA, in Mpc
    trigger_mjd: float | None

    def sample_columns(self, ra: Array, dec: Array) -> dict[str, Array]:
        """Return the credible level, density and distance at `ra` and `dec`, in degrees."""
        rows, density = self._find_pixels(ra, dec)
        mean, deviation = np.full((2, len(ra)), np.nan)
        if self.distance_parameters:
            mu, sigma = (np.where(density > 0, p[rows], np.nan) for p in self.distance_parameters)
            mean, deviation = compute_distance_moments(mu.astype(float), sigma.astype(float))
        return {
            "credible_level": self._integrate_above(density),
            "map_density": density * np.radians(1) ** 2,
            "map_mpc": mean,
            "map_mpc_err": deviation,
        }

    def compute_credible_levels(self, ra: Array, dec: Array) -> Array:
        """Return the probability in all pixels at least as dense as the one at each position."""
        return self._integrate_above(self._find_pixels(ra, dec)[1])

    def _find_pixels(self, ra: Array, dec: Array) -> tuple[Array, Array]:
        """Return the pixel and the density at each position; the density is 0 off a partial map."""
        is_flat = self.index_ranges is None
        nside = healpix.npix_to_nside(len(self.density)) if is_flat else 2**MAX_LEVEL
        indices = healpix.lonlat_to_healpix(
            ra * units.deg, dec * units.deg, nside, order=self.ordering
        )
        if self.index_ranges is None:
            return indices, self.density[indices]
        start, stop = self.index_ranges
        rows = np.searchsorted(start, indices, "right") - 1
        return rows, np.where((rows >= 0) & (indices < stop[rows]), self.density[rows], 0)

    def _integrate_above(self, density: Array) -> Array:
        # Binning the pixels between the requested densities avoids sorting the map.
        thresholds = np.unique(density)
        bins = np.searchsorted(thresholds, self.density, "right")
        sums = np.bincount(bins, self.density * self.area, len(thresholds) + 1)
        levels = np.cumsum(sums[::-1])[::-1] / sums.sum()
        return levels[np.searchsorted(thresholds, density) + 1]


def compute_distance_moments(mu: Array, sigma: Array) -> tuple[Array, Array]:
    """Return the mean and standard deviation of p(r) ∝ r² Normal(r; `mu`, `sigma`) on r > 0.

    With z = μ / σ, the integrals Iₙ = ∫ tⁿ φ(t - z) dt obey Iₙ₊₁ = z Iₙ + n Iₙ₋₁. Pixels without
    a distance, which have an infinite μ, give NaN.
    """
    with np.errstate(all="ignore"):
        z = np.where(mu / sigma > _MIN_DISTANCE_RATIO, mu / sigma, np.nan)
        integrals = [1, z + np.sqrt(2 / np.pi) / erfcx(-z / np.sqrt(2))]
        for n in (1, 2, 3):
            integrals.append(z * integrals[n] + n * integrals[n - 1])
        mean = integrals[3] / integrals[2]
        return sigma * mean, sigma * np.sqrt(integrals[4] / integrals[2] - mean**2)


class LevelGrid(NamedTuple):
    """Credible levels on a rectangle of sky, for plots. Angles are in degrees."""

    ra: Array  # increasing; may extend below 0 or beyond 360
    dec: Array  # increasing
    levels: Array  # [dec, ra]
    object_ra: Array  # the objects' right ascensions in the range of `ra`


def sample_level_grid(skymap: SkyMap, ra: Array, dec: Array, size: int = 300) -> LevelGrid:
    """Return `size`² credible levels that span the 90% region and the objects at `ra`, `dec`."""
    sky_ra, sky_dec = np.mgrid[0:360:_GRID_STEP, -90:90:_GRID_STEP].reshape(2, -1)
    levels = skymap.compute_credible_levels(sky_ra, sky_dec)
    is_inside = levels <= _GRID_LEVEL if len(ra) else levels <= max(_GRID_LEVEL, levels.min())
    all_ra, all_dec = np.sort(np.append(sky_ra[is_inside], ra % 360)), [*sky_dec[is_inside], *dec]
    gaps = np.diff(all_ra, prepend=all_ra[-1] - 360)
    start, span = all_ra[gaps.argmax()], 360 - gaps.max()
    grid_ra = np.linspace(start - _GRID_MARGIN, start + span + _GRID_MARGIN, size)
    dec_limits = np.clip([min(all_dec) - _GRID_MARGIN, max(all_dec) + _GRID_MARGIN], -90, 90)
    grid_dec = np.linspace(*dec_limits, size)
    levels = skymap.compute_credible_levels(*np.meshgrid(grid_ra % 360, grid_dec))
    return LevelGrid(grid_ra, grid_dec, levels, start + (ra % 360 - start) % 360)
