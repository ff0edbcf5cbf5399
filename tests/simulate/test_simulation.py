"""Simulated pixels agree with the truth tables and the Config."""

from dataclasses import replace

import numpy as np
import pytest
import sep

from dia_tools.core.errors import DataError, UsageError
from dia_tools.numerics.correlation import measure_correlation
from dia_tools.simulate import (
    GRID_SIZE,
    PRESETS,
    Config,
    make_grid_config,
    simulate_epochs,
    simulate_pair,
    simulate_references,
)
from dia_tools.simulate.exposure import plan_exposure
from dia_tools.simulate.population import compute_galaxy_density, draw_galaxies, draw_magnitudes
from dia_tools.simulate.render import draw_sources
from dia_tools.simulate.truth import ARTIFACT_KINDS

EMPTY = Config(size=320, stars=0, galaxies=0, transients=0).remove_misalignment()
EQUAL_CONDITIONS = replace(EMPTY, ref_seeing=2.4, ref_sky=19)


def render_unit_star(exposure, x, y):
    image = np.zeros(exposure.pointing.shape, np.float32)
    draw_sources(image, exposure.optics, np.array([x]), np.array([y]), np.ones(1), 1e-4)
    return image.ravel().astype(float)


def test_simulate_pair_noise_is_poisson_plus_read_noise():
    simulation = simulate_pair(replace(EMPTY, gain=2.5, read_noise=20))
    pixels, sky = simulation.new.pixels, simulation.new_exposure.sky
    sigma = np.sqrt(sky + 400) / 2.5
    assert pixels.mean() == pytest.approx(sky / 2.5, abs=5 * sigma / 320)
    assert pixels.std() == pytest.approx(sigma, rel=5 / np.sqrt(2 * pixels.size))


def test_truth_flux_and_snr_match_psf_fit():
    config = replace(
        EQUAL_CONDITIONS, hostless=40, fading=20, asteroids=10, max_snr=8, gain=2, vignetting=0.2
    )
    simulation = simulate_pair(config)
    truth = simulation.truth
    design = np.array(
        [
            render_unit_star(simulation.new_exposure, *position)
            for position in zip(truth["x"], truth["y"], strict=True)
        ]
    )
    difference = (simulation.new.pixels - simulation.ref.pixels).ravel()
    fitted = np.linalg.solve(design @ design.T, design @ difference)
    pulls = (fitted - truth["flux"]) / (truth["flux"] / truth["snr_ideal"])
    assert len(truth) == 80
    assert abs(pulls.mean()) < 4 / np.sqrt(80)
    assert pulls.std() == pytest.approx(1, abs=4 / np.sqrt(160))
    assert np.all(truth["flux"][truth["kind"] == "fading"] < 0)
    assert np.sum(np.sign(truth["flux"][truth["kind"] == "asteroid"])) == 0


def test_ideal_flux_error_equal_conditions_matches_matched_filter():
    simulation = simulate_pair(replace(EQUAL_CONDITIONS, hostless=1))
    truth, exposure = simulation.truth, simulation.new_exposure
    error = np.sqrt(2) * exposure.noise / np.linalg.norm(render_unit_star(exposure, 99.3, 80.2))
    assert truth["flux"] / truth["snr_ideal"] == pytest.approx(error, rel=0.005)


def test_truth_source_kinds_follow_config():
    counts = {"core_transients": 4, "bright_transients": 12, "variables": 6, "transients": 60}
    simulation = simulate_pair(replace(EQUAL_CONDITIONS, size=512, stars=300, **counts))
    truth = simulation.truth
    host, core, bright, variable = (
        truth.take(truth["kind"] == kind) for kind in ("host", "core", "bright", "variable")
    )
    assert list(map(len, (core, bright, variable, host))) == list(counts.values())
    contrast = host["mag"] - host["host_mag"]
    assert -4 <= contrast.min() < -3 and 0 < contrast.max() <= 1
    assert 4 < host["host_distance"].max() <= 5 and core["host_distance"].max() <= 0.1
    galaxies = simulation.galaxies
    distances = np.hypot(core["x"][:, None] - galaxies["x"], core["y"][:, None] - galaxies["y"])
    assert distances.min(axis=1) == pytest.approx(core["host_distance"] * core["host_radius"] / 0.7)
    assert bright["snr_ideal"].min() >= 100 and np.isin(variable["x"], simulation.stars["x"]).all()
    peaks = simulation.new.pixels[np.rint(truth["y"]).astype(int), np.rint(truth["x"]).astype(int)]
    assert truth["saturated"][peaks == 60000].all() and truth["saturated"].mean() < 0.2
    assert truth["mag"] == pytest.approx(
        simulation.new.meta.zero_point - 2.5 * np.log10(abs(truth["flux"]))
    )


