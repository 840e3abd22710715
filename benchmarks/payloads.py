"""Benchmark the total broadcast bytes of quantized sums against raw readings, on a ring of ten agents.

    python benchmarks/payloads.py [--data DIR] [--quick] [--only PART] [--beside COMMAND]

DIR contains the public data sets that docs/benchmarks.md lists. COMMAND is another version's
`swarmsbl`.

Raw flooding is 24 bytes a reading, broadcast eight times. Bytes include keys and model selection.
"""

from measure import UNMASKED_SETTINGS, print_header, print_row, run_benchmarks, time_command  # isort: skip

import json
import os
import tempfile
from collections import defaultdict
from functools import partial

import numpy as np
from scipy.stats import gmean
from survey_sets import generate_tuning_surveys, generate_unseen_surveys, load_split_survey
from surveys import AGENT_COUNT, compute_rmse, write_scenario, write_tables

import swarmsbl
from swarmsbl.agents.model_selection.payloads import RawReadings
from swarmsbl.protocols.simulation.network import MemoryNetwork
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan

FLOODING_BYTES_PER_READING = 24 * 8
"""Three float64 values, relayed by eight of the ring's agents."""


def measure_raw_readings_bytes(config):
    """Return the bytes that `payload = "readings"` broadcasts for `config`, without running the fits."""
    plan = build_plan(load_scenario(config))
    missions = [
        partial(RawReadings("auto").allgather_readings, readings=readings.observations)
        for readings in plan.world.shares
    ]
    network = MemoryNetwork(plan.build_endpoint_settings(), missions, get_random_bytes=os.urandom)
    network.run()
    return sum(counters.broadcast_bytes for counters in network.counters)


def measure_baseline_bytes(program, directory, survey):
    """Return the bytes that `program`, another version's `swarmsbl`, broadcasts to map `survey`."""
    args = "map", *write_tables(directory, survey.files), "--agents", AGENT_COUNT, "--in-memory"
    return json.loads(time_command(program, *args, "--no-report", "--json")[1])["load"]["broadcast_bytes"]


def print_payload_sizes(options, cases):
    """Map each survey in `cases` with and without masks, and print the traffic and its ratios to rivals."""
    print_header(
        "Default maps. A pair is masked / unmasked.",
        *("Survey", "Readings", "kB", "Rounds", "Raw flooding, kB", "`readings`, kB", "`map_gap`", "RMSE"),
    )
    ratios = defaultdict(dict)  # by column, then by survey: masked and unmasked
    for survey in cases:
        with tempfile.TemporaryDirectory() as directory:
            config = write_scenario(directory, survey.files)
            masked = swarmsbl.run(config, in_memory=True)
            unmasked = swarmsbl.run(config, UNMASKED_SETTINGS, in_memory=True)
            readings_bytes = measure_raw_readings_bytes(config)
            baseline_bytes = options.beside and measure_baseline_bytes(options.beside, directory, survey)
        assert np.array_equal(masked.arrays["weights"], unmasked.arrays["weights"]), "masks changed the map"
        sum_bytes = np.array([masked.load.broadcast_bytes, unmasked.load.broadcast_bytes])
        flooding_bytes = len(survey.train) * FLOODING_BYTES_PER_READING
        ratios["Over raw flooding"][survey.name] = sum_bytes / flooding_bytes
        ratios["Over `readings`"][survey.name] = sum_bytes / readings_bytes
        if baseline_bytes:
            ratios["The other version's bytes over ours"][survey.name] = baseline_bytes / sum_bytes
        print_row(
            survey.name,
            f"{len(survey.train):,}",
            format_pair(sum_bytes / 1e3, ",.1f"),
            format_pair((masked.load.rounds, unmasked.load.rounds), "d"),
            f"{flooding_bytes / 1e3:,.1f}",
            f"{readings_bytes / 1e3:,.1f}",
            f"{masked.check.map_gap:.3f}",
            f"{compute_rmse(masked.predict(survey.test[:, :2])[0], survey.test):.4g}",
        )
    print_byte_ratios(ratios)


def print_byte_ratios(ratios):
    """Print `ratios`, pairs keyed by column and then by survey, with each column's summary statistics."""
    print_header("Ratios of bytes. A pair is masked / unmasked.", "Survey", *ratios)
    survey_names = list(next(iter(ratios.values())))
    for name in survey_names:
        print_row(name, *(format_pair(column[name], ".2f") for column in ratios.values()))
    if len(survey_names) > 1:
        statistics = {"Geometric mean": gmean, "Median": np.median, "Minimum": np.min, "Maximum": np.max}
        for name, statistic in statistics.items():
            pairs = (statistic(list(column.values()), axis=0) for column in ratios.values())
            print_row(f"**{name}**", *(format_pair(pair, ".2f") for pair in pairs))


