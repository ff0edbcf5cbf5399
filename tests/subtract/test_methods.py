from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from fields import SKY, draw_stars, expose_frame, make_plain_pair, render_gaussians, select_near
from scipy import ndimage

from benchmarks import pairs
from dia_tools.align import align
from dia_tools.core.errors import DataError
from dia_tools.detect import detect
from dia_tools.detect.photometry import measure_psf_fluxes
from dia_tools.numerics.stamps import cut_stamps
from dia_tools.score.matching import match_truth
from dia_tools.simulate import Config, simulate_pair
from dia_tools.subtract import METHODS, Settings, zackay

all_methods = pytest.mark.parametrize("method", METHODS)
# The kernel methods differ only in their basis, so one of them covers the stages after the fit.
matching_types = pytest.mark.parametrize("method", ["zackay", "hotpants"])


def subtract_frames(method, ref, new, **settings):
    return METHODS[method](align(ref, new), Settings(**settings))


@cache
def subtract_static_pair(method):
    return subtract_frames(method, *make_plain_pair(ratio=0.7))


def assert_unit_normal(values, sample_count):
    """Assert mean 0 and σ 1 within five standard errors for `sample_count` independent samples."""
    assert abs(np.mean(values)) < 5 / np.sqrt(sample_count)
    assert np.std(values) == pytest.approx(1, abs=5 / np.sqrt(2 * sample_count))


@pytest.mark.parametrize("seeing", [(2.6, 3.6), (3.6, 2.6), (3.0, 3.0)])
@all_methods
def test_subtract_recovers_fluxes_of_both_signs(method, seeing):
    x, y, flux = (
        values[np.argmax(draw_stars(0, 120, 320)[2])] for values in draw_stars(0, 120, 320)
    )
    changes = [(100.3, 60.6, 4000), (250.5, 200.5, 40000), (x, y, -0.1 * flux)]
    difference = subtract_frames(
        method, *make_plain_pair(seeing=seeing, changes=changes, ratio=0.7)
    )
    candidates = detect(difference)
    assert len(candidates) == 3
    assert difference.quality.flux_ratio == pytest.approx(0.7, rel=0.015)
    for x, y, flux in changes:
        row = select_near(candidates, x, y, 1)
        assert row["flux"][0] == pytest.approx(flux, abs=4 * row["flux_err"][0] + 0.02 * abs(flux))


@all_methods
def test_subtract_score_equals_s_corr(method):
    """Compare with the equations, evaluated in float64 on the full frame with the true PSFs."""
    ref, new = make_plain_pair(changes=[(100, 60, 4000)], ratio=0.7)
    difference = subtract_frames(method, ref, new)
    psf_spectra = [
        np.fft.fft2(np.fft.ifftshift(render_gaussians((320, 320), [160], [160], [1], w)))
        for w in (3.6, 2.6)
    ]
    (pn, pr), (fn, fr) = psf_spectra, (1, 1 / 0.7)
    delta = SKY * (fr**2 * abs(pr) ** 2 + fn**2 * abs(pn) ** 2) + 1e-12
    kn, kr = (
        fn * fr**2 * pn.conj() * abs(pr) ** 2 / delta,
        fr * fn**2 * pr.conj() * abs(pn) ** 2 / delta,
    )

    def convolve_image(image, spectrum):
        return np.fft.ifft2(np.fft.fft2(image.astype(float)) * spectrum).real

    s = convolve_image(new.pixels - SKY, kn) - convolve_image(ref.pixels - SKY, kr)
    variance = sum(
        convolve_image(f.pixels, np.fft.fft2(np.fft.ifft2(k).real ** 2))
        for f, k in ((new, kn), (ref, kr))
    )
    inner = np.s_[20:-20, 20:-20]
    assert np.std((difference.score - s / np.sqrt(variance))[inner]) < 0.15
    flux_scale = np.mean(fn**2 * fr**2 * abs(pn * pr) ** 2 / delta)
    assert np.median(
        (difference.flux_error * flux_scale / np.sqrt(variance))[inner]
    ) == pytest.approx(1, abs=0.05)


