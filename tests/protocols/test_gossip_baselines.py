"""Tests of pairwise gossip, CHOCO-Gossip and changing links, against NumPy and theory."""

import networkx as nx
import numpy as np
import pytest
from algorithms import build_gossip_moments, measure_gossip_decay
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from swarmsbl.protocols.core.link_schedule import LinkSchedule
from swarmsbl.protocols.plugins.registry import PROTOCOLS

GRAPH = nx.Graph([(0, 1), (1, 2), (2, 3), (3, 4), (4, 0), (1, 3)])
GRAPH_SEQUENCE = [nx.Graph([(0, 1), (1, 2), (1, 3)]), nx.Graph(), nx.Graph([(2, 3), (3, 4), (4, 0), (0, 1)])]


def configure_swarm(swarm, graphs=(), **changes):
    """Return `swarm` with the endpoint settings `changes`, and the graph sequence `graphs`."""
    swarm.endpoint_settings = [
        replace(
            settings,
            neighbours_by_round=tuple(tuple(graph.adj.get(agent, ())) for graph in graphs),
            **changes,
        )
        for agent, settings in enumerate(swarm.endpoint_settings)
    ]
    return swarm


def iter_weighted_links(graphs, round_index):
    """Yield both directions of each link of the round, with its Metropolis weight."""
    graph = graphs[round_index % len(graphs)] if graphs else GRAPH
    for a, b in nx.DiGraph(graph).edges:
        yield a, b, 1 / (1 + max(graph.degree[a], graph.degree[b]))


def get_final_means(run):
    return np.array([np.concatenate(run.outcomes[agent].result["total"]) for agent in range(5)]) / 5


@pytest.mark.parametrize(("graph", "round_count"), [(nx.cycle_graph(8), 24), (nx.complete_graph(8), 8)])
def test_pairwise_error_falls_at_exact_rate(graph, round_count):
    exact_decay = -np.log(np.linalg.eigvalsh(build_gossip_moments(graph)[1])[-1])
    assert measure_gossip_decay(graph, round_count, 60) == pytest.approx(exact_decay, rel=0.1)


@pytest.mark.parametrize("graphs", [(), GRAPH_SEQUENCE], ids=["fixed", "changing"])
@pytest.mark.parametrize(("bits", "round_count"), [(2, 25), (4, 1), (4, 9), (8, 4)])
def test_choco_matches_numpy_loop(make_swarm, graphs, bits, round_count):
    options = {"protocol_options": {"bits": bits, "step_size": 0.4}, "max_rounds": round_count}
    run = configure_swarm(make_swarm(GRAPH, "choco"), graphs, **options).run()

    def quantize_vector(vector):
        parts = np.split(vector, [40, 47])
        steps = [np.abs(part).max() / (2 ** (bits - 1) - 1) or 1 for part in parts]
        return np.concatenate([np.rint(part / step) * step for part, step in zip(parts, steps, strict=True)])

    x = np.array([np.concatenate(parts) for parts in run.inputs])
    public = np.zeros((5, 5, 48))  # what agent i has told agent j of its x
    for round_index in range(round_count):
        links = list(iter_weighted_links(graphs, round_index))
        for i, j, _ in links:
            public[i, j] += quantize_vector(x[i] - public[i, j])
        for i, j, weight in links:
            x[i] += 0.4 * weight * (public[j, i] - public[i, j])
    for actual, expected in zip(
        *(np.hsplit(means, [40, 47]) for means in (get_final_means(run), x)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12 * np.abs(expected).max())
    assert run.get_counter("rounds") == round_count


@pytest.mark.parametrize("graphs", [(), GRAPH_SEQUENCE], ids=["fixed", "changing"])
def test_average_follows_links_and_stops_at_max_rounds(make_swarm, graphs):
    run = configure_swarm(make_swarm(GRAPH, "average"), graphs, max_rounds=7).run()
    x = np.array([np.concatenate(parts) for parts in run.inputs])
    for round_index in range(7):
        previous = x.copy()
        for i, j, weight in iter_weighted_links(graphs, round_index):
            x[i] += weight * (previous[j] - previous[i])
    np.testing.assert_allclose(get_final_means(run), x, rtol=1e-12)
    assert run.get_counter("rounds") == 7


@given(
    st.sampled_from(PROTOCOLS.list_builtin_names()),
    st.sampled_from([1, 0.5]),
    st.sampled_from([(), GRAPH_SEQUENCE]),
    st.sampled_from([0, 0.2]),
    st.integers(0, 10**6),
)
def test_every_protocol_meets_tolerance_on_changing_links(make_swarm, protocol, uptime, graphs, loss, seed):
    swarm = make_swarm(GRAPH, protocol, seed, size=4, tolerance=1e-2, loss=loss)
    run = configure_swarm(swarm, graphs, link_uptime=uptime).run()
    assert len(run.outcomes) == 5
    assert not any(outcome.failures for outcome in run.outcomes.values())
    assert run.compute_max_error() <= 1e-2


@pytest.mark.parametrize("protocol", ["pairwise", "choco"])
@pytest.mark.parametrize("inputs", [[0, 0, 0], [1, -1, 0], [1e-150, 0, 0], [1e140, 1, 2]])
def test_degenerate_sums_end_at_tightest_tolerance(make_swarm, protocol, inputs):
    swarm = make_swarm(nx.path_graph(3), protocol, tolerance=1e-13)
    run = swarm.run(lambda swarm: swarm.sum([[inputs[swarm.me]]]))
    for outcome in run.outcomes.values():
        assert abs(outcome.result[0][0] - sum(inputs)) <= 1e-13 * max(inputs)


def test_exact_operation_waits_for_link_and_repeats_broadcast(make_swarm):
    graphs = [nx.Graph([(0, 1)]), *[nx.Graph()] * 8, nx.Graph([(0, 2)])]

    def run_mission(swarm):
        return swarm.broadcast_bytes(bytes(10_000))

    fixed, changing = (
        configure_swarm(make_swarm(nx.star_graph(2)), sequence).run(run_mission) for sequence in ((), graphs)
    )
    assert all(outcome.result == bytes(10_000) for outcome in changing.outcomes.values())
    assert [run.get_counter("broadcast_bytes") // 10_000 for run in (fixed, changing)] == [1, 2]
    assert fixed.get_counter("rounds") < 10 < changing.get_counter("rounds")


def test_link_uptime_is_symmetric_and_independent():
    def sample_link(agent, peer, seed=3):
        schedule = LinkSchedule(agent, seed, 0.7)
        return np.array([bool(schedule.filter_peers([peer], round_)) for round_ in range(1, 4001)])

    is_up = sample_link(2, 5)
    np.testing.assert_array_equal(is_up, sample_link(5, 2))
    assert is_up.mean() == pytest.approx(0.7, abs=0.025)
    for other in sample_link(2, 6), sample_link(2, 5, seed=4), np.roll(is_up, 1):
        assert (is_up & other).mean() == pytest.approx(0.49, abs=0.03)
