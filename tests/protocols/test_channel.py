"""Tests of frame sizes, duty cycles and the shared channel, on the in-memory network."""

import math
from itertools import combinations, pairwise

import access as access_benchmark
import networkx as nx
import numpy as np
import pytest
from fault_injection import AgentCrash, FaultyNetwork
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from swarmsbl.protocols.channel.collisions import CollisionModel
from swarmsbl.protocols.channel.mac import Tdma
from swarmsbl.protocols.channel.sleep import ListenTimeCounter
from swarmsbl.protocols.endpoint.mission_endpoint import Endpoint
from swarmsbl.protocols.link import wire
from swarmsbl.protocols.link.presets import PRESETS, resolve_preset
from swarmsbl.protocols.link.settings import Neighbourhood, RadioSettings
from swarmsbl.protocols.simulation.network import MemoryNetwork

ACCESS_METHODS = ["csma", "aloha", "tdma"]


def build_radio_options(name="802.15.4", **overrides):
    """Return the radio settings of the preset `name` with `overrides`, as keyword arguments."""
    return {"preset": name} | PRESETS[name]._asdict() | overrides


def get_consensus_s(run):
    """Return the longest consensus time of any agent in `run`."""
    return max(outcome.consensus_s for outcome in run.outcomes.values())


def has_no_failures(run):
    """Return whether every agent in `run` finished without a failure."""
    return len(run.outcomes) == len(run.counters) and not any(
        outcome.failures for outcome in run.outcomes.values()
    )


class RecordingNetwork(MemoryNetwork):
    """Records the time, sender and frame of each transmission and each delivery."""

    def run(self):
        self.transmissions, self.deliveries = [], []
        return super().run()

    def _transmit_frame(self, sender, frame, *args):
        self.transmissions.append((self.now, sender, frame))
        super()._transmit_frame(sender, frame, *args)

    def deliver_frame(self, sender, receiver, frame):
        self.deliveries.append((self.now, sender, frame))
        super().deliver_frame(sender, receiver, frame)


@pytest.mark.parametrize(
    ("preset", "size", "expected_ms"),
    [("lora-sf7", 51, 102.7), ("lora-sf12", 51, 2465.8), ("802.15.4", 114, 4.192), ("wifi", 1500, 12.416)],
)
def test_preset_airtime_matches_reference(preset, size, expected_ms):
    assert 1000 * RadioSettings(**resolve_preset(preset, {})).compute_airtime_s(size) == pytest.approx(
        expected_ms, rel=5e-4
    )


@pytest.mark.parametrize("station_count", access_benchmark.NS3_RESULTS)
def test_csma_matches_ns3(station_count):
    (*fractions, elapsed_s, to_listener, to_station), (*expected, expected_s) = (
        access_benchmark.simulate_csma(station_count, 3),
        access_benchmark.NS3_RESULTS[station_count],
    )
    assert fractions == pytest.approx(expected, abs=0.05)
    assert elapsed_s == pytest.approx(expected_s, rel=0.1)
    expected_deliveries = access_benchmark.NS3_DELIVERIES[station_count]
    assert (to_listener, to_station) == pytest.approx(expected_deliveries, abs=0.05)


@pytest.mark.parametrize("load", [0.1, 0.5, 1])
def test_pure_aloha_success_rate_matches_theory(load):
    assert access_benchmark.simulate_aloha(load, 4000) == pytest.approx(math.exp(-2 * load), abs=0.025)


@given(st.integers(0, 999), st.lists(st.tuples(st.integers(0, 4), st.integers(0, 30), st.integers(1, 9))))
def test_without_capture_frames_collide_exactly_where_they_overlap(seed, frames):
    graph = nx.gnp_random_graph(5, 0.5, seed, directed=True)
    model = CollisionModel(5, RadioSettings(**resolve_preset("802.15.4", {"capture": False})), seed)
    sent = []
    for sender, start, length in sorted(frames, key=lambda frame: frame[1]):
        model.now = start
        sent.append(({sender, *graph[sender]}, set(range(start, start + length)), set()))
        sent[-1] += (model.begin_frame(sender, graph[sender], length),)
    for first, second in combinations(sent, 2):
        for frame in (first, second) if first[1] & second[1] else ():
            frame[2].update(first[0] & second[0])
    assert [model.end_frame(frame[3]) for frame in sent] == [frame[2] - {frame[3].sender} for frame in sent]
    for agent in graph:
        assert model.busy_s[agent] == len({time for frame in sent if agent in frame[0] for time in frame[1]})


