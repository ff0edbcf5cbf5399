"""Registration of an image to a star catalog, which also solves or refines its WCS."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dia_tools.align.matching import Match, find_match, select_overlap
from dia_tools.align.sky_match import compute_evidence, select_populations
from dia_tools.align.source_list import SourceList, is_on_frame
from dia_tools.core.arrays import Array, Shape
from dia_tools.core.errors import DataError
from dia_tools.core.frame import Metadata, Wcs
from dia_tools.core.image import Image
from dia_tools.core.table import Table
from dia_tools.core.wcs import TanWcs, compute_unit_vectors, fit_wcs, make_fit_grid
from dia_tools.io.pointing import read_pixel_scale, read_pointing
from dia_tools.numerics.neighbors import match_mutual_nearest
from dia_tools.numerics.robust import compute_median, compute_quantile
from dia_tools.prepare.frame import MAX_REVISIONS, differ_in_width, revise_image

_MAX_STARS = 5000
_CATALOG_ERROR = 0.05  # pixels
_WCS_TOLERANCE = 0.2  # pixels by which a header's WCS may differ from the fit and be retained
# Search windows around a pointing, in frame sizes; adjacent windows overlap by a third.
_WINDOW_SIZE = 1.5
_WINDOW_STEPS = np.array(sorted(np.ndindex(3, 3), key=lambda step: math.dist(step, (1, 1)))) - 1
_ZOOM_LEVELS = 4  # halvings of the catalog's extent if the pixel scale is unknown


def register_catalog(image: Image, catalog: Table) -> tuple[Image, Array, Array]:
    """Return the revised `image`, the rows of `catalog` on it, and their (n, 2) positions.

    `catalog` has ra, dec or x, y, brightest first. These only give initial transforms, so the
    image's WCS may be wrong or missing.
    """
    match, points, projection = _match_catalog(image, catalog)
    rows = np.flatnonzero(is_on_frame(points, match.new.shape, 0.1))
    positions = match.transform(points[rows])
    for _ in range(MAX_REVISIONS):
        sources, previous_fwhm = SourceList.from_image(image), image.fwhm
        radius = max(image.fwhm / 2, 2)
        matched = match_mutual_nearest(sources.points, positions[: 2 * len(sources)], radius)[0]
        overlap = select_overlap(match.transform, match.new, sources)[1]
        limit = float(compute_quantile(match.ref.snr, 0.1))
        evidence = compute_evidence(image, overlap, sources.take(matched), np.True_, limit)
        image = revise_image(image, evidence)
        if not differ_in_width(image.fwhm, previous_fwhm):
            break
    if projection is not None:
        image = replace(image, meta=_solve_wcs(image, catalog, match, projection))
    # Measured centroids are more accurate than catalog positions, which lack proper motions.
    indices, source_rows = match_mutual_nearest(
        positions[: 2 * len(sources)], image.sources.points, max(image.fwhm / 3, 1.5)
    )
    positions[indices] = image.sources.points[source_rows]
    indices = np.flatnonzero(is_on_frame(positions, image.shape))[:_MAX_STARS]
    return image, rows[indices], positions[indices]


def project_positions(wcs: Wcs, ra: Array, dec: Array) -> Array:
    """Return (n, 2) pixels; NaN where a position is missing or the projection is not one to one."""
    points = np.full((len(ra), 2), np.nan)
    rows = np.flatnonzero(np.isfinite(ra + dec))
    x, y = wcs.to_pixels(ra[rows], dec[rows])
    is_solved = np.isfinite(x + y)
    rows, x, y = rows[is_solved], x[is_solved], y[is_solved]
    round_trip, adjacent = (compute_unit_vectors(*wcs.to_sky(x + step, y)) for step in (0, 1))
    error = np.linalg.norm(round_trip - compute_unit_vectors(ra[rows], dec[rows]), axis=1)
    is_valid = error < np.linalg.norm(adjacent - round_trip, axis=1)
    points[rows[is_valid]] = np.column_stack([x, y])[is_valid]
    return points


type _Projection = tuple[Wcs, Array]  # a WCS, and the offset added to its pixel coordinates


def _match_catalog(image: Image, catalog: Table) -> tuple[Match, Array, _Projection | None]:
    sky, *others = select_populations(image)
    stars = sky.take((image.sources.star_probability[sky.rows] > 0.1) | sky.is_flagged)
    for sources in filter(None, (sky, stars, *others)):
        for points, shape, projection in _project_catalog(catalog, image):
            rows = np.flatnonzero(is_on_frame(points, shape))[: 2 * len(sources)]
            error, size, snr = np.full((3, len(rows)), [[_CATALOG_ERROR], [image.fwhm], [np.inf]])
            listed = SourceList(
                rows,
                points[rows],
                error,
                size,
                snr,
                np.zeros(len(rows), bool),
                image.fwhm,
                shape,
                None,
            )
            if (match := find_match(listed, sources)) is not None:
                return match, points, projection
    hint = "" if image.meta.wcs or "x" in catalog else ", near the header's pointing"
    raise DataError(
        f"{image.meta.name} and {catalog.name}: no trustworthy match between the frame's "
        f"{len(image.sources)} sources and the catalog's {len(catalog)}; check that it covers the "
        f"field{hint}"
    )


def _project_catalog(
    catalog: Table, image: Image
) -> Iterator[tuple[Array, Shape, _Projection | None]]:
    """Yield the catalog's positions on planes that may resemble the frame, most probable first."""
    height, width = image.shape
    if "ra" in catalog and (wcs := image.meta.wcs) is not None:
        points, offset = (
            project_positions(wcs, catalog["ra"], catalog["dec"]),
            np.array([width, height]) // 2,
        )
        yield points, image.shape, (wcs, 0 * offset)
        yield points + offset, (2 * height, 2 * width), (wcs, offset)
    if "x" in catalog:
        yield np.column_stack([catalog["x"], catalog["y"]]), image.shape, None
    if "ra" in catalog and np.isfinite(catalog["ra"] + catalog["dec"]).sum() > 3:
        for ra, dec, center, extent in _list_search_windows(catalog, image):
            size = max(image.shape)
            scale = extent / (size - 1)
            tangent = TanWcs(ra, dec, (0, 0), (-scale, 0, 0, scale))
            offset = (size - 1) / 2 - center / scale
            points = project_positions(tangent, catalog["ra"], catalog["dec"]) + offset
            if is_on_frame(points, (size, size)).sum() > 3:
                yield points, (size, size), (tangent, offset)


