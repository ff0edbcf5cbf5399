"""Analytic difference images, for which every measurement has a known value."""

import numpy as np
from scipy.ndimage import gaussian_filter

from dia_tools.core.difference import Difference, Quality
from dia_tools.core.frame import Metadata
from dia_tools.core.kernel import KernelField
from dia_tools.core.mesh import Mesh
from dia_tools.core.table import Table
from dia_tools.numerics.stamps import FWHM_PER_SIGMA, make_gaussian

NOISE = 3.0  # standard deviation per pixel of one frame


def render_star(shape, x, y, flux, fwhm):
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    variance = (fwhm / FWHM_PER_SIGMA) ** 2
    x_profile, y_exponent = np.exp(-((columns - x) ** 2) / (2 * variance)), -((rows - y) ** 2)
    return flux / (2 * np.pi * variance) * x_profile * np.exp(y_exponent / (2 * variance))


def compute_flux_error(fwhm):
    return NOISE * np.sqrt(2) * np.sqrt(4 * np.pi) * fwhm / FWHM_PER_SIGMA


def make_difference(new, ref=0.0, fwhm=3.0, unit=1.0, mask=None, seed=1):
    """Return the difference of the noiseless images `new` and `ref`, with sky and noise added."""
    rng = np.random.default_rng(seed)
    new, ref = (signal + 100 + rng.normal(0, NOISE, new.shape) for signal in (new, ref))
    sigma, error = fwhm / FWHM_PER_SIGMA, compute_flux_error(fwhm)
    score = gaussian_filter(new - ref, sigma, mode="constant") * 4 * np.pi * sigma**2 / error

    def make_plane(values, power=1):
        return (np.broadcast_to(values, new.shape) * unit**power).astype(">f4")

    psf = KernelField(make_gaussian(round(3 * fwhm), sigma)[None], new.shape)
    return Difference(
        pixels=make_plane(new - ref),
        variance=make_plane(2 * NOISE**2, 2),
        mask=np.zeros(new.shape, np.uint8) if mask is None else mask,
        score=make_plane(score, 0),
        flux_error=make_plane(error),
        psf=psf,
        new_psf=psf,
        ref_psf=psf,
        kernel=None,
        ratio=Mesh(np.ones((1, 1)), new.shape),
        science=make_plane(new),
        reference=make_plane(ref),
        method="zackay",
        meta=Metadata(zero_point=25.0, exposure=60.0),
        ref_id="ref",
        quality=Quality(
            *(0.01, 1.0, 1.0, 50, 0.0, 5 * error * unit, fwhm, fwhm, fwhm),
            *(100 * unit, 100 * unit, NOISE * unit, NOISE * unit, 0.0, 1.0, 0.01, 0.0, 0, "both"),
        ),
    )


def make_candidates(difference, x, y):
    x, y = np.atleast_1d(x).astype(float), np.atleast_1d(y).astype(float)
    pixel = np.rint(y).astype(int), np.rint(x).astype(int)
    snr, error = difference.score[pixel].astype(float), difference.flux_error[pixel].astype(float)
    sign = np.where(snr < 0, -1.0, 1.0)
    return Table({"x": x, "y": y, "sign": sign, "flux": snr * error, "flux_err": error, "snr": snr})
