"""Point-source and dipole fits to each candidate in the difference image."""

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.detect.cutouts import Cutouts, compute_masked_median, flatten_stamps
from dia_tools.detect.linear_fit import compute_gradients, fit_stamps
from dia_tools.numerics.robust import SIGMA_PER_MAD
from dia_tools.numerics.stamps import distort_stamps


def compute_core_radius(fwhm: float) -> float:
    """Return the radius of the fit region in pixels."""
    return max(1.5 * fwhm, 3.0)


def compute_distortions(star: Array, dx: Array, dy: Array) -> list[Array]:
    """Return the flux-conserving derivatives of `star` for dilation and two elongations."""
    return [
        distort_stamps(star, dx, dy),
        distort_stamps(star, dx, -dy),
        distort_stamps(star, dy, dx),
    ]


def measure_shape(cutouts: Cutouts) -> dict[str, Array]:
    """Fit f P + sky (P the PSF) with a free position, then also with free size and elongation."""
    pixels, psf, (dx, dy) = cutouts.pixels, cutouts.psf, cutouts.grid
    core = cutouts.distance <= compute_core_radius(cutouts.fwhm)
    weight = cutouts.weight * core
    point_terms: list[Array | float] = [psf, 1.0, *compute_gradients(psf)]
    point_fit = fit_stamps(pixels, weight, point_terms)
    flux, error = point_fit.amplitudes[0], point_fit.errors[0]
    flux_scale = np.maximum(flux, error)

    shape_fit = fit_stamps(pixels, weight, [*point_terms, *compute_distortions(psf, dx, dy)])

    residuals = (pixels - flux.astype(np.float32)[:, None, None] * psf) * cutouts.weight
    outside = ~core & (cutouts.weight > 0)
    level = compute_masked_median(residuals, outside)
    scatter = SIGMA_PER_MAD * compute_masked_median(
        np.abs(residuals - level[:, None, None]), outside
    )
    excess = (point_fit.chi2 - scatter**2).clip(0) * point_fit.degrees_of_freedom
    misfit = np.sqrt(excess) * error / flux_scale

    significance = pixels * weight
    same_sign_count, opposite_sign_count = (
        flatten_stamps(sign * significance > 2).sum(axis=1) for sign in (1, -1)
    )
    return {
        "background": level * cutouts.noise * cutouts.sign,
        "class_star": 1
        / (1 + (shape_fit.amplitudes[4] / np.hypot(flux_scale / 4, 3 * error)) ** 4),
        "local_flux": flux * cutouts.noise,
        "local_flux_err": error * cutouts.noise,
        "psf_chi2": point_fit.chi2,
        "psf_misfit": misfit,
        "psf_growth": shape_fit.amplitudes[4] / flux_scale,
        "psf_stretch": np.hypot(*shape_fit.amplitudes[5:]) / flux_scale,
        "worst_pixel": np.abs(point_fit.residuals).max(axis=1, initial=0),
        "pixel_scatter": scatter.astype(float),
        "opposite_share": opposite_sign_count
        / np.maximum(same_sign_count + opposite_sign_count, 1),
        **_fit_dipole(cutouts, point_terms),
    }


def _fit_dipole(cutouts: Cutouts, point_terms: list[Array | float]) -> dict[str, Array]:
    """Fit a second point source at the minimum of the signed score within 2.5 FWHM."""
    score = cutouts.score
    annulus = (cutouts.distance <= 2.5 * cutouts.fwhm) & (cutouts.distance >= 0.7 * cutouts.fwhm)
    min_index = flatten_stamps(np.where(annulus, score, np.inf)).argmin(axis=1)
    row, column = np.divmod(min_index, score.shape[-1])
    stamp_index = np.arange(len(score))
    lobe = cutouts.render_psf(column - cutouts.radius, row - cutouts.radius)
    weight = cutouts.weight * (cutouts.distance <= compute_core_radius(cutouts.fwhm) + cutouts.fwhm)
    fit = fit_stamps(cutouts.pixels, weight, [*point_terms, lobe, *compute_gradients(lobe)])
    return {
        "dipole_snr": -score[stamp_index, row, column].astype(float),
        "dipole_flux": -fit.amplitudes[4] * cutouts.noise,
        "dipole_length": cutouts.distance[stamp_index, row, column].astype(float),
        "dipole_chi2": fit.chi2,
    }
