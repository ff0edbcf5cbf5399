"""Star selection and the kernel fit for each region."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array, Box
from dia_tools.core.errors import DataError
from dia_tools.core.image import Pair
from dia_tools.core.kernel import KernelField, evaluate_monomials, list_exponents
from dia_tools.core.mesh import Mesh
from dia_tools.hotpants.regions import is_in_box, normalize_points
from dia_tools.hotpants.request import DEFAULT_CELLS, Request
from dia_tools.numerics.sources import measure_sources
from dia_tools.numerics.stamps import cut_stamps
from dia_tools.subtract.bases import Basis, choose_gaussians, make_polynomial_gaussians
from dia_tools.subtract.kernel_methods import match_by_kernel
from dia_tools.subtract.matching import Matching
from dia_tools.subtract.settings import Settings

_MIN_STARS_PER_TERM = 2  # fewer leave the spatial polynomial unconstrained
_MIN_REGION_STARS = 4
# Source / target FWHM. Below it the kernel's border holds flux; above it, only noise.
_MIN_TAPERED_RATIO = 0.95


@dataclass(frozen=True)
class RegionKernel:
    """A kernel such that `field` ⊗ the convolved frame matches the other frame."""

    region: Box
    field: KernelField  # in frame coordinates
    convolved: str  # ref or new
    stars: Array  # (n, 2) fitted positions

    @cached_property
    def mean_sum(self) -> float:
        """The kernel sum averaged over `stars`, where it is best constrained."""
        sums = self.field.evaluate_monomials(*self.stars.T) @ self.field.terms.sum(axis=(1, 2))
        return float(sums.mean())


def fit_kernels(
    pair: Pair,
    flags: tuple[Array, Array],
    area: Box,
    regions: list[Box],
    request: Request,
    warn: Callable[[str], None],
) -> list[RegionKernel]:
    """Return a kernel for each of `regions`; `flags` are the input flags of both frames."""
    names = f"{pair.ref.meta.name} and {pair.new.meta.name}"
    listed = detected = np.empty((0, 2))
    if request.listed_stars is not None:
        listed = request.listed_stars[is_in_box(request.listed_stars, area)]
        listed = _select_unflagged(listed, pair, flags)
        x, y = listed.T
        snr = np.minimum(*(measure_sources(i, x, y, i.fwhm).snr for i in (pair.new, pair.ref)))
        listed = listed[np.argsort(-snr, kind="stable")]
    if request.listed_stars is None or request.find_stars:
        detected = _select_unflagged(pair.sources, pair, flags)

    def make_basis(radius: int, target_fwhm: float, source_fwhm: float) -> Basis:
        gaussians = request.gaussians or choose_gaussians(radius, target_fwhm, source_fwhm)
        is_tapered = source_fwhm > _MIN_TAPERED_RATIO * target_fwhm
        return make_polynomial_gaussians(radius, gaussians, tapered=is_tapered)

    def fit_region(region: Box, settings: Settings) -> RegionKernel:
        stars = _select_region_stars(listed, detected, region, request)
        if not len(stars):
            raise DataError(
                f"{names}: no unmasked star for the kernel fit; "
                "check the valid ranges, the masks and any stamp list"
            )
        matching = match_by_kernel(replace(pair, sources=stars), settings, make_basis)
        count = len(matching.stars)
        if settings.order and count < _MIN_STARS_PER_TERM * len(list_exponents(settings.order)):
            warn(f"{count} stars are too few for -ko {settings.order}; cross-validating the order")
            return fit_region(region, replace(settings, order=None))
        field = _include_ratio(matching, settings.order)
        return RegionKernel(region, field, matching.convolved, matching.stars)

    fit_area = cache(lambda settings: fit_region(area, settings))
    settings = Settings(
        convolve=request.convolve,
        order=request.kernel_order,
        kernel_radius=request.kernel_radius,
        stamp_radius=request.stamp_radius,
        sharp_kernel=True,
    )
    kernels = []
    for index, region in enumerate(regions):
        try:
            kernel = fit_region(region, settings)
        except DataError:  # if the cause is not local, `fit_area` raises it again
            kernel = None
        if kernel is None or (region != area and len(kernel.stars) < _MIN_REGION_STARS):
            kernel = replace(fit_area(settings), region=region)
            warn(f"region {index} has too few stars; using the kernel of the entire frame")
        if not kernel.mean_sum > 0:
            raise DataError(f"{names}: the kernel sum is not positive; check that the stars match")
        if request.same_direction:
            settings = replace(settings, convolve=kernel.convolved)
        kernels.append(kernel)
    if (min_count := min(len(kernel.stars) for kernel in kernels)) < _MIN_REGION_STARS:
        warn(f"{names}: the kernel is fitted to only {min_count} star(s); its sum is uncertain")
    return kernels


def fit_mesh_polynomial(mesh: Mesh, order: int) -> tuple[Array, Mesh]:
    """Return the least-squares polynomial of degree `order`, as coefficients and as a mesh."""
    terms = evaluate_monomials(*mesh.get_cell_centers(), mesh.shape, order)
    coefficients = np.linalg.lstsq(terms.reshape(mesh.values.size, -1), mesh.values.ravel())[0]
    return coefficients, Mesh(terms @ coefficients, mesh.shape)


def _select_unflagged(points: Array, pair: Pair, flags: tuple[Array, Array]) -> Array:
    """Return the `points` with no flag within 1 pixel and no missing data within one FWHM."""
    for image, plane in zip((pair.new, pair.ref), flags, strict=True):
        x, y = points.T
        mask = cut_stamps(image.mask, x, y, int(image.fwhm) + 1, bits.NO_DATA)
        is_missing = (mask & (bits.SATURATED | bits.NO_DATA)).any(axis=(1, 2))
        points = points[~is_missing & ~cut_stamps(plane, x, y, 1).any(axis=(1, 2))]
    return points


def _select_region_stars(listed: Array, detected: Array, region: Box, request: Request) -> Array:
    """Return the `listed` stars in `region`, then `detected` ones in the remaining cells."""
    listed, detected = (points[is_in_box(points, region)] for points in (listed, detected))
    cell_counts = request.cells or DEFAULT_CELLS
    listed_cells, cells = (
        (normalize_points(points, region) * cell_counts).astype(int) @ [1, cell_counts[0]]
        for points in (listed, detected)
    )
    is_selected = ~np.isin(cells, listed_cells)
    if request.cells:
        order = np.argsort(cells, kind="stable")
        rank_in_cell = np.arange(len(order)) - np.searchsorted(cells[order], cells[order])
        is_selected[order] &= rank_in_cell < request.stars_per_cell
    return np.concatenate([listed, detected[is_selected]])


def _include_ratio(matching: Matching, order: int | None) -> KernelField:
    """Return the kernel with the variation of the flux ratio in its sum, to first order."""
    matching = matching if matching.convolved == "ref" else matching.swap_frames()
    kernel, ratio = matching.ref, matching.ratio
    if ratio.values.size == 1:
        return kernel
    order = max(kernel.order, 2) if order is None else order
    terms = fit_mesh_polynomial(ratio, order)[0][:, None, None] * kernel.terms[0]
    terms[1 : len(kernel.terms)] += kernel.terms[1:]
    return KernelField(terms, kernel.shape)
