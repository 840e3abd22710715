"""Fine grids, whose D has a low rank, against direct formulas in Φ and y."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swarmsbl.agents.learning import posterior
from swarmsbl.agents.learning.basis import GridBasis
from swarmsbl.agents.learning.fmlm import solve
from swarmsbl.agents.learning.fmlm.solve import fmlm
from swarmsbl.agents.learning.linalg import low_rank
from swarmsbl.agents.learning.maps.bound import build_variance_bounds
from swarmsbl.agents.learning.maps.grid import GridModel
from swarmsbl.agents.learning.ridge import fit_ridge

pytestmark = pytest.mark.filterwarnings("error")
NOISE_STD = 0.1


def make_survey(seed=0, shape=(28, 28), span=10, reading_count=60, constant=True, noise_std=NOISE_STD):
    """Return a fine grid basis, random points, and noisy readings of a smooth field there."""
    rng, ones = np.random.default_rng(seed), np.ones(len(shape))
    basis = GridBasis(0 * ones, span * ones, shape, ones, constant)
    points = rng.uniform(0, span, (reading_count, len(shape)))
    field = np.sin(points @ rng.normal(size=(len(shape), 4)) * 0.5).sum(axis=1) + 3 * constant
    return basis, points, field + noise_std * rng.normal(size=reading_count)


def fit_bounded(basis, stats):
    """Return the posterior of `stats` under the ridge model's bound on γ, and that bound."""
    bound = build_variance_bounds(
        fit_ridge(stats, NOISE_STD, basis.constant).gamma, basis.size, basis.constant
    )
    return fmlm(stats, NOISE_STD, max_variance=bound), bound


@pytest.mark.parametrize(("reading_count", "rank"), [(1, 1), (60, 60), (2000, None)])
def test_factor_reproduces_d_and_c_with_low_rank(reading_count, rank):
    basis, points, y = make_survey(span=6, reading_count=reading_count)
    factor, Phi = basis.statistics(points, y).low_rank_factor, basis.design(points)
    assert len(factor.z) <= (rank or 200)
    assert np.abs(factor.R.T @ factor.R - Phi.T @ Phi).max() <= factor.max_error < 1e-13 * reading_count
    assert np.allclose(factor.z @ factor.R + factor.c_remainder, y @ Phi, rtol=1e-12)


def test_errors_in_sums_do_not_increase_rank():
    basis, points, y = make_survey()
    stats, rng = basis.statistics(points, y), np.random.default_rng(0)
    perturbed = stats.unpack([part + 1e-8 * rng.normal(size=len(part)) for part in stats.pack()])
    assert len(perturbed.low_rank_factor.z) <= 60
    expected, actual = (fit_bounded(basis, statistics)[0].weights for statistics in (stats, perturbed))
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


def test_high_rank_grid_is_not_factorized():
    basis, points, y = make_survey(span=27, reading_count=1000)
    assert basis.statistics(points, y).low_rank_factor is None


@settings(max_examples=8)
@given(
    st.integers(0, 2**32),
    st.sampled_from([(700,), (28, 28), (60, 60), (9, 9, 9)]),
    st.sampled_from([2, 20, 150]),
    st.booleans(),
)
def test_result_is_fixed_point_with_direct_posterior(seed, shape, reading_count, constant):
    basis, points, y = make_survey(seed, shape, reading_count=reading_count, constant=constant)
    result, bound = fit_bounded(basis, basis.statistics(points, y))
    Phi, gamma = basis.design(points), result.gamma
    Sigma = NOISE_STD**2 * np.eye(reading_count) + (Phi * gamma) @ Phi.T
    whitened = np.linalg.solve(Sigma, Phi)
    S, Q = (Phi * whitened).sum(axis=0), y @ whitened
    s, q = S / (1 - gamma * S), Q / (1 - gamma * S)
    optimum = np.clip((q * q - s) / s**2, 0, bound)  # equation (11)
    assert result.converged
    assert np.max(np.abs(optimum - gamma) / (gamma + 1 / s)) < 1e-3
    assert np.allclose(result.weights, gamma * Q, atol=1e-6)
    assert np.allclose(result.variances, (gamma - gamma**2 * S)[result.support], rtol=1e-4)
    evidence = -0.5 * (np.linalg.slogdet(2 * np.pi * Sigma)[1] + y @ np.linalg.solve(Sigma, y))
    assert result.log_evidence == pytest.approx(evidence, abs=1e-4)


def test_large_support_needs_few_iterations_and_no_covariance(monkeypatch):
    basis, points, y = make_survey(shape=(70, 70))
    with_covariance, _ = fit_bounded(basis, basis.statistics(points, y))
    monkeypatch.setattr(posterior, "MAX_COVARIANCE_SIZE", 1000)
    result, bound = fit_bounded(basis, basis.statistics(points, y))
    assert len(result.support) > 1000
    assert not result.covariance.size
    without_initializer = fmlm(
        basis.statistics(points, y), NOISE_STD, max_variance=bound, start=np.isinf(bound)
    )
    assert result.iterations < without_initializer.iterations / 2
    direct = posterior.posterior_at(basis.statistics(points, y), result.gamma, NOISE_STD)
    assert np.allclose(with_covariance.covariance, direct.covariance, atol=1e-9)
    assert np.allclose(result.variances, direct.variances)
    assert np.allclose(basis.predict(result, points + 0.3), basis.predict(direct, points + 0.3))


def test_working_set_matches_evidence_of_full_search(monkeypatch):
    def compute_mean_evidence():
        surveys = map(make_survey, range(6))
        return np.mean(
            [fit_bounded(basis, basis.statistics(*data))[0].log_evidence for basis, *data in surveys]
        )

    working_set_evidence = compute_mean_evidence()
    monkeypatch.setattr(low_rank, "MIN_BASIS_COUNT", 10**9)
    assert working_set_evidence > compute_mean_evidence() - 0.5  # they may reach different local maxima


def test_predictions_match_full_rank_predictions(monkeypatch):
    basis, points, y = make_survey()
    query_points = np.random.default_rng(1).uniform(-2, 12, (80, 2))
    low_rank_stats = basis.statistics(points, y)
    ridge, (result, _) = fit_ridge(low_rank_stats, constant=True), fit_bounded(basis, low_rank_stats)
    monkeypatch.setattr(low_rank, "MIN_BASIS_COUNT", 10**9)
    full_stats = basis.statistics(points, y)
    assert low_rank_stats.low_rank_factor
    assert not full_stats.low_rank_factor
    assert vars(fit_ridge(full_stats, constant=True)) == pytest.approx(vars(ridge), rel=1e-6)
    model = GridModel(basis, NOISE_STD, ridge.gamma)
    expected = model.build_predictor(full_stats.pack()).predict(result, query_points)
    monkeypatch.undo()
    assert np.allclose(
        model.build_predictor(low_rank_stats.pack()).predict(result, query_points), expected, rtol=1e-6
    )


@pytest.mark.parametrize("bound", [np.inf, 1e9])
def test_large_bound_bypasses_low_rank_factor(bound, monkeypatch):
    monkeypatch.delattr(solve, "search_working_set")
    basis, points, y = make_survey(span=3, reading_count=400, noise_std=0.01)
    result = fmlm(basis.statistics(points, y), 0.01, max_variance=bound)
    assert np.std(basis.predict(result, points)[0] - y) < 0.011
