"""Every storage format of a frame gives the same pixels and metadata."""

import gzip

import numpy as np
import pytest
from astropy.io import fits
from harness.fixtures import get_columns, parse_rows

from dia_tools.core.errors import InputError
from dia_tools.io.frames import read_frame
from dia_tools.io.simulations import save_frame


def build_scaled_hdu(pixels, header, dtype, scale, zero):
    hdu = fits.PrimaryHDU(((pixels.astype(float) - zero) / scale).astype(dtype), header)
    hdu.header.update(BSCALE=scale, BZERO=zero)
    return hdu


def build_split_header_hdus(pixels, header):
    primary = fits.PrimaryHDU()
    for keyword in ("MJD-AVG", "MJD-OBS", "FILTER", "MAGZP", "GAIN", "EXPTIME", "CRVAL1"):
        primary.header[keyword] = header.pop(keyword)
    return [primary, fits.ImageHDU(pixels, header, "CCD7")]


def build_hdus_with_primary_wcs(pixels, header):
    primary = fits.PrimaryHDU()
    primary.header.update(CTYPE1="RA---TAN", CRVAL1=3.0, PC1_1=2e-4, PC2_2=2e-4, PV1_1=0.5)
    return [primary, fits.ImageHDU(pixels, header)]


def make_tiled_builder(dtype, method, **options):
    return lambda p, h: [
        fits.PrimaryHDU(),
        fits.CompImageHDU(p.astype(dtype), h, compression_type=method, **options),
    ]


LAYOUTS = {
    **{
        kind: lambda p, h, kind=kind: fits.PrimaryHDU(p.astype(kind), h)
        for kind in ("uint16", "int32", "uint32", "int64", "uint64", "float32", "float64")
    },
    "scaled": lambda p, h: build_scaled_hdu(p, h, "int32", 0.25, -1000.5),
    "scaled floats": lambda p, h: build_scaled_hdu(p, h, "float32", 2, 16),
    "extra axes": lambda p, h: fits.PrimaryHDU(p[None, None], h),
    "extension": lambda p, h: [fits.PrimaryHDU(), fits.ImageHDU(p, h)],
    "after a table": lambda p, h: [fits.PrimaryHDU(), fits.BinTableHDU(), fits.ImageHDU(p, h)],
    "thumbnail": lambda p, h: [fits.PrimaryHDU(p, h), fits.ImageHDU(p[::4, ::4], name="SMALL")],
    "split keywords": build_split_header_hdus,
    "another WCS in the primary": build_hdus_with_primary_wcs,
    "rice": make_tiled_builder("uint16", "RICE_1"),
    "hcompress": make_tiled_builder("int32", "HCOMPRESS_1"),
    "lossless floats": make_tiled_builder("float32", "GZIP_2", quantize_level=0),
}
BYTE_TRANSFORMS = {
    "gzip": gzip.compress,
    "no padding": lambda data: data.rstrip(b"\0") + bytes(3),
    "zeros after the end": lambda data: data + bytes(5000),
    "text after the end": lambda data: data + b"written by a camera\n",
    "no EXTEND, and text": lambda data: data.replace(b"EXTEND  =", b"COMMENT  ") + b"x" * 3000,
    "NUL after END": lambda data: data.replace(b"END" + b" " * 77, b"END" + bytes(77)),
    "free format": lambda data: data.replace(b"BITPIX  = " + b"-32".rjust(20), FREE_BITPIX),
}
FREE_BITPIX = b"BITPIX  = -32".ljust(30)


def clear_image_id(table):
    return [{**row, "image_id": ""} for row in table]


def assert_frames_equal(path, expected_path):
    """Assert that two files give the same pixels and metadata, and so the same candidates."""
    actual, expected = read_frame(str(path)), read_frame(str(expected_path))
    np.testing.assert_array_equal(actual.pixels, expected.pixels, strict=True)
    assert actual.mask is actual.sigma is actual.psf is None
    assert actual.meta.wcs == expected.meta.wcs
    for name in ("mjd", "exposure", "filter", "zero_point", "gain", "saturation"):
        assert getattr(actual.meta, name) == getattr(expected.meta, name), name
    return actual


@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_frame_is_independent_of_hdu_layout(runner, layout):
    fits.HDUList(LAYOUTS[layout](*runner.read_frame())).writeto(runner / "a.fits")
    save_frame(runner / "out.fits", assert_frames_equal(runner / "a.fits", runner / "new.fits"))
    runner.verify_fits("out.fits")


@pytest.mark.parametrize("transform", BYTE_TRANSFORMS)
def test_read_frame_is_independent_of_lossless_byte_transform(runner, transform):
    fits.writeto(runner / "a.fits", *runner.read_frame())
    content = (runner / "a.fits").read_bytes()
    assert BYTE_TRANSFORMS[transform](content) != content
    (runner / "a.fits").write_bytes(BYTE_TRANSFORMS[transform](content))
    assert_frames_equal(runner / "a.fits", runner / "new.fits")


