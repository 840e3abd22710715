"""Benchmark the swarm's maps with default settings against centralized kriging.

    python benchmarks/surveys.py [--data DIR] [--quick] [--only PART] [--beside COMMAND]

DIR contains the public data sets that docs/benchmarks.md lists. Without it, only the terrain and the
synthetic fields are mapped. COMMAND is another version's `swarmsbl`, to time against this one.

"Over the best" divides by the lowest test RMSE of isotropic kriging and two anisotropic fits. On SIC2004's
joker the anisotropic optimum is fragile: started from the isotropic fit, it ends at an RMSE of 87.
"""

from measure import SWARMSBL_PROGRAM, measure_command, print_header, print_row, run_benchmarks  # isort: skip

import json
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from kriging import predict_with_anisotropic_kriging, predict_with_kriging
from survey_sets import (
    build_terrain_survey,
    generate_real_surveys,
    generate_synthetic_surveys,
    generate_tuning_surveys,
    generate_unseen_surveys,
    load_split_survey,
)

import swarmsbl
from swarmsbl.coordinator.drivers.memory import run_in_memory
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan

AGENT_COUNT = 10
Z_SCORE_95 = 1.959964


def write_tables(directory, tables):
    """Write each of `tables` to a CSV file in `directory`, and return the paths."""
    files = [str(Path(directory, f"{index}.csv")) for index in range(len(tables))]
    for file, table in zip(files, tables, strict=True):
        pd.DataFrame(table, columns=["x", "y", "value"]).to_csv(file, index=False)
    return files


def write_scenario(directory, tables):
    """Write `tables` to `directory`, and return a scenario that maps them."""
    return {
        "survey": {"files": write_tables(directory, tables), "value": ["value"]},
        "swarm": {"agents": AGENT_COUNT},
    }


def map_tables(tables):
    """Map `tables` in memory with default settings, and return the result."""
    with tempfile.TemporaryDirectory() as directory:
        result = swarmsbl.run(write_scenario(directory, tables), in_memory=True)
    assert result.status == "ok", result.error
    return result


def compute_rmse(mean, test):
    """Return the RMSE of the predictions `mean` against the values of the `test` table."""
    return float(np.sqrt(np.mean((mean - test[:, 2]) ** 2)))


def compute_coverage(mean, std, test):
    """Return the fraction of the `test` values within the 95% interval of `mean` and `std`."""
    return float(np.mean(np.abs(mean - test[:, 2]) <= Z_SCORE_95 * std))


def format_ratio_summary(ratios):
    """Format the geometric mean, the median and the maximum of `ratios`."""
    mean = np.exp(np.log(ratios).mean())
    return f"geometric mean {mean:.3f}, median {np.median(ratios):.3f}, worst {max(ratios):.3f}"


def benchmark_accuracy(options, generate_cases=generate_real_surveys, title="Held-out readings"):
    """Print the RMSE and coverage of the swarm and of kriging on each survey of `generate_cases`."""
    columns = (
        "Readings",
        "RMSE",
        "Kriging's",
        "Ratio",
        "Over the best",
        "Coverage",
        "Kriging's",
        "Bases",
        "In use",
    )
    print_header(title, "Survey", *columns)
    ratios, best_ratios = [], []
    for survey in generate_cases(options.data, options.quick):
        result, test, peer_train = map_tables(survey.files), survey.test, survey.train[:: survey.peer_stride]
        peer_arguments = peer_train[:, :2], peer_train[:, 2], test[:, :2]
        predictions = result.predict(test[:, :2]), predict_with_kriging(*peer_arguments)
        means = [mean for mean, _ in predictions] + predict_with_anisotropic_kriging(*peer_arguments)
        rmse, *peer_rmses = (compute_rmse(mean, test) for mean in means)
        ratios.append(rmse / peer_rmses[0])
        best_ratios.append(rmse / min(peer_rmses))
        print_row(
            survey.name,
            f"{len(survey.train):,}",
            f"{rmse:.4g}",
            f"{peer_rmses[0]:.4g}",
            f"{ratios[-1]:.3f}",
            f"{best_ratios[-1]:.3f}",
            *(f"{compute_coverage(*prediction, test):.1%}" for prediction in predictions),
            f"{result.estimate.bases:,}",
            f"{result.estimate.nonzeros / result.estimate.bases:.0%}",
        )
    print(f"\nRatio: {format_ratio_summary(ratios)}. Over the best: {format_ratio_summary(best_ratios)}.")


