"""FMLM by a working-set method, for a low-rank D and bounded γ, where most γ end at 0 or at their bound.

All γ are first updated together, which moves most of them to one of these limits. The others form the working
set, which is solved with the remaining γ fixed. This repeats until no γ outside the set would change, which
is a fixed point of equation (11).
"""

import numpy as np

from ..linalg.gram import Array
from ..linalg.low_rank import LowRankFactor
from .active_set import (
    CONVERGED,
    EPS,
    ITERATION_LIMIT,
    MIN_GAIN,
    PRECISION_LIMIT,
    NormalizedProblem,
    SearchResult,
)
from .schur import solve_subproblem

WORKING_SET_SIZE = 300
"""The bases in a working set besides the interior ones. More cost more to solve than to select."""
INITIALIZATION_STEP_RANGE = range(10, 100)  # the minimum and maximum step counts
GAMMA_TOLERANCE = 1e-5  # the relative change below which a γ has converged
MAX_ITERATIONS = 500


def search_working_set(
    problem: NormalizedProblem, factor: LowRankFactor, initial_gamma: Array
) -> SearchResult:
    """Maximise the evidence from `initial_gamma`, by solving one working set of bases per iteration.

    `factor` is in the units of `problem`. It stops at convergence, on a stall, or after `MAX_ITERATIONS`.
    """
    gamma = initial_gamma.copy() if initial_gamma.any() else _initialize_at_bounds(factor, problem.bound)
    previous_objective = -np.inf
    for iteration in range(1, MAX_ITERATIONS + 1):
        gradient, S, objective = _compute_gradient(factor, gamma)
        is_interior = (gamma > 0) & (gamma < problem.bound)
        violations = np.where(gamma > 0, -gradient, gradient)  # of the optimality condition at a limit
        violations[np.minimum(problem.bound * S, 1) * np.abs(gradient) < 2 * MIN_GAIN] = -np.inf
        violations[is_interior] = np.inf
        order = np.argsort(-violations * problem.tie_breakers, kind="stable")
        working_set = np.sort(order[: is_interior.sum() + WORKING_SET_SIZE])
        fixed_gamma = gamma.copy()
        fixed_gamma[working_set] = violations[working_set] = 0
        conditioned = factor.condition_on(fixed_gamma, working_set)
        Q = conditioned.z @ conditioned.R + conditioned.c_remainder
        unexplained_sum_of_squares = problem.max_explained - conditioned.explained_sum_of_squares
        bordered = np.block([[conditioned.R.T @ conditioned.R, Q[:, None]], [Q, unexplained_sum_of_squares]])
        max_change = solve_subproblem(problem, gamma, working_set, bordered).max()
        others_are_optimal = violations.max() < GAMMA_TOLERANCE
        if max_change < GAMMA_TOLERANCE and others_are_optimal:
            return SearchResult(gamma, CONVERGED, iteration)
        if objective < previous_objective + MIN_GAIN:
            return SearchResult(gamma, CONVERGED if others_are_optimal else PRECISION_LIMIT, iteration)
        previous_objective = objective
    return SearchResult(gamma, ITERATION_LIMIT, MAX_ITERATIONS)


def _compute_gradient(factor: LowRankFactor, gamma: Array) -> tuple[Array, Array, float]:
    """Return Q²/S − 1, S and the objective, which is twice the log evidence, at `gamma`.

    Q²/S − 1 is the objective's gradient in each γS.
    """
    conditioned = factor.condition_on(gamma)
    S = np.maximum(np.einsum("ij,ij->j", conditioned.R, conditioned.R), EPS**2)
    Q = conditioned.z @ conditioned.R + conditioned.c_remainder
    return Q**2 / S - 1, S, conditioned.explained_sum_of_squares - conditioned.log_determinant


def _initialize_at_bounds(factor: LowRankFactor, bound: Array) -> Array:
    """Return an initial γ in which each entry is 0 or its `bound`.

    It starts with all bases active, and applies MacKay's update γ ← γ Q²/S with a step length that grows
    while the evidence increases.
    """
    gamma = np.minimum(bound, factor.z @ factor.z / len(bound))
    min_gamma = 0.01 * gamma
    step_length, previous_objective = 0.5, -np.inf
    for step in range(INITIALIZATION_STEP_RANGE.stop):
        gradient, S, objective = _compute_gradient(factor, gamma)
        step_length = step_length * (1.3 if objective > previous_objective else 0.5)
        previous_objective = objective
        log_change = np.clip(step_length * np.log(1 + gradient + EPS), -2, 2)
        gamma = np.minimum(np.maximum(gamma, min_gamma) * np.exp(log_change), bound)
        gamma[gamma < min_gamma] = 0
        interior_count = np.count_nonzero((gamma > 0) & (gamma < bound))
        if step in INITIALIZATION_STEP_RANGE and interior_count < WORKING_SET_SIZE:
            break
    # The others start from 0. Otherwise duplicate bases would split a weight that needs only one.
    return np.asarray(np.where((gamma == bound) & (gamma * S * gradient > MIN_GAIN), gamma, 0.0))
