"""Noise, mask and PSF planes: their extension names and their decoding."""

import re
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from astropy.io import fits

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.io.conventions import Convention, find_convention, find_values
from dia_tools.io.fits_reader import FitsFile, decode_pixels, get_card_value

_ROLES = {
    "sigma": ("ERR", "ERROR", "SIGMA", "RMS", "NOISE", "UNCERT", "UNCERTAINTY", "STDDEV"),
    "var": ("VAR", "VARIANCE"),
    "weight": ("WHT", "WGT", "WEIGHT", "WEIGHTS", "IVAR", "INVVAR"),
    "mask": ("MASK", "MSK", "DQ", "BPM", "FLAGS", "FLG", "DQMASK"),
    "psf": ("PSF",),
}
NOISE_ROLES = ("sigma", "var", "weight")
PLANE_FIELDS = {role: "sigma" if role in NOISE_ROLES else role for role in _ROLES}  # of `Frame`
_NDDATA_ROLES = {"VarianceUncertainty": "var", "InverseVariance": "weight"}


def get_plane_role(hdu: Any) -> str | None:
    """Return "sigma", "var", "weight", "mask" or "psf" for `hdu`, or None for a science image."""
    if (uncertainty_type := get_card_value(hdu.header, "UTYPE")) in _NDDATA_ROLES:
        return _NDDATA_ROLES[uncertainty_type]
    # Euclid and TESS put the detector first: DET11.RMS, CAMERA.CCD 1.1 uncert.
    names = re.split("[. ]", hdu.name)[-1], str(get_card_value(hdu.header, "EXTTYPE"))
    return next((role for role in _ROLES for name in names if name.upper() in _ROLES[role]), None)


def decode_plane(file: FitsFile, hdu: Any, role: str) -> Array:
    """Return `hdu` in its `role`. Noise becomes σ, which is 0 or not finite if unusable."""
    if role == "mask":
        return _decode_mask(file, hdu)
    if role in ("sigma", "psf"):
        return decode_pixels(hdu, file.name)
    dtype = np.float64 if hdu.header["BITPIX"] == -64 else np.float32
    values = decode_pixels(hdu, file.name, dtype)
    with np.errstate(all="ignore"):
        np.sqrt(values, out=values)
        if role == "weight":
            np.reciprocal(values, out=values)
        return values.astype(np.float32, copy=False)


def _decode_mask(file: FitsFile, hdu: Any) -> Array:
    """Return `hdu` as `core.mask` bits. Any nonzero value is bad unless the survey is known."""
    bitpix = hdu.header["BITPIX"]
    if file.kind and hdu.name == "MASK" and bitpix == 8:
        return decode_pixels(hdu, file.name, np.uint8)
    if bitpix < 0:
        return (decode_pixels(hdu, file.name) != 0).astype(np.uint8) * bits.BAD
    images = [other for other in file.hdus if (other.name, other.ver) == ("SCI", hdu.ver)]
    headers = [source.header for source in (hdu, *images, file.primary_hdu)]
    convention = find_convention(headers, "mask_bits", "mask_planes", "mask_codes")
    flags = decode_pixels(hdu, file.name, np.int64)
    if codes := convention.mask_codes:
        table = [0] + [codes.get(code, bits.BAD) for code in range(1, max(codes) + 2)]
        return np.array(table, np.uint8).take(np.abs(flags), mode="clip")
    mapping = _build_bit_mapping(convention, headers)
    specific_bits = reduce(or_, (key for key, value in mapping if value != bits.BAD), 0)
    mask = np.zeros(flags.shape, np.uint8)
    for survey_bits, internal_bits in mapping:
        if internal_bits == bits.BAD:
            survey_bits &= ~specific_bits
        mask[(flags & survey_bits) != 0] |= internal_bits
    return mask


def _build_bit_mapping(convention: Convention, headers: list[fits.Header]) -> list[tuple[int, int]]:
    """Return pairs of the survey's bits and the `core.mask` bits that they set."""
    if convention.mask_planes:
        planes = {key[3:]: 1 << index for key, index in find_values(headers, "MP_*").items()}
        values = find_values(headers, "MSKM*")
        for key, name in find_values(headers, "MSKN*").items():
            planes[name] = values.get(f"MSKM{key[4:]}") or 1 << int(key[4:])
        return [(planes.get(name, 0), value) for name, value in convention.mask_planes.items()]
    return [
        (int(find_values(headers, key)[key]) if isinstance(key, str) else key, value)
        for key, value in convention.mask_bits.items()
    ] or [(-1, bits.BAD)]
