import dataclasses

import numpy as np
import pytest
from detect.synthetic import compute_flux_error, make_difference, render_star

from dia_tools.detect.routes import PAPER_ROUTES

SHAPE = (500, 520)
SOURCES = [(100.2, 80.4, 1), (259.6, 200.0, -1), (260.0, 249.5, 1), (300.0, 490.0, -1)]


@pytest.fixture(scope="module")
def difference():
    error = compute_flux_error(3)
    return make_difference(
        sum(render_star(SHAPE, x, y, sign * 15 * error, 3) for x, y, sign in SOURCES)
    )


def assert_finds_sources(detections):
    x, y, sign = detections
    order = np.argsort(y)
    np.testing.assert_allclose(np.stack([x, y, sign], axis=1)[order], SOURCES, atol=0.8)


@pytest.mark.parametrize("route", PAPER_ROUTES)
def test_route_detects_sources_on_tile_boundaries_once(difference, route):
    assert_finds_sources(PAPER_ROUTES[route](difference, 6.0))


@pytest.mark.parametrize("route", PAPER_ROUTES)
def test_route_threshold_is_in_sigma(difference, route):
    assert len(PAPER_ROUTES[route](difference, 11.0)[0]) == len(SOURCES)
    assert len(PAPER_ROUTES[route](difference, 19.0)[0]) == 0


def test_pixel_route_is_invariant_to_score_offset_and_scale(difference):
    rescaled = dataclasses.replace(difference, score=difference.score * 4 + 9)
    assert_finds_sources(PAPER_ROUTES["pixels"](rescaled, 6.0))


def test_sep_route_crowded_frame_does_not_overflow():
    pixels = 1e3 * np.random.default_rng(0).random((560, 560)) ** 8 + 50
    difference = dataclasses.replace(make_difference(pixels), score=pixels)
    assert len(PAPER_ROUTES["sep"](difference, 5.0)[0]) > 0
