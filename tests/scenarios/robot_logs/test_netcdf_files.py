"""Tests of the layouts, packing and times of CF NetCDF files."""

import netCDF4
import numpy as np
import pytest
import xarray
from log_writers import write_netcdf

from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.tables.options import TimeOptions
from swarmsbl.scenarios.tables.readers.survey import read_survey

SECONDS = {"units": "seconds since 2024-05-17"}
MIDNIGHT_S = 1_715_904_000
# Two trajectories, of three and two readings.
ROBOTS, X, Y, VALUES, TIMES = np.array(
    [[0, 0, 0, 1, 1], [1, 2, 3, 4, 5], [5, 3, 4, 1, 2], [7.5, 8.25, 6, 9, 4.5], [0, 10, 20, 5, 15]]
)
COLUMNS = {"x": (X, {}), "y": (Y, {}), "level": (VALUES, {}), "time": (TIMES, SECONDS)}
FLAT_VARIABLES = {name: ("obs", *entry) for name, entry in COLUMNS.items()}
LABELS = {"name": ("glider", ["ada", "bob"], {"cf_role": "trajectory_id"})}
CHARACTER_LABELS = {"name": ("glider size", np.array([list("ada"), list("bob")], "S1"), LABELS["name"][2])}
ORDER = [3, 0, 1, 4, 2]
LAYOUTS = {
    "contiguous": FLAT_VARIABLES | LABELS | {"count": ("glider", [3, 2], {"sample_dimension": "obs"})},
    "indexed": {name: ("obs", values[ORDER], attributes) for name, (values, attributes) in COLUMNS.items()}
    | CHARACTER_LABELS
    | {"index": ("obs", ROBOTS[ORDER].astype(int), {"instance_dimension": "glider"})},
    "padded": {
        name: ("trajectory obs", np.append(values, -9).reshape(2, 3), attributes | {"_FillValue": -9})
        for name, (values, attributes) in COLUMNS.items()
    },
}


