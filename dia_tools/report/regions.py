"""DS9 region files."""

import re

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.table import Table
from dia_tools.group.positions import compute_default_radius
from dia_tools.score.matching import get_signs


def format_regions(table: Table, names: Array, on_sky: bool) -> str:
    """Return one circle per row: green if positive, cyan if negative, dashed red if rejected."""
    radius = 3 * compute_default_radius(table, on_sky)
    if on_sky:
        positions = zip(table.get_required("ra"), table.get_required("dec"), strict=True)
        circles = [f'circle({ra % 360:.7f},{dec:.7f},{radius:.3g}")' for ra, dec in positions]
    else:
        positions = zip(table.get_required("x") + 1, table.get_required("y") + 1, strict=True)
        circles = [f"circle({x:.3f},{y:.3f},{radius:.3g})" for x, y in positions]
    styles = np.select(
        [table.get("is_real") == 0, get_signs(table) < 0], ["red dash=1", "cyan"], "green"
    )
    lines = ["# Region file format: DS9 version 4.1", "icrs" if on_sky else "image"]
    for circle, style, name in zip(circles, styles, names, strict=True):
        # Braces, semicolons and line breaks would end the text, and the format has no escapes.
        text = re.sub(r"[^\w .+-]", "_", name, flags=re.ASCII)
        lines.append(f"{circle} # color={style} text={{{text}}}")
    return "\n".join(lines) + "\n"
