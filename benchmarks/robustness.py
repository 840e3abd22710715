"""Benchmark maps of surveys with spikes or a faulty robot against the same surveys without them.

    python benchmarks/robustness.py [--data DIR] [--quick] [--only PART]

DIR contains the public data sets that docs/benchmarks.md lists. Only the false accusations need it.

The sums that find the spikes count against a byte budget, which can halve the cell count and so raise the
RMSE. A robot whose unit is not determined to 5% is excluded, and not corrected.
"""

from measure import print_header, print_row, run_benchmarks  # isort: skip

from functools import cache

import numpy as np
from survey_sets import (
    build_synthetic_survey,
    build_terrain_survey,
    generate_tuning_surveys,
    generate_unseen_surveys,
    load_split_survey,
)
from surveys import AGENT_COUNT, compute_rmse

import swarmsbl

FIELDS = {"Smooth": 200, "Rough": 300, "Tracks": 600, "Terrain": 400}
"""The number of readings of each. `DENSE_FIELDS` have several readings in most cells."""
DENSE_FIELDS = {"Smooth": 8000, "Tracks": 8000}
SPIKE_SIZES = {
    "10σ": lambda rng, count, std: 10 * std * rng.choice([-1, 1], count),
    "9999σ": lambda rng, count, std: np.full(count, 9999 * std),
    "10σ to 1e30": lambda rng, count, std: 10 ** rng.uniform(np.log10(10 * std), 30, count),
}
"""σ is the standard deviation of all readings."""
FAULTS = {
    "Offset of σ": ("offset", lambda values, pooled: values + pooled.std()),
    "Offset of 10σ": ("offset", lambda values, pooled: values - 10 * pooled.std()),
    "1.8 × value + 20σ": ("unit", lambda values, pooled: 1.8 * values + 20 * pooled.std()),
    "1000 × value": ("unit", lambda values, pooled: 1000 * values),
    "Stuck": ("stuck", lambda values, pooled: np.full_like(values, values[0])),
}


@cache
def build_survey(field, count, seed):
    """Return a survey of `count` readings of `field`."""
    if field == "Terrain":
        return build_terrain_survey(count, offset=1000 * seed)
    return build_synthetic_survey(field, count, np.random.default_rng([seed, count]))


def map_table(table, robots=None, settings=None):
    """Return the map of `table` by the `robots` of its rows, or by ten agents with consecutive rows."""
    columns = dict(zip(("x", "y", "value"), table.T, strict=True))
    if robots is not None:
        columns["robot"] = robots
    overrides = {"swarm.agents": AGENT_COUNT, **(settings or {})}
    result = swarmsbl.map_survey(columns, "value", overrides=overrides, in_memory=True)
    assert result.status == "ok", result.error
    assert result.check.sum_error == 0, "the central check differs"
    return result


def measure_map(result, survey):
    """Return the RMSE of `result` on the test readings of `survey`, and its bytes."""
    mean = result.get_field_map().predict_mean(survey.test[:, :2])
    return np.array([compute_rmse(mean, survey.test), result.load.broadcast_bytes])


def share_randomly(count, seed):
    """Return a robot for each of `count` readings, with equal shares."""
    return np.random.default_rng([seed, 1]).permutation(count) % AGENT_COUNT


@cache
def measure_clean_map(field, count, seed, is_interleaved, max_bytes=None):
    """Return `measure_map` for the survey without defects."""
    survey, robots = build_survey(field, count, seed), share_randomly(count, seed) if is_interleaved else None
    return measure_map(
        map_table(survey.train, robots, max_bytes and {"consensus.max_bytes": max_bytes}), survey
    )


def format_ratios(ratios):
    """Format the median and the maximum of each column of `ratios`."""
    return [f"{np.median(column):.2f} / {column.max():.2f}" for column in np.transpose(ratios)]


