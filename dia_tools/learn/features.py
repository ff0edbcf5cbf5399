"""Per-row classifier features from dia-detect's measurements; see core/columns/features.py."""

import numpy as np
from numpy import arcsinh, log

from dia_tools.core.arrays import Array
from dia_tools.core.columns.features import CONDITIONS, DERIVED, OPTIONAL, PORTABLE
from dia_tools.core.difference import IMPORT_METHOD
from dia_tools.core.errors import InputError
from dia_tools.core.table import Table

_MIN_STATISTIC = 1e-3  # lower bound for χ² and scatter, which are 0 where a stamp has no data
_NOISE_CHAIN_SCORE = 3.0  # σ; noise rarely gives a higher chain_score
_SAMPLED_FWHM = 3.0  # pixels; below it, pixel defects increasingly resemble stars


def add_features(candidates: Table) -> Table:
    """Return `candidates` with the derived, portable and condition features appended."""
    try:
        with np.errstate(all="ignore"):
            values = _compute_derived_features(candidates) | _compute_portable_features(candidates)
            values |= _compute_condition_features(candidates)
            values |= _compute_optional_features(candidates)
    except InputError as error:
        if "no column" not in str(error):
            raise
        raise InputError(f"{error}; features require all columns of dia-detect") from None
    columns = (*DERIVED, *PORTABLE, *CONDITIONS, *OPTIONAL)
    ordered = {column.name: values[column.name] for column in columns}
    return candidates.with_columns(
        {name: np.where(np.isfinite(column), column, np.nan) for name, column in ordered.items()}
    )


def _compute_derived_features(table: Table) -> dict[str, Array]:
    width, height = (table[f"{axis}max_image"] - table[f"{axis}min_image"] + 1 for axis in "xy")
    return {
        "box_width": width,
        "box_height": height,
        "box_ratio": np.minimum(width, height) / np.maximum(width, height),
        "peak_offset": np.hypot(*(table[f"{a}peak_image"] - table[f"{a}_image"] for a in "xy")),
        "snr_aper": table["flux_aper"] / table["fluxerr_aper"],
    }


def _compute_portable_features(table: Table) -> dict[str, Array]:
    flux = np.maximum(np.abs(table["flux"]), table["flux_err"])
    snr = np.maximum(np.abs(table["snr"]), 1)
    fwhm = table["diff_fwhm"]
    chi2, dipole_chi2, context_chi2, scatter = (
        np.maximum(table[name], _MIN_STATISTIC)
        for name in ("psf_chi2", "dipole_chi2", "scene_chi2", "pixel_scatter")
    )
    local_snr = table["local_flux"] / table["local_flux_err"]
    is_positive = table["sign"] > 0
    features = {
        "snr": log(snr),
        "local_snr": arcsinh(local_snr),
        "local_flux": arcsinh(table["local_flux"] / flux),
        "chi2": log(chi2 / scatter**2),
        "misfit": arcsinh(10 * table["psf_misfit"]),
        "growth": arcsinh(10 * table["psf_growth"]),
        "growth_snr": arcsinh(table["psf_growth"] * np.maximum(local_snr, 1)),
        "stretch": arcsinh(10 * table["psf_stretch"]),
        "stretch_snr": arcsinh(table["psf_stretch"] * np.maximum(local_snr, 1)),
        "worst_pixel": arcsinh(table["worst_pixel"] / scatter),
        "dipole_snr": arcsinh(table["dipole_snr"]),
        "dipole_balance": arcsinh(4 * table["dipole_snr"] / snr),
        "dipole_flux": arcsinh(4 * table["dipole_flux"] / flux),
        "dipole_length": table["dipole_length"] / fwhm,
        "dipole_gain": log(chi2 / dipole_chi2),
        **_compute_frame_features("bright", table, is_positive, flux),
        **_compute_frame_features("faint", table, ~is_positive, flux),
        "change": arcsinh(table["sign"] * (table["new_flux"] - table["ref_flux"]) / flux),
        "scene_flux": arcsinh(table["scene_flux"] / flux),
        "scene_snr": arcsinh(table["scene_flux"] / table["scene_flux_err"]),
        "scene_shift": arcsinh(100 * table["scene_shift"] / fwhm),
        "scene_gain": log(chi2 / context_chi2),
        **{n: table[n] for n in ("opposite_share", "masked_core", "cosmic_core", "masked_near")},
        # Capped below the measurements' pixel caps, whose rounding would leak the seeing.
        "saturation": np.minimum(table["saturation_distance"] / fwhm, 8),
        **{n: np.minimum(table[f"{n}_distance"] / fwhm, 3) for n in ("edge", "cosmic", "bad")},
        "neighbours": np.log1p(table["neighbours"]),
        "ring": arcsinh(10 * table["ring_score"] / snr),
        "ring_peak": arcsinh(10 * table["ring_peak"] / snr),
        "ray": arcsinh(10 * table["ray_score"] / snr),
        "ridge": arcsinh(10 * table["ridge_score"] / snr),
        "field": arcsinh(table["field_score"]),
        "field_scatter": arcsinh(table["field_scatter"]),
        "contrast": arcsinh((snr - table["field_score"]) / np.maximum(table["field_scatter"], 0.5)),
        **_compute_flank_features("near", table, flux),
        **_compute_flank_features("far", table, flux),
        **_compute_width_features(table),
        "doubt": log(table["flux_err"] / table["local_flux_err"]),
    }
    return {f"f_{name}": values for name, values in features.items()}


