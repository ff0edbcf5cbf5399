"""Calibration of the predicted noise of a difference on its empty sky."""

import numpy as np

from dia_tools.core.mesh import Mesh
from dia_tools.numerics.background import (
    CellGrid,
    compute_cell_statistics,
    denoise_cells,
    fill_gaps,
)
from dia_tools.numerics.robust import compute_mad_sigma, compute_median
from dia_tools.subtract.engine import RawDifference

_MIN_NOISE_SCALE = 0.5  # frames with common noise, such as one given twice, would give 0
_MIN_PIXEL_NOISE_SCALE = 0.05
_MIN_CELL_SIZE, _SAMPLES = 128, 24  # pixels; samples per cell and axis
_MAX_STATIC_SNR, _CHANGE_THRESHOLD = 4, 6  # σ: pixels beyond either are not empty sky


def measure_noise_scales(
    planes: RawDifference, background: Mesh, flux_per_level: Mesh
) -> tuple[Mesh, float]:
    """Return measured over predicted noise: of the fluxes, over the frame, and of the pixels.

    The first includes any correlation of the input noise, which the prediction omits.
    """
    area = abs(flux_per_level.median)  # pixels per independent flux measurement
    grid = CellGrid.build(
        planes.pixels.shape, max(_MIN_CELL_SIZE, _SAMPLES * np.sqrt(area)), _SAMPLES
    )
    level, error = grid.evaluate(background), np.sqrt(grid.sample(planes.flux_variance))
    static_snr = grid.sample(planes.static_flux) / error
    is_sky = (grid.sample(planes.mask) == 0) & (
        static_snr < max(_MAX_STATIC_SNR, compute_median(static_snr))
    )
    scores = (grid.sample(planes.flux) - level * grid.evaluate(flux_per_level)) / error
    threshold = _CHANGE_THRESHOLD * max(compute_mad_sigma(scores[..., ::16]), 1)
    has_changed = grid.dilate(np.abs(scores) > threshold, np.sqrt(area))
    is_sky &= ~has_changed | (has_changed.mean() > 0.7)
    _, sigma, count = compute_cell_statistics(np.where(is_sky, scores, np.nan))
    independent_count = count * min(1, 2 * planes.pixels.size / area / scores.size)
    logarithm = np.log(np.maximum(fill_gaps(sigma, 1.0), _MIN_NOISE_SCALE))
    flux_scale = np.exp(
        denoise_cells(logarithm, 1 / np.sqrt(1.2 * np.maximum(independent_count, 1)))
    )
    scores = (grid.sample(planes.pixels) - level) / np.sqrt(grid.sample(planes.variance))
    _, sigma, _ = compute_cell_statistics(np.where(is_sky, scores, np.nan))
    return Mesh(flux_scale, grid.shape), max(
        compute_median(fill_gaps(sigma, 1.0)), _MIN_PIXEL_NOISE_SCALE
    )
