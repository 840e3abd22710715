"""Tests of secure aggregation, on the frames of the in-memory network."""

import math
import os
from collections import defaultdict
from hashlib import blake2b
from itertools import combinations
from random import Random

import networkx as nx
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from fault_injection import AgentCrash, FaultyNetwork
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from swarmsbl.protocols.core.errors import GaveUp
from swarmsbl.protocols.core.requests import Message
from swarmsbl.protocols.encoding.integer_sums import BigIntegerSum, TableSum
from swarmsbl.protocols.link.settings import EndpointSettings, RadioSettings
from swarmsbl.protocols.link.wire import InvalidFrameError, Packet, decode_frame
from swarmsbl.protocols.masking.pairwise_masks import PairwiseMasks
from swarmsbl.protocols.masking.residues import ResidueCodec, SummaryCodec

GRAPHS = {
    "ring": nx.cycle_graph(7),
    "line": nx.path_graph(6),
    "star": nx.star_graph(6),
    "star with a leaf as root": nx.relabel_nodes(nx.star_graph(6), {0: 3, 3: 0}),
    "grid": nx.convert_node_labels_to_integers(nx.grid_2d_graph(3, 3)),
    "complete": nx.complete_graph(7),
}
SHARE_BYTES = 41
"""No other message has this length."""
SHARE_SUM = BigIntegerSum([8 * SHARE_BYTES - 1])
MODULUS = 256**SHARE_BYTES


class RecordingNetwork(FaultyNetwork):
    """Runs `mission` with masks on `graph`, and records every packet that an eavesdropper receives."""

    def __init__(self, graph, mission, get_random_bytes=os.urandom, faults=(), **radio):
        neighbours = [tuple(sorted(graph[agent])) for agent in range(len(graph))]
        options = {"secure_aggregation": True, "radio": RadioSettings(**radio)}
        endpoint_settings = [
            EndpointSettings(agent, len(graph), peers, peers, **options)
            for agent, peers in enumerate(neighbours)
        ]
        super().__init__(endpoint_settings, [mission] * len(graph), None, get_random_bytes, faults=faults)
        self.packets = []
        self.results = [outcome.result for outcome in self.run().values()]
        self.message_count = sum(counters.messages for counters in self.counters)

    def deliver_frame(self, sender, receiver, frame):
        header, body = decode_frame(frame.to_parts(receiver), 0)
        if isinstance(header, Packet):
            self.packets.append((header, receiver, bytes(body)))
        super().deliver_frame(sender, receiver, frame)

    def list_bodies(self, sender):
        return [body for header, _, body in self.packets if header.sender == sender]


@pytest.fixture
def partner_keys(monkeypatch):
    """Return a mapping that receives each agent's partners' public keys, by its own public key."""
    keys, add_partners = {}, PairwiseMasks.add_partners

    def record_partners(masks, public_keys):
        keys[masks.public_key] = public_keys
        add_partners(masks, public_keys)

    monkeypatch.setattr(PairwiseMasks, "add_partners", record_partners)
    return keys


def sum_agent_ids(swarm):
    return swarm.allreduce([1000 + swarm.me], SHARE_SUM)


def sum_rows(shares, bounds=None):
    """Return the total of the rows of `shares`, one per agent of a line, and the run's message count."""
    network = RecordingNetwork(
        nx.path_graph(len(shares)), lambda swarm: swarm.sum([shares[swarm.me]], bounds)
    )
    assert len({total.tobytes() for (total,) in network.results}) == 1
    return network.results[0][0], network.message_count


