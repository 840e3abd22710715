"""Benchmark the recovery of a planted sparse vector, by a swarm and by its agents alone.

F1 scores FMLM's significant weights, but all of `diffusion`'s nonzeros, since it has no error bars. Top-k
recall treats the two alike.
"""

import measure  # isort: skip

import numpy as np
from measure import print_header, print_row

import swarmsbl

VARIANTS = {
    "The swarm": {},
    "with the noise estimated": {"estimator.noise_std": "estimate"},
    "with 6 measurements each": {"sensing.measurements": 6},
    "`diffusion`": {"estimator.method": "diffusion"},
    "with 2,000 rounds": {"estimator.method": "diffusion", "consensus.max_rounds": 2000},
    "An agent alone (`local`)": {"estimator.method": "local"},
}


def benchmark_recovery(options):
    """Print the median and the worst scores of the built-in `sensing`, for each of `VARIANTS`."""
    seeds = range(3 if options.quick else 20)
    print_header(
        f"`sensing`: the median and the worst of {len(seeds)} seeds.", "Run", "NMSE", "Top-k recall", "F1"
    )
    for name, overrides in VARIANTS.items():
        results = [swarmsbl.run("sensing", overrides | {"seed": seed}, in_memory=True) for seed in seeds]
        cells = []
        for metric, find_worst in (("nmse", max), ("top_k_recall", min), ("f1", min)):
            scores = [result.estimate[metric] for result in results]
            cells.append(f"{np.median(scores):.3f}, {find_worst(scores):.3f}")
        print_row(name, *cells)


if __name__ == "__main__":
    measure.run_benchmarks(__doc__, {"recovery": benchmark_recovery})
