"""Comparison of injections with the simulator's rendering of the same sources."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from astropy.io import fits

from dia_tools.core.errors import DataError
from dia_tools.io.frames import read_frame
from dia_tools.io.simulations import save_frame
from dia_tools.io.tables import read_table
from dia_tools.numerics.stamps import cut_stamps, make_radii
from dia_tools.simulate import Config, simulate_pair
from dia_tools.simulate.inject import Injection, inject
from dia_tools.simulate.render import draw_sources


@cache
def simulate_field(**settings):
    config = Config(
        size=600, stars=200, faintest_star=18.5, transients=0, ref_seeing=2.4, ref_sky=19
    )
    return simulate_pair(replace(config, **settings))


def render_both(simulation, injection):
    frame, truth = inject(simulation.new, injection)
    true = np.zeros(frame.pixels.shape, np.float32)
    draw_sources(true, simulation.new_exposure.optics, truth["x"], truth["y"], truth["flux"], 1)
    return frame.pixels - simulation.new.pixels, true, truth


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        ("stars", {}),
        ("psf", {}),
        ("stars", {"gain": 3}),
        ("stars", {"new_seeing": 1.0}),
        ("stars", {"new_psf_variation": 0.3, "new_ellipticity": 0.2}),
    ],
)
def test_inject_matches_true_source_within_photon_noise(source, settings):
    simulation = simulate_field(**settings)
    added, true, _ = render_both(simulation, Injection(60, source, min_snr=10, max_snr=40))
    is_bright = true * simulation.config.gain > 50
    pulls = (added - true)[is_bright] / np.sqrt(true[is_bright] / simulation.config.gain)
    assert pulls.std() == pytest.approx(1, abs=0.1)
    assert added.sum() / true.sum() == pytest.approx(1, abs=0.02)


def test_inject_copies_no_sky_noise_or_neighbors():
    simulation = simulate_field(stars=900, faintest_star=20)
    added, true, truth = render_both(simulation, Injection(12, min_snr=100, max_snr=300))
    is_outer = make_radii(40) > 2 * simulation.new_exposure.optics.fwhm
    error, signal = (
        cut_stamps(p, truth["x"], truth["y"], 40)[:, is_outer] for p in (added - true, true)
    )
    sky_noise = simulation.new_exposure.noise
    assert np.max(np.abs(error) / np.sqrt(sky_noise**2 + 25 * signal)) < 1
    assert error[signal < 10].std() < 0.05 * sky_noise


def test_inject_reproduces_noise_correlation():
    added, true, _ = render_both(
        simulate_field(new_correlation=0.4), Injection(60, "psf", max_snr=30)
    )
    noise = (added - true) / np.sqrt(np.maximum(true, 1))
    is_bright = (true[:, 1:] > 10) & (true[:, 1:] < 100)
    assert np.corrcoef(noise[:, 1:][is_bright], noise[:, :-1][is_bright])[0, 1] == pytest.approx(
        0.4, abs=0.1
    )


def test_ideal_snr_matches_simulator():
    simulation = simulate_field(hostless=3)
    _, truth = inject(simulation.new, Injection())
    errors = [np.median(t["flux"] / t["snr_ideal"]) for t in (truth, simulation.truth)]
    assert len(truth) == 15 and errors[0] == pytest.approx(errors[1], rel=0.03)


def test_where_selects_galaxies_and_stars():
    simulation = simulate_field(galaxies=40, faintest_galaxy=18)
    _, truth = inject(simulation.new, Injection(30, where=("galaxies", "stars", "random")))
    for kind, hosts in (("host", simulation.galaxies), ("variable", simulation.stars)):
        fakes = truth.take(truth["kind"] == kind)
        distances = np.hypot(fakes["x"][:, None] - hosts["x"], fakes["y"][:, None] - hosts["y"])
        max_distance = 3 * hosts["radius"] / 0.7 + 1 if kind == "host" else 0.5
        assert len(fakes) >= 5 and np.mean((distances < max_distance).any(axis=1)) >= 0.8


def test_bright_fakes_saturate():
    frame, truth = inject(simulate_field().new, Injection(6, min_snr=2e4, max_snr=3e4))
    assert frame.pixels.max() == 60000 and truth["saturated"].all()


@pytest.mark.parametrize("unit", [1e-18, 1e5])
def test_inject_preserves_mask_and_updates_sigma(unit):
    new = simulate_field().new
    pixels, mask = new.pixels * np.float32(unit), np.zeros(new.pixels.shape, np.uint8)
    pixels[:, :200], mask[:200] = np.nan, 2
    sigma = np.sqrt(new.pixels + 25) * np.float32(unit)
    meta = replace(new.meta, gain=None, saturation=None)
    frame, truth = inject(
        replace(new, pixels=pixels, mask=mask, sigma=sigma, meta=meta), Injection()
    )
    assert truth["x"].min() > 200 and truth["y"].min() > 200
    assert frame.mask is mask and np.array_equal(np.isnan(frame.pixels), np.isnan(pixels))
    added_variance = (frame.sigma / unit).astype(float) ** 2 - (sigma / unit).astype(float) ** 2
    assert added_variance.sum() == pytest.approx(truth["flux"].sum() / unit, rel=0.1)


def test_inject_without_stars_or_space_raises_data_error():
    with pytest.raises(DataError, match="no star"):
        inject(simulate_field(size=100, stars=0, galaxies=0).new, Injection())
    with pytest.raises(DataError, match="of 5000 injections fit"):
        inject(simulate_field().new, Injection(5000))


def test_pipe_detects_all_injected_sources(shell, tmp_path):
    save_frame(tmp_path / "ref.fits", simulate_field().ref)
    save_frame(tmp_path / "new.fits", simulate_field().new)
    fits.setval(tmp_path / "new.fits", "OBSERVER", value="Ada")
    shell("dia-inject new.fits --min-snr 10 --write-truth t.csv -o fake.fits")
    for line in (
        "dia-inject --min-snr 10 --write-truth u.csv < new.fits > again.fits && cmp t.csv u.csv",
        "dia-subtract ref.fits fake.fits | dia-detect | dia-score --truth t.csv > score.csv",
    ):
        shell(line, forked=True)
    assert read_table(tmp_path / "score.csv")["tp"][0] == 15
    fake = read_frame(str(tmp_path / "fake.fits")).meta
    assert (
        set(read_table(tmp_path / "t.csv")["image_id"])
        == {fake.image_id}
        != {simulate_field().new.meta.image_id}
    )
    assert fake.header["OBSERVER"] == "Ada" and fake.wcs is not None
    assert (
        "must satisfy"
        in shell("dia-inject new.fits --min-snr 200 --write-truth v.csv -o v", status=2).stderr
    )
    assert not list(tmp_path.glob("v*"))


def test_positions_differ_between_frames(data):
    first, second = (
        inject(read_frame(str(path)), Injection())[1] for path in sorted(data.glob("toros/*.fit"))
    )
    assert np.hypot(first["x"] - second["x"], first["y"] - second["y"]).min() > 10


def test_inject_given_positions_and_magnitudes_are_exact(shell, tmp_path):
    simulation = simulate_field(size=200, stars=30)
    save_frame(tmp_path / "new.fits", simulation.new)
    ra, dec = simulation.new.meta.wcs.to_sky(np.array([80.3, 1.0]), np.array([120.8, 5.0]))
    catalog = "RA;Dec;mag\n" + "".join(f"{a};{d};17\n" for a, d in zip(ra, dec, strict=True))
    line = "dia-inject new.fits --write-truth truth.csv -o fake.fits"
    shell(f"{line} --catalog -", stdin=catalog.encode())
    truth = read_table(tmp_path / "truth.csv")
    assert (truth["x"], truth["mag"]) == (
        pytest.approx([80.3, 1], abs=1e-3),
        pytest.approx([17, 17]),
    )
    shell(f"{line} --at 81.3,121.8 --mag 16")
    added = (read_frame(str(tmp_path / "fake.fits")).pixels - simulation.new.pixels)[
        100:140, 60:100
    ]
    assert simulation.new.meta.zero_point - 2.5 * np.log10(added.sum()) == pytest.approx(
        16, abs=0.03
    )
    centroid = [np.sum(added * axis) / added.sum() for axis in np.mgrid[100:140, 60:100]]
    assert centroid == pytest.approx([120.8, 80.3], abs=0.1)
    assert "no data at position 1" in shell(f"{line} --at 900,1", status=1).stderr
    assert "2 times for 15" in shell(f"{line} --mag 17 --mag 18", status=2).stderr
