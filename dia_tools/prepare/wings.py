"""Profile fits to the PSF wings, which determine the total flux."""

from dataclasses import dataclass

import cv2
import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.numerics.stamps import compute_ring_means, make_radii

_SLOPE = 3.45  # of the far wings: between turbulence's 11/3 and diffraction's 3
_START_RADIUS = 2.2  # FWHM; beyond it a fitted profile replaces the noisy pixels
_MIN_FWHM = 2.2  # pixels; the core of an undersampled PSF is widened by the pixel response
_MAX_START_FRACTION = 0.6  # of the stamp radius, so that enough pixels remain for the fit
_WING_FRACTION = 0.04, 0.015  # prior mean and σ of the flux fraction beyond _START_RADIUS
_MOFFAT_BETAS = np.array([2, 2.15, 2.3, 2.5, 2.7, 2.9, 3.15, 3.5, 4, 5, 7, 12, 30])
_MAX_MOFFAT_CHI2 = 1.7  # χ² per ring
_MOFFAT_PRECISION = 0.05  # of the ring at _START_RADIUS; at lower S/N any profile fits
_MOFFAT_WIDTHS = np.geomspace(0.6, 1.2, 36)  # trial FWHM, relative to the measured FWHM
_MOFFAT_INNER_RADIUS = 0.75  # FWHM; the core of a real PSF deviates from a Moffat profile
_MOFFAT_PARAMETER_COUNT, _MIN_RING_COUNT = 4, 8  # the latter leaves 4 degrees of freedom
_MOFFAT_ERROR, _POWER_LAW_ERROR = 0.01, 0.02  # systematic errors, relative to the ring and the core
_WING_ASYMMETRY = 0.3  # fractional deviation of real wings from circular symmetry
_MAX_RESIDUAL_RATIO = 1.3  # to white noise; a smaller excess can be sampling error
_SLOPE_RADII = 0.72, 1.05  # × start radius; two annuli that measure the inner slope
_ANNULUS_HALF_WIDTH, _MIN_ANNULUS_HALF_WIDTH = 0.12, 0.7  # × start radius; pixels, to be nonempty
_EQUIVALENT_RADIUS = 1.11  # × half the stamp size, for a power law of _SLOPE


@dataclass(frozen=True)
class Wings:
    profile: Array  # a stamp, valid for the pixels beyond `start_radius`
    start_radius: float  # pixels
    outside_flux: float  # the flux beyond the stamp
    pedestal: float  # the residual sky level of the stack
    error: Array  # of the stack's pixels, increased where their scatter exceeds their noise


