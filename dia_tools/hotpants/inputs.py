"""A prepared image with HOTPANTS's input flags and noise options."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dia_tools.align.register import register
from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array, Box
from dia_tools.core.errors import DataError
from dia_tools.core.frame import Frame
from dia_tools.core.image import Image, Pair, compute_variance
from dia_tools.core.threads import parallel_map
from dia_tools.hotpants import mask_bits as flag
from dia_tools.hotpants.regions import is_in_box
from dia_tools.hotpants.request import Exposure
from dia_tools.numerics.robust import compute_median
from dia_tools.numerics.tiles import Tile, map_tiles
from dia_tools.prepare.frame import MAX_VALUE, prepare

_DEFAULT_LOWER_LIMIT = 10.0  # σ below the minimum of the sky
_MIN_SKY_LEVEL = 3.0  # σ; a lower sky cannot account for the measured noise
_MIN_SKY_VARIANCE = 0.7  # predicted / measured; a lower value confirms a subtracted sky
_MAX_DEVIATION = 1e6  # σ; a larger flagged value would add round-off to the FFT of its tile
_MAX_EXCLUDED_FRACTION = 0.4  # of the pixels, beyond a valid limit
_TILE_STEP = 32, 4096


@dataclass(frozen=True)
class FlaggedImage:
    exposure: Exposure  # with the pedestal subtracted
    image: Image  # its repaired pixels are used for the kernel fit, but not for the difference
    flags: Array  # bits of `mask_bits`

    @property
    def unit(self) -> float:
        """The median sky noise; variances in this unit fit float32 at any pixel scale."""
        return self.image.noise.median

    def cut_pixels(self, box: Box, replaced_bits: int = flag.NOT_A_NUMBER) -> Array:
        """Return the input pixels; unsaturated ones with `replaced_bits` are interpolated."""
        values, flags = self.exposure.frame.pixels[box], self.flags[box]
        if not flags.any():
            return values
        indices = np.divmod(np.flatnonzero(flags != 0), flags.shape[1])
        is_replaced = (flags[indices] & replaced_bits != 0) & (flags[indices] & flag.SATURATED == 0)
        values, sky, limit = values.copy(), self.image.sky.median, _MAX_DEVIATION * self.unit
        flagged_values = np.where(is_replaced, self.image.pixels[box][indices], values[indices])
        values[indices] = flagged_values.clip(sky - limit, sky + limit)
        return values

    def cut_variance(self, box: Box) -> Array:
        """Return the variance in `unit`². A noise plane or a read noise overrides the measured
        sky noise; the latter gives HOTPANTS's pixel / gain + (read noise / gain)²."""
        exposure, image, scale = self.exposure, self.image, np.float32(1 / self.unit)
        if exposure.noise is not None:
            variance = np.fmin(np.abs(exposure.noise[box] * scale), _MAX_DEVIATION) ** 2
            variance[self.flags[box] & flag.INPUT_BAD != 0] = 1
            return variance
        gain, sky = (exposure.gain or image.gain) * self.unit, image.sky.over(box) * scale
        if (read_noise := self._get_read_noise(gain)) is not None:
            sky_sigma = np.sqrt(np.abs(sky) / gain + read_noise**2)
        else:
            sky_sigma = (image.noise.over(box) if image.sigma is None else image.sigma[box]) * scale
        return compute_variance(self.cut_pixels(box, flag.INPUT_BAD) * scale - sky, sky_sigma, gain)

    def _get_read_noise(self, gain: float) -> float | None:
        """Return the read noise in `unit`s; None if it is missing, or if the sky was subtracted
        and neither it nor a pedestal accounts for the sky noise."""
        if self.exposure.read_noise is None or math.isinf(gain):
            return None
        read_noise, sky = self.exposure.read_noise / gain, self.image.sky.median / self.unit
        variance = abs(sky) / gain + read_noise**2
        is_sky_subtracted = sky < _MIN_SKY_LEVEL and variance < _MIN_SKY_VARIANCE
        return None if is_sky_subtracted and self.exposure.pedestal is None else read_noise


def prepare_pair(
    image: Exposure, template: Exposure, area: Box, fill: float
) -> tuple[Pair, FlaggedImage, FlaggedImage]:
    """Return the pair registered on the sources in `area`, and its flagged new and ref images.

    The smaller frame is padded after its last pixel.
    """
    shape = np.maximum(image.frame.pixels.shape, template.frame.pixels.shape)
    new, ref = parallel_map(
        lambda exposure: _prepare_exposure(_pad_exposure(exposure, shape), fill), (image, template)
    )
    new_image, ref_image = (
        replace(i, sources=i.sources[is_in_box(i.sources.points, area)])
        for i in (new.image, ref.image)
    )
    pair = register(new_image, ref_image, is_same_grid=True)
    return pair, replace(new, image=pair.new), replace(ref, image=pair.ref)


def map_planes[Planes: (Frame, Exposure)](
    planes: Planes, function: Callable[[Array], Array]
) -> Planes:
    """Return `planes` with `function` applied to each of its per-pixel arrays."""
    names = [n for n in ("pixels", "mask", "sigma", "noise") if vars(planes).get(n) is not None]
    return replace(planes, **{name: function(getattr(planes, name)) for name in names})


