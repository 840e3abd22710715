"""The weighted LASSO, the ADMM steps and R-ARD, against scikit-learn and direct formulas."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from sklearn.linear_model import lars_path

from swarmsbl import Statistics, fmlm
from swarmsbl.agents.learning.ard.lasso import Penalty, solve_lasso
from swarmsbl.agents.learning.ard.metric import (
    PENALTY_SCALE,
    LocalSolver,
    PreconditionedMetric,
    UniformMetric,
)
from swarmsbl.agents.learning.ard.reweighting import Reweighting, solve_r_ard

SEEDS = st.integers(0, 2**32 - 1)


def make_problem(seed, row_count, size):
    """Return a correlated `row_count` × `size` design, a sparse model's readings, and the generator."""
    rng = np.random.default_rng(seed)
    Phi = rng.standard_normal((row_count, size)) + 0.5 * rng.standard_normal((row_count, 1))
    weights = 3 * rng.standard_normal(size) * (rng.random(size) < 0.3)
    return Phi, Phi @ weights + rng.standard_normal(row_count), rng


def solve_reference_lasso(Phi, y, slope):
    """Return the LASSO solution by scikit-learn's exact homotopy, on columns divided by `slope`."""
    path = lars_path(Phi / slope, y, alpha_min=1 / len(y), method="lasso", max_iter=5000)[2]
    return path[:, -1] / slope


@given(SEEDS, st.integers(3, 40), st.integers(1, 50), st.booleans())
def test_lasso_matches_scikit_learn(seed, row_count, size, warm_start):
    Phi, y, rng = make_problem(seed, row_count, size)
    stats = Statistics.from_data(Phi, y)
    penalty = Penalty(rng.uniform(0.1, 5, size), np.full(size, np.inf))
    weights, solved = solve_lasso(stats.gram, stats.c, penalty, warm_start * rng.standard_normal(size))
    assert solved
    np.testing.assert_allclose(weights, solve_reference_lasso(Phi, y, penalty.slope), atol=1e-5)


def test_ill_conditioned_lasso_converges_from_tiny_weights():
    rng = np.random.default_rng(0)
    x, bound = rng.random(40), 10.0
    Phi, y = 1e4 * np.exp(-((x[:, None] - np.linspace(0, 1, 12)) ** 2)), 1e4 * np.sin(9 * x)
    stats, penalty = Statistics.from_data(Phi, y), Penalty(np.ones(12), np.full(12, bound))
    weights, solved = solve_lasso(stats.gram, stats.c, penalty, 1e-9 * rng.standard_normal(12))
    assert solved
    # Weights above the bound have the penalty of ridge regression.
    expected = np.linalg.lstsq(np.vstack([Phi, np.eye(12) / np.sqrt(bound)]), np.pad(y, (0, 12)))[0]
    np.testing.assert_allclose(weights, expected, atol=1e-3 * np.abs(expected).max())


@given(SEEDS, st.integers(3, 25), st.integers(1, 25))
def test_bounded_lasso_minimises_over_gamma(seed, row_count, size):
    Phi, y, rng = make_problem(seed, row_count, size)
    z, bound = rng.uniform(0.1, 5, size), rng.uniform(0.01, 2, size) * (rng.random(size) < 0.9)
    stats, penalty = Statistics.from_data(Phi, y), Penalty(np.sqrt(z), bound)
    weights, solved = solve_lasso(stats.gram, stats.c, penalty, np.zeros(size))

    def evaluate_cost(gamma):
        dual = np.linalg.solve(np.eye(row_count) + Phi * gamma @ Phi.T, y)
        return y @ dual + z @ gamma, z - (dual @ Phi) ** 2

    best = minimize(evaluate_cost, bound / 2, jac=True, bounds=[(0, upper) for upper in bound], tol=1e-14)
    assert solved
    assert evaluate_cost(penalty.compute_gamma(weights))[0] == pytest.approx(best.fun, rel=1e-7)


@given(st.floats(-9, 9), st.floats(0.1, 5), st.floats(0.1, 5), st.sampled_from([0.2, 3.0, np.inf]))
def test_prox_matches_grid_search(point, slope, rho, bound):
    penalty, grid = Penalty(np.array([slope]), np.array([bound])), np.linspace(-9, 9, 18001)
    best = grid[np.argmin(penalty.evaluate_terms(grid) + rho * (grid - point) ** 2)]
    assert penalty.apply_prox(np.array([point]), rho) == pytest.approx(best, abs=1e-3)


@given(SEEDS, st.integers(0, 20), st.integers(1, 12))
def test_uniform_local_solver_matches_direct_formula(seed, row_count, size):
    Phi, y, rng = make_problem(seed, row_count, size)
    stats, anchor = Statistics.from_data(Phi, y), rng.standard_normal(size)
    expected = np.linalg.solve(Phi.T @ Phi + 2.5 * np.eye(size), y @ Phi + 2.5 * anchor)
    solver = LocalSolver([(stats.gram, stats.c)], UniformMetric(2.5, 1))
    np.testing.assert_allclose(solver.solve_weights(anchor[None])[0], expected, atol=1e-9)


@given(SEEDS, st.integers(0, 20), st.integers(1, 12))
def test_preconditioned_local_solver_matches_direct_formula(seed, row_count, size):
    Phi, y, rng = make_problem(seed, row_count + 3 * size, size)
    P, anchors = PENALTY_SCALE / 2 * Phi.T @ Phi, rng.standard_normal((2, size))
    blocks = [
        Statistics.from_data(Phi[block], y[block]) for block in (slice(row_count), slice(row_count, None))
    ]
    solver = LocalSolver(
        [(block.gram, block.c) for block in blocks],
        PreconditionedMetric(Statistics.from_data(Phi, y).gram, 4),
    )
    for block, anchor, point in zip(blocks, anchors, solver.solve_weights(anchors @ P), strict=True):
        expected = np.linalg.solve(block.gram.to_dense() + P, block.c + P @ anchor)
        np.testing.assert_allclose(point, P @ expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_r_ard_matches_wipf_nagarajan_iteration(seed):
    Phi, y, _ = make_problem(seed, 25, 35)
    posterior = solve_r_ard(Reweighting(Statistics.from_data(Phi, y), 0.5))
    Phi, y, z = Phi / 0.5, y / 0.5, np.ones(35)
    for _ in range(posterior.iterations):
        weights = solve_reference_lasso(Phi, y, np.sqrt(z))
        z = np.diag(Phi.T @ np.linalg.solve(np.eye(25) + Phi * (np.abs(weights) / np.sqrt(z)) @ Phi.T, Phi))
    assert posterior.converged
    np.testing.assert_allclose(posterior.weights, weights, atol=1e-5)


@given(SEEDS, st.sampled_from([1e-8, 1.0, 1e8]), st.sampled_from([0.5, np.inf]))
def test_r_ard_converges_to_fmlm_fixed_point(seed, unit, bound):
    Phi, y, _ = make_problem(seed, 30, 12)
    Phi[:, 0], Phi[:, 1] = 0, Phi[:, 2]
    stats = Statistics.from_data(Phi, unit * y)
    posterior = solve_r_ard(Reweighting(stats, unit, bound * unit**2))
    refined = fmlm(stats, unit, max_variance=bound * unit**2, start=posterior)
    assert posterior.converged
    assert refined.log_evidence == pytest.approx(posterior.log_evidence, abs=1e-3)


def test_zero_signal_gives_empty_model():
    posterior = solve_r_ard(Reweighting(Statistics.from_data(np.eye(4), np.zeros(4)), 1.0))
    assert posterior.converged
    assert not posterior.weights.any()
