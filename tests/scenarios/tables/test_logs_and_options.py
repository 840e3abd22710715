"""Tests of the formats of GPS receivers, robots and GIS tools, and of the options that override detection."""

import json
import sys
import zipfile
from math import radians

import networkx as nx
import numpy as np
import openpyxl
import pandas as pd
import pytest
import xlwt
from table_readers import read_points

from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.tables.options import TableOptions
from swarmsbl.scenarios.tables.readers.links import read_links
from swarmsbl.scenarios.tables.readers.samples import read_samples
from swarmsbl.scenarios.tables.readers.survey import read_survey
from swarmsbl.scenarios.tables.row_report import RejectionReason

ROWS = [[-70.5, -33.25, 1.5], [-70.51, -33.3, 2.0], [-70.75, -33.255, 4.25]]


def read_single_survey(file, value=("v",), x=None, y=None, degrees=None, **options):
    """Return the survey in `file`, with `options` as its table options."""
    return read_survey([file], value, x, y, degrees=degrees, options=TableOptions(**options))


def get_rows(survey):
    """Return the (x, y, value) rows of `survey` in the file's coordinates, rounded to 7 decimals."""
    return np.column_stack([survey.projection.from_plane(survey.points), survey.values]).round(7).tolist()


def format_csv(header, row_format):
    """Return `header` and `ROWS` as text. Each row is formatted by `row_format`, with its index as `k`."""
    return "\n".join([header, *(row_format.format(*row, k=k) for k, row in enumerate(ROWS))]) + "\n"


GEOGRAPHIC_TABLES = {
    "e7": "lon,lat,v\n-705000000,-332500000,1.5\n-705100000,-333000000,2\n-707500000,-332550000,4.25",
    "NMEA": "lon,lat,v\n-7030.0,-3315.0,1.5\n-7030.6,-3318.0,2\n-7045.0,-3315.3,4.25",
    "NMEA with letters": "lat,ns,lon,ew,v\n3315.0,S,07030.0,W,1.5\n3318.0,S,07030.6,W,2\n"
    "3315.3,S,07045.0,W,4.25",
    "DMS": "lon,lat,v\n70°30'W,33°15'00\"S,1.5\nW 70 30 36,-33:18:00,2\n70.75° W,33°15.3′S,4.25",
    "DMS under any name": "x;y;v\n70°30'W;33°15'S;1,5\n70°30'36,0W;33°18'S;2\n70°45'W;33°15'18''S;4,25",
    "a sensor's x and y": format_csv("lon,lat,x,y,v", "{0},{1},{k},-{k},{2}"),
    "a sensor's north and east": format_csv("lon,lat,north,east,v", "{0},{1},{k},-{k},{2}"),
    "a row of units": format_csv("x,y,v\ndegrees_east,degrees_north,1", "{},{},{}"),
    "space-delimited units, one omitted": format_csv("id lon lat v\ndeg deg m", "{k} {} {} {}"),
    "NMEA by its unit": "lon (dddmm.mm),lat (ddmm.mm),v\n-7030.0,-3315.0,1.5\n-7030.6,-3318,2\n"
    "-7045,-3315.3,4.25",
    "radians": "lon_rad,lat_rad,v\n" + "".join(f"{radians(x)},{radians(y)},{v}\n" for x, y, v in ROWS),
    "NavSatFix": format_csv("%time,field.longitude,field.latitude,v", "{k},{0},{1},{2}"),
}
PLANAR_TABLES = {
    "dotted": format_csv(
        "odom.pose.position.x,odom.pose.position.y,odom.twist.x,odom.twist.y,v", "{0},{1},{k},{k},{2}"
    ),
    "projected coordinates and rounded degrees": format_csv(
        "lon,lat,Easting,Northing,v", "7.{k},46,{0},{1},{2}"
    ),
    "kilometres in a row of units": format_csv("lon,lat,v\nkm,km,ppm", "{},{},{}"),
    "a magnetometer's axes": format_csv("X (µT),Y (µT),east,north,v", "{k},{k},{0},{1},{2}"),
    "velocities": format_csv("x,y,east,north,v\nm/s,m/s,m,m,ppm", "{k},{k},{0},{1},{2}"),
    "no fix indoors": format_csv("lon,lat,x,y,v", "0,0,{0},{1},{2}"),
    "repeated names": format_csv("x,y,x,y,v", "0,0,{0},{1},{2}"),
    "a lateral acceleration": format_csv("accel_lon,accel_lat,x,y,v", "{k},{k},{0},{1},{2}"),
}


