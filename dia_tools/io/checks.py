"""Reports of unusable header values, and of masks and weights that the pixels contradict."""

import re

import numpy as np
from astropy.io import fits

from dia_tools.core import mask as bits
from dia_tools.core.errors import DataError
from dia_tools.core.frame import Frame, Metadata
from dia_tools.io.fits_reader import get_card_value, warn
from dia_tools.io.keywords import is_same_band
from dia_tools.io.times import EPOCH_KEYWORDS

_OTHER_TIME_KEYWORD = re.compile(r"(?!.*REF)(.*[-_])?[BHR]?M?JD.*|P?HJD.*|TIME.OBS|UT(C|.?START)?")
_SAMPLE_SIZE = 1024  # pixels per axis, at the frame's center
_SOURCE_SIGMA = 10  # height of a source's peak above its ring
_RING_RADIUS = 6  # pixels
_STEPS = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx]
_MIN_NEIGHBOR_RATIO = 0.25  # to the peak; cosmic rays and hot pixels, rightly masked, are sharper
_WARNING_LIMIT, _ERROR_LIMIT = (5, 0.5), (10, 0.9)  # masked sources: count and fraction
_SIGMA_QUANTILES = 0.1, 0.9  # delimit the pixels of lowest and of highest σ
_MIN_SIGMA_RATIO = 1.1  # smaller contrasts in a noise plane are not tested
_MIN_NOISE_SAMPLES = 2000  # pixel pairs; the ratio of two medians then has an error under 4%
_MIN_SOURCE_COUNT = 5


def report_unused_cards(meta: Metadata, headers: list[fits.Header]) -> None:
    """Issue a DiaWarning if the original `headers` have a time or a WCS that `meta` lacks."""
    keywords = dict.fromkeys(keyword for header in headers for keyword in header)
    time_keywords = [k for k in keywords if k in EPOCH_KEYWORDS or _OTHER_TIME_KEYWORD.fullmatch(k)]
    if meta.mjd is None and time_keywords:
        warn(
            f"{meta.name}: no UTC date and time of day can be read from "
            f"{', '.join(time_keywords[:5])}, so mjd is empty; add MJD-OBS"
        )
    axis_types = [str(get_card_value(h, f"CTYPE{n}", "")) for h in headers for n in (1, 2)]
    is_projected = any(re.match(r"[-A-Z]{4}-[A-Z]{3}", axis_type) for axis_type in axis_types)
    is_untyped = not any(axis_types) and keywords.keys() >= {"CRVAL1", "CD1_1"}
    if meta.wcs is None and (is_projected or is_untyped):
        warn(
            f"{meta.name}: its WCS is ignored; it needs equatorial or galactic CTYPE, CRVAL and "
            "CRPIX for both axes, and a scale"
        )


def report_filter_mismatch(ref: Metadata, new: Metadata) -> None:
    """Issue a DiaWarning if the filters of `ref` and `new` are different bands."""
    if not is_same_band(ref, new):
        warn(
            f"{new.name} has filter '{new.filter}' and {ref.name} has '{ref.filter}'; "
            "static sources of unusual color leave residuals"
        )


def check_mask_coverage(frame: Frame) -> None:
    """Warn if BAD pixels cover most bright sources; raise DataError if they cover nearly all."""
    box = _get_central_box(frame)
    if frame.mask is None or not (is_bad := frame.mask[box] & bits.BAD).any():
        return
    is_masked = is_bad[_find_bright_sources(frame.pixels[box])] > 0
    count, total = np.count_nonzero(is_masked), len(is_masked)
    message = (
        f"{frame.meta.name}: its mask covers {count} of {total} bright sources; in a mask of "
        "unknown convention every nonzero value is bad, so clear the bit that marks detections"
    )
    if count >= _ERROR_LIMIT[0] and count > _ERROR_LIMIT[1] * total:
        raise DataError(message)
    if count >= _WARNING_LIMIT[0] and count > _WARNING_LIMIT[1] * total:
        warn(message)


