from dataclasses import replace

import numpy as np
import pytest
from fields import SKY
from prepare.star_frames import SHAPE, make_star_frame

from dia_tools.prepare import prepare


@pytest.mark.parametrize("header_gain", [None, 4.0, 0.25, 400.0])
@pytest.mark.parametrize("subtracted_sky", [0, SKY])
def test_prepare_any_header_gain_returns_true_gain(header_gain, subtracted_sky):
    frame = make_star_frame(gain=header_gain)
    pixels = (frame.pixels - subtracted_sky) / 4
    assert prepare(replace(frame, pixels=pixels)).gain == pytest.approx(4, rel=0.3)


def test_prepare_bias_level_retains_correct_header_gain():
    frame = make_star_frame(2.4, gain=1.0)
    assert prepare(replace(frame, pixels=frame.pixels + 20000)).gain == 1


@pytest.mark.parametrize("includes_sources", [True, False])
def test_prepare_sigma_plane_counts_source_noise_once(includes_sources):
    frame = make_star_frame(gain=1.0)
    sigma = np.sqrt(frame.pixels) if includes_sources else np.full(SHAPE, 1e-3, np.float32)
    image = prepare(replace(frame, sigma=sigma))
    peak = np.unravel_index(np.argmax(frame.pixels), SHAPE)
    variance = image.sigma[peak] ** 2 + (frame.pixels[peak] - SKY) / image.gain
    assert variance == pytest.approx(frame.pixels[peak], rel=0.1)
