"""Keywords, world coordinates and invalid cards, from the input's header to every output."""

from dataclasses import replace

import numpy as np
import pytest
from astropy import units
from astropy.coordinates import FK4, SkyCoord
from astropy.io import fits
from astropy.wcs import WCS
from fields import draw_stars, render_gaussians
from harness import field
from harness.fixtures import get_columns, parse_rows

from dia_tools.core.errors import DataError, DiaWarning
from dia_tools.core.frame import Frame, Metadata
from dia_tools.io.checks import report_filter_mismatch
from dia_tools.io.frames import FrameOptions, read_frame, write_frame
from dia_tools.io.keywords import read_metadata
from dia_tools.io.simulations import save_frame
from dia_tools.simulate import Config, simulate_pair

START = 57383.25  # 2015-12-27 06:00 UTC
MIDPOINT = START + 30 / 86400
TIMES = [
    {"MJD-OBS": START},
    {"MJD-OBS": str(START)},
    {"MJD-AVG": MIDPOINT, "MJD-OBS": 1.0},
    {"JD": START + 2400000.5},
    {"DATE-AVG": "2015-12-27T06:00:30"},
    {"DATE-OBS": "2015-12-27T06:00:00.000"},
    {"DATE-OBS": "2015-12-27 6:00:00 UTC"},
    {"DATE-OBS": "2015-12-27T06:00:00Z", "MJD": 57383},
    {"DATE-OBS": "2015-12-27T03:00:00-03:00"},
    {"DATE-OBS": "2015/12/27", "UT": "6:00:00"},
    {"DATE-OBS": "2015-12-27T00:00:00", "TIME-OBS": "06:00:00"},
    {"DATE-OBS": "27/12/15", "TIME-OBS": "06:00:00 UT"},
    {"DATE-OBS": "2015-12-27T06:00:36", "TIMESYS": "TAI"},
    {"MJD": 57383, "DATE-OBS": "2015-12-27", "UT-START": "06:00:00"},
    {"UTDATE": "2015-12-27", "UT": 6.0},
    {"UTDATE": "20151227", "UTC": (21600.0, "[s] since midnight")},
    {"DATE-OBS": "2015-12-27", "TIME-OBS": "6:00:00 AM", "JD": START + 0.5},
    {"OBS-DATE": "2015-12-27", "TIME-OBS": "06:00:00", "EXPSTART": 1451196000.5},
    {"JD-MID": MIDPOINT + 2400000.5},
    {"JD_UTC": MIDPOINT + 2400000.5, "BJD_TDB": START + 2400000.505},
    {"JD_UTC": (START + 2400000.5, "at the start")},
    {"JD": (MIDPOINT + 2400000.5, "Julian date at mid-exposure")},
    {"JD": (START, "modified Julian date")},
    {
        "TELESCOP": "TESS",
        "TIMESYS": "TDB",
        "BJDREFI": 2457000,
        "TSTART": 383.753 + 68.184 / 86400,
        "TSTOP": 383.753 + 128.184 / 86400,
        "BARYCORR": 0.003,
    },
]
KEYWORD_CASES = [
    *(("mjd", MIDPOINT, {"EXPTIME": 60, **cards}) for cards in TIMES),
    ("mjd", None, {"DATE-OBS": "2015-12-27"}),
    ("mjd", None, {"MJD-OBS": 1451196000.5}),
    ("exposure", 60, {"EXPTIME": 0, "EXPOSURE": "60.0"}),
    ("mjd", 57383 + 16.5 / 24, {"DATE-OBS": "2015-12-27", "TIME-OBS": "4:30:00 PM"}),
    ("mjd", 57383 + 0.5 / 24, {"DATE-OBS": "2015-12-27", "TIME-OBS": "12:30:00 AM"}),
    ("exposure", 120, {"EXPTIME": "120 s"}),
    ("exposure", 120, {"EXPTIME": "2min"}),
    ("exposure", 120, {"EXPTIME": (120000, "[ms] exposure time")}),
    ("exposure", 120, {"EXPTIME": (120, "min exposure time of the inputs")}),
    ("exposure", 120, {"EXPTIME": (120, "[s] to the nearest ms")}),
    ("exposure", 120, {"EXPOSURE": (2.0, "Exposure time minutes")}),
    ("exposure", 120, {"EXPOSURE": 2.0, "PLTRAH": 14}),
    ("exposure", 1728, {"EXPOSURE": (0.02, "[d] time on source")}),
    ("exposure", 1728, {"EXPOSURE": 0.02, "TELESCOP": "TESS"}),
    ("exposure", None, {"EXPTIME": "3 frames"}),
    ("filter", "F150W", {"FILTER": "CLEAR", "PUPIL": "F150W"}),
    ("filter", "F470N", {"FILTER": "F444W", "PUPIL": "F470N"}),
    ("filter", "F444W", {"FILTER": "F444W", "PUPIL": "CLEARP"}),
    ("zero_point", 28, {"L1ZP": 23, "EXPTIME": 100}),
    ("zero_point", 26, {"MAGZERO": 26, "EXPTIME": 100, "INSTRUME": "DECam", "PROCTYPE": "InstCal"}),
    ("zero_point", 25.6, {"MAGZERO": 20.6, "EXPTIME": 50, "INSTRUME": "90prime"}),
    ("zero_point", 25.6, {"MAGZERO": 20.6, "EXPTIME": 150, "INSTRUME": "90prime"}),
    ("zero_point", 26.2, {"MAGZERO": 26.2, "EXPTIME": 125, "INSTRUME": "Mosaic3"}),
    ("filter", "HSC-r", {"FILTER01": "HSC-r"}),
    ("gain", 0.25, {"GAIN": 120, "EGAIN": 0.25}),
    ("gain", None, {"GAIN": "High"}),
    ("saturation", 5e4, {"SATLEVEL": 50000}),
    ("filter", "F814W", {"FILTER1": "CLEAR1L", "FILTER2": "F814W"}),
    ("filter", "Clear", {"FILTER": "Clear"}),
    ("filter", "R", {"FILTER": "", "HIERARCH ESO INS FILT1 NAME": "R"}),
    ("zero_point", 26, {"MAGZERO": 26}),
    ("zero_point", None, {"MAGZP": 99.0}),
    ("zero_point", 30, {"MAGZPT": 25, "EXPTIME": 100}),
    ("zero_point", 27, {"FLUXMAG0": 10**10.8}),
    ("zero_point", 22.5, {"BUNIT": "nanomaggy"}),
]


