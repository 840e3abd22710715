"""The solver against the paper's equations and its Algorithm 1, computed directly from Φ and y."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmsbl.agents.learning.basis import GridBasis
from swarmsbl.agents.learning.fmlm import active_set, block_coordinate, intercept_init, local_init, solve
from swarmsbl.agents.learning.fmlm.solve import ConvergenceWarning, fmlm
from swarmsbl.agents.learning.linalg.gram import CompactGram
from swarmsbl.agents.learning.posterior import posterior_at
from swarmsbl.agents.learning.ridge import fit_ridge
from swarmsbl.agents.learning.statistics import Statistics

pytestmark = pytest.mark.filterwarnings("error")


def make_sparse_problem(seed, reading_count=40, basis_count=60, nonzero_count=5, noise_std=0.1):
    """Return a Gaussian design, and noisy readings of its first `nonzero_count` columns."""
    rng = np.random.default_rng(seed)
    Phi = rng.normal(size=(reading_count, basis_count))
    return Phi, Phi[:, :nonzero_count] @ rng.normal(size=nonzero_count) + noise_std * rng.normal(
        size=reading_count
    )


def make_field_problem(seed, shape=(15, 15), reading_count=90, snr_db=20, constant=False):
    """Return a grid basis, random points, readings of a smooth field there, and their `noise_std`."""
    rng = np.random.default_rng(seed)
    ones = np.ones(len(shape))
    basis = GridBasis(0 * ones, shape - ones, shape, ones, constant)
    points = rng.uniform(0, basis.upper, (reading_count, len(shape)))
    field = np.sin(points @ rng.normal(size=(len(shape), 8)) * 0.6 + rng.uniform(0, 6, 8)).sum(axis=1)
    noise_std = np.sqrt(np.mean(field**2)) * 10 ** (-snr_db / 20)
    return basis, points, field + 5 * constant + noise_std * rng.normal(size=reading_count), noise_std


def compute_reading_covariance(Phi, gamma, noise_std):
    return noise_std**2 * np.eye(len(Phi)) + (Phi * gamma) @ Phi.T


def compute_log_evidence(Phi, y, gamma, noise_std):
    """Return the log evidence of equation (2)."""
    Sigma = compute_reading_covariance(Phi, gamma, noise_std)
    return -0.5 * (np.linalg.slogdet(2 * np.pi * Sigma)[1] + y @ np.linalg.solve(Sigma, y))


def compute_posterior(Phi, y, gamma, noise_std):
    """Return the active weights' mean and covariance by equation (4)."""
    active = Phi[:, gamma > 0]
    covariance = np.linalg.inv(active.T @ active / noise_std**2 + np.diag(1 / gamma[gamma > 0]))
    return covariance @ active.T @ y / noise_std**2, covariance


def compute_optimal_gamma(Phi, y, gamma, noise_std, bound=np.inf):
    """Return each basis's optimal γ given the others by equation (11), and its s."""
    solved = np.linalg.solve(compute_reading_covariance(Phi, gamma, noise_std), Phi)
    S, Q = (Phi * solved).sum(axis=0), y @ solved
    s, q = S / (1 - gamma * S), Q / (1 - gamma * S)
    return np.clip((q**2 - s) / s**2, 0, bound), s


def run_algorithm_1(Phi, y, noise_std, gamma=None):
    """Return γ by the paper's Algorithm 1, which updates one basis at a time in cyclic order."""
    if gamma is None:
        norms, gamma = (Phi**2).sum(axis=0), np.zeros(Phi.shape[1])
        first = np.argmax((y @ Phi) ** 2 / norms)
        gamma[first] = max((y @ Phi[:, first]) ** 2 / norms[first] - noise_std**2, 0) / norms[first]
    for _ in range(500):
        previous_gamma, gamma = gamma, gamma.copy()
        for n in range(len(gamma)):
            gamma[n] = compute_optimal_gamma(Phi, y, gamma, noise_std)[0][n]
        if np.allclose(gamma, previous_gamma, rtol=1e-6, atol=0):
            break
    return gamma


def assert_fixed_point(Phi, y, posterior, bound=np.inf, tolerance=2e-4):
    optimum, s = compute_optimal_gamma(Phi, y, posterior.gamma, posterior.noise_std, bound)
    assert posterior.converged
    assert np.max(np.abs(optimum - posterior.gamma) / (posterior.gamma + 1 / s)) < tolerance


