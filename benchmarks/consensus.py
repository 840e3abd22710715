"""Benchmark consensus: bytes by protocol, time against DISROPT, packet loss, and large swarms.

DISROPT has no masks, so swarmsbl runs unmasked beside it. An agent's memory is its proportional set size
(PSS), which divides shared pages among the processes that share them.
"""

import measure  # isort: skip

import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from operator import eq
from pathlib import Path
from statistics import mean, median

import numpy as np
from measure import print_header, print_row, time_command, time_run
from peers import get_peers_python

import swarmsbl
from swarmsbl.agents.learning.basis import GridBasis
from swarmsbl.coordinator.formatting import format_bytes, format_seconds
from swarmsbl.coordinator.progress import Progress
from swarmsbl.coordinator.studies.compare import run_comparison
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan

PAPER_SETTINGS = {"consensus.protocol": "average", "consensus.payload": "dense", "consensus.trace_fits": 0}
RAW_READINGS_SETTINGS = {"consensus.payload": "readings"}


def build_consensus_problem(scenario, settings):
    """Return the Metropolis matrix, and one row per agent: the upper triangle of its D, then its c."""
    plan = build_plan(load_scenario(scenario, settings))
    model_config = plan.world.model_config
    out_neighbours = plan.topology.tells
    basis = GridBasis(
        *zip(*model_config.region, strict=True), model_config.grid, model_config.width, model_config.constant
    )
    designs = [(basis.design(readings.points), readings.values) for readings in plan.world.shares]
    local_statistics = [
        np.append((Phi.T @ Phi)[np.triu_indices(basis.size)], Phi.T @ y) for Phi, y in designs
    ]
    weights = np.zeros((plan.agent_count, plan.agent_count))
    for agent, peers in enumerate(out_neighbours):
        weights[agent, list(peers)] = [1 / (1 + max(len(peers), len(out_neighbours[peer]))) for peer in peers]
    return weights + np.diag(1 - weights.sum(axis=1)), np.array(local_statistics)


def count_oracle_rounds(weights, local_statistics, tolerance=1e-9):
    """Return the minimum number of averaging rounds that bring every agent within `tolerance` of the mean.

    This needs the `local_statistics` of all agents, so no agent could compute it.
    """
    exact_mean = local_statistics.mean(axis=0)
    left_vectors, singular_values, _ = np.linalg.svd(local_statistics - exact_mean, full_matrices=False)
    errors = left_vectors * singular_values / np.linalg.norm(exact_mean)
    round_count = 0
    while np.linalg.norm(errors, axis=1).max() > tolerance:
        errors = weights @ errors
        round_count += 1
    return round_count


def time_disropt(scenario, settings, transport):
    """Run DISROPT over the MPI `transport`, and return its wall time, consensus time and round count.

    It is given the local statistics and the round count, and fits no model.
    """
    weights, local_statistics = build_consensus_problem(scenario, settings)
    round_count = count_oracle_rounds(weights, local_statistics)
    mca_parameters = {"pml": "ob1", "btl": f"self,{transport}", "mpi_yield_when_idle": "1"}
    mca_parameters |= {"btl_tcp_if_include": "lo", "oob_tcp_if_include": "lo"}
    environment = os.environ | {f"OMPI_MCA_{name}": value for name, value in mca_parameters.items()}
    mpirun = ["mpirun", "--oversubscribe", "--bind-to", "none", *["--allow-run-as-root"] * (not os.geteuid())]
    with tempfile.TemporaryDirectory() as directory:
        np.save(Path(directory, "weights.npy"), weights)
        for agent, statistics in enumerate(local_statistics):
            np.save(Path(directory, f"statistics_{agent}.npy"), statistics)
        rank_command = (
            get_peers_python(),
            Path(__file__).with_name("disropt_rank.py").resolve(),
            directory,
            round_count,
        )
        wall_time_s, stdout = time_command(
            *mpirun, "-np", len(local_statistics), *rank_command, env=environment
        )
        error = np.load(Path(directory, "mean.npy")) - local_statistics.mean(axis=0)
    assert np.linalg.norm(error) <= 1e-9 * np.linalg.norm(local_statistics.mean(axis=0))
    return wall_time_s, float(stdout), round_count


def time_swarmsbl(scenario, settings):
    """Run `scenario` with `settings`. Return the wall time, consensus time and round count."""
    wall_time_s, result = time_run(scenario, settings)
    return wall_time_s, result["seconds"]["consensus"], result["load"]["rounds"]