@pytest.mark.parametrize(("name", "value", "cards"), KEYWORD_CASES, ids=str)
def test_read_metadata_resolves_keyword_aliases(name, value, cards):
    header = fits.Header()
    header.update(cards)
    assert getattr(read_metadata("a", header), name) == pytest.approx(value, abs=1e-8)


@pytest.mark.parametrize(
    "cards",
    [
        {"DATE-OBS": "2015-12-27"},
        {"DATE-OBS": "2015-12-27", "MJD": 57383},
        {"DATE-OBS": "2015-12-27", "MJD-OBS": 57383.0},
        {"DATE-OBS": "2015-12-27T00:00:00", "TIME-OBS": "06:00:00 EST"},
        {"DATE-OBS": "Sun Dec 27 2015"},
        {"UTDATE": "15/12/27", "UT": "06:00:00"},
        {"JD": START + 0.5},
        {"JD": (START + 2400000.5, "heliocentric")},
        {"BJD": START + 2400000.5},
        {"HJD_UTC": START + 2400000.5},
        {"UT": 6.0},
    ],
    ids=str,
)
def test_read_frame_reports_undetermined_time(tmp_path, cards):
    hdu = fits.PrimaryHDU(np.eye(4))
    hdu.header.update(cards)
    hdu.writeto(tmp_path / "a.fits")
    with pytest.warns(DiaWarning, match=f"a.fits: no UTC date .* {next(iter(cards))}"):
        assert read_frame(str(tmp_path / "a.fits")).meta.mjd is None


