"""The default detection route: peaks of the score map."""

import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.difference import IMPORT_METHOD, Difference
from dia_tools.detect.cosmic_rays import identify_cosmic_rays
from dia_tools.detect.dips import identify_dips
from dia_tools.numerics.fourier import convolve_stamps
from dia_tools.numerics.neighbors import find_close_pairs
from dia_tools.numerics.sources import find_local_maxima
from dia_tools.numerics.stamps import compute_ring_means, cut_stamps, make_radii
from dia_tools.numerics.tiles import Tile, concatenate_parts, map_tiles

_SAMPLING_FACTOR = 0.85  # minimum sampled / true height of a peak between pixel centers
_MIN_FLUX_RISE = 1.12  # flux ratio to a neighbor above which the ascent always continues
_MAX_REQUIRED_SNR = 9.0  # score that always suffices for an ascent step
_WING_MARGIN = 1.6  # safety factor for errors in the PSF wings
_BLEND_RADIUS = 3.0  # FWHM within which a neighbor enters the profile fit
_DIPOLE_RADIUS, _MIN_DIPOLE_RATIO = 1.6, 0.7  # lobe separation in FWHM; lobe flux ratio
_MIN_PSF_STARS = 25  # with fewer, an imported PSF is too uncertain to identify cosmic rays


def find_peaks(difference: Difference, threshold: float) -> tuple[Array, Array, Array]:
    """Return x, y and sign of the score peaks that can reach `threshold`.

    Cosmic rays, dips and peaks explained by the wings of a brighter peak are excluded.
    """

    def search_tile(tile: Tile) -> tuple[Array, ...]:
        height = np.abs(difference.score[tile.box], dtype=np.float32)
        return tile.get_coordinates(
            find_local_maxima(height, _SAMPLING_FACTOR * threshold)[tile.inner]
        )

    y, x = concatenate_parts(map_tiles(search_tile, difference.score.shape, margin=1))
    x, y, flux, error = _refine_peaks(difference, x, y)
    order = np.argsort(-np.abs(flux), kind="stable")
    x, y, flux, error = x[order], y[order], flux[order], error[order]
    is_independent = _select_independent_peaks(
        difference, np.column_stack([x, y]), flux, _SAMPLING_FACTOR * threshold * error
    )
    x, y, sign = x[is_independent], y[is_independent], np.sign(flux[is_independent]).astype(int)
    points, fwhm = np.column_stack([x, y]), difference.quality.fwhm
    if difference.method == IMPORT_METHOD and difference.quality.stars < _MIN_PSF_STARS:
        return x, y, sign
    keep_mask = ~identify_cosmic_rays(difference, x, y, sign)
    # The wing of a brighter source distorts the profile, which then proves nothing.
    rows, neighbors, _ = find_close_pairs(points, points, _BLEND_RADIUS * fwhm)
    keep_mask[rows[(neighbors < rows) & keep_mask[neighbors]]] = True
    keep_mask |= _identify_dipoles(points, flux[is_independent], fwhm)
    keep_mask &= ~identify_dips(difference, x, y, flux[is_independent], error[is_independent])
    return x[keep_mask], y[keep_mask], sign[keep_mask]


def _identify_dipoles(points: Array, flux: Array, fwhm: float) -> Array:
    """Return a mask of close peak pairs with opposite, similar fluxes (slowly moving objects).

    Each lobe narrows the other, so they would otherwise be classified as cosmic rays.
    """
    first, second, _ = find_close_pairs(points, points, _DIPOLE_RADIUS * fwhm)
    ratio = -flux[first] / flux[second]
    return np.isin(
        np.arange(len(flux)), first[(ratio > _MIN_DIPOLE_RATIO) & (ratio < 1 / _MIN_DIPOLE_RATIO)]
    )


