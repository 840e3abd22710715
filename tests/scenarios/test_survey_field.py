import numpy as np
import pytest

import swarmsbl
from swarmsbl.scenarios.config.schema import FieldSettings
from swarmsbl.scenarios.survey_field import load_survey_field
from swarmsbl.scenarios.worlds.field import load_known_field


def write_survey(directory, points, values):
    """Write `points` and `values` to floor.csv in `directory`, and return its path."""
    file = directory / "floor.csv"
    np.savetxt(file, np.column_stack([points, values]), delimiter=",", header="x,y,b", comments="")
    return str(file)


def test_field_interpolates_survey_across_gaps(tmp_path):
    rng = np.random.default_rng(0)
    points = rng.uniform([2, -1], [10, 3], (20_000, 2))
    points = points[np.hypot(*(points - [6, 1]).T) > 1]
    field = load_known_field(FieldSettings(file=(write_survey(tmp_path, points, 40 + points @ [1, -2]),)))
    np.testing.assert_allclose(field.region, [[2, 10], [-1, 3]], atol=0.01)
    query_points = np.vstack([field.scale_to_region(rng.random((200, 2))), [6, 1]])
    np.testing.assert_allclose(field.at(query_points), 40 + query_points @ [1, -2], atol=0.15)


def test_swarm_maps_survey_field(tmp_path):
    points = np.random.default_rng(0).uniform(0, 5, (3000, 2))
    field = {"file": write_survey(tmp_path, points, np.sin(points[:, 0])), "value": "b", "snr_db": 30}
    result = swarmsbl.run({"field": field, "basis": {"grid": 7, "width": 1.0}}, in_memory=True)
    assert "floor.csv" in result.data
    assert result.estimate.nmse < 0.15


@pytest.mark.parametrize(
    ("y", "b", "message"), [([1, 1, 1], [1, 2, 3], "no area"), ([1, 3, 2], [0] * 3, "is 0")]
)
def test_degenerate_survey_is_rejected(tmp_path, y, b, message):
    with pytest.raises(swarmsbl.BadInput, match=message):
        swarmsbl.run("sinc", {"field.file": write_survey(tmp_path, np.column_stack([[1, 2, 3], y]), b)})


def test_result_reports_rejected_rows(tmp_path):
    points = np.random.default_rng(0).uniform(0, 5, (200, 2))
    values = np.r_[-9999, np.nan, np.sin(points[2:, 0])]
    field = {"file": write_survey(tmp_path, points, values)}
    result = swarmsbl.run({"field": field, "basis": {"grid": 4, "width": 2.0}}, in_memory=True)
    assert (result.input.rows_read, result.input.rows_used) == (200, 198)
    assert [entry.lines for entry in result.input.set_aside] == [[2], [3]]


@pytest.mark.parametrize("line_ending", ["\n", ",\n"])
def test_headerless_matrix_is_read_as_raster(tmp_path, line_ending):
    y, x = np.mgrid[:5, :7]
    heights = 3.5 + x + 10 * y
    heights[1, 2], heights[3, 4] = np.nan, -9999
    np.savetxt(file := tmp_path / "heights.csv", heights, "%g", ",", line_ending)
    field, input_report = load_survey_field(FieldSettings(file=(str(file),)))
    assert field.region == ((0, 6), (0, 4))
    np.testing.assert_allclose(field.at(np.array([[2, 1], [4, 3], [5.5, 0.5]])), [15.5, 37.5, 14])
    assert "5 rows and 7 columns" in input_report.notes[0]
    assert "-9999 were taken as gaps: 2" in input_report.notes[1]


@pytest.mark.parametrize(
    ("row_format", "column_settings"),
    [("%g,%g,%g,", {}), ("%g,%g,%g,1", {"x": "column1", "y": "column2", "value": ("column3",)})],
)
def test_headerless_readings_are_not_read_as_raster(tmp_path, row_format, column_settings):
    np.savetxt(file := tmp_path / "floor.csv", [[10, 20, 1], [30, 25, 2], [15, 40, 4]], row_format)
    settings = FieldSettings(file=(str(file),), **column_settings)
    assert load_known_field(settings).region == ((10, 30), (20, 40))