def read_variables(tmp_path, variables, value=(), **options):
    return read_survey([write_netcdf(tmp_path / "survey.nc", variables)], value, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_trajectories_become_robots(tmp_path, layout):
    survey = read_variables(tmp_path, LAYOUTS[layout])
    assert list(map(len, survey.tracks.row_indices)) == [3, 2]
    rows = np.column_stack([survey.points, survey.values, survey.times - MIDNIGHT_S])
    assert np.array_equal(rows[np.concatenate(survey.tracks.row_indices)].T, [X, Y, VALUES, TIMES])
    assert (survey.input_report.rows_read, len(survey.input_report.notes)) == (5, layout == "padded")
    roles = survey.input_report.columns
    assert (
        read_variables(
            tmp_path, LAYOUTS[layout], ["level"], x=roles.x, y=roles.y, robot=roles.robot
        ).tracks.robot_count
        == 2
    )


def test_stations_from_xarray_match_its_data_frame(tmp_path):
    coordinates = {
        "time": np.array(["1965-03-01", "1965-03-02T12:00"], "M8[ns]"),
        "x": ("station", X),
        "y": ("station", Y),
    }
    dataset = xarray.Dataset(
        {"level": (("time", "station"), [VALUES, np.where(X == 2, np.nan, -VALUES)])}, coordinates
    )
    encoding = {"level": {"dtype": "i2", "scale_factor": 0.25, "add_offset": 3, "_FillValue": -1}}
    dataset.to_netcdf(tmp_path / "stations.nc", encoding=encoding)
    survey, frame = read_survey([tmp_path / "stations.nc"], []), dataset.to_dataframe().reset_index().dropna()
    assert np.array_equal(np.column_stack([survey.points, survey.values]), frame[["x", "y", "level"]])
    assert np.array_equal(survey.times, frame["time"].to_numpy("M8[s]").astype(int))
    assert survey.input_report.time_format.format_time(survey.times[-1]) == "1965-03-02 12:00:00 UTC"
    assert (survey.tracks.robot_count, survey.input_report.set_aside[0].lines) == (5, [7])


def test_invalid_values_and_times_are_counted(tmp_path):
    variables = FLAT_VARIABLES | {
        "level": ("obs", VALUES, {"valid_max": 8.5, "missing_value": 6.0, "units": "m"}),
        "time": ("obs", [0, 1, 2, 3, -(2**63)], {"units": "nanoseconds since 2024-05-17"}),
    }
    survey = read_variables(tmp_path, variables)
    assert (survey.values.tolist(), survey.value_headers) == ([7.5, 8.25], ["level (m)"])
    assert survey.input_report.set_aside[0].lines == [3, 4, 5]
    assert len(read_variables(tmp_path, variables, time_options=TimeOptions("none")).values) == 3


def test_positions_with_their_own_times_are_interpolated_per_trajectory(tmp_path):
    variables = {
        "x": ("trajectory fix", [[0, 10, 20.0], [100, 90, 80]], {}),
        "y": ("trajectory fix", [[1, 2, 3.0], [5, 5, 5]], {}),
        "fix_time": ("fix", [0, 10, 20], SECONDS),
        "level": ("trajectory obs", [[7, 8.5, 6], [9, 4, 5]], {}),
        "time": ("trajectory obs", [[5, 15, 25], [1, 2, 19]], SECONDS),
    }
    survey = read_variables(tmp_path, variables)
    assert survey.points.tolist() == [[5, 1.5], [15, 2.5], [99, 5], [98, 5], [81, 5]]
    assert survey.input_report.set_aside[0].lines == [3]


def test_declared_coordinates_are_preferred_and_depth_is_reported(tmp_path):
    variables = {
        f"{name}_{source}": ("obs", offset + values / 100, {"standard_name": name})
        for source, offset in (("gps", 8), ("model", 9))
        for name, values in (("longitude", X), ("latitude", Y))
    }
    variables |= {"level": ("obs", VALUES, {}), "deep": ("obs", TIMES, {"positive": "down"})}
    with pytest.raises(BadInput, match="longitude_gps, longitude_model could each be a coordinate of level"):
        read_variables(tmp_path, variables, ["level"])
    variables["level"][2]["coordinates"] = "longitude_model latitude_model"
    survey = read_variables(tmp_path, variables, ["level"])
    assert survey.projection.centre == pytest.approx((9.03, 9.03), abs=1e-4)
    assert "add --z deep" in survey.input_report.notes[0]
    assert np.array_equal(read_variables(tmp_path, variables, ["level"], z="deep").z, TIMES)


def test_other_calendar_keeps_durations(tmp_path):
    time = ("obs", TIMES, {"units": "days since 2000-02-30", "calendar": "360_day"})
    survey = read_variables(tmp_path, FLAT_VARIABLES | {"time": time})
    assert np.array_equal(survey.times - survey.times[0], 86_400 * TIMES)
    assert "'360_day'" in survey.input_report.notes[0]


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ({"salt": ("obs", X, {})}, {}, r"--value\. The candidates are: level, salt\."),
        ({}, {"value": ["salt"]}, r"'salt' is not a numeric field\. The candidates are: level\."),
        (
            {"x": ("obs", X, {"units": "degrees", "axis": "X"})},
            {"value": ["level"]},
            "found no longitude and latitude",
        ),
        ({"band": ("band", [1, 2], {})}, {"std": "band"}, r"band has the dimensions \(band\), but level has"),
        ({"count": ("glider", [3, 9], {"sample_dimension": "obs"})}, {}, "count does not fit"),
        ({"time": ("obs", TIMES, {"units": "days since launch"})}, {}, "invalid origin 'launch'"),
    ],
)
def test_invalid_file_names_cause(tmp_path, variables, options, message):
    with pytest.raises(BadInput, match=message):
        read_variables(tmp_path, FLAT_VARIABLES | variables, **options)


def test_oversized_variable_is_rejected_before_reading(tmp_path):
    with netCDF4.Dataset(tmp_path / "sparse.nc", "w") as dataset:
        dataset.createDimension("obs", 10**11)
        dataset.createVariable("level", "f8", ["obs"], chunksizes=[10**6])
    with pytest.raises(BadInput, match="100,000,000,000 elements in one variable"):
        read_survey([tmp_path / "sparse.nc"], [])