def benchmark_unseen_surveys(options):
    """Print the accuracy on the surveys on which nothing was tuned."""
    benchmark_accuracy(options, generate_unseen_surveys, "Surveys on which nothing was tuned")


def benchmark_synthetic_surveys(options):
    """Print the accuracy on the synthetic surveys."""
    benchmark_accuracy(options, generate_synthetic_surveys, "Synthetic surveys")


def time_agent_share(survey):
    """Return the CPU time of the swarm's fit of `survey`, with no reading, check or report.

    In memory the agents share one fit, so this is the busiest agent's time plus the others' local sums.
    """
    with tempfile.TemporaryDirectory() as directory:
        plan = build_plan(load_scenario(write_scenario(directory, survey.files), {}))
    start_time = time.process_time()
    run_in_memory(plan)
    return time.process_time() - start_time


def benchmark_large_surveys(options):
    """Print the accuracy, time and memory of `map --in-memory` and of gpboost on large surveys."""
    columns = "RMSE", "Coverage", "Wall s", "CPU s", "Peak MB", "One agent's CPU s"
    print_header("Large surveys, as whole commands at their defaults", "Survey", "By", *columns)
    cases = [build_terrain_survey(3000 if options.quick else 20_000)]
    if options.data and not options.quick:
        cases.append(load_split_survey("Satellite", options.data / "satellite/{}.csv", "temp"))
    for survey in cases:
        with tempfile.TemporaryDirectory() as directory:
            train, test = write_tables(directory, [survey.train, survey.test])
            commands = {
                "swarmsbl": [SWARMSBL_PROGRAM, "map", train, "--test", test, "--in-memory", "--json"],
                "gpboost": [
                    sys.executable,
                    Path(__file__).resolve().with_name("gpboost_map.py"),
                    train,
                    test,
                ],
            }
            for name, command in commands.items():
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # a separate peak RSS
                    wall_s, cpu_s, peak_mb, output = pool.submit(measure_command, *command).result()
                scores = json.loads(output)["estimate"]
                cells = f"{scores['rmse']:.4g}", f"{scores['coverage']:.1%}", f"{wall_s:.1f}", f"{cpu_s:.1f}"
                share = f"{time_agent_share(survey):.1f}" if name == "swarmsbl" else "–"
                print_row(survey.name, name, *cells, f"{peak_mb:,.0f}", share)


def generate_defects(survey, rng):
    """Yield, for each data defect: its name, the training rows with it and without it, and the test rows."""
    train, test = survey.train, survey.test
    width = np.ptp(train[:, 0])
    std = train[:, 2].std()
    subset = rng.permutation(train)[:28]
    yield "Each row twice", np.repeat(train, 2, axis=0), train, test
    yield "The file twice", np.vstack([train, train]), train, test
    for name, jitter in (("Parked", 0.0), ("Parked, with GPS jitter", 1e-3 * width)):
        stationary_rows = train[-1] + [jitter, jitter, 0.1 * std] * rng.standard_normal((1000, 3))
        yield name, np.vstack([train, stationary_rows]), train, test
    yield (
        "One bad position among 28",
        subset + np.outer(np.arange(28) == 5, [300 * width, 200 * width, 0]),
        subset,
        test,
    )
    yield "A second site", np.vstack([train, train[::-1] * [-1, 1, 1] + [50 * width, 0, std]]), train, test
    offset = np.array([0, 0, 1e8 * std])
    yield "An offset of 1e8 standard deviations", train + offset, train, test + offset
    yield "One outlier", train + np.outer(np.arange(len(train)) == 7, [0, 0, 100 * std]), train, test


