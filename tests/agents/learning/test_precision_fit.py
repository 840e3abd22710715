"""`block_precision`: optimality, invariances, graph recovery and input validation."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag
from scipy.stats import chi2

from swarmsbl import block_precision
from swarmsbl.agents.learning.moments import Moments
from swarmsbl.agents.learning.precision.layout import BlockLayout
from swarmsbl.scenarios.planted import plant, plant_paper_benchmark

NODE_SIZES = st.lists(st.integers(1, 4), min_size=1, max_size=8)
SEEDS = st.integers(0, 10_000)


def fit_network(rows, sizes, **options):
    """Return `block_precision` of the sample covariance of `rows`."""
    return block_precision(np.cov(rows, rowvar=False, bias=True), len(rows), sizes, **options)


def evaluate_objective(S, precision, sizes, penalty):
    """Return equation (*) at `precision`, computed directly."""
    adjacency = BlockLayout(sizes).sum_blocks(np.abs(precision)) > 0
    np.fill_diagonal(adjacency, False)
    log_det = 2 * np.log(np.diag(np.linalg.cholesky(precision))).sum()
    return np.sum(S * precision) - log_det + penalty[adjacency].sum()


@given(NODE_SIZES, SEEDS, st.sampled_from(["chi2", "bic", 0.02]), st.booleans())
def test_objective_decreases_to_blockwise_minimum(sizes, seed, penalty, refit):
    S = np.atleast_2d(np.cov(plant(sizes, seed=seed).sample(150, seed), rowvar=False))
    network = block_precision(S, 150, sizes, penalty=penalty, refit=refit, max_sweeps=1000)
    assert network.stop == "converged"
    assert np.diff(network.history).max() < 1e-10
    assert network.objective == pytest.approx(
        evaluate_objective(S, network.precision, sizes, network.penalty)
    )

    column_nodes = BlockLayout(sizes).column_nodes
    for a, b in permutations(range(len(sizes)), 2):
        node_mask, other_mask, i = column_nodes == a, column_nodes != a, column_nodes[column_nodes != a] == b
        M = np.linalg.inv(network.precision[np.ix_(other_mask, other_mask)])
        inverse_block = np.linalg.inv(S[np.ix_(node_mask, node_mask)])
        B = network.precision[np.ix_(other_mask, node_mask)]
        R = S[np.ix_(other_mask, node_mask)][i] @ inverse_block + M[np.ix_(i, ~i)] @ B[~i]
        for block in (0, -np.linalg.solve(M[np.ix_(i, i)], R)):
            B[i] = block
            perturbed = network.precision.copy()
            perturbed[np.ix_(other_mask, node_mask)], perturbed[np.ix_(node_mask, other_mask)] = B, B.T
            perturbed[np.ix_(node_mask, node_mask)] = inverse_block + B.T @ M @ B
            assert evaluate_objective(S, perturbed, sizes, network.penalty) > network.objective - 1e-6


@given(NODE_SIZES, SEEDS)
def test_edges_are_invariant_to_transforms_within_nodes(sizes, seed):
    rng, rows = np.random.default_rng(seed), plant(sizes, seed=seed).sample(200, seed, 0.5)
    mixing = block_diag(*(np.linalg.qr(rng.standard_normal((k, k)))[0] for k in sizes))
    mixing *= 10 ** rng.uniform(-12, 12, sum(sizes))
    original, mixed = (Moments.from_rows(table, sizes).fit() for table in (rows, rows @ mixing))
    np.testing.assert_allclose(sorted(mixed.edges), sorted(original.edges), atol=1e-6)
    # Shrinkage is not invariant, so compare the unshrunk precisions.
    original, mixed = (fit_network(table, sizes) for table in (rows, rows @ mixing))
    np.testing.assert_allclose(mixing @ mixed.precision @ mixing.T, original.precision, atol=1e-6)


@given(SEEDS)
def test_edges_are_invariant_to_node_order(seed):
    rows = plant([2] * 15, degree=5, condition=1000, seed=seed).sample(55, seed)
    order = np.random.default_rng(seed).permutation(15)
    shuffled = fit_network(rows.reshape(55, 15, 2)[:, order].reshape(55, 30), [2] * 15)
    assert (shuffled.adjacency == fit_network(rows, [2] * 15).adjacency[np.ix_(order, order)]).all()


@pytest.mark.parametrize(
    ("make_truth", "samples", "options"),
    [
        (lambda: plant([5] * 33), 1000, {}),
        (lambda: plant([5] * 33), 1000, {"solver": "cg"}),
        (lambda: plant([5] * 33), 1000, {"penalty": "bic"}),
        (lambda: plant([5] * 132), 400, {}),
        (lambda: plant([1, 2, 7, 4] * 8), 5000, {}),
        (lambda: plant_paper_benchmark(165), 1650, {}),
        (lambda: plant_paper_benchmark(330), 3300, {}),
    ],
)
def test_planted_graphs_are_recovered_without_tuning(make_truth, samples, options):
    truth = make_truth()
    assert truth.edge_f1(fit_network(truth.sample(samples), truth.sizes, **options).edges) >= 0.99


def test_nearly_collinear_chain_is_recovered():
    steps = np.random.default_rng(0).standard_normal((45, 30))
    steps[:, 0] *= 100
    network = fit_network(steps.cumsum(axis=1), [1] * 30)
    assert network.stop == "converged"
    assert sorted(edge[:2] for edge in network.edges) == [(a, a + 1) for a in range(29)]


def test_zero_penalty_gives_inverse_and_partial_correlations():
    S = np.cov(plant([1] * 5).sample(100), rowvar=False)
    network, inverse = block_precision(S, 100, [1] * 5, penalty=0), np.linalg.inv(S)
    np.testing.assert_allclose(network.precision, inverse, atol=1e-9)
    expected = [abs(inverse[a, b]) / np.sqrt(inverse[a, a] * inverse[b, b]) for a, b, _ in network.edges]
    assert [edge.strength for edge in network.edges] == pytest.approx(sorted(expected, reverse=True))


def test_default_penalty_is_bonferroni_chi_squared_quantile():
    network = block_precision(np.eye(6), 500, [1, 2, 3], level=0.01)
    assert network.penalty[1, 2] == pytest.approx(chi2.isf(0.01 / 3, 6) / 1000)


def test_path_descends_and_selects_minimum_bic():
    rows = plant([3] * 10).sample(500)
    S, network = np.cov(rows, rowvar=False, bias=True), fit_network(rows, [3] * 10, penalty=[0.005, 5, 0.05])
    assert [point.penalty for point in network.path] == [5, 0.05, 0.005]
    parameter_count = 10 * 6 + 9 * len(network.edges)
    bic = 500 * evaluate_objective(
        S, network.precision, [3] * 10, np.zeros((10, 10))
    ) + parameter_count * np.log(500)
    assert min(point.bic for point in network.path) == pytest.approx(bic) == network.path[1].bic


def test_sweep_limit_is_reported():
    assert fit_network(plant([3] * 10).sample(500), [3] * 10, refit=False, max_sweeps=1).stop == "sweep limit"


@pytest.mark.parametrize(("size", "samples"), [(1, 200), (3, 1000), (5, 150)])
def test_independent_autocorrelated_series_give_few_edges(size, samples):
    truth = plant([size] * 20, degree=0)
    tables = [truth.sample(samples, seed, autocorrelation=0.9) for seed in range(6)]
    assert sum(len(Moments.from_rows(rows, truth.sizes).fit().edges) for rows in tables) <= 1
    assert len(fit_network(tables[0], truth.sizes).edges) > 10


def test_lag_covariance_gives_bartlett_factor():
    network = block_precision(np.eye(2), 1000, [1, 1], lag_covariance=np.diag([0.9, 0.5]))
    assert network.penalty[0, 1] == pytest.approx(chi2.isf(0.05, 1) / 2000 * 1.45 / 0.55, rel=1e-3)


def test_autocorrelation_masked_by_white_noise_gives_no_edges():
    signal = plant([1] * 20, degree=0).sample(1000, autocorrelation=0.95)
    white_noise = 10 * np.random.default_rng(1).standard_normal((1000, 20))
    rows = np.stack([white_noise + signal, white_noise - signal], axis=2).reshape(1000, 40)
    assert not Moments.from_rows(rows, [2] * 20).fit().edges


def test_autocorrelated_series_keep_true_edges():
    truth = plant([3] * 20)
    network = Moments.from_rows(truth.sample(8000, autocorrelation=0.9), truth.sizes).fit()
    assert truth.edge_f1(network.edges) > 0.95
    assert network.effective_samples == pytest.approx(8000 * (1 - 0.81) / (1 + 0.81), rel=0.05)


@pytest.mark.parametrize("penalty", ["chi2", "bic"])
@pytest.mark.parametrize("samples", [5, 12, 30, 60])
def test_fewer_samples_than_columns_give_sparse_graph_or_error(samples, penalty):
    rows = plant([3] * 20, condition=1000).sample(samples)
    network = fit_network(rows, [3] * 20, penalty=penalty)
    assert np.linalg.eigvalsh(network.precision)[0] > 0
    assert len(network.edges) <= 30
    with pytest.raises(ValueError, match=f"too small for {samples} samples of 60 columns"):
        fit_network(rows, [3] * 20, penalty=1e-3)


def test_sample_limited_edge_is_reported():
    rng = np.random.default_rng(0)
    rows = np.tile(rng.standard_normal((30, 10)), 4) + 0.1 * rng.standard_normal((30, 40))
    network = fit_network(rows, [10] * 4)
    assert (network.stop, network.edges) == ("too few samples", ())


@pytest.mark.parametrize("samples", [8, 300])
@pytest.mark.parametrize(
    ("column", "make_values", "message"),
    [
        (4, lambda rows: 0.1, "column 'e' is constant"),
        (4, lambda rows: 32 - 1.8 * rows[:, 1], "column 'e' duplicates column 'b'"),
        (5, lambda rows: rows[:, 3] + rows[:, 4], "node 'y' is singular: column 'f' .* columns 'd', 'e'$"),
    ],
)
def test_redundant_column_error_names_column(samples, column, make_values, message):
    rows = plant([3] * 3).sample(samples)
    rows[:, column] = make_values(rows)
    with pytest.raises(ValueError, match=message):
        Moments.from_rows(rows, [3] * 3).fit(columns=list("abcdefghi"), nodes=list("xyz"))


def test_constant_column_is_detected_despite_rounding_error():
    rows = plant([3] * 3).sample(300)
    rows[:, 4] = 0.1
    with pytest.raises(ValueError, match="column 4 is constant"):
        fit_network(rows, [3] * 3)


def test_collinearity_across_nodes_error_names_columns():
    rows = plant([3] * 3).sample(300)
    rows[:, 7] = rows[:, 0] + rows[:, 4]
    with pytest.raises(ValueError, match="column 7 is a linear combination of columns 0, 4"):
        fit_network(rows, [3] * 3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sizes": [1, 2]}, "sizes add up to 3"),
        ({"sizes": [2, 0]}, "sizes must"),
        ({"sizes": [0.5, 1.5]}, "sizes must"),
        ({"sizes": [20_000]}, "limit"),
        ({"samples": 2}, "at least 3 samples"),
        ({"samples": np.nan}, "at least 3 samples"),
        ({"covariance": [[1, 0], [0, np.nan]]}, "not finite in column 1"),
        ({"covariance": [[1, 0], [0, -1]]}, "negative variance"),
        ({"covariance": [[1, 0.5], [0, 1]]}, "symmetric"),
        ({"covariance": [[1, 2], [2, 1]]}, "semi-definite"),
        ({"lag_covariance": np.eye(3)}, "lag_covariance"),
        ({"columns": ["a"]}, "columns must"),
        *(({"penalty": value}, "penalty") for value in (-1, np.nan, [], "aic")),
        ({"level": 1}, "level"),
        ({"solver": "lu"}, "solver"),
        ({"tolerance": 0}, "tolerance"),
        ({"max_sweeps": 0}, "max_sweeps"),
    ],
)
def test_invalid_argument_error_names_argument(overrides, message):
    with pytest.raises(ValueError, match=message):
        block_precision(**{"covariance": np.eye(2), "samples": 50, "sizes": [1, 1], **overrides})
