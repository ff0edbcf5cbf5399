import csv
import io

import numpy as np
import pytest
from astropy.coordinates import SkyCoord

from dia_tools.core.table import Table
from dia_tools.group.crossmatch import Catalog, cross_match
from dia_tools.group.objects import group_detections

# One source on both sides of ra = 0, twice in frame b, and a neighbour 10″ away.
SKY = """image_id,method,id,x,y,ra,dec,mjd,snr,Note
a,zackay,1,10,10,359.9999,60,60000,20,007
b,zackay,1,55,80,0.0001,60.0001,60000,-8,
b,bramich,1,55,80,0.0001,60.0001,60000,-8,
c,zackay,1,10,10,0,60.0028,60000,6,
"""


def join_cells(process, *names):
    reader = csv.DictReader(io.StringIO(process.stdout.decode()))
    return [" ".join(row[name] for name in names) for row in reader]


def test_group_links_sky_positions_and_counts_frames(shell):
    process = shell("dia-group", stdin=SKY.encode())
    assert join_cells(process, "object_id", "n_epochs", "is_mover") == ["1 2 0"] * 3 + ["2 1 0"]
    assert all(map(str.startswith, process.stdout.decode().split(), SKY.split(), strict=False))
    assert process.stderr == ""


def test_group_pixel_positions_warns_about_grid(shell):
    process = shell("cut -d, -f1-5,9 | dia-group", stdin=SKY.encode(), forked=True)
    assert join_cells(process, "object_id", "n_epochs") == ["1 2", "2 1", "2 1", "1 2"]
    assert "share one grid" in process.stderr


def test_group_partial_sky_positions_fails(shell):
    process = shell("dia-group", stdin=(SKY + "d,zackay,1,10,10,,,,5,\n").encode(), status=1)
    assert "1 of 5 rows have no ra and dec" in process.stderr


def test_group_appends_nearest_catalog_source(shell, tmp_path):
    (tmp_path / "galaxies.csv").write_text("Name;RAJ2000;DEJ2000\n=NGC 1;00 00 00;+60 00 12\nx;;\n")
    (tmp_path / "gaia.csv").write_text("source_id,ra,dec\n4295806720123456789,359.9999,60\n")
    line = "dia-group --catalog galaxies.csv --catalog gaia.csv"
    process = shell(line, stdin=SKY.encode())
    matches = join_cells(process, "match_name", "match_separation", "match_catalog")
    assert (matches[0], matches[3]) == ("4295806720123456789 0.000 gaia", "'=NGC 1 1.920 galaxies")
    empty = shell(line, stdin=SKY.split()[0].encode()).stdout.decode()
    assert empty.count("\n") == 1 and empty.endswith(",match_catalog\n")
    failed = shell(line, stdin=b"x,y\n1,2\n", status=1)
    assert "need ra and dec" in failed.stderr


def test_cross_match_separations_match_astropy():
    rng = np.random.default_rng(0)
    sources, catalog_sources = (
        {"ra": rng.uniform(0, 360, 99), "dec": rng.uniform(-90, 90, 99)} for _ in "ab"
    )
    catalog = Catalog("c", Table(catalog_sources), np.arange(99).astype(object))
    index, separation, _ = SkyCoord(**sources, unit="deg").match_to_catalog_sky(
        SkyCoord(**catalog_sources, unit="deg")
    )
    is_within_limit = separation.deg < 10
    matched = cross_match(Table(sources), [catalog], max_separation=36000)
    np.testing.assert_allclose(
        matched["match_separation"], np.where(is_within_limit, separation.arcsec, np.nan)
    )
    assert matched["match_name"][is_within_limit].tolist() == index[is_within_limit].tolist()


def make_detections(positions, hours, **extra_columns):
    """Return a detection table from `positions` of shape (epoch, source, 2) at times `hours`."""
    epochs, count = positions.shape[:2]
    return Table(
        {
            "image_id": np.repeat([f"f{epoch}" for epoch in range(epochs)], count).astype(object),
            "mjd": np.repeat(60000 + np.asarray(hours) / 24, count),
            "x": positions[..., 0].ravel(),
            "y": positions[..., 1].ravel(),
            "flux": np.full(epochs * count, 100.0),
            **extra_columns,
        }
    )


