"""Addition of sources to a real frame, with the noise and saturation of its detector."""

import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array, Box
from dia_tools.core.frame import Frame
from dia_tools.core.image import Image
from dia_tools.numerics.correlation import (
    compute_smoothing_taps,
    measure_correlation,
    smooth_separable,
)
from dia_tools.numerics.robust import compute_median, compute_quantile
from dia_tools.numerics.stamps import cut_stamps


class Detector:
    """Holds copies of a frame's `pixels` and `sigma`. Signals are in units of the median sky
    noise, so that their squares fit float32 at any pixel scale."""

    def __init__(self, frame: Frame, image: Image) -> None:
        self.pixels = frame.pixels.astype(np.float32, order="C")
        self.sigma = None if frame.sigma is None else frame.sigma.copy()
        self._image, self._unit = image, image.noise.median
        self.gain = image.gain * self._unit if np.isfinite(image.gain) else self._infer_gain()
        planes = (image.pixels, image.mask), (image.pixels.T, image.mask.T)
        taps = [compute_smoothing_taps(measure_correlation(*pair)) for pair in planes]
        self._taps = [values / np.linalg.norm(values) for values in taps]
        sample = self.pixels[:: len(self.pixels) // 16]
        self._is_integer = bool(np.all(sample[np.isfinite(sample)] % 1 == 0))
        # `image.saturation` is slightly below the level at which the detector clips.
        clipped = frame.pixels[image.mask & bits.SATURATED != 0]
        plateau = float(compute_quantile(clipped, 0.9)) if clipped.size else np.nan
        header_level = frame.saturation or frame.meta.saturation or np.inf
        self._clip_level = max(header_level if np.isnan(plateau) else plateau, image.saturation)

    def compute_flux_error(self, x: Array, y: Array) -> Array:
        """Return σ √(P·C·P) / P·P, the error of a fit of the PSF P in noise of correlation C."""
        stars = map(self._image.psf.at, x, y, strict=True)
        errors = [
            np.linalg.norm(smooth_separable(star, *self._taps)) / np.sum(star**2) for star in stars
        ]
        return np.array(errors) * self._get_sky_noise(x, y)

    def add_source(
        self,
        rng: np.random.Generator,
        x: float,
        y: float,
        model: Array,
        residual: Array | float = 0.0,
        residual_variance: Array | float = 0.0,
    ) -> bool:
        """Add `model` + `residual` at the pixel nearest (x, y); return whether it saturates.

        The added noise has the photon variance of `model` minus `residual_variance`.
        """
        image, variance = self._image, np.maximum(model, 0) / self.gain
        noise = np.sqrt(np.maximum(variance - residual_variance, 0))
        noise *= smooth_separable(rng.normal(size=model.shape), *self._taps)
        added = self._unit * (model + residual + noise)
        if self._is_integer:
            added = np.floor(added + rng.random(added.shape))  # unlike rounding, keeps faint wings
        box, stamp_box = self._intersect_stamp(x, y, len(model) // 2)
        original, has_data = self.pixels[box], image.mask[box] & bits.NO_DATA == 0
        max_level = np.maximum(original, self._clip_level, dtype=float)
        updated = np.minimum(original + added[stamp_box], max_level)
        self.pixels[box] = np.where(has_data, updated, original)
        if self.sigma is not None and image.sigma is not None and np.isinf(image.gain):
            original_variance = (image.sigma[box] / self._unit) ** 2
            self.sigma[box] *= np.sqrt(1 + variance[stamp_box] / original_variance)
        return bool(np.any((updated >= image.saturation) & (model[stamp_box] > 0.01 * model.max())))

    def _intersect_stamp(self, x: float, y: float, radius: int) -> tuple[Box, Box]:
        """Return the overlap of a stamp and the frame, in frame and in stamp coordinates."""
        spans = []
        for center, length in zip((round(y), round(x)), self.pixels.shape, strict=True):
            start, stop = max(center - radius, 0), min(center + radius + 1, length)
            origin = center - radius
            spans.append((slice(start, stop), slice(start - origin, stop - origin)))
        return (spans[0][0], spans[1][0]), (spans[0][1], spans[1][1])

    def _get_sky_noise(self, x: Array, y: Array) -> Array:
        if self._image.sigma is None:
            return self._image.noise.at(x, y) / self._unit
        stamps = cut_stamps(self._image.sigma, x, y, 15, np.nan)
        return compute_quantile(stamps.reshape(len(x), 31 * 31), 0.4).astype(float) / self._unit

    def _infer_gain(self) -> float:
        """Return the gain from the slope of the variance plane against the peaks of the sources."""
        image, (x, y) = self._image, self._image.sources.points[:50].T
        assert image.sigma is not None
        peak = (cut_stamps(image.pixels, x, y, 0).ravel() - image.sky.at(x, y)) / self._unit
        sigma = cut_stamps(image.sigma, x, y, 0).ravel().astype(float) / self._unit
        slope = compute_median((sigma**2 - self._get_sky_noise(x, y) ** 2) / peak)
        return 1 / slope if slope > 0 else np.inf
