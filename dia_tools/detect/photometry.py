"""PSF fluxes in a difference, for candidates and for forced positions."""

from dataclasses import dataclass

import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.difference import Difference
from dia_tools.core.threads import parallel_map, split_batches
from dia_tools.numerics.photometry import render_psf_stamps, sum_products
from dia_tools.numerics.robust import compute_quantile
from dia_tools.numerics.stamps import (
    cut_stamps,
    distort_stamps,
    make_offsets,
    make_radii,
    resize_stamps,
)

_BATCH_SIZE = 1000
_SIZE_PRIOR = np.array([[0.92, 0.003], [0.08, 0.07]])  # mixture weight, σ of δ
_MAX_SIZE_ERROR = 0.15
_FAINT_SNR = 10  # below it, the matched-filter flux is not corrected
_MAGNITUDES_PER_RATIO = 2.5 / np.log(10)


@dataclass(frozen=True)
class Photometry:
    flux: Array  # total and signed, in the new frame's units
    error: Array
    sky_error: Array  # flux error of a faint source nearby
    flags: Array  # mask bits within one FWHM; NO_DATA off the frame


def measure_psf_fluxes(difference: Difference, x: Array, y: Array) -> Photometry:
    """Return flux = Σ D P / Σ P², with P the PSF of `difference` centered on (`x`, `y`).

    This is the matched filter at a subpixel position, so its error is `difference.flux_error`.
    """
    fwhm = difference.quality.fwhm
    radius = min(int(2 * fwhm) + 2, difference.psf.radius)
    flag_radius = int(fwhm + 0.5)

    def measure_batch(rows: slice) -> tuple[Array, ...]:
        positions = x[rows], y[rows]
        psf = render_psf_stamps(difference.psf, *positions, radius)
        flags = cut_stamps(difference.mask, *positions, radius, bits.NO_DATA)
        has_data = flags & bits.NO_DATA == 0
        dilation, psf = distort_stamps(psf, *make_offsets(radius)) * has_data, psf * has_data
        pixels = cut_stamps(difference.pixels, *positions, radius).astype(float)
        errors = cut_stamps(difference.flux_error, *positions, radius, np.nan)
        with np.errstate(invalid="ignore", divide="ignore"):
            flux, error = _fit_flux(pixels, psf, dilation, errors[:, radius, radius].astype(float))
        sky_error = compute_quantile(errors[:, make_radii(radius) > radius - 1], 0.3)
        core_flags = resize_stamps(flags, min(flag_radius, radius))[
            :, make_radii(min(flag_radius, radius)) <= fwhm
        ]
        return flux, error, sky_error, np.bitwise_or.reduce(core_flags, axis=1)

    parts = parallel_map(measure_batch, split_batches(len(x), _BATCH_SIZE))
    flux, error, sky_error, flags = (np.concatenate(part) for part in zip(*parts, strict=True))
    return Photometry(flux, error, sky_error.astype(float), flags)


def _fit_flux(pixels: Array, psf: Array, dilation: Array, error: Array) -> tuple[Array, Array]:
    """Return flux and error, corrected for a source wider than the PSF by a fraction δ.

    The matched-filter flux is biased low by δ. Faint sources do not constrain δ and are not
    corrected. Bright ones are corrected by the posterior mean, and their error includes the
    posterior variance.
    """
    flux = sum_products(pixels, psf) / sum_products(psf, psf)
    dilation = (
        dilation - psf * (sum_products(dilation, psf) / sum_products(psf, psf))[:, None, None]
    )
    abs_flux = np.hypot(flux, 1e-3 * error)
    measured_dilation = (
        sum_products(pixels, dilation) / sum_products(dilation, dilation) * flux / abs_flux**2
    )
    noise = (error / abs_flux) ** 2 * sum_products(psf, psf) / sum_products(dilation, dilation)
    prior_weight, prior_sigma = _SIZE_PRIOR.T[:, :, None]
    total = prior_sigma**2 + noise
    log_odds = np.log(prior_weight) - (np.log(total) + measured_dilation**2 / total) / 2
    weight = np.exp(log_odds - np.logaddexp(*log_odds))
    means = (measured_dilation * prior_sigma**2 / total).clip(-_MAX_SIZE_ERROR, _MAX_SIZE_ERROR)
    mean = np.sum(weight * means, axis=0)
    component_variances = noise * prior_sigma**2 / total + (means - mean) ** 2
    variance = np.sum(weight * component_variances, axis=0)
    correction_weight = np.clip((abs_flux / error - _FAINT_SNR) / _FAINT_SNR, 0, 1)
    return flux * (1 + correction_weight * mean), np.sqrt(
        error**2 + correction_weight * flux**2 * variance
    )


def compute_magnitudes(
    photometry: Photometry, zero_point: Array | float | None
) -> dict[str, Array]:
    """Return the columns mag, mag_err, mag_limit and zp; all NaN if `zero_point` is None."""
    zp = np.full(len(photometry.flux), np.nan if zero_point is None else zero_point)
    abs_flux = np.where(photometry.flux != 0, np.abs(photometry.flux), np.nan)
    return {
        "mag": zp - 2.5 * np.log10(abs_flux),
        "mag_err": _MAGNITUDES_PER_RATIO * photometry.error / abs_flux + 0 * zp,
        "mag_limit": zp - 2.5 * np.log10(5 * photometry.sky_error),
        "zp": zp,
    }
