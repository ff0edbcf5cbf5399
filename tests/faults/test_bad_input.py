"""Every command answers bad input with one error line, the documented status and no output."""

import gzip
import json
import zipfile

import numpy as np
import pytest
from astropy.io import fits
from harness import field
from harness.fixtures import parse_rows

FRAME_READERS = field.READERS["new.fits"]
METHODS = ("zackay", "bramich", "hotpants")


@pytest.mark.parametrize(("name", "line"), field.USES)
def test_commands_reject_missing_empty_or_wrong_type_input(runner, name, line):
    (runner / "empty").touch()
    (runner / "png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 20)
    (runner / "directory").mkdir()
    wrong_stage_files = {"new.fits": "diff.fits", "pair.fits": "new.fits", "diff.fits": "pair.fits"}
    wrong_format_file = "candidates.csv" if name.endswith((".fits", ".npz")) else "diff.fits"
    for bad_path in (
        "absent",
        "empty",
        "png",
        "directory",
        wrong_format_file,
        wrong_stage_files.get(name),
    ):
        # dia-report treats any FITS file among its arguments as a difference.
        if bad_path and not (
            line.startswith("dia-report") and bad_path.endswith((".csv", "diff.fits"))
        ):
            runner.assert_fails(line.format(bad_path), bad_path)
    runner.assert_fails(line.format("-"), "standard input", "empty")


def test_batch_rejects_invalid_manifest(runner):
    (runner / "empty").touch()
    for bad_path in ("absent", "empty", "diff.fits", "truth.csv"):
        runner.assert_fails(f"dia-batch plan --manifest {bad_path} -o work", bad_path)


def test_error_names_skipped_stage(runner):
    runner.assert_fails("dia-detect pair.fits", "dia-subtract")
    runner.assert_fails("dia-classify candidates.csv", "dia-features")
    runner.assert_fails("dia-features truth.csv", "truth.csv")


@pytest.mark.parametrize("name", ["new.fits", "pair.fits", "diff.fits"])
def test_commands_reject_truncated_fits(runner, name):
    content = (runner / name).read_bytes()
    with fits.open(runner / name) as hdus:
        hdu_offsets = [hdu.fileinfo() for hdu in hdus]
    lengths = {1, 9, 80, 2879, len(content) - 1, len(content) // 2, hdu_offsets[-1]["hdrLoc"] + 4}
    lengths |= {hdu_offsets[0]["datLoc"], *(offsets["hdrLoc"] for offsets in hdu_offsets[1:])}
    for length in sorted(lengths):
        (runner / "short").write_bytes(content[:length])
        runner.assert_fails(field.READERS[name][0].format("short"), "short: truncated")
    compressed = gzip.compress(content, 1)
    for length in (1, 20, len(compressed) // 2, len(compressed) - 3):
        (runner / "short").write_bytes(compressed[:length])
        runner.assert_fails(field.READERS[name][0].format("short"), "short: ")


def test_detect_rejects_truncated_stream_and_concatenated_files(runner, shell):
    assert "truncated" in shell("head -c 28800 diff.fits | dia-detect", status=1).stderr
    (runner / "two.fits").write_bytes((runner / "diff.fits").read_bytes() * 2)
    runner.assert_fails("dia-detect two.fits", "several FITS files")


def test_score_rejects_table_truncated_inside_row(runner):
    content = (runner / "classified.csv").read_bytes()
    for length in (len(content) - 2, len(content) - 5, len(content) - 300):
        (runner / "short").write_bytes(content[:length])
        runner.assert_fails("dia-score short --truth truth.csv", "short, line 7", "truncated")
    expected = runner.run("dia-score classified.csv --truth truth.csv")
    assert runner.run("dia-score --truth truth.csv", content[:-1]) == expected


@pytest.mark.parametrize("line", FRAME_READERS)
def test_commands_reject_frames_without_usable_pixels(runner, line):
    pixels, header = runner.read_frame()
    mask = fits.ImageHDU(np.ones(pixels.shape, np.uint8), name="MASK")
    table = fits.BinTableHDU.from_columns([fits.Column("x", "E", array=[1.0])])
    files = {
        "cube": (1, [fits.PrimaryHDU(np.stack([pixels] * 4))]),
        "table": (1, [fits.PrimaryHDU(), table]),
        "constant": (3, [fits.PrimaryHDU(np.full_like(pixels, 7), header)]),
        "missing": (3, [fits.PrimaryHDU(pixels * np.nan, header)]),
        "masked": (3, [fits.PrimaryHDU(pixels, header), mask]),
    }
    for name, (status, hdus) in files.items():
        fits.HDUList(hdus).writeto(runner / name)
        runner.assert_fails(line.format(name), f"{name}", status=status)


def test_commands_reject_unrelated_fields(runner):
    runner.run(field.SIMULATE.replace("-o .", "-o other --seed 5"))
    fits.writeto(runner / "noise.fits", np.random.default_rng(0).normal(100, 5, (128, 128)))
    # An exhaustive search for matches takes seconds, and the three commands share its code.
    runner.assert_fails(FRAME_READERS[0].format("other/new.fits"), "other/new.fits", status=3)
    for line in FRAME_READERS[:3]:
        runner.assert_fails(line.format("noise.fits"), "noise.fits", status=3)


@pytest.mark.parametrize("method", METHODS)
def test_identical_frames_give_no_candidates(runner, method):
    assert runner.detect_candidates(f"new.fits new.fits --method {method}") == []
    runner.verify_fits("out.fits")
    table = runner.run(
        "dia-classify", runner.run("dia-features", runner.run("dia-detect out.fits"))
    )
    assert parse_rows(table) == [] and table.endswith(b",is_real\n")


def test_commands_reject_newer_format_version(runner):
    fits.setval(runner / "diff.fits", "DIAFMT", value=99)
    runner.assert_fails("dia-detect diff.fits", "diff.fits", "newer", "upgrade")
    with zipfile.ZipFile(runner / "new.npz", "w") as archive:
        archive.writestr("description.json", json.dumps({"format": 99}))
    runner.assert_fails("dia-classify features.csv --model new.npz", "new.npz", "newer", "upgrade")


def test_classify_rejects_corrupted_model(runner):
    content = (runner / "model.npz").read_bytes()
    offset = content.index(b".npy") + 30
    for corrupted in (
        content[:-1],
        content[:100],
        content[:offset] + b"\0\1\2\3" + content[offset + 4 :],
    ):
        (runner / "bad.npz").write_bytes(corrupted)
        runner.assert_fails("dia-classify features.csv --model bad.npz", "bad.npz: damaged")


@pytest.mark.parametrize(
    ("name", "plane"), [("pair.fits", "SCI"), ("pair.fits", "REF_NOISE"), ("diff.fits", "DIFF_PSF")]
)
def test_commands_reject_nan_in_bundle_planes(runner, name, plane):
    with fits.open(runner / name, "update") as hdus:
        hdus[plane].data[0, 0] = np.nan
    runner.assert_fails(field.READERS[name][0].format(name), name, f"impossible values in {plane}")


@pytest.mark.parametrize("value", [b"-1", b"0.5", b"1E300", b"'x'", b""])
def test_detect_rejects_invalid_naxis(runner, value):
    content = (runner / "diff.fits").read_bytes()
    offset = content.index(b"NAXIS2  =", content.index(b"XTENSION")) + 10
    (runner / "bad.fits").write_bytes(content[:offset] + value.rjust(20) + content[offset + 20 :])
    runner.assert_fails("dia-detect bad.fits", "bad.fits: damaged", "NAXIS2")


def test_range_options_reject_nan(runner):
    runner.assert_fails("dia-detect diff.fits --threshold nan", "--threshold", status=2)
    runner.assert_fails("dia-align ref.fits new.fits --new-gain nan", "--new-gain", status=2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dia-align - - -o out.fits", "'REF' and 'NEW' cannot both come from standard input"),
        ("dia-subtract --new-mask - -o out.fits", "'--new-mask' cannot both come from"),
        ("dia-features - -", "cannot both come from standard input"),
        ("dia-inject new.fits --write-truth -", "cannot both go to standard output"),
    ],
)
def test_commands_reject_two_uses_of_standard_stream(runner, line, message):
    runner.assert_fails(line, message, status=2)
