import json
import os
from xml.etree import ElementTree

import pytest
import xmlschema
from astropy.table import Table
from harness.fixtures import CommandRunner
from harness.forked import get_shared_launcher

TNS = "dia-export tns --reporter 'A. \"Ö\" <b>' --group-id 0 --mag-system ab"
ADES = (
    "dia-export ades --reporter 'A. <Ö> & B.' --observatory W84 --aperture 0.6 --name ab"
    " --astrometric-catalog Gaia3"
)
AAVSO = "dia-export aavso --name 'SS Cyg' --observer-code TST01 --chart APASS"
FILES = {
    "curve.csv": """id,ra,dec,mjd,filter,flux,flux_err,snr,mag,mag_err,mag_limit,zp,flags,zp_err
        a,359.9999999,-0.5,60001.5,r,1000,10,100,17.5,0.03,20.7,25,0,0.04
        a,359.9999999,-0.5,59998.0,r,10,10,1,,,20.1,25,0,0.04
        a,359.9999999,-0.5,59999.25,V,10,10,1,,,20.2,25,0,0.04
        a,359.9999999,-0.5,59999.5,r,-500,10,-50,,,20.3,25,0,0.04
        a,359.9999999,-0.5,59999.7,r,10,10,1,,,20.4,25,2,0.04
        a,359.9999999,-0.5,60000.75,r,100,10,10,20.0,0.1,20.5,25,0,
        a,359.9999999,-0.5,60003.0,r,10,10,1,,,20.6,25,0,0.04
        """,
    "objects.csv": """object_id,ra,dec,mjd,filter,flux,snr,mag,mag_err,first_mjd,first_mag,\
        first_mag_err,first_filter,last_mjd,limit_mjd,limit_mag,limit_filter,is_real,\
        veto_reason,host_name
        1,1,1,60001,r,9,9,18,0.1,60001,18,0.1,r,60001,,,,1,catalog,
        2,2,2,60001,r,9,9,18,0.1,60001,18,0.1,r,60001,,,,0,,
        3,3,3,60002,r,9,9,17,0.1,60001,18,0.2,g,60003,59999,20.5,i,,,NGC4993
        4,4,4,60001,r,9,9,18,0.1,60001,18,0.1,r,60001,,,,1,,17
        """,
    "tracks.csv": """object_id,ra,dec,mjd,filter,sign,mag,mag_err,track_id,track_speed
        1,0.01,-0.5,60000.125,r,1,19.1,0.05,7,12
        2,359.9999999,-0.5,60000.0,r,1,,,7,12
        3,50,5,60000.0,r,1,19,0.05,8,
        4,50.001,5,60000.0,r,-1,19,0.05,8,
        5,60,6,60000.0,r,1,19,0.05,,
        """,
}


@pytest.fixture
def runner(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text.replace(" ", ""))
    return CommandRunner(get_shared_launcher(), tmp_path)


def select_values(record, *keys):
    return [record[key] for key in keys]


def test_export_tns_light_curve_has_discovery_and_last_non_detection(runner):
    [report] = json.loads(runner.run(f"{TNS} curve.csv --name 26a"))["at_report"].values()
    assert (report["ra"], report["dec"]) == ({"value": "0.000000"}, {"value": "-0.500000"})
    assert select_values(report, "reporter", "internal_name") == ['A. "Ö" <b>', "26a"]
    assert report["discovery_datetime"] == "2023-02-25 18:00:00.000"
    limit = select_values(report["non_detection"], "obsdate", "limiting_flux", "filterid")
    assert limit == ["2023-02-24 06:00:00.000", "20.20", "0"]
    keys = "flux", "flux_error", "filterid", "flux_unitid"
    assert [select_values(point, *keys) for point in report["photometry"].values()] == [
        ["20.000", "0.100", "22", "1"],
        ["17.500", "0.050", "22", "1"],
    ]


def test_export_tns_summary_omits_vetoed_objects_and_requires_non_detection(runner):
    runner.assert_fails(f"{TNS} objects.csv", "object 4", "--archive-remarks", status=3)
    line = f"{TNS} objects.csv --archive-remarks PS1 --band g=56"
    first, second = json.loads(runner.run(line))["at_report"].values()
    assert [select_values(point, "flux", "filterid") for point in first["photometry"].values()] == [
        ["18.000", "56"],
        ["17.000", "22"],
    ]
    assert select_values(first["non_detection"], "limiting_flux", "filterid") == ["20.50", "23"]
    assert first["host_name"] == "NGC4993" and "host_name" not in second
    assert second["non_detection"] == {"archiveid": "0", "archival_remarks": "PS1"}
    assert len(second["photometry"]) == 1
    assert json.loads(runner.run(f"{line} --top 1"))["at_report"] == {"0": first}
    assert json.loads(runner.run(f"{line} --id 1"))["at_report"]["0"]["dec"]["value"] == "+1.000000"


def test_export_rank_selects_object_whose_id_repeats(runner):
    fields = b"id,ra,dec,mjd,snr,mag,mag_err\n1,10,1,60000,9,18,0.1\n1,20,2,60000,50,17,0.1\n"
    output = runner.run(f"{TNS} --rank 2 --archive-remarks PS1", runner.run("dia-rank", fields))
    [report] = json.loads(output)["at_report"].values()
    assert report["ra"] == {"value": "10.000000"}


