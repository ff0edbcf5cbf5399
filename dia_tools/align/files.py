"""Pair files, as described in docs/formats.md."""

import math
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from dia_tools.core.arrays import Array, Shape
from dia_tools.core.image import Image, Pair, PixelData, Registration
from dia_tools.core.mesh import Mesh
from dia_tools.core.sources import Sources
from dia_tools.core.transform import Transform
from dia_tools.io.bundle_parts import (
    FWHM_RANGE,
    MASK_CARDS,
    MAX_ABS_VALUE,
    SCATTER_CARD,
    Bundle,
    build_record_cards,
    open_bundle,
)
from dia_tools.io.fits_writer import Cards, Plane, write_bundle
from dia_tools.io.frames import build_frame_plane
from dia_tools.io.keywords import read_metadata
from dia_tools.numerics.sources import measure_sources
from dia_tools.prepare.psf import normalize_supplied_psf, psf_of
from dia_tools.prepare.sources import classify_sources

# field: keyword, comment
_REGISTRATION = {
    "model": ("REGMODEL", "transform of the reference"),
    "origin": ("REGGUESS", "origin of the initial transform"),
    "star_count": ("REGSTARS", "stars in its fit"),
    "scatter": SCATTER_CARD,
}
_SOURCE_COLUMN_COUNT = 11


def write_pair(stream: BinaryIO, pair: Pair, history: str) -> None:
    cards = build_record_cards(pair.registration, _REGISTRATION)
    new_planes = _build_planes("SCI", pair.new, cards)
    # The reference's header describes its grid before resampling.
    ref = replace(pair.ref, meta=replace(pair.ref.meta, header=None, wcs=None))
    ref_planes = _build_planes("REF", ref, {})
    planes = [new_planes[0], ref_planes[0], *new_planes[1:], *ref_planes[1:]]
    if len(pair.sources):
        planes.append(Plane("SOURCES", pair.sources + 1))
    if pair.transform is not None:
        planes.append(Plane("TRANSFORM", pair.transform.coefficients.view(float).reshape(-1, 2)))
    lines = (*pair.new.meta.history, history)
    del pair, ref, new_planes, ref_planes  # see write_planes
    write_bundle(stream, "pair", planes, lines)


def read_pair(path: str) -> Pair:
    with open_bundle(path, "pair") as bundle:
        registration = bundle.read_record(Registration, _REGISTRATION)
        new, ref = _read_pixel_data(bundle, "SCI"), _read_pixel_data(bundle, "REF")
        bundle.check_shapes(new.pixels, ref.pixels, new.mask, ref.mask, new.sigma, ref.sigma)
        points, transform = np.empty((0, 2)), None
        if "SOURCES" in bundle:
            points = _read_source_table(bundle, "SOURCES", 2, new.shape)
        if "TRANSFORM" in bundle:
            coefficients = bundle.read_small_plane("TRANSFORM").ravel().view(complex)
            transform = Transform(coefficients, new.shape)
        images = _read_image(bundle, "SCI", new, points), _read_image(bundle, "REF", ref, points)
        return Pair(*images, points, registration, transform)


def _build_planes(name: str, image: Image, cards: Cards) -> list[Plane]:
    measured = {
        "DIAGAIN": (image.gain, "electrons per unit, as used"),
        "DIASAT": (image.saturation, "saturation level, as used"),
        "DIAFWHM": (image.fwhm, "[px] measured seeing"),
    }
    sources = image.sources
    values = vars(sources) | {"x": sources.x + 1, "y": sources.y + 1}
    table = np.column_stack([*map(np.real, values.values()), sources.ellipticity.imag])
    optional = {"SIGMA": image.sigma, "PSF": image.supplied_psf}
    optional["SOURCES"] = table if sources else None
    return [
        build_frame_plane(name, image.pixels, image.meta, {**cards, **measured}),
        Plane(f"{name}_MASK", image.mask, MASK_CARDS),
        Plane(f"{name}_SKY", image.sky.values),
        Plane(f"{name}_NOISE", image.noise.values),
        *(Plane(f"{name}_{key}", plane) for key, plane in optional.items() if plane is not None),
    ]


def _read_pixel_data(bundle: Bundle, name: str) -> PixelData:
    pixels = bundle.read_plane(name)
    bundle.check_values(name, pixels.min() > -MAX_ABS_VALUE and pixels.max() < MAX_ABS_VALUE)
    sky, noise = (bundle.read_small_plane(f"{name}_{mesh}") for mesh in ("SKY", "NOISE"))
    bundle.check_values(f"{name}_NOISE", sky.ndim == noise.ndim == 2 and noise.min() > 0)
    sigma = None
    if f"{name}_SIGMA" in bundle:
        sigma = bundle.read_plane(f"{name}_SIGMA")
        bundle.check_values(f"{name}_SIGMA", 0 <= sigma.min() <= sigma.max() < MAX_ABS_VALUE)
    return PixelData(
        pixels=pixels,
        mask=bundle.read_plane(f"{name}_MASK"),
        sky=Mesh(sky, pixels.shape),
        noise=Mesh(noise, pixels.shape),
        meta=read_metadata(f"{bundle.name}[{name}]", bundle[name].header),
        gain=bundle.read_card(name, "DIAGAIN", 0),
        sigma=sigma,
    )


def _read_source_table(bundle: Bundle, name: str, column_count: int, shape: Shape) -> Array:
    """Return the rows of plane `name`, with 0-based positions in the first two columns."""
    table = bundle.read_small_plane(name)
    bundle.check_values(name, table.shape[1:] == (column_count,))
    table[:, :2] -= 1
    bundle.check_values(name, (np.abs(table[:, :2]) < 2 * max(shape)).all())
    return table


def _read_image(bundle: Bundle, name: str, data: PixelData, points: Array) -> Image:
    fwhm, psf = bundle.read_card(name, "DIAFWHM", *FWHM_RANGE), None
    if f"{name}_PSF" in bundle:
        psf = bundle.read_plane(f"{name}_PSF")
        bundle.check_values(f"{name}_PSF", psf.ndim == 2 and 0 < psf.sum() < 2)
        psf = normalize_supplied_psf(psf, data.meta.name)
    if f"{name}_SOURCES" in bundle:
        table = _read_source_table(bundle, f"{name}_SOURCES", _SOURCE_COLUMN_COUNT, data.shape)
        sources = Sources(*table.T[:-1])
        sources = replace(sources, ellipticity=sources.ellipticity + 1j * table[:, -1])
    else:  # pairs of release 0.1.0 have only the matched positions
        x, y = points.T
        sources = classify_sources(data, measure_sources(data, x, y, fwhm)).sources
    return Image(
        **vars(data),
        saturation=bundle.read_card(name, "DIASAT", -math.inf),
        sources=sources,
        fwhm=fwhm,
        fwhm_probability=1.0,
        psf_estimator=psf_of,
        supplied_psf=psf,
    )
