"""The fits of few cells, against explicit inverses and against the fits from the lattice's sums."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmsbl.agents.learning.fmlm.solve import fmlm
from swarmsbl.agents.learning.linalg.dense_fit import DesignGram
from swarmsbl.agents.learning.maps.binning import Observations, Weighting
from swarmsbl.agents.learning.maps.cell_gram import pack_cells
from swarmsbl.agents.learning.maps.dictionary import Dictionary
from swarmsbl.agents.learning.maps.lattice import Lattice
from swarmsbl.agents.learning.maps.predictive_variance import PredictiveVariance
from swarmsbl.agents.learning.maps.prior import fit_prior


@given(st.integers(1, 12), st.integers(0, 12), st.integers(0, 99))
def test_fit_matches_explicit_inverse(row_count, column_count, seed):
    rng = np.random.default_rng(seed)
    Phi, y = rng.normal(size=(row_count, 12)), rng.normal(size=row_count)
    column_mask, ratios = rng.permutation(12) < column_count, np.exp(rng.normal(0, 3, column_count))
    gram, Phi = DesignGram(Phi.T.copy(), y).restrict(column_mask), Phi[:, column_mask]
    fit = gram.fit_ridge(y @ Phi, y @ y + 0.5, ratios)
    covariance = np.linalg.inv(Phi.T @ Phi + np.diag(1 / ratios))
    reading_covariance = np.eye(row_count) + Phi * ratios @ Phi.T
    vectors = rng.normal(size=(column_count, 3))
    np.testing.assert_allclose(fit.weights, covariance @ Phi.T @ y, atol=1e-7)
    assert fit.penalized_residual == pytest.approx(y @ np.linalg.solve(reading_covariance, y) + 0.5)
    assert fit.log_determinant == pytest.approx(np.linalg.slogdet(reading_covariance)[1])
    np.testing.assert_allclose(fit.compute_variances(), covariance.diagonal(), rtol=1e-5)
    np.testing.assert_allclose(fit.project_covariance(vectors), vectors.T @ covariance @ vectors, 1e-5, 1e-7)
    ((_, (indices, compute_quadratic_forms)),) = fit.compute_covariance().iter_regions(np.zeros((1, 2)))
    assert indices.tolist() == list(range(column_count))
    columns = np.arange(len(indices))[::2]
    rows, block = vectors[columns].T, covariance[np.ix_(indices[columns], indices[columns])]
    np.testing.assert_allclose(compute_quadratic_forms(rows, columns), np.vecdot(rows @ block, rows), 1e-5)


def build_dictionaries(sides, centred):
    """Return the dictionaries of one weighted survey, from the lattice's sums and from the cells."""
    rng = np.random.default_rng(0)
    points, lattice = rng.random((70, len(sides))) * sides, Lattice.from_width([1.0] * len(sides))
    values = 1 + np.sin(points.sum(axis=1) / 3) + 0.1 * rng.standard_normal(70)
    binned = lattice.bin_readings(Observations(points, values, rng.uniform(0.5, 2, 70)), 0.0, Weighting())
    sums = lattice.compute_binned_statistics(lattice.find_tiles_near(points[:, None]), binned, 0.0)
    return [Dictionary(sums, 3, centred, cell_table=table) for table in (None, *pack_cells(binned))]


@pytest.mark.parametrize(("sides", "centred"), [((60,), True), ((20, 14), False), ((5, 4, 3), True)])
def test_cells_and_lattice_sums_give_the_same_map(sides, centred):
    probes = np.random.default_rng(1).uniform(-0.5, 1.5, (50, len(sides))) * sides
    predictions = []
    for dictionary in build_dictionaries(sides, centred):
        prior, basis = fit_prior(dictionary, None), dictionary.basis
        gamma = prior.variances[basis.level_indices]
        posterior = fmlm(dictionary.statistics, prior.noise_variance**0.5, max_variance=gamma, start=gamma)
        variance = PredictiveVariance(
            dictionary, prior.variances / prior.noise_variance, prior.noise_variance
        )
        mean = dictionary.mean + basis.evaluate_surface(posterior.weights, probes)
        predictions.append((basis.centres, mean, variance.compute_variances(probes)[0]))
    (lattice_centres, lattice_mean, lattice_variances), (centres, mean, variances) = predictions
    np.testing.assert_array_equal(centres, lattice_centres)
    np.testing.assert_allclose(mean, lattice_mean, atol=0.01)
    np.testing.assert_allclose(variances, lattice_variances, rtol=0.01)


def test_statistics_of_cells_survive_packing():
    stats = build_dictionaries((60,), True)[1].statistics
    expected, actual = (fmlm(case, 0.1, max_variance=0.1) for case in (stats, stats.unpack(stats.pack())))
    np.testing.assert_allclose(actual.weights, expected.weights, atol=1e-6)
