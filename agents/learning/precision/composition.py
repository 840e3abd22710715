"""Detection of compositional columns: shares of a constant total, such as percentages.

Given the other shares, any two are perfectly anticorrelated, so every pair would get an edge even if the
amounts are independent. Only the pooled mean and covariance are used, so the test reveals no row.
"""

from collections.abc import Sequence

import numpy as np

from .layout import Array

_MIN_SHARE_COUNT = 3  # two opposed columns may be two sensors of one quantity, which is a true edge
# Of the total's variance over the sum of the shares' variances, which is 1 for independent columns. Rounding
# percentages with a standard deviation of 2 to integers gives (1/12) / 2² = 0.02.
_MAX_VARIANCE_RATIO = 0.03
_MIN_Z_SCORE = 2.5  # of a partial correlation: a column in tiny units has large coefficients by chance
_RIDGE = 1e-6  # unrounded shares have a singular covariance


def reject_compositional_columns(
    mean: Array, covariance: Array, row_count: int, sizes: Sequence[int], column_names: Sequence[str]
) -> None:
    """Raise `ValueError` if columns with a positive `mean`, of several nodes, have a constant sum."""
    variances = covariance.diagonal()
    if not (np.isfinite(covariance).all() and (variances > 0).all()):
        return  # the fit names that cause
    scale = np.outer(np.sqrt(variances), np.sqrt(variances))
    precision = np.linalg.inv(covariance / scale + _RIDGE * np.eye(len(mean)))
    if row_count > 2 * len(mean):
        # Regressed on all columns, a share has the coefficient -1 on the other shares and 0 on the rest.
        diagonal = precision.diagonal()
        is_significant = precision > _MIN_Z_SCORE * np.sqrt(np.abs(np.outer(diagonal, diagonal)) / row_count)
        candidates = is_significant & (precision / scale > (diagonal / variances)[:, None] / 2)
    else:  # too few rows to select a subset
        candidates = np.ones((1, len(mean)), bool)
    nodes = np.repeat(np.arange(len(sizes)), sizes)
    for mask in candidates[candidates.sum(axis=1) >= _MIN_SHARE_COUNT]:
        total_variance = covariance[np.ix_(mask, mask)].sum()
        is_constant = total_variance < _MAX_VARIANCE_RATIO * variances[mask].sum()
        if is_constant and (mean[mask] > 0).all() and np.ptp(nodes[mask]):
            names = [column_names[column] for column in np.flatnonzero(mask).tolist()]
            raise ValueError(
                f"columns {', '.join(names[:8])}{', …' * (len(names) > 8)} sum to about "
                f"{mean[mask].sum():.3g} in every row. They are compositional: shares of a total depend on "
                "each other even if the amounts are independent, so their edges would be no finding. "
                "Give the amounts, or leave these columns out."
            )
