"""Tests of a node's status, report, degrees, prediction points and exit status."""

import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from cli_process import start_command
from pyproj import Geod

import swarmsbl
from swarmsbl.agents.live import service
from swarmsbl.agents.live.identity import SwarmIdentity
from swarmsbl.coordinator.cli.write_throttle import WriteThrottle
from swarmsbl.scenarios.map_extent import MapExtent
from swarmsbl.scenarios.tables.projection import Projection

pytestmark = pytest.mark.usefixtures("short_intervals")

RNG = np.random.default_rng(0)
POINTS = RNG.uniform(0, 12, (200, 2))
VALUES = np.sin(POINTS[:, 0] / 2) + POINTS[:, 1] / 5 + RNG.normal(0, 0.02, 200)
CENTRE = 8.5, 47.4
NODE_ARGUMENTS = ["node", "rover", "--listen", "127.0.0.1:0", "--state", "rover"]


def convert_to_degrees(points):
    """Return the positions that are `points` metres east and north of `CENTRE`, by the geodesic problem."""
    azimuths, distances = np.degrees(np.arctan2(*points.T)), np.hypot(*points.T)
    return np.column_stack(
        Geod(ellps="WGS84").fwd(*np.tile(CENTRE, (len(points), 1)).T, azimuths, distances)[:2]
    )


def test_status_and_report_of_running_and_stopped_node(start_node, wait_until, cli, tmp_path):
    start_time = time.time()
    base = start_node("base", exclude=["noisy"])
    rover, noisy = start_node("rover", base, swarm="lake", quantity="depth"), start_node("noisy", base)
    rover.add(np.vstack([POINTS, (6.5, 6.5)]), np.append(VALUES, 9999))
    noisy.add(POINTS[:9], np.zeros(9))
    wait_until(lambda: base.readings() == {"noisy": 9, "rover": 201})
    base.map()
    rover.add(POINTS[0], VALUES[0])
    wait_until(lambda: base.map().readings == {"rover": 202})
    noisy.close()
    status = wait_until(lambda: not (latest := base.get_status())["peers"][0]["connected"] and latest)
    assert [(peer["name"], peer["connected"]) for peer in status["peers"]] == [
        ("noisy", False),
        ("rover", True),
    ]
    assert all(start_time < peer["last_contact"] <= status["time"] for peer in status["peers"])
    assert 0 <= status["map_age_s"] < status["time"] - start_time
    assert (status["mapped"], status["excluded"], status["quantity"]) == ({"rover": 202}, ["noisy"], "depth")
    assert len(status["outliers"]) + sum(status["spike_counts"].values()) == len(status["warnings"]) == 1
    wait_until(lambda: json.loads((tmp_path / "base/status.json").read_text())["mapped"] == {"rover": 202})
    assert json.loads(cli("status", "base", "--json").stdout).keys() == status.keys()
    assert "is running" in cli("status", "base").stdout
    cli("report", "base")
    page = (tmp_path / "base/report.html").read_text()
    assert "202 of 211 readings" in page
    assert "figures/map.png" in page
    shutil.copytree(tmp_path / "base", tmp_path / "killed", ignore=shutil.ignore_patterns(".*"))
    assert "no longer running" in cli("status", "killed").stdout
    base.close()
    assert not json.loads((tmp_path / "base/status.json").read_text())["running"]
    assert "not a node's state directory" in cli("status", "missing", status=2).stderr


def add_rovers(start_node, wait_until, base, offsets):
    """Connect to `base` one rover per sensor offset in `offsets`, and wait for their readings."""
    for index, offset in enumerate(offsets):
        points = np.random.default_rng(index).uniform(0, 12, (100, 2))
        noise = np.random.default_rng(10 + index).normal(0, 0.02, 100)
        rover = start_node(f"rover-{index}", base, discover=False)
        rover.add(points, np.sin(points[:, 0] / 2) + points[:, 1] / 5 + noise + offset)
    wait_until(lambda: sum(base.readings().values()) == 100 * len(offsets))


@pytest.mark.parametrize("offset", [0, 3])
def test_two_robots_that_disagree_get_a_warning(start_node, wait_until, offset):
    add_rovers(start_node, wait_until, base := start_node("base"), [0, offset])
    assert not base.map().faults
    assert any("no majority" in warning for warning in base.warnings) == bool(offset)


def test_faulty_robot_is_listed_and_warned_about_once(start_node, wait_until):
    add_rovers(start_node, wait_until, base := start_node("base"), [0, 0, 3])
    base.map()
    base.add(POINTS[0], VALUES[0])
    base.map()
    ((robot, fault),) = base.get_status()["faults"].items()
    assert (robot, fault["kind"], fault["offset"]) == ("rover-2", "offset", pytest.approx(3, abs=0.1))
    assert sum("sensor of 'rover-2'" in warning for warning in base.warnings) == 1


def test_node_with_centre_takes_degrees(start_node):
    planar, geographic = start_node("planar"), start_node("geographic", centre=CENTRE)
    planar.add(POINTS, VALUES)
    geographic.add(lon_lat := convert_to_degrees(POINTS), VALUES)
    assert np.allclose(geographic.map().predict(lon_lat), planar.map().predict(POINTS), atol=1e-3)
    assert np.allclose(geographic.map().mean(lon_lat), VALUES, atol=0.2)
    with pytest.raises(swarmsbl.BadInput, match="not a longitude and latitude"):
        geographic.add((500, 500), 1)


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"centre": (8.5, 99)}, "a longitude and a latitude"),
        ({"centre": CENTRE, "frame": "utm"}, "frame cannot be given"),
        ({"swarm": ""}, "swarm must be 1 to"),
        ({"quantity": 5}, "quantity must be 1 to"),
        ({"exclude": [9]}, "name in exclude"),
    ],
)
def test_invalid_options_are_rejected(start_node, options, expected_error):
    with pytest.raises(swarmsbl.BadInput, match=expected_error):
        start_node("rover", **options)


