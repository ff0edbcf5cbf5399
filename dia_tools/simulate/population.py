"""Random magnitudes and shapes of stars and galaxies."""

from functools import cache

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.table import Table
from dia_tools.simulate.config import Config

# The r-band Schechter function, in a flat universe with H0 = 70 km/s/Mpc and Ωm = 0.3.
_M_STAR, _ALPHA, _PHI_STAR = -21.2, -1.05, 5.1e-3  # mag, slope, per Mpc³
_HUBBLE_DISTANCE = 4283.0  # Mpc
_REDSHIFT_STEP, _MAG_STEP = 0.002, 0.05
_ELLIPTICAL_FRACTION = 0.25


def draw_log_uniform(
    rng: np.random.Generator, low: Array | float, high: Array | float, count: int | None = None
) -> Array:
    """Return `count` log-uniform variates from `low` to `high`, or a scalar if `count` is None."""
    return low * (high / low) ** rng.random(count)


def draw_magnitudes(rng: np.random.Generator, count: int, config: Config) -> Array:
    """Return `count` stellar magnitudes distributed as dN/dm ∝ 10^(star_slope · m)."""
    min_quantile = 10 ** (config.star_slope * (config.brightest_star - config.faintest_star))
    return config.faintest_star + np.log10(rng.uniform(min_quantile, 1, count)) / config.star_slope


def compute_galaxy_density(max_mag: float) -> float:
    """Return the number of galaxies per square degree brighter than `max_mag`."""
    _, _, apparent, _, number = _tabulate_galaxy_counts()
    return float(number[apparent < max_mag].sum())


def draw_galaxies(rng: np.random.Generator, count: int, min_mag: float, max_mag: float) -> Table:
    """Return `count` galaxies; `radius` is the half-light radius in arcsec, `angle` in degrees."""
    redshift, absolute, apparent, distance, number = _tabulate_galaxy_counts()
    weights = number * ((apparent > min_mag) & (apparent < max_mag))
    cell = rng.choice(weights.size, count, p=weights / weights.sum())
    kiloparsecs = 3.2 * 10 ** (-0.14 * (absolute[cell] + 21)) * rng.lognormal(0, 0.3, count)
    is_elliptical = rng.random(count) < _ELLIPTICAL_FRACTION
    disk_axis_ratio = np.sqrt(0.04 + 0.96 * rng.random(count) ** 2)  # intrinsic thickness 0.2
    return Table(
        {
            "mag": apparent[cell] + rng.uniform(-0.5, 0.5, count) * _MAG_STEP,
            "redshift": redshift[cell],
            "radius": np.degrees(kiloparsecs / 1000 / distance[cell]) * 3600,
            "bulge_share": np.where(is_elliptical, 1, rng.beta(1.2, 4, count)),
            "axis_ratio": np.where(is_elliptical, rng.uniform(0.5, 1, count), disk_axis_ratio),
            "angle": rng.uniform(0, 180, count),
        }
    )


@cache
def _tabulate_galaxy_counts() -> tuple[Array, Array, Array, Array, Array]:
    """Return five flat arrays over a grid of redshift and absolute magnitude.

    They are redshift, absolute and apparent magnitude, angular diameter distance in Mpc, and
    galaxies per square degree.
    """
    z = np.arange(0.5, 750)[:, None] * _REDSHIFT_STEP
    absolute = np.arange(-24.5, -15, _MAG_STEP)
    shell_width = _HUBBLE_DISTANCE * _REDSHIFT_STEP / np.sqrt(0.3 * (1 + z) ** 3 + 0.7)
    comoving = np.cumsum(shell_width, axis=0) - shell_width / 2
    luminosity = 10 ** (0.4 * (_M_STAR - absolute))
    per_volume = 0.4 * np.log(10) * _PHI_STAR * luminosity ** (1 + _ALPHA) * np.exp(-luminosity)
    number = per_volume * _MAG_STEP * comoving**2 * shell_width * np.radians(1) ** 2
    apparent = absolute + 5 * np.log10(comoving * (1 + z)) + 25
    grids = np.broadcast_arrays(z, absolute, apparent, comoving / (1 + z), number)
    return tuple(grid.ravel() for grid in grids)
