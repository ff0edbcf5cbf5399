"""Source detection for any PSF: a search over scales, then a catalog at the scale of the stars."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.image import PixelData
from dia_tools.core.sources import Sources
from dia_tools.numerics.binning import bin_pixel_data, bin_points
from dia_tools.numerics.neighbors import find_close_pairs, select_separated
from dia_tools.numerics.robust import compute_quantile
from dia_tools.numerics.sources import SMOOTHING_SIGMA, Peaks, find_peaks, measure_sources
from dia_tools.numerics.stamps import (
    FWHM_PER_SIGMA,
    cut_stamps,
    make_radii,
    resize_stamps,
    smooth_stamps,
)
from dia_tools.prepare.star_model import StarModel, fit_star_model

_BINNINGS = 1, 2, 4, 8
_MAX_BINNED_FWHM = 5.4  # binned pixels; wider sources belong to the next binning
_MIN_BINNED_FWHM = 3.0  # binned pixels; the catalog's stars must stay well sampled
_PEAK_TOLERANCE = 1.5  # binned pixels between a peak and the same source at a finer binning
_EXPLAINED_FRACTION = 0.5  # of a peak's height; a source that predicts less is only a part of it
_ELONGATION_STARS = 20  # the brightest, whose shapes are precise
_LOBE_RADIUS, _LOBE_RESOLUTION = 4, 5  # FWHM searched; FWHM over the σ that smooths the noise
_MIN_BINNED_SIZE = 24  # pixels per axis
_SHAPE_SAMPLE = 300  # peaks per binning that get an adaptive window
_MIN_SKY_FWHM = 2.5  # pixels
_MIN_SNR = 5.0
_OTHER_SCALE = 1.5  # ratio of widths beyond which the stars' window is unsuitable for a source
_ARTIFACT_WIDTH = 0.55  # fraction of the stellar width below which a source is not listed
_LOBE_HEIGHT = 0.3  # fraction of the peak at which a second image of a star is part of the PSF
_LOBE_STARS = 3, 16  # minimum and maximum number of stars in the search for lobes
_LOBE_QUANTILE = 0.35  # over the stars; a low one ignores their neighbors
_MIN_LOBE_DISTANCE = 1.3  # FWHM; nearer signal belongs to the core
_PRECISE_SHAPE_ERROR = 0.03
_TRAIL_ELLIPTICITY = 0.3  # above it, a star can have several peaks
_MAX_CORE_RATIO = 4  # of a galaxy's width to the stars', up to which its core is a good centroid
_BORDER_RADIUS = 1.5  # FWHM; from any point on the ring of a defocused star, this lies outside it
_FRAGMENT_FLUX = 0.6  # fraction of a source's flux below which a peak is only a part of it


class SourceFinder:
    """Detects and measures the sources of `data`, on copies binned to the scale of each."""

    def __init__(self, data: PixelData, peaks: Peaks) -> None:
        self._data = data
        self._levels = {1: data}
        for binning in _BINNINGS[1:]:
            if min(data.shape) >= _MIN_BINNED_SIZE * binning:
                self._levels[binning] = bin_pixel_data(self._levels[binning // 2], 2, False)
        self._peaks = {1: peaks}

    @cached_property
    def sample(self) -> Sources:
        """The brightest sources of every size, each measured with a window of its own size."""
        parts: list[Sources] = []
        for binning in self._levels:
            x, y, height = self._find_peaks(binning)
            if parts:
                is_new = ~_is_explained(Sources.concatenate(parts), binning, x, y, height)
                x, y = x[is_new], y[is_new]
            x, y = x[:_SHAPE_SAMPLE], y[:_SHAPE_SAMPLE]
            level = self._levels[binning]
            measured = _unbin_sources(measure_sources(level, x, y, _MAX_BINNED_FWHM, True), binning)
            parts.append(_remove_duplicates(measured, binning))
            # So many precise sources that are too wide for artifacts must include the stars.
            sky_count = sum(
                np.sum(
                    (part.minor_fwhm > _MIN_SKY_FWHM) & (part.shape_error < _PRECISE_SHAPE_ERROR)
                )
                for part in parts
            )
            if sky_count > _SHAPE_SAMPLE / 3:
                break
        return Sources.concatenate(parts)

    def _find_peaks(self, binning: int) -> Peaks:
        if binning not in self._peaks:
            self._peaks[binning] = find_peaks(self._levels[binning])
        return self._peaks[binning]

    def fit_model(self) -> StarModel:
        """Return the star model of `sample`."""
        return classify_sources(self._data, self.sample)

    def build_catalog(self, model: StarModel) -> Sources:
        """Return all sources, measured with the window of the stars in `model`, by decreasing S/N.

        Sources of `sample` with a very different size keep their own measurements, so that a
        counterpart can still identify them as the stars.
        """
        stars = model.stars
        elongation = (
            np.abs(stars.ellipticity[np.argsort(-stars.snr)[:_ELONGATION_STARS]].mean())
            if stars
            else 0
        )
        # The centroid of a trailed or double star converges only in a window that covers it.
        extent = _measure_lobe_extent(self._data, stars, model.fwhm)
        window = max(model.fwhm * np.sqrt(1 + elongation), extent * FWHM_PER_SIGMA / 2)
        binning = max(b for b in self._levels if b == 1 or window > b * _MIN_BINNED_FWHM)
        x, y, _ = self._find_peaks(binning)
        level = self._levels[binning]
        catalog = measure_sources(level, x, y, window / binning)
        if extent or elongation > _TRAIL_ELLIPTICITY:  # center the stamps again
            catalog = measure_sources(level, catalog.x, catalog.y, window / binning)
        catalog = _remove_duplicates(_unbin_sources(catalog, binning), max(window / 2, 1.5))

        ratio = self.sample.fwhm / window
        others = self.sample[(ratio > _OTHER_SCALE) | ((ratio < 1 / _OTHER_SCALE) & (not extent))]
        # A narrow peak with a small part of a source's flux is PSF structure, as on a ring.
        is_fragment = others.flux < _FRAGMENT_FLUX * _measure_min_flux(self._data, others, window)
        others = others[~(is_fragment & (others.fwhm < window))]
        catalog_rows, other_rows, _ = find_close_pairs(catalog.points, others.points, window / 2)
        is_duplicate = np.isin(np.arange(len(catalog)), catalog_rows)
        # The stars' window locates the core of a galaxy better than the galaxy's own window.
        is_core = (others.fwhm[other_rows] > window) & (
            others.fwhm[other_rows] < _MAX_CORE_RATIO * window
        )
        is_duplicate[catalog_rows[is_core]] = False
        others = others[~np.isin(np.arange(len(others)), other_rows[is_core])]
        catalog = Sources.concatenate([catalog[~is_duplicate], others])
        catalog = catalog[catalog.minor_fwhm > _ARTIFACT_WIDTH * min(model.min_fwhm, 3)]
        return catalog[np.argsort(-catalog.snr, kind="stable")]


def classify_sources(data: PixelData, sources: Sources, evidence: Array | float = 1.0) -> StarModel:
    """Return the star model of `sources`, ignoring saturated and incomplete shapes."""
    flags = cut_stamps(data.mask, sources.x, sources.y, 3, bits.NO_DATA)
    is_distorted = (flags & (bits.SATURATED | bits.BLEED | bits.NO_DATA)).any(axis=(1, 2))
    for direction in (1, -1, 1j, -1j):
        position = sources.x + 1j * sources.y + direction * sources.fwhm
        is_distorted |= (
            cut_stamps(data.mask, position.real, position.imag, 0, bits.NO_DATA).ravel()
            & bits.NO_DATA
            > 0
        )
    model = fit_star_model(
        replace(sources, fwhm=np.where(is_distorted, np.nan, sources.fwhm)), data.shape, evidence
    )
    return replace(model, sources=replace(model.sources, fwhm=sources.fwhm))


def _measure_min_flux(data: PixelData, sources: Sources, fwhm: float) -> Array:
    """Return a 3σ lower limit of the flux within `fwhm` of `sources`, above the local level."""
    radius = int(_BORDER_RADIUS * fwhm) + 2
    stamps, radii = (
        cut_stamps(data.pixels, sources.x, sources.y, radius, np.nan),
        make_radii(radius),
    )
    core = stamps[:, radii <= fwhm] - compute_quantile(stamps[:, radii > radius - 1])[:, None]
    return np.nansum(core, axis=1) - 3 * np.sqrt(core.shape[1]) * data.noise.at(*sources.points.T)


def _unbin_sources(sources: Sources, binning: int) -> Sources:
    """Return the detected `sources` of a binned plane in unbinned pixels."""
    sources = sources[sources.snr > _MIN_SNR]
    blur = FWHM_PER_SIGMA**2 * (binning**2 - 1) / 12  # squared FWHM that the binning adds
    fwhm, minor_fwhm = (
        np.sqrt(np.maximum((width * binning) ** 2 - blur, 0.01))
        for width in (sources.fwhm, sources.minor_fwhm)
    )
    x, y = bin_points(sources.points.T, 1 / binning)
    return replace(
        sources, x=x, y=y, flux=sources.flux * binning**2, fwhm=fwhm, minor_fwhm=minor_fwhm
    )


def _remove_duplicates(sources: Sources, radius: float) -> Sources:
    sources = sources[np.argsort(-sources.snr, kind="stable")]
    return sources[select_separated(sources.points, radius)]


def _is_explained(finer: Sources, binning: int, x: Array, y: Array, height: Array) -> Array:
    """Return a mask of the binned peaks whose height is mostly due to one `finer` source."""
    points = bin_points(np.column_stack([x, y]), 1 / binning)
    peak_rows, rows, _ = find_close_pairs(points, finer.points, _PEAK_TOLERANCE * binning)
    variance = (SMOOTHING_SIGMA * binning) ** 2 + (finer.fwhm[rows] / FWHM_PER_SIGMA) ** 2
    predicted = finer.flux[rows] / (2 * np.pi * variance)
    return np.isin(
        np.arange(len(x)), peak_rows[predicted > _EXPLAINED_FRACTION * height[peak_rows]]
    )


def _measure_lobe_extent(data: PixelData, stars: Sources, fwhm: float) -> float:
    """Return the distance in pixels to which a second image of every star extends, or else 0.

    Either image of a double star may be the measured one, so the stamps are symmetrized.
    """
    radius = int(_LOBE_RADIUS * (fwhm + 1))
    stars = _remove_duplicates(stars, radius)
    stars = stars[: _LOBE_STARS[1]]
    if len(stars) < _LOBE_STARS[0]:
        return 0.0
    stamps = cut_stamps(data.pixels, stars.x, stars.y, radius, np.nan)
    stamps -= compute_quantile(stamps.reshape(len(stars), -1))[:, None, None]
    stamps = smooth_stamps(np.nan_to_num(stamps), fwhm / _LOBE_RESOLUTION)
    peaks = np.max(resize_stamps(stamps, int(fwhm / 2) + 1), axis=(1, 2), keepdims=True)
    stamps /= np.maximum(peaks, data.noise.median / fwhm)
    symmetric = np.maximum(stamps, stamps[:, ::-1, ::-1])
    common = compute_quantile(
        np.moveaxis(symmetric, 0, -1), _LOBE_QUANTILE if len(stars) > 5 else 0
    )
    extent = float(make_radii(radius)[common > _LOBE_HEIGHT].max(initial=0))
    # Signal that reaches the edge of the stamps belongs to a host or a nebula.
    return extent if _MIN_LOBE_DISTANCE * np.median(stars.minor_fwhm) < extent < radius - 1 else 0.0