@pytest.mark.parametrize(
    "cards",
    [
        {"CRPIX2": None},
        {"CTYPE1": None, "CTYPE2": None},
        {"CTYPE1": "ELON-TAN", "CTYPE2": "ELAT-TAN"},
        {"CTYPE1": "RA---XYZ", "CTYPE2": "DEC--XYZ"},
        {"RADESYS": "GAPPT"},
    ],
    ids=str,
)
def test_read_frame_reports_unusable_wcs(runner, cards):
    pixels, header = runner.read_frame()
    header.update(cards)
    fits.writeto(runner / "a.fits", pixels, header)
    with pytest.warns(DiaWarning, match="a.fits: its WCS is ignored"):
        read_sky_positions(runner / "a.fits", np.ones(1), np.ones(1))


def read_sky_positions(path, x, y):
    wcs = read_frame(str(path)).meta.wcs
    return wcs and wcs.to_sky(x, y)


def test_read_frame_matches_noirlab_north_zero_points(data):
    paths = sorted((data / "noirlab_north").glob("*_ooi_*"))
    zero_points = [read_frame(str(path)).meta.zero_point for path in paths]
    assert zero_points == pytest.approx([26.29, 26.31, 26.32, 25.49], abs=0.1)  # legacypipe's


@pytest.mark.parametrize("zero_point", [25.6, 21.0])
def test_write_frame_applies_zero_point_offset_once(tmp_path, zero_point):
    meta = read_metadata("a", fits.Header({"INSTRUME": "90prime", "MAGZERO": 20.6}))
    with (tmp_path / "a.fits").open("wb") as stream:
        write_frame(stream, Frame(np.eye(4), replace(meta, zero_point=zero_point)), "")
    assert read_frame(str(tmp_path / "a.fits")).meta.zero_point == zero_point


def test_report_filter_mismatch_warns_only_for_different_bands(recwarn):
    for names in (("r DECam SDSS c0002", "r.00000"), ("ZTF_r", "rp"), ("", "g"), ("g", "i")):
        report_filter_mismatch(*(Metadata(filter=name) for name in names))
    (warning,) = recwarn
    assert "filter 'i' and frame has 'g'" in str(warning.message)


def test_write_frame_overrides_instrument_keywords(tmp_path):
    cards = {"L1ZP": 23, "EXPOSURE": 2.0, "PLTRAH": 14, "FILTER": "CLEAR", "PUPIL": "F150W"}
    meta = replace(read_metadata("a", fits.Header(cards)), zero_point=25.0, filter="r", exposure=9)
    with (tmp_path / "a.fits").open("wb") as stream:
        write_frame(stream, Frame(np.eye(4), meta), "")
    actual = read_frame(str(tmp_path / "a.fits")).meta
    assert (actual.zero_point, actual.filter, actual.exposure) == (25, "r", 9)


def test_read_metadata_derives_hst_zero_point():
    cards = {"PHOTFLAM": 7e-20, "PHOTPLAM": 8045.0, "BUNIT": "ELECTRONS/S", "EXPTIME": 500}
    density = 7e-20 * units.erg / units.s / units.cm**2 / units.AA
    expected = density.to_value(units.ABmag, units.spectral_density(8045 * units.AA))
    assert read_metadata("a", fits.Header(cards)).zero_point == pytest.approx(expected, abs=1e-3)


