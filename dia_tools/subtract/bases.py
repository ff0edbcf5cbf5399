"""Basis functions for the matching kernel."""

from dataclasses import dataclass, replace

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.kernel import list_exponents
from dia_tools.numerics.field_fit import FieldModel
from dia_tools.numerics.fourier import get_fast_length, invert_spectra, transform_kernels
from dia_tools.numerics.stamps import FWHM_PER_SIGMA, make_offsets, make_taper

SPECTRUM_NOISE = 0.01  # of a measured PSF, relative to its sum

type Gaussians = tuple[tuple[float, int], ...]  # σ in pixels, polynomial degree


@dataclass(frozen=True)
class Basis:
    """Kernel basis functions in order of importance.

    The first sums to 1 and the others to 0, which decouples the flux scale from the kernel shape.
    """

    functions: Array  # (n, size, size)
    penalty: Array  # (n,) regularization weight of each squared coefficient
    models: tuple[FieldModel, ...]  # candidates for model selection, simplest first
    varying_sizes: tuple[int, ...]  # candidate counts of spatially varying leading functions

    def prepend(self, function: Array) -> Basis:
        """Return the basis with `function` first, unpenalized and included in every model."""
        return Basis(
            _normalize_sums(np.concatenate([function[None], self.functions])),
            np.append(0, self.penalty),
            tuple(replace(model, size=model.size + 1) for model in self.models),
            tuple(size + 1 for size in self.varying_sizes),
        )


def compute_psf_ratio(target: Array, source: Array, radius: int) -> Array:
    """Return the Wiener-filtered kernel P̂t / P̂s, for shapes that no smooth basis represents."""
    size = get_fast_length(max(len(target), len(source)) + 2 * radius)
    target, source = (transform_kernels(psf, (size, size)) for psf in (target, source))
    ratio = target * source.conj() / (np.abs(source) ** 2 + SPECTRUM_NOISE**2)
    return invert_spectra(ratio, radius) * make_taper(radius, 0.8)


def make_gaussian_basis(radius: int, target_fwhm: float, source_fwhm: float) -> Basis:
    """Return Gaussians times polynomials (Alard & Lupton 1998), scaled to the two FWHMs."""
    return make_polynomial_gaussians(radius, choose_gaussians(radius, target_fwhm, source_fwhm))


def choose_gaussians(radius: int, target_fwhm: float, source_fwhm: float) -> Gaussians:
    """Return (σ, degree) of four Gaussians for matching `source_fwhm` to `target_fwhm`."""
    target, source = target_fwhm / FWHM_PER_SIGMA, source_fwhm / FWHM_PER_SIGMA
    matching_sigma = np.sqrt(max(target**2 - source**2, 0))
    min_sigma = max(0.5, 0.55 * matching_sigma, 0.3 * source)
    widths = np.geomspace(min_sigma, max(radius / 2.6, 3 * min_sigma), 4)
    return tuple(zip(widths, (4, 6, 4, 2), strict=True))


def make_polynomial_gaussians(
    radius: int, gaussians: Gaussians, first: Array | None = None, tapered: bool = True
) -> Basis:
    """Return the basis exp(-r² / 2σ²) xⁱ yʲ, i + j ≤ degree, preceded by `first` if given."""
    dx, dy = make_offsets(radius)
    window = make_taper(radius, 0.8) if tapered else np.ones((2 * radius + 1,) * 2)
    ranked = [] if first is None else [(-1.0, first)]
    for index, (sigma, degree) in enumerate(gaussians):
        gaussian = np.exp(-(dx**2 + dy**2) / (2 * sigma**2)) * window
        for i, j in list_exponents(degree):
            # Order: circular functions, then low-degree terms of the Gaussian of index 1.
            rank = i + j + (0.0 if index == min(1, len(gaussians) - 1) or not i + j else 1.5)
            ranked.append((rank, gaussian * (dx / sigma) ** i * (dy / sigma) ** j))
    ranked.sort(key=lambda entry: entry[0])
    functions = _normalize_sums(np.array([function for _, function in ranked]))
    # Orthonormalize in order; narrow high-degree functions are linearly dependent on the grid.
    flat = functions[1:].reshape(len(functions) - 1, (2 * radius + 1) ** 2)
    flat = flat / np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), 1e-30)
    padded = np.pad(flat.T, ((0, len(flat)), (0, 0)))  # QR needs rows >= columns for small kernels
    is_independent = np.abs(np.linalg.qr(padded).R.diagonal()) > 1e-5
    functions = np.concatenate(
        [functions[:1], np.linalg.qr(flat[is_independent].T)[0].T.reshape(-1, *window.shape)]
    )
    ranks = np.array([rank for rank, _ in ranked])[np.append(True, is_independent)]
    sizes = sorted(
        {int(np.sum(ranks <= max_rank)) for max_rank in (-1, 1, 2, 3.5, 5, np.inf)} - {0}
    )
    varying_sizes = sorted({int(np.sum(ranks <= max_rank)) for max_rank in (2, 3.5, 5)})
    return Basis(
        functions, np.zeros(len(functions)), tuple(map(FieldModel, sizes)), tuple(varying_sizes)
    )


