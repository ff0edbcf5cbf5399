"""The point-source flux at every position of one epoch, in a form that is cheap to store.

An object can first appear in the last epoch and must still be measured in the first. The matched
filter's output is sufficient for that at any position, and it compresses to under a byte per pixel
once it is quantized below its noise.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from dia_tools.align.source_list import is_on_frame
from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array, Shape
from dia_tools.core.difference import Difference
from dia_tools.core.mesh import Mesh, count_cells
from dia_tools.core.threads import split_batches
from dia_tools.core.transform import Transform
from dia_tools.detect.photometry import Photometry
from dia_tools.numerics.robust import compute_quantile
from dia_tools.numerics.stamps import cut_stamps, make_radii, shift_stamps

_SCORE_STEP = 1 / 8  # σ; rounding adds 0.13% to the variance
_LOG_ERROR_STEP = 0.02
_MAX_SCORE = 1e7  # σ; keeps the steps and their differences in int32
_INTERPOLATION_RADIUS = 5  # of the Lanczos kernel of `shift_stamps`
_SKY_RING = 2 * np.exp(2j * np.pi * np.arange(8) / 8)  # FWHM; where the sky error is sampled
_EDGE_MARGIN = 1.5  # FWHM
_BATCH_SIZE = 4096
_WARP_CELL = 32  # pixels between the positions at which the transform is inverted


@dataclass(frozen=True)
class FluxMaps:
    """Planes on the epoch's own grid, which avoids resampling, and in the reference's units."""

    score: Array  # int32 steps of flux / error
    log_error: Array  # int16 steps of ln error
    mask: Array
    transform: Transform  # to the reference's pixels
    fwhm: float
    ratios: Array  # the values of `Difference.ratio`

    @staticmethod
    def from_difference(difference: Difference, transform: Transform) -> FluxMaps:
        """Return the maps of `difference`, divided by its mean flux ratio."""
        error = difference.flux_error / difference.quality.flux_ratio
        is_valid = np.isfinite(difference.score) & (error > 0) & (error < np.inf)
        exact = np.log(np.where(is_valid, error, 1)) / _LOG_ERROR_STEP
        log_error = np.rint(exact)
        # The score absorbs the rounding of the error, so their product is still the flux.
        score = np.where(is_valid, difference.score, 0).clip(-_MAX_SCORE, _MAX_SCORE)
        score *= np.exp((exact - log_error) * _LOG_ERROR_STEP) / _SCORE_STEP
        mask = difference.mask | ~is_valid * np.uint8(bits.NO_DATA)
        planes = np.rint(score).astype(np.int32), log_error.astype(np.int16), mask
        return FluxMaps(*planes, transform, difference.quality.fwhm, difference.ratio.values)

    def measure_fluxes(self, points: Array) -> Photometry:
        """Return the photometry at the (n, 2) `points` of the reference's grid.

        The flux is NaN near missing data, where the matched filter loses signal and the wings of
        the missing stars do not cancel.
        """
        values = np.full((4, len(points)), np.nan)
        values[3] = bits.NO_DATA
        local = self.transform.invert_points(np.nan_to_num(points))
        rows = np.flatnonzero(is_on_frame(local, self.mask.shape) & np.isfinite(points[:, 0]))
        for batch in split_batches(len(rows), _BATCH_SIZE):
            values[:, rows[batch]] = self._interpolate_planes(*local[rows[batch]].T)
        values[:3, values[3].astype(int) & bits.NO_DATA > 0] = np.nan
        return Photometry(*values)

    def evaluate_ratios(self, points: Array) -> Array:
        """Return the local factor with which the reference was subtracted at `points`."""
        local = self.transform.invert_points(np.nan_to_num(points)).clip(0, max(self.mask.shape))
        return Mesh(self.ratios, self.mask.shape).at(*local.T)

    def _interpolate_planes(self, x: Array, y: Array) -> tuple[Array, ...]:
        radius, flag_radius = _INTERPOLATION_RADIUS, int(_EDGE_MARGIN * self.fwhm + 0.5)
        errors = np.exp(cut_stamps(self.log_error, x, y, radius) * _LOG_ERROR_STEP)
        flux = cut_stamps(self.score, x, y, radius) * _SCORE_STEP * errors
        flux = shift_stamps(flux, np.rint(x) - x, np.rint(y) - y)[:, radius, radius]
        ring = (x + 1j * y)[:, None] + self.fwhm * _SKY_RING
        height, width = self.mask.shape
        ring_x, ring_y = ring.real.clip(0, width - 1), ring.imag.clip(0, height - 1)
        sky = compute_quantile(self.log_error[ring_y.astype(int), ring_x.astype(int)], 0.3)
        flags = cut_stamps(self.mask, x, y, flag_radius, bits.NO_DATA)
        radii = make_radii(flag_radius) / self.fwhm
        flags &= np.select([radii <= 1, radii <= _EDGE_MARGIN], [255, bits.NO_DATA]).astype(
            np.uint8
        )
        flags = np.bitwise_or.reduce(flags, axis=(1, 2))
        return flux, errors[:, radius, radius], np.exp(sky * _LOG_ERROR_STEP), flags

    def warp_planes(self, shape: Shape) -> tuple[Array, Array]:
        """Return the score and the error on the reference's grid of `shape`.

        The error is NaN where the epoch has no data or has masked pixels nearby.
        """
        cells = [max(count_cells(length, _WARP_CELL), 2) for length in shape]
        centers = np.stack(Mesh(np.empty(cells), shape).get_cell_centers(), axis=-1)
        local = self.transform.invert_points(centers.reshape(-1, 2)).T.reshape(2, *cells)
        # A mesh of positive values would be kept positive, so the mean is added afterwards.
        x, y = (Mesh(axis - axis.mean(), shape).over() + np.float32(axis.mean()) for axis in local)
        window = np.ones((2 * int(self.fwhm / 2) + 1,) * 2, np.uint8)
        error = np.exp(self.log_error * np.float32(_LOG_ERROR_STEP))
        error[cv2.dilate(self.mask, window) > 0] = np.nan
        error = cv2.remap(error, x, y, cv2.INTER_NEAREST, None, cv2.BORDER_CONSTANT, (np.nan,))
        score = self.score.astype(np.float32) * np.float32(_SCORE_STEP)
        return cv2.remap(score, x, y, cv2.INTER_CUBIC), error
