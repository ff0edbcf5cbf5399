"""Parsing and escaping of single cells: numbers, angles and text."""

import math
import re
from collections.abc import Iterable

# Codec error handler: bytes that are not UTF-8 pass through unchanged.
ERRORS = "surrogateescape"
_MISSING_MARKERS = frozenset(
    {"", "nan", "-nan", "na", "n/a", "#n/a", "null", "none", "-", "--", "---"}
)

_BOOLEANS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_GROUPED_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_SEXAGESIMAL = re.compile(
    r"([-+]?) *(\d{1,3})([hd°: ]) *(\d\d?)"
    r"(?:(\.\d*)[m'′]?|[m'′]?|[m'′: ] *(\d\d?(?:\.\d*)?)[s\"″]?)"
)
_FORMULA = re.compile(r"['\s]*[-=+@]")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def parse_number(cell: str) -> float:
    """Return the value of `cell`, which uses a decimal point, or NaN if it is missing."""
    text = cell.strip().lower().replace("−", "-")
    if text in _MISSING_MARKERS:
        return math.nan
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    if _GROUPED_THOUSANDS.fullmatch(text):
        if "." not in text:
            raise ValueError(
                "is ambiguous: the comma may mark decimals or thousands; save numbers with a "
                "decimal point and no grouping"
            )
        text = text.replace(",", "")
    try:
        return float(text)
    except ValueError:
        raise ValueError("is not a number") from None


def parse_angle(cell: str, *, hours: bool) -> float:
    """Return `cell` in degrees. A sexagesimal value without a unit is in hours if `hours`."""
    match = _SEXAGESIMAL.fullmatch(cell.strip().replace("−", "-"))
    if not match:
        return parse_number(cell)
    sign, leading_field, unit_symbol, minutes, fraction, seconds = match.groups()
    hours = unit_symbol == "h" or (hours and unit_symbol not in "d°")
    if int(minutes) >= 60 or float(seconds or 0) > 60:
        raise ValueError("has more than 60 minutes or seconds")
    if hours and int(leading_field) >= 24:
        raise ValueError("is beyond 24 hours; write degrees as a decimal number")
    value = int(leading_field) + float(minutes + (fraction or "")) / 60 + float(seconds or 0) / 3600
    return (-value if sign == "-" else value) * (15 if hours else 1)


def has_decimal_commas(cells: Iterable[str], *, is_likely: bool) -> bool:
    """Return whether `cells` use decimal commas; `is_likely` decides cases such as 1,234."""
    has_comma = False
    for cell in cells:
        if "." in cell:
            return False
        if not has_comma and "," in cell:
            has_comma = is_likely or not _GROUPED_THOUSANDS.fullmatch(cell.strip())
    return has_comma


def escape_formula(text: str) -> str:
    """Return `text`, prefixed with an apostrophe if a spreadsheet would evaluate it."""
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def quote_cell(text: str) -> str:
    """Return `text` quoted according to RFC 4180."""
    return '"' + text.replace('"', '""') + '"' if needs_quotes(text) else text


def needs_quotes(text: str) -> bool:
    return '"' in text or "," in text or "\r" in text or "\n" in text


def normalize_number(cell: str) -> str:
    """Return `cell` without padding, or "" if it marks a missing value."""
    cell = cell.strip()
    return "" if cell.lower() in _MISSING_MARKERS else cell


def normalize_text(cell: str) -> str:
    """Return `cell` without padding and with formulas escaped exactly once."""
    return escape_formula(unescape_formula(cell.strip()))
