"""Benchmark a live swarm's accuracy, latency and traffic."""

import json
import resource
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from measure import parse_arguments, print_header, print_row

# isort: split
import namespaces
import numpy as np
from live_hosts import measure_partition_recovery
from live_schedules import SimulatedNetwork, measure_resync_bytes, run_restore_schedule, run_schedule

import swarmsbl
from swarmsbl.agents.live.cell_codec import DEFAULT_ROUNDING
from swarmsbl.agents.live.cell_map import fit_map
from swarmsbl.agents.live.history_codec import decode_history
from swarmsbl.agents.live.local_cells import LocalCells
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan

# Overrides of `patrol`. Each field gets a basis width of about one step length.
FIELD_OVERRIDES = {
    "terrain": {},
    "lab": {"field.name": "lab", "field.snr_db": 30, "basis.width": None, "consensus.rounding": "auto"},
    "sinc, 20 dB": {
        "field.name": "sinc",
        "field.snr_db": 20,
        "basis.width": None,
        "consensus.rounding": "auto",
    },
    "sinc, 60 dB": {
        "field.name": "sinc",
        "field.snr_db": 60,
        "basis.width": None,
        "consensus.rounding": "auto",
    },
}


def scale_overrides(overrides, seed):
    """Return `overrides` with `seed`, and the built-in's width and range scaled to the field's side."""
    if not overrides:
        return {"seed": seed}
    world = build_plan(load_scenario("patrol", overrides | {"basis.width": 1})).world
    side = np.ptp(world.extent, axis=1).max()
    return overrides | {"seed": seed, "basis.width": side / 40, "patrol.range": side * 6 / 32}


def benchmark_schedules(schedule_count):
    """Run `schedule_count` seeded fault schedules, and print the seeds that fail."""
    print_header("Seeded schedules", "Schedules", "That failed", "CPU")
    failed_seeds = []
    start_time = time.thread_time()
    for seed in range(schedule_count):
        try:
            run_schedule(seed, compare_maps=seed % 10 == 0)
            run_restore_schedule(seed)
        except AssertionError:
            failed_seeds.append(seed)
    print_row(f"{schedule_count:,}", failed_seeds or "none", f"{time.thread_time() - start_time:.0f} s")


def compute_batch_rmse(overrides, result):
    """Return the RMSE of a batch run with the partition of readings, width and levels of `result`."""
    world = build_plan(load_scenario("patrol", overrides)).world
    with tempfile.TemporaryDirectory() as directory:
        files = [Path(directory, f"{robot}.csv") for robot in range(world.agent_count)]
        for file, readings in zip(files, world.shares, strict=True):
            np.savetxt(
                file,
                np.column_stack([readings.points, readings.values]),
                delimiter=",",
                header="x,y,v",
                comments="",
            )
        basis = {key: result.chosen["basis"][key] for key in ("width", "levels")}
        scenario = {"survey": {"files": files, "value": "v"}, "basis": basis}
        batch = swarmsbl.run(scenario, in_memory=True)
    points, truth, _ = world.sample_validation_set()
    return np.sqrt(np.mean((batch.predict(points)[0] - truth) ** 2))


def benchmark_patrols(seed_count):
    """Print the accuracy and traffic of `patrol` on each field, over `seed_count` seeds.

    The gap is between the halfway RMSE of robots that never communicate and of robots that always can. "As
    readings" is the cost of passing each reading to every other robot, at 24 bytes.
    """
    columns = (
        "Halfway RMSE: always connected",
        "in range only",
        "never",
        "Fraction of the gap closed: median",
        "minimum",
    )
    print_header(
        "`patrol`",
        "Field",
        "Final RMSE over a batch run's: median",
        "worst",
        *columns,
        "Bytes",
        "As readings",
    )
    for name, overrides in FIELD_OVERRIDES.items():
        ratios, halfway_rmses, sent_bytes = [], [], []
        for seed in range(seed_count):
            settings = scale_overrides(overrides, seed) | {"patrol.snapshots": 2}
            range_overrides = {"patrol.range": np.inf}, {}, {"patrol.range": 0}
            runs = [
                swarmsbl.run("patrol", settings | range_override, in_memory=True)
                for range_override in range_overrides
            ]
            ratios.append(runs[1].estimate.rmse / compute_batch_rmse(settings, runs[1]))
            halfway_rmses.append([run.estimate.details["halfway_rmse"] for run in runs])
            sent_bytes.append(runs[1].load.broadcast_bytes)
        connected_rmse, in_range_rmse, isolated_rmse = np.transpose(halfway_rmses)
        gap_fractions = (isolated_rmse - in_range_rmse) / (isolated_rmse - connected_rmse)
        worst_ratio = max(ratios, key=lambda ratio: abs(ratio - 1))
        median_cells = (f"{median:.4g}" for median in np.median(halfway_rmses, axis=0))
        gap_cells = f"{np.median(gap_fractions):.0%}", f"{gap_fractions.min():.0%}"
        flooding_bytes = 24 * sum(agent.readings for agent in runs[1].agents) * (len(runs[1].agents) - 1)
        print_row(
            name,
            f"{np.median(ratios):.4f}",
            f"{worst_ratio:.4f}",
            *median_cells,
            *gap_cells,
            f"{np.median(sent_bytes) / 1e3:.0f} kB",
            f"{flooding_bytes / 1e3:.0f} kB",
        )