def test_group_crowded_field_is_correct_for_any_row_order():
    rng = np.random.default_rng(1)
    grid = np.stack(np.meshgrid(np.arange(12), np.arange(12)), -1).reshape(-1, 2) * 6.0
    table = make_detections(grid + rng.normal(0, 0.5, (40, 144, 2)), np.arange(40))
    objects = group_detections(table, on_sky=False)["object_id"].reshape(40, 144)
    assert (objects == objects[0]).all() and len(set(objects[0])) == 144
    order = rng.permutation(len(table))
    assert (
        group_detections(table.take(order), on_sky=False)["object_id"] == objects.ravel()[order]
    ).all()


HOURS = np.array([0, 0.3, 0.5, 1.0, 1.4])


def test_group_finds_moving_objects_among_artifacts():
    rng = np.random.default_rng(2)
    positions = rng.uniform(0, 1000, (5, 60, 2))
    velocities = np.array([[30, 0], [-8, 9], [40, -60]])
    positions[:, :3] = positions[0, :3] + HOURS[:, None, None] * velocities
    positions[:, 3] = 500
    positions += rng.normal(0, 0.2, positions.shape)
    table = group_detections(make_detections(positions, HOURS), on_sky=False)
    tracks, speeds = (table[name].reshape(5, 60) for name in ("track_id", "track_speed"))
    assert (tracks[:, :3] == tracks[0, :3]).all() and len(set(tracks[0, :3])) == 3
    # The position error is 0.2 px and the shortest tracklet spans 0.5 h.
    np.testing.assert_allclose(speeds[0, :3], np.hypot(*velocities.T), atol=3 * 0.2 * 2**0.5 / 0.5)
    assert np.isnan(tracks[:, 3]).all()


@pytest.mark.parametrize(("epochs", "count"), [(200, 30), (20, 300), (4, 3000)])
def test_group_random_positions_give_few_false_tracks(epochs, count):
    positions = np.random.default_rng(3).uniform(0, 1000, (epochs, count, 2))
    flagged_count = group_detections(make_detections(positions, np.arange(epochs)), on_sky=False)[
        "is_mover"
    ].sum()
    # Each detection tests 3 epoch triplets and 32 endpoints, the k-th with probability 2e-4 / k.
    expected_tracklets = epochs * count * 3 * 2e-4 * (1 / np.arange(1, 33)).sum()
    assert flagged_count / 3 < expected_tracklets + 4 * expected_tracklets**0.5


def test_group_flags_displaced_pair_but_not_registration_dipole():
    positions = np.array(
        [[[100, 100], [112, 100], [300, 300], [304, 300], [500, 500], [512, 500.0]]]
    )
    table = make_detections(positions, [0], flux=np.array([100, -95, 100, -100, 100, -30.0]))
    assert group_detections(table, on_sky=False)["is_mover"].tolist() == [1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("step", [0.3, 2, 9])
def test_group_moving_object_is_one_track_at_any_speed_and_spares_variable_star(step):
    hours = np.delete(np.arange(60), np.s_[30:36]) / 10  # with a gap of clouds
    positions = np.full((len(hours), 2, 2), 100.0)
    positions[:, 0, 0] += step * 10 * (hours - 1)  # it passes the star, toward +x: west
    positions[:, 0, 1] += 5
    positions += np.random.default_rng(4).normal(0, 0.2, positions.shape)
    table = group_detections(make_detections(positions, hours), on_sky=False)
    assert list(np.nan_to_num(table["track_id"])) == [1, 0] * len(hours)
    assert table["track_speed"][0] == pytest.approx(10 * step, abs=0.1)
    assert table["track_angle"][0] == pytest.approx(270, abs=2)


def test_group_track_angle_on_sky_is_east_of_north():
    ra, dec = 359.99 + 0.02 * HOURS, 60 + 0.01 * HOURS
    table = make_detections(np.zeros((5, 1, 2)), HOURS, ra=ra % 360, dec=dec)
    table = group_detections(table, on_sky=True)
    assert table["track_angle"] == pytest.approx(45, abs=0.1)
    assert table["track_speed"] == pytest.approx(36 * 2**0.5, rel=1e-3)
