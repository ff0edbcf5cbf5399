"""Residual background of a difference image, measured after static hosts have cancelled."""

import math

import cv2
import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.mesh import Mesh
from dia_tools.numerics.background import (
    CellGrid,
    compute_cell_medians,
    compute_cell_statistics,
    denoise_cells,
    fill_gaps,
    fit_trend,
)
from dia_tools.numerics.patterns import fit_patterns
from dia_tools.numerics.robust import (
    SIGMA_PER_MAD,
    compute_median,
)
from dia_tools.numerics.stamps import measure_core_fwhm, measure_fwhm
from dia_tools.numerics.tiles import map_tiles
from dia_tools.prepare.background import choose_cell_size
from dia_tools.subtract.engine import RawDifference

_SAMPLES_PER_CELL_AXIS = 16
_BRIGHT_RESIDUAL_SNR, _BRIGHT_MARGIN = 150, 5  # above this S/N, wings matter out to so many FWHM
_SOURCE_THRESHOLD, _SOURCE_MARGIN = 5, 1.5  # σ; FWHM by which the mask of a source is dilated
_BLOCK_SAMPLES = 32  # per axis of the blocks in which patterns are fitted: at least 16 FWHM
_COMPACT_RADIUS, _TOP_HAT_BIAS = 2, 1.5  # FWHM; σ by which noise raises the top-hat transform
_PATTERN_ITERATIONS = 3  # of the source mask, which at first covers the peaks of a pattern too


def measure_background(
    planes: RawDifference, subtracted_sky: Mesh, flux_per_level: float, psf: Array
) -> Mesh:
    """Return the smooth background of `planes.pixels`; subtract any finer pattern in place.

    `subtracted_sky` is the difference of the two sky models. Its non-planar part is added back
    before smoothing, so that errors of the sky models are removed at full resolution.
    """
    fwhm, wing_scale = measure_fwhm(psf), measure_core_fwhm(psf)  # the latter is smaller for a ring
    grid = CellGrid.build(planes.pixels.shape, choose_cell_size(fwhm), _SAMPLES_PER_CELL_AXIS)
    # The flux variance includes the error of masked pixels, which would hide their residuals.
    variance = grid.sample(planes.variance)
    variance *= compute_median((grid.sample(planes.flux_variance) / variance)[..., ::7])
    flux, flux_error = grid.sample(planes.flux), np.sqrt(variance)
    means = np.where(grid.sample(planes.mask), np.nan, grid.sample_means(planes.pixels))

    pitch = grid.shape[0] / grid.rows.size

    def mask_sources(level: Array, has_pattern: bool = False) -> Array:
        """Return `means` with NaN on the sources that stand out from `level`."""
        scores = (flux - flux_per_level * level) / flux_error
        deviations = np.abs(scores - compute_cell_medians(scores)[..., None])
        sigma = np.maximum(SIGMA_PER_MAD * compute_cell_medians(deviations), 1)[..., None]
        is_source = deviations > _SOURCE_THRESHOLD * sigma
        if has_pattern:  # which inflates `sigma`
            contrast = _measure_contrast(grid.arrange_plane(scores), _COMPACT_RADIUS * fwhm / pitch)
            is_source |= grid.group_by_cell(contrast) > _SOURCE_THRESHOLD + _TOP_HAT_BIAS
        is_source = grid.dilate(is_source, _SOURCE_MARGIN * wing_scale)
        is_wing = grid.dilate(deviations > _BRIGHT_RESIDUAL_SNR, _BRIGHT_MARGIN * wing_scale)
        return np.where(is_source | (is_wing & (is_wing.mean() < 0.5)), np.nan, means)

    sky = Mesh(subtracted_sky.values - fit_trend(subtracted_sky.values), grid.shape)
    sky_level = grid.evaluate(sky)
    medians = fill_gaps(compute_cell_medians(means + sky_level).astype(float))
    samples = mask_sources(grid.evaluate(Mesh(medians, grid.shape)) - sky_level)
    cell_means, sigma, count = compute_cell_statistics(samples + sky_level)
    error = np.maximum(fill_gaps(sigma / np.sqrt(np.maximum(count, 1)), 1.0), 1e-3)
    level = Mesh(denoise_cells(fill_gaps(cell_means), error), grid.shape)

    smooth_level = grid.evaluate(level) - sky_level
    # The matched filter attenuates a pattern, by more than the averaging over a sample does.
    blur = math.sqrt(max(abs(flux_per_level) / (4 * math.pi) / pitch**2 - 1 / 12, 0.01))
    pattern = None
    for _ in range(_PATTERN_ITERATIONS):
        fitted = fit_patterns(grid.arrange_plane(samples - smooth_level), _BLOCK_SAMPLES)
        if fitted is None:
            break
        pattern, filtered = fitted, cv2.GaussianBlur(fitted, (0, 0), blur)
        samples = mask_sources(smooth_level + grid.group_by_cell(filtered), True)
    if pattern is not None:
        _subtract_surface(planes.pixels, Mesh(pattern, grid.shape))
        _subtract_surface(planes.flux, Mesh(filtered * flux_per_level, grid.shape))
    return Mesh(level.resample(sky.values.shape).values - sky.values, grid.shape)


def _measure_contrast(plane: Array, radius: float) -> Array:
    """Return the height of the peaks and dips of `plane` that are narrower than 2 × `radius`."""
    footprint = np.ones((2 * math.ceil(radius) + 1,) * 2, np.uint8)
    return np.maximum(
        *(
            cv2.morphologyEx(plane, kind, footprint)
            for kind in (cv2.MORPH_TOPHAT, cv2.MORPH_BLACKHAT)
        )
    )


def _subtract_surface(plane: Array, surface: Mesh) -> None:
    map_tiles(
        lambda t: np.subtract(plane[t.core], surface.over(t.core), out=plane[t.core]), surface.shape
    )
