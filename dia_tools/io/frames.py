"""Reading and writing of single frames: a FITS image with its noise, mask and PSF planes."""

import os
from dataclasses import dataclass, replace
from itertools import product, takewhile
from typing import Any, BinaryIO

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.errors import DataError, InputError, UsageError
from dia_tools.core.frame import Frame, Metadata
from dia_tools.core.ids import compute_image_id
from dia_tools.io.checks import check_mask_coverage, check_weights, report_unused_cards
from dia_tools.io.fits_reader import (
    FitsFile,
    decode_pixels,
    format_extensions,
    format_shape,
    get_image_shape,
    open_fits,
)
from dia_tools.io.fits_writer import Cards, Plane, write_bundle
from dia_tools.io.keywords import build_metadata_cards, read_metadata
from dia_tools.io.layouts import COLOR_COUNT, average_colors, is_color_cube, mask_sections
from dia_tools.io.planes import NOISE_ROLES, PLANE_FIELDS, decode_plane, get_plane_role
from dia_tools.io.streams import get_file_stem

# EXTNAME prefixes of auxiliary planes that pipelines store with an image.
_IGNORED_EXTENSIONS = (
    *("CON", "CTX", "AREA", "SAMP", "TIME", "EXP", "BKG", "SKY", "CAT", "VAR_", "WCSDVARR"),
    *("D2IM", "ZODI", "THUMB", "PREVIEW"),
)
_MAX_MASKED_FRACTION = 0.95


@dataclass(frozen=True)
class FrameOptions:
    """Paths and values that override those in a frame's file."""

    mask: str | None = None  # combined with the file's mask
    weight: str | None = None
    sigma: str | None = None
    var: str | None = None
    psf: str | None = None
    gain: float | None = None
    saturation: float | None = None


def read_frame(path: str, options: FrameOptions | None = None) -> Frame:
    """Return the image at `path` (FILE or FILE[EXT]) with any noise, mask and PSF planes."""
    with open_fits(path) as file:
        frame = decode_frame(file)
    return apply_frame_options(frame, options or FrameOptions())


def decode_frame(file: FitsFile) -> Frame:
    """Return the selected or only image of `file` with its associated planes."""
    if file.kind not in (None, "frame") and file.selected_hdu is None:
        raise InputError(
            f"{file.name}: contains a {file.kind}, not a frame; check the order of the commands, "
            "or select a plane as FILE[SCI]"
        )
    hdu = _select_image(file, None)
    pixels = decode_pixels(hdu, file.name)
    headers = [hdu.header] if hdu is file.hdus[0] else [hdu.header, file.hdus[0].header]
    meta = read_metadata(file.name, *headers)
    report_unused_cards(meta, headers)
    if not meta.image_id:
        meta = replace(meta, image_id=compute_image_id(get_file_stem(file.path), pixels))
    planes = _read_associated_planes(file, hdu)
    if pixels.ndim == 3:
        pixels, saturation_mask = average_colors(pixels, hdu.header, file.name)
        planes["mask"] = planes.get("mask", 0) | saturation_mask
        meta = replace(meta, gain=meta.gain and COLOR_COUNT * meta.gain)
    return apply_sections(Frame(pixels, meta, **planes))


def apply_sections(frame: Frame) -> Frame:
    """Return `frame` with NO_DATA on the overscan that its header declares."""
    if (mask := mask_sections(frame.pixels, frame.meta.header)) is None:
        return frame
    return replace(frame, mask=mask if frame.mask is None else mask | frame.mask)


def apply_frame_options(frame: Frame, options: FrameOptions) -> Frame:
    """Return `frame` with the planes and values of `options`, and check its mask and weights."""
    name, shape = frame.meta.name, frame.pixels.shape
    if sum(getattr(options, role) is not None for role in NOISE_ROLES) > 1:
        raise UsageError(f"{name}: give only one of its weight, sigma and variance files")
    planes: dict[str, Any] = {}
    for role, field in PLANE_FIELDS.items():
        if (path := getattr(options, role)) is None:
            continue
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"{name}: {role} must be a path, not {type(path).__name__}")
        plane = read_plane(os.fspath(path), role)
        if role != "psf" and plane.shape != shape:
            raise InputError(
                f"{path}: {format_shape(plane.shape)} pixels, but {name} has {format_shape(shape)}"
            )
        if role == "mask" and np.count_nonzero(plane) > _MAX_MASKED_FRACTION * plane.size:
            raise DataError(
                f"{path}: masks over {_MAX_MASKED_FRACTION:.0%} of {name}; "
                "if 1 means good, give it as a weight"
            )
        if role == "mask" and frame.mask is not None:
            plane |= frame.mask
        planes[field] = plane
    for key in ("gain", "saturation"):
        if (value := getattr(options, key)) is not None:
            if not value > 0:
                raise ValueError(f"{name}: {key} is {value}; expected a positive number")
            planes[key] = value
    frame = replace(frame, **planes)
    check_mask_coverage(frame)
    if options.weight is not None:
        check_weights(frame, options.weight)
    return frame


