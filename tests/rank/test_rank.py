import numpy as np
import pytest
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.cosmology import Planck18
from astropy.io import fits
from astropy.table import MaskedColumn, Table
from harness.fixtures import CommandRunner, get_columns, parse_rows
from harness.forked import get_shared_launcher
from rank.skymaps import SIGMA, write_flat_map, write_multiorder_map
from scipy.integrate import quad
from scipy.stats import norm

from dia_tools.core.errors import InputError, UsageError
from dia_tools.core.table import Table as DiaTable
from dia_tools.rank.files import parse_trigger, read_galaxies, read_skymap
from dia_tools.rank.hosts import find_hosts
from dia_tools.rank.skymap import compute_distance_moments, sample_level_grid

# ra, dec, credible level, and the mean and σ of the distance in S200129m, from ligo.skymap 2.5.4
LIGO_SKYMAP_VALUES = [
    (318.538, 4.144, 0.018108, 971.318, 162.827),
    (318.384, 2.836, 0.338811, 987.377, 162.598),
    (315.879, 8.763, 0.810103, 868.371, 190.628),
]


@pytest.fixture
def runner(tmp_path):
    return CommandRunner(get_shared_launcher(), tmp_path)


@pytest.fixture
def rank_rows(runner):
    """rank_rows(table, options, **files) returns dia-rank's rows; `files` are CSV texts by stem."""

    def run_rank(table, options="", **files):
        for stem, text in files.items():
            (runner / f"{stem}.csv").write_text(text)
        return parse_rows(runner.run(f"dia-rank {options}", table.encode()))

    return run_rank


@pytest.mark.parametrize("center", [(0.5, 10.0), (200.0, -88.0)])
@pytest.mark.parametrize("order", ["nested", "ring", "nuniq"])
def test_compute_credible_levels_matches_gaussian(tmp_path, order, center):
    if order == "nuniq":
        write_multiorder_map(tmp_path / "map.fits", *center)
    else:
        write_flat_map(tmp_path / "map.fits", *center, order)
    offsets = np.linspace(0, 40, 200)
    positions = SkyCoord(*center, unit="deg").directional_offset_by(
        np.arange(200) * units.rad, offsets * units.deg
    )
    skymap = read_skymap(str(tmp_path / "map.fits"))
    levels = skymap.compute_credible_levels(positions.ra.deg, positions.dec.deg)
    # A pixel's center is within 0.95 degrees, and the level changes by 0.12 per degree at most.
    np.testing.assert_allclose(levels, 1 - np.exp(-0.5 * (offsets / SIGMA) ** 2), atol=0.115)
    assert skymap.trigger_mjd == 60000


def test_sample_columns_real_map_matches_ligo_skymap(data):
    skymap = read_skymap(str(data / "skymaps" / "bayestar.multiorder.fits"))
    columns = skymap.sample_columns(*np.transpose(LIGO_SKYMAP_VALUES)[:2])
    measured = np.transpose(
        [columns[name] for name in ("credible_level", "map_mpc", "map_mpc_err")]
    )
    np.testing.assert_allclose(measured, np.array(LIGO_SKYMAP_VALUES)[:, 2:], rtol=1e-4)


@pytest.mark.parametrize("mu", [400.0, 30.0, -200.0])
def test_compute_distance_moments_matches_quadrature(mu):
    def integrate_moment(power):
        return quad(lambda r: r ** (2 + power) * np.exp(-0.5 * ((r - mu) / 50) ** 2), 0, 900)[0]

    mean, square = (integrate_moment(power) / integrate_moment(0) for power in (1, 2))
    moments = np.array(compute_distance_moments(np.array([mu, np.inf]), np.array([50.0, 1.0])))
    np.testing.assert_allclose(moments, [[mean, np.nan], [np.sqrt(square - mean**2), np.nan]], 1e-6)


@pytest.mark.parametrize(
    "cards, cause",
    [({"COORDSYS": "G"}, "COORDSYS"), ({"NSIDE": 128}, "whole sky"), ({"TSCAL1": 2.0}, "sum is")],
)
def test_read_skymap_galactic_partial_or_unnormalized_raises(tmp_path, cards, cause):
    write_flat_map(tmp_path / "map.fits", 0, 0)
    for keyword, value in cards.items():
        fits.setval(tmp_path / "map.fits", keyword, value=value, ext=1)
    with pytest.raises(InputError, match=cause):
        read_skymap(str(tmp_path / "map.fits"))


