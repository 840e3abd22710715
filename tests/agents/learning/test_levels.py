"""The multiscale basis, its statistics and its solver, against dense formulas."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swarmsbl.agents.learning.fmlm import pruning
from swarmsbl.agents.learning.fmlm.solve import fmlm
from swarmsbl.agents.learning.linalg import dissection, multifrontal
from swarmsbl.agents.learning.linalg.gram import DenseGram, GridGeometry
from swarmsbl.agents.learning.linalg.multifrontal import MultifrontalCholesky
from swarmsbl.agents.learning.maps import predictive_variance
from swarmsbl.agents.learning.maps.binning import EQUAL_WEIGHTING, Observations, Weighting, bin_readings
from swarmsbl.agents.learning.maps.dictionary import Dictionary
from swarmsbl.agents.learning.maps.lattice import Lattice
from swarmsbl.agents.learning.maps.lattice_index import NodeIndex, enumerate_box
from swarmsbl.agents.learning.maps.prior import fit_prior
from swarmsbl.agents.learning.posterior import posterior_at

SIDES = [(90,), (30, 22), (7, 6, 5)]  # in widths


def compute_statistics(points, values, width=1.0):
    """Return the lattice statistics of `values` at `points`, and the binned readings."""
    lattice = Lattice.from_width([width] * points.shape[1])
    readings = Observations(points, values)
    sums = lattice.compute_statistics(
        lattice.find_tiles_near(points[:, None]), readings, 0.0, EQUAL_WEIGHTING
    )
    return sums, lattice.bin_readings(readings, 0.0, EQUAL_WEIGHTING)


def make_survey(sides, seed=0, count=150):
    """Return `count` random points in a box of `sides`, and noisy readings of a smooth field there."""
    rng = np.random.default_rng(seed)
    points = (rng.random((count, len(sides))) - 0.3) * sides
    return points, 3 + np.sin(points.sum(axis=1) / 4) + 0.1 * rng.standard_normal(count)


@given(st.integers(1, 3), st.sampled_from([3, 10**5]), st.integers(0, 99))
def test_node_index_finds_dense_and_sparse_points(axis_count, extent, seed):
    rng = np.random.default_rng(seed)
    points = rng.integers(-extent, extent, (20, axis_count))
    nodes, corners = NodeIndex(points), points - rng.integers(-9, 10, points.shape)
    indices = {tuple(point): index for index, point in enumerate(nodes.points.tolist())}
    assert (nodes.points[nodes.inverse] == points).all()
    corners[:10] = points[:10] - rng.integers(0, 3, (10, axis_count))
    for side in 2, 4, 1:
        assert nodes.find_indices(corners, side).tolist() == [
            [indices.get(tuple(corner + shift), -1) for shift in np.ndindex(*[side] * axis_count)]
            for corner in corners
        ]


@pytest.mark.parametrize("sides", SIDES)
def test_lattice_statistics_match_design_at_binned_readings(sides):
    sums, binned = compute_statistics(*make_survey(sides))
    centres = sums.get_nodes() * sums.lattice.step
    Phi = np.exp(-((binned.points[:, None] - centres) ** 2).sum(axis=2) / 2)
    np.testing.assert_allclose(sums.build_sparse_gram().toarray(), Phi.T @ Phi, atol=1e-4)
    np.testing.assert_allclose(sums.c.ravel(), binned.values @ Phi, atol=2e-4)


def test_statistics_are_local_and_round_trip_through_dense_form():
    points, values = make_survey((30, 8))
    global_stats, _ = compute_statistics(points, values)
    local_mask = points[:, 0] < 0
    local_stats = global_stats.lattice.compute_statistics(
        global_stats.tiles, Observations(points[local_mask], values[local_mask]), 0.0, EQUAL_WEIGHTING
    )
    is_distant = global_stats.tiles[:, 0] > 0
    assert is_distant.any()
    assert not local_stats.h[is_distant].any()
    assert not local_stats.c[is_distant].any()
    dense = [global_stats.build_sparse_gram().toarray()[np.triu_indices(global_stats.c.size)]]
    assert len(dense[0]) == global_stats.c.size * (global_stats.c.size + 1) // 2
    np.testing.assert_allclose(
        global_stats.extract_midpoint_values(dense[0]), global_stats.h.ravel(), atol=1e-12
    )


@settings(max_examples=6)
@given(st.sampled_from(SIDES), st.booleans(), st.integers(0, 99))
def test_coarsened_statistics_match_design(sides, centred, seed):
    sums, binned = compute_statistics(*make_survey(sides, seed))
    dictionary = Dictionary(sums, 3, centred)
    Phi, values = dictionary.basis.design(binned.points), binned.values - dictionary.mean
    assert dictionary.mean == pytest.approx(binned.values.mean() * centred, abs=1e-3)
    rng = np.random.default_rng(seed)
    keep_mask, weights = rng.random(dictionary.gram.size) < 0.3, rng.standard_normal(dictionary.gram.size)
    lazy_submatrix = dictionary.gram.restrict(keep_mask).to_dense()  # before the other entries are computed
    np.testing.assert_allclose(dictionary.gram.to_dense(), Phi.T @ Phi, rtol=1e-4, atol=1e-3)
    np.testing.assert_allclose(
        dictionary.gram.multiply(weights), dictionary.gram.to_dense() @ weights, atol=1e-9
    )
    np.testing.assert_allclose(
        lazy_submatrix, dictionary.gram.get_block(np.flatnonzero(keep_mask)), atol=1e-12
    )
    probes = np.vstack([binned.points, 4 * binned.points, 1e30 * binned.points[:2]])
    np.testing.assert_allclose(
        dictionary.basis.evaluate_surface(weights, probes),
        dictionary.basis.design(probes) @ weights,
        atol=1e-12,
    )
    np.testing.assert_allclose(dictionary.statistics.c, values @ Phi, rtol=1e-3, atol=5e-3)
    assert dictionary.statistics.yy == pytest.approx(values @ values, rel=1e-3)


def test_coarse_bases_approximate_gaussians_and_stay_near_readings():
    points = np.array([[0.0, 0.0], [900.0, 40.0]])
    basis = Dictionary(compute_statistics(points, np.ones(2))[0], 4, False).basis
    probes, widths = np.random.default_rng(0).normal(0, 6, (300, 2)), 2.0**basis.level_indices
    gaussians = np.exp(-((probes[:, None] - basis.centres) ** 2).sum(axis=2) / (2 * widths**2))
    assert np.abs(basis.design(probes) - gaussians).max() < 0.06
    nearest = np.linalg.norm(basis.centres[:, None] - points, axis=2).min(axis=1)
    assert 1.4 < (nearest / widths).max() < 2.1


@pytest.mark.parametrize("sides", [(700,), (45, 30), (22, 6, 5)])
def test_multifrontal_factor_matches_dense_factor(sides):
    dictionary = Dictionary(compute_statistics(*make_survey(sides, count=300))[0], 3, True)
    rng, gram = np.random.default_rng(0), dictionary.gram
    assert len(gram.elimination_tree.fronts) > 2
    for keep_mask in (np.ones(gram.size, bool), rng.random(gram.size) < 0.3, np.arange(gram.size) == 5):
        ridge, rhs = 0.1 + rng.random(keep_mask.sum()), rng.standard_normal((keep_mask.sum(), 2))
        factor = MultifrontalCholesky(gram.restrict(keep_mask), ridge)
        matrix = gram.get_block(np.flatnonzero(keep_mask)) + np.diag(ridge)
        assert factor.log_determinant == pytest.approx(np.linalg.slogdet(matrix)[1])
        np.testing.assert_allclose(matrix @ factor.solve(rhs), rhs, atol=1e-9)
        np.testing.assert_allclose(factor.compute_inverse_diagonal(), np.linalg.inv(matrix).diagonal())


def test_parallel_factorization_has_the_serial_bits_and_the_dense_inverse(monkeypatch):
    gram = Dictionary(compute_statistics(*make_survey((45, 30), count=300))[0], 3, True).gram
    ridge, positions = np.full(gram.size, 0.1), np.random.default_rng(0).random((50, 2)) * 30
    serial_inverse = MultifrontalCholesky(gram, ridge).compute_selected_inverse()
    monkeypatch.setattr(dissection, "MIN_PARALLEL_SIZE", 0)
    inverse = MultifrontalCholesky(gram, ridge).compute_selected_inverse()
    assert all(map(np.array_equal, inverse.columns, serial_inverse.columns, strict=True))
    expected, regions = np.linalg.inv(gram.to_dense() + np.diag(ridge)), list(inverse.iter_regions(positions))
    assert len(regions) > 1
    assert sorted(np.concatenate([point_indices for point_indices, _ in regions])) == list(range(50))
    for _, (indices, compute_quadratic_forms) in regions:
        forms = compute_quadratic_forms(np.ones((1, len(indices))), np.arange(len(indices)))
        assert forms == pytest.approx(expected[np.ix_(indices, indices)].sum())


def test_factorization_is_serial_after_main_thread_has_returned(monkeypatch):
    gram = Dictionary(compute_statistics(*make_survey((45, 30), count=300))[0], 3, True).gram
    ridge, rhs = np.full(gram.size, 0.1), np.ones(gram.size)
    monkeypatch.setattr(dissection, "MIN_PARALLEL_SIZE", 0)
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    solution = MultifrontalCholesky(gram, ridge).solve(rhs)
    np.testing.assert_allclose(gram.multiply(solution) + ridge * solution, rhs)


def test_front_boundaries_have_few_runs():
    tree = Dictionary(compute_statistics(*make_survey((70, 70), count=600))[0], 4, True).gram.elimination_tree
    assert np.mean(list(map(len, tree.boundary_runs))) < 10.5


def test_smooth_field_variance_skips_factorizing_finest_level(monkeypatch):
    dictionary = Dictionary(compute_statistics(*make_survey((40, 30), count=300))[0], 4, True)
    ratios, finest = np.array([1e-4, 1e-2, 1.0, 10.0]), dictionary.basis.level_indices == 0
    basis_ratios = ratios[dictionary.basis.level_indices]
    exact = (
        1 - np.linalg.inv(dictionary.gram.to_dense() + np.diag(1 / basis_ratios)).diagonal() / basis_ratios
    )
    monkeypatch.setattr(
        multifrontal,
        "MultifrontalCholesky",
        lambda gram, ridge: gram.size < finest.sum() and MultifrontalCholesky(gram, ridge),
    )
    effective_dof = predictive_variance.PredictiveVariance(dictionary, ratios, 0.01)._effective_dof
    assert np.abs(effective_dof - exact)[finest].sum() < 0.05 * exact[finest].sum()


@pytest.mark.parametrize("finest_ratio", [1.0, 1e-4])
def test_field_variance_matches_dense_posterior_and_reverts_to_prior(monkeypatch, finest_ratio):
    monkeypatch.setattr(predictive_variance, "_estimate_local_scale", lambda *_: 1.0)
    points, values = make_survey((40, 30))
    sums, binned = compute_statistics(points, values)
    ratios, probes = np.array([finest_ratio, 2.0, 4.0]), np.vstack([make_survey((60, 50), 1)[0], [[1e30, 0]]])
    all_tiles = Lattice.from_width([1, 1]).find_tiles_near(np.array([[[-24, -21], [48, 41]]]))
    global_stats = sums.lattice.compute_statistics(
        all_tiles, Observations(points, values), 0.0, EQUAL_WEIGHTING
    )
    full_basis = Dictionary(global_stats, 3, True, region=np.array([[-22, 46], [-19, 39]])).basis
    Phi, probe_design = (
        full_basis.design(positions) * np.sqrt(ratios[full_basis.level_indices])
        for positions in (binned.points, probes[:-1])
    )
    cross = probe_design @ Phi.T
    expected = np.vecdot(probe_design, probe_design) - np.vecdot(
        cross, np.linalg.solve(Phi @ Phi.T + np.eye(len(Phi)), cross.T).T
    )

    dictionary = Dictionary(sums, 3, True)
    _, field = predictive_variance.PredictiveVariance(dictionary, ratios, 1.0).compute_variances(probes)
    np.testing.assert_allclose(field[:-1], expected, rtol=0.15)  # negligible bases are omitted
    assert field[-1] == pytest.approx(ratios.sum() * np.pi / 2, rel=0.1)


def sample_from_prior(seed=0, count=600, side=60, gain=0.02):
    """Return points and readings of a field drawn from the prior, with a noise of 0.1."""
    points, _ = make_survey((side, side), seed, count)
    basis = Dictionary(compute_statistics(points, np.ones(count))[0], 4, False).basis
    rng = np.random.default_rng(seed)
    weights = np.sqrt(gain * 2.0**basis.level_indices) * rng.standard_normal(basis.size)
    return points, basis.evaluate_surface(weights, points) + 0.1 * rng.standard_normal(count)


def test_planted_prior_is_recovered():
    prior = fit_prior(Dictionary(compute_statistics(*sample_from_prior())[0], 4, True), None)
    assert prior.noise_variance == pytest.approx(0.01, rel=0.5)
    np.testing.assert_allclose(np.log2(prior.variances / 0.02), np.arange(4), atol=0.9)


def test_sweeps_prune_most_bases_and_approach_fixed_point(monkeypatch):
    dictionary = Dictionary(compute_statistics(*make_survey((30, 22)))[0], 3, True)
    stats, bound = dictionary.statistics, 0.02 * 2.0**dictionary.basis.level_indices
    posterior = fmlm(stats, 0.1, max_variance=bound, search=pruning.search_by_pruning)
    exact = posterior_at(stats, posterior.gamma, 0.1)
    np.testing.assert_allclose(posterior.weights, exact.weights, atol=1e-9)
    assert posterior.log_evidence == pytest.approx(exact.log_evidence)
    assert posterior.converged
    assert posterior.iterations < 9
    assert len(posterior.support) < 0.4 * stats.size
    assert (posterior.gamma <= bound).all()

    # With a tight tolerance, equation (11) holds for every active basis.
    monkeypatch.setattr(pruning, "MIN_GAIN_PER_READING", 1e-9)
    monkeypatch.setattr(pruning, "MAX_SWEEPS", 3000)
    fixed_point = posterior_at(
        stats, fmlm(stats, 0.1, max_variance=bound, search=pruning.search_by_pruning).gamma, 0.1
    )
    gamma, variances = fixed_point.gamma[fixed_point.support], fixed_point.covariance.diagonal()
    s, q = 1 / variances - 1 / gamma, fixed_point.weights[fixed_point.support] / variances
    np.testing.assert_allclose(
        s * gamma, s * np.clip((q * q - s) / s**2, 0, bound[fixed_point.support]), atol=0.02
    )
    start = posterior_at(stats, bound, 0.1).log_evidence
    assert posterior.log_evidence - start > 0.85 * (fixed_point.log_evidence - start)


@pytest.mark.parametrize(("step", "tolerance"), [(1e-3, 0.01), (1e-2, 0.1), (1.0, 1.0)])
def test_fit_tolerates_quantized_sums(step, tolerance):
    points, values = sample_from_prior(count=150, side=30)
    sums, _ = compute_statistics(points, values)
    quantized = replace(sums, h=step * np.rint(sums.h / step), c=step * np.rint(sums.c / step))
    assert np.linalg.eigvalsh(quantized.build_sparse_gram().toarray()[:800, :800])[0] < -step / 10

    def fit_map(sums):
        dictionary = Dictionary(sums, 4, True)
        prior = fit_prior(dictionary, None)
        posterior = fmlm(
            dictionary.statistics,
            prior.noise_variance**0.5,
            max_variance=prior.variances[dictionary.basis.level_indices],
            search=pruning.search_by_pruning,
        )
        return dictionary.mean + dictionary.basis.evaluate_surface(posterior.weights, points)

    assert np.std(fit_map(quantized) - fit_map(sums)) < tolerance * values.std()


def test_binning_counts_cells_once_and_excludes_gradient_from_noise():
    rng = np.random.default_rng(0)
    points = 10 * rng.random((3000, 2))
    binned = bin_readings(
        Observations(points, points @ [5, -3] + 0.2 * rng.standard_normal(3000)), EQUAL_WEIGHTING
    )
    assert binned.cell_statistics.cell_count == binned.weights.sum() == 100
    np.testing.assert_allclose(binned.values, binned.points @ [5, -3], atol=0.15)
    assert binned.cell_statistics.within_cell_variance == pytest.approx(0.04, rel=0.1)


def test_binning_weights_readings_and_cells_by_precision():
    readings = Observations(np.array([[0.2], [0.7], [1.5]]), np.array([0.0, 10, 4]), np.array([1.0, 3, 3]))
    binned = bin_readings(readings, Weighting(typical=1.0, shared=1e-6))
    np.testing.assert_allclose(binned.values, [1, 4])
    np.testing.assert_allclose(binned.weights, [1 + 1 / 9, 1 / 9])


@pytest.mark.parametrize("size", [1, 100, 101, 333])
def test_inverse_cholesky_factor_matches_numpy_and_rejects_indefinite_matrices(size):
    design = np.random.default_rng(size).standard_normal((size + 5, size))
    matrix = design.T @ design
    factor = np.asfortranarray(np.triu(matrix) + np.tri(size, k=-1))  # the lower triangle is not read
    multifrontal._invert_cholesky_factor(factor, 100)
    np.testing.assert_allclose(factor, np.linalg.inv(np.linalg.cholesky(matrix, upper=True)), atol=1e-10)
    matrix[-1, -1] = -1
    with pytest.raises(multifrontal.NotPositiveDefiniteError):
        multifrontal._invert_cholesky_factor(np.asfortranarray(matrix), 100)


@pytest.mark.parametrize("snr", [1e8, 1e10, 1e11])
def test_factorization_of_wide_gaussians_is_accurate_at_high_snr(snr):
    centres, points = enumerate_box(18, 2), 17 * np.random.default_rng(0).random((600, 2))
    Phi = np.exp(-0.5 * (((points[:, None] - centres) / 4) ** 2).sum(axis=2))
    order, gram = multifrontal.dissect_grid(DenseGram(Phi.T @ Phi), GridGeometry((18, 18), (0.25, 0.25)))
    Phi, ridge = Phi[:, order], gram.diagonal() / snr
    # The QR factorization has the square root of the Gram matrix's condition number.
    expected = np.linalg.qr(np.vstack([Phi, np.diag(np.sqrt(ridge))])).Q[: len(Phi)].T
    actual = MultifrontalCholesky(gram, ridge).solve_lower(Phi.T)
    np.testing.assert_allclose((actual**2).sum(axis=0), (expected**2).sum(axis=0), rtol=1e-4)
