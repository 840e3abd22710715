"""Tests of quantized sums, the readings payload and byte budgets."""

import gc
import re
import weakref

import numpy as np
import pytest

import swarmsbl
from swarmsbl.agents.model_selection.cell_planning import DEFAULT_ROUNDING
from swarmsbl.coordinator.results.text import format_summary

SWARM_OVERRIDES = {"swarm.agents": 5}
EXPLORE_OVERRIDES = {"swarm.agents": 4, "explore.steps": 8, "basis.grid": 10, "field.validation": 200}
TEST_POINTS = np.random.default_rng(9).uniform(1, 9, (200, 2))


def sample_survey(noise, count=120):
    """Return `count` random rows of x, y and value, with noise of std `noise`."""
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 10, (count, 2))
    values = 50 + np.sin(points[:, 0] / 1.5) * np.cos(points[:, 1] / 2) + noise * rng.normal(size=count)
    return np.column_stack([points, values])


def run_map(data, in_memory=True, **consensus):
    """Map the survey `data` with the `consensus` settings, and return the result."""
    return swarmsbl.map_survey(
        data, overrides=SWARM_OVERRIDES | {"consensus": consensus}, in_memory=in_memory
    )


def compute_map_gap(result, exact):
    """Return the RMS difference of the means of `result` and `exact`, in units of the predictive std."""
    (mean, std), (exact_mean, _) = result.predict(TEST_POINTS), exact.predict(TEST_POINTS)
    return np.sqrt(np.mean(((mean - exact_mean) / std) ** 2))


@pytest.mark.parametrize("noise", [0.3, 0.003])
def test_default_quantization_preserves_map_with_fewer_bytes(noise):
    result, exact = run_map(sample_survey(noise)), run_map(sample_survey(noise), rounding=0)
    assert result.scenario["consensus"]["rounding"] == "auto"
    assert not result.warnings
    assert compute_map_gap(result, exact) < 0.15
    assert 0 < result.check.map_gap < 0.15
    assert exact.check.map_gap < 1e-6
    assert result.load.broadcast_bytes < exact.load.broadcast_bytes / (3.5 if noise > 0.01 else 2)
    assert (result.chosen["consensus"]["rounding"] < DEFAULT_ROUNDING) == (noise < 0.01)


def test_coarse_quantization_step_increases_map_gap():
    result, exact = (
        swarmsbl.run("sinc", {"consensus.rounding": step}, in_memory=True) for step in (0.015, 0)
    )
    assert result.check.map_gap > 0.3
    assert compute_map_gap(result, exact) > 0.15
    assert "Quantization has moved" in result.warnings[0]
    with pytest.raises(swarmsbl.BadInput, match="too coarse to fit"):
        swarmsbl.run("sinc", {"consensus.rounding": 0.05}, in_memory=True)


@pytest.mark.parametrize("snr_db", [30, 70])
def test_configured_grid_refines_step_after_noise_estimate(snr_db):
    overrides = {"field.snr_db": snr_db, "estimator.noise_std": "estimate", "field.readings": 60}
    result = swarmsbl.run("sinc", overrides | {"consensus.payload": "cells"}, in_memory=True)
    assert result.chosen["consensus"]["rounding"] < DEFAULT_ROUNDING / 2
    assert result.check.map_gap < 0.2


def test_quantized_sums_are_identical_over_sockets_and_under_loss():
    socket_result = run_map(sample_survey(0.3), in_memory=False)
    lossy_result = swarmsbl.map_survey(
        sample_survey(0.3), overrides=SWARM_OVERRIDES | {"radio.loss": 0.2}, in_memory=True
    )
    np.testing.assert_array_equal(socket_result.arrays["weights"], lossy_result.arrays["weights"])
    assert socket_result.check.disagreement == 0
    assert socket_result.load.link_bytes == socket_result.load.kernel_bytes


@pytest.mark.parametrize("name", ["sinc", "lab"])
def test_configured_basis_is_exact_by_default(name):
    exact, quantized, cells = (
        swarmsbl.run(name, {"consensus": consensus}, in_memory=True)
        for consensus in ({}, {"rounding": "auto"}, {"payload": "cells"})
    )
    assert exact.check.sum_error < 1e-14
    assert exact.load.broadcast_bytes > 1.3 * quantized.load.broadcast_bytes > 4 * cells.load.broadcast_bytes
    assert quantized.check.map_gap < 1e-4
    assert cells.check.map_gap < 0.2
    assert cells.check.sum_error == 0


