import numpy as np
import pytest

from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.tables.readers.groups import group_by_prefix
from swarmsbl.scenarios.tables.readers.samples import read_samples, read_stations

HOURLY_SAMPLES_CSV = (
    "time,a_temp,b_temp,a_wind,b_wind,note\n100,1,2,3,4,ok\n101,5,NA,7,8,ok\n102,9,10,11,12,ok\n"
)


def test_columns_are_reordered_by_node(write_file):
    samples = read_samples([write_file(HOURLY_SAMPLES_CSV)])
    assert samples.columns == ["a_temp", "a_wind", "b_temp", "b_wind"]
    assert (samples.nodes, samples.block_sizes, samples.unused_columns) == (
        ["a", "b"],
        [2, 2],
        ["time", "note"],
    )
    assert (samples.input_report.lost_reading_count, samples.tracks.robot_count) == (0, None)
    np.testing.assert_equal(
        [samples.data[rows] for rows in samples.tracks.partition_rows(2)],
        [[[1, 3, 2, 4], [5, 7, np.nan, 8]], [[9, 11, 10, 12]]],
    )


def test_sentinel_becomes_nan_and_only_all_nan_rows_are_rejected(write_file):
    rows = "".join(f"{k % 7}.5,{k % 5}.5\n" for k in range(40))
    samples = read_samples([write_file(f"a,b\n-9999,1.5\nNA,NA\n-9999,\n{rows}")])
    np.testing.assert_equal(samples.data[:2], [[np.nan, 1.5], [0.5, 0.5]])
    rejected_lines = {entry.reason: entry.lines for entry in samples.input_report.set_aside}
    assert rejected_lines == {"a missing cell": [3], "a no-data code": [4]}
    assert "a gap in 1 cell: -9999 in a" in samples.input_report.notes[0]


@pytest.mark.parametrize(
    ("columns", "sizes"),
    [
        ("roi1 roi2", {"roi1": 1, "roi2": 1}),
        ("sensor_1 sensor_2", {"sensor_1": 1, "sensor_2": 1}),
        ("st_1_t st_1_h st_2_t st_2_h", {"st_1": 2, "st_2": 2}),
        ("a_wind_speed a_temp b_wind_speed b_temp", {"a": 2, "b": 2}),
        ("a_acc_x a_acc_y a_mag_x a_mag_y b_acc_x b_acc_y b_mag_x b_mag_y", {"a": 4, "b": 4}),
        ("le_mans_t le_mans_h le_havre_t le_havre_h nice_t nice_h", {"le_mans": 2, "le_havre": 2, "nice": 2}),
        ("a.v(m/s) a.t b.v(m/s) b.t lone_one", {"a": 2, "b": 2, "lone_one": 1}),
    ],
)
def test_group_by_prefix_infers_nodes(columns, sizes):
    assert {
        node: len(node_columns) for node, node_columns in group_by_prefix(columns.split()).items()
    } == sizes


@pytest.mark.parametrize(
    "groups",
    [
        "column,network,z\na_temp,None,1\nb_temp,None,2\na_wind,2,3\nb_wind,,4\n",
        'a_temp None\nb_temp None\na_wind 2\nb_wind ""\n',
        "Node;Column\nNone;A_TEMP\nNone;B_TEMP\n2;A_WIND\n;B_WIND\n",
    ],
)
def test_groups_file_assigns_columns_to_nodes(write_file, groups):
    samples = read_samples([write_file(HOURLY_SAMPLES_CSV)], groups_file=write_file(groups, "groups.csv"))
    assert (samples.nodes, samples.block_sizes) == (["None", "2"], [2, 1])
    assert samples.data[0].tolist() == [1, 2, 3]


def test_block_size_groups_headerless_columns(write_file):
    samples = read_samples([write_file("1.5 2 3 4\n5 6 7 8\n")], block_size=2)
    assert (samples.block_sizes, samples.data.shape) == ([2, 2], (2, 4))


