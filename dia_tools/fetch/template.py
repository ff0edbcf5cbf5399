"""Templates from hips2fits: linear in flux, with a WCS and a measured zero point."""

import io
import math
import warnings
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
from astropy.io import fits
from astropy.wcs import WCS
from astroquery.hips2fits import conf, hips2fitsClass

from dia_tools.core.arrays import Array, Shape
from dia_tools.core.errors import DataError, DiaWarning, UsageError
from dia_tools.core.frame import Frame, Metadata
from dia_tools.core.ids import compute_image_id
from dia_tools.core.wcs import TanWcs
from dia_tools.fetch.catalogs import Query, fetch_stars, select_star_catalog
from dia_tools.fetch.client import Client, ReplyError
from dia_tools.fetch.field import Field
from dia_tools.fetch.surveys import IMAGE_SURVEYS
from dia_tools.photometry.colors import select_colors
from dia_tools.photometry.standards import calibrate
from dia_tools.photometry.zero_point import Calibration

_MAX_REQUEST_SCALE = 1.0  # arcseconds; coarser pixels average the asinh values, which loses flux
_TILE_SIZE = 2000  # pixels; one request stays well within the service's timeout
_MAX_REQUEST_PIXELS = 200_000_000  # 800 MB
_ANTIALIAS_SIGMA = 0.8  # binned pixels; gives a FWHM above two pixels, which can be resampled
_MIN_COVERAGE, _COMPLETE_COVERAGE = 0.1, 0.95
_MAX_SLOPE_ERROR = 0.05
_PS1_MIN_DEC = -30


def select_image_survey(field: Field) -> str:
    """Return Pan-STARRS if it covers `field`, else SkyMapper."""
    return "ps1" if field.dec - field.height / 2 > _PS1_MIN_DEC else "skymapper"


def fetch_template(
    query: Query, survey_name: str, band: str, is_asinh: bool | None = None
) -> tuple[Frame, Calibration]:
    """Return a north-up image of the field at the frame's pixel scale, and its calibration.

    HiPS images have no documented zero point, so it is fitted on catalog stars. The slope of that
    fit verifies `is_asinh`, whose default is the survey's known scaling.
    """
    survey, field = IMAGE_SURVEYS[survey_name], query.field
    if band not in set(survey.bands):
        raise UsageError(
            f"{survey_name} has no band '{band}'; give --band as one of {', '.join(survey.bands)}"
        )
    name = f"{survey.identifier}/{band}"
    binning = math.ceil(round(field.pixel_scale / _MAX_REQUEST_SCALE, 3))
    shape = tuple(
        math.ceil(3600 * size / field.pixel_scale) for size in (field.height, field.width)
    )
    request_shape = shape[0] * binning, shape[1] * binning
    if math.prod(request_shape) > _MAX_REQUEST_PIXELS:
        raise DataError(
            f"{name}: the field needs {math.prod(request_shape):,} pixels, above the limit of "
            f"{_MAX_REQUEST_PIXELS:,}; split the frame or lower --margin"
        )
    request_wcs = _build_wcs(field, request_shape, field.pixel_scale / binning)
    if is_asinh is None:
        is_asinh = band in survey.asinh_bands
    pixels = _fetch_mosaic(query.client, name, request_wcs, request_shape, is_asinh)
    coverage = np.mean(np.isfinite(pixels) & (pixels != 0))
    if coverage < _COMPLETE_COVERAGE:
        message = (
            f"{name}: {1 - coverage:.0%} of the field is outside the survey ({survey.coverage})"
        )
        if coverage < _MIN_COVERAGE:
            raise DataError(f"{message}; try another --survey")
        warnings.warn(message, DiaWarning, stacklevel=1)
    if binning > 1:
        cv2.GaussianBlur(pixels, (0, 0), _ANTIALIAS_SIGMA * binning, dst=pixels)
        pixels = pixels.reshape(shape[0], binning, shape[1], binning).sum(axis=(1, 3))
    meta = Metadata(
        name=name,
        image_id=compute_image_id(f"{survey_name}-{band}", pixels),
        filter=band,
        wcs=_build_wcs(field, pixels.shape, field.pixel_scale),
        header=fits.Header({"SURVEY": name}),
    )
    # The survey's epoch is closer to that of the catalog than to that of the frame.
    stars = fetch_stars(replace(query, mjd=None), select_star_catalog(band))
    column = f"{band}mag"
    colors = select_colors(stars, column)
    frame, fit, _ = calibrate(Frame(pixels, meta), stars, stars[column], default_color=colors)
    if abs(fit.slope - 1) > _MAX_SLOPE_ERROR + 2 * fit.slope_error:
        raise DataError(
            f"{name}: not linear: catalog against measured magnitudes have slope {fit.slope:.2f}; "
            "try the other --scaling"
        )
    return frame, fit


def _build_wcs(field: Field, shape: Shape, pixel_scale: float) -> TanWcs:
    center = (shape[1] - 1) / 2, (shape[0] - 1) / 2
    return TanWcs(field.ra, field.dec, center, (-pixel_scale / 3600, 0, 0, pixel_scale / 3600))


def _fetch_mosaic(client: Client, hips: str, wcs: TanWcs, shape: Shape, is_asinh: bool) -> Array:
    """Return the survey `hips` on the grid of `wcs` and `shape`, in linear units."""
    pixels = np.empty(shape, np.float32)
    for row in range(0, shape[0], _TILE_SIZE):
        for column in range(0, shape[1], _TILE_SIZE):
            tile = pixels[row : row + _TILE_SIZE, column : column + _TILE_SIZE]
            center = wcs.center[0] - column, wcs.center[1] - row
            tile_wcs = WCS(fits.Header(replace(wcs, center=center).to_cards()))
            tile_wcs.pixel_shape = tile.shape[::-1]
            payload = hips2fitsClass().query_with_wcs(hips, tile_wcs, get_query_payload=True)
            tile[:] = client.send_request(conf.server, payload, partial(_parse_tile, tile.shape))
            if is_asinh:
                with np.errstate(over="ignore"):
                    tile[:] = 2 * np.sinh(0.4 * np.log(10) * tile)
    return pixels


def _parse_tile(shape: Shape, content: bytes) -> Array:
    """Return the image of the FITS file `content`, which must have `shape`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            pixels = np.array(fits.getdata(io.BytesIO(content)), np.float32)
    except Exception as error:  # astropy raises many exception types for damaged files
        raise ReplyError(f"not a complete FITS image ({error}): {content[:100]!r}") from None
    if pixels.shape != shape:
        raise ReplyError(f"the image has shape {pixels.shape}; expected {shape}")
    return pixels
