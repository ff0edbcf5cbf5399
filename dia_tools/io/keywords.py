"""Header keywords for gain, saturation, filter and zero point."""

import math
import re
from dataclasses import astuple
from typing import Any

import numpy as np
from astropy.io import fits

from dia_tools.core.errors import InputError
from dia_tools.core.frame import Metadata, ZeroPointMap
from dia_tools.io.conventions import find_convention
from dia_tools.io.fits_writer import Cards, escape_text, unescape_text
from dia_tools.io.headers import read_number, standardize_headers
from dia_tools.io.times import EPOCH_KEYWORDS, EXPOSURE, read_exposure, read_mid_exposure
from dia_tools.io.wcs import WCS_KEYWORD, read_wcs

# EGAIN first: CMOS cameras keep an amplifier setting, not electrons per count, in GAIN.
GAIN = ("EGAIN", "GAIN", "EFFGAIN", "CCDGAIN", "ATODGAIN", "GAINA", "GAIN1", "CELL.GAIN")
SATURATION = (
    *("SATURATE", "SATLEVEL", "SATURATION", "SATLEV", "MAXLIN", "SATURATA", "CELL.SATURATION"),
)
FILTER = (
    *("FILTER", "FILTNAME", "FILTNAM", "FILTNAM1", "FILTER1", "FILTER2", "FILTERS", "BAND"),
    *("FILTER01", "FPA.FILTER", "ESO INS FILT1 NAME"),
)
ZERO_POINT = ("MAGZP", "MAGZERO", "ZP", "ZEROPT", "ZEROPNT", "ZPMAG", "PHOTZP", "ZPT")
ZERO_POINT_PER_SECOND = ("L1ZP", "MAGZPT", "FPA.ZP")  # L1ZP: to_magnitude in LCO's BANZAI

_MEMBER_CARD = re.compile(r"(.+) scale=[\d.]")  # the HISTORY of a frame in dia-stack
_MAP_PREFIXES = "ZPMAPO", "ZPMAPE"  # one card per mesh row, for offsets and errors
_MAP_UNIT = 1e-4  # magnitudes


def read_metadata(name: str, *headers: fits.Header) -> Metadata:
    """Return the metadata in `headers`, earlier ones first. `image_id` is empty without DIAID."""
    header = standardize_headers(*headers)
    image_header = headers[0]
    exposure = read_exposure(header)
    radius, fraction = (_read_positive(header, key) for key in ("ZPAPER", "ZPAPFRAC"))
    return Metadata(
        name=name,
        image_id=unescape_text(str(image_header.get("DIAID", ""))),
        mjd=read_mid_exposure(header, exposure),
        exposure=exposure,
        filter=_read_filter(header),
        zero_point=_read_zero_point(header, exposure),
        gain=_read_positive(header, *GAIN),
        saturation=_read_positive(header, *SATURATION),
        wcs=read_wcs(header, name),
        history=tuple(unescape_text(str(line)) for line in image_header["DIACMD*"].values()),
        header=header,
        zero_point_error=_read_positive(header, "ZPERR"),
        zero_point_map=_read_zero_point_map(header),
        psf_aperture=(radius, fraction) if radius and fraction else None,
        member_ids=tuple(
            unescape_text(match[1])
            for line in image_header.get("HISTORY", ())
            if (match := _MEMBER_CARD.match(line))
        ),
        is_wcs_verified=header.get("WCSVERIF") is True,
        has_color_filters=sorted(str(header.get("BAYERPAT", "")).upper()) == list("BGGR"),
    )


