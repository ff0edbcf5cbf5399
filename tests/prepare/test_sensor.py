"""Padding, overscan and color mosaics, recognized without header cards."""

import cv2
import numpy as np
import pytest
from astropy.io import fits
from fields import SKY, expose_frame, render_gaussians
from prepare.star_frames import SHAPE, make_star_frame, render_stars

from dia_tools.core import mask as bits
from dia_tools.core.frame import Frame
from dia_tools.io.frames import read_frame
from dia_tools.prepare import prepare
from dia_tools.prepare.sensor import equalize_color_channels, mask_overscan, mask_padding


@pytest.mark.parametrize("value", [0, SKY])
def test_prepare_constant_padding_is_masked_as_no_data(value):
    frame, is_padding = make_star_frame(), np.zeros(SHAPE, bool)
    is_padding[:30], is_padding[:, 330:] = True, True
    frame.pixels[is_padding] = value
    image = prepare(frame)
    np.testing.assert_array_equal(image.mask & bits.NO_DATA > 0, is_padding)
    assert image.sky.median == pytest.approx(SKY, abs=3)
    assert image.noise.median == pytest.approx(30, rel=0.05)


def test_prepare_wide_plateau_below_hot_pixel_is_saturated_not_padding():
    signal = render_stars(6.0, 100) + render_gaussians(SHAPE, [200], [200], [1e11], 6.0)
    pixels = np.minimum(expose_frame(signal, 2).pixels, 60000)
    pixels[40, 40] = 65000
    assert prepare(Frame(pixels)).mask[200, 200] == bits.SATURATED


@pytest.mark.parametrize("strip", [np.s_[:, -24:], np.s_[:16]], ids=["columns", "rows"])
def test_prepare_overscan_without_cards_is_masked_as_no_data(strip):
    frame = make_star_frame()
    frame.pixels[strip] = np.random.default_rng(0).normal(300, 5, frame.pixels[strip].shape)
    image = prepare(frame)
    assert np.all(image.mask[strip] & bits.NO_DATA)
    # One adjacent line may be partly illuminated, so it is masked too.
    assert np.count_nonzero(image.mask & bits.NO_DATA) <= frame.pixels[strip].size + SHAPE[0]
    assert image.sky.median == pytest.approx(SKY, abs=3)


@pytest.mark.parametrize("is_overscan", [True, False], ids=["overscan", "amplifier"])
def test_mask_overscan_under_faint_sky_requires_absence_of_stars(is_overscan):
    rng, signal = np.random.default_rng(0), render_stars() + 15
    signal[:, -30:] *= not is_overscan
    pixels = (rng.poisson(signal) + rng.normal(1000, 8, SHAPE)).astype(np.float32)
    pixels[:, -30:] -= 15 * (not is_overscan)
    mask = np.zeros(SHAPE, np.uint8)
    mask_overscan(pixels, mask)
    assert np.all((mask[:, -30:] > 0) == is_overscan) and not mask[:, :-32].any()


@pytest.mark.parametrize("strip", [np.s_[:1], np.s_[-3:], np.s_[:, :2]], ids=str)
def test_mask_overscan_masks_bright_edge_lines_but_not_steep_gradient(strip):
    pixels, mask = make_star_frame().pixels, np.zeros(SHAPE, np.uint8)
    pixels += 3000 * np.exp(-np.arange(SHAPE[1])[::-1] / 20)  # 5σ per column at the edge
    pixels[strip] += 40000
    mask_overscan(pixels, mask)
    assert mask[strip].all() and np.count_nonzero(mask) == mask[strip].size


def test_mask_padding_keeps_zeros_of_resampled_photon_counts():
    counts = np.random.default_rng(0).poisson(0.08, SHAPE).astype(np.float32)
    pixels, mask = cv2.blur(counts, (2, 2)), np.zeros(SHAPE, np.uint8)
    pixels[:60] = 0
    mask_padding(pixels, mask)
    assert mask[:60].all() and not mask[75:].any()


def test_prepare_bayer_mosaic_without_cards_equalizes_channels():
    signal, responses = render_stars(), np.array([[0.6, 1.3], [1.3, 0.8]])  # their mean is 1
    counts = (signal + SKY) * np.tile(responses, (200, 200))
    image = prepare(Frame(np.random.default_rng(2).poisson(counts)))
    residuals = image.pixels - SKY - signal
    for row, column in np.ndindex(2, 2):
        channel = np.s_[row::2, column::2]
        is_star = signal[channel] > 300
        assert residuals[channel][signal[channel] < 1].mean() == pytest.approx(0, abs=3)
        # The response is a median over about 1000 pixels with a noise of 5%.
        assert abs(residuals[channel][is_star].sum()) < 0.01 * signal[channel][is_star].sum()
    assert image.fwhm == pytest.approx(4.06, rel=0.02)
    assert np.mean(image.mask != 0) < 1e-4


def test_equalize_color_channels_undersampled_monochrome_frame_is_unchanged():
    frame = make_star_frame(1.4, 1000)
    pixels = frame.pixels.copy()
    equalize_color_channels(pixels, np.zeros(SHAPE, np.uint8))
    np.testing.assert_array_equal(pixels, frame.pixels)


@pytest.mark.parametrize("responses", [[[0.5, 1], [1, 0.7]], [[1, 1], [1, 1]]], ids=str)
def test_prepare_declared_mosaic_with_neutral_sky_has_equal_responses(tmp_path, responses):
    signal, pattern = render_stars(4.0), np.tile(responses, np.floor_divide(SHAPE, 2))
    pixels = expose_frame(signal * pattern, 1).pixels
    fits.writeto(tmp_path / "raw.fits", pixels, fits.Header({"BAYERPAT": "GRBG"}))
    image = prepare(read_frame(str(tmp_path / "raw.fits")))
    fluxes = [
        np.sum(((image.pixels - SKY) * (signal > 100))[i::2, j::2]) for i, j in np.ndindex(2, 2)
    ]
    assert np.ptp(fluxes) < 0.04 * np.mean(fluxes)
    assert np.array_equal(image.pixels, pixels) == (np.ptp(responses) == 0)