def test_sample_level_grid_is_continuous_across_zero(tmp_path):
    write_flat_map(tmp_path / "map.fits", 0, 0)
    grid = sample_level_grid(
        read_skymap(str(tmp_path / "map.fits")), np.array([359.0, 20.0]), np.zeros(2), 40
    )
    assert grid.object_ra.tolist() == [359, 380] and 345 < grid.ra[0] < 350 and grid.ra[-1] == 381
    row, column = np.unravel_index(grid.levels.argmin(), grid.levels.shape)
    assert (grid.ra[column], grid.dec[row]) == pytest.approx((360, 0), abs=1)


def test_find_hosts_matches_exhaustive_search_at_pole():
    rng = np.random.default_rng(0)
    objects, galaxies = (
        SkyCoord(rng.uniform(0, 360, count), 90 - 0.1 * rng.random(count) ** 0.5, unit="deg")
        for count in (100, 300)
    )
    magnitude = 23 - rng.exponential(1.5, 300)
    columns = {"name": np.arange(300.0), "ra": galaxies.ra.deg, "dec": galaxies.dec.deg}
    catalog = DiaTable(
        {**columns, "mag": magnitude, "distance": magnitude, "distance_err": magnitude}
    )
    parts = catalog.take(slice(100)), catalog.take(slice(100, None))
    hosts = find_hosts(objects.ra.deg, objects.dec.deg, parts)
    density = 10 ** (0.33 * (magnitude - 24) - 2.44) / (0.33 * np.log(10))
    chance = 1 - np.exp(-np.pi * (objects[:, None].separation(galaxies).arcsec ** 2 + 4) * density)
    has_host = chance.min(axis=1) < 0.1
    assert 5 < has_host.sum() < 95
    np.testing.assert_array_equal(hosts["host_name"], np.where(has_host, chance.argmin(1), np.nan))
    np.testing.assert_allclose(hosts["host_chance"][has_host], chance.min(axis=1)[has_host], 1e-6)


def test_read_galaxies_gives_same_result_for_every_format(tmp_path):
    name = "4295806720123456789"
    texts = {
        "plain.csv": f"name,ra,dec,BMAG,bmag,dL\n{name},157.65,-0.51,-20,14.5,41.5\n,1,1,,,\n",
        "sheet.csv": "Hosts\nName;RA;Dec;Bmag;Dist (Mpc)\n"
        f"{name};10:30:36;-00:30:36;14,5;41,5\n;1;1;;\n",
        "vizier.tsv": "#\nPGC\tRAJ2000\tDEJ2000\tBmag\tDist\n\t\t\tmag\tMpc\n--\t--\t--\t--\t--\n"
        f"{name}\t10 30 36.0\t-00 30 36\t14.50\t41.5\n \t00 04 00\t+01 00 00\t \t \n",
    }
    for file_name, text in texts.items():
        (tmp_path / file_name).write_text(text)
    values = {"PGC": int(name), "Bmag": np.float32(14.5), "Dist": 41500}
    table = Table({key: MaskedColumn([value] * 2, mask=[0, 1]) for key, value in values.items()})
    table["Dist"].unit = "kpc"
    table["RAJ2000"], table["DEJ2000"] = ["10 30 36", "00 04 00"], ["-00 30 36", "+01 00 00"]
    table.write(tmp_path / "vizier.vot", format="votable")
    table["RAJ2000"], table["DEJ2000"] = np.radians([[157.65, 1], [-0.51, 1]]) * units.rad
    table.write(tmp_path / "topcat.fits.gz")
    table.write(tmp_path / "astropy.ecsv")
    for path in tmp_path.iterdir():
        galaxies = read_galaxies(str(path), None, None, None)[0]
        assert galaxies["name"].tolist() == [name, "2"], path
        np.testing.assert_allclose(
            [galaxies[column] for column in ("ra", "dec", "mag", "distance")],
            [[157.65, 1], [-0.51, 1], [13.4, np.nan], [41.5, np.nan]],
            err_msg=str(path),
        )


@pytest.mark.parametrize(
    "columns, values, expected",
    [
        ("zcmb,dL", "0.05,", Planck18.luminosity_distance(0.05).value),
        ("redshift,dist", "0.05,200", 200),
        ("z,e_z", "-0.001,0.01", np.nan),
        ("i,z", "4.2,4.1", np.nan),
        ("z,type", "15000,G", "not a redshift"),
        ("redshift,distance", "0.05,3.2", "times the distance"),
    ],
)
def test_read_galaxies_distinguishes_distances_from_redshifts(tmp_path, columns, values, expected):
    (path := tmp_path / "hosts.csv").write_text(f"ra,dec,{columns}\n1,2,{values}\n")
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_galaxies(str(path), None, None, None)
    else:
        distance = read_galaxies(str(path), None, None, None)[0]["distance"]
        np.testing.assert_allclose(distance, expected, 1e-4)