def measure_medians(measure_once, repeat_count):
    """Call `measure_once` `repeat_count` times, and return the median of each value that it returns."""
    return np.median([measure_once() for _ in range(repeat_count)], axis=0)


def compare_with_disropt(quick):
    """Print the times of swarmsbl and DISROPT on the same statistics and topology."""
    print_header("Beside DISROPT, on the same statistics and links.", "Job", "swarmsbl", "DISROPT", "Ratio")
    repeat_count = 1 if quick else 3

    def print_comparison(job, swarmsbl_result, disropt_result):
        print_row(
            job,
            format_seconds(swarmsbl_result),
            format_seconds(disropt_result),
            f"{disropt_result / swarmsbl_result:.1f}×",
        )

    swarmsbl_result = measure_medians(partial(time_swarmsbl, "sinc", {}), repeat_count)
    disropt_result = measure_medians(partial(time_disropt, "sinc", {}, "vader"), repeat_count)
    print_comparison("`sinc`, whole command", swarmsbl_result[0], disropt_result[0])
    if quick:
        return
    disropt_result = measure_medians(partial(time_disropt, "lab", {}, "tcp"), repeat_count)
    print_comparison(
        "`lab`, consensus stage",
        measure_medians(partial(time_swarmsbl, "lab", {}), repeat_count)[1],
        disropt_result[1],
    )
    swarmsbl_result = measure_medians(partial(time_swarmsbl, "lab", PAPER_SETTINGS), repeat_count)
    print_comparison(
        "`lab`, one round of `average` with `dense`",
        swarmsbl_result[1] / swarmsbl_result[2],
        disropt_result[1] / disropt_result[2],
    )
    large_swarm = {"swarm.agents": 50, "swarm.topology": "geometric"}
    swarmsbl_result = measure_medians(partial(time_swarmsbl, "sinc", large_swarm), repeat_count)
    print_comparison(
        "`sinc`, 50 agents, geometric, whole command",
        swarmsbl_result[0],
        time_disropt("sinc", large_swarm, "vader")[0],
    )


def benchmark_traffic(quick):
    """Print the rounds, bytes and sum error of each protocol over real sockets."""
    print_header(
        "Load over real sockets.",
        *("Scenario", "Protocol", "Rounds", "Broadcast", "On links", "Kernel minus counters", "Sum error"),
    )
    complete = {"swarm.topology": "complete"}
    other_protocols = [{"consensus.protocol": protocol} for protocol in ("chebyshev", "average", "push-sum")]
    cases = [
        ("sinc", settings)
        for settings in ({}, *other_protocols, PAPER_SETTINGS, complete, complete | PAPER_SETTINGS)
    ]
    for scenario, settings in cases + [("lab", {}), ("lab", PAPER_SETTINGS)] * (not quick):
        result = time_run(scenario, settings)[1]
        load, consensus = result["load"], result["scenario"]["consensus"]
        print_row(
            f"`{scenario}`, {result['scenario']['swarm']['topology']}",
            f"{consensus['protocol']}, {consensus['payload']}",
            load["rounds"],
            format_bytes(load["broadcast_bytes"]),
            format_bytes(load["link_bytes"]),
            load["kernel_bytes"] - load["link_bytes"],
            f"{result['check']['sum_error']:.0e}",
        )


def compute_byte_ratios(scenario, topology, seed):
    """Return the broadcast bytes of the paper's method and of raw readings, as multiples of the default's."""
    settings = {"seed": seed, "swarm.topology": topology}
    plans = [
        build_plan(load_scenario(scenario, settings | overrides))
        for overrides in ({}, PAPER_SETTINGS, RAW_READINGS_SETTINGS)
    ]
    comparison = run_comparison(plans, None, Progress(), in_memory=True)
    default, _, readings = comparison.results
    return [
        run.load.broadcast_bytes / default.load.broadcast_bytes
        for run in (comparison.matched_paper_run, readings)
    ]


def compare_at_equal_accuracy(pool, seed_count):
    """Print the median and range of `compute_byte_ratios` over `seed_count` seeds."""
    print_header(
        f"Bytes as a multiple of the default's, at equal accuracy: median and range of {seed_count} seeds.",
        *("Scenario", "The paper's method", "The raw readings"),
    )
    for scenario, topology in ("sinc", "ring"), ("sinc", "complete"), ("lab", "ring"):
        ratios = list(pool.map(partial(compute_byte_ratios, scenario, topology), range(seed_count)))
        cells = (
            f"{median(column):.3g}× ({min(column):.3g} to {max(column):.3g})"
            for column in np.transpose(ratios)
        )
        print_row(f"`{scenario}`, {topology}", *cells)


