"""A frame as the camera or archive delivers it, before any measurement."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array, Shape
from dia_tools.core.mesh import Mesh


class Wcs(Protocol):
    """Maps 0-based pixel coordinates to ICRS degrees and back."""

    def to_sky(self, x: Array, y: Array) -> tuple[Array, Array]: ...

    def to_pixels(self, ra: Array, dec: Array) -> tuple[Array, Array]: ...

    def to_cards(self) -> dict[str, Any]:
        """Return the FITS keywords and values that describe the map."""


@dataclass(frozen=True)
class ZeroPointMap:
    """Variation of the zero point over a frame, as the values of two meshes, in magnitudes."""

    offset: Array  # added to the frame's zero point
    error: Array  # 1σ; replaces the error of the frame's zero point


@dataclass(frozen=True)
class Metadata:
    """Header values of an exposure; None where the header has none."""

    name: str = "frame"  # used in messages
    image_id: str = ""
    mjd: float | None = None  # mid-exposure, UTC
    exposure: float | None = None  # seconds
    filter: str = ""
    zero_point: float | None = None  # magnitude of a total flux of one pixel unit
    gain: float | None = None  # electrons per pixel unit
    saturation: float | None = None  # pixel units
    wcs: Wcs | None = None
    history: tuple[str, ...] = ()  # the commands that produced the frame
    header: Any = None  # the remaining cards, which only `io` interprets
    zero_point_error: float | None = None  # magnitudes
    zero_point_map: ZeroPointMap | None = None
    psf_aperture: tuple[float, float] | None = None  # radius and flux fraction that define its flux
    member_ids: tuple[str, ...] = ()  # the image ids of the frames in a stack
    is_wcs_verified: bool = False  # whether `wcs` has been checked against a catalog
    has_color_filters: bool = False  # whether a card declares a Bayer mosaic

    def evaluate_zero_point(self, x: Array, y: Array, shape: Shape) -> tuple[Array, Array]:
        """Return the zero point and its error at each position; NaN where they are unknown."""
        zero_point, error = (
            np.full(len(x), np.nan if value is None else value)
            for value in (self.zero_point, self.zero_point_error)
        )
        if (variation := self.zero_point_map) is None:
            return zero_point, error
        offset, error = (Mesh(v, shape).at(x, y) for v in (variation.offset, variation.error))
        return zero_point + offset, error


@dataclass(frozen=True)
class Frame:
    """Pixels and their optional planes. The constructor converts dtypes and checks shapes.

    A uint8 `mask` holds the bits of `core.mask`; in a mask of any other type, and in the mask of
    a masked array, a nonzero value means BAD. The arguments are never modified.
    """

    pixels: Array  # float32, [row, column]; may contain NaN
    meta: Metadata = Metadata()
    mask: Array | None = None
    sigma: Array | None = None  # float32 noise; a variance could overflow float32
    psf: Array | None = None  # any normalization
    gain: float | None = None  # overrides the header and the measured value
    saturation: float | None = None  # overrides the header and the measured value

    def __post_init__(self) -> None:
        pixels = _check_plane("pixels", self.pixels)
        planes = {"pixels": np.ascontiguousarray(pixels, np.float32)}
        if self.mask is not None:
            mask = _check_plane("mask", self.mask, pixels.shape)
            planes["mask"] = np.ascontiguousarray(
                mask if mask.dtype == np.uint8 else (mask != 0) * np.uint8(bits.BAD)
            )
        if np.ma.is_masked(pixels):
            planes["mask"] = planes.get("mask", 0) | pixels.mask * np.uint8(bits.BAD)
        for name, shape in (("sigma", pixels.shape), ("psf", None)):
            if (plane := getattr(self, name)) is not None:
                plane = _check_plane(name, plane, shape).astype(np.float32, copy=False)
                planes[name] = np.ascontiguousarray(np.ma.filled(plane, np.nan))
        for name, plane in planes.items():
            object.__setattr__(self, name, plane)


def _check_plane(name: str, plane: Any, shape: tuple[int, ...] | None = None) -> Any:
    """Return `plane` if it is a two-dimensional real array of `shape`; else raise."""
    if not isinstance(plane, np.ndarray) or plane.dtype.kind not in "biuf":
        actual = f"dtype {plane.dtype}" if isinstance(plane, np.ndarray) else type(plane).__name__
        raise TypeError(f"{name} must be a NumPy array of real numbers, not {actual}")
    if plane.ndim != 2 or plane.shape != (shape or plane.shape):
        raise ValueError(f"{name} has shape {plane.shape}; expected {shape or 'two dimensions'}")
    return plane