def test_export_tns_long_light_curve_has_first_and_last_nine_points(runner):
    rows = "".join(f"a,1,1,{60000 + day},r,{day + 1},0.1\n" for day in range(15))
    table = f"id,ra,dec,mjd,filter,mag,mag_err\n{rows}".encode()
    report = json.loads(runner.run(f"{TNS} --archive-remarks PS1", table))["at_report"]["0"]
    assert [float(point["flux"]) for point in report["photometry"].values()] == [1, *range(7, 16)]


def test_export_ades_writes_positive_detections_of_tracks(runner):
    lines = runner.run(f"{ADES} tracks.csv").decode().splitlines()
    assert lines[:5] == [
        "# version=2022",
        "# observatory",
        "! mpcCode W84",
        "# submitter",
        "! name A. <Ö> & B.",
    ]
    assert lines[-3:] == [
        "trkSub|mode|stn|obsTime|ra|dec|astCat|mag|rmsMag|band",
        "ab7|CCD|W84|2023-02-25T00:00:00.000Z|0.000000|-0.500000|Gaia3|||",
        "ab7|CCD|W84|2023-02-25T03:00:00.000Z|0.010000|-0.500000|Gaia3|19.10|0.050|r",
    ]
    document = ElementTree.fromstring(runner.run(f"{ADES} tracks.csv --xml"))
    assert document.findtext(".//submitter/name") == "A. <Ö> & B."
    assert [element.text for element in document.findall(".//optical/mag")] == ["19.10"]


@pytest.mark.skipif(
    "DIA_ADES_SCHEMA" not in os.environ, reason="set DIA_ADES_SCHEMA to the IAU's submit.xsd"
)
def test_export_ades_xml_is_valid_against_published_schema(runner):
    schema = xmlschema.XMLSchema(os.environ["DIA_ADES_SCHEMA"], allow="local")
    document = runner.run(f"{ADES} tracks.csv --xml --detector CMOS").decode()
    schema.validate(document)
    assert not schema.is_valid(document.replace("0.010000", "360.0"))


def test_export_aavso_reports_total_magnitudes_and_limits(runner):
    output = runner.run(f"{AAVSO} curve.csv --template-mag r=17.5 --template-mag V=none")
    lines = output.decode().splitlines()
    assert lines[:2] == ["#TYPE=Extended", "#OBSCODE=TST01"] and len(lines) == 7 + 6
    assert lines[7] == (
        "SS Cyg,2460002.00000,16.747,0.040,SR,NO,STD,ENSEMBLE,na,na,na,na,na,APASS,"
        "Difference imaging"
    )
    assert lines[9].startswith("SS Cyg,2459999.75000,<20.20,na,V,")
    assert lines[10].startswith("SS Cyg,2460000.00000,18.253,")
    series = b"id,mjd,filter,flux,mag,total_mag,total_mag_err\n1,60000,V,9,19,12.3,0.01\n"
    assert b",12.300,0.010,V," in runner.run(AAVSO, series)


@pytest.mark.parametrize(
    "line, cause, status",
    [
        ("dia-export tns curve.csv --group-id 0", "requires --mag-system, --reporter", 2),
        ("dia-export ecsv curve.csv --chart X", "does not take --chart", 2),
        (f"{TNS} curve.csv --id b", "0 objects have the id 'b'", 1),
        (f"{TNS} curve.csv --rank 1", "0 objects have the object_rank '1'", 1),
        (f"{TNS} curve.csv --band r=Sloan", "--band", 2),
        (f"{ADES} curve.csv", "not measured on each frame", 1),
        (f"{ADES} tracks.csv --id 1 --id 2 --design 'a|b'", "--design", 2),
        (f"{ADES} tracks.csv --name abcdefgh", "--name", 2),
        (f"{AAVSO} curve.csv", "--template-mag 'V=MAG'", 2),
        (f"{AAVSO} curve.csv --template-mag r=none --template-mag V=none", "is negative", 3),
        (f"{AAVSO} curve.csv --name 'a\n#OBSCODE=X'", "one line", 2),
        (f"{AAVSO} objects.csv", "one fixed star", 1),
    ],
)
def test_export_invalid_request_fails_with_cause(runner, line, cause, status):
    runner.assert_fails(line, cause, status=status)


@pytest.mark.parametrize("name, astropy_format", [("votable", "votable"), ("ecsv", "ascii.ecsv")])
def test_export_table_preserves_values_units_and_text(runner, name, astropy_format):
    text = (
        "id,x,ra,dec,mjd,mag,match_separation,gaia,code,my value,host_name\n"
        'SN a,1.5,10.123456789,-5,60000.123456789,,2,4295806720123456789,007,1e3,"<Ö> & ""b"""\n'
        "2,2,20,5,60001,19,,,010,,\n"
    )
    output = runner.run(f"dia-export {name}", text.encode())
    options = {"use_names_over_ids": True} if name == "votable" else {}
    (runner / "out").write_bytes(output)
    table = Table.read(runner / "out", format=astropy_format, **options)
    assert list(table[0])[:5] == ["SN a", 1.5, 10.123456789, -5, 60000.123456789]
    assert list(table[0])[6:] == [2, 4295806720123456789, "007", 1000, '<Ö> & "b"']
    assert table["mag"].mask.tolist() == [True, False] and table["gaia"].mask[1]
    assert (table["ra"].unit, table["mag"].unit) == ("deg", "mag")
    assert len(runner.run(f"dia-export {name}", b"ra,dec,note\n")) > 0


def test_export_regions_has_one_circle_per_object(runner):
    lines = runner.run("dia-export regions", runner.run("dia-rank curve.csv")).decode().splitlines()
    assert lines[1:] == ["icrs", 'circle(359.9999999,-0.5000000,6") # color=green text={1}']
