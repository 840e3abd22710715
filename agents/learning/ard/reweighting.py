"""Reformulated automatic relevance determination (Wipf and Nagarajan, 2008), the paper's baseline.

It maximises the same evidence as FMLM. From z = 1, with D and c multiplied by λ, it repeats

    w = argmin wᵀDw − 2cᵀw + 2 Σ √z_n |w_n|        γ_n = |w_n| / √z_n        z = diag(D − D Σ_w D).
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import blas

from ..fmlm.active_set import ITERATION_LIMIT
from ..fmlm.solve import clamp_noise_std, find_usable_bases
from ..linalg.gram import Array, DenseGram, Gram
from ..posterior import Posterior, factorize_scaled_precision, posterior_at
from ..statistics import RELATIVE_RESOLUTION, Statistics
from .lasso import Penalty, solve_lasso

WEIGHT_TOLERANCE = 1e-5
"""The relative change of the weights in one reweighting below which the search has converged."""
MAX_REWEIGHTINGS = 2000


class Reweighting:
    """The steps common to R-ARD and D-R-ARD. The penalties depend on D, and not on c."""

    def __init__(self, stats: Statistics, noise_std: float, max_variance: Array | float = np.inf) -> None:
        self.stats, self._noise_std = stats, noise_std
        self._clamped_noise_std = clamp_noise_std(stats, noise_std)
        diagonal = stats.gram.diagonal()
        usable_mask, bound = find_usable_bases(
            diagonal, self._clamped_noise_std, np.full(stats.size, max_variance)
        )
        self._diagonal = np.where(usable_mask, diagonal / self._clamped_noise_std**2, 1.0)
        self.initial_penalty = Penalty(np.ones(stats.size), np.where(usable_mask, bound, 0.0))
        # Every step reads many columns, which a compact D would recompute each time.
        self.gram = DenseGram(stats.gram.to_dense() / self._clamped_noise_std**2)
        """The global D, multiplied by the noise precision λ."""
        self._dense_stats = replace(stats, gram=self.gram)

    def scale_by_noise(self, stats: Statistics) -> tuple[Gram, Array]:
        """Return D and c of `stats` multiplied by the noise precision λ, as in equation (12)."""
        noise_variance = self._clamped_noise_std**2
        return stats.gram.with_values(stats.gram.get_values() / noise_variance), stats.c / noise_variance

    def update_penalty(self, penalty: Penalty, weights: Array) -> Penalty:
        """Return the next penalty, given the `weights` that solve `penalty`. Its z is S of equation (13)."""
        gamma, z = penalty.compute_gamma(weights), self._diagonal.copy()
        support = np.flatnonzero(gamma)
        if len(support):
            scale = np.sqrt(gamma[support])
            factor = factorize_scaled_precision(self._dense_stats, support, scale)
            inverse_factor = factor.invert_factor()
            whitened_columns = blas.dtrmm(
                1.0,
                inverse_factor * scale,
                self.gram.columns(support),
                side=1,
                lower=1,
                trans_a=1,
                overwrite_b=1,
            )
            z -= np.einsum("ij,ij->i", whitened_columns, whitened_columns)
            # That difference cancels for a strong basis, and 1/γ − Σ_nn/γ² cancels for a weak one.
            well_determinedness = 1 - np.einsum("ij,ij->j", inverse_factor, inverse_factor)
            z[support] = np.where(
                well_determinedness > 0.01, well_determinedness / gamma[support], z[support]
            )
        return replace(penalty, slope=np.sqrt(np.maximum(z, RELATIVE_RESOLUTION * self._diagonal)))

    def build_posterior(
        self, penalty: Penalty, weights: Array, iterations: int, failure_reason: str | None
    ) -> Posterior:
        """Return the posterior with the LASSO's `weights`. If exact, they are the mean of equation (4).

        `failure_reason` is the stop reason, or None if the search converged.
        """
        return replace(
            posterior_at(self.stats, penalty.compute_gamma(weights), self._noise_std),
            weights=weights,
            stop_reason=failure_reason or "converged",
            converged=not failure_reason,
            iterations=iterations,
        )


def has_converged(weights: Array, previous_weights: Array) -> bool:
    """Return whether `weights` differ from `previous_weights` by at most the relative `WEIGHT_TOLERANCE`."""
    return bool(np.linalg.norm(weights - previous_weights) <= WEIGHT_TOLERANCE * np.linalg.norm(weights))


def solve_r_ard(reweighting: Reweighting) -> Posterior:
    """Return the R-ARD posterior, solving each LASSO problem exactly from the global D and c."""
    gram, c = reweighting.gram, reweighting.scale_by_noise(reweighting.stats)[1]
    penalty = reweighting.initial_penalty
    weights, _ = solve_lasso(gram, c, penalty, np.zeros(len(c)))
    for iteration in range(2, MAX_REWEIGHTINGS + 1):
        previous_weights, penalty = weights, reweighting.update_penalty(penalty, weights)
        weights, is_solved = solve_lasso(gram, c, penalty, previous_weights)
        if has_converged(weights, previous_weights):
            return reweighting.build_posterior(
                penalty, weights, iteration, None if is_solved else "a LASSO was not solved"
            )
    return reweighting.build_posterior(penalty, weights, MAX_REWEIGHTINGS, ITERATION_LIMIT)
