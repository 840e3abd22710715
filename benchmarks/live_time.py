"""Benchmark a node's map of a changing field: its accuracy, wrong clocks, and the cost of a long mission.

Each survey is mapped at six times, with a basis width of a 25th of its side. A cell is sent with all its time
bins, so a long mission's traffic rises until the cells are full.
"""

import time

from measure import print_header, print_row, run_benchmarks

# isort: split
import numpy as np
from changing_fields import (
    DURATION_S,
    ROBOT_COUNT,
    build_field,
    build_synthetic_case,
    generate_cases,
    score_predictions,
)
from live_schedules import SimulatedNetwork
from space_time_gp import fit_space_time_gp

from swarmsbl.agents.live.cell_codec import DEFAULT_ROUNDING
from swarmsbl.agents.live.cell_map import fit_map
from swarmsbl.agents.live.history_codec import decode_history
from swarmsbl.agents.live.local_cells import LocalCells
from swarmsbl.protocols.gossip.messages import encode_message

WIDTHS_PER_SIDE = 25  # about a robot's step in the synthetic surveys


def fit_node_map(readings, has_times=True):
    """Return the map of a node that has received the cells of all robots of `readings`."""
    width = (float(np.ptp(readings.points, axis=0).max()) / WIDTHS_PER_SIDE,) * 2
    robot_cells = []
    for robot in np.unique(readings.robots):
        points, times, values, _ = (column[readings.robots == robot] for column in readings)
        cells = LocalCells(width, DEFAULT_ROUNDING).add_readings(
            np.column_stack([points, values]), times if has_times else None
        )
        robot_cells += [
            (str(robot), cell.cell_index, item) for cell in cells for item in decode_history(cell)
        ]
    return fit_map(width, robot_cells)


def score_node(splits, distort_times=None, has_times=True):
    """Return the scores of a node's latest map in each of `splits`, with `distort_times` applied."""
    trains = [split.train for split in splits]
    if distort_times:
        trains = [train._replace(times=distort_times(train.times, train.robots)) for train in trains]
    maps = [fit_node_map(train, has_times) for train in trains]
    predictions = [live_map.predict(split.points) for live_map, split in zip(maps, splits, strict=True)]
    return score_predictions(splits, predictions) | {"changing": sum(item.time is not None for item in maps)}


def benchmark_accuracy(options):
    """Print the accuracy of the map of the present, from past readings only, beside the peer's."""
    columns = "RMSE", "Static node's", "Peer's", "Over the peer's", "Coverage", "Width over the peer's"
    print_header("The map now, by a node", "Case", "Changing maps", *columns)
    ratios = []
    for case in generate_cases(options.data, options.quick):
        scores, static_scores = score_node(case.now), score_node(case.now, has_times=False)
        peer_scores = score_predictions(
            case.now, [fit_space_time_gp(*split.train[:3])(split.points, split.times) for split in case.now]
        )
        ratios.append(scores["rmse"] / peer_scores["rmse"])
        print_row(
            case.name,
            f"{scores['changing']} of {len(case.now)}",
            *(f"{item['rmse']:.3g}" for item in (scores, static_scores, peer_scores)),
            f"{ratios[-1]:.2f}",
            f"{scores['coverage']:.0%}",
            f"{scores['interval_width'] / peer_scores['interval_width']:.2f}",
        )
    print_row("Geometric mean", *[""] * 4, f"{np.exp(np.mean(np.log(ratios))):.2f}", "", "")


def replace_times(times, rows, time_s):
    """Return a copy of `times` with `time_s` at `rows`."""
    times = times.copy()
    times[rows] = time_s
    return times


CLOCK_FAULTS = {
    "none": lambda times, robots: times,
    "one starts at 0, the others in 2027": lambda times, robots: times + 1.8e9 * (robots > 0),
    "one is a day ahead": lambda times, robots: times + 86_400 * (robots == 0),
    "each is up to 20 min off": lambda times, robots: times + np.array([0, 1200, -700, 300, -100])[robots],
    "one restarts at 0": lambda times, robots: np.where(robots == 0, times % 1500, times),
    "all restart at 0": lambda times, robots: times % 1500,
    "one jumps a day ahead": lambda times, robots: times + 86_400 * ((robots == 0) & (times > 1000)),
    "two absurd times, one last": lambda times, robots: replace_times(times, [100, -1], 1e14),
    "random": lambda times, robots: np.random.default_rng(0).permutation(times),
}


def benchmark_clocks(options):
    """Print the RMSE of the map of the present under each of `CLOCK_FAULTS`, over that of a static map."""
    fields = ("Plume", "Drift", "Sudden change", "Static smooth")[: 1 if options.quick else None]
    print_header("RMSE over a static map's, with wrong clocks", "Clocks", *fields)
    cases = [build_synthetic_case(field, "robots").now[1::2] for field in fields]
    static_rmses = [score_node(splits, has_times=False)["rmse"] for splits in cases]
    for name, distort_times in CLOCK_FAULTS.items():
        rmses = [score_node(splits, distort_times)["rmse"] for splits in cases]
        print_row(name, *(f"{ratio:.2f}" for ratio in np.divide(rmses, static_rmses)))


def measure_mission(sampling, hour_count, readings_per_hour):
    """Return the kB of a checkpoint, the kB sent in the last hour, the fitting time and the RMSE."""
    rng, network = np.random.default_rng(0), SimulatedNetwork()
    evaluate_field, width = build_field("Rotating blobs", np.random.default_rng(0)), (10.0, 10.0)
    nodes = [network.add_node(f"robot {robot}", width) for robot in range(ROBOT_COUNT)]
    network.set_groups(nodes)
    survey = build_synthetic_case("Plume", sampling, reading_count=readings_per_hour).readings
    for hour in range(hour_count):
        initial_bytes = network.broadcast_bytes
        for rows in np.array_split(np.arange(readings_per_hour), 20):
            for robot, node in enumerate(nodes):
                points, times, *_ = (column[rows][survey.robots[rows] == robot] for column in survey)
                values = rng.normal(evaluate_field(points / 100, times / DURATION_S), 0.02)
                node.add_readings(points, values, times=times + hour * DURATION_S)
            assert network.run_until_converged()
    sent_bytes, state = network.broadcast_bytes - initial_bytes, nodes[0].state
    start_time = time.process_time()
    live_map = fit_map(width, state.take_snapshot())
    fit_s, points = time.process_time() - start_time, survey.points[::10]
    errors = live_map.mean(points) - evaluate_field(points / 100, np.ones(len(points)))
    log_bytes = sum(len(encode_message(record)) for record in state._build_checkpoint(None))
    network.close()
    return log_bytes / 1e3, sent_bytes / 1e3, fit_s, np.sqrt(np.mean(errors**2))


def benchmark_long_missions(options):
    """Print a node's costs after a mission on bounded ground, and after one ten times as long."""
    columns = "State, kB", "Sent in the last hour, kB", "Fit, s", "RMSE now"
    print_header("A long mission", "Readings", "Hours", *columns)
    for sampling in ("stations", "robots"):
        hour_counts = (1, 2) if options.quick else (1, 2, 10, 20)
        for hour_count in hour_counts:
            figures = measure_mission(sampling, hour_count, 2000)
            print_row(sampling, hour_count, *(f"{figure:.3g}" for figure in figures))


if __name__ == "__main__":
    run_benchmarks(
        __doc__, {"accuracy": benchmark_accuracy, "clocks": benchmark_clocks, "long": benchmark_long_missions}
    )
