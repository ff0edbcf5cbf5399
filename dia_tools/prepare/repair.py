"""Interpolation of masked pixels, so that filters and splines have finite, smooth input."""

import cv2
import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.image import PixelData
from dia_tools.core.threads import split_batches
from dia_tools.numerics.robust import compute_quantile
from dia_tools.numerics.stamps import cut_stamps, make_radii
from dia_tools.numerics.tiles import Tile, concatenate_parts, map_tiles

_RADIUS = 3  # pixels over which a value is interpolated
_UNUSABLE = bits.INTERPOLATED | bits.NO_DATA
_BATCH_SIZE = 50_000
_DISTANCE_WEIGHTS = np.maximum(make_radii(_RADIUS).ravel(), 1) ** -6  # nearest pairs dominate
_UNPAIRED_WEIGHT = 1e-3  # if the opposite pixel is masked, since a gradient then biases the mean
_LOWEST_QUANTILE, _LOWEST_OFFSET = 0.3, 0.5  # the latter in σ, the bias of that quantile


def fill_masked(data: PixelData) -> None:
    """Interpolate narrow defects in place; set wide ones to NO_DATA and to the sky level."""
    structuring_element = np.ones((2 * _RADIUS + 1,) * 2, np.uint8)

    def find_narrow_defects(tile: Tile) -> tuple[Array, ...]:
        if not (flags := data.mask[tile.box] & _UNUSABLE).any():
            return np.empty(0, int), np.empty(0, int)
        is_bad = (flags > 0).view(np.uint8)
        is_wide = cv2.morphologyEx(is_bad, cv2.MORPH_OPEN, structuring_element)[tile.inner] > 0
        if is_wide.any():
            data.mask[tile.core][is_wide] |= bits.NO_DATA
            data.pixels[tile.core][is_wide] = data.sky.over(tile.core)[is_wide]
        return tile.get_coordinates((is_bad[tile.inner] > 0) & ~is_wide)

    rows, columns = concatenate_parts(
        map_tiles(find_narrow_defects, data.shape, margin=2 * _RADIUS)
    )
    is_missing = data.mask[rows, columns] & bits.NO_DATA != 0
    data.mask[rows[is_missing], columns[is_missing]] = bits.BAD
    for batch in split_batches(len(rows), _BATCH_SIZE):
        interpolate_pixels(data, rows[batch], columns[batch])


def interpolate_pixels(
    data: PixelData, rows: Array, columns: Array, prefer_lowest: bool = False
) -> None:
    """Replace the pixels at `rows`, `columns` by the weighted mean of opposite neighbor pairs.

    With `prefer_lowest`, use a low quantile of the pairs, as some may lie on a cosmic-ray track.
    """
    size = len(_DISTANCE_WEIGHTS)
    values = cut_stamps(data.pixels, columns, rows, _RADIUS).reshape(-1, size).astype(float)
    flags = cut_stamps(data.mask, columns, rows, _RADIUS, bits.NO_DATA).reshape(-1, size)
    is_usable = flags & _UNUSABLE == 0
    values[~is_usable] = 0
    weights = is_usable * (is_usable[:, ::-1] + _UNPAIRED_WEIGHT) * _DISTANCE_WEIGHTS
    total_weight = weights.sum(axis=1)
    result = data.sky.at(columns, rows)
    np.divide(
        np.einsum("np,np->n", weights, values), total_weight, out=result, where=total_weight > 0
    )
    if prefer_lowest:
        is_adjacent = is_usable & is_usable[:, ::-1] & (make_radii(_RADIUS).ravel() < 2)
        pairs = np.where(is_adjacent, (values + values[:, ::-1]) / 2, np.nan)
        low_quantile = compute_quantile(pairs, _LOWEST_QUANTILE)
        result = np.fmin(result, low_quantile + _LOWEST_OFFSET * data.noise.at(columns, rows))
    data.pixels[rows, columns] = result
