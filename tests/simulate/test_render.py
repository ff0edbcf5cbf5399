"""The batched renderer against GalSim's own drawing, and against SkyMaker's frames."""

from dataclasses import replace

import galsim
import numpy as np
import pytest
import sep
from astropy.io import fits

from dia_tools.simulate import Config, simulate_pair
from dia_tools.simulate.artifacts import apply_bleeding
from dia_tools.simulate.exposure import plan_exposure
from dia_tools.simulate.render import Component, draw_sources

SIZE, NOISE = 96, 30.0
X, Y = np.array([47.31]), np.array([50.88])


def make_optics(**settings):
    return plan_exposure(Config(size=SIZE, **settings), is_new=True).optics


def render_source(optics, flux, components=(), x=X, y=Y):
    image = np.zeros((SIZE, SIZE), np.float32)
    draw_sources(image, optics, x, y, np.array([flux]), NOISE, components)
    return image


def render_with_galsim(optics, source):
    # The image sets the FFT's size; by default the spikes would need gigabytes.
    gsparams = galsim.GSParams(folding_threshold=0.1, maxk_threshold=1e-4)
    convolved = galsim.Convolve(source, optics.instrument, optics.atmospheres[0], gsparams=gsparams)
    image = galsim.ImageD(384, 384, scale=1, xmin=-144, ymin=-144)
    convolved.drawImage(image, method="no_pixel", center=(X[0], Y[0]))
    return image[galsim.BoundsI(0, SIZE - 1, 0, SIZE - 1)].array


@pytest.mark.parametrize("flux", [2e3, 1e6])
@pytest.mark.parametrize(
    "settings",
    [{}, {"new_seeing": 0.6}, {"new_ellipticity": 0.3, "trail": 3, "coma": 0.2, "moffat_beta": 3}],
)
def test_draw_star_matches_galsim_within_noise(settings, flux):
    optics = make_optics(**settings)
    truth = render_with_galsim(optics, galsim.DeltaFunction(flux=flux))
    assert np.max(np.abs(render_source(optics, flux) - truth) / np.sqrt(NOISE**2 + truth)) < 0.2


def test_draw_galaxy_matches_galsim_within_noise():
    optics, axes = make_optics(), np.array([[3.0, -0.8], [2.0, 1.2]])
    disk = galsim.Exponential(half_light_radius=1).transform(*axes.ravel()).withFlux(7e4)
    bulge = galsim.DeVaucouleurs(half_light_radius=1).transform(*axes.ravel() / 2).withFlux(3e4)
    components = (
        Component(1, np.array([0.7]), axes[None]),
        Component(4, np.array([0.3]), axes[None] / 2),
    )
    truth = render_with_galsim(optics, disk + bulge)
    assert np.max(np.abs(render_source(optics, 1e5, components) - truth)) < 0.2 * NOISE


def test_draw_small_stamp_conserves_flux():
    assert render_source(make_optics(), 500.0).sum() == pytest.approx(500, rel=1e-3)


def test_draw_spikes_follow_spike_angle():
    star = render_source(make_optics(spike_angle=0), 1e7, x=np.array([48.0]), y=np.array([48.0]))
    assert star[48, 48 + 42] > 5 * star[48 + 30, 48 + 30]


def test_draw_psf_variation_sets_fwhm_gradient():
    optics = replace(make_optics(new_psf_variation=0.3), angles=np.zeros(4))
    left, right = (
        render_source(optics, 1e5, x=np.array([x]), y=np.array([48.0])) for x in (16.0, 79.0)
    )
    # The stars are at u = ±2/3, and the tilt contributes 0.7 of the variation.
    assert np.sqrt(left.max() / right.max()) == pytest.approx(1 + 0.3 * 0.7 * 2 / 3, abs=0.03)


def test_apply_bleeding_conserves_charge_per_column():
    image = np.full((60, 3), 10, np.float32)
    image[30, 1] = 1000
    regions = apply_bleeding(image, 100)
    assert image.sum(axis=0) == pytest.approx([600, 1590, 600])
    assert np.flatnonzero(image[:, 1] > 99).tolist() == list(range(25, 36))
    assert len(regions) == 10


def measure_frame(pixels):
    """Return the sky, its noise, source counts per half dex and the stellar curve of growth."""
    pixels = np.ascontiguousarray(pixels, float)
    sky = sep.Background(pixels)
    sky_subtracted = pixels - sky
    sources = sep.extract(sky_subtracted, 5, err=sky.globalrms)
    counts = np.histogram(np.log10(sources["flux"]), np.arange(3.5, 6.1, 0.5))[0]
    is_round_and_isolated = (sources["a"] < 1.1 * sources["b"]) & (sources["flag"] == 0)
    stars = sources[(sources["peak"] > 6000) & (sources["peak"] < 50000) & is_round_and_isolated]
    radii = 1, 2, 3, 4, 6, 8  # at larger radii faint neighbors dominate the wings
    enclosed_flux = np.array(
        [sep.sum_circle(sky_subtracted, stars["x"], stars["y"], r, subpix=0)[0] for r in radii]
    )
    return (
        sky.globalback,
        sky.globalrms,
        counts,
        np.median(enclosed_flux / enclosed_flux[-1], axis=1),
    )


def test_simulate_pair_counts_noise_and_profile_match_skymaker(data):
    config = Config(
        ref_seeing=1.5,
        new_seeing=2.2,
        ref_sky=20.223,
        new_sky=19.03,
        stars=330,
        star_slope=0.2,
        faintest_star=20,
        galaxies=100,
    )
    simulation = simulate_pair(config)
    for role in ("ref", "new"):
        sky, noise, counts, profile = measure_frame(getattr(simulation, role).pixels)
        expected = measure_frame(fits.getdata(data / "pairs" / "base" / f"{role}.fits"))
        assert sky == pytest.approx(expected[0], rel=0.005)
        assert noise == pytest.approx(expected[1], rel=0.01)
        assert np.all(np.abs(counts - expected[2]) < 3 * np.sqrt(counts + expected[2]))
        assert profile == pytest.approx(expected[3], abs=0.01)
    skymaker = np.genfromtxt(data / "pairs" / "base" / "truth.csv", delimiter=",", names=True)
    errors = [
        np.median(truth["flux"] / truth["snr_ideal"]) for truth in (simulation.truth, skymaker)
    ]
    assert errors[0] == pytest.approx(errors[1], rel=0.03)


@pytest.mark.parametrize(("pair", "seeing"), [("base", 2.2), ("sharp", 1.5)])
def test_draw_enclosed_flux_fraction_matches_skymaker(data, pair, seeing):
    directory = data / "pairs" / pair
    truth = np.genfromtxt(directory / "truth.csv", delimiter=",", names=True)
    truth = truth[(truth["snr_ideal"] > 100) & (truth["saturated"] == 0)]
    difference = fits.getdata(directory / "new.fits").astype(float) - fits.getdata(
        directory / "ref.fits"
    )
    difference -= np.median(difference)
    star = render_source(make_optics(new_seeing=seeing), 1e6).astype(float) / 1e6
    for radius in (4, 8):
        skymaker = (
            sep.sum_circle(difference, truth["x"] - 1, truth["y"] - 1, radius)[0] / truth["flux"]
        )
        assert sep.sum_circle(star, X, Y, radius)[0] == pytest.approx(np.median(skymaker), abs=0.01)
