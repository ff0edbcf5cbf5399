"""Conversion of camera and survey headers to cards that conform to the FITS standard."""

import math
import re
from datetime import datetime
from typing import Any

from astropy.io import fits

# Keywords that describe one HDU's storage, or that dia-tools writes for one file.
_STORAGE_KEYWORDS = re.compile(
    r"SIMPLE|XTENSION|BITPIX|NAXIS.*|EXTEND|PCOUNT|GCOUNT|GROUPS|BLOCKED|BSCALE|BZERO|BLANK"
    r"|BSOFTEN|BOFFSET|EXT(NAME|VER|LEVEL|TYPE)|NEXTEND|INHERIT|Z?CHECKSUM|Z?DATASUM|ZHECKSUM"
    r"|DATAM(IN|AX)|END|LONGSTRN|CONTINUE|TFIELDS|THEAP|P(TYPE|SCAL|ZERO)\d.*"
    r"|T(TYPE|FORM|UNIT|SCAL|ZERO|NULL|DISP|DIM|BCOL|CTYP|CUNI|CRVL|CDLT|CRPX|CROT)\d.*"
    r"|Z(IMAGE|CMPTYPE|BITPIX|NAXIS\d*|TILE\d+|QUANTIZ|DITHER0|BLANK)"
    r"|WCSAXES[A-Z]?|(CPDIS|CPERR|D2IMDIS|D2IMERR)\d|(DP|D2IM)\d(\..*)?"
    r"|DIA(KIND|FMT|NEXT|VERS|CMD\d+|ID|REF|METH|GAIN|SAT|FWHM)"
)
_PER_AXIS = r"(CTYPE|CUNIT|CNAME|CRVAL|CRPIX|CDELT|CROTA|CRDER|CSYER)"
_WCS = re.compile(rf"({_PER_AXIS}|PC|CD|PV|PS)\d.*")
_WCS_2D = re.compile(
    rf"({_PER_AXIS}[12]|(PC|CD)[12]_[12]|P[VS][12]_\d\d?)[A-Z]?|(PC|CD)00[12]00[12]"
)
_STRING_KEYWORDS = re.compile(
    r"ORIGIN|TELESCOP|INSTRUME|OBSERVER|OBJECT|AUTHOR|REFERENC|CREATOR|BUNIT|TIMESYS"
    r"|(CTYPE|CUNIT|CNAME|PS\d_)\d+[A-Z]?"
)
_NUMERIC_KEYWORDS = re.compile(
    r"(EQUINOX|L(ON|AT)POLE|RESTFRE?Q|RESTWAV|VELOSYS|ZSOURCE|VELANGL).?|MJD-(OBS|AVG)|OBSGEO-[XYZ]"
    r"|(CRVAL|CRPIX|CDELT|CROTA|CRDER|CSYER|(PC|CD|PV)\d_)\d+[A-Z]?"
)
_SKY_SYSTEMS = ("ICRS", "FK5", "FK4", "FK4-NO-E", "GAPPT")
_REST_FRAMES = (
    *("TOPOCENT", "GEOCENTR", "BARYCENT", "HELIOCEN", "LSRK", "LSRD", "GALACTOC", "LOCALGRP"),
    *("CMBDIPOL", "SOURCE"),
)
_ALLOWED_VALUES = {"RADESYS": _SKY_SYSTEMS} | dict.fromkeys(
    ("SPECSYS", "SSYSOBS", "SSYSSRC"), _REST_FRAMES
)
_RENAMED = {"EPOCH": "EQUINOX", "RADECSYS": "RADESYS"}
_COMMENTARY = ("COMMENT", "HISTORY", "")
_REFERENCE_POINT_KEYWORDS = {"CTYPE1", "CTYPE2", "CRVAL1", "CRVAL2", "CRPIX1", "CRPIX2"}
_DATE = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T ] *(\d\d?)(:.*))?")
_COMMENT_LENGTH = 42  # fits after any number
_CENTURY_PIVOT = 45  # two-digit years below this are 20xx


def standardize_headers(*headers: fits.Header) -> fits.Header:
    """Return the cards of `headers` that describe the exposure; earlier headers take precedence.

    A nonconforming card is repaired if possible, and otherwise converted to a COMMENT.
    """
    cards: dict[str | int, fits.Card] = {}
    for header in headers:
        has_wcs = cards.keys() >= _REFERENCE_POINT_KEYWORDS  # two are never merged
        for card in header.cards:
            keyword = card.keyword
            if _STORAGE_KEYWORDS.fullmatch(keyword) or keyword in cards:
                continue
            if _WCS.fullmatch(keyword) and (has_wcs or not _WCS_2D.fullmatch(keyword)):
                continue
            if keyword in _RENAMED and any(_RENAMED[keyword] in other for other in headers):
                continue
            card = _repair_card(card)
            if card.keyword not in _COMMENTARY:
                cards.setdefault(card.keyword, card)
            elif card.keyword or card.value:
                cards[len(cards)] = card
    unusable = _find_unusable_wcs_keywords(cards)
    if {"PC1_1", "PC1_2"} & (cards.keys() - unusable):  # fitsverify needs explicit CDELT
        for keyword in ("CDELT1", "CDELT2"):
            cards.setdefault(keyword, fits.Card(keyword, 1.0))
    return fits.Header([_make_comment(c.image) if k in unusable else c for k, c in cards.items()])


