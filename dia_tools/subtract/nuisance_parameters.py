"""Per-star nuisance parameters of the kernel fit: background, flux change and position offset.

Each has a Gaussian prior with the measured scatter, widened for outliers, so that a variable or
displaced star constrains the kernel shape without biasing it.
"""

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.numerics.field_fit import compute_gram_matrices
from dia_tools.numerics.robust import compute_median, compute_quantile, fit_excess_scatter
from dia_tools.subtract.design import Design

NUISANCE_COUNT = 4  # columns: background, flux, shifts in y and x
_MAX_INFORMATION_RATIO = 3  # a lower cap lets the noise of faint stars bias the kernel
INITIAL_PRECISION = np.array([0.3, 0.03, 0.1, 0.1]) ** -2  # sky σ, flux fraction, pixels


def make_nuisance_columns(design: Design, model: Array) -> Array:
    """Return the (n, NUISANCE_COUNT, pixels) derivatives of the `model` stamps."""
    gradients = np.gradient(design.unflatten(model, np.nan), axis=(1, 2))
    shifts = [np.nan_to_num(gradient[:, design.aperture]) for gradient in gradients]
    return np.stack([np.ones_like(model), model, *shifts], axis=1)


def refit_stars(design: Design, model: Array) -> Array:
    """Return the `model` stamps with the nuisance parameters of each star fitted freely."""
    columns = make_nuisance_columns(design, model)
    residuals = design.target + design.known_model - model
    grams = compute_gram_matrices(np.concatenate([columns, residuals[:, None]], 1), design.weight)
    values = fit_nuisance_values(grams, np.empty((len(model), 0)))[0]
    return model + (values.astype(np.float32)[:, None] @ columns)[:, 0]


def compute_weight_limits(grams: Array) -> Array:
    """Return per-stamp weights in [0.001, 1] that cap positional Fisher information.

    The cap follows the third-largest value in `grams`, so that one variable source cannot dominate.
    """
    information = np.maximum(grams[:, 2, 2] + grams[:, 3, 3], 1e-30)
    return (_MAX_INFORMATION_RATIO * np.sort(information)[-3:][0] / information).clip(1e-3, 1)


def fit_nuisance_values(grams: Array, coefficients: Array) -> tuple[Array, Array]:
    """Return per-star nuisance values and errors, given per-star kernel `coefficients`."""
    nuisance_grams = grams[:, :NUISANCE_COUNT, :NUISANCE_COUNT]
    ridge = 1e-9 * np.eye(NUISANCE_COUNT)
    covariance = np.linalg.inv(nuisance_grams * (1 + ridge) + ridge)
    projected_residuals = (
        grams[:, :NUISANCE_COUNT, -1:]
        - grams[:, :NUISANCE_COUNT, NUISANCE_COUNT:-1] @ coefficients[:, :, None]
    )
    return (covariance @ projected_residuals)[..., 0], np.sqrt(
        np.abs(np.einsum("nii->ni", covariance))
    )


def fit_nuisance_trends(values: Array, errors: Array, terms: Array) -> Array:
    """Return (terms, NUISANCE_COUNT) least-absolute-deviation trends of flux and offset.

    Spatial trends belong in the kernel. Otherwise the fit can bias its flux scale to improve its
    shape, which widens the priors and diverges.
    """
    values, errors = values.T[:, :, None], np.hypot(errors.T, 0.01)[:, :, None]
    residuals, ridge = np.zeros_like(values), 1e-9 * np.eye(terms.shape[1])
    for _ in range(8):
        weighted = (terms / (errors * np.hypot(residuals, 0.2 * errors))).swapaxes(1, 2)
        trends = np.linalg.solve(weighted @ terms + ridge, weighted @ values)
        residuals = values - terms @ trends
    trends[0] = 0  # the background is common to all stars
    return trends[..., 0].T


def estimate_prior_precision(values: Array, errors: Array) -> Array:
    """Return per-star prior precisions from the common scatter, reduced for outliers."""
    background = max(fit_excess_scatter(values[:, 0], errors[:, 0], 0.1, 5), 0.05)
    flux = max(fit_excess_scatter(values[:, 1], errors[:, 1], 0.003, 0.3), 0.002)
    shift = max(fit_excess_scatter(values[:, 2:].ravel(), errors[:, 2:].ravel(), 0.02, 0.5), 0.004)
    # If most precise stars deviate, the fit is in error: do not treat them as outliers.
    is_precise = errors[:, 1] <= max(0.012, np.sort(errors[:, 1])[:3][-1])
    median_excess = compute_quantile((np.abs(values) - errors)[is_precise].T)
    common_variance = np.maximum([background, flux, shift, shift], median_excess) ** 2
    excess_variance = values**2 - 4 * errors**2 - 2 * common_variance
    return 1 / (common_variance + np.maximum(excess_variance, 0))


def compute_robust_weights(reduced_chi2: Array) -> Array:
    """Return weights that decrease for stamps with `reduced_chi2` above 1.25 times the median.

    Beyond 3 times they decrease faster among few stamps, where one with a change shapes the kernel.
    """
    ratio = compute_median(reduced_chi2) / reduced_chi2
    tail = np.minimum(3 * ratio, 1) ** (30 / len(ratio))
    return np.minimum(1.25 * ratio, 1) ** 1.5 * np.maximum(tail, 1e-4)
