"""Tests of the graph-learning mission, with simulated errors in the sums."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swarmsbl.agents.learning.moments import Moments
from swarmsbl.agents.missions.network import learn_network
from swarmsbl.protocols.core.errors import Refusal
from swarmsbl.scenarios.planted import plant

PLANTED_GRAPH = plant([3, 1, 2, 4] * 3)


class FakeSwarm:
    """A stub of the swarm interface that yields each request to `run_missions`."""

    def __init__(self, agent_id, agent_count):
        self.me, self.members = agent_id, tuple(range(agent_count))

    def sum(self, parts):
        return (yield "sum", [np.asarray(part) for part in parts])

    def allreduce(self, table, reduction):
        protocol = SimpleNamespace(sum=self.sum_vector, maximum=self.maximum)
        return reduction.emulate_allreduce(table, protocol, SimpleNamespace(agreement_count=0))

    def sum_vector(self, share, cuts):
        return np.concatenate((yield "sum", np.split(share, cuts)))

    def maximum(self, values):
        return (yield "maximum", values)

    allreduce_any = maximum

    def work(self, task):
        return (yield "work", task)

    run_shared_task = work


def run_missions(partitions, error=0.0, **options):
    """Run one mission per partition in lockstep, with a relative `error` in each agent's copy of each sum."""
    rng = np.random.default_rng(0)

    def add_error(part):
        noise = rng.standard_normal(part.shape)
        return part + error * np.linalg.norm(part) * noise / np.linalg.norm(noise)

    missions = [
        learn_network(FakeSwarm(agent_id, len(partitions)), partition, PLANTED_GRAPH.sizes, **options)
        for agent_id, partition in enumerate(partitions)
    ]
    responses, results = [None] * len(partitions), []
    while True:
        requests = []
        for mission, response in zip(missions, responses, strict=True):
            try:
                requests.append(mission.send(response))
            except StopIteration as stop:
                results.append(stop.value)
        if results:
            return results
        (kind,), values = {kind for kind, _ in requests}, [value for _, value in requests]
        if kind == "work":
            responses = [task() for task in values]
        elif kind == "maximum":
            responses = [np.max(values, axis=0)] * len(partitions)
        else:
            totals = [sum(local_parts) for local_parts in zip(*values, strict=True)]
            responses = [[add_error(total) for total in totals] for _ in partitions]


@settings(max_examples=6)
@given(st.lists(st.integers(0, 600), max_size=4), st.sampled_from([0, 273.15, 1e9]), st.integers(0, 100))
def test_edges_match_central_fit_for_any_offset_and_scale(split_indices, offset, seed):
    scales = 10 ** np.random.default_rng(seed).uniform(-8, 8, 30)
    rows = (PLANTED_GRAPH.sample(600, seed) + offset) * scales
    central = Moments.from_rows(rows, PLANTED_GRAPH.sizes).fit()
    expected = np.cov((rows - rows[0]) / scales, rowvar=False, bias=True)
    assert len(central.edges) > 10
    for result in run_missions([[], rows[:1], *np.split(rows[1:], sorted(split_indices))], error=1e-9):
        global_moments = result.moments
        assert global_moments.count == 600
        np.testing.assert_allclose(global_moments.covariance / np.outer(scales, scales), expected, atol=2e-8)
        assert (result.network.adjacency == central.adjacency).all()


def test_agent_with_only_outlier_keeps_accuracy():
    rows = PLANTED_GRAPH.sample(2000)
    rows[0] += 1e9
    global_moments = run_missions([rows[:1], rows[1:900], rows[900:]], error=1e-9)[0].moments
    np.testing.assert_allclose(
        global_moments.covariance, np.cov(rows[1:], rowvar=False, bias=True), atol=1e-8
    )


@pytest.mark.parametrize("error", [1e-9, 1e-4])
def test_agents_stay_in_lockstep_despite_inexact_sums(error):
    rows = 20 + np.exp(PLANTED_GRAPH.sample(900, autocorrelation=0.4))
    rows[np.random.default_rng(0).random(rows.shape) < 0.05] = np.nan
    rows[100] = 0
    for result in run_missions([[], rows[:1], rows[1:500], rows[500:]], error):
        assert result.moments.treatment.wild_rows == 1
        assert result.moments.treatment.memory > 1.2
        assert PLANTED_GRAPH.edge_f1(result.network.edges) > 0.9


def test_single_row_agents_count_as_independent_samples():
    rows = PLANTED_GRAPH.sample(60)
    assert run_missions(np.split(rows, 60))[0].network.effective_samples > 55
    assert run_missions(np.split(rows, range(2, 60)))[0].network.effective_samples > 55


@pytest.mark.parametrize("error", [0, 1e-9])
@pytest.mark.parametrize(
    ("build_column", "message"),
    [
        (lambda rows: 273.15, "column 'c7' is constant"),
        (lambda rows: rows[:, 2], "'c7' duplicates column 'c2'"),
    ],
)
def test_redundant_column_is_named_despite_inexact_sums(build_column, message, error):
    rows = PLANTED_GRAPH.sample(300)
    rows[:, 7] = build_column(rows)
    with pytest.raises(Refusal, match=message):
        run_missions(np.split(rows, 3), error, columns=[f"c{index}" for index in range(30)])


def test_swarm_without_samples_is_rejected():
    with pytest.raises(Refusal, match="No agent has any samples"):
        run_missions([[], []])
