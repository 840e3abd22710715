"""Tests of how imperfect files and common usage errors are handled."""

import gzip
from importlib.metadata import version

import numpy as np
import pytest

import swarmsbl
from swarmsbl.coordinator.results.text import format_summary
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan
from swarmsbl.scenarios.tables.readers.survey import read_survey

pytestmark = pytest.mark.usefixtures("coarse_map_gap")


def write_csv(path, header, rows):
    np.savetxt(path, rows, delimiter=",", header=header, comments="")
    return path


def test_rows_without_gps_fix_are_skipped(tmp_path):
    rows = [[1, 0, 0, 9], [1, 11.27, 48.08, 1], [2, 0, 0, 9], [2, 11.28, 48.09, 2]]
    survey = read_survey([write_csv(tmp_path / "log.csv", "robot,lon,lat,v", rows)], ["v"])
    assert survey.input_report.lost_reading_count == 2
    assert [survey.values[rows].tolist() for rows in survey.tracks.partition_rows(2)] == [[1], [2]]
    assert survey.projection.centre == pytest.approx((11.275, 48.085), abs=1e-4)

    no_fix_file = write_csv(tmp_path / "never.csv", "lon,lat,v", [[0, 0, 9]] * 3)
    assert read_survey([tmp_path / "log.csv", no_fix_file], ["v"]).values.tolist() == [1, 2]


@pytest.mark.parametrize(("header", "start"), [("lon,lat,v", 5), ("x,y,v", 50)])
def test_valid_reading_at_origin_is_kept(tmp_path, header, start):
    rows = [[0, 0, 1], [start, start, 2], [start + 10, start, 3]]
    assert read_survey([write_csv(tmp_path / "log.csv", header, rows)], ["v"]).values.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("outlier_count", "warning"), [(0, ""), (2, "2 reading(s) lie far"), (12, "under 1%")]
)
def test_outlier_positions_cause_warning(tmp_path, outlier_count, warning):
    points = np.random.default_rng(0).uniform(0, 100, (120, 2))
    rows = np.column_stack([points + 5e5, np.sin(points[:, 0] / 30)])
    rows[:outlier_count, :2] = 1  # exactly (0, 0) would be rejected as a missing GPS fix
    source = {"survey": {"files": write_csv(tmp_path / "log.csv", "x,y,v", rows)}}
    result = swarmsbl.run(source, {"swarm.agents": 2}, in_memory=True)
    assert [warning in text for text in result.warnings] == [True] * bool(outlier_count)


@pytest.mark.parametrize("header", ["x,y,v", "lon,lat,v"])
def test_prediction_grid_excludes_outlier_position(cli, tmp_path, header):
    points = np.random.default_rng(0).uniform(0, 0.01, (90, 2))
    rows = np.column_stack([points + 48, np.sin(300 * points[:, 0])])
    rows[0, :2] = 47
    cli("map", write_csv(tmp_path / "log.csv", header, rows), "--in-memory", "--no-report", "--out", "out")
    xy = np.loadtxt(tmp_path / "out/predictions.csv", delimiter=",", skiprows=1)[:, :2]
    assert xy.min(axis=0) == pytest.approx(rows[1:, :2].min(axis=0))
    assert xy.max(axis=0) == pytest.approx(rows[1:, :2].max(axis=0))


@pytest.mark.parametrize("drift", [0, 1])
def test_drifting_columns_cause_autocorrelation_warning(tmp_path, drift):
    rows = np.random.default_rng(0).normal(size=(200, 3)) + drift * np.arange(200)[:, None]
    source = {"samples": {"files": write_csv(tmp_path / "log.csv", "a,b,c", rows)}}
    result = swarmsbl.run(source, {"swarm.agents": 2}, in_memory=True)
    assert any("independent samples" in warning for warning in result.warnings) == bool(drift)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.json", b'[{"x":1,"y":2,"v":3},{"x":2,"y":2,"v":4}]', "is JSON"),
        ("log.csv.gz", gzip.compress(b"x,y,v\n1,2,3\n", mtime=0), "Unpack it"),
    ],
    ids=["json", "gzip"],
)
def test_unsupported_file_type_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(swarmsbl.BadInput, match=message):
        read_survey([tmp_path / name], ["v"])


def test_wrong_kind_of_path_is_rejected_with_hint(tmp_path):
    table = write_csv(tmp_path / "log.csv", "x,y,v", [[1, 2, 3]])
    (tmp_path / "rerun.toml").touch()
    with pytest.raises(swarmsbl.BadInput, match="swarmsbl map"):
        swarmsbl.run(table)
    with pytest.raises(swarmsbl.BadInput, match=r"saved run.*rerun\.toml"):
        swarmsbl.run(tmp_path)
    with pytest.raises(swarmsbl.BadInput, match="is a file, but results need a directory"):
        swarmsbl.run("sinc", out=table)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"radio.crash": [3]}, "[{agent=3, round=2}]"),
        ({"basis.grid": "10x10"}, "[15, 15]"),
        ({"basis.grid": 100, "estimator.method": "r-ard"}, "this model has 10,001"),
    ],
)
def test_invalid_setting_is_explained_during_planning(overrides, message):
    with pytest.raises(swarmsbl.BadInput) as error_info:
        build_plan(load_scenario("sinc", overrides))
    assert message in str(error_info.value)


def test_result_is_mapping_and_summary_counts_used_readings():
    result = swarmsbl.run("sinc", {"radio.crash": [{"agent": 3, "round": 1}]}, in_memory=True)
    assert "90 readings, 81 of them in the estimate" in format_summary(result)
    assert dict(result.check) == result.to_dict()["check"]
    assert "load" in result
    assert "loads" not in result
    assert swarmsbl.__version__ == version("swarmsbl")


def test_tolerance_sweep_shows_sum_error(cli):
    options = ["--protocol", "average", "--agents", 4, "--runs", 1, "--jobs", 1, "--no-report"]
    stdout = cli("sweep", "sinc", "--vary", "consensus.tolerance=1e-8,1e-2", *options).stdout
    headings, tight, loose = (line.split() for line in stdout.splitlines()[:3])
    column_index = headings.index("check.sum_error")
    assert float(tight[column_index]) <= 1e-8 < float(loose[column_index]) <= 1e-2
