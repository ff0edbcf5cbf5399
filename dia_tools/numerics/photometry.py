"""Sky-subtracted stamps of an image, and PSF models at arbitrary positions."""

import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.image import PixelData, compute_variance
from dia_tools.core.kernel import KernelField, Psf
from dia_tools.numerics.stamps import cut_stamps, resize_stamps, shift_stamps

_INTERPOLATION_MARGIN = 4  # pixels that the Lanczos shift reads beyond the output


def cut_signal_stamps(
    data: PixelData, x: Array, y: Array, radius: int, unit: float
) -> tuple[Array, Array, Array]:
    """Return stamps of the sky-subtracted signal and its variance in `unit`s, and of the mask."""
    flags = cut_stamps(data.mask, x, y, radius, bits.NO_DATA)
    signal = cut_stamps(data.pixels, x, y, radius)
    signal -= data.sky.evaluate_stamps(x, y, radius)
    signal *= np.float32(1 / unit)
    signal[flags & bits.NO_DATA != 0] = 0
    sky_sigma = data.noise.at(x, y).astype(np.float32)[:, None, None]
    if data.sigma is not None:
        sky_sigma = cut_stamps(data.sigma, x, y, radius, data.noise.median)
    return signal, compute_variance(signal, sky_sigma / np.float32(unit), data.gain * unit), flags


def render_psf_stamps(psf: Psf, x: Array, y: Array, radius: int) -> Array:
    """Return unit-flux sources at (x, y), on stamps centered on the nearest pixels."""
    cropped = KernelField(resize_stamps(psf.terms, radius + _INTERPOLATION_MARGIN), psf.shape)
    stamps = shift_stamps(cropped.at(x, y).astype(np.float32), x - np.rint(x), y - np.rint(y))
    return resize_stamps(stamps, radius)


def sum_products(first: Array, second: Array) -> Array:
    """Return Σ first × second over each stamp."""
    return np.einsum("nij,nij->n", first, second)