def test_parse_trigger_takes_mjd_or_iso_time():
    for text in ("60000.25", "2023-02-25T06:00:00Z", "2023-02-25 03:00:00-03:00"):
        assert parse_trigger(text) == pytest.approx(60000.25, abs=1e-9)
    for text in ("2460000.5", "1187008882.4", "2023-02-25", "nan"):
        with pytest.raises(UsageError, match="--trigger"):
            parse_trigger(text)


def test_dia_rank_light_curves_gives_documented_columns_and_score(runner, rank_rows):
    write_multiorder_map(runner / "map.fits", 0, 0, distance=(100, 1))
    curves = """id,ra,dec,mjd,filter,flux,snr,mag,mag_err,mag_limit,note
        old,1,0,59999,r,90,9,19,0.1,21,a
        old,1,0,60001,r,90,9,20,0.1,21,b
        negative,2,0,60001,r,-90,-9,,,21,c
        far,40,0,60001,r,90,9,19,0.1,21,d
        new,359.999,0,59999,r,1,0.1,,,21,e
        new,359.999,0,60000.5,r,90,9,19.0,0.1,21,f
        new,359.999,0,60001.0,g,90,9,21.0,0.1,21,g
        new,359.999,0,60001.5,r,90,9,19.6,0.1,21,h
        """.replace(" ", "")
    hosts = "name,ra,dec,rmag,dL,e_dL\n=NGC 1,0.001,0,14,110,3\nfaint,359.9985,0,22,900,\n"
    rows = rank_rows(curves, "--skymap map.fits --hosts hosts.csv", hosts=hosts)
    assert "".join(row["note"] + row["object_rank"] for row in rows) == "e1f1g1h1d2a3b3c4"
    assert [row["veto_reason"] for row in rows[4:]] == ["", *["before_trigger"] * 2, "no_detection"]
    assert rows[0]["host_name"] == "'=NGC 1"
    sigma = (110 - 100.02) / np.sqrt(3**2 + 4.4**2 + 1)
    expected = {
        "host_offset": 7.2,
        "host_offset_kpc": 7.2 / 206.265 * 110 / 1.0244**2,
        "host_chance": np.pi * (7.2**2 + 4) * 10**-5.74 / 0.76,
        "distance_sigma": sigma,
        "abs_mag": 19 - 5 * np.log10(110e5),
        "mag_rate": 0.6,
        "mag_rate_err": np.hypot(0.1, 0.02) * np.sqrt(2),
        "days_since_trigger": 0.5,
    }
    assert get_columns(rows[:1], *expected) == pytest.approx(list(expected.values()), rel=0.003)
    sky_score = np.log10(41253 * float(rows[0]["map_density"]))
    assert sky_score == pytest.approx(np.log10(41253 / (2 * np.pi * SIGMA**2)), abs=0.005)
    deviations = sigma**2 + ((expected["abs_mag"] + 15.5) / 1.2) ** 2
    likelihoods = norm.pdf(0.6, [0.5, 0], np.hypot([0.6, 0.1], expected["mag_rate_err"]))
    expected_score = sky_score + 0.5 + 2 - deviations / (2 * np.log(10))
    expected_score += np.log10(likelihoods[0] / likelihoods[1])
    assert float(rows[0]["rank_score"]) == pytest.approx(expected_score, abs=0.002)


def test_dia_rank_asteroid_vetoes_only_objects_that_it_explains(rank_rows):
    # The asteroid moves east by 36 arcseconds per hour: 0.06 degrees of ra in 3 hours.
    asteroids = "name,ra,dec,mjd,ra_rate,dec_rate\nCeres,359.97,60,60000,36,0\n"
    candidates = """image_id,id,ra,dec,mjd,sign,snr,p_real
        a,1,359.97,60,60000,1,50,0.99
        b,1,359.97,60,60000.125,1,50,0.99
        b,2,0.03,60,60000.125,1,50,0.99
        b,3,0.09,60,60000.125,1,50,0.2
        b,4,5,5,60000.125,1,50,0.9
        """.replace(" ", "")
    stars = "Name,RAJ2000,DEJ2000\nRR Lyr,5,5.0005\n"
    rows = rank_rows(candidates, "--veto stars.csv --veto mpc.csv", stars=stars, mpc=asteroids)
    assert [
        (row["id"], row["object_rank"], row["veto_reason"], row["veto_name"]) for row in rows
    ] == [
        *[("1", "1", "", "")] * 2,
        ("3", "2", "", ""),
        ("2", "3", "asteroid", "Ceres"),
        ("4", "4", "catalog", "RR Lyr"),
    ]
    assert rows[-1]["veto_separation"] == "1.80"


