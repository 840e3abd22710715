"""Graph estimation from imperfect rows, which are partitioned among workers as in a swarm."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter
from scipy.stats import norm, rankdata

from swarmsbl import block_precision
from swarmsbl.agents.learning.moments import Moments, estimate_moments
from swarmsbl.agents.learning.precision.collectives import run_locally
from swarmsbl.agents.learning.precision.columns import RowCounts
from swarmsbl.agents.learning.precision.histograms import locate_quartiles, sort_columns
from swarmsbl.agents.learning.precision.pairwise import count_complete_pairs
from swarmsbl.agents.learning.precision.ranks import QuantileSketch, refine_for_ranks
from swarmsbl.scenarios.planted import plant, plant_paper_benchmark


def estimate_per_worker(partitions, sizes):
    """Return each worker's `Moments`, given its rows in `partitions`."""
    return run_locally(
        lambda communicator, local_rows: estimate_moments(communicator, local_rows, sizes), partitions
    )


def estimate_partitioned(rows, sizes, worker_count=10):
    """Return the first worker's `Moments`, with `rows` split evenly among `worker_count` workers."""
    return estimate_per_worker(np.array_split(rows, worker_count), sizes)[0]


def sample_ar1(rng, shape, phi):
    """Return independent unit-variance AR(1) columns with the coefficient `phi`."""
    noise = rng.standard_normal((shape[0] + 500, shape[1]))
    return lfilter([np.sqrt(1 - phi**2)], [1, -phi], noise, axis=0)[500:]


def sample_chain(rng, count, columns, rho):
    """Return independent rows whose columns form a Markov chain with the correlation `rho`."""
    return sample_ar1(rng, (columns, count), rho).T


def sample_mask(rng, shape, probability):
    return rng.random(shape) < probability


def add_heavy_tails(rng, rows):
    """Return the Gaussian `rows` rescaled to a multivariate Student's t with 4 degrees of freedom."""
    return rows / np.sqrt(rng.chisquare(4, (len(rows), 1)) / 4)


NULL_MODELS = {
    "autocorrelation under noise": lambda rng, x: sample_ar1(rng, x.shape, 0.99) + x,
    "moderate autocorrelation": lambda rng, x: sample_ar1(rng, x.shape, 0.95) + x / 2,
    "alternating": lambda rng, x: sample_ar1(rng, x.shape, -0.8),
    "random walks": lambda rng, x: rng.standard_normal(x.shape).cumsum(axis=0) + 5 * x,
    "small drifts": lambda rng, x: np.outer(np.linspace(0, 1, len(x)), rng.standard_normal(x.shape[1])) + x,
    "one zero row": lambda rng, x: np.insert(20 + x, 77, 0, axis=0),
    "heavy tails": add_heavy_tails,
    "stochastic volatility": lambda rng, x: x * np.exp(sample_ar1(rng, (len(x), 1), 0.97) / 2),
    "missing values": lambda rng, x: np.where(sample_mask(rng, x.shape, 0.3), np.nan, x),
}
CORRUPTIONS = {
    "rows of zeros": lambda rng, x: np.where(sample_mask(rng, (len(x), 1), 0.05), 0, 20 + x),
    "spikes": lambda rng, x: np.where(sample_mask(rng, x.shape, 0.01), 1e4, x),
    "skew": lambda rng, x: np.exp(2 * x),
    "heavy tails": add_heavy_tails,
    "missing values": lambda rng, x: np.where(sample_mask(rng, x.shape, 0.1), np.nan, x),
    "combined": lambda rng, x: np.insert(
        np.where(sample_mask(rng, x.shape, 0.1), np.nan, 20 + np.exp(x)), 5, 0, axis=0
    ),
}


@pytest.mark.parametrize("kind", NULL_MODELS)
def test_independent_nodes_give_few_edges(kind):
    edge_count = 0
    for seed, worker_count in enumerate([1, 40]):
        rng = np.random.default_rng(seed)
        edge_count += len(
            estimate_partitioned(
                NULL_MODELS[kind](rng, rng.standard_normal((1000, 30))), [3] * 10, worker_count
            )
            .fit()
            .edges
        )
    assert edge_count <= 1


def test_drift_is_detected_with_one_row_per_worker():
    rng = np.random.default_rng(0)
    rows = np.outer(np.linspace(0, 4, 120), rng.choice([-1, 1], 6)) + rng.standard_normal((120, 6))
    assert not estimate_partitioned(rows, [1] * 6, worker_count=120).fit().edges
    assert len(block_precision(np.cov(rows.T), 120, [1] * 6).edges) >= 5


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_planted_graph_is_recovered_from_corrupted_rows(kind):
    truth = plant([1, 2, 3] * 4, seed=3)
    rows = CORRUPTIONS[kind](np.random.default_rng(0), truth.sample(1000))
    assert truth.edge_f1(estimate_partitioned(rows, truth.sizes).fit().edges) >= 0.95


