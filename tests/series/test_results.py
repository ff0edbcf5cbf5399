from dataclasses import replace

import numpy as np
import pytest
import seasons
from astropy import units
from astropy.coordinates import EarthLocation, SkyCoord
from astropy.time import Time
from fields import expose_frame, select_near
from seasons import ASTEROID, EPOCH_COUNT, MJD, SOURCES

from dia_tools import api
from dia_tools.core.errors import DiaWarning
from dia_tools.core.table import Table
from dia_tools.core.wcs import TanWcs
from dia_tools.io.simulations import save_table
from dia_tools.io.tables import read_table


def get_object(season, name):
    """Return the row and the light curve of the only object near the source `name`."""
    row = select_near(season.objects, *SOURCES[name][0], 8)
    assert len(row) == 1
    return row, season.lightcurves.take(season.lightcurves["id"] == row["object_id"][0])


def test_series_unusable_frames_get_row_with_cause(season):
    causes = dict(zip(season.epochs["frame_file"], season.epochs["failure_cause"], strict=True))
    assert "no stars" in causes.pop("frames/overcast.fits")
    assert "truncated" in causes.pop("frames/truncated.fits").partition(":")[2]
    assert "same exposure as frames/e01.fits" in causes.pop("frames/repeated.fits")
    assert "is the reference" in causes.pop("frames/template.fits")
    assert list(causes.values()) == [""] * EPOCH_COUNT
    assert season.stderr == "dia-series: 4 of 16 frames failed; epochs.csv has each cause\n"


def test_series_partial_overlap_has_footprint_and_no_flux_outside(season):
    epoch = season.epochs.take(season.epochs["frame_file"] == "frames/e04.fits")
    assert epoch["covered_fraction"][0] == pytest.approx(100 / 160, abs=0.005)
    corners = np.array(epoch["footprint"][0].split(), float)[:4]
    assert corners == pytest.approx([-59.5, 0.5, 100.5, 0.5], abs=0.3)
    _, curve = get_object(season, "variable")
    assert list(np.flatnonzero(np.isnan(curve["flux"]))) == [4] and curve["flags"][4] == 1


@pytest.mark.parametrize("name", SOURCES)
def test_series_source_is_one_object_with_true_flux_in_every_epoch(season, name):
    position, ref_flux, flux = SOURCES[name]
    row, curve = get_object(season, name)
    assert curve["mjd"] == pytest.approx(MJD, abs=1e-6)
    pulls = (curve["flux"] - (flux - ref_flux)) / np.hypot(
        curve["flux_err"], 0.005 * (flux - ref_flux)
    )
    assert np.nanmax(np.abs(pulls)) < 3.5
    offset = np.hypot(row["x"] - position[0], row["y"] - position[1])[0]
    assert offset <= 4 * np.nan_to_num(row["position_err"][0])
    assert row["object_origin"][0] == {"faint": "coadd", "blank": "target"}.get(name, "detection")


def test_series_supernova_has_first_detection_last_limit_and_rate(season):
    row, _ = get_object(season, "supernova")
    assert (row["limit_mjd"][0], row["first_mjd"][0]) == pytest.approx(MJD[5:7], abs=1e-6)
    assert (
        row["mag_rate"][0] == pytest.approx(0.5, abs=4 * row["mag_rate_err"][0])
        and row["mag_rate_err"] < 0.02
    )
    detections = season.candidates.take(season.candidates["object_id"] == row["object_id"][0])
    assert len(detections) == row["n_epochs"][0] == 6
    assert np.abs(detections["ref_x"] - row["x"]).max() < 0.2 < np.ptp(detections["x"])


def test_series_variable_has_highest_chi2_and_total_flux(season):
    row, curve = get_object(season, "variable")
    supernova, _ = get_object(season, "supernova")
    assert set(np.sort(np.nan_to_num(season.objects["chi2"]))[-2:]) == {
        *row["chi2"],
        *supernova["chi2"],
    }
    assert np.nanmax(np.abs(curve["total_flux"] / SOURCES["variable"][2] - 1)) < 0.03
    assert get_object(season, "blank")[0]["chi2"][0] < 3


