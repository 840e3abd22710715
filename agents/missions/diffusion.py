"""Diffusion LASSO: the adapt-then-combine strategy of Di Lorenzo and Sayed, "Sparse Distributed Learning
Based on Diffusion Adaptation" (2013), with a proximal step in place of the subgradient.

The swarm minimizes Σ_k (½ ‖y_k − Φ_k w‖² + λ_k ‖w‖₁). With Metropolis weights a, agent k iterates

    ψ_k = w_k − μ (D_k w_k − c_k)        w_k ← soft(Σ_l a_lk ψ_l, μ λ_k)

As with any constant step size μ, the agents end within O(μ) of the minimizer, and of each other.
"""

import numpy as np

from ...protocols.collectives import Swarm
from ...protocols.core.errors import GaveUp, Refusal
from ...protocols.core.requests import Array, Talk
from ..learning.statistics import Statistics
from .estimators import ESTIMATORS, PointEstimate, Problem

_DEFAULT_ROUND_COUNT = 300
_DIVERGENCE_THRESHOLD = 1e120  # beyond any reading, and far from overflow
_POWER_ITERATION_COUNT = 30  # μ = 1/L remains stable if L is underestimated by up to half
_TIME_CONSTANT_COUNT = 3  # after which a weight is within 5% of its limit
_MAX_EVEN_RATIO = 10.0  # of squared norms, up to which the columns count as equally scaled
_DEFAULT_PENALTY_RATIO = 1e-4
"""λ_k over ‖c_k‖∞, at which an agent's own LASSO is zero. It is small, since a field's offset inflates c."""


@ESTIMATORS.register("diffusion", needs_total=False)
def estimate_by_diffusion(
    swarm: Swarm,
    problem: Problem,
    rounds: int | None = None,
    penalty: float | None = None,
    step_size: float | None = None,
) -> Talk[PointEstimate]:
    """Return the weights after `rounds` rounds, with Σ λ_k = `penalty` and μ = `step_size`.

    By default μ is 1/L, where L is the largest eigenvalue of any D_k that has reached this agent.
    """
    for name, value, types, minimum in (
        ("rounds", rounds, (int,), 1),
        ("penalty", penalty, (int, float), 0),
        ("step_size", step_size, (int, float), 1e-300),
    ):
        if value is not None and not (type(value) in types and minimum <= value < np.inf):
            kind = "a finite number" if float in types else "an integer"
            raise Refusal(f"estimator.options.{name} must be {kind} from {minimum}, but is {value!r}.")
    local_statistics = yield from swarm.work(problem.own)
    start_vector = swarm.random_generator.standard_normal(local_statistics.size)
    max_eigenvalue = yield from swarm.work(lambda: _estimate_max_eigenvalue(local_statistics, start_vector))
    default_penalty = _compute_default_penalty(problem, local_statistics, len(swarm.members))
    local_penalty = default_penalty if penalty is None else penalty / len(swarm.members)
    weights = np.zeros(local_statistics.size)
    for _ in range(rounds or swarm.max_rounds or _DEFAULT_ROUND_COUNT):
        mu, degree = step_size or 1 / (max_eigenvalue or 1), len(swarm.neighbours)
        adapted = weights - mu * (local_statistics.gram.multiply(weights[None])[0] - local_statistics.c)
        received = yield from swarm.exchange(np.append(adapted, [degree, max_eigenvalue]))
        combined = adapted + sum(
            (row[:-2] - adapted) / (1 + max(degree, row[-2])) for row in received.values()
        )
        max_eigenvalue = max([max_eigenvalue, *(row[-1] for row in received.values())])
        weights = np.sign(combined) * np.maximum(np.abs(combined) - mu * local_penalty, 0)
        if np.abs(weights).max() > _DIVERGENCE_THRESHOLD:
            raise GaveUp("diffusion has diverged. Lower estimator.options.step_size.")
        swarm.record_estimate(weights)
    return PointEstimate(weights)


def describe_slow_columns(squared_norms: Array, rounds: int | None) -> list[str]:
    """Return a warning if columns of the pooled `squared_norms` cannot converge in `rounds` rounds.

    μ is at most 1/D_nn for the largest column, so a weight's time constant is the ratio of the two D_nn.
    """
    round_count = rounds or _DEFAULT_ROUND_COUNT
    ratio = squared_norms.max() / squared_norms[squared_norms > 0].min(initial=np.inf)
    if ratio <= max(round_count / _TIME_CONSTANT_COUNT, _MAX_EVEN_RATIO):
        return []
    return [
        f"The norms of Phi's columns differ by a factor of {ratio**0.5:.3g}, so diffusion needs at least "
        f"{_TIME_CONSTANT_COUNT * ratio:.3g} rounds to fit the small ones, and ran {round_count:,}. "
        "Scale the columns to equal norms."
    ]


def _compute_default_penalty(problem: Problem, statistics: Statistics, agent_count: int) -> float:
    """Return λ_k for this agent's `statistics`, as one of `agent_count`.

    In a linear model of known noise σ, Σ λ_k is the universal threshold σ ‖φ‖ √(2 ln N), which the noise's
    correlation with a column φ rarely exceeds. A map's bases overlap, and that threshold would flatten it.
    """
    if problem.is_map or not problem.noise_std:
        return _DEFAULT_PENALTY_RATIO * float(np.abs(statistics.c).max())
    squared_norm = statistics.gram.diagonal().mean()
    return problem.noise_std * float(np.sqrt(2 * np.log(problem.size) * squared_norm / agent_count))


def _estimate_max_eigenvalue(statistics: Statistics, vector: np.ndarray) -> float:
    """Return the largest eigenvalue of D in `statistics`, by power iteration from `vector`."""
    for _ in range(_POWER_ITERATION_COUNT):
        vector = statistics.gram.multiply(vector[None] / (np.abs(vector).max() or 1))[0]
    return float(np.abs(vector).max())
