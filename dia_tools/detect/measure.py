"""Pixel measurements of all candidates, computed on stamps in fixed-size batches."""

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.columns.measurements import COLUMNS
from dia_tools.core.difference import Difference
from dia_tools.core.table import Table
from dia_tools.core.threads import parallel_map, split_batches
from dia_tools.core.wcs import compute_unit_vectors
from dia_tools.detect.chains import measure_chains
from dia_tools.detect.context import measure_context
from dia_tools.detect.cutouts import Cutouts, compute_stamp_radius
from dia_tools.detect.sextractor import MARGIN, MAX_STRIP_PIXELS, measure_objects
from dia_tools.detect.shape import measure_shape
from dia_tools.detect.surroundings import count_neighbors, measure_surroundings


def measure_candidates(difference: Difference, candidates: Table) -> Table:
    """Return `candidates` (columns x, y, sign, snr) with the measurement columns appended."""
    if not len(candidates):
        return candidates.with_columns({column.name: np.empty(0) for column in COLUMNS})
    stamp_size = 2 * (compute_stamp_radius(difference.quality.fwhm) + MARGIN) + 1
    batch_size = MAX_STRIP_PIXELS // stamp_size**2 // 2

    def measure_batch(rows: slice) -> Table:
        cutouts = Cutouts.build(difference, candidates.take(rows))
        columns = measure_objects(cutouts) | measure_shape(cutouts) | measure_context(cutouts)
        return Table(columns | measure_surroundings(cutouts) | measure_chains(cutouts))

    measured = Table.concatenate(
        parallel_map(measure_batch, split_batches(len(candidates), batch_size))
    )
    statistics = _get_frame_statistics(difference)
    columns = {name: np.full(len(candidates), value) for name, value in statistics.items()}
    columns |= measured.columns
    columns["neighbours"] = count_neighbors(candidates, difference.quality.fwhm)
    columns |= _compute_magnitudes(
        measured, difference.meta.zero_point or 0.0, statistics["pixel_scale"]
    )
    return candidates.with_columns({column.name: columns[column.name] for column in COLUMNS})


def _compute_magnitudes(measured: Table, zero_point: float, pixel_scale: float) -> dict[str, Array]:
    def get_positive(name: str) -> Array:
        return np.where(measured[name] > 0, measured[name], np.nan)

    area = pixel_scale**2 if pixel_scale > 0 else 1.0
    columns = {
        "mu_max": zero_point - 2.5 * np.log10(get_positive("flux_max") / area),
        "mu_threshold": zero_point - 2.5 * np.log10(get_positive("threshold") / area),
    }
    for kind in ("iso", "aper", "auto"):
        flux = get_positive(f"flux_{kind}")
        columns[f"mag_{kind}"] = zero_point - 2.5 * np.log10(flux)
        columns[f"magerr_{kind}"] = 2.5 / np.log(10) * measured[f"fluxerr_{kind}"] / flux
    return columns


def _get_frame_statistics(difference: Difference) -> dict[str, float]:
    quality, exposure = difference.quality, difference.meta.exposure
    return {
        "diff_fwhm": quality.fwhm,
        "new_fwhm": quality.new_fwhm,
        "ref_fwhm": quality.ref_fwhm,
        "new_sky": quality.new_sky,
        "ref_sky": quality.ref_sky,
        "pixel_scale": _compute_pixel_scale(difference),
        "exposure": np.nan if exposure is None else exposure,
        "star_chi2": quality.star_chi2,
        "fitted_stars": float(quality.stars),
    }


def _compute_pixel_scale(difference: Difference) -> float:
    """Return arcseconds per pixel at the frame center, as the square root of the pixel area."""
    if difference.meta.wcs is None:
        return np.nan
    height, width = difference.mask.shape
    x, y = width / 2 + np.array([0.0, 1, 0]), height / 2 + np.array([0.0, 0, 1])
    corners = compute_unit_vectors(*difference.meta.wcs.to_sky(x, y))
    area = np.linalg.norm(np.cross(corners[1] - corners[0], corners[2] - corners[0]))
    return float(3600 * np.degrees(np.sqrt(area)))
