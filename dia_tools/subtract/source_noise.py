"""Correction of the regression dilution caused by noise in the convolved frame."""

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.numerics.fourier import get_fast_length, transform_kernels
from dia_tools.numerics.stamps import FWHM_PER_SIGMA, make_radii
from dia_tools.subtract.nuisance_parameters import NUISANCE_COUNT
from dia_tools.subtract.stamps import Stamps

_PASSBAND_WIDTH = 0.7  # σ of the low-pass filter, relative to that of the source PSF


def compute_noise_gram(kernels: list[Array], stamps: Stamps, smoothing: float) -> Array:
    """Return the Gram matrix of unit white noise convolved with `kernels`.

    Only frequencies where stars have power are included; at higher ones the uncorrected noise
    regularizes the fit.
    """
    sigma = smoothing * max(_PASSBAND_WIDTH * stamps.source_fwhm / FWHM_PER_SIGMA, 0.8)
    fft_size = get_fast_length(len(kernels[0]) + stamps.radius)
    frequency = np.hypot(np.fft.fftfreq(fft_size)[:, None], np.fft.rfftfreq(fft_size))
    # The stamp mean of the noise is absorbed by the background parameter and causes no bias.
    disc = make_radii(stamps.radius) <= stamps.radius + 0.5
    mean_response = np.abs(transform_kernels(disc / disc.sum(), (fft_size, fft_size))) ** 2
    power = np.exp(-((2 * np.pi * sigma * frequency) ** 2)) * (1 - mean_response).clip(0)
    power[:, 1:] *= 2  # the real FFT omits the conjugate half
    passband = power > 1e-4
    spectra = (
        transform_kernels(np.array(kernels), (fft_size, fft_size))[:, passband]
        * np.sqrt(power[passband])
        / fft_size
    )
    return spectra.real @ spectra.real.T + spectra.imag @ spectra.imag.T


def subtract_noise_bias(
    grams: Array, noise: Array, noise_levels: Array, max_fraction: float
) -> None:
    """Subtract the expected noise term `noise_levels` × `noise` from `grams` in place.

    At most `max_fraction` of each eigenmode is removed, which keeps the matrices well conditioned
    when all stars are faint.
    """
    level_limits = np.einsum("nii->ni", grams)[:, 1:NUISANCE_COUNT] / np.maximum(
        noise.diagonal()[1:NUISANCE_COUNT], 1e-30
    )
    noise_levels = np.minimum(noise_levels, 0.5 * level_limits.min(axis=1))
    matrix = grams.sum(axis=0)[NUISANCE_COUNT:-1, NUISANCE_COUNT:-1]
    matrix += np.eye(len(matrix)) * (1e-10 * matrix.trace() + 1e-30)
    whitening = np.linalg.inv(np.linalg.cholesky(matrix))
    fractions, modes = np.linalg.eigh(
        whitening @ noise[NUISANCE_COUNT:-1, NUISANCE_COUNT:-1] @ whitening.T * noise_levels.sum()
    )
    # Limit each eigenmode separately, so that a noise-dominated one does not affect the others.
    fractions, projections = (
        np.maximum(fractions, max_fraction),
        noise[:, NUISANCE_COUNT:-1] @ whitening.T @ modes,
    )
    excess = (1 - max_fraction / fractions) / fractions
    noise = noise - projections * (excess * noise_levels.sum()) @ projections.T
    for gram, level in zip(grams, noise_levels, strict=True):
        gram -= level * noise
