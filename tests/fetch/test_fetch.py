import time
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.time import Time
from astropy.wcs import WCS
from fields import expose_frame, render_gaussians
from harness.fixtures import get_columns, parse_rows

from dia_tools.core.wcs import TanWcs
from dia_tools.fetch import template
from dia_tools.io.pointing import read_pixel_scale, read_pointing

MJD, SIZE, SCALE = 61000.25, 160, 1.5
FETCH = "dia-fetch --no-cache --retries 0"
OVERFLOW = '<INFO name="QUERY_STATUS" value="OVERFLOW"/>'
POSITIONS = {"RA_ICRS": [10.0, 10.1], "DE_ICRS": [5.0, 5.1]}


@pytest.fixture(autouse=True)
def frame(server, tmp_path):
    """Write new.fits: a rotated r-band frame of the server's stars, with one transient."""
    matrix = np.array([-0.96, 0.28, 0.28, 0.96]) * SCALE / 3600
    wcs, stars = TanWcs(*server.center, (79.5, 79.5), tuple(matrix)), server.stars
    x, y = wcs.to_pixels(stars["RA_ICRS"], stars["DE_ICRS"])
    flux = 10 ** (0.4 * (28 - np.append(stars["rmag"], 18)))
    image = render_gaussians((SIZE, SIZE), np.append(x, 60), np.append(y, 99), flux, 3.0)
    header = fits.Header({**wcs.to_cards(), "FILTER": "SDSS r'", "MJD-AVG": MJD, "GAIN": 1.0})
    fits.writeto(tmp_path / "new.fits", expose_frame(image, 1).pixels, header)


def test_fetch_stars_requests_cone_around_frame_and_caches_reply(runner, server):
    output = runner.run("dia-fetch stars new.fits --mag-limit 19.5")
    assert (
        runner.run("dia-fetch stars --mag-limit 19.5", (runner / "new.fits").read_bytes()) == output
    )
    [(path, parameters)] = server.requests
    assert (path, parameters["-source"]) == ("/viz-bin/votable", "J/ApJ/867/105/refcat2")
    assert (parameters["-c"], parameters["rmag"]) == ("359.99500000+20.00000000", "<19.5")
    assert 3600 * float(parameters["-c.rd"]) == pytest.approx(159 * SCALE / 2**0.5 + 60, abs=0.1)
    expected = [server.stars[name] for name in ("RA_ICRS", "DE_ICRS", "rmag")]
    columns = get_columns(parse_rows(output), "ra", "dec", "rmag").T
    np.testing.assert_allclose(columns, expected, atol=1e-7, rtol=0)


@pytest.mark.filterwarnings("ignore::erfa.ErfaWarning")
def test_fetch_stars_applies_proper_motion_and_preserves_identifiers(runner, server):
    identifier, ra, dec = 4295806720123456789, [0.0001, 80.0, 30.0], [60.0, 89.9999, 1.0]
    motions = {"pmRA": [-800.0, 300.0, np.nan], "pmDE": [100.0, 900.0, np.nan]}
    columns = {"Source": [identifier, 2, 3], "RA_ICRS": ra, "DE_ICRS": dec, **motions}
    server.replies.append(server.format_votable(columns))
    rows = parse_rows(runner.run(f"{FETCH} stars new.fits --survey gaia"))
    pm_ra, pm_dec = np.nan_to_num(list(motions.values())) * units.mas / units.yr
    start = SkyCoord(ra, dec, unit="deg", pm_ra_cosdec=pm_ra, pm_dec=pm_dec, obstime="J2016")
    expected = start.apply_space_motion(Time(MJD, format="mjd", scale="tt"))
    separations = expected.separation(SkyCoord(get_columns(rows, "ra", "dec"), unit="deg"))
    assert separations.arcsec.max() < 0.001
    assert (rows[0]["name"], rows[2]["pmRA"]) == (str(identifier), "")


def test_fetch_stars_ps1_excludes_extended_sources(runner, server):
    magnitudes = {"imag": [18.0, 18.0, 18.0], "iKmag": [18.05, 17.5, np.nan]}
    columns = {"objID": [1, 2, 3], "RAJ2000": [1.0] * 3, "DEJ2000": [2.0] * 3, **magnitudes}
    server.replies.append(server.format_votable(columns))
    rows = parse_rows(runner.run(f"{FETCH} stars new.fits --survey ps1"))
    assert [row["name"] for row in rows] == ["1", "3"]


