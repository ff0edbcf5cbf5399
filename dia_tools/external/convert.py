"""Conversion of another program's difference image to a `Difference`."""

import math
import warnings
from dataclasses import dataclass, replace

import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array, Shape
from dia_tools.core.difference import IMPORT_METHOD, Difference, Quality
from dia_tools.core.errors import DataError, DiaWarning, InputError
from dia_tools.core.frame import Frame, Metadata
from dia_tools.core.image import DEFAULT_SKY_NOISE, PixelData, compute_variance
from dia_tools.core.mesh import Mesh
from dia_tools.external.frames import (
    MAX_VALUE,
    MIN_FRAME_AREA,
    MeasuredFrame,
    measure_flux_ratio,
    measure_frame,
    measure_noise_transfer,
    measure_pixels,
)
from dia_tools.external.psfs import select_psfs
from dia_tools.external.significance import (
    MatchedFilter,
    fit_static_errors,
    measure_cutout_background,
    measure_noise_scales,
    select_sky,
)
from dia_tools.numerics.robust import compute_median
from dia_tools.numerics.stamps import measure_fwhm
from dia_tools.prepare.sensor import mask_padding
from dia_tools.subtract.static_errors import compute_static_variance

MIN_SIZE = 16  # pixels per axis
_MIN_CORRELATION = 4.0  # σ, of a frame's noise with the difference's
_MIN_TRANSFER = 0.5  # of the new frame's high-pass noise; with less, that frame was convolved
_FLOAT32_NOISE_RANGE = 1e-15, 1e12  # whose variances fit in float32


@dataclass(frozen=True)
class ExternalDifference:
    """A difference image, new minus reference in the new frame's units, on its frames' grid."""

    difference: Frame  # with any mask, noise and PSF
    new: Frame | None = None
    ref: Frame | None = None
    fwhm: float | None = None  # approximate, in pixels


def import_difference(external: ExternalDifference) -> Difference:
    """Return `external` with its background removed, and with its noise, PSF and significance.

    SCORE = F / √(s² V_photon + V_static), where F is the matched-filter flux and s the measured
    noise scale, which includes the correlation between pixels.
    """
    data = _measure_difference(external)
    unit, is_valid = data.noise.median, data.mask & bits.NO_DATA == 0
    pixels = data.pixels - data.sky.over()
    new, ref = (measure_frame(f) if f else None for f in (external.new, external.ref))
    sign, convolved = _infer_convention(pixels, new, ref, data.meta.name)
    pixels *= np.float32(sign)
    psfs = select_psfs(external.difference, pixels, unit, new, ref, convolved, external.fwhm)
    ratio = measure_flux_ratio(new.signal - pixels, psfs.new, ref, psfs.ref) if new and ref else 1.0
    mask = data.mask
    for frame in filter(None, (new, ref)):
        mask |= frame.mask & ~np.uint8(bits.NO_DATA)

    # The following planes are in multiples of `unit`, so that their squares fit in float32.
    signal, fwhm = np.nan_to_num(pixels / np.float32(unit)), measure_fwhm(psfs.difference.terms[0])
    variance = _model_variance(data, signal, new, ref, ratio)
    matched = MatchedFilter.build(psfs.difference, fwhm, is_valid)
    flux, error = matched.compute_flux(signal), np.sqrt(matched.compute_variance(variance))
    static_flux = np.zeros_like(flux)
    if new:
        static_flux = matched.compute_flux(new.signal / np.float32(unit)) - np.maximum(flux, 0)
    elif ref:
        static_flux = matched.compute_flux(ref.signal / np.float32(unit)) + np.minimum(flux, 0)
    is_sky = select_sky(flux / error, static_flux / error, matched)
    pixel_scale, noise_scale = measure_noise_scales(
        signal / np.sqrt(variance), flux / error, is_sky, matched
    )
    if not min(pixel_scale, noise_scale) > 0:
        raise DataError(f"{data.meta.name}: most of its pixels are equal; mask the fill value")
    error *= np.float32(noise_scale)
    flux_scatter, position_scatter = fit_static_errors(flux, error, static_flux, mask == 0, fwhm)
    error = np.sqrt(
        error**2 + compute_static_variance(static_flux, np.float32(flux_scatter), position_scatter)
    )

    quality = Quality(
        registration_scatter=math.nan,
        flux_ratio=ratio,
        star_chi2=math.nan,
        stars=psfs.star_count,
        masked_fraction=np.count_nonzero(mask) / mask.size,
        flux_limit=5 * compute_median(error[is_sky]) * unit,
        fwhm=fwhm,
        new_fwhm=measure_fwhm(psfs.new.terms[0]),
        ref_fwhm=measure_fwhm(psfs.ref.terms[0]),
        new_sky=new.sky if new else math.nan,
        ref_sky=ref.sky if ref else math.nan,
        new_noise=new.noise if new else unit,
        ref_noise=ref.noise if ref else unit,
        gain=new.gain if new and data.sigma is None else 0.0,
        noise_scale=noise_scale / pixel_scale,
        position_error=position_scatter,
        flux_error=flux_scatter,
        spatial_order=psfs.difference.order,
        convolved=convolved,
    )
    low, high = _FLOAT32_NOISE_RANGE
    variance = variance.astype(np.float32 if low < unit < high else float, copy=False)
    return Difference(
        pixels=np.nan_to_num(pixels, copy=False),
        variance=variance * (pixel_scale * unit) ** 2,
        mask=mask,
        score=flux / error * is_valid,
        flux_error=error * np.float32(unit),
        psf=psfs.difference,
        science=_get_pixels(new, data.shape),
        reference=_get_pixels(ref, data.shape),
        method=IMPORT_METHOD,
        meta=_merge_metadata(data.meta, external.new),
        ref_id=external.ref.meta.image_id if external.ref else "",
        quality=quality,
        kernel=None,
        new_psf=psfs.new,
        ref_psf=psfs.ref,
        ratio=Mesh(np.ones((1, 1)), data.shape),
    )


