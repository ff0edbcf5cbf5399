from dataclasses import replace

import cv2
import numpy as np
import pytest
from fields import SKY, expose_frame, render_gaussians
from prepare.star_frames import SHAPE, make_star_frame, render_stars

from dia_tools.core import mask as bits
from dia_tools.prepare import prepare


@pytest.mark.parametrize("header_level", [None, 65535.0, 500.0])
def test_prepare_clipped_stars_measure_saturation_despite_header(header_level):
    frame = make_star_frame(flux_range=(3e3, 5e6), saturation=header_level)
    image = prepare(replace(frame, pixels=np.minimum(frame.pixels, 30000)))
    assert 26000 < image.saturation <= 30000
    assert np.all(image.mask[frame.pixels >= 30000] & (bits.SATURATED | bits.BLEED))


def test_prepare_bleed_trail_is_interpolated_and_core_remains_saturated():
    bright_star = render_gaussians(SHAPE, [200], [200], [4e6], 4.0)
    frame = expose_frame(render_stars(4.0, 50, (5e4, 5e4)) + bright_star, 2)
    frame.pixels[150:250, 200:202] = 1e5
    image = prepare(replace(frame, pixels=np.minimum(frame.pixels, 60000), saturation=60000.0))
    assert image.mask[200, 200] == bits.SATURATED
    assert np.all(image.mask[150:185, 200] & bits.BLEED)
    assert np.median(image.pixels[150:185, 200]) < SKY + 90


def test_prepare_smoothing_after_clipping_flags_saturated_peaks():
    frame = make_star_frame(2.0, 300, (3e3, 6e5), saturation=30000.0)
    taps = np.array([0.2, 0.6, 0.2])
    pixels = cv2.sepFilter2D(np.minimum(frame.pixels, 30000), -1, taps, taps)
    image = prepare(replace(frame, pixels=pixels))
    is_peak = (frame.pixels > 33000) & (frame.pixels == cv2.dilate(frame.pixels, np.ones((5, 5))))
    assert np.sum(pixels[is_peak] < 0.9 * 30000) > 10
    assert np.all(cv2.dilate(image.mask, np.ones((3, 3)))[is_peak] & bits.SATURATED)
    assert not np.any(image.mask[pixels < 0.6 * 30000] & bits.SATURATED)


def test_prepare_confusion_limited_field_flags_saturated_pixels():
    frame = make_star_frame(2.2, 12000, (3e3, 1e6))
    image = prepare(replace(frame, pixels=np.minimum(frame.pixels, 30000)))
    assert 30000 - image.sky.median < 100 * image.noise.median
    assert np.all(image.mask[frame.pixels >= 30000] & (bits.SATURATED | bits.BLEED))


def test_prepare_lanczos_resampled_plateau_measures_saturation_without_header():
    frame = make_star_frame(2.4, flux_range=(3e3, 1.5e6))
    shift = np.float32([[1, 0, 0.5], [0, 1, 0.5]])
    options = {"flags": cv2.INTER_LANCZOS4, "borderMode": cv2.BORDER_REFLECT}
    pixels = cv2.warpAffine(np.minimum(frame.pixels, 60000), shift, SHAPE, **options)
    assert 40000 < prepare(replace(frame, pixels=pixels)).saturation < 60000


def test_prepare_crowded_field_does_not_lower_header_saturation():
    assert prepare(make_star_frame(2.2, 8000, saturation=120000.0)).saturation > 0.96 * 120000


def test_prepare_galaxy_cores_of_equal_height_are_not_saturated():
    signal = render_stars(3.0, 60, (3e3, 3e4))
    for x in (60, 150, 240, 330):
        signal += render_gaussians(SHAPE, [x] * 3, [x] * 3, [1e5, 3e5, 6e5], [4, 8, 20])
    assert prepare(expose_frame(signal, 3)).saturation == np.inf
