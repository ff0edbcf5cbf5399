"""Frames of Gaussian stars for the tests of `dia_tools.prepare`."""

import numpy as np
from fields import draw_stars, expose_frame, render_gaussians

SIZE = 400
SHAPE = SIZE, SIZE
RING = 3 * np.exp(2j * np.pi * np.arange(12) / 12)  # offsets dx + i dy of a defocused star


def render_stars(fwhm=4.0, count=150, flux_range=(3e3, 2e5), seed=1):
    return render_gaussians(SHAPE, *draw_stars(seed, count, SIZE, *flux_range), fwhm)


def make_star_frame(fwhm=4.0, count=150, flux_range=(3e3, 2e5), **metadata):
    return expose_frame(render_stars(fwhm, count, flux_range), 2, **metadata)


def render_composite_stars(shape, x, y, flux, fwhm, offsets):
    """Return stars that consist of equal Gaussians at the complex `offsets`."""
    return sum(
        render_gaussians(shape, x + offset.real, y + offset.imag, flux / len(offsets), fwhm)
        for offset in offsets
    )
