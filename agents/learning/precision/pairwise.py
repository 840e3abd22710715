"""The pairwise-complete covariance, which needs only one sum of products although values are missing.

Each pair of columns uses the rows that have both. It is less accurate than expectation maximisation if the
columns are strongly correlated. Each pair's own means and variances would correct that, but are not summed:
if a column has one missing value, they differ from the other columns' totals by exactly that row.
"""

import numpy as np

from .collectives import Collective, Communicator, Integers
from .columns import RowCounts
from .layout import Array


def count_complete_pairs(communicator: Communicator, rows: Array, counts: RowCounts) -> Collective[Integers]:
    """Return the global number of rows that have both of two columns, given this worker's `rows`."""
    missing_counts = counts.missing
    both_missing_counts = np.diag(missing_counts)
    incomplete_columns = np.flatnonzero(missing_counts)
    if len(incomplete_columns) > 1:
        first, second = incomplete_columns[np.array(np.tril_indices(len(incomplete_columns), -1))]
        missing_mask = np.isnan(rows).astype(np.float64)
        local_counts = yield from communicator.run_local_task(
            lambda: (missing_mask.T @ missing_mask)[first, second].astype(np.int64)
        )
        upper_bounds = np.minimum(missing_counts[first], missing_counts[second])
        totals = yield from communicator.sum_integers(local_counts[:, None], 0, upper_bounds[:, None])
        both_missing_counts[first, second] = both_missing_counts[second, first] = totals[:, 0]
    return np.asarray(counts.rows - missing_counts - missing_counts[:, None] + both_missing_counts)


def compute_pairwise_moments(
    zero_filled_mean: Array, zero_filled_covariance: Array, pair_counts: Integers, row_count: int
) -> tuple[Array, Array]:
    """Return the mean and a positive semidefinite covariance of nearly centred rows.

    The arguments are the moments of `row_count` rows with zeros for their missing values, and the result of
    `count_complete_pairs`. Columns that share no row get a covariance of zero.
    """
    factors = row_count / np.maximum(pair_counts, 1)
    mean = zero_filled_mean * factors.diagonal()
    second_moments = (zero_filled_covariance + np.outer(zero_filled_mean, zero_filled_mean)) * factors
    covariance = np.where(pair_counts > 0, second_moments - np.outer(mean, mean), 0.0)
    return mean, _reflect_negative_eigenvalues(covariance)


def _reflect_negative_eigenvalues(covariance: Array) -> Array:
    """Return `covariance` with the same variances, and the absolute eigenvalues of its correlation matrix.

    Clipping them at zero would make columns appear linearly dependent.
    """
    stds = np.sqrt(np.maximum(covariance.diagonal(), 0))
    divisors = np.where(stds > 0, stds, 1.0)
    correlation = covariance / np.outer(divisors, divisors)
    np.fill_diagonal(correlation, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    factor = eigenvectors * np.sqrt(np.abs(eigenvalues))
    factor *= (stds / np.linalg.norm(factor, axis=1))[:, None]
    return np.asarray(factor @ factor.T)
