"""The conditions of each exposure: pointing, PSF, throughput and sky."""

from dataclasses import dataclass, replace

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.errors import DataError
from dia_tools.simulate.config import Config
from dia_tools.simulate.optics import Optics
from dia_tools.simulate.pointing import Pointing, make_rotation_matrix
from dia_tools.simulate.transmission import Transmission, draw_transmission

_PHOTON_RATE = 1.2e10  # photons / s / m² in the r band at AB magnitude 0
_THROUGHPUT = 0.35  # of atmosphere, mirrors, filter and detector
_FIRST_MJD = 60000.2
_MAX_DITHER = 8.0  # pixels
# A stream's index is part of its seed: append new streams, and never reorder them.
_STREAMS = (
    "stars",
    "galaxies",
    "events",
    "detector",
    "conditions",
    "jitter",
    "artifacts",
    "noise",
    "transmission",
    "color",
    "dips",
)


def create_rng(config: Config, stream: str, *key: int) -> np.random.Generator:
    """Return the generator for `stream` and `key`.

    Streams are independent, so that changing one parameter does not alter unrelated components.
    """
    return np.random.default_rng([_STREAMS.index(stream), *key, config.seed])


@dataclass(frozen=True)
class Exposure:
    is_new: bool
    epoch: int  # 0-based; references and new frames are numbered separately
    mjd: float
    exposure_time: float  # s
    pointing: Pointing
    optics: Optics
    zero_point: float  # magnitude of one electron, at the center and without cloud
    sky: float  # electrons per pixel, at the center
    sky_mag: float  # per square arcsec
    read_noise: float
    vignetting: float
    transmission: Transmission | None  # applies to sources but not to the sky; None if uniform

    @property
    def noise(self) -> float:
        """Standard deviation of a sky pixel at the center, electrons."""
        return float(np.sqrt(self.sky + self.read_noise**2))

    def compute_electrons(self, mag: Array | float) -> Array:
        """Return the flux of magnitude `mag` at the zero point of this exposure."""
        return np.asarray(10 ** (0.4 * (self.zero_point - mag)))

    def compute_illumination(self, x: Array, y: Array) -> Array:
        """Return the unvignetted fraction of the flux at (`x`, `y`)."""
        cx, cy = self.pointing.center
        return 1 - self.vignetting * np.minimum(
            ((x - cx) ** 2 + (y - cy) ** 2) / (cx**2 + cy**2), 1
        )

    def compute_throughput(self, x: Array, y: Array) -> Array:
        """Return the fraction of a source's flux at (`x`, `y`) left by vignetting and cloud."""
        illumination = self.compute_illumination(x, y)
        return illumination * self.transmission(x, y) if self.transmission else illumination


def plan_exposure(config: Config, is_new: bool, epoch: int = 0) -> Exposure:
    """Return the conditions of a new frame or a reference.

    Epoch 0 follows `config`; later epochs have a random dither, seeing, sky and transparency.
    """
    rng = create_rng(config, "conditions", is_new, epoch)
    pointing = _make_pointing(config, is_new)
    angles = rng.uniform(0, 360, 4)
    seeing_factor, sky_offset, transparency = 1.0, 0.0, 1.0
    if epoch:
        pointing = pointing.translate(*rng.uniform(-_MAX_DITHER, _MAX_DITHER, 2))
        seeing_factor, sky_offset, transparency = rng.uniform((0.85, -0.3, 0.8), (1.25, 0.3, 1.0))
    scale = pointing.pixel_scale
    exposure_time = config.exposure if is_new else config.ref_exposure or config.exposure
    area = np.pi / 4 * config.aperture**2 * (1 - config.obstruction**2)
    zero_mag_flux = _PHOTON_RATE * _THROUGHPUT * area * exposure_time
    sky_mag = sky_offset + (config.new_sky if is_new else config.ref_sky)
    sky = zero_mag_flux * scale**2 * 10 ** (-0.4 * sky_mag)
    if sky >= config.saturation * config.gain:
        raise DataError(
            f"the sky saturates the {'new frame' if is_new else 'reference'}: "
            f"{sky / config.gain:.0f} counts per pixel, limit {config.saturation:g}; "
            "reduce the exposure time or the sky brightness"
        )
    seeing = (config.new_seeing if is_new else config.ref_seeing) * seeing_factor / scale
    optics = Optics(
        pointing.shape,
        scale,
        config.aperture,
        config.obstruction,
        seeing=seeing,
        moffat_beta=config.moffat_beta,
        ellipticity=config.new_ellipticity if is_new else config.ref_ellipticity,
        variation=config.new_psf_variation if is_new else config.ref_psf_variation,
        trail=config.trail * is_new,
        coma=config.coma * is_new,
        jump=config.guiding_jump * is_new,
        jump_fraction=config.jump_fraction,
        defocus=config.new_defocus if is_new else config.ref_defocus,
        halo=config.new_halo if is_new else config.ref_halo,
        halo_radius=config.halo_radius * seeing,
        spikes=config.spikes,
        spike_angle=config.spike_angle + config.spike_rotation * is_new,
        angles=angles,
    )
    transparency *= config.transparency if is_new else 1
    transmission = None
    if is_new and (config.cloud or config.flux_gradient):
        transmission = draw_transmission(create_rng(config, "transmission", epoch), config)
    return Exposure(
        is_new,
        epoch,
        _FIRST_MJD + (epoch if is_new else -365 - epoch),
        exposure_time,
        pointing,
        optics,
        float(2.5 * np.log10(zero_mag_flux * transparency)),
        float(sky),
        sky_mag,
        config.read_noise,
        config.vignetting,
        transmission,
    )


