"""Metrics of a difference image against its truth table, for `make quality` and the tests."""

from dataclasses import dataclass

import cv2
import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.table import Table
from dia_tools.detect import detect
from dia_tools.io.frames import read_frame
from dia_tools.io.tables import read_table
from dia_tools.score.matching import match_truth
from dia_tools.simulate import Config

PAIR_NAMES = ("base", "sharp", "crowded", "undersampled", "varying", "toros_injected")
# Simulated counterparts of those pairs, with rotation, shift, distortion and cosmic rays.
_SIMULATED_VARIANTS = (
    {"rotation": 12},
    {"rotation": 171, "ref_seeing": 2.6, "new_seeing": 1.8, "wcs": "absent"},
    {"rotation": -3, "stars": 6000, "brightest_star": 11},
    {"rotation": 90, "plate_scale": 1.2, "star_density": 9000},
    {"rotation": 35, "new_psf_variation": 0.3, "wcs": "wrong"},
    {"rotation": 1, "flip": True, "ref_seeing": 2.3, "ref_correlation": 0.3, "vignetting": 0.2},
)
NEAR_SATURATION, NEAR_EDGE = 10, 15  # pixels


@dataclass(frozen=True)
class DifferenceMetrics:
    artifacts: int  # of both signs, away from saturation and edges
    artifacts_anywhere: int
    detected_count: int  # of the expected injections
    expected_count: int  # unsaturated injections of ideal S/N ≥ 7 that lie on both frames
    bias: float  # median flux / truth - 1, at ideal S/N > 30
    pulls: np.ndarray  # (flux - truth) / flux_err at S/N 8 to 100, bias removed
    unmasked_fraction: float  # fraction of the overlap without a mask bit


def read_test_pair(data, name):
    directory = data / "pairs" / name
    ref, new = (read_frame(str(directory / f"{frame}.fits")) for frame in ("ref", "new"))
    return ref, new, read_table(str(directory / "truth.csv"))


def make_test_configs(seed):
    options = {"transients": 100, "cosmic_rays": 60, "distortion": 3, "shift_x": 21.4}
    return [
        Config(seed=seed + n, **options, **variant) for n, variant in enumerate(_SIMULATED_VARIANTS)
    ]


def evaluate_difference(difference, truth: Table) -> DifferenceMetrics:
    candidates = detect(difference)
    match = match_truth(candidates, truth)
    saturation_distance = _compute_distance_map(
        difference.mask & (bits.SATURATED | bits.BLEED), edge=0
    )
    edge_distance = _compute_distance_map(difference.mask & bits.NO_DATA, edge=1)
    is_counted = (_sample_plane(saturation_distance, candidates) > NEAR_SATURATION) & (
        _sample_plane(edge_distance, candidates) > NEAR_EDGE
    )
    snr = truth["snr_ideal"]
    is_detectable = (
        (snr >= 7) & (truth["saturated"] == 0) & (_sample_plane(edge_distance, truth) > 0)
    )
    matched_rows = np.flatnonzero(match >= 0)
    matched_rows = matched_rows[is_detectable[match[matched_rows]]]
    flux, error, expected = (
        candidates["flux"][matched_rows],
        candidates["flux_err"][matched_rows],
        truth.take(match[matched_rows]),
    )
    scale = np.median((flux / expected["flux"])[expected["snr_ideal"] > 30])
    is_moderate_snr = (expected["snr_ideal"] > 8) & (expected["snr_ideal"] < 100)
    return DifferenceMetrics(
        int(np.sum((match < 0) & is_counted)),
        int(np.sum(match < 0)),
        len(matched_rows),
        int(is_detectable.sum()),
        scale - 1,
        ((flux / scale - expected["flux"]) / error)[is_moderate_snr],
        float(np.mean(difference.mask[edge_distance > 0] == 0)),
    )


def measure_registration_error(simulation, transform):
    """Return the RMS error of `transform` over the overlap, in pixels of the new frame."""
    y, x = np.mgrid[0 : transform.shape[0] : 16, 0 : transform.shape[1] : 16].reshape(2, -1) * 1.0
    points, expected = np.column_stack([x, y]), np.column_stack(simulation.new_to_ref(x, y))
    is_overlap = np.all((expected > 0) & (expected < simulation.ref.pixels.shape[::-1]), axis=1)
    squares = np.sum((transform(points) - expected) ** 2, axis=1) / transform.compute_area(points)
    return float(np.sqrt(squares[is_overlap].mean()))


def _compute_distance_map(flags, edge):
    is_unflagged = np.pad(flags == 0, 1, constant_values=not edge).view(np.uint8)
    return cv2.distanceTransform(is_unflagged, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)[1:-1, 1:-1]


def _sample_plane(plane, table):
    rows, columns = (
        np.rint(table[axis]).astype(int).clip(0, length - 1)
        for axis, length in zip("yx", plane.shape, strict=True)
    )
    return plane[rows, columns]
