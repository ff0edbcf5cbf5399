"""Real FFTs over the last two axes, for images and centered kernels."""

import numpy as np
from ducc0 import fft

from dia_tools.core.arrays import Array, Shape
from dia_tools.numerics.stamps import resize_stamps


def get_fast_length(length: int) -> int:
    """Return an efficient FFT length ≥ `length` that is a multiple of 16."""
    return 16 * int(fft.good_size(-(-length // 16), True))


def compute_rfft(images: Array) -> Array:
    return fft.r2c(images, axes=(images.ndim - 2, images.ndim - 1))


def compute_irfft(spectra: Array, width: int) -> Array:
    """Return the inverse of `compute_rfft`. `spectra` is overwritten."""
    axes = (spectra.ndim - 2, spectra.ndim - 1)
    return fft.c2r(spectra, axes, width, forward=False, inorm=2, allow_overwriting_input=True)


def transform_kernels(kernels: Array, shape: Shape) -> Array:
    """Return the spectra of centered `kernels` on a grid of `shape`, with zero phase shift."""
    offsets = np.arange(kernels.shape[-1]) - kernels.shape[-1] // 2
    wrapped = np.zeros((*kernels.shape[:-2], *shape), kernels.dtype)
    wrapped[..., offsets[:, None] % shape[0], offsets % shape[1]] = kernels
    return compute_rfft(wrapped)


def invert_spectra(spectra: Array, radius: int) -> Array:
    """Return the inverse of `transform_kernels` on a square grid, cropped to `radius`."""
    fft_size = spectra.shape[-2]
    offsets = np.arange(-radius, radius + 1) % fft_size
    return compute_irfft(spectra.astype(complex), fft_size)[..., offsets[:, None], offsets]


def convolve_stamps(stamps: Array, kernels: Array, radius: int) -> Array:
    """Return centered `stamps` convolved with centered `kernels`, resized to `radius`."""
    support_radius = stamps.shape[-1] // 2 + kernels.shape[-1] // 2
    fft_size = get_fast_length(
        max(support_radius + radius + 1, stamps.shape[-1], kernels.shape[-1])
    )
    product = transform_kernels(stamps, (fft_size, fft_size)) * transform_kernels(
        kernels, (fft_size, fft_size)
    )
    return resize_stamps(invert_spectra(product, min(radius, support_radius)), radius)
