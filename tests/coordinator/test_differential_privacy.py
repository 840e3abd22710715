"""Tests of `privacy.epsilon`: its noise, its accounting, its refusals and what a result reveals."""

import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import swarmsbl
from swarmsbl.agents.learning.maps.binning import Observations
from swarmsbl.agents.model_selection import private_selection, private_sums
from swarmsbl.agents.model_selection.private_sums import VALUE_STEP_COUNT, PublicGrid
from swarmsbl.coordinator.results.text import format_summary
from swarmsbl.protocols.masking.distributed_noise import sample_noise_part
from swarmsbl.protocols.simulation.network import MemoryNetwork
from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan

PRIVATE = {
    "privacy.epsilon": 1,
    "privacy.value_range": [-2.5, 2.5],
    "basis.region": [[-10, 10], [-10, 10]],
    "basis.width": 2.5,
}
SINC = {"swarm": {"agents": 4}, "field": {"name": "sinc", "readings": 2500}}


@pytest.fixture(autouse=True)
def seed_noise(monkeypatch):
    """Seed the operating system's random bytes, and return a function that resets the seed."""

    def reset_seed():
        monkeypatch.setattr(os, "urandom", np.random.default_rng(0).bytes)

    reset_seed()
    return reset_seed


def compute_fit_p_value(samples, distribution):
    """Return the p-value of a chi-squared test of `samples`, with extra bins in the tails."""
    edges = np.unique(distribution.ppf([0.001, 0.01, *np.linspace(0.05, 0.95, 19), 0.99, 0.999]))
    observed = np.bincount(np.searchsorted(edges, samples), minlength=len(edges) + 1)
    expected = len(samples) * np.diff(distribution.cdf(edges), prepend=0, append=1)
    return stats.chisquare(observed, expected).pvalue


@pytest.mark.parametrize(("decay", "part_count"), [(1.5, 1), (0.3, 2), (0.05, 9), (2e-4, 9), (1e-12, 3)])
def test_parts_sum_to_discrete_laplace(decay, part_count):
    parts = sample_noise_part(os.urandom, decay, part_count, (part_count, 30_000))
    assert compute_fit_p_value(parts.sum(axis=0), stats.dlaplace(decay)) > 0.001
    assert compute_fit_p_value(parts[1:].sum(axis=0), stats.dlaplace(decay)) < 1e-6


def test_empty_cells_have_full_noise_without_one_members_part(monkeypatch):
    parts = []
    monkeypatch.setattr(
        private_sums,
        "sample_noise_part",
        lambda *arguments: parts.append(sample_noise_part(*arguments)) or parts[-1],
    )
    grid = PublicGrid(np.zeros(2), np.ones(2), (70, 70), (0, 1))
    no_readings = Observations(np.empty((0, 2)), np.empty(0))

    def sum_cells(swarm):
        return (yield from private_sums.sum_with_noise(swarm, no_readings, grid, 2.0)).cell_sums

    endpoint_settings = build_plan(load_scenario(SINC)).build_endpoint_settings()
    outcomes = MemoryNetwork(endpoint_settings, [sum_cells] * 4, get_random_bytes=os.urandom).run()
    others_noise = outcomes[0].result * VALUE_STEP_COUNT - parts[0]
    assert compute_fit_p_value(others_noise.ravel(), stats.dlaplace(0.95 * 2 / VALUE_STEP_COUNT)) > 0.001


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[st.floats(-2, 5) | st.floats(-1e100, 1e100)] * 3), min_size=1, max_size=8))
def test_one_reading_changes_the_table_by_at_most_the_sensitivity(rows):
    grid, table = PublicGrid(np.zeros(2), np.array([3.0, 4.0]), (3, 2), (-1, 2)), np.array(rows)
    with_reading, without_reading = (
        grid.tabulate_readings(Observations(part[:, :2], part[:, 2])) for part in (table, table[1:])
    )
    change = np.abs(with_reading - without_reading)
    assert change[:-1].sum() <= VALUE_STEP_COUNT
    assert change[-1].sum() <= VALUE_STEP_COUNT


def test_repeated_sums_stay_within_epsilon(monkeypatch):
    epsilons_by_agent = {}

    def record_sum(swarm, readings, grid, epsilon):
        epsilons_by_agent.setdefault(swarm.me, []).append(epsilon)
        return private_sums.sum_with_noise(swarm, readings, grid, epsilon)

    monkeypatch.setattr(private_selection, "sum_with_noise", record_sum)
    result = swarmsbl.run(SINC, PRIVATE | {"radio.crash": [{"agent": 1, "round": 9}]}, in_memory=True)
    assert epsilons_by_agent[0] == [0.75, 0.1875]
    assert max(map(sum, epsilons_by_agent.values())) < 1
    assert any("repeat its noisy sum" in warning for warning in result.warnings)


@pytest.mark.parametrize("overrides", [{}, {"basis.grid": [9, 9]}, {"field.snr_db": 3}])
def test_error_bars_cover_and_grow_with_the_noise(overrides):
    precise, noisy = (
        swarmsbl.run(SINC, PRIVATE | overrides | {"privacy.epsilon": epsilon}, in_memory=True)
        for epsilon in (10, 0.2)
    )
    points = np.random.default_rng(0).uniform(-10, 10, (200, 2))
    assert precise.estimate.rmse < 0.1 < noisy.estimate.rmse < 0.4  # a flat map has 0.68
    assert noisy.predict(points)[1].mean() > precise.predict(points)[1].mean()
    assert min(precise.estimate.coverage, noisy.estimate.coverage) > 0.9
    assert noisy.to_dict()["privacy"] == {"secure_aggregation": True, "epsilon": 0.2}
    assert "differential privacy with epsilon = 0.2" in format_summary(noisy)


