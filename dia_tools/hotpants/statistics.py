"""The statistics of a region that HOTPANTS writes to the header."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from dia_tools.core.arrays import Array, Box
from dia_tools.hotpants.mask_bits import OUTPUT_BAD, select_ok_pixels
from dia_tools.hotpants.planes import OutputPlanes, RegionMatch
from dia_tools.hotpants.regions import get_box_shape, intersect_boxes, is_in_box, pad_box
from dia_tools.numerics.robust import compute_clipped_moments, compute_mad_sigma
from dia_tools.numerics.stamps import FWHM_PER_SIGMA

_MAX_SAMPLE_SIZE = 2**18
_RESIDUAL_STAR_COUNT = 30


@dataclass(frozen=True)
class PixelStatistics:
    """Clipped statistics in output units; zero for an empty set of pixels."""

    mean: float
    scatter: float
    noise: float  # predicted

    @property
    def noise_ratio(self) -> float:
        return self.scatter / self.noise if self.scatter and self.noise else 1.0


@dataclass(frozen=True)
class RegionStatistics:
    good: PixelStatistics  # unflagged pixels
    ok: PixelStatistics  # flagged, but not bad
    chi2: float  # mean (difference / noise)² of the good pixels
    chi2_pixel_count: int
    stamp_chi2: tuple[float, float]  # mean and scatter of that quantity over the stamps
    unconvolved_chi2: tuple[float, float]  # the same, with the sum of the input variances
    residual_fractions: Array  # matched-filter residual / flux of the brightest stars
    usable_fraction: float  # of the pixels, good or OK
    noise_scale: float  # with -okn the factor on the noise of OK pixels, else measured / predicted


def measure_region(match: RegionMatch, planes: OutputPlanes, stamp_radius: int) -> RegionStatistics:
    """Return statistics of the stamps and of a regular sample, which needs no noise plane."""
    step = math.ceil(math.sqrt(math.prod(get_box_shape(match.box)) / _MAX_SAMPLE_SIZE))
    rows, columns = (slice(span.start, span.stop, step) for span in match.box)
    sample = rows, columns
    difference, mask = planes.difference[sample], planes.mask[sample]
    noise = match.compute_noise(sample, match.source.cut_variance(sample))
    is_good = (mask == 0) & (noise > 0)
    stars = np.rint(match.kernel.stars[is_in_box(match.kernel.stars, match.box)]).astype(int)
    boxes = [pad_box((slice(y, y + 1), slice(x, x + 1)), stamp_radius) for x, y in stars]
    stamps = [_measure_stamp(match, planes, intersect_boxes(box, match.box)) for box in boxes]
    chi2, unconvolved_chi2, residuals = np.reshape(stamps, (-1, 3)).T
    good, ok = (
        PixelStatistics(*_compute_moments(difference[where]), _compute_moments(noise[where])[0])
        for where in (is_good, select_ok_pixels(mask))
    )
    squares = np.square(difference[is_good] / noise[is_good], dtype=float)
    noise_scale = good.noise_ratio
    if match.request.rescale_ok_noise:
        noise_scale = ok.noise_ratio / noise_scale if ok.scatter else 1.0
    return RegionStatistics(
        good=good,
        ok=ok,
        chi2=float(squares.sum() / max(len(squares), 1)),
        chi2_pixel_count=len(squares),
        stamp_chi2=_compute_moments(chi2),
        unconvolved_chi2=_compute_moments(unconvolved_chi2),
        residual_fractions=residuals[np.isfinite(residuals)][:_RESIDUAL_STAR_COUNT],
        usable_fraction=float(np.mean(mask & OUTPUT_BAD == 0)),
        noise_scale=noise_scale,
    )


def _measure_stamp(match: RegionMatch, planes: OutputPlanes, box: Box) -> tuple[float, ...]:
    """Return the reduced χ², its unconvolved version and the residual fraction of one stamp."""
    target, source = match.target, match.source
    source_variance = source.cut_variance(box)
    noise = match.compute_noise(box, source_variance)
    is_usable = (planes.mask[box] & OUTPUT_BAD == 0) & (noise > 0)
    if not is_usable.any():
        return math.nan, math.nan, math.nan
    difference, noise = (p / (target.unit * match.scale) for p in (planes.difference[box], noise))
    variance = source_variance.astype(float) * (source.unit / target.unit) ** 2
    variance += target.cut_variance(box)
    residual, signal = (
        cv2.GaussianBlur(np.where(is_usable, p, 0), (0, 0), target.image.fwhm / FWHM_PER_SIGMA)
        for p in (difference, target.image.cut_signal(box, target.unit)[0])
    )
    # The noise is measured on the stamp, so that a wrong gain or read noise causes no failure.
    # Pixel differences bound it, since a wide residual would inflate its own scatter.
    sigma = min(compute_mad_sigma(residual), compute_mad_sigma(np.diff(difference)) / 2)
    excess = np.abs(residual[signal >= signal.max() / 2]) - 3 * sigma
    squares = difference[is_usable] ** 2
    return (
        float(np.mean(squares / noise[is_usable] ** 2)),
        float(np.mean(squares / variance[is_usable])),
        float(excess.max(initial=0) / signal.max()),
    )


def _compute_moments(values: Array) -> tuple[float, float]:
    values = values[np.isfinite(values)]
    mean, scatter, _ = compute_clipped_moments(values) if len(values) else np.zeros(3)
    return float(mean), float(scatter)
