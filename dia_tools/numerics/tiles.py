"""Parallel processing of a frame in tiles that fit the CPU cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np

from dia_tools.core.arrays import Array, Box, Shape
from dia_tools.core.threads import parallel_map


@dataclass(frozen=True)
class Tile:
    core: Box  # pixels assigned to this tile
    box: Box  # `core` plus a margin, clipped to the frame
    inner: Box  # `core` relative to `box`

    @staticmethod
    def build(core: Box, margin: int, frame_shape: Shape) -> Tile:
        boxes, inner_slices = [], []
        for span, length in zip(core, frame_shape, strict=True):
            start = max(span.start - margin, 0)
            boxes.append(slice(start, min(span.stop + margin, length)))
            inner_slices.append(slice(span.start - start, span.stop - start))
        return Tile(core, (boxes[0], boxes[1]), (inner_slices[0], inner_slices[1]))

    def get_coordinates(self, selection: Array) -> tuple[Array, Array]:
        """Return the frame rows and columns of the true pixels of `selection`, shaped as `core`."""
        rows, columns = np.divmod(np.flatnonzero(selection), selection.shape[1])
        return rows + self.core[0].start, columns + self.core[1].start


def find_bounding_box(flags: Array, margin: int) -> Box:
    """Return the slices that cover the nonzero uint8 `flags`, extended by `margin` pixels."""
    x, y, width, height = cv2.boundingRect(flags)
    rows, columns = (
        slice(max(a - margin, 0), a + n + margin) for a, n in ((y, height), (x, width))
    )
    return rows, columns


def compute_even_step(length: int, max_step: int) -> int:
    """Return the smallest step that covers `length` in as many steps as `max_step` does."""
    return math.ceil(length / math.ceil(length / max_step))


def map_tiles[Result](
    function: Callable[[Tile], Result], shape: Shape, margin: int = 0, step: Shape = (256, 512)
) -> list[Result]:
    """Return `function` of every tile, in row-major order."""

    rows, columns = (
        [slice(start, min(start + size, length)) for start in range(0, length, size)]
        for length, size in zip(
            shape, map(compute_even_step, shape, step, strict=True), strict=True
        )
    )
    return parallel_map(
        function, [Tile.build(core, margin, shape) for core in product(rows, columns)]
    )


def concatenate_parts(parts: Sequence[tuple[Array, ...]]) -> tuple[Array, ...]:
    """Concatenate the per-tile tuples `parts` element by element."""
    return tuple(np.concatenate(column) for column in zip(*parts, strict=True))
