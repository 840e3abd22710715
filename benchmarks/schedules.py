"""Fuzz the in-memory network with random pauses, resets, link failures, crashes and slow computation.

Each seed selects a graph, a protocol, a mission, a radio, its MAC method and propagation, and some faults.
The invariants are: every run terminates; each sum is correct for its contributors; an agent is excluded only
if it crashed, was disconnected or exceeded the link timeout; and the reported cause is the true one.
The tests run the first few hundred seeds.

With --rounded, the same seeds send encoded integers and byte blocks, and their maps are quantized.
With --masked, every seed runs the tree protocol with secure aggregation.
With --private, every seed maps a field under privacy.epsilon. No agent may then spend more than that ε.
"""

import argparse
import math
import os
import signal
import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from unittest.mock import patch

import networkx as nx
import numpy as np
from fault_injection import AgentCrash, FaultyNetwork, FrameDrop, Outage, Pause, SlowWork

from swarmsbl.agents.model_selection import private_selection, private_sums
from swarmsbl.coordinator.checks.assemble import assemble_result
from swarmsbl.coordinator.drivers.memory import record_network_run, run_in_memory
from swarmsbl.coordinator.drivers.run_record import TIMEOUT_CAUSE
from swarmsbl.protocols.channel.propagation import Propagation
from swarmsbl.protocols.encoding.integer_sums import TableSum
from swarmsbl.protocols.link.failures import get_failed_links
from swarmsbl.protocols.link.settings import Crash, EndpointSettings, RadioSettings
from swarmsbl.protocols.simulation.network import MemoryNetwork
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan
from swarmsbl.scenarios.propagation import compute_positions_m
from swarmsbl.scenarios.topologies import build_topology

TOLERANCE = 1e-3
QUANTIZED_TOLERANCE = 0.01
"""About the first quantization step of "auto". A lost or duplicated contribution gives 0.1 or more."""
CPU_TIMEOUT_S = 5
SAFE_TIMEOUT_FRACTION = 0.3
"""The fraction of the link timeout for which a link can be silent without any risk of a timeout.

Adding one beacon interval before it and one delay after it still gives less than the timeout.
"""
MISSIONS = {
    "field": ("sinc", {"basis.grid": [2, 2], "basis.width": 6, "field.validation": 5}),
    "network": ("vector-network", {"planted.nodes": 3, "planted.block_sizes": [1], "planted.degree": 1}),
    "explore": (
        "explore",
        {"basis.grid": [2, 2], "explore.steps": 2, "field.validation": 5, "consensus.rounding": 0},
    ),
}
"""Minimal, unquantized variants of the built-ins. Most schedules use the much cheaper `run_float_mission`."""
PRIVATE_MISSION = {
    "basis.grid": [2, 2],
    "basis.width": 10,
    "basis.region": [[-10, 10], [-10, 10]],
    "field.validation": 5,
    "privacy.value_range": [-2.5, 2.5],
    "privacy.epsilon": 1000,
}
"""Settings for `sinc`. At this ε, a lost or duplicated share exceeds the noise of the first three sums."""
MAX_NOISE_STD_COUNT = 20  # Laplace noise exceeds it with a probability of 5e-13


@dataclass
class Schedule:
    """The randomly selected parameters of one run."""

    seed: int
    mission: str
    protocol: str
    radio: dict
    agent_count: int
    is_directed: bool


def sample_propagation(rng):
    """Return random `[radio]` keys of a propagation model for a quarter of the schedules, or else none."""
    if rng.random() >= 0.25:
        return {}
    return {
        "propagation": "log-distance",
        "area_m": rng.choice([30, 100, 300]),
        "path_loss_exponent": rng.choice([2, 3, 4]),
        "shadowing_db": rng.choice([0, 4]),
    }


def connect_by_tx_power(radio, seed, positions):
    """Set `radio["tx_power_dbm"]` to just connect `positions`, and return the links and the propagation."""
    for radio["tx_power_dbm"] in range(-50, 100):
        propagation = Propagation(RadioSettings(**radio), seed, positions)
        links = nx.DiGraph(
            {agent: propagation.get_signal(agent, 0).receivers for agent in range(len(positions))}
        )
        if nx.is_strongly_connected(links):
            return links, propagation
    raise ValueError("no tx_power_dbm connects the agents")


