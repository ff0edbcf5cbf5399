"""Filtering and calibration of a difference image, shared by all subtraction methods."""

import math
import warnings
from dataclasses import replace

import cv2
import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.difference import Difference, Quality
from dia_tools.core.errors import DataError, DiaWarning
from dia_tools.core.image import Pair
from dia_tools.core.mesh import Mesh
from dia_tools.numerics.background import CellGrid
from dia_tools.numerics.fourier import convolve_stamps
from dia_tools.numerics.robust import compute_median
from dia_tools.numerics.stamps import cut_stamps, measure_fwhm
from dia_tools.numerics.tiles import Tile, map_tiles
from dia_tools.subtract.background import measure_background
from dia_tools.subtract.engine import RawDifference, filter_frames
from dia_tools.subtract.filters import design_filters
from dia_tools.subtract.line_offsets import remove_line_offsets
from dia_tools.subtract.matching import Matching
from dia_tools.subtract.noise_scale import measure_noise_scales
from dia_tools.subtract.static_errors import (
    ResidualMaps,
    add_source_variances,
    compute_static_variance,
    fit_position_error,
)

_MIN_STARS = 3  # among fewer, a variable star cannot be outvoted
_MIN_PSF_CORRELATION = 0.8  # that of two Gaussians whose widths differ by a factor of 2


def make_difference(pair: Pair, matching: Matching, method: str) -> Difference:
    """Filter `pair` with `matching`, then calibrate the background and errors of the result.

    SCORE = S / √(V_photon + V_mask + V_static), the S_corr of Zackay et al. (2016, eq. 25).
    """
    pair_name = f"{pair.ref.meta.name} and {pair.new.meta.name}"
    if not 0 < matching.flux_ratio < math.inf:
        raise DataError(
            f"{pair_name}: the fitted flux ratio {matching.flux_ratio:.3g} is not positive; "
            "check that both images show the same field"
        )
    _check_psfs_match(pair, matching, pair_name)
    if len(matching.stars) < _MIN_STARS:
        warnings.warn(
            f"{pair_name}: {len(matching.stars)} source(s) determine the flux ratio, so a change "
            "of their own brightness cannot be detected",
            DiaWarning,
            stacklevel=1,
        )
    new_psf = pair.new.psf
    filters = design_filters(pair, matching, new_psf)
    fwhm = measure_fwhm(filters.psf.terms[0])
    planes = filter_frames(pair, matching, filters)
    remove_line_offsets(planes, filters.flux_per_level.median, fwhm)
    noise_unit = pair.new.noise.median
    sky_difference = (pair.new.sky.values - matching.flux_ratio * pair.ref.sky.values) / noise_unit
    subtracted_sky = Mesh(sky_difference - compute_median(sky_difference), pair.new.shape)
    flux_per_level = filters.flux_per_level
    background = measure_background(
        planes, subtracted_sky, flux_per_level.median, filters.psf.terms[0]
    )
    noise_scale, pixel_noise_scale = measure_noise_scales(planes, background, flux_per_level)
    flux_background = background.values * flux_per_level.resample(background.values.shape).values
    maps = ResidualMaps(
        planes, Mesh(flux_background, pair.new.shape), noise_scale, matching.ratio_error, fwhm
    )
    maps = replace(
        maps, position_error=fit_position_error(maps, matching.stars, pair.registration.scatter)
    )
    sky_error = math.sqrt(_measure_median_variance(planes, pair_name)) * noise_scale.median
    add_source_variances(maps, sky_error)
    variance, masked_count = _apply_calibration(
        maps, background, flux_per_level, pixel_noise_scale, noise_unit
    )
    kernel = {"ref": matching.ref, "new": matching.new}.get(matching.convolved)
    quality = Quality(
        registration_scatter=pair.registration.scatter,
        flux_ratio=matching.flux_ratio,
        star_chi2=_measure_star_chi2(planes.pixels, variance, matching.stars, fwhm),
        stars=len(matching.stars),
        masked_fraction=masked_count / planes.mask.size,
        flux_limit=5 * sky_error * noise_unit,
        fwhm=fwhm,
        new_fwhm=measure_fwhm(new_psf.terms[0]),
        ref_fwhm=measure_fwhm(pair.ref.psf.terms[0]),
        new_sky=pair.new.sky.median,
        ref_sky=pair.ref.sky.median,
        new_noise=noise_unit,
        ref_noise=pair.ref.noise.median,
        gain=pair.new.gain / noise_scale.median**2 if math.isfinite(pair.new.gain) else 0.0,
        noise_scale=noise_scale.median,
        position_error=maps.position_error,
        flux_error=matching.ratio_error.median,
        spatial_order=max(matching.new.order, matching.ref.order),
        convolved=matching.convolved,
    )
    return Difference(
        planes.pixels,
        variance,
        planes.mask,
        planes.flux,
        planes.flux_variance,
        filters.psf,
        pair.new.pixels,
        pair.ref.pixels,
        method,
        pair.new.meta,
        pair.ref.meta.image_id,
        quality,
        kernel,
        new_psf,
        pair.ref.psf,
        matching.ratio,
    )


