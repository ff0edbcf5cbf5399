"""A prepared image, and a pair of images on one pixel grid."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dia_tools.core.arrays import Array, Box, Shape
from dia_tools.core.frame import Metadata
from dia_tools.core.kernel import Psf
from dia_tools.core.mesh import Mesh
from dia_tools.core.sources import Sources
from dia_tools.core.transform import Transform

DEFAULT_SKY_NOISE = 30.0  # electrons; assumed where no gain is known
_MIN_VARIANCE_FRACTION = 0.5  # of the sky variance; bounds the effect of negative fluctuations


def compute_variance(signal: Array, sky_sigma: Array, gain: float) -> Array:
    """Return the pixel variance sky_sigma² + signal / gain of a sky-subtracted `signal`.

    `gain` is in electrons per unit of `signal`.
    """
    sky_variance = np.square(sky_sigma)
    variance = signal * np.float32(1 / gain)
    variance += sky_variance
    return np.maximum(variance, sky_variance * np.float32(_MIN_VARIANCE_FRACTION), out=variance)


@dataclass(frozen=True, kw_only=True)
class PixelData:
    """Pixels with their mask and noise model. The steps of `prepare` write to the planes.

    The noise is that of white noise with the same power on the scale of a star, so resampling
    does not reduce it.
    """

    pixels: Array  # float32 and finite, including the sky, with defects interpolated
    mask: Array  # uint8, bits of `core.mask`
    sky: Mesh
    noise: Mesh  # σ of the sky
    meta: Metadata = Metadata()
    gain: float = math.inf  # electrons per pixel unit; infinite if `sigma` includes source noise
    sigma: Array | None = None  # per-pixel replacement for `noise`

    @property
    def shape(self) -> Shape:
        return self.pixels.shape[0], self.pixels.shape[1]

    @property
    def effective_gain(self) -> float:
        """A finite gain, for weights."""
        return self.gain if math.isfinite(self.gain) else DEFAULT_SKY_NOISE / self.noise.median

    def cut_signal(self, box: Box, unit: float) -> tuple[Array, Array]:
        """Return the sky-subtracted pixels of `box` and their variance, in multiples of `unit`."""
        scale = np.float32(1 / unit)
        signal = self.sky.over(box)
        np.subtract(self.pixels[box], signal, out=signal)
        signal *= scale
        sky_sigma = self.noise.evaluate_factor(box) if self.sigma is None else self.sigma[box]
        return signal, compute_variance(signal, sky_sigma * scale, self.gain * unit)


@dataclass(frozen=True, kw_only=True)
class Image(PixelData):
    """The result of `prepare`. Its planes are read-only, so it can join any number of pairs."""

    saturation: float  # pixel units; infinite if nothing saturates
    sources: Sources  # in order of decreasing S/N
    fwhm: float  # pixels, of the stars
    fwhm_probability: float  # posterior that the star model has found the stellar locus
    psf_estimator: Callable[[Image], Psf]
    supplied_psf: Array | None = None  # unit sum

    def __post_init__(self) -> None:
        for name in ("pixels", "mask", "sigma"):
            if (plane := getattr(self, name)) is not None:
                view = plane.view()
                view.flags.writeable = False
                object.__setattr__(self, name, view)

    @cached_property
    def psf(self) -> Psf:
        """Measured on first use, since stacking and alignment do not need it."""
        return self.psf_estimator(self)


@dataclass(frozen=True)
class Registration:
    """Summary of the fit that put the reference on the new frame's grid."""

    model: str  # identity, shift, similarity, affine or polynomial N
    origin: str  # of the initial transform
    star_count: int
    scatter: float  # pixels per axis, in excess of centroid noise


@dataclass(frozen=True)
class Pair:
    """Two images on the new frame's grid, each in its own flux units."""

    new: Image
    ref: Image
    sources: Array  # (n, 2) x, y of the sources detected in both, brightest first
    registration: Registration
    transform: Transform | None = None  # from new pixels to the reference's original pixels