@pytest.mark.parametrize("case", [*GEOGRAPHIC_TABLES, *PLANAR_TABLES])
def test_position_formats_give_same_coordinates(write_file, case):
    file = write_file((GEOGRAPHIC_TABLES | PLANAR_TABLES)[case])
    survey = read_single_survey(file)
    assert (get_rows(survey), survey.projection.centre is not None) == (ROWS, case in GEOGRAPHIC_TABLES)
    np.testing.assert_allclose(read_points(file), np.array(ROWS)[:, :2])


@pytest.mark.parametrize("cell", ["7.5-", "7 30-", "7°30'N", "7°61'E", "7.5°30'E", "-7°30'W"])
def test_malformed_angle_is_rejected(write_file, cell):
    with pytest.raises(BadInput, match="line 2, column 'lon'"):
        read_single_survey(write_file(f"lon,lat,v\n{cell},46,1\n7,46,2\n"))


def test_separate_minutes_column_is_rejected(write_file):
    with pytest.raises(BadInput, match="'Lon Minutes' their minutes"):
        read_single_survey(
            write_file(format_csv("Lat Deg,Lat Minutes,Lon Deg,Lon Minutes,v", "4{k},1{k}.5,7,2{k}.5,{2}"))
        )


def test_label_spelling_variants_are_merged(write_file):
    labels = ["Åse", "A\u030ase", "åse.", "T", "t"]
    assert (
        read_single_survey(
            write_file("robot,x,y,v\n" + "".join(f"{label},1,2,3\n" for label in labels))
        ).tracks.robot_count
        == 3
    )
    groups = write_file("a,North\nb,north\nc,South\n", "groups.csv")
    assert read_samples([write_file("a,b,c\n1,2,3\n")], groups_file=groups).nodes == ["North", "South"]


def test_rows_without_gps_fix_are_not_reported_as_sentinels(write_file):
    text = "lat,lon,v\n" + "0,0,0\n" * 3 + "".join(f"47{k}000000,8{k}000001,50{k}.5\n" for k in range(8))
    assert [
        (entry.reason, entry.rows) for entry in read_single_survey(write_file(text)).input_report.set_aside
    ] == [(RejectionReason.NO_GPS_FIX, 3)]


@pytest.mark.parametrize(
    ("easting", "expected_reasons"), [(500_000, [RejectionReason.NO_GPS_FIX]), (5_000, [])]
)
def test_origin_is_rejected_in_utm_but_not_in_local_frame(write_file, easting, expected_reasons):
    text = "x,y,v\n0,0,2\n" + "".join(f"{easting + k},{easting + k * k},{k % 3}\n" for k in range(8))
    assert [
        entry.reason for entry in read_single_survey(write_file(text)).input_report.set_aside
    ] == expected_reasons


@pytest.mark.parametrize("cells", ["637320,6885305", "32500100,5500200", "372.1,668.9", "30.25,110.5"])
def test_out_of_range_lon_lat_is_read_as_planar(write_file, cells):
    survey = read_single_survey(write_file(f"lon,lat,v\n{cells},1\n"))
    assert survey.projection.centre is None
    assert "used as a plane" in survey.input_report.notes[0]


def test_ambiguity_messages_name_resolving_option(write_file):
    assert (
        "survey.degrees=false"
        in read_single_survey(write_file(GEOGRAPHIC_TABLES["NMEA"])).input_report.notes[0]
    )
    assert read_single_survey(write_file(GEOGRAPHIC_TABLES["NMEA"]), degrees=False).points[0].tolist() == [
        -7030,
        -3315,
    ]
    assert (
        "--x 'x' --y 'y'"
        in read_single_survey(write_file(GEOGRAPHIC_TABLES["a sensor's x and y"])).input_report.notes[0]
    )
    assert (
        "--z 'Depth (m)'"
        in read_single_survey(
            write_file(format_csv("x,y,v,Depth (m)", "{0},{1},{2},{k}"))
        ).input_report.notes[0]
    )
    assert (
        read_single_survey(write_file(format_csv("x,y,v,Depth (m)", "{0},{1},{2},5"))).input_report.notes
        == []
    )
    duplicate_names_file = write_file(format_csv("x,y,x,y,v", "{k},{k},{0},{1},{2}"))
    with pytest.raises(BadInput, match="by its number, as in column1"):
        read_single_survey(duplicate_names_file)
    survey = read_single_survey(duplicate_names_file, x="column3", y="column4")
    assert (get_rows(survey), survey.input_report.columns.x) == (ROWS, "column3")


def test_value_column_is_never_used_as_position(write_file):
    assert (
        read_single_survey(
            write_file(GEOGRAPHIC_TABLES["a sensor's x and y"]), ["x", "y", "v"]
        ).input_report.columns.x
        == "lon"
    )
    with pytest.raises(BadInput, match="no position columns beside the value"):
        read_single_survey(write_file(format_csv("x,y,z", "{},{},{}")), ["x", "y", "z"])
    with pytest.raises(BadInput, match="both a position and a reading"):
        read_single_survey(write_file(format_csv("x,y,z", "{},{},{}")), ["x"], x="x", y="y")


