"""Binning of oversampled images, and the inverse for kernels fitted on them."""

from dataclasses import replace

import cv2
import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.image import PixelData
from dia_tools.core.mesh import Mesh

_LANCZOS_ORDER = 5


def bin_pixel_data(data: PixelData, binning: int, combines_masks: bool = True) -> PixelData:
    """Return the means of `binning` × `binning` blocks, without incomplete blocks at the edges.

    A block has the highest flags of its pixels if `combines_masks`, else those of its first pixel.
    """
    shape = data.shape[0] // binning, data.shape[1] // binning
    box = np.s_[: binning * shape[0], : binning * shape[1]]

    def average(plane: Array) -> Array:
        return cv2.resize(plane[box], shape[::-1], interpolation=cv2.INTER_AREA)

    mask = data.mask
    if combines_masks:
        mask = cv2.dilate(mask, np.ones((binning, binning), np.uint8), anchor=(0, 0))
    return PixelData(
        pixels=average(data.pixels),
        mask=mask[box][::binning, ::binning],
        sky=Mesh(data.sky.values, shape),
        noise=Mesh(data.noise.values / binning, shape),
        meta=replace(data.meta, psf_aperture=None),
        gain=data.gain * binning**2,
        sigma=None if data.sigma is None else average(data.sigma) / np.float32(binning),
    )


def bin_points(points: Array, binning: float) -> Array:
    """Return pixel coordinates on the binned grid; the reciprocal `binning` is the inverse."""
    return (points + 0.5) / binning - 0.5


def upsample_kernels(kernels: Array, binning: int) -> Array:
    """Return centered `kernels` on unbinned pixels, with the same sums and transfer functions."""
    radius = kernels.shape[-1] // 2
    if not radius:
        return kernels
    steps = np.arange(-(radius + 1) * binning, (radius + 1) * binning + 1)
    offsets = steps[:, None] / binning - np.arange(-radius, radius + 1)
    taps = np.sinc(offsets) * np.sinc(offsets / _LANCZOS_ORDER) * (np.abs(offsets) < _LANCZOS_ORDER)
    taps /= taps.sum(axis=0)
    return taps @ kernels @ taps.T
