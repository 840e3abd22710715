"""Tests of the agents' review of their own readings: spikes, faulty robots, and the sums that revise them."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import swarmsbl
from swarmsbl.agents.learning.maps.local_kriging import Samples
from swarmsbl.agents.model_selection import level_selection
from swarmsbl.agents.model_selection.excess_code import ExcessCode
from swarmsbl.agents.model_selection.fault_detection import FaultKind, compare_with_others
from swarmsbl.agents.model_selection.reading_report import find_causes
from swarmsbl.agents.model_selection.spike_screening import screen_crowded_cells

pytestmark = pytest.mark.usefixtures("coarse_map_gap")

TEST_POINTS = np.random.default_rng(99).random((300, 2))


def evaluate_field(points):
    return 20 + np.sin(5 * points[:, 0] + 2 * points[:, 1]) + np.cos(3 * points[:, 0] - 4 * points[:, 1])


def sample_survey(count=100, seed=0, station_count=None):
    """Return random points, repeated if `station_count` is given, and noisy readings there."""
    rng = np.random.default_rng(seed)
    points = np.resize(rng.random((station_count or count, 2)), (count, 2))
    return points, evaluate_field(points) + 0.1 * rng.standard_normal(count)


def map_readings(points, values, std=None, **overrides):
    """Return the map by five agents with consecutive rows. `overrides` have `__` for a dot in their keys."""
    columns = {"x": points[:, 0], "y": points[:, 1], "v": values} | ({} if std is None else {"s": std})
    overrides = {"swarm.agents": 5} | {key.replace("__", "."): value for key, value in overrides.items()}
    return swarmsbl.map_survey(
        columns, "v", std=None if std is None else "s", overrides=overrides, in_memory=True
    )


def compute_rmse(result, points=TEST_POINTS):
    return np.sqrt(np.mean((result.get_field_map().predict_mean(points) - evaluate_field(points)) ** 2))


def list_outlier_rows(result):
    return sorted(outlier.line - 1 for outlier in result.outliers if not outlier.is_cell_mate)


def compare_robot(points, values, is_local, variances=None):
    """Return the test of the rows `is_local` against the others."""
    samples = Samples(points, values, np.zeros(len(values)) if variances is None else variances)
    return compare_with_others(*(samples.select_rows(np.flatnonzero(mask)) for mask in (is_local, ~is_local)))


@pytest.fixture(scope="module")
def clean_result():
    return map_readings(*sample_survey())


@pytest.mark.parametrize("offsets", [[9999] * 5, [12, -1e3, 1e8, -1.7e15, 4.2e29]])
def test_spikes_of_any_size_are_named_for_few_bytes(clean_result, offsets):
    points, values = sample_survey()
    values[3::20] += offsets
    result = map_readings(points, values)
    assert list_outlier_rows(result) == [3, 23, 43, 63, 83]
    assert [outlier.value for outlier in result.outliers if not outlier.is_cell_mate] == list(values[3::20])
    assert "row 4)" in result.warnings[0]
    assert compute_rmse(result) < 1.15 * compute_rmse(clean_result)
    assert result.load.broadcast_bytes < 1.3 * clean_result.load.broadcast_bytes
    assert result.check.sum_error == 0


@pytest.mark.parametrize("payload", ["cells", "readings", "compact"])
@pytest.mark.parametrize("count", [120, 600], ids=["one reading per agent", "five per agent"])
def test_spikes_at_shared_stations_leave_the_stations_in_the_map(count, payload):
    points, values = sample_survey(count, station_count=24)
    std = np.resize([0.1, 0.12, 0.1, 0.15, 0.1], count) if payload == "cells" else None
    values[[5, 40, 81]] += 1e6, -50, 300
    result = map_readings(points, values, std, consensus__payload=payload)
    assert [outlier.line - 1 for outlier in result.outliers] == [5, 40, 81]
    assert "wild" not in result.chosen["estimator"]
    assert compute_rmse(result, points[:24]) < 0.1
    assert result.check.sum_error < 1e-6


def test_rare_detections_and_peak_survive_screening():
    rng, cell_indices = np.random.default_rng(0), np.arange(1000) // 20
    detections = (np.arange(1000) % 97 == 0).astype(float)
    assert not len(screen_crowded_cells(detections, None, cell_indices)[0])
    values = rng.standard_normal(1000)
    values[100:104] += 20, 50, 45, 15
    values[700] += 15
    rows, medians = screen_crowded_cells(values, None, cell_indices)
    assert (rows.tolist(), medians.tolist()) == ([700], [np.median(values[700:720])])
    assert not len(screen_crowded_cells(values, np.full(1000, 5.0), cell_indices)[0])


@settings(max_examples=30)
@given(st.lists(st.tuples(st.floats(-1e100, 1e100), st.integers(1, 2**20), st.integers(0, 4)), min_size=1))
def test_excess_codes_add_up_to_the_weighted_sums(terms):
    excesses, weights, leaves = map(np.array, zip(*terms, strict=True))
    code = ExcessCode(np.bincount(leaves), -4, 10.0, 1e100 * 2**20)
    addends = [code.encode(*(array[agent::2] for array in (excesses, weights, leaves))) for agent in (0, 1)]
    totals = [left + right for left, right in zip(*addends, strict=True)]
    assert all(abs(total) < 2**width for total, width in zip(totals, code.widths, strict=True))
    tolerances = np.bincount(leaves, weights * (2**-5 + 2**-11 * np.abs(excesses)))
    assert (np.abs(code.decode(totals) - np.bincount(leaves, weights * excesses)) <= tolerances).all()


@pytest.mark.parametrize(
    ("kind", "scale", "offset"), [("offset", 1, 2), ("unit", 1.8, 32), ("unit", 1e-3, 0), ("stuck", 0, 20.3)]
)
def test_faulty_robot_is_named_and_does_not_spoil_map(clean_result, kind, scale, offset):
    points, values = sample_survey()
    values[20:40] = scale * values[20:40] + offset
    result = map_readings(points, values)
    (fault,) = result.faulty_agents
    assert (fault.agent, fault.kind, fault.offset is None) == (1, kind, kind == "stuck")
    if scale:
        assert (20 * scale + offset - fault.offset) / fault.scale == pytest.approx(20, abs=0.1)
    assert compute_rmse(result) < 1.25 * compute_rmse(clean_result)
    assert (result.check.sum_error, result.outliers) == (0, [])
    assert "Agent 1 has" in result.warnings[0]


@pytest.mark.parametrize(("mean", "station_count"), [(20, None), (0, None), (0, 30)])
def test_unit_is_found_if_step_makes_other_cells_equal(mean, station_count):
    points, values = sample_survey(180, station_count=station_count)
    values += mean - 20
    values[60:120] *= 1000
    (fault,) = map_readings(points, values, swarm__agents=3).faulty_agents
    assert (fault.agent, fault.kind, fault.scale) == (1, "unit", pytest.approx(1000, rel=0.1))


def test_adjacent_territory_does_not_decide_between_two_robots():
    points, values = sample_survey(160)
    points[:, 0] = (points[:, 0] + (np.arange(160) >= 80)) / 2
    values += evaluate_field(points) - evaluate_field(sample_survey(160)[0])
    values[40:80] += 3
    result = map_readings(points, values, swarm__agents=4)
    assert not result.faulty_agents
    assert "No majority" in result.warnings[0]


def test_offset_is_confirmed_by_two_robots_on_alternating_lanes():
    points = np.indices((12, 25)).reshape(2, -1).T / [12, 25]
    points = points[np.argsort(np.arange(300) // 25 % 3, kind="stable")]
    values = evaluate_field(points) + 0.1 * np.random.default_rng(0).standard_normal(300)
    values[100:200] += 2
    assert [fault.agent for fault in map_readings(points, values, swarm__agents=3).faulty_agents] == [1]


def test_shared_stations_are_interleaved_in_any_layout():
    angles = np.linspace(0, 2 * np.pi, 20, endpoint=False)
    points = np.tile(0.5 + 0.3 * np.column_stack([np.cos(angles), np.sin(angles)]), (2, 1))
    values, is_local = evaluate_field(points) + 0.1 * np.sin(np.arange(40) ** 2), np.arange(40) < 20
    assert compare_robot(points, values, is_local).fault is None
    assert compare_robot(points, values + 2 * is_local, is_local).fault.kind == FaultKind.OFFSET


def test_sign_flip_at_stations_is_found_among_three():
    points, values = sample_survey(180, station_count=30)
    values[60:120] *= -1
    assert [fault.agent for fault in map_readings(points, values, swarm__agents=3).faulty_agents] == [1]


def test_two_equal_faults_at_stations_are_found():
    points, values = sample_survey(300, station_count=30)
    values[60:180] = 1.8 * values[60:180] + 32
    assert [fault.agent for fault in map_readings(points, values).faulty_agents] == [1, 2]


def test_spikes_at_stations_do_not_hide_offset():
    points, values = sample_survey(300, station_count=30)
    values[60:120] += 1
    values[[5, 140, 211, 283]] += 15, -15, 4000, 15
    result = map_readings(points, values)
    assert [fault.agent for fault in result.faulty_agents] == [1]
    assert (list_outlier_rows(result), result.check.sum_error) == ([5, 140, 211, 283], 0)


@pytest.mark.parametrize("agent_count", [2, 4])
def test_wrong_unit_of_std_does_not_displace_sound_readings(agent_count):
    points, values = sample_survey(120 * agent_count, station_count=20)
    scales = np.where(np.arange(len(values)) // 120 == 1, 0.01, 1)
    result = map_readings(points, scales * values, 0.1 * scales, swarm__agents=agent_count)
    assert [fault.agent for fault in result.faulty_agents] == [1] * (agent_count > 2)
    assert not result.outliers


def test_spike_is_distinguished_from_its_cell_mates_on_a_slope():
    points = np.indices((6, 6)).reshape(2, -1).T.astype(float)
    values = 5 * points[:, 0] + np.sin(points[:, 1])
    readings = np.array([values[0] + 4, *[values[0]] * 9])
    values[0] = readings.mean()
    cells = SimpleNamespace(values=values, get_grid_coordinates=lambda: points)
    assert find_causes(cells, [0], np.zeros(10, int), readings).tolist() == [True] + [False] * 9


def test_map_is_unchanged_if_no_robot_can_be_blamed():
    points, values = sample_survey()
    values[50:] += 5
    result = map_readings(points, values, swarm__agents=2)
    assert not result.faulty_agents
    assert "No majority" in result.warnings[0]
    unchecked = map_readings(points, values, swarm__agents=4, estimator__detect_faults=False)
    assert not unchecked.warnings
    np.testing.assert_array_equal(result.arrays["weights"][0], unchecked.arrays["weights"][0])


@pytest.mark.parametrize("crash_round", [40, 1000], ids=["during the review", "after the sums"])
def test_fault_and_spike_are_handled_despite_crash(clean_result, crash_round):
    points, values = sample_survey()
    values[20:40] += 3
    values[7] = 1.7e9
    result = map_readings(points, values, radio__crash=[{"agent": 3, "round": crash_round}])
    assert [fault.agent for fault in result.faulty_agents] == [1]
    assert (list_outlier_rows(result), result.check.sum_error) == ([7], 0)
    assert compute_rmse(result) < 1.5 * compute_rmse(clean_result)


def test_revisions_survive_finer_cells(monkeypatch):
    monkeypatch.setattr(level_selection, "INITIAL_BASIS_COUNT", 100)
    points, values = sample_survey(900)
    values += 0.4 * np.sin(40 * points[:, 0])
    values[:180] += 4
    values[200::100] += 7654.3
    result = map_readings(points, values)
    assert result.chosen["basis"]["width"][0] < 0.05
    assert [fault.agent for fault in result.faulty_agents] == [0]
    assert (list_outlier_rows(result), result.check.sum_error) == ([*range(200, 900, 100)], 0)


def test_budget_too_small_for_fault_names_sufficient_settings():
    points, values = sample_survey()
    values[20:40] += 3
    with pytest.raises(swarmsbl.BadInput, match="too few bytes to revise") as error_info:
        map_readings(points, values, consensus__max_bytes=5000)
    cells, budget = map(
        json.loads, re.search(r"cells = (.*) with a budget of (\d+)", str(error_info.value)).groups()
    )
    result = map_readings(points, values, consensus__max_bytes=budget, basis__cells=cells)
    assert [fault.agent for fault in result.faulty_agents] == [1]


def test_check_is_skipped_if_lost_agent_had_revised_readings():
    points, values = sample_survey(120, station_count=24)
    values[80] = 7654.3
    result = map_readings(points, values, radio__crash=[{"agent": 3, "round": 1000}])
    assert (result.contributors, result.check.sum_error) == ([0, 1, 2, 3, 4], None)
    assert "lacks the report on them of agent(s) 3" in result.warnings[0]


TERRITORIES = {
    "strip": lambda x, y: abs(x - 0.5) < 0.05,
    "island": lambda x, y: np.hypot(x - 0.5, y - 0.5) < 0.2,
    "ring": lambda x, y: abs(np.hypot(x - 0.5, y - 0.5) - 0.3) < 0.05,
    "river": lambda x, y: abs(y - 0.5 - 0.25 * np.sin(6 * x)) < 0.08,
}


@pytest.mark.parametrize("territory", TERRITORIES)
def test_step_at_border_of_territory_is_no_fault(territory):
    for seed in range(6):
        points, values = sample_survey(300 * (1 + seed), seed)
        is_local = TERRITORIES[territory](*points.T)
        assert compare_robot(points, values + 3 * is_local, is_local).fault is None


def test_offset_is_found_on_alternating_lanes():
    points = np.indices((20, 40)).reshape(2, -1).T / [20, 40]
    is_local = np.arange(800) // 40 % 5 == 2
    values = evaluate_field(points) + 0.1 * np.random.default_rng(0).standard_normal(800)
    assert compare_robot(points, values, is_local).fault is None
    fault = compare_robot(points, values - is_local, is_local).fault
    assert (fault.kind, fault.offset) == (FaultKind.OFFSET, pytest.approx(-1, abs=0.05))


def test_reported_noise_and_absences_are_no_fault():
    for seed in range(5):
        points, values = sample_survey(200, seed)
        is_local, rng = np.arange(200) < 30, np.random.default_rng(seed)
        noisy_values = values + is_local * (1 + 3 * rng.standard_normal(200))
        assert compare_robot(points, noisy_values, is_local, 9.0 * is_local).fault is None
        assert compare_robot(points, 1.0 * (~is_local & (rng.random(200) < 0.1)), is_local).fault is None


@pytest.mark.parametrize(
    "overrides", [{}, {"basis__grid": 5, "basis__width": 0.3, "basis__region": [[0, 1], [0, 1]]}]
)
def test_values_that_underflow_are_rejected(overrides):
    points, values = sample_survey(30)
    with pytest.raises(swarmsbl.BadInput, match="smaller unit"):
        map_readings(points, 1e-200 * values, **overrides)
