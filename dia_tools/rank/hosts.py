"""Association of objects with galaxies by the probability of a chance coincidence."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.table import Table
from dia_tools.group.positions import ARCSEC_PER_RADIAN
from dia_tools.rank.neighbors import find_group_minima, find_sky_pairs
from dia_tools.score.grouping import take_or_missing

MAX_CHANCE = 0.1
_DEFAULT_MAGNITUDE = 19  # of a galaxy without one: about the depth of all-sky catalogs
_CORE_RADIUS = 2  # arcseconds; stands for the galaxy's size and the position errors
_PECULIAR_DISTANCE = 4.4  # Mpc: 300 km/s in the Hubble flow


def find_hosts(ra: Array, dec: Array, catalogs: Iterable[Table]) -> dict[str, Array]:
    """Return the host columns for the objects at `ra`, `dec`, from `read_galaxies` tables.

    The host is the galaxy of lowest P = 1 - exp(-π R² σ(m)) (Bloom et al. 2002), if that is below
    MAX_CHANCE. R² is the squared offset plus (2″)², and σ(m) = 10^(0.33 (m - 24) - 2.44) /
    (0.33 ln 10) is the number of galaxies per square arcsecond brighter than r = m (Berger 2010).
    """
    parts = []
    for galaxies in catalogs:
        magnitude = np.nan_to_num(galaxies["mag"], nan=_DEFAULT_MAGNITUDE)
        density = 10 ** (0.33 * (magnitude - 24) - 2.44) / (0.33 * np.log(10))
        radii = np.sqrt(-np.log1p(-MAX_CHANCE) / (np.pi * density))
        rows, sources, offset = find_sky_pairs((ra, dec), (galaxies["ra"], galaxies["dec"]), radii)
        chance = -np.expm1(-np.pi * (offset**2 + _CORE_RADIUS**2) * density[sources])
        columns = {"object": rows, "offset": offset, "chance": chance}
        parts.append(galaxies.take(sources).with_columns(columns).take(chance < MAX_CHANCE))
    pairs = Table.concatenate(parts)
    best = find_group_minima(pairs["object"], pairs["chance"], len(ra))
    hosts = {name: take_or_missing(values, best) for name, values in pairs.columns.items()}
    distance = hosts["distance"]
    angular_distance = distance / (1 + np.interp(distance, *_tabulate_distances()[::-1])) ** 2
    distance_error = np.hypot(np.nan_to_num(hosts["distance_err"]), _PECULIAR_DISTANCE)
    return {
        "host_name": hosts["name"],
        "host_offset": hosts["offset"],
        "host_offset_kpc": 1000 * angular_distance * hosts["offset"] / ARCSEC_PER_RADIAN,
        "host_chance": hosts["chance"],
        "host_mpc": distance,
        "host_mpc_err": np.where(distance > 0, distance_error, np.nan),
    }


def convert_redshifts(redshift: Array) -> Array:
    """Return the luminosity distance in Mpc; NaN beyond a `redshift` of 10."""
    return np.interp(redshift, *_tabulate_distances(), right=np.nan)


@cache
def _tabulate_distances() -> tuple[Array, Array]:
    """Return redshifts and their luminosity distances in Mpc, for the Planck 2018 cosmology."""
    from astropy.cosmology import Planck18

    redshift = np.append(0, np.geomspace(1e-4, 10, 600))
    return redshift, Planck18.luminosity_distance(redshift).to_value("Mpc")