def test_identical_positions_add_note(write_file):
    assert (
        "All 3 positions are the same"
        in read_single_survey(write_file(format_csv("x,y,v", "5,5,{2}"))).input_report.notes[0]
    )
    assert (
        read_survey([write_file(format_csv("x,y,v,z", "5,5,{2},{k}"))], ["v"], z="z").input_report.notes == []
    )


def test_exact_column_name_takes_precedence(write_file):
    file = write_file(format_csv('x,y,"Zn, dry",column1,Zn', "{0},{1},{2},0,{k}"))
    assert (
        get_rows(read_single_survey(file, ["Zn", "dry"]))
        == get_rows(read_single_survey(file, ["Zn, dry"]))
        == get_rows(read_single_survey(file, ["column3"]))
        == ROWS
    )
    assert read_single_survey(file, ["column1"]).values.tolist() == [0, 0, 0]


def test_control_characters_in_names_are_escaped(write_file):
    file = write_file(format_csv("x,y,v\x1b[2J\x9b", "{},{},{}"))
    assert read_single_survey(file, []).input_report.columns.value == r"v\x1b[2J\x9b"
    assert get_rows(read_single_survey(file, ["v\x1b[2J\x9b"])) == ROWS
    samples = read_samples([write_file("a,b\n1,2\n")], groups_file=write_file("a,\x07p\nb,q\n", "groups.csv"))
    assert samples.nodes == [r"\x07p", "q"]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("a,b,c\n1,2,3\n4,5,6\n" + format_csv("x,y,v", "{},{},{}"), {"header_row": 4}),
        ("note\n" * 400 + format_csv("# x,y,v\n# more", "{},{},{}"), {"header_row": 401}),
        (format_csv("# y,x,v", "{},{},{}"), {"header_row": 0}),
        (format_csv("x:y:v", "{}:{}:{}"), {"delimiter": ":"}),
        (format_csv("x\ty\tv", "{}\t{}\t{}"), {"delimiter": "tab"}),
        (format_csv("x;y;v", "{:.3f};{:.3f};{:.3f}").replace(".", ","), {"decimal": ","}),
        (format_csv("x;y;v", "{:.3f};{:.3f};{:.3f}"), {"decimal": "."}),
    ],
)
def test_table_options_override_detection(write_file, text, options):
    assert get_rows(read_single_survey(write_file(text), [], **options)) == ROWS


def test_data_above_configured_header_are_reported(write_file):
    (entry,) = read_single_survey(
        write_file("a,b,c\n1,2,3\n" + format_csv("x,y,v", "{},{},{}")), header_row=3
    ).input_report.set_aside
    assert (entry.reason, entry.lines) == (RejectionReason.ABOVE_HEADER, [2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"header_row": 9}, "past the end"),
        ({"header_row": -1}, "from 1"),
        ({"delimiter": ";;"}, "one character"),
        ({"decimal": ";"}, "--decimal must be"),
        ({"decimal": ","}, "'-70.5' is not a number with the decimal mark ','"),
        ({"sheet": "a"}, "not a workbook"),
    ],
)
def test_invalid_table_options_are_rejected(write_file, options, message):
    with pytest.raises(BadInput, match=message):
        read_single_survey(write_file(format_csv("x,y,v", "{},{},{}")), **options)


def test_sheet_is_selected_by_name_or_index(tmp_path):
    workbook, file = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for sheet, body in ((workbook.active, [[1, 2, 3]]), (workbook.create_sheet("May"), ROWS)):
        for row in [["x", "y", "v"], *body]:
            sheet.append(row)
    workbook.save(file)
    assert "--sheet 'May'" in read_single_survey(file).input_report.notes[0]
    assert (
        get_rows(read_single_survey(file, sheet="may"))
        == get_rows(read_single_survey(file, sheet="2", decimal=","))
        == ROWS
    )
    with pytest.raises(BadInput, match="Did you mean 'May'"):
        read_single_survey(file, sheet="Mai")


def save_xls(file):
    sheet = (workbook := xlwt.Workbook()).add_sheet("a")
    for (row, column), cell in np.ndenumerate(np.array([["lon", "lat", "v"], *ROWS], object)):
        sheet.write(row, column, cell)
    workbook.save(file)


