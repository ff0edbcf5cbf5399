"""Reading of other programs' FITS differences, with the conventions of HOTPANTS and Rubin."""

import re
from dataclasses import replace

import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError
from dia_tools.core.frame import Frame
from dia_tools.hotpants import mask_bits
from dia_tools.io.fits_reader import FitsFile, decode_pixels, open_fits
from dia_tools.io.frames import FrameOptions, apply_frame_options, decode_frame

_HOTPANTS_FILL_VALUE = 1e-30  # the default of its -fi
_HOTPANTS_MASK_OBJECT = "hotpants output mask image"


def read_external_frame(path: str) -> Frame:
    """Return the image at `path` with its planes."""
    with open_fits(path) as file:
        return decode_external_frame(file)


def decode_external_frame(file: FitsFile) -> Frame:
    """Return the image in `file`. A Rubin cutout has a PSFIMAGE, and a WCS without CTYPE cards."""
    header = file.primary_hdu.header
    if "CUTMINX" in header and "CRVAL1" in header and "CTYPE1" not in header:
        header.update(CTYPE1="RA---TAN", CTYPE2="DEC--TAN")
    frame = decode_frame(file)
    hdu = next((hdu for hdu in file.hdus if hdu.name == "PSFIMAGE"), None)
    return frame if hdu is None else replace(frame, psf=decode_pixels(hdu, file.name))


def read_external_difference(path: str, options: FrameOptions) -> Frame:
    """Return the difference at `path` with the planes in `options`, in the new frame's units."""
    frame = read_external_frame(path)
    header = frame.meta.header
    is_hotpants = "CONVOL00" in header
    fill_value = np.float32(_read_number(frame, "MASKVAL", _HOTPANTS_FILL_VALUE))
    mask = (frame.pixels == fill_value) * np.uint8(bits.NO_DATA)
    if options.mask and (flags := _read_hotpants_mask(options.mask, is_hotpants)) is not None:
        if flags.shape != mask.shape:
            raise InputError(f"{options.mask}: its size differs from that of {frame.meta.name}")
        mask[flags & mask_bits.OUTPUT_BAD != 0] |= bits.NO_DATA
        mask[flags & mask_bits.SATURATED != 0] |= bits.SATURATED
        options = replace(options, mask=None)
    frame = replace(frame, mask=mask if frame.mask is None else mask | frame.mask)
    frame = apply_frame_options(frame, options)
    if not is_hotpants:
        return frame
    scale = _compute_hotpants_scale(frame)
    sigma = None if frame.sigma is None else frame.sigma * scale
    return replace(frame, pixels=frame.pixels * scale, sigma=sigma)


def _read_hotpants_mask(path: str, is_hotpants: bool) -> Array | None:
    """Return the 16-bit flags at `path`, or None if HOTPANTS did not write them."""
    with open_fits(path) as file:
        hdu = file.selected_hdu or file.primary_hdu
        is_named = str(hdu.header.get("OBJECT")).lower() == _HOTPANTS_MASK_OBJECT
        if hdu.header["BITPIX"] < 16 or not hdu.shape or not (is_named or is_hotpants):
            return None
        flags = decode_pixels(hdu, file.name, np.int64)
    return flags if is_named or (flags & mask_bits.OUTPUT_BAD).any() else None


def _compute_hotpants_scale(frame: Frame) -> Array:
    """Return the factor that converts each region of a HOTPANTS difference to the image's units."""
    header, scale = frame.meta.header, np.ones(frame.pixels.shape, np.float32)
    normalization = str(header.get("PHOTNORM", "i"))
    for region in range(int(_read_number(frame, "NREGION", 1))):
        kernel_sum = _read_number(frame, f"KSUM{region:02}", np.nan)
        try:
            left, right, bottom, top = map(int, re.findall(r"\d+", header[f"REGION{region:02}"]))
            is_image_convolved = header[f"CONVOL{region:02}"] == "IMAGE"
        except KeyError, TypeError, ValueError:
            raise InputError(f"{frame.meta.name}: no valid cards for region {region}") from None
        if normalization == "t" or (normalization == "u" and is_image_convolved):
            if not kernel_sum > 0:
                raise InputError(f"{frame.meta.name}: KSUM{region:02} is not a positive number")
            factor = 1 / kernel_sum if is_image_convolved else kernel_sum
            scale[bottom - 1 : top, left - 1 : right] = factor
    return scale


def _read_number(frame: Frame, keyword: str, default: float) -> float:
    """Return the card `keyword` of `frame`, which HOTPANTS may write as a string."""
    try:
        return float(frame.meta.header.get(keyword, default))
    except TypeError, ValueError:
        raise InputError(f"{frame.meta.name}: {keyword} is not a number") from None