def test_single_agent_skips_quantization():
    result = swarmsbl.run("sinc", {"swarm.agents": 1, "consensus.rounding": "auto"}, in_memory=True)
    assert result.check.map_gap < 1e-6
    assert "consensus" not in result.chosen


@pytest.mark.usefixtures("coarse_map_gap")
def test_only_latest_field_map_is_cached_and_rebuild_is_identical():
    result = run_map(sample_survey(0.3, 30))
    predictor_ref = weakref.ref(result.get_field_map().predictor)
    expected = result.predict(TEST_POINTS)
    assert result.get_field_map().predictor is predictor_ref()
    run_map(sample_survey(0.1, 30))
    gc.collect()
    assert predictor_ref() is None
    np.testing.assert_allclose(result.predict(TEST_POINTS), expected, rtol=1e-9)
    predictor_ref = weakref.ref(result.get_field_map().predictor)
    del result
    gc.collect()
    assert predictor_ref() is None


@pytest.mark.usefixtures("coarse_map_gap")
def test_iterative_protocol_is_exact_by_default():
    assert run_map(sample_survey(0.3, 30), protocol="chebyshev").scenario["consensus"]["rounding"] == 0
    chebyshev, tree = (
        run_map(sample_survey(0.3, 30), protocol=name, payload="compact", rounding=1e-4)
        for name in ("chebyshev", "tree")
    )
    np.testing.assert_allclose(chebyshev.arrays["D_values"], tree.arrays["D_values"], rtol=1e-9)


def test_quantization_errors_do_not_accumulate_during_exploration():
    result = swarmsbl.run(
        "explore",
        EXPLORE_OVERRIDES | {"consensus.payload": "compact", "consensus.rounding": 1e-4, "explore.steps": 20},
        in_memory=True,
    )
    design = swarmsbl.GridBasis(**result.steps[-1]["basis"]).design(result.arrays["tracks"].reshape(-1, 2))
    assert 1e-6 < np.abs(result.arrays["D_values"][-101:] - design.sum(axis=0)).max() <= 4 * 1e-4 / 2


@pytest.mark.parametrize("protocol", ["tree", "push-sum"])
def test_readings_payload_matches_central_map(protocol):
    result = run_map(sample_survey(0.3), payload="readings", rounding=0, protocol=protocol)
    central = swarmsbl.map_survey(
        sample_survey(0.3), overrides={"swarm.agents": 1, "consensus.rounding": 0}, in_memory=True
    )
    assert compute_map_gap(result, central) < 1e-6
    assert result.check.sum_error < 1e-12
    assert "Privacy" in format_summary(result)
    if protocol == "tree":  # three agents relay, and two are leaves
        assert result.load.broadcast_bytes < 1.1 * 120 * 24 * (3 + 2 / 5)
        quantized = run_map(sample_survey(0.3), payload="readings")
        assert quantized.load.broadcast_bytes < result.load.broadcast_bytes / 2
        assert quantized.check.map_gap < 0.15


def test_exploration_supports_readings_payload():
    overrides = EXPLORE_OVERRIDES | {
        "consensus.payload": "readings",
        "radio.crash": [{"agent": 2, "round": 30}],
    }
    result = swarmsbl.run("explore", overrides, in_memory=True)
    assert result.status == "degraded"
    assert result.check.sum_error < 1e-12
    assert result.arrays["count"] == 3 * 8


@pytest.mark.usefixtures("coarse_map_gap")
def test_byte_budget_is_enforced_and_reported_minimum_suffices():
    with pytest.raises(swarmsbl.BadInput, match="minimum budget in bytes") as error_info:
        run_map(sample_survey(0.1), max_bytes=2000)
    min_bytes = int(re.search(r"(\d+)\.$", str(error_info.value))[1])
    with pytest.raises(swarmsbl.BadInput):
        run_map(sample_survey(0.1), max_bytes=0.95 * min_bytes)
    budgets = [min_bytes, 2 * min_bytes, 1e6]
    results = [run_map(sample_survey(0.1), max_bytes=budget) for budget in budgets]
    assert all(result.load.broadcast_bytes <= budget for result, budget in zip(results, budgets, strict=True))
    assert results[0].estimate.bases < results[1].estimate.bases < results[2].estimate.bases
    assert compute_map_gap(results[1], results[2]) < 0.7
    assert compute_map_gap(results[2], run_map(sample_survey(0.1))) == 0