def test_series_asteroid_is_one_moving_object(season):
    row = select_near(season.objects, *ASTEROID[1], 14)
    assert list(row["is_mover"]) == [1] and row["n_epochs"][0] == 3
    assert row["track_speed"][0] == pytest.approx(np.hypot(9, 4) / 0.72, rel=0.02)
    assert row["track_angle"][0] == pytest.approx(np.degrees(np.arctan2(-9, -4)) + 360, abs=1)
    curve = season.lightcurves.take(season.lightcurves["id"] == row["object_id"][0])
    assert np.column_stack([curve["x"], curve["y"]]) == pytest.approx(ASTEROID, abs=0.2)
    assert np.abs((curve["flux"] - 8e3) / curve["flux_err"]).max() < 3.5


def test_series_stars_and_bin_give_nightly_rows_for_constant_stars(season, season_copy, shell):
    shell(f"{season.command} --stars --bin -o out")
    objects, curves = (read_table(season_copy / f"out/{n}.csv") for n in ("objects", "lightcurves"))
    stars = objects.take(objects["object_origin"] == "star")
    assert len(stars) > 35 and 0.6 < np.nanmedian(stars["chi2"]) < 1.4
    assert len(select_near(objects, *SOURCES["variable"][0], 8)) == 1
    assert list(curves["n_binned"][curves["id"] == 1]) == [3] * 4


def test_subtract_series_source_in_reference_warns_and_has_no_limit():
    position, _, flux = SOURCES["supernova"]
    scene = seasons.render_scene([flux[9], 6e4, 0, 0], 2.6)
    frames = [seasons.expose_epoch(index, mjd=MJD[n]) for n, index in enumerate((0, 1, 9, 6))]
    with pytest.warns(DiaWarning, match="reference contains 1 of the given sources"):
        series = api.subtract_series(
            expose_frame(scene, 100, "ref", gain=1.0), frames, at=[np.add(position, 1)]
        )
    assert abs(series.lightcurves["snr"][2]) < 5  # as bright as in the reference
    assert series.objects["first_mjd"][0] == pytest.approx(MJD[3], abs=1e-6)
    assert series.objects["limit_mjd"][0] is np.ma.masked


def test_subtract_series_calibrates_arrays_and_separates_filters(tmp_path):
    wcs = TanWcs(150.0, -30.0, (80.0, 80.0), (-2e-4, 0, 0, 2e-4))
    x, y, flux = seasons.list_stars().T
    ra, dec = wcs.to_sky(x, y)
    save_table(
        tmp_path / "stars.csv", Table({"ra": ra, "dec": dec, "mag": 25 - 2.5 * np.log10(flux)})
    )
    frames = [seasons.expose_epoch(n, filter=name) for n, name in ((5, "V"), (6, "V"), (7, "B"))]
    position = SkyCoord(*wcs.to_sky(*np.array(SOURCES["supernova"][0])), unit="deg")
    with pytest.warns(DiaWarning, match="1 of 3 frames are in another filter"):
        series = api.subtract_series(
            seasons.expose_reference(filter="Johnson V", wcs=wcs),
            frames,
            radec=[(position.ra.deg, position.dec.deg)],
            calibrate=tmp_path / "stars.csv",
        )
    limit, detection, other_filter = series.lightcurves[series.lightcurves["id"] == 1]
    expected = 25 - 2.5 * np.log10(SOURCES["supernova"][2][6])
    assert (detection["mag"], detection["total_mag"]) == pytest.approx([expected] * 2, abs=0.03)
    assert limit["mag"] is np.ma.masked and series.objects["limit_mag"][0] == limit["mag_limit"]
    assert (
        other_filter["snr"] > 50
        and other_filter["mag"] is other_filter["total_mag"] is np.ma.masked
    )
    time = Time(MJD[6], format="mjd", location=EarthLocation(0 * units.m, 0 * units.m, 0 * units.m))
    assert detection["bjd_tdb"] == pytest.approx(
        (time.tdb + time.light_travel_time(position)).jd, abs=1e-6
    )
    directory = series.directory
    del series
    assert not directory.exists()


def test_subtract_series_auto_without_times_measures_in_given_order():
    frames = [seasons.expose_epoch(index) for index in (0, 9, 5, 6)]
    frames = [replace(frame, meta=replace(frame.meta, mjd=None)) for frame in frames]
    with pytest.warns(DiaWarning, match="4 of 4 frames have no time"):
        series = api.subtract_series("auto", frames)
    objects = series.objects[np.argsort(series.objects["x"])]
    supernova = objects[np.hypot(objects["x"] - 52, objects["y"] - 110) < 6]["object_id"]
    total = series.lightcurves["total_flux"][series.lightcurves["id"] == supernova]
    assert total / total[3] == pytest.approx([0, 10**-0.2, 0, 1], abs=0.03)
