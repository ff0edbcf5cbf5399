"""Decorrelation and matched filters for a PSF-matched difference.

With U and V the matching's filters and Δ = σn² |Û|² + σr² |V̂|² the noise power of U ⊗ N - V ⊗ R,

    ψ̂ = √(Δ(0) / Δ) decorrelates it, and q̂ = (Û P̂n)* / Δ is its matched filter.

q ⊗ U and q ⊗ V are Zackay's kn and kr, so this gives S_corr for any method. The filters are the
same for every tile and spatial variation is a smooth mesh, so tile boundaries are continuous.
"""

from dataclasses import dataclass

import numpy as np

from dia_tools.core.arrays import Array, Shape
from dia_tools.core.image import Pair
from dia_tools.core.kernel import KernelField, Psf, evaluate_monomials
from dia_tools.core.mesh import Mesh
from dia_tools.numerics.fourier import get_fast_length, invert_spectra, transform_kernels
from dia_tools.numerics.stamps import make_taper, resize_stamps
from dia_tools.subtract.matching import Matching

_NODES_PER_AXIS = 6
_MIN_EFFICIENCY = 0.995  # fraction of the optimal S/N above which no further mode is added
_MAX_MODES = 2


@dataclass(frozen=True)
class VarianceFilter:
    """A squared filter for variance propagation: its sum times a separable profile."""

    total: Mesh
    x_taps: Array  # each sums to 1
    y_taps: Array


@dataclass(frozen=True)
class Filters:
    whitening: Array  # ψ
    matched: Array  # (1 + modes, size, size): the mean of q, then its principal components
    mode_weights: list[Mesh]
    pixel_scale: Mesh  # converts ψ ⊗ (U ⊗ N - V ⊗ R) to the units of the new frame
    flux_scale: Mesh  # converts q ⊗ (U ⊗ N - V ⊗ R) to total flux in those units
    flux_per_level: Mesh  # flux response to a uniform difference of 1
    pixel_variance: tuple[VarianceFilter, VarianceFilter]  # (new, reference)
    flux_variance: tuple[VarianceFilter, VarianceFilter]
    psf: Psf  # of the whitened difference


def design_filters(pair: Pair, matching: Matching, new_psf: Psf) -> Filters:
    """Return the filters for `matching`, with its kernels normalized to unit central sum."""
    shape, radius = pair.new.shape, matching.radius
    noise_ratio = pair.ref.noise.median * matching.flux_ratio / pair.new.noise.median
    x, y = (
        values.ravel()
        for values in Mesh(np.empty((_NODES_PER_AXIS, _NODES_PER_AXIS)), shape).get_cell_centers()
    )
    fft_size = get_fast_length(max(2 * new_psf.radius + radius + 2, 4 * radius + 2))

    def compute_spectra(kernels: Array) -> Array:
        return transform_kernels(kernels, (fft_size, fft_size))

    def make_mesh(values: Array) -> Mesh:
        return Mesh(values.reshape(_NODES_PER_AXIS, _NODES_PER_AXIS), shape)

    def compute_node_spectra(field: KernelField, unit_sum: bool) -> Array:
        terms = compute_spectra(field.terms / (field.terms[0].sum() if unit_sum else 1))
        return np.tensordot(field.evaluate_monomials(x, y), terms, 1)

    u, v = compute_node_spectra(matching.new, True), compute_node_spectra(matching.ref, True)
    source = u * compute_node_spectra(new_psf, False)
    new_noise, ref_noise = (
        image.noise.at(x, y)[:, None, None] / image.noise.median for image in (pair.new, pair.ref)
    )
    power = np.abs(new_noise * u) ** 2 + np.abs(noise_ratio * ref_noise * v) ** 2
    power = np.maximum(power, 1e-3 * power[:, :1, :1])
    mean_power = np.mean(power / power[:, :1, :1], axis=0)
    whitening = invert_spectra(mean_power**-0.5, radius) * make_taper(radius, 0.5)
    whitening /= whitening.sum()
    psi = compute_spectra(whitening)

    ideal = invert_spectra(source.conj() / power, radius) * make_taper(radius, 0.6)
    profile = invert_spectra(source, radius)[:, ::-1, ::-1]
    matched, weights = _compute_modes(ideal, profile)
    node_filters = np.tensordot(weights, matched, 1)
    flux_scale = 1 / np.sum(node_filters * profile, axis=(1, 2))
    pixel_scale = 1 / u[:, 0, 0].real
    to_pixels, to_flux = (
        psi * pixel_scale[:, None, None],
        compute_spectra(node_filters) * flux_scale[:, None, None],
    )

    def make_variance_filters(shared_spectrum: Array) -> tuple[VarianceFilter, VarianceFilter]:
        new, ref = (
            _make_variance_filter(invert_spectra(shared_spectrum * kernel, radius) ** 2, shape)
            for kernel in (u, v)
        )
        return new, ref

    psfs = invert_spectra(source * to_pixels, new_psf.radius)
    order = min(new_psf.order + matching.new.order, 4)
    terms = np.tensordot(np.linalg.pinv(evaluate_monomials(x, y, shape, order)), psfs, 1)
    return Filters(
        whitening,
        matched,
        [make_mesh(values) for values in weights.T[1:]],
        make_mesh(pixel_scale),
        make_mesh(flux_scale),
        make_mesh(to_flux[:, 0, 0].real / pixel_scale),
        make_variance_filters(to_pixels),
        make_variance_filters(to_flux),
        KernelField(resize_stamps(terms, new_psf.radius), shape),
    )


def _compute_modes(ideal: Array, profile: Array) -> tuple[Array, Array]:
    """Return the principal components that approximate the `ideal` filters, and their weights."""
    flat = (ideal / np.sum(ideal * profile, axis=(1, 2), keepdims=True)).reshape(len(ideal), -1)
    mean = flat.mean(axis=0)
    _, vectors = np.linalg.eigh((flat - mean) @ (flat - mean).T)
    weights, filters = np.ones((len(flat), 1)), mean[None]
    for vector in vectors.T[::-1][:_MAX_MODES]:
        node_filters = weights @ filters
        efficiency = (
            np.sum(node_filters * flat, axis=1)
            / np.linalg.norm(node_filters, axis=1)
            / np.linalg.norm(flat, axis=1)
        )
        if efficiency.mean() > _MIN_EFFICIENCY:
            break
        weights, filters = (
            np.column_stack([weights, vector]),
            np.vstack([filters, vector @ (flat - mean)]),
        )
    return filters.reshape(-1, *ideal.shape[1:]), weights


def _make_variance_filter(squared: Array, shape: Shape) -> VarianceFilter:
    def compute_taps(marginal: Array) -> Array:
        marginal = marginal / marginal.sum()
        trim = min(
            int(np.searchsorted(np.cumsum(marginal + marginal[::-1]), 0.003)), len(marginal) // 2
        )
        trimmed = marginal[trim : len(marginal) - trim][::-1]  # OpenCV correlates
        return (trimmed / trimmed.sum()).astype(np.float32)

    total = Mesh(squared.sum(axis=(1, 2)).reshape(_NODES_PER_AXIS, _NODES_PER_AXIS), shape)
    return VarianceFilter(
        total, compute_taps(squared.sum(axis=(0, 1))), compute_taps(squared.sum(axis=(0, 2)))
    )
