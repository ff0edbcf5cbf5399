"""Rectangular regions of a frame, each with a separate kernel."""

from collections.abc import Callable
from itertools import pairwise, product

import numpy as np

from dia_tools.core.arrays import Array, Box, Shape
from dia_tools.core.errors import UsageError
from dia_tools.hotpants.request import Request
from dia_tools.numerics.tiles import Tile, map_tiles
from dia_tools.prepare.frame import MIN_SIZE


def list_regions(request: Request, area: Box) -> list[Box]:
    """Return the requested regions in `area`. As in HOTPANTS, grid regions overlap by 1 pixel."""
    regions = [intersect_boxes(region, area) for region in request.regions]
    rows, columns = map(_split_span, area, request.grid[::-1], strict=True)
    regions = regions or list(product(rows, columns))
    for index, region in enumerate(regions):
        if min(get_box_shape(region)) < MIN_SIZE:
            raise UsageError(
                f"region {index} has under {MIN_SIZE} pixels per axis within the frames; "
                "check -gd, -nrx, -nry, -rf and -rkw"
            )
    return regions


def _split_span(span: slice, count: int) -> list[slice]:
    edges = [span.start + n * (span.stop - 1 - span.start) // count for n in range(count + 1)]
    return [slice(first, last + 1) for first, last in pairwise(edges)]


def make_frame_box(shape: Shape) -> Box:
    return slice(0, shape[0]), slice(0, shape[1])


def get_box_shape(box: Box) -> Shape:
    return max(box[0].stop - box[0].start, 0), max(box[1].stop - box[1].start, 0)


def intersect_boxes(*boxes: Box) -> Box:
    rows, columns = (
        slice(max(span.start for span in spans), min(span.stop for span in spans))
        for spans in zip(*boxes, strict=True)
    )
    return rows, columns


def pad_box(box: Box, margin: int) -> Box:
    rows, columns = (slice(span.start - margin, span.stop + margin) for span in box)
    return rows, columns


def normalize_points(points: Array, box: Box) -> Array:
    """Return the (n, 2) x, y `points` rescaled so that `box` spans 0 to 1."""
    return (points + 0.5 - [box[1].start, box[0].start]) / get_box_shape(box)[::-1]


def is_in_box(points: Array, box: Box) -> Array:
    return np.all(np.abs(normalize_points(points, box) - 0.5) < 0.5, axis=1)


def map_box_tiles(
    function: Callable[[Tile, Box], None], box: Box, frame_shape: Shape, margin: int, step: Shape
) -> None:
    """Call `function` with each tile of `box` in frame coordinates, and its slices in `box`."""

    def process_tile(tile: Tile) -> None:
        rows, columns = (
            slice(outer.start + span.start, outer.start + span.stop)
            for span, outer in zip(tile.core, box, strict=True)
        )
        function(Tile.build((rows, columns), margin, frame_shape), tile.core)

    map_tiles(process_tile, get_box_shape(box), step=step)
