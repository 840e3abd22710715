"""FMLM on a subset of the bases with the other γ fixed: a subproblem whose D and c are Schur complements."""

from math import prod

import numpy as np
from scipy.linalg import blas, lapack

from ..linalg.gram import Array, GridGeometry, Indices, NotPositiveDefiniteError
from .active_set import MIN_S, NormalizedProblem, maximize_evidence

MAX_SUBPROBLEM_STEPS = 16  # more steps are wasted while the neighbours' γ still change
NEGLIGIBLE_COUPLING = 1e-5  # an overlap times the largest γ: a hundredth of the tiles' tolerance


def solve_subproblem(problem: NormalizedProblem, gamma: Array, indices: Indices, bordered: Array) -> Array:
    """Update `gamma[indices]` in place from their Schur complement `bordered`. Return relative changes."""
    D = np.ascontiguousarray(bordered[:-1, :-1])
    subproblem = NormalizedProblem(
        lambda rows, columns: D.take(rows, 0).take(columns, 1),
        lambda rows: D.take(rows, 0),
        D.diagonal().copy(),
        bordered[-1, :-1],
        bordered[-1, -1],
        problem.bound[indices],
        problem.tie_breakers[indices],
    )
    old_gamma = gamma[indices]
    gamma[indices] = new_gamma = maximize_evidence(subproblem, old_gamma, MAX_SUBPROBLEM_STEPS).gamma
    relative_change: Array = np.abs(new_gamma - old_gamma) / (1 + np.maximum(new_gamma, old_gamma))
    return relative_change


def compute_fixed_point_residual(
    problem: NormalizedProblem, gamma: Array, indices: Indices, bordered: Array
) -> float:
    """Return the maximum change of `gamma[indices]` under equation (11), relative to γ + 1/s.

    `bordered` is the Schur complement of those bases, bordered by c.
    """
    local_gamma = gamma[indices]
    active = local_gamma.nonzero()[0]
    rows = bordered.take(active, 0)
    whitened_rows = whiten_rows(np.hstack([rows.take(active, 1), rows]), local_gamma[active]).T
    S = np.maximum(bordered.diagonal() - np.vecdot(whitened_rows, whitened_rows), MIN_S)[:-1]  # equation (13)
    Q = (bordered[-1] - whitened_rows @ whitened_rows[-1])[:-1]
    return float(
        np.abs(np.clip(Q * Q / S - 1, -local_gamma * S, (problem.bound[indices] - local_gamma) * S)).max()
    )


def compute_coupling_radius(grid: GridGeometry, gamma: Array) -> list[int]:
    """Return, per axis, the steps of `grid` beyond which two Gaussians' coupling is negligible at `gamma`."""
    max_gamma = gamma[: prod(grid.shape)].max()
    widths = 2 * np.sqrt(np.log((1 + max_gamma) / NEGLIGIBLE_COUPLING))  # their cosine is exp(−widths² / 4)
    return [min(steps) for steps in zip(grid.count_steps(widths), grid.overlap_radius, strict=True)]


def build_bordered_block(problem: NormalizedProblem, rows: Indices, columns: Indices) -> Array:
    """Return D[`rows`, `columns`], bordered as if y were one more basis after the last row and column."""
    # Requesting one extra row and column avoids copying the block.
    matrix = problem.get_block(np.append(rows, 0), np.append(columns, 0))
    matrix[:-1, -1], matrix[-1, :-1] = problem.c[rows], problem.c[columns]
    matrix[-1, -1] = problem.max_explained
    return matrix


def whiten_rows(rows: Array, gamma: Array) -> Array:
    """Return L⁻¹B for `rows` = [A B], where LLᵀ = A + Γ⁻¹ and Γ = diag(`gamma`)."""
    leading_count = len(gamma)
    if not leading_count:
        return rows
    precision = rows[:, :leading_count].copy()
    precision.ravel()[:: leading_count + 1] += 1 / gamma
    factor, failed = lapack.dpotrf(precision.T, lower=1, overwrite_a=1)
    if failed:
        raise NotPositiveDefiniteError
    whitened_columns: Array = blas.dtrsm(1.0, factor, rows[:, leading_count:].T, side=1, lower=1, trans_a=1)
    return whitened_columns.T


def compute_schur_complement(matrix: Array, gamma: Array) -> Array:
    """Return `matrix` with its leading bases, whose prior variances are `gamma`, marginalized out."""
    leading_count = len(gamma)
    whitened_rows = whiten_rows(matrix[:leading_count], gamma)
    return np.asarray(matrix[leading_count:, leading_count:] - whitened_rows.T @ whitened_rows)