def print_spike_row(fields, seeds, fraction, size, max_bytes=None):
    """Print the effect of spikes of `size` in `fraction` of the readings of `fields`."""
    ratios, spike_count, named_count, wrong_count = [], 0, 0, 0
    for field, count in fields.items():
        for seed in seeds:
            survey, rng = build_survey(field, count, seed), np.random.default_rng([seed, 2])
            table, rows = survey.train, rng.choice(count, round(fraction * count), replace=False)
            table[rows, 2] += SPIKE_SIZES[size](rng, len(rows), table[:, 2].std())
            result = map_table(table, None, max_bytes and {"consensus.max_bytes": max_bytes})
            ratios.append(
                measure_map(result, survey) / measure_clean_map(field, count, seed, False, max_bytes)
            )
            named_rows = {outlier.line - 1 for outlier in result.outliers if not outlier.is_cell_mate}
            spike_count += len(rows)
            named_count += len(named_rows.intersection(rows))
            wrong_count += len(named_rows.difference(rows)) + len(result.faulty_agents)
    print_row(
        f"{fraction:.0%}", size, *format_ratios(ratios), f"{named_count:,} of {spike_count:,}", wrong_count
    )


def benchmark_spikes(options, fields=FIELDS, fractions=(0.01, 0.05), max_bytes=None):
    """Print the error, the bytes and the names for each fraction and size of spikes in `fields`."""
    title = f"Spikes in {fields}, with max_bytes = {max_bytes}. A pair is the median / the worst ratio."
    print_header(title, "Spikes", "Size", "RMSE", "Bytes", "Named", "Wrongly named")
    for fraction in fractions:
        for size in SPIKE_SIZES:
            print_spike_row(fields, range(2 if options.quick else 10), fraction, size, max_bytes)


def benchmark_faults(options, fields=FIELDS):
    """Print the error, the bytes and the names for one faulty robot in ten, on interleaved ground."""
    title = f"One faulty robot in ten, in {fields}. A pair is the median / the worst ratio."
    print_header(
        title, "Fault", "RMSE", "Bytes", "Robot named", "With its kind", "Corrected", "Others accused"
    )
    for name, (kind, apply_fault) in FAULTS.items():
        ratios, counts = [], np.zeros(4, int)
        for field, count in fields.items():
            for seed in range(2 if options.quick else 10):
                survey, robots, robot = build_survey(field, count, seed), share_randomly(count, seed), seed
                table = survey.train
                table[robots == robot, 2] = apply_fault(table[robots == robot, 2], table[:, 2])
                result = map_table(table, robots)
                ratios.append(measure_map(result, survey) / measure_clean_map(field, count, seed, True))
                for fault in result.faulty_agents:
                    is_right = fault.agent == robot
                    counts += (
                        is_right,
                        is_right and fault.kind == kind,
                        fault.offset is not None,
                        not is_right,
                    )
        print_row(name, *format_ratios(ratios), f"{counts[0]} of {len(ratios)}", *counts[1:])


def benchmark_false_accusations(options):
    """Print the robots accused and the readings named in the real surveys, under several sharings."""
    surveys = [
        *generate_tuning_surveys(options.data, options.quick),
        *generate_unseen_surveys(options.data, options.quick),
    ]
    for stem in ("anchovy", "rongelap", "glacier") if options.data else ():
        surveys.append(load_split_survey(stem, options.data / f"more_surveys/{stem}_{{}}.csv", "value"))
    print_header(
        "Real surveys", "Survey", "Sharings", "Robots accused", "Disagreements", "Most readings named"
    )
    for survey in surveys:
        table = survey.train
        ranks = np.argsort(np.argsort(table[:, :2], axis=0), axis=0)
        sharings = [
            None,
            *(ranks.T * AGENT_COUNT // len(table)),
            *(share_randomly(len(table), seed) for seed in range(1 if options.quick else 10)),
        ]
        results = [map_table(table, robots) for robots in sharings]
        if len(survey.files) > 1:
            robots = np.repeat(range(len(survey.files)), list(map(len, survey.files)))
            results.append(map_table(table, robots, {"swarm.agents": len(survey.files)}))
        print_row(
            survey.name,
            len(results),
            sum(len(result.faulty_agents) for result in results),
            sum(any("No majority" in warning for warning in result.warnings) for result in results),
            max(len(result.outliers) for result in results),
        )


if __name__ == "__main__":
    benchmarks = {
        "spikes": benchmark_spikes,
        "dense": lambda options: benchmark_spikes(options, DENSE_FIELDS, [0.05]),
        "budget": lambda options: benchmark_spikes(options, FIELDS, [0.05], max_bytes=18e3),
        "faults": benchmark_faults,
        "accusations": benchmark_false_accusations,
    }
    run_benchmarks(__doc__, benchmarks)
