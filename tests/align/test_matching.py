from dataclasses import replace

import numpy as np
import pytest
from fields import draw_stars, expose_frame, make_plain_pair, render_gaussians

from benchmarks.pairs import measure_registration_error
from dia_tools.align import align
from dia_tools.core.errors import DataError
from dia_tools.core.frame import Metadata
from dia_tools.simulate import Config, simulate_pair

FIELD = {
    "seed": 11,
    "size": 512,
    "stars": 100,
    "faintest_star": 18.5,
    "brightest_star": 13,
    "galaxies": 0,
    "transients": 0,
    "wcs": "absent",
}
GEOMETRIES = {
    "rotated": {"rotation": 137},
    "mirrored": {"flip": True, "rotation": 30},
    "wrong WCS": {"rotation": 75, "wcs": "wrong", "wcs_error": 400},
    "distorted": {"distortion": 12},
    "quarter overlap": {"shift_x": 250, "shift_y": 250, "rotation": 9, "stars": 400},
    "finer": {"scale": 0.25, "ref_size": 1024, "stars": 400, "rotation": 20, "ref_seeing": 0.8},
    "coarser": {"scale": 4, "ref_size": 256, "rotation": 50, "ref_seeing": 7, "ref_exposure": 8},
    "hot pixels": {"hot_pixels": 600, "cosmic_rays": 60},
}


@pytest.mark.filterwarnings("ignore:.*its WCS is")
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_align_any_geometry_registers_within_0_03_pixels(geometry):
    simulation = simulate_pair(Config(**FIELD | GEOMETRIES[geometry]))
    error = measure_registration_error(simulation, align(simulation.ref, simulation.new).transform)
    assert error < 0.03 * max(1, simulation.config.scale)


def test_align_initial_transform_valid_in_one_corner_registers_whole_frame():
    stars = {"seed": 22, "size": 560, "stars": 700, "faintest_star": 17}
    geometry = {"shift_x": -6.5, "shift_y": -8.4, "rotation": 1.2}
    simulation = simulate_pair(Config(**FIELD | stars | geometry, ref_seeing=4.2, new_seeing=5.2))
    transform = align(simulation.ref, simulation.new).transform
    assert measure_registration_error(simulation, transform) < 0.1


def test_align_triangle_match_is_reproducible_and_independent_of_flux_unit():
    simulation = simulate_pair(Config(**FIELD | GEOMETRIES["rotated"]))
    first, second = (align(simulation.ref, simulation.new) for _ in range(2))
    assert first.registration.origin == "triangles"
    np.testing.assert_array_equal(first.ref.pixels, second.ref.pixels)
    scaled = replace(simulation.new, pixels=simulation.new.pixels / 2**12, meta=Metadata())
    assert measure_registration_error(simulation, align(simulation.ref, scaled).transform) < 0.03


@pytest.mark.parametrize("count", [5, 2500])
def test_align_unrelated_fields_raises_data_error(count):
    frames = [
        expose_frame(render_gaussians((300, 300), *draw_stars(seed, count, 300), 3), seed)
        for seed in (1, 2)
    ]
    with pytest.raises(DataError, match="no trustworthy match"):
        align(*frames)


def test_align_satellite_trails_do_not_determine_transform():
    frames, x = make_plain_pair(320, 40), np.arange(0.0, 320, 0.5)
    for frame, slope in zip(frames, (0.3, -0.7), strict=True):
        y = 160 + slope * (x - 160)
        frame.pixels[:] += render_gaussians((320, 320), x, y, np.full(len(x), 700.0), 3)
    assert align(*frames).registration.model == "identity"
