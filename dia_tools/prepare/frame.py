"""The single path from a `Frame` to an `Image`, and its revision once a counterpart is known."""

import math
from dataclasses import fields, replace

import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.errors import DataError, InputError
from dia_tools.core.frame import Frame
from dia_tools.core.image import Image, PixelData
from dia_tools.core.sources import Sources
from dia_tools.numerics.background import CellGrid
from dia_tools.numerics.neighbors import match_mutual_nearest
from dia_tools.numerics.robust import compute_median
from dia_tools.numerics.sources import find_peaks
from dia_tools.numerics.stamps import measure_fwhm
from dia_tools.numerics.tiles import Tile, map_tiles
from dia_tools.prepare.background import SKY_CELL, choose_cell_size, measure_background
from dia_tools.prepare.cosmic_rays import (
    compute_min_fwhm,
    mask_artifacts,
    mask_cosmic_rays,
    measure_min_ratios,
)
from dia_tools.prepare.gain import choose_initial_gain, includes_source_noise, refine_gain
from dia_tools.prepare.lines import mask_bad_lines
from dia_tools.prepare.psf import normalize_supplied_psf, psf_of
from dia_tools.prepare.readout import remove_readout_offsets
from dia_tools.prepare.repair import fill_masked
from dia_tools.prepare.saturation import correct_for_smoothing, mask_saturation, measure_saturation
from dia_tools.prepare.sensor import equalize_color_channels, mask_overscan, mask_padding
from dia_tools.prepare.sources import SourceFinder, classify_sources
from dia_tools.prepare.star_model import UNMATCHED_EVIDENCE, StarModel

MIN_SIZE = 24  # pixels per axis
MAX_REVISIONS = 2  # the second has evidence for the sources that the first has listed anew
MAX_VALUE = 1e30  # larger pixel values are fill values
_MAX_ARTIFACT_FRACTION = 0.25  # of the sources; more would contaminate the shapes of the stars
_MIN_ARTIFACT_COUNT = 5  # that show a frame to contain artifacts
_MAX_ARTIFACT_DENSITY = 5e-5  # per pixel; fewer leave most stars untouched
_MAX_PSF_WIDTH_RATIO = 1.3  # of a supplied PSF to the stars
_SIGNIFICANT_CHANGE = 1.15  # ratio of two FWHM beyond which the sources are measured again
_POISSON_RATIOS = 0.25, 1.2  # variance / mean of photon counts; bilinear resampling gives 0.44
_SKY_QUANTILE = 0.95  # brighter pixels may belong to sources
_MAX_GAP_RATIO = (
    20  # of the first step between values to the next two; flat-fielded counts exceed it
)
_CLIPPED_FRACTION = 0.4  # of the pixels at the minimum of a frame whose negative values were lost


def prepare(frame: Frame | Image, overwrite: bool = False) -> Image:
    """Measure the sky, noise, gain, saturation, sources and seeing, and repair the defects.

    An `Image` is returned as it is. With `overwrite`, the frame's pixel array is reused.
    """
    if isinstance(frame, Image):
        return frame
    if not isinstance(frame, Frame):
        raise TypeError(f"frame must be a Frame or an Image, not {type(frame).__name__}")
    data = _calibrate_pixels(frame, overwrite)
    fill_masked(data)
    peaks = find_peaks(data)
    saturation = frame.saturation or measure_saturation(data, peaks)
    mask_saturation(data, saturation)
    mask_bad_lines(data, peaks)
    fill_masked(data)
    supplied_psf = None if frame.psf is None else normalize_supplied_psf(frame.psf, frame.meta.name)

    finder = SourceFinder(data, peaks)
    model = finder.fit_model()
    artifact_count = model.sources.artifact_probability.sum()
    if artifact_count > max(
        _MAX_ARTIFACT_FRACTION * len(model.sources), _MAX_ARTIFACT_DENSITY * data.pixels.size
    ):
        mask_cosmic_rays(data, measure_min_ratios(data, model, supplied_psf))
        finder = SourceFinder(data, find_peaks(data))
        model = finder.fit_model()
    if (cell := choose_cell_size(model.fwhm)) > SKY_CELL:
        sky = measure_background(data.pixels, data.mask, cell)[0]
        data = replace(data, sky=sky.resample(data.sky.values.shape))
    if frame.saturation is None:
        previous, saturation = saturation, correct_for_smoothing(data, saturation, model.fwhm)
        if saturation < previous:
            mask_saturation(data, saturation)
    ratios = measure_min_ratios(data, model, supplied_psf)
    mask_cosmic_rays(data, ratios)
    model = classify_sources(data, finder.build_catalog(model))

    if data.sigma is not None and includes_source_noise(data, data.sigma, model.sources):
        data = replace(data, gain=math.inf)
    elif frame.gain is None:
        data = replace(data, gain=refine_gain(data, model, float(ratios[:2].min())))
    return _build_image(data, model, saturation, supplied_psf)


