"""Conversion of columns to JSON-compatible values."""

import math
from typing import Any

from dia_tools.core.arrays import Array


def convert_to_json_list(values: Array, digits: int = 12) -> list[Any]:
    """Return `values` as a list, with floats rounded to `digits`, or None if not finite."""

    def convert_float(value: float) -> float | None:
        return float(f"{value:.{digits}g}") if math.isfinite(value) else None

    return [convert_float(v) if isinstance(v, float) else v for v in values.tolist()]
