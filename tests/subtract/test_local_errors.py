from dataclasses import replace

import numpy as np
import pytest
from fields import SKY, draw_stars, expose_frame, make_plain_pair, render_gaussians

from dia_tools.align import align
from dia_tools.core.errors import DataError
from dia_tools.core.frame import Frame
from dia_tools.detect import detect
from dia_tools.prepare import prepare
from dia_tools.subtract import METHODS

SHAPE = 400, 400


def assert_only_change_is_detected(ref_signal, new_signal, x, y, method="hotpants"):
    new_signal = new_signal + render_gaussians(SHAPE, [x], [y], 2e4, 3.2)
    pair = align(expose_frame(ref_signal, 1), expose_frame(new_signal, 2))
    difference = METHODS[method](pair)
    table = detect(difference, 6)  # noise peaks per frame: 0.1 above 5σ, 0.0005 above 6σ
    assert len(table) == 1 and np.hypot(table["x"] - x, table["y"] - y) < 0.5
    assert abs(table["flux"] - 2e4) < 4 * table["flux_err"]
    return difference


@pytest.mark.parametrize("axis", [0, 1])
def test_subtract_bias_ramp_along_edge_gives_no_candidates(axis):
    stars = draw_stars(0, 100, 400)
    ramp = 60 * np.exp(-np.indices(SHAPE)[axis] / 8)  # 2σ per pixel at the edge
    signals = [render_gaussians(SHAPE, *stars, fwhm) for fwhm in (2.8, 3.2)]
    assert_only_change_is_detected(signals[0], signals[1] + ramp, 9, 9.5)


def test_subtract_vignetted_corner_gives_no_candidates():
    x, y, flux = draw_stars(1, 300, 400)
    is_outside = np.hypot(x, y) > 80
    x = np.append(x[is_outside], [12, 30, 14, 33, 48])
    y = np.append(y[is_outside], [12, 15, 34, 36, 20])
    flux = np.append(flux[is_outside], np.full(5, 1.2e4))
    vignetting = np.where(np.hypot(x, y) > 80, 1, 0.6)
    assert_only_change_is_detected(
        render_gaussians(SHAPE, x, y, flux, 2.8),
        render_gaussians(SHAPE, x, y, flux * vignetting, 3.2),
        200,
        210,
    )


@pytest.mark.parametrize("period", [11, 25, 60])
def test_subtract_periodic_pattern_is_removed_without_changing_fluxes(period):
    stars, (y, x) = draw_stars(2, 100, 400), np.indices(SHAPE)
    pattern = 30 * (1 + np.sin(2 * np.pi * (0.8 * x + 0.6 * y) / period))  # 1σ per pixel
    signals = [render_gaussians(SHAPE, *stars, fwhm) for fwhm in (2.8, 3.2)]
    difference = assert_only_change_is_detected(signals[0], signals[1] + pattern, 200, 210)
    assert difference.quality.noise_scale < 1.15


@pytest.mark.parametrize("method", METHODS)
def test_subtract_change_in_wing_of_dominant_star_has_unbiased_flux(method):
    x, y, flux = draw_stars(3, 30, 400)
    stars = np.append(x, 200), np.append(y, 200), np.append(flux, 6e5)
    signals = [render_gaussians(SHAPE, *stars, fwhm) for fwhm in (2.8, 3.2)]
    assert_only_change_is_detected(*signals, 206.5, 201, method)


def test_subtract_bright_change_on_host_has_photon_noise_error():
    stars, host = draw_stars(4, 60, 400), ([200], [200], [2e6])
    ref, new = (
        render_gaussians(SHAPE, *stars, fwhm) + render_gaussians(SHAPE, *host, np.hypot(fwhm, 7))
        for fwhm in (2.8, 3.2)
    )
    new += render_gaussians(SHAPE, [211] * 2, [200] * 2, [9e4, 1e4], [3.2, 16])  # with a halo
    table = detect(METHODS["hotpants"](align(expose_frame(ref, 1), expose_frame(new, 2))))
    area = 4 * np.pi * (3.2 / 2.355) ** 2
    assert table["flux_err"][0] < 1.5 * np.sqrt(2 * SKY * area + 4 / 3 * 9e4 + (0.01 * 9e4) ** 2)


def test_subtract_psf_that_contradicts_the_kernel_raises_data_error():
    ref, new = make_plain_pair(seeing=(3.5, 4.0))
    new = replace(new, psf=render_gaussians((15, 15), [7], [7], [1.0], 1.5))
    with pytest.raises(DataError, match="contradict the fitted kernel"):
        METHODS["hotpants"](align(ref, new))


@pytest.mark.parametrize("card", [5.0, 8.0, 12.0])
def test_prepare_gain_card_that_is_a_camera_setting_is_overruled(card):
    signal = render_gaussians(SHAPE, *draw_stars(0, 200, 400), 3.0)
    frame = Frame(np.random.default_rng(1).poisson(signal + 900).astype(np.float32))
    image = prepare(replace(frame, meta=replace(frame.meta, gain=card)))
    assert image.gain == pytest.approx(1, rel=0.1)


def test_align_dark_frame_is_named_as_having_no_stars():
    rng = np.random.default_rng(2)
    dark = np.zeros(SHAPE)
    dark[tuple(rng.integers(0, 400, (2, 300)))] = rng.lognormal(7, 1, 300)
    ref = expose_frame(render_gaussians(SHAPE, *draw_stars(0, 200, 400), 3.0), 1)
    with pytest.raises(DataError, match="dark: no stars"):
        align(ref, expose_frame(dark, 2, "dark"))


def test_subtract_bright_stars_beyond_edge_leave_no_significant_residual():
    x, y, flux = draw_stars(0, 100, 400)
    stars = np.r_[x, -2, -4, -6], np.r_[y, 100, 200, 300], np.r_[flux, np.full(3, 2e6)]
    ref, new = (render_gaussians(SHAPE, *stars, fwhm) for fwhm in (2.6, 5.0))
    difference = METHODS["hotpants"](align(expose_frame(ref, 1), expose_frame(new, 2)))
    assert np.abs(difference.score[:, :20]).max() < 5


def test_detect_dips_in_reference_beside_stars_give_no_candidates():
    x, y, flux = draw_stars(5, 100, 400)
    dips = np.r_[x[:6] + 5, 50], np.r_[y[:6], 350], np.full(7, 8000.0)
    ref = render_gaussians(SHAPE, x, y, flux, 2.8) - render_gaussians(SHAPE, *dips, 2.8).clip(
        0, SKY
    )
    assert_only_change_is_detected(ref, render_gaussians(SHAPE, x, y, flux, 3.2), 200, 210)