def _measure_difference(external: ExternalDifference) -> PixelData:
    """Check the shapes in `external`; return its difference, with NaN for unusable pixels."""
    frame = external.difference
    name, (height, width) = frame.meta.name, frame.pixels.shape
    if min(height, width) < MIN_SIZE:
        raise InputError(f"{name}: {width} × {height} pixels; {MIN_SIZE} per axis are required")
    for other in filter(None, (external.new, external.ref)):
        if other.pixels.shape != (height, width):
            raise InputError(
                f"{other.meta.name}: {other.pixels.shape[1]} × {other.pixels.shape[0]} pixels, but "
                f"{name} has {width} × {height}; give the aligned frames that were subtracted"
            )
    mask = np.zeros((height, width), np.uint8) if frame.mask is None else frame.mask.copy()
    is_usable = (np.abs(frame.pixels) < MAX_VALUE) & (mask & (bits.NO_DATA | bits.BAD) == 0)
    if frame.sigma is not None:
        is_usable &= (frame.sigma > 0) & (frame.sigma < MAX_VALUE)
    mask[~is_usable] |= bits.NO_DATA
    mask_padding(frame.pixels, mask)
    pixels = np.where(mask & bits.NO_DATA, np.float32(np.nan), frame.pixels)
    data = replace(measure_pixels(pixels, mask, frame), sigma=frame.sigma)
    if pixels.size >= MIN_FRAME_AREA:
        return data
    return replace(data, sky=Mesh(np.full((1, 1), measure_cutout_background(pixels)), data.shape))


def _infer_convention(
    pixels: Array, new: MeasuredFrame | None, ref: MeasuredFrame | None, name: str
) -> tuple[int, str]:
    """Return the sign that makes `pixels` new minus reference, and which frame was convolved."""
    (transfer, new_correlation), (_, ref_correlation) = (
        measure_noise_transfer(pixels, frame.signal) if frame else (1.0, 0.0)
        for frame in (new, ref)
    )
    correlation = max(new_correlation, -ref_correlation, key=abs)
    # In a cutout, wide kernels can leave too little high-pass noise for this test.
    if new and ref and pixels.size >= MIN_FRAME_AREA and abs(correlation) < _MIN_CORRELATION:
        raise DataError(
            f"{name}: its noise is not correlated with that of either frame; give the aligned "
            "frames that were subtracted"
        )
    sign = -1 if correlation < -_MIN_CORRELATION else 1
    if sign < 0:
        warnings.warn(f"{name}: is reference minus new; reversing its sign", DiaWarning, 2)
    return sign, "new" if abs(transfer) < _MIN_TRANSFER else "ref"


def _model_variance(
    data: PixelData,
    signal: Array,
    new: MeasuredFrame | None,
    ref: MeasuredFrame | None,
    ratio: float,
) -> Array:
    """Return the pixel variance up to a factor, from the supplied noise or from the frames.

    Each frame's photon noise raises its fraction of the sky variance. The reference is assumed to
    have as many electrons of sky per electron of a source as the new frame.
    """
    if data.sigma is not None:
        sigma = np.where(data.mask & bits.NO_DATA, np.float32(np.nan), data.sigma)
        return np.square(np.nan_to_num(sigma / np.float32(compute_median(sigma)), nan=1))
    unit, one = data.noise.median, np.float32(1)
    if new is None:
        relative = compute_variance(signal.clip(0), one, DEFAULT_SKY_NOISE)
    else:
        noise, gain = np.float32(new.noise), new.gain * new.noise
        relative = compute_variance(np.nan_to_num(new.signal / noise), one, gain)
        if ref:
            ref_weight = np.float32((ratio * ref.noise / new.noise) ** 2)
            ref_signal = np.nan_to_num(ref.signal * np.float32(ratio / new.noise))
            relative += ref_weight * compute_variance(ref_signal, one, gain)
            relative /= 1 + ref_weight
    return relative * np.square(data.noise.over() / np.float32(unit))


def _get_pixels(frame: MeasuredFrame | None, shape: Shape) -> Array:
    return frame.pixels if frame else np.full(shape, np.nan, np.float32)


def _merge_metadata(meta: Metadata, new: Frame | None) -> Metadata:
    """Return `meta` with the id of `new`, and with its time, filter and WCS where `meta` has none.

    The zero point is not copied, because a difference can be scaled to other units.
    """
    if new is None:
        return meta
    names = ("mjd", "exposure", "filter", "wcs")
    values = {name: getattr(meta, name) or getattr(new.meta, name) for name in names}
    return replace(meta, image_id=new.meta.image_id, **values)