def fit_wings(stack: Array, error: Array, fwhm: float) -> Wings:
    """Return the wings of `stack`: a Moffat profile if one fits, else a power law."""
    start_radius = min(
        _START_RADIUS * max(fwhm, _MIN_FWHM), _MAX_START_FRACTION * (len(stack) // 2)
    )
    return _fit_moffat(stack, error, fwhm, start_radius) or _fit_power_law(
        stack, error, fwhm, start_radius
    )


def _compute_equivalent_radius(stack: Array) -> float:
    """Return the radius of the circle that excludes as much wing flux as the square stamp."""
    return _EQUIVALENT_RADIUS * len(stack) / 2


def _fit_moffat(stack: Array, error: Array, fwhm: float, start_radius: float) -> Wings | None:
    """Fit A (1 + r² / α²)^-β + B to the ring means of `stack`; return None if it is rejected."""
    distance = make_radii(len(stack) // 2)
    rings = slice(int(_MOFFAT_INNER_RADIUS * fwhm) + 1, len(stack) // 2)
    radii, profile = (
        np.sqrt(compute_ring_means(distance**2))[rings],
        compute_ring_means(stack)[rings],
    )
    counts = np.bincount(np.rint(distance).astype(int).ravel())[rings]
    noise = np.hypot(np.sqrt(compute_ring_means(error**2)[rings] / counts), _MOFFAT_ERROR * profile)
    start_index = np.argmin(np.abs(radii - start_radius)) if len(radii) >= _MIN_RING_COUNT else None
    if start_index is None or noise[start_index] > _MOFFAT_PRECISION * profile[start_index]:
        return None
    beta, width = (grid.ravel() for grid in np.meshgrid(_MOFFAT_BETAS, _MOFFAT_WIDTHS))
    alpha2 = (fwhm * width / 2) ** 2 / (2 ** (1 / beta) - 1)
    fine_radii = np.arange(0, len(stack), 0.1)
    # The pixels of one ring have different radii, so the model is averaged over their histogram.
    histogram = np.zeros((len(stack), len(fine_radii)))
    np.add.at(histogram, (np.rint(distance).astype(int), np.rint(10 * distance).astype(int)), 1)
    is_occupied = histogram[rings].any(axis=0)
    trial_profiles = (
        (1 + fine_radii[is_occupied] ** 2 / alpha2[:, None]) ** -beta[:, None]
        @ histogram[rings][:, is_occupied].T
        / counts
    )
    design = np.stack([trial_profiles, np.ones_like(trial_profiles)], axis=2) / noise[:, None]
    transposed = design.transpose(0, 2, 1)
    solutions = np.linalg.solve(transposed @ design, transposed @ (profile / noise)[:, None])
    chi2 = np.sum(((design @ solutions)[..., 0] - profile / noise) ** 2, axis=1)
    best_index = np.argmin(chi2)
    if not chi2[best_index] < _MAX_MOFFAT_CHI2 * (len(radii) - _MOFFAT_PARAMETER_COUNT):
        return None
    (amplitude, pedestal), alpha2, beta = (
        solutions[best_index, :, 0],
        alpha2[best_index],
        beta[best_index],
    )
    outside_flux = (
        amplitude
        * np.pi
        * alpha2
        / (beta - 1)
        * (1 + _compute_equivalent_radius(stack) ** 2 / alpha2) ** (1 - beta)
    )
    return Wings(
        amplitude * (1 + distance**2 / alpha2) ** -beta, start_radius, outside_flux, pedestal, error
    )


def _fit_power_law(stack: Array, error: Array, fwhm: float, start_radius: float) -> Wings:
    """Fit A r^-3.45 + B to `stack` beyond `start_radius`, with a Gaussian prior on A."""
    distance = make_radii(len(stack) // 2)
    power_law = (
        np.maximum(distance, 1) ** -_SLOPE
        * (_SLOPE - 2)
        * start_radius ** (_SLOPE - 2)
        / (2 * np.pi)
    )
    is_wing = (distance >= start_radius) & (distance <= len(stack) // 2)
    core_flux = stack[distance < start_radius].sum()
    prior_mean, prior_sigma = (core_flux * fraction for fraction in _WING_FRACTION)

    def fit_amplitude(error: Array) -> Array:
        noise = np.hypot(error, _POWER_LAW_ERROR * core_flux * power_law)[is_wing]
        design = np.column_stack([power_law[is_wing], np.ones(len(noise))]) / noise[:, None]
        values = np.append(stack[is_wing] / noise, prior_mean / prior_sigma)
        return np.linalg.lstsq(np.vstack([design, [1 / prior_sigma, 0]]), values)[0]

    # Nebulae and crowding add errors that are correlated over many pixels.
    wing_flux, pedestal = fit_amplitude(error)
    size = 2 * int(fwhm) + 1
    residuals = (
        is_wing
        * (stack - wing_flux * power_law - pedestal)
        / np.hypot(error, _WING_ASYMMETRY * wing_flux * power_law)
    )
    residual_ratio = float(np.std(cv2.blur(residuals, (size, size))[is_wing])) * size
    error_scale = max(residual_ratio / _MAX_RESIDUAL_RATIO, 1)
    error = np.where(distance < fwhm, error, error * error_scale)
    wing_flux, pedestal = fit_amplitude(error)
    # The profile steepens inwards, so its slope just inside `start_radius` limits the wing flux.
    half_width = max(_ANNULUS_HALF_WIDTH * start_radius, _MIN_ANNULUS_HALF_WIDTH)
    inner_ring, outer_ring = (
        np.abs(distance - r * start_radius) < half_width for r in _SLOPE_RADII
    )
    max_flux = (stack[inner_ring].mean() - stack[outer_ring].mean()) / (
        power_law[inner_ring].mean() - power_law[outer_ring].mean()
    )
    clipped_flux = float(np.clip(wing_flux, 0, max(max_flux, 0)))
    pedestal += (wing_flux - clipped_flux) * power_law[is_wing].mean()
    return Wings(
        clipped_flux * power_law,
        start_radius,
        clipped_flux * (start_radius / _compute_equivalent_radius(stack)) ** (_SLOPE - 2),
        pedestal,
        error,
    )
