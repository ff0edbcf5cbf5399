"""The flux ratio of two images of one field, independent of their seeing."""

import math

import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.errors import DataError
from dia_tools.core.image import Image
from dia_tools.numerics.robust import compute_mad_sigma, compute_median
from dia_tools.numerics.stamps import cut_stamps, make_radii, make_taper

_MAX_SOURCES = 60
_APERTURE_RADIUS = 3.5  # FWHM of the broader PSF
_WING_LOSS = 0.025  # flux fraction that aperture and annulus lose in Kolmogorov seeing


def measure_flux_ratio(image: Image, other: Image, sources: Array) -> float:
    """Return the flux of a source in `image` divided by its flux in `other`, on the same grid.

    Fluxes are sums over one soft-edged aperture minus the mean of an annulus. This is linear in
    the pixels, so neighbors and hosts do not bias the ratio. `sources` is (n, 2), brightest first.
    """
    fwhm = max(image.fwhm, other.fwhm, 2.0)
    radius = math.ceil(1.5 * _APERTURE_RADIUS * fwhm)
    x, y = sources[: 10 * _MAX_SOURCES].T
    core = cut_stamps(image.mask, x, y, int(fwhm), 1) | cut_stamps(other.mask, x, y, int(fwhm), 1)
    x, y = sources[np.argsort(core.any(axis=(1, 2)), kind="stable")[:_MAX_SOURCES]].T
    flags = np.bitwise_or(*(cut_stamps(i.mask, x, y, radius, bits.NO_DATA) for i in (image, other)))
    is_usable = flags & (bits.NO_DATA | bits.SATURATED | bits.BLEED) == 0
    aperture = np.clip((_APERTURE_RADIUS - make_radii(radius) / fwhm) + 0.5, 0, 1) * is_usable
    annulus = (1 - aperture) * make_taper(radius) * is_usable
    annulus *= (aperture.sum(axis=(1, 2)) / np.maximum(annulus.sum(axis=(1, 2)), 1e-9))[
        :, None, None
    ]
    weight = aperture - annulus
    noise_factor = np.sqrt(np.sum(weight**2, axis=(1, 2)))
    fluxes, variance = [], np.full(len(x), 0.01**2)
    with np.errstate(all="ignore"):
        for item in (image, other):
            signal = cut_stamps(item.pixels, x, y, radius) - item.sky.at(x, y)[:, None, None]
            enclosed = 1 - _WING_LOSS * (item.fwhm / fwhm) ** (5 / 3)
            fluxes.append(np.sum(signal * weight, axis=(1, 2)) / enclosed)
            variance += (item.noise.at(x, y) * noise_factor / fluxes[-1]) ** 2
        log_ratios = np.where(
            (fluxes[0] > 0) & (fluxes[1] > 0), np.log(fluxes[0] / fluxes[1]), np.nan
        )
    # The masked fraction of the flux depends on the seeing.
    variance += 0.1**2 * ~is_usable[:, make_radii(radius) < 2 * fwhm].all(axis=1)
    is_finite = np.isfinite(log_ratios)
    if not is_finite.any():
        raise DataError(
            f"{image.meta.name} and {other.meta.name}: no unmasked source in common to set their "
            "flux scale; check their masks and overlap"
        )
    log_ratios, error = log_ratios[is_finite], np.sqrt(variance[is_finite])
    mean = compute_median(log_ratios[error <= 2 * compute_median(error)])
    error *= max(compute_mad_sigma((log_ratios - mean) / error), 1)
    for _ in range(5):  # Student's t, for variable stars
        mean = np.average(log_ratios, weights=1 / (4 * error**2 + (log_ratios - mean) ** 2))
    return math.exp(mean)