def test_keyword_aliases_give_same_candidates(runner):
    pixels, header = runner.read_frame()
    del header["MJD-*"]
    for keyword, alias in (("EXPTIME", "EXPOSURE"), ("FILTER", "FILTNAME"), ("MAGZP", "MAGZERO")):
        header.rename_keyword(keyword, alias)
    header.update({"DATE-OBS": "25/02/23", "UT": "4:47:00", "EGAIN": 1.0, "GAIN": 139})
    fits.writeto(runner / "a.fits", pixels, header)
    expected_rows = parse_rows((runner / "candidates.csv").read_bytes())
    for row, expected in zip(
        runner.detect_candidates("ref.fits a.fits"), expected_rows, strict=True
    ):
        assert {**row, "image_id": ""} == {**expected, "image_id": ""}


INVALID_CARDS = b"""\
lower   = 'a keyword in lower case'
BAD KEY = 1
ODD.KEY = 1
UNQUOTED= some words / a comment
OPEN    = 'never closed
QUOTE   = 'O'Brien'
NOVALUE =
NOSPACE =5
NOEQUAL   just text
NOEQUAL   twice
EXPONENT= 1.5e3
SPACED  = 1.5 E3
COMMA   = 1,5
NOTANUM = NaN
LOGICAL = true
NOSLASH = 12 degrees
COMPLEX = (1.0, 2.0)
OBSERVER= 'Jos\xe9' / caf\xc3\xa9
TEMP    = -20.0 / \xb0C
TABBED  = 'a\tb'
NULS    = 'a'\0\0\0
COMMENT \xe9\t\0 odd bytes
HISTORY = looks like a value
CONTINUE  'of nothing'
TWICE   = 1
TWICE   = 2
OBJECT  = 31
OBJECT  = 'Field: 12'
 INDENT = 1
EXTNAME = unquoted
DATE    = 'Sun Dec 27 2015'
DATE-END= '2015-13-45'
DATE-LOC= '2015-12-27T03:00:00.1234567'
EPOCH   = 1976.2
EQUINOX = 'J2000'
RADECSYS= 'fk5'
SPECSYS = 'none'
RESTFRQ = 'n/a'
CDELT1  = 0.0
CRDER1  = -1.0
CTYPE3  = 'STOKES'
PV3_1   = 1.0
CD0_1   = 1.0
TCTYP1  = 'RA---TAN'
TFORM1  = '1E'
BLANK   = -1
BLOCKED = T
CHECKSUM= 'stale'
DIAMETER= 0.6
LONG    = 'a string that runs on&'
CONTINUE  ' to the next card'
HIERARCH ESO DET CHIP NAME = 'ccd 50'
HIERARCH ESO BAD VALUE = what
HIERARCH no value at all""".split(b"\n")


def write_frame_with_raw_cards(runner, cards, drop=()):
    pixels, header = runner.read_frame()
    for keyword in drop:
        del header[keyword]
    text = header.tostring(endcard=False, padding=False).encode()
    text = text.replace(b"BITPIX  = " + b"16".rjust(20), b"BITPIX  = " + b"-32".rjust(20))
    text += b"".join(card.ljust(80) for card in (*cards, b"END"))
    body = pixels.astype(">f4").tobytes()
    blocks = text + b" " * (-len(text) % 2880) + body + bytes(-len(body) % 2880)
    (runner / "a.fits").write_bytes(blocks)


@pytest.mark.parametrize("line", field.READERS["new.fits"])
def test_commands_write_valid_fits_from_invalid_cards(runner, line):
    write_frame_with_raw_cards(runner, INVALID_CARDS)
    runner.run(line.format("a.fits"))
    runner.verify_fits("out.fits")


def test_invalid_cards_are_preserved_and_do_not_change_candidates(runner):
    write_frame_with_raw_cards(runner, INVALID_CARDS)
    expected_rows = parse_rows((runner / "candidates.csv").read_bytes())
    names = "x", "y", "ra", "dec", "flux", "mjd", "mag"
    assert (
        get_columns(runner.detect_candidates("ref.fits a.fits"), *names)
        == get_columns(expected_rows, *names)
    ).all()
    header = fits.getheader(runner / "out.fits")
    expected_cards = {"TWICE": 1, "EXPONENT": 1500, "DIAMETER": 0.6, "ESO DET CHIP NAME": "ccd 50"}
    expected_cards |= {"LONG": "a string that runs on to the next card", "EQUINOX": 2000}
    assert {keyword: header[keyword] for keyword in expected_cards} == expected_cards
    assert "Sun Dec 27 2015" in str(header["COMMENT"])