def test_leaf_message_is_uniform_new_in_each_run_and_of_fixed_length():
    total = np.random.default_rng(0).integers(0, 100, (2000, 2))
    reduction, bodies = TableSum(0, np.full(total.shape, 1000)), []
    for seed, leaf_share in enumerate([0 * total, 0 * total, total // 2, total]):
        shares = [total - leaf_share, 0 * total, leaf_share]
        network = RecordingNetwork(
            nx.path_graph(3),
            lambda swarm, shares=shares: swarm.allreduce(shares[swarm.me], reduction),
            Random(seed).randbytes,
        )
        assert all(np.array_equal(result, total) for result in network.results)
        bodies.append(network.list_bodies(2))
        octet_counts = np.bincount(np.frombuffer(bodies[-1][-1], np.uint8), minlength=256)
        assert stats.chisquare(octet_counts).pvalue > 1e-3
    assert len({tuple(map(len, run_bodies)) for run_bodies in bodies}) == 1
    assert len({run_bodies[-1] for run_bodies in bodies}) == len(bodies)


@pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
def test_one_agent_with_all_traffic_unmasks_only_the_sum_of_all_others(graph, partner_keys):
    private_keys = {}

    def generate_key(byte_count):
        key = X25519PrivateKey.from_private_bytes(key_bytes := os.urandom(byte_count))
        private_keys[key.public_key().public_bytes_raw()] = key
        return key_bytes

    network = RecordingNetwork(graph, sum_agent_ids, generate_key)
    public_keys = {
        header.sender: body[:32] for header, _, body in reversed(network.packets) if body[:32] in private_keys
    }
    # An agent's masked share is what it sent, less what it received. The root sends the total.
    masked_shares = defaultdict(int, {0: network.results[0][0]})
    for header, receiver, body in network.packets:
        if len(body) == SHARE_BYTES:
            masked_shares[header.sender] += int.from_bytes(body, "little")
            masked_shares[receiver] -= int.from_bytes(body, "little")
    for adversary, own_key in public_keys.items():
        views = {agent: masked_shares[agent] for agent in graph if agent != adversary}
        for agent in views:
            if (key := public_keys[agent]) in partner_keys[own_key]:
                secret = private_keys[own_key].exchange(private_keys[key].public_key())
                stream_key = blake2b(secret + min(key, own_key) + max(key, own_key), digest_size=32).digest()
                cipher = Cipher(algorithms.ChaCha20(stream_key, bytes(16)), None).encryptor()
                mask = int.from_bytes(cipher.update(bytes(SHARE_BYTES)), "little")
                views[agent] += -mask if key < own_key else mask
        unmasked_groups = [
            group
            for size in range(1, len(graph))
            for group in combinations(views, size)
            if sum(views[agent] - 1000 - agent for agent in group) % MODULUS == 0
        ]
        assert unmasked_groups == [tuple(views)]


@pytest.mark.parametrize(
    "graph",
    [nx.star_graph(40), nx.complete_graph(20), nx.cycle_graph(60)]
    + [nx.random_labeled_tree(12, seed=seed) for seed in range(10)],
)
def test_partner_graph_is_sparse_symmetric_and_biconnected(graph, partner_keys):
    RecordingNetwork(graph, sum_agent_ids)
    partners = nx.DiGraph(partner_keys)
    assert len(partners) == len(graph)
    assert nx.reciprocity(partners) == 1
    assert nx.is_biconnected(partners.to_undirected())
    assert max(map(len, partner_keys.values())) <= 6


def test_keys_take_under_1_kb_on_a_ring_of_ten():
    def count_bytes(sum_count):
        def run_mission(swarm):
            yield from swarm.maximum(0)
            for _ in range(sum_count):
                yield from sum_agent_ids(swarm)

        counters = RecordingNetwork(nx.cycle_graph(10), run_mission).counters
        return sum(agent_counters.broadcast_bytes for agent_counters in counters)

    assert 2 * count_bytes(1) - count_bytes(2) - count_bytes(0) < 1000


def test_no_keystream_repeats_after_restart_and_retransmissions_are_identical():
    def run_mission(swarm):
        for _ in range(4):
            total = yield from swarm.allreduce([0], SHARE_SUM)
        return total

    network = RecordingNetwork(
        nx.cycle_graph(5), run_mission, faults=[AgentCrash(70, 2, is_detected=True)], loss=0.2
    )
    copies = defaultdict(list)
    for header, _, body in network.packets:
        if len(body) == SHARE_BYTES:
            copies[header.sender, header.failures, header.key].append(body)
    assert network.results == [[0]] * 4
    assert len({failures for _, failures, _ in copies}) == 2
    assert max(map(len, copies.values())) > 1
    assert all(len(set(bodies)) == 1 for bodies in copies.values())
    blocks = [bodies[0][start : start + 8] for bodies in copies.values() for start in range(SHARE_BYTES - 7)]
    assert len(set(blocks)) == len(blocks)


def test_invalid_public_key_fails_with_its_cause():
    with pytest.raises(GaveUp, match="invalid X25519 public key"):
        PairwiseMasks(os.urandom(32)).add_partners([bytes(32)])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[st.floats(-1e307, 1e307)] * 3), min_size=2, max_size=5))
