"""Tests of the field's own standard deviation, and of the probability that it exceeds a threshold."""

import os

import numpy as np
import pytest
from exceedance import LIMIT_QUANTILES, build_survey, predict_with_swarm
from scipy import stats

import swarmsbl

pytestmark = pytest.mark.usefixtures("coarse_map_gap")

RNG = np.random.default_rng(0)
POINTS = RNG.random((150, 2))


def map_values(points, values, overrides=None, **survey):
    table = np.column_stack([points, values])
    return swarmsbl.map_survey(
        table, overrides={"swarm.agents": 1} | (overrides or {}), in_memory=True, **survey
    )


def predict_layers(result, points, *thresholds):
    return result.get_field_map().predict_layers(np.asarray(points, float), None, thresholds)


def test_points_given_90_percent_exceed_that_often():
    outcomes = []
    for kind in ("smooth", "rough", "noisy", "log-normal"):
        *survey, truth = build_survey(kind, seed=50)
        limits = np.quantile(truth, LIMIT_QUANTILES)
        probabilities = predict_with_swarm(kind, *survey, limits)
        outcomes.append((truth > limits[:, None])[np.abs(probabilities - 0.9) < 0.05].mean())
    assert np.mean(outcomes) == pytest.approx(0.9, abs=0.025)  # single fields scatter by about 0.04


def test_field_std_excludes_the_sensor_noise():
    points = RNG.random((600, 2))
    layers = predict_layers(map_values(points, 10 * points[:, 0] + RNG.normal(0, 1, 600)), POINTS, 5.0)
    assert np.median(layers["std"]) > 0.9
    assert np.median(layers["field_std"]) < 0.3
    np.testing.assert_allclose(layers["p_above_5"], stats.norm.sf(5, layers["mean"], layers["field_std"]))


def test_log_transform_gives_the_probabilities_of_a_map_of_logarithms():
    log_values = 3 * POINTS[:, 0] + np.sin(5 * POINTS[:, 1]) + RNG.normal(0, 0.3, 150)
    result = map_values(POINTS, np.exp(log_values), transform="log")
    layers = predict_layers(result, POINTS, 5.0, 0.0, -1.0)
    expected = map_values(POINTS, log_values).predict_exceedance(POINTS, np.log(5))
    np.testing.assert_allclose(layers["p_above_5"], expected, atol=0.05)
    assert (layers["p_above_0"] == 1).all()
    assert (layers["p_above_-1"] == 1).all()
    assert 0.05 < np.median(layers["field_std"] / layers["mean"]) < 0.25


def test_narrow_peak_exceeds_only_where_it_was_read():
    points = np.vstack([POINTS, RNG.normal(0.5, 0.004, (4, 2))])
    result = map_values(points, RNG.normal(10, 1, 154) + np.r_[np.zeros(150), 900, 700, 500, 300])
    assert result.get_field_map().predictor.model.anchors
    probabilities = result.predict_exceedance([points[150], [0.1, 0.1]], 200)
    assert probabilities[0] > 0.9
    assert probabilities[1] < 0.01


def test_constant_field_has_no_undefined_probability():
    layers = predict_layers(map_values(POINTS[:20], np.full(20, 7.0)), POINTS, 6.0, 7.0, 8.0)
    assert np.allclose(layers["p_above_6"], 1)
    assert np.allclose(layers["p_above_8"], 0)
    assert np.isfinite(layers["p_above_7"]).all()


def test_private_map_counts_the_added_noise_as_uncertainty(monkeypatch):
    monkeypatch.setattr(os, "urandom", np.random.default_rng(0).bytes)
    points = RNG.uniform(0, 10, (3000, 2))
    settings = {"swarm.agents": 2, "basis.region": [[0, 10], [0, 10]], "basis.width": 1.0}
    settings |= {"privacy.epsilon": 1, "privacy.value_range": [-2, 2]}
    result = map_values(points, np.sin(points[:, 0] / 2) + RNG.normal(0, 0.02, 3000), settings)
    layers = predict_layers(result, points[:500], 0.0)
    scores = (layers["mean"] - np.sin(points[:500, 0] / 2)) / layers["field_std"]
    assert 0.5 < np.sqrt(np.mean(scores**2)) < 1.5
    assert np.isfinite(result.to_xarray(cell_size=2)["field_std"]).all()


@pytest.mark.filterwarnings("error")
def test_point_estimate_has_no_data_for_its_errors():
    result = swarmsbl.run("sinc", {"swarm.agents": 3, "estimator.method": "diffusion"}, in_memory=True)
    dataset = result.to_xarray(threshold=0, cell_size=4)
    assert dataset["mean"].notnull().all()
    assert all(dataset[name].isnull().all() for name in ("std", "field_std", "p_above_0"))
