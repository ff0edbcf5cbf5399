"""The measurements of one frame of a series, which are independent of the other frames."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from dia_tools.align.register import register
from dia_tools.align.source_list import is_on_frame
from dia_tools.core.arrays import Array
from dia_tools.core.difference import Difference
from dia_tools.core.errors import DataError
from dia_tools.core.frame import Frame
from dia_tools.core.image import Image, Pair
from dia_tools.core.table import Table
from dia_tools.detect import detect
from dia_tools.learn.features import add_features
from dia_tools.learn.model import Model, classify
from dia_tools.photometry.curves import measure_reference_fraction
from dia_tools.photometry.reference import inherit_zero_point
from dia_tools.photometry.standards import measure_star_fluxes, predict_blending
from dia_tools.prepare import prepare
from dia_tools.report.page import rank_candidates
from dia_tools.report.stamps import render_stamps
from dia_tools.series.calibration import fit_flux_offset
from dia_tools.series.flux_maps import FluxMaps
from dia_tools.series.reference import BLEND_ERROR, Reference

_PIXELS_PER_STAMP, _MIN_STAMP_COUNT = 5000, 50  # the stamps stay smaller than the flux maps


@dataclass(frozen=True)
class Epoch:
    """The scalars of one frame. Those of a frame that failed are NaN where unknown."""

    image_id: str = ""
    mjd: float = math.nan
    filter: str = ""
    exposure: float = math.nan
    zero_point: float = math.nan  # of the frame's header
    zero_point_error: float = math.nan
    seeing_fwhm: float = math.nan  # FWHM in the frame's pixels
    fwhm: float = math.nan  # of the difference, in the reference's pixels
    flux_ratio: float = math.nan  # frame units per reference unit, from the subtraction
    sky_error: float = math.nan  # median flux error on blank sky, in the reference's units
    ref_error: float = math.nan  # the part of `sky_error` that comes from the reference
    covered_fraction: float = math.nan
    footprint: str = ""
    n_candidates: float = math.nan
    frame_warning: str = ""
    failure_cause: str = ""

    @staticmethod
    def from_frame(frame: Frame | Image) -> Epoch:
        """Return the values of the header of `frame`."""
        meta = frame.meta
        numbers = meta.mjd, meta.exposure, meta.zero_point, meta.zero_point_error
        mjd, *others = np.array(numbers, float).tolist()
        # Times that the tables cannot tell apart are equal, so they give no rate or period.
        return Epoch(meta.image_id, round(mjd, 6), meta.filter, *others)


@dataclass(frozen=True)
class Measurements:
    """The arrays of one frame."""

    candidates: Table  # classified, with ref_x and ref_y
    stamps: dict[int, list[str]]  # by row of `candidates`, for the best of them
    maps: FluxMaps
    controls: Array  # (3, controls): flux, and the independent and the reference's error
    star_ratios: Array  # (3, scale stars): ln flux / predicted, its error, ln `Difference.ratio`


def measure_frame(
    reference: Reference,
    frame: Frame | Image,
    subtract: Callable[[Pair], Difference],
    threshold: float,
    model: Model,
) -> tuple[Epoch, Measurements, Difference]:
    """Align, subtract, detect and classify `frame`, as the pipe does. May raise DataError."""
    pixel_hash = frame.meta.image_id.rpartition("-")[2]
    if pixel_hash and reference.image.meta.image_id.endswith(pixel_hash):
        raise DataError(f"{frame.meta.name}: is the reference")
    pair = register(prepare(frame), reference.image)
    assert pair.transform is not None
    difference = inherit_zero_point(subtract(pair), pair.ref.meta)
    candidates = classify(add_features(detect(difference, threshold)), model)
    x, y = candidates["x"], candidates["y"]
    ref_x, ref_y = pair.transform(np.column_stack([x, y])).T
    stamp_count = max(frame.pixels.size // _PIXELS_PER_STAMP, _MIN_STAMP_COUNT)
    rows = rank_candidates(candidates)[:stamp_count]
    stamps = render_stamps(difference, x[rows], y[rows])

    maps, quality = FluxMaps.from_difference(difference, pair.transform), difference.quality
    height, width = pair.new.shape
    corners = np.array([[0, 0], [width, 0], [width, height], [0, height]]) - 0.5
    corners = pair.transform(corners)
    pixel_area = cv2.contourArea(corners.astype(np.float32)) / (height * width)
    controls = maps.measure_fluxes(reference.controls)
    sky_error = quality.flux_limit / 5 / quality.flux_ratio
    ref_error = sky_error * math.sqrt(measure_reference_fraction(difference))
    epoch: dict[str, Any] = vars(Epoch.from_frame(frame)) | {
        "seeing_fwhm": quality.new_fwhm,
        "fwhm": quality.fwhm * math.sqrt(pixel_area),
        "flux_ratio": quality.flux_ratio,
        "sky_error": sky_error,
        "ref_error": ref_error,
        "covered_fraction": _measure_coverage(corners, reference.image),
        "footprint": " ".join(f"{value:.1f}" for value in corners.ravel() + 1),
        "n_candidates": len(candidates),
    }
    errors = reference.split_errors(controls.error, reference.controls, ref_error)
    measurements = Measurements(
        candidates.with_columns({"ref_x": ref_x, "ref_y": ref_y}),
        dict(zip(rows.tolist(), stamps, strict=True)),
        maps,
        np.array([controls.flux, *errors]),
        _measure_star_ratios(reference, pair, difference),
    )
    return Epoch(**epoch), measurements, difference


def _measure_coverage(corners: Array, image: Image) -> float:
    """Return the fraction of `image` inside the quadrilateral `corners`."""
    height, width = image.shape
    frame = np.array([[0, 0], [width, 0], [width, height], [0, height]], np.float32) - 0.5
    return cv2.intersectConvexConvex(frame, corners.astype(np.float32))[0] / (height * width)


def _measure_star_ratios(reference: Reference, pair: Pair, difference: Difference) -> Array:
    """Return `Measurements.star_ratios`; NaN for stars that are masked or off the frame.

    A new source is measured with the new frame's PSF model, whose normalization depends on the
    seeing. The stars, measured with the same model, reveal that factor.
    """
    assert pair.transform is not None
    ratios = np.full((3, len(reference.scale_stars)), np.nan)
    neighbors = pair.transform.invert_points(reference.sources[reference.scale_neighbors])
    points = neighbors[np.searchsorted(reference.scale_neighbors, reference.scale_stars)]
    is_inside = is_on_frame(points, pair.new.shape)
    points = points[is_inside]
    flux, error, flags = measure_star_fluxes(pair.new, *points.T)
    local_ratio = difference.ratio.at(*points.T)
    scale = difference.quality.flux_ratio * local_ratio
    neighbor_flux = reference.source_flux[reference.scale_neighbors].clip(0)
    blend = predict_blending(pair.new, points, neighbors, neighbor_flux)
    flux = np.where(flags == 0, flux / scale - blend, np.nan)
    error = np.hypot(error / scale, BLEND_ERROR * blend)
    expected = reference.source_flux[reference.scale_stars[is_inside]]
    flux -= fit_flux_offset(flux, error, expected)
    flux = np.where(flux > 0, flux, np.nan)
    ratios[:, is_inside] = np.log(flux / expected), error / expected, np.log(local_ratio)
    return ratios
