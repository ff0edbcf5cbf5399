"""A small season of Gaussian stars with a supernova, a variable star and an asteroid."""

import numpy as np
from fields import draw_stars, expose_frame, render_gaussians

SIZE, EPOCH_COUNT = 160, 12
MJD = 60000.2 + np.arange(EPOCH_COUNT) // 3 + 0.03 * (np.arange(EPOCH_COUNT) % 3)
# 0-based position on the reference, and total flux in the reference and in each epoch
SOURCES = {
    "supernova": (
        (50.3, 110.6),
        0,
        np.where(MJD > 60002, 3e4 * 10 ** (60002 * 0.2 - MJD * 0.2), 0),
    ),
    "variable": ((104.5, 57.2), 6e4, 5e4 * (1 + 0.6 * np.sin(2 * np.pi * MJD / 1.7))),
    "faint": ((112.2, 118.7), 0, np.full(EPOCH_COUNT, 600.0)),
    "blank": ((40.0, 45.0), 0, np.zeros(EPOCH_COUNT)),
}
POSITIONS = np.array([position for position, *_ in SOURCES.values()])
ASTEROID = np.array([[70.0, 84.0], [79.0, 80.0], [88.0, 76.0]])  # in the first three epochs


def list_stars():
    """Return x, y and flux of the constant stars, which avoid the other sources."""
    stars = np.transpose(draw_stars(3, 70, SIZE))
    distances = np.linalg.norm(stars[:, None, :2] - np.vstack([POSITIONS, ASTEROID]), axis=2)
    return stars[distances.min(axis=1) > 13]


def render_scene(fluxes, fwhm, shift=(0, 0), extra_source=None):
    """Return the expected pixels of the stars, and of `SOURCES` with `fluxes`."""
    sources = [list_stars(), np.column_stack([POSITIONS, fluxes])]
    x, y, flux = np.vstack([*sources, *([[*extra_source, 8e3]] if extra_source else [])]).T
    return render_gaussians((SIZE, SIZE), x + shift[0], y + shift[1], flux, fwhm)


def expose_epoch(index, **metadata):
    """Return a dithered frame; odd ones are turned by a meridian flip, and one overlaps partly."""
    rng = np.random.default_rng(index)
    shift = (60, 0) if index == 4 else rng.uniform(-4, 4, 2)
    fluxes = [curve[index] for *_, curve in SOURCES.values()]
    asteroid = tuple(ASTEROID[index]) if index < len(ASTEROID) else None
    pixels = render_scene(fluxes, rng.uniform(2.8, 4.2), shift, asteroid) * rng.uniform(0.7, 1)
    metadata = {"mjd": MJD[index], "gain": 1.0} | metadata
    return expose_frame(np.rot90(pixels, 2 * (index % 2)), index, f"e{index:02}", **metadata)


def expose_reference(**metadata):
    """Return a reference with nine times the exposure, in the units of `SOURCES`."""
    scene = render_scene([flux for _, flux, _ in SOURCES.values()], 2.6)
    frames = [expose_frame(scene, 100 + n, "ref", gain=9.0, **metadata) for n in range(9)]
    frames[0].pixels[:] = np.mean([frame.pixels for frame in frames], axis=0)
    return frames[0]
