import os
import zipfile

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.tables import limits
from swarmsbl.scenarios.tables.options import TableOptions
from swarmsbl.scenarios.tables.readers.survey import read_survey

EXPECTED_ROWS = [[1, 2, 3.5], [4, -5, 6], [7, 8, 9.25]]
CSV_BODY = "1,2,3.5\n4,-5,6\n7,8,9.25\n"
BASE_CSV = "x,y,v\n" + CSV_BODY
FORMAT_VARIANTS = {
    "tabs": BASE_CSV.replace(",", "\t"),
    "tabs and empty cells": "Plot 12\nsite\tx\ty\tv\nA 1 2\t1\t2\t3.5\n\t4\t-5\t6\nB\t7\t8\t9.25",
    "pipes": BASE_CSV.replace(",", "|"),
    "padded": BASE_CSV.replace(",", " , "),
    "decimal commas": BASE_CSV.replace(",", ";").replace(".", ","),
    "spaces and decimal commas": BASE_CSV.replace(",", " ").replace(".", ","),
    "quoted decimal commas": 'x,y,v\n1,2,"3,5"\n4,-5,6\n7,8,"9,25"',
    "BOM and CRLF": "\ufeff" + BASE_CSV.replace("\n", "\r\n"),
    "UTF-16": BASE_CSV.replace(",", "\t").encode("utf-16"),
    "units of CF": "x,y,v\nm,m,1\n" + CSV_BODY,
    "GeoEAS": "Plot 1\n3\nX metres\nY metres\nv in ppm\n" + CSV_BODY.replace(",", " "),
    "Geosoft": "/ export\n/ X Y V\n/=== === ===\n//Flight 2\nLine 10\n1 2 3.5\nTie 2.1\n4 -5 6\n7 8 9.25",
    "CR": BASE_CSV.replace("\n", "\r"),
    "DOS end-of-file marker": "x y v\n  1    2  3.5\n  4   -5    6\n  7\t8 9.25\x1a",
    "titles": "Rain, snow, hail\nYear,2020,\n\n,,\n" + BASE_CSV,
    "separator hint": "sep=;\n" + BASE_CSV.replace(",", ";"),
    "units row": "x,y,v\nm,m,mg/kg\n" + CSV_BODY,
    "one unit": "x,y,v\n,,furlongs\n" + CSV_BODY,
    "annotation row": "x,y,v\nalong,across,lead\n" + CSV_BODY,
    "units in names": "X (m),Y [m],V (µT)\n" + CSV_BODY,
    "units between spaces": "x (m) y (m) v (mm)\n" + CSV_BODY.replace(",", " "),
    "names with spaces": "site name  x  y  v\nOld Mill  1  2  3.5\nFord  4  -5  6\nTop of hill  7  8  9.25",
    "comments": '# a,"b\nx,y,v\n1,2,3.5\n% 0,0,0\n\n4,-5,6\n7,8,9.25\n# end',
    "commented header": "# made today\n# x y v\n" + CSV_BODY.replace(",", " "),
    "row numbers": '"x" "y" "v"\n"1" 1 2 3.5\n"2" 4 -5 6\n"3" 7 8 9.25',
    "repeated header": "x,y,v\n1,2,3.5\nx,y,v\n4,-5,6\n7,8,9.25",
    "quoted commas": 'name,x,y,v\n"a, b",1,2,3.5\n"c\nd",4,-5,6\n"e ""f""",7,8,9.25',
    "trailing delimiters": BASE_CSV.replace("\n", ",,\n"),
    "unicode minus": BASE_CSV.replace("-", "−"),
    "footer": "id,x,y,v\na,1,2,3.5\nb,4,-5,6\nc,7,8,9.25\nTotal,12,5,18.75\n\nSource: our survey",
    "other encoding": ("lieu,x,y,v\n" + "".join(f"Orléans,{row}\n" for row in CSV_BODY.split())).encode(
        "cp1252"
    ),
}


def read_rows(path, value=("v",), **options):
    """Return the (x, y, value) rows of the survey at `path`, and its count of lost readings."""
    survey = read_survey([path], value, options=TableOptions(**options))
    return np.column_stack([survey.points, survey.values]).tolist(), survey.input_report.lost_reading_count


def format_value_table(cells, delimiter=";"):
    """Return a table with `cells` as its value column and a constant position, separated by `delimiter`."""
    return delimiter.join("xyv") + "\n" + "".join(f"1{delimiter}2{delimiter}{cell}\n" for cell in cells)


@pytest.mark.parametrize("case", FORMAT_VARIANTS)
def test_format_variants_give_same_rows(write_file, case):
    assert read_rows(write_file(FORMAT_VARIANTS[case])) == (EXPECTED_ROWS, 0)


@pytest.mark.parametrize("line_ending", ["\n", ",\n"])
def test_three_columns_need_no_header(write_file, line_ending):
    assert read_rows(write_file("A survey\n" + CSV_BODY.replace("\n", line_ending)), ()) == (EXPECTED_ROWS, 0)


def test_years_can_name_columns(write_file):
    assert read_rows(write_file("x,y,2019,2020,2021\n1,2,3,4,5\n6,7,8,9,10\n"), ["2020"])[0] == [
        [1, 2, 4],
        [6, 7, 9],
    ]


