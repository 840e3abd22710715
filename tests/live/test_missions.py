"""Tests of the `patrol` and replay missions."""

from datetime import datetime, timedelta

import numpy as np
import pytest

import swarmsbl
from swarmsbl.agents.missions.live import LiveRobot
from swarmsbl.coordinator.results.text import format_summary
from swarmsbl.protocols.core.counters import TrafficCounters
from swarmsbl.protocols.core.requests import Work
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan

pytestmark = pytest.mark.usefixtures("coarse_map_gap")

SMALL_SETTINGS = {
    "swarm.agents": 4,
    "patrol.steps": 30,
    "patrol.reach": 2,
    "patrol.range": 9,
    "basis.width": 2,
    "patrol.snapshots": 2,
}
ONE_SNAPSHOT = {"patrol.snapshots": 1}
"""For tests of the final map. Each snapshot costs one fit per robot."""


def run_patrol(overrides=None, **options):
    """Run a small `patrol` with `overrides`, by default in memory, and return its result."""
    return swarmsbl.run("patrol", SMALL_SETTINGS | (overrides or {}), **{"in_memory": True} | options)


@pytest.fixture(scope="module")
def default_result(tmp_path_factory):
    return run_patrol(out=tmp_path_factory.mktemp("patrol"))


def test_intermittent_links_give_rmse_closer_to_connected_than_isolated(default_result):
    connected, isolated = run_patrol({"patrol.range": "inf"}), run_patrol({"patrol.range": 0})
    connected_rmse, default_rmse, isolated_rmse = (
        run.estimate.details["halfway_rmse"] for run in (connected, default_result, isolated)
    )
    assert abs(default_rmse - connected_rmse) < abs(default_rmse - isolated_rmse)
    assert connected.timeline[0].readings == [60] * 4
    assert connected.timeline[0].stale_s == [0] * 4
    assert isolated.timeline[0].readings == [15] * 4
    assert isolated.timeline[0].stale_s == [15 * 60] * 4
    assert isolated.timeline[0].group == [0, 1, 2, 3]
    assert len(set(isolated.timeline[0].rmse)) == 4
    for run in (connected, isolated):  # all robots are connected at the end
        assert np.array_equal(run.arrays["weights"], default_result.arrays["weights"])
    assert default_result.status == "ok"
    assert not default_result.warnings
    assert default_result.check.disagreement == 0
    assert default_result.timeline[-1].rmse == pytest.approx([default_result.estimate.rmse] * 4, rel=1e-5)


def test_socket_run_matches_in_memory_weights_and_kernel_byte_count(default_result):
    result = run_patrol(
        ONE_SNAPSHOT | {"patrol.real_step_s": 0.02, "radio.bits_per_second": 250e3}, in_memory=False
    )
    assert result.load.energy_j > 4 * 29 * 60 * 0.0564  # the robots listen for 30 steps of the radio's clock
    assert np.array_equal(result.arrays["weights"], default_result.arrays["weights"])
    assert result.load.kernel_bytes in (result.load.link_bytes, None)


@pytest.mark.parametrize(
    ("robot_id", "real_step_s", "fit_s", "expected_steps"),
    [(0, 0.1, 0.2, [20, 40]), (3, 0.1, 0.2, [35, 55]), (1, 0.1, 1.2, [25]), (1, 0.001, 0.001, [])],
)
def test_real_time_fits_are_staggered_and_deferred_if_slow(
    monkeypatch, robot_id, real_step_s, fit_s, expected_steps
):
    monkeypatch.setattr("os.process_cpu_count", lambda: 2)
    overrides = {"patrol.steps": 60, "patrol.snapshots": 3, "patrol.real_step_s": real_step_s}
    plan = build_plan(load_scenario("patrol", SMALL_SETTINGS | overrides))
    settings = plan.build_endpoint_settings()[robot_id]
    robot = LiveRobot(plan.world.task, plan.world.shares[robot_id], settings, TrafficCounters(), 0.0, True)
    start_steps = []
    for step in range(60):
        robot.handle_timers(now := (step + 0.1) * real_step_s)
        while robot.events:
            if isinstance(event := robot.events.popleft(), Work):
                start_steps.append(step)
                robot.resume_mission(event, lambda: None, now + fit_s)
    assert start_steps == expected_steps


@pytest.mark.parametrize(
    "overrides",
    [
        {"radio.loss": 0.3, "radio.packet_bytes": 114, "radio.bits_per_second": 2000, "radio.delay_ms": 50},
        {"radio.preset": "802.15.4"},
        {"radio.preset": "lora-sf7"},
        {"patrol.range": None, "swarm.topology": "line"},
    ],
)
def test_final_weights_are_independent_of_radio_and_topology(default_result, overrides):
    assert np.array_equal(
        run_patrol(overrides | ONE_SNAPSHOT).arrays["weights"], default_result.arrays["weights"]
    )


