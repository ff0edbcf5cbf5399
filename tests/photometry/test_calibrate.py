from dataclasses import replace

import numpy as np
import pytest
from astropy.io import fits
from fields import draw_stars, expose_frame, render_gaussians
from harness.fixtures import *  # noqa: F403

from dia_tools.core.errors import DataError, InputError
from dia_tools.core.table import Table
from dia_tools.core.wcs import TanWcs
from dia_tools.io.bands import select_magnitude_column
from dia_tools.io.frames import read_frame
from dia_tools.io.simulations import save_frame
from dia_tools.io.tables import read_table
from dia_tools.photometry.colors import select_colors
from dia_tools.photometry.standards import calibrate
from dia_tools.photometry.zero_point import fit_zero_point
from dia_tools.simulate import Config, simulate_pair

SHAPE = 400, 400
TRUE_WCS = TanWcs(150.0, 30.0, (200.0, 200.0), (-1.6e-4, 1.2e-4, 1.2e-4, 1.6e-4))


def fit_stars(magnitude, flux, error, color):
    points = np.random.default_rng(1).uniform(0, 500, (len(flux), 2))
    return fit_zero_point(magnitude, flux, error, color, points, (500, 500), "frame")


def draw_photometry(count, slope=1.0, color_term=0.0):
    rng = np.random.default_rng(count)
    magnitude, color = 20 - rng.exponential(1.6, count).clip(0, 7), rng.normal(0.7, 0.3, count)
    flux = 10 ** (0.4 * (27 + color_term * (color - 0.7) - 16 - (magnitude - 16) / slope))
    error = np.sqrt(60**2 + flux)
    return magnitude, flux * rng.normal(1, 0.01, count) + rng.normal(0, error), error, color


@pytest.mark.parametrize("count", [60, 3000])
@pytest.mark.parametrize("min_offset, max_offset", [(0.1, 2), (-0.5, -0.5), (-3, 3)])
def test_fit_zero_point_thirty_percent_outliers_do_not_bias_fit(count, min_offset, max_offset):
    magnitude, flux, error, _ = draw_photometry(count)
    offsets = (np.arange(count) % 10 < 3) * np.random.default_rng(0).uniform(
        min_offset, max_offset, count
    )
    fit, _, is_inlier = fit_stars(magnitude + offsets, flux, error, None)
    assert fit.zero_point == pytest.approx(27, abs=min(0.01, 4 * fit.error))
    assert fit.slope == pytest.approx(1, abs=4 * fit.slope_error)
    assert np.nanmean(is_inlier[offsets == 0]) > 0.95
    assert not np.nansum(is_inlier[np.abs(offsets) > 7 * np.hypot(error / flux, 0.02)])


def test_fit_zero_point_recovers_slope_color_term_scatter_and_range():
    magnitude, flux, error, color = draw_photometry(2000, slope=1.03, color_term=0.12)
    flux = np.minimum(flux, 10 ** (0.4 * (27 - 14)))
    fit = fit_stars(magnitude, flux, error, color)[0]
    assert fit.slope == pytest.approx(1.03, abs=0.003)
    assert (fit.color_term, fit.color) == pytest.approx((0.12, 0.7), abs=0.02)
    assert fit.scatter == pytest.approx(0.011, abs=0.004)
    assert (fit.brightest, fit.faintest) == pytest.approx((13.92, 20), abs=0.1)


def test_fit_zero_point_unrelated_magnitudes_or_two_stars_raises_data_error():
    magnitude, flux, error, _ = draw_photometry(200)
    for invalid_magnitude in (magnitude[::-1], 2 * magnitude, np.full(200, 15.0)):
        with pytest.raises(DataError, match="column of magnitudes"):
            fit_stars(invalid_magnitude, flux, error, None)
    with pytest.raises(DataError, match="3 are needed"):
        fit_stars(magnitude[:2], flux[:2], error[:2], None)


def make_empty_catalog(columns):
    return Table(dict.fromkeys(columns.split(), np.zeros(1)))


@pytest.mark.parametrize(
    "columns, band, expected",
    [
        ("gMeanPSFMag rMeanPSFMag rMeanPSFMagErr", "r.00000", "rMeanPSFMag"),
        ("Gmag gmag e_gmag", "g DECam SDSS c0001", "gmag"),
        ("Bmag Vmag", "Bessell-V", "Vmag"),
        ("phot_bp_mean_mag phot_g_mean_mag", "clear", "phot_g_mean_mag"),
        ("Jmag e_Jmag", "", "Jmag"),
    ],
)
def test_select_magnitude_column_returns_column_of_filter(columns, band, expected):
    assert select_magnitude_column(make_empty_catalog(columns), band) == expected


