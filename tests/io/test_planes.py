"""Noise and mask planes in survey layouts."""

import numpy as np
import pytest
from astropy.io import fits
from harness.fixtures import get_columns

from dia_tools.core import mask as bits
from dia_tools.core.errors import DiaWarning
from dia_tools.io.frames import FrameOptions, read_frame

ARTIFACT_REGION = np.s_[105:116, 95:106]

# survey: image, noise and mask EXTNAME; mask cards; a bad mask value; an advisory one
SURVEYS = {
    "HST": (("SCI", "ERR", "DQ"), {"SDQFLAGS": 31743}, 4096, 1024),
    "JWST": (("SCI", "ERR", "DQ"), {"TELESCOP": "JWST"}, 5, 4),
    "LSST": (
        ("IMAGE", "VARIANCE", "MASK"),
        {"MP_BAD": 0, "MP_CR": 3, "HIERARCH MP_DETECTED": 5},
        8,
        32,
    ),
    "DES": (("SCI", "WGT", "MSK"), {"DES_EXT": "MASK"}, 16, 32),
    "ZTF": (("SCI", "SIGMA", "MASK"), {"INSTRUME": "ZTF/MOSAIC"}, 4, 2050),
    "NOIRLab": (("N4", "WEIGHT", "DQMASK"), {"PROCTYPE": "InstCal", "PLVER": "V4.8.2a"}, 1, 7),
    "Euclid": (("DET11.SCI", "DET11.RMS", "DET11.FLG"), {}, 2**20, 0),
}


def build_noise_plane(name, variance):
    if name.startswith("VAR"):
        return variance
    return 1 / variance if name.startswith("W") else np.sqrt(variance)


def build_frame_with_artifact(runner):
    """Return pixels with a star-like artifact in ARTIFACT_REGION, the header and the variance."""
    pixels, header = runner.read_frame()
    variance = pixels + 25
    y, x = np.mgrid[-5:6, -5:6]
    pixels[ARTIFACT_REGION] += 400 * np.exp(-(x * x + y * y) / 5)
    return pixels, header, variance


def assert_candidates_match_truth(runner, arguments):
    positions = get_columns(runner.detect_candidates(arguments), "x", "y")
    truth = np.loadtxt(runner / "truth.csv", delimiter=",", skiprows=1, usecols=(1, 2))
    assert len(positions) == len(truth)
    assert np.hypot(*(positions[:, None] - truth).T).min(axis=1).max() < 0.5
    mask = fits.getdata(runner / "out.fits", "DIFF_MASK")
    assert mask[ARTIFACT_REGION].all() and np.mean(mask > 0) < 0.15


def test_unmasked_artifact_is_detected(runner):
    fits.writeto(runner / "a.fits", *build_frame_with_artifact(runner)[:2])
    positions = get_columns(runner.detect_candidates("ref.fits a.fits"), "x", "y")
    assert np.hypot(*(positions - (101, 111)).T).min() < 1


@pytest.mark.parametrize("survey", SURVEYS)
def test_read_frame_decodes_survey_mask_and_noise_extensions(runner, survey):
    (image, noise, mask), cards, bad_value, advisory_value = SURVEYS[survey]
    pixels, header, variance = build_frame_with_artifact(runner)
    flags = np.where(pixels > np.median(pixels), advisory_value, 0).astype(np.int32)
    flags[ARTIFACT_REGION] = bad_value
    hdus = [
        fits.PrimaryHDU(),
        fits.ImageHDU(pixels, header, image),
        fits.ImageHDU(build_noise_plane(noise, variance), name=noise),
        fits.ImageHDU(flags, fits.Header(cards), mask),
    ]
    fits.HDUList(hdus).writeto(runner / "a.fits")
    frame = read_frame(str(runner / "a.fits"))
    np.testing.assert_array_equal(frame.pixels, pixels)
    np.testing.assert_array_equal(frame.mask > 0, flags == bad_value)
    np.testing.assert_allclose(frame.sigma**2, variance, 1e-5)


