"""Moments of rows with missing values, by expectation maximisation (Dempster, Laird and Rubin, 1977).

Each worker imputes its missing values by their conditional mean given the row's other values, and adds the
conditional covariance to its products. These come from a sparse fit of the previous sums, so they are also
accurate with few rows.

Two exact sums that differ in only a few rows reveal those rows: the rows with a missing value between two
iterations, and the outliers between two screenings. So in repeated sums every row has a new random weight
near 1. A linear combination of K sums then cancels at most K − 1 rows, and exact linear dependences remain.

But each such sum is a further set of equations in the same readings, and enough of them determine every row.
So their number is limited. If the limit is low, the iterations start from the pairwise-complete covariance,
which needs only the first sum.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from .collectives import Collective, Communicator
from .columns import RowCounts
from .layout import Array
from .pairwise import compute_pairwise_moments, count_complete_pairs

MAX_EQUATIONS_PER_READING = 0.75
"""The limit on the entries of all differently weighted sums, per cell of the table. At 1 they determine the
rows. Below it, the rank of every combination of the sums also exceeds the column count.
"""
COLD_START_ITERATIONS = 5
"""The iterations that a start from the identity needs on correlated columns with a tenth of cells missing."""
MAX_EM_ITERATIONS = 12
EM_TOLERANCE = 0.01
"""The iterations stop when no column's conditional variance changes by more than this fraction."""
PERTURBATION_ROWS = 4
"""The weights' variance δ² times the row count. They add the noise of this many rows to a sum, and lose the
information of as many.
"""
MAX_PERTURBATION = 0.5
"""The limit on δ, which keeps the weights positive with very few rows."""


@dataclass(frozen=True)
class ImputedMoments:
    """The global mean and covariance of rows that may have missing values."""

    rows: Array
    """This worker's rows, with the missing values imputed."""
    row_covariance: Array
    """The global covariance that is consistent with `rows`. It is `covariance` unless `is_pairwise`."""
    mean: Array
    covariance: Array
    is_pairwise: bool
    """Whether `covariance` is pairwise-complete, with zeros for the missing values of `rows`."""
    first_sum: list[Array]
    iteration_count: int
    weight_variance: float
    """δ², the fraction by which the row weights raise the sampling variance of the moments."""


def compute_max_sum_count(row_count: int, column_count: int) -> int:
    """Return how many differently weighted sums leave a table of this shape underdetermined.

    A sum has d(d + 3)/2 entries, for T·d unknowns. One sum is always allowed: it is invariant under rotations
    that mix the rows.
    """
    return max(1, int(MAX_EQUATIONS_PER_READING * 2 * row_count / (column_count + 3)))