def make_delta_basis(radius: int, target_fwhm: float, source_fwhm: float) -> Basis:
    """Return a basis with one parameter per pixel (Bramich 2008) and a curvature penalty.

    In the wings, spline nodes replace pixels (the mixed resolution of Bramich et al. 2013). The
    functions are the eigenvectors of the penalty, smoothest first.
    """
    nodes = _compute_nodes(radius, max(target_fwhm, source_fwhm))
    splines = _make_cardinal_splines(nodes, radius)
    inside = np.hypot(nodes[:, None], nodes) <= radius
    functions = np.einsum("ai,bj->abij", splines, splines)[inside] * make_taper(radius, 0.8)
    padded = np.pad(functions, ((0, 0), (1, 1), (1, 1)))
    curvature = np.diff(padded, 2, axis=1)[:, :, 1:-1] + np.diff(padded, 2, axis=2)[:, 1:-1]
    # Kernels have a sharp core and smooth wings, so the curvature penalty grows with radius.
    dx, dy = make_offsets(radius)
    core_radius = max(np.sqrt(max(target_fwhm**2 - source_fwhm**2, 0)), 0.4 * source_fwhm, 1.0)
    radial_weight = 1 + (dx**2 + dy**2) / core_radius**2
    weighted_curvature = (curvature * radial_weight**1.5).reshape(len(functions), -1)
    flat = (functions * radial_weight**0.25).reshape(len(functions), -1)
    whitening = np.linalg.inv(np.linalg.cholesky(flat @ flat.T))
    penalty, vectors = np.linalg.eigh(
        whitening @ (weighted_curvature @ weighted_curvature.T) @ whitening.T
    )
    functions = _normalize_sums(np.tensordot(vectors.T @ whitening, functions, 1))
    penalty = np.append(0, penalty[1:] / penalty.mean())
    models = tuple(
        FieldModel(len(functions), strength) for strength in (100.0, 3.0, 0.3, 3e-2, 3e-4, 3e-6)
    )
    return Basis(functions, penalty, models, (15, 32, 56))


def _normalize_sums(functions: Array) -> Array:
    """Scale `functions[0]` to sum 1 and subtract multiples of it so that the others sum to 0."""
    first = functions[:1] / functions[0].sum()
    return np.concatenate([first, functions[1:] - functions[1:].sum((1, 2), keepdims=True) * first])


def _compute_nodes(radius: int, fwhm: float) -> Array:
    """Return spline node offsets: 1 pixel apart in the core, geometrically spaced outside."""
    nodes = [0]
    while nodes[-1] < radius - 1:
        nodes.append(nodes[-1] + max(1, round(nodes[-1] * (0.42 if fwhm < 6 else 0.5))))
    nodes[-1] = min(nodes[-1], radius)
    return np.array([-node for node in nodes[:0:-1]] + nodes)


def _make_cardinal_splines(nodes: Array, radius: int) -> Array:
    """Return (nodes, pixels) minimum-curvature splines, 1 at one node and 0 at the others."""
    size = 2 * radius + 1
    free_indices = np.setdiff1d(np.arange(size), nodes + radius)
    second_difference = np.diff(np.eye(size), 2, axis=0)
    splines = np.eye(size)[nodes + radius]
    splines[:, free_indices] = -np.linalg.lstsq(
        second_difference[:, free_indices], second_difference[:, nodes + radius]
    )[0].T
    return splines
