"""Identification of candidates that are caused by a dip below the sky in the other frame.

No source has negative flux, so such a dip is a defect: an over-subtracted dark, or crosstalk.
"""

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.difference import Difference
from dia_tools.numerics.robust import compute_quantile
from dia_tools.numerics.stamps import FWHM_PER_SIGMA, cut_stamps, make_radii, smooth_stamps

_CORE_RADIUS, _FLOOR_RADII = 0.5, (1.5, 4)  # FWHM
_FLOOR_QUANTILE = 0.1  # of the smoothed annulus: the sky between the stars, even in a crowd
_MIN_SIGNIFICANCE = 4  # σ below that floor, which itself lies 1.3σ below the sky
_MIN_FLUX_FRACTION = 0.25  # of the candidate; a star can fill the remainder of a dip
_MAX_SNR, _MAX_COUNT = 300, 2000  # defects are not deeper; the latter bounds the cost


def identify_dips(difference: Difference, x: Array, y: Array, flux: Array, error: Array) -> Array:
    """Return a mask of the candidates whose signed `flux` is largely that of a dip."""
    quality, is_dip = difference.quality, np.zeros(len(x), bool)
    frames = (
        (1, difference.reference, quality.ref_fwhm, quality.ref_noise, quality.flux_ratio),
        (-1, difference.science, quality.new_fwhm, quality.new_noise, 1.0),
    )
    for sign, plane, fwhm, noise, ratio in frames:
        rows = np.flatnonzero((sign * flux > 0) & (np.abs(flux) < _MAX_SNR * error))[:_MAX_COUNT]
        if not len(rows) or not (difference.has_reference if sign > 0 else difference.has_science):
            continue
        sigma, radius = fwhm / FWHM_PER_SIGMA, int(_FLOOR_RADII[1] * fwhm) + 1
        stamps = cut_stamps(plane, x[rows], y[rows], radius, np.nan) / np.float32(noise)
        level, radii = smooth_stamps(stamps, sigma), make_radii(radius) / fwhm
        floor = compute_quantile(level[:, radii > _FLOOR_RADII[0]], _FLOOR_QUANTILE)
        depth = floor - level[:, radii <= _CORE_RADIUS].min(axis=1)
        area = 4 * np.pi * sigma**2
        is_dip[rows] = (depth * np.sqrt(area) > _MIN_SIGNIFICANCE * max(quality.noise_scale, 1)) & (
            depth * area * noise * ratio > _MIN_FLUX_FRACTION * np.abs(flux[rows])
        )
    return is_dip
