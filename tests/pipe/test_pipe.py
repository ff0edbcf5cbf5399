"""End-to-end tests of the commands, connected by pipes."""

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from harness.fixtures import CommandRunner, parse_rows

from dia_tools.subtract import DEFAULT_METHOD, METHODS

PLANES = ["DIFF", "DIFF_VAR", "DIFF_MASK", "DIFF_PSF", "SCORE", "SCI", "REF", "FLUX_ERR"]


@pytest.fixture(scope="module")
def runner(launcher, tmp_path_factory):
    runner = CommandRunner(launcher, tmp_path_factory.mktemp("pipe"))
    runner.run("dia-simulate -o . --size 600 --seed 4 --cosmic-rays 10")
    runner.run("dia-align ref.fits new.fits --threads 1 -o pair.fits")
    pair = (runner / "pair.fits").read_bytes()
    for method in METHODS:
        runner.run(f"dia-subtract --method {method} --threads 1 -o {method}.fits", pair)
    (runner / "diff.fits").symlink_to(f"{DEFAULT_METHOD}.fits")
    return runner


@pytest.mark.parametrize("method", METHODS)
def test_pipe_finds_transients_and_writes_standard_fits(runner, method):
    output = runner.run(f"dia-detect {method}.fits")
    for line in ("dia-features", "dia-classify", "dia-score --truth truth.csv --min-snr 7"):
        output = runner.run(line, output)
    (score,) = parse_rows(output)
    assert float(score["precision"]) >= 0.9 and float(score["recall"]) >= 0.9
    with fits.open(runner / f"{method}.fits") as hdus:
        assert [hdu.name for hdu in hdus if hdu.name in PLANES] == PLANES
        assert ("KERNEL" in hdus) == (method != "zackay")
        assert all(np.isfinite(hdu.data).all() for hdu in hdus)
        assert hdus["DIFF_PSF"].data.sum() == pytest.approx(1)
        for keyword in ("REGSCAT", "FLUXRAT", "STARCHI2", "MASKFRAC", "FLUXLIM", "MAGLIM"):
            assert hdus[0].header[keyword] >= 0
    runner.verify_fits("ref.fits", "new.fits", "pair.fits", f"{method}.fits")


def test_shell_pipe_matches_stages_on_files(runner, shell_in):
    expected = runner.run(
        "dia-classify", runner.run("dia-features", runner.run("dia-detect diff.fits"))
    )
    line = "dia-align ref.fits new.fits | dia-subtract | dia-detect | dia-features | dia-classify"
    assert shell_in(line, runner.directory, forked=True).stdout == expected


def test_align_bytes_are_independent_of_threads_and_paths(runner):
    pair = runner.run("dia-align ./ref.fits new.fits --threads 5")
    assert pair == (runner / "pair.fits").read_bytes()


@pytest.mark.parametrize("method", METHODS)
def test_subtract_bytes_are_independent_of_threads(runner, method):
    pair, expected = ((runner / f"{name}.fits").read_bytes() for name in ("pair", method))
    assert runner.run(f"dia-subtract --method {method} --threads 3", pair) == expected


def test_subtract_two_frames_gives_candidates_of_pair_at_fits_positions(runner):
    output = runner.run("dia-detect", runner.run("dia-subtract ref.fits new.fits"))
    assert output == runner.run("dia-detect diff.fits")
    strongest = parse_rows(output)[0]
    x, y = float(strongest["x"]), float(strongest["y"])
    truth = parse_rows((runner / "truth.csv").read_bytes())
    assert min(np.hypot(float(row["x"]) - x, float(row["y"]) - y) for row in truth) < 0.1
    sky = WCS(fits.getheader(runner / "new.fits"), fix=False).all_pix2world(x, y, 1)
    assert (float(strongest["ra"]), float(strongest["dec"])) == pytest.approx(
        np.array(sky), abs=1e-6
    )
    assert (strongest["method"], strongest["image_id"]) == (DEFAULT_METHOD, truth[0]["image_id"])


def test_detect_threshold_is_minimum_absolute_snr(runner):
    candidates = parse_rows(runner.run("dia-detect diff.fits --threshold 3.5"))
    snr = np.array([float(row["snr"]) for row in candidates])
    assert 3.5 <= np.abs(snr).min() < 3.6 and snr.min() < 0 < snr.max()


def test_subtract_large_pipe_matches_file_and_reports_truncation(launcher, tmp_path, shell):
    runner = CommandRunner(launcher, tmp_path)
    # A plane over 16 MiB is spooled with preallocation.
    sources = "--stars 60 --faintest-star 17 --galaxies 0 --transients 0 --hostless 3"
    runner.run(f"dia-simulate -o . --size 2100 {sources}")
    runner.run("dia-align ref.fits new.fits -o pair.fits")
    runner.run("dia-subtract pair.fits -o diff.fits")
    expected = runner.run("dia-detect diff.fits --threads 2")
    assert len(parse_rows(expected)) >= 2
    line = "cat pair.fits | dia-subtract --threads 2 | dia-detect --threads 1"
    assert shell(line, forked=True).stdout == expected
    line = "head -c 9000000 pair.fits | dia-subtract --threads 2 > /dev/null"
    assert "truncated at byte 9000000" in shell(line, status=1, forked=True).stderr
