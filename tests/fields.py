"""Fields of Gaussian stars with analytic truth, independent of the package's PSF and resampling."""

import numpy as np
from scipy.special import erf

from dia_tools.core.frame import Frame, Metadata
from dia_tools.core.table import Table

SKY = 900.0  # electrons, so the noise is 30


def render_gaussians(shape, x, y, flux, fwhm):
    """Return an image of pixel-integrated Gaussians; `fwhm` is a scalar or one value per star."""
    sigma = np.broadcast_to(fwhm, np.shape(x))[:, None] / 2.354820

    def integrate_profile(center, length):
        edges = np.arange(length + 1) - 0.5 - np.asarray(center)[:, None]
        return np.diff(erf(edges / sigma / np.sqrt(2))) / 2

    return (integrate_profile(y, shape[0]).T * flux) @ integrate_profile(x, shape[1])


def draw_stars(seed, count, size, faintest=3e3, brightest=2e5):
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(0, size, (2, count))
    return x, y, faintest * (brightest / faintest) ** (rng.random(count) ** 2)


def expose_frame(expected_flux, seed, name="frame", **metadata):
    pixels = np.random.default_rng(seed).poisson(expected_flux + SKY).astype(np.float32)
    return Frame(pixels, Metadata(name, name, **metadata))


def make_plain_pair(size=320, count=120, seeing=(2.6, 3.6), changes=(), ratio=1.0, seed=0):
    """Return (ref, new) on one pixel grid; `changes` are (x, y, flux) added to the new frame."""
    shape, (x, y, flux) = (size, size), draw_stars(seed, count, size)
    expected_flux = render_gaussians(shape, x, y, flux * ratio, seeing[1])
    if len(changes):
        expected_flux += render_gaussians(shape, *np.transpose(changes), seeing[1])
    ref = expose_frame(render_gaussians(shape, x, y, flux, seeing[0]), seed + 1, "ref", gain=1.0)
    return ref, expose_frame(expected_flux, seed + 2, "new", gain=1.0)


def select_near(table: Table, x, y, radius=2.0):
    return table.take(np.hypot(table["x"] - x, table["y"] - y) < radius)
