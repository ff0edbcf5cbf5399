"""The zero point: a RANSAC line through catalog and instrumental magnitudes, then its variation."""

from dataclasses import dataclass

import numpy as np

from dia_tools.core.arrays import Array, Shape
from dia_tools.core.errors import DataError
from dia_tools.core.frame import ZeroPointMap
from dia_tools.numerics.robust import compute_median, fit_excess_scatter
from dia_tools.numerics.smooth_field import fit_smooth_field

_MAGNITUDES_PER_RATIO = 2.5 / np.log(10)
_TRIAL_COUNT, _VOTER_COUNT = 400, 1000
_CLIP = 3.0  # σ
_DEFAULT_SCATTER = 0.02  # mag
_MIN_SCATTER = 0.003  # mag; keeps the brightest star from determining the fit alone
_PRECISE_ERROR, _MAX_ERROR = 0.1, 0.22  # mag, at S/N 10 and 5
_MIN_STARS, _MAX_FIELD_STARS = 3, 600
_MIN_INLIER_FRACTION, _MAX_SCATTER, _MAX_SLOPE_ERROR = 0.35, 0.3, 0.15
_SLOPE_PRIOR, _COLOR_PRIOR = 0.3, 3.0  # σ; they matter only if the stars span no range


@dataclass(frozen=True)
class Calibration:
    """magnitude = zero_point - 2.5 log₁₀ flux, for a star of the median color."""

    zero_point: float
    error: float
    variation: ZeroPointMap | None  # from cloud or a poor flat field, if it is significant
    slope: float  # of catalog against instrumental magnitude; 1 for a linear detector
    slope_error: float
    scatter: float  # of the bright stars, in excess of their noise
    inlier_count: int
    outlier_count: int
    brightest: float  # catalog magnitudes between which the fit is valid
    faintest: float
    color_term: float | None
    color: float | None  # the median


def fit_zero_point(
    magnitude: Array,
    flux: Array,
    flux_error: Array,
    color: Array | None,
    points: Array,
    shape: Shape,
    name: str,
) -> tuple[Calibration, Array, Array]:
    """Return the calibration, each star's residual in magnitudes, and which stars are inliers.

    m - m_inst = zp + b (m - m₀) + c (color - color₀), with slope = 1 / (1 - b). The best of many
    minimal samples (Fischler & Bolles 1981) starts a clipped, weighted fit, which checks the
    linearity. Later commands assume b = 0, so the zero point and its error are fitted with b = 0.
    The inlier flag is NaN for stars whose flux is NaN or below 5σ.
    """
    offset = magnitude + 2.5 * np.log10(np.where(flux > 0, flux, np.nan))
    design = np.column_stack([np.ones(len(flux)), magnitude, *([] if color is None else [color])])
    error = (
        _MAGNITUDES_PER_RATIO
        * flux_error
        / np.where(np.isfinite(offset + design.sum(axis=1)), flux, np.nan)
    )
    is_precise, min_count = _select_precise(error), max(_MIN_STARS, design.shape[1] + 1)
    if is_precise.sum() < min_count:
        raise DataError(
            f"{name}: {is_precise.sum()} catalog stars are unsaturated, unmasked and over 5 sigma; "
            f"{min_count} are needed: try a catalog of another depth"
        )
    pivot = np.array([0, *(compute_median(column[is_precise]) for column in design.T[1:])])
    design = design - pivot
    prior = np.array([0, 1 / _SLOPE_PRIOR, 1 / _COLOR_PRIOR])[: len(pivot)] ** 2
    solution = _run_ransac(design[is_precise], offset[is_precise], error[is_precise], prior)
    # Errors from the measured flux would favor stars that noise or a neighbor has brightened.
    error = error * 10 ** (0.4 * (offset - design @ solution))
    is_detected, is_precise = error < _MAX_ERROR, _select_precise(error)
    scatter, total_error = _DEFAULT_SCATTER, np.hypot(error, _DEFAULT_SCATTER)
    for _ in range(8):
        residual = offset - design @ solution
        if (is_near := is_precise & (np.abs(residual) < (_CLIP + 1) * total_error)).any():
            scatter, total_error = _fit_scatter(residual, error, flux_error, is_near)
        is_inlier = is_detected & (np.abs(residual) < _CLIP * total_error)
        rows = is_inlier & is_precise
        required = _MIN_INLIER_FRACTION * (is_precise.sum() - 2) + 2.5  # any two lie on a line
        if rows.sum() < max(min_count, required) or scatter > _MAX_SCATTER:
            raise DataError(
                f"{name}: the catalog's magnitudes do not follow the stars' fluxes; check the "
                "column of magnitudes, and that the frame is linear"
            )
        weighted = design[rows].T * total_error[rows] ** -2
        covariance = np.linalg.inv(weighted @ design[rows] + np.diag(prior))
        solution = covariance @ (weighted @ offset[rows])
    gradient, gradient_error = solution[1], np.sqrt(covariance[1, 1])
    if abs(gradient) > _MAX_SLOPE_ERROR + 2 * gradient_error:
        raise DataError(
            f"{name}: catalog against measured magnitudes have slope {1 / (1 - gradient):.2f}, not "
            "1; check the column of magnitudes, and that the frame is linear"
        )
    rows = np.flatnonzero(is_precise)[:_MAX_FIELD_STARS]
    noise = np.sqrt(np.maximum(total_error**2 - scatter**2, error**2) + _MIN_SCATTER**2)
    values = offset - design[:, 2:] @ solution[2:]
    field = fit_smooth_field(points[rows, 0], points[rows, 1], values[rows], noise[rows], shape)
    calibration = Calibration(
        zero_point=field.level,
        error=field.level_error,
        variation=None
        if field.is_constant
        else ZeroPointMap(field.offset.values, field.offset_error.values),
        slope=float(1 / (1 - gradient)),
        slope_error=float(gradient_error / (1 - gradient) ** 2),
        scatter=scatter if field.is_constant else field.scatter,
        inlier_count=int(is_inlier.sum()),
        outlier_count=int(is_detected.sum() - is_inlier.sum()),
        brightest=float(magnitude[is_inlier].min()),
        faintest=float(magnitude[is_inlier].max()),
        color_term=None if color is None else float(solution[2]),
        color=None if color is None else float(pivot[2]),
    )
    residual = values - field.level - field.offset.at(*points.T)
    return calibration, residual, np.where(is_detected, is_inlier, np.nan)


