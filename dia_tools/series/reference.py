"""The reference of a series, with the positions that calibrate every epoch against it."""

from dataclasses import dataclass

import cv2
import numpy as np

from dia_tools.align.source_list import is_on_frame
from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.image import Image
from dia_tools.core.wcs import compute_unit_vectors
from dia_tools.group.positions import ARCSEC_PER_RADIAN
from dia_tools.numerics.neighbors import find_close_pairs, match_mutual_nearest
from dia_tools.numerics.robust import compute_median
from dia_tools.numerics.stamps import FWHM_PER_SIGMA, cut_stamps
from dia_tools.photometry.curves import MAX_REFERENCE_FRACTION
from dia_tools.photometry.standards import measure_star_fluxes, predict_blending

# Subtraction errors depend on the static signal, so they are calibrated in classes of its S/N.
CLASS_EDGES = 4, 25, 150
_MIN_STAR_SNR = 10
_MAX_STAR_WIDTH = 1.25  # of the FWHM
_SCALE_STAR_COUNT, _CONTROL_STAR_COUNT, _RANDOM_CONTROL_COUNT = 150, 300, 700
BLEND_ERROR = 0.3  # fraction of the predicted blending
_SOURCE_RADIUS = 2  # FWHM; the variance of anything larger is treated like that of the sky
_NEIGHBOR_RADIUS = 8  # FWHM; covers the blending in any usable seeing


