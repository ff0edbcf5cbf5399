"""Statistics of one light curve: detections, rate, variability and period."""

import math

import numpy as np
from scipy.special import chdtrc

from dia_tools.core.arrays import Array
from dia_tools.core.table import Table
from dia_tools.photometry.curves import compute_independent_errors, is_unbiased
from dia_tools.photometry.rate import fit_mag_rate
from dia_tools.score.grouping import compute_ranks

_PEAK_COLUMNS = ("mjd", "filter", "flux", "flux_err", "snr", "mag", "mag_err")
COLUMNS = (
    *_PEAK_COLUMNS,
    *("n_measured", "first_mjd", "first_mag", "first_mag_err", "first_filter", "last_mjd"),
    *("limit_mjd", "limit_mag", "limit_filter", "mag_rate", "mag_rate_err"),
    *("chi2", "chi2_trimmed", "best_period", "period_fap"),
)
_TRIMMED_FRACTION = 0.05
_MAX_CONSTANT_PROBABILITY = 1e-3  # of chi2_trimmed, for a period search
_MIN_PERIOD_TIMES = 8  # twice the parameters of a sinusoid
_MAX_FREQUENCY_RANGE = 12, 300  # cycles per day; the sampling decides within this range
_OVERSAMPLING, _MAX_FREQUENCY_COUNT = 5, 200_000
_FREQUENCY_BATCH_SIZE = 4096  # the fast method takes about 1 kB per frequency
_MISFIT = 0.1  # of the flux scatter; no real light curve is closer to a sinusoid


def summarize_curve(epochs: Table, rows: Table, threshold: float) -> dict[str, float | str]:
    """Return those of `COLUMNS` that are defined for one object.

    `epochs` has a row for each epoch, in order of time. `rows` is the light curve as it is written,
    which may be binned; detections and limits refer to it.
    """
    summary: dict[str, float | str] = {"n_measured": np.isfinite(epochs["flux"]).sum()}
    if not summary["n_measured"]:
        return summary
    snr, mjd = rows["snr"], rows["mjd"]
    peak = np.nanargmax(np.abs(snr))
    summary |= {name: rows[name][peak] for name in (*_PEAK_COLUMNS, "x", "y")}
    if len(detected := np.flatnonzero((snr >= threshold) & np.isfinite(mjd))):
        first = detected[mjd[detected].argmin()]
        summary |= {f"first_{n}": rows[n][first] for n in ("mjd", "mag", "mag_err", "filter")}
        summary["last_mjd"] = mjd[detected].max()
        # mag_limit is at 5σ, so a flux above that is no non-detection under any threshold.
        is_limit = (np.abs(snr) < min(threshold, 5)) & (mjd < mjd[first]) & is_unbiased(rows)
        if is_limit.any() and not is_in_reference(rows, threshold):
            last = np.where(is_limit, mjd, -np.inf).argmax()
            summary |= {"limit_mjd": mjd[last], "limit_mag": rows["mag_limit"][last]}
            summary["limit_filter"] = rows["filter"][last]
        summary |= _fit_rate(rows.take(detected[is_unbiased(rows)[detected]]))
    return summary | _measure_variability(epochs.take(is_unbiased(epochs)))


def is_in_reference(rows: Table, threshold: float) -> bool:
    """Return whether the light curve `rows` is significantly negative more than once.

    The source then has flux in the reference, so a flux of 0 is not a non-detection.
    """
    return bool(np.sum((rows["snr"] <= -threshold) & is_unbiased(rows)) > 1)


def _fit_rate(detections: Table) -> dict[str, float]:
    """Return mag_rate and its error from the fluxes of `detections`, which need no zero point."""
    flux = detections["flux"]
    errors = 2.5 / math.log(10) * compute_independent_errors(detections) / flux
    fit = fit_mag_rate(detections["mjd"], -2.5 * np.log10(flux), errors, detections["filter"])
    return dict(zip(("mag_rate", "mag_rate_err"), fit, strict=True))


