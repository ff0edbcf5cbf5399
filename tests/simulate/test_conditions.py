"""Observing conditions of the simulator against analytic values, and their use in training."""

from dataclasses import replace

import numpy as np
import pytest
import sep
from pytest import approx
from scipy.stats import skew

from dia_tools.simulate import Config, simulate_pair
from dia_tools.simulate.exposure import compute_ideal_flux_error, plan_exposure
from dia_tools.simulate.field import draw_field, render_field
from dia_tools.simulate.render import draw_sources
from training.fields import draw_random_config

EMPTY = Config(size=256, stars=0, galaxies=0, transients=0, spikes=0).remove_misalignment()
CENTER = np.array([128.0])
OFFSETS = np.arange(256) - 128 + 1j * (np.arange(256)[:, None] - 128)


def render_psf(is_new=True, **parameters):
    """Return a unit-flux star at pixel (128, 128); trails and jumps are parallel to the x axis."""
    optics = plan_exposure(replace(EMPTY, **parameters), is_new).optics
    image = np.zeros((256, 256), np.float32)
    draw_sources(image, replace(optics, angles=np.zeros(4)), CENTER, CENTER, np.ones(1), 1e-6)
    return image.astype(float)


def measure_flux(image, sources, radius=6):
    return sep.sum_circle(image.astype(float), sources["x"], sources["y"], radius)[0]


@pytest.mark.parametrize("role", ["ref", "new"])
def test_defocus_gives_uniform_annulus(role):
    parameters = {f"{role}_defocus": 40, f"{role}_seeing": 0.7, "obstruction": 0.5}
    psf, radius = render_psf(role == "new", **parameters), np.abs(OFFSETS)
    level = 1 / (np.pi * (20**2 - 10**2))
    assert psf[(radius > 14) & (radius < 16)] == approx(level, rel=0.03)
    assert psf[(radius < 6) | (radius > 24)].max() < 0.03 * level


def test_guiding_jump_splits_flux_around_centroid():
    single, doubled = render_psf(), render_psf(guiding_jump=12, jump_fraction=0.25)
    expected = 0.75 * np.roll(single, -3, axis=1) + 0.25 * np.roll(single, 9, axis=1)
    assert np.abs(doubled - expected).max() < 1e-3 * single.max()


def test_halo_has_half_its_flux_outside_halo_radius():
    is_outside = np.abs(OFFSETS) > 20
    excess = render_psf(new_seeing=1.4, new_halo=0.3, halo_radius=10)
    excess -= 0.7 * render_psf(new_seeing=1.4)
    assert excess.sum() == approx(0.3, rel=1e-3)
    assert excess[is_outside].sum() == approx(0.15, rel=0.02)


def test_long_trail_is_uniform_over_its_length():
    profile = render_psf(trail=40, new_seeing=1.4).sum(axis=0)
    assert profile[114:143] == approx(1 / 40, rel=0.02)
    assert profile[[108, 148]] == approx(1 / 80, rel=0.02)


@pytest.mark.parametrize(("seeing", "fwhm"), [(0.6, 1.3), (21, 30)])
def test_extreme_seeing_gives_expected_fwhm(seeing, fwhm):
    optics, offsets = plan_exposure(replace(EMPTY, new_seeing=seeing), True).optics, [0, fwhm / 2]
    images = np.zeros((2, 256, 256), np.float32)
    for image, offset in zip(images, offsets, strict=True):
        draw_sources(image, optics, CENTER + offset, CENTER, np.ones(1), 1e-4)
    assert images[1, 128, 128] / images[0, 128, 128] == approx(0.5, abs=0.03)


@pytest.mark.parametrize("shape", [{"trail": 40}, {"new_defocus": 30}, {"guiding_jump": 25}])
def test_ideal_flux_error_extended_psf_matches_direct_fourier_sum(shape):
    config = replace(EMPTY, ref_sky=19, **shape)
    ref, new = (plan_exposure(config, is_new) for is_new in (False, True))
    new = replace(new, optics=replace(new.optics, angles=np.zeros(4)))
    ref_power, new_power = (
        np.abs(np.fft.fft2(psf)) ** 2 for psf in (render_psf(False), render_psf(**shape))
    )
    expected = new.noise / np.sqrt(np.mean(ref_power * new_power / (ref_power + new_power + 1e-30)))
    assert compute_ideal_flux_error(ref, new, CENTER, CENTER) == approx(expected, rel=0.01)


def test_transmission_spans_cloud_and_flux_gradient():
    y, x = np.mgrid[:256, :256]
    cloud = plan_exposure(replace(EMPTY, cloud=0.6), True).compute_throughput(x, y)
    assert (cloud.min(), cloud.max()) == approx((0.4, 1), abs=0.01)
    ramp = plan_exposure(replace(EMPTY, flux_gradient=0.3), True).compute_throughput(x, y)
    assert np.hypot(*np.gradient(ramp)) == approx(0.3 / 256) and ramp.mean() == approx(1)


def test_cloud_attenuates_truth_flux_as_in_pixels_but_not_sky():
    config = replace(EMPTY, hostless=12, min_snr=600, max_snr=600, cloud=0.7, flux_gradient=0.4)
    simulation = simulate_pair(config)
    truth, exposure = simulation.truth, simulation.new_exposure
    sky_subtracted = simulation.new.pixels - exposure.sky
    enclosed = measure_flux(render_psf(), {"x": CENTER, "y": CENTER})[0]
    assert measure_flux(sky_subtracted, truth) / enclosed == approx(truth["flux"], rel=0.02)
    assert truth["snr_ideal"] == approx(600)
    assert np.ptp(truth["flux"] / exposure.compute_electrons(truth["mag"])) > 0.3
    assert abs(np.median(sky_subtracted)) < 0.1 * exposure.noise


