"""Overscan sections and color cubes."""

import numpy as np
import pytest
from astropy.io import fits
from harness.fixtures import get_columns, parse_rows

from dia_tools.core import mask as bits
from dia_tools.core.errors import DiaWarning, InputError
from dia_tools.io.frames import read_frame

ALL = np.s_[:, :]
# cards; the illuminated pixels of a 100 × 80 frame; the expected data pixels
SECTIONS = [
    ({"DATASEC": "[1:90,1:80]"}, np.s_[:, :90], np.s_[:, :90]),
    ({"TRIMSEC": "[  5: 100,   3:  78]"}, ALL, np.s_[2:78, 4:]),
    ({"DATASEC": "[90:1,*]", "TRIMSEC": "[3:95,1:80]"}, np.s_[:, :90], np.s_[:, 2:90]),
    ({"DATASEC": "[1:90,1:80]", "BIASSEC": "[93:120,1:80]"}, np.s_[:, :90], np.s_[:, :90]),
    ({"DATASEC": "[1:50,1:80]"}, np.s_[:, :50], np.s_[:, :50]),
    ({"BIASSEC": "[1:10,1:80]"}, np.s_[:, 10:], np.s_[:, 10:]),
    ({"BIASSEC": "[1:10,1:80]"}, ALL, ALL),  # trimmed
    ({"TRIMSEC": "[17:116,1:80]", "BIASSEC": "[4:13,1:80]"}, ALL, ALL),  # trimmed
    ({"DATASEC": "[1:50,1:80]"}, ALL, ALL),  # one of two amplifiers
    ({"DATASEC": "[0:0,0:0]", "TRIMSEC": "UNKNOWN", "BIASSEC": 3}, ALL, ALL),
]


@pytest.mark.parametrize(("cards", "sky_box", "data_box"), SECTIONS, ids=str)
def test_read_frame_masks_pixels_outside_data_section(tmp_path, cards, sky_box, data_box):
    pixels = np.random.default_rng(0).normal(1000, 10, (80, 100))
    pixels[sky_box] += 100
    fits.writeto(tmp_path / "a.fits", pixels, fits.Header(cards))
    expected = np.full(pixels.shape, bits.NO_DATA)
    expected[data_box] = 0
    mask = read_frame(str(tmp_path / "a.fits")).mask
    np.testing.assert_array_equal(0 if mask is None else mask, expected)


def assert_positions_unchanged(runner, name):
    expected = get_columns(parse_rows((runner / "candidates.csv").read_bytes()), "x", "y")
    actual = get_columns(runner.detect_candidates(f"ref.fits {name}"), "x", "y")
    assert len(actual) == len(expected)
    assert np.hypot(*(actual[:, None] - expected).T).min(axis=1).max() < 0.2


def test_declared_overscan_gives_no_candidates_and_preserves_coordinates(runner):
    pixels, header = runner.read_frame()
    pixels[:, :3] = np.random.default_rng(0).normal(3000, 300, (128, 3))
    header["DATASEC"] = "[4:128,1:128]"
    fits.writeto(runner / "a.fits", pixels, header)
    assert_positions_unchanged(runner, "a.fits")


def test_color_cube_gives_candidates_of_its_mean(runner):
    pixels, header = runner.read_frame()
    fits.writeto(runner / "a.fits", np.multiply.outer([0.7, 1.4, 0.9], pixels), header)
    assert_positions_unchanged(runner, "a.fits")
    with pytest.warns(DiaWarning, match="red, green and blue"):
        np.testing.assert_allclose(read_frame(str(runner / "a.fits")).pixels, pixels, 1e-6)


def test_color_cube_is_saturated_where_one_plane_is(tmp_path):
    planes = np.random.default_rng(0).normal(1000, 10, (3, 30, 40))
    planes[1, 5:7, 8:10] = 4095
    fits.writeto(tmp_path / "a.fits", planes, fits.Header({"CTYPE3": "RGB", "GAIN": 2}))
    frame = read_frame(str(tmp_path / "a.fits"))
    np.testing.assert_array_equal(frame.mask, (planes[1] == 4095) * bits.SATURATED)
    assert frame.meta.gain == 6
    fits.writeto(tmp_path / "b.fits", planes, fits.Header({"CTYPE3": "WAVE"}))
    with pytest.raises(InputError, match="40 × 30 × 3 cube"):
        read_frame(str(tmp_path / "b.fits"))
