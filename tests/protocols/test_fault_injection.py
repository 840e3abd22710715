"""Tests of slow radios, suspensions, connection resets and link failures, on the in-memory network."""

from collections import Counter

import networkx as nx
import numpy as np
import pytest
from fault_injection import AgentCrash, FaultyNetwork, FrameDrop, Outage, Pause, SlowWork
from schedules import check_schedule

import swarmsbl
from swarmsbl.protocols.core.errors import GaveUp
from swarmsbl.protocols.core.requests import Exchange, Message
from swarmsbl.protocols.link.wire import InvalidFrameError

RING, DIRECTED_RING = nx.cycle_graph(4), nx.cycle_graph(4, nx.DiGraph)
ALL_AGENTS = (0, 1, 2, 3)
REGRESSION_SEEDS = [990, 1213, 1470, 1796, 5364, 6819, 8214, 10460]


@pytest.fixture
def run_with_faults(make_swarm):
    """Return a function that runs a swarm on a graph with a list of injected faults."""

    def run_swarm(graph, faults, protocol="tree", mission=None, **radio):
        def build_network(settings, missions):
            return FaultyNetwork(settings, missions, faults=faults)

        return make_swarm(
            graph, protocol, size=3, tolerance=1e-4, network_factory=build_network, **radio
        ).run(mission)

    return run_swarm


def verify_sums_and_get_members(run):
    """Assert that the sums in `run` are accurate, and return each agent's member list."""
    assert run.compute_max_error() <= 1e-4
    return {agent: outcome.members for agent, outcome in run.outcomes.items()}


def collect_failures(run):
    """Return the union of the failure sets of all outcomes in `run`."""
    return {failure for outcome in run.outcomes.values() for failure in outcome.failures}


@pytest.mark.parametrize("agent_count", [2, 3])
@pytest.mark.parametrize("deadline_s", [60, 2])
def test_slow_lossy_radio_gives_exact_sum(agent_count, deadline_s):
    radio = {"radio.loss": 0.1, "radio.bits_per_second": 2000, "radio.deadline_s": deadline_s}
    result = swarmsbl.run("sinc", {"swarm.agents": agent_count} | radio, in_memory=True)
    assert result.status == "ok"
    assert result.check.sum_error < 1e-14
    assert result.load.packets_lost


def test_slow_lossless_radio_has_under_1_percent_retransmission_overhead():
    radio = {"radio.loss": 1e-9, "radio.bits_per_second": 293, "radio.packet_bytes": 222}
    load = swarmsbl.run("sinc", radio, in_memory=True).load
    assert load.packets_lost == 0
    assert load.repair_bytes < 0.01 * load.broadcast_bytes


@pytest.mark.parametrize("after_frames", range(0, 14, 2))
@pytest.mark.parametrize("duration_s", [61, 600])
def test_pause_excludes_only_paused_agent(run_with_faults, after_frames, duration_s):
    all_paused = run_with_faults(RING, [Pause(after_frames, ALL_AGENTS, duration_s)], delay_ms=20)
    assert verify_sums_and_get_members(all_paused) == dict.fromkeys(ALL_AGENTS, ALL_AGENTS)
    assert not collect_failures(all_paused)
    one_paused = run_with_faults(RING, [Pause(after_frames, (1,), duration_s)], delay_ms=20)
    assert all({0, 2, 3} <= set(verify_sums_and_get_members(one_paused)[agent]) for agent in (0, 2, 3))
    assert {failure if failure == 1 else failure[1] for failure in collect_failures(one_paused)} <= {1}


