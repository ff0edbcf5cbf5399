"""Parsing of user-supplied class labels."""

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError

_LABEL_VALUES = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "real"), 1.0),
    **dict.fromkeys(("0", "0.0", "false", "no", "bogus"), 0.0),
    **dict.fromkeys(("", "unsure"), np.nan),
}


def parse_labels(cells: Array, source: str) -> Array:
    """Return 1 (real), 0 (bogus) or NaN (unlabeled) per cell. `source` prefixes error messages."""
    labels = [str(cell).strip().lower() for cell in cells]
    if unknown := next((label for label in labels if label not in _LABEL_VALUES), None):
        raise InputError(
            f"{source}: invalid label '{unknown[:40]}'; use 1 or 0, real or bogus, true or false, "
            "yes or no, or leave the cell empty"
        )
    return np.array([_LABEL_VALUES[label] for label in labels])
