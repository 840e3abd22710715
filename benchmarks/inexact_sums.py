"""Benchmark how a map of `sinc` degrades with the error of its sums.

D, c, yᵀy and the count each get white noise of the same relative norm.
"""

import measure  # isort: skip

import numpy as np
from measure import print_header, print_row

import swarmsbl
from swarmsbl import extend

VARIANTS = {
    "`sinc`": {},
    "with the noise estimated": {"estimator.noise_std": "estimate"},
    "with a selected basis": {"basis.grid": None, "basis.width": None},
}


@extend.protocol("noisy")
class NoisyTree:
    """An exact sum, plus white noise of the relative norm `error` in each part."""

    def __init__(self, place, error=0.0, seed=0):
        self.tree, self.error, self.seed = extend.Tree(place), error, seed
        self.maximum = self.tree.maximum

    def sum(self, share, cuts):
        parts = np.split((yield from self.tree.sum(share, cuts)), cuts)
        rng = np.random.default_rng([self.seed, len(share)])
        for part in parts:
            noise = rng.standard_normal(len(part))
            part += self.error * np.linalg.norm(part) / np.linalg.norm(noise) * noise
        return np.concatenate(parts)


def measure_nmse(overrides, error, seed):
    """Return the NMSE of `sinc` with `overrides` and `seed`, from sums with the relative `error`."""
    protocol = {"consensus.protocol": "noisy", "consensus.options": {"error": error, "seed": seed}}
    return swarmsbl.run("sinc", overrides | protocol | {"seed": seed}, in_memory=True).estimate.nmse


def benchmark_degradation(options):
    """Print the NMSE of inexact sums over that of the exact sum, for each of `VARIANTS`."""
    seeds, errors = range(3 if options.quick else 20), (0.001, 0.005, 0.02, 0.1)
    print_header(
        f"NMSE over the exact sum's: the median and the worst of {len(seeds)} seeds.",
        *("Map", "Exact NMSE", *(f"Sum error {error:.1%}" for error in errors)),
    )
    for name, overrides in VARIANTS.items():
        exact, *inexact = np.array(
            [[measure_nmse(overrides, error, seed) for seed in seeds] for error in (0.0, *errors)]
        )
        cells = [f"{np.median(ratios):.2f}, {ratios.max():.2f}" for ratios in inexact / exact]
        print_row(name, f"{np.median(exact):.3f}", *cells)


if __name__ == "__main__":
    measure.run_benchmarks(__doc__, {"degradation": benchmark_degradation})