def revise_image(image: Image, evidence: Array) -> Image:
    """Return `image` with its star model refitted, and with the artifacts that this reveals masked.

    `evidence` is the likelihood ratio of artifact to sky for each of `image.sources`.
    """
    model = classify_sources(image, image.sources, evidence)
    has_changed = differ_in_width(model.fwhm, image.fwhm)
    ratios = measure_min_ratios(image, model, image.supplied_psf)
    is_artifact = model.select_artifacts(evidence, compute_min_fwhm(ratios))
    data: PixelData = image
    if has_changed or is_artifact.any():
        data = PixelData(**{f.name: getattr(image, f.name) for f in fields(PixelData)})
        data = replace(data, pixels=image.pixels.copy(), mask=image.mask.copy())
        mask_artifacts(data, model.sources[is_artifact])
        model = replace(model, sources=model.sources[~is_artifact])
    if has_changed:
        mask_cosmic_rays(data, ratios)
        catalog = SourceFinder(data, find_peaks(data)).build_catalog(model)
        rows, previous_rows = match_mutual_nearest(
            catalog.points, image.sources.points, model.fwhm / 2
        )
        # Sources that were not listed must not replace the locus that the counterpart has shown.
        catalog_evidence = np.where(
            catalog.fwhm < model.fwhm / _SIGNIFICANT_CHANGE, UNMATCHED_EVIDENCE, 1.0
        )
        catalog_evidence[rows] = evidence[previous_rows]
        # After most artifacts are masked, the remainder would look like the only point sources.
        is_kept = (catalog.fwhm > model.fwhm / 2) | (catalog_evidence < 1)
        is_kept |= is_artifact.sum() < _MIN_ARTIFACT_COUNT
        model = classify_sources(data, catalog[is_kept], catalog_evidence[is_kept])
    return _build_image(data, model, image.saturation, image.supplied_psf)


def differ_in_width(first: float, second: float) -> bool:
    """Return whether sources measured for one FWHM must be measured again for the other."""
    return abs(math.log(first / second)) > math.log(_SIGNIFICANT_CHANGE)


def _build_image(
    data: PixelData, model: StarModel, saturation: float, supplied_psf: Array | None
) -> Image:
    fwhm, probability = model.fwhm, model.probability
    if supplied_psf is not None:
        fwhm, probability = measure_fwhm(supplied_psf), 1.0
        _check_psf_width(data.meta.name, fwhm, model)
    return Image(
        **{field.name: getattr(data, field.name) for field in fields(PixelData)},
        saturation=saturation,
        sources=model.sources,
        fwhm=fwhm,
        fwhm_probability=probability,
        psf_estimator=psf_of,
        supplied_psf=supplied_psf,
    )


def _check_psf_width(name: str, fwhm: float, model: StarModel) -> None:
    stars: Sources = model.stars
    if len(stars) >= 3 and fwhm > _MAX_PSF_WIDTH_RATIO * model.fwhm:
        raise InputError(
            f"{name}: the supplied PSF has a FWHM of {fwhm:.1f} px, but its stars have "
            f"{model.fwhm:.1f} px; supply the PSF of this frame, sampled on its pixels"
        )


