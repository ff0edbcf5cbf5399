"""The telescope's pointing and pixel scale from a header that has no WCS."""

import math
import re
from contextlib import suppress

from astropy.io import fits

from dia_tools.io.delimited.cells import is_number, parse_angle

_POINTING_KEYWORDS = (
    *(("RA", "DEC"), ("OBJCTRA", "OBJCTDEC"), ("TELRA", "TELDEC"), ("RA-MNT", "DEC-MNT")),
    *(("RA_DEG", "DEC_DEG"), ("RA_OBS", "DEC_OBS"), ("OBJRA", "OBJDEC")),
)
_SCALE_KEYWORDS = "PIXSCALE", "PIXSCAL1", "SECPIX", "SECPIX1", "SCALE"
_ARCSEC_PER_MILLIRADIAN = 206.265  # micrometers over millimeters


def read_pointing(header: fits.Header | None) -> tuple[float, float] | None:
    """Return the J2000 right ascension and declination in degrees, or None if `header` has none."""
    if not header:
        return None
    for ra_keyword, dec_keyword in _POINTING_KEYWORDS:
        with suppress(KeyError, ValueError):
            ra = _read_right_ascension(header, ra_keyword)
            dec = parse_angle(str(header[dec_keyword]), hours=False)
            # Camera software writes zeros if no mount is connected.
            if 0 <= ra <= 360 and abs(dec) <= 90 and (ra or dec):
                return _precess_to_j2000(ra, dec, header.get("EQUINOX", 2000))
    return None


def read_pixel_scale(header: fits.Header | None) -> float | None:
    """Return the pixel scale in arcseconds, from a keyword or the pixel size and focal length."""
    if not header:
        return None
    values = {key: header.get(key) for key in (*_SCALE_KEYWORDS, "XPIXSZ", "FOCALLEN")}
    numbers = {k: v for k, v in values.items() if type(v) in (int, float) and 0 < v < math.inf}
    for keyword in _SCALE_KEYWORDS:
        # SCALE alone may be a flux scale, or arcseconds per millimeter.
        comment = header.comments[keyword] if keyword in numbers else ""
        if keyword in numbers and (keyword != "SCALE" or re.search("(?i)sec.*pix", comment)):
            return float(numbers[keyword])
    if numbers.keys() >= {"XPIXSZ", "FOCALLEN"}:
        return _ARCSEC_PER_MILLIRADIAN * numbers["XPIXSZ"] / numbers["FOCALLEN"]
    return None


def _read_right_ascension(header: fits.Header, keyword: str) -> float:
    """Return `keyword` in degrees; NaN for a decimal value below 24 whose unit is not stated."""
    text, comment = str(header[keyword]), f"{keyword} {header.comments[keyword]}".lower()
    value = parse_angle(text, hours=True)
    if not is_number(text) or value >= 24 or "deg" in comment:
        return value
    return 15 * value if re.search(r"hour|\bhrs?\b|\[h\]", comment) else math.nan


def _precess_to_j2000(ra: float, dec: float, equinox: float) -> tuple[float, float]:
    if equinox == 2000 or not 1900 <= equinox <= 2100:
        return ra, dec
    from astropy.coordinates import SkyCoord

    position = SkyCoord(ra, dec, unit="deg", frame="fk5", equinox=f"J{equinox}").icrs
    return float(position.ra.deg), float(position.dec.deg)
