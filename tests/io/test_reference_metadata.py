"""What a difference takes from its reference's header: the zero point, and a filter warning."""

import numpy as np
import pytest
from astropy.io import fits
from harness.fixtures import get_columns, parse_rows


def write_uncalibrated_frame(runner, name, throughput, **cards):
    pixels, header = runner.read_frame()
    del header["MAGZP"]
    header.update(GAIN=header["GAIN"] / throughput, **cards)
    fits.writeto(runner / name, throughput * pixels, header)


def test_difference_inherits_zero_point_of_reference(runner):
    expected = get_columns(parse_rows((runner / "candidates.csv").read_bytes()), "mag")
    expected += 2.5 * np.log10(fits.getval(runner / "diff.fits", "FLUXRAT"))  # true ratio: 1
    fits.setval(runner / "ref.fits", "ZPERR", value=0.03)
    for name, throughput in (("a", 0.5), ("b", 0.25)):
        write_uncalibrated_frame(runner, f"{name}.fits", throughput)
        runner.run(f"dia-subtract ref.fits {name}.fits -o {name}.diff")
    actual = get_columns(parse_rows(runner.run("dia-detect a.diff")), "mag")
    np.testing.assert_allclose(actual, expected, atol=0.003)
    # The reference's error is common to the epochs, so it does not average down.
    rows = parse_rows(runner.run("dia-phot a.diff b.diff --at 60,60"))
    assert get_columns(rows, "zp_err") == pytest.approx(0.03, abs=1e-3)


def test_difference_of_two_bands_names_both_and_has_no_zero_point(runner):
    write_uncalibrated_frame(runner, "a.fits", 1, FILTER="z")
    result = runner.launcher.run("dia-subtract ref.fits a.fits -o out.fits", runner.directory)
    assert result.status == 0 and "a.fits has filter 'z' and ref.fits has 'r'" in result.stderr
    assert "MAGZP" not in fits.getheader(runner / "out.fits")
