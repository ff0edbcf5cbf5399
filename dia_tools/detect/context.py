"""Measurements of each candidate in the new and reference frames.

They identify two artifacts that resemble point sources in the difference: cosmic rays blurred by
PSF matching, and subtraction residuals of static stars.
"""

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.detect.cutouts import Cutouts, compute_masked_median, flatten_stamps
from dia_tools.detect.linear_fit import compute_gradients, fit_stamps
from dia_tools.detect.shape import compute_core_radius, compute_distortions
from dia_tools.numerics.photometry import render_psf_stamps
from dia_tools.numerics.stamps import FWHM_PER_SIGMA


def measure_context(cutouts: Cutouts) -> dict[str, Array]:
    difference, quality = cutouts.difference, cutouts.difference.quality
    frames = {
        "new": (difference.science, quality.new_fwhm, quality.new_noise, 1.0),
        "ref": (difference.reference, quality.ref_fwhm, quality.ref_noise, quality.flux_ratio),
    }
    stars = {
        name: render_psf_stamps(psf, cutouts.x, cutouts.y, cutouts.radius)
        for name, psf in (("new", difference.new_psf), ("ref", difference.ref_psf))
    }
    columns, signals, smoothed_frames = {}, {}, {}
    valid = cutouts.weight > 0
    for name, (plane, fwhm, noise, ratio) in frames.items():
        stamps = cutouts.cut_plane(plane)
        stamps = (
            (stamps - compute_masked_median(stamps, valid)[:, None, None])
            / np.float32(noise)
            * valid
        )
        signals[name] = stamps
        for key, values in _measure_point_source(cutouts, stamps, stars[name], fwhm).items():
            columns[f"{name}_{key}"] = values * (noise * ratio)
        smoothed, noise_factor = _smooth_stamps(stamps, cutouts.fwhm / 4)
        columns[f"{name}_source_distance"] = _measure_peak_distance(
            cutouts, smoothed, 5 * noise_factor
        )
        # Smooth to the resolution of the difference; otherwise the fit absorbs the frame's noise.
        blur = np.sqrt(max(cutouts.fwhm**2 - fwhm**2, (0.5 * cutouts.fwhm) ** 2)) / FWHM_PER_SIGMA
        unit = (noise * ratio / cutouts.noise).astype(np.float32)[:, None, None]
        smoothed_frames[name] = _smooth_stamps(stamps, blur)[0] * unit
    is_positive = cutouts.sign[:, None, None] > 0
    new, ref = signals["new"], signals["ref"]
    widths = np.where(is_positive, quality.new_fwhm, quality.ref_fwhm)
    columns |= _measure_frame_shape(
        cutouts,
        np.where(is_positive, new, ref),
        np.where(is_positive, ref, new),
        np.where(is_positive, stars["new"], stars["ref"]),
        widths,
    )
    columns |= _fit_mismatch(
        cutouts, np.where(is_positive, smoothed_frames["ref"], smoothed_frames["new"])
    )
    return _clear_unmeasured_columns(cutouts, columns)


def _clear_unmeasured_columns(cutouts: Cutouts, columns: dict[str, Array]) -> dict[str, Array]:
    """Return `columns` with NaN where they depend on a frame that an imported difference lacks."""
    has_new, has_ref = cutouts.difference.has_science, cutouts.difference.has_reference
    is_measured = {
        "new": has_new,
        "ref": has_ref,
        "own": np.where(cutouts.sign > 0, has_new, has_ref),
        "scene": np.where(cutouts.sign > 0, has_ref, has_new),
    }
    return {
        name: np.where(is_measured[name.partition("_")[0]], values, np.nan)
        for name, values in columns.items()
    }


def _make_star_terms(star: Array, dx: Array, dy: Array) -> list[Array | float]:
    """Return fit terms: star, sky, shifts, dilation (4), elongations (5, 6) and sky gradient."""
    return [star, 1.0, *compute_gradients(star), *compute_distortions(star, dx, dy), dx, dy]


def _compute_curvature(stamps: Array) -> Array:
    """Return each interior pixel minus the mean of its four neighbors."""
    neighbor_sum = (
        stamps[:, :-2, 1:-1] + stamps[:, 2:, 1:-1] + stamps[:, 1:-1, :-2] + stamps[:, 1:-1, 2:]
    )
    return stamps[:, 1:-1, 1:-1] - neighbor_sum / 4


