import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmsbl.scenarios.files import FileWriteError
from swarmsbl.scenarios.tables.csv_writer import write_csv


def round_trip_csv(path, header, rows):
    """Write `header` and `rows` to `path` with `write_csv`, and return the cells read back."""
    write_csv(path, header, rows)
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.reader(stream))


@given(st.lists(st.floats(allow_nan=False), max_size=5), st.sampled_from([list, np.asarray]))
def test_floats_round_trip_exactly(write_file, values, container_type):
    rows = round_trip_csv(write_file(""), ["v"], container_type(np.reshape(values, (-1, 1))))
    assert [float(cell) for (cell,) in rows[1:]] == values


def test_array_of_several_batches_is_written_completely(write_file):
    array, path = np.random.default_rng(0).normal(size=(25_001, 2)), write_file("")
    write_csv(path, ["a", "b"], array)
    np.testing.assert_array_equal(np.loadtxt(path, delimiter=",", skiprows=1), array)


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1"])
def test_formulas_are_escaped(write_file, text):
    assert round_trip_csv(write_file(""), [text], [[text]]) == [[f"'{text}"]] * 2


def test_non_formula_cells_are_not_escaped(write_file):
    row = [-1.5, "-2", np.int64(-3), None, 'a,"b"', "é\r=1"]
    assert round_trip_csv(write_file(""), "abcdef", [row])[1:] == [["-1.5", "-2", "-3", "", 'a,"b"', "é\n=1"]]


def test_unwritable_path_raises_file_write_error(tmp_path):
    with pytest.raises(FileWriteError, match="could not be written"):
        write_csv(tmp_path, ["a"], [])
