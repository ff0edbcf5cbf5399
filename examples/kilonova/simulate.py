"""Write a simulated follow-up night into the current directory; see docs/discovery.md.

Each of two fields has a template, one frame from before the trigger, and three from the night after
it. The catalogs have the columns that dia-fetch writes.
"""

from pathlib import Path

import astropy_healpix as healpix
import numpy as np
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS

TRIGGER = 61400.6  # MJD
TEMPLATE_DAY, FRAME_DAYS = -200, (-2.5, 0.45, 0.6, 0.75)  # since the trigger
MAP_CENTER, MAP_SIGMA, MAP_DISTANCE = (197.0, -23.0), 3.0, (100.0, 25.0)  # degrees; Mpc
FIELD_CENTERS = {"a": (197.2, -23.1), "b": (199.5, -21.0)}
SIZE, PIXEL_SCALE, ZERO_POINT, SKY = 200, 1.0, 28.0, 900.0  # pixels; arcseconds; mag; electrons

# field, x, y, magnitude at the trigger, its rate per day, and the day of its first light
TRANSIENTS = {
    "kilonova": ("b", 70, 128, 18.6, 1.0, 0),
    "old supernova": ("a", 62, 55, 17.2, 0.03, -20),
    "young supernova": ("a", 140, 70, 18.8, -0.15, -1),
}
# field, x, y, magnitude, distance in Mpc
GALAXIES = {
    "Host of the kilonova": ("b", 78, 122, 15.5, 105),
    "Host of the old supernova": ("a", 55, 60, 15.8, 120),
    "Host of the young supernova": ("a", 146, 66, 17.5, 420),
}
# field, x, y, magnitude in quiescence and at the trigger, and the outburst's rate per day
VARIABLES = {"Dwarf nova": ("a", 45, 150, 19.5, 17.5, 0.7), "Flare": ("b", 150, 45, 18, 17.5, 2.0)}
# field, x and y at the second frame, magnitude, and pixels per hour in x and y
ASTEROIDS = {"2001 AB": ("a", 110, 150, 18.5, 6, 2), "2014 XY": ("b", 40, 40, 19.0, 7, 3)}


def build_wcs(field):
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crval = ["RA---TAN", "DEC--TAN"], FIELD_CENTERS[field]
    wcs.wcs.crpix, wcs.wcs.cdelt = [SIZE / 2] * 2, [-PIXEL_SCALE / 3600, PIXEL_SCALE / 3600]
    return wcs


def convert_position(field, x, y):
    return [float(value) for value in build_wcs(field).pixel_to_world_values(x, y)]


def list_sources(day):
    """Yield the field, x, y, magnitude and intrinsic σ in pixels of each source but the stars."""
    for field, x, y, magnitude, rate, first_day in TRANSIENTS.values():
        if day > first_day:
            yield field, x, y, magnitude + rate * day, 0
    for field, x, y, magnitude, _ in GALAXIES.values():
        yield field, x, y, magnitude, 4
    for field, x, y, quiescent_magnitude, magnitude, rate in VARIABLES.values():
        yield field, x, y, quiescent_magnitude, 0
        if day > 0:
            yield field, x, y, magnitude + rate * day, 0
    hours = 24 * (day - FRAME_DAYS[1])
    for field, x, y, magnitude, x_rate, y_rate in ASTEROIDS.values():
        yield field, x + x_rate * hours, y + y_rate * hours, magnitude, 0


def write_frame(path, field, day, stars, rng):
    """Write Gaussian images of `stars` and of the other sources on `day`, with photon noise."""
    seeing = (2.6 if day == TEMPLATE_DAY else rng.uniform(3.0, 3.6)) / 2.355
    sources = [source[1:] for source in list_sources(day) if source[0] == field]
    x, y, magnitude, size = np.transpose(sources + [(*star, 0) for star in stars])[..., None]
    variance, pixels = seeing**2 + size**2, np.arange(SIZE)
    rows, columns = (np.exp(-((pixels - center) ** 2) / (2 * variance)) for center in (y, x))
    peak = 10 ** (0.4 * (ZERO_POINT - magnitude)) / (2 * np.pi * variance)
    header = build_wcs(field).to_header()
    header.update({"FILTER": "r", "MJD-AVG": TRIGGER + day, "EXPTIME": 120, "GAIN": 1.0})
    fits.writeto(path, np.float32(rng.poisson(SKY + (rows * peak).T @ columns)), header)


def write_skymap(path):
    """Write a flat map: a Gaussian around MAP_CENTER, with one distance everywhere."""
    grid = healpix.HEALPix(64, "nested", "icrs")
    offset = grid.healpix_to_skycoord(np.arange(grid.npix)).separation(
        SkyCoord(*MAP_CENTER, unit="deg")
    )
    probability = np.exp(-0.5 * (offset.deg / MAP_SIGMA) ** 2)
    table = Table({"PROB": probability / probability.sum()})
    table["DISTMU"], table["DISTSIGMA"] = MAP_DISTANCE
    table.meta = {"ORDERING": "NESTED", "COORDSYS": "C", "NSIDE": 64, "MJD-OBS": TRIGGER}
    table.write(path)


def write_catalog(path, columns, rows):
    Table(rows=rows, names=columns.split()).write(path)


def main():
    rng = np.random.default_rng(1)
    write_skymap("skymap.fits")
    for field in FIELD_CENTERS:
        Path(field).mkdir()
        stars = rng.uniform([0, 0, 14.5], [SIZE, SIZE, 19.5], (45, 3))
        rows = [(*convert_position(field, x, y), magnitude) for x, y, magnitude in stars]
        write_catalog(f"{field}/stars.csv", "ra dec rmag", rows)
        write_frame(f"{field}/template.fits", field, TEMPLATE_DAY, stars, rng)
        for number, day in enumerate(FRAME_DAYS, 1):
            write_frame(f"{field}/frame-{number}.fits", field, day, stars, rng)
    rows = [(name, *convert_position(*row[:3]), *row[3:]) for name, row in GALAXIES.items()]
    write_catalog("galaxies.csv", "name ra dec rmag dL", rows)
    rows = [(name, *convert_position(*row[:3])) for name, row in VARIABLES.items()]
    write_catalog("variables.csv", "name ra dec", rows)
    rows = [
        (
            name,
            *convert_position(field, x, y),
            -x_rate * PIXEL_SCALE,
            y_rate * PIXEL_SCALE,
            TRIGGER + FRAME_DAYS[1],
        )
        for name, (field, x, y, _, x_rate, y_rate) in ASTEROIDS.items()
    ]
    write_catalog("asteroids.csv", "name ra dec ra_rate dec_rate mjd", rows)


if __name__ == "__main__":
    main()
