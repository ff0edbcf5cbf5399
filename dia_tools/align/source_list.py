"""The positions that matching works on, from an image or a catalog."""

from dataclasses import dataclass, replace

import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array, Shape
from dia_tools.core.frame import Wcs
from dia_tools.core.image import Image
from dia_tools.numerics.stamps import FWHM_PER_SIGMA, cut_stamps, resize_stamps

_CENTROID_FLOOR = 0.003  # pixels
_CENTROID_ERROR = 1.5  # in units of σ_PSF / SNR
_FLAGGED_ERROR = 0.1  # FWHM


@dataclass(frozen=True)
class SourceList:
    """Sources in order of decreasing brightness."""

    rows: Array  # indices into the image's sources, or into the catalog
    points: Array  # (n, 2)
    error: Array  # pixels per axis
    size: Array  # FWHM in pixels
    snr: Array
    is_flagged: Array  # by saturation or a mask
    fwhm: float  # of the stars
    shape: Shape
    wcs: Wcs | None

    @staticmethod
    def from_image(image: Image) -> SourceList:
        sources = image.sources
        sigma = np.maximum(sources.fwhm, image.fwhm) ** 2 / image.fwhm / FWHM_PER_SIGMA
        flags = cut_stamps(image.mask, sources.x, sources.y, min(int(image.fwhm), 8), bits.NO_DATA)
        is_flagged = (flags & (bits.SATURATED | bits.BLEED | bits.NO_DATA)).any(axis=(1, 2))
        is_flagged |= resize_stamps(flags, 1).any(axis=(1, 2))
        floor = np.where(is_flagged, _FLAGGED_ERROR * image.fwhm, _CENTROID_FLOOR)
        error = np.hypot(_CENTROID_ERROR * sigma / sources.snr, floor)
        columns = (
            np.arange(len(sources)),
            sources.points,
            error,
            sources.fwhm,
            sources.snr,
            is_flagged,
        )
        return SourceList(*columns, image.fwhm, image.shape, image.meta.wcs)

    def __len__(self) -> int:
        return len(self.points)

    def take(self, indices: Array | slice) -> SourceList:
        columns = ("rows", "points", "error", "size", "snr", "is_flagged")
        return replace(self, **{name: getattr(self, name)[indices] for name in columns})

    def exclude(self, other: SourceList) -> SourceList:
        return self.take(~np.isin(self.rows, other.rows))


def is_on_frame(points: Array, shape: Shape, margin: float = 0.0) -> Array:
    """Return a mask of the (n, 2) `points` within the frame, extended by `margin` × its size."""
    return np.all(np.abs((points + 0.5) / shape[::-1] - 0.5) < 0.5 + margin, axis=1)
