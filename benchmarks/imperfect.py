"""Benchmark graph estimation on non-Gaussian or corrupted rows, and regression on few rows.

    python benchmarks/imperfect.py [--quick]

A graph's 1,000 rows are split into ten shards, which run the swarm's collectives with exact sums.

"Lag one alone" is `block_precision` on the complete rows, with their `lag_covariance`. gglasso gets pairwise
normal scores and its best λ, on three seeds.
"""

import measure  # isort: skip

import warnings

import numpy as np
import pandas as pd
from measure import print_header, print_row
from networks import extract_edges, time_gglasso
from scipy.linalg import eigh
from scipy.signal import lfilter
from scipy.stats import norm
from sklearn.linear_model import LassoCV

from swarmsbl import FMLMRegressor, Statistics, block_precision, fmlm
from swarmsbl.agents.learning.moments import estimate_moments
from swarmsbl.agents.learning.precision.collectives import run_locally
from swarmsbl.scenarios.planted import plant

ROW_COUNT = 1000
SHARD_COUNT = 10
BASELINE_SEED_COUNT = 3  # gglasso's search for λ takes most of the time.
FIRST_SEED = 1000  # The tests use lower seeds.


def sample_ar1(rng, shape, phi):
    """Return AR(1) series of unit variance with coefficient `phi`, one per column of `shape`."""
    noise = rng.standard_normal((2 * shape[0], shape[1]))
    return lfilter([np.sqrt(1 - phi**2)], [1, -phi], noise, axis=0)[shape[0] :]


def rescale_to_student_t(rng, x):
    """Return the Gaussian rows `x` rescaled to a multivariate t with 4 degrees of freedom."""
    return x / np.sqrt(rng.chisquare(4, (len(x), 1)) / 4)


def replace_randomly(rng, x, mask_shape, fraction, values):
    """Return `x` with a random `fraction` replaced by `values`, under a mask of `mask_shape`."""
    return np.where(rng.random(mask_shape) < fraction, values, x)


# Each transform takes a random generator and Gaussian rows x, and returns the rows to fit.
INDEPENDENT_TRANSFORMS = {
    "Gaussian": lambda rng, x: x,
    "AR(1) 0.99 and noise": lambda rng, x: sample_ar1(rng, x.shape, 0.99) + x / 2,
    "AR(1) 0.95 and noise": lambda rng, x: sample_ar1(rng, x.shape, 0.95) + x / 2,
    "Random walks and noise": lambda rng, x: rng.standard_normal(x.shape).cumsum(axis=0) + 5 * x,
    "Linear drifts": lambda rng, x: (
        np.outer(np.linspace(0, 3, ROW_COUNT), rng.standard_normal(x.shape[1])) + x
    ),
    "One row of zeros, readings near 20": lambda rng, x: np.insert(
        20 + x[1:], rng.integers(ROW_COUNT), 0, axis=0
    ),
    "Multivariate t, 4 degrees of freedom": rescale_to_student_t,
    "Resonance, period 12": lambda rng, x: lfilter([1], [1, -1.9 * np.cos(np.pi / 6), 0.95**2], x, axis=0),
    "Day and night differ in variance": lambda rng, x: (
        x * (1.2 + np.sin(np.arange(ROW_COUNT) * np.pi / 12))[:, None]
    ),
    "Outages of 100 rows": lambda rng, x: np.where(
        (rng.random((10, x.shape[1])) < 0.2).repeat(100, axis=0), np.nan, sample_ar1(rng, x.shape, 0.9) + x
    ),
}
CORRUPTING_TRANSFORMS = {
    "Gaussian": lambda rng, x: x,
    "2% of rows are zeros": lambda rng, x: replace_randomly(rng, 20 + x, (ROW_COUNT, 1), 0.02, 0),
    "2% of rows are wide noise": lambda rng, x: replace_randomly(
        rng, x, (ROW_COUNT, 1), 0.02, rng.normal(0, 10, x.shape)
    ),
    "1% of cells are spikes": lambda rng, x: replace_randomly(rng, x, x.shape, 0.01, 100),
    "Log-normal": lambda rng, x: np.exp(1.5 * x),
    "Multivariate t, 4 degrees of freedom": rescale_to_student_t,
    "10% of cells are empty": lambda rng, x: replace_randomly(rng, x, x.shape, 0.1, np.nan),
    "A sensor that saturates": lambda rng, x: np.minimum(x, 1),
}


def fit_default_edges(rows, sizes):
    """Return the edges that the default estimator finds in `rows`, for nodes of `sizes` columns."""
    moments = run_locally(
        lambda comm, shard: estimate_moments(comm, shard, sizes), np.array_split(rows, SHARD_COUNT)
    )
    return moments[0].fit().edges


def fit_lag_one_edges(rows, sizes):
    """Return the edges that `block_precision` finds from the complete `rows` and their lag-one covariance."""
    rows = rows[~np.isnan(rows).any(axis=1)]
    if len(rows) < max(sizes) + 3:
        return []
    S = np.cov(rows, rowvar=False, bias=True)
    lagged = S - np.cov(np.diff(rows, axis=0), rowvar=False, bias=True) / 2
    return block_precision(S, len(rows), sizes, lag_covariance=lagged).edges