@pytest.mark.parametrize("missing_keyword", ["CRVAL2", "CRPIX*", "CTYPE*", "CD*"])
def test_incomplete_wcs_is_replaced_by_that_of_the_reference(runner, missing_keyword):
    expected = get_columns(parse_rows((runner / "candidates.csv").read_bytes()), "ra", "dec")
    write_frame_with_raw_cards(runner, [], drop=[missing_keyword])
    actual = get_columns(runner.detect_candidates("ref.fits a.fits"), "ra", "dec")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.2 / 3600)
    runner.verify_fits("out.fits")


def test_stack_preserves_pc_matrix_without_cdelt(runner):
    write_frame_with_raw_cards(runner, [b"PC1_1   = -2E-4", b"PC2_2   = 2E-4"], drop=["CD*"])
    runner.run("dia-stack a.fits ref.fits -o out.fits")
    runner.verify_fits("out.fits")
    scales = WCS(fits.getheader(runner / "out.fits"), fix=False).pixel_scale_matrix
    np.testing.assert_allclose(scales, np.diag([-2e-4, 2e-4]))


SIP = {"A_ORDER": 2, "B_ORDER": 2, "A_2_0": 2e-4, "B_1_1": -3e-4, "B_0_2": 1e-4}
SYSTEMS = {
    "SIP": {"CTYPE1": "RA---TAN-SIP", "CTYPE2": "DEC--TAN-SIP", **SIP},
    "SIP without its suffix": SIP,
    "TPV": {"CTYPE1": "RA---TPV", "CTYPE2": "DEC--TPV", "PV1_1": 1, "PV2_1": 1, "PV1_4": 1.5},
    "SCAMP's old TAN": {"PV1_0": 0, "PV1_1": 1, "PV2_1": 1, "PV1_5": 1.5, "PV2_7": 90},
    "PC over a stale CD": {"PC1_1": -2e-4, "PC2_2": 2e-4, "CDELT1": 1, "CDELT2": 1, "CROTA2": 9},
    "unit names": {"CUNIT1": "DEG", "CUNIT2": "degree"},
    "across RA 0": {"CRVAL1": -0.001},
    "FK4": {"RADESYS": "FK4", "EQUINOX": 1950},
    "galactic": {"CTYPE1": "GLON-TAN", "CTYPE2": "GLAT-TAN"},
    "swapped axes": {"CTYPE1": "DEC--TAN", "CTYPE2": "RA---TAN", "CRVAL1": -30, "CRVAL2": 150},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("system", SYSTEMS)
def test_write_frame_preserves_sky_positions_of_astropy(runner, system):
    pixels, header = runner.read_frame()
    header.update(SYSTEMS[system])
    fits.writeto(runner / "a.fits", pixels, header)
    save_frame(runner / "out.fits", read_frame(str(runner / "a.fits")))
    runner.verify_fits("out.fits")
    wcs = read_frame(str(runner / "out.fits")).meta.wcs
    x, y = np.random.default_rng(0).uniform(0, 127, (2, 20))
    ra, dec = wcs.to_sky(x, y)
    del header["CUNIT*"]
    expected = WCS(header).pixel_to_world(x, y)
    assert isinstance(expected.frame, FK4) == (system == "FK4")
    assert expected.icrs.separation(SkyCoord(ra, dec, unit="deg")).arcsec.max() < 0.002
    assert ra.min() >= 0
    np.testing.assert_allclose(wcs.to_pixels(ra, dec), (x, y), atol=0.01)


@pytest.mark.parametrize("system", ["SIP", "TPV"])  # the direct map, and that of astropy
def test_pipe_sky_positions_match_astropy_and_round_trip(runner, system):
    pixels, header = runner.read_frame()
    header.update(SYSTEMS[system])
    fits.writeto(runner / "a.fits", pixels, header)
    fits.writeto(runner / "b.fits", runner.read_frame("ref.fits")[0])  # without a WCS
    x, y, ra, dec = get_columns(runner.detect_candidates("b.fits a.fits"), "x", "y", "ra", "dec").T
    expected = WCS(header, fix=False).pixel_to_world(x - 1, y - 1)
    assert expected.icrs.separation(SkyCoord(ra, dec, unit="deg")).arcsec.max() < 0.002
    photometry_rows = parse_rows(runner.run(f"dia-phot out.fits --radec {ra[0]},{dec[0]}"))
    assert get_columns(photometry_rows, "x", "y") == pytest.approx((x[0], y[0]), abs=0.01)
    runner.verify_fits("out.fits")


def test_wcs_inverse_rejects_spurious_solutions_for_distant_stars(runner):
    header = runner.read_frame()[1]
    header.update(SYSTEMS["SIP"])
    wcs = read_metadata("a", header).wcs
    ra, dec = np.random.default_rng(0).uniform(-3, 3, (2, 20000)) + [[150], [-30]]
    x, y = wcs.to_pixels(ra, dec)
    is_solved = np.isfinite(x)
    assert 0 < is_solved.sum() < len(x)
    assert (
        np.abs(
            np.subtract(wcs.to_sky(x[is_solved], y[is_solved]), (ra[is_solved], dec[is_solved]))
        ).max()
        < 1e-4
    )


def test_read_frame_does_not_use_plate_epoch_as_equinox(data):
    frame = read_frame(str(data / "fits_samples" / "dss.14.29.56-62.41.05.fits.gz"))
    center = SkyCoord(*frame.meta.wcs.to_sky(np.array([49.0]), np.array([49.0])), unit="deg")
    assert (frame.meta.exposure, frame.meta.mjd) == pytest.approx((4200, 42848.759028), abs=1e-6)
    assert center.separation(SkyCoord("14h29m56s -62d41m05s")).arcsec < 5


def test_write_frame_preserves_simulated_wcs(tmp_path):
    frame = simulate_pair(Config(size=64, stars=3, galaxies=0, transients=0, distortion=2)).ref
    with (tmp_path / "a.fits").open("wb") as stream:
        write_frame(stream, frame, "")
    corner = np.array([0.0]), np.array([63.0])
    actual = read_frame(str(tmp_path / "a.fits")).meta.wcs.to_sky(*corner)
    np.testing.assert_allclose(actual, frame.meta.wcs.to_sky(*corner), 0, 1e-9)


@pytest.mark.parametrize(("star_count", "depth_ratio"), [(200, 1), (0, 2), (200, 4)])
def test_read_frame_rejects_variance_given_as_weight(tmp_path, star_count, depth_ratio):
    signal = render_gaussians((400, 400), *draw_stars(0, star_count, 400), 3.0)
    variance = (signal + 900) * np.repeat([1, depth_ratio], 200)
    planes = {"var": variance, "weight": 1 / variance, "uniform": np.ones_like(variance)}
    planes["a"] = np.random.default_rng(0).normal(signal, np.sqrt(variance))
    paths = {name: str(tmp_path / f"{name}.fits") for name in planes}
    for name, values in planes.items():
        fits.writeto(paths[name], values)
    sigma = read_frame(paths["a"], FrameOptions(weight=paths["weight"])).sigma
    np.testing.assert_allclose(sigma**2, variance, rtol=1e-5)
    assert (read_frame(paths["a"], FrameOptions(weight=paths["uniform"])).sigma == 1).all()
    with pytest.raises(DataError, match=r"var.fits: .* give it as a variance"):
        read_frame(paths["a"], FrameOptions(weight=paths["var"]))
