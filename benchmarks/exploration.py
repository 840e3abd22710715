"""Benchmark the `uncertainty` policy against `random` and `meander`, and its cost over real processes.

    python benchmarks/exploration.py [--quick] [--seeds N]

Every run is the built-in `explore`, with exact sums and the overrides that its row names. On a ring,
connectivity constrains no policy. The full table takes about 8 minutes on one core.
"""

from measure import parse_arguments, print_header, print_row  # isort: skip

import math
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import swarmsbl

FIELD_NAMES = ("terrain", "lab", "sinc")


def measure_rmse_curve(overrides):
    """Run `explore` with `overrides`, and return the RMSE after each step and the last step's sum error."""
    result = swarmsbl.run("explore", overrides | {"consensus.rounding": 0}, in_memory=True)
    assert result.status == "ok", result.error
    return [step["rmse"] for step in result.steps], result.check.sum_error


def compute_required_fraction(errors, target_error):
    """Return the fraction of the steps after which `errors` stays at or below `target_error`, or infinity."""
    step_count = 1 + max(np.flatnonzero(errors > target_error) + 1, default=0)
    return step_count / len(errors) if step_count <= len(errors) else math.inf


def compare_with_random(curves, baseline_curves):
    """Return the table cells that compare two policies' RMSE curves, each given as one row per seed.

    The cells are both final RMSEs, and the fraction of the readings at which `curves` reaches the baseline's
    final RMSE: by the mean curves, and by the median seed.
    """
    seed_fractions = [
        compute_required_fraction(errors, baseline[-1])
        for errors, baseline in zip(curves, baseline_curves, strict=True)
    ]
    fractions = (
        compute_required_fraction(curves.mean(axis=0), baseline_curves[:, -1].mean()),
        np.median(seed_fractions),
    )
    final_cells = [f"{errors[:, -1].mean():.4g}" for errors in (curves, baseline_curves)]
    return final_cells + [f"{fraction:.0%}" if fraction <= 1 else "never" for fraction in fractions]


def compare_with_meander(curves, baseline_curves):
    """Return table cells for halfway and the end: the baseline's RMSE, and the mean ratio to it."""
    cells = []
    for step in (curves.shape[1] // 2 - 1, -1):
        ratios = curves[:, step] / baseline_curves[:, step]
        standard_error = ratios.std(ddof=1) / len(ratios) ** 0.5
        cells += [f"{baseline_curves[:, step].mean():.4g}", f"{ratios.mean():.3f} ± {standard_error:.3f}"]
    return cells


def benchmark_accuracy(pool, fields, seed_count):
    """Print the policies' RMSE on each of `fields`, over `seed_count` seeds."""
    print_header(
        f"RMSE over {seed_count} seeds. Needs: the fraction of readings that reaches random's final RMSE, "
        "by the mean curves and by the median seed. "
        "Ratio: uncertainty over meander, with its standard error.",
        *("Field", "Links", "Reach", "Uncertainty", "Random", "Needs", "Median seed"),
        *("Meander halfway", "Ratio", "Meander at the end", "Ratio"),
    )
    cases = [(field, "ring", reach) for reach in (None, math.inf) for field in fields]
    max_sum_error = 0.0
    for field, topology, reach in [*cases, ("terrain", "geometric", None)]:
        case = {"field.name": field, "swarm.topology": topology, "explore.reach": reach}
        errors = {}
        for policy in ("uncertainty", "random") if reach else ("uncertainty", "random", "meander"):
            runs = [case | {"explore.policy": policy, "seed": seed} for seed in range(seed_count)]
            curves, sum_errors = zip(*pool.map(measure_rmse_curve, runs), strict=True)
            errors[policy], max_sum_error = np.array(curves), max(max_sum_error, *sum_errors)
        uncertainty = errors["uncertainty"]
        meander_cells = ["–"] * 4 if reach else compare_with_meander(uncertainty, errors["meander"])
        print_row(
            field,
            topology,
            "any" if reach else "a tenth",
            *compare_with_random(uncertainty, errors["random"]),
            *meander_cells,
        )
    print(
        f"\nWorst error of the last step's statistics, against all the readings pooled: {max_sum_error:.1e}"
    )


def benchmark_cost():
    """Print the wall time and the bytes per step of `explore` over real processes."""
    start_time = time.monotonic()
    result = swarmsbl.run("explore")
    seconds = time.monotonic() - start_time
    step_bytes = np.array([step["broadcast_bytes"] for step in result.steps])
    print_header(
        "Real processes.", "Agents", "Steps", "Bases", "Seconds", "Bytes a step, first 10", "Last 10"
    )
    sizes = len(result.agents), len(step_bytes), result.estimate.bases
    print_row(*sizes, f"{seconds:.1f}", f"{step_bytes[:10].mean():,.0f}", f"{step_bytes[-10:].mean():,.0f}")


def main():
    options = parse_arguments(__doc__, seeds={"type": int, "default": 20, "help": "the seed count per case"})
    with ProcessPoolExecutor() as pool:
        benchmark_accuracy(pool, *((FIELD_NAMES[:1], 2) if options.quick else (FIELD_NAMES, options.seeds)))
    benchmark_cost()


if __name__ == "__main__":
    main()