def compute_best_rank_lasso_f1(rows, truth):
    """Return gglasso's F1 at its best λ, on the pairwise correlations of the normal scores of `rows`."""
    frame = pd.DataFrame(rows)
    eigenvalues, eigenvectors = eigh(((frame.rank() - 0.5) / frame.count()).apply(norm.ppf).corr())
    S = eigenvectors * np.maximum(eigenvalues, 1e-3) @ eigenvectors.T
    fits = (time_gglasso(S, truth.sizes, penalty)[1] for penalty in np.linspace(0.2, 0.6, 9))
    return max(truth.edge_f1(extract_edges(precision, truth.sizes)) for precision in fits)


def format_summary(values, select_worst, digits):
    """Format the mean, the median and `select_worst(values)` with `digits` decimals."""
    return f"{np.mean(values):.{digits}f}, {np.median(values):.{digits}f}, {select_worst(values):.{digits}f}"


def benchmark_false_edges(seeds):
    """Print the number of edges that each method finds between independent nodes."""
    print_header(
        "False edges of 45: mean, median, worst", "Rows", "Nodes of 1", "Nodes of 3", "Lag one alone, of 3"
    )
    for name, transform in INDEPENDENT_TRANSFORMS.items():
        cells = []
        for size, method in ((1, fit_default_edges), (3, fit_default_edges), (3, fit_lag_one_edges)):
            rngs = map(np.random.default_rng, seeds)
            tables = (transform(rng, rng.standard_normal((ROW_COUNT, 10 * size))) for rng in rngs)
            cells.append(format_summary([len(method(rows, [size] * 10)) for rows in tables], max, 2))
        print_row(name, *cells)


def benchmark_edge_f1(seeds):
    """Print each method's edge F1 on planted graphs, with corrupted and with autocorrelated rows."""
    print_header(
        "F1, 15 nodes of 3: mean, median, worst", "Rows", "Default", "Lag one alone", "gglasso on ranks"
    )
    for name, transform in CORRUPTING_TRANSFORMS.items():
        scores, baseline_scores = [], []
        for seed in seeds:
            truth = plant([3] * 15, seed=seed)
            rows = transform(np.random.default_rng([seed, 2]), truth.sample(ROW_COUNT, seed))
            scores.append(
                [
                    truth.edge_f1(method(rows, truth.sizes))
                    for method in (fit_default_edges, fit_lag_one_edges)
                ]
            )
            if len(baseline_scores) < BASELINE_SEED_COUNT:
                baseline_scores.append(compute_best_rank_lasso_f1(rows, truth))
        print_row(
            name, *(format_summary(column, min, 3) for column in (*np.transpose(scores), baseline_scores))
        )

    print_header(
        "F1 on the built-in's graph: mean, median, worst", "Autocorrelation", "Default", "Lag one alone"
    )
    for phi in (0, 0.5, 0.9):
        scores = []
        for seed in seeds:
            truth = plant([3, 5, 8] * 10, seed=seed)
            rows = truth.sample(ROW_COUNT, seed, phi)
            scores.append(
                [
                    truth.edge_f1(method(rows, truth.sizes))
                    for method in (fit_default_edges, fit_lag_one_edges)
                ]
            )
        print_row(phi, *(format_summary(column, min, 3) for column in np.transpose(scores)))


def predict_with_raw_fmlm(X, y, X_test):
    """Fit `fmlm` without small-sample corrections, and return its predictive mean and std at `X_test`."""
    X_mean, y_mean = X.mean(axis=0), y.mean()
    stats = Statistics.from_data(X - X_mean, y - y_mean)
    posterior = fmlm(Statistics(stats.gram, stats.c, stats.yy, len(y) - 1))
    mean, std = posterior.predict(X_test - X_mean, return_std=True)
    return y_mean + mean, np.hypot(std, posterior.noise_std / np.sqrt(len(y)))


def benchmark_regression(seeds, row_counts):
    """Print the RMSE and coverage of each regressor for each of `row_counts`."""
    print_header(
        "2,000 features, 3 real. RMSE over the mean's (mean, median, worst), and 95% coverage",
        *("Rows", "FMLMRegressor", "Its coverage", "fmlm alone", "Its coverage", "LassoCV"),
    )
    for row_count in row_counts:
        scores = []
        for rng in map(np.random.default_rng, seeds):
            X = rng.standard_normal((row_count + 300, 2000))
            y = X[:, :3] @ rng.uniform(1, 2, 3) + rng.standard_normal(len(X)) / 2
            X, X_test = np.split(X, [row_count])
            y, y_test = np.split(y, [row_count])
            baseline_error = np.linalg.norm(y_test - y.mean())
            seed_scores = []
            for mean, std in (
                FMLMRegressor().fit(X, y).predict(X_test, return_std=True),
                predict_with_raw_fmlm(X, y, X_test),
            ):
                seed_scores += [
                    np.linalg.norm(mean - y_test) / baseline_error,
                    np.mean(np.abs(mean - y_test) < 1.96 * std),
                ]
            scores.append(
                [
                    *seed_scores,
                    np.linalg.norm(LassoCV(cv=3).fit(X, y).predict(X_test) - y_test) / baseline_error,
                ]
            )
        columns = enumerate(np.transpose(scores))  # the odd indices are coverages
        print_row(
            row_count,
            *(f"{column.mean():.0%}" if i % 2 else format_summary(column, max, 2) for i, column in columns),
        )


if __name__ == "__main__":
    quick = measure.parse_arguments(__doc__).quick
    warnings.filterwarnings("ignore", module="sklearn|gglasso")
    seeds = range(FIRST_SEED, FIRST_SEED + (2 if quick else 20))
    benchmark_false_edges(seeds)
    benchmark_edge_f1(seeds)
    benchmark_regression(seeds, (7, 30) if quick else (7, 12, 20, 30, 60))
