"""`Frame` validation, and the sky, noise and seeing that `prepare` measures."""

from dataclasses import replace

import numpy as np
import pytest
from fields import SKY
from prepare.star_frames import make_star_frame, render_stars

from dia_tools.core import mask as bits
from dia_tools.core.errors import DataError, InputError
from dia_tools.core.frame import Frame
from dia_tools.prepare import prepare


def test_prepare_star_field_measures_sky_noise_and_fwhm_without_modifying_frame():
    frame = make_star_frame()
    original_pixels = frame.pixels.copy()
    image = prepare(frame)
    # 36 cells of 144 samples give the sky to 0.5 counts; the stellar wings add less than 1.
    assert image.sky.median == pytest.approx(SKY, abs=3)
    assert image.noise.median == pytest.approx(30, rel=0.05)
    assert image.fwhm == pytest.approx(4.06, rel=0.02)
    assert not image.mask.any()
    np.testing.assert_array_equal(frame.pixels, original_pixels)


def test_prepare_undersampled_stars_measures_fwhm_without_masking_them():
    image = prepare(make_star_frame(1.4, 30, (5e4, 5e5)))
    pixel_fwhm = 2.35482 / np.sqrt(12)
    assert image.fwhm == pytest.approx(np.hypot(1.4, pixel_fwhm), rel=0.02)
    assert not image.mask.any()


@pytest.mark.parametrize("sky", [0.05, 0.5])
def test_prepare_sky_below_one_count_measures_poisson_sky_and_noise(sky):
    expected_counts = render_stars(4.0, 40, (200, 5e3)) + sky
    image = prepare(Frame(np.random.default_rng(2).poisson(expected_counts)))
    # The sky is clipped on box averages that are skewed, so compare it with the noise of a pixel.
    assert image.sky.median == pytest.approx(sky, abs=0.1 * np.sqrt(sky))
    assert image.noise.median == pytest.approx(np.sqrt(sky), rel=0.1)
    assert image.fwhm == pytest.approx(4.06, rel=0.03)
    assert np.mean(image.mask != 0) < 1e-3


def test_prepare_user_gain_and_saturation_override_measurements():
    image = prepare(replace(make_star_frame(), gain=7.0, saturation=5000.0))
    assert (image.gain, image.saturation) == (7, 5000)


def test_prepare_clipped_sky_raises_data_error():
    frame = make_star_frame()
    pixels = frame.pixels - SKY + np.random.default_rng(0).random(frame.pixels.shape)
    with pytest.raises(DataError, match="clipped"):
        prepare(Frame(pixels.clip(0)))


def test_prepare_frame_below_minimum_size_raises_input_error():
    with pytest.raises(InputError, match="100 × 23 pixels"):
        prepare(Frame(np.ones((23, 100))))


def test_prepare_masked_array_interpolates_masked_pixels():
    pixels = np.ma.masked_array(make_star_frame(count=30).pixels)
    pixels[100:103, 50:53] = 1e6
    pixels[100:103, 50:53] = np.ma.masked
    image = prepare(Frame(pixels))
    np.testing.assert_array_equal(image.mask, pixels.mask * bits.BAD)
    np.testing.assert_allclose(image.pixels[pixels.mask], SKY, atol=4 * 30)


def test_frame_masked_array_and_boolean_mask_combine_as_bad():
    pixels, mask = np.ma.masked_equal([[1, 2], [3, 4]], 2), np.array([[0, 0], [1, 0]], bool)
    frame = Frame(pixels, mask=mask)
    assert (type(frame.pixels), frame.pixels.dtype) == (np.ndarray, np.float32)
    assert frame.mask.dtype == np.uint8
    assert frame.mask.tolist() == [[0, bits.BAD], [bits.BAD, 0]]
    assert mask.tolist() == [[False, False], [True, False]]


@pytest.mark.parametrize(
    "dtype, expected", [(bool, bits.BAD), (np.int16, bits.BAD), (np.uint8, bits.SATURATED)]
)
def test_frame_mask_retains_bits_only_for_uint8(dtype, expected):
    mask = np.array([[0, bits.SATURATED]]).astype(dtype)
    assert Frame(np.zeros((1, 2)), mask=mask).mask.tolist() == [[0, expected]]


@pytest.mark.parametrize(
    "planes, error_type, message",
    [
        ({"pixels": [[1.0]]}, TypeError, "pixels must be a NumPy array of real numbers, not list"),
        ({"pixels": np.zeros((2, 2), complex)}, TypeError, "dtype complex128"),
        ({"pixels": np.zeros((3, 2, 2))}, ValueError, "two dimensions"),
        ({"mask": np.zeros((3, 2), bool)}, ValueError, r"mask has shape \(3, 2\)"),
        ({"sigma": np.ones((2, 2))}, ValueError, r"sigma has shape \(2, 2\)"),
    ],
)
def test_frame_invalid_plane_raises_error_naming_it(planes, error_type, message):
    with pytest.raises(error_type, match=message):
        Frame(**{"pixels": np.zeros((2, 3))} | planes)