def _calibrate_pixels(frame: Frame, overwrite: bool) -> PixelData:
    """Return a working copy of `frame` with its mask, sky, noise and an initial gain."""
    name, shape = frame.meta.name, frame.pixels.shape
    if min(shape) < MIN_SIZE:
        raise InputError(
            f"{name}: {shape[1]} × {shape[0]} pixels; at least {MIN_SIZE} per axis are needed"
        )
    pixels = frame.pixels if overwrite else np.empty(shape, np.float32)
    mask = np.zeros(shape, np.uint8) if frame.mask is None else frame.mask.copy()

    def copy_tile(tile: Tile) -> None:
        values = pixels[tile.core]
        if not overwrite:
            values[:] = frame.pixels[tile.core]
        is_valid = np.abs(values) < MAX_VALUE
        if frame.sigma is not None:
            is_valid &= (frame.sigma[tile.core] > 0) & (frame.sigma[tile.core] < MAX_VALUE)
        if not is_valid.all():
            mask[tile.core][~is_valid] |= bits.NO_DATA
            values[~(np.abs(values) < MAX_VALUE)] = np.nan

    map_tiles(copy_tile, shape, step=(64, 4096))
    mask_padding(pixels, mask)
    mask_overscan(pixels, mask)
    equalize_color_channels(pixels, mask, frame.meta.has_color_filters)
    sky, noise = measure_background(pixels, mask)
    if noise.median > 0 and remove_readout_offsets(pixels, mask, sky, noise.median):
        sky, noise = measure_background(pixels, mask)
    if not noise.median > 0:
        cause = (
            "every pixel is masked or missing" if mask.all() else "it is constant, or has no noise"
        )
        raise DataError(f"{name}: nothing to measure: {cause}; check the file and its mask")
    data = PixelData(pixels=pixels, mask=mask, sky=sky, noise=noise, meta=frame.meta)
    _check_sky_is_not_clipped(data)
    gain = frame.gain or choose_initial_gain(data)
    return replace(data, gain=gain, sigma=_scale_sigma(data, frame.sigma))


def _check_sky_is_not_clipped(data: PixelData) -> None:
    """Reject a sky whose lower half was set to one value. Unlike photon counts, the values just
    above that one are then continuous."""
    grid = CellGrid.build(data.shape, math.inf, 64)
    sample = grid.sample(data.pixels)[grid.sample(data.mask) == 0]
    values, counts = np.unique(sample, return_counts=True)
    fraction = counts[0] / counts.sum() if len(counts) else 0
    if (
        fraction > _CLIPPED_FRACTION
        and len(values) > 3
        and values[3] - values[0] < data.noise.median
        and values[1] - values[0] < _MAX_GAP_RATIO * (values[3] - values[1])
        and not _has_poisson_variance(sample)
    ):
        raise DataError(
            f"{data.meta.name}: {fraction:.0%} of the pixels equal the minimum, so the sky is "
            "clipped and not linear; keep negative values when subtracting the sky"
        )


def _has_poisson_variance(sample: Array) -> bool:
    """Return whether `sample` can be photon counts, whose variance resampling has reduced."""
    sky = sample[sample <= np.quantile(sample, _SKY_QUANTILE)]
    lower, upper = np.multiply(_POISSON_RATIOS, sky.mean())
    return bool(sample.min() == 0 and lower < sky.var() < upper)


def _scale_sigma(data: PixelData, sigma: Array | None) -> Array | None:
    """Return `sigma` scaled to the measured noise, since weights are often only relative."""
    if sigma is None:
        return None
    grid = CellGrid.build(data.shape, 4 * SKY_CELL, 32)
    noise = grid.evaluate(data.noise)
    is_sky = grid.sample(data.pixels) < grid.evaluate(data.sky) + 2 * noise
    is_sky &= grid.sample(data.mask) == 0
    sigma = sigma * np.float32(compute_median(noise / np.where(is_sky, grid.sample(sigma), np.nan)))
    sigma[~((sigma > 0) & (sigma < MAX_VALUE))] = data.noise.median
    return sigma
