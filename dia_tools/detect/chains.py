"""Measurement of periodic chains of point sources, such as the glints of a tumbling satellite."""

import math

import cv2
import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.detect.cutouts import Cutouts, flatten_stamps
from dia_tools.numerics.stamps import cut_stamps, make_radii

_MIN_PERIOD, _MAX_PERIOD = 2, 12  # FWHM
_MAX_RADIUS = 48  # pixels; bounds the cost in wide seeing


def measure_chains(cutouts: Cutouts) -> dict[str, Array]:
    """Return chain_score = max over offsets v of min(s(p + v), s(p - v)), s the signed score.

    It is high only if the candidate at p is midway between two sources of its own sign.
    """
    radius = min(math.ceil(_MAX_PERIOD * cutouts.fwhm), _MAX_RADIUS)
    score = cut_stamps(cutouts.difference.score, cutouts.x, cutouts.y, radius)
    score *= cutouts.sign[:, None, None].astype(score.dtype)
    # Stamps are centered on the nearest pixel, so mirrored peaks can be one pixel apart.
    dilated = cv2.dilate(score.reshape(-1, score.shape[-1]), np.ones((3, 3), np.uint8))
    pair_score = np.fmin(dilated.reshape(score.shape), score[:, ::-1, ::-1])
    is_resolved = make_radii(radius) >= min(_MIN_PERIOD * cutouts.fwhm, radius)
    return {"chain_score": np.fmax.reduce(flatten_stamps(pair_score * is_resolved), 1, float)}
