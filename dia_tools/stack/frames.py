"""A frame on the grid and flux scale of a stack, with its planes in external storage."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array, Shape
from dia_tools.core.frame import Metadata
from dia_tools.core.image import Image
from dia_tools.numerics.tiles import Tile, map_tiles

BINNING = 2  # pixels per axis of the cells in which frames are compared
_COVERAGE_SHAPE = 16, 16
_MAX_STARS = 200


class Rows(Protocol):
    """A plane in memory or on disk, indexed by a slice of rows."""

    def __getitem__(self, rows: slice, /) -> Array: ...


type Store = Callable[[Array], Rows]


@dataclass(frozen=True)
class AlignedFrame:
    """Signal and noise are on the stack's flux scale, in multiples of `unit`, so that their
    squares fit float32 at any pixel scale."""

    meta: Metadata
    shape: Shape
    unit: float  # median sky noise of the frame that defines the grid
    scale: float  # flux of a star in this frame / its flux in the stack
    fwhm: float
    gain: float
    max_signal: float  # saturation level minus sky
    stars: Array  # (n, 2), brightest first
    sky: Array  # mesh values
    noise: Array  # mesh values
    coverage: Array  # fraction of pixels with data, on a coarse grid
    signal: Rows  # sky-subtracted
    mask: Rows
    sigma: Rows | None
    binned: Rows  # mean signal per cell; NaN where the frame has no data

    @property
    def median_noise(self) -> float:
        return float(np.median(self.noise))

    @property
    def weight(self) -> float:
        """1 / (σ FWHM)², proportional to the squared S/N of a faint star."""
        return 1 / (self.median_noise * self.fwhm) ** 2


def bin_plane(plane: Array) -> Array:
    """Return the mean of each cell; an odd last row or column is repeated."""
    padding = [(0, -length % BINNING) for length in plane.shape]
    if np.any(padding):
        plane = np.pad(plane, padding, "edge")
    return cv2.resize(plane, None, fx=1 / BINNING, fy=1 / BINNING, interpolation=cv2.INTER_AREA)


def measure_coverage(image: Image) -> Array:
    """Return the fraction of pixels with data in each cell of a coarse grid."""
    has_data = (image.mask[::4, ::4] & bits.NO_DATA == 0).astype(np.float32)
    return cv2.resize(has_data, _COVERAGE_SHAPE, interpolation=cv2.INTER_AREA)


def store_frame(
    image: Image, scale: float, unit: float, stars: Array, store: Store
) -> AlignedFrame:
    """Divide `image` by `scale` × `unit`, and pass its planes to `store`."""
    factor, signal = 1 / (scale * unit), np.empty(image.shape, np.float32)

    def subtract_sky(tile: Tile) -> None:
        values = image.pixels[tile.core] - image.sky.over(tile.core)
        np.multiply(values, np.float32(factor), out=signal[tile.core])

    map_tiles(subtract_sky, image.shape, step=(64, 4096))
    binned = bin_plane(signal)
    binned[bin_plane((image.mask & bits.NO_DATA) * np.uint8(255)) > 0] = np.nan
    return AlignedFrame(
        meta=image.meta,
        shape=image.shape,
        unit=unit,
        scale=scale,
        fwhm=image.fwhm,
        gain=image.gain / factor,
        max_signal=(image.saturation - image.sky.median) * factor,
        stars=stars[:_MAX_STARS].copy(),
        sky=image.sky.values * factor,
        noise=image.noise.values * factor,
        coverage=measure_coverage(image),
        signal=store(signal),
        mask=store(image.mask),
        sigma=None if image.sigma is None else store(image.sigma * np.float32(factor)),
        binned=store(binned),
    )
