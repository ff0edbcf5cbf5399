"""The inputs of a HOTPANTS command line: frames, noise and mask images, stamp lists, regions."""

import os
import re
from dataclasses import replace
from typing import Any

import numpy as np

from dia_tools.core.arrays import Array, Box
from dia_tools.core.errors import InputError
from dia_tools.core.frame import Frame
from dia_tools.hotpants import Exposure
from dia_tools.hotpants.inputs import map_planes
from dia_tools.hotpants.mask_bits import INPUT_MASK
from dia_tools.hotpants.regions import intersect_boxes, make_frame_box
from dia_tools.io.fits_reader import format_shape
from dia_tools.io.frames import read_frame, read_plane
from dia_tools.io.streams import describe_path, open_input

MAX_LIST_BYTES = 2**28
_REGION = re.compile(r"\[?\s*(\d+):(\d+),\s*(\d+):(\d+)\s*\]?")
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_POSITION = re.compile(rf"^[ \t]*({_NUMBER})[ \t,]+({_NUMBER})", re.MULTILINE)
_RANGE = r"\s*(\*|\d+:\d+)\s*"
_CFITSIO_NAME = re.compile(rf"(.+?)(?:\+(\d+)|\[([^\[\]:*]+)\])?(?:\[{_RANGE},{_RANGE}\])?", re.S)


def read_exposure(name: str, noise: str | None, mask: str | None, **levels: Any) -> Exposure:
    """Return the frame with the CFITSIO `name`, with its `noise` and `mask` files."""
    frame, planes = _read_section(name), {}
    for role, plane_name in ("noise", noise), ("mask", mask):
        if plane_name is not None:
            planes[role] = _read_section(plane_name, is_noise=role == "noise").pixels
            if planes[role].shape != frame.pixels.shape:
                raise InputError(
                    f"{describe_path(plane_name)}: {format_shape(planes[role].shape)} pixels, but "
                    f"{frame.meta.name} has {format_shape(frame.pixels.shape)}"
                )
    if (values := planes.get("mask")) is not None:
        # The values are HOTPANTS's mask bits, and are copied to the output mask.
        flags = np.where(np.abs(values) < 2**31, values, 0).astype(np.int32).astype(np.uint16)
        planes["mask"] = flags | (values != 0) * np.uint16(INPUT_MASK)
    return Exposure(frame, **planes, **levels)


def _split_cfitsio_name(name: str) -> tuple[str, str, tuple[str, str]]:
    """Return the path, "[EXT]" or "", and the x and y ranges of FILE[+N|[EXT]][[X1:X2,Y1:Y2]]."""
    if os.path.exists(name) or not (match := _CFITSIO_NAME.fullmatch(name)):  # noqa: PTH110
        return name, "", ("*", "*")
    extension = match[2] or match[3]
    return match[1], f"[{extension}]" if extension else "", (match[4] or "*", match[5] or "*")


def _read_section(name: str, is_noise: bool = False) -> Frame:
    """Return the frame that `name` selects. As in CFITSIO, a section shifts the WCS."""
    path, extension, ranges = _split_cfitsio_name(name)
    path += extension
    frame = Frame(read_plane(path, "sigma")) if is_noise else read_frame(path)
    if ranges == ("*", "*"):
        return frame
    header, spans = frame.meta.header, []
    for axis, text, length in zip((1, 2), ranges, frame.pixels.shape[::-1], strict=True):
        first, last = (1, length) if text == "*" else map(int, text.split(":"))
        if not 1 <= first <= last <= length:
            raise InputError(f"{name}: the range {text} must increase within 1:{length}")
        spans.append(slice(first - 1, last))
        for keyword in list(header[f"CRPIX{axis}*"]) if header else ():
            header[keyword] -= first - 1
    frame = replace(frame, meta=replace(frame.meta, wcs=None))
    return map_planes(frame, lambda plane: plane[spans[1], spans[0]])


def read_stamp_list(path: str, skip_first_line: bool = False) -> Array:
    """Return (n, 2) 0-based positions from the lines that begin with a 1-based x and y."""
    text = _read_text(path)
    positions = _POSITION.findall(text.partition("\n")[2] if skip_first_line else text)
    if not positions:
        raise InputError(f"{describe_path(path)}: no line begins with two numbers, x and y")
    return np.array(positions, float) - 1


def read_regions(path: str) -> tuple[Box, ...]:
    return tuple(_parse_region(text, describe_path(path)) for text in _read_text(path).split())


def read_header_regions(frames: list[Frame], keyword: str, count: int) -> tuple[Box, ...]:
    """Return the intersection over `frames` of each of the cards KEYWORD0, KEYWORD1, ...

    As in HOTPANTS, a missing card means the entire frame.
    """

    def read_region(frame: Frame, card: str) -> Box:
        if card not in frame.meta.header:
            return make_frame_box(frame.pixels.shape)
        return _parse_region(str(frame.meta.header[card]), f"{frame.meta.name}, card {card}")

    return tuple(
        intersect_boxes(*(read_region(frame, f"{keyword}{index}") for frame in frames))
        for index in range(count)
    )


def _parse_region(text: str, name: str) -> Box:
    """Return the box for HOTPANTS's 0-based, inclusive pixel ranges."""
    if not (match := _REGION.fullmatch(text.strip())):
        raise InputError(f"{name}: {text[:40]!r} is not a region XMIN:XMAX,YMIN:YMAX")
    left, right, bottom, top = map(int, match.groups())
    return slice(bottom, top + 1), slice(left, right + 1)


def _read_text(path: str) -> str:
    with open_input(path) as stream:
        data = stream.read(MAX_LIST_BYTES + 1)
    if len(data) > MAX_LIST_BYTES:
        raise InputError(f"{describe_path(path)}: exceeds the limit of {MAX_LIST_BYTES >> 20} MiB")
    return data.decode("utf-8-sig", errors="replace")
