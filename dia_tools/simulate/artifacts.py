"""Image artifacts. Each `add_` function modifies `image` and returns the affected regions.

`image` and `noise`, the standard deviation of a sky pixel, are in electrons.
"""

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from dia_tools.core.arrays import Array, Box
from dia_tools.core.table import Table
from dia_tools.simulate.exposure import Exposure
from dia_tools.simulate.optics import FLUX_PER_PEAK
from dia_tools.simulate.render import draw_sources

_CHARGE_PACKETS = 40  # per step of a cosmic-ray track; they approximate single electrons


def make_regions(kind: str, x: Array, y: Array, radius: Array | float = 0.5) -> Table:
    """Return a table of circular regions; an elongated artifact is covered by several."""
    return Table(
        {
            "x": np.asarray(x, float),
            "y": np.asarray(y, float),
            "radius": np.full(len(x), radius, float),
            "kind": np.full(len(x), kind, object),
        }
    )


def add_cosmic_rays(image: Array, rng: Generator, count: int, noise: float) -> list[Table]:
    """Add `count` spots, straight muon tracks and curved electron tracks, with charge diffusion."""
    regions = []
    kinds = ["cosmic_spot", "cosmic_track", "cosmic_worm"]
    for kind in rng.choice(kinds, count, p=[0.4, 0.35, 0.25]):
        length = rng.uniform(0.2, 1.5) if kind == "cosmic_spot" else 2 * 12 ** rng.random()
        step_count = int(4 * length) + 1
        deflections = rng.normal(0, 0.3 if kind == "cosmic_worm" else 0, step_count)
        path = np.cumsum(np.exp(1j * (rng.uniform(0, 2 * np.pi) + np.cumsum(deflections)))) / 4
        path += complex(*rng.uniform(0, image.shape[::-1]))
        charge = noise * 8 * 40 ** rng.random() * max(length, 1.5)
        weights = rng.gamma(2, size=step_count)
        diffusion = rng.normal(0, rng.uniform(0.1, 0.45), (step_count, _CHARGE_PACKETS, 2))
        points = (path[:, None] + diffusion @ [1, 1j]).ravel()
        charges = np.repeat(charge * weights / weights.sum() / _CHARGE_PACKETS, _CHARGE_PACKETS)
        _deposit_charge(image, points.real, points.imag, charges)
        regions.append(make_regions(kind, path.real[::4], path.imag[::4], 1))
    return regions


def add_hot_pixels(
    image: Array, detector_rng: Generator, frame_rng: Generator, count: int, noise: float
) -> Table:
    """Add hot pixels: `detector_rng` sets positions and levels, `frame_rng` a 20% variation."""
    u, v, strength = detector_rng.random((3, count))
    x, y = np.floor(u * image.shape[1]), np.floor(v * image.shape[0])
    _deposit_charge(image, x, y, noise * 6 * 100**strength * frame_rng.lognormal(0, 0.2, count))
    return make_regions("hot_pixel", x, y)


def add_dips(image: Array, rng: Generator, count: int, exposure: Exposure) -> Table:
    """Subtract PSF-shaped features, as stars in a sky flat produce, 2 to 20 σ deep.

    The depth is limited to half the sky level, because a pixel cannot have negative flux.
    """
    fwhm = exposure.optics.fwhm
    x, y = rng.uniform(0, image.shape[::-1], (count, 2)).T
    depth = np.minimum(exposure.noise * 2 * 10 ** rng.random(count), exposure.sky / 2)
    draw_sources(image, exposure.optics, x, y, -depth * FLUX_PER_PEAK * fwhm**2, exposure.noise)
    return make_regions("dip", x, y, fwhm)


def add_bad_columns(image: Array, detector_rng: Generator, count: int, noise: float) -> list[Table]:
    """Add dim or hot columns, 1 or 2 pixels wide, of full height or starting at a charge trap."""
    height, width = image.shape
    regions = []
    for u, v, width_variate, sign_variate, strength in detector_rng.random((count, 5)):
        left, bottom = int(u * width), int(max(2 * v - 1, 0) * height)
        strip = image[bottom:, left : left + 1 + (width_variate > 0.75)]
        if sign_variate > 0.5:
            strip += noise * 2 * 30**strength
        else:
            strip *= 0.9 * strength
        y = np.arange(bottom, height, 2)
        x = np.full(len(y), left + (strip.shape[1] - 1) / 2)
        regions.append(make_regions("bad_column", x, y, 1))
    return regions


