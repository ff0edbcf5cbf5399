import numpy as np
import pytest

from dia_tools.core.errors import InputError
from dia_tools.io.catalogs import get_catalog_numbers, get_source_names, read_catalog

NAME = "4295806720123456789"
EXPORTS = {
    "Gaia": f"source_id,ra,dec,m\n{NAME},157.65,-0.51,12.5\n2,1,1,\n",
    "Gaia ECSV": "# %ECSV 1.0\n"
    + "# - {name: ra, unit: deg, datatype: float64}\n" * 300
    + f"source_id,ra,dec,m\n{NAME},157.65,-0.51,12.5\n2,1,1,null\n",
    "astropy ECSV": f'# %ECSV 1.0\nsource_id ra dec m\n{NAME} 157.65 -0.51 12.5\n2 1 1 ""\n',
    "Pan-STARRS": f"objID,raMean,decMean,m\n{NAME},157.65,-0.51,12.5\n2,1,1,-999.0\n",
    "VizieR": "#\n#   VizieR Astronomical Server\n#Column\tRAJ2000\t(A11)\tRight ascension\n\n"
    'RAJ2000\tDEJ2000\tSource\tm\n"h:m:s"\t"d:m:s"\t \tmag\n-----\t-----\t---\t---\n'
    f"10 30 36.00\t-00 30 36.0\t{NAME}\t12.500\n00 04 00.00\t+01 00 00.0\t   2\t      \n\n#END#\n",
    "VizieR, semicolons": "RA_ICRS;DE_ICRS;Source;m\ndeg;deg; ;mag\n---;---;---;---\n"
    f"157.650;-00.510;{NAME};12.5\n001.000;+01.000;2; \n",
    "equinox": f"Name,RA (J2000),Dec (J2000),m\n{NAME},10:30:36,-00:30:36,12.5\n2,1,1,\n",
    "unit": f"name,x,y,RA [deg],DEC [deg],m\n{NAME},5,5,157.65,-0.51,12.5\n2,6,6,1,1,\n",
    "both": f"name,RA(ICRS) [deg],DE(ICRS) [deg],m\n{NAME},157.65,-0.51,12.5\n2,1,1,\n",
    "spreadsheet": f"My stars\nName;RA (deg);Dec (deg);M\n{NAME};157,65;-0,51;12,500\n2;1;1;\n",
}


@pytest.mark.parametrize("text", EXPORTS.values(), ids=EXPORTS)
def test_read_catalog_parses_archive_exports(tmp_path, text):
    (tmp_path / "c.csv").write_text(text)
    catalog = read_catalog(str(tmp_path / "c.csv"))
    np.testing.assert_allclose([catalog["ra"], catalog["dec"]], [[157.65, 1], [-0.51, 1]])
    np.testing.assert_array_equal(get_catalog_numbers(catalog, "m"), [12.5, np.nan])
    assert get_source_names(catalog).tolist() == [NAME, "2"]


def test_read_catalog_converts_pixel_positions_to_zero_based(tmp_path):
    (tmp_path / "c.csv").write_text("X_IMAGE,Y_IMAGE,B,b\n1,2.5,13,-40\n")
    catalog = read_catalog(str(tmp_path / "c.csv"))
    assert (catalog["x"][0], catalog["y"][0], get_source_names(catalog)[0]) == (0, 1.5, "1")
    assert (get_catalog_numbers(catalog, "B")[0], get_catalog_numbers(catalog, "b")[0]) == (13, -40)


@pytest.mark.parametrize("header", ["glon,glat", "RA (B1950),Dec (B1950)", "RA [rad],Dec [rad]"])
def test_read_catalog_without_icrs_positions_raises(tmp_path, header):
    (tmp_path / "c.csv").write_text(f"{header}\n1,2\n")
    with pytest.raises(InputError, match=f"no positions among its columns .{header[:2]}"):
        read_catalog(str(tmp_path / "c.csv"))


@pytest.mark.parametrize("unit", ["h", "rad"])
def test_read_catalog_rejects_vizier_positions_that_are_not_in_degrees(tmp_path, unit):
    (tmp_path / "c.tsv").write_text(f"RAJ2000\tDEJ2000\n{unit}\tdeg\n---\t---\n1.5\t2.5\n")
    with pytest.raises(InputError, match=f"the unit of RAJ2000 is '{unit}'"):
        read_catalog(str(tmp_path / "c.tsv"))
