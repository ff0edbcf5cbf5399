"""Tiled application of the matching kernels and filters to both frames."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.image import Pair
from dia_tools.core.kernel import KernelField
from dia_tools.numerics.fourier import compute_irfft
from dia_tools.numerics.tiles import Tile, map_tiles
from dia_tools.subtract.filters import Filters, VarianceFilter
from dia_tools.subtract.mask_error import OUTSIDE, estimate_mask_error
from dia_tools.subtract.matching import Matching
from dia_tools.subtract.tiling import Convolver, Tiling


@dataclass(frozen=True)
class RawDifference:
    """A difference before background and noise calibration.

    The unit is the median sky noise of the new frame, so that variances stay in float32 range.
    """

    pixels: Array
    variance: Array
    mask: Array
    flux: Array  # matched-filter flux of a point source at each pixel
    flux_variance: Array
    static_flux: Array  # matched-filter flux common to both frames


def filter_frames(pair: Pair, matching: Matching, filters: Filters) -> RawDifference:
    shape, images = pair.new.shape, (pair.new, pair.ref)
    units = pair.new.noise.median, pair.new.noise.median / matching.flux_ratio
    noise = math.hypot(1, pair.ref.noise.median / units[1])
    tiling = Tiling.build(shape, 2 * matching.radius)
    convolvers = [
        Convolver(KernelField(field.terms / field.terms[0].sum(), shape), tiling)
        for field in (matching.new, matching.ref)
    ]
    whitening, matched = (
        tiling.transform_kernels(filters.whitening),
        tiling.transform_kernels(filters.matched),
    )
    area = abs(filters.flux_per_level.median)
    sigma = min(math.sqrt(area / (4 * math.pi)), matching.radius / 2.5)
    blur_kernel = cv2.getGaussianKernel(2 * int(2.5 * sigma) + 1, sigma, cv2.CV_32F)
    fwhms = [image.fwhm for image in images]
    pixels, variance, flux, flux_variance, static_flux = (
        np.empty(shape, np.float32) for _ in range(5)
    )
    mask = np.empty(shape, np.uint8)

    def filter_tile(tile: Tile) -> None:
        core, inner = tile.core, tiling.get_core(tile)
        signals, variances = zip(
            *(image.cut_signal(tile.box, unit) for image, unit in zip(images, units, strict=True)),
            strict=True,
        )
        if matching.ratio.values.size > 1:
            ratio = matching.ratio.over(tile.box)
            np.multiply(signals[1], ratio, out=signals[1])
            np.multiply(variances[1], ratio * ratio, out=variances[1])
        masks = [image.mask[tile.box] for image in images]
        np.bitwise_or(masks[0][tile.inner], masks[1][tile.inner], out=mask[core])
        _fill_missing_pixels(signals, masks)
        padded = [tiling.pad_tile(tile, signal) for signal in signals]
        new, ref = (
            convolver.compute_spectrum(tile, signal)
            for convolver, signal in zip(convolvers, padded, strict=True)
        )

        def invert_spectrum(spectrum: Array) -> Array:
            return compute_irfft(spectrum, tiling.size[1])[inner]

        new -= ref
        np.multiply(
            invert_spectrum(new * whitening),
            filters.pixel_scale.evaluate_factor(core),
            out=pixels[core],
        )
        difference_flux, flux_scale = (
            invert_spectrum(new * matched[0]),
            filters.flux_scale.evaluate_factor(core),
        )
        ref *= matched[0]
        np.multiply(
            invert_spectrum(ref) + np.minimum(difference_flux, 0), flux_scale, out=static_flux[core]
        )
        for mode, weight in zip(matched[1:], filters.mode_weights, strict=True):
            difference_flux += invert_spectrum(new * mode) * weight.over(core)
        np.multiply(difference_flux, flux_scale, out=flux[core])

        variance[core] = _propagate_variance(variances, filters.pixel_variance, tile)
        total = _propagate_variance(variances, filters.flux_variance, tile)
        extended_box = tiling.get_core(tile, tiling.margin)
        flags = [tiling.pad_tile(tile, frame_mask, OUTSIDE)[extended_box] for frame_mask in masks]
        error = estimate_mask_error(
            [signal[extended_box] for signal in padded], flags, fwhms, noise, matching.radius, area
        )
        if error is not None:
            error = cv2.sepFilter2D(error, -1, blur_kernel, blur_kernel)[
                inner
            ] * filters.flux_per_level.evaluate_factor(core)
            total += error * error
        flux_variance[core] = total

    map_tiles(filter_tile, shape, tiling.margin, tiling.step)
    return RawDifference(pixels, variance, mask, flux, flux_variance, static_flux)


def _fill_missing_pixels(signals: tuple[Array, ...], masks: list[Array]) -> None:
    """Replace NO_DATA pixels in place with those of the other frame, or 0 if both are missing."""
    no_data = [mask & bits.NO_DATA for mask in masks]
    if no_data[0].any() or no_data[1].any():
        new, ref = (flags > 0 for flags in no_data)
        np.copyto(signals[0], np.where(ref, 0, signals[1]), where=new)
        np.copyto(signals[1], signals[0], where=ref)


def _propagate_variance(
    variances: tuple[Array, ...], filters: tuple[VarianceFilter, ...], tile: Tile
) -> Array:
    """Return Σ variance ⊗ k² over both frames."""
    parts: list[Array] = []
    for variance, squared in zip(variances, filters, strict=True):
        filtered = cv2.sepFilter2D(variance, -1, squared.x_taps, squared.y_taps)[tile.inner]
        parts.append(filtered * squared.total.evaluate_factor(tile.core))
    parts[0] += parts[1]
    return parts[0]
