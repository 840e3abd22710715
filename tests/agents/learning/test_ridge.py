"""`fit_ridge` against the directly computed evidence."""

import numpy as np
import pytest
from scipy.linalg import null_space

from swarmsbl.agents.learning import ridge
from swarmsbl.agents.learning.basis import GridBasis
from swarmsbl.agents.learning.ridge import fit_ridge
from swarmsbl.agents.learning.statistics import Statistics

pytestmark = pytest.mark.filterwarnings("error")


def make_survey(side, reading_count, constant):
    """Return a `side` × `side` basis, random points, and noisy readings there of random weights."""
    rng = np.random.default_rng(side)
    basis = GridBasis((0, 0), (side - 1, side - 1), (side, side), (1, 1), constant)
    points = rng.uniform(0, side - 1, (reading_count, 2))
    return (
        basis,
        points,
        basis.design(points) @ rng.normal(size=basis.size) + 0.2 * rng.normal(size=reading_count),
    )


@pytest.mark.parametrize("noise_std", [0.2, None])
@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(("side", "reading_count"), [(1, 30), (6, 120), (9, 70)])
def test_fit_maximises_direct_evidence(side, reading_count, constant, noise_std):
    basis, points, y = make_survey(side, reading_count, constant)
    points = points + np.random.default_rng(0).normal(size=points.shape) * (side == 1)
    y = y + basis.design(points)[:, 0]
    result = fit_ridge(basis.statistics(points, y), noise_std, constant)
    contrasts = null_space(np.ones((1, reading_count))).T if constant else np.eye(reading_count)
    Phi, y = contrasts @ basis.design(points), contrasts @ y

    def compute_log_evidence(gamma, std):
        Sigma = std**2 * np.eye(len(y)) + gamma * Phi @ Phi.T
        return -0.5 * (np.linalg.slogdet(2 * np.pi * Sigma)[1] + y @ np.linalg.solve(Sigma, y))

    assert result.log_evidence == pytest.approx(compute_log_evidence(result.gamma, result.noise_std))
    for factor in (0.99, 1.01):
        assert compute_log_evidence(factor * result.gamma, result.noise_std) < result.log_evidence
        assert (
            noise_std or compute_log_evidence(result.gamma, factor * result.noise_std) < result.log_evidence
        )


def test_fit_is_invariant_to_offset_and_units():
    basis, points, y = make_survey(6, 120, True)
    original = fit_ridge(basis.statistics(points, y), constant=True)
    transformed = fit_ridge(basis.statistics(points, 1e6 * (y + 1000)), constant=True)
    assert (transformed.gamma / 1e12, transformed.noise_std / 1e6) == pytest.approx(
        (original.gamma, original.noise_std), 1e-4
    )


@pytest.mark.parametrize("constant", [False, True])
def test_lanczos_estimate_is_accurate_and_stable(constant, monkeypatch):
    basis, points, y = make_survey(28, 2000, constant)
    stats = basis.statistics(points, y)
    exact = fit_ridge(stats, None, constant)
    monkeypatch.setattr(ridge, "MAX_EXACT_BASIS_COUNT", 0)
    result = fit_ridge(stats, None, constant)
    assert (result.gamma, result.noise_std) == pytest.approx((exact.gamma, exact.noise_std), rel=0.05)
    assert result.log_evidence == pytest.approx(exact.log_evidence, abs=4 * 28)
    reordered = fit_ridge(basis.statistics(points[::-1], y[::-1]), None, constant)
    assert reordered.gamma == pytest.approx(result.gamma, rel=1e-8)


@pytest.mark.parametrize("exact_size", [0, 100])
@pytest.mark.parametrize("noise_std", [0.2, None])
@pytest.mark.parametrize("y", [[], [3.0], [0.0] * 5, [7.0] * 5])
def test_constant_readings_give_finite_near_zero_gamma(y, noise_std, exact_size, monkeypatch):
    monkeypatch.setattr(ridge, "MAX_EXACT_BASIS_COUNT", exact_size)
    basis, points, _ = make_survey(3, len(y), True)
    result = fit_ridge(basis.statistics(points, y), noise_std, constant=True)
    assert 0 < result.gamma < 1e-6
    assert result.noise_std > 0
    assert np.isfinite(result.log_evidence)


def test_invalid_noise_error_names_argument():
    with pytest.raises(ValueError, match="noise_std"):
        fit_ridge(Statistics.from_data(np.eye(2), [1, 2]), -1.0)
