"""Tests that a log of any format serves wherever a table does."""

import hashlib
import json
import re
import sys

import numpy as np
import pytest

import swarmsbl
from swarmsbl.scenarios.checksums import compute_file_checksum
from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.tables.formats.table import read_table
from swarmsbl.scenarios.tables.options import TimeOptions
from swarmsbl.scenarios.tables.readers.survey import read_survey

STORAGES = ["mcap", "sqlite3", "ros1", "ulog", "ulog_e7", "NETCDF4", "NETCDF3_CLASSIC"]
POINTS = [[8.5005, 47.4005], [8.501, 47.4015], [8.5018, 47.401]]
SMALL_MODEL = {"basis.grid": 4, "basis.width": 60}


def map_logs(logs, **survey):
    files = [log.path for log in logs]
    return swarmsbl.map_survey(files, logs[0].value, overrides=SMALL_MODEL, in_memory=True, **survey)


@pytest.mark.parametrize("storage", [*STORAGES, "sqlite3_MESSAGE", "mcap_FILE"])
def test_logs_give_same_map_as_csv(write_survey, storage):
    expected, actual = (
        map_logs([write_survey(kind, robot) for robot in (0, 1)]) for kind in ("csv", storage)
    )
    assert (actual.input.rows_read, actual.input.rows_used, actual.input.notes) == (120, 120, [])
    assert len(actual.agents) == 2
    np.testing.assert_allclose(actual.predict(POINTS), expected.predict(POINTS), rtol=1e-5)


@pytest.mark.parametrize("storage", STORAGES)
def test_times_are_unix_seconds(write_survey, storage):
    log = write_survey(storage)
    survey = read_survey([log.path], [log.value])
    assert survey.input_report.time_format.format_time(survey.times[0]) == "2024-05-17 14:30:00.250 UTC"
    np.testing.assert_allclose(np.diff(survey.times), 1, atol=1e-5)
    assert read_survey([log.path], [log.value], time_options=TimeOptions("none")).times is None
    with pytest.raises(BadInput, match="Omit --time-unit ms"):
        read_survey([log.path], [log.value], time_options=TimeOptions(unit="ms"))
    with pytest.raises(BadInput, match=r"--time must be none or .*, not 'clock'"):
        read_survey([log.path], [log.value], time_options=TimeOptions("clock"))


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_storage_file_is_read_alone_or_without_metadata(write_survey, storage):
    log = write_survey(storage)
    expected = read_survey([log.path], [log.value]).points
    (log.path / "metadata.yaml").unlink()
    survey = read_survey([log.path], [log.value])
    assert "no metadata.yaml" in survey.input_report.notes[0]
    assert np.array_equal(survey.points, expected)
    assert np.array_equal(read_survey(list(log.path.iterdir()), [log.value]).points, expected)


@pytest.mark.parametrize("storage", ["mcap", "ulog", "NETCDF4"])
def test_log_as_test_file_scores_as_csv(write_survey, storage):
    expected, actual = (
        map_logs([write_survey(kind)], test=write_survey(kind, 1).path) for kind in ("csv", storage)
    )
    assert actual.estimate.rmse == pytest.approx(expected.estimate.rmse, rel=1e-5)


def test_replay_of_bags_matches_replay_of_csv(write_survey):
    results = []
    for storage in ("csv", "mcap"):
        logs = [write_survey(storage, robot) for robot in (0, 1)]
        survey = {"files": [log.path for log in logs], "value": logs[0].value}
        scenario = {"survey": survey, "replay": {"steps": 3, "snapshots": 1}, "basis": {"width": 40}}
        results.append(swarmsbl.run(scenario, in_memory=True))
    np.testing.assert_allclose(results[1].predict(POINTS), results[0].predict(POINTS), rtol=1e-3)


def test_map_command_reads_bag_and_rerun_detects_edit(cli, write_survey):
    log = write_survey("mcap")
    options = (
        "--position-topic /robot0/fix --agents 2 --in-memory --no-report --set basis.grid=4 --json --out out"
    )
    result = json.loads(cli("map", log.path, "--value", log.value, *options.split()).stdout)
    listing = "".join(
        f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n"
        for file in sorted(log.path.iterdir())
    )
    assert result["input"]["checksums"] == {"mcap0": hashlib.sha256(listing.encode()).hexdigest()}
    (log.path / "notes.txt").write_text("calm water")
    assert compute_file_checksum(str(log.path)) == result["input"]["checksums"]["mcap0"]
    with (log.path / "metadata.yaml").open("a") as stream:
        stream.write("# edited\n")
    rerun = cli("run", "out/rerun.toml", "--in-memory", "--json")
    assert "mcap0 has been edited" in rerun.stderr
    assert json.loads(rerun.stdout)["input"]["columns"] == result["input"]["columns"]


@pytest.mark.parametrize(
    ("storage", "package", "hint"),
    [
        ("mcap", "rosbags", "swarmsbl[ros]: pip install rosbags."),
        ("ulog", "pyulog", "swarmsbl[px4]: pip install pyulog."),
        ("NETCDF4", "netCDF4", "swarmsbl[netcdf]: pip install netCDF4 xarray."),
    ],
)
def test_missing_extra_names_install_command(write_survey, monkeypatch, storage, package, hint):
    log = write_survey(storage)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(BadInput, match=re.escape(hint)):
        read_survey([log.path], [log.value])


@pytest.mark.parametrize("storage", STORAGES)
def test_truncated_log_is_rejected_or_reported(write_survey, capsys, storage):
    log = write_survey(storage)
    file = max(log.path.iterdir(), key=lambda path: path.suffix != ".yaml") if log.path.is_dir() else log.path
    data = file.read_bytes()
    for size in (0, 5, len(data) // 10, len(data) // 2 + 1, len(data) - 3):
        file.write_bytes(data[:size])
        try:
            report = read_survey([log.path], [log.value]).input_report
        except BadInput as error:
            assert str(error).startswith(str(log.path))
        else:
            assert "truncated" in report.notes[0]
    assert capsys.readouterr().out == ""


def test_log_is_rejected_where_only_table_serves(write_survey):
    with pytest.raises(BadInput, match="a ROS bag can only be a survey"):
        read_table(write_survey("mcap").path)


def test_csv_test_file_needs_column_names_of_log(write_survey):
    log, table = write_survey("mcap"), write_survey("csv", 1).path
    with pytest.raises(BadInput, match=r"Rename .* to the survey's: longitude, latitude, sonar\.depth\.$"):
        map_logs([log], test=table)
    table.write_text(table.read_text().replace("lon,lat,depth", "longitude,latitude,sonar.depth"))
    expected = map_logs([log], test=write_survey("mcap", 1).path)
    assert map_logs([log], test=table).estimate.rmse == pytest.approx(expected.estimate.rmse, rel=1e-5)


def test_broken_extra_reports_import_error(write_survey, monkeypatch):
    log = write_survey("mcap")
    monkeypatch.setitem(sys.modules, "rosbags.rosbag2", None)
    with pytest.raises(BadInput, match=r"rosbags, which is installed but fails: .*rosbags\.rosbag2"):
        read_survey([log.path], [log.value])


def test_node_refuses_to_follow_log(write_survey, cli):
    options = "--listen=127.0.0.1:0", "--width=10", "--state=state"
    process = cli("node", "rover", *options, f"--follow={write_survey('ulog').path}", status=2)
    assert "--follow reads a text table, not a PX4 log" in process.stderr