@pytest.mark.parametrize(
    "geometry",
    [
        {"shift_x": 20.4, "rotation": 130, "flip": True, "distortion": 4},
        {"scale": 0.5, "distortion": -8, "dec": 89.99, "height": 200},
        {"scale": 1.6, "ref_seeing": 3.0, "ra": 0},
    ],
)
def test_new_to_ref_matches_measured_centroids(geometry):
    config = replace(EMPTY, stars=25, brightest_star=14.5, faintest_star=15, **geometry)
    simulation = simulate_pair(config)
    stars = simulation.stars
    x, y = simulation.new_to_ref(stars["x"], stars["y"])
    is_inside = simulation.ref_exposure.pointing.contains(x, y, margin=10)
    sky_subtracted = simulation.ref.pixels.astype(float) - simulation.ref_exposure.sky
    measured_x, measured_y, _ = sep.winpos(
        sky_subtracted, x[is_inside], y[is_inside], simulation.ref_exposure.optics.fwhm / 2
    )
    assert is_inside.sum() > 10
    assert (
        np.median(np.hypot(measured_x - x[is_inside], measured_y - y[is_inside]))
        < 0.015 / config.scale
    )
    assert simulation.ref_to_new(x, y)[0] == pytest.approx(stars["x"], abs=1e-5)


def test_new_to_ref_shift_only_is_translation():
    simulation = simulate_pair(replace(EMPTY, shift_x=100, shift_y=-30, dec=70))
    x, y = np.array([0.0, 319]), np.array([319.0, 0])
    assert np.ravel(simulation.new_to_ref(x, y)) == pytest.approx([*x - 100, *y + 30], abs=1e-3)


@pytest.mark.parametrize(
    ("artifact", "kinds"),
    [
        ({"cosmic_rays": 30}, {"cosmic_spot", "cosmic_track", "cosmic_worm"}),
        ({"hot_pixels": 30}, {"hot_pixel"}),
        ({"bad_columns": 4}, {"bad_column"}),
        ({"satellites": 2}, {"satellite"}),
        ({"ghosts": 4}, {"ghost"}),
    ],
)
def test_artifact_kinds_labels_outliers_in_both_frames(artifact, kinds):
    simulation = simulate_pair(replace(EQUAL_CONDITIONS, rotation=20, **artifact))
    for role in ("ref", "new"):
        exposure = getattr(simulation, f"{role}_exposure")
        y, x = np.nonzero(
            abs(getattr(simulation, role).pixels - exposure.sky) > 5.5 * exposure.noise
        )
        x, y = simulation.ref_to_new(x, y) if role == "ref" else (x, y)
        assert set(simulation.artifact_kinds(x, y)) == kinds <= set(ARTIFACT_KINDS)


def test_simulate_pair_bright_star_has_saturation_bleed_and_spikes():
    simulation = simulate_pair(replace(EMPTY, stars=1, brightest_star=8, faintest_star=8))
    assert set(simulation.defects["kind"]) == {"saturation", "bleed", "spike"}
    y, x = np.nonzero(simulation.new.pixels == 60000)
    assert simulation.new.pixels.max() == 60000 and np.ptp(y) > 2 * np.ptp(x)


def test_simulate_pair_hot_pixels_are_fixed_on_detector():
    simulation = simulate_pair(replace(EQUAL_CONDITIONS, shift_x=9, hot_pixels=20))
    hot_pixel_indices = [
        np.argsort(frame.pixels, axis=None)[-20:] for frame in (simulation.ref, simulation.new)
    ]
    assert len(np.intersect1d(*hot_pixel_indices)) >= 18