def benchmark_resynchronization(seed_count):
    """Print the bytes sent to resynchronize after a network partition, for short and long missions."""
    print_header(
        "Healing a partition of 20 steps",
        "Area",
        "After 100 steps",
        "After 1,000",
        "Ratio: median",
        "worst",
    )
    for region, side in (("the same 40 × 40 widths", 40), ("ever new", None)):
        byte_counts = []
        for seed in range(seed_count):
            byte_counts.append([measure_resync_bytes(step_count, side, seed) for step_count in (100, 1000)])
        ratios = np.divide(*np.transpose(byte_counts)[::-1])
        print_row(
            region,
            *(f"{size / 1e3:.1f} kB" for size in np.median(byte_counts, axis=0)),
            f"{np.median(ratios):.2f}",
            f"{ratios.max():.2f}",
        )


def start_node_chain(stack, node_count, **options):
    """Start `node_count` nodes, each connected to the previous one, and return them. `stack` closes them."""
    directory = stack.enter_context(tempfile.TemporaryDirectory())
    nodes = []
    for index in range(node_count):
        peers = [node.address for node in nodes[-1:]]
        node = swarmsbl.Node(f"rover-{index}", peers=peers, width=1, state=f"{directory}/{index}", **options)
        nodes.append(stack.enter_context(node))
    return nodes


def wait_until(condition, timeout_s=60):
    """Poll until `condition()` is true. Exit with an error after `timeout_s` seconds."""
    start_time = time.monotonic()
    while not condition():
        if time.monotonic() > start_time + timeout_s:
            sys.exit(f"The nodes did not converge within {timeout_s} s.")
        time.sleep(0.002)


def benchmark_latency(trial_count):
    """Print the latency from `add` to a node three hops away, over `trial_count` readings."""
    print_header("From `add` to a node three hops away, on loopback", "Readings", "Median", "Worst")
    rng = np.random.default_rng(0)
    latencies_s = []
    with ExitStack() as stack:
        first, *_, last = start_node_chain(stack, 4, discover=False)
        for reading_count in range(1, trial_count + 1):
            time.sleep(rng.random())
            start_time = time.monotonic()
            first.add(20 * rng.random(2), rng.random())
            wait_until(lambda: last.readings() == {first.name: reading_count})  # noqa: B023
            latencies_s.append(time.monotonic() - start_time)
    print_row(trial_count, f"{np.median(latencies_s):.2f} s", f"{max(latencies_s):.2f} s")


def measure_idle_rates(duration_s):
    """Return the broadcast and link bytes per second of each of ten idle nodes, over `duration_s` seconds."""
    with ExitStack() as stack:
        nodes = start_node_chain(stack, 10)
        for index, node in enumerate(nodes):
            node.add(np.random.default_rng(index).uniform(0, 20, (500, 2)), np.arange(500))
        wait_until(lambda: all(sum(node.readings().values()) == 5000 for node in nodes))
        byte_counts = []
        for sleep_s in (60, duration_s):
            time.sleep(sleep_s)
            snapshots = [node.ledger() for node in nodes]
            byte_counts.append(
                [(counters.broadcast_bytes, sum(counters.links.values())) for counters in snapshots]
            )
    return np.diff(byte_counts, axis=0)[0] / duration_s


