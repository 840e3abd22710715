"""The χ² rule: a penalty for each pair of nodes that turns edge selection into a significance test."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.special import chdtri

from .layout import Array, BlockLayout, get_diagonal_blocks
from .problem import WhitenedProblem


class Inflation(NamedTuple):
    """The sums Σ w, Σ w² and Σ w³ that describe the null distribution of each node pair's gain.

    T times the gain of a false edge is Σ w χ²₁, over k_i·k_j weights w that are 1 for independent Gaussian
    rows.
    """

    first: Array
    second: Array
    third: Array

    @classmethod
    def for_independent_rows(cls, blocks: BlockLayout) -> Inflation:
        """Return the sums for the nodes of `blocks` if every weight is 1."""
        return cls(*[np.outer(blocks.sizes, blocks.sizes).astype(np.float64)] * 3)

    def scale_weights(self, factor: Array | float) -> Inflation:
        """Return the sums with every weight multiplied by `factor`."""
        return Inflation(self.first * factor, self.second * factor**2, self.third * factor**3)

    def get_mean_weight(self, blocks: BlockLayout) -> float:
        """Return the mean weight, at least 1: the row count equivalent to one independent Gaussian row."""
        return max(1.0, float(self.first.sum()) / blocks.column_count**2)


def compute_lag_one_inflation(problem: WhitenedProblem, lag_covariance: ArrayLike) -> Inflation:
    """Return the variance inflation of S between independent nodes, from the lag-one `lag_covariance`.

    For AR(1) series with coefficients φ and ψ this is (1 + φψ) / (1 − φψ), by Bartlett's formula. A node's
    coefficients are the eigenvalues of its whitened lag-one block, so an autocorrelated combination of its
    columns is detected even if no single column is autocorrelated.
    """
    lagged_covariance = problem.whiten_covariance(
        problem.validate_square_matrix("lag_covariance", lag_covariance)
    )
    coefficients = np.empty(problem.blocks.column_count)
    for _, rows in problem.blocks.size_groups:
        coefficients[rows] = np.linalg.eigvalsh(get_diagonal_blocks(lagged_covariance, rows))
    limit = 1 - 1 / problem.sample_count  # The effective sample size stays near 1 or above.
    coefficients = np.clip(coefficients, -limit, limit)
    products = np.outer(coefficients, coefficients)
    weights = (1 + products) / (1 - products)
    return Inflation(*(problem.blocks.sum_blocks(weights**power) for power in (1, 2, 3)))


def compute_chi_squared_penalty(
    blocks: BlockLayout, row_count: float, significance_level: float, inflation: Inflation | None
) -> Array:
    """Return λ_ij such that the probability of any false edge is at most about `significance_level`.

    `row_count` times the gain of a false edge is χ² with k_i·k_j degrees of freedom, and the edge costs
    2λ_ij. `significance_level` is divided equally among the pairs (Bonferroni). With `inflation`, the
    quantile is that of the χ² with the same first three cumulants (Pearson).
    """
    pair_level = significance_level / max(1, blocks.node_count * (blocks.node_count - 1) // 2)
    sizes, size_indices = np.unique(blocks.sizes, return_inverse=True)
    critical_values: Array = chdtri(np.outer(sizes, sizes), pair_level)[np.ix_(size_indices, size_indices)]
    if inflation is not None:
        first, second, third = inflation
        dof = second**3 / third**2
        # The quantile function is expensive, so interpolate it.
        grid = np.geomspace(0.99 * dof.min(), 1.01 * dof.max(), 200)
        quantile = np.interp(dof, grid, chdtri(grid, pair_level))
        critical_values = np.maximum(critical_values, first + (quantile - dof) * third / second)
    return critical_values / (2 * row_count)
