"""Benchmark secure aggregation: its bytes and accuracy on a ring of ten, and its time in a large swarm.

Bytes include keys and headers. A masked value takes 7 bytes. 6 would save a tenth, but the noise is estimated
from a small difference of sums: for readings of 101,325 ± 0.02, that estimate was off by a factor of two.
"""

import measure  # isort: skip

import resource
import tempfile
from pathlib import Path

import numpy as np
from measure import print_header, print_row, time_run

import swarmsbl
from swarmsbl.coordinator.formatting import format_bytes, format_seconds

UNMASKED = {"privacy.secure_aggregation": False}


def write_matrices(directory, column_count):
    """Write ten agents' Phi and y to `directory`, with column scales from 1e-7 to 1e7.

    Return the scenario.
    """
    rng, scales = np.random.default_rng(0), np.logspace(-7, 7, column_count)
    weights = (np.arange(column_count) % 4 == 0) / scales
    files = [str(Path(directory) / f"{column_count}-{agent}.npz") for agent in range(10)]
    for file in files:
        Phi = rng.standard_normal((50, column_count)) * scales
        np.savez(file, Phi=Phi, y=Phi @ weights + 0.1 * rng.standard_normal(50))
    return {"matrices": {"files": files}}


def benchmark_bytes(directory):
    """Print the broadcast bytes with and without masks, for scenarios that sum floats."""
    print_header("On a ring of ten, in memory.", "Run", "Unmasked", "Masked", "Ratio", "Sum error, masked")
    cases = {
        "`sinc`": ("sinc", {}),
        "`sinc`, `dense`": ("sinc", {"consensus.payload": "dense"}),
        "`sinc`, `d-r-ard`": ("sinc", {"estimator.method": "d-r-ard"}),
    } | {f"Matrices, {count} columns": (write_matrices(directory, count), {}) for count in (5, 10, 20, 100)}
    for label, (scenario, settings) in cases.items():
        results = [swarmsbl.run(scenario, settings | privacy, in_memory=True) for privacy in (UNMASKED, {})]
        sizes = [result.load.broadcast_bytes for result in results]
        error = results[1].check.sum_error
        print_row(label, *map(format_bytes, sizes), f"{sizes[1] / sizes[0]:.2f}", f"{error:.0e}")


def benchmark_time(agent_count):
    """Print the time of `sinc` with `agent_count` processes, with and without masks."""
    print_header(f"`sinc` with {agent_count} agents on a ring.", "Masks", "Whole command", "CPU")
    settings = {"swarm.agents": agent_count}
    for label, is_masked in (("Off", "false"), ("On", "true")):
        start_cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        seconds, _ = time_run("sinc", settings | {"privacy.secure_aggregation": is_masked})
        cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_s
        print_row(label, format_seconds(seconds), format_seconds(cpu_s))


if __name__ == "__main__":
    quick = measure.parse_arguments(__doc__).quick
    with tempfile.TemporaryDirectory() as scratch_directory:
        benchmark_bytes(scratch_directory)
    benchmark_time(50 if quick else 500)
