"""Measurement of the frames of an external difference, and of their relation to it."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import cv2
import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.errors import DataError
from dia_tools.core.frame import Frame
from dia_tools.core.image import PixelData
from dia_tools.core.kernel import Psf
from dia_tools.numerics.robust import compute_mad_sigma
from dia_tools.prepare import prepare
from dia_tools.prepare.background import measure_background
from dia_tools.prepare.gain import choose_initial_gain
from dia_tools.prepare.psf import normalize_supplied_psf

MIN_FRAME_AREA = 192**2  # pixels; smaller cutouts have too few stars for an empirical PSF
_MIN_STARS = 8  # for an empirical PSF
MAX_VALUE = 1e30  # larger pixel values are fill values
_SAMPLE_SIZE = 512  # pixels per axis that suffice for a correlation
_MIN_STATIC_CORRELATION = 0.3  # between two aligned frames with stars it is near 1
_CLIP = 4.0  # σ; excludes sources from a statistic of the noise


@dataclass(frozen=True)
class MeasuredFrame:
    name: str
    pixels: Array  # as given, with the sky where there is no data
    signal: Array  # sky-subtracted; NaN where there is no data
    mask: Array
    sky: float
    noise: float
    gain: float
    psf: Psf | None = None  # supplied or empirical
    star_count: int = 0  # of an empirical `psf`


def measure_frame(frame: Frame) -> MeasuredFrame:
    """Return the sky, noise and gain of `frame`, and its defects and PSF if it is large enough."""
    mask = np.zeros(frame.pixels.shape, np.uint8) if frame.mask is None else frame.mask.copy()
    mask[~(np.abs(frame.pixels) < MAX_VALUE)] |= bits.NO_DATA
    pixels = np.where(mask & bits.NO_DATA, np.float32(np.nan), frame.pixels)
    psf, star_count = None, 0
    data: PixelData | None = None
    if pixels.size >= MIN_FRAME_AREA:
        with suppress(DataError):  # without stars, the Moffat model applies
            image = prepare(frame)
            data, mask = image, image.mask
            if (count := int(image.sources.star_probability.sum())) >= _MIN_STARS:
                psf, star_count = image.psf, count
    if data is None:
        data = measure_pixels(pixels, mask, frame)
        data = replace(data, gain=choose_initial_gain(data))
        mask[pixels >= (frame.meta.saturation or math.inf)] |= bits.SATURATED
    if frame.psf is not None:
        psf = Psf(normalize_supplied_psf(frame.psf, frame.meta.name)[None], data.shape)
    sky = data.sky.over()
    signal = np.where(mask & bits.NO_DATA, np.float32(np.nan), pixels - sky)
    pixels = np.where(np.isnan(signal), sky, pixels)
    levels = data.sky.median, data.noise.median, data.effective_gain
    return MeasuredFrame(frame.meta.name, pixels, signal, mask, *levels, psf, star_count)


def measure_pixels(pixels: Array, mask: Array, frame: Frame) -> PixelData:
    """Return the `pixels` and `mask` of `frame` with their measured background and noise."""
    sky, noise = measure_background(pixels, mask)
    if not noise.median > 0:
        raise DataError(f"{frame.meta.name}: has no unmasked pixels with noise; check its mask")
    return PixelData(pixels=pixels, mask=mask, sky=sky, noise=noise, meta=frame.meta)


def measure_noise_transfer(difference: Array, signal: Array) -> tuple[float, float]:
    """Return the regression slope of `difference` on a frame's high-pass noise, and its S/N.

    The slope is 1 for an unconvolved new frame and near 0 for a convolved one.
    """
    rows = slice(None, None, max(signal.size // _SAMPLE_SIZE**2, 1))
    first, second = (np.diff(plane[rows].astype(float), 2) for plane in (difference, signal))
    is_noise = np.logical_and(*(np.abs(v) < _CLIP * compute_mad_sigma(v) for v in (first, second)))
    first, second = first[is_noise], second[is_noise]
    if not (product := first @ second):
        return 0.0, 0.0
    correlation = product / math.sqrt((first @ first) * (second @ second))
    # Second differences overlap, which halves the number of independent samples.
    return product / (second @ second), correlation * math.sqrt(len(first) / 2)


def measure_flux_ratio(static: Array, new_psf: Psf, ref: MeasuredFrame, ref_psf: Psf) -> float:
    """Return the slope of `static` (new frame minus difference) on `ref`; 1 unless positive.

    Each is convolved with the other's PSF. Without sources, their common noise gives the slope.
    """
    is_valid = np.isfinite(static) & (ref.mask == 0)
    radius = min(new_psf.radius, ref_psf.radius)
    planes = []
    for plane, psf in ((static, ref_psf), (ref.signal, new_psf)):
        kernel = psf.terms[0, ::-1, ::-1].astype(np.float32)
        smoothed = cv2.filter2D(np.where(is_valid, plane, np.float32(0)), -1, kernel)
        planes.append(smoothed - cv2.blur(smoothed, (2 * radius + 1,) * 2))
    step = max(math.isqrt(static.size) // (2 * _SAMPLE_SIZE), 1)
    is_complete = cv2.erode(is_valid.view(np.uint8), np.ones((5, 5), np.uint8))[::step, ::step] > 0
    target, source = (plane[::step, ::step][is_complete].astype(float) for plane in planes)
    # The weights keep one bright, nonlinear star from determining the slope.
    weights = source / np.hypot(source, 30 * ref.noise)
    if ref.star_count and np.corrcoef(target, source)[0, 1] < _MIN_STATIC_CORRELATION:
        raise DataError(
            f"{ref.name}: its stars do not coincide with those of the new frame; give the aligned "
            "reference that was subtracted"
        )
    ratio = float(weights @ target / (weights @ source)) if source.any() else 0.0
    return ratio if ratio > 0 else 1.0