def test_float_sum_is_accurate_at_any_scale(rows):
    shares = np.array(rows)
    total, _ = sum_rows(shares)
    expected = [math.fsum(column) for column in shares.T]
    assert np.abs(total - expected).max() <= 2e-15 * np.abs(shares).max(axis=1).sum()


def test_each_part_has_its_own_scale():
    scales, shares = [1e-300, 1e-9, 0, 1, 1e300], np.random.default_rng(0).standard_normal((4, 6))
    network = RecordingNetwork(
        nx.cycle_graph(4), lambda swarm: swarm.sum([*np.outer(scales, shares[swarm.me]), []])
    )
    *totals, empty_total = network.results[0]
    assert empty_total.size == 0
    for total, scale in zip(totals, scales, strict=True):
        assert np.abs(total - scale * shares.sum(axis=0)).max() <= 1e-14 * scale


def test_non_finite_entries_propagate_as_in_float_addition():
    shares = np.array([[1, np.inf, np.inf, np.nan, 0], [2, 1, -np.inf, 1, -np.inf], [3, np.inf, 1, 1, 1]])
    for bounds in (None, [10]):
        np.testing.assert_array_equal(sum_rows(shares, bounds)[0], [6, np.inf, np.nan, np.nan, -np.inf])
    assert sum_rows(np.full((3, 1), 1e308))[0] == np.inf


def test_bounds_scale_each_entry_and_save_the_scale_round():
    scales = np.array([1e-200, 1, 0, 1e200])
    shares = np.random.default_rng(0).random((3, 4)) * scales
    total, message_count = sum_rows(shares, [3 * scales])
    np.testing.assert_allclose(total, shares.sum(axis=0), rtol=1e-15)
    assert message_count < sum_rows(np.ones((3, 4)))[1]


def test_share_above_its_bound_falls_back_and_reveals_no_partial_total():
    shares = np.array([[1.0], [2.0], [1e6]])
    network = RecordingNetwork(nx.path_graph(3), lambda swarm: swarm.sum([shares[swarm.me]], [4]))
    assert network.results == [[1_000_003]] * 3
    assert network.list_bodies(0)[2] == b""  # after the two messages with keys


def test_sum_bounds_are_within_a_factor_of_four():
    values = np.random.default_rng(0).random((5, 1)) * [0, 1e-300, 1e-17, 1e-16, 1, 1e15]
    for shares in (values, 1e200 * values):
        (bounds, *_) = RecordingNetwork(
            nx.path_graph(5), lambda swarm, shares=shares: swarm.find_sum_bounds(shares[swarm.me])
        ).results
        assert (shares.sum(axis=0) <= bounds).all()
        assert (bounds <= 4 * shares.sum(axis=0)).all()


def test_repeated_sums_reuse_their_scale_until_it_no_longer_fits():
    shares = 1 + np.random.default_rng(0).random((3, 8))

    def count_messages(scales):
        def run_mission(swarm):
            for scale in scales:
                (total,) = yield from swarm.sum([scale * shares[swarm.me]])
                np.testing.assert_allclose(total, scale * shares.sum(axis=0), rtol=1e-15)

        return RecordingNetwork(nx.path_graph(3), run_mission).message_count

    assert count_messages([1, 1.5, 0.5, 0.1]) - count_messages([1]) == 3 * 4  # two up and two down in each
    count_messages([1, 1e9, 1e-9, 1e-100, 0, 0, 1, 0])


def test_messages_of_the_wrong_length_are_rejected():
    message = Message(np.zeros(3, np.uint8))
    with pytest.raises(InvalidFrameError):
        ResidueCodec(4).decode(message, 0)
    with pytest.raises(InvalidFrameError):
        SummaryCodec().decode(message, bytes(4))
