"""Subtraction of two frames on one pixel grid, with all the outputs of HOTPANTS."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dia_tools.core.arrays import Array, Box, Shape
from dia_tools.core.errors import DataError
from dia_tools.core.mesh import Mesh
from dia_tools.hotpants import regions as boxes
from dia_tools.hotpants.inputs import prepare_pair
from dia_tools.hotpants.kernels import fit_kernels
from dia_tools.hotpants.mask_bits import OUTPUT_BAD
from dia_tools.hotpants.planes import OutputPlanes, RegionMatch, finalize_region, subtract_region
from dia_tools.hotpants.request import Exposure, Request
from dia_tools.hotpants.statistics import RegionStatistics, measure_region
from dia_tools.numerics.robust import compute_median
from dia_tools.numerics.tiles import map_tiles
from dia_tools.subtract.stamps import MAX_RESIDUAL_FRACTION, choose_kernel_radius

_MIN_USABLE_FRACTION = 0.02
_MIN_CHECKED_STARS = 5  # in a region; fewer may all be variable
_STAMP_MARGIN = 5  # pixels of sky beyond the kernel radius, which constrain the kernel sum


@dataclass(frozen=True)
class RegionResult:
    match: RegionMatch
    background: Mesh  # as returned by `subtract_region`
    statistics: RegionStatistics


@dataclass(frozen=True)
class Result:
    planes: OutputPlanes
    regions: list[RegionResult]
    area: Box
    stamp_radius: int
    request: Request


def subtract(
    image: Exposure,
    template: Exposure,
    request: Request,
    warn: Callable[[str], None] = lambda _: None,
) -> Result:
    """Return image - template after PSF matching (Alard 2000), without decorrelation.

    Frames of different sizes are aligned at their first pixel, and the outputs cover both.
    """
    shapes = image.frame.pixels.shape, template.frame.pixels.shape
    area = boxes.intersect_boxes(*map(boxes.make_frame_box, shapes))
    area = boxes.intersect_boxes(area, request.area or area)
    regions = boxes.list_regions(request, area)
    names = f"{template.frame.meta.name} and {image.frame.meta.name}"
    if shapes[0] != shapes[1]:
        warn(f"{names} differ in size; only their intersection is subtracted")
    pair, new, ref = prepare_pair(image, template, area, request.fill)
    stamp_radius = request.stamp_radius or choose_kernel_radius(pair.new, pair.ref) + _STAMP_MARGIN
    fit_request = replace(request, stamp_radius=stamp_radius)
    kernels = fit_kernels(pair, (new.flags, ref.flags), area, regions, fit_request, warn)
    planes, results = _allocate_planes(pair.new.shape, request), []
    for index, kernel in enumerate(kernels):
        target, source = (new, ref) if kernel.convolved == "ref" else (ref, new)
        box = boxes.intersect_boxes(kernel.region, boxes.pad_box(area, -kernel.field.radius))
        if min(boxes.get_box_shape(box)) < 1:
            raise DataError(f"{names}: region {index} is within one kernel radius of the edge")
        np.bitwise_or(target.flags[kernel.region], OUTPUT_BAD, out=planes.mask[kernel.region])
        match = RegionMatch(target, source, kernel, box, request)
        background = subtract_region(match, planes)
        statistics = measure_region(match, planes, stamp_radius)
        finalize_region(match, planes, statistics.noise_scale if request.rescale_ok_noise else 1.0)
        results.append(RegionResult(match, background, statistics))
    _check_statistics([result.statistics for result in results], names)
    return Result(planes, results, area, stamp_radius, request)


def _check_statistics(regions: list[RegionStatistics], names: str) -> None:
    if max(region.usable_fraction for region in regions) < _MIN_USABLE_FRACTION:
        raise DataError(
            f"{names}: over {1 - _MIN_USABLE_FRACTION:.0%} of the difference is masked; "
            "check the valid ranges and masks"
        )
    groups = [region.residual_fractions for region in regions]
    for fractions in np.concatenate(groups), *(g for g in groups if len(g) >= _MIN_CHECKED_STARS):
        if (median := compute_median(fractions)) > MAX_RESIDUAL_FRACTION:
            raise DataError(
                f"{names}: median stellar residual fraction {median:.2f} exceeds the limit "
                f"{MAX_RESIDUAL_FRACTION:.2f}; check the alignment and the kernel (-r, -ng, -c)"
            )


def _allocate_planes(shape: Shape, request: Request) -> OutputPlanes:
    def allocate_plane(fill: float, dtype: type = np.float32) -> Array:
        values: Array = np.empty(shape, dtype)
        # Page faults dominate the first write, so it is done in parallel.
        map_tiles(lambda tile: values[tile.core].fill(fill), shape, step=(512, shape[1]))
        return values

    return OutputPlanes(
        allocate_plane(request.fill),
        allocate_plane(OUTPUT_BAD, np.uint16),
        allocate_plane(request.noise_fill) if request.products & {"noise", "scaled"} else None,
        allocate_plane(request.fill) if "convolved" in request.products else None,
        allocate_plane(request.fill) if "scaled" in request.products else None,
    )