def _select_precise(error: Array) -> Array:
    return error < (_PRECISE_ERROR if np.sum(error < _PRECISE_ERROR) >= 10 else _MAX_ERROR)


def _fit_scatter(
    residual: Array, error: Array, flux_error: Array, is_used: Array
) -> tuple[float, Array]:
    """Return the excess scatter, and each star's total error.

    Bright stars show a scatter that is constant in magnitudes. Faint stars add the confusion of
    neighbors and sky, which is constant in flux.
    """
    rows = np.flatnonzero(is_used)[np.argsort(error[is_used], kind="stable")]
    bright, faint = np.split(rows, [int(np.clip(len(rows) // 8, 30, 100))])
    scatter = fit_excess_scatter(residual[bright], error[bright], _DEFAULT_SCATTER, 1.0)
    total = np.hypot(error, max(scatter, _MIN_SCATTER))
    if len(faint) < len(bright):
        return scatter, total
    unit = error / flux_error * compute_median(flux_error[faint])  # the sky noise, in magnitudes
    confusion = fit_excess_scatter((residual / unit)[faint], (total / unit)[faint], 1.0, 30.0)
    total = np.hypot(error, confusion * unit)
    scatter = fit_excess_scatter(residual[bright], total[bright], _DEFAULT_SCATTER, 1.0)
    return scatter, np.hypot(total, max(scatter, _MIN_SCATTER))


def _run_ransac(design: Array, offset: Array, error: Array, prior: Array) -> Array:
    """Return the trial solution with the lowest truncated χ²."""
    rng = np.random.default_rng(0)
    weights = 1 / (error**2 + _DEFAULT_SCATTER**2)
    samples = rng.integers(len(offset), size=(_TRIAL_COUNT, design.shape[1]))
    weighted = (design * weights[:, None])[samples].transpose(0, 2, 1)
    normal = weighted @ design[samples] + np.diag(prior)
    trials = np.linalg.solve(normal, weighted @ offset[samples, None])[..., 0]
    voters = rng.permutation(len(offset))[:_VOTER_COUNT]
    chi2 = (offset[voters] - trials @ design[voters].T) ** 2 * weights[voters]
    # Among few stars a steep line through an outlier fits equally well, hence a tighter prior.
    return trials[np.argmin(np.minimum(chi2, _CLIP**2).sum(axis=1) + 100 * trials**2 @ prior)]
