"""Benchmark the accuracy and speed of `block_precision` against gglasso and scikit-learn.

    python benchmarks/networks.py [--quick] [--data DIR]

DIR contains molene/{hourly,stations}.csv and fmri_nyu_gordon/{timeseries,regions}.csv. Times are CPU
seconds on one thread, from the covariance to the estimate.
"""

import measure  # isort: skip

import time
import warnings
from functools import partial
from math import gcd

import numpy as np
import pandas as pd
import peers
from measure import print_header
from scipy.spatial.distance import pdist, squareform
from sklearn.covariance import GraphicalLassoCV, log_likelihood

from swarmsbl import block_precision
from swarmsbl.agents.learning.moments import Moments
from swarmsbl.agents.learning.precision.layout import BlockLayout
from swarmsbl.agents.learning.precision.solvers import SOLVERS
from swarmsbl.scenarios.planted import plant, plant_paper_benchmark


def time_task(task):
    """Call `task` repeatedly for at least 0.2 s, and return its result and its minimum CPU time."""
    times = []
    while sum(times) < 0.2:
        start_time = time.process_time()
        result = task()
        times.append(time.process_time() - start_time)
    return result, min(times)


def print_numeric_row(*cells):
    """Print `cells` as a table row, with floats to four significant digits."""
    texts = [f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells]
    measure.print_row(*texts)


def extract_edges(precision, sizes):
    """Return the node pairs whose block of `precision` is non-zero, for nodes of `sizes` columns."""
    return np.argwhere(np.triu(BlockLayout(sizes).sum_blocks(np.abs(precision)), 1))


def time_gglasso(covariance, sizes, penalty):
    """Run gglasso with `penalty`, and return its CPU time and its precision matrix.

    It needs equal blocks, so the block size is the greatest common divisor of `sizes`.
    """
    return peers.time_in_worker(peers.fit_gglasso, covariance, gcd(*sizes), penalty)


def tune_gglasso(truth, covariance, penalties):
    """Return the penalty, F1, KL loss and time of the run over `penalties` with the best F1.

    A tie goes to the lower loss.
    """
    runs = []
    for penalty in penalties:
        seconds, precision = time_gglasso(covariance, truth.sizes, penalty)
        f1 = truth.edge_f1(extract_edges(precision, truth.sizes))
        runs.append((penalty, f1, truth.kl_loss(precision), seconds))
    best = max(runs, key=lambda run: (run[1], -run[2]))
    suffix = " (end of list)" if len(runs) > 1 and best in (runs[0], runs[-1]) else ""
    return f"{best[0]:.3g}{suffix}", *best[1:]


def benchmark_synthetic_graphs(quick):
    """Print the F1, KL loss and time of `block_precision` and gglasso on graphs with a ground truth."""
    print_header(
        "Known graphs: untuned, beside gglasso at its best-F1 λ",
        *(
            "Graph",
            "d",
            "T",
            "F1",
            "KL",
            "s",
            "gglasso λ",
            "its F1",
            "its KL",
            "its s",
            "Speed-up",
            "KL ratio",
        ),
    )
    cases = [
        ("planted", partial(plant, [5] * 33), 1000, np.linspace(0.3, 0.6, 7 if quick else 13)),
        ("authors'", partial(plant_paper_benchmark, 165), 1650, np.geomspace(0.005, 0.08, 3 if quick else 9)),
    ]
    if not quick:
        # A run of gglasso takes up to a minute at these sizes, so its lists are short or empty. At d = 2,200
        # it gets the best of 0.4, 0.45 and 0.5.
        cases += [
            ("planted", partial(plant, [5] * 132), 1000, np.linspace(0.375, 0.525, 7)),
            ("authors'", partial(plant_paper_benchmark, 660), 6600, [0.003, 0.006, 0.012, 0.024]),
            ("planted", partial(plant, [5] * 440), 1000, [0.45]),
            ("authors'", partial(plant_paper_benchmark, 2200), 22000, []),
        ]
    time_gglasso(np.eye(6), [3, 3], 0.1)  # Exclude JIT compilation from the times.
    for name, build_graph, sample_count, penalties in cases:
        truth = build_graph()
        covariance = np.cov(truth.sample(sample_count), rowvar=False, bias=True)
        seconds, network = peers.time_best_of_three(block_precision, covariance, sample_count, truth.sizes)
        loss = truth.kl_loss(network.precision)
        baseline_cells = ["not run"] + [""] * 5
        if len(penalties):
            baseline = tune_gglasso(truth, covariance, penalties)
            baseline_cells = [*baseline, baseline[3] / seconds, loss / baseline[2]]
        print_numeric_row(
            name, len(covariance), sample_count, truth.edge_f1(network.edges), loss, seconds, *baseline_cells
        )


