"""The difference of one region without decorrelation, with its mask, noise and convolved frame."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dia_tools.core.arrays import Array, Box
from dia_tools.core.kernel import KernelField
from dia_tools.core.mesh import Mesh
from dia_tools.hotpants import mask_bits as flag
from dia_tools.hotpants.inputs import FlaggedImage
from dia_tools.hotpants.kernels import RegionKernel, fit_mesh_polynomial
from dia_tools.hotpants.regions import get_box_shape, map_box_tiles
from dia_tools.hotpants.request import Request
from dia_tools.numerics.fourier import compute_irfft, compute_rfft
from dia_tools.numerics.tiles import Tile
from dia_tools.prepare.background import SKY_CELL, measure_sky
from dia_tools.subtract.tiling import Convolver, Tiling

_MESH_SHAPE = 12, 12  # sufficient for the smooth variation of Σ kernel²
_TILE_STEP = 64, 2048


@dataclass(frozen=True)
class OutputPlanes:
    """Full-frame outputs; None if not in `Request.products`."""

    difference: Array  # image - template
    mask: Array  # uint16, bits of `hotpants.mask_bits`
    noise: Array | None
    convolved: Array | None  # including the background, so that it matches the other frame
    scaled: Array | None  # difference / noise


@dataclass(frozen=True)
class RegionMatch:
    """The model target = kernel ⊗ source + background on `box`, the region without its border."""

    target: FlaggedImage
    source: FlaggedImage
    kernel: RegionKernel
    box: Box
    request: Request

    @property
    def scale(self) -> float:
        """Output units per target unit."""
        is_source_unit = self.request.normalise == {"ref": "t", "new": "i"}[self.kernel.convolved]
        return 1 / self.kernel.mean_sum if is_source_unit else 1.0

    def compute_variance_kernel(self, x: Array | float, y: Array | float) -> Array:
        """Return the kernel that maps the source's variance to the target's noise unit."""
        field, unit_ratio = self.kernel.field, self.source.unit / self.target.unit
        kernel = KernelField(field.terms * unit_ratio, field.shape).at(x, y)
        return kernel * (unit_ratio if self.request.convolve_variance else kernel)

    @cached_property
    def variance_factor(self) -> Mesh:
        """The sum of the variance kernel."""
        shape = self.kernel.field.shape
        x, y = Mesh(np.empty(_MESH_SHAPE), shape).get_cell_centers()
        return Mesh(self.compute_variance_kernel(x, y).sum(axis=(-2, -1)), shape)

    def compute_noise(self, box: Box, source_variance: Array) -> Array:
        """Return σ of the difference, given the kernel-weighted mean `source_variance`."""
        variance = self.variance_factor.over(box)
        variance *= source_variance
        variance = self.target.cut_variance(box) + np.maximum(variance, 0, out=variance)
        return np.sqrt(variance, out=variance) * np.float32(self.target.unit * self.scale)


def subtract_region(match: RegionMatch, planes: OutputPlanes) -> Mesh:
    """Write `match.box` of `planes`, without fill values.

    Return the background over that box in target units, for a source minus its median sky.
    """
    target, source, field = match.target, match.source, match.kernel.field
    tiling = Tiling.build(get_box_shape(match.box), field.radius)
    convolver = Convolver(field, tiling)

    def convolve_tile(tile: Tile, _: Box) -> None:
        core, inner = tile.core, tiling.get_core(tile)
        y, x = ((span.start + span.stop - 1) / 2 for span in core)
        signal = source.cut_pixels(tile.box, flag.INPUT_BAD) - np.float32(source.image.sky.median)
        spectrum = convolver.compute_spectrum(tile, tiling.pad_tile(tile, signal))
        convolved = compute_irfft(spectrum, tiling.size[1])[inner]
        np.subtract(target.cut_pixels(core), convolved, out=planes.difference[core])
        if planes.convolved is not None:
            planes.convolved[core] = convolved
        flags = target.flags[core]
        planes.mask[core] = flag.propagate_flags(flags) if flags.any() else 0
        if (flags := source.flags[tile.box]).any():
            flags = flag.convolve_flags(flags, field.at(x, y), match.request.min_good_fraction)
            planes.mask[core] |= flags[tile.inner]
        if planes.noise is not None:
            weights = match.compute_variance_kernel(x, y)
            spectrum = compute_rfft(tiling.pad_tile(tile, source.cut_variance(tile.box)))
            spectrum *= tiling.transform_kernels(weights / weights.sum())
            variance = compute_irfft(spectrum, tiling.size[1])[inner]
            planes.noise[core] = match.compute_noise(core, variance)

    map_box_tiles(convolve_tile, match.box, field.shape, tiling.margin, tiling.step)
    background = _fit_background(planes, match.box, match.request.background_order)
    sign = 1 if match.kernel.convolved == "ref" else -1

    def subtract_background(tile: Tile, relative_box: Box) -> None:
        level, difference = background.over(relative_box), planes.difference[tile.core]
        difference -= level
        difference *= np.float32(sign * match.scale)
        if planes.convolved is not None:
            planes.convolved[tile.core] += level
            planes.convolved[tile.core] *= np.float32(match.scale)

    map_box_tiles(subtract_background, match.box, field.shape, 0, _TILE_STEP)
    return background


def _fit_background(planes: OutputPlanes, box: Box, order: int | None) -> Mesh:
    """Return the sky of the difference over `box`, as a polynomial if `order` is given."""
    cell_size = min(SKY_CELL, min(get_box_shape(box)) / (2 * (order or 0) + 1))
    mask = planes.mask[box] & (flag.OUTPUT_BAD | flag.INPUT_MASK)
    sky = measure_sky(planes.difference[box], mask, cell_size)
    return sky if order is None else fit_mesh_polynomial(sky, order)[1]


def finalize_region(match: RegionMatch, planes: OutputPlanes, ok_noise_scale: float) -> None:
    """Scale the noise of OK pixels, compute difference / noise, and write the fill values."""
    request = match.request
    fills = [(planes.difference, request.fill), (planes.scaled, request.fill)]
    fills.append((planes.noise, request.noise_fill))

    def finalize_tile(tile: Tile, _: Box) -> None:
        core, mask = tile.core, planes.mask[tile.core]
        if planes.noise is not None and ok_noise_scale > 1:
            planes.noise[core][flag.select_ok_pixels(mask)] *= np.float32(ok_noise_scale)
        if planes.noise is not None and planes.scaled is not None:
            noise = planes.noise[core]
            np.divide(planes.difference[core], noise, out=planes.scaled[core], where=noise > 0)
        is_bad = mask & (flag.OUTPUT_BAD if request.fill_bad else flag.NOT_A_NUMBER) != 0
        for plane, fill in fills:
            if plane is not None:
                plane[core][is_bad] = fill

    map_box_tiles(finalize_tile, match.box, planes.mask.shape, 0, _TILE_STEP)
