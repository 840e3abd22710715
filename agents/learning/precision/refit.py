"""The maximum-likelihood precision on a fixed graph.

If Ω is ill-conditioned, the sweep is slow and selects wrong edges. The dual problem is not: maximise
log det W over the W that equal S on the edges and the diagonal blocks. Its exact step for node a, with
neighbours A, is W_oa ← W_oA W_AA⁻¹ S_Aa. For any such W and any Ω on the graph,

    −log det Ω + tr(SΩ) ≥ log det W + d,

and the duality gap between the two sides bounds the suboptimality of Ω.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import lapack

from ..linalg.cholesky import DenseCholesky
from ..linalg.gram import NotPositiveDefiniteError
from .layout import Array, Graph
from .problem import WhitenedProblem
from .sweep import Iterate

MAX_PASSES = 2000
MAX_STALLED_PASSES = 50
"""After this many passes without a shorter step, W changes only by rounding errors."""
RELAXATION_FACTOR = 1.35
"""Successive over-relaxation. Any factor below 2 still raises log det W."""


def refit_on_graph(
    problem: WhitenedProblem, graph: Graph, initial_covariance: Array, tolerance: float
) -> tuple[Iterate | None, bool]:
    """Return the estimate on `graph`, or None, and whether its duality gap is within `tolerance`.

    `initial_covariance` provides the initial W outside the graph's blocks.
    """
    problem.check_bounded(graph)
    entry_mask = problem.blocks.build_entry_mask(graph)
    W = np.where(entry_mask, problem.S, initial_covariance)
    if _try_cholesky(W) is None:
        W = problem.S.copy()

    # The gap costs O(d³), so it is computed only when the step length suggests that it is small.
    check_threshold = tolerance
    for squared_step in _run_dual_ascent(problem, graph, W):
        if squared_step <= check_threshold:
            estimate, gap = _recover_primal(problem, graph, entry_mask, W)
            if estimate is not None and gap <= tolerance:
                return estimate, True
            check_threshold = squared_step / 100 if estimate is None else squared_step * tolerance / gap / 2
    estimate, gap = _recover_primal(problem, graph, entry_mask, W)
    return estimate, gap <= tolerance


def _run_dual_ascent(problem: WhitenedProblem, graph: Graph, W: Array) -> Iterator[float]:
    """Update `W` in place by block-coordinate ascent, and yield each pass's squared step length.

    It stops after `MAX_PASSES`, or after `MAX_STALLED_PASSES` without a shorter step.
    """
    S, blocks = problem.S, problem.blocks
    neighbours = [blocks.get_columns(row) for row in graph]
    targets = [S[A, span] for A, span in zip(neighbours, blocks.spans, strict=True)]
    min_squared_step, min_step_index = np.inf, 0
    for pass_index in range(MAX_PASSES):
        squared_step = 0.0
        for span, A, target in zip(blocks.spans, neighbours, targets, strict=True):
            rows = W[A]
            weights = lapack.dposv(rows.take(A, axis=1).T, target, overwrite_a=True)[1] if A.size else target
            new_rows = weights.T @ rows
            new_rows[:, span] = S[span, span]
            change = new_rows - W[span]
            squared_step += float(np.vdot(change, change))
            W[span] += RELAXATION_FACTOR * change if pass_index else change
            W[:, span] = W[span].T
        yield squared_step
        if squared_step < min_squared_step:
            min_squared_step, min_step_index = squared_step, pass_index
        elif pass_index - min_step_index >= MAX_STALLED_PASSES:
            return


def _recover_primal(
    problem: WhitenedProblem, graph: Graph, entry_mask: Graph, W: Array
) -> tuple[Iterate | None, float]:
    """Return `W`⁻¹ restricted to `entry_mask`, and its duality gap minus the rounding error.

    Returns None and infinity unless both matrices are positive definite.
    """
    if (dual_factor := _try_cholesky(W)) is None:
        return None, np.inf
    precision = np.where(entry_mask, dual_factor.compute_inverse(), 0.0)
    if (primal_factor := _try_cholesky(precision)) is None:
        return None, np.inf
    negative_log_likelihood = float(np.vdot(problem.S, precision)) - primal_factor.log_determinant
    rounding_error = 1e-14 * float(np.trace(precision))
    gap = negative_log_likelihood - dual_factor.log_determinant - len(W) - rounding_error
    covariance = primal_factor.compute_inverse()
    return Iterate(precision, covariance, graph.copy(), negative_log_likelihood), gap


def invert_positive_definite(matrix: Array) -> Array:
    """Return the inverse of the positive definite `matrix`, by Cholesky factorization."""
    return DenseCholesky(matrix.copy()).compute_inverse()


def _try_cholesky(matrix: Array) -> DenseCholesky | None:
    """Return the factorization of `matrix`, or None if it is not positive definite."""
    try:
        return DenseCholesky(matrix.copy())
    except NotPositiveDefiniteError:
        return None
