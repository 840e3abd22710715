"""Tests of packet loss, delay, crashes and invalid frames, on the in-memory network."""

import random
from functools import partial

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swarmsbl.protocols.link import wire
from swarmsbl.protocols.link.medium import GilbertElliottLoss
from swarmsbl.protocols.link.settings import Crash
from swarmsbl.protocols.plugins.registry import PROTOCOLS
from swarmsbl.protocols.simulation.network import MemoryNetwork

RING = nx.cycle_graph(6)
TOLERANCE = 1e-4
"""It halves the rounds of an iterative protocol. A lost or duplicated contribution gives 0.1 or more."""
SLOW_PROTOCOLS = ("push-sum", "pairwise", "choco")
"""Their cost on a ring grows with the cube of its size, and is several times that of the others."""


def build_ring(protocol):
    return nx.cycle_graph(4) if protocol in SLOW_PROTOCOLS else RING


@given(
    st.sampled_from(list(PROTOCOLS)),
    st.integers(0, 10**6),
    st.sampled_from([0.1, 0.3]),
    st.sampled_from([1, 4]),
    st.sampled_from([250e3, np.inf]),
)
def test_packet_loss_preserves_result_bits(make_swarm, protocol, seed, loss, burst, bits_per_second):
    radio = {"loss": loss, "burst": burst, "jitter_ms": 5, "delay_ms": 2, "bits_per_second": bits_per_second}
    graph = build_ring(protocol)
    lossy = make_swarm(graph, protocol, seed, tolerance=TOLERANCE, packet_bytes=200, **radio).run()
    assert len(lossy.outcomes) == len(graph)
    assert lossy.compute_max_error() <= TOLERANCE
    if protocol != "push-sum":
        baseline = make_swarm(graph, protocol, seed, tolerance=TOLERANCE).run()
        assert lossy.get_result_bytes() == baseline.get_result_bytes()
        assert (lossy.get_counter("values"), lossy.get_counter("rounds")) == (
            baseline.get_counter("values"),
            baseline.get_counter("rounds"),
        )


def test_only_lost_packets_are_retransmitted_and_all_bytes_are_counted(make_swarm):
    received_packets, duplicate_flags, sizes = set(), [], {}

    class RecordingNetwork(MemoryNetwork):
        def deliver_frame(self, sender, receiver, frame):
            header, _ = wire.decode_frame(frame.to_parts(receiver), 0)
            sizes[sender, header.sequence_number] = sum(map(len, frame.to_parts(receiver))), frame.purpose
            counters = self.endpoints[receiver].counters
            previous_lost_count = counters.packets_lost
            super().deliver_frame(sender, receiver, frame)
            if isinstance(header, wire.Packet):
                packet_id = sender, receiver, header.key, header.index
                if frame.purpose == "repair":
                    duplicate_flags.append(packet_id in received_packets)
                if counters.packets_lost == previous_lost_count:
                    received_packets.add(packet_id)

    run = make_swarm(
        nx.path_graph(2), "tree", size=9000, network_factory=RecordingNetwork, loss=0.3, jitter_ms=20
    ).run()
    assert len(duplicate_flags) > 20
    assert not any(duplicate_flags)
    assert max(size for size, _ in sizes.values()) <= 1400
    assert run.get_counter("broadcast_bytes") == sum(size for size, _ in sizes.values())
    assert run.get_counter("repair_bytes") == sum(
        size for size, purpose in sizes.values() if purpose == "repair"
    )


@pytest.mark.parametrize("burst", [1, 8])
def test_burst_length_preserves_loss_rate(burst):
    loss_model = GilbertElliottLoss(0.2, burst, "seed")
    is_lost = np.array([loss_model.sample_loss() for _ in range(100_000)])
    assert is_lost.mean() == pytest.approx(0.2, abs=0.015)
    assert is_lost.sum() / np.sum(is_lost[1:] & ~is_lost[:-1]) == pytest.approx(burst / 0.8, rel=0.1)


def test_consensus_time_matches_bit_rate_and_delay(make_swarm):
    run = make_swarm(nx.path_graph(2), size=10_000, bits_per_second=250e3, delay_ms=100).run()
    expected = 8 * run.get_counter("broadcast_bytes") / 250e3 + 2 * 0.1
    assert run.outcomes[1].consensus_s == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("loss", [0, 0.1])