def save_ods(file, repeat_count=1):
    """Write `ROWS` to `file` as a minimal ODS workbook, with each row repeated `repeat_count` times."""
    value_attributes = {str: 'string" office:string-value', float: 'float" office:value'}
    body = "".join(
        f'<table:table-row table:number-rows-repeated="{repeat_count}">'
        + "".join(
            f'<table:table-cell office:value-type="{value_attributes[type(cell)]}="{cell}">'
            "</table:table-cell>"
            for cell in row
        )
        + '<table:table-cell table:number-columns-repeated="16000"/></table:table-row>'
        for row in [["lon", "lat", "v"], *ROWS]
    )
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", f'<a><table:table table:name="a">{body}</table:table></a>')


def save_gpx(file):
    """Write `ROWS` to `file` as a GPX track, preceded by one waypoint."""
    point = '<trkpt lon="{}" lat="{}"><ele>9</ele><extensions><g:v>{}</g:v></extensions></trkpt>'
    track = "".join(point.format(*row) for row in ROWS)
    file.write_text(
        f'<gpx xmlns="urn:a" xmlns:g="urn:g"><wpt lat="1" lon="1"/><trk><trkseg>{track}</trkseg></trk></gpx>'
    )


def save_geojson(file):
    """Write `ROWS` to `file` as GeoJSON points, preceded by one feature without a geometry."""
    shapes = [({"type": "Point", "coordinates": [x, y]}, {"v": v, "lat": 0, "tags": [1]}) for x, y, v in ROWS]
    features = [
        {"geometry": shape, "properties": properties} for shape, properties in [(None, None), *shapes]
    ]
    file.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def save_parquet(file):
    """Write `ROWS` to `file` as Parquet, with struct, list and timestamp columns and an unnamed index."""
    columns = {"fix": [{"longitude": x, "latitude": y} for x, y, _ in ROWS], "v": [v for *_, v in ROWS]}
    pd.DataFrame(columns | {"scan": [[1]] * 3, "time": pd.Timestamp("2020")}, index=[5, 9, 2]).to_parquet(
        file
    )


WRITERS_BY_SUFFIX = {
    "xls": save_xls,
    "ods": save_ods,
    "gpx": save_gpx,
    "geojson": save_geojson,
    "parquet": save_parquet,
}


@pytest.mark.parametrize("suffix", WRITERS_BY_SUFFIX)
def test_file_format_is_read_and_truncated_file_is_rejected(tmp_path, suffix):
    WRITERS_BY_SUFFIX[suffix](file := tmp_path / f"a.{suffix}")
    survey = read_single_survey(file)
    assert get_rows(survey) == ROWS
    assert survey.projection.centre
    assert [entry.lines for entry in survey.input_report.set_aside] == [[1]] * (suffix in ("gpx", "geojson"))
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(BadInput, match=r"not (a )?readable"):
        read_single_survey(file)


@pytest.mark.parametrize(("epsg_code", "is_geographic"), [(4617, True), (32719, False)])
def test_geojson_crs_determines_projection(tmp_path, epsg_code, is_geographic):
    save_geojson(file := tmp_path / "a.geojson")
    crs = {"type": "name", "properties": {"name": f"urn:ogc:def:crs:EPSG::{epsg_code}"}}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"crs": crs}))
    assert (read_single_survey(file).projection.centre is not None) == is_geographic


def test_text_file_with_xls_suffix_is_read_as_text(write_file):
    assert get_rows(read_single_survey(write_file(format_csv("x\ty\tv", "{}\t{}\t{}"), "a.xls"))) == ROWS


def test_repeated_ods_rows_count_towards_cell_limit(tmp_path):
    save_ods(tmp_path / "a.ods", repeat_count=2_000_000)
    with pytest.raises(BadInput, match="the limit"):
        read_single_survey(tmp_path / "a.ods")


def test_missing_pyarrow_error_names_parquet_extra(write_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(BadInput, match=r"swarmsbl\[parquet\]"):
        read_single_survey(write_file("PAR1", "a.parquet"))


@pytest.mark.parametrize(
    ("attributes", "probability", "warning"),
    [
        ({}, None, ""),
        ({"color": "#ff0000"}, None, ""),
        ({"weight": np.float64(0.5)}, 0.5, "used as delivery probabilities"),
        ({"weight": 4}, None, "not used"),
        ({"weight": 4, "prr": 0.25}, 0.25, ""),
    ],
)
@pytest.mark.parametrize("delimiter", " ,")
def test_networkx_edge_list_attributes_are_parsed(tmp_path, attributes, probability, warning, delimiter):
    nx.write_edgelist(nx.Graph([(0, 1, attributes), (1, 2, attributes)]), tmp_path / "a", delimiter=delimiter)
    assert read_links(tmp_path / "a", warnings := []) == [(0, 1, probability), (1, 2, probability)]
    assert len(warnings) == bool(warning)
    assert warning in "".join(warnings)