def sample_schedule(seed, rng, is_masked):
    """Return a random `Schedule` for `seed`."""
    protocol = rng.choices(["tree", "average", "chebyshev", "push-sum"], [6, 1, 1, 2])[0]
    protocol = "tree" if is_masked else protocol
    uses_builtin = protocol == "tree" and rng.random() < 0.1
    deadline_s = rng.choice([0.1, 2, 10, 60, 600])
    radio = {
        "deadline_s": deadline_s,
        "bits_per_second": rng.choice([50, 293, 2000, 9600, 250e3, math.inf, math.inf]),
        "packet_bytes": rng.choice([64, 127, 222, 1400]),
        "loss": rng.choice([0, 0, 0, 1e-9, 0.02, 0.1, 0.3]),
        "burst": rng.choice([1, 1, 1, 3]),
        "delay_ms": 1000 * deadline_s * rng.choice([0, 0, 0.001, 0.12]),
        "jitter_ms": 1000 * deadline_s * rng.choice([0, 0, 0.001, 0.12]),
    }
    if radio["bits_per_second"] < math.inf:
        channel_rng = Random(f"{seed} channel")
        radio["access"] = channel_rng.choice(["separate", "separate", "csma", "aloha", "tdma"])
        radio["duty_cycle"] = channel_rng.choice([1, 1, 1, 0.1, 0.01])
        # Budgets of a few full frames, so that these short runs exhaust them.
        frame_s = 8 * radio["packet_bytes"] / radio["bits_per_second"]
        budget_frames = channel_rng.choice([0, 1.5, 4, 30])
        radio["duty_cycle_window_s"] = budget_frames * frame_s / radio["duty_cycle"]
        radio["guard_us"] = channel_rng.choice([0, 2200, 50_000])
        radio["min_slot_us"] = channel_rng.choice([0, 10_000, 1e6])
        radio["capture"] = Random(f"{seed} capture").random() < 0.75
    radio |= sample_propagation(Random(f"{seed} propagation"))
    agent_count = rng.randint(2, 6 if protocol == "tree" else 4)
    is_directed = protocol == "push-sum" and rng.random() < 0.6 and "propagation" not in radio
    return Schedule(
        seed,
        rng.choice(list(MISSIONS)) if uses_builtin else "sums",
        protocol,
        radio,
        agent_count,
        is_directed,
    )


def sample_links(schedule, rng):
    """Return a random strongly connected graph for `schedule`: a cycle or a tree, plus random edges."""
    agents = rng.sample(range(schedule.agent_count), schedule.agent_count)
    if schedule.is_directed:
        graph = nx.cycle_graph(agents, nx.DiGraph)
    else:
        graph = nx.Graph((agent, rng.choice(agents[:index])) for index, agent in enumerate(agents) if index)
    graph.add_edges_from(rng.sample(agents, 2) for _ in range(rng.randint(0, 2 * len(agents))))
    return nx.DiGraph(graph)


def sample_faults(links, timeout_s, rng):
    """Return up to five random faults on `links`, with durations in proportion to `timeout_s`."""
    agents = sorted(links)
    faults = []
    for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 3, 5])):
        after_frames = int(len(agents) * 30 ** rng.random()) - len(agents)
        duration_s = timeout_s * rng.choice([0.01, 0.1, 0.25, 0.7, 1.05, 1.5, 4])
        agent = rng.choice(agents)
        a, b = rng.choice(sorted(links.edges))
        reverse_links = [(b, a)] * links.has_edge(b, a)
        faults += rng.choice(
            [
                [Pause(after_frames, (agent,), duration_s)],
                [Pause(after_frames, tuple(agents), duration_s)],
                [Outage(after_frames, a, b, duration_s)],
                [Outage(after_frames, *link, duration_s) for link in [(a, b), *reverse_links]],
                [Outage(after_frames, a, b)],
                [Outage(after_frames, *link) for link in [(a, b), *reverse_links]],
                [FrameDrop(after_frames, a, b)],
                [AgentCrash(after_frames, agent, is_detected=rng.random() < 0.5)],
                [SlowWork(0, agent, 3 * duration_s)],
            ]
        )
    return faults