@pytest.mark.parametrize("preset", ["802.15.4", "lora-sf12", "wifi"])
@pytest.mark.parametrize("loss", [0, 0.3])
def test_frames_fit_packet_size_and_middle_fragments_have_8_byte_headers(make_swarm, preset, loss):
    run = make_swarm(
        nx.path_graph(2),
        size=900,
        network_factory=RecordingNetwork,
        **build_radio_options(preset, access="separate", loss=loss),
    ).run()
    frames, limit = [frame for *_, frame in run.network.deliveries], PRESETS[preset].packet_bytes
    assert run.get_result_bytes() == make_swarm(nx.path_graph(2), size=900).run().get_result_bytes()
    assert max(frame.get_size(False) for frame in frames) == limit
    uplink_frames = [
        frame for _, sender, frame in run.network.deliveries if sender and frame.purpose == "protocol"
    ][1:]
    assert len(uplink_frames) > 4
    assert {frame.get_size(False) - len(frame.body) for frame in uplink_frames[1:-1]} == {8}
    assert run.get_counter("frames") == len(frames)
    airtime = sum(run.endpoint_settings[0].radio.compute_airtime_s(frame.get_size(False)) for frame in frames)
    assert run.get_counter("airtime_s") == pytest.approx(airtime)


@pytest.mark.parametrize("access", ["aloha", "tdma", "separate"])
def test_oversized_packet_uses_multiple_frames(make_swarm, access):
    simulation = make_swarm(nx.complete_graph(3), **build_radio_options("lora-sf12", access=access))
    simulation.endpoint_settings = [replace(agent, encrypted=True) for agent in simulation.endpoint_settings]
    assert has_no_failures(simulation.run())
    assert simulation.compute_max_error() < 1e-15
    assert (
        simulation.get_counter("frames")
        >= simulation.get_counter("broadcast_bytes") / 51
        > simulation.get_counter("messages")
    )
    assert access == "aloha" or not simulation.get_counter("collided_frames")


def test_corrupt_middle_fragment_is_rejected():
    head = wire.BROADCAST_TOPIC + wire.encode_head(
        wire.Fragment(1999, (), 0, 0, 0, 0, 9, 1, 3, first_fragment_number=7), b"body", 5
    )
    assert wire.decode_frame([head, b"body"], 5) == (wire.ShortHeader(1999, 8), b"body")
    for parts, run_id in (([head, b"bodx"], 5), ([head[:-1] + b"x", b"body"], 5), ([head, b"body"], 6)):
        with pytest.raises(wire.InvalidFrameError):
            wire.decode_frame(parts, run_id)


@settings(max_examples=16)
@given(
    st.sampled_from(["tree", "tree", "average", "chebyshev", "push-sum"]),
    st.sampled_from(list(PRESETS)),
    st.sampled_from(ACCESS_METHODS),
    st.sampled_from([0, 0.2]),
    st.integers(0, 10**6),
)
def test_contention_preserves_results_and_members(make_swarm, protocol, preset, access, loss, seed):
    graph = nx.connected_watts_strogatz_graph(5, 2, 0.5, seed=seed)
    swarm_args = graph, protocol, seed, 150 if protocol == "tree" else 3, 1e-2
    run = make_swarm(*swarm_args, **build_radio_options(preset, access=access, loss=loss)).run()
    assert has_no_failures(run)
    assert run.compute_max_error() <= 1e-2
    assert (
        protocol == "push-sum" or run.get_result_bytes() == make_swarm(*swarm_args).run().get_result_bytes()
    )
    assert access != "tdma" or not run.get_counter("collided_frames")


@pytest.mark.parametrize(
    ("access", "max_time_ratio", "max_airtime_ratio"),
    [("tdma", 1.3, 1), ("csma", 2.6, 1.5), ("aloha", 9, 2.5)],
)
def test_pacing_and_slot_borrowing_bound_time_and_airtime(
    make_swarm, access, max_time_ratio, max_airtime_ratio
):
    graph = nx.complete_graph(20)
    ideal_s = (
        make_swarm(graph, size=1100, **build_radio_options(access="separate")).run().get_counter("airtime_s")
    )
    run = make_swarm(graph, size=1100, **build_radio_options(access=access, guard_us=0, min_slot_us=0)).run()
    assert ideal_s < get_consensus_s(run) < max_time_ratio * ideal_s
    assert run.get_counter("airtime_s") < 1.001 * max_airtime_ratio * ideal_s


