"""Conversion of the kernels and backgrounds to the coefficients of HOTPANTS's kernel table."""

from dataclasses import dataclass

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.hotpants.regions import get_box_shape, intersect_boxes, pad_box
from dia_tools.hotpants.request import DEFAULT_CELLS
from dia_tools.hotpants.subtraction import RegionResult, Result
from dia_tools.numerics.fourier import convolve_stamps
from dia_tools.numerics.stamps import FWHM_PER_SIGMA, make_gaussian, make_offsets
from dia_tools.subtract.bases import Gaussians, choose_gaussians

_NODE_COUNT = 16  # per axis, at which the spatial polynomials are fitted


@dataclass(frozen=True)
class KernelForm:
    """HOTPANTS's parametrization: untapered, with a constant sum and a polynomial background."""

    gaussians: Gaussians
    radius: int
    kernel_order: int
    background_order: int


def choose_kernel_form(result: Result) -> KernelForm:
    request, match = result.request, result.regions[0].match
    radius, fwhms = match.kernel.field.radius, (match.target.image.fwhm, match.source.image.fwhm)
    return KernelForm(
        request.gaussians or choose_gaussians(radius, *fwhms),
        radius,
        max(region.match.kernel.field.order for region in result.regions),
        1 if request.background_order is None else request.background_order,
    )


def fit_table_column(result: Result, region: RegionResult) -> Array:
    """Return the least-squares coefficients of `region`: an unused 0, the kernel sum, the
    polynomial of each further basis function, that of the background, and zero padding."""
    match, form = region.match, choose_kernel_form(result)
    basis, kernel_sum = _make_basis(form), match.kernel.mean_sum
    y_nodes, x_nodes = (np.linspace(span.start, span.stop - 1, _NODE_COUNT) for span in match.box)
    x, y = (nodes.ravel() for nodes in np.meshgrid(x_nodes, y_nodes))
    domain = pad_box(match.kernel.region, _compute_margin(result, form.radius))
    domain = intersect_boxes(domain, result.area)
    height, width = get_box_shape(domain)
    u, v = 2 * (x - domain[1].start) / width - 1, 2 * (y - domain[0].start) / height - 1

    def fit_polynomial(values: Array, order: int) -> Array:
        design = np.column_stack([u**i * v**j for i, j in _list_powers(order)])
        return np.linalg.lstsq(design, values)[0].T.ravel()

    kernels = match.kernel.field.at(x, y)
    shapes = kernel_sum * (kernels / kernels.sum(axis=(1, 2), keepdims=True) - basis[0])
    design, shapes = (_convolve_star(k, match.source.image.fwhm) for k in (basis, shapes))
    norms = np.maximum(np.linalg.norm(design[1:], axis=1), 1e-30)
    weights = np.linalg.lstsq(design[1:].T / norms, shapes.T, rcond=1e-7)[0].T / norms
    level = region.background.at(x - match.box[1].start, y - match.box[0].start)
    level -= kernel_sum * match.source.image.sky.median
    kernel_terms = fit_polynomial(weights, form.kernel_order)
    padding = np.zeros(len(_list_powers(form.kernel_order)) - 1)
    return np.r_[0, kernel_sum, kernel_terms, fit_polynomial(level, form.background_order), padding]


def _list_powers(order: int) -> list[tuple[int, int]]:
    return [(i, j) for i in range(order + 1) for j in range(order + 1 - i)]


def _make_basis(form: KernelForm) -> Array:
    """Return (n, size, size) functions. Even ones are normalized, minus the first function."""
    dx, dy = make_offsets(form.radius)
    functions: list[Array] = []
    for sigma, degree in form.gaussians:
        for i, j in _list_powers(degree):
            function = np.exp(-(dx**2 + dy**2) / (2 * sigma**2)) * dx**i * dy**j
            if not (i % 2 or j % 2):
                function = function / function.sum() - (functions[0] if functions else 0)
            functions.append(function)
    return np.array(functions)


def _convolve_star(kernels: Array, fwhm: float) -> Array:
    """Return (n, pixels): each kernel ⊗ a star, whose small delta term limits the noise gain."""
    radius = kernels.shape[-1] // 2 + int(2 * fwhm)
    star = make_gaussian(radius, fwhm / FWHM_PER_SIGMA)
    star[radius, radius] += 0.01
    return convolve_stamps(kernels, star, radius).reshape(len(kernels), -1)


def _compute_margin(result: Result, radius: int) -> int:
    """Return the pixels by which HOTPANTS's polynomial domain exceeds a region: half a cell."""
    if len(result.regions) == 1:
        return radius
    request, kernel_size = result.request, 2 * radius + 1
    sizes = np.array(result.planes.mask.shape[::-1])
    cell_size = min(sizes // request.grid // (request.cells or DEFAULT_CELLS)) - kernel_size
    stamp_size = 2 * (request.stamp_radius or 15) + 1
    return int((cell_size if cell_size > stamp_size else stamp_size + kernel_size) - 1) // 2