def _make_pointing(config: Config, is_new: bool) -> Pointing:
    matrix = np.diag([-1, 1]) * config.plate_scale / 3600
    pointing = Pointing(config.shape, config.ra, config.dec, matrix)
    if is_new:
        return pointing
    pointing = pointing.translate(config.shift_x, config.shift_y)
    parity = np.diag([-1 if config.flip else 1, 1])
    axes = make_rotation_matrix(config.rotation) @ parity * config.scale
    cubic = config.distortion / (np.hypot(*config.ref_shape) / 2) ** 3
    return replace(pointing, shape=config.ref_shape, matrix=pointing.matrix @ axes, cubic=cubic)


def compute_ideal_flux_error(ref: Exposure, new: Exposure, x: Array, y: Array) -> Array:
    """Return the 1σ flux error of the optimal filter at (`x`, `y`) on `new`, in its electrons.

    1 / error² = ∫ |P̂n|² |P̂r|² / (σn² |P̂r|² + σr² |P̂n|²) d²k / (2π)², where σn and σr are the sky
    noise of each frame in a common flux unit (Zackay, Ofek & Gal-Yam 2016).
    """
    scale = ref.pointing.pixel_scale / new.pointing.pixel_scale
    fwhm = max(new.optics.fwhm, ref.optics.fwhm * scale)
    core_fwhm = max(new.optics.core_fwhm, ref.optics.core_fwhm * scale)
    # The grid must resolve the OTF of the complete PSF and span that of its core.
    step, size = 2 * np.pi / (12 * fwhm), 64 * int(np.ceil(fwhm / (3 * core_fwhm)))
    ref_xy = new.pointing.to_frame(ref.pointing, x, y)
    new_flat, ref_flat = new.compute_illumination(x, y), ref.compute_illumination(*ref_xy)
    flux_ratio = (
        10 ** (0.4 * (new.zero_point - ref.zero_point)) * new.compute_throughput(x, y) / ref_flat
    )
    variances = (
        new.sky * new_flat + new.read_noise**2,
        (ref.sky * ref_flat + ref.read_noise**2) * (flux_ratio / scale) ** 2,
    )
    otfs = new.optics.sample_otfs(step, size), ref.optics.sample_otfs(step * scale, size)
    weights = new.optics.compute_node_weights(x, y), ref.optics.compute_node_weights(*ref_xy)
    multiplicity = np.r_[1, np.full(size // 2, 2)]  # of each column of a real FFT
    errors = np.empty(len(x))
    batch_size = 2**20 // size**2 or 1
    for start in range(0, len(x), batch_size):
        rows = slice(start, start + batch_size)
        noise_power = sum(
            variance[rows, None, None] / (np.abs(np.tensordot(weight[rows], otf, 1)) ** 2 + 1e-30)
            for variance, weight, otf in zip(variances, weights, otfs, strict=True)
        )
        errors[rows] = 2 * np.pi / step / np.sqrt((multiplicity / noise_power).sum(axis=(1, 2)))
    return errors
