"""The low-rank factorization D = RᵀR, for a grid much finer than its readings or its width can resolve.

Thousands of bases may then be active. But the covariance of the pseudo-readings, I + RΓRᵀ/σ², is a small
matrix, and yields the same results as the large one of equation (4).
"""

from math import prod
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from .gram import Array, Gram, Indices, NotPositiveDefiniteError

MIN_BASIS_COUNT = 600
"""A smaller D is faster to use unfactorized."""
MIN_BASES_PER_RANK = 3
"""A D of higher rank is faster to use unfactorized."""
MAX_RANK = 2000
"""Above this rank, the tiled and multifrontal solvers apply."""
MAX_FACTOR_VALUE_COUNT = 10**8
"""The maximum size of R, which then takes 800 MB."""
RANK_TOLERANCE = 1e-14
"""A residual below this fraction of the largest entry of D is rounding error."""
PIVOT_BATCH_SIZE = 128
"""The candidate pivots per step, so that BLAS calls dominate the run time."""
MIN_PIVOT_RATIO = 0.01
"""A pivot below this fraction of the largest candidate would amplify the errors in D."""


class ConditionedFactor(NamedTuple):
    """The Schur complements D = RᵀR and c = Rᵀz + `c_remainder` after marginalizing out the active bases."""

    R: Array
    z: Array
    c_remainder: Array
    explained_sum_of_squares: float  # the part of yᵀy that the active bases explain
    log_determinant: float  # of I + RΓRᵀ/σ²


class LowRankFactor(NamedTuple):
    """A few pseudo-readings `z` with the design matrix `R`: D = RᵀR, and c = Rᵀz + `c_remainder`."""

    R: Array
    z: Array
    c_remainder: Array
    """Of the order of √`max_error`, which is large enough to affect the weights."""
    max_error: float
    """The maximum absolute difference between an entry of RᵀR and that of D."""

    def condition_on(self, ratios: Array, indices: Indices | slice = slice(None)) -> ConditionedFactor:
        """Return equation (13) for the bases `indices` at γ/σ² = `ratios`, by Woodbury's identity."""
        active = ratios.nonzero()[0]
        sqrt_ratios, scaled_R = np.sqrt(ratios[active]), self.R.take(active, 1)
        scaled_R *= sqrt_ratios
        scaled_remainder = sqrt_ratios * self.c_remainder[active]
        covariance = scaled_R @ scaled_R.T
        covariance.ravel()[:: len(self.z) + 1] += 1
        factor, failed = lapack.dpotrf(covariance.T, lower=1, overwrite_a=1)
        if failed:
            raise NotPositiveDefiniteError
        R = blas.dtrsm(1.0, factor, self.R[:, indices].T, side=1, lower=1, trans_a=1).T
        z = lapack.dtrtrs(factor, self.z - scaled_R @ scaled_remainder, lower=1)[0]
        explained_sum_of_squares = float(self.z @ self.z - z @ z + scaled_remainder @ scaled_remainder)
        log_determinant = 2 * float(np.log(factor.diagonal()).sum())
        return ConditionedFactor(R, z, self.c_remainder[indices], explained_sum_of_squares, log_determinant)


def compute_low_rank_factor(gram: Gram, c: Array, reading_count: float) -> LowRankFactor | None:
    """Return the low-rank factor of `gram` and `c`, or None if the rank is too high to save time.

    It uses blocked, pivoted Cholesky factorization, which reads only a few rows of D.
    """
    if gram.grid is None or gram.size < MIN_BASIS_COUNT:
        return None
    # To rounding error, Gaussians along an axis span 1.6 functions per width, and a few more at the ends.
    axes = zip(gram.grid.shape, gram.grid.spacing, strict=True)
    estimated_rank = min(reading_count, prod(min(n, 1.6 * n * step + 4) for n, step in axes))
    max_rank = min(gram.size // MIN_BASES_PER_RANK, MAX_RANK, MAX_FACTOR_VALUE_COUNT // gram.size)
    if estimated_rank > max_rank:
        return None
    R, z = np.empty((0, gram.size)), np.empty(0)
    residual_diagonal = gram.diagonal()
    rounding_error = RANK_TOLERANCE * float(residual_diagonal.max())
    # A negative residual measures the error of the statistics, so a positive one of that order is noise.
    while (max_pivot := float(residual_diagonal.max())) > (
        error := max(rounding_error, -10 * float(residual_diagonal.min()))
    ):
        min_pivot = max(error, MIN_PIVOT_RATIO * max_pivot)
        cumulative = np.cumsum(np.where(residual_diagonal > min_pivot, residual_diagonal, 0))
        # Systematic sampling, with probability proportional to the residual diagonal.
        quantiles = (np.arange(PIVOT_BATCH_SIZE) + 0.5) / PIVOT_BATCH_SIZE
        candidates = np.unique(cumulative.searchsorted(quantiles * cumulative[-1]))
        candidate_factor = R[:, candidates].T
        residual_block = gram.get_block(candidates) - candidate_factor @ candidate_factor.T
        factor, order, rank, _ = lapack.dpstrf(residual_block, tol=min_pivot / 2, lower=1)
        if not rank or len(R) + rank > 2 * max_rank:
            return None
        pivots, factor = order[:rank] - 1, factor[:rank, :rank]
        rows = gram.columns(candidates[pivots]) - (candidate_factor[pivots] @ R).T
        rows = blas.dtrsm(1.0, factor, rows, side=1, lower=1, trans_a=1, overwrite_b=1).T
        z = np.append(
            z, lapack.dtrtrs(factor, c[candidates[pivots]] - candidate_factor[pivots] @ z, lower=1)[0]
        )
        R = np.vstack([R, rows])
        residual_diagonal -= np.einsum("ij,ij->j", rows, rows)
    return LowRankFactor(R, z, c - z @ R, error) if len(R) else None
