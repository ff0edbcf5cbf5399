"""Command-line and file compatibility with HOTPANTS."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from pytest import approx

from dia_tools.numerics.robust import compute_mad_sigma

BASIC = "-inim new.fits -tmplim ref.fits -outim diff.fits"
LAUNCHER = Path(__file__).parents[2] / "bin" / "dia-hotpants"
INNER = np.s_[20:-20, 20:-20]


def test_separate_output_files_are_consistent(shell, write_files, field, tmp_path):
    outputs = "-oci c.fits -ond s.fits -oni n.fits -omi m.fits.gz -oki k.fits -savexy xy"
    line = f"dia-hotpants {BASIC} {outputs} -tg 2 -ig 2 -tr 6 -ir 6 -R 8.5 -rss 12 -nrx 2 -ft 20"
    assert "region 1: template convolved" in shell(line).stderr
    difference, header = fits.getdata(tmp_path / "diff.fits", header=True)
    expected = {
        "OBSERVER": "new",
        "DIFFCMD": line,
        "TARGET": "new.fits",
        "TEMPLATE": "ref.fits",
        "PHOTNORM": "t",
        "NREGION": 2,
        "MASKVAL": 1e-30,
        "REGION00": "[1:140,1:240]",
        "REGION01": "[140:280,1:240]",
        "CONVOL01": "TEMPLATE",
        "KERINFO": False,
        "KERFILE": "k.fits",
    }
    table_header = fits.getheader(tmp_path / "k.fits", 1)
    keys = "NGAUSS", "DGAUSS1", "SGAUSS1", "CKORDER", "BGORDER"
    expected |= {key: table_header[key] for key in keys} | {"FWKERN": 17}
    assert {key: header[key] for key in expected} == expected
    assert re.fullmatch(r"\d\.\d{4}", header["KSUM00"])
    assert float(header["KSUM01"]) == approx(field.ratio, rel=0.01)
    for key in ("DSIG01", "DSIGE01"):
        assert float(header[key]) == approx(field.noise / field.ratio, rel=0.03)
    assert [float(header[key]) for key in ("X2NRM01", "FSIG01")] == approx([1, 1], abs=0.06)
    convolved, scaled, noise = (fits.getdata(tmp_path / f"{name}.fits") for name in "csn")
    np.testing.assert_allclose((scaled * noise)[INNER], difference[INNER], rtol=1e-5)
    np.testing.assert_allclose((convolved + difference)[INNER], field.new[INNER] / 0.8, rtol=0.01)
    mask = fits.getdata(tmp_path / "m.fits.gz")
    assert (tmp_path / "m.fits.gz").read_bytes()[:2] == b"\x1f\x8b"
    assert mask.dtype == np.uint16 and list(mask[50, 7:9]) == [0x8000, 0]
    assert np.array_equal(difference == np.float32(1e-30), noise == 0)
    assert Table.read(tmp_path / "k.fits").colnames == ["Region0", "Region1"]
    boxes = re.findall(r"image;box\( *(\d+), *(\d+),25,25\)", (tmp_path / "xy").read_text())
    offsets = np.abs(np.array(boxes, float)[:, None] - 1 - field.stars).max(axis=2).min(axis=1)
    assert len(boxes) >= len(field.stars) and offsets.max() < 0.6
    assert (tmp_path / "xy.all").exists() and (tmp_path / "xy.skipped").exists()
    if shutil.which("fitsverify"):
        shell("fitsverify -q *.fits")


@pytest.mark.parametrize("program", [LAUNCHER, Path(sysconfig.get_path("scripts"), "dia-hotpants")])
def test_stdpipe_arguments_work_through_hotpants_symlink(
    shell, write_files, field, tmp_path, program
):
    (tmp_path / "hotpants").symlink_to(program)
    mask = np.zeros(field.new.shape, np.uint16)
    mask[52:55, 52:55] = 1
    sigma = np.sqrt(field.new.astype(float) / 2 + 9)
    write_files(new=field.new - 900.0, ref=field.ref - 400.0, imask=mask, tmask=0 * mask, err=sigma)
    np.savetxt(tmp_path / "objects.xy", [*field.stars + 1, field.transient], fmt="%.1f")
    shell(
        f"./hotpants {BASIC} -savexy stamps.reg -imi imask.fits -tmi tmask.fits -il -214.7 "
        "-iu 20190.2 -tl -145.1 -tu 20450.8 -tuk 20450.8 -n i -allm -c t -hki -nrx 1 -nry 1 -ko 0 "
        "-bgo 0 -v 2 -ini err.fits -ng 3 6 0.6 4 1.2 2 2.4 -r 12 -rss 16 -ig 2 -tg 1000 "
        "-ssf objects.xy >/dev/null 2>/dev/null"
    )
    with fits.open(tmp_path / "diff.fits") as hdus:
        difference, convolved, scaled, noise = (hdu.data[INNER] for hdu in hdus[:4])
        np.testing.assert_allclose(difference + convolved, field.new[INNER] - 900, atol=0.01)
        assert np.median(noise) == approx(field.noise, rel=0.03)
        assert compute_mad_sigma(scaled) == approx(1, abs=0.04)
        assert hdus[0].header["KERINFO"] and hdus[4].header["FWKERN"] == 25
        assert hdus[4].data["Region0"][1] == approx(field.ratio, rel=0.005)
    assert len((tmp_path / "stamps.reg").read_text().splitlines()[1:]) >= len(field.stars)


def test_stdpipe_runs_command(field, tmp_path, monkeypatch):
    subtraction = pytest.importorskip("stdpipe.subtraction")
    (tmp_path / "hotpants").symlink_to(LAUNCHER)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    difference, convolved, noise, header = subtraction.run_hotpants(
        field.new,
        field.ref,
        err=True,
        template_err=True,
        image_fwhm=4.0,
        template_fwhm=2.8,
        image_gain=2,
        template_gain=2,
        get_convolved=True,
        get_noise=True,
        get_header=True,
    )
    assert header["SOFTNAME"] == "dia-hotpants"
    np.testing.assert_allclose((difference + convolved)[INNER], field.new[INNER], rtol=1e-5)
    assert compute_mad_sigma(difference[INNER] / noise[INNER]) == approx(1, abs=0.05)


def test_regions_area_stamp_files_and_integers(shell, write_files, field, tmp_path):
    (tmp_path / "regions").write_text("0:139,0:239\n140:279,0:239\n")
    lines = [f"{x + 1} {y + 1} 17.2" for x, y in field.stars[::2]]
    (tmp_path / "stars").write_text("\r\n".join(["20 2", "x y", *lines]))
    line = "-rf regions -gd 0 0 10 230 -cmp stars -afssc 0 -savexy xy -nim -sht -obs 0.5 -fi -7"
    assert shell(f"dia-hotpants {BASIC} {line} -n i -v 0").stderr == ""
    with fits.open(tmp_path / "diff.fits") as hdus:
        assert [hdu.header["BITPIX"] for hdu in hdus] == [16, -32]
        assert hdus[0].header["REGION01"] == "[141:280,11:230]"
        assert np.all(hdus[0].data[:20] == -7)
        assert compute_mad_sigma(hdus[0].data[30:-30, 20:-20]) == approx(field.noise, rel=0.05)
    assert (tmp_path / "xy").read_text().count("box") == len(lines)
    shell(f"dia-hotpants {BASIC} -rkw REG 1")
    assert fits.getval(tmp_path / "diff.fits", "REGION00") == "[1:140,1:240]"


@pytest.mark.parametrize("card", ["REG 2", "MISSING 1"])
def test_missing_region_card_selects_entire_frame(shell, write_files, tmp_path, card):
    shell(f"dia-hotpants {BASIC} -rkw {card}")
    header = fits.getheader(tmp_path / "diff.fits")
    assert header[f"REGION{header['NREGION'] - 1:02}"] == "[1:280,1:240]"


@pytest.mark.parametrize(
    ("suffix", "box"),
    [
        ("+1", np.s_[:, :]),
        ("[1][11:210,21:220]", np.s_[20:220, 10:210]),
        ("[11:210,*]", np.s_[:, 10:210]),
    ],
)
def test_cfitsio_names_select_extension_and_section(shell, field, tmp_path, suffix, box):
    planes = {"new": field.new, "ref": field.ref, "sigma": np.sqrt(field.new / 2 + 9)}
    planes["mask"] = np.pad(np.ones((1, 1), np.int16), ((52, 187), (52, 227)))
    header = fits.Header({"CRPIX1": 50.0, "CRPIX2": 60.0, "CRVAL1": 10.0, "CRVAL2": 20.0})
    header.update(CTYPE1="RA---TAN", CTYPE2="DEC--TAN", CDELT1=-1e-4, CDELT2=1e-4)
    for name, values in planes.items():
        fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(values, header)]).writeto(tmp_path / name)
    inputs = f"-inim 'new{suffix}' -tmplim 'ref{suffix}' -ini 'sigma{suffix}' -imi 'mask{suffix}'"
    shell(f"dia-hotpants {inputs} -outim diff.fits -cim -omi m.fits -n i")
    difference, header = fits.getdata(tmp_path / "diff.fits", header=True)
    restored = difference + fits.getdata(tmp_path / "diff.fits", 1)
    np.testing.assert_allclose(restored[INNER], field.new[box][INNER], rtol=1e-5)
    assert np.array_equal(fits.getdata(tmp_path / "m.fits") & 1, planes["mask"][box])
    origin = 50 - header["CRPIX1"], 60 - header["CRPIX2"]
    assert origin == (box[1].start or 0, box[0].start or 0)


def test_output_is_independent_of_thread_count(shell, write_files, tmp_path):
    line = f"dia-hotpants {BASIC} -allm -hki -ko 1"
    shell(f"{line} --threads 1")
    expected = (tmp_path / "diff.fits").read_bytes()
    shell(f"{line} --threads=3")
    assert (tmp_path / "diff.fits").read_bytes() == expected


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("-nope", 2, "unknown flag -nope"),
        ("-n i extra", 2, "unexpected argument extra"),
        ("-ki kernel.fits", 2, "-ki is not supported"),
        ("-pca 1 basis.fits", 2, "-pca is not supported"),
        ("-ng 2 6 0.7 -v 0", 2, "'-ng'"),
        ("-c x", 2, "'-c'"),
        ("-tg nan", 2, "'-tg'"),
        ("-tl 5 -tu 4", 2, "-tl must be below -tu"),
        ("-oni ref.fits", 2, "is also an input"),
        ("-imi small.fits+0 -oni small.fits", 2, "is also an input"),
        ("-imi 'small.fits[1:31,*]'", 1, "1:31 must increase within 1:30"),
        ("-oni small.fits -nc", 1, "small.fits: exists"),
        ("-imi small.fits", 1, "small.fits: 30 × 20 pixels"),
        ("-ssf /dev/stdin", 1, "no line begins with two numbers"),
        ("-il 900 -oni noise.fits -savexy xy", 3, "new.fits: its lower valid limit masks the sky"),
    ],
)
def test_invalid_arguments_print_one_line_and_write_nothing(
    shell, write_files, tmp_path, flags, status, cause
):
    write_files(small=np.zeros((20, 30), np.int16))
    before = sorted(tmp_path.iterdir())
    (line,) = shell(
        f"dia-hotpants {BASIC} {flags}", status=status, stdin=b"x y"
    ).stderr.splitlines()
    assert cause in line
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.skipif(not shutil.which("hotpants"), reason="needs HOTPANTS")
def test_hotpants_reproduces_difference_from_kernel_table(shell, write_files, field, tmp_path):
    if b"dia-tools" in subprocess.run(["hotpants", "--version"], capture_output=True).stdout:
        pytest.skip("hotpants is dia-hotpants here")
    common = "-inim new.fits -tmplim ref.fits -c t -r 10 -tu 12000 -iu 12000 -ko 1 -bgo 1"
    shell(f"dia-hotpants {common} -outim actual.fits -omi actual_mask.fits -oki kernel.fits")
    shell(f"hotpants {common} -outim expected.fits -omi expected_mask.fits -ki kernel.fits")
    actual, expected, actual_mask, expected_mask = (
        fits.getdata(tmp_path / f"{name}.fits")
        for name in ("actual", "expected", "actual_mask", "expected_mask")
    )
    assert np.count_nonzero(actual_mask & 0x10) > 100
    assert np.count_nonzero(actual_mask != expected_mask) < 0.1 * np.count_nonzero(
        actual_mask & 0x10
    )
    assert np.std((actual - expected)[(actual_mask | expected_mask) == 0]) < 0.05 * field.noise


def test_manual_python_examples_run(write_files, field, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (LAUNCHER.parents[1] / "docs" / "migrating.md").read_text("utf-8"), {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert names["kernel"].sum() == approx(field.ratio, rel=0.01)
    assert names["flux"][field.transient[::-1]] == approx(field.flux, rel=0.05)
