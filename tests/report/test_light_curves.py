from dia_tools.io.tables import read_table
from dia_tools.report.light_curves import build_light_curves


def test_build_light_curves_separates_fields_with_same_id(tmp_path):
    (path := tmp_path / "curves.csv").write_text(
        "id,ra,dec,mjd,flux,flux_err,ref_id\n"
        "1,10,0,60000,5,1,a\n1,10,0,60001,6,1,a\n1,20,0,60000,70,1,b\n1,20,0,60001,80,1,b\n"
    )
    table = read_table(path)
    curves = build_light_curves(table.take(slice(0)), [], [table])[0]
    assert [curve["flux"] for curve in curves] == [[5, 6], [70, 80]]