def run_float_mission(local_values, swarm):
    """Compute a global sum and a global maximum, with work after each."""
    total = yield from swarm.sum([local_values[swarm.me]])
    yield from swarm.work(int)
    maximum = yield from swarm.maximum([swarm.me])
    yield from swarm.work(int)
    return {"sum": total[0], "largest": maximum}


def run_quantized_mission(local_values, swarm):
    """Sum `local_values` in integer millionths, then all-gather the agent ids, with work after each."""
    table = np.rint(1e6 * local_values[swarm.me, :, None]).astype(np.int64)
    total = yield from swarm.allreduce(
        table, TableSum(0, np.full(table.shape, 2_000_000 * len(local_values)))
    )
    yield from swarm.work(int)
    blocks = yield from swarm.allgather(bytes([swarm.me]))
    yield from swarm.work(int)
    return {"sum": total.ravel(), "blocks": b"".join(blocks.values())}


def is_outcome_correct(outcome, local_values, protocol, is_quantized):
    """Return whether `outcome` has its members' sum and ids. A quantized `tree` sum must be exact."""
    result, members = outcome.result, outcome.members
    expected = (np.rint(1e6 * local_values) if is_quantized else local_values)[list(members)].sum(axis=0)
    tolerance = 0 if is_quantized and protocol == "tree" else TOLERANCE
    has_all_members = (
        result["blocks"] == bytes(members) if is_quantized else result["largest"][0] == max(members)
    )
    return has_all_members and np.linalg.norm(result["sum"] - expected) <= tolerance * np.linalg.norm(
        expected
    )


def compute_timing(settings, propagation):
    """Return the link timing for the endpoints' `settings`. On a shared channel it depends on the graph."""
    return MemoryNetwork(settings, [run_float_mission] * len(settings), propagation=propagation).timing


def plan_builtin_schedule(schedule, name, settings, rng):
    """Return the plan of the built-in `name` with `settings`, and its links, timing and random faults."""
    settings = settings | {"swarm.topology": rng.choice(["ring", "complete", "line"])}
    if "propagation" in schedule.radio:
        scenario = load_scenario(name, settings | {"radio.area_m": schedule.radio["area_m"]})
        layout = build_topology(schedule.agent_count, scenario.swarm, schedule.seed)
        connect_by_tx_power(schedule.radio, schedule.seed, compute_positions_m(scenario, layout))
    settings |= {f"radio.{key}": value for key, value in schedule.radio.items()}
    plan = build_plan(
        load_scenario(name, settings | {"seed": schedule.seed, "swarm.agents": schedule.agent_count})
    )
    links = nx.DiGraph(dict(enumerate(plan.topology.tells)))
    timing = compute_timing(plan.build_endpoint_settings(), plan.build_propagation())
    return plan, links, timing, sample_faults(links, timing.link_timeout_s, rng)


def run_private_schedule(seed):
    """Like `run_schedule`, for `PRIVATE_MISSION`.

    Each noisy total must have its members' readings and one ε, and no agent may exceed the budget.
    """
    rng = Random(seed)
    schedule = replace(sample_schedule(seed, rng, is_masked=True), mission="private")
    plan, links, timing, faults = plan_builtin_schedule(schedule, "sinc", PRIVATE_MISSION, rng)
    spent_epsilons, epsilons_by_total, correct_flags = Counter(), defaultdict(set), []

    def record_sum(swarm, readings, grid, epsilon):
        spent_epsilons[swarm.me] += epsilon
        sums = yield from private_sums.sum_with_noise(swarm, readings, grid, epsilon)
        epsilons_by_total[sums.cell_sums.tobytes()].add(epsilon)
        table = sum(grid.tabulate_readings(plan.world.shares[agent].observations) for agent in swarm.members)
        errors = sums.cell_sums - table[:-1] / private_sums.VALUE_STEP_COUNT
        correct_flags.append(np.abs(errors).max() <= MAX_NOISE_STD_COUNT * sums.cell_noise_variance**0.5)
        return sums

    with patch.object(private_selection, "sum_with_noise", record_sum):
        run_record = run_in_memory(plan, partial(FaultyNetwork, faults=faults))
    result = assemble_result(plan, run_record, 0)
    correct_flags += [not part.check.disagreement for part in result.parts or [result]]
    correct_flags += [spent <= plan.scenario.privacy.epsilon for spent in spent_epsilons.values()]
    correct_flags += [len(epsilons) == 1 for epsilons in epsilons_by_total.values()]
    return schedule, links, timing, faults, run_record, correct_flags