def benchmark_defects(options):
    """Print the RMSE with each data defect, relative to the RMSE without it."""
    cases = [build_terrain_survey(200), *list(generate_tuning_surveys(options.data, True))[:-1:2]]
    print_header("RMSE over that without the defect", "Defect", *(survey.name for survey in cases))
    result_cache = {}

    def compute_map_rmse(train, test):
        if train.tobytes() not in result_cache:  # most defects have the same clean rows
            result_cache[train.tobytes()] = map_tables([train])
        return compute_rmse(result_cache[train.tobytes()].predict(test[:, :2])[0], test)

    for variants in zip(
        *(generate_defects(survey, np.random.default_rng(0)) for survey in cases), strict=True
    ):
        ratios = [
            compute_map_rmse(corrupted, test) / compute_map_rmse(clean, survey.test)
            for survey, (_, corrupted, clean, test) in zip(cases, variants, strict=True)
        ]
        print_row(variants[0][0], *(f"{ratio:.2f}" for ratio in ratios))


def benchmark_extrapolation(options):
    """Train on the western half of each survey, and print the accuracy and error bars on the eastern half."""
    columns = "RMSE over the mean's", "Coverage", "Error bars at the far edge, over the west's"
    print_header("The eastern half unsampled", "Survey", *columns)
    for survey in generate_tuning_surveys(options.data, options.quick):
        lower, upper = survey.train[:, :2].min(axis=0), survey.train[:, :2].max(axis=0)
        middle = (lower[0] + upper[0]) / 2
        files = [table[table[:, 0] < middle] for table in survey.files]
        result = map_tables(files)
        train = np.vstack(files)
        test = survey.test[survey.test[:, 0] >= middle]
        edge = np.linspace([upper[0], lower[1]], upper, 100)
        mean, std = result.predict(np.vstack([test[:, :2], edge, train[:, :2]]))
        mean = mean[: len(test)]
        std, edge_std, train_std = np.split(std, [len(test), len(test) + len(edge)])
        print_row(
            survey.name,
            f"{compute_rmse(mean, test) / compute_rmse(train[:, 2].mean(), test):.2f}",
            f"{compute_coverage(mean, std, test):.0%}",
            f"{edge_std.mean() / train_std.mean():.1f}",
        )


def benchmark_command_times(options):
    """Print the wall and CPU times of `swarmsbl run` and `swarmsbl map`, and those of `--beside` if set."""
    programs = [SWARMSBL_PROGRAM, *filter(None, [options.beside])]
    columns = [
        f"{kind} s{suffix}" for suffix in ("", ", beside")[: len(programs)] for kind in ("Wall", "CPU")
    ]

    def time_programs(name, *args):
        """Print and return, for each program, the wall time and the total CPU time of its processes."""
        measurements = [measure_command(program, *args)[:2] for program in programs]
        print_row(name, *(f"{value:.1f}" for value in np.ravel(measurements)))
        return measurements

    print_header(f"`swarmsbl run`, {AGENT_COUNT} processes", "Scenario", *columns)
    time_programs("terrain", "run", "terrain")
    for title, generate_cases in ("Real", generate_tuning_surveys), ("Synthetic", generate_synthetic_surveys):
        print_header(f"`swarmsbl map`, {AGENT_COUNT} processes, report included", f"{title} survey", *columns)
        times = []
        for survey in generate_cases(options.data, options.quick):
            with tempfile.TemporaryDirectory() as directory:
                times.append(
                    time_programs(
                        survey.name, "map", *write_tables(directory, survey.files), "--agents", AGENT_COUNT
                    )
                )
        wall_times = np.array(times)[:, :, 0]
        print(
            f"\nWall time: median {np.median(wall_times[:, 0]):.1f} s, worst {wall_times[:, 0].max():.1f} s."
        )
        if options.beside:
            current_times, baseline_times = np.moveaxis(times, 1, 0)
            for kind, ratios in zip(("Wall", "CPU"), (current_times / baseline_times).T, strict=True):
                print(f"{kind} time over that beside: {format_ratio_summary(ratios)}.")


def main():
    benchmarks = {
        "accuracy": benchmark_accuracy,
        "unseen": benchmark_unseen_surveys,
        "made_up": benchmark_synthetic_surveys,
        "large": benchmark_large_surveys,
        "troubles": benchmark_defects,
        "unsampled": benchmark_extrapolation,
        "timing": benchmark_command_times,
    }
    run_benchmarks(__doc__, benchmarks)


if __name__ == "__main__":
    main()