def build_plane_cards(first_index):
    names = ["BAD", "SATURATED", "INTERPOLATED", "COSMIC_RAY", "DETECTED", "NO_DATA"]
    cards = {f"MSKN{n + first_index:04}": name for n, name in enumerate(names)}
    return cards | {f"MSKM{n + first_index:04}": 1 << n for n in range(len(names))}


RUBIN_VALUES = {1: bits.BAD, 18: bits.SATURATED, 4: 0, 12: bits.COSMIC, 16: 0, 32: bits.NO_DATA}
SPHEREX_VALUES = {1: bits.COSMIC, 64: bits.BAD, 2**21: 0}
LCO_VALUES = {1: bits.BAD, 2: bits.SATURATED, 8: bits.COSMIC}
PTF_VALUES = {1: bits.BAD, 2: 0, 258: bits.SATURATED, 514: bits.BAD}
NORTH_VALUES = {1: bits.BAD, 3: bits.SATURATED, 5: bits.COSMIC, 7: 0, 8: 0, 99: bits.BAD}


@pytest.mark.parametrize(
    ("location", "cards", "expected"),
    [
        ("DQ", build_plane_cards(0), RUBIN_VALUES),
        ("DQ", build_plane_cards(1), RUBIN_VALUES),
        ("DQ", {"MSKN0000": "HOT", "MSKM0000": 1}, {1: bits.BAD}),
        ("DQ", {"MSKN0000": "TRANSIENT", "MSKN0006": "NONFUNC"}, SPHEREX_VALUES),
        ("DQ", {"HIERARCH MP_TRANSIENT": 0, "HIERARCH MP_NONFUNC": 6}, SPHEREX_VALUES),
        (
            "SCI",
            {"ORIGIN": "LCOGT", "RLEVEL": 91},
            LCO_VALUES,
        ),
        ("PRIMARY", {"INSTRUME": "PTF/MOSAIC"}, PTF_VALUES),
        ("DQ", {"BIT01": 1, "BIT15": 15, "INFOBITS": 0}, PTF_VALUES),
        ("SCI", {"SDQFLAGS": 31743}, {4: bits.BAD, 256: bits.SATURATED, 1024: 0}),
        ("PRIMARY", {"INSTRUME": "90prime", "PROCTYPE": "InstCal", "PLVER": "V2.3"}, NORTH_VALUES),
        ("PRIMARY", {"INSTRUME": "Mosaic3", "PROCTYPE": "InstCal", "PLVER": "V4.0"}, NORTH_VALUES),
        ("PRIMARY", {"PROCTYPE": "InstCal", "PLVER": "V3.12"}, {7: 0}),
        ("PRIMARY", {"PROCTYPE": "InstCal", "PLVER": "V3.4.1"}, {7: bits.BAD}),
    ],
)
def test_read_frame_decodes_mask_conventions(tmp_path, location, cards, expected):
    flags = np.array([[0, *expected]] * 2, np.int32)
    planes = [fits.ImageHDU(flags * 1.0, name="SCI"), fits.ImageHDU(flags, name="DQ")]
    hdus = fits.HDUList([fits.PrimaryHDU(), *planes])
    hdus[location].header.update(cards)
    hdus.writeto(tmp_path / "a.fits")
    assert read_frame(str(tmp_path / "a.fits")).mask[0].tolist() == [0, *expected.values()]


def test_mask_that_covers_sources_is_reported(runner):
    pixels = runner.read_frame()[0]
    flags = 32 * (pixels > np.median(pixels) + 50).astype(np.int16)
    fits.writeto(runner / "all.fits", flags)
    line = "dia-subtract ref.fits new.fits --new-mask all.fits -o out.fits"
    runner.assert_fails(line, "new.fits: its mask covers", "unknown convention", status=3)
    flags[:35] = 0
    fits.writeto(runner / "most.fits", flags)
    with pytest.warns(DiaWarning, match="its mask covers"):
        read_frame(str(runner / "new.fits"), FrameOptions(mask=str(runner / "most.fits")))