def test_color_term_gives_skewed_flux_ratios_in_new_frame():
    config = replace(EMPTY, size=1024, stars=600, brightest_star=17, faintest_star=17)
    fields = [draw_field(replace(config, color_term=value)) for value in (0, 0.05)]
    baseline, colored = (
        measure_flux(render_field(f, f.new), f.stars.take(np.arange(600)), 2) for f in fields
    )
    log_ratio = np.log(colored / baseline)
    # The tolerances are three standard errors for 600 gamma variates of shape 2.
    assert log_ratio.std() == approx(0.05, rel=0.14)
    assert skew(log_ratio) == approx(np.sqrt(2), abs=0.7)
    assert np.array_equal(*(render_field(field, field.ref) for field in fields))


def test_sky_below_one_count_is_poisson():
    simulation = simulate_pair(replace(EMPTY, new_sky=27.5, read_noise=0))
    sky = simulation.new_exposure.sky
    assert sky == approx(0.6, abs=0.05)
    assert np.mean(simulation.new.pixels == 0) == approx(np.exp(-sky), abs=5 * 0.5 / 256)


def test_artifact_blur_spreads_hot_pixels_and_conserves_charge():
    config = replace(EMPTY, hot_pixels=20, new_sky=14, saturation=1e9)
    sharp, blurred = (simulate_pair(replace(config, artifact_blur=fwhm)) for fwhm in (0, 3))
    sky, hot_pixels = sharp.new_exposure.sky, sharp.defects.take(sharp.defects["frame"] == "new")
    index = tuple(hot_pixels[axis].astype(int) for axis in "yx")
    charge, peak = (simulation.new.pixels[index] - sky for simulation in (sharp, blurred))
    gaussian_peak = 4 * np.log(2) / (np.pi * 3**2)
    assert peak.sum() / charge.sum() == approx(gaussian_peak, rel=0.05)
    total = measure_flux(blurred.new.pixels - sky, hot_pixels, 4).sum()
    assert total == approx(charge.sum(), rel=0.05)


def test_ref_dips_have_psf_shape_and_are_only_in_reference():
    simulation = simulate_pair(replace(EMPTY, ref_dips=15, ref_sky=17))
    defects, exposure = simulation.defects, simulation.ref_exposure
    assert len(defects) == 15 and set(defects["frame"]) == {"ref"}
    assert set(simulation.artifact_kinds(defects["x"], defects["y"])) == {"dip"}
    pixels, psf = simulation.ref.pixels - exposure.sky, render_psf(is_new=False)
    inner, outer = (measure_flux(pixels, defects, radius).sum() for radius in (1.5, 3))
    expected = np.divide(*(measure_flux(psf, {"x": CENTER, "y": CENTER}, r) for r in (1.5, 3)))
    assert inner < 0 and inner / outer == approx(expected[0], abs=0.04)
    assert np.array_equal(simulation.new.pixels, simulate_pair(EMPTY).new.pixels)


def test_variables_follow_amplitude_range_and_rank():
    amplitudes = {"min_variation": 0.05, "max_variation": 0.2}
    config = replace(EMPTY, stars=80, brightest_star=15, faintest_star=18, **amplitudes)
    field = draw_field(replace(config, variables=9, variable_rank=6))
    stars = field.stars.take(
        field.new.pointing.contains(field.stars["x"], field.stars["y"], margin=16)
    )
    stars = stars.take(np.argsort(stars["mag"])[:6])
    stars, events = (table.take(np.argsort(table["x"])) for table in (stars, field.events))
    assert np.array_equal(events["x"], stars["x"])
    ratio = 1 + events["new_flux"] / field.new.compute_electrons(stars["mag"])
    assert np.abs(2.5 * np.log10(ratio)) == approx(0.125, abs=0.075)


def test_draw_random_config_covers_conditions_and_populations():
    configs = [draw_random_config(np.random.default_rng([3, n])) for n in range(600)]

    def compute_fraction(predicate):
        return np.mean([bool(predicate(config)) for config in configs])

    names = (
        "new_defocus guiding_jump new_halo cloud flux_gradient color_term artifact_blur ref_dips"
    )
    for name in names.split():
        assert 0.01 < np.mean([getattr(config, name) != 0 for config in configs]) < 0.12, name
    assert 0 < compute_fraction(lambda c: c.new_seeing > 9 * c.plate_scale) < 0.04
    assert 0.01 < compute_fraction(lambda c: c.new_seeing < 1.5 * c.plate_scale) < 0.07
    assert 0.01 < compute_fraction(lambda c: c.trail * c.plate_scale > 2 * c.new_seeing) < 0.07
    assert 0.01 < compute_fraction(lambda c: plan_exposure(c, True).sky < 1) < 0.07
    assert 0.25 < compute_fraction(lambda c: 10 <= c.stars <= 40) < 0.5
    assert 0.12 < compute_fraction(lambda c: c.max_variation < 0.37) < 0.25
    assert all(c.min_variation >= 6 * max(abs(c.color_term), c.flux_scatter) for c in configs)
