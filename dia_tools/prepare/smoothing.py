"""Noise suppression in a stack of star stamps."""

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.numerics.fourier import get_fast_length, invert_spectra
from dia_tools.numerics.stamps import compute_ring_means, make_radii, make_taper
from dia_tools.prepare.wings import fit_wings

# The transfer function of turbulence is exp(-3.44 (k FWHM / 0.976)^(5/3)) (Fried 1966).
_KOLMOGOROV_COEFFICIENT, _KOLMOGOROV_FWHM = 3.44, 0.976
_TRIAL_LOG_WIDTHS = np.array([-0.25, -0.05, 0.15])  # ln(width / FWHM); they define a parabola
_LOG_WIDTH_RANGE = -0.5, 0.4  # limits the extrapolation of that parabola
_MIN_POWER_RATIO = 2.5  # to the noise power; a lower ring mean can be a noise fluctuation


def smooth_psf(stack: Array, error: Array, fwhm: float) -> Array:
    """Return `stack` with unit total flux, including the flux beyond the stamp.

    Fitted wings replace the pixels that are insignificant given their 1σ `error`.
    """
    wings, radius = fit_wings(stack, error, fwhm), len(stack) // 2
    stack, error, distance = stack - wings.pedestal, wings.error, make_radii(radius)
    profile = np.interp(distance, compute_ring_means(distance), compute_ring_means(stack))
    # The weight of the wings rises linearly over the last quarter of their start radius.
    wing_weight = np.clip(distance / wings.start_radius * 4 - 3, 0, 1)
    radial_model = wing_weight * wings.profile + (1 - wing_weight) * profile
    # A Wiener filter per ring retains the core, and spikes where they are significant.
    power = compute_ring_means(((stack - radial_model) / error) ** 2)[np.rint(distance).astype(int)]
    signal_fraction = np.where(distance < fwhm, 1, 1 - 1 / np.maximum(power, 1))
    signal_fraction = signal_fraction * make_taper(radius)
    psf = radial_model + signal_fraction * (stack - radial_model)
    model = _fit_kolmogorov_profile(psf, fwhm)
    noise_fraction = np.maximum(signal_fraction, 1 - wing_weight)
    noise_power = float(np.sum((noise_fraction * error) ** 2))
    # The filter rings, so it is applied only where measured pixels remain.
    psf += noise_fraction * (model + _apply_wiener_filter(psf - model, noise_power) - psf)
    return psf / (psf.sum() + wings.outside_flux)


def _fit_kolmogorov_profile(psf: Array, fwhm: float) -> Array:
    """Fit `psf` with a Kolmogorov profile, whose transfer function is exp(-(k / k0)^(5/3))."""
    size = get_fast_length(2 * len(psf))
    frequency = np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size)) ** (5 / 3)

    def fit_profiles(widths: Array) -> tuple[Array, Array]:
        scales = (widths[:, None, None] / _KOLMOGOROV_FWHM) ** (5 / 3)
        transfer = np.exp(-_KOLMOGOROV_COEFFICIENT * scales * frequency)
        images = invert_spectra(transfer, len(psf) // 2)
        overlap, norm = np.tensordot(images, psf, 2), np.sum(images**2, axis=(1, 2))
        return images * (overlap / norm)[:, None, None], overlap**2 / norm

    scores = fit_profiles(fwhm * np.exp(_TRIAL_LOG_WIDTHS))[1]
    curvature, slope, _ = np.polyfit(_TRIAL_LOG_WIDTHS, scores, 2)
    log_width = np.clip(-slope / (2 * curvature), *_LOG_WIDTH_RANGE) if curvature < 0 else 0.0
    return fit_profiles(np.array([fwhm * np.exp(log_width)]))[0][0]


def _apply_wiener_filter(residual: Array, noise_power: float) -> Array:
    """Return `residual` without the spatial frequencies at which noise dominates."""
    spectrum = np.fft.fftshift(np.fft.fft2(residual))
    power = np.maximum(compute_ring_means(np.abs(spectrum) ** 2), 1e-300)
    transfer = 1 - np.minimum(_MIN_POWER_RATIO * noise_power / power, 1) ** 2
    spectrum *= np.interp(make_radii(len(residual) // 2), np.arange(len(transfer)), transfer)
    return np.fft.ifft2(np.fft.ifftshift(spectrum)).real
