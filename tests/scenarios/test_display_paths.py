"""Tests that messages about a Python object name its file without the temporary directory."""

from pathlib import Path

import numpy as np
import pytest

from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.object_store import ObjectStore
from swarmsbl.scenarios.plan import build_plan

TABLE = {"x": [0, 1, 2, 3, 4, 5], "y": [4, 1, 3, 0, 5, 2], "v": [1.5, 2.5, None, 0.3, 7.1, 4.2]}


def build_plan_of_objects(tables, directory=None):
    object_store = ObjectStore(directory)
    return build_plan(load_scenario(object_store.convert_tables(tables)))


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        ({"survey.files": TABLE, "survey.value": "w"}, "survey-1.npz: there is no column 'w'"),
        ({"survey.files": TABLE | {"v": [*"12345", "six"]}, "survey.value": "v"}, "survey-1.npz, row 6,"),
        ({"survey.files": TABLE, "survey.sheet": "a"}, "survey-1.npz: --sheet is given"),
        ({"samples.files": {"a": [1, 2, 4]}}, "samples-1.npz: a network needs"),
        ({"matrices.files": [(np.eye(3), np.ones(2))]}, "matrices-1.npz: y has shape"),
    ],
)
def test_errors_omit_the_temporary_directory(tables, expected):
    with pytest.raises(BadInput, match=f"^{expected}"):
        build_plan_of_objects(tables)


def test_rejected_rows_omit_only_a_temporary_directory(tmp_path):
    for directory, expected in ((None, "."), (tmp_path, str(tmp_path))):
        (entry,) = build_plan_of_objects({"survey.files": TABLE}, directory).world.input_report.set_aside
        assert (str(Path(entry.file).parent), entry.lines) == (expected, [3])
