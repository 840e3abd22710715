"""Headers with several brackets or too few names, GeoEAS delimiters, and the geometries of GIS formats."""

import datetime
import json
import struct
import uuid

import pyarrow as pa
import pytest
from pyarrow import parquet
from pyproj import CRS

from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.tables.readers.survey import read_survey
from swarmsbl.scenarios.tables.row_report import RejectionReason
from swarmsbl.scenarios.tables.time_text import parse_time_texts

BRACKETS_CSV = "x,y,Mass(Dry)(t/ha),Mass(Wet)(t/ha),Flux (mol/(m2 s))\n0,0,1,2,3\n1,1,4,5,7\n"


def list_rejections(survey):
    return [(entry.reason, entry.lines) for entry in survey.input_report.set_aside]


@pytest.mark.parametrize(
    ("name", "expected"), [("Mass(Dry)", [1, 4]), ("mass [wet]", [2, 5]), ("Flux", [3, 7])]
)
def test_name_may_omit_some_brackets(write_file, name, expected):
    assert read_survey([write_file(BRACKETS_CSV)], [name]).values.tolist() == expected


@pytest.mark.parametrize("name", ["Mass(Dry)(kg/ha)", "Mass(t/ha)", "Flux (g/(m2 s))"])
def test_other_unit_or_ambiguous_brackets_are_rejected(write_file, name):
    with pytest.raises(BadInput, match=r"could each be|another unit"):
        read_survey([write_file(BRACKETS_CSV)], [name])


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("t,fix,depth\n0,46.1,7.2,3\n1,46.2,7.1,4\n2,46.3,7.4,6\n", "one name short"),
        ("t,fix,depth\n5,46.1,7.2,3\n7,46.2,7.1,4\n8,46.3,7.4,6\n", "one name short"),
        ("t,fix,depth\n5,46.1,7.2,9,3\n7,46.2,7.1,9,4\n", "2 names short"),
    ],
)
def test_short_header_is_named_in_error(write_file, text, phrase):
    with pytest.raises(BadInput, match=phrase):
        read_survey([write_file(text)], ["depth"])


def test_row_numbers_get_note_but_trailing_delimiter_shifts_no_name(write_file):
    survey = read_survey([write_file("x,y,v\n1,5,7,3\n2,6,9,4\n")], ["v"])
    assert (survey.values.tolist(), "one name short" in survey.input_report.notes[0]) == ([3, 4], True)
    survey = read_survey([write_file("x,y,v\n1,5,7,\n2,6,9,\n")], ["v"])
    assert (survey.values.tolist(), survey.input_report.notes) == ([7, 9], [])


@pytest.mark.parametrize(("delimiter", "padding"), [(",", ""), (", ", ""), (",", ",,"), (";", ";;")])
def test_geoeas_names_apply_with_any_delimiter(write_file, delimiter, padding):
    header = "Plot 4\n3\nzinc in ppm\nEasting\nNorthing\n".replace("\n", f"{padding}\n")
    survey = read_survey([write_file(header + "9.5,1,2\n7.25,3,5\n".replace(",", delimiter))], ["zinc"])
    assert (survey.points.tolist(), survey.values.tolist()) == ([[1, 2], [3, 5]], [9.5, 7.25])


def test_gpx_points_without_fix_are_rejected(write_file):
    fixes = ["<fix>3d</fix>", "<fix>none</fix>", "", "<fix> none </fix>"]
    points = "".join(f'<trkpt lat="4{k}" lon="7"><ele>{k}</ele>{fix}</trkpt>' for k, fix in enumerate(fixes))
    survey = read_survey([write_file(f"<gpx><trk><trkseg>{points}</trkseg></trk></gpx>", "a.gpx")], ["ele"])
    assert survey.values.tolist() == [0, 2]
    assert list_rejections(survey) == [(RejectionReason.NO_GPS_FIX, [2, 4])]


