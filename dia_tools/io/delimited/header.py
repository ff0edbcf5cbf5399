"""Detection of the header line, the delimiter and the column names."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from dia_tools.core.columns import get_registered_names
from dia_tools.core.table import normalize_column_name
from dia_tools.io.delimited.cells import is_number

DELIMITERS = ",;\t| "
MAX_COLUMNS = 10_000
_DASH_ROW = re.compile(r"[-\s,;|]*--[-\s,;|]*")
# Only annotations that state the default: (B1950) or [rad] must not be read as ICRS degrees.
_ANNOTATION = re.compile(r"(_?[(\[](j?2000(\.0)?|icrs|deg(rees?)?|°|hms|dms|pix(els?)?|px)[)\]])+$")


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    delimiter: str
    is_padded: bool  # spaces follow the delimiters
    match_count: int  # number of names that are in `expected_names`


def strip_annotation(name: str) -> str:
    """Return the normalized column `name` without a trailing `(j2000)`, `[deg]` or the like."""
    return _ANNOTATION.sub("", name)


def _split_line(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line.strip("\r\n")], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def parse_header(line: str, expected_names: Collection[str]) -> Header | None:
    """Parse `line` with the delimiter that yields the most `expected_names`; None if it is data."""
    line = line.lstrip("\ufeff").removeprefix("#").strip(" ")
    candidates = []
    for delimiter in DELIMITERS:
        if delimiter == " " and any(character in line for character in DELIMITERS[:-1]):
            continue
        cells = _split_line(line, delimiter)
        while cells and not cells[-1]:
            cells.pop()
        names = tuple(strip_annotation(normalize_column_name(cell)) for cell in cells)
        match_count = sum(name in expected_names for name in names)
        if cells:
            is_padded = f"{delimiter} " in line
            candidates.append(Header(_normalize_names(cells), delimiter, is_padded, match_count))
    header = max(candidates, key=_rank_header, default=None)
    if header and header.match_count < 2 and any(map(is_number, header.names)):
        return None
    return header


def find_header(lines: Sequence[str], expected_names: Collection[str]) -> tuple[int, Header]:
    """Return the index and the header among a file's first `lines`, skipping titles."""
    best_match: tuple[int, Header] | None = None
    for index, line in enumerate(lines):
        header = parse_header(line, expected_names)
        if line.startswith("#") and (header is None or header.match_count < 2):
            continue
        if best_match and (
            _is_numeric_row(line, best_match[1]) or _is_text_row(line, header, best_match[1])
        ):
            break
        if header and (best_match is None or _rank_header(header) > _rank_header(best_match[1])):
            best_match = index, header
    if best_match is None:
        raise ValueError("no header row; the first line must name the columns, as in x,y")
    for index, line in enumerate(lines[: best_match[0]]):
        if not line.startswith("#") and _is_numeric_row(line, best_match[1]):
            raise ValueError(f"line {index + 1} contains data, but no header row precedes it")
    return best_match


def count_subheader_lines(lines: Sequence[str], header: Header) -> int:
    """Return how many `lines` below `header` are VizieR's row of units and row of dashes."""
    count = next((n for n, line in enumerate(lines, 1) if _DASH_ROW.fullmatch(line)), 0)
    units = _split_line(lines[0], header.delimiter) if count > 1 else []
    for name, unit in zip(header.names, units, strict=False):
        if unit in ("h", "rad") and re.match("(?i)_?(ra|de)", name):
            raise ValueError(f"the unit of {name} is '{unit}'; export the positions in degrees")
    return count


def check_names(names: Sequence[str]) -> None:
    if len(names) > MAX_COLUMNS:
        raise ValueError(f"more columns than the limit of {MAX_COLUMNS}")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} columns are named '{name[:40]}'; rename or remove the others")


def _rank_header(header: Header) -> tuple[int, bool, int]:
    # Any title splits at spaces, so that delimiter requires half of the names to match.
    is_space_delimited = header.delimiter == " "
    is_title = is_space_delimited and 2 * header.match_count < len(header.names)
    return 0 if is_title else header.match_count, not is_space_delimited, len(header.names)


def _is_numeric_row(line: str, header: Header) -> bool:
    cells = _split_line(line, header.delimiter)
    number_count = sum(map(is_number, cells))
    return len(cells) >= len(header.names) and number_count >= min(2, len(header.names))


def _is_text_row(line: str, parsed_line: Header | None, header: Header) -> bool:
    """Return whether `line` fits the columns of `header` and has no more expected names."""
    if header.delimiter == " " or (parsed_line and parsed_line.match_count > header.match_count):
        return False
    cells = _split_line(line, header.delimiter)
    return len(cells) == len(header.names) > 1 and any(cells)


def _normalize_names(cells: Sequence[str]) -> tuple[str, ...]:
    """Return `cells` with registered names normalized, unless that would merge two columns."""
    original_names, registered_names = set(cells), get_registered_names(cells)
    return tuple(
        name
        if (name := normalize_column_name(cell)) in registered_names and name not in original_names
        else cell or f"column_{index + 1}"
        for index, cell in enumerate(cells)
    )
