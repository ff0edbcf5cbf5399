import csv
import gzip
import io
import json
import shutil

import fastavro
import numpy as np
import pytest
from astropy.io import fits
from external.scenes import make_external, render_moffat

from dia_tools.core.mask import NO_DATA, SATURATED
from dia_tools.io.bundles import read_difference
from dia_tools.simulate import Config, simulate_pair

CUTOUT_FIELDS = "cutoutDifference", "cutoutScience", "cutoutTemplate"
ZTF_SOURCE = {"jd": 2460000.5, "fid": 2, "ra": 10.5, "dec": -3.25, "fwhm": 3.4, "magzpsci": 26.0}
RUBIN_SOURCE = {"diaSourceId": 77, "midpointMjdTai": 61000.0, "band": "i", "ra": 60.0, "dec": -48.0}


def parse_rows(result):
    return list(csv.DictReader(io.StringIO(result.stdout.decode())))


def infer_schema(value, name="alert"):
    if isinstance(value, dict):
        fields = [{"name": key, "type": infer_schema(item, key)} for key, item in value.items()]
        return ["null", {"type": "record", "name": name, "fields": fields}]
    return ["null", {int: "long", float: "double", str: "string", bytes: "bytes"}[type(value)]]


def encode_fits(*hdus):
    fits.HDUList(list(hdus)).writeto(buffer := io.BytesIO())
    return buffer.getvalue()


def make_ztf_record(alert_id, flux):
    external = make_external(flux=flux, seed=alert_id)
    planes = np.sign(flux) * external.difference.pixels, external.new.pixels, external.ref.pixels
    cutouts = [{"stampData": gzip.compress(encode_fits(fits.PrimaryHDU(p)))} for p in planes]
    source = {**ZTF_SOURCE, "isdiffpos": "f" if flux < 0 else "t"}
    return {
        "candid": alert_id,
        "candidate": source,
        **dict(zip(CUTOUT_FIELDS, cutouts, strict=True)),
    }


def write_container(path, records):
    with path.open("wb") as file:
        fastavro.writer(file, infer_schema(records[0])[1], records)


def test_import_command_output_is_read_by_later_commands(shell, tmp_path):
    external = make_external()
    frames = {"DIFF": external.difference, "SCI": external.new, "REF": external.ref}
    hdus = [fits.ImageHDU(frame.pixels, name=name) for name, frame in frames.items()]
    (tmp_path / "a.fits").write_bytes(encode_fits(fits.PrimaryHDU(), *hdus))
    for options in ("--new 'a.fits[SCI]' --ref 'a.fits[REF]'", "--fwhm 2.5"):
        shell(f"dia-import 'a.fits[DIFF]' {options} -o d.fits")
        shell("dia-detect d.fits | dia-features | dia-classify -o c.csv", forked=True)
        (candidate,) = csv.DictReader((tmp_path / "c.csv").read_text().splitlines())
        assert (candidate["method"], candidate["is_real"]) == ("import", "1")
        (forced,) = parse_rows(shell("dia-phot d.fits --at 32,32"))
        assert float(forced["flux"]) == pytest.approx(3000, rel=0.1)
        assert b"data:image/png" in shell("dia-report c.csv --image d.fits").stdout


@pytest.mark.skipif(not shutil.which("hotpants"), reason="needs the hotpants program")
@pytest.mark.parametrize("convolved, normalization", ["tt", "it", "iu"])
def test_import_command_hotpants_difference_is_in_new_frame_units(
    shell, tmp_path, convolved, normalization
):
    seeing = dict(
        zip(("ref_seeing", "new_seeing"), (1.6, 2.4)[:: 1 if convolved == "t" else -1], strict=True)
    )
    sources = {"transients": 0, "hostless": 6, "min_snr": 60, "stars": 60, "faintest_star": 17}
    config = Config(seed=5, size=200, transparency=0.5, brightest_star=12, **seeing, **sources)
    simulation = simulate_pair(config.remove_misalignment())
    for name in ("new", "ref"):
        fits.writeto(tmp_path / f"{name}.fits", getattr(simulation, name).pixels)
    shell(
        "hotpants -inim new.fits -tmplim ref.fits -outim h.fits -omi m.fits -tu 30000 -iu 30000 "
        f"-r 7 -rss 9 -nsx 4 -nsy 4 -ko 0 -c {convolved} -n {normalization} -v 0"
    )
    shell("dia-import h.fits --mask m.fits --new new.fits --ref ref.fits -o d.fits")
    difference, flags = read_difference(str(tmp_path / "d.fits")), fits.getdata(tmp_path / "m.fits")
    assert np.array_equal((difference.mask & NO_DATA > 0)[9:-9, 9:-9], flags[9:-9, 9:-9] >= 0x8000)
    assert (flags & 0x2).any() and np.all(difference.mask[flags & 0x2 > 0] & SATURATED)
    assert difference.quality.convolved == {"t": "ref", "i": "new"}[convolved]
    x, y = (np.rint(simulation.truth[axis]).astype(int) for axis in "xy")
    ratios = (difference.score * difference.flux_error)[y, x] / simulation.truth["flux"]
    assert np.median(ratios) == pytest.approx(1, abs=0.07)


