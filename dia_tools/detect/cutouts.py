"""Stamps around a batch of candidates, normalized by noise and by candidate sign."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.difference import Difference
from dia_tools.core.kernel import KernelField
from dia_tools.core.mask import NO_DATA
from dia_tools.core.table import Table
from dia_tools.numerics.robust import compute_quantile
from dia_tools.numerics.stamps import cut_stamps, make_offsets, resize_stamps, shift_stamps


def compute_stamp_radius(fwhm: float) -> int:
    """Return a radius in pixels that contains a Kron aperture and both lobes of a dipole."""
    return min(max(math.ceil(3.5 * fwhm), 8), 64)


@dataclass(frozen=True)
class Cutouts:
    """Difference stamps, multiplied by the candidate sign and divided by the median noise."""

    difference: Difference
    x: Array
    y: Array
    sign: Array
    noise: Array  # median pixel σ of each stamp, in the units of the new frame
    pixels: Array  # float32 (n, size, size); 0 where there is no data
    weight: Array  # `noise` / pixel σ; 0 where there is no data
    mask: Array

    @classmethod
    def build(cls, difference: Difference, candidates: Table) -> Cutouts:
        x, y, sign = candidates["x"], candidates["y"], candidates["sign"]
        radius = compute_stamp_radius(difference.quality.fwhm)
        pixels = cut_stamps(difference.pixels, x, y, radius)
        sigma = np.sqrt(cut_stamps(difference.variance, x, y, radius).clip(0))
        mask = cut_stamps(difference.mask, x, y, radius, NO_DATA)
        valid = np.isfinite(pixels) & np.isfinite(sigma) & (sigma > 0) & (mask & NO_DATA == 0)
        noise = compute_masked_median(sigma, valid)
        noise = np.where(noise > 0, noise, difference.quality.new_noise).astype(np.float32)
        weight = np.divide(noise[:, None, None], sigma, np.zeros_like(sigma), where=valid)
        scaled = np.where(valid, pixels, 0) / (sign * noise).astype(np.float32)[:, None, None]
        return cls(difference, x, y, sign, noise.astype(float), scaled, weight, mask)

    @property
    def radius(self) -> int:
        return int(self.pixels.shape[-1]) // 2

    @property
    def fwhm(self) -> float:
        return self.difference.quality.fwhm

    @cached_property
    def phase(self) -> tuple[Array, Array]:
        """Return the subpixel offset of each candidate from the central pixel of its stamp."""
        return self.x - np.rint(self.x), self.y - np.rint(self.y)

    @cached_property
    def grid(self) -> tuple[Array, Array]:
        """Return the pixel offsets dx and dy from each candidate, broadcastable to the stamps."""
        dx, dy = (
            (steps - phase[:, None, None]).astype(np.float32)
            for steps, phase in zip(make_offsets(self.radius), self.phase, strict=True)
        )
        return dx, dy

    @cached_property
    def distance(self) -> Array:
        dx, dy = self.grid
        return np.sqrt(dx * dx + dy * dy)

    @cached_property
    def psf(self) -> Array:
        """Return the unit-flux PSF at the position of each candidate."""
        return self.render_psf(*self.phase)

    @cached_property
    def score(self) -> Array:
        """Return stamps of the score, multiplied by the candidate sign."""
        return self.cut_plane(self.difference.score) * self.sign[:, None, None].astype(np.float32)

    def render_psf(self, dx: Array, dy: Array) -> Array:
        """Return the unit-flux PSF at offset (`dx`, `dy`) from the center of each stamp."""
        field = self.difference.psf
        cropped = KernelField(resize_stamps(field.terms, self.radius), field.shape)
        return shift_stamps(cropped.at(self.x, self.y).astype(np.float32), dx, dy)

    def cut_plane(self, plane: Array) -> Array:
        """Return stamps of `plane`, with non-finite values replaced by 0."""
        return np.nan_to_num(cut_stamps(plane, self.x, self.y, self.radius), False, 0, 0, 0)


def flatten_stamps(stamps: Array) -> Array:
    return stamps.reshape(len(stamps), -1)


def compute_masked_median(stamps: Array, selection: Array) -> Array:
    """Return the median of each stamp over `selection`, or 0 if that is empty."""
    return np.nan_to_num(compute_quantile(flatten_stamps(np.where(selection, stamps, np.nan))))