@pytest.mark.parametrize("columns, band", [("gmag rmag", "R"), ("parallax", "r")])
def test_select_magnitude_column_without_match_raises_input_error(columns, band):
    with pytest.raises(InputError, match="--mag-column"):
        select_magnitude_column(make_empty_catalog(columns), band)


def compute_cloud_extinction(x, y):
    return 0.2 + 0.15 * np.sin(x / 90) * np.cos(y / 110)


def calibrate_gaussian_stars(extinction=None, **metadata):
    """Return the metadata of a calibrated frame with `TRUE_WCS` and a zero point of 27."""
    x, y, flux = draw_stars(1, 150, 400, 1e4)
    catalog = Table(dict(zip(("ra", "dec"), TRUE_WCS.to_sky(x, y), strict=True)))
    transmission = 10 ** (-0.4 * extinction(x, y)) if extinction else 1
    frame = expose_frame(render_gaussians(SHAPE, x, y, flux * transmission, 3.5), 2, **metadata)
    return calibrate(frame, catalog, 27 - 2.5 * np.log10(flux))[0].meta


@pytest.mark.parametrize(
    "header_wcs",
    [None, replace(TRUE_WCS, center=(203.0, 198.0)), replace(TRUE_WCS, center=(290.0, 140.0))],
    ids=["missing", "4 pixels", "108 pixels"],
)
def test_calibrate_missing_or_offset_wcs_solves_wcs_and_zero_point(header_wcs):
    meta, corners = calibrate_gaussian_stars(wcs=header_wcs), np.mgrid[0:399:2j, 0:399:2j]
    assert meta.is_wcs_verified
    # 150 centroids with errors below 0.04 pixels determine the corners to 0.01 pixels.
    np.testing.assert_allclose(TRUE_WCS.to_pixels(*meta.wcs.to_sky(*corners)), corners, atol=0.05)
    assert meta.zero_point == pytest.approx(27, abs=0.01)
    assert meta.zero_point_map is None


@pytest.mark.parametrize("pointing_error, cards", [(450, {"PIXSCALE": 0.72}), (60, {})])
def test_calibrate_pointing_only_solves_wcs_in_much_larger_catalog(pointing_error, cards):
    x, y, flux = draw_stars(1, 6000, 4000, 1e4)
    x, y = x - 1000, y - 1500
    catalog = Table(dict(zip(("ra", "dec"), TRUE_WCS.to_sky(x, y), strict=True)))
    ra, dec = TRUE_WCS.to_sky(np.array(200.0 + pointing_error), np.array(200.0))
    header = fits.Header({"RA": float(ra), "DEC": float(dec), **cards})
    rows = (np.abs(x - 200) < 220) & (np.abs(y - 200) < 220)
    frame = expose_frame(
        render_gaussians(SHAPE, x[rows], y[rows], flux[rows], 3.5), 2, header=header
    )
    meta = calibrate(frame, catalog, 27 - 2.5 * np.log10(flux))[0].meta
    corners = np.mgrid[0:399:2j, 0:399:2j]
    np.testing.assert_allclose(TRUE_WCS.to_pixels(*meta.wcs.to_sky(*corners)), corners, atol=0.1)
    assert meta.zero_point == pytest.approx(27, abs=0.01)


@pytest.mark.parametrize(
    "columns, band, expected",
    [
        ({"gmag": 5, "rmag": 3, "imag": 2}, "rmag", 2),
        ({"mag_r": 3, "mag_i": 2}, "mag_r", 1),
        ({"Gmag": 5, "BPmag": 7, "RPmag": 4, "gmag": 0}, "Gmag", 3),
        ({"phot_g_mean_mag": 5, "BP-RP": 4}, "phot_g_mean_mag", 4),
        ({"Gmag": 5, "rmag": 3}, "rmag", None),
    ],
)
def test_select_colors_returns_color_next_to_band(columns, band, expected):
    catalog = Table({name: np.array([value], float) for name, value in columns.items()})
    assert select_colors(catalog, band) == expected


def test_select_colors_ignores_sentinel_magnitudes_and_text():
    catalog = Table({"gmag": np.array([15.5, 0, -9.999]), "rmag": np.full(3, 15.0)})
    np.testing.assert_array_equal(select_colors(catalog, "rmag"), [0.5, np.nan, np.nan])
    catalog = Table({"mag": np.ones(1), "color": np.array(["red"], object)})
    assert select_colors(catalog, "mag") is None


def test_calibrate_correct_wcs_is_retained_and_verified():
    meta = calibrate_gaussian_stars(wcs=TRUE_WCS)
    assert (meta.wcs, meta.is_wcs_verified) == (TRUE_WCS, True)