def check_weights(frame: Frame, path: str) -> None:
    """Raise DataError if `frame.sigma`, read from the weights in `path`, contradicts the noise."""
    assert frame.sigma is not None
    box = _get_central_box(frame)
    pixels, sigma = frame.pixels[box].astype(float), frame.sigma[box]
    sigma = np.where(np.isfinite(pixels) & np.isfinite(sigma) & (sigma > 0), sigma, np.nan)
    with np.errstate(all="ignore"):
        is_inverted = _is_lower_on_sources(pixels, sigma) or _is_lower_on_noisy_sky(pixels, sigma)
    if is_inverted:
        raise DataError(
            f"{path}: its weights are highest where {frame.meta.name} is noisiest; "
            "if it holds variances, as Pan-STARRS's .wt files do, give it as a variance"
        )


def _is_lower_on_sources(pixels: np.ndarray, sigma: np.ndarray) -> bool:
    """Return whether `sigma` is lower on most bright sources than on all sides of them."""
    y, x = _find_bright_sources(pixels)
    ring = np.min([sigma[y + _RING_RADIUS * dy, x + _RING_RADIUS * dx] for dy, dx in _STEPS], 0)
    count = np.count_nonzero(_MIN_SIGMA_RATIO * sigma[y, x] < ring)
    return bool(count >= _MIN_SOURCE_COUNT and count > len(y) / 2)


def _is_lower_on_noisy_sky(pixels: np.ndarray, sigma: np.ndarray) -> bool:
    """Return whether adjacent pixels differ more where `sigma` is lowest than where highest."""
    scatter, sigma = np.abs(np.diff(pixels[::2])), sigma[::2, 1:]
    is_valid = (scatter > 0) & np.isfinite(scatter + sigma)
    scatter, sigma = scatter[is_valid], sigma[is_valid]
    if len(sigma) * _SIGMA_QUANTILES[0] < _MIN_NOISE_SAMPLES:
        return False
    low, high = np.quantile(sigma, _SIGMA_QUANTILES)
    measured_ratio = np.median(scatter[sigma <= low]) / np.median(scatter[sigma >= high])
    # A variance predicts `measured_ratio` = high / low, and a true weight its inverse.
    return bool(measured_ratio > max(np.sqrt(high / low), _MIN_SIGMA_RATIO))


def _get_central_box(frame: Frame) -> tuple[slice, ...]:
    starts = (max(size - _SAMPLE_SIZE, 0) // 2 for size in frame.pixels.shape)
    return tuple(slice(start, start + _SAMPLE_SIZE) for start in starts)


def _find_bright_sources(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of compact, resolved maxima."""
    radius, sample = _RING_RADIUS, pixels[::8].ravel()
    sample = sample[np.isfinite(sample)].astype(float)
    if len(sample) < 2:
        return np.empty(0, int), np.empty(0, int)
    height = _SOURCE_SIGMA * np.median(np.abs(np.diff(sample)))  # the median is 0.95 σ
    y, x = np.nonzero(pixels[radius:-radius, radius:-radius] > np.median(sample) + height)
    y, x = y + radius, x + radius
    for dy, dx in _STEPS:
        is_maximum = pixels[y, x] > pixels[y + dy, x + dx]
        y, x = y[is_maximum], x[is_maximum]
    ring = np.max([pixels[y + radius * dy, x + radius * dx] for dy, dx in _STEPS], axis=0)
    along_y = np.maximum(pixels[y - 1, x], pixels[y + 1, x])
    along_x = np.maximum(pixels[y, x - 1], pixels[y, x + 1])
    with np.errstate(all="ignore"):
        peak, neighbor = pixels[y, x] - ring, np.minimum(along_y, along_x) - ring
    is_source = (peak > height) & (neighbor > _MIN_NEIGHBOR_RATIO * peak)
    return y[is_source], x[is_source]
