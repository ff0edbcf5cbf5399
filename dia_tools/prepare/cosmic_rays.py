"""Detection of cosmic rays, hot pixels and dead pixels by their inconsistency with the PSF.

In any sum of stars and galaxies, the geometric mean of two opposite pixels at offset ±d is at least
ρ(d) times the pixel between them, where ρ is the minimum of that ratio over the PSF.
"""

from dataclasses import replace

import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array, Shape
from dia_tools.core.image import PixelData
from dia_tools.core.sources import Sources
from dia_tools.core.threads import parallel_map, split_batches
from dia_tools.numerics.photometry import cut_signal_stamps
from dia_tools.numerics.robust import compute_quantile
from dia_tools.numerics.stamps import FWHM_PER_SIGMA, cut_stamps, make_offsets, measure_fwhm
from dia_tools.numerics.tiles import Tile, concatenate_parts, map_tiles
from dia_tools.prepare.background import measure_sky_floor
from dia_tools.prepare.repair import interpolate_pixels
from dia_tools.prepare.star_model import StarModel

_OFFSETS = np.array([(0, 1), (1, 0), (1, 1), (1, -1), (0, 2), (2, 0)])  # d, as (row, column)
_SQUARED_LENGTHS = np.sum(_OFFSETS**2, axis=1)
_WIDTH_MARGIN = 0.72  # of the stellar FWHM; allows for PSF variation and a pointed core
_RATIO_MARGIN = 0.9, 1.3  # factor and exponent applied to a measured ρ, for the same reason
_MAX_FWHM = 6.0  # pixels; wider stars do not tighten the test, as ρ is already near 1
_UNCONFIRMED_FWHM = 2.5  # pixels; the limit if the stellar locus could consist of galaxies
_MIN_STARS, _MAX_STARS, _STAR_SNR = 8, 60, 40  # the stars that ρ is measured on
_BRIGHT_FRACTION = 0.4  # of a star's peak, above which ρ is measured
_THRESHOLD, _DEAD_THRESHOLD, _PRESELECTION_THRESHOLD = 4.8, 7.0, 3.7  # σ
_GROWTH_THRESHOLD, _BORDER_THRESHOLD = 2.3, 2.0  # σ, next to a pixel that is already masked
_MAX_GROWTH_STEPS = 10  # along a track
_LOW_QUANTILE, _LOW_QUANTILE_OFFSET = 0.2, 0.84  # the latter in σ, for Gaussian noise
_STAMP_CENTER = 12  # index in a flattened 5 × 5 stamp
_ARTIFACT_RADIUS_RANGE = 1.5, 12  # pixels
_MIN_LOCUS_STARS = 3  # fewer sources of one size can be galaxies
_NOISE_TOLERANCE = 1.5  # σ added to the neighbors, so that noise does not lower the measured ρ
_RATIO_QUANTILE = 0.25  # over the stars; favors the sharpest subpixel positions
_MAX_RATIOS = np.exp(-_SQUARED_LENGTHS / 16)  # of a Gaussian of FWHM 6.7; noise limits higher ρ
_PRESELECTION_MARGIN = 0.05  # added to ρ, so that the full test decides marginal pixels
_BORDER_QUANTILE = 0.4  # of a 5 × 5 stamp; below the median, which the cosmic ray raises
_SOURCE_LEVEL = 3  # σ of the local level above which a pixel is on a source
_SOURCE_VARIATION = 0.05  # variance of a source within a stamp, relative to its squared level
_TRACK_LENGTH = 3  # pixels averaged to detect a faint track
_MIN_NEIGHBOR_FRACTION = 0.3  # of the tolerance; keeps the geometric mean positive in noise
_BATCH_SIZE = 10_000  # pixels; limits the memory of their stamps


def measure_min_ratios(data: PixelData, model: StarModel, supplied_psf: Array | None) -> Array:
    """Return ρ for each of `_OFFSETS`, low enough for the sharpest star that `model` allows."""
    stars = model.stars[model.stars.snr > _STAR_SNR]
    stars = stars[np.argsort(-stars.snr)[:_MAX_STARS]]
    is_confirmed = len(stars) >= _MIN_STARS and supplied_psf is None
    fwhm = min(model.min_fwhm, _MAX_FWHM if len(stars) >= _MIN_LOCUS_STARS else _UNCONFIRMED_FWHM)
    if supplied_psf is not None:
        fwhm = min(fwhm, measure_fwhm(supplied_psf))
    gaussian = np.exp(-_SQUARED_LENGTHS / (2 * (_WIDTH_MARGIN * fwhm / FWHM_PER_SIGMA) ** 2))
    if not stars:
        return gaussian
    # A defocused or trailed star is sharper at its edges than its width implies.
    signal = cut_signal_stamps(data, stars.x, stars.y, int(model.fwhm) + 3, data.noise.median)[0]
    signal, tolerance = signal.clip(0).astype(float), _NOISE_TOLERANCE
    inner = signal[:, 2:-2, 2:-2]
    is_bright = inner > np.maximum(
        _BRIGHT_FRACTION * inner.max(axis=(1, 2), keepdims=True), 2 * tolerance
    )
    minima = []
    for offset in _OFFSETS:
        first, second = (
            np.roll(signal, sign * offset, (1, 2))[:, 2:-2, 2:-2] + tolerance for sign in (1, -1)
        )
        minima.append(
            np.where(is_bright, np.sqrt(first * second) / inner.clip(tolerance), 1).min(axis=(1, 2))
        )
    measured = (
        _RATIO_MARGIN[0] * compute_quantile(np.array(minima), _RATIO_QUANTILE) ** _RATIO_MARGIN[1]
    )
    if is_confirmed and model.min_fwhm > _WIDTH_MARGIN * np.median(stars.minor_fwhm):
        return np.minimum(measured, _MAX_RATIOS)
    return np.minimum(measured, gaussian)