def test_airtime_longer_than_timeout_excludes_no_agent(make_swarm, loss):
    run = make_swarm(nx.path_graph(4), size=20_000, bits_per_second=9600, loss=loss).run()
    assert run.outcomes[3].consensus_s > 600
    assert [outcome.members for outcome in run.outcomes.values()] == [(0, 1, 2, 3)] * 4


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("loss", [0, 0.2])
def test_sum_is_correct_after_crash_of_any_agent_at_any_round(make_swarm, protocol, loss):
    graph = nx.cycle_graph(4)
    build_swarm = partial(make_swarm, graph, protocol, size=3, tolerance=TOLERANCE)
    rounds = build_swarm().run().get_counter("rounds")
    crashed_agent_included = set()
    for agent in graph:
        # Each round has a crash under one value of `loss` in a slow protocol, and under both in the others.
        stride = 1 if protocol == "tree" else 8 if protocol in SLOW_PROTOCOLS else 4
        for round_ in range((agent + stride // 2 * bool(loss)) % stride, rounds + 2, stride):
            run = build_swarm(round_, loss=loss, crash=(Crash(agent, round_),)).run()
            assert set(run.outcomes) == set(graph) - {agent}
            assert run.compute_max_error() <= TOLERANCE
            (members,) = {outcome.members for outcome in run.outcomes.values()}
            assert set(members) >= set(run.outcomes)
            crashed_agent_included.add(agent in members)
    assert False in crashed_agent_included


@pytest.mark.parametrize("protocol", PROTOCOLS)
@settings(max_examples=4)
@given(st.integers(0, 10**6), st.sampled_from([0, 0.2]), st.data())
def test_each_component_computes_true_sum_after_multiple_crashes(make_swarm, protocol, seed, loss, data):
    graph = nx.connected_watts_strogatz_graph(8, 2, 0.3, seed=seed)
    crashes = data.draw(
        st.lists(st.builds(Crash, st.integers(0, 7), st.integers(0, 25)), min_size=1, max_size=3)
    )
    run = make_swarm(
        graph, protocol, seed, size=3, tolerance=TOLERANCE, loss=loss, jitter_ms=3, crash=tuple(crashes)
    ).run()
    assert set(run.outcomes) == set(graph) - {crash.agent for crash in crashes}
    assert run.compute_max_error() <= TOLERANCE
    for component in nx.connected_components(graph.subgraph(run.outcomes)):
        (members,) = {run.outcomes[agent].members for agent in component}
        assert set(members) >= component


@pytest.mark.parametrize("loss", [0, 0.3])
def test_crash_on_directed_links_leaves_strong_components(make_swarm, loss):
    ring = nx.cycle_graph(5, nx.DiGraph)
    run = make_swarm(ring, "push-sum", loss=loss, crash=(Crash(2, 3),)).run()
    assert [outcome.members for outcome in run.outcomes.values()] == [(0,), (1,), (3,), (4,)]
    ring.add_edge(1, 3)
    run = make_swarm(ring, "push-sum", loss=loss, crash=(Crash(2, 3),)).run()
    assert {outcome.members for outcome in run.outcomes.values()} == {(0, 1, 3, 4)}
    assert run.compute_max_error() <= 1e-9


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_silent_agent_is_excluded_after_timeout(make_swarm, protocol):
    class DroppingNetwork(MemoryNetwork):
        def deliver_frame(self, sender, receiver, frame):
            if sender != 0:
                super().deliver_frame(sender, receiver, frame)

    graph = build_ring(protocol)
    run = make_swarm(graph, protocol, network_factory=DroppingNetwork, deadline_s=5).run()
    assert {outcome.members for outcome in run.outcomes.values()} == {tuple(range(1, len(graph)))}
    assert run.compute_max_error() <= 1e-9
    assert 5 <= run.network.now < 6


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("size", [40, 900])
def test_invalid_frames_are_dropped_and_counted(make_swarm, protocol, size):
    rng = random.Random(0)
    oversized_body = memoryview(np.zeros(wire.MAX_MESSAGE_BYTES + 1, np.uint8))
    first_frames = {}

    class CorruptingNetwork(MemoryNetwork):
        def deliver_frame(self, sender, receiver, frame):
            parts = [bytes(component) for component in frame.to_parts(receiver)]
            flipped = [bytearray(component) for component in parts]
            flipped[-1][rng.randrange(2, len(flipped[-1])) if len(flipped[-1]) > 2 else 0] ^= (
                1 << rng.randrange(8)
            )
            stale_parts = first_frames.setdefault((sender, receiver), parts)
            truncated = [*parts[:-1], parts[-1][:-1]]
            for injected_parts in (
                [],
                [rng.randbytes(20)],
                truncated,
                [*map(bytes, flipped)],
                [parts[0], oversized_body],
                parts,
                parts,
                stale_parts,
            ):
                self.endpoints[receiver].receive_frame(injected_parts, self.now)

    build_swarm = partial(make_swarm, build_ring(protocol), protocol, size=size, tolerance=TOLERANCE)
    corrupted_run = build_swarm(network_factory=CorruptingNetwork).run()
    assert corrupted_run.get_result_bytes() == build_swarm().run().get_result_bytes()
    drop_reasons = {reason for counters in corrupted_run.counters for reason in counters.dropped}
    assert drop_reasons == {"malformed", "oversized", "repeated", "stale"}


@given(st.binary(max_size=40), st.binary(max_size=40), st.integers(0, 2**63))
def test_decoder_raises_only_invalid_frame_error(header, body, value_count):
    # A valid checksum lets the bytes reach the header decoder.
    parts = [wire.BROADCAST_TOPIC + wire.compute_checksum(header, body, 0) + header, body]
    for decode in (
        lambda: wire.decode_frame(parts, 0)[0].sender,
        lambda: (
            wire.unpack_body(
                body, wire.Packet(0, (), 0, 0, 0, 0, value_count, dtype_index=value_count % len(wire.DTYPES))
            ).values.size
        ),
    ):
        try:
            assert decode() >= 0
        except wire.InvalidFrameError as error:
            assert error.reason == "malformed"


def test_frame_with_different_run_id_is_malformed():
    beacon = wire.Beacon(1, (), 2, 3, 4)
    parts = [wire.BROADCAST_TOPIC + wire.encode_head(beacon, b"", run_id=7)]
    assert wire.decode_frame(parts, 7) == (beacon, b"")
    with pytest.raises(wire.InvalidFrameError):
        wire.decode_frame(parts, 8)
