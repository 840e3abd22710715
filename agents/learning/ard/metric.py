"""The local steps of consensus ADMM, in the metric P of its augmented Lagrangian:

    w_k = (D_k + P)⁻¹ (c_k + P a)        v = argmin over v of  penalty(v) + K (v − s)ᵀ P (v − s)

A metric also defines the coordinates in which these vectors are stored and summed.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
from scipy.linalg import lapack, solve_triangular, svd

from ..linalg.gram import Array, DenseGram, Gram
from .lasso import Penalty, solve_lasso

PENALTY_SCALE = 1.5
"""β √K. Along a direction that only one agent observes, a larger β slows v, and a smaller one the u_k."""
RELATIVE_JITTERS = np.logspace(-8, 0, 5)
"""Jitters relative to D's diagonal. With fewer readings than bases D is singular, or indefinite if inexact.
"""


class Metric(ABC):
    """The metric P of the augmented Lagrangian, with the ADMM steps that depend on it."""

    min_check_interval: int
    """The minimum number of iterations between two global convergence checks."""

    @abstractmethod
    def compute_eigenmodes(self, gram_root: Array) -> tuple[Array, Array, Array]:
        """Return the eigenvalues of D_k = `gram_root` · `gram_root`ᵀ relative to P, and two matrices.

        Their rows map this metric's coordinates to the eigenmodes, and the eigenmodes back to coordinates.
        """

    @abstractmethod
    def to_coordinates(self, c: Array) -> Array:
        """Return the weights P⁻¹ · `c` in this metric's coordinates."""

    @abstractmethod
    def apply_prox(self, penalty: Penalty, mean: Array, previous_weights: Array) -> tuple[Array, Array]:
        """Return the v-step for s = `mean` from v = `previous_weights`, as weights and as coordinates."""

    @abstractmethod
    def estimate_remaining_change(self, residual: Array, step: Array, iteration_count: int) -> float:
        """Estimate the weights' distance to convergence from `residual` = w_k − v and v's last `step`."""


class UniformMetric(Metric):
    """The published metric P = ρI, whose coordinates are the weights themselves."""

    min_check_interval = 10

    def __init__(self, rho: float, agent_count: int) -> None:
        self._rho, self._agent_count = rho, agent_count

    def compute_eigenmodes(self, gram_root: Array) -> tuple[Array, Array, Array]:
        modes, singular_values = svd(gram_root, full_matrices=False)[:2]
        return singular_values**2 / self._rho, modes.T, modes.T

    def to_coordinates(self, c: Array) -> Array:
        return c / self._rho

    def apply_prox(self, penalty: Penalty, mean: Array, previous_weights: Array) -> tuple[Array, Array]:
        weights = penalty.apply_prox(mean, self._agent_count * self._rho)
        return weights, weights

    def estimate_remaining_change(self, residual: Array, step: Array, iteration_count: int) -> float:
        # With a poor ρ every step is small, so a small step does not imply convergence. Extrapolate the
        # residual over another `iteration_count` iterations.
        return float(np.linalg.norm(residual, axis=1).max()) * iteration_count


class PreconditionedMetric(Metric):
    """The metric P = βD. Since 0 ⪯ D_k ⪯ D, the convergence rate depends on K, not on the noise or basis.

    The agents already hold D, so P costs no traffic, but each v-step is a LASSO instead of a soft threshold.
    Its coordinates are P times the weights, so the error of an inexact sum is never divided by a small
    eigenvalue.
    """

    min_check_interval = 3

    def __init__(self, gram: Gram, agent_count: int) -> None:
        self._agent_count = agent_count
        matrix = gram.to_dense() * (PENALTY_SCALE * agent_count**0.5)
        diagonal = np.abs(matrix.diagonal())
        for jitter in RELATIVE_JITTERS:
            np.fill_diagonal(matrix, diagonal + jitter * (diagonal + jitter * (diagonal.max() or 1.0)))
            self._factor, failed = lapack.dpotrf(matrix / agent_count, lower=1)
            if not failed:
                break
        self._total_metric = DenseGram(matrix)  # K P

    def compute_eigenmodes(self, gram_root: Array) -> tuple[Array, Array, Array]:
        modes, singular_values = svd(
            solve_triangular(self._factor, gram_root, lower=True), full_matrices=False
        )[:2]
        to_modes = solve_triangular(self._factor, modes, lower=True, trans="T")
        return singular_values**2, to_modes.T, (self._factor @ modes).T

    def to_coordinates(self, c: Array) -> Array:
        return c

    def apply_prox(self, penalty: Penalty, mean: Array, previous_weights: Array) -> tuple[Array, Array]:
        weights, _ = solve_lasso(self._total_metric, self._agent_count * mean, penalty, previous_weights)
        active = np.flatnonzero(weights)
        return weights, self._total_metric.columns(active) @ weights[active] / self._agent_count

    def estimate_remaining_change(self, residual: Array, step: Array, iteration_count: int) -> float:
        return float(np.linalg.norm(step) * self._agent_count**0.5)  # steps shrink by about 1/√K each


class LocalSolver:
    """The w-step for each block of an agent's readings, at a cost proportional to the rank of its D_k."""

    def __init__(self, blocks: Iterable[tuple[Gram, Array]], metric: Metric) -> None:
        decompositions = [
            (*metric.compute_eigenmodes(_compute_gram_root(gram)), metric.to_coordinates(c))
            for gram, c in blocks
        ]
        rank = max(len(curvature) for curvature, *_ in decompositions)

        def stack_with_padding(index: int) -> Array:
            """Stack item `index` of every decomposition, zero-padded to `rank` rows."""
            arrays = [decomposition[index] for decomposition in decompositions]
            return np.array([np.pad(a, [(0, rank - len(a))] + [(0, 0)] * (a.ndim - 1)) for a in arrays])

        curvature, self._to_modes, self._from_modes = map(stack_with_padding, range(3))
        coordinates = [point for *_, point in decompositions]
        self._offset = np.einsum("krn,kn->kr", self._to_modes, coordinates) / (1 + curvature)
        self._shrinkage = curvature / (1 + curvature)

    def solve_weights(self, anchors: Array) -> Array:
        """Return w_k for each block's row a of `anchors`, both in the metric's coordinates."""
        mode_steps = self._offset - self._shrinkage * (self._to_modes @ anchors[:, :, None])[:, :, 0]
        return np.asarray(anchors + (mode_steps[:, None] @ self._from_modes)[:, 0])


def _compute_gram_root(gram: Gram) -> Array:
    """Return R with `gram` = R Rᵀ and one column per unit of rank, by pivoted Cholesky factorization."""
    factor, pivots, rank, _ = lapack.dpstrf(gram.to_dense().T, lower=1, overwrite_a=1)
    gram_root = np.zeros((gram.size, max(rank, 1)))
    gram_root[pivots - 1, :rank] = np.tril(factor[:, :rank])
    return gram_root
