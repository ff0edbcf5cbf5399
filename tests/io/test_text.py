"""CSV variants and special file names, through every command."""

import csv
import io
import os
import shlex
import shutil

import pytest
from astropy.io import fits
from harness import field
from harness.fixtures import get_columns, parse_rows

from dia_tools.io.tables import read_table


def encode_table(table, encoding="utf-8", **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows(table)
    return text.getvalue().encode(encoding)


def encode_excel_style(table):
    """Return `table` with a BOM, CRLF, semicolons, decimal commas, a title and empty rows."""
    body = [[c.replace(".", ",") for c in row] for row in table[1:]]
    empty_row = [""] * len(table[0])
    table = [
        ["Night 3, checked", *empty_row[1:]],
        empty_row,
        table[0],
        *body[:2],
        empty_row,
        *body[2:],
        empty_row,
    ]
    return encode_table(table, "utf-8-sig", delimiter=";", lineterminator="\r\n")


def encode_edited_style(table):
    """Return `table` with tabs, upper-case names, padding, quotes and no final line break."""
    table = [[name.upper() for name in table[0]], *([f" {c} " for c in row] for row in table[1:])]
    return encode_table(table, delimiter="\t", quoting=csv.QUOTE_ALL)[:-1]


def encode_reversed_columns(table):
    return encode_table([row[::-1] for row in table])


TABLE_READERS = [use for use in field.USES if use[0].endswith("csv")]


def read_output(runner, line, name):
    output = runner / line.split()[-1]
    runner.run(line.format(name))
    if output.suffix == ".csv":
        return parse_rows(output.read_bytes())
    return fits.getheader(output)["MAGZP"] if output.suffix == ".fits" else output.read_bytes()


@pytest.mark.parametrize(("name", "line"), TABLE_READERS)
def test_commands_give_same_output_for_csv_variants(runner, name, line):
    table = list(csv.reader((runner / name).read_text().splitlines()))
    (runner / "saved").mkdir()
    shutil.copy(runner / name, runner / "saved" / name)
    expected = read_output(runner, line, f"saved/{name}")
    # A report embeds the rows in their input column order, so reordering changes it.
    for encode in (encode_excel_style, encode_edited_style, encode_reversed_columns)[
        : 2 if "report" in line else 3
    ]:
        (runner / "saved" / name).write_bytes(encode(table))
        assert read_output(runner, line, f"saved/{name}") == expected, encode.__name__


def test_phot_accepts_sexagesimal_catalog(runner):
    (runner / "a.csv").write_text("Name,RA,Dec\nx,10:00:00.6,-30 00 09\n")
    rows = parse_rows(runner.run("dia-phot diff.fits --catalog a.csv"))
    assert get_columns(rows, "ra", "dec") == pytest.approx((150.0025, -30.0025), abs=1e-6)


def test_score_rejects_ambiguous_comma(runner):
    (runner / "a.csv").write_text('x,y\n"1,234",50\n')
    runner.assert_fails("dia-score candidates.csv --truth a.csv", "a.csv, line 2", "ambiguous")


def test_read_table_keeps_semicolons_in_first_row(tmp_path):
    (tmp_path / "a.csv").write_text("frame,state,error,why\n,used,0,a; b; c; d; e\n")
    assert list(read_table(tmp_path / "a.csv")["why"]) == ["a; b; c; d; e"]


NAMES = [
    "-dash two words ñandú 星 line\nbreak a[1]",
    "=SUM(1,2) <script>alert(1)< " + os.fsdecode(b"caf\xe9"),
    'it\'s "a" \\x41 $(touch made) `touch made` %s &' * 3,
]


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_special_file_names_are_escaped_in_all_outputs(runner, name):
    pixels, header = runner.read_frame()
    header["FILTER"] = "=1+1</script><b>"
    fits.writeto(runner / f"{name}.fits", pixels, header)
    path = shlex.quote(f"{name}.fits")
    runner.run(f"dia-align -o {shlex.quote(name)} -- ref.fits {path}")
    runner.run(f"dia-subtract -o out.fits -- {shlex.quote(name)}")
    runner.run(f"dia-stack -o stack.fits -- {path} ref.fits")
    runner.run(f"dia-hotpants -inim ./{path} -tmplim new.fits -outim hot.fits -v 0")
    runner.verify_fits("out.fits", "stack.fits", "hot.fits")
    table = runner.run("dia-features", runner.run("dia-detect out.fits"))
    row = parse_rows(table)[0]
    assert row["image_id"][:-9] == ("'" if name[0] in "=-" else "") + name
    assert row["filter"] == "'=1+1</script><b>"
    page = runner.run("dia-report --image out.fits", table)
    assert b"<script>alert" not in page and b"</script><b>" not in page


def test_pipeline_runs_with_process_substitution_in_read_only_directory(runner, shell):
    """/proc is read-only even for root; without it, the directory's mode applies."""
    (runner / "read_only").mkdir(0o555)
    directory = "/proc" if os.path.isdir("/proc") else "read_only"  # noqa: PTH112
    shell(
        f"src=$PWD; cd {directory} && "
        "dia-align <(cat $src/ref.fits) $src/new.fits | dia-subtract"
        " | dia-detect -o >(cat) | cat > $src/piped.csv",
        forked=True,
    )
    assert (runner / "piped.csv").read_bytes() == (runner / "candidates.csv").read_bytes()