def test_fetch_empty_reply_fails_for_stars_and_gives_header_otherwise(runner, server):
    message = '<INFO name="QUERY_STATUS" value="ERROR">No solar system object was found</INFO>'
    server.replies += [server.format_votable({})] * 2 + [server.format_votable({}, message)]
    runner.assert_fails(f"{FETCH} stars new.fits --survey ps1", "outside the survey", status=3)
    assert runner.run(f"{FETCH} galaxies new.fits").startswith(b"name,ra,dec,Bmag,")
    assert runner.run(f"{FETCH} asteroids new.fits").count(b"\n") == 1


@pytest.mark.parametrize("kind, key", [("galaxies", "-c.rd"), ("asteroids", "-rd")])
def test_fetch_has_wide_margin_and_does_not_cache_empty_reply(runner, server, kind, key):
    server.replies += [server.format_votable({})] * 2
    for _ in range(2):
        runner.run(f"dia-fetch {kind} new.fits")
    radii = [3600 * float(parameters[key]) for _, parameters in server.requests]
    assert radii == pytest.approx([159 * SCALE / 2**0.5 + 900] * 2, abs=0.1)


@pytest.mark.parametrize(
    "infos, option",
    [(OVERFLOW, ""), ("", "--max-rows 2"), ('<INFO name="-out.max" value="2"/>', "")],
)
def test_fetch_row_limit_reached_exits_3(runner, server, infos, option):
    server.replies.append(server.format_votable(POSITIONS, infos))
    runner.assert_fails(f"{FETCH} stars new.fits {option}", "truncated at 2 rows", status=3)


def send_slowly(handler):
    handler.send_reply(200, b"<", 100)
    with suppress(OSError):
        for _ in range(99):
            time.sleep(0.05)
            handler.wfile.write(b" ")


def test_fetch_invalid_reply_exits_1_and_is_not_cached(runner, server):
    valid_reply = server.format_votable(POSITIONS)
    cases = [
        (b"<html><body>Maintenance</body></html>", "not a complete VOTable"),
        (valid_reply[: valid_reply.rindex(b"<TR>")], "not a complete VOTable"),
        (b"", "not a complete VOTable"),
        (server.format_votable(POSITIONS, '<INFO name="Error" value="no disk"/>'), "no disk"),
        (lambda handler: handler.send_reply(200, valid_reply, 9999), "IncompleteRead"),
        (lambda _: time.sleep(1), "timed out"),
        (send_slowly, "timed out"),
    ]
    for reply, cause in cases:
        server.replies.append(reply)
        runner.assert_fails("dia-fetch variables new.fits --retries 0 --timeout 0.4", cause)
    assert len(server.requests) == len(cases)


def test_fetch_retries_server_errors_but_not_client_errors(runner, server):
    server.replies += [(503, b"busy")] * 2 + [(400, b'{"title": "bad size"}'), (503, b"busy")]
    runner.assert_fails(f"{FETCH} stars new.fits --retries 1", "2 attempt", "503")
    runner.assert_fails(f"{FETCH} stars new.fits --retries 1", "bad size")
    assert len(parse_rows(runner.run(f"{FETCH} stars new.fits --retries 1"))) == 260
    assert len(server.requests) == 5


def test_fetch_recorded_replies(runner, server, data):
    names = "no_server_error.xml", "kang2010.xml", "skybot_query.vot", "skybot_query.vot"
    server.replies += [(data / "replies" / name).read_bytes() for name in names]
    runner.assert_fails(f"{FETCH} variables new.fits", "database is not currently reachable")
    runner.assert_fails(f"{FETCH} variables new.fits", "truncated at 50 rows", status=3)
    rows = parse_rows(runner.run(f"{FETCH} asteroids new.fits --observatory W84"))
    parameters = server.requests[-1][1]
    assert (float(parameters["-ep"]), parameters["-loc"]) == (MJD + 2400000.5, "W84")
    assert (len(rows), rows[0]["name"], rows[0]["Vmag"]) == (4, "G!kun||'homdima", "19.6")
    columns = get_columns(rows, "ra", "dec", "ra_rate", "dec_rate", "position_error", "mjd")
    assert columns[2] == pytest.approx([81.212289, 4.632824, -28.383, 8.157, 0.077, MJD], abs=1e-6)
    geocentric = parse_rows(runner.run(f"{FETCH} asteroids new.fits"))
    assert float(geocentric[2]["position_error"]) == pytest.approx(
        0.077 + 8.794 / 1.5944, abs=0.002
    )


