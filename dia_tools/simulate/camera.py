"""Conversion of source flux to detector counts: sky, artifacts, noise and saturation."""

import numpy as np
from scipy.ndimage import gaussian_filter

from dia_tools.core.arrays import Array
from dia_tools.core.table import Table
from dia_tools.core.threads import parallel_map
from dia_tools.numerics.correlation import compute_smoothing_taps, smooth_separable
from dia_tools.numerics.stamps import FWHM_PER_SIGMA
from dia_tools.simulate import artifacts
from dia_tools.simulate.config import Config
from dia_tools.simulate.exposure import Exposure, create_rng
from dia_tools.simulate.field import Field, render_field

_STRIP_ROWS = 128  # limits the size of temporary arrays; each strip has its own noise generator


def expose_field(field: Field, exposure: Exposure) -> tuple[Array, Table]:
    """Return the pixels of `exposure` in integer counts (float32), and its artifact regions."""
    config, noise = field.config, exposure.noise
    key = exposure.is_new, exposure.epoch
    ray_rng, hot_rng, trail_rng, ghost_rng, sky_rng = create_rng(config, "artifacts", *key).spawn(5)
    pixel_rng, column_rng = create_rng(config, "detector").spawn(2)

    image = render_field(field, exposure)
    strips = [slice(row, row + _STRIP_ROWS) for row in range(0, len(image), _STRIP_ROWS)]
    if exposure.transmission:
        for rows in strips:
            image[rows] *= exposure.transmission(*_get_coordinates(image, rows))
    regions = artifacts.add_satellites(image, trail_rng, config.satellites, exposure)
    regions.append(artifacts.add_ghosts(image, ghost_rng, config.ghosts, exposure))
    gradient = config.sky_gradient / max(image.shape) * np.exp(2j * np.pi * sky_rng.random())
    for rows in strips:
        _add_sky(image, rows, exposure, gradient)
    regions += artifacts.add_bad_columns(image, column_rng, config.bad_columns, noise)
    if config.ref_dips and not exposure.is_new:
        dip_rng = create_rng(config, "dips")
        regions.append(artifacts.add_dips(image, dip_rng, config.ref_dips, exposure))
    charge = np.zeros_like(image) if config.artifact_blur else image
    regions.append(artifacts.add_hot_pixels(charge, pixel_rng, hot_rng, config.hot_pixels, noise))
    regions += artifacts.add_cosmic_rays(charge, ray_rng, config.cosmic_rays, noise)
    if config.artifact_blur:
        image += gaussian_filter(charge, config.artifact_blur / FWHM_PER_SIGMA, mode="constant")

    rngs = create_rng(config, "noise", *key).spawn(len(strips))
    parallel_map(lambda n: _add_noise(image[strips[n]], rngs[n], config), range(len(strips)))
    full_well = config.saturation * config.gain
    row, column = np.nonzero(image >= full_well)
    regions.append(artifacts.make_regions("saturation", column, row, 1))
    if config.bleeds:
        regions.append(artifacts.apply_bleeding(image, full_well))
    regions.append(_make_spike_regions(field, exposure))
    image /= config.gain
    np.minimum(image, config.saturation, out=image)
    correlation = config.new_correlation if exposure.is_new else config.ref_correlation
    if correlation:
        image = smooth_separable(image, *[compute_smoothing_taps(correlation)] * 2)
    return np.rint(image, out=image), Table.concatenate(regions)


def _get_coordinates(image: Array, rows: slice) -> tuple[Array, Array]:
    return np.arange(image.shape[1]), np.arange(image.shape[0])[rows, None]


def _add_sky(image: Array, rows: slice, exposure: Exposure, gradient: complex) -> None:
    """Add the sky, with a fractional `gradient` per pixel, to `rows`, then apply vignetting."""
    x, y = _get_coordinates(image, rows)
    cx, cy = exposure.pointing.center
    image[rows] += exposure.sky * (1 + gradient.real * (x - cx) + gradient.imag * (y - cy))
    if exposure.vignetting:
        image[rows] *= exposure.compute_illumination(x, y)


def _add_noise(strip: Array, rng: np.random.Generator, config: Config) -> None:
    strip[:] = rng.poisson(np.clip(strip, 0, 1e15))
    strip += config.read_noise * rng.standard_normal(strip.shape, np.float32)


def _make_spike_regions(field: Field, exposure: Exposure) -> Table:
    """Return regions, one FWHM apart, along each diffraction spike above a third of the noise."""
    optics, stars = exposure.optics, field.stars
    x, y = field.new.pointing.to_frame(exposure.pointing, stars["x"], stars["y"])
    contrast = exposure.compute_electrons(stars["mag"]) / (exposure.noise / 3)
    length = np.minimum(optics.compute_spike_length(contrast), 360)
    counts = np.maximum(length // optics.fwhm - 3, 0).astype(int)
    star_index = np.repeat(np.arange(len(x)), counts)
    step_index = np.arange(len(star_index)) - np.repeat(np.cumsum(counts) - counts, counts)
    distance = (step_index + 4) * optics.fwhm
    directions = np.exp(1j * np.radians(optics.spike_angle + np.array([0, 90, 180, 270])))
    points = ((x + 1j * y)[star_index, None] + distance[:, None] * directions).ravel()
    return artifacts.make_regions("spike", points.real, points.imag, optics.fwhm)
