import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyproj import Geod
from table_readers import read_points

from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.tables.projection import Projection
from swarmsbl.scenarios.tables.readers.survey import read_survey
from swarmsbl.scenarios.tables.row_report import ColumnRoles


@pytest.mark.parametrize(
    ("x", "y", "degrees"),
    [
        ("X", "Y", False),
        ("pos_x", "pos_y", False),
        ("x_m", "y_m", False),
        ("UTM Easting (m)", "UTM Northing (m)", False),
        ("LON", "LAT", True),
        ("decimalLongitude", "decimalLatitude", True),
        ("buoy_longitude_deg", "buoy_latitude_deg", True),
        ("x (deg)", "y (deg)", True),
        ("longitude_km", "latitude_km", False),
    ],
)
def test_position_columns_are_detected_by_conventional_names(write_file, x, y, degrees):
    survey = read_survey([write_file(f"mag_x,mag_y,{y},{x}\n1,2,50,10\n3,4,51,11\n")], ["MAG_X"])
    assert survey.input_report.columns == ColumnRoles(x, y, value="mag_x")
    assert (survey.projection.centre is not None) == degrees
    np.testing.assert_allclose(survey.projection.from_plane(survey.points), [[10, 50], [11, 51]])


def test_projected_coordinates_named_lon_lat_keep_full_precision(write_file):
    survey = read_survey([write_file("Longitude,Latitude,v\n637320.123456789,6885305.987654321,1\n")], [])
    assert survey.projection == Projection(None)
    assert survey.points.tolist() == [[637320.123456789, 6885305.987654321]]


@pytest.mark.parametrize(
    ("a", "b"), [((7, 46), (7.3, 46.2)), ((179.9, -17), (-179.8, -17.1)), ((359, 5), (358, 5))]
)
def test_projected_distances_are_geodesic(write_file, a, b):
    survey = read_survey([write_file(f"lon,lat,v\n{a[0]},{a[1]},1\n{b[0]},{b[1]},2\n")], [])
    distance = np.linalg.norm(survey.points[0] - survey.points[1])
    assert distance == pytest.approx(Geod(ellps="WGS84").inv(*a, *b)[2], rel=1e-5)
    np.testing.assert_allclose(survey.projection.from_plane(survey.points), [a, b])


def test_degrees_and_projection_override_column_names(write_file):
    planar_file, geographic_file = (
        write_file("x,y,v\n7,46,1\n", "a.csv"),
        write_file("lon,lat,v\n7,46,1\n", "b.csv"),
    )
    assert read_survey([planar_file], [], degrees=True).projection == Projection((7, 46))
    assert read_survey([geographic_file], [], degrees=False).points.tolist() == [[7, 46]]
    assert read_survey([geographic_file], [], projection=Projection(None)).points.tolist() == [[7, 46]]
    points = read_survey([planar_file], [], projection=Projection((7, 45))).points
    np.testing.assert_allclose(points, [[0, 111_142]], atol=1)


def test_multiple_value_columns_give_norm_and_single_keeps_sign(write_file):
    file = write_file("x,y,bx,by\n0,0,-3,4\n")
    assert read_survey([file], ["bx", "by"]).values.tolist() == [5]
    assert read_survey([file], ["bx"]).values.tolist() == [-3]


def test_single_candidate_value_column_is_inferred(write_file):
    file = write_file(",id,time,site,robot,x,y,rain\n0,1,0.5,a,1,2,3,4\n")
    assert read_survey([file], []).input_report.columns == ColumnRoles(
        "x", "y", value="rain", robot="robot", time="time"
    )


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,y,rain\n1,2,3", {"value": ["rian"]}, "Did you mean 'rain'.*x, y, rain"),
        ("x,y,a,b\n1,2,3,4", {}, "--value.*a, b"),
        ("x,y,a\n", {}, "no rows below the header"),
        ("x,y\n1,2", {}, "no column of values"),
        ("x,y,a\n1,2,\n3,4,", {}, "no column besides the positions is numeric.*--value.*: a"),
        ("p,q,v\n1,2,3", {}, "--x and --y.*p, q, v"),
        ("x,y,v\n1,2,3", {"x": "y"}, "both x and y"),
        ("x,y,v\n1,2,3", {"value": ["v", "V"]}, "twice"),
        ("lon,lat,v\n1,2,3", {"x": "lat", "y": "lon"}, "Swap"),
        ("lon,lat,v\n7,46,1\n7,461,1\n7,47,1", {}, "line 3.*not a longitude and latitude"),
    ],
)
def test_invalid_or_ambiguous_columns_are_rejected(write_file, text, options, message):
    with pytest.raises(BadInput, match=message):
        read_survey([write_file(text)], **{"value": [], **options})


def test_duplicate_files_and_mixed_coordinates_are_rejected(write_file):
    planar_file, geographic_file = (
        write_file("x,y,v\n7,46,1\n", "a.csv"),
        write_file("lon,lat,v\n7,46,1\n", "b.csv"),
    )
    with pytest.raises(BadInput, match="twice"):
        read_survey([planar_file, planar_file], [])
    with pytest.raises(BadInput, match=r"b\.csv has positions in degrees"):
        read_survey([planar_file, geographic_file], [])


def partition_values(survey, agent_count):
    """Return the values of `survey` that each of `agent_count` agents receives."""
    return [survey.values[rows].tolist() for rows in survey.tracks.partition_rows(agent_count)]


def test_rows_are_partitioned_contiguously(write_file):
    survey = read_survey([write_file("x,y,v\n" + "".join(f"0,0,{k}\n" for k in range(3)))], [])
    assert survey.tracks.robot_count is None
    assert partition_values(survey, 2) == [[0, 1], [2]]
    assert partition_values(survey, 4) == [[0], [1], [2], []]


