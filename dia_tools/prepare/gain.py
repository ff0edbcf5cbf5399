"""The gain in electrons per pixel unit, from the header or from the photon noise."""

import math

import cv2
import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.image import DEFAULT_SKY_NOISE, PixelData
from dia_tools.core.sources import Sources
from dia_tools.numerics.robust import compute_median, compute_quantile
from dia_tools.numerics.stamps import cut_stamps
from dia_tools.prepare.background import build_global_grid
from dia_tools.prepare.star_model import StarModel

_SKY_NOISE_RANGE = 0.5, 3000.0  # electrons; plausible for any real frame
_MIN_SKY_LEVEL = 3  # σ; a lower sky with negative pixels has been subtracted
_MIN_TOLERANCE = math.log(1.33)  # of ln gain; two estimates within it are consistent
_CONFIRMATION_SIGMAS, _REJECTION_SIGMAS = 2, 3  # replacing a gain requires stronger evidence
_WELL_SAMPLED_FWHM, _UNDERSAMPLED_FWHM = 3.5, 2.4  # pixels
_WELL_SAMPLED_RATIO = 0.55  # ρ of `cosmic_rays` for a star without sharp edges
# FWHM in pixels, and the factor by which the profile of such a star can lower the estimate.
_MAX_LEAKAGE = (2.8, 3.5, 7.0), (5, 1.5, 5)
# Passes only the highest frequencies, where noise has power and a well-sampled star has none.
_HIGH_PASS = np.array([1, -4, 6, -4, 1], np.float32) / np.sqrt(np.float32(70))
_SKY_RANGE, _SOURCE_RANGE = 3, (10, 120)  # σ: the signal of sky pixels, and of source pixels
_MIN_PIXELS, _MAX_SOURCES, _MAX_RADIUS = 100, 300, 20
# The filter correlates about six pixels, and the median of n χ² values has an error of 2.33/√n.
_MEDIAN_ERROR = 2.33 * math.sqrt(6)
_MIN_SKY_POWER = 0.15  # white noise has 0.455; after smoothing, stars dominate the power
_MIN_INCLUDED_FRACTION = 0.15  # of the photon variance of sources, in an error plane
_MAX_TOLERANCE = 0.7  # of ln gain; a measurement uncertain by a factor 2 cannot confirm the header
_SIGMA_SOURCE_COUNT, _SIGMA_RADIUS = 50, 15  # sources and stamp radius that test an error plane
_SIGMA_SKY_QUANTILE = 0.3  # of a stamp; below the median, which the source raises
_MIN_SOURCE_VARIANCE = 0.5  # relative to the sky variance; a smaller increase is not measurable


def choose_initial_gain(data: PixelData) -> float:
    """Return the header's gain if it implies a plausible sky noise, else sky / variance."""
    sky, noise = data.sky.median, data.noise.median
    lower, upper = (electrons / noise for electrons in _SKY_NOISE_RANGE)
    if data.meta.gain is not None and lower < data.meta.gain < upper:
        return data.meta.gain
    # Read noise lowers this estimate, and a bias level raises it.
    poisson_gain = sky / noise**2
    has_sky = sky > _MIN_SKY_LEVEL * noise or _is_photon_counting(data)
    return poisson_gain if has_sky and poisson_gain < upper else DEFAULT_SKY_NOISE / noise