def assert_direct_posterior(Phi, y, posterior):
    gamma, noise_std = posterior.gamma, posterior.noise_std
    weights, covariance = compute_posterior(Phi, y, gamma, noise_std)
    assert np.array_equal(posterior.support, np.flatnonzero(gamma))
    assert not posterior.weights[gamma == 0].any()
    assert np.allclose(posterior.weights[gamma > 0], weights, rtol=1e-6, atol=1e-9)
    assert np.allclose(posterior.covariance, covariance, rtol=1e-6, atol=1e-10)
    assert posterior.log_evidence == pytest.approx(compute_log_evidence(Phi, y, gamma, noise_std), abs=1e-6)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@given(st.integers(0, 2**32), st.integers(1, 40), st.integers(3, 60), st.sampled_from([np.inf, 1.0, 0.01]))
def test_result_is_fixed_point_with_direct_posterior(seed, reading_count, basis_count, bound):
    Phi, y = make_sparse_problem(seed, reading_count, basis_count, nonzero_count=3)
    posterior = fmlm(Statistics.from_data(Phi, y), 0.1, max_variance=bound)
    assert posterior.gamma.max() <= bound
    assert_fixed_point(Phi, y, posterior, bound)
    assert_direct_posterior(Phi, y, posterior)


@pytest.mark.parametrize("seed", range(3))
def test_result_matches_algorithm_1_for_unique_optimum(seed):
    Phi, y = make_sparse_problem(seed, reading_count=50, basis_count=12)
    assert np.allclose(fmlm(Statistics.from_data(Phi, y), 0.1).gamma, run_algorithm_1(Phi, y, 0.1), atol=1e-6)


def test_evidence_matches_or_exceeds_algorithm_1_on_fields():
    evidence_differences = []
    for seed in range(5):
        basis, points, y, noise_std = make_field_problem(seed, (5, 5), 30)
        Phi, posterior = basis.design(points), fmlm(basis.statistics(points, y), noise_std)
        continued = run_algorithm_1(Phi, y, noise_std, posterior.gamma)
        assert compute_log_evidence(Phi, y, continued, noise_std) == pytest.approx(
            posterior.log_evidence, abs=1e-6
        )
        evidence_differences.append(
            posterior.log_evidence
            - compute_log_evidence(Phi, y, run_algorithm_1(Phi, y, noise_std), noise_std)
        )
    assert np.mean(evidence_differences) > -0.5


def test_predictions_match_gaussian_conditioning():
    Phi, y = make_sparse_problem(0)
    gamma = np.random.default_rng(0).uniform(-1, 1, 60).clip(0)
    posterior = posterior_at(Statistics.from_data(Phi[:30], y[:30]), gamma, 0.2)
    assert_direct_posterior(Phi[:30], y[:30], posterior)
    # Compute the expected values by conditioning the joint Gaussian of old and new readings.
    joint = compute_reading_covariance(Phi, gamma, 0.2)
    gain = np.linalg.solve(joint[:30, :30], joint[:30, 30:]).T
    mean, std = posterior.predict(Phi[30:], return_std=True)
    assert np.allclose(mean, gain @ y[:30])
    assert np.allclose(std**2, np.diag(joint[30:, 30:] - gain @ joint[:30, 30:]))
    assert np.array_equal(posterior.predict(Phi[30:]), mean)


def test_per_basis_bounds_are_respected():
    Phi, y = make_sparse_problem(1)
    bound = np.tile([np.inf, 0.01, 0.0], 20)
    posterior = fmlm(Statistics.from_data(Phi, y), 0.1, max_variance=bound)
    assert (posterior.gamma <= bound).all()
    assert (posterior.gamma == 0.01).any()
    assert_fixed_point(Phi, y, posterior, bound)


