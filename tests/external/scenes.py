"""Analytic scenes, subtracted with the exact kernel, as another program would deliver them."""

from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter

from dia_tools.core.frame import Frame
from dia_tools.external import ExternalDifference

SKY, NOISE, FLUX_RATIO = 400.0, 20.0, 0.25


def render_moffat(size, x, y, flux, fwhm):
    """Return the sum of Moffat profiles of β = 3 and total `flux` at (`x`, `y`)."""
    rows, columns = np.indices((size, size))[..., None]
    alpha_squared = fwhm**2 / (4 * (2 ** (1 / 3) - 1))
    profile = (1 + ((columns - x) ** 2 + (rows - y) ** 2) / alpha_squared) ** -3
    return np.sum(flux * 2 / (np.pi * alpha_squared) * profile, axis=-1)


def make_external(size=63, fwhm=2.5, flux=3000.0, star_count=4, seed=0, blur=0.0):
    """Return a difference with a source of `flux` at the center, and its two frames.

    The reference has 1 / FLUX_RATIO times the counts and half the relative noise. `blur` is the σ
    of a Gaussian that correlates the noise of the new frame.
    """
    rng, center = np.random.default_rng(seed), (size - 1) / 2
    positions = rng.uniform(4, size - 5, (4 * star_count, 2))
    x, y = positions[np.hypot(*(positions - center).T) > 4 * fwhm][:star_count].T
    stars = render_moffat(size, x, y, rng.uniform(3e3, 3e4, len(x)), fwhm)
    source = render_moffat(size, center, center, abs(flux), fwhm)
    new, ref = (stars + source * is_present for is_present in (flux > 0, flux < 0))
    new += gaussian_filter(rng.normal(0, np.sqrt(NOISE**2 + new)), blur)
    ref += rng.normal(0, np.sqrt(NOISE**2 + ref) / 2)
    return ExternalDifference(Frame(new - ref), Frame(new + SKY), Frame(ref / FLUX_RATIO + SKY))


def replace_pixels(external, pixels, **planes):
    return replace(external, difference=Frame(pixels, **planes))
