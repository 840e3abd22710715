import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmsbl import BadInput
from swarmsbl.scenarios.config.schema import SwarmSettings
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan
from swarmsbl.scenarios.topologies import TOPOLOGIES, Topology, build_topology


def to_digraph(topology):
    return nx.DiGraph(dict(enumerate(topology.tells)))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("complete", nx.complete_graph(12)),
        ("ring", nx.cycle_graph(12)),
        ("line", nx.path_graph(12)),
        ("star", nx.star_graph(11)),
        ("grid", nx.grid_2d_graph(3, 4)),
        ("directed-ring", nx.cycle_graph(12, nx.DiGraph)),
    ],
)
def test_builtin_topologies_match_networkx(name, expected):
    assert nx.is_isomorphic(
        to_digraph(build_topology(12, SwarmSettings(topology=name), 0)), nx.DiGraph(expected)
    )


@given(st.sampled_from(list(TOPOLOGIES)), st.integers(1, 40), st.integers(0, 1000))
def test_builtin_topologies_are_strongly_connected(name, agent_count, seed):
    graph = to_digraph(build_topology(agent_count, SwarmSettings(topology=name), seed))
    assert len(graph) == agent_count
    assert nx.is_strongly_connected(graph)
    assert not nx.number_of_selfloops(graph)


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), max_size=20))
def test_find_components_matches_networkx(links):
    topology = Topology.of(8, links, two_way=False)
    assert set(map(frozenset, topology.find_components())) == set(
        map(frozenset, nx.strongly_connected_components(to_digraph(topology)))
    )


@pytest.fixture
def plan_from_edge_list(tmp_path):
    """Return a function that writes an edge list and builds the sinc plan on it, with `[swarm]` overrides."""

    def write_and_plan(text, **swarm):
        (tmp_path / "links.txt").write_text(text)
        overrides = {f"swarm.{key}": value for key, value in swarm.items()}
        return build_plan(load_scenario("sinc", {"swarm.topology": tmp_path / "links.txt", **overrides}))

    return write_and_plan


def test_disconnected_edge_list_error_lists_components(plan_from_edge_list):
    with pytest.raises(BadInput, match=r"2 parts are: 1-3; 7, 9\."):
        plan_from_edge_list("1 2\n2 3\n7 9\n")
    with pytest.raises(BadInput, match=r"2 parts are: 0, 1; 2\."):
        plan_from_edge_list("0 1\n", agents=3)


def test_links_are_bidirectional_unless_edge_list_is_directed(plan_from_edge_list):
    assert plan_from_edge_list("0 1\n1 2\n2 0\n").topology.tells == ((1, 2), (0, 2), (0, 1))
    for plan in (
        plan_from_edge_list("0 1\n1 2\n2 0\n", directed=True),
        plan_from_edge_list("0 1\n1 0\n1 2\n2 0\n"),
    ):
        assert plan.topology.tells[2] == (0,)
        assert plan.scenario.consensus.protocol == "push-sum"


def test_links_below_min_delivery_are_dropped(plan_from_edge_list):
    edge_list = "1 2 0.9\n2 1 0.5\n2 3 1\n3 2 0.3\n1 3 0.8\n3 1 0.05\n4 1 0.01\n"
    topology = plan_from_edge_list(edge_list).topology
    assert topology.tells == ((1,), (0, 2), (1,))
    assert list(topology.labels) == [1, 2, 3]
    assert topology.delivery == {(0, 1): 0.9, (1, 0): 0.5, (2, 1): 0.3}
    assert "left out agent(s) 4" in topology.warnings[0]
    assert plan_from_edge_list(edge_list, min_delivery=0.04).topology.tells == ((1, 2), (0, 2), (0, 1))
