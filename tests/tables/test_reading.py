import io
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dia_tools.core.errors import InputError
from dia_tools.core.table import Table
from dia_tools.io.delimited import reader
from dia_tools.io.tables import read_chunks, read_table, write_chunks, write_table

HEADER = "image_id,id,x,y,flux,note\n"
FIRST_ROW, SECOND_ROW = "a,1,10.5,20.25,-3.5,one\n", "b,2,1.125,2,,two\n"
CLEAN_CSV = HEADER + FIRST_ROW + SECOND_ROW


@pytest.fixture
def read_texts(tmp_path):
    def write_and_read(*texts):
        paths = [tmp_path / f"{index}.csv" for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(paths)

    return write_and_read


def format_table(table):
    stream = io.BytesIO()
    write_table(stream, table)
    return stream.getvalue().decode()


FORMAT_VARIANTS = {
    "clean": CLEAN_CSV,
    "byte-order mark": "\ufeff" + CLEAN_CSV,
    "CRLF": CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "no final line break": CLEAN_CSV[:-1],
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "tabs and decimal commas": CLEAN_CSV.replace(",", "\t").replace(".", ","),
    "all quoted": "".join(f'"{line}"\n'.replace(",", '","') for line in CLEAN_CSV.split()),
    "letter case": "Image ID,ID,X,Y,Flux,note\n" + FIRST_ROW + SECOND_ROW,
    "spaces": CLEAN_CSV.replace(",", ", "),
    "empty rows": f"\n{HEADER},,,,,\n{FIRST_ROW}\n{SECOND_ROW}\n,,,,,\n",
    "50 title lines": "Night 3\n" * 50 + CLEAN_CSV,
    "title": "Night 3, x and y\n\n" + CLEAN_CSV,
    "padded title": "Candidates,,,,,\n" + CLEAN_CSV,
    "comments": f"# x, y in pixels\n{HEADER}{FIRST_ROW}# later\n{SECOND_ROW}",
    "commented header": "# " + CLEAN_CSV,
    "trailing delimiters": CLEAN_CSV.replace("\n", ",,\n"),
    "nan": CLEAN_CSV.replace(",,", ",NaN,"),
    "concatenated": HEADER + FIRST_ROW + HEADER + HEADER + SECOND_ROW,
    "concatenated, reordered": HEADER + FIRST_ROW + "note,Y,x,id,image_id,flux\ntwo,2,1.125,2,b,\n",
    "concatenated, from a spreadsheet": HEADER
    + FIRST_ROW
    + "\ufeff"
    + (HEADER + SECOND_ROW).replace(",", ";"),
    "concatenated, first without rows": "x,y\n" + CLEAN_CSV,
}


@pytest.mark.parametrize("text", FORMAT_VARIANTS.values(), ids=FORMAT_VARIANTS)
def test_read_table_normalizes_format_variants(read_texts, text):
    table = read_texts(text)
    assert table["x"].tolist() == [9.5, 0.125]
    assert table["image_id"].tolist() == ["a", "b"]
    np.testing.assert_array_equal(table["flux"], [-3.5, np.nan])
    assert format_table(table) == CLEAN_CSV


def test_read_table_concatenates_inputs(read_texts):
    assert (
        format_table(
            read_texts(HEADER, HEADER + FIRST_ROW, "note,y,x,id,image_id,flux\ntwo,2,1.125,2,b,")
        )
        == CLEAN_CSV
    )
    assert format_table(read_texts(HEADER, HEADER)) == HEADER


INVALID_INPUTS = {
    "line 3: 3 cells under a header of 6; the file is truncated": CLEAN_CSV[:-10],
    "line 3: 11 cells": HEADER + FIRST_ROW + SECOND_ROW[:-1] + CLEAN_CSV,
    "line 3: a quoted cell is never closed": HEADER + FIRST_ROW + 'b,2,1,2,3,"tw',
    "line 2: a quoted cell is never closed": 'x,note\n1,"one\n2,two\n3,three\n',
    "line 2: x 'ten' is not a number": CLEAN_CSV.replace("10.5", "ten"),
    "line 2: x '1,234' is ambiguous": 'x,y\n"1,234",5\n',
    "line 3: x '1,234' is ambiguous": "x;y\n1.5;2\n1,234;5\n",
    "line 2: dec '95' is outside": "x,dec\n1,95\n",
    "line 2: x '1e200' is outside": "x,y\n1e200,1\n",
    "ra '150:10:00' is beyond 24 hours": "x,ra\n1,150:10:00\n",
    "more than 60 minutes": "x,dec\n1,10:75:00\n",
    "no header row": "1.5,2.5\n3,4\n",
    "line 1 contains data": FIRST_ROW + HEADER + SECOND_ROW,
    "2 columns are named 'x'": "x,y,x\n1,2,3\n",
    "other columns than the rows before .flux": CLEAN_CSV + "image_id,id,x,y,note\nc,3,1,1,three\n",
    "line 4: a 'Total' row": CLEAN_CSV + "Total,3,11.625,22.25,-3.5,\n",
    "line 3: a 'Sum' row": "name,x,y\nsum,1,2\nSum,1,2\n",
    "not UTF-8": CLEAN_CSV.encode("utf-16"),
    "is FITS": "SIMPLE  =                    T",
    "cell is longer than the limit": HEADER + FIRST_ROW[:-1] + "e" * 200_000 + "\n",
    "line is longer than the limit": HEADER + "1," * 600_000,
    "empty": "",
}


@pytest.mark.parametrize("cause", INVALID_INPUTS)
def test_read_table_invalid_input_reports_file_and_cause(read_texts, cause):
    with pytest.raises(InputError, match=f"0.csv.*{cause}"):
        dict(read_texts(INVALID_INPUTS[cause]).columns)


@pytest.mark.parametrize(
    "cells",
    ["10:30:36,-00:30:36", "10 30 36.0,-0 30 36", "10h30m36s,−0°30′36″", "157d39m,-0:30.6"],
)
def test_read_table_parses_sexagesimal_positions(read_texts, cells):
    table = read_texts(f"ra,dec\n{cells}\n")
    assert (table["ra"][0], table["dec"][0]) == pytest.approx((157.65, -0.51), abs=1e-12)


def test_write_table_preserves_unmodified_column_text(read_texts):
    rows = ['1.23456789012,007,=1+1,"a, ""b""\nc",nan', "2e3,1e5, -x ,é,0.10"]
    table = read_texts("flux,Code,formula,Note,other\n" + "\n".join(rows) + "\n")
    assert table["note"][0] == 'a, "b"\nc'
    modified = table.with_columns({"snr": table["flux"]}).take(np.array([1, 0]))
    assert format_table(modified) == (
        f"flux,Code,formula,Note,other,snr\n{rows[1]},2000.00\n{rows[0]},1.23\n"
    )


def test_with_columns_preserves_column_index(read_texts):
    table = read_texts(CLEAN_CSV)
    lines = format_table(table.with_columns({"x": table["x"] + 1})).split()
    assert lines == [HEADER[:-1], "a,1,11.500,20.25,-3.5,one", "b,2,2.125,2,,two"]


def test_write_table_preserves_non_utf8_bytes(read_texts):
    stream, text = io.BytesIO(), "x,note\n1,Jos\xe9\n".encode("latin-1")
    write_table(stream, read_texts(text))
    assert stream.getvalue() == text


@pytest.mark.parametrize("name", ["=cmd()", "+1", "-new", "@a", "'=b"])
def test_write_table_escapes_formulas_reversibly(read_texts, name):
    text = format_table(Table({"image_id": np.array([name], object), "id": np.ones(1)}))
    assert text == f"image_id,id\n'{name},1\n"
    assert read_texts(text)["image_id"][0] == name


def test_write_table_escapes_unescaped_input_formula(read_texts):
    assert format_table(read_texts("image_id,id\n=a,1\n")) == "image_id,id\n'=a,1\n"


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=6)


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(TEXT.map(str.strip), st.floats(-1e30, 1e30), TEXT), max_size=4))
def test_table_round_trip_preserves_values(tmp_path_factory, rows):
    ids, fluxes, notes = zip(*rows, strict=True) if rows else ((), (), ())
    columns = {"image_id": np.array(ids, object), "flux": np.array(fluxes)}
    text = format_table(Table({**columns, "note": np.array(notes, object)}))
    path = tmp_path_factory.getbasetemp() / "round.csv"
    path.write_bytes(text.encode())
    table = read_table(path)
    assert (tuple(table["image_id"]), tuple(table["note"])) == (ids, notes)
    np.testing.assert_allclose(table["flux"], fluxes, rtol=5e-6)
    assert format_table(table) == text


@pytest.mark.parametrize("size", [1, 17, 100])
def test_read_table_is_independent_of_block_size(read_texts, monkeypatch, size):
    monkeypatch.setattr(reader, "BLOCK_SIZE", size)
    body = FIRST_ROW * 60 + 'c,3,1,1,1,"two\nlines"\n' * 9 + SECOND_ROW * 9
    assert format_table(read_texts(2 * (HEADER + body))) == HEADER + 2 * body
    with pytest.raises(InputError, match="line 89: x"):
        read_texts(HEADER + body + "d,4,?,1,1,\n")["x"]


def test_read_chunks_memory_is_independent_of_row_count(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_SIZE", 1 << 16)
    peaks = []
    for rows in (15_000, 60_000):
        (tmp_path / "in.csv").write_text(HEADER + FIRST_ROW * rows)
        tracemalloc.start()
        with (tmp_path / "out.csv").open("wb") as stream:
            write_chunks(stream, read_chunks(tmp_path / "in.csv"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert (tmp_path / "out.csv").read_text() == HEADER + FIRST_ROW * rows
    assert peaks[1] < 1.2 * peaks[0]
