import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmsbl.protocols.core.errors import GaveUp
from swarmsbl.protocols.core.requests import Exchange
from swarmsbl.protocols.encoding.payloads import MAXIMUM
from swarmsbl.protocols.plugins.registry import PROTOCOLS

GRAPHS = {
    "single": nx.empty_graph(1),
    "pair": nx.path_graph(2),
    "complete": nx.complete_graph(10),
    "ring": nx.cycle_graph(10),
    "line": nx.path_graph(8),
    "star": nx.star_graph(7),
    "barbell": nx.barbell_graph(4, 1),
}
SMALL_GRAPHS = GRAPHS | {  # the cost of gossip on a sparse graph grows with the cube of its size
    "complete": nx.complete_graph(6),
    "ring": nx.cycle_graph(6),
    "line": nx.path_graph(5),
    "star": nx.star_graph(4),
    "barbell": nx.barbell_graph(3, 0),
}


def build_connected_graph(agent_count, seed):
    """Return a random connected graph of `agent_count` nodes."""
    graph = nx.gnp_random_graph(agent_count, 0.2, seed)
    graph.add_edges_from(nx.random_labeled_tree(agent_count, seed=seed).edges)
    return graph


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("graph", SMALL_GRAPHS)
def test_every_protocol_computes_true_sum(make_swarm, protocol, graph):
    run = make_swarm(SMALL_GRAPHS[graph], protocol).run()
    assert len(run.outcomes) == len(SMALL_GRAPHS[graph])
    assert run.compute_max_error() <= (1e-14 if protocol == "tree" else 1e-9)
    assert run.get_counter("repair_bytes") == 0


@given(st.integers(2, 6), st.integers(0, 10**6), st.sampled_from(list(PROTOCOLS)), st.integers(1, 12))
def test_tolerance_bounds_true_error(make_swarm, agent_count, seed, protocol, digits):
    assert (
        make_swarm(build_connected_graph(agent_count, seed), protocol, seed, tolerance=10.0**-digits)
        .run()
        .compute_max_error()
        <= 10.0**-digits
    )


@given(st.integers(2, 30), st.integers(0, 10**6))
def test_tree_results_are_bit_identical_and_each_input_is_sent_once(make_swarm, agent_count, seed):
    run = make_swarm(build_connected_graph(agent_count, seed), seed=seed).run()
    assert len(set(run.get_result_bytes())) == 1
    assert agent_count * 48 <= run.get_counter("values") <= 2 * (agent_count - 1) * 48
    assert not any(counters.dropped for counters in run.counters)


@pytest.mark.parametrize(("graph", "broadcast_count"), [("complete", 10), ("ring", 17)])
def test_tree_minimizes_broadcast_count(make_swarm, graph, broadcast_count):
    assert make_swarm(GRAPHS[graph]).run().get_counter("values") == broadcast_count * 48


@pytest.mark.parametrize("graph", ["complete", "ring", "line", "star", "barbell"])
# The offset 0 gives dissimilar inputs, as from few readings, and 5 gives similar ones.
@pytest.mark.parametrize(("tolerance", "offset"), [(1e-3, 0), (1e-3, 5), (1e-9, 5)])
def test_average_round_count_is_near_oracle(make_swarm, graph, tolerance, offset):
    graph = GRAPHS[graph]
    run = make_swarm(graph, "average", tolerance=tolerance)
    run.inputs = [[parts[0] + offset] for parts in run.inputs]
    adjacency = nx.to_numpy_array(graph, nodelist=range(len(graph)))
    degree = adjacency.sum(axis=1)
    weights = adjacency / (1 + np.maximum.outer(degree, degree))
    weights += np.diag(1 - weights.sum(axis=1))
    rows, oracle_rounds = np.array([parts[0] for parts in run.inputs]), 0
    mean = rows.mean(axis=0)
    while np.linalg.norm(rows - mean, axis=1).max() > tolerance * np.linalg.norm(mean):
        rows, oracle_rounds = weights @ rows, oracle_rounds + 1
    run.run()
    assert run.compute_max_error() <= tolerance
    assert oracle_rounds <= run.get_counter("rounds") <= 1.5 * oracle_rounds + 2 * nx.diameter(graph)
    assert run.get_counter("values") == run.get_counter("rounds") * len(graph) * 40


def test_chebyshev_is_three_times_faster_than_average(make_swarm):
    average_rounds, chebyshev_rounds = (
        make_swarm(GRAPHS["ring"], name).run().get_counter("rounds") for name in ("average", "chebyshev")
    )
    assert average_rounds >= 3 * chebyshev_rounds


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_sum_terminates_on_cancelling_or_zero_inputs(make_swarm, protocol):
    def run_mission(swarm):
        return {"total": (yield from swarm.sum([[swarm.me - 2.0], [0.0, 0.0]]))}

    for outcome in make_swarm(nx.path_graph(5), protocol).run(run_mission).outcomes.values():
        assert np.abs(np.concatenate(outcome.result["total"])).max() < 1e-11


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("loss", [0, 0.3])
def test_consecutive_collectives_return_correct_results(make_swarm, protocol, loss):
    def run_mission(swarm):
        rows = yield from swarm.gather([swarm.me, -swarm.me])
        sums = []
        for power in range(3):
            sums += yield from swarm.sum([swarm.me**power])
        first = yield from swarm.adopt([swarm.me + 0.5])
        local_values = {0: [-np.inf, 1, -np.inf, 2, -np.inf], 3: [3] + [-np.inf] * 4}.get(
            swarm.me, [-np.inf] * 5
        )
        trimmed = yield from swarm.allreduce(np.array(local_values), MAXIMUM)
        assert trimmed.tolist() == [3, 1, -np.inf, 2, -np.inf]
        assert (yield from swarm.broadcast_bytes(b"first" * (swarm.me == 0))) == b"first"
        swarm.update_links([peer for peer in swarm.members if abs(peer - swarm.me) == 1], swarm.members)
        sums += yield from swarm.sum([1.0])
        return {"rows": rows, "sums": sums, "first": first}

    graph = nx.cycle_graph(5)
    for outcome in make_swarm(graph, protocol, loss=loss).run(run_mission).outcomes.values():
        assert outcome.result["rows"].tolist() == [[agent, -agent] for agent in range(5)]
        assert outcome.result["sums"] == pytest.approx([5, 10, 30, 5], rel=1e-9)
        assert outcome.result["first"] == 0.5


@given(st.integers(3, 7), st.integers(0, 10**6), st.sampled_from([0, 0.3]))
def test_push_sum_converges_on_directed_links(make_swarm, agent_count, seed, loss):
    graph = nx.gnp_random_graph(agent_count, 0.25, seed, directed=True)
    nx.add_cycle(graph, range(agent_count))
    assert make_swarm(graph, "push-sum", seed, tolerance=1e-6, loss=loss).run().compute_max_error() <= 1e-6


def test_deadlock_is_reported(make_swarm):
    def run_mission(swarm):
        yield Exchange(1, hear=swarm.place.hears)

    with pytest.raises(GaveUp, match="deadlock"):
        make_swarm(nx.path_graph(2)).run(run_mission)