@pytest.mark.parametrize("kind", ["uint8", "int8", "int16"])
def test_read_frame_decodes_small_integer_types(runner, kind):
    pixels, header = runner.read_frame()
    limits = np.iinfo(kind)
    quantized = np.clip(
        np.rint((pixels - np.median(pixels)) / 12) + limits.min + 20, None, limits.max
    )
    for name, dtype in (("a", kind), ("b", "float32")):
        fits.writeto(runner / f"{name}.fits", quantized.astype(dtype), header)
    assert_frames_equal(runner / "a.fits", runner / "b.fits")


@pytest.mark.parametrize("border", ["BLANK", "tiled BLANK", np.nan, np.inf, -np.inf, 0.0])
def test_missing_data_border_does_not_change_candidates(runner, border):
    pixels, header = runner.read_frame()
    if isinstance(border, str):
        pixels, header["BLANK"] = pixels.astype(np.int32), -99
    pixels[:, :9] = pixels[-12:] = header.get("BLANK", border)
    kind = fits.CompImageHDU if border == "tiled BLANK" else fits.PrimaryHDU
    kind(pixels, header).writeto(runner / "a.fits")
    actual = get_columns(runner.detect_candidates("ref.fits a.fits"), "x", "y", "flux", "flux_err")
    expected = get_columns(parse_rows((runner / "candidates.csv").read_bytes()), "x", "y", "flux")
    assert actual.shape == (len(expected), 4)
    actual, expected = actual[actual[:, 0].argsort()], expected[expected[:, 0].argsort()]
    assert np.abs(actual[:, :2] - expected[:, :2]).max() < 0.2
    assert (
        np.abs(actual[:, 2] - expected[:, 2]) < 0.03 * np.abs(expected[:, 2]) + actual[:, 3]
    ).all()
    assert np.isfinite(fits.getdata(runner / "out.fits", "SCORE")).all()


def test_commands_read_compressed_standard_input(runner, shell):
    fits.HDUList(LAYOUTS["rice"](*runner.read_frame())).writeto(runner / "a.fits.fz")
    shell(
        "cat a.fits.fz | dia-align <(gzip < ref.fits) - | gzip | dia-subtract | gzip -1 > d.gz && "
        "gzip < a.fits.fz | dia-align ref.fits - -o pair2.fits",
        forked=True,
    )
    expected = clear_image_id(parse_rows((runner / "candidates.csv").read_bytes()))
    assert clear_image_id(parse_rows(runner.run("dia-detect d.gz"))) == expected
    assert clear_image_id(runner.detect_candidates("pair2.fits")) == expected


def test_detect_reads_tile_compressed_difference(runner):
    with fits.open(runner / "diff.fits") as hdus:
        options = {"compression_type": "GZIP_2", "quantize_level": 0}
        compressed_hdus = [fits.CompImageHDU(hdu.data, hdu.header, **options) for hdu in hdus]
        fits.HDUList([fits.PrimaryHDU(), *compressed_hdus]).writeto(runner / "diff.fits.fz")
    assert runner.run("dia-detect diff.fits.fz") == (runner / "candidates.csv").read_bytes()


def test_read_frame_inverts_pan_starrs_asinh_scaling(tmp_path):
    fluxes = np.array([[-30.0, 0.0], [250.0, 1e6]])
    magnitudes = 2.5 / np.log(10) * np.arcsinh((fluxes - 5) / (2 * 80))
    hdu = build_scaled_hdu(magnitudes, None, "int32", 1e-7, 0)
    hdu.header.update(BSOFTEN=80.0, BOFFSET=5.0)
    hdu.writeto(tmp_path / "a.fits")
    np.testing.assert_allclose(read_frame(str(tmp_path / "a.fits")).pixels, fluxes, 1e-5, 1e-4)


def test_read_frame_matches_astropy_on_samples(data):
    errors = {}
    for path in sorted((data / "fits_samples").iterdir()):
        try:
            pixels = read_frame(str(path)).pixels
        except InputError as error:
            errors[path.name.partition(".")[0]] = str(error)
            continue
        with fits.open(path) as hdus:
            first_image = next(hdu for hdu in hdus if hdu.is_image and hdu.data is not None)
            np.testing.assert_allclose(pixels, first_image.data, 1e-6, err_msg=path.name)
    causes = {"arange": "cube", "test0": "[4] SCI", "j94f05bgq_flt": "[4] SCI"}
    causes |= {"o4sp040b0_raw": "[4] SCI"}
    causes |= dict.fromkeys(
        ("table", "random_groups", "history_header", "compressed_float_bzero"), "no two-dim"
    )
    assert set(errors) == set(causes)
    assert all(causes[name] in message for name, message in errors.items())
