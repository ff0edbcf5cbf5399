"""Systematic errors that masked and missing pixels cause in a difference.

They add coherently, so they are filtered like signal and then squared. Treating them as errors
keeps sufficiently bright sources detectable in masked regions.
"""

import cv2
import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.numerics.stamps import FWHM_PER_SIGMA
from dia_tools.numerics.tiles import find_bounding_box

OUTSIDE = 128  # marks the mirrored pixels beyond a frame's edge

_UNKNOWN_BITS = OUTSIDE | bits.NO_DATA | bits.COSMIC  # fractional error of 1
_CLIPPED_BITS = bits.SATURATED | bits.BLEED
_INTERPOLATION_ERROR = 0.5  # fractional error of an interpolated pixel
_TRACK_ERROR = 0.8  # σ per pixel of a cosmic ray, whose faint ends remain unmasked
_MAX_CLIPPING_ERROR = 0.3  # fractional error near a saturated core
_MAX_WING_RATIO = 4  # between the wings of a star in the two frames


def estimate_mask_error(
    signals: list[Array],
    masks: list[Array],
    fwhms: list[float],
    noise: float,
    kernel_radius: int,
    area: float,
) -> Array | None:
    """Return the systematic error of each difference pixel, or None if no pixel is masked.

    `signals` are the sky-subtracted frames on one flux scale, `noise` is their combined pixel
    noise, and `area` is the effective PSF area in pixels.
    """
    combined_mask = masks[0] | masks[1]
    flat_indices = np.flatnonzero(combined_mask != 0)
    if not len(flat_indices):
        return None
    indices = np.divmod(flat_indices, combined_mask.shape[1])
    flags = combined_mask[indices]
    max_signal = np.maximum(np.abs(signals[0][indices]), np.abs(signals[1][indices]))
    fraction = np.where(
        flags & _UNKNOWN_BITS, 1, _INTERPOLATION_ERROR * (flags & bits.INTERPOLATED > 0)
    )
    pixel_errors = fraction * np.maximum(max_signal - noise, 0)
    error = np.zeros(combined_mask.shape, np.float32)
    if (is_missing := flags & (OUTSIDE | bits.NO_DATA) > 0).any():
        # A star beyond the edge is missing from the convolved frame, but its wing is in the other.
        error[indices] = pixel_errors * is_missing
        wing = cv2.GaussianBlur(error, (0, 0), max(fwhms))
        footprint = np.ones((2 * int(max(fwhms) / 2) + 1,) * 2, np.uint8)  # for side lobes
        error = np.minimum(wing, cv2.dilate(np.maximum(*signals), footprint).clip(0))
    # Mirrored noise is correlated with the interior, which doubles the flux variance at the edge.
    pixel_errors += np.float32(2.5 * noise / np.sqrt(area)) * (flags & OUTSIDE > 0)
    pixel_errors += np.float32(_TRACK_ERROR * noise) * (flags & bits.COSMIC > 0)
    error[indices] = pixel_errors
    if (flags & _CLIPPED_BITS).any():
        # Clipping only lowers the flux, so the error scales with the signal of the other
        # frame, and a saturated transient remains detectable.
        for mask, fwhm, signal, other_signal in zip(
            masks, fwhms, signals, signals[::-1], strict=True
        ):
            if (clipped := mask & _CLIPPED_BITS).any():
                box = find_bounding_box(clipped, kernel_radius)
                parts = mask[box], signal[box], other_signal[box]
                error[box] += _estimate_clipping_error(*parts, fwhm, max(fwhms), kernel_radius)
    return error


def _estimate_clipping_error(
    mask: Array, signal: Array, other_signal: Array, fwhm: float, max_fwhm: float, radius: int
) -> Array:
    """Return the error that the clipped pixels of `signal` cause within `radius` of them.

    A Gaussian with n clipped pixels loses 1 - (1 + a) exp(-a) of its flux, a = n / 2πσ². The kernel
    would have spread that over the star's wings, which decline at least as r⁻³.
    """
    is_clipped = mask & _CLIPPED_BITS > 0
    distance, labels = cv2.distanceTransformWithLabels((~is_clipped).view(np.uint8), cv2.DIST_L2, 5)
    counts, peaks = np.bincount(labels[is_clipped]), np.zeros(labels.max() + 1, np.float32)
    np.maximum.at(peaks, labels[is_clipped], other_signal[is_clipped])
    a = (counts + 2) / (2 * np.pi * (fwhm / FWHM_PER_SIGMA) ** 2)
    fractions = np.minimum(0.01 + 0.7 * (1 - (1 + a) * np.exp(-a)), _MAX_CLIPPING_ERROR)
    is_near = distance < radius
    label, distance = labels[is_near], distance[is_near]
    core_radius = (np.sqrt(counts / np.pi) + max_fwhm / 2)[label]
    # Signal with no counterpart in the clipped frame is a nearby transient, not a stellar wing.
    wing = np.minimum(
        _MAX_WING_RATIO * np.abs(cv2.blur(signal, (2 * int(fwhm / 2) + 1,) * 2)[is_near]),
        peaks[label] * (core_radius / (core_radius + distance)) ** 3,
    )
    wing = np.minimum(other_signal[is_near], np.where(distance, wing, np.inf))
    error = np.zeros(mask.shape, np.float32)
    error[is_near] = fractions[label] * wing * (1 - (distance / radius) ** 2)
    return error
