"""Positions for forced photometry, from options or from a catalog."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from dia_tools.core.errors import InputError, UsageError
from dia_tools.core.table import Table
from dia_tools.io.catalogs import get_source_names, get_texts, read_catalog
from dia_tools.io.delimited.cells import parse_angle, parse_number


def parse_pixel_targets(arguments: Sequence[str]) -> Table:
    """Return the positions in `arguments` of the form X,Y, 1-based."""
    pairs = []
    for argument in arguments:
        try:
            x, y = map(parse_number, argument.split(","))
        except ValueError:
            x = y = math.nan
        if not math.isfinite(x + y):
            raise UsageError(f"--at is '{argument}'; give pixels as X,Y, such as 264.5,228.5")
        pairs.append((x - 1, y - 1))
    return _build_targets(("x", "y"), pairs)


def parse_sky_targets(arguments: Sequence[str]) -> Table:
    """Return the positions in `arguments` of the form RA,DEC, in degrees or sexagesimal."""
    pairs = []
    for argument in arguments:
        try:
            first, second = argument.split(",")
            ra, dec = parse_angle(first, hours=True), parse_angle(second, hours=False)
        except ValueError:
            ra = dec = math.nan
        if not (0 <= ra <= 360 and abs(dec) <= 90):
            raise UsageError(
                f"--radec is '{argument}'; give RA,DEC as 197.4504,-23.3815 or 13:09:48.1,-23:22:53"
            )
        pairs.append((ra, dec))
    return _build_targets(("ra", "dec"), pairs)


def read_targets(path: str, name_column: str | None, coordinates: str | None) -> Table:
    """Return the catalog's positions with unique ids; one row per object for dia-group output."""
    catalog = read_catalog(path)
    if "object_id" in catalog and "n_epochs" in catalog:
        objects = get_texts(catalog, "object_id").astype(str)
        catalog = catalog.take(np.sort(np.unique(objects, return_index=True)[1]))
    if "object_origin" in catalog and "ref_id" in catalog:  # x and y are on a series' reference
        catalog = catalog.with_columns({"image_id": catalog["ref_id"]})
    columns = {"sky": ["ra", "dec"], "pixels": ["x", "y"]}.get(coordinates or "")
    if columns and columns[0] not in catalog:
        raise InputError(f"{catalog.name}: has no {' and '.join(columns)}; omit --coordinates")
    if not columns:
        columns = ["x", "y", "image_id"]
        if "x" not in catalog or np.isfinite(catalog.get("ra")).any():
            columns += ["ra", "dec"]
    names = get_source_names(catalog, name_column)
    counts = Counter(names)
    names[:] = [name if counts[name] == 1 else f"{name}/{row}" for row, name in enumerate(names, 1)]
    return catalog.select(columns).with_columns({"id": names})


def _build_targets(axes: tuple[str, str], pairs: list[tuple[float, float]]) -> Table:
    names = np.array([str(number) for number in range(1, len(pairs) + 1)], object)
    return Table({"id": names, **dict(zip(axes, np.transpose(pairs), strict=True))}, "the options")