@pytest.mark.parametrize("has_points_file", [False, True])
def test_node_command_maps_the_site_and_exits_with_0(wait_until, tmp_path, has_points_file):
    lon_lat = convert_to_degrees(np.vstack([10 * POINTS, (45_000, 0)]))
    rows = np.column_stack([lon_lat, np.append(VALUES, 1)])
    np.savetxt(tmp_path / "log.csv", rows, "%.8f", ",", header="lon,lat,temp", footer="garbled", comments="")
    np.savetxt(tmp_path / "at.csv", lon_lat[:5], "%.8f", ",", header="lon,lat", comments="")
    options = "--width 10 --centre 8.5,47.4 --follow log.csv --value temp" + " --at at.csv" * has_points_file
    status_path = tmp_path / "rover/status.json"
    with start_command([*NODE_ARGUMENTS, *options.split()], tmp_path) as process:
        try:
            wait_until((tmp_path / "rover/predictions.csv").exists)
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    status = json.loads(status_path.read_text())
    assert (process.returncode, status["quantity"], sum(status["rejected_rows"].values())) == (0, "temp", 1)
    assert not any(path.stat().st_mode & 0o077 for path in status_path.parent.iterdir())
    table = np.loadtxt(tmp_path / "rover/predictions.csv", delimiter=",", skiprows=1)
    if has_points_file:
        assert np.allclose(table[:, :3], rows[:5], rtol=0, atol=[1e-7, 1e-7, 0.2])
    else:
        assert np.allclose(np.ptp(table[:, :2], axis=0), np.ptp(lon_lat[:-1], axis=0), rtol=0.1, atol=0)
        assert (tmp_path / "rover/predictions.csv").stat().st_size < 80_000


def test_grid_of_a_site_with_few_cells_omits_a_stray_position(start_node):
    rover = start_node("rover", width=4)
    rover.add(np.vstack([POINTS, (9000, 0)]), np.append(VALUES, 1))
    assert np.allclose(MapExtent.from_live_map(rover.map(), Projection()).upper, 10, atol=2)


def test_interrupt_during_imports_exits_with_0(tmp_path):
    command = [sys.executable, "-X", "importtime", "-P", "-m", "swarmsbl", *NODE_ARGUMENTS, "--width", "1"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if b"typer" in line)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 0


@pytest.mark.parametrize("is_log_late", [False, True])
def test_log_column_is_the_quantity_without_value_option(start_node, wait_until, tmp_path, is_log_late):
    base, log_path = start_node("base", quantity="depth"), tmp_path / "log.csv"
    log_text = "x,y,ph\n0,0,7.1\n1,0,7.3\n2,1,6.9\n"
    if not is_log_late:
        log_path.write_text(log_text)
    arguments = [*NODE_ARGUMENTS, "--width", "1", "--follow", "log.csv", "--peer", base.address]
    with start_command(arguments, tmp_path) as process:
        try:
            if is_log_late:
                wait_until(lambda: any(peer["connected"] for peer in base.get_status()["peers"]))
                log_path.write_text(log_text)
                assert process.wait(60) == 2
                assert "maps 'depth', but its log's value column is 'ph'" in process.stderr.read()
            else:
                assert "maps 'ph'" in wait_until(lambda: base.warnings)[0]
        finally:
            process.kill()
    assert not base.readings()


def test_quantity_that_is_set_late_reaches_connected_peers(start_node, wait_until):
    rover = start_node("rover", base := start_node("base"))
    wait_until(lambda: any(peer["connected"] for peer in base.get_status()["peers"]))
    rover._service.merge_identity(SwarmIdentity(quantity="ph"))
    rover.add((0, 0), 7)
    wait_until(base.readings)
    assert base.get_status()["quantity"] == "ph"


def test_compaction_interval_doubles_only_while_cells_keep_changing(start_node, monkeypatch):
    (rover := start_node("rover")).close()
    monkeypatch.setattr(service, "COMPACTION_INTERVAL_S", 1000)
    intervals = []
    for change_count in [1] * (service.MAX_BUSY_COMPACTION_COUNT + 1) + [0]:
        rover._service.state.store.change_count += change_count
        rover._service._schedule_compaction()
        intervals.append(round((rover._service._next_compaction_time - time.monotonic()) / 1000))
    assert intervals == [1] * service.MAX_BUSY_COMPACTION_COUNT + [2, 1]


@pytest.mark.parametrize("flush_period_s", [0.1, 2, 13])
def test_prediction_writes_are_bounded_however_the_logger_buffers(flush_period_s):
    throttle, size_bytes, write_times, change_time = WriteThrottle(), 60_000, [], 0.0
    for now in np.arange(0, 660, 0.1):
        if now < 600 and now >= change_time + flush_period_s:
            change_time = now
        if change_time > max(write_times, default=0) and throttle.allows_write(now, change_time):
            throttle.record_write(now, size_bytes)
            write_times.append(now)
    assert size_bytes * len(write_times) / 600 < 3500
    assert np.diff(write_times).max() < 30
    assert write_times[-1] >= change_time
