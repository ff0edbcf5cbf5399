"""The score of each object, and the order of the table."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.columns import ranking
from dia_tools.core.table import Table
from dia_tools.group.observations import Objects, check_times, is_summary
from dia_tools.photometry.rate import fit_mag_rate

_SKY_AREA = 4 * np.pi / np.radians(1) ** 2  # square degrees
_MIN_P_REAL, _MIN_SKY_RATIO = 1e-3, 1e-4  # keep the score finite
_HOST_SCORE = 0.5
_KILONOVA_MAGNITUDE = -15.5, 1.2  # mean and σ; AT 2017gfo peaked near -16, type Ia at -19.3
_KILONOVA_RATE, _BACKGROUND_RATE = (0.5, 0.6), (0.0, 0.1)  # mean and σ, in magnitudes per day
_MAX_RATE_SCORE = 2
_MAGNITUDE_FLOOR = 0.02  # calibration error between epochs


def rank_objects(objects: Objects, measured: Mapping[str, Array], trigger: float | None) -> Table:
    """Return `objects.table` with the ranking columns, best object first and vetoed ones last.

    `measured` has the map, host and veto columns that are known, with one value per object.
    `trigger` is an MJD.
    """
    columns = {
        column.name: np.full(len(objects), *(("", object) if column.format == "s" else (np.nan,)))
        for column in ranking.COLUMNS
    }
    columns.update(measured)
    host_distance, map_distance = columns["host_mpc"], columns["map_mpc"]
    distance_error = np.hypot(columns["host_mpc_err"], columns["map_mpc_err"])
    columns["distance_sigma"] = (host_distance - map_distance) / distance_error
    distance = np.where(np.isnan(host_distance), map_distance, host_distance)
    columns["abs_mag"] = objects.reduce_detections(np.fmin, "mag") - 5 * np.log10(distance) - 25
    if trigger is not None:
        first_mjd = objects.reduce_detections(np.fmin, "mjd")
        columns["days_since_trigger"] = check_times(first_mjd, objects.table.name) - trigger
    if is_summary(objects.table):
        rate, rate_error = objects.table.get("mag_rate"), objects.table.get("mag_rate_err")
    else:
        rate, rate_error = columns["mag_rate"], columns["mag_rate_err"] = fit_rates(objects)
    columns["rank_score"] = compute_scores(
        columns, objects.reduce_rows(np.fmax, "p_real"), rate, rate_error
    )
    is_detected = objects.reduce_detections(np.fmax, "is_detection") == 1
    is_detected |= objects.reduce_rows(np.fmax, "coadd_snr") > 0
    reasons = {
        "moving": objects.find_moving(),
        "before_trigger": columns["days_since_trigger"] < 0,
        "no_detection": ~is_detected,
    }
    for reason, is_vetoed in reasons.items():
        columns["veto_reason"][is_vetoed & (columns["veto_reason"] == "")] = reason
    snr = np.nan_to_num(objects.reduce_detections(np.fmax, "snr"))
    order = np.lexsort((-snr, -columns["rank_score"], columns["veto_reason"] != ""))
    columns["object_rank"][order] = np.arange(1, len(objects) + 1)
    row_columns = {name: values[objects.indices] for name, values in columns.items()}
    ranked = objects.table.with_columns(row_columns)
    return ranked.take(np.argsort(row_columns["object_rank"], kind="stable"))


def compute_scores(
    columns: Mapping[str, Array], p_real: Array, rate: Array, rate_error: Array
) -> Array:
    """Return S, approximately the log₁₀ odds of a kilonova counterpart. An unknown term is 0.

    S = log p_real + log 4πρ + (1 - P_chance) (0.5 + g(Δd / σ)) + g((M + 15.5) / 1.2) + log Λ,
    where ρ is the map's density per steradian, g(z) = max(1 + log exp(-z² / 2), -1), and Λ is the
    likelihood ratio of `rate` between kilonovae and slow transients, within 0.01 to 100.
    """
    distance_score = np.nan_to_num(_score_deviation(columns["distance_sigma"]))
    rate_score = np.subtract(
        *(
            _compute_log_likelihood(rate, mean, np.hypot(sigma, rate_error))
            for mean, sigma in (_KILONOVA_RATE, _BACKGROUND_RATE)
        )
    )
    terms = (
        np.log10(np.maximum(p_real, _MIN_P_REAL)),
        np.log10(np.maximum(_SKY_AREA * columns["map_density"], _MIN_SKY_RATIO)),
        (1 - columns["host_chance"]) * (_HOST_SCORE + distance_score),
        _score_deviation((columns["abs_mag"] - _KILONOVA_MAGNITUDE[0]) / _KILONOVA_MAGNITUDE[1]),
        np.clip(rate_score, -_MAX_RATE_SCORE, _MAX_RATE_SCORE),
    )
    return np.nansum(terms, axis=0)


def fit_rates(objects: Objects) -> tuple[Array, Array]:
    """Return each object's slope in magnitudes per day, positive if fading, and its error."""
    detections = objects.detections
    detections = detections.take(np.isfinite(detections["mag"] + detections["mjd"]))
    detections = detections.take(np.lexsort((detections["mjd"], detections["object"])))
    errors = np.hypot(np.nan_to_num(detections["mag_err"]), _MAGNITUDE_FLOOR)
    columns = detections["mjd"], detections["mag"], errors, detections["filter"]
    bounds = np.searchsorted(detections["object"], np.arange(len(objects) + 1))
    rates = np.full((2, len(objects)), np.nan)
    for index, (start, stop) in enumerate(pairwise(bounds)):
        rates[:, index] = fit_mag_rate(*(values[start:stop] for values in columns))
    return rates[0], rates[1]


def _score_deviation(z: Array) -> Array:
    return np.maximum(1 - z**2 / (2 * np.log(10)), -1)


def _compute_log_likelihood(value: Array, mean: float, sigma: Array) -> Array:
    return -(((value - mean) / sigma) ** 2) / (2 * np.log(10)) - np.log10(sigma)
