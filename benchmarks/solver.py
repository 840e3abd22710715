"""Benchmark FMLM's speed and evidence against fastrvm and ARDRegression on one thread, and on large grids.

python benchmarks/solver.py [--quick] [--beside COMMAND]

Each solver is given Φ, y and the noise, so `fmlm`'s time includes forming D. One formula scores the evidence
of every solver's γ. Times and ratios are medians over the seeds, and the evidence is a mean. A kind of
problem gets no further seed once fastrvm has spent 12 s on it. ARDRegression is skipped at N = 2,500, where
it takes over eight minutes.
"""

from measure import SWARMSBL_PROGRAM, parse_arguments, print_header, print_row, time_command  # isort: skip

import json
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import mean, median

import numpy as np
from peers import fit_fastrvm, time_best_of_three, time_in_worker
from problems import (
    FIELD_KINDS,
    SENSING_KINDS,
    build_field_problem,
    build_sensing_problem,
    build_survey,
    sample_bump_field,
)

from swarmsbl.agents.learning.fmlm.solve import fmlm
from swarmsbl.agents.learning.posterior import posterior_at
from swarmsbl.agents.learning.ridge import fit_ridge
from swarmsbl.agents.learning.statistics import Statistics
from swarmsbl.coordinator.formatting import format_seconds

PEER_TIME_BUDGET_S = 12  # fastrvm's CPU time per kind of problem, after which no further seed starts


def fit_fmlm(Phi, y, noise_std):
    """Fit `Phi` and `y` with `fmlm` at a fixed `noise_std`, and return the prior variances γ."""
    return fmlm(Statistics.from_data(Phi, y), noise_std).gamma


def fit_ard(Phi, y, noise_std):
    """Fit `Phi` and `y` with ARDRegression at a fixed `noise_std`, and return the prior variances γ."""
    from sklearn.linear_model import ARDRegression

    # ARDRegression cannot fix the noise, but a very narrow prior on the noise precision has that effect.
    model = ARDRegression(fit_intercept=False, alpha_1=1e12, alpha_2=1e12 * noise_std**2).fit(Phi, y)
    return np.where(model.lambda_ < model.threshold_lambda, 1 / model.lambda_, 0.0)


def time_call(function, *inputs, **options):
    """Return the CPU time and the result of `function(*inputs, **options)`."""
    start_time = time.process_time()
    result = function(*inputs, **options)
    return time.process_time() - start_time, result


def generate_problem_families(quick):
    """Yield (label, problem builders by kind, maximum seed count, ARDRegression's seed count) per size."""

    def get_field_builders(shape, reading_count):
        return {kind: partial(build_field_problem, shape, reading_count, kind) for kind in FIELD_KINDS}

    small_builders = get_field_builders((15, 15), 90)
    small_builders |= {f"bumps at {snr} dB": partial(small_builders["bumps"], snr_db=snr) for snr in (0, 40)}
    yield "N = 225, M = 90", small_builders, 5 if quick else 40, 1 if quick else 5
    yield "N = 560, M = 240", get_field_builders((28, 20), 240), 2 if quick else 20, 0 if quick else 1
    if not quick:
        yield (
            "Sensing, 500 × 2,000",
            {kind: partial(build_sensing_problem, (500, 2000), kind) for kind in SENSING_KINDS},
            8,
            1,
        )
        # ARDRegression takes over eight minutes at this size.
        yield "N = 2,500, M = 5,000", get_field_builders((50, 50), 5000), 4, 0


def compare_solvers(problem, baselines):
    """Solve `problem` with `fmlm` and `baselines`. Return `fmlm`'s CPU time and a dict by baseline.

    Each value is the baseline's time, that time divided by `fmlm`'s, and `fmlm`'s log evidence minus the
    baseline's.
    """
    Phi, y, noise_std = problem
    runs = {
        solver: (time_in_worker if solver is fit_fastrvm else time_best_of_three)(solver, *problem)
        for solver in (fit_fmlm, *baselines)
    }
    stats = Statistics.from_data(Phi, y)
    evidence = {
        solver: posterior_at(stats, gamma, noise_std).log_evidence for solver, (_, gamma) in runs.items()
    }
    fmlm_s = runs[fit_fmlm][0]
    return fmlm_s, {
        baseline: (runs[baseline][0], runs[baseline][0] / fmlm_s, evidence[fit_fmlm] - evidence[baseline])
        for baseline in baselines
    }


def benchmark_against_peers(quick):
    """Print the speed and log evidence of `fmlm` relative to fastrvm and ARDRegression."""
    # Warm up, so that imports are not timed.
    compare_solvers(build_field_problem((5, 5), 30, "bumps", 0), (fit_fastrvm, fit_ard))
    print_header(
        "Known noise, no bound, forming D included. Medians over seeds, but for the mean evidence.",
        *("Size", "Kind", "Seeds", "swarmsbl", "fastrvm's time over it", "Log evidence, less fastrvm's"),
    )
    summary = []
    for size, builders, max_seed_count, ard_seed_count in generate_problem_families(quick):
        ratios, gains, ard_results = [], [], []
        for kind, build_problem in builders.items():
            times, fastrvm_results = [], []
            while (
                len(fastrvm_results) < max_seed_count
                and sum(seconds for seconds, _, _ in fastrvm_results) < PEER_TIME_BUDGET_S
            ):
                fmlm_s, results = compare_solvers(
                    build_problem(len(fastrvm_results)),
                    [fit_fastrvm] + [fit_ard] * (len(fastrvm_results) < ard_seed_count),
                )
                times.append(fmlm_s)
                fastrvm_results.append(results[fit_fastrvm])
                ard_results += [results[fit_ard]] if fit_ard in results else []
            _, ratio, gain = zip(*fastrvm_results, strict=True)
            ratios.append(median(ratio))
            gains.append(mean(gain))
            print_row(
                size,
                kind,
                len(fastrvm_results),
                f"{1e3 * median(times):,.1f} ms",
                f"{ratios[-1]:.1f}×",
                f"{gains[-1]:+.1f}",
            )
        ard_cells = ["not run", ""]
        if ard_results:
            ard_cells = [
                f"{median(ratio for _, ratio, _ in ard_results):.0f}×",
                f"{mean(gain for *_, gain in ard_results):+.1f}",
            ]
        summary.append(
            (size, f"{median(ratios):.1f}×", f"{min(ratios):.1f}×", f"{min(gains):+.1f}", *ard_cells)
        )
    print_header(
        "Over the kinds.",
        *("Problems", "Speed over fastrvm's, median kind", "Worst kind", "Evidence, worst kind"),
        *("Speed over ARDRegression's", "Evidence, less its"),
    )
    for cells in summary:
        print_row(*cells)