@pytest.mark.parametrize("in_memory", [True, False])
def test_crashed_robot_contributes_replicated_readings(in_memory):
    overrides = {
        "radio.crash": [{"agent": 1, "round": 20}],
        "patrol.range": "inf",
        "patrol.real_step_s": 0.02,
    }
    result = run_patrol(overrides, in_memory=in_memory)
    assert result.status == "degraded"
    assert result.contributors == [0, 1, 2, 3]
    mapped_count = sum(agent.readings for agent in result.agents)
    assert mapped_count == 110 if in_memory else 90 < mapped_count <= 110  # a late process may lose some
    assert result.timeline[-1].readings == [mapped_count, None, mapped_count, mapped_count]
    assert [entry.rmse[1] is not None for entry in result.timeline] == [True, False, False]
    assert np.isfinite(result.arrays["robot_maps"][:, 1, 0, 0]).tolist() == [True, False, False]
    assert result.timeline[-1].broadcast_bytes == [agent.load.broadcast_bytes for agent in result.agents]
    assert result.check.sum_error < 1e-2


@pytest.mark.parametrize(
    ("radio_range", "crash_step", "expected_text"),
    [
        (0, 20, "110 readings, 90 of them in the estimate"),
        ("inf", 0, "90 readings\n"),
        ("inf", 99, "120 readings\n"),
    ],
)
def test_crashed_robot_is_credited_with_readings_that_it_took(radio_range, crash_step, expected_text):
    overrides = {"radio.crash": [{"agent": 1, "round": crash_step}], "patrol.range": radio_range}
    result = run_patrol(overrides | ONE_SNAPSHOT)
    assert f"on patrol; {expected_text}" in format_summary(result)


def test_unsent_readings_of_crashed_robot_get_warning():
    result = run_patrol(ONE_SNAPSHOT | {"radio.crash": [{"agent": 1, "round": 17}], "patrol.range": 4})
    mapped_count = result.timeline[-1].readings[0] - 90
    assert result.agents[1].readings == mapped_count < 17
    assert f"took 17 readings before it was lost, but only {mapped_count} reached" in result.warnings[0]


def test_timeline_round_trips_and_appears_in_report(default_result, cli):
    assert swarmsbl.open_result(default_result.folder).timeline == default_result.timeline
    cli("report", default_result.folder)
    html = (default_result.folder / "report.html").read_text()
    assert f"RMSE {default_result.timeline[0].rmse[2]:.4g} from" in html
    assert "live-stale_s.png" in html


@pytest.mark.usefixtures("inline_sweeps")
def test_sweep_reports_mean_staleness():
    overrides = {key: value for key, value in SMALL_SETTINGS.items() if key != "patrol.range"}
    rows = swarmsbl.sweep("patrol", {"patrol.range": [0, "inf"]}, runs=1, overrides=overrides, jobs=1)
    assert [float(row["estimate.details.mean_stale_s"]) for row in rows] == [22.5 * 60, 0]


@pytest.fixture
def write_logs(tmp_path):
    """Return a function that writes two boats' logs, timed by `format_time`, and returns their scenario.

    The boats are in radio range only from minute 9 to minute 11 of 20.
    """

    def write_files(format_time):
        for boat, side in enumerate((-1, 1)):
            minutes = np.arange(0, 20.1, 0.25)
            rows = [f"{format_time(60 * t)},{side * abs(t - 10)},{t},{t % 1}\n" for t in minutes]
            (tmp_path / f"boat{boat}.csv").write_text("stamp,x,y,depth\n" + "".join(rows[::-side]))
        survey = {"files": str(tmp_path / "boat*.csv"), "value": "depth"}
        return {
            "survey": survey,
            "basis": {"width": 1},
            "replay": {"time": "stamp", "range": 2, "snapshots": 4},
        }

    return write_files


@pytest.mark.parametrize(
    "format_time",
    [
        lambda s: 1.7e9 + s,
        lambda s: datetime(2024, 5, 17, 23, 50) + timedelta(seconds=s),
        lambda s: timedelta(seconds=s + 35400),
    ],
)
def test_replay_orders_readings_by_timestamp(write_logs, format_time):
    result = swarmsbl.run(write_logs(format_time), in_memory=True)
    assert [snapshot.time_s for snapshot in result.timeline[:-1]] == [300, 600, 900, 1200]
    assert [snapshot.readings for snapshot in result.timeline] == [
        [20] * 2,
        [80] * 2,
        [104] * 2,
        [125] * 2,
        [162] * 2,
    ]
    assert result.timeline[2].stale_s == [240] * 2


def test_unsupported_settings_and_invalid_timestamps_are_rejected(write_logs):
    invalid_overrides = {
        "needs basis.width": {"basis.width": None},
        "consensus.protocol does not apply": {"consensus.protocol": "average"},
        r"\[basis\], but for": {"basis.levels": 3},
        "beside patrol.range": {"swarm.topology": "star"},
        "two-way links": {"swarm.topology": "directed-ring", "patrol.range": None},
        "two missions": {"explore.steps": 3},
    }
    for expected_error, overrides in invalid_overrides.items():
        with pytest.raises(swarmsbl.BadInput, match=expected_error):
            run_patrol(overrides)
    with pytest.raises(swarmsbl.BadInput, match=r"boat0\.csv, line 6, column 'stamp': 'noon' is not a time"):
        swarmsbl.run(write_logs(lambda s: "noon" if s == 60 else s), in_memory=True)
