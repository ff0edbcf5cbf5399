"""Input beyond docs/limits.md is rejected early, within the memory limit of the harness."""

import gzip
import os
import zipfile

import cv2
import numpy as np
import pytest
from astropy.io import fits

MAX_CPU_SECONDS = 2  # reading any of these files completely would take far longer
ALIGN = "dia-align big ref.fits -o out.fits"


def build_header(width, height, **cards):
    shape = {"SIMPLE": True, "BITPIX": 16, "NAXIS": 2, "NAXIS1": width, "NAXIS2": height}
    return fits.Header(shape | cards).tostring().encode()


def write_sparse_file(path, prefix, size):
    path.write_bytes(prefix)
    os.truncate(path, size)


def compress_zeros(size):
    return gzip.compress(bytes(2**24), 1) * (size >> 24)


def test_align_rejects_oversized_image(runner):
    write_sparse_file(runner / "big", build_header(40_000, 40_000), 2880 + 2 * 40_000**2)
    assert runner.assert_fails(ALIGN, "big", "40000 × 40000", "limit").cpu_seconds < MAX_CPU_SECONDS


def test_align_rejects_oversized_tiled_image(runner):
    fits.CompImageHDU(np.zeros((8, 8), np.int16)).writeto(runner / "big")
    with fits.open(runner / "big", "update", disable_image_compression=True) as hdus:
        hdus[1].header.update(ZNAXIS1=10**6, ZNAXIS2=10**6)
    assert runner.assert_fails(ALIGN, "big", "limit").cpu_seconds < MAX_CPU_SECONDS


def test_align_reports_out_of_memory(runner):
    write_sparse_file(runner / "big", build_header(30_000, 30_000), 2880 + 2 * 30_000**2)
    assert runner.assert_fails(ALIGN, "memory").cpu_seconds < MAX_CPU_SECONDS


def test_align_rejects_header_without_end_card(runner):
    write_sparse_file(runner / "big", build_header(8, 8).replace(b"END", b"   "), 2**33)
    assert runner.assert_fails(ALIGN, "big", "36000 cards").cpu_seconds < MAX_CPU_SECONDS


def test_align_rejects_too_many_extensions(runner):
    extension = fits.ImageHDU().header.tostring().encode()
    (runner / "big").write_bytes(fits.PrimaryHDU().header.tostring().encode() + extension * 2001)
    assert runner.assert_fails(ALIGN, "big", "2000 extensions").cpu_seconds < MAX_CPU_SECONDS


@pytest.mark.parametrize(
    ("prefix", "cause"),
    [
        (build_header(60_000, 60_000), "4 GiB"),
        (build_header(8, 8), "no header at byte"),
        (b"x", "not a FITS"),
    ],
    ids=["declared", "after the end", "no FITS"],
)
def test_align_rejects_gzip_that_expands_to_8_gib(runner, prefix, cause):
    (runner / "big").write_bytes(gzip.compress(prefix) + compress_zeros(2**33))
    assert runner.assert_fails(ALIGN, "big", cause).cpu_seconds < MAX_CPU_SECONDS


def test_commands_reject_unbounded_input(runner):
    assert runner.assert_fails("dia-detect /dev/zero", "not a FITS").cpu_seconds < MAX_CPU_SECONDS
    assert runner.assert_fails("dia-features /dev/zero", "not UTF-8").cpu_seconds < MAX_CPU_SECONDS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"x,y\n1," + b"9" * 200_000 + b"\n", "cell is longer"),
        (b'x,y\n1,"' + b"2\n3,4" * 10**6, "cell is longer"),
        (b"x,y\n" + b"1," * 10**7, "line is longer"),
        (b",".join(b"c%d" % n for n in range(10_001)) + b"\n", "more columns"),
    ],
    ids=["cell", "open quote", "line", "columns"],
)
def test_features_rejects_table_beyond_limits(runner, text, cause):
    (runner / "big").write_bytes(text)
    assert (
        runner.assert_fails("dia-features big", "big", cause, "limit").cpu_seconds < MAX_CPU_SECONDS
    )


def test_classify_rejects_oversized_model(runner):
    with zipfile.ZipFile(runner / "big", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("description.json", "{}")
        archive.getinfo("description.json").file_size = 2**31 - 1
    assert (
        runner.assert_fails("dia-classify features.csv --model big", "big", "limit").cpu_seconds
        < MAX_CPU_SECONDS
    )


def test_pipeline_cpu_time_is_at_most_linear_in_source_count(runner):
    rng = np.random.default_rng(0)
    lines = "dia-subtract a.fits b.fits", "dia-detect", "dia-features", "dia-classify", "dia-group"
    costs, counts = [], []
    for stars, transients in ((300, 30), (3000, 300)):
        x, y = rng.integers(12, 500, (2, stars + transients))
        flux = np.append(1000 + 1500 * rng.pareto(1.2, stars).clip(0, 200), [4000] * transients)
        for name, count, sigma in (("a.fits", stars, 1.3), ("b.fits", len(x), 1.7)):
            points = np.zeros((512, 512))
            np.add.at(points, (y[:count], x[:count]), flux[:count])
            pixels = rng.poisson(cv2.GaussianBlur(points, (0, 0), sigma) + 500).astype(np.float32)
            fits.writeto(runner / name, pixels, overwrite=True)
        stream = b""
        for line in lines:
            result = runner.launcher.run(line, runner.directory, stream)
            assert result.status == 0, result.stderr
            stream = result.stdout
            costs.append(result.cpu_seconds)
        counts.append(stream.count(b"\n"))
    assert counts[1] > 8 * counts[0] > 200
    small_costs, large_costs = np.reshape(costs, (2, -1))
    assert (large_costs < 10 * small_costs).all()


def test_align_accepts_header_just_below_card_limit(runner):
    pixels, cards = runner.read_frame()
    text = fits.PrimaryHDU(pixels, cards).header.tostring(endcard=False, padding=False)
    text += "".join(f"HISTORY step {n}".ljust(80) for n in range(35_000)) + "END"
    body = pixels.astype(">f4").tobytes()
    (runner / "big").write_bytes(text.encode() + b" " * (-len(text) % 2880) + body)
    runner.run("dia-align ref.fits big -o out.fits")
    assert (runner / "out.fits").read_bytes().count(b"HISTORY step") == 35_000
