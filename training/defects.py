"""Unmasked artifacts that are added to a finished frame. Each function returns its regions."""

from dataclasses import dataclass

import cv2
import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.numerics.sources import find_local_maxima
from dia_tools.numerics.stamps import FWHM_PER_SIGMA, resize_stamps, shift_stamps
from dia_tools.simulate import artifacts
from dia_tools.simulate.population import draw_log_uniform
from dia_tools.simulate.render import add_stamps

_MIN_RESOLVED_FWHM = 2.4  # pixels; below it, a resampled cosmic ray has the shape of a star
_MAX_GLINT_PERIOD = 45  # pixels; dia-detect measures no longer period


@dataclass(frozen=True)
class Canvas:
    """Writable pixels, with the scales that determine the size and brightness of an artifact."""

    pixels: Array
    psf: Array
    fwhm: float
    noise: float  # σ of a pixel of the difference

    def draw_position(self, rng):
        return complex(*rng.uniform(0.1, 0.9, 2) * self.pixels.shape[::-1])

    def draw_stars(self, rng, count):
        """Return the (row, column) of at most `count` random peaks above 15σ."""
        signal = self.pixels - np.median(self.pixels)
        return rng.permutation(np.argwhere(find_local_maxima(signal, 15 * self.noise, 2)))[:count]

    def add_point_sources(self, positions, snr):
        """Add the PSF at the complex `positions`, with the matched-filter S/N `snr`."""
        x, y = positions.real, positions.imag
        psf = resize_stamps(self.psf, int(3 * self.fwhm) + 2)
        stamps = shift_stamps(psf[None], x - np.rint(x), y - np.rint(y))
        flux = np.broadcast_to(snr * self.noise / np.linalg.norm(psf), x.shape)
        add_stamps(self.pixels, stamps * flux[:, None, None], x, y)


def add_cosmic_rays(canvas, rng, count):
    """Add cosmic rays and hot pixels, at random blurred by bilinear resampling."""
    charge = np.zeros_like(canvas.pixels)
    regions = artifacts.add_cosmic_rays(charge, rng, count, canvas.noise * rng.uniform(0.3, 1))
    regions.append(artifacts.add_hot_pixels(charge, rng, rng, rng.poisson(count / 2), canvas.noise))
    if canvas.fwhm > _MIN_RESOLVED_FWHM and rng.random() < 0.5:
        dx, dy = rng.random(2)
        charge = cv2.sepFilter2D(charge, -1, np.array([dx, 1 - dx]), np.array([dy, 1 - dy]))
    canvas.pixels[:] += charge
    return regions


def add_blobs(canvas, rng, count):
    """Add negative blobs (cold pixels, dust, crosstalk) and positive ones of non-stellar width."""
    regions, fwhm = [], canvas.fwhm
    for kind in rng.choice(["cold_spot", "shadow", "blob"], count):
        if kind == "blob":
            width = fwhm * rng.choice([rng.uniform(0.3, 0.55), rng.uniform(1.9, 4)])
        else:
            width = rng.uniform(0.5, 1.5) if kind == "cold_spot" else fwhm * rng.uniform(0.8, 3)
        center = canvas.draw_position(rng)
        box, shape = _render_blob(canvas, rng, center, width)
        flux = draw_log_uniform(rng, 6, 60) * 2.5 * max(fwhm, width) * canvas.noise
        canvas.pixels[box] += (1 if kind == "blob" else -1) * flux * shape / max(shape.sum(), 1e-6)
        regions.append(artifacts.make_regions(kind, [center.real], [center.imag], width))
    return regions


def add_cold_clusters(canvas, rng, count):
    """Add sharp-edged clusters of 2 to 20 low pixels, as detector defects produce."""
    regions, (height, width) = [], canvas.pixels.shape
    for _ in range(count):
        steps = rng.choice([1, -1, 1j, -1j], round(draw_log_uniform(rng, 2, 20)))
        path = canvas.draw_position(rng) + np.cumsum(steps)
        x, y = path.real.astype(int).clip(0, width - 1), path.imag.astype(int).clip(0, height - 1)
        depth = draw_log_uniform(rng, 3, 40) * rng.uniform(0.4, 1, len(x))
        canvas.pixels[y, x] -= depth * canvas.noise
        regions.append(artifacts.make_regions("cold_spot", x, y, 1))
    return regions


def add_bad_star_pixels(canvas, rng, count):
    """Lower pixels in the cores of bright stars, as dead pixels and a stack's clipping do."""
    signal, regions = canvas.pixels - np.median(canvas.pixels), []
    for peak in canvas.draw_stars(rng, count):
        offsets = rng.normal(0, canvas.fwhm / 3, (rng.integers(1, 2 + canvas.fwhm), 2))
        y, x = np.rint(peak + offsets).astype(int).clip(0, np.subtract(signal.shape, 1)).T
        canvas.pixels[y, x] -= signal[y, x] * rng.uniform(0.4, 1, len(x))
        regions.append(artifacts.make_regions("bad_star_pixel", x, y, 1))
    return regions