@all_methods
def test_subtract_noise_is_white_and_matches_variance(method):
    difference = subtract_static_pair(method)
    z = (difference.pixels / np.sqrt(difference.variance))[10:-10, 10:-10]
    assert np.std(z) == pytest.approx(1, abs=0.03)
    assert abs(np.mean(z[1:] * z[:-1])) < 0.02  # 0.07 without decorrelation


@pytest.mark.parametrize(
    ("method", "correlated"),
    [*((method, False) for method in METHODS), ("zackay", True), ("hotpants", True)],
)
def test_subtract_score_has_unit_variance_on_sky_stars_and_galaxies(method, correlated):
    shape, (x, y, flux) = (512, 512), draw_stars(3, 150, 512, faintest=3e4, brightest=5e5)
    gx, gy, _ = draw_stars(4, 60, 512)
    frames = []
    for seed, fwhm, dx in ((1, 2.8, 0.4), (2, 3.7, 0)):
        signal = render_gaussians(shape, x + dx, y, flux, fwhm) + render_gaussians(
            shape, gx + dx, gy, np.full(60, 4e5), np.hypot(fwhm, 8)
        )
        frame = expose_frame(signal, seed)
        frames.append(
            replace(frame, pixels=ndimage.gaussian_filter(frame.pixels, 0.7 * correlated))
        )
    score = subtract_frames(method, *frames).score
    assert_unit_normal(score[10:-10:8, 10:-10:8], 62**2)
    for positions in ((x, y), (gx, gy)):
        inside = np.all((np.array(positions) > 10) & (np.array(positions) < 500), axis=0)
        assert_unit_normal(
            cut_stamps(score, positions[0][inside], positions[1][inside], 2)[:, ::2, ::2],
            2 * inside.sum(),
        )


@all_methods
def test_subtract_varying_psf_raises_order_without_artifacts(method):
    shape, (x, y, flux) = (512, 512), draw_stars(5, 250, 512)
    changes = np.array([(40, 40, 3e4), (470, 470, 3e4), (256, 256, 3e4)])
    positions = (
        np.append(x, changes[:, 0]),
        np.append(y, changes[:, 1]),
        np.append(flux, changes[:, 2]),
    )
    new = expose_frame(
        render_gaussians(
            shape, *positions, 3.1 + 1.2 * (positions[0] / 512) ** 2 + 0.3 * positions[1] / 512
        ),
        2,
    )
    ref = expose_frame(render_gaussians(shape, x, y, flux, 2.6), 1)
    difference = subtract_frames(method, ref, new)
    candidates = detect(difference, 5.6)  # noise exceeds 5σ in 20% of frames, 5.6σ in 1%
    assert difference.quality.spatial_order >= 2 and len(candidates) == 3
    assert np.all(np.abs(candidates["flux"] - 3e4) < 4 * candidates["flux_err"] + 0.02 * 3e4)
    assert subtract_static_pair(method).quality.spatial_order == 0


@all_methods
def test_subtract_three_stars_detects_transient(method):
    field = [40.2, 150.7, 90.1], [50.5, 60.1, 160.8], [8e4, 5e4, 1e5]
    ref = expose_frame(render_gaussians((200, 200), np.add(field[0], 3.4), *field[1:], 2.8), 1)
    new = expose_frame(
        render_gaussians((200, 200), *field, 3.8)
        + render_gaussians((200, 200), [120], [120], [6000], 3.8),
        2,
    )
    candidates = detect(subtract_frames(method, ref, new))
    assert len(candidates) == len(select_near(candidates, 120, 120)) == 1


@all_methods
def test_subtract_transient_on_galaxy_core_has_unbiased_flux(method):
    def render_galaxy(fwhm):
        widths = np.hypot(fwhm, [4, 12, 40, 110])
        return render_gaussians(
            (320, 320), np.full(4, 160.2), np.full(4, 150.6), [1e5, 6e5, 3e6, 8e6], widths
        )

    ref, new = make_plain_pair(count=30, changes=[(160.2, 150.6, 12000)])
    rng = np.random.default_rng(8)
    ref.pixels[:] += rng.poisson(render_galaxy(2.6))
    new.pixels[:] += rng.poisson(render_galaxy(3.6))
    candidates = detect(subtract_frames(method, ref, new))
    assert len(candidates) == 1
    assert select_near(candidates, 160.2, 150.6)["flux"][0] == pytest.approx(
        12000, abs=4 * candidates["flux_err"][0]
    )


