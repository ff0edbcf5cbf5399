"""Positions that the user gives, on the pixel grid of a frame."""

import numpy as np

from dia_tools.align.catalog import project_positions
from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError
from dia_tools.core.frame import Metadata
from dia_tools.core.table import Table


def locate_targets(targets: Table, meta: Metadata) -> Array:
    """Return the (n, 2) pixel positions of `targets`, from ra and dec if `meta` has a WCS."""
    if "ra" in targets and meta.wcs is not None:
        return project_positions(meta.wcs, targets.get_required("ra"), targets.get_required("dec"))
    if "x" not in targets:
        raise InputError(f"{meta.name}: no WCS for ra and dec; give x and y")
    if "image_id" in targets and (other_ids := set(targets["image_id"]) - {meta.image_id}):
        raise InputError(
            f"{targets.name}: has x and y on {min(other_ids)}, but positions are taken on "
            f"{meta.image_id}; if they have the same grid, use --coordinates pixels"
        )
    return np.column_stack([targets.get_required("x"), targets.get_required("y")])
