"""Flux-conserving resampling of an image, with its mask, noise, sources and supplied PSF."""

import math
from dataclasses import replace

import numpy as np

from dia_tools.align.source_list import is_on_frame
from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.image import Image
from dia_tools.core.mesh import Mesh, count_cells
from dia_tools.core.transform import Transform
from dia_tools.numerics.resample import Sampler
from dia_tools.numerics.stamps import make_offsets
from dia_tools.numerics.tiles import Tile, map_tiles
from dia_tools.prepare.background import SKY_CELL

_MAX_AREA_RATIO = 2  # beyond it the polynomial is extrapolated, and may fold back onto the image
_MAX_PSF_RADIUS = 100


def warp_image(
    image: Image, transform: Transform, anchor: Array, is_integer: bool = False
) -> Image:
    """Return `image` on the source grid of `transform`, multiplied by the area of each new pixel.

    `anchor` is a position on that grid inside the overlap. If `is_integer`, the transform is a
    shift by whole pixels and the values are copied.
    """
    shape = transform.shape
    area = float(transform.compute_area(anchor[None])[0])
    pitch = math.sqrt(area)
    cells = [count_cells(length, SKY_CELL) for length in shape]
    centers = np.stack(Mesh(np.empty(cells), shape).get_cell_centers(), axis=-1).reshape(-1, 2)
    cell_areas = transform.compute_area(centers).clip(
        area / _MAX_AREA_RATIO, area * _MAX_AREA_RATIO
    )
    cell_areas = np.ones(len(centers)) if is_integer else cell_areas
    x, y = transform(centers).T
    areas, sky, noise = (
        Mesh(values.reshape(cells), shape)
        for values in (
            cell_areas,
            image.sky.at(x, y) * cell_areas,
            image.noise.at(x, y) * np.sqrt(cell_areas),
        )
    )
    pixels, mask = np.empty(shape, np.float32), np.empty(shape, np.uint8)
    sigma = None if image.sigma is None else np.empty(shape, np.float32)

    def warp_tile(tile: Tile) -> None:
        core = tile.core
        x, y = transform.map_box(core)
        sampler = Sampler(*((np.rint(x), np.rint(y)) if is_integer else (x, y)), image.shape, pitch)
        local_area = areas.evaluate_factor(core)
        if sampler.is_empty or abs(math.log(local_area.mean() / area)) > 0.99 * math.log(
            _MAX_AREA_RATIO
        ):
            pixels[core], mask[core] = sky.over(core), bits.NO_DATA
            if sigma is not None:
                sigma[core] = noise.median
            return
        dilated_bits = 0 if is_integer else bits.SATURATED | bits.NO_DATA
        flags = sampler.sample_flags(image.mask[sampler.box], dilated_bits, bits.NO_DATA)
        values = (sampler.sample_linear if is_integer else sampler.sample_spline)(
            image.pixels[sampler.box]
        )
        values *= local_area
        if (is_missing := flags & bits.NO_DATA).any():
            np.copyto(values, sky.over(core), where=is_missing > 0)
        pixels[core], mask[core] = values, flags
        if sigma is not None and image.sigma is not None:
            sigma[core] = sampler.sample_linear(image.sigma[sampler.box]) * np.sqrt(local_area)

    map_tiles(warp_tile, shape, step=(192, 256))
    sources, points = image.sources, transform.invert_points(image.sources.points)
    sources = replace(
        sources,
        x=points[:, 0],
        y=points[:, 1],
        fwhm=sources.fwhm / pitch,
        minor_fwhm=sources.minor_fwhm / pitch,
    )
    psf = image.supplied_psf
    return replace(
        image,
        pixels=pixels,
        mask=mask,
        sky=sky,
        noise=noise,
        sigma=sigma,
        meta=replace(image.meta, psf_aperture=None, zero_point_map=None),
        saturation=image.saturation * area,
        sources=sources[is_on_frame(points, shape)],
        fwhm=image.fwhm / pitch,
        supplied_psf=None if psf is None else _warp_psf(psf, transform, anchor, pitch),
    )


def _warp_psf(psf: Array, transform: Transform, anchor: Array, pitch: float) -> Array:
    dx, dy = np.broadcast_arrays(*make_offsets(min(int(len(psf) / 2 / pitch), _MAX_PSF_RADIUS)))
    steps = transform(anchor + np.column_stack([dx.ravel(), dy.ravel()])) - transform(anchor[None])
    padded = np.pad(psf, len(psf))
    x, y = (steps + len(padded) // 2).T.reshape(2, *dx.shape).astype(np.float32)
    sampler = Sampler(x, y, padded.shape, pitch)
    return sampler.sample_spline(padded[sampler.box]) * np.float32(pitch**2)