def format_pair(values, format_spec):
    """Format the masked and the unmasked run's `values` as one table cell."""
    return " / ".join(format(value, format_spec) for value in values)


def benchmark_tuning_surveys(options):
    """Print the payload sizes for the surveys on which the model was tuned."""
    print_payload_sizes(options, generate_tuning_surveys(options.data, options.quick))


def benchmark_unseen_surveys(options):
    """Print the payload sizes for the surveys on which nothing was tuned."""
    print_payload_sizes(options, generate_unseen_surveys(options.data, options.quick))


def benchmark_satellite_survey(options):
    """Print the payload sizes for the satellite survey. It needs `--data`, and `--quick` skips it."""
    if options.data and not options.quick:
        print_payload_sizes(
            options, [load_split_survey("Satellite", options.data / "satellite/{}.csv", "temp")]
        )


def benchmark_builtin_scenarios(options):
    """Print the traffic and accuracy of the built-in scenarios with each payload."""
    print_header("Built-ins", "Scenario", "Payload", "kB", "Rounds", "`map_gap`", "RMSE")
    cases = ("compact", 0), ("compact", "auto"), ("cells", 0), ("cells", "auto"), ("readings", 0)
    for name in ("sinc", "lab") if options.quick else ("sinc", "lab", "explore"):
        for payload, rounding in cases:
            result = swarmsbl.run(
                name, {"consensus": {"payload": payload, "rounding": rounding}}, in_memory=True
            )
            cells = (
                f"{result.load.broadcast_bytes / 1e3:,.1f}",
                result.load.rounds,
                f"{result.check.map_gap:.2f}",
            )
            print_row(name, f"{payload}, {rounding or 'exact'}", *cells, f"{result.estimate.rmse:.4g}")


def benchmark_byte_budgets(options):
    """Print the traffic, basis count and RMSE of `terrain` and SIC97 under `consensus.max_bytes`."""
    print_header("On a ring, within a budget", "Survey", "`max_bytes`", "Broadcast", "Bases", "RMSE")

    def print_budget_row(name, max_bytes, result, rmse):
        sizes = max_bytes, result.load.broadcast_bytes, result.estimate.bases
        print_row(name, *(f"{size:,.0f}" for size in sizes), f"{rmse:.1f}")

    for max_bytes in (15e3, 30e3, 60e3, 120e3, 240e3):
        result = swarmsbl.run(
            "terrain", {"swarm.topology": "ring", "consensus.max_bytes": max_bytes}, in_memory=True
        )
        print_budget_row("`terrain`", max_bytes, result, result.estimate.rmse)
    if options.data:
        survey = load_split_survey("SIC97", options.data / "sic97/{}.csv", "rainfall")
        max_bytes = 15e3
        with tempfile.TemporaryDirectory() as directory:
            config = write_scenario(directory, survey.files)
            result = swarmsbl.run(config, {"consensus.max_bytes": max_bytes}, in_memory=True)
        rmse = compute_rmse(result.predict(survey.test[:, :2])[0], survey.test)
        print_budget_row(survey.name, max_bytes, result, rmse)


def benchmark_tree_sums(options):
    """Print the messages and rounds of one exact, unmasked sum by `tree`, by topology and agent count."""
    print_header("One exact, unmasked sum by `tree`", "Topology", "Agents", "Messages", "Rounds")
    for topology in ("ring", "grid", "geometric"):
        for agent_count in (100,) if options.quick else (100, 1000):
            settings = {
                "swarm.topology": topology,
                "swarm.agents": agent_count,
                "basis.grid": 2,
                "field.readings": 1,
            }
            load = swarmsbl.run("sinc", settings | UNMASKED_SETTINGS, in_memory=True).load
            print_row(topology, f"{agent_count:,}", f"{load.messages:,}", f"{load.rounds:,}")


if __name__ == "__main__":
    benchmarks = {
        "small": benchmark_tuning_surveys,
        "unseen": benchmark_unseen_surveys,
        "satellite": benchmark_satellite_survey,
        "built_ins": benchmark_builtin_scenarios,
        "budgets": benchmark_byte_budgets,
        "trees": benchmark_tree_sums,
    }
    run_benchmarks(__doc__, benchmarks)