def compute_min_fwhm(ratios: Array) -> float:
    """Return the FWHM of the narrowest Gaussian that `ratios` allow beyond adjacent pixels."""
    variances = _SQUARED_LENGTHS / (-2 * np.log(np.maximum(ratios, 1e-9)))
    return float(FWHM_PER_SIGMA * np.sqrt(variances[_SQUARED_LENGTHS > 1].min()))


def mask_cosmic_rays(data: PixelData, ratios: Array) -> None:
    """Mask and interpolate the pixels that violate `ratios` by about 5σ, and dead pixels."""
    data = replace(data, sky=measure_sky_floor(data))
    rows, columns = _preselect_pixels(data, float(ratios[:2].max()))
    threshold, borders = _THRESHOLD, []
    for _ in range(_MAX_GROWTH_STEPS):
        is_unmasked = data.mask[rows, columns] == 0
        rows, columns = rows[is_unmasked], columns[is_unmasked]
        is_sharp, is_dead = _test_pixels(data, rows, columns, ratios, threshold)
        is_defect = is_sharp | is_dead
        if not is_defect.any():
            break
        borders.append(
            _add_neighbors(rows[is_sharp & ~is_dead], columns[is_sharp & ~is_dead], data.shape)
        )
        data.mask[rows[is_defect], columns[is_defect]] = np.where(
            is_dead[is_defect], bits.BAD, bits.COSMIC
        )
        rows, columns = _add_neighbors(rows[is_defect], columns[is_defect], data.shape)
        # Earlier defects were interpolated from pixels that are now known to be defects too.
        is_stale = data.mask[rows, columns] & bits.INTERPOLATED != 0
        interpolate_pixels(data, rows[is_stale], columns[is_stale], prefer_lowest=True)
        threshold = _GROWTH_THRESHOLD
    if borders:
        _mask_borders(data, *concatenate_parts(borders))


def mask_artifacts(data: PixelData, artifacts: Sources) -> None:
    """Mask and interpolate `artifacts` to the radius where their Gaussians equal the noise."""
    radii = artifacts.fwhm / FWHM_PER_SIGMA * np.sqrt(2 * np.log(2 * artifacts.snr))
    radius = int(radii.clip(*_ARTIFACT_RADIUS_RANGE).max(initial=0)) + 1
    dx, dy = make_offsets(radius)
    x, y = (
        np.rint(center)[:, None, None] + step
        for center, step in ((artifacts.x, dx), (artifacts.y, dy))
    )
    distances = np.hypot(x - artifacts.x[:, None, None], y - artifacts.y[:, None, None])
    is_inside = distances <= radii.clip(*_ARTIFACT_RADIUS_RANGE)[:, None, None] + 0.5
    is_inside &= cut_stamps(data.mask, artifacts.x, artifacts.y, radius, bits.NO_DATA) == 0
    rows, columns = (
        np.broadcast_to(grid, is_inside.shape)[is_inside].astype(int) for grid in (y, x)
    )
    data.mask[rows, columns] = bits.COSMIC
    interpolate_pixels(data, rows, columns)


def _mask_borders(data: PixelData, rows: Array, columns: Array) -> None:
    """Mask the charge that diffuses from a cosmic ray into adjacent sky pixels."""
    stamps = cut_stamps(data.pixels, columns, rows, 2, np.nan).reshape(len(rows), 25)
    level, noise = compute_quantile(stamps, _BORDER_QUANTILE), data.noise.at(columns, rows)
    is_excess = data.pixels[rows, columns] - level > _BORDER_THRESHOLD * noise
    is_excess &= level - data.sky.at(columns, rows) < _BORDER_THRESHOLD * noise
    is_excess &= data.mask[rows, columns] == 0
    data.mask[rows[is_excess], columns[is_excess]] = bits.COSMIC
    is_stale = data.mask[rows, columns] == bits.COSMIC
    interpolate_pixels(data, rows[is_stale], columns[is_stale])