def _measure_variability(epochs: Table) -> dict[str, float]:
    """Return χ² against the weighted mean of each filter, and the period if it is significant."""
    filters, errors = compute_ranks(epochs["filter"]), compute_independent_errors(epochs)
    if (freedom := len(epochs) - len(np.unique(filters))) < 1:
        return {}

    def subtract_means(weights: Array) -> Array:
        sums = np.bincount(filters, weights * epochs["flux"]), np.bincount(filters, weights)
        return epochs["flux"] - (sums[0] / np.maximum(sums[1], np.finfo(float).tiny))[filters]

    residuals = subtract_means(errors**-2)
    squares = (residuals / errors) ** 2
    trimmed_count = min(math.ceil(_TRIMMED_FRACTION * len(epochs)), freedom - 1)
    weights = errors**-2
    weights[np.argsort(-squares, kind="stable")[:trimmed_count]] = 0
    trimmed_chi2, trimmed_freedom = weights @ subtract_means(weights) ** 2, freedom - trimmed_count
    result = {"chi2": squares.sum() / freedom, "chi2_trimmed": trimmed_chi2 / trimmed_freedom}
    times = epochs["bjd_tdb"] if np.isfinite(epochs["bjd_tdb"]).any() else epochs["mjd"]
    has_time = np.isfinite(times)
    is_variable = chdtrc(trimmed_freedom, trimmed_chi2) < _MAX_CONSTANT_PROBABILITY
    if is_variable and len(np.unique(times[has_time])) >= _MIN_PERIOD_TIMES:
        result |= find_period(times[has_time], residuals[has_time], errors[has_time])
    return result


def find_period(times: Array, flux: Array, errors: Array) -> dict[str, float]:
    """Return the period of highest posterior probability and its false-alarm probability.

    The likelihood of a sinusoid of Lomb–Scargle power P is (1 - P + misfit²)^(-n/2). A prior that
    is uniform in ln frequency decides between the aliases of regular sampling.
    """
    from astropy.timeseries import LombScargle

    times, scatter = times - times.min(), flux.std()
    model = LombScargle(times, flux / scatter, np.hypot(errors / scatter, _MISFIT))
    step = 1 / (_OVERSAMPLING * times.max())
    highest = np.clip(0.5 / np.median(np.diff(np.unique(times))), *_MAX_FREQUENCY_RANGE)
    count = int(np.clip(highest / step, 4 * _OVERSAMPLING, _MAX_FREQUENCY_COUNT))
    frequencies = step * np.arange(1, count)  # a trend must not be left to a daily alias

    def compute_posterior(frequency: Array, method: str) -> tuple[Array, Array]:
        with np.errstate(all="ignore"):  # regular sampling is singular at its own frequency
            power = np.nan_to_num(model.power(frequency, method=method)).clip(0, 1 - 1e-9)
        return -len(times) / 2 * np.log(1 - power + _MISFIT**2) - np.log(frequency), power

    # The grid samples each peak at a different height, so the highest are all refined.
    batches = np.array_split(frequencies, count // _FREQUENCY_BATCH_SIZE + 1)
    coarse = np.concatenate([compute_posterior(batch, "fast")[0] for batch in batches])
    is_peak = (coarse >= np.roll(coarse, 1)) & (coarse >= np.roll(coarse, -1))
    peaks = frequencies[is_peak][np.argsort(-coarse[is_peak], kind="stable")[:40]]
    refined = (peaks[:, None] + step * np.linspace(-0.7, 0.7, 15)).ravel()
    best = refined[compute_posterior(refined, "cython")[0].argmax()]
    refined = best + step * np.linspace(-0.1, 0.1, 41)
    power = compute_posterior(refined, "cython")[1]
    probability = model.false_alarm_probability(power.max(), maximum_frequency=frequencies[-1])
    return {"best_period": 1 / refined[power.argmax()], "period_fap": float(probability)}
