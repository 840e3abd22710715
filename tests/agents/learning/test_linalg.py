"""The dense Cholesky factor and the optimized Gram matrices, against direct NumPy formulas."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmsbl.agents.learning.fmlm.solve import fmlm
from swarmsbl.agents.learning.linalg import design_gram
from swarmsbl.agents.learning.linalg.cholesky import DenseCholesky
from swarmsbl.agents.learning.linalg.design_gram import LazyGram
from swarmsbl.agents.learning.linalg.gram import DenseGram, NotPositiveDefiniteError
from swarmsbl.agents.learning.statistics import Statistics

pytestmark = pytest.mark.filterwarnings("error")


def make_local_design(rng, reading_count, basis_count):
    """Return a design of Gaussians along a line, whose columns have very different scales."""
    distances = rng.uniform(0, basis_count, (reading_count, 1)) - np.arange(basis_count)
    return np.exp(-np.minimum(distances**2 / 2, 200)) * 10.0 ** rng.integers(-20, 20, basis_count)


@given(st.integers(0, 2**32), st.integers(1, 150), st.integers(0, 40), st.booleans())
def test_cholesky_solves_and_inverts_for_any_bandwidth(seed, size, bandwidth, with_constant):
    rng = np.random.default_rng(seed)
    root = np.tril(np.triu(rng.normal(size=(size, size)), -bandwidth))
    root[-1] += with_constant
    A, b = root @ root.T + np.eye(size), rng.normal(size=size)
    factor = DenseCholesky(A.copy())
    solution, quadratic_form = factor.solve(b)
    assert np.allclose(A @ solution, b)
    assert quadratic_form == pytest.approx(b @ solution)
    assert factor.log_determinant == pytest.approx(np.linalg.slogdet(A)[1])
    assert np.allclose(factor.solve_lower(np.eye(size)), np.linalg.inv(np.linalg.cholesky(A)))
    inverse = factor.compute_inverse()
    assert np.allclose(inverse, np.linalg.inv(A))
    assert np.array_equal(inverse, inverse.T)


def test_empty_matrix_gives_empty_solution():
    solution, quadratic_form = DenseCholesky(np.empty((0, 0))).solve(np.empty(0))
    assert (solution.shape, quadratic_form) == ((0,), 0)


def test_indefinite_matrix_raises():
    with pytest.raises(NotPositiveDefiniteError):
        DenseCholesky(np.array([[1.0, 2.0], [2.0, 1.0]]))


@pytest.mark.parametrize("variant", ["unchanged", "constant column", "zero row", "shuffled"])
def test_skipping_negligible_entries_keeps_gram_exact(variant, monkeypatch):
    monkeypatch.setattr(design_gram, "MIN_BASIS_COUNT", 0)
    rng = np.random.default_rng(0)
    Phi = make_local_design(rng, 1300, 203)
    if variant == "constant column":
        Phi[:, -1] = 1
    if variant == "zero row":
        Phi[7] = 0
    if variant == "shuffled":
        Phi = rng.permutation(Phi, axis=1)
    D, norms = Statistics.from_data(Phi, Phi[:, 0]).gram.to_dense(), np.linalg.norm(Phi, axis=0)
    assert np.abs((D - Phi.T @ Phi) / np.outer(norms, norms)).max() < 1e-14


def test_lazy_gram_matches_dense_gram():
    rng = np.random.default_rng(0)
    Phi = rng.normal(size=(60, 1000))
    y = Phi[:, :4].sum(axis=1) + 0.1 * rng.normal(size=60)
    dense_stats, input_Phi = Statistics(DenseGram(Phi.T @ Phi), y @ Phi, y @ y, 60.0), Phi.copy()
    stats = Statistics.from_data(input_Phi, y)
    input_Phi[:] = 0  # the caller may reuse its array
    assert np.allclose(fmlm(stats, 0.1).weights, fmlm(dense_stats, 0.1).weights, atol=1e-6)
    assert isinstance(stats.gram, LazyGram)
    assert "_dense_gram" not in vars(stats.gram)
    assert np.allclose(stats.gram.multiply(Phi[:2]), dense_stats.gram.multiply(Phi[:2]))
    assert np.allclose(stats.gram.get_block([3, 5], [7]), dense_stats.gram.get_block([3, 5], [7]))
    for total in (
        stats + dense_stats,
        dense_stats + stats,
        stats.unpack([2 * part for part in stats.pack()]),
    ):
        assert np.allclose(total.gram.to_dense(), 2 * Phi.T @ Phi)
