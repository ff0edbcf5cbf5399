"""Nearest-neighbor matching of detections to catalogs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError
from dia_tools.core.table import Table
from dia_tools.group.positions import compute_points, convert_chord_to_arc, has_sky_position


class Catalog(NamedTuple):
    title: str
    sources: Table
    names: Array


def cross_match(
    table: Table,
    catalogs: Sequence[Catalog],
    prefer_pixels: bool = False,
    max_separation: float = np.inf,
) -> Table:
    """Return `table` with the nearest source of `catalogs` within `max_separation` appended.

    Separations are in arcseconds if all tables have sky positions. They are in pixels otherwise, or
    if `prefer_pixels` is set and all catalogs have pixel positions.
    """
    has_position = has_sky_position(table)
    supports_sky = all("ra" in catalog.sources for catalog in catalogs) and (
        has_position.any() or not len(table)
    )
    supports_pixels = all("x" in catalog.sources for catalog in catalogs)
    if not (supports_sky or supports_pixels):
        raise InputError(
            f"{table.name} and {catalogs[0].sources.name}: all tables need ra and dec, or all x "
            "and y; candidates get a sky position from the new frame's WCS"
        )
    on_sky = supports_sky and not (prefer_pixels and supports_pixels)
    rows = np.flatnonzero(has_position) if on_sky else np.arange(len(table))
    positions = compute_points(table.take(rows), on_sky) if len(rows) else np.empty((0, 2 + on_sky))
    separations = np.full(len(table), np.nan)
    names, titles = np.full(len(table), "", object), np.full(len(table), "", object)
    for title, sources, labels in catalogs:
        usable = has_sky_position(sources) if on_sky else np.isfinite(sources["x"] + sources["y"])
        if not usable.any():
            continue
        distance, index = KDTree(compute_points(sources.take(usable), on_sky)).query(positions)
        distance = convert_chord_to_arc(distance) if on_sky else distance
        is_closer = (distance <= max_separation) & ~(separations[rows] <= distance)
        separations[rows[is_closer]], titles[rows[is_closer]] = distance[is_closer], title
        names[rows[is_closer]] = labels[usable][index[is_closer]]
    return table.with_columns(
        {"match_name": names, "match_separation": separations, "match_catalog": titles}
    )