def test_rows_are_partitioned_by_robot(write_file):
    robot_ids = ["r10", "r2", "r10", "NA", "r10", "r10", "r1"]
    survey = read_survey(
        [
            write_file(
                "Robot ID,x,y,v\n" + "".join(f"{robot_id},0,0,{k}\n" for k, robot_id in enumerate(robot_ids))
            )
        ],
        [],
    )
    assert (survey.tracks.robot_count, survey.input_report.lost_reading_count) == (3, 1)
    assert partition_values(survey, 3) == [[6], [1], [0, 2, 4, 5]]
    assert partition_values(survey, 2) == [[6, 1], [0, 2, 4, 5]]
    assert partition_values(survey, 4) == [[6], [1], [0, 2], [4, 5]]


def test_rows_are_partitioned_by_file(write_file):
    texts = ["x,y,v\n0,0,1\n0,0,2", "V;Y;X\n3;0;0", "x,y,v\n"]
    survey = read_survey([write_file(text, f"{k}.csv") for k, text in enumerate(texts)], ["v"])
    assert partition_values(survey, survey.tracks.robot_count) == [[1, 2], [3], []]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=40), st.integers(1, 12))
def test_partition_covers_each_row_once_in_track_order(write_file, robot_ids, agent_count):
    file = write_file(
        "robot,x,y,v\n" + "".join(f"{robot_id},0,0,{k}\n" for k, robot_id in enumerate(robot_ids))
    )
    partitions = partition_values(read_survey([file], []), agent_count)
    assert len(partitions) == agent_count
    assert [k for partition in partitions for k in partition] == sorted(
        range(len(robot_ids)), key=robot_ids.__getitem__
    )


def test_read_points_returns_unprojected_points_in_file_order(write_file):
    assert read_points(write_file("x,y,Latitude,Longitude\n0,0,46,7\n"), "lon", "lat").tolist() == [[7, 46]]
    assert read_points(write_file("3 4\n1 2\n"), "east", "north").tolist() == [[3, 4], [1, 2]]
    with pytest.raises(BadInput, match="line 3: the position is missing"):
        read_points(write_file("x,y\n1,2\n3,\n5,6\n"))
    with pytest.raises(BadInput, match="in degrees"):
        Projection((7, 46)).to_plane([[637320, 6885305]])


def test_z_and_std_stay_aligned_with_values(write_file):
    first_file = write_file("lon,lat,depth,sigma,v\n7,46,10,0.5,1\n7,47,NA,1,2\n\n8,46,30,2,3\n", "a.csv")
    second_file = write_file("lon,lat,depth,sigma,v\n7,46,5,,4\n8,47,40,3,5\n", "b.csv")
    survey = read_survey([first_file, second_file], [], z="Depth", std="sigma")
    assert survey.input_report.columns == ColumnRoles("lon", "lat", "depth", "v", "sigma")
    assert [part.tolist() for part in (survey.values, survey.z, survey.std)] == [
        [1, 3, 5],
        [10, 30, 40],
        [0.5, 2, 3],
    ]
    assert survey.input_report.lost_reading_count == 2
    assert [survey.format_location(k) for k in range(3)] == [
        f"{first_file}, line 2",
        f"{first_file}, line 5",
        f"{second_file}, line 3",
    ]
    with pytest.raises(BadInput, match=r"line 3, column 's'.*positive"):
        read_survey([write_file("x,y,v,s\n1,2,3,1\n1,3,3,0\n")], [], std="s")


@pytest.mark.parametrize("name_format", ["{}_accuracy", "sigma_{}", "{} error (m)", "{}StdDev", "{}_rate"])
def test_derived_quantity_column_is_not_position(write_file, name_format):
    derived_columns = f"{name_format.format('lon')},{name_format.format('lat')},v"
    with pytest.raises(BadInput, match="found no position columns"):
        read_survey([write_file(f"a,b,{derived_columns}\n10,50,1,2,7\n11,51,3,4,8\n")], ["v"])
    survey = read_survey(
        [write_file(f"buoy_lon,buoy_lat,{derived_columns}\n10,50,1,2,7\n11,51,3,4,8\n")], ["v"]
    )
    assert survey.input_report.columns == ColumnRoles("buoy_lon", "buoy_lat", value="v")


@pytest.mark.parametrize(
    "headers",
    [
        ["x (m),y (km),v"],
        ["x_ft,y_metres,v"],
        ["x,y,v\nm,km,ppm"],
        ["x (m),y (m),v", "x (km),y (km),v"],
        ["x_m,y_m,v", "easting_km,northing_km,v"],
        ["x,y,v\nm,m,ppm", "x,y,v\nkm,km,ppm"],
        ["x,y,v (°C)", "x,y,v (°F)"],
    ],
)
def test_mismatched_units_are_rejected(write_file, headers):
    files = [write_file(f"{header}\n1,2,3\n4,6,5\n", f"{k}.csv") for k, header in enumerate(headers)]
    with pytest.raises(BadInput, match=r"different units|another unit"):
        read_survey(files, ["v"])


def test_unit_spelling_variants_are_equivalent(write_file):
    headers = "x (m),y [metres],v (°C)", "x_m,y_m,v [degC]", "x,y,v"
    files = [write_file(f"{header}\n1,2,3\n", f"{k}.csv") for k, header in enumerate(headers)]
    assert read_survey(files, ["v"]).points.tolist() == [[1, 2]] * 3
    with pytest.raises(BadInput, match=r"different units|another unit"):
        read_points(write_file("x (km),y (km)\n1,2\n"), "x (m)", "y (m)")
