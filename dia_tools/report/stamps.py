"""Candidate stamps as PNG data URLs, with y increasing upward as in DS9."""

from base64 import b64encode

import cv2
import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.difference import Difference
from dia_tools.core.image import Image
from dia_tools.numerics.photometry import cut_signal_stamps
from dia_tools.numerics.stamps import cut_stamps, resize_stamps

_GRAY_LEVELS = 64  # visually sufficient for noisy images; the PNG is 25% smaller than with 256
_BLACK, _MIN_WHITE, _MIN_SIGNED_WHITE = -2, 8, 5  # σ


def render_stamps(difference: Difference, x: Array, y: Array) -> list[list[str]]:
    """Return the new, reference, difference and significance stamps at each position (`x`, `y`).

    The stretch is asinh in units of the noise, up to the candidate's peak. New and reference share
    one stretch, so a constant star has equal brightness in both; the other two are mid-gray at
    zero.
    """
    if not len(x):
        return []
    quality = difference.quality
    radius = choose_stamp_radius(quality.fwhm)
    height, width = difference.pixels.shape
    x, y = x.clip(-99, width + 99), y.clip(-99, height + 99)

    def cut_plane(plane: Array) -> Array:
        return np.nan_to_num(cut_stamps(plane, x, y, radius, np.nan), nan=0).astype(float)

    inside = cut_stamps(np.broadcast_to(True, (height, width)), x, y, radius, False)

    def subtract_sky(stamps: Array) -> Array:
        sky_levels = [
            np.median(stamp[mask]) if mask.any() else 0
            for stamp, mask in zip(stamps, inside, strict=True)
        ]
        return stamps - np.reshape(sky_levels, (-1, 1, 1))

    noise = quality.new_noise or 1.0
    new = subtract_sky(cut_plane(difference.science)) / noise
    ref = subtract_sky(cut_plane(difference.reference)) * quality.flux_ratio / noise
    residual = cut_plane(difference.pixels) / np.hypot(
        noise, quality.ref_noise * quality.flux_ratio
    )
    score = cut_plane(difference.score)
    white_level = np.maximum(*(_measure_peaks(s, quality.fwhm, _MIN_WHITE) for s in (new, ref)))
    images = [
        *(_apply_stretch(stamps, _BLACK, white_level) for stamps in (new, ref)),
        *(_apply_signed_stretch(stamps, quality.fwhm) for stamps in (residual, score)),
    ]
    return [
        [encode_data_url(image[row] * inside[row]) for image in images] for row in range(len(x))
    ]


def render_image_stamps(image: Image, x: Array, y: Array) -> list[str]:
    """Return a stamp of `image` at each position (`x`, `y`), stretched like a reference stamp."""
    x, y = (np.nan_to_num(axis, nan=-99).clip(-99, max(image.shape) + 99) for axis in (x, y))
    stamps = cut_signal_stamps(image, x, y, choose_stamp_radius(image.fwhm), image.noise.median)[0]
    white_level = _measure_peaks(stamps, image.fwhm, _MIN_WHITE)
    return list(map(encode_data_url, _apply_stretch(stamps, _BLACK, white_level)))


def render_score_stamps(score: Array, x: Array, y: Array, fwhm: float) -> list[str]:
    """Return a stamp of the significance map `score` at each position (`x`, `y`)."""
    stamps = cut_stamps(score, x, y, choose_stamp_radius(fwhm))
    return list(map(encode_data_url, _apply_signed_stretch(stamps, fwhm)))


def choose_stamp_radius(fwhm: float) -> int:
    """Return the radius in pixels that shows a source of `fwhm` with its surroundings."""
    return int(np.clip(4 * fwhm, 15, 30))


def _measure_peaks(stamps: Array, fwhm: float, min_peak: float) -> Array:
    centers = resize_stamps(stamps, int(np.clip(fwhm, 2, stamps.shape[-1] // 2)))
    return np.maximum(np.abs(centers).max(axis=(1, 2), keepdims=True), min_peak)


def _apply_signed_stretch(sigmas: Array, fwhm: float) -> Array:
    peak = _measure_peaks(sigmas, fwhm, _MIN_SIGNED_WHITE)
    return _apply_stretch(sigmas, -peak, peak)


def _apply_stretch(sigmas: Array, low: Array | float, high: Array) -> Array:
    value, black, white = (np.arcsinh(level / 3) for level in (sigmas, low, high))
    levels = np.rint(np.clip((value - black) / (white - black), 0, 1) * (_GRAY_LEVELS - 1))
    return (levels * (256 // _GRAY_LEVELS)).astype(np.uint8)


def encode_data_url(image: Array) -> str:
    """Return `image` as a PNG data URL, with its first row at the bottom."""
    options = [cv2.IMWRITE_PNG_STRATEGY, cv2.IMWRITE_PNG_STRATEGY_HUFFMAN_ONLY]
    png = cv2.imencode(".png", np.ascontiguousarray(image[::-1]), options)[1]
    return "data:image/png;base64," + b64encode(png.tobytes()).decode()
