"""The ℓ0 block coordinate descent of Yue, Sundaram and Solo (ICASSP 2020), with S_a = I.

For node a, with o for all other nodes and i, j for single ones, B = Ω_oa and G = Σ_oa:

    M   = Σ_o − G Σ_a⁻¹ Gᵀ                       which is Ω_o⁻¹, by Acceleration (I)
    R_i = S_ia + Σ_{j≠i} M_ij B_j
    B_i = −M_ii⁻¹ R_i  if its gain tr(R_iᵀ M_ii⁻¹ R_i) exceeds 2λ_ia, else 0        minimises (****)
    K   = M B,   Ω_a = I + Bᵀ K,   Σ_a = I,   G = −K,   Σ_o = M + K Kᵀ

Each step minimises the objective over what it changes. Ω stays positive definite, since the Schur
complement of Ω_o is I, and Σ stays its inverse.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas

from .layout import Array, Graph, Indices, get_diagonal_blocks
from .problem import WhitenedProblem
from .solvers import Solver


@dataclass
class Iterate:
    """Ω and Σ = Ω⁻¹ in whitened coordinates, both in C order."""

    precision: Array
    covariance: Array
    graph: Graph
    negative_log_likelihood: float
    """−log det Ω + tr(SΩ)"""

    @classmethod
    def from_empty_graph(cls, problem: WhitenedProblem) -> Iterate:
        """Return the optimum of `problem` with no edges, which is Ω = I."""
        d, p = problem.blocks.column_count, problem.blocks.node_count
        return cls(np.eye(d), np.eye(d), np.zeros((p, p), dtype=bool), float(d))

    def evaluate_objective(self, penalty: Array) -> float:
        """Return the objective of equation (*), with `penalty` as λ."""
        return self.negative_log_likelihood + float(penalty[self.graph].sum())


class BlockCoordinateDescent:
    """The sweep, which updates an `Iterate` in place, one node at a time."""

    def __init__(self, problem: WhitenedProblem, penalty: Array, solve: Solver) -> None:
        self._problem = problem
        self._blocks = problem.blocks
        self._edge_costs = 2 * penalty
        self._solve = solve
        # The order determines the local minimum, so it depends on the data and not on the node indices.
        self.order: Indices = np.argsort(-self._blocks.sum_blocks(problem.S**2).sum(axis=1), kind="stable")
        self.is_sample_limited = False
        """Whether the last sweep rejected an edge because there are too few samples."""

    def sweep_nodes(self, estimate: Iterate, *, force_update: bool) -> bool:
        """Update each node of `estimate` in place, and return whether the graph changed.

        Updating Σ is the expensive step. Unless `force_update` is true, a node whose edges would not change
        is skipped, and left to the refit.
        """
        previous_graph = estimate.graph.copy()
        self.is_sample_limited = False
        for a in self.order:
            self._update_node(estimate, int(a), force_update)
        return bool((estimate.graph != previous_graph).any())

    def _update_node(self, estimate: Iterate, a: int, force_update: bool) -> None:
        """Minimise the objective over each block of node `a` in turn, by the module docstring's equations."""
        node_span = self._blocks.spans[a]
        Sigma, is_adjacent = estimate.covariance, estimate.graph[a]
        factor = np.linalg.cholesky(Sigma[node_span, node_span])
        inverse_factor = np.linalg.inv(factor)
        H = Sigma[node_span].T @ inverse_factor.T  # M = Σ − H Hᵀ
        K = -H @ inverse_factor  # M B = −G Σ_a⁻¹, with no product by M
        B = estimate.precision[node_span].T.copy()
        B[node_span] = 0
        gains = self._compute_gains(estimate, a, H, K, B)
        exceeds_cost = gains > self._edge_costs[a]
        if not force_update and (exceeds_cost == is_adjacent).all():
            return

        S = self._problem.S[:, node_span]
        # Given Ω_o, the loss is tr(BᵀMB) + 2 tr(S_oaᵀB) + tr Δ − log det Δ, where Δ = Σ_a⁻¹.
        previous_loss = (
            np.vdot(B, K + 2 * S)
            + np.vdot(inverse_factor, inverse_factor)
            + 2 * np.log(factor.diagonal()).sum()
        )
        candidates = np.flatnonzero(exceeds_cost | is_adjacent)
        for i in candidates[np.argsort(-gains[candidates], kind="stable")]:
            span = self._blocks.spans[i]
            M_i = Sigma[span] - H[span] @ H.T
            R = S[span] + K[span] - M_i[:, span] @ B[span]
            block = -self._solve(M_i[:, span], R)
            has_edge = -np.vdot(R, block) > self._edge_costs[a, i] and (
                is_adjacent[i] or self._can_add_edge(estimate, a, i)
            )
            if not has_edge:
                block[:] = 0
            K += M_i.T @ (block - B[span])
            B[span] = block
            estimate.graph[a, i] = estimate.graph[i, a] = has_edge
        estimate.negative_log_likelihood += float(np.vdot(B, K + 2 * S) + len(factor) - previous_loss)
        _store_node_update(estimate, node_span, H, K, B)

    def _compute_gains(self, estimate: Iterate, a: int, H: Array, K: Array, B: Array) -> Array:
        """Return each node's gain as a neighbour of `a`, or zero where a cheap upper bound excludes it."""
        residual = self._problem.S[self._blocks.spans[a]].T + K
        gains = np.zeros(self._blocks.node_count)
        for nodes, rows in self._blocks.size_groups:
            R = residual[rows]
            # M_ii⁻¹ is a Schur complement within Ω_o, so Ω_ii bounds it from above.
            bound = np.einsum("nij,nij->n", R, get_diagonal_blocks(estimate.precision, rows) @ R)
            is_candidate = ((bound > self._edge_costs[a, nodes]) | estimate.graph[a, nodes]) & (nodes != a)
            if is_candidate.any():
                rows = rows[is_candidate]
                H_i = H[rows]
                M = get_diagonal_blocks(estimate.covariance, rows) - H_i @ H_i.swapaxes(1, 2)
                R = R[is_candidate] - M @ B[rows]
                gains[nodes[is_candidate]] = np.einsum("nij,nij->n", R, self._solve(M, R))
        return gains

    def _can_add_edge(self, estimate: Iterate, a: int, i: int) -> bool:
        """Return whether the sample count permits the edge (`a`, `i`). If not, set `is_sample_limited`."""
        is_allowed = self._problem.can_add_edge(estimate.graph, a, i)
        self.is_sample_limited |= not is_allowed
        return is_allowed


def _store_node_update(estimate: Iterate, node_span: slice, H: Array, K: Array, B: Array) -> None:
    """Write the node's new column `B` into Ω at `node_span`, and apply the low-rank update to Σ."""
    identity = np.eye(B.shape[1])
    quadratic = B.T @ K
    B[node_span] = identity + (quadratic + quadratic.T) / 2
    estimate.precision[:, node_span] = B
    estimate.precision[node_span] = B.T
    K[node_span] = -identity
    # Σ ← Σ − H Hᵀ + K Kᵀ. The transpose is in Fortran order, which BLAS overwrites without a copy.
    left, right = np.hstack([K, -H]), np.hstack([K, H])
    blas.dgemm(1.0, left.T, right.T, beta=1.0, c=estimate.covariance.T, trans_a=True, overwrite_c=True)