def time_program_run(scenario, settings, *options, program=SWARMSBL_PROGRAM):
    """Run `program run` on `scenario` with `settings`, and return its wall time and its JSON result."""
    overrides = [f"--set={key}={value}" for key, value in settings.items()]
    seconds, output = time_command(program, "run", scenario, "--json", *overrides, *options)
    return seconds, json.loads(output)


def benchmark_fine_grids(quick, baseline_program):
    """Print the accuracy and wall time of `sinc` on finer grids, and `baseline_program`'s time if set."""
    print_header(
        "`sinc` with its 90 readings on finer grids, as a whole command.",
        *("Grid", "Bases in use", "NMSE", "In memory", "Over sockets"),
        *["The other version, in memory"] * bool(baseline_program),
    )
    for side in (15, 48) if quick else (15, 48, 100, 200):
        time_sinc = partial(time_program_run, "sinc", {"basis.grid": side})
        seconds, result = time_sinc("--in-memory")
        baseline_cells = []
        if baseline_program:
            baseline_cells = [
                format_seconds(time_sinc("--in-memory", program=baseline_program)[0])
                if side <= 48
                else "not run"
            ]
        estimate = result["estimate"]
        print_row(
            side,
            f"{estimate['nonzeros']:,}",
            f"{estimate['nmse']:.3f}",
            format_seconds(seconds),
            format_seconds(time_sinc()[0]),
            *baseline_cells,
        )


def benchmark_large_problem(baseline_program):
    """Print the wall time and memory of a run on 10,000 bases, from the survey file to the checked result."""
    print_header(
        "A swarm of 10 on N = 10,000, M = 100,000.",
        *(
            "Field",
            "Bound on γ",
            "Bases in use",
            "Time",
            "Largest agent",
            *["The other version"] * bool(baseline_program),
        ),
    )
    for bump_count, max_variance in ((400, "auto"), (2000, "inf"), (2000, "auto")):
        sample_field = partial(sample_bump_field, bases_per_bump=10_000 / bump_count)
        basis, points, y, noise_std = build_survey((100, 100), 100_000, 20, 0, sample_field)
        settings = {"basis.grid": 100, "basis.width": 1.0, "basis.region": [[0, end] for end in basis.upper]}
        settings |= {"estimator.noise_std": noise_std, "estimator.max_variance": max_variance}
        with tempfile.TemporaryDirectory() as directory:
            table = np.column_stack([points, y])
            np.savetxt(Path(directory, "survey.csv"), table, delimiter=",", header="x,y,value", comments="")
            scenario = Path(directory, "large.toml")
            scenario.write_text("[survey]\nfiles = 'survey.csv'\nvalue = 'value'")
            seconds, result = time_program_run(scenario, settings)
            baseline_cells = []
            if baseline_program:  # for the slowest case only
                is_slowest = (bump_count, max_variance) == (2000, "auto")
                baseline_cells = [
                    f"{time_program_run(scenario, settings, program=baseline_program)[0]:.0f} s"
                    if is_slowest
                    else "not run"
                ]
        peak_mb = max(agent["peak_mb"] for agent in result["agents"])
        active_count = result["estimate"]["nonzeros"]
        print_row(
            f"{bump_count:,} bumps",
            f"`{max_variance}`",
            f"{active_count:,}",
            f"{seconds:.0f} s",
            f"{peak_mb:.0f} MB",
            *baseline_cells,
        )


def benchmark_warm_starts():
    """Print the CPU time of fifty solves on growing data, with and without a warm start."""
    basis, points, y, noise_std = build_survey((20, 20), 550, 20, 0)
    max_variance = 2 * fit_ridge(basis.statistics(points, y), noise_std).gamma
    cold_s = warm_s = 0.0
    posterior = None
    for reading_count in range(60, 551, 10):
        stats = basis.statistics(points[:reading_count], y[:reading_count])
        cold_s += time_call(fmlm, stats, noise_std, max_variance=max_variance)[0]
        seconds, posterior = time_call(fmlm, stats, noise_std, max_variance=max_variance, start=posterior)
        warm_s += seconds
    print_header(
        "Fifty solves at N = 400, γ ≤ 2γ₀, with ten more readings each time.", "Cold, s", "Warm, s", "Ratio"
    )
    print_row(f"{cold_s:.2f}", f"{warm_s:.2f}", f"{cold_s / warm_s:.1f}×")


if __name__ == "__main__":
    options = parse_arguments(__doc__)
    benchmark_against_peers(options.quick)
    benchmark_warm_starts()
    benchmark_fine_grids(options.quick, options.beside)
    if not options.quick:
        benchmark_large_problem(options.beside)