def test_lost_broadcast_causes_no_nack_implosion(make_swarm):
    """In the tree's first step, each agent needs a message from every other agent."""
    runs = [
        make_swarm(
            nx.complete_graph(30),
            seed=seed,
            size=12,
            network_factory=RecordingNetwork,
            **build_radio_options(),
        ).run()
        for seed in range(4)
    ]
    nacks = [frame for run in runs for *_, frame in run.network.deliveries if frame.is_still_needed]
    assert len(nacks) < 0.23 * sum(run.get_counter("packets_lost") for run in runs)


def test_duty_cycle_jitter_desynchronizes_colliding_agents(make_swarm):
    radio_options = build_radio_options("lora-sf7", duty_cycle_window_s=0)
    runs = [
        make_swarm(nx.complete_graph(4), seed=seed, size=1100, **radio_options).run() for seed in range(4)
    ]
    assert sum(run.get_counter("collided_frames") for run in runs) < 0.1 * sum(
        run.get_counter("frames") for run in runs
    )


@pytest.mark.parametrize("graph", [nx.cycle_graph(10), nx.complete_graph(10)], ids=["ring", "complete"])
@pytest.mark.parametrize(
    "radio_options",
    [
        {},
        {"loss": 0.1},
        build_radio_options(access="tdma"),
        build_radio_options(),
        build_radio_options("wifi"),
        build_radio_options("lora-sf7", duty_cycle_window_s=0),
        build_radio_options("lora-sf12", duty_cycle_window_s=0),
    ],
)
def test_estimate_air_bytes_matches_measured_bytes(make_swarm, graph, radio_options):
    initial_bytes, estimated_bytes = [], []

    def run_mission(swarm):
        yield from swarm.sum([0.0])
        initial_bytes.append(swarm.place.counters.broadcast_bytes)
        estimated_bytes.append(swarm.broadcast_count * swarm.place.estimate_air_bytes(8 * 300))
        yield from swarm.sum([np.ones(300)])

    simulation = make_swarm(graph, **radio_options)
    assert simulation.run(run_mission).get_counter("broadcast_bytes") - sum(initial_bytes) == pytest.approx(
        sum(estimated_bytes), rel=0.2
    )


def test_hidden_terminals_collide_without_link_timeout(make_swarm):
    """The leaves of a star cannot sense each other, and their messages outlast the link timeout."""
    run = make_swarm(nx.star_graph(6), size=3000, **build_radio_options(deadline_s=1)).run()
    assert has_no_failures(run)
    assert 0.2 < run.get_counter("collided_frames") / run.get_counter("frames") < 0.5


@pytest.mark.parametrize("access", [*ACCESS_METHODS, "separate"])
def test_duty_cycle_off_time_causes_no_link_timeout(make_swarm, access):
    run = make_swarm(
        nx.path_graph(3),
        size=100,
        network_factory=RecordingNetwork,
        **build_radio_options("lora-sf12", access=access, duty_cycle_window_s=0),
    ).run()
    assert has_no_failures(run)
    assert get_consensus_s(run) > 3600
    compute_airtime_s = run.endpoint_settings[0].radio.compute_airtime_s
    ends = [
        (time, compute_airtime_s(frame.get_size(False)))
        for time, sender, frame in run.network.deliveries
        if sender == 2
    ]
    if access != "separate":  # there a beacon may interrupt the off time, and extends it
        assert all(
            next_end - next_airtime_s >= end + 98.99 * airtime_s
            for (end, airtime_s), (next_end, next_airtime_s) in pairwise(ends)
        )
    assert max(counters.airtime_s for counters in run.counters) < 0.0105 * get_consensus_s(run)