def test_warm_start_saves_steps_and_any_start_converges():
    basis, points, y, noise_std = make_field_problem(0, reading_count=200)
    stats, Phi = basis.statistics(points, y), basis.design(points)
    cold = fmlm(stats, noise_std, max_variance=2.0)
    warm = fmlm(stats, noise_std, max_variance=2.0, start=cold)
    assert warm.iterations <= 3 < cold.iterations
    assert compute_relative_error(warm.weights, cold.weights) < 1e-5
    for start in (cold.gamma, np.full(225, 1e300), np.full(225, 1e-300), np.ones(225)):
        assert_fixed_point(Phi, y, fmlm(stats, noise_std, max_variance=1.0, start=start), 1.0)
        assert_fixed_point(Phi, y, fmlm(stats, noise_std, start=start))


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_weights_are_invariant_to_summation_order(seed, bounded):
    basis, points, y, noise_std = make_field_problem(seed, constant=True)
    partitions = [basis.statistics(points[k::10], y[k::10]) for k in range(10)]
    weights = []
    for stats in (sum(partitions[1:], partitions[0]), Statistics.from_data(basis.design(points), y)):
        limit = 2 * fit_ridge(stats, noise_std, constant=True).gamma if bounded else np.inf
        weights.append(fmlm(stats, noise_std, max_variance=np.append(np.full(225, limit), np.inf)).weights)
    assert compute_relative_error(*weights) < 1e-6


@pytest.mark.parametrize("error", [1e-9, 1e-6])
def test_inexact_statistics_give_similar_map(error):
    basis, points, y, noise_std = make_field_problem(0, reading_count=300, constant=True)
    keep_mask = points[:, 0] < 5  # most bases are unobserved, so the error exceeds their diagonal
    stats = basis.statistics(points[keep_mask], y[keep_mask])
    rng = np.random.default_rng(0)
    perturbed = stats.unpack(
        [p + error * np.sqrt(np.mean(p**2)) * rng.normal(size=len(p)) for p in stats.pack()]
    )
    assert perturbed.gram.diagonal().min() < 0
    for configured_noise_std in (noise_std, None):
        for bound in (np.inf, 50.0):
            exact, result = (
                fmlm(statistics, configured_noise_std, max_variance=bound)
                for statistics in (stats, perturbed)
            )
            assert result.converged
            maps = [basis.predict(posterior, points[keep_mask])[0] for posterior in (exact, result)]
            assert np.std(maps[0] - maps[1]) < noise_std


@pytest.mark.parametrize(
    ("constant", "disabled_value"), [("MAX_STEP_DOUBLINGS", 0), ("SCREENING_DRIFT_FACTOR", 0.0)]
)
def test_disabling_heuristic_increases_step_count(constant, disabled_value, monkeypatch):
    def count_steps():
        surveys = (make_field_problem(seed, (16, 16), 120) for seed in range(10))
        return sum(
            fmlm(basis.statistics(points, y), noise_std).iterations for basis, points, y, noise_std in surveys
        )

    baseline_count = count_steps()
    monkeypatch.setattr(active_set, constant, disabled_value)
    assert count_steps() > 1.05 * baseline_count


def test_tightly_bounded_bases_enter_in_large_batches():
    basis, points, y, noise_std = make_field_problem(0, (12, 12))
    fine_basis = GridBasis(basis.lower, basis.upper, (23, 23), basis.width, False)
    posterior = fmlm(fine_basis.statistics(points, y), noise_std, max_variance=1e-4)
    assert len(posterior.support) > 400
    assert posterior.iterations <= 6


def test_iteration_limit_warns(monkeypatch):
    monkeypatch.setattr(active_set, "MAX_STEPS", 2)
    with pytest.warns(ConvergenceWarning, match="did not converge in 2 iterations"):
        posterior = fmlm(Statistics.from_data(*make_sparse_problem(0)), 0.1)
    assert (posterior.converged, posterior.stop_reason) == (False, "iteration limit")


@pytest.mark.parametrize(
    ("shape", "constant", "bound", "max_full_search_size"),
    [((36, 30), True, 1.0, 0), ((14, 50), False, np.inf, 0), ((500,), True, 1.0, 0),
     ((2, 40, 3), True, 1.0, 0), ((26, 26), True, 1.0, 1000)],
)  # fmt: skip
def test_tiles_reach_global_fixed_point(shape, constant, bound, max_full_search_size, monkeypatch):
    for name, value in (
        ("MIN_DISTINCT_BASIS_COUNT", 0),
        ("TILE_BASIS_COUNT", 100),
        ("MAX_FULL_SEARCH_SIZE", max_full_search_size),
    ):
        monkeypatch.setattr(block_coordinate, name, value)
    monkeypatch.setattr(solve, "_MAX_EXPANDED_SIZE", 0)
    monkeypatch.delattr("swarmsbl.agents.learning.linalg.gram.Gram.to_dense")
    basis, points, y, noise_std = make_field_problem(0, shape, 500, snr_db=15, constant=constant)
    stats = basis.statistics(points, y)
    assert isinstance(stats.gram, CompactGram)
    assert block_coordinate.should_use_tiles(stats.gram.grid)
    posterior = fmlm(stats, noise_std, max_variance=bound)
    assert_fixed_point(basis.design(points), y, posterior, bound, tolerance=3e-3)
    assert_direct_posterior(basis.design(points), y, posterior)