@pytest.mark.parametrize("header", ["Zeit,a,b", ",0,1", "date,101,102"])
def test_time_column_is_excluded_regardless_of_name(write_file, header):
    samples = read_samples(
        [write_file(header + "\n" + "".join(f"{k},{k % 3}.5,{k % 5}.5\n" for k in range(12)))]
    )
    assert samples.columns == header.split(",")[1:]
    assert len(samples.data) == 12


def test_column_with_leading_missing_values_is_retained(write_file):
    samples = read_samples([write_file("a,b,c\n" + "1,2,NA\n" * 500 + "1,2,3\n")])
    assert (samples.data.shape, samples.data[-1].tolist(), samples.input_report.lost_reading_count) == (
        (501, 3),
        [1, 2, 3],
        0,
    )


def test_files_may_order_their_columns_differently(write_file):
    first_file = write_file("a,b\n1,2\n", "1.csv")
    samples = read_samples([first_file, write_file("B,A\n4,3\n6,5\n", "2.csv")])
    assert [samples.data[rows].tolist() for rows in samples.tracks.row_indices] == [
        [[1, 2]],
        [[3, 4], [5, 6]],
    ]
    with pytest.raises(BadInput, match="'c' is not in"):
        read_samples([first_file, write_file("a,b,c\n1,2,3\n", "2.csv")])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (HOURLY_SAMPLES_CSV, {"block_size": 3}, "blocks of 3"),
        (HOURLY_SAMPLES_CSV, {"block_size": 0}, "blocks of 0"),
        (HOURLY_SAMPLES_CSV, {"block_size": 4}, "two nodes"),
        ("a,b,a\n1,2,3\n", {}, "two columns are named 'a'"),
        ("a,b,c\n1,2,(3)\n1,2,(4)\n", {}, "line 2, column 'c'"),
    ],
)
def test_invalid_samples_are_rejected(write_file, text, options, message):
    with pytest.raises(BadInput, match=message):
        read_samples([write_file(text)], **options)


def test_error_names_column_missing_from_groups_file(write_file):
    with pytest.raises(BadInput, match="'b_temp' is not listed"):
        read_samples(
            [write_file(HOURLY_SAMPLES_CSV)], groups_file=write_file("a_temp,1\nb_tmp,2\n", "groups.csv")
        )


def test_station_positions_are_in_node_order(write_file):
    file = write_file("name,station,x,y\nP,007,1,2\nQ,8,3,4\nR,9,,\nS,8,5,6\n")
    assert read_stations(file, ["8", "007"]).positions.tolist() == [[4, 5], [1, 2]]
    with pytest.raises(BadInput, match="no position for 1 of the nodes: 9"):
        read_stations(file, ["8", "9"])
    assert read_stations(write_file("1 21.5 23\n2 24.5 20\n"), ["2"]).positions.tolist() == [[24.5, 20]]
    positions = read_stations(write_file("id,lat,lon\na,0,0\nb,0,1\n"), ["a", "b"]).positions
    np.testing.assert_allclose(positions[1] - positions[0], [111_319.5, 0], atol=1)


@pytest.mark.parametrize(
    ("text", "nodes", "names"),
    [
        ("id,kind,Station name,x,y\na,mast,Brest,1,2\nb,buoy,,3,4\n", "ab", ["Brest", "b"]),
        ("id,kind,town,x,y\n1,mast,Brest,1,2\n2,mast,Vannes,3,4\n", "12", ["Brest", "Vannes"]),
        ("id,kind,x,y\na,mast,1,2\nb,buoy,3,4\n", "ab", None),
        ("id,since,height,x,y\n1,2020-01-02,5,1,2\n2,2021-03-04,7,3,4\n", "12", None),
        ("name,x,y\nA,1,2\nB,3,4\n", "ab", None),
    ],
)
def test_station_names_are_inferred(write_file, text, nodes, names):
    assert read_stations(write_file(text), list(nodes)).names == names