def _list_search_windows(
    catalog: Table, image: Image
) -> Iterator[tuple[float, float, Array, float]]:
    """Yield squares of sky that may resemble the frame: a tangent point, a center and a size.

    All are in degrees. The matcher uses a square's brightest stars, so it needs one that is about
    as large as the frame. If the header has a pixel scale, such squares surround its pointing.
    Otherwise the whole catalog comes first, then smaller squares at the pointing or its center.
    """
    x, y, z = np.nanmean(compute_unit_vectors(catalog["ra"], catalog["dec"]), axis=0)
    ra, dec = np.degrees([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))])
    pointing, pixel_scale = read_pointing(image.meta.header), read_pixel_scale(image.meta.header)
    if pointing and pixel_scale:
        extent = max(image.shape) * pixel_scale / 3600
        for step in _WINDOW_STEPS:
            yield *pointing, extent * step, _WINDOW_SIZE * extent
    plane = project_positions(TanWcs(ra, dec, (0, 0), (-1, 0, 0, 1)), catalog["ra"], catalog["dec"])
    if not np.isfinite(plane).any():
        return
    lower, upper = np.nanmin(plane, axis=0), np.nanmax(plane, axis=0)
    extent = max(*(upper - lower), 1e-9)
    yield ra, dec, lower + extent / 2, extent
    for level in range(1, _ZOOM_LEVELS + 1):
        yield *(pointing or (ra, dec)), np.zeros(2), extent / 2**level


def _solve_wcs(image: Image, catalog: Table, match: Match, projection: _Projection) -> Metadata:
    """Return the metadata with a verified WCS: the header's if the stars confirm it, else a fit."""
    meta, (wcs, offset) = image.meta, projection
    if meta.wcs is not None:
        predicted = project_positions(
            meta.wcs, catalog["ra"][match.new.rows], catalog["dec"][match.new.rows]
        )
        errors = np.hypot(*(predicted - match.transform(match.new.points)).T)
        if compute_median(errors) < _WCS_TOLERANCE + 3 * match.precision:
            return replace(meta, is_wcs_verified=True)
    points = match.transform.invert_points(make_fit_grid(image.shape)) - offset
    solution = fit_wcs(*wcs.to_sky(*points.T), image.shape)
    return meta if solution is None else replace(meta, wcs=solution, is_wcs_verified=True)
