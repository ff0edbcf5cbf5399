"""The rate at which a source rises or fades."""

import math

import numpy as np

from dia_tools.core.arrays import Array

_MIN_DECLINE = 3  # σ


def fit_mag_rate(mjd: Array, mag: Array, mag_error: Array, filters: Array) -> tuple[float, float]:
    """Return the slope of `mag` in magnitudes per day and its error; NaN without two times.

    The rows are detections in order of time, and those of the most frequent of `filters` are used.
    The weighted least-squares slope is that since the peak if the decline exceeds 3σ, and else
    that of all rows. The error is scaled by √χ² per degree of freedom if that exceeds 1.
    """
    rate = error = math.nan
    if len(mjd) < 2:
        return rate, error
    names, counts = np.unique(filters, return_counts=True)
    rows = np.flatnonzero(filters == names[counts.argmax()])
    for selected in (rows[mag[rows].argmin() :], rows):
        if mjd[selected[0]] == mjd[selected[-1]]:
            continue
        weights = mag_error[selected] ** -2
        times, values = (v - weights @ v / weights.sum() for v in (mjd[selected], mag[selected]))
        information = weights @ times**2
        rate = weights @ (times * values) / information
        chi2 = weights @ (values - rate * times) ** 2 / max(len(times) - 2, 1)
        error = math.sqrt(max(chi2, 1) / information)
        if rate > _MIN_DECLINE * error:
            break
    return rate, error