def test_geojson_multipoint_gives_one_row_per_point(write_file):
    coordinates = {"MultiPoint": [[7, 46], [7.5, 46.5]], "LineString": [[0, 1], [2, 3]], "Point": [8, 47]}
    features = [
        {"type": "Feature", "geometry": {"type": name, "coordinates": points}, "properties": {"v": value}}
        for value, (name, points) in enumerate(coordinates.items())
    ]
    file = write_file(json.dumps({"type": "FeatureCollection", "features": features}), "a.geojson")
    survey = read_survey([file], ["v"])
    assert survey.values.tolist() == [0, 0, 2]
    assert survey.projection.from_plane(survey.points).ravel() == pytest.approx([7, 46, 7.5, 46.5, 8, 47])
    assert list_rejections(survey) == [(RejectionReason.NOT_A_POINT, [2])]


def test_parquet_columns_of_other_types_matter_only_if_used(tmp_path):
    ids = [uuid.UUID(int=k).bytes for k in (1, 2, 1)]
    columns = {"x": [1, 2, 4], "y": [5, 3, 8], "v": [0.5, 2, 7], "key": pa.array(ids, pa.uuid()), "raw": ids}
    columns |= {
        "tags": pa.array([[("a", 1)]] * 3, pa.map_(pa.string(), pa.int8())),
        "expiry": pa.array([[2**62]] * 3, pa.list_(pa.timestamp("ms"))),  # beyond Python's year 9999
    }
    parquet.write_table(pa.table(columns), file := tmp_path / "a.parquet")
    for robot in ("key", "raw"):
        survey = read_survey([file], ["v"], robot=robot)
        assert [survey.values[rows].tolist() for rows in survey.tracks.row_indices] == [[0.5, 7], [2]]
    with pytest.raises(BadInput, match="row 1, column 'tags'"):
        read_survey([file], ["tags"])


@pytest.mark.parametrize("crs", [{}, {"crs": None}, {"crs": CRS(32632).to_json_dict()}])
@pytest.mark.parametrize("encoding", ["WKB", "multipoint"])
def test_geoparquet_points_are_positions(tmp_path, encoding, crs):
    cells = [[{"x": 7.0, "y": 46.0}], None, [{"x": 7.5, "y": 46.5}, {"x": 8.0, "y": 47.0}]]
    if encoding == "WKB":
        multipoint = struct.pack("<BII BI2d BI2d", 1, 4, 2, 1, 1, 7.5, 46.5, 1, 1, 8, 47)
        cells = [struct.pack(">BI3d", 0, 1001, 7, 46, 410), struct.pack("<BII", 1, 2, 0), multipoint]
    metadata = {"primary_column": "shape", "columns": {"shape": {"encoding": encoding, **crs}}}
    table = pa.table({"v": [3, 4, 5], "shape": cells}, metadata={"geo": json.dumps(metadata)})
    parquet.write_table(table, file := tmp_path / "a.parquet")
    survey = read_survey([file], ["v"])
    assert (survey.values.tolist(), survey.projection.centre is None) == ([3, 5, 5], bool(crs))
    assert survey.projection.from_plane(survey.points).ravel() == pytest.approx([7, 46, 7.5, 46.5, 8, 47])
    assert list_rejections(survey) == [(RejectionReason.NOT_A_POINT, [2])]


@pytest.mark.parametrize("zones", [["Z"], ["+02:00"], ["-0330"], ["+01:00", "+02:00"]])
@pytest.mark.parametrize("fraction", ["", ".25", ",25", ".123456789"])
def test_iso_timestamps_equal_those_of_datetime(zones, fraction):
    cells = [f"2024-0{k}-1{k}T0{k}:1{k}:3{k}{fraction[:-1]}{k}{zones[k % len(zones)]}" for k in range(1, 9)]
    cells = cells if fraction else [cell[:19] + cell[20:] for cell in cells]
    expected = [datetime.datetime.fromisoformat(cell).timestamp() for cell in cells]
    assert parse_time_texts(cells, True, None, 0).tolist() == expected