@matching_types
def test_subtract_bright_transient_does_not_bias_background(method):
    simulation = simulate_pair(
        Config(seed=2, size=400, transients=0, hostless=1, min_snr=1200, max_snr=1200)
    )
    difference = subtract_frames(method, simulation.ref, simulation.new)
    assert len(detect(difference)) == 1
    y, x = np.mgrid[:400, :400]
    distance = np.hypot(x - simulation.truth["x"], y - simulation.truth["y"])
    ring = difference.score[(distance > 35) & (distance < 70) & (difference.mask == 0)]
    assert ring.mean() > -5 / np.sqrt(ring.size / 50)


@matching_types
def test_subtract_flux_limit_is_five_sigma_of_blank_fluxes(method):
    difference = subtract_frames(method, *make_plain_pair(size=512, count=60))
    y, x = np.mgrid[15:500:12, 15:500:12].reshape(2, -1) + 0.3
    flux = measure_psf_fluxes(difference, x, y).flux
    assert_unit_normal(5 * flux / difference.quality.flux_limit, len(x))


@all_methods
def test_subtract_bright_transients_do_not_bias_flux_ratio(method):
    x, y, flux = draw_stars(0, 40, 320)
    changes = np.column_stack([x, y, flux * np.linspace(1, 20, 40)])[:24]
    ratio = subtract_frames(method, *make_plain_pair(count=40, changes=changes)).quality.flux_ratio
    assert ratio == pytest.approx(1, abs=0.03)


@all_methods
def test_subtract_inconsistent_fluxes_raises_data_error(method):
    x, y, flux = draw_stars(0, 80, 320, faintest=2e4)
    scrambled = flux * 10 ** np.random.default_rng(1).uniform(-1, 1, 80)
    frames = [
        expose_frame(render_gaussians((320, 320), x, y, f, 3), seed)
        for seed, f in enumerate((flux, scrambled))
    ]
    with pytest.raises(DataError, match="flux ratios of their stars scatter"):
        subtract_frames(method, *frames)


@all_methods
def test_subtract_adverse_simulation_meets_quality_limits(method, adverse_pair):
    simulation, pair = adverse_pair
    metrics = pairs.evaluate_difference(METHODS[method](pair), simulation.truth)
    assert metrics.artifacts <= 6 and metrics.detected_count >= 0.97 * metrics.expected_count
    assert abs(metrics.bias) < 0.02 and metrics.unmasked_fraction > 0.995
    assert_unit_normal(metrics.pulls - metrics.pulls.mean(), len(metrics.pulls))


@all_methods
def test_subtract_returns_kernel_only_for_kernel_methods(method):
    difference = subtract_static_pair(method)
    if METHODS[method] is zackay:
        assert difference.kernel is None
    else:
        expected = 0.7 * render_gaussians((3, 3), [1], [1], [1], np.sqrt(3.6**2 - 2.6**2 - 0.68**2))
        center = slice(difference.kernel.radius - 1, difference.kernel.radius + 2)
        assert difference.kernel.terms[0][center, center].sum() == pytest.approx(
            expected.sum(), rel=0.05
        )


@pytest.fixture(scope="module")
def adverse_pair():
    simulation = simulate_pair(pairs.make_test_configs(77)[0])
    return simulation, align(simulation.ref, simulation.new)


def add_signal(frame, signal):
    return replace(
        frame, pixels=frame.pixels + np.random.default_rng(9).poisson(signal).astype("f4")
    )


@pytest.mark.parametrize("sky", ["slope", "fringes"])
@matching_types
def test_subtract_sky_difference_causes_no_artifacts(method, sky):
    y, x = np.mgrid[:320, :320]
    signal = 5.0 * x if sky == "slope" else 15 + 15 * np.sin((x + 0.5 * y) / 10)
    ref, new = make_plain_pair(changes=[(100, 60, 6000)])
    difference = subtract_frames(method, ref, add_signal(new, signal))
    candidates = detect(difference, 5.6)
    assert len(candidates) == len(select_near(candidates, 100, 60)) == 1
    assert difference.quality.noise_scale < 1.25


