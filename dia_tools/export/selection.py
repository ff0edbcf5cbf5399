"""Selection of the objects to export, and conversions that the reports share."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError, UsageError
from dia_tools.core.table import Table
from dia_tools.group.observations import Objects, collect_objects
from dia_tools.io.keywords import parse_band

_MJD_ZERO = datetime(1858, 11, 17)


def select_objects(
    table: Table, ids: Sequence[str], ranks: Sequence[int], count: int | None, is_discovery: bool
) -> Objects:
    """Return the first `count` objects of `table` among those with one of `ids` or `ranks`.

    Without either, all are selected, but a discovery report omits vetoed, rejected, moving and
    undetected objects.
    """
    objects = collect_objects(table)
    is_selected = np.full(len(objects), not (ids or ranks))
    object_ranks = objects.reduce_rows(np.fmin, "object_rank")
    for name, keys, values in (
        ("id", ids, objects.get_ids()),
        ("object_rank", ranks, object_ranks),
    ):
        for key in keys:
            if (match_count := np.sum(values == key)) != 1:
                raise InputError(
                    f"{table.name}: {match_count} objects have the {name} '{key}'; expected one"
                )
            is_selected |= values == key
    if is_discovery and not (ids or ranks):
        is_selected = ~objects.find_moving() & (objects.reduce_rows(np.fmax, "is_real") != 0)
        is_selected &= np.isin(np.arange(len(objects)), objects.detections["object"])
        if "veto_reason" in table:
            is_selected &= table["veto_reason"][objects.first_rows] == ""
    selected_indices = np.flatnonzero(is_selected)[:count]
    if len(selected_indices) == len(objects):
        return objects
    return collect_objects(table.take(np.isin(objects.indices, selected_indices)))


def format_time(mjd: float, separator: str = "T") -> str:
    """Return `mjd` in ISO 8601, to the millisecond."""
    time = _MJD_ZERO + timedelta(milliseconds=round(mjd * 86_400_000))
    return time.isoformat(separator, "milliseconds")


def compute_total_errors(table: Table, errors: Array) -> Array:
    """Return the magnitude `errors` plus the zero point's in quadrature, at least 0.001."""
    return np.maximum(np.hypot(errors, np.nan_to_num(table.get("zp_err"))), 0.001)


def get_band_code(
    filter_name: str, overrides: Mapping[str, str], codes: Mapping[str, str], default: str = ""
) -> str:
    """Return the recipient's code for `filter_name`: from `overrides`, `codes` or `default`."""
    if code := overrides.get(filter_name) or codes.get(parse_band(filter_name), default):
        return code
    raise UsageError(
        f"the recipient's code for the filter '{filter_name}' is unknown; give "
        f"--band '{filter_name}=CODE'"
    )


def check_text(option: str, text: str, max_length: int, forbidden: str) -> str:
    """Return `text` if it is one line of at most `max_length` characters, none `forbidden`."""
    if (
        not (text.strip() and text.isprintable())
        or len(text) > max_length
        or set(text) & set(forbidden)
    ):
        raise UsageError(
            f"{option} is {text!r}; the format takes one line of 1 to {max_length} characters, "
            f"without any of {forbidden}"
        )
    return text.strip()
