"""The three detection routes of Sánchez et al. (2019), section 4.

Each returns x, y and sign of the sources whose absolute significance exceeds `threshold` σ.
"""

from collections.abc import Callable

import numpy as np
import sep

from dia_tools.core.arrays import Array, Box
from dia_tools.core.difference import Difference
from dia_tools.core.mask import NO_DATA
from dia_tools.numerics.stamps import cut_stamps, resize_stamps
from dia_tools.numerics.tiles import Tile, concatenate_parts, map_tiles

type Detections = tuple[Array, Array, Array]

# A tile with its overlap has fewer pixels than sep's pixel stack (300,000).
_TILE_SIZE, _OVERLAP = 448, 32


def detect_in_difference(difference: Difference, threshold: float) -> Detections:
    """Extract objects from the PSF-filtered ratio of difference to noise, as SExtractor does."""
    radius = min(max(round(difference.quality.fwhm), 2), _OVERLAP // 2)
    kernel = resize_stamps(difference.psf.terms[0], radius).astype(np.float32)
    filtered_noise = float(np.linalg.norm(kernel) / np.abs(kernel).sum())

    def compute_significance(box: Box) -> Array:
        sigma = np.sqrt(difference.variance[box])
        return np.divide(difference.pixels[box], sigma, np.zeros(sigma.shape), where=sigma > 0)

    limit = threshold * filtered_noise * difference.quality.noise_scale
    return _search_tiles(
        difference, compute_significance, lambda tile: _extract_objects(tile, limit, kernel)
    )


def detect_in_score(difference: Difference, threshold: float) -> Detections:
    """Extract objects from the score, which is already filtered."""
    return _search_tiles(
        difference,
        difference.score.__getitem__,
        lambda tile: _extract_objects(tile, threshold, None),
    )


def detect_pixel_maxima(difference: Difference, threshold: float) -> Detections:
    """Find local maxima of α = (score - μ) / σ, with μ the median and σ from the quartiles."""
    step = max(1, int(np.sqrt(difference.score.size / 250_000)))
    sample = difference.score[::step, ::step]
    sample = sample[(difference.mask[::step, ::step] == 0) & np.isfinite(sample)]
    low, median, high = np.percentile(sample, [25, 50, 75]) if sample.size else (0, 0, 0)
    sigma = (high - low) / 1.349 or 1.0  # identical frames give zero scatter

    def find_maxima(tile: Array) -> Array:
        y, x = np.nonzero(tile > threshold)
        max_index = cut_stamps(tile, x, y, 1, -np.inf).reshape(-1, 9).argmax(axis=1)
        return np.stack([x, y, x, y], axis=1)[max_index == 4]

    return _search_tiles(
        difference, lambda box: (difference.score[box] - median) / sigma, find_maxima
    )


PAPER_ROUTES: dict[str, Callable[[Difference, float], Detections]] = {
    "difference": detect_in_difference,
    "sep": detect_in_score,
    "pixels": detect_pixel_maxima,
}


def _search_tiles(
    difference: Difference,
    get_values: Callable[[Box], Array],
    find_objects: Callable[[Array], Array],
) -> Detections:
    """Apply `find_objects`, which returns rows of (x, y, peak x, peak y), to overlapping tiles.

    Each object is assigned to the tile whose core contains its peak.
    """

    def search_tile(tile: Tile) -> tuple[Array, ...]:
        pixels = np.nan_to_num(get_values(tile.box).astype(np.float32), False, 0, 0, 0)
        pixels[difference.mask[tile.box] & NO_DATA > 0] = 0
        core_mask = np.zeros(pixels.shape, bool)
        core_mask[tile.inner] = True
        detections: list[tuple[Array, ...]] = []
        for sign in (1.0, -1.0):
            x, y, column, row = find_objects(sign * pixels).T
            in_core = core_mask[row.astype(int), column.astype(int)]
            x, y = x[in_core] + tile.box[1].start, y[in_core] + tile.box[0].start
            detections.append((x.astype(float), y.astype(float), np.full(len(x), sign)))
        return concatenate_parts(detections)

    height, width = difference.mask.shape
    x, y, signs = concatenate_parts(
        map_tiles(search_tile, (height, width), _OVERLAP, (_TILE_SIZE, _TILE_SIZE))
    )
    return x, y, signs


def _extract_objects(tile: Array, threshold: float, kernel: Array | None) -> Array:
    options = {"minarea": 1, "filter_kernel": kernel, "clean": False}
    try:
        objects = sep.extract(tile, threshold, **options)
    except Exception as error:  # sep has no exception class of its own
        if "deblending overflow" not in str(error):
            raise
        objects = sep.extract(tile, threshold, deblend_nthresh=1, **options)
    return np.stack([objects[name] for name in ("x", "y", "xcpeak", "ycpeak")], axis=1)
