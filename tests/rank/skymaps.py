"""Gaussian sky maps, whose credible level at an offset θ is 1 - exp(-θ² / 2σ²)."""

import astropy_healpix as healpix
import numpy as np
from astropy.coordinates import SkyCoord, angular_separation
from astropy.table import Table

TRIGGER, SIGMA = 60000.0, 5.0  # MJD; degrees


def compute_density(level, indices, ra, dec, order="nested"):
    center, variance = SkyCoord(ra, dec, unit="deg"), np.radians(SIGMA) ** 2
    pixels = healpix.healpix_to_lonlat(indices, 2**level, order=order)
    offset = angular_separation(*pixels, center.ra, center.dec).to_value("rad")
    return np.exp(-(offset**2) / (2 * variance)) / (2 * np.pi * variance)


def write_flat_map(path, ra, dec, order="nested", **cards):
    """Write a map with 1024 pixels in each row and no distances, as healpy does."""
    indices = np.arange(12 * 64**2)
    probability = compute_density(6, indices, ra, dec, order) * 4 * np.pi / len(indices)
    meta = {"ORDERING": order.upper(), "NSIDE": 64, "MJD-OBS": TRIGGER, **cards}
    Table({"PROBABILITY": np.float32(probability).reshape(-1, 1024)}, meta=meta).write(path)


def write_multiorder_map(path, ra, dec, distance=(100.0, 20.0)):
    """Write a map of level 4, with level 7 around the center, in shuffled order."""
    coarse = np.arange(12 * 4**4)
    is_refined = compute_density(4, coarse, ra, dec) > 1e-2
    fine = (coarse[is_refined, None] * 4**3 + np.arange(4**3)).ravel()
    levels = np.repeat([4, 7], [np.sum(~is_refined), len(fine)])
    indices = np.append(coarse[~is_refined], fine)
    columns = {"UNIQ": 4 * 4**levels + indices}
    columns["PROBDENSITY"] = compute_density(levels, indices, ra, dec)
    columns["DISTMU"] = np.where(levels == 7, distance[0], np.inf)
    columns["DISTSIGMA"] = np.where(levels == 7, distance[1], 1.0)
    table = Table(columns, meta={"ORDERING": "NUNIQ", "COORDSYS": "C", "MJD-OBS": TRIGGER})
    table[np.random.default_rng(0).permutation(len(table))].write(path)
