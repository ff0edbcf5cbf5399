"""The offset between two images from their pixels, where sources are too few or too diffuse."""

import math

import cv2
import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.image import Image
from dia_tools.core.transform import Transform
from dia_tools.numerics.robust import compute_mad_sigma

_MAX_SIZE = 768  # cells per axis; limits the run time
_BAND = 1.0, 3.0  # σ in cells of the two Gaussians whose difference is correlated
_CLIP = 2.0  # σ; so that one bright source in each frame is no evidence
_PEAK_RADIUS = 6  # cells
_MIN_OVERLAP = 0.3  # fraction of the largest overlap at any offset
_MIN_SIGNIFICANCE = 10.0  # σ of the correlation at other offsets; noise reaches about 5


def correlate_images(new: Image, ref: Image, start: Transform) -> Transform | None:
    """Return `start` translated to the peak of the cross-correlation; None if it could be chance.

    `start` gives only the scale and orientation: the search covers every sufficient overlap.
    """
    step = max(max(new.shape) / _MAX_SIZE, max(new.fwhm, 3) / 3)
    center = np.array([new.shape[::-1]]) / 2
    start = start.translate(*(np.array(ref.shape[::-1]) / 2 - start(center)[0]))
    y, x = np.mgrid[0 : new.shape[0] : step, 0 : new.shape[1] : step]
    grid = np.column_stack([x.ravel(), y.ravel()])
    scale = math.sqrt(start.compute_area(center)[0])
    size = 2 * x.shape[0], 2 * x.shape[1]
    new_spectra, ref_spectra = (
        np.fft.rfft2(_sample_band(image, points.reshape(*x.shape, 2), cell), size)
        for image, points, cell in ((new, grid, step), (ref, start(grid), step * scale))
    )
    correlation, overlap = np.fft.irfft2(new_spectra.conj() * ref_spectra, size)
    is_searched = overlap > max(_MIN_OVERLAP * overlap.max(), 1)
    score = np.where(is_searched, correlation / np.sqrt(np.maximum(overlap, 1)), 0)
    if not score.max() > _MIN_SIGNIFICANCE * compute_mad_sigma(score[is_searched]):
        return None
    peak = np.unravel_index(score.argmax(), size)
    # Trails, stripes and fringes correlate along a line or at many offsets, not at one.
    others = np.roll(score, (_PEAK_RADIUS - peak[0], _PEAK_RADIUS - peak[1]), (0, 1))
    others[: 2 * _PEAK_RADIUS + 1, : 2 * _PEAK_RADIUS + 1] = 0
    lag = (np.array(peak) + x.shape) % size - x.shape
    transform = start.translate(*(start(center + step * lag[::-1]) - start(center))[0])
    # Without a dither, the pattern of the detector would correlate as well as the sky.
    has_moved = np.hypot(*(transform(center) - center)[0]) > 2 * step or abs(scale - 1) > 0.1
    return transform if has_moved and score.max() > 2 * others.max() else None


def _sample_band(image: Image, points: Array, cell: float) -> Array:
    """Return the clipped, band-passed signal at the (rows, columns, 2) `points`, and its weight."""
    is_valid = image.mask == 0
    signal = np.where(is_valid, (image.pixels - image.sky.over()) / image.noise.median, 0)
    signal, weight = (
        cv2.remap(
            cv2.blur(plane.astype(np.float32), (max(round(cell), 1),) * 2),
            points.astype(np.float32),
            None,
            cv2.INTER_LINEAR,
        )
        for plane in (signal, is_valid)
    )
    narrow, wide = (cv2.GaussianBlur(signal, (0, 0), sigma) for sigma in _BAND)
    band, is_inside = narrow - wide, weight > 0.5
    limit = _CLIP * np.nan_to_num(compute_mad_sigma(band[is_inside]))
    band = band.clip(-limit, limit) * is_inside
    band -= band.sum() / max(is_inside.sum(), 1) * is_inside
    return np.stack([band, is_inside])