def benchmark_stopping_rule():
    """Print, for each topology, the round at which `average` stops and the oracle's round count."""
    print_header("Rounds of `average` with `dense` on `sinc`.", "Topology", "Rounds", "Oracle's", "Sum error")
    for topology in ("complete", "ring", "line", "star", "grid", "geometric", "random"):
        settings = PAPER_SETTINGS | {"swarm.topology": topology}
        result = swarmsbl.run("sinc", settings, in_memory=True)
        oracle_round_count = count_oracle_rounds(*build_consensus_problem("sinc", settings))
        print_row(topology, result.load.rounds, oracle_round_count, f"{result.check.sum_error:.0e}")


def run_with_loss(protocol, loss, seed):
    """Run `sinc` at the packet `loss` rate. Return the weights as bytes, broadcast bytes and sum error."""
    settings = {"seed": seed, "consensus.protocol": protocol, "radio.loss": loss, "radio.jitter_ms": 1}
    result = swarmsbl.run("sinc", settings, in_memory=True)
    return result.arrays["weights"].tobytes(), result.load.broadcast_bytes, result.check.sum_error


def benchmark_packet_loss(pool, seed_count):
    """Print how packet loss changes each protocol's result and traffic, over `seed_count` seeds."""
    print_header(
        f"`sinc` with loss and 1 ms of jitter, {seed_count} seeds in memory.",
        *(
            "Protocol",
            "Loss",
            "Same bits as with no loss",
            "Worst sum error",
            "Bytes over loss-free, mean",
            "Worst",
        ),
    )
    for protocol in ("tree", "chebyshev", "average", "push-sum"):
        runs = {
            loss: pool.map(partial(run_with_loss, protocol, loss), range(seed_count))
            for loss in (0, 0.1, 0.3)
        }
        lossless_weights, lossless_bytes, _ = zip(*runs.pop(0), strict=True)
        for loss, results in runs.items():
            weights, sent_bytes, errors = zip(*results, strict=True)
            match_count = sum(map(eq, weights, lossless_weights, strict=True))
            ratios = np.divide(sent_bytes, lossless_bytes)
            max_error = max(errors)
            print_row(
                protocol,
                f"{loss:.0%}",
                match_count,
                f"{max_error:.0e}",
                f"{mean(ratios):.2f}×",
                f"{max(ratios):.2f}×",
            )


def benchmark_large_swarms(options):
    """Print the time, memory and traffic of swarms of up to 500 agents, and the time of `--beside`."""
    print_header(
        "`sinc` on a geometric graph, under a soft limit of 1,024 descriptors.",
        *("Agents", "Whole command", "Median PSS, MB", "Largest", "Broadcast", "Status", "Beside"),
    )
    limits = 1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for agent_count in (10, 50) if options.quick else (10, 50, 100, 500):
        time_program = partial(
            time_run,
            "sinc",
            {"swarm.agents": agent_count, "swarm.topology": "geometric"},
            preexec_fn=partial(resource.setrlimit, resource.RLIMIT_NOFILE, limits),
        )
        seconds, result = time_program()
        pss_mb = [agent["pss_mb"] for agent in result["agents"]]
        print_row(
            agent_count,
            format_seconds(seconds),
            f"{median(pss_mb):.1f}",
            f"{max(pss_mb):.1f}",
            format_bytes(result["load"]["broadcast_bytes"]),
            result["status"],
            format_seconds(time_program(options.beside)[0]) if options.beside else "–",
        )


def benchmark_protocols(options):
    """Print the bytes of each protocol: on its own terms, at equal accuracy, and under packet loss."""
    benchmark_traffic(options.quick)
    with ProcessPoolExecutor() as workers:
        compare_at_equal_accuracy(workers, 1 if options.quick else 5)
        benchmark_stopping_rule()
        benchmark_packet_loss(workers, 2 if options.quick else 20)


if __name__ == "__main__":
    measure.run_benchmarks(
        __doc__,
        {
            "disropt": lambda options: compare_with_disropt(options.quick),
            "large": benchmark_large_swarms,
            "bytes": benchmark_protocols,
        },
    )