def add_halos(canvas, rng, count):
    """Add broad, elliptical halos to bright stars, as scattering in cloud or dew does."""
    signal, regions = canvas.pixels - np.median(canvas.pixels), []
    for y, x in canvas.draw_stars(rng, count):
        width = canvas.fwhm * rng.uniform(1.5, 3)
        center = complex(x, y) + complex(*rng.normal(0, canvas.fwhm / 4, 2))
        box, shape = _render_blob(canvas, rng, center, width)
        canvas.pixels[box] += signal[y, x] * draw_log_uniform(rng, 0.03, 0.5) * shape
        regions.append(artifacts.make_regions("halo", [x], [y], width))
    return regions


def add_streaks(canvas, rng, count):
    """Add row and column segments with a positive or negative offset."""
    regions, size = [], min(canvas.pixels.shape)
    for _ in range(count):
        length = min(int(canvas.fwhm * draw_log_uniform(rng, 3, 20)), size - 1)
        line, start = rng.integers(0, size - length, 2)
        indices, line = start + np.arange(length), np.full(length, line)
        x, y = (indices, line) if rng.random() < 0.3 else (line, indices)
        canvas.pixels[y, x] += rng.choice([-1, 1]) * draw_log_uniform(rng, 4, 40) * canvas.noise
        regions.append(artifacts.make_regions("bad_column", x, y, 1))
    return regions


def add_glints(canvas, rng, count):
    """Add periodic chains of flashes from tumbling satellites, at random on a continuous trail."""
    regions, length = [], np.hypot(*canvas.pixels.shape)
    for _ in range(count):
        period = min(canvas.fwhm * rng.uniform(2, 11.5), _MAX_GLINT_PERIOD)
        origin, direction = canvas.draw_position(rng), np.exp(2j * np.pi * rng.random())
        flashes = np.arange(-(length // period), length // period + 1) * period
        snr = draw_log_uniform(rng, 6, 100)
        flash_snr = snr * rng.lognormal(0, rng.uniform(0, 0.5), len(flashes))
        canvas.add_point_sources(origin + direction * flashes, flash_snr)
        path = origin + direction * np.arange(-length, length, canvas.fwhm / 2)
        if rng.random() < 0.5:
            canvas.add_point_sources(path, snr * rng.uniform(0, 0.08))
        regions.append(artifacts.make_regions("glint", path.real, path.imag, canvas.fwhm / 2))
    return regions


def add_trails(canvas, rng, count):
    """Add continuous trails of satellites, meteors and diffraction spikes, of 4 FWHM or more."""
    regions = []
    for _ in range(count):
        offsets = np.arange(-1, 1, 0.6 / draw_log_uniform(rng, 4, 40))
        offsets *= canvas.fwhm / (3 * (offsets[1] - offsets[0]))
        path = canvas.draw_position(rng) + np.exp(2j * np.pi * rng.random()) * offsets
        canvas.add_point_sources(path, draw_log_uniform(rng, 1, 15))
        regions.append(artifacts.make_regions("satellite", path.real, path.imag, canvas.fwhm))
    return regions


def add_ghosts(canvas, rng, count):
    """Add annular pupil images with a sharp edge and an uneven surface brightness."""
    regions = []
    for _ in range(count):
        center, radius = canvas.draw_position(rng), canvas.fwhm * draw_log_uniform(rng, 1.5, 15)
        box, dx, dy = artifacts.make_cutout_grid(
            canvas.pixels, center.real, center.imag, radius + 3
        )
        offset = (dx + 1j * dy) * np.exp(2j * np.pi * rng.random()) / radius
        is_inside = (np.abs(offset) < 1) & (np.abs(offset) > rng.uniform(0, 0.9))
        level = canvas.noise * draw_log_uniform(rng, 1, 10) * (1 + rng.random() * offset.real)
        canvas.pixels[box] += cv2.GaussianBlur(level * is_inside, (0, 0), canvas.fwhm / 3)
        regions.append(artifacts.make_regions("ghost", [center.real], [center.imag], radius))
    return regions


def add_dips(canvas, rng, count):
    """Add negative images of the PSF, as crosstalk and stars in a sky flat produce."""
    positions = np.array([canvas.draw_position(rng) for _ in range(count)])
    canvas.add_point_sources(positions, -draw_log_uniform(rng, 6, 40, count))
    return [artifacts.make_regions("dip", positions.real, positions.imag, canvas.fwhm)]


def add_random_defects(canvas, rng, rates):
    """Add each kind of defect in `rates`, which maps its function to (probability, mean count)."""
    return [
        region
        for add_defects, (probability, mean_count) in rates.items()
        if rng.random() < probability
        for region in add_defects(canvas, rng, 1 + rng.poisson(mean_count - 1))
    ]


def _render_blob(canvas, rng, center, width):
    """Return the box and the unit-peak profile of an elliptical Gaussian of FWHM `width`."""
    box, dx, dy = artifacts.make_cutout_grid(canvas.pixels, center.real, center.imag, 3 * width + 3)
    rotated = (dx + 1j * dy) * np.exp(2j * np.pi * rng.random()) / (width / FWHM_PER_SIGMA)
    return box, np.exp(-(rotated.real**2 + (rotated.imag * rng.uniform(1, 1.5)) ** 2) / 2)