def test_infeasible_budget_error_names_required_bytes():
    required_bytes = swarmsbl.run("sinc", in_memory=True).load.broadcast_bytes
    with pytest.raises(swarmsbl.BadInput, match=f"minimum budget in bytes is {required_bytes}"):
        swarmsbl.run(
            "sinc", {"consensus": {"payload": "compact", "rounding": 0, "max_bytes": 1e5}}, in_memory=True
        )
    assert swarmsbl.run("sinc", {"consensus.max_bytes": 1e5}, in_memory=True).load.broadcast_bytes < 1e5
    with pytest.raises(swarmsbl.BadInput, match="for maps"):
        swarmsbl.run("vector-network", {"consensus.payload": "readings"})


@pytest.mark.parametrize(
    ("overrides", "max_gap"),
    [
        ({"swarm.agents": 4, "basis.grid": 4, "basis.width": 5}, 0.06),
        ({"swarm.agents": 3, "field.readings": 5}, 0.1),
        ({"field.readings": 40, "field.snr_db": 40, "basis.grid": 11, "basis.width": 3.5}, 0.15),
    ],
    ids=["few bases", "few readings", "large weights"],
)
def test_quantization_sensitive_map_gets_finer_step(overrides, max_gap):
    for seed in range(5):
        result = swarmsbl.run(
            "sinc", {"consensus.payload": "cells", "seed": seed, **overrides}, in_memory=True
        )
        assert result.check.map_gap < max_gap


@pytest.mark.usefixtures("coarse_map_gap")
def test_every_budget_above_reported_minimum_gives_map_with_valid_std():
    survey = sample_survey(0.1, 60)
    with pytest.raises(swarmsbl.BadInput, match="minimum budget in bytes") as error_info:
        run_map(survey, max_bytes=10)
    min_bytes = int(re.search(r"(\d+)\.$", str(error_info.value))[1])
    for budget in min_bytes * np.linspace(1, 1.4, 5):
        result = run_map(survey, max_bytes=budget)
        assert result.load.broadcast_bytes <= budget
        assert np.median(result.predict(TEST_POINTS)[1]) > 0.05


@pytest.mark.usefixtures("coarse_map_gap")
def test_budget_never_keeps_outlier_in_map():
    survey = sample_survey(0.1, 60)
    survey[7, 2] = 1e5
    for budget in (7e3, 13e3, 16e3):
        result = run_map(survey, max_bytes=budget)
        assert result.load.broadcast_bytes <= budget
        assert np.abs(result.predict(TEST_POINTS)[0] - 50).max() < 2


def test_readings_at_one_position_give_their_sample_std():
    survey = sample_survey(0.3, 60)
    survey[:, :2] = 3.3
    result = run_map(survey)
    assert result.predict(survey[:1, :2])[1] == pytest.approx(survey[:, 2].std(ddof=1), rel=0.1)
    assert not result.warnings


@pytest.mark.usefixtures("coarse_map_gap")
def test_readings_with_huge_reported_std_do_not_affect_map():
    x, y, values = sample_survey(0.1).T
    is_noisy = np.arange(len(values)) % 10 == 0
    std = np.where(is_noisy, 1e5, 0.1)
    columns = {"x": x, "y": y, "v": values + is_noisy * np.random.default_rng(1).normal(0, std), "s": std}
    result = swarmsbl.map_survey(columns, "v", std="s", overrides=SWARM_OVERRIDES, in_memory=True)
    expected = 50 + np.sin(TEST_POINTS[:, 0] / 1.5) * np.cos(TEST_POINTS[:, 1] / 2)
    assert np.sqrt(np.mean((result.predict(TEST_POINTS)[0] - expected) ** 2)) < 0.1
    assert result.check.sum_error == 0


def test_narrow_peak_with_heavy_tail_is_not_withdrawn():
    rng = np.random.default_rng(4)
    points = rng.uniform(0, 10, (200, 2))
    values = 5 + 100 * np.exp(-np.sum((points - 5) ** 2, axis=1) / 0.5) + 0.1 * rng.normal(size=200)
    result = run_map(np.column_stack([points, values]))
    assert not result.warnings
    assert result.predict(points)[0].max() == pytest.approx(values.max(), rel=0.05)
