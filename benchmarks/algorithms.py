"""Benchmark the test bench: pairwise gossip's rate, each method's error and bytes, and the trace's cost.

Gossip's mean squared error falls by ρ(E[W ⊗ W]) on zero-mean vectors per round, which λ₂(E[W]) only bounds.
The protocols run to a tolerance of 1e-9. A protocol's trace row costs the coordinator one fit per agent.
"""

import measure  # isort: skip

import time
from statistics import median

import networkx as nx
import numpy as np
from measure import print_header, print_row

import swarmsbl
from swarmsbl.coordinator.formatting import format_bytes
from swarmsbl.protocols.link.settings import EndpointSettings
from swarmsbl.protocols.simulation.network import MemoryNetwork

METHOD_SETTINGS = {
    **{name: {"consensus.protocol": name} for name in ("tree", "average", "chebyshev", "pairwise", "choco")},
    **{name: {"estimator.method": name} for name in ("diffusion", "local")},
}


def build_gossip_moments(graph):
    """Return E[W] and E[W ⊗ W] of pairwise gossip on `graph`, both restricted to zero-mean vectors."""
    agent_count = len(graph)
    identity, first_moment, second_moment = np.eye(agent_count), 0, 0
    for caller in graph:
        for callee in graph[caller]:
            difference = identity[caller] - identity[callee]
            W = identity - np.outer(difference, difference) / 2 - 1 / agent_count
            probability = 1 / agent_count / len(graph[caller])
            first_moment += probability * W
            second_moment += probability * np.kron(W, W)
    return first_moment, second_moment


def measure_gossip_decay(graph, round_count, seed_count):
    """Return −ln of the mean squared error's ratio per round, in the last `round_count` of twice as many."""
    agent_count, squared_errors = len(graph), np.zeros(2)
    inputs = np.eye(agent_count)  # so that the result is the whole product of the W

    def sum_inputs(swarm):
        return (yield from swarm.sum([inputs[swarm.me]]))

    for seed in range(seed_count):
        for index, max_rounds in enumerate((1 + round_count, 1 + 2 * round_count)):
            options = {"protocol": "pairwise", "seed": seed, "max_rounds": max_rounds}
            settings = [
                EndpointSettings(agent, agent_count, *[tuple(sorted(graph[agent]))] * 2, **options)
                for agent in range(agent_count)
            ]
            outcomes = MemoryNetwork(settings, [sum_inputs] * agent_count).run().values()
            squared_errors[index] += sum(np.sum((outcome.result[0] - 1) ** 2) for outcome in outcomes)
    return np.log(squared_errors[0] / squared_errors[1]) / round_count


def benchmark_gossip_rate(options):
    """Print the measured decay of pairwise gossip's mean squared error, beside the exact one."""
    seed_count = 40 if options.quick else 400
    print_header(
        f"Pairwise gossip on 10 agents, {seed_count} seeds: −ln of the MSE's ratio per round.",
        *("Graph", "Measured", "From ρ(E[W ⊗ W])", "From λ₂(E[W])"),
    )
    for name, graph, round_count in (
        ("ring", nx.cycle_graph(10), 60),
        ("complete", nx.complete_graph(10), 15),
    ):
        bound, exact = (-np.log(np.linalg.eigvalsh(moment)[-1]) for moment in build_gossip_moments(graph))
        measured = measure_gossip_decay(graph, round_count, seed_count)
        print_row(name, *(f"{decay:.4f}" for decay in (measured, exact, bound)))


def benchmark_methods(options):
    """Print each method's bytes and worst RMSE on `sinc`, with fixed and with changing links."""
    seeds = range(2 if options.quick else 5)
    print_header(
        f"`sinc`: the median of {len(seeds)} seeds.",
        *("Method", "Rounds", "Broadcast", "Worst RMSE", "At uptime 0.7: rounds", "Broadcast", "Worst RMSE"),
    )
    for name, settings in METHOD_SETTINGS.items():
        cells = []
        for uptime in (1, 0.7):
            overrides = settings | {"swarm.link_uptime": uptime, "consensus.trace_fits": 0}
            results = [swarmsbl.run("sinc", overrides | {"seed": seed}, in_memory=True) for seed in seeds]
            cells += [
                f"{median(result.load.rounds for result in results):,.0f}",
                format_bytes(median(result.load.broadcast_bytes for result in results)),
                f"{median(result.estimate.max_rmse for result in results):.3f}",
            ]
        print_row(f"`{name}`", *cells)


def benchmark_trace_cost(options):
    """Print the CPU time of a run of `sinc` in memory, without and with the scores of its trace."""
    print_header(
        "`sinc` in memory: CPU time, the best of 3.", "Method", "`trace_fits = 0`", "Default", "Rows"
    )
    for name in ("average", "diffusion"):
        cells = []
        for fit_count in (0, None):
            durations_s, overrides = [], METHOD_SETTINGS[name] | {"consensus.trace_fits": fit_count}
            for _ in range(3):
                start_time = time.process_time()
                result = swarmsbl.run("sinc", overrides, in_memory=True)
                durations_s.append(time.process_time() - start_time)
            cells.append(f"{min(durations_s):.2f} s")
        print_row(f"`{name}`", *cells, len(result.trace))


if __name__ == "__main__":
    measure.run_benchmarks(
        __doc__, {"rate": benchmark_gossip_rate, "methods": benchmark_methods, "trace": benchmark_trace_cost}
    )
