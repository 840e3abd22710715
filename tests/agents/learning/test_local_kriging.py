"""Tests of nearest-neighbour kriging and of the screen for outliers, against dense Gaussian processes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.gaussian_process.kernels import Matern

from swarmsbl.agents.learning.maps import local_kriging
from swarmsbl.agents.learning.maps.boxes import match_boxes
from swarmsbl.agents.learning.maps.local_kriging import KrigingModel, Samples, fit_kriging
from swarmsbl.agents.learning.maps.screening import screen_samples

SEEDS = st.integers(0, 2**32 - 1)


def draw_samples(rng, count, transform, noise_std=0.05):
    """Return `count` samples of a Matérn 3/2 process that is isotropic in points @ `transform`."""
    points = rng.random((count, len(transform)))
    covariance = Matern(3**0.5, nu=1.5)(points @ transform) + noise_std**2 * np.eye(count)
    return Samples(points, np.linalg.cholesky(covariance) @ rng.standard_normal(count), np.zeros(count))


@pytest.mark.parametrize(("smoothness", "nu"), [(0.0, 0.5), (1.0, 2.5)])
@pytest.mark.parametrize("axis_count", [1, 2, 3])
def test_prediction_from_all_samples_equals_dense_kriging(smoothness, nu, axis_count):
    rng = np.random.default_rng(axis_count)
    transform, points = rng.normal(size=(axis_count, axis_count)), rng.random((5, axis_count))
    samples = Samples(rng.random((10, axis_count)), rng.normal(size=10), rng.random(10))
    kernel = 2 * Matern((2 * nu) ** 0.5, nu=nu)
    covariance = kernel(samples.points @ transform) + np.diag(0.1 + 0.5 * samples.noise_variances)
    cross_covariance = kernel(points @ transform, samples.points @ transform)
    weights = np.linalg.solve(covariance, cross_covariance.T).T
    means, variances = KrigingModel(3.0, 2.0, 0.1, 0.5, smoothness, transform).predict(samples, points)
    np.testing.assert_allclose(means, 3 + weights @ (samples.values - 3))
    np.testing.assert_allclose(variances, 2 - np.vecdot(weights, cross_covariance))


@pytest.mark.parametrize("axis_count", [1, 2, 3])
def test_likelihood_gradient_equals_finite_differences(axis_count):
    rng = np.random.default_rng(0)
    samples = draw_samples(rng, 60, 3 * np.eye(axis_count))._replace(noise_variances=0.01 * rng.random(60))
    likelihood = local_kriging._Likelihood(samples, np.ones(axis_count), local_kriging.RESIDUAL_DOF)
    parameters = likelihood.get_parameters(None)
    parameters += 0.3 * rng.standard_normal(len(parameters))
    likelihood.select_neighbours(parameters)
    differences = [
        likelihood._evaluate(parameters + step)[0] - likelihood._evaluate(parameters - step)[0]
        for step in 1e-5 * np.eye(len(parameters))
    ]
    np.testing.assert_allclose(likelihood._evaluate(parameters)[1], np.divide(differences, 2e-5), atol=1e-4)


@pytest.mark.parametrize("angle", [0, 20, 45, 110])
def test_fit_recovers_direction_and_ratio_of_anisotropy(angle):
    direction = np.array([np.cos(np.radians(angle)), np.sin(np.radians(angle))])
    transform = np.column_stack([2 * direction, 8 * direction[::-1] * [-1, 1]])
    model = fit_kriging(draw_samples(np.random.default_rng(angle), 400, transform))
    directions, inverse_ranges, _ = np.linalg.svd(model.transform)
    assert inverse_ranges[0] / inverse_ranges[1] == pytest.approx(4, rel=0.3)
    assert abs(directions[:, 1] @ direction) > np.cos(np.radians(6))


def test_small_isotropic_surveys_stay_isotropic():
    models = [fit_kriging(draw_samples(np.random.default_rng(seed), 40, 5 * np.eye(2))) for seed in range(20)]
    assert sum(np.linalg.cond(model.transform) > 1.001 for model in models) <= 1


@settings(max_examples=15, deadline=None, derandomize=True)
@given(SEEDS, st.integers(0, 10), st.sampled_from([8, 1e3, 1e30]), st.integers(1, 3))
def test_screen_finds_exactly_the_spikes(seed, spike_count, height, axis_count):
    rng = np.random.default_rng(seed)
    samples = draw_samples(rng, 200, 3 * np.eye(axis_count))
    rows = np.sort(rng.choice(200, spike_count, replace=False))
    samples.values[rows] += height * rng.uniform(1, 1.4, spike_count) * rng.choice([-1, 1])
    screening = screen_samples(samples)
    assert screening.outlier_rows.tolist() == rows.tolist()
    assert not len(screening.peak_rows)


@pytest.mark.parametrize("spike_count", [2, 3, 4])
def test_adjacent_spikes_do_not_protect_each_other(spike_count):
    samples = draw_samples(np.random.default_rng(spike_count), 200, 3 * np.eye(2))
    rows = np.sort(cdist([[0.5, 0.5]], samples.points)[0].argsort()[:spike_count])
    samples.values[rows] += 30
    assert screen_samples(samples).outlier_rows.tolist() == rows.tolist()


def test_readings_at_a_front_are_no_outliers():
    rng = np.random.default_rng(0)
    points = rng.random((250, 2))
    values = 5.0 * (points @ [1, 0.3] > 0.6) + points[:, 1] + 0.02 * rng.standard_normal(250)
    assert not len(screen_samples(Samples(points, values, np.zeros(250))).outlier_rows)


def test_skewed_values_and_reported_noise_are_no_outliers():
    rng = np.random.default_rng(0)
    points, values, _ = draw_samples(rng, 300, 6 * np.eye(2), 0.2)
    assert stats.skew(np.exp(values)) > 1.5
    assert not len(screen_samples(Samples(points, np.exp(values), np.zeros(300))).outlier_rows)
    stds = np.where(np.arange(300) < 10, 50.0, 0.0)
    noisy_samples = Samples(points, values + stds * rng.standard_normal(300), stds**2)
    assert not len(screen_samples(noisy_samples).outlier_rows)


def test_spike_is_found_among_integers_that_are_mostly_equal():
    points = np.random.default_rng(0).random((300, 2))
    values = np.rint(20 + 3 * points[:, 0])
    values[7] = 85
    assert screen_samples(Samples(points, values, np.zeros(300))).outlier_rows.tolist() == [7]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(SEEDS, st.integers(0, 30), st.integers(0, 8), st.integers(1, 3))
def test_matched_boxes_equal_exhaustive_search(seed, point_count, box_count, axis_count):
    rng = np.random.default_rng(seed)
    points, lower = rng.integers(0, 5, (point_count, axis_count)), rng.integers(0, 5, (box_count, axis_count))
    upper = lower + rng.integers(0, 3, lower.shape)
    entries = [(*low, *high, 0.0) for low, high in zip(lower, upper, strict=True)]
    expected = np.argwhere(((points[:, None] >= lower) & (points[:, None] <= upper)).all(axis=2))
    assert sorted(np.transpose(match_boxes(points, entries)).tolist()) == expected.tolist()


@pytest.mark.parametrize(("track_count", "expected_kind"), [(1, "outlier_rows"), (2, "peak_rows")])
def test_burst_is_rejected_unless_the_next_track_confirms_it(track_count, expected_kind):
    rng = np.random.default_rng(0)
    points = np.column_stack([np.repeat(np.arange(8) / 8, 50), np.tile(np.arange(50) / 50, 8)])
    values = np.sin(5 * points[:, 0]) * np.cos(4 * points[:, 1]) + 0.03 * rng.standard_normal(400)
    rows = np.add.outer(170 + 50 * np.arange(track_count), np.arange(9)).ravel()
    values[rows] += rng.uniform(20, 25, len(rows))
    screening = screen_samples(Samples(points, values, np.zeros(400)))
    assert getattr(screening, expected_kind).tolist() == rows.tolist()


def test_neighbours_on_a_grid_do_not_depend_on_rounding_errors():
    points = 0.1 * np.indices((12, 12)).reshape(2, -1).T
    samples = local_kriging.Samples(points, np.sin(points @ [3.0, 1.0]), np.zeros(len(points)))
    likelihood = local_kriging._Likelihood(samples, np.ones(2), local_kriging.RESIDUAL_DOF)
    parameters, objectives = np.array([0, -3, 0, 1, 0.3, 0.2, 0.1]), []
    for error in 0, 1e-13:
        likelihood.select_neighbours(parameters + error)
        objectives.append(likelihood._evaluate(parameters).objective)
    assert objectives[0] == pytest.approx(objectives[1], abs=1e-9)
