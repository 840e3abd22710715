"""Tests of what the global sums of products determine about single rows, in tables with missing values."""

from itertools import combinations

import numpy as np
import pytest
from scipy.linalg import null_space

from swarmsbl.agents.learning.moments import estimate_moments
from swarmsbl.agents.learning.precision import missing_data
from swarmsbl.agents.learning.precision.collectives import run_locally


@pytest.fixture
def record_sums(monkeypatch):
    """Return a function that estimates the moments of `rows`, and lists each sum's (rows, weights, total)."""
    records, compute_local_sums = [], missing_data._compute_local_sums

    def record_local_sums(rows, weights, imputation_covariance):
        parts = compute_local_sums(rows, weights, imputation_covariance)
        total, lower_mask = np.empty((rows.shape[1],) * 2), np.tri(rows.shape[1], dtype=bool)
        total[lower_mask] = total.T[lower_mask] = parts[1]
        records.append((rows, weights, total))
        return parts

    monkeypatch.setattr(missing_data, "_compute_local_sums", record_local_sums)

    def run(rows):
        run_locally(
            lambda communicator, local_rows: estimate_moments(communicator, local_rows, [1] * rows.shape[1]),
            [rows],
        )
        return records

    return run


def sample_incomplete_rows(row_count, column_count, missing_count, is_skewed=False):
    """Return correlated rows with `missing_count` missing values. `is_skewed` applies to the last column."""
    rng = np.random.default_rng(row_count)
    rows = rng.standard_normal((row_count, column_count)).cumsum(axis=1)
    if is_skewed:
        rows[:, -1] = np.exp(2 * rows[:, -1] / column_count**0.5)
    rows.flat[rng.choice(rows.size, missing_count, replace=False)] = np.nan
    return rows


@pytest.mark.parametrize("row_count", [24, 36, 70, 200])
@pytest.mark.parametrize("missing_count", [1, 100])
def test_differences_of_totals_have_full_rank(record_sums, row_count, missing_count):
    """The ranges of differences of low rank can be intersected, until one row remains."""
    totals = [total for _, _, total in record_sums(sample_incomplete_rows(row_count, 45, missing_count))]

    assert (len(totals) > 1) == (row_count >= 70)
    for first, second in combinations(totals, 2):
        assert np.linalg.matrix_rank(first - second, rtol=1e-10) == 45


@pytest.mark.parametrize("is_skewed", [False, True])
@pytest.mark.parametrize("row_count", [6, 10, 16, 24, 32, 48, 80])
def test_totals_determine_no_complete_row(record_sums, row_count, is_skewed):
    """Every complete row can change with no first-order change in any total, even if the weights are known.

    The other readings compensate. The imputed values and the last column count as known.
    """
    rows = sample_incomplete_rows(row_count, 10, row_count // 3, is_skewed)
    jacobians = []
    for imputed_rows, weights, _ in record_sums(rows):
        # For rows extended by a 1, ∂(Σ_i w_i x_ij x_ik) / ∂x_il = w_i (δ_jl x_ik + δ_kl x_ij).
        extended_rows = np.column_stack([imputed_rows, np.ones(len(imputed_rows))])
        derivatives = np.einsum("i,ik,jl->jkil", weights, extended_rows, np.eye(11, 10))
        jacobians.append((derivatives + derivatives.swapaxes(0, 1))[np.tril_indices(11)])
    is_unknown = ~np.isnan(rows) & (np.arange(10) < 9)
    variability = np.zeros(rows.shape)
    variability[is_unknown] = np.linalg.norm(null_space(np.vstack(jacobians)[:, is_unknown]), axis=1)

    assert (variability[~np.isnan(rows).any(axis=1)].max(axis=1) > 0.1).all()