def _check_psfs_match(pair: Pair, matching: Matching, pair_name: str) -> None:
    """Raise DataError unless the kernels, which match the sources, match the measured PSFs too."""
    new, ref = (
        convolve_stamps(image.psf.terms[0], kernel.terms[0], pair.new.psf.radius).ravel()
        for image, kernel in ((pair.new, matching.new), (pair.ref, matching.ref))
    )
    correlation = new @ ref / math.sqrt((new @ new) * (ref @ ref))
    if correlation < _MIN_PSF_CORRELATION:
        raise DataError(
            f"{pair_name}: the PSFs of their stars contradict the fitted kernel (correlation "
            f"{correlation:.2f}), so one was not measured on stars; give --new-psf or --ref-psf"
        )


def _apply_calibration(
    maps: ResidualMaps,
    background: Mesh,
    flux_per_level: Mesh,
    pixel_noise_scale: float,
    noise_unit: float,
) -> tuple[Array, int]:
    """Calibrate `maps.planes` in place; return the pixel variance and the masked pixel count.

    To save memory, `planes.flux` becomes the score and `planes.flux_variance` the flux error.
    Pixels and errors are converted to the units of the new frame.
    """
    planes = maps.planes
    fits_float32 = 1e-15 < noise_unit < 1e12
    variance = planes.variance if fits_float32 else np.empty(planes.variance.shape)
    variance_scale = variance.dtype.type((pixel_noise_scale * noise_unit) ** 2)
    psf_sigma = math.sqrt(abs(flux_per_level.median) / (4 * math.pi))

    def calibrate_tile(tile: Tile) -> int:
        core, flux_error = tile.core, maps.flux_error.evaluate_factor(tile.box)
        total = planes.flux_variance[core] * maps.noise_scale.evaluate_factor(core) ** 2
        total += compute_static_variance(
            planes.static_flux[tile.box], flux_error, maps.position_error, maps.fwhm
        )[tile.inner]
        error = np.sqrt(total, out=total)
        level = background.over(core)
        pixels, score = planes.pixels[core], planes.flux[core]
        pixels -= level
        pixels *= np.float32(noise_unit)
        level *= flux_per_level.evaluate_factor(core)
        if (no_data := planes.mask[tile.box] & bits.NO_DATA).any():
            # Missing pixels contribute no background to the filtered flux.
            level *= 1 - cv2.GaussianBlur(no_data.astype(np.float32), (0, 0), psf_sigma)[tile.inner]
        score -= level
        score /= error
        np.multiply(error, np.float32(noise_unit), out=planes.flux_variance[core])
        np.multiply(planes.variance[core], variance_scale, out=variance[core])
        if (missing := planes.mask[core] & bits.NO_DATA).any():
            pixels[missing > 0] = score[missing > 0] = 0
        return int(np.count_nonzero(planes.mask[core]))

    return variance, sum(
        map_tiles(calibrate_tile, planes.mask.shape, margin=int(2 * psf_sigma) + 1, step=(128, 512))
    )


def _measure_star_chi2(pixels: Array, variance: Array, stars: Array, fwhm: float) -> float:
    x, y = stars[:50].T
    radius = int(fwhm) + 1
    squares = cut_stamps(pixels, x, y, radius).astype(float) ** 2
    return compute_median(
        np.mean(squares / cut_stamps(variance, x, y, radius, np.inf), axis=(1, 2))
    )


def _measure_median_variance(planes: RawDifference, pair_name: str) -> float:
    grid = CellGrid.build(planes.mask.shape, math.inf, 128)
    variance = compute_median(grid.sample(planes.flux_variance)[grid.sample(planes.mask) == 0])
    if not 0 < variance < math.inf:
        raise DataError(f"{pair_name}: no unmasked sky in common; check their masks and overlap")
    return variance
