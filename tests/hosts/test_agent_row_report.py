"""Tests that an agent reports row counts for its local file, but never the cell values."""

import json

import numpy as np
from log_writers import write_bag


def run_one_agent(start_cli, port, file):
    """Run one agent on `file`, and return the coordinator's (stdout, stderr) and the agent's stderr."""
    address = f"127.0.0.1:{port}"
    options = ["--agents", 1, "--set", "survey.missing=4321", "--no-report"]
    coordinator = start_cli(
        "coordinator", "survey.toml", *options, "--out", "out", "--json", "--listen", address
    )
    agent = start_cli("agent", "--data", file, "--coordinator", address)
    return coordinator.communicate(), agent.communicate()[1]


def test_coordinator_receives_row_counts_and_line_numbers(start_cli, port, survey_files):
    survey_files[0].write_text(survey_files[0].read_text() + "1,1,4321\n")
    (stdout, _), agent_stderr = run_one_agent(start_cli, port, survey_files[0])
    row_report = json.loads(stdout)["input"]
    assert (row_report["rows_read"], row_report["rows_used"], row_report["columns"]["value"]) == (
        41,
        40,
        "depth",
    )
    assert row_report["set_aside"] == [
        {"file": "agent 0's robot0.csv", "reason": "a no-data code", "rows": 1, "lines": [42], "detail": ""}
    ]
    assert "4321 in depth" in agent_stderr


def test_invalid_cell_is_printed_only_by_its_agent(start_cli, port, survey_files):
    survey_files[0].write_text(survey_files[0].read_text() + "1,1,private\n")
    (stdout, stderr), agent_stderr = run_one_agent(start_cli, port, survey_files[0])
    assert "line 42" in stderr
    assert "private" not in stdout + stderr
    assert "'private'" in agent_stderr


def test_coordinator_receives_line_of_outlier_without_its_value(start_cli, port, survey_files):
    survey_files[0].write_text(survey_files[0].read_text() + "2,2,87654.5\n")
    (stdout, stderr), _ = run_one_agent(start_cli, port, survey_files[0])
    outliers = [outlier for outlier in json.loads(stdout)["outliers"] if not outlier["is_cell_mate"]]
    assert [(outlier["file"], outlier["line"], outlier["value"]) for outlier in outliers] == [
        ("robot0.csv", 42, None)
    ]
    assert "agent 0's robot0.csv, line 42" in stderr


def test_agent_reads_its_bag_directory(start_cli, port, survey_files, tmp_path):
    x, y, depths = np.loadtxt(survey_files[0], delimiter=",", skiprows=1).T
    times = 1.7e9 + np.arange(len(x))
    topics = {
        "/pose": ("geometry_msgs/msg/Pose", times[3:], {"position.x": x[3:], "position.y": y[3:]}),
        "/depth": ("std_msgs/msg/Float64", times, {"data": depths}),
    }
    (stdout, _), _ = run_one_agent(start_cli, port, write_bag(tmp_path / "bag", topics))
    row_report = json.loads(stdout)["input"]
    assert (row_report["rows_read"], row_report["rows_used"]) == (40, 37)
    assert row_report["set_aside"][0]["reason"] == "no position fix near its time"