@all_methods
def test_subtract_vignetting_causes_no_artifacts(method):
    x, y, flux = draw_stars(0, 120, 320)
    dimmed = flux * (1 - 0.3 * ((x - 160) ** 2 + (y - 160) ** 2) / 51200)
    ref, new = (
        expose_frame(render_gaussians((320, 320), x, y, f, w), n)
        for n, f, w in ((1, flux, 2.6), (2, dimmed, 3.6))
    )
    assert len(detect(subtract_frames(method, ref, new), 5.6)) == 0


@all_methods
def test_subtract_cloud_gives_unbiased_fluxes_and_calibrated_errors(method):
    def compute_transmission(x, y):
        return 1 - 0.4 * np.exp(-((x - 150) ** 2 + (y - 250) ** 2) / (2 * 90**2))

    shape, (x, y, flux) = (400, 400), draw_stars(6, 240, 400, faintest=1e4)
    neighbor_distance = np.sort(np.hypot(x - x[:, None], y - y[:, None]), axis=1)[:, 1]
    is_inside = (np.minimum(x, y) > 15) & (np.maximum(x, y) < 385)
    variables = np.flatnonzero((neighbor_distance > 12) & is_inside)[:30]
    change = np.zeros_like(flux)
    change[variables] = 0.5 * flux[variables] * np.resize([1, -1], 30)
    transmission = compute_transmission(x, y)
    ref = expose_frame(render_gaussians(shape, x, y, flux, 2.6), 1)
    new = expose_frame(render_gaussians(shape, x, y, (flux + change) * transmission, 3.6), 2)
    difference = subtract_frames(method, ref, new)
    assert len(detect(difference, 5.6)) == len(variables) == 30

    # Fluxes are in the new frame's units.
    expected = (change * transmission)[variables]
    measured = measure_psf_fluxes(difference, x[variables], y[variables])
    assert np.median(measured.flux / expected) == pytest.approx(1, abs=0.02)
    pulls = (measured.flux - expected) / measured.error
    assert_unit_normal(pulls, len(pulls))


@all_methods
def test_subtract_supernova_on_bright_host_has_unbiased_flux(method):
    frames = []
    for seed, fwhm in ((1, 3.0), (2, 4.0)):
        signal = render_gaussians(
            (300, 300), [50, 240, 90, 220], [60, 70, 250, 230], np.full(4, 6e4), fwhm
        )
        signal += render_gaussians(
            (300, 300), [150] * 3, [150] * 3, [3e5, 1e6, 2e6], np.hypot(fwhm, [2, 9, 30])
        )
        frames.append(
            expose_frame(
                signal + (seed == 2) * render_gaussians((300, 300), [158], [150], [3e4], fwhm), seed
            )
        )
    candidates = select_near(detect(subtract_frames(method, *frames)), 158, 150)
    assert candidates["flux"][0] == pytest.approx(3e4, abs=4 * candidates["flux_err"][0])


@all_methods
def test_subtract_without_stars_measures_psf_from_transients(method):
    x, y, _ = draw_stars(2, 14, 300)
    sizes = np.linspace(4, 9, 14)
    ref, new = (
        render_gaussians((300, 300), x, y, np.full(14, 6e4), np.hypot(w, sizes)) for w in (2.0, 2.4)
    )
    new += render_gaussians((300, 300), [40.3, 200.6], [270.2, 30.4], [12000, 12000], 2.4)
    candidates = detect(subtract_frames(method, expose_frame(ref, 1), expose_frame(new, 2)))
    assert len(candidates) == 2
    # A PSF from two stars has a 5% normalization error.
    np.testing.assert_allclose(candidates["flux"], 12000, rtol=0.1)


