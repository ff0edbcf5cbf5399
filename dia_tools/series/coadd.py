"""Sources that are too faint for any one epoch, from co-added differences.

The co-add of a window of epochs has the significance

    Σ w F / √(Σ w + (Σ w σ_reference)²),    w = 1 / σ_independent²

since the reference's noise is the same in all of them. Windows of several lengths are searched, so
that a short event is not diluted by the remainder of the series.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.numerics.neighbors import find_close_pairs
from dia_tools.numerics.sources import find_local_maxima
from dia_tools.numerics.stamps import cut_stamps, make_radii
from dia_tools.report.stamps import render_score_stamps
from dia_tools.series.calibration import Correction
from dia_tools.series.flux_maps import FluxMaps
from dia_tools.series.reference import Reference

_WINDOW_NIGHTS = 1, 4, 16, 10**9
_MAX_SCORE = 4  # σ that one epoch can contribute, so that an artifact in it is not significant
_MAX_BLANK_SCATTER = 1.25  # σ; an annulus holds only about 15 independent values
_HALO_RADIUS, _HALO_FRACTION = 6, 0.005  # FWHM and flux of a star's persistent residuals
_EDGE_MARGIN = 3  # FWHM; stars just outside the reference leave residuals within it
_ANNULUS = 1.5, 3.5  # FWHM; measures the local scatter, which is high around bright stars


@dataclass(frozen=True)
class Peak:
    """A significant maximum of a co-add, on the reference's grid."""

    x: float
    y: float
    snr: float
    stamp: str


@dataclass
class _Window:
    max_nights: int
    sums: Array  # Σ w F, Σ w and Σ w σ_reference
    night_count: int = 0
    epoch_count: int = 0


def find_coadd_peaks(
    reference: Reference,
    nights: Iterable[Iterable[Array]],
    fwhm: float,
    threshold: float,
) -> Iterator[Peak]:
    """Yield the positive peaks above `threshold` σ in every window of consecutive `nights`.

    A night yields `compute_coadd_terms` of each of its epochs.
    """
    shape = reference.image.shape
    windows = [_Window(count, np.zeros((3, *shape), np.float32)) for count in _WINDOW_NIGHTS]

    searched_count = 1  # a window with no more epochs than its last part holds nothing new

    def close_windows(is_last: bool) -> Iterator[Peak]:
        nonlocal searched_count
        for window, parent in zip(windows, [*windows[1:], None], strict=True):
            if window.night_count < window.max_nights and not is_last:
                break
            if window.epoch_count > searched_count:
                yield from _find_peaks(reference, window.sums, fwhm, threshold)
                searched_count = window.epoch_count
            if parent is not None and window.epoch_count:
                parent.sums += window.sums
                parent.night_count += window.night_count
                parent.epoch_count += window.epoch_count
            window.sums[:] = window.night_count = window.epoch_count = 0

    for night in nights:
        for terms in night:
            windows[0].sums += terms
            windows[0].epoch_count += 1
        windows[0].night_count = searched_count = 1
        yield from close_windows(False)
    yield from close_windows(True)


def compute_coadd_terms(reference: Reference, maps: FluxMaps, correction: Correction) -> Array:
    """Return the planes w F, w and w σ_reference of one epoch, on the reference's grid."""
    score, error = maps.warp_planes(reference.image.shape)
    independent, common = reference.split_errors(error, None, correction.ref_error)
    unit = reference.image.noise.median  # keeps the squares in the range of float32
    independent *= np.float32(correction.independent_factors / unit).take(reference.classes)
    common *= np.float32(correction.reference_factors / unit).take(reference.classes)
    limit = float(_MAX_SCORE * correction.error_scales[0])
    weight = 1 / np.square(independent)
    terms = np.stack([weight * score.clip(-limit, limit) * (error / unit), weight, weight * common])
    terms[:, np.isnan(weight)] = 0
    return terms


def _find_peaks(reference: Reference, sums: Array, fwhm: float, threshold: float) -> Iterator[Peak]:
    score = sums[0] / np.sqrt(sums[1] + sums[2] ** 2 + np.finfo(np.float32).tiny)
    y, x = np.nonzero(find_local_maxima(score, threshold, int(fwhm) + 1))
    radius = int(_ANNULUS[1] * fwhm)
    radii = make_radii(radius)
    is_annulus = (radii > _ANNULUS[0] * fwhm) & (radii <= radius)
    samples = cut_stamps(score, x, y, radius)[:, is_annulus]  # 0 without data
    scatter = np.sqrt(np.sum(samples**2, axis=1) / np.maximum(np.count_nonzero(samples, axis=1), 1))
    # A peak beside masked pixels may be the slope of a maximum that they hide.
    has_data = cut_stamps(sums[1], x, y, int(fwhm) + 1).all(axis=(1, 2))
    margin = _EDGE_MARGIN * fwhm
    has_data &= (np.minimum(x, score.shape[1] - x) > margin) & (
        np.minimum(y, len(score) - y) > margin
    )
    is_source = has_data & (score[y, x] >= threshold * scatter / _MAX_BLANK_SCATTER)
    flux = sums[0, y, x] / sums[1, y, x] * reference.image.noise.median
    rows, stars, _ = find_close_pairs(
        np.column_stack([x, y]), reference.sources, _HALO_RADIUS * fwhm
    )
    is_source[rows[flux[rows] < _HALO_FRACTION * reference.source_flux[stars]]] = False
    x, y = x[is_source], y[is_source]
    stamps = render_score_stamps(score, x, y, fwhm)
    for column, row, stamp in zip(x, y, stamps, strict=True):
        profiles = score[row, column - 1 : column + 2], score[row - 1 : row + 2, column]
        dx, dy = ((c - a) / max(4 * b - 2 * a - 2 * c, 1e-6) for a, b, c in profiles)
        yield Peak(float(column + dx), float(row + dy), float(score[row, column]), stamp)
