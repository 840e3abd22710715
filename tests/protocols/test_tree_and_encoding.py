"""Tests of the spanning tree and of its payloads: compressed integers, byte blocks and tables."""

import zlib

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmsbl.protocols.consensus import spanning_tree
from swarmsbl.protocols.consensus.spanning_tree import build_spanning_tree, compute_tree_node
from swarmsbl.protocols.core.errors import GaveUp
from swarmsbl.protocols.core.requests import Message
from swarmsbl.protocols.encoding.integer_codec import LatticeCodec
from swarmsbl.protocols.encoding.integer_sums import TableSum
from swarmsbl.protocols.encoding.payloads import Reduction
from swarmsbl.protocols.encoding.table_codec import decode_table, encode_table
from swarmsbl.protocols.link.settings import EndpointSettings
from swarmsbl.protocols.link.wire import InvalidFrameError
from swarmsbl.protocols.plugins.registry import PROTOCOLS
from swarmsbl.protocols.simulation.network import MemoryNetwork


def shuffle_node_ids(graph, seed):
    return nx.relabel_nodes(
        graph, dict(zip(graph, np.random.default_rng(seed).permutation(len(graph)).tolist(), strict=True))
    )


def build_sparse_graph(agent_count, seed):
    graph = nx.gnp_random_graph(agent_count, 1 / agent_count, seed)
    nx.add_path(graph, range(agent_count))
    return shuffle_node_ids(graph, seed)


def test_ring_of_1000_agents_needs_at_most_6_messages_per_agent(make_swarm):
    run = make_swarm(nx.cycle_graph(1000), size=1).run()
    assert run.get_counter("messages") <= 6000
    assert run.compute_max_error() < 1e-13


@pytest.mark.parametrize(
    "build_graph",
    [
        nx.path_graph,
        lambda agent_count: nx.grid_2d_graph(agent_count // 10, 10),
        lambda agent_count: shuffle_node_ids(nx.cycle_graph(agent_count), 0),
    ],
    ids=["line", "grid", "shuffled ring"],
)
def test_message_count_is_linear_in_link_count(make_swarm, build_graph):
    graphs = (
        nx.convert_node_labels_to_integers(build_graph(agent_count), ordering="sorted")
        for agent_count in (80, 320)
    )
    small_count, large_count = (make_swarm(graph, size=1).run().get_counter("messages") for graph in graphs)
    assert large_count < 5 * small_count


def test_50_agents_need_no_component_merging(make_swarm):
    assert make_swarm(nx.star_graph(49)).run().get_counter("rounds") == 3


@given(st.integers(2, 25), st.integers(0, 10**6), st.sampled_from([0, 0.2]))
def test_component_merging_is_independent_of_timing(make_swarm, agent_count, seed, loss):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spanning_tree, "MAX_WAIT_MESSAGES", 0)
        baseline = make_swarm(build_sparse_graph(agent_count, seed), seed=seed).run()
        impaired = make_swarm(build_sparse_graph(agent_count, seed), seed=seed, loss=loss, jitter_ms=5).run()
    assert baseline.compute_max_error() < 1e-13
    assert len({*baseline.get_result_bytes(), *impaired.get_result_bytes()}) == 1
    assert baseline.get_counter("values") <= 2 * (agent_count - 1) * 48
    assert not any(counters.dropped for counters in baseline.counters)


@given(
    st.integers(0, 3), st.integers(0, 10**6), st.sampled_from([1, 2**8, 2**40, 2**63 - 1]), st.floats(0, 1)
)
def test_lattice_codec_round_trips_exactly(axis_count, seed, max_magnitude, density):
    rng = np.random.default_rng(seed)
    points = np.argwhere(rng.random([6] * axis_count) < density) - 3 if axis_count else np.empty((9, 0), int)
    points = rng.permutation(points)
    for values in (
        rng.integers(-max_magnitude, max_magnitude, len(points)),
        (points**3).sum(axis=1) * max_magnitude,
    ):
        codec = LatticeCodec(points)
        np.testing.assert_array_equal(codec.decode(codec.encode(values)), values)


def test_lattice_codec_compresses_zeros_and_smooth_values():
    codec, (x, y) = LatticeCodec.for_grid((100, 100)), np.indices((100, 100))
    gaussian = np.rint(1e5 * np.exp(-((x - 50) ** 2 + (y - 50) ** 2) / 800)).astype(np.int64)
    assert len(codec.encode(0 * gaussian)) == 1
    assert len(codec.encode(gaussian * (gaussian > 99_000))) < 200
    assert 8 * len(codec.encode(gaussian)) < 4.5 * gaussian.size  # versus 17 bits uncompressed


def test_decompression_bomb_is_rejected():
    compressor = zlib.compressobj(wbits=-15)
    with pytest.raises(InvalidFrameError) as raised:
        LatticeCodec.for_list(100).decode(b"\x01" + compressor.compress(bytes(10**7)) + compressor.flush())
    assert raised.value.reason == "oversized"