def test_mask_of_many_hot_pixels_is_not_reported(runner):
    pixels, header = runner.read_frame()
    flags = np.zeros(pixels.shape, np.int16)
    flags[::7, ::7] = 1
    hdus = [fits.PrimaryHDU(pixels + 5000 * flags, header), fits.ImageHDU(flags, name="MASK")]
    fits.HDUList(hdus).writeto(runner / "a.fits")
    assert (read_frame(str(runner / "a.fits")).mask == flags * bits.BAD).all()


@pytest.mark.parametrize("role", ["weight", "sigma", "var", "mask"])
def test_separate_plane_files_are_applied(runner, role):
    pixels, header, variance = build_frame_with_artifact(runner)
    fits.writeto(runner / "a.fits", pixels, header)
    plane = (
        np.zeros_like(pixels, np.int16)
        if role == "mask"
        else build_noise_plane(role.upper(), variance)
    )
    plane[ARTIFACT_REGION] = 256 if role == "mask" else 0
    # Users copy the frame's header, including the dia-tools cards, to their own planes.
    fits.writeto(runner / "plane.fits", plane, fits.getheader(runner / "new.fits"))
    assert_candidates_match_truth(runner, f"ref.fits a.fits --new-{role} plane.fits")


def test_align_rejects_wrong_size_or_inverted_mask(runner):
    fits.writeto(runner / "small.fits", np.zeros((50, 60), np.uint8))
    fits.writeto(runner / "good.fits", np.ones((128, 128), np.uint8))
    line = "dia-align ref.fits new.fits -o out.fits --new-mask "
    runner.assert_fails(line + "small.fits", "small.fits", "60 × 50", "128 × 128")
    runner.assert_fails(line + "good.fits", "good.fits", "if 1 means good", status=3)


def test_mosaic_requires_extension_and_assigns_planes_by_detector(runner):
    pixels, header = runner.read_frame()
    flags = np.eye(128, dtype=np.int16)
    hdus = [fits.ImageHDU(pixels, header, name) for name in ("N1", "N2")]
    hdus = [fits.PrimaryHDU(), *hdus, fits.ImageHDU(flags, name="MASK")]
    fits.HDUList(hdus).writeto(runner / "a.fits")
    runner.assert_fails("dia-align ref.fits a.fits", "a.fits", "[1] N1, [2] N2")
    runner.assert_fails("dia-align ref.fits a.fits[N9]", "no such extension", "[1] N1, [2] N2")
    assert len(runner.detect_candidates("ref.fits a.fits[n1]")) == 6
    assert read_frame(f"{runner / 'a.fits'}[1]").mask is None
    assert (read_frame(f"{runner / 'a.fits'}[N2]").mask == flags * bits.BAD).all()


def test_read_frame_pairs_planes_by_extver(tmp_path):
    hdus = [
        fits.ImageHDU(np.full((4, 4), 10.0 * version), name=name, ver=version)
        for name in ("SCI", "ERR")
        for version in (1, 2)
    ]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(tmp_path / "a.fits")
    assert (read_frame(f"{tmp_path / 'a.fits'}[SCI,2]").sigma == 20).all()


def test_read_frame_uses_tess_uncertainty_extension(tmp_path):
    hdus = [
        fits.ImageHDU(np.full((4, 4), value), name=f"CAMERA.CCD 1.1 {name}")
        for name, value in (("cal", 90.0), ("uncert", 3.0))
    ]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(tmp_path / "a.fits")
    frame = read_frame(str(tmp_path / "a.fits"))
    assert (frame.pixels == 90).all() and (frame.sigma == 3).all()


def test_read_frame_decodes_decam_mask_and_weight(data):
    path = str(data / "decam_planes" / "c4d_170316_062107_oo{}_z_ls9.N2.fits").format
    frame = read_frame(path("i"), FrameOptions(mask=path("d"), weight=path("w")))
    codes, weight = fits.getdata(path("d")), fits.getdata(path("w"))
    assert ((frame.mask > 0) == (codes > 0)).all() and codes.any()
    np.testing.assert_allclose(frame.sigma[weight > 0] ** -2, weight[weight > 0], 1e-5)
    assert frame.meta.exposure and frame.meta.gain and frame.meta.wcs  # from both headers