def record_calls(monkeypatch, owner, name):
    """Spy on `owner`'s attribute `name`, and return a list that gains one entry per call."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    return calls


@pytest.mark.parametrize("offset", [5, -5, 0])
def test_patches_initialize_tiled_grid_with_constant(offset, monkeypatch):
    basis, points, y, noise_std = make_field_problem(0, (100, 16), 1200, snr_db=10, constant=True)
    y, bound = y - 5 + offset, np.append(np.ones(1600), np.inf)
    patches = record_calls(monkeypatch, local_init, "solve_subproblem")
    posterior = fmlm(basis.statistics(points, y), noise_std, max_variance=bound)
    assert len(patches) > 5
    assert_fixed_point(basis.design(points), y, posterior, bound)


class SweepLimitError(Exception):
    """Aborts a fit that needs over 1.5 times the baseline's sweep count."""


@pytest.mark.parametrize("constant", ["INITIAL_STEP_FACTOR", "MAX_STEP_FACTOR", "MAX_WEIGHT_ERROR"])
def test_disabling_intercept_heuristic_increases_sweep_count(constant, monkeypatch):
    is_high_snr = constant == "MAX_WEIGHT_ERROR"  # a high SNR couples distant weights
    seed, shape, reading_count, snr_db, offset, bound = (
        (0, (400, 4), 2000, 40, 5, np.inf) if is_high_snr else (2, (100, 16), 8000, 22, 0.5, 3.0)
    )
    basis, points, y, noise_std = make_field_problem(seed, shape, reading_count, snr_db, constant=True)
    stats, bounds = basis.statistics(points, y - 5 + offset), np.append(np.full(1600, bound), np.inf)
    monkeypatch.setattr(
        solve, "search_block_coordinate", lambda *args: active_set.SearchResult(args[-1], "", 0)
    )
    sweeps = record_calls(monkeypatch, local_init.PatchInitializer, "run_sweep")
    fmlm(stats, noise_std, max_variance=bounds)
    baseline_count, run_sweep = len(sweeps), local_init.PatchInitializer.run_sweep

    def run_limited_sweep(*args, **kwargs):
        if len(sweeps) + 1 - baseline_count > 1.5 * baseline_count:
            raise SweepLimitError
        return run_sweep(*args, **kwargs)

    monkeypatch.setattr(local_init.PatchInitializer, "run_sweep", run_limited_sweep)
    monkeypatch.setattr(intercept_init, constant, np.inf if is_high_snr else 1)
    with pytest.raises(SweepLimitError):
        fmlm(stats, noise_std, max_variance=bounds)


def test_converged_tiles_are_skipped(monkeypatch):
    monkeypatch.setattr(block_coordinate, "MAX_FULL_SEARCH_SIZE", 0)
    basis, points, y, noise_std = make_field_problem(0, (100, 16), 1200, snr_db=10)
    stats = basis.statistics(points, y)
    result, searches = fmlm(stats, noise_std), record_calls(monkeypatch, block_coordinate, "solve_subproblem")
    exact = fmlm(Statistics.from_data(basis.design(points), y), noise_std, start=result)
    assert np.array_equal(fmlm(stats, noise_std, start=exact).support, exact.support)
    assert not searches


def test_stalled_patches_marginalize_all_active_bases(monkeypatch):
    for name, value in (
        ("MIN_BASIS_COUNT", 0),
        ("PATCH_BASIS_COUNT", 160),
        ("CORE_BASIS_COUNT", 130),
        ("HALO_BASIS_COUNT", 250),
    ):
        monkeypatch.setattr(local_init, name, value)
    basis, points, *_ = make_field_problem(0, (24, 24), 1200)
    # Detail finer than the bases, which large weights of alternating sign fit.
    y = np.random.default_rng(0).normal(size=1200)
    sweeps = record_calls(monkeypatch, local_init.PatchInitializer, "run_sweep")
    posterior = fmlm(Statistics.from_data(basis.design(points), y), 0.3)
    assert len(sweeps) < local_init.MAX_SWEEPS / 2
    assert posterior.iterations < 10
    assert_fixed_point(basis.design(points), y, posterior)


