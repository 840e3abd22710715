import numpy as np
import pytest

from swarmsbl.agents.learning.precision.layout import BlockLayout
from swarmsbl.scenarios.planted import plant, plant_paper_benchmark


def test_plant_matches_degree_condition_number_and_sparsity_pattern():
    truth = plant([1, 2, 3, 4] * 5, degree=3, condition=50, seed=4)
    pattern = np.triu(BlockLayout(truth.sizes).sum_blocks(np.abs(truth.precision)), 1)
    assert truth.edges == set(map(tuple, np.argwhere(pattern)))
    assert len(truth.edges) == 30
    assert np.linalg.cond(truth.precision) == pytest.approx(50)
    assert plant(truth.sizes, seed=4).edges == truth.edges != plant(truth.sizes, seed=5).edges


def test_paper_benchmark_matches_published_parameters():
    truth = plant_paper_benchmark(165)
    node_count = len(truth.sizes)
    assert sum(truth.sizes) == 165
    assert set(truth.sizes) <= {3, 6, 9, 12, 15}
    assert len(truth.edges) == pytest.approx(0.3 * node_count * (node_count - 1) / 2, abs=0.5)
    assert np.linalg.eigvalsh(truth.precision)[0] == pytest.approx(1e-4)


@pytest.mark.parametrize("autocorrelation", [0, 0.6])
def test_samples_match_planted_covariance_and_autocorrelation(autocorrelation):
    truth = plant([2, 1, 2], condition=5)
    rows = truth.sample(40_000, autocorrelation=autocorrelation)
    for lag, factor in [(0, 1), (1, autocorrelation)]:
        covariance = rows[lag:].T @ rows[: len(rows) - lag] / len(rows)
        np.testing.assert_allclose(covariance @ truth.precision, factor * np.eye(5), atol=0.05)


def test_edge_f1_and_kl_loss_match_closed_forms():
    truth = plant([2] * 3, degree=2)
    assert truth.edge_f1([(1, 0, 0.3), (0, 2, 0.1)]) == pytest.approx(0.8)
    assert plant([2] * 3, degree=0).edge_f1([]) == 1
    assert truth.kl_loss(2 * truth.precision) == pytest.approx(3 * (1 - np.log(2)))
    assert truth.kl_loss(-truth.precision) == np.inf
