"""The sweep and the refit, against formulas with explicit inverses."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmsbl import block_precision
from swarmsbl.agents.learning.precision.initialization import find_chow_liu_forest
from swarmsbl.agents.learning.precision.problem import WhitenedProblem
from swarmsbl.agents.learning.precision.refit import refit_on_graph
from swarmsbl.agents.learning.precision.solvers import SOLVERS, solve_by_conjugate_gradient
from swarmsbl.agents.learning.precision.sweep import BlockCoordinateDescent, Iterate
from swarmsbl.scenarios.planted import plant

NODE_SIZES = st.lists(st.integers(1, 4), min_size=2, max_size=7)
SEEDS = st.integers(0, 10_000)


def make_problem(sizes, seed):
    rows = plant(sizes, condition=100, seed=seed).sample(120, seed)
    return WhitenedProblem(np.cov(rows, rowvar=False), len(rows), sizes)


def compute_negative_log_likelihood(S, precision):
    return np.trace(S @ precision) - 2 * np.log(np.diag(np.linalg.cholesky(precision))).sum()


def update_node_directly(S, precision, column_nodes, a, penalty):
    """Update node `a` of `precision` in place, with an explicit inverse of Ω_o and no screening."""
    node_mask, other_mask = column_nodes == a, column_nodes != a
    M = np.linalg.inv(precision[np.ix_(other_mask, other_mask)])
    B, cross_covariance = precision[np.ix_(other_mask, node_mask)], S[np.ix_(other_mask, node_mask)]

    def solve_block(i):
        R = cross_covariance[i] + M[np.ix_(i, ~i)] @ B[~i]
        block = -np.linalg.inv(M[np.ix_(i, i)]) @ R
        return block, -np.sum(R * block)

    block_masks = [column_nodes[other_mask] == i for i in np.unique(column_nodes[other_mask])]
    candidates = [i for i in block_masks if B[i].any() or solve_block(i)[1] > 2 * penalty]
    for i in sorted(candidates, key=lambda i: -solve_block(i)[1]):
        block, gain = solve_block(i)
        B[i] = block if gain > 2 * penalty else 0
    precision[np.ix_(other_mask, node_mask)], precision[np.ix_(node_mask, other_mask)] = B, B.T
    precision[np.ix_(node_mask, node_mask)] = np.eye(node_mask.sum()) + B.T @ M @ B


@given(NODE_SIZES, SEEDS, st.floats(0.005, 0.2), st.sampled_from(sorted(SOLVERS)))
def test_sweep_matches_direct_inversion(sizes, seed, penalty, solver):
    problem = make_problem(sizes, seed)
    sweeper = BlockCoordinateDescent(problem, np.full((len(sizes),) * 2, penalty), SOLVERS[solver])
    estimate, expected = Iterate.from_empty_graph(problem), np.eye(sum(sizes))
    for _ in range(3):
        sweeper.sweep_nodes(estimate, force_update=True)
        for a in sweeper.order:
            update_node_directly(problem.S, expected, problem.blocks.column_nodes, a, penalty)
        np.testing.assert_allclose(estimate.precision, expected, atol=1e-8)


@given(NODE_SIZES, SEEDS, st.floats(0, 0.2), st.booleans())
def test_sweeps_descend_and_maintain_positive_definite_inverse(sizes, seed, penalty, force_update):
    problem, penalties = make_problem(sizes, seed), np.full((len(sizes),) * 2, penalty)
    sweeper = BlockCoordinateDescent(problem, penalties, SOLVERS["direct"])
    estimate = Iterate.from_empty_graph(problem)
    for _ in range(4):
        previous_objective = estimate.evaluate_objective(penalties)
        sweeper.sweep_nodes(estimate, force_update=force_update)
        assert estimate.evaluate_objective(penalties) <= previous_objective + 1e-10
        assert estimate.negative_log_likelihood == pytest.approx(
            compute_negative_log_likelihood(problem.S, estimate.precision), abs=1e-9
        )
        np.testing.assert_allclose(estimate.covariance @ estimate.precision, np.eye(sum(sizes)), atol=1e-9)
        assert not estimate.precision[~problem.blocks.build_entry_mask(estimate.graph)].any()


@given(NODE_SIZES, SEEDS)
def test_refit_solves_likelihood_equations(sizes, seed):
    problem = make_problem(sizes, seed)
    upper = np.triu(np.random.default_rng(seed).random((len(sizes),) * 2) < 0.5, 1)
    estimate, converged = refit_on_graph(problem, upper | upper.T, np.eye(sum(sizes)), 1e-12)
    entry_mask = problem.blocks.build_entry_mask(upper | upper.T)
    assert converged
    assert not estimate.precision[~entry_mask].any()
    np.testing.assert_allclose(
        np.linalg.inv(estimate.precision)[entry_mask], problem.S[entry_mask], atol=1e-5
    )


@given(NODE_SIZES, SEEDS)
def test_forest_objective_matches_refit(sizes, seed):
    problem, penalties = make_problem(sizes, seed), np.full((len(sizes),) * 2, 0.03)
    forest, objective = find_chow_liu_forest(problem, penalties)
    assert forest.sum() / 2 < len(sizes)
    estimate, _ = refit_on_graph(problem, forest, problem.S, 1e-10)
    assert estimate.evaluate_objective(penalties) == pytest.approx(objective)


@given(st.integers(1, 20), st.integers(1, 5), SEEDS)
def test_conjugate_gradient_solves_batch(size, width, seed):
    rng = np.random.default_rng(seed)
    factors, R = rng.standard_normal((3, size, size + 2)), rng.standard_normal((3, size, width))
    R[1] = 0
    M = factors @ factors.swapaxes(1, 2)
    np.testing.assert_allclose(M @ solve_by_conjugate_gradient(M, R), R, atol=1e-9)


def test_refit_limit_is_reported(monkeypatch):
    monkeypatch.setattr("swarmsbl.agents.learning.precision.refit.MAX_PASSES", 1)
    truth = plant([2] * 10)
    network = block_precision(np.cov(truth.sample(500), rowvar=False), 500, truth.sizes)
    assert network.stop == "refit limit"
    assert np.diff(network.history).max() < 1e-10