def test_one_cell_has_the_error_bars_of_the_fields_spread():
    assert swarmsbl.run(SINC, PRIVATE | {"basis.width": 50}, in_memory=True).estimate.coverage > 0.9


def test_too_few_readings_give_a_warning_and_different_maps():
    first, second = (swarmsbl.run(SINC, PRIVATE | {"field.readings": 2}, in_memory=True) for _ in range(2))
    assert any("stands out from the privacy noise" in warning for warning in first.warnings)
    assert first.estimate.rmse != second.estimate.rmse


@pytest.mark.parametrize(
    ("scenario", "overrides", "expected_text"),
    [
        (SINC, {"privacy.secure_aggregation": False}, "secure_aggregation = true"),
        (SINC, {"consensus.protocol": "average"}, "not average"),
        (SINC, {"swarm.topology": "directed-ring"}, "not push-sum"),
        (SINC, {"consensus.payload": "readings"}, 'not "readings"'),
        (SINC, {"consensus.payload": "compact"}, 'not "compact"'),
        (SINC, {"consensus.rounding": 0.1}, "fixed steps"),
        (SINC, {"swarm.agents": 1}, "two agents"),
        (SINC, {"estimator.method": "d-r-ard"}, "d-r-ard may send"),
        (SINC, {"basis.width": 1e-3}, "larger basis.width"),
        (SINC, {"privacy.value_range": [1, 1]}, r"\[min, max\]"),
        (SINC, {"privacy.value_range": [0, 1e-200]}, "1e-100 apart"),
        (SINC, {"basis.cells": [2, 2]}, "Omit basis.cells"),
        (SINC, {"privacy.epsilon": 0}, "privacy.epsilon"),
        ("explore", {}, "masked sums"),
        ("patrol", {}, "masked sums"),
        ("vector-network", {}, "only maps"),
    ],
)
def test_runs_that_epsilon_does_not_cover_are_rejected(scenario, overrides, expected_text):
    with pytest.raises(BadInput, match=expected_text):
        build_plan(load_scenario(scenario, PRIVATE | overrides))


@pytest.mark.parametrize("key", ["privacy.value_range", "basis.region", "basis.width"])
def test_public_settings_are_required(key):
    with pytest.raises(BadInput, match=f"needs {key},"):
        build_plan(load_scenario(SINC, {name: value for name, value in PRIVATE.items() if name != key}))


def test_settings_that_depend_on_a_surveys_rows_are_rejected(tmp_path):
    (file := tmp_path / "survey.csv").write_text("lon,lat,depth\n8.5,47.1,1\n8.6,47.2,2\n8.7,47.1,1\n")
    with pytest.raises(BadInput, match=r"survey\.centre"):
        build_plan(load_scenario({"survey": {"files": [str(file)]}}, PRIVATE))
    with pytest.raises(BadInput, match=r"survey\.holdout"):
        build_plan(load_scenario({"survey": {"files": [str(file)], "holdout": 0.3}}, PRIVATE))
    with pytest.raises(BadInput, match=r"also one of survey\.files"):
        build_plan(load_scenario({"survey": {"files": [str(file)], "test": str(file)}}, PRIVATE))


@pytest.mark.parametrize("is_file", [True, False], ids=["file", "table from Python"])
def test_saved_files_depend_on_readings_only_through_noisy_sum(tmp_path, seed_noise, caplog, is_file):
    """Two surveys with the same sums and the same noise must save the same files."""
    rng = np.random.default_rng(1)
    points = rng.uniform(-10, 10, (3000, 2))
    first = np.column_stack([points, 0.1 * points[:, 1] + rng.normal(0, 0.1, 3000)])
    first[0, 2] = 2.5
    second = np.vstack([first, [[50, 0, 1], [0, 0, np.nan]]])
    second[0, 2] = 77
    second[:3000, :2] = (np.floor(points / 2.5) + rng.random((3000, 2))) * 2.5  # elsewhere in the same cell
    saved = []
    for name, table in (("first", first), ("second", rng.permutation(second))):
        seed_noise()
        np.savetxt(file := tmp_path / "survey.csv", table, delimiter=",", header="x,y,depth", comments="")
        source = str(file) if is_file else dict(zip(("x", "y", "depth"), table.T, strict=True))
        scenario = {"swarm": {"agents": 4}, "survey": {"files": [source]}}
        swarmsbl.run(scenario, PRIVATE, in_memory=True, out=tmp_path / name)
        files = {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        files["result.json"] = json.loads(files["result.json"]) | {"seconds": None}
        files["result.json"] = json.dumps(files["result.json"]).replace(str(tmp_path / name), "")
        with np.load(tmp_path / name / "estimate.npz") as arrays:
            files["estimate.npz"] = {key: array.tobytes() for key, array in arrays.items()}
        saved.append(files)
    assert saved[0] == saved[1]
    for expected_text in ("outside basis.region", "outside privacy.value_range", "a missing cell"):
        assert expected_text in caplog.text


def test_readings_from_python_are_not_copied_into_the_result(tmp_path):
    rng = np.random.default_rng(1)
    table = {"x": rng.uniform(-10, 10, 50), "y": rng.uniform(-10, 10, 50), "depth": rng.random(50)}
    swarmsbl.run({"survey": {"files": [table]}}, PRIVATE, in_memory=True, out=tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"estimate.npz", "rerun.toml", "result.json"}
