"""Benchmark maps of fields that change against a central space-time Gaussian process.

    python benchmarks/changing_maps.py [--data DIR] [--quick] [--only PART] [--seed N]

DIR contains the public data sets that docs/benchmarks.md lists. Without it, they are left out.

"Now" pools six maps, each from past readings only. "Any time" tests one map at 2,000 positions and times.
CPU is one agent's whole fit of all the readings.
"""

from measure import parse_arguments, print_header, print_row  # isort: skip

import time

import numpy as np
import pandas as pd
from changing_fields import (
    STATIC_FIELDS,
    Readings,
    build_synthetic_case,
    generate_cases,
    load_recording,
    score_predictions,
)
from space_time_gp import fit_space_time_gp

import swarmsbl
from swarmsbl.agents.missions.estimators import EstimatorSettings
from swarmsbl.agents.missions.field import MapField
from swarmsbl.agents.missions.field import Readings as AgentReadings
from swarmsbl.agents.model_selection.config import ModelConfig
from swarmsbl.agents.model_selection.payloads import CellSums
from swarmsbl.protocols.simulation.network import run_single_agent


def map_readings(readings, **options):
    """Return the result of `swarmsbl.map_survey` on `readings`, with one agent per robot."""
    x, y = readings.points.T
    table = pd.DataFrame({"x": x, "y": y, "time": readings.times, "value": readings.values})
    return swarmsbl.map_survey(table.assign(robot=readings.robots), in_memory=True, **options)


def measure_cpu_time(function, *arguments):
    """Return the CPU time of `function(*arguments)`, and its result."""
    start_time = time.process_time()
    result = function(*arguments)
    return time.process_time() - start_time, result


def fit_alone(readings):
    """Run one agent's whole mission on `readings`: the first look, the cells, the prior and FMLM."""
    task = MapField(ModelConfig(payload=CellSums("auto"), has_times=True), EstimatorSettings())
    return run_single_agent(task.start(AgentReadings(readings.points, readings.values, times=readings.times)))


def score_test_set(splits):
    """Return the RMSE, its ratio to the peer's, both coverages, the ratio of widths, and the ratio of CPU."""
    predictions, peer_predictions = [], []
    for split in splits:
        train = split.train
        predictions.append(map_readings(train).predict(split.points, time=split.times))
        peer_s, predict = measure_cpu_time(fit_space_time_gp, train.points, train.times, train.values)
        peer_predictions.append(predict(split.points, split.times))
    own, peer = score_predictions(splits, predictions), score_predictions(splits, peer_predictions)
    return (
        own["rmse"],
        own["rmse"] / peer["rmse"],
        own["coverage"],
        peer["coverage"],
        own["interval_width"] / peer["interval_width"],
        measure_cpu_time(fit_alone, train)[0] / peer_s,
    )


def benchmark_accuracy(options):
    """Print the accuracy and the CPU time of each changing case, now and at any time, beside the peer's."""
    columns = "RMSE", "÷ peer", "coverage", "peer's", "width ÷ peer", "CPU ÷ peer"
    formats = ".3g", ".2f", ".1%", ".1%", ".2f", ".2f"
    cases = generate_cases(options.data, options.quick, seed=options.seed)
    cases = [case for case in cases if not case.name.startswith(STATIC_FIELDS)]
    for test_set in "now", "any time":
        print_header(f"The map {test_set}", "field, sampling", *columns)
        rows = []
        for case in cases:
            rows.append(score_test_set(case.test_sets[test_set]))
            print_row(case.name, *map(format, rows[-1], formats, strict=True))
        summaries = np.exp(np.log(rows).mean(axis=0)), np.median(rows, 0), np.min(rows, 0), np.max(rows, 0)
        for name, row in zip(("geometric mean", "median", "least", "greatest"), summaries, strict=True):
            print_row(name, "", *map(format, row[1:], formats[1:], strict=True))


def benchmark_static(options):
    """Print the error and the bytes of static surveys with a time column, over those without."""
    print_header("Static surveys with times, over `--time none`", "survey", "maps change", "RMSE", "bytes")

    def compare_maps(name, create_map, compute_error):
        timed, untimed = create_map(), create_map(time="none")
        error_ratio = compute_error(timed) / compute_error(untimed)
        byte_ratio = timed.load.broadcast_bytes / untimed.load.broadcast_bytes
        print_row(
            name, "yes" if timed.estimate.time_range else "no", f"{error_ratio:.3f}", f"{byte_ratio:.2f}"
        )

    for case in generate_cases(None, options.quick, seed=options.seed):
        if case.name.startswith(STATIC_FIELDS):
            (split,) = case.any_time
            compare_maps(
                case.name,
                lambda split=split, **settings: map_readings(split.train, **settings),
                lambda result, split=split: np.linalg.norm(result.predict(split.points)[0] - split.truth),
            )
    if options.data:
        first, second, test, fourth = sorted(options.data.glob("magnetic_aalto/invensense_*.csv"))
        compare_maps(
            "Magnetic",
            lambda **settings: swarmsbl.map_survey(
                [first, second, fourth], value=["bx", "by", "bz"], test=test, in_memory=True, **settings
            ),
            lambda result: result.estimate.rmse,
        )


def benchmark_size(options):
    """Print one agent's CPU time on large surveys."""
    print_header("One agent's fit", "survey", "readings", "CPU", "bases")
    counts = (4000,) if options.quick else (4000, 40_000)
    surveys = [
        (f"Plume, {sampling}", build_synthetic_case("Plume", sampling, reading_count=count).readings)
        for sampling in ("stations", "robots")
        for count in counts
    ]
    for field in ("Intel lab", "Molene wind") if options.data and not options.quick else ():
        positions, times, values = load_recording(options.data, field)
        steps, stations = np.indices(values.shape).reshape(2, -1)
        surveys.append((f"{field}, whole", Readings(positions[stations], times[steps], values.ravel(), 0)))
    for name, readings in surveys:
        seconds, result = measure_cpu_time(fit_alone, readings)
        print_row(
            name, f"{len(readings.values):,}", f"{seconds:.1f} s", f"{len(result.fit.posterior.gamma):,}"
        )


if __name__ == "__main__":
    benchmarks = {"accuracy": benchmark_accuracy, "static": benchmark_static, "size": benchmark_size}
    arguments = parse_arguments(__doc__, only={"choices": benchmarks}, seed={"type": int, "default": 0})
    for benchmark_name, benchmark in benchmarks.items():
        if arguments.only in (None, benchmark_name):
            benchmark(arguments)
