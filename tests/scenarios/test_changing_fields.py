"""Tests of true fields that depend on time, and of the patrols that read them."""

from functools import partial

import numpy as np
import pytest

import swarmsbl
from swarmsbl import extend
from swarmsbl.protocols.plugins.spec import PluginSpec
from swarmsbl.scenarios.fields import FIELDS, compute_pixel_centres, validate_plugin_field
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan

UNIT_SQUARE = ((0, 1), (0, 1))
PATROL = {
    "swarm": {"agents": 2},
    "patrol": {"steps": 12, "step_s": 10, "snapshots": 3, "reach": 0.3},
    "basis": {"width": 0.3},
}


def evaluate_ramp(points, time):
    assert type(time) is float
    return points[:, 0] + time / 10


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (evaluate_ramp, [1.5, 2.5, 1.25]),
        (lambda points, *, time=0.0: evaluate_ramp(points, time), [1.5, 2.5, 1.25]),
        (partial(evaluate_ramp, time=50.0), [5.5, 5.5, 5.25]),
        (lambda points, scale=2: scale * points[:, 0], [1, 1, 0.5]),
        (lambda time: time[:, 0], [0.5, 0.5, 0.25]),
    ],
)
def test_plugin_field_gets_time_only_if_it_takes_one(function, expected):
    field = validate_plugin_field(PluginSpec(FIELDS, "sinc", {}), extend.KnownField(UNIT_SQUARE, function))
    points, times = np.array([[0.5, 0], [0.5, 1], [0.25, 0]]), [10, 20, 10]
    np.testing.assert_allclose(field.evaluate(points, times), expected)
    differences = field.subtract_mean().evaluate(points, times) - expected
    np.testing.assert_allclose(differences, -field.evaluate(np.array([[0.5, 0.5]]))[0])


def test_patrol_reads_plume_at_time_of_each_step():
    world = build_plan(load_scenario("plume", {"field.snr_db": 200, "patrol.steps": 50})).world
    plume = FIELDS["plume"]()
    for readings in world.shares:
        np.testing.assert_array_equal(readings.times, 20 * np.arange(50))
        expected = [plume.at(readings.points[[step]], time=20 * step)[0] for step in range(50)]
        np.testing.assert_allclose(readings.values, expected, atol=1e-8)
    # After a quarter of its period the wind has turned by 40°, so the plume's axis is there.
    arc = [60, 200] + 150 * np.column_stack([np.cos(angles := np.radians(np.arange(90))), np.sin(angles)])
    assert [plume.at(arc, time=time).argmax() for time in (0, 900)] == [0, 40]


def test_plume_rejects_invalid_period():
    with pytest.raises(swarmsbl.BadInput, match="period_s must be a positive number"):
        swarmsbl.run("plume", {"field.options.period_s": 0}, in_memory=True)


@pytest.mark.parametrize("function", [evaluate_ramp, lambda x, y, time: x + time / 10])
@pytest.mark.usefixtures("coarse_map_gap")
def test_snapshots_are_scored_against_field_at_their_time(tmp_path, function):
    field = {"name": function, "snr_db": 60}
    result = swarmsbl.run(PATROL | {"field": field}, in_memory=True, out=tmp_path / "first")
    x = compute_pixel_centres(48)[:, 0].reshape(48, 48)
    for index, time_s in enumerate([40, 80, 120, 110]):  # the last is that of the final readings
        np.testing.assert_allclose(result.arrays["truth_maps"][index], x + time_s / 10, rtol=1e-6)
        errors = result.arrays["robot_maps"][index] - (x + time_s / 10)
        assert result.timeline[index].rmse == pytest.approx(np.mean(errors**2, axis=(1, 2)) ** 0.5, rel=0.1)
    assert result.estimate.rmse == pytest.approx(result.timeline[-1].rmse[0], rel=1e-3)
    assert result.arrays["truth"][[0, -1], 0] == pytest.approx([11, 12])

    rerun = swarmsbl.run(tmp_path / "first/rerun.toml", in_memory=True)
    assert rerun.timeline == result.timeline
    with pytest.raises(swarmsbl.BadInput, match="only where its own run used them"):
        swarmsbl.run(tmp_path / "first/rerun.toml", {"patrol.step_s": 11}, in_memory=True)


@pytest.mark.parametrize(("options", "offset"), [({}, 0), ({"time": 30.0}, 3)])
def test_run_without_patrol_reads_field_at_one_time(options, offset):
    field = {"name": evaluate_ramp, "snr_db": 60, "options": options}
    result = swarmsbl.run({"field": field, "basis": {"grid": 4, "width": 0.5}}, in_memory=True)
    assert result.predict([[0.5, 0.5]])[0] == pytest.approx([0.5 + offset], abs=0.01)
    assert ("frozen at time 0" in result.data) == (not options)


@pytest.mark.usefixtures("coarse_map_gap")
def test_field_that_starts_at_zero_needs_patrol():
    field = {"name": lambda x, y, time: x * time}
    assert swarmsbl.run(PATROL | {"field": field}, in_memory=True).status == "ok"
    with pytest.raises(swarmsbl.BadInput, match=r"Only a \[patrol\] reads it after time 0"):
        swarmsbl.run({"field": field}, in_memory=True)


def test_replay_scores_snapshots_against_readings_of_their_time():
    rng = np.random.default_rng(0)
    (x, y), minutes = rng.uniform(0, 10, (2, 240)), np.arange(240) // 2
    value = 0.3 * x + 4 * np.sin(minutes / 20) + rng.normal(0, 0.05, 240)
    table = {"x": x, "y": y, "robot": np.arange(240) % 2, "time": 1715932800 + 60 * minutes, "value": value}
    scenario = {"survey": {"files": table}, "basis": {"width": 2}, "replay": {"steps": 20, "snapshots": 2}}
    result = swarmsbl.run(scenario, in_memory=True)
    # No map of one time could be within 2.8 of all the readings.
    assert max(max(entry.rmse) for entry in result.timeline) < 1.2
    halfway_mean = result.arrays["robot_maps"][0, 0].mean()
    assert halfway_mean == pytest.approx(1.5 + 4 * np.sin(59.5 / 20), abs=0.5)
    assert result.predict([[5, 5]], "2024-05-17 08:30")[0] == pytest.approx([1.5 + 4 * np.sin(1.5)], abs=0.3)
    assert result.check.map_gap < 0.01


@pytest.mark.usefixtures("coarse_map_gap")
def test_replay_reports_the_first_time_although_old_bins_merge():
    rng, minutes = np.random.default_rng(0), np.arange(30).repeat(8)
    x, y = np.tile(rng.uniform(0, 10, (2, 8)), 30)
    value = 0.3 * x + 4 * np.sin(minutes / 8) + rng.normal(0, 0.05, 240)
    table = {"x": x, "y": y, "robot": np.arange(240) % 2, "time": 60 * minutes, "value": value}
    scenario = {"survey": {"files": table}, "basis": {"width": 2}, "replay": {"steps": 2, "snapshots": 1}}
    assert swarmsbl.run(scenario, in_memory=True).estimate.time_range == (0, 29 * 60)