def run_schedule(seed, is_quantized=False, is_masked=False):
    """Run the schedule of `seed`.

    Returns the schedule, links, timing, faults and run record, and a list of whether each result is correct.
    """
    rng = Random(seed)
    schedule = sample_schedule(seed, rng, is_masked)
    if schedule.mission != "sums":
        name, settings = MISSIONS[schedule.mission]
        settings = settings | {"privacy.secure_aggregation": is_masked}
        if is_quantized := is_quantized and schedule.mission != "network":
            settings["consensus.rounding"] = "auto"
        plan, links, timing, faults = plan_builtin_schedule(schedule, name, settings, rng)
        run_record = run_in_memory(plan, partial(FaultyNetwork, faults=faults))
        result = assemble_result(plan, run_record, 0)
        checks = [part.check for part in result.parts or [result]] * bool(run_record.outcomes)
        tolerance = QUANTIZED_TOLERANCE if is_quantized else TOLERANCE
        correct_flags = [check.sum_error <= tolerance and not check.disagreement for check in checks]
        return schedule, links, timing, faults, run_record, correct_flags

    links, propagation = sample_links(schedule, rng), None
    if "propagation" in schedule.radio:
        positions = schedule.radio["area_m"] * np.random.default_rng(seed).random((schedule.agent_count, 2))
        links, propagation = connect_by_tx_power(schedule.radio, seed, positions)
    if rng.random() < 0.1:
        schedule.radio["crash"] = (Crash(rng.randrange(schedule.agent_count), rng.randrange(8)),)
    out_neighbours = tuple(tuple(sorted(links[agent])) for agent in range(schedule.agent_count))
    common_settings = {"protocol": schedule.protocol, "tolerance": TOLERANCE, "seed": seed}
    common_settings |= {
        "secure_aggregation": is_masked,
        "radio": RadioSettings(**schedule.radio),
        "directed_links": out_neighbours if schedule.is_directed else None,
    }
    settings = [
        EndpointSettings(
            agent, len(out_neighbours), tuple(sorted(links.predecessors(agent))), receivers, **common_settings
        )
        for agent, receivers in enumerate(out_neighbours)
    ]
    value_count = rng.choice([1, 10, 60]) if schedule.protocol == "tree" else rng.choice([1, 5])
    local_values = 1 + np.random.default_rng(seed).random((len(out_neighbours), value_count))
    timing = compute_timing(settings, propagation)
    faults = sample_faults(links, timing.link_timeout_s, rng)
    mission = partial(run_quantized_mission if is_quantized else run_float_mission, local_values)
    run_record = record_network_run(
        FaultyNetwork(settings, [mission] * len(out_neighbours), None, os.urandom, propagation, faults=faults)
    )
    correct_flags = [
        is_outcome_correct(outcome, local_values, schedule.protocol, is_quantized)
        for outcome in run_record.outcomes.values()
    ]
    return schedule, links, timing, faults, run_record, correct_flags


def find_at_risk_links(links, timing, faults):
    """Return the links that `faults` interrupt for more than `SAFE_TIMEOUT_FRACTION` of the link timeout."""
    outages_s = Counter()
    for fault in faults:
        match fault:
            case Pause(agent_ids=(agent,)):
                outages_s.update(dict.fromkeys(links.out_edges(agent), fault.duration_s))
            case Outage():
                outages_s[fault.sender, fault.receiver] += fault.duration_s
            case FrameDrop():
                outages_s[fault.sender, fault.receiver] += min(
                    timing.beacon_interval_s, SAFE_TIMEOUT_FRACTION * timing.link_timeout_s
                )
            case AgentCrash(is_detected=False):
                outages_s.update(dict.fromkeys(links.out_edges(fault.agent), math.inf))
    return {
        link
        for link, duration_s in outages_s.items()
        if duration_s > SAFE_TIMEOUT_FRACTION * timing.link_timeout_s
    }


