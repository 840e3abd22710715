import io
import zipfile
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.tables import limits
from swarmsbl.scenarios.tables.formats.npz_table import save_columns
from swarmsbl.scenarios.tables.formats.table import read_table
from swarmsbl.scenarios.tables.readers.samples import read_samples
from swarmsbl.scenarios.tables.readers.survey import read_survey

ROWS = [[1.0, 2.0, 0.1 + 0.2], [4.0, -5.0, 1.234], [7.0, 8.0, np.nan]]
DATA_FRAME = pd.DataFrame(ROWS, columns=["x", "y", "v"])
TABLE_REPRESENTATIONS = {
    "frame": DATA_FRAME,
    "nullable frame": DATA_FRAME.convert_dtypes(),
    "named index": DATA_FRAME.set_index(["x", "y"]),
    "default labels": pd.DataFrame(ROWS),
    "mapping": DATA_FRAME.to_dict("list"),
    "records": DATA_FRAME.to_dict("records"),
    "structured": DATA_FRAME.to_records(index=False),
    "array": np.array(ROWS),
    "masked": np.ma.masked_equal(np.nan_to_num(ROWS, nan=5), 5),
    "rows": [*ROWS[:2], (7, 8, None)],
}


@pytest.fixture(scope="module")
def save_table(tmp_path_factory):
    """Return a function that saves a table with `save_columns` and returns the path of the .npz file."""
    path = tmp_path_factory.mktemp("typed") / "data.npz"
    return lambda data: save_columns(path, data) or path


@pytest.mark.parametrize("case", TABLE_REPRESENTATIONS)
def test_table_representations_give_same_readings(save_table, case):
    survey = read_survey([save_table(TABLE_REPRESENTATIONS[case])], [])
    assert np.column_stack([survey.points, survey.values]).tolist() == ROWS[:2]
    assert survey.input_report.lost_reading_count == 1
    assert survey.format_location(1).endswith("data.npz, row 2")


def test_equal_data_give_equal_bytes(save_table):
    assert (
        len(
            {
                save_table(TABLE_REPRESENTATIONS[case]).read_bytes()
                for case in ("frame", "nullable frame", "records")
            }
        )
        == 1
    )
    with zipfile.ZipFile(save_table(DATA_FRAME)) as archive:
        assert {member.date_time[0] for member in archive.infolist()} == {1980}


@given(st.lists(st.floats(-1e100, 1e100), min_size=1, max_size=8))
def test_floats_round_trip_exactly(save_table, values):
    assert read_table(save_table({"v": values})).parse_numeric_columns([0])[:, 0].tolist() == values


def test_text_categories_times_and_long_ids_stay_text(save_table):
    frame = pd.DataFrame(
        {
            "name": ["Åse", None],
            "kind": pd.Categorical(["a", None]),
            "id": [2**60 + 1, 2**60 + 2],
            "when": pd.to_datetime(["2020-01-02", None]),
            "zoned": pd.to_datetime(["2020-01-02", None], utc=True),
        }
    )
    table = read_table(save_table(frame))
    assert [table.get_cells(k) for k in range(3)] == [
        ["Åse", ""],
        ["a", ""],
        [str(2**60 + 1), str(2**60 + 2)],
    ]
    assert [[cell[:10] for cell in table.get_cells(k)] for k in (3, 4)] == [["2020-01-02", ""]] * 2


def test_samples_are_partitioned_by_robot_column(save_table):
    samples = read_samples([save_table({"robot": [2, 1, 2], "a": [1, 5, 2], "b": [0.5, 1, 3]})])
    assert [samples.data[rows].tolist() for rows in samples.tracks.partition_rows(2)] == [
        [[5, 1]],
        [[1, 0.5], [2, 3]],
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (3, "not int"),
        ({}, "no columns"),
        (DATA_FRAME[:0], "no rows"),
        (np.ones(3), r"shape \(3,\)"),
        ([[1, 2, 3], [1, 2]], "Row 2 of the data has 2 cells"),
        ({"x": [1, 2], "y": [1]}, "'y' has 1 rows"),
        ({"x": 1}, "'x' must be a sequence"),
        ({"x": [1, 2j]}, "'x', row 2.*not complex"),
        ({"x": [[1], [2]]}, "row 1.*not list"),
        ({"x": [1], "y": [1], "v": [np.inf]}, "row 1, column 'v': 'inf'"),
        ({"x": [1], "y": [1], "v": ["1,5"]}, "row 1, column 'v': '1,5'"),
    ],
)
def test_invalid_data_are_rejected(save_table, data, message):
    with pytest.raises(BadInput, match=message):
        read_survey([save_table(data)], [])


@pytest.mark.parametrize("limit", ["MAX_ROW_COUNT", "MAX_COLUMN_COUNT", "MAX_CELL_COUNT"])
def test_limits_apply_to_reading_and_writing(save_table, monkeypatch, limit):
    path = save_table(DATA_FRAME)
    monkeypatch.setattr(limits, limit, 2)
    for operation in (lambda: read_table(path), lambda: save_table(DATA_FRAME)):
        with pytest.raises(BadInput, match="the limit is 2"):
            operation()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"Phi": np.eye(2)}, "no table"),
        ({"names": np.uint8([97]), "column1": np.array([{}])}, "neither"),
        ({"names": np.uint8([97, 0, 98]), "column1": np.ones(2), "column2": np.ones(3)}, "do not match"),
        ({"names": np.uint8([97]), "column1": np.zeros(10_000)}, "unpacked"),
    ],
)
def test_invalid_archives_are_rejected(write_file, monkeypatch, arrays, message):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 10_000)
    np.savez_compressed(stream := io.BytesIO(), **arrays)
    with pytest.raises(BadInput, match=message):
        read_table(write_file(stream.getvalue(), "a.npz"))


def test_corrupt_table_is_rejected_or_read_unchanged(save_table, write_file):
    content = save_table(DATA_FRAME[:2]).read_bytes()
    for offset in range(0, len(content), 3):
        with suppress(BadInput):
            table = read_table(write_file(content[:offset] + b"\x07" + content[offset + 1 :], "a.npz"))
            assert (table.names, table.parse_numeric_columns([0, 1, 2]).tolist()) == (
                ["x", "y", "v"],
                ROWS[:2],
            )
