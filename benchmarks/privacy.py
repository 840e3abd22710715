"""Benchmark a map's accuracy against `privacy.epsilon`, on a ring of ten agents.

    python benchmarks/privacy.py [--quick]

The noise comes from the operating system, so the figures differ a little between runs.
"""

from measure import parse_arguments, print_header, print_row  # isort: skip

from statistics import fmean

import swarmsbl
from swarmsbl.scenarios.fields import FIELDS

AGENT_COUNT = 10
EPSILONS = (0.1, 0.3, 1, 3, 10)
CASES = (
    # The field, its readings, their SNR in dB, the value range and the width.
    ("terrain", 100_000, 40, (200, 1100), 0.5),
    ("terrain", 100_000, 40, (200, 1100), 0.7),
    ("terrain", 100_000, 40, (200, 1100), 1),
    ("terrain", 100_000, 40, (200, 1100), 2),
    ("terrain", 10_000, 40, (200, 1100), 2),
    ("lab", 100_000, 40, (35, 65), 0.2),
    ("sinc", 10_000, 20, (-2.5, 2.5), 1),
    ("sinc", 100_000, 5, (-4, 4), 1),
)


def run_case(field_name, reading_count, snr_db, value_range, width, epsilon, seed):
    """Return the result of one run."""
    scenario = {
        "seed": seed,
        "swarm": {"agents": AGENT_COUNT},
        "field": {"name": field_name, "readings": reading_count // AGENT_COUNT, "snr_db": snr_db},
        "estimator": {"noise_std": "estimate"},
        "basis": {"region": FIELDS[field_name]().region, "width": width},
        "privacy": {"epsilon": epsilon, "value_range": value_range},
    }
    return swarmsbl.run(scenario, in_memory=True)


def format_accuracy(results):
    """Return the mean RMSE and the mean coverage of `results`."""
    rmse, coverage = (fmean(result.estimate[name] for result in results) for name in ("rmse", "coverage"))
    return f"{rmse:.3g} ({coverage:.0%})"


if __name__ == "__main__":
    options = parse_arguments(__doc__)
    seeds = range(1 if options.quick else 3)
    columns = [f"ε = {epsilon:g}" for epsilon in EPSILONS]
    print_header(
        f"RMSE, and the coverage of the 95% intervals: means of {len(seeds)} run(s)",
        *("Field", "Readings", "SNR, dB", "`value_range`", "`width`", *columns, "kB at ε = 1"),
    )
    for case in CASES:
        results = {epsilon: [run_case(*case, epsilon, seed) for seed in seeds] for epsilon in EPSILONS}
        cells = map(format_accuracy, results.values())
        field_name, reading_count, snr_db, (low, high), width = case
        kilobytes = fmean(run.load.broadcast_bytes for run in results[1]) / 1e3
        print_row(
            field_name, f"{reading_count:,}", snr_db, f"{low} to {high}", width, *cells, f"{kilobytes:.0f}"
        )
