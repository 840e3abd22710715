"""D-R-ARD: R-ARD whose LASSO problems are solved over the network, by consensus ADMM.

Agent k uses its own D_k and c_k, and each iteration is one sum of N values. With the metric P = ρI:

    w_k = (D_k + ρI)⁻¹ (c_k + ρ(v − u_k))        s_k = u_k + α w_k + (1 − α) v
    v = soft(Σ_k s_k / K, √z / Kρ)               u_k = s_k − v

`learning/ard/metric.py` has the steps for any P. Each LASSO starts from where the last one ended.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np
from numpy.linalg import norm

from ...protocols.collectives import Swarm
from ...protocols.core.requests import Array, Talk
from ..learning.ard.lasso import Penalty
from ..learning.ard.metric import LocalSolver, Metric, PreconditionedMetric, UniformMetric
from ..learning.ard.reweighting import WEIGHT_TOLERANCE, Reweighting, has_converged
from ..learning.inexact import replace_diverged_sum
from ..learning.posterior import Posterior
from ..learning.statistics import Statistics

RELAXATION = 1.8
"""α, which gives the same solution as the basic method's 1 in about half the iterations."""
MIN_LASSO_COUNT = 20
"""Each LASSO may use at most the iteration limit divided by this."""
# How far a LASSO may still drift, relative to the distance that it has moved. While the support changes, its
# errors decide which local maximum the search reaches. After that, the next LASSO corrects them.
STRICT_DRIFT_TOLERANCE, LOOSE_DRIFT_TOLERANCE = 0.003, 0.3
_MAX_WEIGHT_SUM = 1e120  # far beyond any readings, but its square is finite


def run_distributed_r_ard(
    swarm: Swarm,
    ard: Reweighting,
    split_local_statistics: Callable[[int], Sequence[Statistics]],
    block_count: int,
    rho: float | Literal["auto"],
    max_iterations: int,
) -> Talk[tuple[Posterior, dict[str, int]]]:
    """Return the D-R-ARD posterior, and the counts of LASSOs, ADMM iterations and votes.

    `max_iterations` limits the ADMM iterations in total. Each of an agent's `block_count` blocks takes part
    as an agent would. The swarm's c does not affect the weights: it serves only to report their evidence.
    """
    total_block_count = block_count * len(swarm.members)
    metric = yield from swarm.run_shared_task(
        lambda: (
            PreconditionedMetric(ard.gram, total_block_count)
            if rho == "auto"
            else UniformMetric(rho, total_block_count)
        )
    )
    local_fits = yield from swarm.work(
        lambda: LocalSolver(map(ard.scale_by_noise, split_local_statistics(block_count)), metric)
    )
    admm = ConsensusAdmm(swarm, local_fits, metric, (block_count, ard.stats.size))
    penalty, lasso_count, drift_tolerance = ard.initial_penalty, 0, STRICT_DRIFT_TOLERANCE
    while True:
        previous_weights = admm.weights
        iteration_limit = min(
            max(max_iterations // MIN_LASSO_COUNT, metric.min_check_interval),
            max_iterations - admm.iteration_count,
        )
        has_converged = yield from admm.solve_lasso(penalty, drift_tolerance, iteration_limit)
        lasso_count += 1
        converged = has_converged and lasso_count > 1  # the first penalty is arbitrary
        if converged or admm.iteration_count == max_iterations:
            break
        drift_tolerance = (
            LOOSE_DRIFT_TOLERANCE
            if lasso_count > 1 and np.array_equal(previous_weights != 0, admm.weights != 0)
            else STRICT_DRIFT_TOLERANCE
        )
        penalty = yield from swarm.run_shared_task(partial(ard.update_penalty, penalty, admm.weights))
    hint = "raise it" + ', or try estimator.rho = "auto"' * (rho != "auto")
    failure_reason = None if converged else f"estimator.admm_iterations ran out: {hint}"
    posterior = yield from swarm.run_shared_task(
        lambda: ard.build_posterior(penalty, admm.weights, lasso_count, failure_reason)
    )
    return posterior, {
        "ard_iterations": lasso_count,
        "admm_iterations": admm.iteration_count,
        "votes": admm.vote_count,
    }


class ConsensusAdmm:
    """One agent's ADMM state.

    `weights` is v, `_point` is v in the metric's form, and `_duals` has each u_k.
    """

    def __init__(self, swarm: Swarm, fits: LocalSolver, metric: Metric, shape: tuple[int, int]) -> None:
        self._swarm, self._fits, self._metric = swarm, fits, metric
        self.weights: Array = np.zeros(shape[1])
        self._point: Array = np.zeros(shape[1])
        self._duals: Array = np.zeros(shape)
        self.iteration_count = self.vote_count = 0

    def solve_lasso(self, penalty: Penalty, drift_tolerance: float, max_iterations: int) -> Talk[bool]:
        """Iterate on the LASSO with `penalty`, up to `max_iterations` times.

        Return whether it converged at every agent, to weights close to the initial ones.
        """
        swarm, metric, initial_weights = self._swarm, self._metric, self.weights
        total_block_count = len(swarm.members) * len(self._duals)
        next_check_iteration = metric.min_check_interval
        for iteration in range(1, max_iterations + 1):
            previous_weights = self.weights
            residual = self._fits.solve_weights(self._point - self._duals) - self._point
            relaxed_points = self._duals + self._point + RELAXATION * residual
            totals = yield from swarm.sum([relaxed_points.sum(axis=0)])
            (global_sum,) = replace_diverged_sum(totals, _MAX_WEIGHT_SUM)
            apply_prox = partial(metric.apply_prox, penalty, global_sum / total_block_count, previous_weights)
            self.weights, self._point = yield from swarm.run_shared_task(apply_prox)
            self._duals = relaxed_points - self._point
            self.iteration_count += 1
            swarm.record_estimate(self.weights)
            if iteration < next_check_iteration:
                continue
            next_check_iteration += max(metric.min_check_interval, iteration // 5)
            distance_moved = max(norm(self.weights - initial_weights), WEIGHT_TOLERANCE * norm(self.weights))
            # The residual error of an inexact sum.
            sum_error = min(swarm.place.tolerance, 1e-6) * norm(relaxed_points, axis=1).max()
            is_drifting = (
                metric.estimate_remaining_change(residual, self.weights - previous_weights, iteration)
                > drift_tolerance * distance_moved
                and norm(residual, axis=1).max() > sum_error
            )
            self.vote_count += 1
            # 0: converged near the initial weights; 1: converged elsewhere; 2: not converged.
            max_status_code = yield from swarm.maximum(
                2 if is_drifting else not has_converged(self.weights, initial_weights)
            )
            if max_status_code < 2:
                return not max_status_code
        return False