@pytest.mark.parametrize("access", [*ACCESS_METHODS, "separate"])
def test_no_agent_exceeds_hourly_airtime_budget(make_swarm, access):
    """The middle agents are backlogged for hours with frames that one of their neighbours never receives."""
    radio_options = build_radio_options("lora-sf9", access=access, loss=0.3)
    run = make_swarm(nx.path_graph(4), size=1500, network_factory=RecordingNetwork, **radio_options).run()
    assert has_no_failures(run)
    assert get_consensus_s(run) > 3 * 3600
    compute_airtime_s = run.endpoint_settings[0].radio.compute_airtime_s
    frames = {
        (sender, time, compute_airtime_s(frame.get_size(False)))
        for time, sender, frame in run.network.transmissions
    }
    for agent in range(4):
        ends, airtimes = np.array([frame[1:] for frame in frames if frame[0] == agent]).T
        assert airtimes.sum() == pytest.approx(run.counters[agent].airtime_s)
        is_in_hour = (ends <= ends[:, None]) & (ends > ends[:, None] - 3600)
        assert 30 < (is_in_hour @ airtimes).max() <= 36
        assert np.diff(np.sort(ends)).max() < 1200  # beacons use the reserve


@pytest.mark.parametrize("access", ["tdma", "separate"])
def test_run_within_airtime_budget_is_not_delayed(make_swarm, access):
    limited_s, unlimited_s = (
        get_consensus_s(make_swarm(nx.complete_graph(4), size=200, **radio_options).run())
        for duty_cycle in (0.01, 1)
        for radio_options in [build_radio_options("lora-sf7", access=access, duty_cycle=duty_cycle)]
    )
    assert limited_s == pytest.approx(unlimited_s, rel=0.05)


@pytest.mark.parametrize("access", ACCESS_METHODS)
def test_undetected_crash_excludes_agent_on_shared_channel(make_swarm, access):
    def build_network(endpoint_settings, missions):
        return FaultyNetwork(endpoint_settings, missions, faults=[AgentCrash(2, 3, is_detected=False)])

    run = make_swarm(
        nx.complete_graph(4), network_factory=build_network, **build_radio_options("lora-sf7", access=access)
    ).run()
    assert {outcome.members for outcome in run.outcomes.values()} == {(0, 1, 2)}
    assert run.compute_max_error() < 1e-12


@pytest.mark.parametrize(("access", "is_slotted"), [("separate", False), ("csma", False), ("tdma", True)])
def test_push_sum_is_notified_of_lost_datagram_only_with_tdma(make_swarm, monkeypatch, access, is_slotted):
    bodies, handle_frame = [], Endpoint._handle_frame
    monkeypatch.setattr(
        Endpoint, "_handle_frame", lambda *args: bodies.append(args[2]) or handle_frame(*args)
    )
    ring = nx.cycle_graph(4, nx.DiGraph)
    run = make_swarm(
        ring, "push-sum", size=9, tolerance=1e-3, **build_radio_options(access=access, loss=0.2)
    ).run()
    assert run.compute_max_error() <= 1e-3
    assert run.get_counter("packets_lost") > 20
    assert any(body is None for body in bodies) == is_slotted


def test_listen_time_counts_guard_times_of_idle_owned_and_borrowed_slots():
    neighbourhoods = [Neighbourhood(agent, 2, (1 - agent,), (1 - agent,)) for agent in range(2)]
    radio = RadioSettings(**resolve_preset("802.15.4", {}))
    tdma = Tdma(CollisionModel(2, radio, 0), radio, 0, neighbourhoods)
    counter = ListenTimeCounter(tdma, neighbourhoods)
    for slot in (0, 1, 2):  # agent 0 owns the even slots
        tdma.last_slots[0] = slot
        counter.record_frame(0, [1], is_mobile=False)
    borrow_delay_us = 1100 + 128 + 192
    listen_times_us = [1e6 * counter.compute_listen_time_s(agent, 0.055) for agent in range(2)]
    assert listen_times_us == pytest.approx(
        [
            sum([0, 1100 + borrow_delay_us, 0, 2200, 0, 2200]),
            sum([1100, 1100 + borrow_delay_us, 1100, 2200 + borrow_delay_us, 2200, 0]),
        ]
    )


def test_timeline_sums_to_total_airtime(make_swarm):
    run = make_swarm(nx.complete_graph(5), size=500, **build_radio_options()).run()
    timeline = run.network.channel.log.build_timeline(5)
    mean_on_air = np.sum(list(timeline.on_air.values()), axis=0).mean()
    assert mean_on_air * timeline.seconds == pytest.approx(run.get_counter("airtime_s"), rel=1e-4)
    assert timeline.agents[0].rstrip("rbc ").endswith("p")
    assert any(timeline.on_air["collided"])