def test_fetch_template_is_linear_calibrated_and_subtracts(runner, server):
    runner.run(f"{FETCH} template new.fits -o ref.fits")
    assert server.requests[0][1]["hips"] == "CDS/P/PanSTARRS/DR1/r"
    header = fits.getheader(runner / "ref.fits")
    assert header["MAGZP"] == pytest.approx(25, abs=0.02)
    assert header["ZPSLOPE"] == pytest.approx(1, abs=0.005)
    assert WCS(header).pixel_scale_matrix[1, 1] * 3600 == pytest.approx(SCALE, rel=1e-4)
    [row] = runner.detect_candidates("ref.fits new.fits")
    assert get_columns([row], "x", "y") == pytest.approx([61, 100], abs=0.2)
    assert float(row["flux"]) == pytest.approx(1e4, abs=4 * float(row["flux_err"]))


def test_fetch_mosaic_tiles_join_into_one_grid(server, monkeypatch):
    def send_request(_, payload, parse):
        return parse(server.render_survey_image(payload))

    client = SimpleNamespace(send_request=send_request)
    arguments = client, "r", TanWcs(*server.center, (50, 40), (-2e-4, 0, 0, 2e-4)), (80, 100), True
    expected = template._fetch_mosaic(*arguments)
    monkeypatch.setattr(template, "_TILE_SIZE", 60)
    assert expected.max() > 300  # the noise of a difference is 1.4
    np.testing.assert_allclose(template._fetch_mosaic(*arguments), expected, atol=7)


def test_fetch_template_wrong_scaling_or_coverage_or_size_fails(runner, server):
    line = f"{FETCH} template new.fits --pixel-scale 1 --margin 0"
    runner.assert_fails(f"{line} --scaling linear", "linear", status=3)
    server.replies.append(server.format_fits(np.full((227, 227), np.nan)))
    runner.assert_fails(line, "100% of the field is outside the survey", status=3)
    server.replies += [
        server.format_fits(np.ones((9, 9))),
        server.format_fits(np.ones((227, 227)))[:9000],
    ]
    runner.assert_fails(line, "expected (227, 227)")
    runner.assert_fails(line, "not a complete FITS image")
    runner.assert_fails(f"{line} --band V", "no band 'V'", status=2)


def test_fetch_frame_without_wcs_uses_pointing_or_fails(runner, server):
    header = fits.Header({"OBJCTRA": "23 59 58.8", "OBJCTDEC": "+20 01 00", "FILTER": "r"})
    fits.writeto(runner / "raw.fits", fits.getdata(runner / "new.fits"), header)
    runner.assert_fails(f"{FETCH} stars raw.fits", "give --pixel-scale")
    runner.assert_fails(f"{FETCH} asteroids raw.fits --pixel-scale 1.5", "no time of exposure")
    runner.run(f"{FETCH} stars raw.fits --pixel-scale 1.5")
    [(_, parameters)] = server.requests
    assert parameters["-c"] == "359.99500000+20.01666667"
    assert 3600 * float(parameters["-c.rd"]) == pytest.approx(SIZE * SCALE / 2**0.5 + 600)


@pytest.mark.parametrize(
    "cards, expected",
    [
        ([("RA", " 18:15:30"), ("DEC", "-00:30:00")], (273.875, -0.5)),
        ([("RA", 10.5, "[h]"), ("DEC", 5.0)], (157.5, 5)),
        ([("RA", 10.5, "degrees"), ("DEC", 5.0)], (10.5, 5)),
        ([("RA", 10.5), ("DEC", 5.0)], None),
        ([("RA", "00:00:00"), ("DEC", "00:00:00")], None),
        # 25 years of precession are 46.1 and 0 arcseconds per year at this position.
        ([("RA", 90.0), ("DEC", 0.0), ("EQUINOX", 2025.0)], (90 - 25 * 46.1 / 3600, 0)),
    ],
)
def test_read_pointing_returns_j2000_degrees_or_none(cards, expected):
    assert read_pointing(fits.Header(cards)) == (expected and pytest.approx(expected, abs=1e-3))


def test_read_pixel_scale_ignores_scale_without_unit():
    header = fits.Header({"SCALE": 12.0, "XPIXSZ": 27.0, "FOCALLEN": 7475.0})
    assert read_pixel_scale(header) == pytest.approx(0.745, abs=0.001)
