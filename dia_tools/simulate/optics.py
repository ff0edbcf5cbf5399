"""The PSF of an exposure, as GalSim profiles and their optical transfer functions (OTFs)."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from dia_tools.core.arrays import Array, Shape
from dia_tools.simulate.galsim_loader import load_galsim

WAVELENGTH = 620e-9  # m, the r band
FLUX_PER_PEAK = 1.5  # approximate flux / (peak · FWHM²) of a seeing-limited star
_SPIKE_LENGTH = 8.0  # arcsec to half brightness: λ / (π w) for spider vanes of width w = 5 mm
_NODES = np.array([-1.0, 0.0, 1.0])


@dataclass(frozen=True)
class Optics:
    """PSF = seeing ⊗ (Airy pattern + spikes) ⊗ pixel ⊗ trail ⊗ coma ⊗ jump ⊗ defocus ⊗ halo.

    Lengths are in pixels. Spatially varying seeing is interpolated between 3 × 3 nodes.
    """

    shape: Shape
    pixel_scale: float  # arcsec
    aperture: float  # m
    obstruction: float
    seeing: float  # FWHM at the center
    moffat_beta: float | None
    ellipticity: float
    variation: float
    trail: float
    coma: float
    jump: float  # separation of the two images, parallel to the trail
    jump_fraction: float
    defocus: float  # outer diameter
    halo: float  # flux fraction
    halo_radius: float  # half-light
    spikes: float
    spike_angle: float  # degrees
    angles: Array  # position angles of the ellipticity, variation, trail and coma, degrees
    _otfs: dict[tuple[float, int], Array] = field(default_factory=dict, init=False, repr=False)
    _otf_bounds: dict[float, float] = field(default_factory=dict, init=False, repr=False)

    @property
    def core_fwhm(self) -> float:
        """Approximate FWHM of the seeing, Airy pattern and pixel alone, pixels."""
        return float(np.sqrt(self.seeing**2 + self._airy_scale**2 + 0.46))

    @property
    def fwhm(self) -> float:
        """Approximate FWHM of the complete PSF at the center, pixels."""
        squared = self.seeing**2 + self._airy_scale**2 + 0.46 * (1 + self.trail**2)
        return float(np.sqrt(squared + self.jump**2 + self.defocus**2))

    def compute_node_weights(self, x: Array, y: Array) -> Array:
        """Return the interpolation weights at (`x`, `y`), with shape (positions, nodes)."""
        if not self.variation:
            return np.ones((len(x), 1), np.float32)
        u, v = (
            np.clip((position + 0.5) * 2 / length - 1, -1, 1)
            for position, length in ((x, self.shape[1]), (y, self.shape[0]))
        )
        wx, wy = (np.stack([t * (t - 1) / 2, 1 - t * t, t * (t + 1) / 2], -1) for t in (u, v))
        return (wy[:, :, None] * wx[:, None, :]).reshape(-1, 9).astype(np.float32)

    def sample_otfs(self, step: float, size: int) -> Array:
        """Return each node's OTF at multiples of `step` rad/pixel, as `rfft2` of `size`² would."""
        if (step, size) not in self._otfs:
            instrument = _sample_otf(self.instrument, step, size)
            self._otfs[step, size] = np.stack(
                [instrument * _sample_otf(profile, step, size) for profile in self.atmospheres]
            )
        return self._otfs[step, size]

    def compute_spike_length(self, contrast: Array | float) -> Array:
        """Return the radius in pixels at which a spike falls to the star's flux / `contrast`."""
        scale = _SPIKE_LENGTH / self.pixel_scale
        return np.sqrt(contrast * self.spikes * scale / (2 * np.pi * self.fwhm))

    def compute_otf_bound(self, k: float) -> float:
        """Return an upper bound on |OTF| along the axes, at `k` rad/pixel and above."""
        if k not in self._otf_bounds:
            points = (k, 0), (0, k)
            seeing = max(abs(profile.kValue(*p)) for profile in self.atmospheres for p in points)
            self._otf_bounds[k] = float(seeing * min(2 / k, 1))
        return self._otf_bounds[k]

    @cached_property
    def instrument(self) -> Any:
        """GalSim profile of the components that are constant over the frame."""
        galsim = load_galsim()
        pattern = galsim.Airy(self._airy_scale, obscuration=self.obstruction, flux=1 - self.spikes)
        if self.spikes:
            # Projected onto a line, this profile is 1 / (1 + (θ / length)²), like a vane's spike.
            spike = galsim.Moffat(1.5, scale_radius=1)
            spike = spike.transform(_SPIKE_LENGTH / self.pixel_scale, 0, 0, 1e-3)
            spike = spike.withFlux(self.spikes / 2)
            for angle in (self.spike_angle, self.spike_angle + 90):
                pattern += spike.rotate(angle * galsim.degrees)
        profiles = [pattern, galsim.Pixel(1)]
        if self.trail:
            profiles.append(galsim.Box(self.trail, 1e-3).rotate(self.angles[2] * galsim.degrees))
        if self.coma:
            tail = galsim.Gaussian(fwhm=self.seeing, flux=self.coma).shift(0.7 * self.seeing, 0)
            profiles.append(_add_point_source(tail, self.angles[3]))
        if self.jump:
            second_image = galsim.DeltaFunction(flux=self.jump_fraction).shift(self.jump, 0)
            profiles.append(_add_point_source(second_image, self.angles[2]))
        if self.defocus:
            # In geometric optics the defocused image is the pupil: a disk minus the obstruction.
            radius, area = self.defocus / 2, 1 - self.obstruction**2
            annulus = galsim.TopHat(radius, flux=1 / area)
            if self.obstruction:
                annulus -= galsim.TopHat(radius * self.obstruction, flux=1 / area - 1)
            profiles.append(annulus)
        if self.halo:
            halo = galsim.Exponential(half_light_radius=self.halo_radius, flux=self.halo)
            profiles.append(_add_point_source(halo, 0))
        return galsim.Convolve(profiles)

    @cached_property
    def atmospheres(self) -> list[Any]:
        """GalSim profile of the seeing at each node."""
        nodes = [(u, v) for v in _NODES for u in _NODES] if self.variation else [(0.0, 0.0)]
        return [self._make_atmosphere(u, v) for u, v in nodes]

    @property
    def _airy_scale(self) -> float:
        return float(np.degrees(WAVELENGTH / self.aperture) * 3600 / self.pixel_scale)

    def _make_atmosphere(self, u: float, v: float) -> Any:
        """Return the seeing at (`u`, `v`) in [-1, 1]² on a tilted and curved focal plane."""
        galsim = load_galsim()
        tilt = np.radians(self.angles[1])
        broadening = 0.35 * (u * np.cos(tilt) + v * np.sin(tilt)) + 0.15 * (u * u + v * v)
        fwhm = self.seeing * (1 + self.variation * broadening)
        if self.moffat_beta:
            profile = galsim.Moffat(self.moffat_beta, fwhm=fwhm)
        else:
            profile = galsim.Kolmogorov(fwhm=fwhm)
        profile = profile.shear(q=1 - self.ellipticity, beta=self.angles[0] * galsim.degrees)
        shear = 0.1 * self.variation
        return profile.shear(g1=shear * (u * u - v * v), g2=shear * u * v)


def _add_point_source(profile: Any, angle: float) -> Any:
    """Return `profile` plus a point source, with unit flux, centered and rotated by `angle`."""
    galsim = load_galsim()
    total = galsim.DeltaFunction(flux=1 - profile.flux) + profile
    return total.shift(-total.centroid).rotate(angle * galsim.degrees)


def _sample_otf(profile: Any, step: float, size: int) -> Array:
    galsim = load_galsim()
    half_size = size // 2
    image = galsim.ImageCF(galsim.BoundsI(0, half_size, -half_size, half_size - 1), scale=step)
    profile.drawKImage(image, recenter=False)
    return np.fft.ifftshift(image.array, axes=0)