def _preselect_pixels(data: PixelData, ratio: float) -> tuple[Array, ...]:
    """Return the rows and columns that pass a fast, permissive version of `_test_pixels`."""

    def preselect_tile(tile: Tile) -> tuple[Array, ...]:
        signal, noise = data.sky.over(tile.box), data.noise.evaluate_factor(tile.box)
        np.subtract(data.pixels[tile.box], signal, out=signal)
        signal /= noise
        is_outlier = (signal > _PRESELECTION_THRESHOLD) | (signal < -_DEAD_THRESHOLD)
        rows, columns = tile.get_coordinates(is_outlier[tile.inner])
        stamps = cut_stamps(signal, columns - tile.box[1].start, rows - tile.box[0].start, 1)
        center, upper_bounds = stamps[:, 1, 1], np.maximum(stamps, 0) + 1
        product = np.minimum(
            upper_bounds[:, 0, 1] * upper_bounds[:, 2, 1],
            upper_bounds[:, 1, 0] * upper_bounds[:, 1, 2],
        )
        is_selected = (np.sqrt(product) < (ratio + _PRESELECTION_MARGIN) * center) | (center < 0)
        return rows[is_selected], columns[is_selected]

    return concatenate_parts(map_tiles(preselect_tile, data.shape, margin=1))


def _test_pixels(
    data: PixelData, rows: Array, columns: Array, ratios: Array, threshold: float
) -> tuple[Array, ...]:
    """Return masks of the pixels that are too sharp by `threshold` σ, and of the dead pixels."""

    def test_batch(batch: slice) -> tuple[Array, ...]:
        x, y = columns[batch], rows[batch]
        noise = data.noise.at(x, y)
        if data.sigma is not None:
            noise = compute_quantile(cut_stamps(data.sigma, x, y, 1, np.nan).reshape(-1, 9))
        stamps = cut_stamps(data.pixels, x, y, 2, np.nan).reshape(-1, 25)
        stamps -= data.sky.at(x, y).astype(np.float32)[:, None]
        stamps /= noise.astype(np.float32)[:, None]
        level = compute_quantile(stamps, _LOW_QUANTILE) + _LOW_QUANTILE_OFFSET
        # On a star or galaxy the local level is part of the signal in the inequality.
        signal = stamps - np.minimum(level, _LOW_QUANTILE * np.maximum(level, 0))[:, None]
        inverse_gain = (1 / (data.gain * noise)).astype(np.float32)[:, None]
        # On a star an interpolated value is too low, and would make its neighbor violate ρ.
        is_interpolated = cut_stamps(data.mask, x, y, 2).reshape(-1, 25) != 0
        signal[is_interpolated & (level > _SOURCE_LEVEL)[:, None]] = np.nan
        is_sharp = _violates_ratios(signal, inverse_gain, ratios, threshold, 1)
        is_sharp |= _violates_ratios(signal, inverse_gain, ratios, threshold, _TRACK_LENGTH)
        source = np.maximum(level, 0)
        sigma = np.sqrt(1 + source * (inverse_gain[:, 0] + _SOURCE_VARIATION * source))
        is_dead = level - stamps[:, _STAMP_CENTER] > _DEAD_THRESHOLD * sigma
        return is_sharp & (signal[:, _STAMP_CENTER] > _BORDER_THRESHOLD), is_dead

    return concatenate_parts(parallel_map(test_batch, split_batches(len(rows), _BATCH_SIZE)))


def _violates_ratios(
    signal: Array, inverse_gain: Array, ratios: Array, threshold: float, length: int
) -> Array:
    """Return a mask of the flattened 5 × 5 stamps in `signal` whose center violates `ratios` by
    `threshold` σ, after averaging over `length` pixels along a track."""
    track_offsets = np.arange(length)[:, None] - length // 2
    indices = _STAMP_CENTER + track_offsets * (np.sign(_OFFSETS[:, ::-1]) @ [5, -1])
    center, first, second = (
        signal[:, indices + sign * (_OFFSETS @ [5, 1])].mean(axis=1) for sign in (0, 1, -1)
    )
    # Each of the three values is shifted toward the inequality by its part of the threshold.
    tolerance = (threshold * np.sqrt((ratios**2 + 0.5) / length) / (ratios + 1)).astype(np.float32)
    first, second = (
        np.maximum(
            value + tolerance * np.sqrt(1 + np.maximum(value, 0) * inverse_gain),
            _MIN_NEIGHBOR_FRACTION * tolerance,
        )
        for value in (first, second)
    )
    center -= tolerance * np.sqrt(1 + np.clip(center, 0, first + second) * inverse_gain)
    return (np.sqrt(first * second) < ratios * center).any(axis=1)


def _add_neighbors(rows: Array, columns: Array, shape: Shape) -> tuple[Array, Array]:
    """Return the unique pixels of the 3 × 3 blocks centered on `rows`, `columns`."""
    row_steps, column_steps = np.divmod(np.arange(9), 3)
    rows = (rows[:, None] + row_steps - 1).clip(0, shape[0] - 1)
    columns = (columns[:, None] + column_steps - 1).clip(0, shape[1] - 1)
    return np.divmod(np.unique(rows * shape[1] + columns), shape[1])