def refine_gain(data: PixelData, model: StarModel, min_ratio: float) -> float:
    """Return `data.gain`, or the gain measured on the sources of `model` if they are inconsistent.

    `min_ratio` is ρ of `cosmic_rays` for adjacent pixels.
    """
    gain, header_gain = data.gain, data.meta.gain
    poisson_ratio = data.sky.median / data.noise.median**2 / gain
    is_confirmed = (
        gain == header_gain and poisson_ratio > 0 and abs(math.log(poisson_ratio)) < _MIN_TOLERANCE
    )
    if is_confirmed or _is_photon_counting(data):
        return gain
    measured, error = _measure_source_gain(data, model.sources[:_MAX_SOURCES], model.fwhm)
    poisson_gain = poisson_ratio * gain
    if 0 < poisson_gain < gain / 2 and abs(math.log(measured / poisson_gain)) < _MIN_TOLERANCE:
        return poisson_gain  # the sky and the sources agree, so the card is a camera setting
    has_sharp_edges = model.fwhm > 2 * _WELL_SAMPLED_FWHM and min_ratio < _WELL_SAMPLED_RATIO
    if model.fwhm < _WELL_SAMPLED_FWHM or has_sharp_edges:
        # Sharp stars pass the filter and count as noise, which can only lower the estimate.
        leakage = float(np.interp(model.fwhm, *_MAX_LEAKAGE))
        limit = leakage * measured if model.fwhm > _UNDERSAMPLED_FWHM else gain
        measured = max(measured, min(gain, limit))
    tolerance = max(_MIN_TOLERANCE, _CONFIRMATION_SIGMAS * error)
    if header_gain and abs(math.log(measured / header_gain)) < tolerance < _MAX_TOLERANCE:
        return header_gain
    tolerance = max(_MIN_TOLERANCE, _REJECTION_SIGMAS * error)
    return measured if abs(math.log(measured / gain)) > tolerance else gain


def includes_source_noise(data: PixelData, sigma: Array, sources: Sources) -> bool:
    """Return whether `sigma` includes the photon noise of the bright `sources`."""
    x, y, radius = sources.x[:_SIGMA_SOURCE_COUNT], sources.y[:_SIGMA_SOURCE_COUNT], _SIGMA_RADIUS
    peak, error, flags = (
        cut_stamps(p, x, y, 0, 1).ravel() for p in (data.pixels, sigma, data.mask)
    )
    sigma_stamps = cut_stamps(sigma, x, y, radius, np.nan).reshape(len(x), (2 * radius + 1) ** 2)
    variance_excess = (error / compute_quantile(sigma_stamps, _SIGMA_SKY_QUANTILE)).astype(
        float
    ) ** 2 - 1
    expected = (peak - data.sky.at(x, y)) / data.gain / data.noise.at(x, y) ** 2
    is_bright = (expected > _MIN_SOURCE_VARIANCE) & (flags == 0)
    return compute_median(variance_excess[is_bright] / expected[is_bright]) > _MIN_INCLUDED_FRACTION


def _is_photon_counting(data: PixelData) -> bool:
    """Return whether the sky is too faint for Gaussian noise and yet has no negative pixel."""
    grid = build_global_grid(data.shape)
    minimum = grid.sample(data.pixels)[grid.sample(data.mask) == 0].min(initial=0)
    return bool(0 < data.sky.median < _MIN_SKY_LEVEL * data.noise.median and minimum >= 0)


def _measure_source_gain(data: PixelData, sources: Sources, fwhm: float) -> tuple[float, float]:
    """Return the gain from the slope of high-frequency noise power against signal, and the error
    of its logarithm, which is infinite if there is no measurement."""
    if not sources:
        return data.gain, math.inf
    x, y, radius = sources.x, sources.y, min(int(3 * fwhm) + 2, _MAX_RADIUS)
    signal = cut_stamps(data.pixels, x, y, radius) - data.sky.at(x, y)[:, None, None]
    signal /= data.noise.at(x, y)[:, None, None]
    signal[cut_stamps(data.mask, x, y, radius, 1) != 0] = np.nan

    def filter_stamps(taps: Array) -> Array:
        column = cv2.sepFilter2D(signal.reshape(-1, 2 * radius + 1), -1, taps, taps)
        return column.reshape(signal.shape)[:, 2:-2, 2:-2].ravel()

    power, level = filter_stamps(_HIGH_PASS) ** 2, filter_stamps(_HIGH_PASS**2)
    is_sky, is_source = level < _SKY_RANGE, (level > _SOURCE_RANGE[0]) & (level < _SOURCE_RANGE[1])
    sky_power = compute_median(power[is_sky])
    if min(is_sky.sum(), is_source.sum()) < _MIN_PIXELS or not sky_power > _MIN_SKY_POWER:
        return data.gain, math.inf
    slope = compute_median((power[is_source] / sky_power - 1) / level[is_source])
    if slope <= 0:
        return data.gain, math.inf
    error = _MEDIAN_ERROR * math.sqrt(1 / is_source.sum() + 1 / is_sky.sum())
    error *= 1 + 1 / (slope * compute_median(level[is_source]))
    return 1 / (slope * data.noise.median), error