@pytest.mark.parametrize("bound", [np.inf, 1.0])
def test_patches_reach_fixed_point_and_prune_duplicates(bound, monkeypatch):
    for name, value in (
        ("MIN_BASIS_COUNT", 0),
        ("PATCH_BASIS_COUNT", 200),
        ("CORE_BASIS_COUNT", 150),
        ("HALO_BASIS_COUNT", 400),
    ):
        monkeypatch.setattr(local_init, name, value)
    patches = record_calls(monkeypatch, local_init, "solve_subproblem")
    basis, points, y, noise_std = make_field_problem(0, (40, 12), reading_count=700)
    Phi = basis.design(points)
    Phi = np.hstack([Phi, Phi[:, :100]])
    posterior = fmlm(Statistics.from_data(Phi, y), noise_std, max_variance=bound)
    assert len(patches) > 3
    assert posterior.iterations < 15
    assert_fixed_point(Phi, y, posterior, bound)
    assert bound < np.inf or not (posterior.gamma[:100] * posterior.gamma[480:580]).any()


def test_estimated_noise_maximises_evidence_with_many_readings():
    Phi, y = make_sparse_problem(0, reading_count=200, basis_count=20)
    posterior = fmlm(Statistics.from_data(Phi, y))
    assert_fixed_point(Phi, y, posterior)
    for factor in (0.99, 1.01):
        assert (
            compute_log_evidence(Phi, y, posterior.gamma, factor * posterior.noise_std)
            < posterior.log_evidence
        )


