"""The weighted LASSO problem of R-ARD, in terms of the sufficient statistics:

    minimise  wᵀDw − 2cᵀw + Σ min over 0 ≤ γ_n ≤ b_n of (w_n² / γ_n + z_n γ_n).

With no bound b, each term of the sum is 2 √z_n |w_n|. With one, it is quadratic beyond |w_n| = b_n √z_n.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from ..linalg.gram import Array, Gram, Indices

OPTIMALITY_TOLERANCE = 1e-9
"""The tolerance of each optimality condition, relative to its √z."""
ROUNDING_TOLERANCE = 1e-13
_RELATIVE_JITTERS = np.logspace(-13, 1, 8)


@dataclass(frozen=True)
class Penalty:
    """The separable penalty Σ min over 0 ≤ γ_n ≤ b_n of (w_n² / γ_n + z_n γ_n)."""

    slope: Array
    """√z, which is positive."""
    bound: Array
    """The upper bound b on each γ. A basis whose bound is 0 is excluded."""

    def __getitem__(self, indices: Indices) -> Penalty:
        return Penalty(self.slope[indices], self.bound[indices])

    def compute_gamma(self, weights: Array) -> Array:
        """Return the γ that minimises each term of the penalty at `weights`."""
        return np.minimum(np.abs(weights) / self.slope, self.bound)

    def evaluate_terms(self, weights: Array) -> Array:
        """Return each term of the penalty at `weights`."""
        magnitudes = np.abs(weights)
        excess = np.maximum(magnitudes - self.slope * self.bound, 0)
        return np.asarray(2 * self.slope * magnitudes + excess**2 / self.bound)

    def apply_prox(self, point: Array, rho: float) -> Array:
        """Return the w that minimises the penalty plus `rho` · ‖w − `point`‖².

        With no bound, this is soft thresholding.
        """
        magnitudes = np.abs(point)
        max_magnitudes = magnitudes - magnitudes / (1 + rho * self.bound)
        return np.asarray(
            np.copysign(np.minimum(np.maximum(magnitudes - self.slope / rho, 0), max_magnitudes), point)
        )


def solve_lasso(gram: Gram, c: Array, penalty: Penalty, initial_weights: Array) -> tuple[Array, bool]:
    """Return the minimiser, by an active-set method from `initial_weights`, and whether it converged.

    It takes Newton steps on the non-zero weights with their signs fixed. Once those are optimal, it adds a
    batch of the bases that most violate their optimality condition. A warm start needs one or two
    factorizations.
    """
    weights, is_stalled, active_indices = initial_weights.copy(), False, np.array([-1])
    for _ in range(200 + 20 * len(c)):
        if not np.array_equal(support := weights.nonzero()[0], active_indices):
            active_indices, columns = support, gram.columns(support)
            absolute_columns = np.abs(columns)
        active_weights = weights[active_indices]
        correlation = c - columns @ active_weights
        magnitudes = np.abs(c) + absolute_columns @ np.abs(active_weights)
        tolerance = OPTIMALITY_TOLERANCE * penalty.slope + ROUNDING_TOLERANCE * magnitudes
        entering_indices = active_indices[:0]
        active_gamma = penalty[active_indices].compute_gamma(active_weights)
        active_gradient = correlation[active_indices] - active_weights / active_gamma
        if is_stalled or (np.abs(active_gradient) <= tolerance[active_indices]).all():
            violations = np.where(
                (weights == 0) & (penalty.bound > 0), np.abs(correlation) - penalty.slope - tolerance, 0
            )
            entering_indices = np.flatnonzero(violations > 0)
            if not len(entering_indices):
                return weights, True
            order = np.argsort(-violations[entering_indices] / penalty.slope[entering_indices], kind="stable")
            entering_indices = entering_indices[order[: 1 if is_stalled else 4 + len(active_indices) // 4]]
        free_indices = np.concatenate([active_indices, entering_indices])
        new_weights = _take_descent_step(
            gram.get_block(free_indices) if len(entering_indices) else columns.T.take(free_indices, 1),
            correlation[free_indices],
            penalty[free_indices],
            weights[free_indices],
        )
        if new_weights is None and is_stalled:
            break
        is_stalled = new_weights is None
        if new_weights is not None:
            weights[free_indices] = new_weights
    return weights, False


def _take_descent_step(block: Array, correlation: Array, penalty: Penalty, weights: Array) -> Array | None:
    """Return weights with a lower objective, or None if rounding error exceeds any decrease.

    `block` is D for these bases, and `correlation` is c − Dw at `weights`.
    """
    signs = np.sign(np.where(weights == 0, correlation, weights))
    is_quadratic = np.abs(weights) >= penalty.slope * penalty.bound
    residual = correlation - np.where(is_quadratic, weights / penalty.bound, signs * penalty.slope)
    curvature = is_quadratic / penalty.bound
    step, free_indices, free_block = np.zeros(len(weights)), np.arange(len(weights)), block.copy()
    while len(free_indices):
        step[free_indices] = _solve_with_jitter(free_block, curvature[free_indices], residual[free_indices])
        has_wrong_sign = (weights == 0) & (step * signs < 0)
        if not has_wrong_sign.any():
            break
        step[has_wrong_sign] = 0
        free_indices = free_indices[~has_wrong_sign[free_indices]]
        free_block = block.take(free_indices, 0).take(free_indices, 1)

    # A weight that would change sign is clipped to zero. A step up to the first such zero always descends.
    crosses_zero = step * signs < 0
    breakpoints = np.divide(-weights, step, out=np.full(len(step), np.inf), where=crosses_zero)
    safe_length = min(breakpoints.min(), 1.0)
    initial_terms = penalty.evaluate_terms(weights)
    for step_length in [
        *(t for t in (1, 0.5, 0.25, 0.1) if t > safe_length),
        *(safe_length * 0.5 ** np.arange(30)),
    ]:
        new_weights: Array = np.where(breakpoints <= step_length, 0.0, weights + step_length * step)
        weight_change = new_weights - weights
        penalty_change = (penalty.evaluate_terms(new_weights) - initial_terms).sum()
        objective_change = weight_change @ (block @ weight_change - 2 * correlation) + penalty_change
        # Within one quadratic segment the step descends, even if rounding hides that in `objective_change`.
        same_segment = (
            step_length <= safe_length
            and ((np.abs(new_weights) >= penalty.slope * penalty.bound) == is_quadratic).all()
        )
        if weight_change.any() and (objective_change < 0 or same_segment):
            return new_weights
    return None


def _solve_with_jitter(block: Array, curvature: Array, residual: Array) -> Array:
    """Solve (`block` + diag(`curvature`)) x = `residual` with the smallest sufficient jitter.

    With more bases than readings, `block` is singular. A small jitter then gives a long step, which ends
    where a weight reaches zero. The diagonal of `block` is overwritten.
    """
    diagonal = np.abs(block.diagonal()) + curvature
    for jitter in _RELATIVE_JITTERS:
        np.fill_diagonal(block, diagonal * (1 + jitter))
        _, step, failed = lapack.dposv(block.T, residual, lower=1)
        if not failed:
            return np.asarray(step)
    return residual / diagonal