def test_decimal_commas_may_start_after_any_number_of_rows(write_file):
    assert read_rows(write_file(format_value_table(["7"] * 2000 + ["10,5"])))[0][-1] == [1, 2, 10.5]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1.234", "1.234,5"], [1234, 1234.5]),
        (["1.234", "1.234.567"], [1234, 1234567]),
        (["1,234", "1,234.5"], [1234, 1234.5]),
        (["1,234", "1,234,567"], [1234, 1234567]),
        (["1\xa0234,5", "12 345"], [1234.5, 12345]),
        (["1'234.5", "1.5D+02"], [1234.5, 150]),
        (["1,5", "2.25", "1,5e3"], [1.5, 2.25, 1500]),
        (["－１．５"], [-1.5]),
    ],
)
def test_decimal_separator_is_inferred_from_column(write_file, cells, values):
    assert [row[2] for row in read_rows(write_file(format_value_table(cells)))[0]] == values


@pytest.mark.parametrize(
    "text",
    [
        format_value_table(["985", "1,234"]),
        format_value_table(["985", "1.234"]),
        format_value_table(["985", '"1,234"'], ","),
        "x;y;v\n1;2;0,5\n48.123;2;0,5",
    ],
)
def test_ambiguous_decimal_separator_is_rejected(write_file, text):
    with pytest.raises(BadInput, match=r"line 3.*thousands"):
        read_rows(write_file(text))


@pytest.mark.parametrize("word", ["", "NA", "MISS", "n/a", "NaN", "-", "#N/A", "#DIV/0!", "-9999"])
def test_missing_cells_are_skipped_and_counted(write_file, word):
    assert read_rows(write_file(f"x,y,v\n0,0,{word}\n{CSV_BODY}{word},0,0\n")) == (EXPECTED_ROWS, 2)


def test_sentinel_among_similar_values_is_retained(write_file):
    assert read_rows(write_file(format_value_table(["-999", "-850"]))) == ([[1, 2, -999], [1, 2, -850]], 0)


@pytest.mark.parametrize("cell", ["abc", "1_0", "inf", "1e999", "<0.1", "1.2.3", "12 mm", "(3)"])
def test_invalid_cell_error_names_source_line(write_file, cell):
    text = 'Title\n\nname,x,y,v\n# note\n"two\nlines",1,2,3\n\n' + "a,1,2,3\n" * 998 + f"b,1,2,{cell}\n"
    with pytest.raises(BadInput, match=r"table\.csv, line 1006, column 'v'") as error:
        read_rows(write_file(text))
    assert repr(cell) in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("\n \n# only this\n", "no table"),
        ("x,y,v\n", "no rows"),
        ("x,y,v\n1,2,NA\n", "all 1 rows lack"),
        ("id,x,y,v\n#1,1,2,3\n#2,4,5,6\n", "data in a comment"),
        ("x,y,v\n1,2,oops\n" + CSV_BODY, "line 2"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not UTF-8"),
        (BASE_CSV + "1,2,3,5\n", "line 5: 4 cells"),
        ("x,y,v\n1,2,3,5\n4,5,6,5\n", "line 2: 4 cells"),
        ("x y v w\n1 2 3 4\n1 2 4\n1 2 3 4\n1 2 3 4\n", "line 3: 3 cells"),
        (BASE_CSV + '1,2,"3\n4,5,6\n', "line 5: a quotation mark"),
        ("x,y,v,v\n1,2,3,4\n", r"columns 3 \(v\) and 4 \(v\)"),
    ],
)
def test_malformed_file_error_names_cause(write_file, content, message):
    with pytest.raises(BadInput, match=message):
        read_rows(write_file(content))


def test_only_regular_files_are_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in {".": "directory", "absent": "no such file", "pipe": "pipe or device"}.items():
        with pytest.raises(BadInput, match=message):
            read_rows(tmp_path / name)


@pytest.mark.parametrize(
    "limit", ["MAX_FILE_BYTES", "MAX_ROW_COUNT", "MAX_COLUMN_COUNT", "MAX_CELL_COUNT", "MAX_LINE_LENGTH"]
)
def test_limits_are_enforced(write_file, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(BadInput, match="the limit is 2"):
        read_rows(write_file(BASE_CSV))


@given(st.lists(st.floats(-100, 1e100), min_size=1, max_size=8), st.sampled_from(",\t "))
def test_floats_are_read_exactly(write_file, values, delimiter):
    assert [
        row[2]
        for row in read_rows(write_file(format_value_table(map(repr, values), delimiter)), missing=())[0]
    ] == values


@pytest.fixture
def workbook():
    """Return a workbook whose second sheet has `EXPECTED_ROWS`, below a title and above a missing value."""
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("readings")
    for row in [[], ["Survey"], ["X", "Y", "V"], *EXPECTED_ROWS, [0, 0, "NA"]]:
        sheet.append([None, *row])
    return workbook


def test_workbook_reader_selects_numeric_sheet(workbook, tmp_path):
    workbook.save(tmp_path / "a.xlsx")
    assert read_rows(tmp_path / "a.xlsx") == (EXPECTED_ROWS, 1)


@pytest.mark.parametrize(("cell", "message"), [("D5", "line 5, column 'V'"), ("XFD1048576", "the limit")])
def test_workbook_with_invalid_or_distant_cell_is_rejected(workbook, tmp_path, cell, message):
    workbook["readings"][cell] = "oops"
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(BadInput, match=message):
        read_rows(tmp_path / "a.xlsx")


def test_workbook_size_limit_applies_to_decompressed_bytes(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 100_000)
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 10_000)
    with pytest.raises(BadInput, match="unpacked"):
        read_rows(tmp_path / "a.xlsx")