def benchmark_idle_traffic(duration_s, concurrent_benchmarks=()):
    """Print the traffic of idle nodes. It is untimed, so `concurrent_benchmarks` run during the wait."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(measure_idle_rates, duration_s)
        for benchmark in concurrent_benchmarks:
            benchmark()
    rates = future.result()
    title = f"Ten idle nodes on loopback, for {duration_s} s after the first minute"
    print_header(title, "Per node", "Broadcast", "On its nine links")
    for name, summary in (("mean", rates.mean(axis=0)), ("maximum", rates.max(axis=0))):
        print_row(name, *(f"{rate:.1f} B/s" for rate in summary))


def benchmark_add(reading_count):
    """Print the time per `add`, the peak memory and the state size, up to `reading_count` readings."""
    print_header(
        "`add`, one reading at a time in the same area",
        "Readings",
        "Mean time",
        "Peak memory",
        "State directory",
    )
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory, swarmsbl.Node("rover", width=1, state=directory) as node:
        added_count = elapsed_s = 0
        for target_count in (reading_count // 100, reading_count // 10, reading_count):
            while added_count < target_count:
                points = rng.uniform(0, 30, (1000, 2))
                values = np.sin(points[:, 0] / 3) + 0.1 * rng.standard_normal(1000)
                start_time = time.perf_counter()
                for point, value in zip(points, values, strict=True):
                    node.add(point, value)
                elapsed_s += time.perf_counter() - start_time
                added_count += 1000
            node.map()
            peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            stored_bytes = sum(file.stat().st_size for file in Path(directory).iterdir())
            print_row(
                f"{added_count:,}",
                f"{1e3 * elapsed_s / added_count:.2f} ms",
                f"{peak_kb / 1e3:.0f} MB",
                f"{stored_bytes / 1e6:.1f} MB",
            )


def benchmark_disk_writes(duration_s):
    """Print the bytes per second that a node writes to disk at ten readings a second, with bookmarks."""

    def read_written_bytes():
        return int(dict(map(str.split, Path("/proc/self/io").read_text().splitlines()))["write_bytes:"])

    print_header("Ten readings a second", "Readings", "Written to disk")
    with tempfile.TemporaryDirectory() as directory, swarmsbl.Node("rover", width=1, state=directory) as node:
        initial_bytes, start_time = read_written_bytes(), time.monotonic()
        for index in range(10 * duration_s):
            node.add((index / 10, np.sin(index / 50)), np.cos(index / 70), bookmark=b"%200d" % index)
            time.sleep(max(start_time + (index + 1) / 10 - time.monotonic(), 0))
        print_row(10 * duration_s, f"{(read_written_bytes() - initial_bytes) / duration_s / 1e3:.1f} kB/s")


def benchmark_large_store(side):
    """Print the cost of `side` × `side` cells: to publish, to send to a new node, to open and to repair."""
    columns = "CPU to publish", "to send", "to open", "Bytes to send", "to update one", "to repair a bit"
    print_header("A large store", "Cells", *columns, "Log", "Memory")
    rng, network, times = np.random.default_rng(0), SimulatedNetwork(), [time.process_time()]
    points = np.indices((side, side)).reshape(2, -1).T + rng.random((side**2, 2))
    network.set_groups([rover := network.add_node("rover"), base := network.add_node("base")])
    byte_counts = [0]

    def record_convergence():
        assert network.run_until_converged()
        byte_counts.append(network.broadcast_bytes)

    rover.state.add_readings(points, rng.random(side**2))
    rover.compact_journal()
    times.append(time.process_time())
    record_convergence()
    base.compact_journal()
    times.append(time.process_time())
    base.kill()
    base.start()
    times.append(time.process_time())
    record_convergence()
    rover.add_readings([(1, 1)], [1])
    record_convergence()
    base.compact_journal()
    base.kill()
    log_bytes = (base.directory / "state.log").stat().st_size
    base.flip_stored_bit(8 * log_bytes // 2)
    tracemalloc.start()
    base.start()
    memory_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    record_convergence()
    network.close()
    send_bytes, _, update_bytes, repair_bytes = np.diff(byte_counts)
    print_row(
        f"{side**2:,}",
        *(f"{duration_s:.1f} s" for duration_s in np.diff(times)),
        f"{send_bytes / 1e6:.1f} MB",
        f"{update_bytes} B",
        *(f"{size / 1e6:.1f} MB" for size in (repair_bytes, log_bytes, memory_bytes)),
    )


def benchmark_migration():
    """Print how far the map of a stored directory of format 1 moves, in its former error bars."""
    print_header(
        "Migration of format 1", "Node", "Shift of the mean: RMS", "worst", "Median `std` over before"
    )
    directory, network = Path(__file__).parents[1] / "tests/live/stored/format-1-swarm", SimulatedNetwork()
    expected = json.loads((directory / "predicted.json").read_bytes())
    for name in ("owner", "late"):
        snapshot = network.add_node(name, copy_from=directory / name).state.take_snapshot()
        mean, std = fit_map((1.0, 1.0), snapshot).predict(expected["points"])
        shifts = np.abs(mean - expected["mean"]) / expected["std"]
        figures = np.sqrt(np.mean(shifts**2)), shifts.max(), np.median(std / expected["std"])
        print_row(name, *(f"{figure:.2f}" for figure in figures))
    network.close()


def benchmark_large_maps(side_lengths):
    """Print the time to encode and fit a square map of each of `side_lengths`, and its RMSE."""
    print_header(
        "A node's map of a new area, at one reading a cell", "Cells", "Bases", "To encode", "To fit", "RMSE"
    )
    rng = np.random.default_rng(0)

    def evaluate_field(points):
        return np.sin(points / 3).sum(axis=1) + np.cos(points.sum(axis=1) / 11)

    for side in side_lengths:
        points = rng.uniform(0, side, (side**2, 2))
        test_points = rng.uniform(0, side, (1000, 2))
        values = evaluate_field(points) + 0.1 * rng.standard_normal(len(points))
        start_time = time.process_time()
        cells = LocalCells((1.0, 1.0), DEFAULT_ROUNDING).add_readings(np.column_stack([points, values]))
        encoded_time = time.process_time()
        live_map = fit_map(
            (1.0, 1.0),
            (("rover", cell.cell_index, decode_history(cell)[0]) for cell in cells),
        )
        time_cells = f"{encoded_time - start_time:.2f} s", f"{time.process_time() - encoded_time:.2f} s"
        rmse = np.sqrt(np.mean((live_map.mean(test_points) - evaluate_field(test_points)) ** 2))
        print_row(f"{side} × {side}", f"{len(live_map.posterior.weights):,}", *time_cells, f"{rmse:.3f}")


def benchmark_partition_recovery():
    """Print the time that ten nodes in network namespaces take to converge after a partition."""
    if not namespaces.is_available():
        return print("\nNetwork namespaces need root, iproute2 and nftables.")
    print_header("Ten nodes in network namespaces", "Cut for", "Agreed again after")
    with tempfile.TemporaryDirectory() as directory, namespaces.NamespaceHosts(10, directory) as hosts:
        print_row("30 s", f"{measure_partition_recovery(hosts, Path(directory), 30):.1f} s")


if __name__ == "__main__":
    timed_benchmarks = {
        "adding": lambda: benchmark_add(10**5 if options.quick else 2 * 10**5),  # first: peak RSS never falls
        "hops": lambda: benchmark_latency(10 if options.quick else 20),
        "maps": lambda: benchmark_large_maps((30, 60) if options.quick else (30, 60, 120)),
        "disk": lambda: benchmark_disk_writes(10 if options.quick else 60),
        "store": lambda: benchmark_large_store(100 if options.quick else 500),
        "hosts": benchmark_partition_recovery,
    }
    untimed_benchmarks = {
        "schedules": lambda: benchmark_schedules(100 if options.quick else 2000),
        "patrols": lambda: benchmark_patrols(1 if options.quick else 3),
        "migration": benchmark_migration,
        "healing": lambda: benchmark_resynchronization(1 if options.quick else 3),
    }
    benchmarks = (
        timed_benchmarks
        | untimed_benchmarks
        | {"idle": lambda *args: benchmark_idle_traffic(60 if options.quick else 120, *args)}
    )
    options = parse_arguments(__doc__, only={"choices": list(benchmarks), "help": "one of the tables"})
    if options.only:
        benchmarks[options.only]()
    else:
        for benchmark in timed_benchmarks.values():
            benchmark()
        benchmarks["idle"](untimed_benchmarks.values())