def test_simulate_pair_noise_correlation_matches_config():
    simulation = simulate_pair(replace(EMPTY, ref_correlation=0.4))
    for frame, expected in ((simulation.ref, 0.4), (simulation.new, 0)):
        pixels = frame.pixels
        measured = np.corrcoef(pixels[:, 1:].ravel(), pixels[:, :-1].ravel())[0, 1]
        assert measured == pytest.approx(expected, abs=0.02)
        assert measure_correlation(pixels, pixels < 0) == pytest.approx(expected, abs=0.06)


def test_simulate_pair_jitter_transparency_and_sky_gradient_match_config():
    options = {"jitter": 0.2, "transparency": 0.5, "sky_gradient": 0.1}
    config = replace(
        EQUAL_CONDITIONS, size=512, stars=100, brightest_star=14, faintest_star=14.5, **options
    )
    simulation = simulate_pair(config)
    x, y = simulation.stars["x"], simulation.stars["y"]
    skies = [sep.Background(frame.pixels) for frame in (simulation.ref, simulation.new)]
    ref, new = simulation.ref.pixels - skies[0], simulation.new.pixels - skies[1]
    offsets = np.abs(sep.winpos(new, x, y, 1.5)[0] - x)
    assert 1.4826 * np.median(offsets) == pytest.approx(0.2, rel=0.35)
    ratio = sep.sum_circle(new, x, y, 7)[0] / sep.sum_circle(ref, x, y, 7)[0]
    assert np.median(ratio) == pytest.approx(0.5, rel=0.01)
    assert 0.08 < np.ptp(skies[1].back()) / simulation.new_exposure.sky < 0.15


def test_simulate_epochs_keeps_positions_and_fades_transients():
    config = replace(EMPTY, size=200, stars=30, hostless=3, asteroids=1)
    first, second = simulate_epochs(config, 2)
    assert np.array_equal(first.new.pixels, simulate_pair(config).new.pixels)
    assert second.new.meta.mjd == first.new.meta.mjd + 1
    assert second.truth["ra"][:3] == pytest.approx(first.truth["ra"][:3], abs=1e-10)
    assert np.all(second.truth["mag"][:3] > first.truth["mag"][:3])
    assert abs(second.truth["dec"][-1] - first.truth["dec"][-1]) > 1e-6
    references = list(simulate_references(config, 2))
    assert references[0].meta.image_id == first.ref.meta.image_id != references[1].meta.image_id


def test_population_counts_follow_luminosity_functions():
    rng = np.random.default_rng(0)
    mags = draw_magnitudes(rng, 100_000, Config(star_slope=0.5))
    assert np.mean(mags < 19) == pytest.approx(0.1, abs=0.005)
    # Bright counts have the Euclidean slope 0.6; surveys count about 100 per deg² to magnitude 18.
    assert np.log10(compute_galaxy_density(16) / compute_galaxy_density(15)) == pytest.approx(
        0.6, abs=0.06
    )
    assert 70 < compute_galaxy_density(18) < 200
    near, far = (draw_galaxies(rng, 500, mag - 1, mag) for mag in (17, 21))
    assert np.median(far["redshift"]) > 3 * np.median(near["redshift"])
    assert np.median(far["radius"]) < np.median(near["radius"]) / 2


def test_make_grid_config_matches_table_1():
    assert GRID_SIZE == 3**8 * 6
    experiments = {(c.aperture, c.exposure, c.new_seeing) for c in map(make_grid_config, range(27))}
    assert len(experiments) == 27
    last = make_grid_config(GRID_SIZE - 1)
    assert (last.aperture, last.star_density, last.star_slope, last.ref_sky) == (
        1.54,
        256e3,
        0.9,
        22,
    )
    assert (PRESETS["toritos"].aperture, PRESETS["eaba"].new_seeing) == (0.4, 2.5)
    with pytest.raises(UsageError):
        make_grid_config(GRID_SIZE)
    with pytest.raises(DataError, match="saturates"):
        plan_exposure(replace(last, new_sky=18), is_new=True)
