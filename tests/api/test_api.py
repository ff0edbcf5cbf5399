import re
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from astropy import nddata, units
from astropy.io import fits
from astropy.wcs import WCS
from harness.fixtures import parse_rows

from dia_tools import api
from dia_tools.core import mask as bits
from dia_tools.core.errors import InputError
from dia_tools.core.frame import Frame
from dia_tools.io.frames import FrameOptions, read_frame
from dia_tools.io.inputs import load_frame

ROOT = Path(__file__).parents[2]


def convert_input(value):
    return load_frame(value, "new", FrameOptions())


@pytest.mark.parametrize("method", ["zackay", "bramich", "hotpants"])
def test_find_transients_equals_pipe_csv(runner, method):
    rows = runner.detect_candidates(f"ref.fits new.fits --method {method}")
    table = api.find_transients(runner / "ref.fits", str(runner / "new.fits"), method)
    assert len(table) == len(rows) > 3 and table.colnames == list(rows[0])
    for column in table.itercols():
        cells = [row[column.name] for row in rows]
        assert list(np.ma.getmaskarray(column)) == [cell == "" for cell in cells], column.name
        values = np.ma.compressed(column)
        if column.dtype.kind == "U":
            assert list(values) == list(filter(None, cells))
        else:
            expected = np.array([float(cell) for cell in cells if cell])
            digit_count = int(column.format[1:-1] or 0)
            # One unit of the last printed digit: the file rounds the PSF to float32.
            tolerance = {
                "d": 0,
                "f": 10.0**-digit_count,
                "g": 10.0 ** (1 - digit_count) * np.abs(expected),
            }[column.format[-1]]
            assert (np.abs(values - expected) <= tolerance).all(), column.name
    assert (table["x"].unit, table["ra"].unit, table["id"].dtype.kind) == ("pix", "deg", "i")
    assert not any(isinstance(c.unit, units.UnrecognizedUnit) for c in table.itercols())


def test_subtract_images_gives_planes_wcs_and_hdus_of_command(runner):
    runner.run("dia-subtract ref.fits new.fits -o out.fits")
    difference = api.subtract_images(runner / "ref.fits", runner / "new.fits")
    hdus = difference.to_hdulist()
    with fits.open(runner / "out.fits") as expected:
        assert fits.FITSDiff(hdus, expected, ignore_keywords=["DIACMD*", "HISTORY"]).identical
        np.testing.assert_array_equal(difference.score, expected["SCORE"].data)
    table = difference.find_transients()
    position = difference.wcs.pixel_to_world_values(table["x"] - 1, table["y"] - 1)
    np.testing.assert_allclose(position, (table["ra"], table["dec"]), 0, 1e-8)
    assert len(difference.find_transients(threshold=1e6)) == 0


def test_find_transients_preserves_inputs_and_accepts_prepared_image(runner):
    ref, new = runner.read_frame("ref.fits")[0], runner.read_frame()[0]
    originals = ref.copy(), new.copy()
    expected = api.find_transients(ref, new)
    ccd = nddata.CCDData(new, unit="adu")
    table = api.find_transients(api.prepare_image(Frame(ref)), ccd)
    np.testing.assert_array_equal((ref, new), originals)
    np.testing.assert_array_equal(table["flux"], expected["flux"])
    assert (table["flux"].unit, expected["flux"].unit, dict(ccd.meta)) == ("adu", None, {})


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("encoding", ["uint16", "scaled", "asinh", "compressed", "float64"])
def test_hdu_inputs_equal_path_input(runner, encoding, is_scaled):
    pixels, header = runner.read_frame()
    hdu_type = fits.CompImageHDU if encoding == "compressed" else fits.ImageHDU
    hdu = hdu_type(pixels.astype("f8" if encoding == "float64" else "u2"), header, name="SCI")
    if encoding in ("scaled", "asinh"):
        hdu = fits.ImageHDU((pixels / 4).astype("i2"), header, name="SCI")
        hdu.header.update(BSCALE=1e-4, BZERO=2.0, BLANK=int(hdu.data[5, 5]))
        hdu.header.update({"BSOFTEN": 80.0, "BOFFSET": 3.0} if encoding == "asinh" else {})
    mask = fits.ImageHDU(np.eye(128, dtype="u2"), name="MASK")
    fits.HDUList([fits.PrimaryHDU(), hdu, mask]).writeto(runner / "in.fits")
    expected = read_frame(str(runner / "in.fits"))
    with fits.open(runner / "in.fits", do_not_scale_image_data=not is_scaled) as hdus:
        frame, single = convert_input(hdus), convert_input(hdus[1])
    np.testing.assert_allclose([frame.pixels, single.pixels], [expected.pixels] * 2, 1e-5)
    np.testing.assert_array_equal(frame.mask, expected.mask)
    assert (single.meta.mjd, single.meta.wcs) == (expected.meta.mjd, expected.meta.wcs)


