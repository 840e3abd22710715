"""Greedy forward selection of the search's initial model.

While the model is small, adding one basis by a rank-one update costs a fraction of a batched step. It also
selects better bases, since each selection is conditioned on the previous ones.
"""

from math import sqrt

import numpy as np

from .active_set import DUPLICATE_COSINE, MIN_S, InitialModel, NormalizedProblem

MAX_BASIS_COUNT = 200
"""The model size above which batched steps are faster."""
MIN_QUALITY_RATIO = 1.4
"""The minimum Q²/S. Weaker bases are deferred until the other γ have been refined."""


def initialize_greedily(problem: NormalizedProblem) -> InitialModel:
    """Return a model built by repeatedly adding the best basis at its γ of equation (11), never revised.

    It stops at `MAX_BASIS_COUNT` bases, or when the best Q²/S is at most `MIN_QUALITY_RATIO` or is
    numerically invalid.
    """
    basis_count = len(problem.c)
    Q, unexplained_sum_of_squares = problem.c.copy(), problem.max_explained
    # With 1/bound added to S, Q²/S is what a basis explains at its largest γ. A selected basis gets S = ∞.
    with np.errstate(divide="ignore", over="ignore"):
        regularization = 1 / problem.bound + MIN_S
    regularized_S = problem.diagonal + regularization
    updates, rows = np.empty(
        (2, min(MAX_BASIS_COUNT, basis_count), basis_count)
    )  # ΦᵀΣ⁻¹Φ = D − updatesᵀ · updates
    active, gamma = [], []
    for active_count, update in enumerate(updates):
        scores = Q * Q / regularized_S * problem.tie_breakers
        best_index = scores.argmax(0, keepdims=True)
        n = best_index.item()
        q, s = Q.item(n), regularized_S.item(n) - regularization.item(n)
        if not (MIN_QUALITY_RATIO < scores.item(n) < unexplained_sum_of_squares and s > MIN_S):
            break
        variance = min((q * q - s) / (s * s), problem.bound.item(n))
        active.append(n)
        gamma.append(variance)
        scale = 1 / sqrt(1 / variance + s)
        rows[active_count] = row = problem.get_rows(best_index)[0]
        np.subtract(row, updates[:active_count, n] @ updates[:active_count], out=update)
        update *= scale
        Q -= q * scale * update
        regularized_S -= update * update
        regularized_S[np.abs(row) > DUPLICATE_COSINE] = np.inf  # this basis and its duplicates
        unexplained_sum_of_squares -= (q * scale) ** 2
    return InitialModel(np.array(active, dtype=np.intp), np.array(gamma), rows[: len(active)])
