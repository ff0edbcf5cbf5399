"""Joint fit of the positions and fluxes of candidates whose PSFs overlap."""

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.difference import Difference
from dia_tools.detect.linear_fit import compute_gradients
from dia_tools.numerics.neighbors import find_close_pairs
from dia_tools.numerics.photometry import render_psf_stamps, sum_products
from dia_tools.numerics.stamps import cut_stamps, shift_stamps

_MAX_DISTANCE = 3.0  # FWHM; the overlap is then under 1%
_MAX_NEIGHBORS = 2  # more belong to a trail or to a residual, which point sources do not describe
_MAX_PIXELS = 2e7  # over all stamps; the most significant candidates are fitted first
_MAX_SHIFT = 0.3  # FWHM; the two ends of a short motion would otherwise merge
_ITERATIONS = 8


def fit_blends(difference: Difference, x: Array, y: Array, flux: Array) -> tuple[Array, ...]:
    """Return the rows of the blended candidates, their x, y and flux, and their error factors.

    Each is refitted in turn after subtracting its neighbors. With a correlation ρ to a neighbor,
    the flux error grows by 1 / √(1 - ρ²).
    """
    fwhm, points = difference.quality.fwhm, np.column_stack([x, y])
    radius = min(int(2 * fwhm) + 2, difference.psf.radius)
    first, second, distance = find_close_pairs(points, points, _MAX_DISTANCE * fwhm)
    counts = np.bincount(first, distance > 0, len(x))
    is_fitted = (counts > 0) & (counts <= _MAX_NEIGHBORS)
    rows = np.flatnonzero(is_fitted)
    rows = np.sort(rows[np.argsort(-np.abs(flux[rows]))][: int(_MAX_PIXELS / (5 * radius) ** 2)])
    is_pair = np.isin(first, rows) & (distance > 0)
    first, second = np.searchsorted(rows, first[is_pair]), second[is_pair]
    origins, start, flux = np.rint(points[rows]), points[rows], flux.copy()
    pixels = cut_stamps(difference.pixels, origins[:, 0], origins[:, 1], radius).astype(float)

    def render_sources(sources: Array, stamps: Array) -> Array:
        centers = np.rint(points[sources])
        psf = render_psf_stamps(difference.psf, centers[:, 0], centers[:, 1], 2 * radius)
        shifted = shift_stamps(psf, *(points[sources] - origins[stamps]).T)
        return shifted[:, radius:-radius, radius:-radius].astype(float)

    correlation = np.zeros(len(rows))
    for _ in range(_ITERATIONS if len(rows) else 0):
        psf, neighbors = render_sources(rows, np.arange(len(rows))), render_sources(second, first)
        signal, norm = pixels.copy(), sum_products(psf, psf)
        np.subtract.at(signal, first, flux[second, None, None] * neighbors)
        flux[rows] = sum_products(signal, psf) / norm
        signal -= flux[rows, None, None] * psf
        steps = [
            sum_products(signal, slope) / sum_products(slope, slope)
            for slope in compute_gradients(psf)
        ]
        shift = points[rows] - start - np.column_stack(steps) / flux[rows, None]
        points[rows] = start + np.nan_to_num(shift).clip(-_MAX_SHIFT * fwhm, _MAX_SHIFT * fwhm)
        correlation = np.bincount(
            first, (sum_products(psf[first], neighbors) / norm[first]) ** 2, len(rows)
        )
    x, y = points[rows].clip(0, np.subtract(difference.mask.shape[::-1], 1)).T
    return rows, x, y, flux[rows], (1 - correlation.clip(0, 0.9)) ** -0.5