@given(st.integers(0, 200), st.binary(max_size=3), st.integers(0, 3))
def test_corrupt_encoding_raises_only_invalid_frame_error(offset, inserted, deleted_count):
    codec = LatticeCodec.for_grid((9, 9))
    encoded = codec.encode(np.arange(81) ** 3 % 1000)
    try:
        assert codec.decode(encoded[:offset] + inserted + encoded[offset + deleted_count :]).shape == (81,)
    except InvalidFrameError as error:
        assert error.reason in ("malformed", "oversized")


@given(
    st.sampled_from(PROTOCOLS.list_builtin_names()),
    st.integers(1, 9),
    st.integers(0, 10**6),
    st.sampled_from([0, 0.2]),
)
def test_integer_sum_and_allgather_are_exact(make_swarm, protocol, agent_count, seed, loss):
    rng = np.random.default_rng(seed)
    integers = rng.integers(-1000, 1000, (agent_count, 4, 5))
    blocks = {agent: rng.bytes(rng.integers(0, 30)) for agent in range(agent_count)}

    def run_mission(swarm):
        bounds = np.full((4, 5), 1000 * agent_count)
        total = yield from swarm.allreduce(integers[swarm.me], TableSum(-bounds, bounds))
        return total, (yield from swarm.allgather(blocks[swarm.me]))

    for outcome in (
        make_swarm(build_sparse_graph(agent_count, seed), protocol, seed, loss=loss)
        .run(run_mission)
        .outcomes.values()
    ):
        total, gathered_blocks = outcome.result
        np.testing.assert_array_equal(total, integers.sum(axis=0))
        assert gathered_blocks == blocks


@pytest.mark.parametrize(
    ("graph", "broadcast_count"), [(nx.complete_graph(10), 10), (nx.cycle_graph(10), 82)]
)
def test_allgather_needs_no_more_broadcasts_than_flooding(make_swarm, graph, broadcast_count):
    run = make_swarm(graph).run(lambda swarm: swarm.allgather(bytes(10_000)))
    assert run.get_counter("broadcast_bytes") // 10_000 == broadcast_count


@pytest.mark.parametrize("protocol", PROTOCOLS.list_builtin_names())
def test_any_returns_elementwise_or(make_swarm, protocol):
    run = make_swarm(nx.cycle_graph(4), protocol).run(
        lambda swarm: swarm.allreduce_any(np.arange(8001) % 7 == swarm.me)
    )
    for outcome in run.outcomes.values():
        np.testing.assert_array_equal(outcome.result, np.arange(8001) % 7 < 4)
    assert protocol == "push-sum" or run.get_counter("broadcast_bytes") < 7000


def test_oversized_payload_is_dropped_and_counted(make_swarm):
    class CompressedSum(Reduction):
        def combine(self, left, right):
            return left + right

        def encode(self, value):
            return Message(np.frombuffer(LatticeCodec.for_list(len(value)).encode(value), np.uint8))

        def decode(self, message, like):
            return LatticeCodec.for_list(len(like)).decode(message.values.tobytes())

        emulate_allreduce = None

    def run_mission(swarm):
        return swarm.allreduce(np.ones(10**6 if swarm.me else 10, np.int64), CompressedSum())

    run = make_swarm(nx.path_graph(2))
    with pytest.raises(GaveUp):
        run.run(run_mission)
    assert run.network.counters[0].dropped["oversized"] >= 1


@given(
    st.integers(0, 10**6), st.integers(0, 40), st.sampled_from([None, 0, 3]), st.sampled_from([0, 1e-3, 7])
)
def test_table_round_trips_within_half_step(seed, row_count, decimals, step):
    table = np.random.default_rng(seed).normal([0, 5e6, -1], [100, 1e3, 1e-3], (row_count, 3))
    table = table if decimals is None else table.round(decimals)
    table[:, 0] = np.random.default_rng(seed).permutation(row_count) * 21
    decoded = decode_table(encode_table(table, [step] * 3), 3)
    assert (
        np.abs(decoded[decoded[:, 0].argsort()] - table[table[:, 0].argsort()]).max(initial=0) <= step * 0.501
    )


def test_table_with_one_decimal_needs_under_10_bits_per_value():
    table = np.random.default_rng(0).uniform(0, 100, (1000, 3)).round(1)
    assert len(encode_table(table, [0] * 3)) < 1000 * 3 * 10 / 8


@given(st.integers(0, 10**6), st.integers(1, 12))
def test_compute_tree_node_matches_build_spanning_tree(seed, agent_count):
    graph = nx.compose(
        nx.gnp_random_graph(agent_count, 0.3, seed), nx.random_labeled_tree(agent_count, seed=seed)
    )
    links = [tuple(sorted(graph[agent])) for agent in range(agent_count)]

    def run_mission(swarm):
        built, computed = (yield from build_spanning_tree(swarm.place)), compute_tree_node(swarm.place, links)
        return [(node.parent, sorted(node.children), node.degrees) for node in (built, computed)]

    settings = [EndpointSettings(agent_id, agent_count, peers, peers) for agent_id, peers in enumerate(links)]
    for outcome in MemoryNetwork(settings, [run_mission] * agent_count).run().values():
        assert outcome.result[0] == outcome.result[1]