@matching_types
def test_subtract_guiding_ghosts_are_not_detected(method):
    changes = [(100.3, 60.6, 4000), (250.5, 200.5, 40000)]
    ref, new = make_plain_pair(changes=changes)
    x, y, flux = draw_stars(0, 120, 320)
    new.pixels[:] += render_gaussians((320, 320), x + 27, y - 9, 0.04 * flux, 3.6)
    candidates = detect(subtract_frames(method, ref, new))
    assert np.sum(0.04 * flux > 8 * candidates["flux_err"].min()) > 10
    assert [len(select_near(candidates, x, y)) for x, y, _ in changes] == [1, 1]
    assert len(candidates) <= 3  # allows one blended or off-frame star


@pytest.mark.parametrize("step", [0.6, 0.8, 1.2])
@matching_types
def test_subtract_slow_moving_object_detects_both_lobes(method, step):
    ref, new = make_plain_pair(seeing=(3.0, 3.4), count=60)
    ref.pixels[:] += render_gaussians((320, 320), [160.0], [60.0], [1e5], 3.0)
    new.pixels[:] += render_gaussians((320, 320), [160 + 3.4 * step], [60.0], [1e5], 3.4)
    candidates = detect(subtract_frames(method, ref, new), 20)
    assert candidates["sign"][np.argsort(candidates["x"])].tolist() == [-1, 1]
    assert candidates["x"].mean() == pytest.approx(160 + 1.7 * step, abs=0.3)


@matching_types
def test_subtract_transient_near_reference_bleed_stays_significant(method):
    def measure_snr(bleed):
        ref, new = make_plain_pair(count=60, changes=[(168, 60, 1e5)])
        ref.pixels[40:80, 160] += bleed
        return select_near(
            detect(subtract_frames(method, replace(ref, saturation=6e4), new)), 168, 60
        )["snr"][0]

    assert measure_snr(6e4) > 0.5 * measure_snr(0)


@matching_types
def test_subtract_common_stellar_offset_is_not_detected(method):
    ref, new = make_plain_pair(seeing=(3.0, 3.4), count=60)
    x, y = np.array([150.0, 172, 150, 172]), np.array([50.0, 50, 72, 72])
    ref.pixels[:] += render_gaussians((320, 320), x, y, np.full(4, 1e5), 3.0)
    new.pixels[:] += render_gaussians((320, 320), x + 2.0, y, np.full(4, 1e5), 3.4)
    assert len(detect(subtract_frames(method, ref, new), 20)) == 0


@all_methods
def test_subtract_variables_among_few_stars_cause_no_flux_gradient(method):
    simulation = simulate_pair(
        Config(
            seed=3766750174181235775,
            size=559,
            aperture=2.5,
            ref_seeing=0.4028,
            new_seeing=0.816,
            plate_scale=0.1457,
            exposure=16.5961,
            ref_exposure=120.3394,
            new_sky=20.0,
            transparency=0.9268,
            gain=1.9442,
            saturation=34642.2202,
            star_slope=0.2851,
            stars=41,
            brightest_star=15.496,
            faintest_star=21.4382,
            galaxies=49,
            faintest_galaxy=21.6458,
            transients=7,
            faintest_host=20.1458,
            min_host_contrast=-3.0,
            max_host_distance=3.0,
            core_transients=2,
            hostless=10,
            bright_transients=2,
            fading=16,
            variables=11,
            min_snr=4.0,
            max_snr=200.0,
            shift_x=14.0409,
            shift_y=6.0259,
            rotation=-112.7622,
            distortion=-0.4909,
            moffat_beta=2.5,
            new_ellipticity=0.1803,
            trail=2.8212,
            spikes=0.0,
            spike_angle=44.8202,
            sky_gradient=0.0474,
            vignetting=0.2721,
            cosmic_rays=7,
            satellites=1,
        )
    )
    assert simulation.config.variables > simulation.config.stars / 4
    candidates = detect(subtract_frames(method, simulation.ref, simulation.new), 10)
    on_stars = np.isin(
        simulation.artifact_kinds(candidates["x"], candidates["y"]), ["star", "galaxy"]
    )
    assert np.sum(on_stars & (match_truth(candidates, simulation.truth, 5) < 0)) <= 3