def benchmark_block_solvers():
    """Print the time of the conjugate gradient solver relative to the direct one, by block size."""
    print_header(
        "Time with conjugate gradients over time with the direct solve", "Block", "One solve", "Whole fit"
    )
    for size in (3, 5, 15, 60):
        truth = plant([size] * 8)
        covariance = np.cov(truth.sample(5000), rowvar=False, bias=True)
        M, R = covariance[:size, :size], covariance[:size, size : 2 * size]
        solve_times = {name: time_task(partial(solve, M, R))[1] for name, solve in SOLVERS.items()}
        fit = partial(block_precision, covariance, 5000, truth.sizes)
        fit_times = {name: time_task(partial(fit, solver=name))[1] for name in SOLVERS}
        print_numeric_row(
            size, solve_times["cg"] / solve_times["direct"], fit_times["cg"] / fit_times["direct"]
        )


def print_held_out_scores(title, rows, sizes, distances=None):
    """Fit each model on the first three quarters of `rows`, and print its log-likelihood on the last quarter.

    With `distances`, a condensed matrix of distances between nodes, also print the mean edge length.
    """
    train, test = np.split(rows, [3 * len(rows) // 4])
    train, test = ((part - train.mean(axis=0)) / train.std(axis=0) for part in (train, test))
    moments = Moments.from_rows(train, sizes)
    diagonal_mask = BlockLayout(sizes).build_entry_mask(np.zeros((len(sizes),) * 2, dtype=bool))
    models = {
        "block-diagonal": lambda: np.linalg.inv(moments.covariance * diagonal_mask),
        "The default": lambda: moments.fit().precision,
        "The same, with BIC": lambda: moments.fit(penalty="bic").precision,
        "block_precision on the covariance": lambda: (
            block_precision(moments.covariance, len(train), sizes).precision
        ),
        "GraphicalLassoCV": lambda: GraphicalLassoCV().fit(train).precision_,
    }
    length_columns = [] if distances is None else [f"Mean edge, km (any pair: {distances.mean():.0f})"]
    print_header(title, "Model", "Edges", "Held-out log-likelihood per row", "s", *length_columns)
    for name, fit_model in models.items():
        precision, seconds = time_task(fit_model)
        edges = extract_edges(precision, sizes)
        length_cells = (
            [squareform(distances)[tuple(edges.T)].mean()]
            if length_columns and len(edges)
            else [""] * len(length_columns)
        )
        print_numeric_row(
            name, len(edges), log_likelihood(test.T @ test / len(test), precision), seconds, *length_cells
        )


def benchmark_real_data(directory, quick):
    """Print the held-out scores on the public data sets in `directory`."""
    hourly = pd.read_csv(directory / "molene/hourly.csv", index_col="time")
    stations = pd.read_csv(directory / "molene/stations.csv", index_col="station")
    positions = stations.loc[[int(name.split("_")[0]) for name in hourly.columns[::3]]]
    distances = pdist(positions[["easting_km", "northing_km"]])
    print_held_out_scores("Molene weather stations", hourly.to_numpy(), [3] * len(positions), distances)
    if not quick:
        series = pd.read_csv(directory / "fmri_nyu_gordon/timeseries.csv")
        regions = pd.read_csv(directory / "fmri_nyu_gordon/regions.csv").sort_values("network", kind="stable")
        sizes = regions.groupby("network").size().tolist()
        print_held_out_scores(
            "fMRI, a node for each brain network", series[regions["column"]].to_numpy(), sizes
        )


if __name__ == "__main__":
    options = measure.parse_arguments(__doc__)
    warnings.filterwarnings("ignore", module="sklearn|numpy")  # GraphicalLassoCV warns at small λ.
    benchmark_synthetic_graphs(options.quick)
    benchmark_block_solvers()
    if options.data:
        benchmark_real_data(options.data, options.quick)
