"""Every command measures the same seeing on a frame whose artifacts resemble sharp stars."""

import re

import numpy as np
import pytest
from astropy.io import fits
from fields import draw_stars, expose_frame, make_plain_pair, render_gaussians
from harness.fixtures import CommandRunner

from dia_tools.core.table import Table
from dia_tools.io.simulations import save_frame, save_table
from dia_tools.io.tables import read_table
from dia_tools.numerics.stamps import cut_stamps, measure_fwhm

SHAPE, REF_FWHM, NEW_FWHM, ZERO_POINT = (400, 400), 8.0, 9.0, 25.0
# Artifact count and FWHM. The second set outnumbers the 40 stars.
ARTIFACTS = [(12, 3.0), (60, 2.6)]


@pytest.fixture(scope="module", params=ARTIFACTS, ids=str)
def runner(request, launcher, tmp_path_factory):
    (count, fwhm), directory = request.param, tmp_path_factory.mktemp("single_path")
    ref, new = make_plain_pair(400, 40, seeing=(REF_FWHM, NEW_FWHM))
    new.pixels[:] += render_gaussians(SHAPE, *draw_stars(8, count, 400, 2e4, 1e5), fwhm)
    save_frame(directory / "ref.fits", ref)
    save_frame(directory / "new.fits", new)
    x, y, flux = draw_stars(0, 40, 400)
    catalog = Table({"x": x, "y": y, "mag": ZERO_POINT - 2.5 * np.log10(flux)})
    save_table(directory / "stars.csv", catalog)
    return CommandRunner(launcher, directory)


def test_align_and_subtract_report_stellar_fwhm(runner):
    runner.run("dia-align ref.fits new.fits -o pair.fits")
    runner.run("dia-subtract pair.fits -o diff.fits")
    header = fits.getheader(runner / "diff.fits")
    assert (header["REFFWHM"], header["NEWFWHM"]) == pytest.approx((REF_FWHM, NEW_FWHM), rel=0.1)


@pytest.mark.parametrize("names", [("new", "ref"), ("ref", "new")])
def test_stack_weights_by_stellar_fwhm_in_either_order(runner, names):
    runner.run("dia-stack {}.fits {}.fits -o stack.fits".format(*names))
    history = str(fits.getheader(runner / "stack.fits")["HISTORY"])
    members = dict(zip(names, re.findall(r"fwhm=(\S+) w=(\S+)", history), strict=True))
    fwhm, weight = map(float, members["new"])
    assert fwhm == pytest.approx(NEW_FWHM, rel=0.1)
    assert weight == pytest.approx(REF_FWHM**2 / (REF_FWHM**2 + NEW_FWHM**2), abs=0.05)


def test_calibrate_recovers_zero_point(runner):
    runner.run("dia-calibrate new.fits --catalog stars.csv -o calibrated.fits")
    assert fits.getval(runner / "calibrated.fits", "MAGZP") == pytest.approx(ZERO_POINT, abs=0.05)


def test_hotpants_convolves_sharper_frame(runner):
    runner.run("dia-hotpants -inim new.fits -tmplim ref.fits -outim hotpants.fits")
    header = fits.getheader(runner / "hotpants.fits")
    assert header["CONVOL00"] == "TEMPLATE"
    assert float(header["KSUM00"]) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("runner", ARTIFACTS[:1], indirect=True, ids=str)
@pytest.mark.parametrize("source", ["stars", "psf"])
def test_inject_adds_sources_of_stellar_fwhm(runner, source):
    options = f"--source {source} --count 1 --min-snr 500 --max-snr 500"
    runner.run(f"dia-inject new.fits {options} --write-truth truth.csv -o fake.fits")
    added = fits.getdata(runner / "fake.fits") - fits.getdata(runner / "new.fits")
    truth = read_table(runner / "truth.csv")
    stamp = cut_stamps(added.astype(np.float32), truth["x"], truth["y"], 25)[0]
    assert measure_fwhm(stamp / stamp.sum()) == pytest.approx(NEW_FWHM, rel=0.1)


def test_inject_ambiguous_frame_requires_psf(launcher, tmp_path):
    x, y = np.array([(x, y) for x in (60, 150, 240, 330) for y in (70, 200, 330)], float).T
    signal = render_gaussians(SHAPE, x, y, 1e5, np.tile([3.0, 9.0], 6))
    save_frame(tmp_path / "new.fits", expose_frame(signal, 1, "new", gain=1.0))
    fits.writeto(tmp_path / "psf.fits", render_gaussians((15, 15), [7], [7], 1, 3.0))
    runner = CommandRunner(launcher, tmp_path)
    line = "dia-inject new.fits --source psf --write-truth truth.csv -o fake.fits"
    runner.assert_fails(line, "cannot be distinguished from artifacts", "--psf", status=3)
    runner.run(f"{line} --psf psf.fits")