def test_dia_rank_separates_repeated_identifiers_and_follows_moving_light_curves(rank_rows):
    field = "object_id,id,ra,dec,mjd,flux,snr\n1,1,{0},0,60000,9,9\n1,1,{1},0,60001,9,9\n"
    rows = rank_rows(field.format(10, 10.2) + field.format(10.1, 10.1))
    assert [(row["object_rank"], row["veto_reason"]) for row in rows] == [("1", "")] * 2 + [
        ("2", "moving")
    ] * 2


def test_dia_rank_incomplete_table_is_ranked_or_rejected(runner, rank_rows):
    write_flat_map(runner / "map.fits", 0, 0)
    files = {"hosts": "ra,dec\n", "mpc": "ra,dec,mjd,ra_rate,dec_rate\n"}
    options = "--skymap map.fits --hosts hosts.csv --veto hosts.csv --veto mpc.csv"
    assert rank_rows("image_id,id,ra,dec,mjd,sign\n", options, **files) == []
    assert rank_rows("ra,dec,mjd\n1,2,60001\n", options)[0]["object_rank"] == "1"
    pixels = "id,x,y,ra,dec,sign,p_real\n1,5,5,,,1,0.1\n2,50,5,,,1,0.9\n"
    assert [row["id"] for row in rank_rows(pixels, pixels=pixels)] == ["2", "1"]
    runner.assert_fails("dia-rank pixels.csv --skymap map.fits", "'ra' is empty")
    (runner / "julian.csv").write_text("ra,dec,mjd\n1,2,2460001.5\n")
    runner.assert_fails("dia-rank julian.csv --skymap map.fits", "expected a modified Julian date")


def test_user_columns_named_like_ranking_columns_are_unchanged(runner):
    header, row = "Host Name,abs_mag,host_offset,credible_level", 'n/a,faint,"1,5",NaN'
    table = f"image_id,id,x,y,sign,snr,{header}\na,1,5,5,1,9,{row}\n".encode()
    lines = runner.run("dia-group", table).decode().splitlines()
    assert f",{header}," in lines[0] and f",{row}," in lines[1]
    assert b"n/a faint 1,5 nan" in runner.run("dia-export ecsv", table)


def test_dia_rank_source_that_rises_and_fades_has_rate_since_peak(rank_rows):
    points = (60003, 20), (60000, 20), (60001, 19), (60002, 19.5)
    curve = "id,mjd,mag,mag_err\n" + "".join(f"a,{mjd},{mag},0.05\n" for mjd, mag in points)
    measured = get_columns(rank_rows(curve)[:1], "mag_rate", "mag_rate_err")
    assert measured == pytest.approx([0.5, np.hypot(0.05, 0.02) / np.sqrt(2)], rel=0.005)


def test_dia_rank_fields_observed_in_sequence_are_not_one_moving_object(rank_rows):
    curves = "id,ra,dec,mjd,flux,snr,ref_id\n1,10,0,60000,9,9,a\n1,20,0,60001,8,8,b\n"
    ranks = [(row["object_rank"], row["veto_reason"]) for row in rank_rows(curves)]
    assert ranks == [("1", ""), ("2", "")]


def test_dia_rank_source_found_only_in_coadd_is_not_vetoed(rank_rows):
    objects = "object_id,flux,snr,first_mjd,coadd_snr\n1,-3,-3,,-8\n2,3,3,,8\n"
    reasons = [(row["object_id"], row["veto_reason"]) for row in rank_rows(objects)]
    assert reasons == [("2", ""), ("1", "no_detection")]


def test_dia_rank_asteroids_in_fits_table_are_moved(runner, rank_rows):
    columns = {"Name": "Ceres", "RA": 10.0, "DEC": 0.0, "MJD": 60000.0}
    Table([columns | {"RA_rate": 36.0, "DEC_rate": 0.0}]).write(runner / "mpc.fits")
    [row] = rank_rows("ra,dec,mjd\n10.03,0,60000.125\n", "--veto mpc.fits")
    assert (row["veto_reason"], row["veto_name"]) == ("asteroid", "Ceres")
