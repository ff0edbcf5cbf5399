"""Exposure time and mid-exposure MJD from a standardized header."""

import math
import re
from contextlib import suppress
from datetime import datetime, timedelta

from astropy.io import fits

from dia_tools.io.conventions import find_convention
from dia_tools.io.headers import read_number, standardize_date

EXPOSURE = ("EXPTIME", "EXPOSURE", "XPOSURE", "EXP_TIME", "EXPOS", "ITIME", "INTTIME", "TEXPTIME")
_MJD_MIDPOINT = ("MJD-AVG", "MJD-MID", "MJDMID", "EXPMID", "JD-AVG", "JD-MID", "JD_MID", "JDMID")
_DATE_MIDPOINT = ("DATE-AVG", "DATE-MID")
_MJD_START = ("MJD-BEG", "MJD-OBS", "MJD_OBS", "MJDOBS", "OBSMJD", "EXPSTART", "MJD")
_DATE_START = ("DATE-BEG", "DATE-OBS", "DATE_OBS", "DATEOBS", "UTDATE", "UT-DATE", "OBS-DATE")
_TIME_START = (
    *("TIME-OBS", "TIME_OBS", "UTSTART", "UT-START", "UT_START", "UT", "UTC", "UTC-OBS"),
    *("UTC_OBS", "UTTIME", "TAIHMS"),
)
_JD_START = ("JD_SOBS", "JD", "JD-OBS", "JD_OBS", "OBSJD", "JULDATE")
_JD_UTC = ("JD_UTC", "JD-UTC")  # mid-exposure, as AstroImageJ writes it
EPOCH_KEYWORDS = (*_MJD_MIDPOINT, *_DATE_MIDPOINT, *_MJD_START, *_DATE_START, *_JD_START, *_JD_UTC)

_DAY = 86400  # seconds
_JD_AT_MJD_ZERO = 2400000.5
_MAX_MJD = 2e5  # a larger value is not an MJD
_SECONDS_AHEAD_OF_TAI = {"TAI": 0.0, "TT": 32.184, "TDB": 32.184, "GPS": -19.0}
# symbol: seconds, and the names that are unambiguous in a comment's prose
_UNITS = {
    "us": (1e-6, "usecs?|microsec(?:ond)?s?"),
    "ms": (1e-3, "ms|msecs?|millisec(?:ond)?s?"),
    "s": (1.0, "secs?|seconds?"),
    "min": (60.0, "mins|minutes"),
    "h": (3600.0, "hrs?|hours"),
    "d": (_DAY, "days"),
}
_QUANTITY = re.compile(r"([-+]?[\d.]+(?:e[-+]?\d+)?) *([a-z]*)", re.IGNORECASE)
_TIME_OF_DAY = re.compile(
    r"(\d\d?)[: ](\d\d)(?:[: ](\d\d?(?:\.\d*)?))? *([AP]M)? *(?:UTC?|GMT|Z)?", re.IGNORECASE
)


def read_exposure(header: fits.Header) -> float | None:
    """Return the exposure time in seconds."""
    default_units = {"EXPOSURE": find_convention([header], "exposure_unit").exposure_unit}
    durations = (_read_duration(header, key, default_units.get(key) or "s") for key in EXPOSURE)
    return next(filter(None, durations), None)


def read_mid_exposure(header: fits.Header, exposure: float | None) -> float | None:
    """Return the UTC MJD of mid-exposure, or None if the header does not determine it."""
    half_exposure = (exposure or 0) / 2 / _DAY
    mjd = (
        _read_julian_date(header, _MJD_MIDPOINT, 0)
        or _sum_midpoint_terms(header)
        or _read_calendar_date(header, _DATE_MIDPOINT, (), 0)
        or _read_julian_date(header, _MJD_START, half_exposure)
        or _read_calendar_date(header, _DATE_START, _TIME_START, half_exposure)
        or _read_julian_date(header, _JD_START, half_exposure)
    )
    if mjd is None:
        is_start = any("start" in header.comments[key].lower() for key in _JD_UTC if key in header)
        return _read_julian_date(header, _JD_UTC, half_exposure * is_start)
    tai_offset = _SECONDS_AHEAD_OF_TAI.get(str(header.get("TIMESYS", "")).upper())
    if tai_offset is None:
        return mjd
    import erfa

    return float(erfa.ufunc.taiutc(_JD_AT_MJD_ZERO, mjd - tai_offset / _DAY)[1])