@settings(max_examples=10)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.lists(st.integers(0, 200), max_size=5))
def test_clean_rows_give_sample_moments_for_any_partition(sizes, split_points):
    rows = 280 + plant(sizes).sample(200)
    moments = estimate_per_worker(np.split(rows, sorted(split_points)), sizes)[0]
    assert moments.count == 200
    assert moments.score_covariance is None
    np.testing.assert_allclose(moments.mean, rows.mean(axis=0))
    np.testing.assert_allclose(moments.covariance, np.cov(rows, rowvar=False, bias=True), atol=1e-12)


@pytest.mark.parametrize("outlier", [0, -1e30, 1e30])
@pytest.mark.parametrize("worker_count", [3, 100])
def test_outlier_rows_are_reported_and_excluded(outlier, worker_count):
    rows = 20 + plant([2] * 4).sample(300)
    rows[[7, 250]] = outlier
    partitions = np.array_split(rows, worker_count)
    moments = estimate_per_worker(partitions, [2] * 4)
    outlier_indices = [
        300 // worker_count * k + row
        for k, local_moments in enumerate(moments)
        for row in local_moments.wild_rows
    ]
    assert outlier_indices == [7, 250]
    assert moments[0].treatment.wild_rows == 2
    np.testing.assert_allclose(
        moments[0].covariance, np.cov(np.delete(rows, outlier_indices, 0).T, bias=True)
    )


def test_multivariate_outlier_is_rejected():
    rows = sample_chain(np.random.default_rng(0), 1000, 10, 0.99)
    rows[400] = [1.5, -1.5] * 5
    assert Moments.from_rows(rows, [1] * 10).wild_rows.tolist() == [400]


@pytest.mark.parametrize("scale", [0.003, 1])
def test_spikes_are_rejected_among_few_rows(scale):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((30, 40))
    rows[rng.integers(30, size=40), np.arange(40)] = rng.choice([-100, 100], 40)
    assert 33 <= estimate_partitioned(scale * rows, [1] * 40).treatment.wild_cells <= 40


def test_single_outlier_rejects_only_its_cell():
    rows = plant([2] * 4).sample(300)
    expected, rows[5, 3] = np.cov(rows.T, bias=True), 1e6
    moments = Moments.from_rows(rows, [2] * 4)
    assert (moments.count, moments.treatment.wild_cells, moments.treatment.empty_cells) == (300, 1, 0)
    scales = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    np.testing.assert_allclose(moments.covariance / scales, expected / scales, atol=0.02)


@pytest.mark.parametrize("transform", [np.exp, lambda x: np.maximum(x - 1, 0), lambda x: 1.0 * (x > 2)])
def test_skewed_and_tied_columns_keep_values_and_units(transform):
    rows = transform(sample_chain(np.random.default_rng(1), 2000, 6, 0.8))
    moments = estimate_partitioned(rows, [1] * 6)
    assert moments.treatment.scored_columns == list(range(6))
    np.testing.assert_allclose(moments.covariance, np.cov(rows.T, bias=True), atol=1e-9)
    np.testing.assert_allclose(np.linalg.inv(moments.fit().precision).diagonal(), rows.var(axis=0), rtol=1e-3)


@pytest.mark.parametrize("worker_count", [1, 8, 200])
def test_normal_scores_match_global_ranks(worker_count):
    z = np.random.default_rng(0).standard_normal((400, 4))
    rows = np.column_stack([np.exp(2 * z[:, 0]), np.sort(z[:, 1]) ** 3, z[:, 2].round(), -np.exp(z[:, 3])])
    partitions = np.array_split(rows, worker_count)

    def build_sketch(communicator, local_rows):
        sorted_columns = sort_columns(local_rows)
        histograms = yield from locate_quartiles(communicator, sorted_columns, np.full(4, 400))
        histograms = yield from refine_for_ranks(communicator, sorted_columns, histograms)
        return QuantileSketch.from_histograms(histograms)

    sketch = run_locally(build_sketch, partitions)[0]
    errors = sketch.compute_normal_scores(rows) - norm.ppf((rankdata(rows, axis=0) - 0.5) / 400)
    assert np.sqrt(np.mean(errors**2, axis=0)).max() < 0.15


@settings(max_examples=30)
@given(st.lists(st.floats(-1e150, 1e150, allow_subnormal=False), min_size=1, max_size=30), st.integers(1, 4))
def test_quartiles_are_located_to_within_their_range(values, worker_count):
    histogram = run_locally(
        lambda communicator, rows: locate_quartiles(communicator, sort_columns(rows), [len(values)]),
        np.array_split(np.array(values)[:, None], worker_count),
    )[0][0]
    values, offset = np.sort(values), (len(values) - 1) // 4
    expected = values[[offset, -1 - offset]]
    np.testing.assert_array_equal(histogram.ranks, np.searchsorted(values, histogram.edges))
    tolerance = expected[1] - expected[0] + 2 * np.finfo(float).smallest_normal
    np.testing.assert_allclose(histogram.estimate_quartiles(), expected, rtol=0, atol=tolerance)