def read_number(header: fits.Header, keyword: str) -> float:
    """Return `keyword`, which may be a quoted number; NaN if it is absent or not a number."""
    try:
        return float(str(header.get(keyword)))
    except ValueError:
        return math.nan


def _find_unusable_wcs_keywords(cards: dict[str | int, fits.Card]) -> set[str]:
    """Return the keywords of a WCS without a reference point or scale, or of an unused matrix."""
    keywords = {key for key in cards if isinstance(key, str) and _WCS.fullmatch(key)}
    has_matrix = any(key.startswith(("CD", "PC")) for key in keywords)
    if not (has_matrix and keywords >= _REFERENCE_POINT_KEYWORDS):
        return keywords
    patterns = r"PC\d_\d", r"CD\d_\d", "CROTA.*"
    pc, cd, rotation = ({key for key in keywords if re.fullmatch(p, key)} for p in patterns)
    if not pc:
        return set()
    # wcslib prefers PC to CD, but a bare rotation without CDELT has no scale.
    has_scale = "CDELT1" in cards or all(abs(cards[key].value) < 0.1 for key in pc)
    return pc if cd and not has_scale else cd | rotation


def _repair_card(card: fits.Card) -> fits.Card:
    text = card._image or card.keyword  # `card.image` raises for malformed cards
    try:
        card.verify("silentfix")
        keyword = _RENAMED.get(card.keyword, card.keyword)
        if keyword in _COMMENTARY:
            return card if _is_printable_ascii(card.image) else _make_comment(card.value)
        is_hierarch = card.image.startswith("HIERARCH ")
        has_value = "=" in card.image if is_hierarch else card.image[8:10] == "= "
        # astropy reads a string such as 'Field: 12' as a record, under another keyword.
        if card.field_specifier or card.image.startswith(" ") or not has_value:
            return _make_comment(text)
        if isinstance(card.value, fits.card.Undefined) or card.value is None:
            return _make_comment(f"{keyword} has no value")
        value = _standardize_value(keyword, card.value)
        if (keyword, value) == (card.keyword, card.value) and _has_standard_syntax(card):
            return card
        if is_hierarch:
            return fits.Card(f"HIERARCH {keyword}", value)
        # The comment may hold the value's unit.
        comment = card.comment[:_COMMENT_LENGTH] if isinstance(value, int | float) else ""
        return fits.Card(keyword, value, re.sub(r"[^ -~]", "?", comment))
    except fits.VerifyError, ValueError, OverflowError:
        return _make_comment(text)


def _is_printable_ascii(text: str) -> bool:
    return text.isascii() and text.isprintable()


def _has_standard_syntax(card: fits.Card) -> bool:
    """Return whether `card` conforms; astropy also accepts `1.0 E5` and `'a'b'`, which do not."""
    value = r"'([^']|'')*'|[TF]|[-+]?(\d+\.?\d*|\.\d+)([ED][-+]?\d+)?"
    field = card.image.partition("=")[2]
    match = re.fullmatch(rf" *({value}) *(/.*)?", field)
    return len(card.image) == 80 and _is_printable_ascii(card.image) and match is not None


def _standardize_value(keyword: str, value: Any) -> Any:
    if _NUMERIC_KEYWORDS.fullmatch(keyword):
        number = float(str(value).lstrip("JB"))
        is_invalid = {"CDELT": number == 0, "CRDER": number < 0, "CSYER": number < 0}
        if not math.isfinite(number) or is_invalid.get(keyword[:5]):
            raise ValueError(value)
        return number
    if keyword.startswith("CUNIT") and re.fullmatch("(?i)deg(rees?)?", str(value).strip()):
        return "deg"
    if _STRING_KEYWORDS.fullmatch(keyword):
        return str(value)
    if len(keyword) <= 8 and (allowed := _ALLOWED_VALUES.get(keyword[:7])):
        return allowed[allowed.index(str(value).strip().upper())]
    if len(keyword) <= 8 and keyword.startswith("DATE"):
        return standardize_date(str(value).strip())
    return value


def _make_comment(text: str) -> fits.Card:
    return fits.Card("COMMENT", re.sub(r"[^ -~]", "?", text).strip())


def standardize_date(text: str) -> str:
    """Return the date `text` in ISO 8601 and UTC; raise ValueError if it is not a date."""
    if legacy_match := re.fullmatch(r"(\d\d)/(\d\d)/(\d\d)", text):  # standard until 1999
        day, month, year = legacy_match.groups()
        text = f"{19 if int(year) >= _CENTURY_PIVOT else 20}{year}-{month}-{day}"
    if date_match := _DATE.fullmatch(text):
        year, month, day, hour, minutes_and_seconds = date_match.groups()
        time = f"T{hour:0>2}{minutes_and_seconds}" if hour else ""
        text = f"{year}-{month:0>2}-{day:0>2}{time}"
    text = re.sub(r" *(UTC?|GMT)$", "", text)
    timestamp = datetime.fromisoformat(text)
    if re.fullmatch(r"\d{4}-\d\d-\d\d(T\d\d:\d\d:\d\d(\.\d+)?)?", text):
        return text
    if offset := timestamp.utcoffset():
        timestamp -= offset
    return timestamp.replace(tzinfo=None).isoformat().removesuffix("T00:00:00" * (":" not in text))