def _pad_exposure(exposure: Exposure, shape: Array) -> Exposure:
    """Return `exposure` extended to `shape`, with NaN pixels and zeros in its other planes."""
    if not (margins := shape - exposure.frame.pixels.shape).any():
        return exposure

    def pad_plane(plane: Array) -> Array:
        fill = np.nan if plane is exposure.frame.pixels else 0
        return np.pad(plane, [(0, margin) for margin in margins], constant_values=fill)

    return replace(map_planes(exposure, pad_plane), frame=map_planes(exposure.frame, pad_plane))


def _prepare_exposure(exposure: Exposure, fill: float) -> FlaggedImage:
    """Prepare `exposure` and flag its pixels. A pixel equal to `fill` is bad."""
    _check_limits(exposure)
    exposure = _subtract_pedestal(exposure)
    frame = exposure.frame
    flags: Array = np.zeros(frame.pixels.shape, np.uint16)
    mask = np.zeros(flags.shape, np.uint8) if frame.mask is None else frame.mask.copy()

    def set_flags(box: Box, where: Array, flag_bits: int, mask_bit: int = bits.BAD) -> None:
        if where.any():
            flags[box][where] |= flag_bits
            mask[box][where] |= mask_bit

    def apply_options(tile: Tile) -> None:
        box, values = tile.core, frame.pixels[tile.core]
        if frame.mask is not None:
            set_flags(box, frame.mask[box] != 0, flag.INPUT_MASK, 0)
        if exposure.mask is not None:
            flags[box] |= exposure.mask[box]
            set_flags(box, exposure.mask[box] != 0, flag.INPUT_MASK)
        if exposure.noise is not None:
            set_flags(box, ~np.isfinite(exposure.noise[box]), flag.INPUT_BAD | flag.BAD_VALUE)
        if exposure.lower is not None:
            set_flags(box, values <= exposure.lower, flag.INPUT_BAD | flag.LOW)
        set_flags(box, values == np.float32(fill), flag.INPUT_BAD | flag.BAD_VALUE)
        set_flags(box, ~(np.abs(values) < MAX_VALUE), flag.INPUT_BAD | flag.NOT_A_NUMBER)

    map_tiles(apply_options, flags.shape, step=_TILE_STEP)
    # Callers pass a noise of zero for a template that is much deeper than the image.
    has_noise = exposure.noise is not None and compute_median(exposure.noise[::16, ::16]) > 0
    sigma = exposure.noise if has_noise else frame.sigma
    meta = replace(frame.meta, wcs=None)  # the frames are matched by pixel
    image = prepare(replace(frame, meta=meta, mask=mask, sigma=sigma, gain=exposure.gain))
    mask = image.mask.copy()
    upper = image.saturation if exposure.upper is None else exposure.upper
    lower = float(image.sky.values.min() - _DEFAULT_LOWER_LIMIT * image.noise.values.max())

    def apply_measured_limits(tile: Tile) -> None:
        box, values = tile.core, frame.pixels[tile.core]
        if (is_padding := mask[box] & bits.NO_DATA != 0).any():
            set_flags(box, is_padding & (flags[box] == 0), flag.INPUT_BAD | flag.BAD_VALUE, 0)
        if exposure.lower is None:
            set_flags(box, (values <= lower) & (values > -MAX_VALUE), flag.INPUT_BAD | flag.LOW)
        if exposure.kernel_upper is not None:
            set_flags(box, values >= exposure.kernel_upper, 0, bits.SATURATED)
        is_saturated = (values >= upper) & (values < MAX_VALUE)
        set_flags(box, is_saturated, flag.INPUT_BAD | flag.SATURATED, bits.SATURATED)

    map_tiles(apply_measured_limits, flags.shape, step=_TILE_STEP)
    return FlaggedImage(exposure, replace(image, mask=mask), flags)


def _subtract_pedestal(exposure: Exposure) -> Exposure:
    if not (pedestal := exposure.pedestal):
        return exposure
    frame = exposure.frame
    saturation, upper, kernel_upper, lower = (
        None if level is None else level - pedestal
        for level in (frame.meta.saturation, exposure.upper, exposure.kernel_upper, exposure.lower)
    )
    meta = replace(frame.meta, saturation=saturation)
    frame = replace(frame, pixels=frame.pixels - np.float32(pedestal), meta=meta)
    return replace(exposure, frame=frame, upper=upper, kernel_upper=kernel_upper, lower=lower)


def _check_limits(exposure: Exposure) -> None:
    """Reject a valid range that excludes the sky, which would mask the entire difference."""
    step = max(min(exposure.frame.pixels.shape) // 128, 1)
    values = exposure.frame.pixels[::step, ::step]
    values = values[np.isfinite(values) & (values != np.roll(values, 1, axis=1))]  # no padding
    for name, limit, sign in ("lower", exposure.lower, -1), ("upper", exposure.upper, 1):
        if limit is None or exposure.mask is not None:
            continue
        if np.sum(sign * (values - limit) >= 0) > _MAX_EXCLUDED_FRACTION * len(values):
            raise DataError(
                f"{exposure.frame.meta.name}: its {name} valid limit masks the sky at "
                f"{compute_median(values):.4g}; change or omit -t{name[0]} and -i{name[0]}"
            )