def _compute_flank_features(name: str, table: Table, flux: Array) -> dict[str, Array]:
    fluxes = {kind: table[f"{name}_{kind}_flux"] for kind in ("flank", "ridge", "valley")}
    features = {kind: 10 * values / flux for kind, values in fluxes.items()}
    for kind in ("flank", "ridge"):
        features[f"{kind}_snr"] = (flux - fluxes[kind]) / table["local_flux_err"]
    return {f"{name}_{key}": arcsinh(values) for key, values in features.items()}


def _compute_width_features(table: Table) -> dict[str, Array]:
    growth, error = table["own_growth"], table["own_growth_err"]
    minor = growth - table["own_stretch"]
    return {
        "minor": arcsinh(10 * (table["psf_growth"] - table["psf_stretch"])),
        "own_growth": arcsinh(10 * growth),
        "own_growth_snr": arcsinh(growth / error),
        "own_minor": arcsinh(10 * minor),
        "own_minor_snr": arcsinh(minor / error),
        "own_chi2": log(np.maximum(table["own_chi2"], _MIN_STATISTIC)),
    }


def _compute_condition_features(table: Table) -> dict[str, Array]:
    """Return per-pair features: PSF width ratios, depth ratio and subtraction quality."""
    sign = table["sign"]
    bright_fwhm = np.where(sign > 0, table["new_fwhm"], table["ref_fwhm"])
    return {
        "log_blur": log(table["diff_fwhm"] / bright_fwhm),
        "log_width_ratio": sign * log(table["new_fwhm"] / table["ref_fwhm"]),
        "log_depth_ratio": sign * log(table["new_flux_err"] / table["ref_flux_err"]),
        "log_star_chi2": log(np.maximum(table["star_chi2"], _MIN_STATISTIC)),
        "log_stars": log(np.minimum(table["fitted_stars"], 50)),
    }


def _compute_optional_features(table: Table) -> dict[str, Array]:
    """Return the OPTIONAL features; all are NaN in a row without a flux."""
    is_positive = table["sign"] > 0
    lacks_new, lacks_ref = np.isnan(table["new_flux"]), np.isnan(table["ref_flux"])
    chain_excess = np.fmax(table.get("chain_score") - _NOISE_CHAIN_SCORE, 0)
    bright_fwhm = np.where(is_positive, table["new_fwhm"], table["ref_fwhm"])
    features = {
        "f_chain": arcsinh(10 * chain_excess / np.maximum(np.abs(table["snr"]), 1)),
        "log_undersampling": log(np.maximum(_SAMPLED_FWHM / bright_fwhm, 1)),
        "is_imported": table.get("method") == IMPORT_METHOD,
        "lacks_bright_frame": np.where(is_positive, lacks_new, lacks_ref),
        "lacks_faint_frame": np.where(is_positive, lacks_ref, lacks_new),
    }
    has_flux = np.isfinite(table["flux"])
    return {name: np.where(has_flux, values, np.nan) for name, values in features.items()}


def _compute_frame_features(
    prefix: str, table: Table, is_new: Array, flux: Array
) -> dict[str, Array]:
    def get_measurement(name: str) -> Array:
        return np.where(is_new, table[f"new_{name}"], table[f"ref_{name}"])

    source_flux, error = get_measurement("flux"), get_measurement("flux_err")
    flux_scale = np.maximum(source_flux, np.maximum(flux, error))
    features = {
        f"{prefix}_flux": arcsinh(source_flux / flux),
        f"{prefix}_snr": arcsinh(source_flux / error),
        f"{prefix}_stretch": arcsinh(10 * get_measurement("stretch_flux") / flux_scale),
        f"{prefix}_rough": arcsinh(10 * get_measurement("rough_flux") / flux_scale),
        f"{prefix}_distance": np.minimum(
            get_measurement("source_distance") / table["diff_fwhm"], 2.5
        ),
    }
    for component in ("core", "spike"):
        compact_flux = get_measurement(f"{component}_flux")
        compact_error = get_measurement(f"{component}_flux_err")
        features[f"{prefix}_{component}"] = arcsinh(compact_flux / flux_scale)
        features[f"{prefix}_{component}_snr"] = arcsinh(
            (compact_flux - source_flux) / compact_error
        )
    return features
