"""The predictions of a map on one configured grid."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swarmsbl.agents.learning.basis import GridBasis
from swarmsbl.agents.learning.fmlm.solve import fmlm
from swarmsbl.agents.learning.maps.bound import build_variance_bounds, compute_squared_basis_sum
from swarmsbl.agents.learning.maps.grid import GridModel, GridPredictor

NOISE_STD = 0.1


def fit_grid(shape, constant=True, compact=True, seed=0):
    """Return a predictor, its posterior, and its points and values, all in the grid's lower half in x."""
    rng = np.random.default_rng(seed)
    basis = GridBasis((0,) * len(shape), shape, shape, (1.1,) * len(shape), constant)
    points = rng.random((150, len(shape))) * shape
    points[:, 0] /= 2
    values = np.sin(points.sum(axis=1)) + 5 * constant + NOISE_STD * rng.standard_normal(150)
    stats = basis.statistics(points, values, compact)
    posterior = fmlm(stats, NOISE_STD, max_variance=build_variance_bounds(0.5, basis.size, constant))
    return GridPredictor(GridModel(basis, NOISE_STD, 0.5), stats), posterior, points, values


@settings(max_examples=12)
@given(
    st.sampled_from([(30,), (6, 5), (30, 8), (7, 28), (4, 3, 3)]),
    st.booleans(),
    st.booleans(),
    st.integers(0, 9),
)
def test_mean_and_variance_match_dense_formulas(shape, constant, compact, seed):
    predictor, posterior, points, values = fit_grid(shape, constant, compact, seed)
    basis, query_points = predictor.basis, np.random.default_rng(seed).random((40, len(shape))) * shape
    mean, std = predictor.predict(posterior, query_points)

    signal_variance = np.mean((values - constant * values.mean()) ** 2) - NOISE_STD**2
    gamma = np.maximum(posterior.gamma, signal_variance / compute_squared_basis_sum(basis))
    if constant:
        gamma[-1] = np.inf
    Phi, query_design = basis.design(points), basis.design(query_points)
    covariance = np.linalg.inv(Phi.T @ Phi / NOISE_STD**2 + np.diag(1 / gamma))
    np.testing.assert_allclose(mean, query_design @ posterior.weights, atol=1e-9)
    np.testing.assert_allclose(
        std**2, NOISE_STD**2 + np.einsum("ij,jk,ik->i", query_design, covariance, query_design), rtol=1e-6
    )


def test_prediction_reverts_to_reading_mean_and_std_far_from_readings():
    predictor, posterior, points, values = fit_grid((30, 8))
    mean, std = predictor.predict(posterior, [[24, 4], [30, 4], [32, 4], [1e3, 4], [-1e90, 1e90]])
    np.testing.assert_allclose(mean, values.mean(), atol=0.3 * values.std())
    np.testing.assert_allclose(mean[-2:], values.mean())
    np.testing.assert_allclose(std, values.std(), rtol=0.2)
    assert predictor.predict(posterior, points)[1].max() < 2 * NOISE_STD


@pytest.mark.parametrize(("points", "message"), [([[1, 2, 3]], "2 columns"), ([[np.nan, 0]], "NaN")])
def test_invalid_points_are_rejected(points, message):
    predictor, posterior, *_ = fit_grid((6, 5))
    with pytest.raises(ValueError, match=message):
        predictor.predict(posterior, points)