def _read_duration(header: fits.Header, keyword: str, default_unit: str) -> float | None:
    """Return `keyword` in seconds, if positive. Its unit may be in its value or its comment."""
    if match := _QUANTITY.fullmatch(str(header.get(keyword)).strip()):
        text = (f"[{match[2]}]" if match[2] else header.comments[keyword]).lower()
        units = [
            (unit_match.start(), seconds)
            for symbol, (seconds, names) in _UNITS.items()
            if (unit_match := re.search(rf"([\[(]|\bin ){symbol}\b(?! \w)|\b({names})\b", text))
        ]
        if units or not match[2]:
            with suppress(ValueError):
                duration = float(match[1]) * (min(units)[1] if units else _UNITS[default_unit][0])
                return duration if 0 < duration < math.inf else None
    return None


def _read_julian_date(
    header: fits.Header, keywords: tuple[str, ...], half_exposure: float
) -> float | None:
    """Return the first MJD or JD of `keywords` as an MJD, plus `half_exposure` unless it is a
    midpoint. A small JD is skipped: it may be reduced, modified or truncated."""
    has_date = any(keyword in header for keyword in _DATE_START)
    for keyword in keywords:
        if not math.isfinite(value := read_number(header, keyword)):
            continue
        comment = header.comments[keyword].lower()
        is_modified = re.match(r"MJD|OBSMJD|EXP", keyword) or re.search(r"modified|\bmjd", comment)
        mjd = value if is_modified and value < _MAX_MJD else value - _JD_AT_MJD_ZERO
        is_day_number = isinstance(header[keyword], int) or (
            has_date and mjd.is_integer() and keywords is not _MJD_MIDPOINT
        )
        is_corrected = re.search("heliocen|barycen", comment)
        if 0 < mjd < _MAX_MJD and not is_day_number and not is_corrected:
            return mjd if re.search(r"\bmid(?!night)", comment) else mjd + half_exposure
    return None


def _sum_midpoint_terms(header: fits.Header) -> float | None:
    terms = find_convention([header], "midpoint_terms").midpoint_terms
    mjd = sum((weight * read_number(header, k) for k, weight in terms.items()), -_JD_AT_MJD_ZERO)
    return mjd if 0 < mjd < _MAX_MJD else None


def _read_calendar_date(
    header: fits.Header,
    date_keywords: tuple[str, ...],
    time_keywords: tuple[str, ...],
    half_exposure: float,
) -> float | None:
    """Return the MJD of the first date with a time of day, plus `half_exposure`."""
    times = [_read_time_of_day(header, k) for k in time_keywords if header.get(k, "") != ""]
    time_of_day = next((time for time in times if time is not None), None)
    for keyword in date_keywords:
        text = str(header.get(keyword)).strip()
        if not re.match(r"\d{4}", text):  # only DATE* has a standard order for two-digit years
            continue
        try:
            text = standardize_date(text)
            timestamp = datetime.fromisoformat(text)
        except ValueError, OverflowError:
            continue
        mjd = (timestamp - datetime(1858, 11, 17)) / timedelta(days=1)
        # Some cameras write midnight in the date, and the time in another card.
        if "T" in text and not (times and mjd.is_integer()):
            return mjd + half_exposure
        if time_of_day is not None:
            return mjd + time_of_day / _DAY + half_exposure
    return None


def _read_time_of_day(header: fits.Header, keyword: str) -> float | None:
    """Return seconds since midnight, from a 24-hour or 12-hour clock or from decimal hours."""
    if match := _TIME_OF_DAY.fullmatch(str(header[keyword]).strip()):
        hours = int(match[1])
        if match[4]:
            hours = hours % 12 + 12 * (match[4].upper() == "PM")
        seconds: float | None = 3600 * hours + 60 * int(match[2]) + float(match[3] or 0)
    else:
        seconds = _read_duration(header, keyword, "h")
    return seconds if seconds is not None and seconds < _DAY else None
