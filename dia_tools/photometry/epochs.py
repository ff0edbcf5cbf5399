"""A common flux scale, zero point and sky position for a series of differences.

Epochs are matched through the reference that each difference contains. This needs no WCS and does
not depend on the seeing or depth of the new frames.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from dia_tools.align.catalog import project_positions
from dia_tools.align.register import register
from dia_tools.align.sky_match import match_sky
from dia_tools.align.source_list import is_on_frame
from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array, Shape
from dia_tools.core.difference import Difference
from dia_tools.core.errors import DataError, DiaWarning
from dia_tools.core.frame import Frame, Metadata, Wcs
from dia_tools.core.image import Image
from dia_tools.core.mesh import Mesh
from dia_tools.core.transform import Transform
from dia_tools.core.wcs import compute_unit_vectors
from dia_tools.numerics.robust import compute_mad_sigma, compute_quantile
from dia_tools.photometry.ratio import measure_flux_ratio
from dia_tools.prepare.frame import prepare

type Reader = Callable[[], Difference]

MAX_EXTRAPOLATION = 0.5  # of the frame size; a fitted transform is unreliable farther out
_WCS_TOLERANCE = 0.5  # FWHM; a larger position error loses over 30% of the flux
_MEDIAN_ERROR_FACTOR = math.sqrt(math.pi / 2)


@dataclass(frozen=True)
class Epoch:
    read: Reader
    meta: Metadata
    shape: Shape
    fwhm: float
    ref_id: str
    flux_ratio: float  # units of this epoch per unit of its reference
    ratio: Mesh  # relative variation of `flux_ratio` over the frame
    transform: Transform | DataError  # from the pixels of the first epoch, or why there is none


def match_epochs(readers: Iterable[Reader]) -> Iterator[Epoch]:
    """Yield the epoch of each reader. Only the first difference is retained in memory."""
    first: Difference | None = None
    prepare_first = cache(lambda: _prepare_reference(first))
    for read in readers:
        difference = read()
        first = first or difference
        transform: Transform | DataError = Transform.identity(first.psf.shape)
        if difference is not first and not (first.has_reference and difference.has_reference):
            transform = DataError(f"{difference.meta.name}: needs a WCS, or a reference to match")
        elif not np.array_equal(first.reference, difference.reference, equal_nan=True):
            try:
                transform = match_sky(prepare_first(), _prepare_reference(difference)).transform
            except DataError as error:
                transform = DataError(*error.args)  # the traceback would retain the frame
        meta, shape, quality = difference.meta, difference.psf.shape, difference.quality
        ratios = quality.flux_ratio, difference.ratio
        yield Epoch(read, meta, shape, quality.fwhm, difference.ref_id, *ratios, transform)


def _prepare_reference(difference: Difference | None) -> Image:
    assert difference is not None
    meta = replace(difference.meta, is_wcs_verified=True)  # `register` must not compare the WCSs
    return prepare(Frame(difference.reference, meta, difference.mask & bits.NO_DATA))


def combine_zero_points(epochs: Iterable[tuple[Metadata, float]]) -> tuple[float, float]:
    """Return the median zero point of fluxes × scale over (metadata, scale) pairs, and its error.

    Zero points with an error take precedence over those without. Both results may be NaN.
    """
    values = np.array(
        [(meta.zero_point, meta.zero_point_error, scale) for meta, scale in epochs], float
    )
    values = values[np.isfinite(values[:, 0])]
    if not len(values):
        return math.nan, math.nan
    if (has_error := np.isfinite(values[:, 1])).any():
        values = values[has_error]
    zero_points = values[:, 0] + 2.5 * np.log10(values[:, 2])
    scatter = _MEDIAN_ERROR_FACTOR * compute_mad_sigma(zero_points) if len(values) > 1 else np.nan
    # Epochs that inherit the reference's zero point have equal values, and count as one.
    independent_count = 1 + np.count_nonzero(np.diff(np.sort(zero_points)) > 1e-6)
    error = np.fmax(scatter, np.median(values[:, 1])) / math.sqrt(independent_count)
    return float(np.median(zero_points)), float(error)


def measure_zero_point_offsets(
    epochs: Sequence[Epoch], epoch_points: Sequence[Array]
) -> dict[str, Array]:
    """Return, per reference, its zero point at the targets minus its mean, in magnitudes.

    This is the part of each epoch's zero-point map that the flux ratio does not explain, such as
    a flat-field error that all frames share.
    """
    offsets: dict[str, list[Array]] = {epoch.ref_id: [] for epoch in epochs}
    for epoch, points in zip(epochs, epoch_points, strict=True):
        if (variation := epoch.meta.zero_point_map) is not None:
            x, y = np.nan_to_num(points).T
            offset = Mesh(variation.offset, epoch.shape).at(x, y)
            offset -= 2.5 * np.log10(epoch.ratio.at(x, y))
            offsets[epoch.ref_id].append(np.where(is_on_frame(points, epoch.shape), offset, np.nan))
    return {
        ref_id: np.nan_to_num(compute_quantile(np.transpose(values))) if values else np.zeros(1)
        for ref_id, values in offsets.items()
    }


def compute_flux_scales(epochs: Sequence[Epoch]) -> Array:
    """Return the factor that converts the fluxes of each epoch to the units of the first.

    Epochs with one reference are related by their flux ratios. Two references are related by their
    zero points if both are calibrated, and otherwise by their stars.
    """
    groups: dict[str, list[Epoch]] = {}
    for epoch in sorted(epochs, key=lambda epoch: (epoch.ref_id, epoch.meta.image_id)):
        groups.setdefault(epoch.ref_id, []).append(epoch)
    zero_points = {
        ref_id: combine_zero_points((epoch.meta, 1 / epoch.flux_ratio) for epoch in group)[0]
        for ref_id, group in groups.items()
    }
    base = max(groups, key=lambda ref_id: (math.isfinite(zero_points[ref_id]), len(groups[ref_id])))
    factors = {ref_id: 10 ** (0.4 * (zero_points[base] - zp)) for ref_id, zp in zero_points.items()}
    factors[base] = 1.0
    for ref_id in (ref_id for ref_id in groups if math.isnan(factors[ref_id])):
        image, counterpart = (_prepare_reference(groups[key][0].read()) for key in (base, ref_id))
        pair = register(image, counterpart)
        factors[ref_id] = measure_flux_ratio(pair.new, pair.ref, pair.sources)
    scales = np.array([factors[epoch.ref_id] / epoch.flux_ratio for epoch in epochs])
    return scales / scales[0]


def _list_solutions(epochs: Sequence[Epoch]) -> list[tuple[Epoch, Wcs, Transform]]:
    """Return the matched epochs that have a WCS; only the verified ones if there are any."""
    solutions = [
        (epoch, epoch.meta.wcs, epoch.transform)
        for epoch in epochs
        if epoch.meta.wcs is not None and isinstance(epoch.transform, Transform)
    ]
    return [item for item in solutions if item[0].meta.is_wcs_verified] or solutions


def project_to_pixels(epochs: Sequence[Epoch], sky: Array) -> Array:
    """Return the median over the WCSs of the (n, 2) ra, dec `sky` on the grid of the first epoch.

    The result is NaN far outside that grid. Raises DataError unless most of the WCSs agree.
    """
    solutions = _list_solutions(epochs)
    estimates = np.full((len(solutions), *sky.shape), np.nan)
    for estimate, (epoch, wcs, transform) in zip(estimates, solutions, strict=True):
        points = project_positions(wcs, *sky.T)
        is_near = is_on_frame(points, epoch.shape, MAX_EXTRAPOLATION)
        estimate[is_near] = transform.invert_points(points[is_near])
    median = np.ma.median(np.ma.masked_invalid(estimates), axis=0).filled(np.nan)
    distances = np.linalg.norm(estimates - median, axis=-1)[:, is_on_frame(median, epochs[0].shape)]
    offsets = np.ma.median(np.ma.masked_invalid(distances), axis=1) if distances.size else None
    tolerance = _WCS_TOLERANCE * np.median([epoch.fwhm for epoch in epochs])
    if offsets is not None and (outlier_count := np.sum(offsets.filled(0) > tolerance)):
        message = (
            f"{solutions[offsets.argmax()][0].meta.name}: its WCS is {offsets.max():.3g} px from "
            f"the median, and {outlier_count} of {offsets.count()} exceed {tolerance:.1f} px"
        )
        if 2 * outlier_count >= offsets.count():
            raise DataError(f"{message}; verify one with dia-calibrate, or give pixel positions")
        warnings.warn(f"{message}; using the median", DiaWarning, stacklevel=1)
    return median


def project_to_sky(epochs: Sequence[Epoch], points: Array) -> Array:
    """Return the median (n, 2) ra, dec of `points` on the first grid; NaN without a valid WCS."""
    sky = np.full_like(points, np.nan)
    is_near = is_on_frame(points, epochs[0].shape, MAX_EXTRAPOLATION)
    if not (solutions := _list_solutions(epochs)) or not is_near.any():
        return sky
    vectors = [compute_unit_vectors(*w.to_sky(*t(points[is_near]).T)) for _, w, t in solutions]
    x, y, z = np.median(vectors, axis=0).T
    sky[is_near] = np.degrees([np.arctan2(y, x) % (2 * np.pi), np.arctan2(z, np.hypot(x, y))]).T
    try:
        project_to_pixels(epochs, sky)
    except DataError as error:
        cause = str(error).rpartition(";")[0]
        warnings.warn(f"{cause}; ra and dec are left empty", DiaWarning, stacklevel=1)
        sky[:] = np.nan
    return sky