def find_violations(schedule, links, timing, faults, run_record, correct_flags):
    """Yield a message for each invariant that the run violates. The parameters come from `run_schedule`."""
    if run_record.failure:
        # A frame lost on a one-way link cannot be NACKed. The failure must then name the blocked agent.
        frame_drops = [fault for fault in faults if isinstance(fault, FrameDrop)]
        blocked_agents = [
            drop.receiver for drop in frame_drops if not links.has_edge(drop.receiver, drop.sender)
        ]
        if not any(f"Agent {agent} waits" in run_record.failure.reason for agent in blocked_agents):
            yield f"failed: {run_record.failure.reason}"
        return
    if not all(correct_flags):
        yield "incorrect sum, or incorrect use of privacy.epsilon"

    outcomes = run_record.outcomes
    at_risk_links = find_at_risk_links(links, timing, faults)
    allowed_causes = {agent: set() for agent in links}
    for fault in faults:
        if isinstance(fault, AgentCrash):
            allowed_causes[fault.agent].add(TIMEOUT_CAUSE)
    for crash in schedule.radio.get("crash", ()):
        allowed_causes[crash.agent].add("crashed")
    healthy_graph = links.subgraph(agent for agent in links if not allowed_causes[agent]).copy()
    healthy_graph.remove_edges_from(
        [*at_risk_links, *(link[::-1] for link in at_risk_links if not schedule.is_directed)]
    )
    for sender, _ in at_risk_links:
        allowed_causes[sender].add(TIMEOUT_CAUSE)

    for agent, record in enumerate(run_record.agent_records):
        if agent not in outcomes and not record.loss.cause.startswith(tuple(allowed_causes[agent])):
            yield f"agent {agent} has an unexpected failure cause: {record.loss.cause}"
    failures = {failure for outcome in outcomes.values() for failure in outcome.failures}
    for receiver, sender in get_failed_links(failures):
        if (sender, receiver) not in at_risk_links:
            yield f"the healthy link from {sender} to {receiver} was declared failed"
    for component in nx.strongly_connected_components(healthy_graph):
        for agent in component & outcomes.keys():
            if not component <= set(outcomes[agent].members):
                yield f"agent {agent} has {outcomes[agent].members}, and lacks some of {component}"


def check_schedule(seed, is_quantized=False, is_masked=False, is_private=False):
    """Run the schedule of `seed`, and return its violations and a label for how it ended."""
    results = run_private_schedule(seed) if is_private else run_schedule(seed, is_quantized, is_masked)
    schedule, _, _, faults, run_record, _ = results
    component_count = len({outcome.members for outcome in run_record.outcomes.values()})
    if run_record.failure or component_count != 1:
        label = "ended with a dump" if run_record.failure else "split, or all lost"
    else:
        label = "complete" if len(run_record.outcomes) == schedule.agent_count else "without some agents"
    return [f"{violation}\n  {schedule}\n  {faults}" for violation in find_violations(*results)], label


def raise_timeout(*_):
    """Raise `TimeoutError`. This is the handler of the CPU timer's signal."""
    raise TimeoutError(f"still running after {CPU_TIMEOUT_S} s of CPU")


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, raise_timeout)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--rounded", action="store_true")
    parser.add_argument("--masked", action="store_true")
    parser.add_argument("--private", action="store_true")
    options = parser.parse_args()
    label_counts = Counter()
    failure_count = 0
    for seed in range(options.first, options.first + options.count):
        signal.setitimer(signal.ITIMER_PROF, CPU_TIMEOUT_S)
        try:
            violations, label = check_schedule(seed, options.rounded, options.masked, options.private)
        except Exception as error:
            violations, label = [f"seed {seed}: {error!r}"], "raised, or did not end"
        label_counts[label] += 1
        failure_count += bool(violations)
        for violation in violations:
            print(violation, flush=True)
    cpu_s = time.process_time()
    print(f"{options.count:,} schedules in {cpu_s:.0f} s of CPU, {failure_count} with a violation.")
    print("; ".join(f"{end}: {count:,}" for end, count in label_counts.most_common()))
    sys.exit(bool(failure_count))
