"""Benchmark the wall time of CLI commands and library calls, on small and large inputs."""

from measure import (  # isort: skip
    SWARMSBL_PROGRAM,
    UNMASKED_SETTINGS,
    parse_arguments,
    print_header,
    print_row,
    time_command,
    time_run,
)

import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from swarmsbl.coordinator.formatting import format_bytes, format_seconds

MAX_RUNS = 5
TIME_BUDGET_S = 3  # a command is not repeated once its runs have taken this long


def write_inputs(directory):
    """Write a sinusoidal survey, a chain graph's samples and a sparse linear model to `directory`.

    Each is written at scales 1 and 10.
    """
    rng = np.random.default_rng(7)
    for scale in (1, 10):
        points = rng.uniform(0, 100, (2000 * scale, 2))
        field = np.sin(points @ rng.normal(0, 0.08, (2, 12)) + rng.uniform(0, 6, 12)).sum(axis=1)
        table = np.column_stack([points, field + 0.2 * rng.standard_normal(len(points))])
        np.savetxt(directory / f"survey{scale}.csv", table, "%.4f", ",", header="x,y,depth", comments="")

        series = rng.standard_normal((2000, 20 * scale, 3))
        for node in range(1, 20 * scale):
            series[:, node] += 0.5 * series[:, node - 1]
        header = ",".join(f"s{node}_{kind}" for node in range(20 * scale) for kind in "abc")
        np.savetxt(
            directory / f"samples{scale}.csv",
            series.reshape(2000, -1),
            "%.4f",
            ",",
            header=header,
            comments="",
        )

        for agent in range(10):
            Phi = rng.standard_normal((50 * scale, 200 * scale))
            y = Phi[:, :10].sum(axis=1) + 0.1 * rng.standard_normal(len(Phi))
            np.savez(directory / f"model{scale}_{agent}.npz", Phi=Phi, y=y)
        (directory / f"model{scale}.toml").write_text(f"[matrices]\nfiles = 'model{scale}_*.npz'")


def measure_median_times(commands):
    """Return the median wall time of each of `commands`, or None for one after the first that fails.

    The runs are interleaved, so that changes in machine load affect all commands equally.
    """
    times = {index: [] for index in range(len(commands))}  # by index, since two commands may be equal
    while len(times[0]) < MAX_RUNS and sum(times[0]) < TIME_BUDGET_S:
        for index in list(times):
            try:
                times[index].append(time_command(*commands[index])[0])
            except SystemExit:  # an older version lacks some commands
                if index == 0:
                    raise
                del times[index]
    return [median(times[index]) if index in times else None for index in range(len(commands))]


def benchmark_commands(directory, quick, baseline_program):
    """Print each command's wall time on the inputs in `directory`, beside any `baseline_program`'s."""
    print_header(
        f"Whole commands; the median of {MAX_RUNS} runs, or of as many as fill {TIME_BUDGET_S} s.",
        *("Command", "Input", "Time", *["The other version", "Ratio"] * bool(baseline_program)),
    )
    programs = [SWARMSBL_PROGRAM]
    if baseline_program:
        programs.append(
            shutil.which(baseline_program) or sys.exit(f"--beside: command {baseline_program} was not found.")
        )

    def compare_programs(name, size, programs, *args):
        seconds, *baseline_times = measure_median_times(
            [(os.path.abspath(program), *args) for program in programs]
        )
        cells = []
        for baseline_s in baseline_times:
            cells += (
                [format_seconds(baseline_s), f"{baseline_s / seconds:.2f}×"] if baseline_s else ["–", "–"]
            )
        print_row(f"`{name}`", size, format_seconds(seconds), *cells)

    def benchmark_command(command_line, size=""):
        args = [directory / arg if (directory / arg).exists() else arg for arg in command_line.split()]
        compare_programs(command_line, size, programs, *args)

    for command_line in ("--help", "run sinc --in-memory", "run sinc", "run sinc --report", "run lab"):
        benchmark_command(command_line)
    for protocol in ("average", "chebyshev", "push-sum"):
        benchmark_command(f"run sinc --protocol {protocol}")
    for scenario in ("terrain", "vector-network", "explore", "patrol", "patrol --in-memory"):
        benchmark_command(f"run {scenario}")
    for command_line in ("compare sinc", "sweep sinc --vary swarm.agents=2,4"):
        benchmark_command(command_line)
    for size in (1,) if quick else (1, 10):
        benchmark_command(f"map survey{size}.csv --value depth", f"{2000 * size:,} readings")
        benchmark_command(f"graph samples{size}.csv", f"2,000 × {60 * size}")
        benchmark_command(f"run model{size}.toml", f"Φ of {500 * size:,} × {200 * size:,}")
    interpreters = [Path(program).with_name("python") for program in programs]
    for code in ("import swarmsbl", "import swarmsbl; swarmsbl.run('sinc')"):
        compare_programs(f'python -c "{code}"', "", interpreters, "-c", code)


def benchmark_scaling(quick):
    """Print the time, memory and traffic of unmasked `sinc` as the agent, basis or reading count grows."""
    print_header(
        "Unmasked `sinc` over sockets, with one size grown at a time. The width follows the grid's step.",
        *("Agents", "Bases", "Readings", "Whole command", "Largest agent, MB", "Broadcast"),
    )
    cases = [(10, 15, 900), (100, 15, 900), (10, 48, 900)]
    for agent_count, grid_side, reading_count in cases + [(10, 15, 10**5), (10, 15, 10**6)] * (not quick):
        settings = {"swarm.agents": agent_count, "basis.grid": grid_side, "basis.width": 21 / (grid_side - 1)}
        settings["field.readings"] = reading_count // agent_count
        seconds, result = time_run("sinc", settings | UNMASKED_SETTINGS)
        peak_mb = max(agent["peak_mb"] for agent in result["agents"])
        broadcast_size = format_bytes(result["load"]["broadcast_bytes"])
        print_row(
            agent_count,
            f"{grid_side**2:,}",
            f"{reading_count:,}",
            format_seconds(seconds),
            f"{peak_mb:.0f}",
            broadcast_size,
        )


if __name__ == "__main__":
    options = parse_arguments(__doc__)
    with tempfile.TemporaryDirectory() as input_directory:
        write_inputs(Path(input_directory))
        benchmark_commands(Path(input_directory), options.quick, options.beside)
    benchmark_scaling(options.quick)