def build_metadata_cards(meta: Metadata) -> Cards:
    """Return the cards that must override `meta.header` for `read_metadata` to return `meta`."""
    header = fits.Header() if meta.header is None else meta.header
    exposure = read_exposure(header)
    cards: dict[str, tuple[Any, str]] = {}
    cards["DIAID"] = (escape_text(meta.image_id) or None, "the frame's id")

    def replace_cards(aliases: tuple[str, ...], keyword: str, value: Any, comment: str) -> None:
        cards.update(dict.fromkeys(aliases, (None, "")))
        cards[keyword] = (value, comment)

    if meta.exposure != exposure:
        replace_cards(EXPOSURE, "EXPTIME", meta.exposure, "[s]")
    if meta.mjd is not None and meta.mjd != read_mid_exposure(header, meta.exposure):
        replace_cards((*EPOCH_KEYWORDS, "TIMESYS"), "MJD-AVG", meta.mjd, "mid-exposure, UTC")
        cards["MJD-OBS"] = (meta.mjd - (meta.exposure or 0) / 2 / 86400, "start, UTC")
    if meta.filter != _read_filter(header):
        replace_cards(_list_filter_keywords(header), "FILTER", escape_text(meta.filter) or None, "")
    if meta.zero_point != _read_zero_point(header, meta.exposure):
        aliases = (*ZERO_POINT, *ZERO_POINT_PER_SECOND)
        replace_cards(aliases, "MAGZP", meta.zero_point, "magnitude of unit flux")
    if meta.gain != _read_positive(header, *GAIN):
        replace_cards(GAIN, "GAIN", meta.gain, "electrons per pixel unit")
    if meta.saturation != _read_positive(header, *SATURATION):
        replace_cards(SATURATION, "SATURATE", meta.saturation, "saturation level")
    stored_wcs = read_wcs(header, meta.name)
    if meta.wcs and meta.wcs.to_cards() != (stored_wcs and stored_wcs.to_cards()):
        cards |= {key: (None, "") for key in header if WCS_KEYWORD.fullmatch(key)}
        cards |= {key: (value, "") for key, value in meta.wcs.to_cards().items()}
    cards["WCSVERIF"] = (meta.is_wcs_verified or None, "the WCS agrees with a catalog")
    radius, fraction = meta.psf_aperture or (None, None)
    cards["ZPAPER"] = (radius, "[px] 2 sigma of a Gaussian aperture")
    cards["ZPAPFRAC"] = (fraction, "fraction of a star's total flux in it")
    cards["ZPERR"] = (meta.zero_point_error, "[mag] standard error of the zero point")
    cards |= {key: (None, "") for key in header if key.startswith(_MAP_PREFIXES)}
    if meta.zero_point_map is not None:
        for prefix, mesh in zip(_MAP_PREFIXES, astuple(meta.zero_point_map), strict=True):
            for index, row in enumerate(np.rint(mesh / _MAP_UNIT).astype(int), 1):
                cards[f"{prefix}{index:02}"] = (" ".join(map(str, row)), "")
    return cards


def parse_band(filter_name: str) -> str:
    """Return the band's letter in a name such as "r DECam SDSS c0002", "Bessell-V", "ZTF_g" or
    "rp"; the whole `filter_name` if it has no isolated letter."""
    match = re.search(r"(?<![A-Za-z0-9])([A-Za-z])p?(?![A-Za-z0-9])", filter_name)
    return match[1] if match else filter_name


def is_same_band(first: Metadata, second: Metadata) -> bool:
    """Return whether the two filters name one band; True if either is unknown."""
    return len({parse_band(meta.filter).lower() for meta in (first, second)} - {""}) < 2


def _read_zero_point_map(header: fits.Header) -> ZeroPointMap | None:
    if f"{_MAP_PREFIXES[0]}01" not in header:
        return None
    rows = [[str(row).split() for row in header[f"{prefix}*"].values()] for prefix in _MAP_PREFIXES]
    try:
        return ZeroPointMap(*np.array(rows, int) * _MAP_UNIT)
    except ValueError, OverflowError:
        raise InputError("the zero-point map in the header is damaged; calibrate again") from None


def _read_positive(header: fits.Header, *keywords: str, low: float = 0) -> float | None:
    """Return the first of `keywords` with a finite value above `low`."""
    values = (read_number(header, keyword) for keyword in keywords)
    return next((value for value in values if low < value < math.inf), None)


def _list_filter_keywords(header: fits.Header) -> tuple[str, ...]:
    keyword = find_convention([header], "filter_keyword").filter_keyword
    return (keyword, *FILTER) if keyword else FILTER


def _read_filter(header: fits.Header) -> str:
    """Return the first filter name; with two wheels, the first that is not an open position."""
    keywords = _list_filter_keywords(header)
    names = [name for key in keywords if (name := str(header.get(key, "")).strip())]
    real_filters = [name for name in names if not re.match(r"(?i)clear|open|empty|none", name)]
    return next(iter(real_filters if "FILTER2" in header and real_filters else names), "")


def _read_zero_point(header: fits.Header, exposure: float | None) -> float | None:
    # Pipelines write 0 or ±99 where calibration failed.
    zero_point = _read_positive(header, *ZERO_POINT, low=-90)
    if zero_point and zero_point < 90:
        offset = find_convention([header], "zero_point_offset").zero_point_offset
        return zero_point + offset * ("MAGZP" not in header)
    per_second = _read_positive(header, *ZERO_POINT_PER_SECOND)
    if per_second and per_second < 90 and exposure:
        return per_second + 2.5 * math.log10(exposure)
    if flux_at_zero := _read_positive(header, "FLUXMAG0"):
        return 2.5 * math.log10(flux_at_zero)
    unit = str(header.get("BUNIT", "")).lower()
    density, pivot = _read_positive(header, "PHOTFLAM"), _read_positive(header, "PHOTPLAM")
    if density and pivot and (seconds := 1 if unit.endswith("/s") else exposure):  # HST, in AB
        return 2.5 * (math.log10(seconds) - math.log10(density)) - 5 * math.log10(pivot) - 2.408
    if unit == "mjy/sr" and (steradians := _read_positive(header, "PIXAR_SR")):
        return 8.9 - 2.5 * math.log10(1e6 * steradians)
    return {"nanomaggy": 22.5, "nanomaggies": 22.5, "nmgy": 22.5, "njy": 31.4}.get(unit)