def _refine_peaks(difference: Difference, x: Array, y: Array) -> tuple[Array, ...]:
    """Return x, y, flux and error at the nearest maximum of the flux map.

    Unlike the score, the flux map is not flattened by source photon noise. A step that loses
    significance is rejected, because errors rise away from the center of a static star.
    """
    min_score = np.minimum(_SAMPLING_FACTOR * np.abs(difference.score[y, x]), _MAX_REQUIRED_SNR)[
        :, None, None
    ]
    sign = np.sign(difference.score[y, x])[:, None, None]
    for remaining_steps in reversed(range(int(3 * difference.quality.fwhm) + 2)):
        errors = cut_stamps(difference.flux_error, x, y, 1).astype(float)
        score = cut_stamps(difference.score, x, y, 1) * sign
        flux = score * errors
        allowed = (score >= min_score) | (flux > _MIN_FLUX_RISE * flux[:, 1:2, 1:2])
        allowed[:, 1, 1] = True
        max_index = np.where(allowed, flux, -np.inf).reshape(-1, 9).argmax(axis=1)
        if not remaining_steps or np.all(max_index == 4):
            break
        x, y = x + max_index % 3 - 1, y + max_index // 3 - 1
    # Interpolate with a Gaussian, or with a parabola if a neighbor is below 10% of the peak.
    peak = flux[:, 1:2, 1:2]
    is_gaussian = flux.min(axis=(1, 2), keepdims=True) > 0.1 * peak
    profile = np.where(is_gaussian, np.log(np.maximum(flux / peak, 0.1)), flux / peak)
    gx, gy = (profile[:, 1, 2] - profile[:, 1, 0]) / 2, (profile[:, 2, 1] - profile[:, 0, 1]) / 2
    xx, yy = (
        np.minimum(np.diff(line, 2)[:, 0], -1e-3) for line in (profile[:, 1], profile[:, :, 1])
    )
    xy = (profile[:, 0, 0] + profile[:, 2, 2] - profile[:, 0, 2] - profile[:, 2, 0]) / 4
    xy = xy.clip(-0.8 * np.sqrt(xx * yy), 0.8 * np.sqrt(xx * yy))
    dx, dy = np.stack([xy * gy - yy * gx, xy * gx - xx * gy]) / (xx * yy - xy**2)
    has_data = cut_stamps(difference.mask, x, y, 0, bits.NO_DATA)[:, 0, 0] & bits.NO_DATA == 0
    height, width = difference.mask.shape
    max_offset = np.where(flux.reshape(-1, 9).argmax(axis=1) == 4, 0.7, 0.49)
    x, y = (
        (x + dx.clip(-max_offset, max_offset)).clip(0, width - 1),
        (y + dy.clip(-max_offset, max_offset)).clip(0, height - 1),
    )
    return tuple(values[has_data] for values in (x, y, (peak * sign)[:, 0, 0], errors[:, 1, 1]))


def _select_independent_peaks(
    difference: Difference, points: Array, flux: Array, min_flux: Array
) -> Array:
    """Return a mask of the peaks that exceed `min_flux` without the wings of brighter peaks.

    `points` must be sorted by descending |`flux`|.
    """
    psf = difference.psf.terms[0]
    radius = difference.psf.radius
    autocorrelation = convolve_stamps(psf, psf[::-1, ::-1], radius) / np.sum(psf**2)
    ring = np.rint(make_radii(radius)).astype(int)
    radii = np.arange(1, 3 * radius + 1)
    wings = []
    for response in (
        autocorrelation,
        -autocorrelation,
    ):  # decorrelation can produce a ring of opposite sign
        ring_max = np.zeros(ring.max() + 1)
        np.maximum.at(ring_max, ring, response)
        edge = max(compute_ring_means(response)[radius - 2], 0.3 * ring_max[radius - 2])
        extrapolated = edge * ((radius - 2) / radii[radius - 2 :]) ** 2.5
        wings.append(np.concatenate([ring_max[: radius - 1], extrapolated]))
    faint, bright, distance = find_close_pairs(points, points, radius)
    # Only peaks far above the threshold contribute beyond the PSF radius.
    bright_indices = np.flatnonzero(np.abs(flux) * wings[0][radius] > 0.1 * min_flux)
    distant_pairs = find_close_pairs(points, points[bright_indices], 3 * radius)
    is_distant = distant_pairs[2] > radius
    faint, bright = (
        np.append(faint, distant_pairs[0][is_distant]),
        np.append(bright, bright_indices[distant_pairs[1][is_distant]]),
    )
    distance = np.append(distance, distant_pairs[2][is_distant])
    is_brighter = bright < faint
    faint, bright, distance = faint[is_brighter], bright[is_brighter], distance[is_brighter]
    same_sign, opposite_sign = (np.interp(distance, np.arange(len(wing)), wing) for wing in wings)
    wing_fraction = np.where(flux[faint] * flux[bright] > 0, same_sign, opposite_sign)
    wing_contamination = np.zeros(len(flux))
    np.maximum.at(wing_contamination, faint, _WING_MARGIN * wing_fraction * np.abs(flux[bright]))
    return np.abs(flux) - wing_contamination >= np.where(
        wing_contamination > 0.05 * min_flux, min_flux, 0
    )