def test_import_command_hotpants_fill_value_is_masked(shell, tmp_path):
    pixels = make_external().difference.pixels
    pixels[10:13, 40:45] = 1e-30
    fits.writeto(tmp_path / "h.fits", pixels)
    shell("dia-import h.fits --fwhm 2.5 -o d.fits")
    assert np.array_equal(
        read_difference(str(tmp_path / "d.fits")).mask > 0, pixels == pixels[10, 40]
    )


def test_import_command_ztf_packets_give_signed_calibrated_candidates(shell, tmp_path):
    write_container(tmp_path / "a.avro", [make_ztf_record(1, 4000), make_ztf_record(2, -4000)])
    write_container(tmp_path / "b.avro", [make_ztf_record(3, 1e-3)])
    result = shell("dia-import a.avro b.avro --candidates --directory out")
    rows = parse_rows(result)
    assert not result.stderr
    assert [(row["image_id"], row["sign"]) for row in rows] == [("1", "1"), ("2", "-1")]
    for row in rows:
        assert float(row["mag"]) == pytest.approx(26 - 2.5 * np.log10(4000), abs=0.1)
        assert float(row["mjd"]) == pytest.approx(60000 + 15 / 86400, abs=2e-6)
        assert (float(row["ra"]), float(row["dec"]), row["filter"]) == (10.5, -3.25, "r")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        f"{n}.fits" for n in "123"
    ]
    assert parse_rows(shell("dia-detect out/2.fits"))[0]["mjd"] == rows[1]["mjd"]
    assert "--directory" in shell("dia-import a.avro -o d.fits", status=2).stderr


def test_import_command_rubin_packet_uses_schema_psf_and_wcs(shell, tmp_path):
    cards = {"CUTMINX": 5, "BUNIT": "nJy", "CRVAL1": 60.0, "CRVAL2": -48.0, "CRPIX1": 15.5}
    header = fits.Header({**cards, "CRPIX2": 15.5, "PC1_1": -5.5e-5, "PC2_2": 5.5e-5})
    content = encode_fits(
        fits.PrimaryHDU(make_external(30, fwhm=4, flux=9000).difference.pixels, header),
        fits.ImageHDU(
            np.full((30, 30), 500.0), fits.Header({"UTYPE": "VarianceUncertainty"}), "UNCERT"
        ),
        fits.ImageHDU(render_moffat(41, 20, 20, 1.0, 4), name="PSFIMAGE"),
    )
    record = {"diaSource": RUBIN_SOURCE, **dict.fromkeys(CUTOUT_FIELDS, content)}
    schema = infer_schema(record)[1]
    (tmp_path / "alert.avsc").write_text(json.dumps(schema))
    record |= {"cutoutScience": None, "cutoutTemplate": None}
    fastavro.schemaless_writer(buffer := io.BytesIO(), schema, record)
    packet = b"\0\0\0\4\x4e" + buffer.getvalue()
    first, second = parse_rows(
        shell("dia-import --schema alert.avsc --candidates", stdin=2 * packet)
    )
    assert first == second
    assert float(first["mag"]) == pytest.approx(31.4 - 2.5 * np.log10(9000), abs=0.06)
    assert float(first["mjd"]) == pytest.approx(61000 - 37 / 86400, abs=2e-6)
    assert (float(first["ra"]), float(first["dec"])) == pytest.approx((60, -48), abs=3e-5)
    assert "--schema" in shell("dia-import --avro --candidates", stdin=packet, status=2).stderr
    shell("dia-import --schema alert.avsc --candidates", stdin=packet[:-50], status=1)


@pytest.mark.parametrize("cutout", [None, {"stampData": b"not FITS"}])
def test_import_command_unusable_alert_fails_unless_skipped(shell, tmp_path, cutout):
    record = make_ztf_record(1, 4000)
    write_container(
        tmp_path / "a.avro", [record, {**record, "candid": 2, "cutoutDifference": cutout}]
    )
    result = shell("dia-import a.avro --candidates", status=1)
    assert "a.avro, alert 2" in result.stderr and not result.stdout
    result = shell("dia-import a.avro --candidates --skip-bad")
    assert "alert 2" in result.stderr and len(parse_rows(result)) == 1


def test_import_command_invalid_container_fails(shell, tmp_path):
    write_container(tmp_path / "other.avro", [{"id": 1}])
    assert "not a ZTF or Rubin alert" in shell("dia-import other.avro", status=1).stderr
    write_container(path := tmp_path / "a.avro", [make_ztf_record(1, 4000)])
    path.write_bytes(path.read_bytes()[:-100])
    assert "damaged" in shell("dia-import a.avro --candidates", status=1).stderr
