"""The variance that static sources leave in a difference, measured on the frame's own stars.

    V_static = (σ_flux T)² + (σ_position ∇T)² + (σ_sum (T + s² ∇²T))²
               + Σᵢ (fᵢ R(x - xᵢ))² + Σᵢ Lᵢ(|x - xᵢ|)²

T is the flux map of the signal that both frames contain, so a change does not raise its own error.
With s the σ of the PSF, T + s² ∇²T is its extended part, which vanishes at the center of a star.
R is the residual per unit flux fᵢ that most stars share, such as the second image after a guiding
jump. Lᵢ is the residual of star i that has both signs, which no real change produces.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.mesh import Mesh
from dia_tools.numerics.neighbors import select_separated
from dia_tools.numerics.robust import compute_mad_sigma, compute_quantile
from dia_tools.numerics.sources import find_local_maxima
from dia_tools.numerics.stamps import FWHM_PER_SIGMA, cut_stamps, make_radii
from dia_tools.numerics.tiles import Tile, concatenate_parts, map_tiles
from dia_tools.subtract.engine import RawDifference

_SUM_ERROR = 0.004  # σ_sum; stars constrain the core of a kernel far better than its sum
_LAPLACIAN = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]])
_POSITION_PRIOR = 0.02  # pixels; mean of the exponential prior
_POSITION_STARS, _STAMP_DRAWS, _STUDENT_DOF = 150, 6, 2  # draws: independent values in a stamp
_MIN_SNR = 25  # of a source that can leave a significant residual
_RADII_BY_SNR = {4000: 16, 1000: 9, 150: 5, _MIN_SNR: 2.5}  # FWHM out to which L is measured
_SATURATED_FLUX_FACTOR = 3  # saturated pixels underestimate the flux
_COMMON_STARS, _COMMON_RADII = (7, 25), (2.5, 14)  # stars and distances in FWHM that define R
_COMMON_THRESHOLD, _MEDIAN_ERROR = 5, 1.25  # σ; the error of a median of unit Gaussians, times √n
_COMMON_SIGNIFICANCE, _LOBE_SIGNIFICANCE = 1.5, 2.3  # σ at which each residual is left
_NOISE_PEAK = 3.3  # σ: the height that noise alone gives the weaker lobe
_RING_SAMPLES, _MAX_VARIANCE_RATIO = 32, 4  # the latter to the lower quartile of a ring
_MEDIAN_NOISE = 1.2  # σ that noise can give a median of about ten independent values
_MAX_LOBE_FRACTION = 0.4  # of the source's flux, declining as r⁻³ like its wings
_MOTION_FRACTION = 0.42  # lobe flux over source flux after a displacement of 0.4 FWHM
_NEIGHBOR_COUNT = 6
_OUTLIER_SCORE, _GROUP_PROBABILITY = 2.5, 3e-4
_MIN_GROUP_SNR, _MAX_OUTLIERS = 10, 300  # the latter bounds the cost


def compute_static_variance(
    static_flux: Array, flux_error: Array, position_error: float, fwhm: float = 0.0
) -> Array:
    """Return the terms in T of V_static, for a float32 plane or stamps; σ_sum needs `fwhm`."""
    plane = static_flux.reshape(-1, static_flux.shape[-1])
    taps = np.array([-0.5, 0, 0.5], np.float32) * np.float32(position_error)
    variance = np.square(static_flux * flux_error)
    kernels = [taps[None], taps[:, None]]
    if fwhm:
        extended = np.pad([[1]], 1) + (fwhm / FWHM_PER_SIGMA) ** 2 * _LAPLACIAN
        kernels.append((_SUM_ERROR * extended).astype(np.float32))
    for kernel in kernels:
        error = cv2.filter2D(plane, -1, kernel).reshape(static_flux.shape)
        variance += np.square(error, out=error)
    return variance


@dataclass(frozen=True)
class ResidualMaps:
    """The flux map of a difference with the terms of its variance, for measurements on stamps."""

    planes: RawDifference
    background: Mesh  # of the flux map
    noise_scale: Mesh
    flux_error: Mesh  # σ_flux
    fwhm: float
    position_error: float = 0.0

    def cut_residuals(self, x: Array, y: Array, radius: int) -> Array:
        level = self.background.at(x, y).astype(np.float32)[:, None, None]
        return cut_stamps(self.planes.flux, x, y, radius, np.nan) - level

    def cut_reference_flux(self, x: Array, y: Array, radius: int) -> Array:
        fading = np.fmin(self.cut_residuals(x, y, radius), 0)
        return cut_stamps(self.planes.static_flux, x, y, radius) - fading

    def cut_noise_variance(self, x: Array, y: Array, radius: int) -> Array:
        scale = self.noise_scale.at(x, y).astype(np.float32)[:, None, None]
        return cut_stamps(self.planes.flux_variance, x, y, radius, np.inf) * scale**2

    def cut_variance(self, x: Array, y: Array, radius: int) -> Array:
        """Return stamps of the noise variance plus the terms in T of V_static."""
        static_flux = cut_stamps(self.planes.static_flux, x, y, radius + 1)
        flux_error = self.flux_error.at(x, y).astype(np.float32)[:, None, None]
        static = compute_static_variance(static_flux, flux_error, self.position_error, self.fwhm)
        return self.cut_noise_variance(x, y, radius) + static[:, 1:-1, 1:-1]


def fit_position_error(maps: ResidualMaps, stars: Array, registration_scatter: float) -> float:
    """Return the σ_position of maximum posterior. Each star's χ² has a Student's t distribution,
    so that the few stars that have changed or moved do not determine it."""
    radius, prior = int(1.3 * maps.fwhm) + 2, _POSITION_PRIOR + registration_scatter / 4
    flags = cut_stamps(maps.planes.mask, stars[:, 0], stars[:, 1], radius + 2, bits.NO_DATA)
    x, y = stars[~(flags & ~np.uint8(bits.COSMIC)).any(axis=(1, 2))][:_POSITION_STARS].T
    if not len(x):
        return prior
    slopes = compute_static_variance(
        cut_stamps(maps.planes.static_flux, x, y, radius), np.float32(0), 1
    )
    indices = np.rint(np.linspace(1, 2 * radius - 1, 7)).astype(int)
    squares, variance, slopes = (
        stamps[:, indices[:, None], indices].reshape(len(x), -1).astype(float)
        for stamps in (
            maps.cut_residuals(x, y, radius) ** 2,
            maps.cut_variance(x, y, radius),
            slopes,
        )
    )
    trials = prior * np.geomspace(0.02, 30, 30)
    total = variance + trials[:, None, None] ** 2 * slopes
    chi2 = _STAMP_DRAWS * np.mean(squares / total, axis=-1)
    loss = _STAMP_DRAWS * np.mean(np.log(total), axis=-1)
    loss += (_STAMP_DRAWS + _STUDENT_DOF) * np.log1p(chi2 / _STUDENT_DOF)
    return float(trials[np.argmin(loss.sum(axis=-1) / 2 + trials / prior)])


def add_source_variances(maps: ResidualMaps, sky_error: float) -> None:
    """Add the R and L terms to `maps.planes.flux_variance`. `sky_error` is a flux error."""
    planes = maps.planes

    def search_tile(tile: Tile) -> tuple[Array, ...]:
        is_peak = find_local_maxima(
            planes.static_flux[tile.box], _MIN_GROUP_SNR * sky_error, radius=2
        )
        return tile.get_coordinates(is_peak[tile.inner])

    y, x = concatenate_parts(map_tiles(search_tile, planes.mask.shape, margin=2))
    flux = planes.static_flux[y, x] * np.where(
        planes.mask[y, x] & bits.SATURATED, _SATURATED_FLUX_FACTOR, 1.0
    )
    if not len(flux):
        return
    order = np.argsort(-flux, kind="stable")
    order = order[select_separated(np.column_stack([x, y])[order], maps.fwhm)]
    x, y, flux = x[order], y[order], flux[order]

    def add_stamp(row: int, error: Array) -> None:
        radius = len(error) // 2
        top, left = y[row] - radius, x[row] - radius
        variance = planes.flux_variance[
            max(top, 0) : y[row] + radius + 1, max(left, 0) : x[row] + radius + 1
        ]
        error = error[max(-top, 0) :, max(-left, 0) :][: variance.shape[0], : variance.shape[1]]
        variance += (error / maps.noise_scale.at(x[[row]], y[[row]])) ** 2

    radius = int(4 * maps.fwhm) + 1  # includes blended neighbors
    for row, fraction in _measure_local_flux_errors(maps, x, y).items():
        add_stamp(row, fraction * maps.cut_reference_flux(x[[row]], y[[row]], radius)[0])
    x, y, flux = (values[flux >= _MIN_SNR * sky_error] for values in (x, y, flux))
    if (common := _measure_common_residual(maps, x, y, flux)) is not None:
        for row in np.flatnonzero(flux * common.max() > sky_error / 2):
            add_stamp(row, common * (flux[row] / _COMMON_SIGNIFICANCE))
    moved: dict[int, Array] = {}
    upper_flux = np.inf
    for snr, extent in _RADII_BY_SNR.items():
        rows = np.flatnonzero((flux >= snr * sky_error) & (flux < upper_flux))
        upper_flux = snr * sky_error
        # Each term is added at once, so that two neighbors do not both account for one residual.
        for row, error, has_moved in _measure_lobes(
            maps, x, y, flux, rows, int(extent * maps.fwhm) + 2
        ):
            if has_moved:
                moved[row] = error
            else:
                add_stamp(row, error)
    for row, error in moved.items():
        # Asteroids move alone. Where the neighbors moved too, the registration has failed.
        neighbors = _find_nearest(np.hypot(x - x[row], y - y[row]), _NEIGHBOR_COUNT)
        if np.isin(neighbors, list(moved)).sum() >= 2:
            add_stamp(row, error)


def _measure_local_flux_errors(maps: ResidualMaps, x: Array, y: Array) -> dict[int, float]:
    """Return the largest fractional residual in each group of sources that deviate together.

    Stars vary independently, so such a group marks an error of the flux ratio, as in a vignetted
    corner. It counts if k outliers among the n nearest are improbable at the frame's outlier rate.
    """
    residuals = np.nan_to_num(maps.cut_residuals(x, y, 0).ravel())
    scores = residuals / np.sqrt(maps.cut_variance(x, y, 0).ravel())
    fractions = np.abs(residuals) / maps.cut_reference_flux(x, y, 0).ravel()
    scores[fractions > 1] = 0  # no error of the flux ratio, but a trail or a cluster of changes
    errors: dict[int, float] = {}
    for is_outlier in (scores > _OUTLIER_SCORE, scores < -_OUTLIER_SCORE):
        rate = np.count_nonzero(is_outlier) / max(len(x), 1)
        for row in np.flatnonzero(is_outlier)[:_MAX_OUTLIERS]:
            squared_distances = (x - x[row]) ** 2 + (y - y[row]) ** 2
            neighbors = _find_nearest(squared_distances, 2 * _NEIGHBOR_COUNT)
            for k, index in enumerate(np.flatnonzero(is_outlier[neighbors]), 1):
                n = index + 1
                if k >= max(3, n / 2) and math.comb(n, k) * rate**k < _GROUP_PROBABILITY:
                    group = neighbors[:n][is_outlier[neighbors[:n]]]
                    errors |= dict.fromkeys([row, *group], float(fractions[group].max()))
    return errors


def _find_nearest(distances: Array, count: int) -> Array:
    """Return the indices of the `count` smallest `distances` after the first, in order."""
    indices = np.argpartition(distances, min(count, len(distances) - 1))[: count + 1]
    return indices[np.argsort(distances[indices])][1:]


def _measure_common_residual(maps: ResidualMaps, x: Array, y: Array, flux: Array) -> Array | None:
    """Return |R|, or None if the median residual of the bright sources is nowhere significant."""
    x, y, flux = (values[: _COMMON_STARS[1]] for values in (x, y, flux))
    if len(x) < _COMMON_STARS[0]:
        return None
    # Larger stamps would lie mostly off the frame, and share their pixels with each other.
    radius = min(int(_COMMON_RADII[1] * maps.fwhm), min(maps.planes.mask.shape) // 4)
    step = max(int(maps.fwhm / 2), 1)
    residuals = np.moveaxis(np.nan_to_num(maps.cut_residuals(x, y, radius)), 0, -1)
    residuals -= compute_quantile(np.moveaxis(residuals[::step, ::step], -1, 0).reshape(len(x), -1))
    variance = np.moveaxis(maps.cut_noise_variance(x, y, radius), 0, -1)
    is_outer = make_radii(radius) > _COMMON_RADII[0] * maps.fwhm  # nearer may be a real change

    def select_significant(box: tuple[slice, slice]) -> Array:
        median = compute_quantile(residuals[box] / np.sqrt(variance[box]))
        # Changes and residuals of other sources make the medians scatter more than noise does.
        sigma = np.fmax(compute_mad_sigma(median[is_outer[box]]), _MEDIAN_ERROR / np.sqrt(len(x)))
        return (np.abs(median) > _COMMON_THRESHOLD * sigma) & is_outer[box]

    if not select_significant(np.s_[::step, ::step]).any():
        return None
    footprint = np.ones((2 * step + 1,) * 2, np.uint8)
    is_significant = (
        cv2.dilate(select_significant(np.s_[:, :]).view(np.uint8), footprint) * is_outer
    )
    # A residual that does not grow with the flux is not caused by the stars.
    fractions = [
        np.abs(compute_quantile((residuals / flux)[..., :count])) for count in _COMMON_STARS
    ]
    score = compute_quantile((residuals / np.sqrt(variance))[..., : _COMMON_STARS[0]])
    return _remove_noise(is_significant * np.minimum(*fractions), score, _MEDIAN_NOISE)


def _measure_lobes(
    maps: ResidualMaps, x: Array, y: Array, flux: Array, rows: Array, radius: int
) -> Iterator[tuple[int, Array, bool]]:
    """Yield each of `rows` that needs a stamp L, that stamp, and whether the source has moved."""
    radii, fwhm = make_radii(radius), maps.fwhm
    ring_indices = np.rint(radii).astype(int).ravel()
    order = np.argsort(ring_indices, kind="stable")
    starts = np.searchsorted(ring_indices[order], np.arange(radius + 1))
    ring_radii, window = np.arange(radius), np.ones((1, 2 * round(0.6 * fwhm) + 1), np.uint8)
    max_fraction = _MAX_LOBE_FRACTION / np.maximum(ring_radii / fwhm, 1) ** 3
    angles = np.exp(2j * np.pi * np.arange(_RING_SAMPLES) / _RING_SAMPLES)
    ring_y, ring_x = (
        radius + np.rint(ring_radii[:, None] * part).astype(int)
        for part in (angles.imag, angles.real)
    )
    for batch in np.array_split(rows, len(rows) * radius**2 // 10**6 + 1):
        residuals = np.nan_to_num(maps.cut_residuals(x[batch], y[batch], radius))
        scores = residuals / np.sqrt(maps.cut_noise_variance(x[batch], y[batch], radius))
        peaks = np.stack([scores.max(axis=(1, 2)), -scores.min(axis=(1, 2))])
        has_halo = (peaks.max(axis=0) > 2 * _LOBE_SIGNIFICANCE) & (radius > 6 * fwhm)
        for index in np.flatnonzero((peaks.min(axis=0) > _NOISE_PEAK) | has_halo):
            row, residual = batch[index], residuals[index]
            variance = maps.cut_variance(x[[row]], y[[row]], radius)[0]
            # A distant residual where the variance is high belongs to an edge or another source.
            ring_variance = compute_quantile(variance[ring_y, ring_x], 0.25)
            is_foreign = variance > _MAX_VARIANCE_RATIO * np.interp(
                radii, ring_radii, ring_variance
            )
            score = residual / np.sqrt(variance) * ~(is_foreign & (radii > _COMMON_RADII[0] * fwhm))
            excess = _remove_noise(residual, score, _NOISE_PEAK).ravel()[order]
            lobes = np.maximum.reduceat(np.stack([excess, -excess]), starts, axis=1)[:, :-1]
            weaker_lobe = cv2.dilate(np.ascontiguousarray(lobes), window).min(axis=0).clip(0)
            # Wings that the kernel misses leave a ring of one sign, unlike any point source.
            level, significance = (compute_quantile(p[ring_y, ring_x]) for p in (residual, score))
            halo = np.abs(_remove_noise(level, significance, _MEDIAN_NOISE)) * (
                ring_radii > 2 * fwhm
            )
            limit = max_fraction * flux[row]
            profile = np.maximum(
                np.minimum(weaker_lobe, limit) / _LOBE_SIGNIFICANCE, np.minimum(halo, limit)
            )
            if profile.any():
                has_moved = weaker_lobe[ring_radii < fwhm].max() > _MOTION_FRACTION * flux[row]
                yield row, np.interp(radii, ring_radii, profile, right=0), bool(has_moved)


def _remove_noise(residual: Array, score: Array, noise: float) -> Array:
    """Return `residual` with `noise` σ subtracted in quadrature; `score` is `residual` / σ."""
    return residual * np.sqrt(1 - (noise / np.maximum(np.abs(score), noise)) ** 2)