@pytest.mark.parametrize(
    "uncertainty",
    [
        nddata.StdDevUncertainty(np.full((128, 128), 3.0)),
        nddata.VarianceUncertainty(np.full((128, 128), 9.0)),
        nddata.InverseVariance(np.full((128, 128), 1 / 9)),
    ],
    ids=["sigma", "variance", "weight"],
)
def test_ccd_data_input_gives_mask_sigma_wcs_and_header(runner, uncertainty):
    (pixels, header), expected = runner.read_frame(), read_frame(str(runner / "new.fits")).meta
    wcs, mask = WCS(header, fix=False), np.eye(128, dtype=bool)
    meta = {"EXPTIME": 20.0, "MJD-AVG": expected.mjd, "FILTER": "r"}
    frame = convert_input(nddata.CCDData(pixels, uncertainty, mask, wcs=wcs, meta=meta, unit="adu"))
    np.testing.assert_allclose(frame.sigma, 3)
    np.testing.assert_array_equal(frame.mask, mask * bits.BAD)
    assert (frame.meta.exposure, frame.meta.filter) == (20, "r")
    assert frame.meta.mjd == pytest.approx(expected.mjd, abs=1e-8)
    x = np.array([0.0, 100.0])
    np.testing.assert_allclose(frame.meta.wcs.to_sky(x, x), expected.wcs.to_sky(x, x), 0, 1e-8)


def test_masked_array_input_gives_mask():
    frame = convert_input(np.ma.masked_equal(np.eye(30), 1))
    np.testing.assert_array_equal(frame.mask, np.eye(30) * bits.BAD)


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"ref": [[1.0]]}, TypeError, "ref: expected a path.* not list"),
        ({"new": fits.BinTableHDU()}, TypeError, "new: expected .* not BinTableHDU"),
        ({"new": np.zeros((2, 30, 30))}, ValueError, r"new: pixels has shape \(2, 30, 30\)"),
        ({"ref": np.zeros((30, 30), complex)}, TypeError, "ref: pixels .* complex128"),
        ({"new": nddata.CCDData([1.0], unit="adu")}, ValueError, "new: pixels has shape"),
        ({"new": fits.PrimaryHDU()}, InputError, "new: contains no two-dimensional image"),
        ({"new_mask": np.zeros((128, 128))}, TypeError, "mask must be a path"),
        ({"new_gain": -1}, ValueError, "gain is -1"),
        ({"gain": 2}, TypeError, "unexpected keyword argument 'gain'"),
        ({"method": "zogy"}, ValueError, "method is 'zogy'; expected 'zackay'"),
        ({"method": "zackay", "convolve": "ref"}, ValueError, "convolve is 'ref'"),
        ({"threshold": 0}, ValueError, "threshold is 0"),
    ],
)
def test_find_transients_names_invalid_argument(stages, arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        api.find_transients(**{"ref": stages / "ref.fits", "new": stages / "new.fits"} | arguments)


def test_import_defers_slow_astropy_packages():
    script = "import sys, dia_tools.api; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert not {"astropy.table", "astropy.nddata", "astropy.wcs"} & set(modules)


def test_documented_examples_run(runner):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    namespace = {}
    with chdir(runner.directory):
        for example in examples:
            exec(example, namespace)
    assert len(namespace["candidates"]) > 3
    assert len(parse_rows(runner.run("dia-detect difference.fits --threshold 4"))) == len(
        namespace["faint"]
    )