def test_missing_values_give_maximum_likelihood_covariance():
    """With one incomplete column it has a closed form (Anderson, 1957), even for a biased subset."""
    x, y = sample_chain(np.random.default_rng(0), 2000, 2, 0.9).T
    is_observed = x < 0.7
    slope, intercept = np.polyfit(x[is_observed], y[is_observed], 1)
    unexplained = np.var(y[is_observed] - slope * x[is_observed])
    moments = estimate_partitioned(np.column_stack([x, np.where(is_observed, y, np.nan)]), [1, 1])
    expected = x.var() * np.outer([1, slope], [1, slope]) + np.diag([0, unexplained])
    np.testing.assert_allclose(moments.covariance, expected, rtol=0.03)
    assert moments.mean[1] == pytest.approx(intercept + slope * x.mean(), abs=0.015)
    assert moments.treatment.empty_cells == np.count_nonzero(~is_observed)


def test_column_missing_at_largest_worker_is_used():
    rows = sample_chain(np.random.default_rng(0), 500, 3, 0.8)
    rows[:300, 2] = np.nan
    edges = estimate_per_worker(np.split(rows, [300]), [1] * 3)[0].fit().edges
    assert sorted(edge[:2] for edge in edges) == [(0, 1), (1, 2)]


def test_autocorrelation_and_kurtosis_factors_match_theory():
    rng = np.random.default_rng(0)
    noisy = (sample_ar1(rng, (20_000, 8), 0.9) + rng.standard_normal((20_000, 8))) / np.sqrt(2)
    assert estimate_partitioned(noisy, [2] * 4).treatment.memory == pytest.approx(
        1 + 0.81 / 0.19 / 2, rel=0.08
    )
    scales = rng.choice([0.9, 1.1], (20_000, 1))
    tails = estimate_partitioned(scales * rng.standard_normal((20_000, 8)), [2] * 4).treatment.tails
    assert tails == pytest.approx(np.mean(scales**4) / np.mean(scales**2) ** 2, abs=0.01)


@pytest.mark.parametrize(
    ("truth", "count", "max_loss_ratio"),
    [
        (plant([20] * 6, condition=200), 120, 0.6),
        (plant([5] * 10), 200, 0.9),
        (plant_paper_benchmark(60), 600, 1.1),
    ],
)
def test_shrinkage_helps_few_rows_and_preserves_nearly_collinear_fit(truth, count, max_loss_ratio):
    moments = Moments.from_rows(truth.sample(count), truth.sizes)
    shrunk = moments.fit()
    unshrunk = block_precision(moments.covariance, count, truth.sizes, inflation=moments.inflation)
    assert ((shrunk.precision == 0) == (unshrunk.precision == 0)).all()
    assert truth.kl_loss(shrunk.precision) < max_loss_ratio * truth.kl_loss(unshrunk.precision)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("worker_count", [1, 30])
def test_fit_rejects_constant_columns(worker_count):
    moments = estimate_partitioned(np.ones((30, 2)), [1, 1], worker_count)
    with pytest.raises(ValueError, match="columns 'a', 'b' are constant"):
        moments.fit(columns="ab")


def test_numeric_penalty_disables_shrinkage():
    rows = plant([2] * 3).sample(100)
    precision = Moments.from_rows(rows, [2] * 3).fit(penalty=0).precision
    np.testing.assert_allclose(precision, np.linalg.inv(np.cov(rows.T, bias=True)), atol=1e-8)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "empty"),
        ([[1, 2, 3]], "2 columns"),
        ([[1, 2], [3, np.inf]], "row 1 .* column 1"),
        ([[1, np.nan], [3, np.nan]], "column 1 has no readings"),
    ],
)
def test_invalid_rows_are_rejected(rows, message):
    with pytest.raises(ValueError, match=message):
        Moments.from_rows(rows, [1, 1])


@pytest.mark.parametrize("worker_count", [1, 7])
def test_few_incomplete_rows_give_pairwise_complete_moments(worker_count):
    rng = np.random.default_rng(0)
    rows = sample_chain(rng, 30, 25, 0.5)
    rows[sample_mask(rng, rows.shape, 0.02)] = np.nan
    rows[:2, :3] = np.nan
    moments = estimate_partitioned(rows, [1] * 25, worker_count)
    assert moments.treatment.passes == 1
    np.testing.assert_allclose(moments.mean, np.nanmean(rows, axis=0))
    np.testing.assert_allclose(moments.covariance.diagonal(), np.nanvar(rows, axis=0))
    np.testing.assert_allclose(moments.covariance, pd.DataFrame(rows).cov() * 29 / 30, atol=0.1)
    assert np.linalg.eigvalsh(moments.covariance).min() > 0


def test_pair_counts_match_direct_count():
    rng = np.random.default_rng(0)
    rows = np.where(sample_mask(rng, (20, 5), [0, 0.3, 0, 0.6, 0.1]), np.nan, 1.0)
    counts = RowCounts(20, np.isnan(rows).sum(axis=0))
    pair_counts = run_locally(partial(count_complete_pairs, counts=counts), np.array_split(rows, 3))[0]
    expected = [[np.count_nonzero(~np.isnan(first + second)) for first in rows.T] for second in rows.T]
    np.testing.assert_array_equal(pair_counts, expected)