def add_satellites(image: Array, rng: Generator, count: int, exposure: Exposure) -> list[Table]:
    """Add straight trails across `image`; half vary sinusoidally, as a tumbling body does."""
    fwhm, diagonal = exposure.optics.fwhm, np.hypot(*image.shape)
    distance = np.arange(-diagonal, diagonal, fwhm / 3)
    regions = []
    for _ in range(count):
        origin = complex(*rng.uniform(0, image.shape[::-1]))
        path = origin + distance * np.exp(1j * rng.uniform(0, np.pi))
        level = exposure.noise * 30 ** rng.random()
        amplitude, period = rng.choice([0, 0.8]), fwhm * rng.uniform(10, 60)
        flux = level * fwhm**2 / 3 * (1 + amplitude * np.sin(2 * np.pi * distance / period))
        is_inside = exposure.pointing.contains(path.real, path.imag, margin=-3 * fwhm)
        x, y = path.real[is_inside], path.imag[is_inside]
        draw_sources(image, exposure.optics, x, y, flux[is_inside], exposure.noise)
        regions.append(make_regions("satellite", x[::2], y[::2], fwhm))
    return regions


def add_ghosts(image: Array, rng: Generator, count: int, exposure: Exposure) -> Table:
    """Add annular pupil images, as internal reflections of bright stars produce."""
    fwhm = exposure.optics.fwhm
    x, y = rng.uniform(0, image.shape[::-1], (count, 2)).T
    radii = 2 * fwhm * 6 ** rng.random(count)
    for cx, cy, radius in zip(x, y, radii, strict=True):
        box, dx, dy = make_cutout_grid(image, cx, cy, radius + 3 * fwhm)
        distance, edge_width = np.hypot(dx, dy), fwhm / 4
        inner_edge = expit((distance - radius * exposure.optics.obstruction) / edge_width)
        outer_edge = expit((radius - distance) / edge_width)
        image[box] += exposure.noise * 0.7 * 12 ** rng.random() * inner_edge * outer_edge
    return make_regions("ghost", x, y, radii + fwhm)


def make_cutout_grid(image: Array, x: float, y: float, radius: float) -> tuple[Box, Array, Array]:
    """Return the box of `image` within `radius` of (`x`, `y`), and its pixels' x and y offsets."""
    rows, columns = (
        slice(max(int(center - radius), 0), min(int(center + radius), length))
        for center, length in zip((y, x), image.shape, strict=True)
    )
    grid_y, grid_x = np.ogrid[rows, columns]
    return (rows, columns), grid_x - x, grid_y - y


def apply_bleeding(image: Array, full_well: float) -> Table:
    """Move charge above `full_well` along columns, half in each direction; return the regions."""
    columns = np.flatnonzero(image.max(axis=0) > full_well)
    regions = []
    for chunk in np.array_split(columns, len(columns) // 256 + 1):
        charge = image[:, chunk].astype(float)
        was_saturated, excess = charge >= full_well, np.maximum(charge - full_well, 0) / 2
        charge = np.minimum(charge, full_well)
        for direction in (slice(None), slice(None, None, -1)):
            # Lindley's recursion: carry[i] = max(carry[i-1] + excess[i] - capacity[i], 0).
            net = np.cumsum((excess - (full_well - charge))[direction], axis=0)
            carry = net - np.minimum(np.minimum.accumulate(net, axis=0), 0)
            charge[direction] += excess[direction] - np.diff(carry, axis=0, prepend=0)
        image[:, chunk] = charge
        rows, indices = np.nonzero((charge > full_well - 0.5) & ~was_saturated)
        regions.append(make_regions("bleed", chunk[indices], rows, 1.5))
    return Table.concatenate(regions)


def _deposit_charge(image: Array, x: Array, y: Array, charge: Array) -> None:
    column, row = np.rint(x).astype(int), np.rint(y).astype(int)
    is_inside = (row >= 0) & (row < image.shape[0]) & (column >= 0) & (column < image.shape[1])
    np.add.at(image, (row[is_inside], column[is_inside]), charge[is_inside])