@pytest.mark.parametrize(
    ("graph", "protocol"), [(RING, "tree"), (RING, "average"), (DIRECTED_RING, "push-sum")]
)
def test_connection_reset_preserves_result_bits(run_with_faults, graph, protocol):
    baseline, max_repair_bytes = run_with_faults(graph, [], protocol, delay_ms=20), 0
    for after_frames in range(0, baseline.network.frame_count, 1 + baseline.network.frame_count // 15):
        run = run_with_faults(graph, [Outage(after_frames, 0, 1, 0.1)], protocol, delay_ms=20)
        assert run.get_result_bytes() == baseline.get_result_bytes()
        assert not collect_failures(run)
        assert run.network.now < baseline.network.now + 1
        max_repair_bytes = max(max_repair_bytes, run.get_counter("repair_bytes"))
    assert max_repair_bytes > 50


@pytest.mark.parametrize("protocol", ["tree", "push-sum"])
def test_dropped_frame_is_retransmitted(run_with_faults, protocol):
    baseline = run_with_faults(RING, [], protocol)
    for after_frames in range(0, baseline.network.frame_count, 1 + baseline.network.frame_count // 15):
        run = run_with_faults(RING, [FrameDrop(after_frames, 0, 1)], protocol)
        assert run.get_result_bytes() == baseline.get_result_bytes()
        assert not collect_failures(run)


def test_dropped_frame_on_directed_link_reports_stall_with_all_states(run_with_faults):
    with pytest.raises(GaveUp, match="no progress") as raised:
        run_with_faults(DIRECTED_RING, [FrameDrop(0, 0, 1)], "push-sum")
    assert "Agent 1 waits for agent 0 at step 1" in str(raised.value)
    assert str(raised.value).count("waits for") == 4


@pytest.mark.parametrize("protocol", ["tree", "chebyshev", "push-sum"])
@pytest.mark.parametrize("directions", [[(0, 1)], [(1, 0)], [(0, 1), (1, 0)]])
def test_swarm_continues_after_link_failure(run_with_faults, protocol, directions):
    run = run_with_faults(RING, [Outage(1, *link) for link in directions], protocol)
    assert verify_sums_and_get_members(run) == dict.fromkeys(ALL_AGENTS, ALL_AGENTS)
    assert collect_failures(run)
    assert collect_failures(run) <= {link[::-1] for link in directions}


def test_finished_agent_that_receives_no_nacks_does_not_block_swarm(run_with_faults):
    baseline = run_with_faults(RING, [])
    frame_count = baseline.network.frame_count
    for after_frames in range(frame_count - 4, frame_count):
        run = run_with_faults(RING, [FrameDrop(after_frames, 0, 3), Outage(after_frames, 3, 0)])
        assert verify_sums_and_get_members(run) == dict.fromkeys(ALL_AGENTS, ALL_AGENTS)


def test_undetected_crash_excludes_agent_after_one_timeout(run_with_faults):
    run = run_with_faults(nx.complete_graph(6), [AgentCrash(3, 2, is_detected=False)])
    assert set(verify_sums_and_get_members(run).values()) == {(0, 1, 3, 4, 5)}
    assert 60 <= run.network.now < 61


def test_simultaneous_timeouts_cause_few_restarts(run_with_faults):
    run = run_with_faults(nx.complete_graph(30), [AgentCrash(0, 2, is_detected=False)])
    assert len(verify_sums_and_get_members(run)) == 29
    assert run.get_counter("messages") < 20 * 29


def test_long_computation_is_not_reported_as_stall(run_with_faults):
    def run_mission(swarm):
        yield from swarm.work(int)
        return (yield from swarm.maximum([swarm.me])).item()

    run = run_with_faults(RING, [SlowWork(0, 2, 3600)], mission=run_mission)
    assert [outcome.result for outcome in run.outcomes.values()] == [3] * 4
    assert not collect_failures(run)


@pytest.mark.parametrize("invalid_copy_count", [1, 100])
def test_undecodable_message_is_requested_at_most_three_times(run_with_faults, invalid_copy_count):
    copies = []

    def decode_message(message):
        copies.append(message)
        if len(copies) <= invalid_copy_count:
            raise InvalidFrameError("malformed")
        return message.values.sum()

    def run_mission(swarm):
        if swarm.me == 0:
            return (yield Exchange(1, Message(np.ones(3)), to=[1]))
        return (yield Exchange(1, hear=[0], read=decode_message))

    if invalid_copy_count == 1:
        run = run_with_faults(nx.path_graph(2), [], mission=run_mission)
        assert run.outcomes[1].result == {0: 3}
        assert run.counters[1].dropped == {"malformed": 1}
    else:
        with pytest.raises(GaveUp, match="Agent 1 waits for agent 0"):
            run_with_faults(nx.path_graph(2), [], mission=run_mission)
        assert len(copies) == 3


def test_quantized_sums_keep_invariants_under_random_faults():
    for seed in range(300, 325):
        assert not check_schedule(seed, is_quantized=True)[0]


def test_masked_sums_keep_invariants_under_random_faults():
    for seed in range(400, 420):
        assert not check_schedule(seed, is_quantized=seed % 2 == 1, is_masked=True)[0]


def test_noisy_sums_stay_within_epsilon_under_random_faults():
    outcomes = set()
    for seed in range(30):
        violations, outcome = check_schedule(seed, is_private=True)
        assert not violations
        outcomes.add(outcome)
    assert {"complete", "without some agents", "split, or all lost"} <= outcomes


def test_sums_keep_invariants_under_random_faults():
    outcome_counts = Counter()
    for seed in [*range(90), *REGRESSION_SEEDS]:
        violations, outcome = check_schedule(seed)
        assert not violations
        outcome_counts[outcome] += 1
    assert (
        min(
            outcome_counts["complete"],
            outcome_counts["without some agents"],
            outcome_counts["split, or all lost"],
        )
        > 10
    )