def estimate_covariance(
    communicator: Communicator,
    rows: Array,
    counts: RowCounts,
    fit_precision: Callable[[Array, int], Array],
    max_sum_count: int,
    pass_index: int,
    stream_index: int = 0,
) -> Collective[ImputedMoments]:
    """Return the global moments, given this worker's standardized `rows` and the global `counts`.

    `fit_precision` maps a covariance and its row count to a precision. It is used only if values are missing.
    `max_sum_count` limits the iterations. `pass_index` is the number of screenings that have removed rows
    since the first such sum. Calls with the same `pass_index` must differ in `stream_index`, so that their
    weights are independent. Only sums without imputed values share their weights: they agree exactly in any
    columns that the calls have in common.
    """
    d, has_missing = rows.shape[1], bool(counts.missing.any())
    mean = np.zeros(d)
    precision = np.eye(d) if has_missing and max_sum_count >= COLD_START_ITERATIONS else None
    max_delta = min((PERTURBATION_ROWS / counts.rows) ** 0.5, MAX_PERTURBATION)
    # New weights change each log variance of Gaussian rows with a standard deviation of 2δ / √T.
    tolerance = EM_TOLERANCE + 3 * 2 * max_delta / counts.rows**0.5
    rank = communicator.members.index(communicator.me)
    first_sum, previous_change = None, np.zeros(d)
    last_iteration = min(max_sum_count, MAX_EM_ITERATIONS) if has_missing else 1
    for iteration in range(1, last_iteration + 1):
        is_imputed = precision is not None
        delta = max_delta * (is_imputed or pass_index > 0)
        # The weights need not be secret, since the rows that they multiply are.
        rng = np.random.default_rng([rank, pass_index, stream_index * is_imputed, iteration])
        weights = 1 + 3**0.5 * delta * rng.uniform(-1, 1, len(rows))
        imputed_rows, imputation_covariance = yield from communicator.run_local_task(
            partial(_impute_missing, rows, weights, mean, precision)
        )
        local_sums = yield from communicator.run_local_task(
            partial(_compute_local_sums, imputed_rows, weights, imputation_covariance)
        )
        parts = yield from communicator.sum(local_sums)
        first_sum = first_sum or parts
        mean, covariance = yield from communicator.run_shared_task(partial(_unpack_moments, parts))
        row_covariance, is_pairwise = covariance, has_missing and not is_imputed
        if is_pairwise:
            pair_counts = yield from count_complete_pairs(communicator, rows, counts)
            mean, covariance = yield from communicator.run_shared_task(
                partial(compute_pairwise_moments, mean, covariance, pair_counts, counts.rows)
            )
        if iteration == last_iteration:
            break
        previous_precision = precision
        precision = yield from communicator.run_shared_task(partial(fit_precision, covariance, counts.rows))
        if iteration == 1:
            continue
        assert previous_precision is not None
        log_precision_change = np.log(precision.diagonal() / previous_precision.diagonal())
        # Heavy tails amplify the weights' noise. Unlike the iterations' progress, it reverses direction.
        is_progressing = (
            np.abs(log_precision_change).max() > tolerance and log_precision_change @ previous_change >= 0
        )
        if not (yield from communicator.allreduce_any(is_progressing)):
            break
        previous_change = log_precision_change
    assert first_sum
    return ImputedMoments(
        imputed_rows, row_covariance, mean, covariance, is_pairwise, first_sum, iteration, delta**2
    )


def _impute_missing(
    rows: Array, weights: Array, mean: Array, precision: Array | None
) -> tuple[Array, Array | float]:
    """Return `rows` with x_m = μ_m − Ω_mm⁻¹ Ω_mo (x_o − μ_o), and the covariances Ω_mm⁻¹ summed by `weights`.

    m indexes a row's missing values, and o its observed ones. μ is `mean`, and Ω is `precision`. If that is
    None, x_m = μ_m with no covariance.
    """
    missing_mask = np.isnan(rows)
    if not missing_mask.any():
        return rows, 0.0
    imputed_rows = np.where(missing_mask, mean, rows)
    if precision is None:
        return imputed_rows, 0.0
    imputation_covariance = np.zeros(precision.shape)
    gradients = (imputed_rows - mean) @ precision
    missing_counts = missing_mask.sum(axis=1)
    for missing_count in np.unique(missing_counts[missing_counts > 0]):
        row_indices = np.flatnonzero(missing_counts == missing_count)
        batch_count = min(len(row_indices), 1 + len(row_indices) * missing_count**2 // 1_000_000)
        for batch in np.array_split(row_indices, batch_count):
            cells = batch[:, None], np.nonzero(missing_mask[batch])[1].reshape(-1, missing_count)
            block = cells[1][:, :, None], cells[1][:, None, :]
            variances = np.linalg.inv(precision[block])
            imputed_rows[cells] -= np.einsum("nij,nj->ni", variances, gradients[cells])
            np.add.at(imputation_covariance, block, weights[batch, None, None] * variances)
    return imputed_rows, imputation_covariance


def _compute_local_sums(rows: Array, weights: Array, imputation_covariance: Array | float) -> list[Array]:
    """Return the weighted count and column sums of `rows`, and the lower triangle of their products."""
    scaled_rows = rows * np.sqrt(weights)[:, None]
    return [
        np.append(weights.sum(), weights @ rows),
        (scaled_rows.T @ scaled_rows + imputation_covariance)[np.tri(rows.shape[1], dtype=bool)],
    ]


def _unpack_moments(parts: list[Array]) -> tuple[Array, Array]:
    """Return the mean and covariance from `parts`, the global sum of `_compute_local_sums`."""
    sums, products = parts
    total_weight = sums[0]
    lower_mask = np.tri(len(sums) - 1, dtype=bool)
    mean, second_moments = sums[1:] / total_weight, np.empty(lower_mask.shape)
    second_moments[lower_mask] = second_moments.T[lower_mask] = products / total_weight
    return mean, second_moments - np.outer(mean, mean)
