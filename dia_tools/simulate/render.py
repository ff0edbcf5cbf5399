"""Batched rendering of sources from GalSim's Fourier transforms of the PSF and galaxy profiles.

One `drawImage` call per source would take minutes for a crowded frame. Each source gets the
smallest stamp at whose edge it is far below the noise. Flux beyond the edge wraps around.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import scipy.fft

from dia_tools.core.arrays import Array
from dia_tools.simulate.galsim_loader import load_galsim
from dia_tools.simulate.optics import Optics

_STAMP_SIZES = (16, 32, 64, 128, 256, 512)
_EDGE_LEVEL = 0.02  # maximum brightness at a stamp edge, in units of the sky noise
_ALIAS_LEVEL = 0.3  # maximum amplitude at omitted frequencies, in units of the sky noise
_MAX_OVERSAMPLING = 6
_MAX_FFT_SIZE = 1280  # samples per axis
_MAX_COVERAGE = 8  # total area of enlarged stamps / frame area, per stamp size; bounds the cost
_BATCH_PIXELS = 1 << 18
_SERSIC_B = {1: 1.678, 4: 7.669}  # the profile is exp(-b (r / half-light radius)^(1/n))


@dataclass(frozen=True)
class Component:
    """The disks (Sérsic index 1) or the bulges (index 4) of a list of galaxies."""

    sersic: int
    flux_fraction: Array  # of each galaxy's flux
    axes: Array  # (n, 2, 2): maps the unit circle to the half-light ellipse, pixels


def draw_sources(
    image: Array,
    optics: Optics,
    x: Array,
    y: Array,
    flux: Array,
    noise: float,
    components: tuple[Component, ...] = (),
) -> None:
    """Add point sources to `image`, or galaxies if `components` is given.

    `noise`, in the units of `flux`, sets the rendering accuracy.
    """
    contrast = np.abs(flux) / noise
    extent = 2.5 * optics.fwhm + _compute_galaxy_extent(contrast, components)
    distance_outside = np.maximum(
        np.maximum(-x, x - image.shape[1]), np.maximum(-y, y - image.shape[0])
    )
    pending = np.argsort(-contrast, kind="stable")
    pending = pending[contrast[pending] > 0]
    for size in _STAMP_SIZES:
        if not len(pending):
            break
        is_truncated = contrast[pending] * _estimate_edge_brightness(optics, size) > _EDGE_LEVEL
        is_truncated[max(_MAX_COVERAGE * image.size // (2 * size) ** 2, 8) :] = False
        # At the FFT size limit, oversampling the core takes priority over a larger stamp.
        if 2 * size * _select_oversampling(optics, contrast[pending[0]], size) > _MAX_FFT_SIZE:
            is_truncated[:] = False
        is_deferred = (is_truncated | (extent[pending] > size / 2)) & (size < _STAMP_SIZES[-1])
        rows, pending = pending[~is_deferred], pending[is_deferred]
        rows = rows[distance_outside[rows] < size / 2]
        if not len(rows):
            continue
        oversampling = _select_oversampling(optics, contrast[rows[0]], size)
        batch_count = min(len(rows) * (size * oversampling) ** 2 // _BATCH_PIXELS + 1, len(rows))
        for batch in np.array_split(rows, batch_count):
            subset = [
                Component(c.sersic, c.flux_fraction[batch], c.axes[batch]) for c in components
            ]
            stamps = _render_stamps(
                optics, x[batch], y[batch], flux[batch], subset, size, oversampling
            )
            add_stamps(image, stamps, x[batch], y[batch])


def _compute_galaxy_extent(contrast: Array, components: tuple[Component, ...]) -> Array:
    """Return the radius in pixels at which each galaxy falls to `_EDGE_LEVEL`."""
    extent = np.zeros(len(contrast))
    for component in components:
        b, radius = _SERSIC_B[component.sersic], np.linalg.norm(component.axes, 2, axis=(1, 2))
        area = np.abs(np.linalg.det(component.axes)) * {1: 11.9, 4: 22.7}[component.sersic]
        half_light_contrast = contrast * component.flux_fraction / area / _EDGE_LEVEL
        radii = np.maximum(1 + np.log(half_light_contrast + 1e-9) / b, 0) ** component.sersic
        extent = np.maximum(extent, radius * radii)
    return extent


def _estimate_edge_brightness(optics: Optics, size: int) -> float:
    """Return the brightness of the wings, halo and spikes of a unit-flux star at `size` / 2."""
    radius, width = size / 2, optics.fwhm
    wings = 0.02 / radius**2 * (2 * width / radius) ** 1.5
    scale = optics.halo_radius / _SERSIC_B[1]
    halo = optics.halo * float(np.exp(-radius / scale)) / (2 * np.pi * scale**2)
    return wings + halo + float(optics.compute_spike_length(1.0) / radius) ** 2


def _select_oversampling(optics: Optics, contrast: float, size: int) -> int:
    """Return the oversampling factor that limits aliasing at flux / noise = `contrast`."""
    for oversampling in range(1, _MAX_OVERSAMPLING):
        aliasing = contrast * optics.compute_otf_bound(oversampling * np.pi)
        if aliasing < _ALIAS_LEVEL or size * oversampling >= _MAX_FFT_SIZE:
            return oversampling
    return _MAX_OVERSAMPLING


def _render_stamps(
    optics: Optics,
    x: Array,
    y: Array,
    flux: Array,
    components: list[Component],
    size: int,
    oversampling: int,
) -> Array:
    step, fft_size = 2 * np.pi / size, size * oversampling
    kx = (np.arange(fft_size // 2 + 1) * step).astype(np.float32)[None, None, :]
    ky = (np.fft.fftfreq(fft_size, 1 / fft_size) * step).astype(np.float32)[None, :, None]
    otfs = optics.sample_otfs(step, fft_size)
    amplitudes = (flux[:, None] * oversampling**2).astype(np.float32)
    weights = optics.compute_node_weights(x, y) * amplitudes
    spectra = np.dot(weights, otfs.reshape(len(otfs), -1).view(np.float32))
    spectra = spectra.view(np.complex64).reshape(len(x), fft_size, -1)
    if components:
        spectra *= sum(_sample_galaxy_transform(component, kx, ky) for component in components)
    for k, position in ((kx, x), (ky, y)):
        stamp_position = position - np.rint(position) + size // 2
        spectra *= np.exp(-1j * k * stamp_position[:, None, None]).astype(np.complex64)
    # Summing the aliases along y equals decimating the rows, with a smaller FFT.
    spectra = spectra.reshape(len(x), oversampling, size, -1).sum(axis=1) / np.float32(oversampling)
    return scipy.fft.irfft2(spectra, (size, fft_size), overwrite_x=True)[:, :, ::oversampling]


def _sample_galaxy_transform(component: Component, kx: Array, ky: Array) -> Array:
    axes = component.axes.astype(np.float32)[..., None, None]
    k2 = sum((axes[:, 0, i] * kx + axes[:, 1, i] * ky) ** 2 for i in (0, 1))
    table, samples_per_unit = _tabulate_sersic_transform(component.sersic)
    index = np.minimum(np.sqrt(np.sqrt(k2)) * samples_per_unit + 0.5, len(table) - 1)
    return table[index.astype(np.int32)] * component.flux_fraction.astype(np.float32)[:, None, None]


@cache
def _tabulate_sersic_transform(sersic: int) -> tuple[Array, float]:
    """Return the transform for unit half-light radius, uniform in √k, and samples per unit √k."""
    galsim = load_galsim()
    profile = {1: galsim.Exponential, 4: galsim.DeVaucouleurs}[sersic](half_light_radius=1)
    roots = np.linspace(0, 1, 500) ** 2 * 16
    values = [profile.kValue(root**2, 0).real for root in roots]
    steps = np.arange(1 << 17) / 8192
    return galsim.LookupTable(roots, values)(steps).astype(np.float32), 8192.0


def add_stamps(image: Array, stamps: Array, x: Array, y: Array) -> None:
    size = stamps.shape[-1]
    lefts, bottoms = ((np.rint(position).astype(int) - size // 2).tolist() for position in (x, y))
    for stamp, left, bottom in zip(stamps, lefts, bottoms, strict=True):
        target = image[max(bottom, 0) : max(bottom + size, 0), max(left, 0) : max(left + size, 0)]
        row, column = max(-bottom, 0), max(-left, 0)
        target += stamp[row : row + target.shape[0], column : column + target.shape[1]]