class TestDegenerateInput:
    @staticmethod
    def fit_and_check(Phi, y, noise_std):
        """Return the FMLM posterior, after asserting that it converged and predicts finite values."""
        posterior = fmlm(Statistics.from_data(Phi, y), noise_std)
        mean, std = posterior.predict(np.vstack([Phi, np.ones(np.shape(Phi)[1])]), return_std=True)
        assert posterior.converged
        assert np.isfinite(posterior.log_evidence)
        assert np.isfinite(mean).all()
        assert np.isfinite(std).all()
        assert (std >= posterior.noise_std).all()
        return posterior

    @pytest.mark.parametrize("noise_std", [0.1, None])
    @pytest.mark.parametrize(
        ("Phi", "y"),
        [(np.eye(3), [0, 0, 0]), ([[1], [1]], [1, -1]), (np.empty((0, 3)), []), (np.zeros((2, 2)), [1, 2])],
    )
    def test_zero_signal_gives_empty_model(self, Phi, y, noise_std):
        posterior = self.fit_and_check(Phi, y, noise_std)
        assert posterior.support.size == 0
        assert posterior.covariance.shape == (0, 0)
        assert not posterior.predict(np.ones((2, np.shape(Phi)[1]))).any()

    @pytest.mark.parametrize("noise_std", [1e-3, 1e-12, None])
    def test_identity_design_recovers_weights(self, noise_std):
        weights = self.fit_and_check(np.eye(2), [1, 0], noise_std).weights
        assert weights[0] == pytest.approx(1, abs=1e-5)
        assert weights[1] == 0

    @pytest.mark.parametrize("noise_std", [1e-3, None])
    def test_first_duplicate_column_gets_full_weight(self, noise_std):
        assert self.fit_and_check([[1, 1], [2, 2], [3, 3]], [1, 2, 3], noise_std).weights == pytest.approx(
            [1, 0], abs=1e-5
        )

    @pytest.mark.parametrize("factor", [1, -1, 0.3])
    @pytest.mark.parametrize("seed", range(3))
    def test_duplicating_all_columns_preserves_weights(self, seed, factor):
        Phi, y = make_sparse_problem(seed, reading_count=80, basis_count=30)
        duplicated = self.fit_and_check(np.hstack([Phi, factor * Phi]), y, 0.1).weights
        assert np.allclose(duplicated[:30], self.fit_and_check(Phi, y, 0.1).weights, atol=1e-5)
        assert not duplicated[30:].any()

    @pytest.mark.parametrize("is_noise_known", [True, False])
    @pytest.mark.parametrize("scale", [1e-8, 1e8])
    @pytest.mark.parametrize("seed", range(3))
    def test_fit_is_scale_invariant(self, seed, scale, is_noise_known):
        Phi, y = make_sparse_problem(seed)
        original = self.fit_and_check(Phi, y, 0.1 if is_noise_known else None)
        columns = np.random.default_rng(seed).choice([1e-8, 1, 1e8], 60)
        scaled = self.fit_and_check(Phi * columns, y * scale, 0.1 * scale if is_noise_known else None)
        assert np.array_equal(scaled.support, original.support)
        assert compute_relative_error(scaled.weights * columns / scale, original.weights) < 1e-6

    @pytest.mark.parametrize("reading_count", [3, 10, 1000])
    @pytest.mark.parametrize("seed", range(5))
    def test_target_equal_to_column_selects_that_column(self, seed, reading_count):
        Phi = np.random.default_rng(seed).normal(size=(reading_count, 3))
        posterior = self.fit_and_check(Phi, Phi[:, 1], None)
        assert list(posterior.support) == [1]
        assert posterior.weights[1] == pytest.approx(1)

    def test_underdetermined_fit_matches_direct_posterior(self):
        Phi, y = make_sparse_problem(0, reading_count=20, basis_count=200)
        assert_direct_posterior(Phi, y, self.fit_and_check(Phi, y, 0.1))

    @pytest.mark.parametrize("noise_std", [0.01, 0.1, 0.5])
    def test_estimated_noise_does_not_collapse(self, noise_std):
        for seed in range(10):
            Phi, y = make_sparse_problem(seed, reading_count=50, basis_count=200, noise_std=noise_std)
            assert 0.5 < self.fit_and_check(Phi, y, None).noise_std / noise_std < 2

    @pytest.mark.parametrize("snr_db", [60, 80, 120])
    @pytest.mark.parametrize("seed", range(4))
    def test_high_snr_fit_reaches_noise_level(self, seed, snr_db):
        basis, points, y, noise_std = make_field_problem(seed, snr_db=snr_db)
        Phi = basis.design(points)
        posterior = self.fit_and_check(Phi, y, noise_std)
        assert np.std(posterior.predict(Phi) - y) < 2 * noise_std
        if snr_db <= 80:
            assert_fixed_point(Phi, y, posterior, tolerance=1e-2)

    def test_zero_columns_are_ignored(self):
        Phi, y = make_sparse_problem(0)
        padded = self.fit_and_check(np.hstack([np.zeros((40, 3)), Phi]), y, 0.1).weights
        assert not padded[:3].any()
        assert compute_relative_error(padded[3:], self.fit_and_check(Phi, y, 0.1).weights) < 1e-6

    def test_single_reading_selects_largest_column(self):
        assert self.fit_and_check([[1e-6, 2.0, 0.5]], [4.0], 1e-3).weights == pytest.approx(
            [0, 2, 0], abs=1e-5
        )
        assert self.fit_and_check([[1e-6, 2.0, 0.5]], [4.0], None).noise_std > 0

    @pytest.mark.parametrize(
        ("name", "value"),
        [("noise_std", value) for value in (0, -1, np.nan, np.inf, "much", [1, 2])]
        + [("max_variance", value) for value in (-1, np.nan, [1, 2], "auto")]
        + [("start", value) for value in ([1], [1, -1, 1], [1, np.inf, 1])],
    )
    def test_invalid_argument_error_names_argument(self, name, value):
        with pytest.raises(ValueError, match=name):
            fmlm(Statistics.from_data(np.eye(3), [1, 2, 3]), **{name: value})

    def test_search_strategy_requires_noise_std(self):
        with pytest.raises(ValueError, match="search needs a noise_std"):
            fmlm(Statistics.from_data(np.eye(3), [1, 2, 3]), search=solve.search_active_set)

    def test_design_passed_as_statistics_raises_type_error(self):
        with pytest.raises(TypeError, match="from_data"):
            fmlm(np.eye(3), [1, 2, 3])

    @pytest.mark.parametrize("Phi", [np.ones((2, 4)), np.ones(3), [[1, np.nan, 1]]])
    def test_invalid_prediction_design_error_names_argument(self, Phi):
        with pytest.raises(ValueError, match="Phi"):
            self.fit_and_check(np.eye(3), [1, 2, 3], 0.1).predict(Phi)