def read_plane(path: str, role: str) -> Array:
    """Return the plane at `path` for a `role` of `get_plane_role`; noise is converted to σ."""
    with open_fits(path) as file:
        return decode_plane(file, _select_image(file, role), role)


def write_frame(
    stream: BinaryIO,
    frame: Frame,
    history: str,
    cards: Cards | None = None,
    dtype: type = np.float32,
) -> None:
    """Write `frame` to `stream` with additional `cards`; `read_frame` is the inverse."""
    pixels = frame.pixels.astype(dtype, copy=False)
    planes = [build_frame_plane("SCI", pixels, frame.meta, cards or {})]
    for name, values in (("SIGMA", frame.sigma), ("MASK", frame.mask), ("PSF", frame.psf)):
        if values is not None:
            planes.append(Plane(name, values))
    del pixels  # see write_planes
    write_bundle(stream, "frame", planes, (*frame.meta.history, history))


def build_frame_plane(name: str, values: Array, meta: Metadata, cards: Cards) -> Plane:
    """Return the plane `name` with the header that `meta` describes, plus `cards`."""
    inherited = () if meta.header is None else list(meta.header.cards)
    return Plane(name, values, {**build_metadata_cards(meta), **cards}, inherited)


def _has_role(hdu: Any, role: str | None) -> bool:
    return get_plane_role(hdu) == role and not hdu.name.startswith(_IGNORED_EXTENSIONS)


def _select_image(file: FitsFile, role: str | None) -> Any:
    hdus = file.hdus if file.selected_hdu is None else [file.selected_hdu]
    images = [h for h in hdus if len(get_image_shape(h)) == 2 or (not role and is_color_cube(h))]
    matching_hdus = [hdu for hdu in images if _has_role(hdu, role)]
    # Next to a primary or SCI image, other extensions are auxiliary planes, not detectors.
    main_hdus = [hdu for hdu in matching_hdus if hdu.name in ("PRIMARY", "SCI", "IMAGE")]
    other_hdus = [hdu for hdu in matching_hdus if hdu not in main_hdus]
    if main_hdus and any("CTYPE1" in hdu.header or not hdu.name for hdu in other_hdus):
        main_hdus += [hdu for hdu in other_hdus if hdu.shape == main_hdus[0].shape]
    images = main_hdus or matching_hdus or images
    images = [hdu for hdu in images if not is_color_cube(hdu)] or images  # a preview, if not alone
    cubes = [hdu for hdu in hdus if len(get_image_shape(hdu)) > 2 and hdu not in images]
    if cubes and (not images or cubes[0] is hdus[0] or cubes[0].name in ("SCI", "IMAGE")):
        size = format_shape(get_image_shape(cubes[0]))
        raise InputError(f"{file.name}: a {size} cube, not an image; extract one plane first")
    if not images:
        raise InputError(f"{file.name}: contains no two-dimensional image")
    if len(images) > 1:
        raise InputError(
            f"{file.name}: contains several images; select one as FILE[EXT] from "
            + format_extensions(images, file.hdus)
        )
    return images[0]


def _read_associated_planes(file: FitsFile, image: Any) -> dict[str, Array]:
    """Return the planes between `image` and the next detector, or with its EXTVER in a mosaic."""
    image_shape = get_image_shape(image)
    detectors = [hdu for hdu in file.hdus if hdu.name == image.name and get_plane_role(hdu) is None]
    if len({hdu.ver for hdu in detectors if get_image_shape(hdu)}) > 1:
        associated_hdus = [hdu for hdu in file.hdus if hdu.ver == image.ver]
    else:
        associated_hdus = list(
            takewhile(
                lambda hdu: not (_has_role(hdu, None) and get_image_shape(hdu) == image_shape),
                file.hdus[file.hdus.index(image) + 1 :],
            )
        )
    planes: dict[str, Array] = {}
    for role, hdu in product(PLANE_FIELDS, associated_hdus):
        shape = get_image_shape(hdu)
        has_valid_shape = len(shape) == 2 if role == "psf" else shape == image_shape[-2:]
        if get_plane_role(hdu) == role and has_valid_shape and PLANE_FIELDS[role] not in planes:
            planes[PLANE_FIELDS[role]] = decode_plane(file, hdu, role)
    if "sigma" in planes and not np.any(np.isfinite(planes["sigma"]) & (planes["sigma"] > 0)):
        del planes["sigma"]  # a placeholder, as in raw HST files
    return planes