@dataclass(frozen=True)
class Reference:
    """A prepared reference. Positions are (n, 2) arrays on its grid."""

    image: Image
    sources: Array  # every source that is not an artifact, brightest first
    source_flux: Array
    stars: Array  # indices into `sources`
    scale_stars: Array  # the indices of those that measure an epoch's flux scale
    scale_neighbors: Array  # the indices of the sources that can blend with these
    controls: Array  # stars and random positions, which measure an epoch's errors
    classes: Array  # the index of each pixel's class of static S/N
    sky_variance: Array  # relative to its median; high where few frames of a stack overlap
    source_variance: Array  # of a PSF flux, from compact sources, in units of the median σ²

    @staticmethod
    def from_image(image: Image) -> Reference:
        """Return `image` with its stars, its control positions and its static signal."""
        catalog = image.sources[image.sources.artifact_probability < 0.5]
        sources = catalog.points
        flux, error, flags = measure_star_fluxes(image, *sources.T)
        blend = predict_blending(image, sources, sources, flux.clip(0))
        flux = flux - blend
        is_single = catalog.star_probability > 0.5
        # Unlike a galaxy, a blend of stars is as narrow as a star along one axis.
        stars = np.flatnonzero(is_single | (catalog.minor_fwhm < _MAX_STAR_WIDTH * image.fwhm))
        usable = np.flatnonzero(is_single & (flags == 0) & (flux > _MIN_STAR_SNR * error))
        relative_error = np.hypot(error, BLEND_ERROR * blend)[usable] / flux[usable]
        scale_stars = usable[np.argsort(relative_error, kind="stable")[:_SCALE_STAR_COUNT]]
        radius = _NEIGHBOR_RADIUS * image.fwhm
        neighbors = np.unique(find_close_pairs(sources[scale_stars], sources, radius)[1])
        # The ranks are denser among the bright stars, which are rare but form a class.
        ranks = (np.linspace(0, 1, _CONTROL_STAR_COUNT, endpoint=False) ** 2 * len(stars)).astype(
            int
        )
        random = np.random.default_rng(0).uniform(0, 1, (_RANDOM_CONTROL_COUNT, 2))
        random *= np.subtract(image.shape[::-1], 1)
        controls = np.vstack([sources[stars[np.unique(ranks) if len(stars) else []]], random])
        planes = _measure_static_signal(image)
        return Reference(image, sources, flux, stars, scale_stars, neighbors, controls, *planes)

    @property
    def pixel_scale(self) -> float:
        """Arcseconds per pixel at the center; NaN without a WCS."""
        center = np.divide(self.image.shape[::-1], 2)
        ra, dec = self.convert_to_sky(center + np.array([[0, 0], [1, 0], [0, 1]])).T
        steps = np.diff(compute_unit_vectors(ra, dec), axis=0) * ARCSEC_PER_RADIAN
        return float(np.linalg.norm(np.cross(*steps)) ** 0.5)

    def get_classes(self, points: Array) -> Array:
        """Return the class of static S/N at `points`; 0 is blank sky."""
        return _sample_plane(self.classes, points)

    def split_errors(
        self, errors: Array, points: Array | None, sky_error: float
    ) -> tuple[Array, Array]:
        """Return the parts of flux `errors` that are independent of and common to other epochs.

        They are at `points`, or at every pixel if that is None. `sky_error` is what the reference
        contributes to them on its median sky.
        """
        planes = self.sky_variance, self.source_variance
        sky, source = planes if points is None else (_sample_plane(p, points) for p in planes)
        unit = self.image.noise.median
        fraction = ((sky_error / unit) ** 2 * sky + source) / (errors / unit) ** 2
        fraction = np.minimum(fraction, MAX_REFERENCE_FRACTION)
        return errors * np.sqrt(1 - fraction), errors * np.sqrt(fraction)

    def measure_fluxes(self, points: Array) -> tuple[Array, Array]:
        """Return the PSF flux at `points` without that of neighboring sources, and its error.

        Both are NaN off the reference and on its saturated pixels.
        """
        values = np.full((2, len(points)), np.nan)
        is_inside = is_on_frame(points, self.image.shape)
        points, sources = points[is_inside], self.sources.copy()
        rows, counterparts = match_mutual_nearest(points, sources, self.image.fwhm / 2)
        sources[counterparts] = points[rows]  # a source at distance 0 is not a neighbor
        flux, error, flags = measure_star_fluxes(self.image, *points.T)
        blend = predict_blending(self.image, points, sources, self.source_flux.clip(0))
        is_valid = flags & (bits.NO_DATA | bits.SATURATED | bits.BLEED) == 0
        measured = flux - blend, np.hypot(error, BLEND_ERROR * blend)
        values[:, is_inside] = np.where(is_valid, measured, np.nan)
        return values[0], values[1]

    def convert_to_sky(self, points: Array) -> Array:
        """Return the (n, 2) ra, dec of `points`; NaN without a WCS."""
        wcs = self.image.meta.wcs
        return np.full_like(points, np.nan) if wcs is None else np.transpose(wcs.to_sky(*points.T))


def _sample_plane(plane: Array, points: Array) -> Array:
    x, y = np.nan_to_num(points).clip(-1, max(plane.shape)).T
    return cut_stamps(plane, x, y, 0).ravel()


def _measure_static_signal(image: Image) -> tuple[Array, Array, Array]:
    """Return the three planes of `Reference`, for a Gaussian PSF P.

    With the noise area A = 1 / ΣP², a flux is A Σ I P and its variance A² Σ V P².
    """
    sigma = image.fwhm / FWHM_PER_SIGMA
    area = 4 * np.pi * sigma**2
    signal, variance = image.cut_signal((slice(None), slice(None)), image.noise.median)
    variance = cv2.GaussianBlur(variance, (0, 0), sigma / 2**0.5)
    window = np.ones((2 * int(_SOURCE_RADIUS * image.fwhm) + 1,) * 2, np.uint8)
    sky = cv2.morphologyEx(variance, cv2.MORPH_OPEN, window)
    snr = cv2.GaussianBlur(signal, (0, 0), sigma) * np.sqrt(np.float32(area) / sky)
    classes = np.digitize(snr, CLASS_EDGES).astype(np.uint8)
    return classes, sky / compute_median(sky[::4, ::4]), (variance - sky) * np.float32(area)
