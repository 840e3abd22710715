"""Tests of `[sensing]`, and of `[matrices]` given as arrays or with the true weights."""

import numpy as np
import pytest

import swarmsbl
from swarmsbl.coordinator.report.run import write_report
from swarmsbl.coordinator.results.text import format_summary
from swarmsbl.coordinator.studies.sweep.journal import read_journal
from swarmsbl.coordinator.studies.sweep.summary import summarise_journal
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan

pytestmark = pytest.mark.usefixtures("coarse_map_gap")

SMALL_SENSING = {"swarm.agents": 3, "sensing.features": 30, "sensing.nonzeros": 3}
PHI, TRUE_WEIGHTS = np.random.default_rng(0).standard_normal((20, 4)), np.array([3.0, 0, -4, 0])


def run_matrices(files, out=None, **matrices):
    """Return the result of an in-memory fit of `files`, with other keys of `[matrices]`."""
    scenario = {"matrices": {"files": files, **matrices}, "estimator": {"noise_std": 0.01}}
    return swarmsbl.run(scenario, in_memory=True, out=out)


@pytest.mark.parametrize("seed", range(3))
def test_swarm_recovers_what_one_agent_cannot(seed):
    swarm, alone = (
        swarmsbl.run("sensing", {"seed": seed, "swarm.agents": count}, in_memory=True) for count in (10, 1)
    )
    assert swarm.estimate.nmse <= 0.1
    assert swarm.estimate.top_k_recall == 1
    assert swarm.estimate.f1 > 0.9 > 16 / (8 + swarm.estimate.nonzeros)  # the F1 of all nonzeros
    assert alone.estimate.nmse > 0.7
    assert alone.estimate.top_k_recall < 0.7


def test_measurements_have_configured_snr_in_any_partition():
    worlds = [
        build_plan(
            load_scenario("sensing", {"swarm.agents": count, "sensing.measurements": 2000 // count})
        ).world
        for count in (1, 4)
    ]
    (pooled,), weights = worlds[0].shares, worlds[0].true_weights
    assert np.count_nonzero(weights) == 8
    np.testing.assert_array_equal(np.concatenate([share.y for share in worlds[1].shares]), pooled.y)
    signal = pooled.Phi @ weights
    assert 10 * np.log10(signal.var() / (pooled.y - signal).var()) == pytest.approx(30, abs=0.5)


def test_scores_match_their_definitions(tmp_path):
    configured_weights = np.array([3.0, 2, 0, 0])  # of which the fit finds one, and not as its largest
    run_matrices([(PHI, PHI @ TRUE_WEIGHTS)], tmp_path, weights=configured_weights)
    for result in (swarmsbl.open_result(tmp_path), swarmsbl.run(tmp_path / "rerun.toml", in_memory=True)):
        estimate = result.estimate
        assert (estimate.nmse, estimate.rmse) == pytest.approx(((20 / 13) ** 0.5, 5**0.5), rel=1e-4)
        assert (estimate.f1, estimate.top_k_recall, estimate.max_rmse) == (0.5, 0.5, estimate.rmse)
        np.testing.assert_array_equal(result.arrays["true_weights"], configured_weights)
    assert "50% of the true nonzeros" in format_summary(result)
    assert "NMSE against the true weights" in write_report(swarmsbl.open_result(tmp_path)).read_text("utf-8")


@pytest.mark.parametrize(
    "overrides",
    [{"consensus.protocol": "pairwise", "consensus.max_rounds": 30}, {"estimator.method": "diffusion"}],
)
def test_trace_scores_weights(overrides):
    result = swarmsbl.run("sensing", SMALL_SENSING | overrides, in_memory=True)
    assert result.trace[0].max_rmse > result.trace[-1].max_rmse == result.estimate.max_rmse


def test_diffusion_recovers_underdetermined_vector_by_default():
    overrides = {"swarm.agents": 2, "sensing.features": 40, "sensing.nonzeros": 2, "sensing.snr_db": 25}
    result = swarmsbl.run("sensing", overrides | {"estimator.method": "diffusion"}, in_memory=True)
    assert result.estimate.nmse < 0.15  # the least-norm solution has about √(1 − 20/40)


@pytest.mark.usefixtures("inline_sweeps")
def test_sweep_reports_recovery():
    overrides = {"swarm.agents": 2, "sensing.features": 60, "sensing.nonzeros": 5}
    rows = swarmsbl.sweep("sensing", {"sensing.measurements": [2, 20]}, 1, overrides=overrides, jobs=1)
    assert rows[0]["estimate.top_k_recall"] < rows[1]["estimate.top_k_recall"] == 1


@pytest.mark.usefixtures("inline_sweeps")
@pytest.mark.parametrize("method", ["fmlm", "local"])
def test_sweep_shows_worst_agent_if_agents_differ(method, tmp_path):
    swarmsbl.sweep(
        "sensing", {"estimator.method": [method]}, 2, overrides=SMALL_SENSING, jobs=1, out=tmp_path
    )
    with read_journal(tmp_path) as journal:
        metrics = summarise_journal(journal).list_headline_metrics()
    assert ("estimate.max_rmse" in metrics) == (method == "local")


def test_more_nonzeros_than_features_are_rejected():
    with pytest.raises(swarmsbl.BadInput, match=r"sensing\.nonzeros = 8 exceeds sensing\.features = 5"):
        swarmsbl.run("sensing", {"sensing.features": 5}, in_memory=True)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2], "has 2 values, but Phi has 4 columns"),
        (np.ones((2, 2)), r"shape \(2, 2\)"),
        ([1, 2, np.nan, 4], r"weights\[2\] is NaN"),
        ([1j, 0, 0, 0], "complex"),
    ],
)
def test_invalid_true_weights_are_rejected(weights, message):
    with pytest.raises(swarmsbl.BadInput, match=message):
        run_matrices([(PHI, PHI @ TRUE_WEIGHTS)], weights=weights)


@pytest.mark.parametrize(
    "pair",
    [(PHI + 1j, PHI[:, 0]), (PHI, PHI[:, 0] * 1j), (PHI, np.array([np.complex64(1j)] * 20, dtype=object))],
)
def test_complex_matrices_are_rejected(pair):
    with pytest.raises(swarmsbl.BadInput, match="it is complex"):
        run_matrices([pair])


def test_complex_samples_are_rejected():
    with pytest.raises(ValueError, match="complex"):
        swarmsbl.Moments.from_rows(PHI + 1j, [2, 2])
    with pytest.raises(ValueError, match="complex"):
        swarmsbl.block_precision(np.eye(4) + 0.1j, 100, [2, 2])


def test_agents_may_have_equal_arrays(tmp_path):
    run_matrices([(PHI, PHI @ TRUE_WEIGHTS)] * 3, tmp_path)
    result = swarmsbl.run(tmp_path / "rerun.toml", in_memory=True)
    assert [agent.readings for agent in result.agents] == [20] * 3
    graph = swarmsbl.learn_graph([PHI, PHI.copy()], block_size=1, in_memory=True)
    assert [agent.readings for agent in graph.agents] == [20] * 2
    with pytest.raises(swarmsbl.BadInput, match="given twice"):
        run_matrices([result.settings.matrices.files[0]] * 2)