def _measure_point_source(
    cutouts: Cutouts, stamps: Array, star: Array, fwhm: float
) -> dict[str, Array]:
    """Return point-source flux estimates from the full profile, the core and the peak curvature.

    They agree only for a star. The elongated and the unmodeled flux are also returned.
    """
    distance, (dx, dy) = cutouts.distance, cutouts.grid
    valid = cutouts.weight > 0
    profile_fit, core_fit = (
        fit_stamps(stamps, valid & (distance <= radius), [star, 1.0, dx, dy])
        for radius in (compute_core_radius(fwhm), max(0.6 * fwhm, 1.6))
    )
    shape_region = valid & (distance <= max(1.2 * fwhm, 2.7))
    shape_fit = fit_stamps(stamps, shape_region, _make_star_terms(star, dx, dy))
    region = distance[:, 1:-1, 1:-1] <= max(0.6 * cutouts.fwhm, 1.5)
    unit_curvature = flatten_stamps(_compute_curvature(star)).max(axis=1).astype(float)
    return {
        "flux": profile_fit.amplitudes[0],
        "flux_err": profile_fit.errors[0],
        "core_flux": core_fit.amplitudes[0],
        "core_flux_err": core_fit.errors[0],
        "spike_flux": flatten_stamps(_compute_curvature(stamps) * region).max(axis=1)
        / unit_curvature,
        "spike_flux_err": np.sqrt(1 + 4 / 16) / unit_curvature,
        "stretch_flux": np.hypot(*shape_fit.amplitudes[5:7]),
        "rough_flux": np.sqrt((shape_fit.chi2 - 1).clip(0) * shape_fit.degrees_of_freedom)
        * profile_fit.errors[0],
    }


def _measure_frame_shape(
    cutouts: Cutouts, source_stamps: Array, host_stamps: Array, star: Array, fwhm: Array
) -> dict[str, Array]:
    """Fit the shape of the source in `source_stamps`, where cosmic rays are not blurred.

    `host_stamps`, from the other frame, model the host and neighbors with a free amplitude.
    """
    terms = _make_star_terms(star, *cutouts.grid)
    region = (cutouts.weight > 0) & (cutouts.distance <= np.maximum(1.3 * fwhm, 2.7))
    fit = fit_stamps(source_stamps, region, [*terms, _smooth_stamps(host_stamps, 0.8)[0]])
    flux_scale = np.maximum(fit.amplitudes[0], fit.errors[0])
    return {
        "own_growth": fit.amplitudes[4] / flux_scale,
        "own_growth_err": fit.errors[4] / flux_scale,
        "own_stretch": np.hypot(*fit.amplitudes[5:7]) / flux_scale,
        "own_chi2": fit.chi2,
    }


def _smooth_stamps(stamps: Array, sigma: float) -> tuple[Array, float]:
    """Return `stamps` smoothed by a Gaussian of `sigma`, and the factor applied to white noise."""
    indices = np.arange(stamps.shape[-1])
    blur = np.exp(-0.5 * ((indices[:, None] - indices) / sigma) ** 2)
    blur = np.where(blur > 1e-6, blur / blur.sum(axis=1, keepdims=True), 0).astype(np.float32)
    return blur @ stamps @ blur.T, float(np.square(blur[len(indices) // 2]).sum())


def _measure_peak_distance(cutouts: Cutouts, smoothed: Array, threshold: float) -> Array:
    rows = np.maximum(np.maximum(smoothed[:, :-2], smoothed[:, 2:]), smoothed[:, 1:-1])
    local_max = np.maximum(np.maximum(rows[:, :, :-2], rows[:, :, 2:]), rows[:, :, 1:-1])
    is_peak = (smoothed[:, 1:-1, 1:-1] == local_max) & (local_max > threshold)
    distances = np.where(is_peak, cutouts.distance[:, 1:-1, 1:-1], np.inf)
    return np.minimum(flatten_stamps(distances).min(axis=1).astype(float), 3 * cutouts.fwhm)


def _fit_mismatch(cutouts: Cutouts, static_stamps: Array) -> dict[str, Array]:
    """Fit a point source plus the first and second derivatives of `static_stamps`.

    The derivatives model the residuals of registration and PSF errors.
    """
    gradient_x, gradient_y = compute_gradients(static_stamps)
    terms: list[Array | float] = [cutouts.psf, 1.0, gradient_x, gradient_y]
    terms += [*compute_gradients(gradient_x), compute_gradients(gradient_y)[1]]
    weight = cutouts.weight * (
        cutouts.distance <= compute_core_radius(cutouts.fwhm) + cutouts.fwhm / 2
    )
    fit = fit_stamps(cutouts.pixels, weight, terms)
    return {
        "scene_flux": fit.amplitudes[0] * cutouts.noise,
        "scene_flux_err": fit.errors[0] * cutouts.noise,
        "scene_shift": np.hypot(*fit.amplitudes[2:4]),
        "scene_chi2": fit.chi2,
    }
