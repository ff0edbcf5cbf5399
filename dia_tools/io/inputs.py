"""Conversion of the Python interface's inputs to frames, without modifying them."""

import os
import sys
from dataclasses import replace
from typing import Any

import numpy as np
from astropy.io import fits

from dia_tools.core.frame import Frame, Metadata
from dia_tools.core.ids import compute_image_id
from dia_tools.core.image import Image
from dia_tools.io.checks import report_unused_cards
from dia_tools.io.fits_reader import FitsFile
from dia_tools.io.frames import (
    FrameOptions,
    apply_frame_options,
    apply_sections,
    decode_frame,
    read_frame,
)
from dia_tools.io.keywords import read_metadata

_INPUT_TYPES = "a path, an image HDU, an HDUList, an array, a CCDData, a Frame or an Image"
_IMAGE_HDUS = fits.PrimaryHDU, fits.ImageHDU, fits.CompImageHDU


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def load_frame(value: Any, name: str, options: FrameOptions) -> Frame | Image:
    """Return the argument `name` as a frame with `options` applied. An `Image` is unchanged."""
    if is_path(value):
        return read_frame(os.fspath(value), options)
    if isinstance(value, Image):
        if options != FrameOptions():
            raise ValueError(f"{name} is already prepared; give its options to prepare_image")
        return value
    try:
        frame = _convert_to_frame(value, name)
    except (TypeError, ValueError) as error:
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(f"{name}: {error}") from error
    if not frame.meta.image_id:
        image_id = compute_image_id(name, frame.pixels)
        frame = replace(frame, meta=replace(frame.meta, image_id=image_id))
    return apply_frame_options(frame, options)


def _convert_to_frame(value: Any, name: str) -> Frame:
    if isinstance(value, Frame):
        return value
    if isinstance(value, np.ndarray):
        return Frame(value, Metadata(name))
    if isinstance(value, _IMAGE_HDUS):
        hdu = _LoadedHdu(value)
        return decode_frame(FitsFile(name, name, [hdu], hdu))
    if isinstance(value, fits.HDUList):
        hdus = [_LoadedHdu(hdu) for hdu in value]
        return decode_frame(FitsFile(name, value.filename() or name, hdus, None))
    # A CCDData exists only if its slow package is already imported.
    if isinstance(value, getattr(sys.modules.get("astropy.nddata"), "CCDData", ())):
        return _convert_ccd_data(value, name)
    raise TypeError(f"expected {_INPUT_TYPES}, not {type(value).__name__}")


def _convert_ccd_data(ccd: Any, name: str) -> Frame:
    from astropy.nddata import StdDevUncertainty

    sigma = ccd.uncertainty
    if sigma is not None:
        with np.errstate(all="ignore"):  # a weight of 0 is an infinite σ
            sigma = sigma.represent_as(StdDevUncertainty).quantity.to_value(ccd.unit)
    mask = None if ccd.mask is None else np.broadcast_to(ccd.mask, ccd.shape) != 0
    frame = Frame(ccd.data, mask=mask, sigma=sigma, psf=ccd.psf)
    header = ccd.to_hdu(hdu_mask=None, hdu_uncertainty=None, hdu_psf=None)[0].header
    meta = read_metadata(name, header)
    report_unused_cards(meta, [header])
    return apply_sections(replace(frame, meta=meta))


class _LoadedHdu:
    """A view of the caller's HDU whose header describes `data`, which astropy may have scaled."""

    def __init__(self, hdu: Any) -> None:
        self.name, self.ver, self.is_image = hdu.name, hdu.ver, hdu.is_image
        self.data = hdu.data if hdu.is_image else None
        self.shape = () if self.data is None else self.data.shape
        self.header = hdu.header.copy()
        if self.data is None:
            return
        dtype = self.data.dtype
        if dtype.kind == "f" or dtype.name in ("int8", "uint16", "uint32", "uint64"):
            del self.header["BZERO*"], self.header["BSCALE*"], self.header["BLANK*"]
        if "BSOFTEN" in self.header:  # astropy applies BSCALE but not Pan-STARRS's asinh
            self.header["BITPIX"] = hdu._orig_bitpix
