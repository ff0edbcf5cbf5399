"""Construction of the candidate table from a difference image."""

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.difference import Difference
from dia_tools.core.table import Table
from dia_tools.detect.blends import fit_blends
from dia_tools.detect.measure import measure_candidates
from dia_tools.detect.peaks import find_peaks
from dia_tools.detect.photometry import compute_magnitudes, measure_psf_fluxes
from dia_tools.detect.routes import PAPER_ROUTES

ROUTES = {"score": find_peaks, **PAPER_ROUTES}


def detect(difference: Difference, threshold: float = 5.0, route: str = "score") -> Table:
    """Return the measured candidates of both signs above `threshold` σ, by descending |S/N|."""
    x, y, sign = ROUTES[route](difference, threshold)
    photometry = measure_psf_fluxes(difference, x, y)
    if route == "score":
        rows, *solution, error_factor = fit_blends(difference, x, y, photometry.flux)
        x[rows], y[rows], photometry.flux[rows] = solution
        photometry.error[rows] *= error_factor
    snr = photometry.flux / photometry.error
    meta, row_count = difference.meta, len(x)
    zero_point, zero_point_error = meta.evaluate_zero_point(x, y, difference.psf.shape)
    ra, dec = np.full((2, row_count), np.nan) if meta.wcs is None else meta.wcs.to_sky(x, y)

    def make_text_column(value: str) -> Array:
        return np.full(row_count, value, object)

    table = Table(
        {
            "image_id": make_text_column(meta.image_id),
            "id": np.zeros(row_count),
            "x": x,
            "y": y,
            "ra": ra,
            "dec": dec,
            "mjd": np.full(row_count, np.nan if meta.mjd is None else meta.mjd),
            "filter": make_text_column(meta.filter),
            "sign": sign.astype(float),
            "flux": photometry.flux,
            "flux_err": photometry.error,
            "snr": snr,
            **compute_magnitudes(photometry, zero_point),
            "flags": photometry.flags.astype(float),
            "ref_id": make_text_column(difference.ref_id),
            "method": make_text_column(difference.method),
            "zp_err": zero_point_error,
        },
        meta.name,
    )
    order = np.argsort(-np.abs(snr), kind="stable")
    # The routes of PAPER_ROUTES apply `threshold` to their own statistics.
    keep_mask = snr * sign >= threshold if route == "score" else np.isfinite(snr)
    table = table.take(order[keep_mask[order]])
    return measure_candidates(
        difference, table.with_columns({"id": np.arange(1.0, len(table) + 1)})
    )
