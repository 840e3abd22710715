"""Noise estimates that do not collapse to zero when there are more bases than readings.

The evidence has no penalty for selecting k bases out of N, so with a large N it fits all the noise. Two
simpler models do penalize complexity: forward selection, for a few strong bases, and the ridge model, for
many weak ones. The more probable of them gives an initial estimate and a lower bound.
"""

from math import log, pi, prod, sqrt

import numpy as np

from ..linalg.gram import DenseGram
from ..posterior import Posterior
from ..ridge import Ridge, fit_ridge
from ..statistics import RELATIVE_RESOLUTION, Statistics
from .active_set import NormalizedProblem

SUFFICIENT_READINGS_PER_BASIS = 2.0
"""The number of readings per basis above which maximum evidence estimates the noise reliably."""
MIN_NOISE_FRACTION = 0.9
"""With fewer readings, the lower bound on the noise as a fraction of the initial estimate."""
VARIANCE_PENALTY = 1.5
"""The log evidence subtracted per selected basis for fitting its prior variance."""
MAX_COST_INCREASE = 40.0
"""The increase of the cost over its minimum at which forward selection stops."""


def estimate_initial_noise(stats: Statistics, problem: NormalizedProblem) -> tuple[float, float]:
    """Return an initial `noise_std` for `stats`, and its lower bound. `problem` is scaled so that yᵀy = 1."""
    min_noise_std = sqrt(RELATIVE_RESOLUTION * stats.yy / max(stats.count, 1.0))
    if stats.count > SUFFICIENT_READINGS_PER_BASIS * stats.size + 0.5:
        # Any initial value converges, so use the faster model.
        if stats.gram.grid:
            return _fit_normalized_ridge(stats, problem).noise_std, min_noise_std
        return sqrt(_run_forward_selection(problem, stats.count)[0] * stats.yy), min_noise_std
    ridge = _fit_normalized_ridge(stats, problem)
    variance, log_evidence = _run_forward_selection(problem, stats.count)
    is_sparse = log_evidence - 0.5 * stats.count * log(stats.yy) > ridge.log_evidence
    noise_std = sqrt(variance * stats.yy) if is_sparse else ridge.noise_std
    return noise_std, max(MIN_NOISE_FRACTION * noise_std, min_noise_std)


def _fit_normalized_ridge(stats: Statistics, problem: NormalizedProblem) -> Ridge:
    """Return the ridge model of `stats`. Bases that are not on a grid are scaled to unit norm first."""
    grid, explained_fractions = stats.gram.grid, problem.c**2
    if grid is None:
        # A basis that explains nearly all of yᵀy is an offset, and is sorted last.
        order = np.argsort(explained_fractions > 0.9, kind="stable")
        gram = DenseGram(problem.get_block(order, order))
        stats = Statistics(gram, problem.c[order] * sqrt(stats.yy), stats.yy, stats.count)
        offset_fraction = explained_fractions[order[-1]]
        has_constant = bool(offset_fraction > 0.9)
    else:
        offset_fraction, has_constant = explained_fractions[-1], stats.size > prod(grid.shape)
    ridge = fit_ridge(stats, constant=has_constant)
    # That evidence omits the offset's degree of freedom. Penalize it as `_run_forward_selection` does.
    penalty = (
        0.5 * (log(2 * pi * max(offset_fraction * stats.yy, ridge.noise_std**2)) + 1) if has_constant else 0.0
    )
    return Ridge(ridge.gamma, ridge.noise_std, ridge.log_evidence - penalty)


def _run_forward_selection(problem: NormalizedProblem, reading_count: float) -> tuple[float, float]:
    """Return the residual variance and log evidence of forward selection, where k bases cost log C(N, k)."""
    usable_mask = problem.bound > 0
    usable_count = int(usable_mask.sum())
    S, Q, residual = usable_mask.astype(float), problem.c.copy(), 1.0
    best_variance = residual / max(reading_count, 1.0)
    min_cost, penalty = 0.5 * reading_count * log(best_variance), 0.0
    directions = np.empty((0, len(S)))
    for k in range(min(usable_count, round(reading_count) - 1)):
        gains = np.where(S > 1e-9, Q * Q / np.maximum(S, 1e-9), 0.0)
        gains[gains > residual + 1e-6] = 0.0
        selected_index = int((gains * problem.tie_breakers).argmax())
        if gains[selected_index] <= RELATIVE_RESOLUTION:
            break
        if k == len(directions):
            directions = np.concatenate([directions, np.empty((64, len(S)))])
        row = problem.get_rows(np.array([selected_index]))[0]
        directions[k] = (row - directions[:k, selected_index] @ directions[:k]) / np.sqrt(S[selected_index])
        Q -= directions[k] * (Q[selected_index] / np.sqrt(S[selected_index]))
        S -= directions[k] ** 2
        residual = max(residual - gains[selected_index], RELATIVE_RESOLUTION)
        variance = residual / (reading_count - k - 1)
        penalty += 0.5 * log(max(gains[selected_index], variance)) + log((usable_count - k) / (k + 1))
        penalty += VARIANCE_PENALTY * min(1.0, usable_count / reading_count)
        cost = 0.5 * (reading_count - k - 1) * log(variance) + penalty
        if cost < min_cost:
            min_cost, best_variance = cost, variance
        elif cost > min_cost + MAX_COST_INCREASE:
            break
    return float(best_variance), -min_cost - 0.5 * reading_count * (log(2 * pi) + 1)


def compute_residual_variance(stats: Statistics, posterior: Posterior) -> float:
    """Return ‖y − Φw‖² per residual degree of freedom. At σ², the evidence is stationary in the noise."""
    support = posterior.support
    weights, gamma = posterior.weights[support], posterior.gamma[support]
    residual = stats.yy - weights @ stats.c[support] - posterior.noise_std**2 * (weights**2 / gamma).sum()
    effective_parameter_count = (1 - posterior.variances / gamma).sum()
    return float(max(residual, 0.0) / max(stats.count - effective_parameter_count, 1e-3))