def test_calibrate_cloud_returns_zero_point_map_with_calibrated_error():
    meta = calibrate_gaussian_stars(compute_cloud_extinction, wcs=TRUE_WCS)
    x, y = np.random.default_rng(0).uniform(0, 400, (2, 1000))
    zero_point, zero_point_error = meta.evaluate_zero_point(x, y, SHAPE)  # zp and zp_err
    residuals = zero_point - (27 - compute_cloud_extinction(x, y))
    assert np.sqrt(np.mean(residuals**2)) < 0.015  # the extinction has an RMS of 0.07 mag
    # The map has about 20 independent values, so the RMS has a relative σ of 1 / √40.
    normalized_rms = np.sqrt(np.mean((residuals / zero_point_error) ** 2))
    assert normalized_rms == pytest.approx(1, abs=3 / np.sqrt(40))


@pytest.fixture(scope="module")
def simulation():
    return simulate_pair(Config(seed=11, size=512))


@pytest.mark.parametrize("case", ["no WCS", "pixels", "four stars"])
def test_calibrate_simulated_frame_recovers_zero_point(simulation, case):
    frame, catalog = simulation.new, simulation.stars
    if case == "four stars":
        catalog = catalog.take(np.flatnonzero(np.abs(catalog["mag"] - 15) < 1)[:4])
    wcs = frame.meta.wcs if case == "four stars" else None
    positions = catalog.select(["x", "y"] if case == "pixels" else ["ra", "dec"])
    uncalibrated = replace(frame, meta=replace(frame.meta, wcs=wcs))
    _, fit, _ = calibrate(uncalibrated, positions, catalog["mag"])
    assert fit.zero_point == pytest.approx(frame.meta.zero_point, abs=0.01)


def test_dia_calibrate_writes_zero_point_and_rejects_unrelated_catalog(
    simulation, launcher, tmp_path
):
    new, stars = simulation.new, simulation.stars
    save_frame(tmp_path / "new.fits", replace(new, meta=replace(new.meta, zero_point=20.0)))
    rng = np.random.default_rng(0)
    color = rng.normal(0.6, 0.3, len(stars))
    r_magnitude = stars["mag"] + 0.1 * (color - 0.6) + (np.arange(len(stars)) % 10 < 3) * 0.7
    r_magnitude[5::20] = -999
    catalogs = ("ps1.csv", stars["dec"], None), ("unrelated.csv", stars["dec"][::-1], 10)
    for name, dec, row_count in catalogs:
        header = "raMean,decMean,gMeanPSFMag,rMeanPSFMag"
        rows = np.transpose([stars["ra"], dec, r_magnitude + color, r_magnitude])[:row_count]
        np.savetxt(tmp_path / name, rows, "%.7f", ",", header=header, comments="")
    line = "dia-calibrate --catalog ps1.csv --write-stars fit.csv"
    result = launcher.run(line, tmp_path, (tmp_path / "new.fits").read_bytes())
    assert result.status == 0 and "in rMeanPSFMag" in result.stderr, result.stderr
    (tmp_path / "out.fits").write_bytes(result.stdout)
    output, header = read_frame(str(tmp_path / "out.fits")), fits.getheader(tmp_path / "out.fits")
    expected = new.meta.zero_point + 0.1 * (header["ZPCOLOR0"] - 0.6)
    assert output.meta.zero_point == pytest.approx(expected, abs=0.01)
    assert header["ZPCOLOR"] == pytest.approx(0.1, abs=0.03)
    assert output.meta.image_id == new.meta.image_id and np.array_equal(output.pixels, new.pixels)
    assert np.nansum(read_table(tmp_path / "fit.csv")["is_inlier"]) == header["ZPNSTAR"]

    result = launcher.run(
        "dia-calibrate new.fits --catalog unrelated.csv -o rejected.fits", tmp_path
    )
    assert result.status == 3
    assert "covers the field" in result.stderr and not (tmp_path / "rejected.fits").exists()


def test_calibrate_crowded_field_gives_linear_fluxes_and_true_zero_point():
    x, y, flux = draw_stars(6, 900, 400, 2e3, 2e5)
    frame = expose_frame(render_gaussians(SHAPE, x, y, flux, 6.0), 1)
    fit = calibrate(frame, Table({"x": x, "y": y}, "stars"), 25 - 2.5 * np.log10(flux))[1]
    assert fit.slope == pytest.approx(1, abs=0.03)
    assert fit.zero_point == pytest.approx(25, abs=0.05)  # the PSF's wings limit its accuracy
