"""The fit of a map's prior: its optimality, and the number of factorizations that it needs."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize

from swarmsbl.agents.learning.fmlm import pruning
from swarmsbl.agents.learning.fmlm.solve import fmlm
from swarmsbl.agents.learning.linalg.multifrontal import MultifrontalCholesky
from swarmsbl.agents.learning.maps import prior
from swarmsbl.agents.learning.maps.binning import EQUAL_WEIGHTING, Observations
from swarmsbl.agents.learning.maps.dictionary import Dictionary
from swarmsbl.agents.learning.maps.full_fit import FullFit
from swarmsbl.agents.learning.maps.lattice import Lattice
from swarmsbl.agents.learning.posterior import posterior_at

LATTICE = Lattice.from_width([1.0, 1.0])


def sample_smooth_field(noise_std, count=400, side=40):
    """Return `count` readings of a smooth field in a square of `side`, with `noise_std`."""
    rng = np.random.default_rng(0)
    points = side * (rng.random((count, 2)) - 0.3)
    values = np.sin(points[:, 0] / 5) * np.cos(points[:, 1] / 4) + noise_std * rng.standard_normal(count)
    return Observations(points, values)


def compute_statistics(readings):
    return LATTICE.compute_statistics(
        LATTICE.find_tiles_near(readings.points[:, None]), readings, 0.0, EQUAL_WEIGHTING
    )


@pytest.fixture
def factor_sizes(monkeypatch):
    """Return a list that records the size of each multifrontal factorization."""
    sizes, original_init = [], MultifrontalCholesky.__init__

    def record_size(self, gram, ridge):
        sizes.append(gram.size)
        original_init(self, gram, ridge)

    monkeypatch.setattr(MultifrontalCholesky, "__init__", record_size)
    return sizes


@pytest.mark.parametrize("noise_std", [0.5, 0.1, 0.01])
def test_prior_maximises_dense_evidence(noise_std):
    readings = sample_smooth_field(noise_std, 100, 22)
    dictionary = Dictionary(compute_statistics(readings), 4, False)
    binned = LATTICE.bin_readings(readings, 0.0, EQUAL_WEIGHTING)
    Phi, y, spectrum = (
        dictionary.basis.design(binned.points),
        binned.values,
        prior._SpectrumModel(dictionary, prior.HYPERPRIOR_STD),
    )
    kernels = [
        Phi[:, level_mask] @ Phi[:, level_mask].T
        for level_mask in dictionary.basis.level_indices == np.arange(4)[:, None]
    ]

    def compute_log_evidence(ratios):
        """Return the log evidence at `ratios` and the optimal noise variance, and that variance."""
        covariance = np.eye(len(y)) + np.tensordot(ratios, kernels, 1)
        noise_variance = y @ np.linalg.solve(covariance, y) / len(y)
        log_determinant = np.linalg.slogdet(covariance)[1]
        return -0.5 * (len(y) * np.log(2 * np.pi * np.e * noise_variance) + log_determinant), noise_variance

    def evaluate_loss(parameters):
        return (
            spectrum.compute_penalty(parameters)
            - compute_log_evidence(np.exp(spectrum.compute_log_ratios(parameters)[0]))[0]
        )

    optimum = minimize(
        evaluate_loss, spectrum.prior_mean, bounds=np.transpose([spectrum.lower, spectrum.upper])
    )
    result = prior.fit_prior(dictionary, None)
    log_evidence, expected_variance = compute_log_evidence(result.variances / result.noise_variance)
    assert result.objective == pytest.approx(-optimum.fun, abs=0.5)
    assert log_evidence == pytest.approx(spectrum.compute_penalty(optimum.x) - optimum.fun, abs=1)
    assert result.noise_variance == pytest.approx(expected_variance, rel=0.05)


def test_smooth_field_skips_factorizing_finest_level(factor_sizes):
    dictionary = Dictionary(compute_statistics(sample_smooth_field(0.0)), 4, True)
    prior.fit_prior(dictionary, None)
    assert max(factor_sizes) < dictionary.basis.size / 2


def test_omitting_negligible_bases_preserves_evidence(factor_sizes):
    dictionary = Dictionary(compute_statistics(sample_smooth_field(0.1, 150, 25)), 4, True)
    stats, level = dictionary.statistics, dictionary.basis.level_indices
    bound = np.array([1e-6, 1e-6, 0.1, 1.0])[level]
    result = fmlm(stats, 0.1, max_variance=bound)
    assert max(factor_sizes) <= (level > 1).sum()
    unpruned = posterior_at(stats, np.where(level > 1, result.gamma, bound), 0.1)
    assert unpruned.log_evidence == pytest.approx(result.log_evidence, abs=0.05)


def test_deferring_weak_bases_costs_little_evidence(monkeypatch, factor_sizes):
    readings = sample_smooth_field(0.1, 200, 30)
    dictionary = Dictionary(compute_statistics(readings), 4, True)
    stats, bound = dictionary.statistics, np.array([1e-3, 1e-2, 0.1, 1.0])[dictionary.basis.level_indices]
    result = fmlm(stats, 0.1, max_variance=bound)
    assert max(factor_sizes) < stats.size / 2
    monkeypatch.setattr(pruning, "DEFERRED_BASIS_SNR", 0.0)
    exact = fmlm(stats, 0.1, max_variance=bound)
    assert result.log_evidence > exact.log_evidence - 2
    assert dictionary.basis.evaluate_surface(result.weights - exact.weights, readings.points).std() < 0.01


def test_warm_start_needs_few_factorizations(factor_sizes):
    dictionary = Dictionary(compute_statistics(sample_smooth_field(0.1)), 4, True)
    first, cold_count = prior.fit_prior(dictionary, None), len(factor_sizes)
    assert prior.fit_prior(dictionary, None, first.parameters).objective == pytest.approx(
        first.objective, abs=0.5
    )
    assert len(factor_sizes) - cold_count <= cold_count / 2


@pytest.mark.parametrize(
    ("name", "disabled_value", "step"),
    [
        ("_MAX_STEP_LENGTHS", np.full(3, 1e3), 0),
        ("FINAL_STEP_GAIN_FACTOR", 0, 0),
        ("MAX_INFEASIBLE_STEPS", 99, 2**-7),
    ],
)
def test_disabling_safeguard_increases_factorization_count(
    monkeypatch, factor_sizes, name, disabled_value, step
):
    sums = compute_statistics(sample_smooth_field(0.0 if step else 0.01))
    if step:
        sums = replace(sums, h=step * np.rint(sums.h / step), c=step * np.rint(3 * sums.c / step) / 3)
    dictionary = Dictionary(sums, 4, True)
    prior.fit_prior(dictionary, None)
    baseline_count = len(factor_sizes)
    monkeypatch.setattr(prior, name, disabled_value)
    prior.fit_prior(dictionary, None)
    assert len(factor_sizes) - baseline_count > baseline_count


@pytest.mark.parametrize("amplitude", [0.0, 0.2])
def test_ripple_on_a_smooth_trend_is_not_taken_for_noise(amplitude):
    rng = np.random.default_rng(0)
    points = 40 * rng.random((2500, 2))
    x, y = points.T
    values = np.sin(x / 9) + (y / 30) ** 2 + amplitude * np.sin(0.75 * x) * np.cos(0.6 * y)
    readings = Observations(points, values + 0.05 * rng.standard_normal(len(points)))
    fit = prior.fit_prior(Dictionary(compute_statistics(readings), 5, True), None)
    assert 0.03 < np.sqrt(fit.noise_variance) < 0.055  # a cell averages about two readings


def test_probed_gradient_finds_the_same_prior_without_inverting(monkeypatch):
    dictionary = Dictionary(compute_statistics(sample_smooth_field(0.1)), 4, True)
    exact = prior.fit_prior(dictionary, None)
    monkeypatch.setattr(prior, "MIN_PROBED_CELL_COUNT", 0)
    monkeypatch.delattr(MultifrontalCholesky, "compute_inverse_diagonal")
    probed = prior.fit_prior(dictionary, None)
    assert probed.objective == pytest.approx(exact.objective, abs=0.5)
    assert probed.noise_variance == pytest.approx(exact.noise_variance, rel=0.03)


def test_probed_degrees_of_freedom_are_within_their_stated_error():
    dictionary = Dictionary(compute_statistics(sample_smooth_field(0.1)), 4, True)
    fit, level_indices = (
        FullFit(dictionary, np.array([0.3, 1.0, 3.0, 10.0]), 0.0),
        dictionary.basis.level_indices,
    )
    variances = np.linalg.inv(dictionary.gram.to_dense() + np.diag(1 / fit.ratios)).diagonal()
    expected = np.bincount(level_indices, 1 - variances / fit.ratios)
    errors = np.bincount(level_indices, fit.compute_effective_dof(is_exact=False)) - expected
    assert (np.abs(errors) < 3 * np.sqrt(expected) / 4).all()
