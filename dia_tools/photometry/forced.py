"""Forced photometry: PSF fluxes at fixed sky positions in every difference."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from dia_tools.align.catalog import project_positions
from dia_tools.align.source_list import is_on_frame
from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.difference import Difference
from dia_tools.core.errors import DataError
from dia_tools.core.table import Table
from dia_tools.detect.photometry import Photometry, measure_psf_fluxes
from dia_tools.numerics.stamps import FWHM_PER_SIGMA, cut_stamps, make_gaussian
from dia_tools.photometry import epochs as series
from dia_tools.photometry.curves import build_flux_columns, measure_reference_fraction
from dia_tools.photometry.epochs import MAX_EXTRAPOLATION, Epoch, Reader
from dia_tools.photometry.targets import locate_targets


def measure_light_curves(
    readers: Sequence[Reader],
    targets: Table,
    threshold: float = 5.0,
    show_progress: Callable[[Sequence[Any], str], Iterable[Any]] = lambda items, _: items,
) -> Table:
    """Return a row for each target and difference, in the flux units of the first difference.

    `targets` has id, and ra, dec or x, y on the first grid; ra, dec are preferred if any difference
    has a WCS. Fluxes below `threshold` σ have no magnitude. Readers are called repeatedly, so that
    at most three differences are in memory.
    """
    epochs = list(series.match_epochs(show_progress(readers, "Matching")))
    first_points, sky = _locate_targets(targets, epochs)
    scales = series.compute_flux_scales(epochs)
    zero_points = {
        name: series.combine_zero_points(
            (e.meta, scale)
            for e, scale in zip(epochs, scales, strict=True)
            if e.meta.filter == name
        )
        for name in {epoch.meta.filter for epoch in epochs}
    }
    epoch_points = [_transform_targets(first_points, sky, epochs[0], epoch) for epoch in epochs]
    offsets = series.measure_zero_point_offsets(epochs, epoch_points)
    tables = []
    for epoch, scale, points in zip(
        show_progress(epochs, "Measuring"), scales, epoch_points, strict=True
    ):
        difference = epoch.read()
        meta, (zero_point, zero_point_error) = epoch.meta, zero_points[epoch.meta.filter]
        photometry, reference_error = _measure_fluxes(difference, points, scale)
        columns = {
            "image_id": np.full(len(points), meta.image_id, object),
            "id": targets["id"],
            **dict(zip(("x", "y", "ra", "dec"), [*points.T, *sky.T], strict=True)),
            "mjd": np.full(len(points), meta.mjd, float),
            "filter": np.full(len(points), meta.filter, object),
            **build_flux_columns(photometry, zero_point + offsets[epoch.ref_id], threshold),
            "ref_id": np.full(len(points), epoch.ref_id, object),
            "method": np.full(len(points), difference.method, object),
            "zp_err": np.full(len(points), zero_point_error),
            "flux_err_ref": reference_error,
            "min_snr": np.full(len(points), threshold),
        }
        tables.append(Table(columns))
    table = Table.concatenate(tables)
    return table.take(np.arange(len(table)).reshape(len(epochs), -1).T.ravel())


def _locate_targets(targets: Table, epochs: Sequence[Epoch]) -> tuple[Array, Array]:
    """Return the (n, 2) positions on the first grid and on the sky; NaN where unknown."""
    if "ra" in targets and any(epoch.meta.wcs for epoch in epochs):
        sky = np.column_stack([targets.get_required("ra"), targets.get_required("dec")])
        return series.project_to_pixels(epochs, sky), sky
    points = locate_targets(targets, epochs[0].meta)
    return points, series.project_to_sky(epochs, points)


def _transform_targets(first_points: Array, sky: Array, first: Epoch, epoch: Epoch) -> Array:
    """Return the targets on the grid of `epoch`: by its transform where valid, else by its WCS."""
    if epoch is first:
        return first_points
    wcs = epoch.meta.wcs if np.isfinite(sky).any() else None
    points = np.full_like(sky, np.nan) if wcs is None else project_positions(wcs, *sky.T)
    is_covered = is_on_frame(first_points, first.shape, MAX_EXTRAPOLATION if wcs is None else 0)
    if not isinstance(epoch.transform, DataError):
        points[is_covered] = epoch.transform(first_points[is_covered])
    elif wcs is None and is_covered.any():
        raise epoch.transform
    return points


def _measure_fluxes(
    difference: Difference, points: Array, scale: float
) -> tuple[Photometry, Array]:
    """Return the photometry at `points` and the reference's part of its error, times `scale`."""
    is_inside = is_on_frame(points, difference.psf.shape)
    x, y = points[is_inside].T
    fit = measure_psf_fluxes(difference, x, y)
    has_data = cut_stamps(difference.mask, x, y, 0).ravel() & bits.NO_DATA == 0
    # A host adds photon noise to both frames, but a new source only to the new frame.
    static_variance = fit.sky_error**2 * _measure_host_factor(difference, x, y)
    reference_error = np.sqrt(
        measure_reference_fraction(difference) * np.minimum(static_variance, fit.error**2)
    )
    values, flags = np.full((4, len(points)), np.nan), np.full(len(points), float(bits.NO_DATA))
    measured = [fit.flux, fit.error, fit.sky_error, reference_error]
    values[:, is_inside] = np.where(has_data, measured, np.nan)
    flags[is_inside] = fit.flags
    values[:, is_inside] /= difference.ratio.at(x, y)  # undoes patchy cloud
    flux, error, sky_error, reference_error = values * scale
    return Photometry(flux, error, sky_error, flags), reference_error


def _measure_host_factor(difference: Difference, x: Array, y: Array) -> Array:
    """Return the photon variance of the static scene at (`x`, `y`) over that of blank sky."""
    quality, radius = difference.quality, int(difference.quality.fwhm) + 1
    weights = make_gaussian(radius, quality.fwhm / FWHM_PER_SIGMA) ** 2
    stamps = cut_stamps(difference.reference, x, y, radius, quality.ref_sky).astype(float)
    level = np.tensordot(stamps, weights / weights.sum()) - quality.ref_sky
    sky_level = (quality.gain or np.inf) * quality.new_noise**2 / quality.flux_ratio
    return 1 + np.fmax(level, 0) / sky_level
