"""Tests of maps from peaks, rare detections, unequal noise, stations and rotated fields."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.transform import Rotation

import swarmsbl
from swarmsbl.agents.model_selection import local_fit

pytestmark = pytest.mark.usefixtures("coarse_map_gap")

TEST_POINTS = np.random.default_rng(99).uniform(0, 50, (800, 2))


def evaluate_field(points):
    return 20 + 2 * np.sin(points[:, 0] / 8) + 2 * np.cos(points[:, 1] / 7 + points[:, 0] / 20)


def map_readings(points, values, std=None, overrides=None, out=None):
    """Return the result of two agents in memory."""
    table = pd.DataFrame({"x": points[:, 0], "y": points[:, 1], "v": values, "s": std})
    survey = {"files": [table.dropna(axis=1)], "value": ["v"]} | ({} if std is None else {"std": "s"})
    result = swarmsbl.run(
        {"survey": survey, "swarm": {"agents": 2}}, overrides or {}, in_memory=True, out=out
    )
    assert result.status == "ok", result.error
    return result


def compute_rmse(result, field=evaluate_field, points=TEST_POINTS):
    return np.sqrt(np.mean((result.get_field_map().predict_mean(points) - field(points)) ** 2))


def sample_field(seed, count=200, noise_std=0.1, field=evaluate_field):
    rng = np.random.default_rng(seed)
    points = rng.uniform(0, 50, (count, 2))
    return points, field(points) + noise_std * rng.standard_normal(count)


def test_narrow_peak_stays_and_leaves_the_distant_map_unchanged(tmp_path):
    def evaluate_plume(points):
        return evaluate_field(points) + 150 * np.exp(-np.sum((points - 25) ** 2, axis=1) / 8)

    points, values = sample_field(0, field=evaluate_plume)
    result = map_readings(points, values, out=tmp_path)
    assert "wild" not in result.chosen["estimator"]
    top_rows = values.argsort()[-3:]
    np.testing.assert_allclose(result.predict(points[top_rows])[0], values[top_rows], rtol=0.05)
    assert result.predict(TEST_POINTS)[0].max() < 1.05 * values.max()
    distant_points = TEST_POINTS[np.linalg.norm(TEST_POINTS - 25, axis=1) > 14]
    clean_rmse = compute_rmse(map_readings(*sample_field(0)), points=distant_points)
    assert compute_rmse(result, points=distant_points) < 1.3 * clean_rmse
    np.testing.assert_allclose(swarmsbl.open_result(tmp_path).predict(points), result.predict(points))


def test_tall_peak_with_wide_flanks_does_not_widen_the_prior():
    def evaluate_plume(points):
        return evaluate_field(points) + 100 * np.exp(-np.sum((points - 25) ** 2, axis=1) / 25)

    result = map_readings(*sample_field(2, field=evaluate_plume))
    distant_points = TEST_POINTS[np.linalg.norm(TEST_POINTS - 25, axis=1) > 18]
    assert compute_rmse(result, evaluate_plume, distant_points) < 0.15  # the noise is 0.1


def test_tall_ridge_is_followed_between_its_readings():
    def evaluate_ridge(points):
        return 10 * np.exp(-(((points @ [1, 0.4] - 35) / 2) ** 2))

    assert compute_rmse(map_readings(*sample_field(1, 300, 0.01, evaluate_ridge)), evaluate_ridge) < 0.4


def test_spike_that_is_kept_on_request_changes_only_its_surroundings():
    points, values = sample_field(1)
    clean_rmse = compute_rmse(map_readings(points, values))
    values[0] += 100
    result = map_readings(points, values, overrides={"estimator.wild": []})
    assert result.predict(points[:1])[0] == pytest.approx(values[0], rel=0.05)
    distant_points = TEST_POINTS[np.linalg.norm(TEST_POINTS - points[0], axis=1) > 10]
    assert compute_rmse(result, points=distant_points) < 1.2 * clean_rmse


@pytest.mark.parametrize("floor", [0.0, 0.5])
@pytest.mark.parametrize("is_clustered", [False, True])
def test_rare_detections_stay_in_the_map(floor, is_clustered):
    points, _ = sample_field(2)
    rows = np.linalg.norm(points - 20, axis=1).argsort()[:8] if is_clustered else np.arange(8)
    values = np.full(len(points), floor)
    values[rows] += 1
    result = map_readings(points, values)
    means = result.predict(points)[0] - floor
    assert "wild" not in result.chosen["estimator"]
    assert means[rows].mean() > 0.8
    assert np.abs(np.delete(means, rows)).mean() < 0.1


def test_lone_detection_leaves_the_distant_map_unchanged():
    points, _ = sample_field(2)
    values = np.where(np.arange(len(points)) == 5, 8731.0, 7.0)
    result = map_readings(points, values)
    assert result.predict(points[5:6])[0] == pytest.approx(8731, rel=0.01)
    distant_points = TEST_POINTS[np.linalg.norm(TEST_POINTS - points[5], axis=1) > 10]
    np.testing.assert_allclose(result.predict(distant_points)[0], 7, rtol=0.01)


def sample_tracks(field):
    """Return 600 readings of `field` on 10 tracks along x."""
    points = np.stack(np.meshgrid(np.linspace(0, 50, 60), np.arange(2.5, 50, 5)), axis=-1).reshape(-1, 2)
    return points, field(points) + 0.02 * np.random.default_rng(0).standard_normal(len(points))


def test_front_across_tracks_is_not_smeared_along_the_background_trend():
    def evaluate_front(points):
        return 5.0 * ((points - 30) @ [0.6, 0.8] > 0) + points[:, 1] / 50

    result = map_readings(*sample_tracks(evaluate_front))
    assert compute_rmse(result, evaluate_front) < 0.5


def test_plateau_is_filled_between_tracks():
    def evaluate_plateau(points):
        return 10 + 5.0 * (np.abs(points - 25).max(axis=1) < 6)

    midpoints = np.array([[22, 25], [25, 25], [28, 25]])
    assert map_readings(*sample_tracks(evaluate_plateau)).predict(midpoints)[0].min() > 14


@pytest.mark.parametrize("side_count", [14, 16])
def test_noise_free_grid_that_varies_along_one_axis_keeps_its_readings(side_count):
    def evaluate_wave(points):
        return np.sin(0.12 * points[:, 0])

    points = np.stack(np.meshgrid(*2 * [np.linspace(0, 50, side_count)]), axis=-1).reshape(-1, 2)
    result = map_readings(points, evaluate_wave(points))
    assert not result.outliers
    assert compute_rmse(result, evaluate_wave) < 0.01


def test_mostly_zero_transects_give_no_values_beyond_the_readings():
    x, y = np.meshgrid(np.linspace(0, 50, 40), [0, 1, 20, 22, 50])
    values = np.zeros(x.size)
    values[[117, 118, 119, 159, 30]] = 40, 700, 1800, 2500, 3
    result = map_readings(np.column_stack([x.ravel(), y.ravel()]), values)
    means = result.predict(TEST_POINTS)[0]
    assert "wild" not in result.chosen["estimator"]
    assert means.max() < values.max()
    assert means.mean() < 0.1 * values.max()


def test_readings_that_report_a_large_noise_do_no_harm():
    ratios = []
    for seed in range(2):
        std = np.where(np.arange(240) < 80, 0.05, 30.0)
        points, values = sample_field(seed, 240, std)
        precise_rmse = compute_rmse(map_readings(points[:80], values[:80], std[:80]))
        ratios.append(compute_rmse(map_readings(points, values, std)) / precise_rmse)
    assert np.median(ratios) < 1.1


def test_repeats_count_only_if_their_errors_are_independent():
    rng = np.random.default_rng(3)
    stations, counts = rng.uniform(0, 50, (120, 2)), np.where(np.arange(120) % 3, 1, 40)
    rows = np.repeat(np.arange(120), counts)
    errors, biases = rng.standard_normal(len(rows)), rng.standard_normal(120)

    def compute_ratio_to_means(reading_errors):
        repeats = map_readings(stations[rows], evaluate_field(stations[rows]) + reading_errors)
        means = map_readings(stations, evaluate_field(stations) + np.bincount(rows, reading_errors) / counts)
        return compute_rmse(repeats) / compute_rmse(means)

    assert compute_ratio_to_means(errors) < 0.8
    assert compute_ratio_to_means(biases[rows] + 0.1 * errors) == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("seed", range(3))
def test_map_passes_through_few_precise_stations(seed):
    rng = np.random.default_rng(seed)
    stations, means = rng.uniform(0, 50, (8, 2)), rng.normal(20, 2, 8)
    result = map_readings(np.repeat(stations, 100, axis=0), np.repeat(means, 100) + rng.normal(0, 0.05, 800))
    assert np.abs(result.predict(stations)[0] - means).max() < 0.15


def test_rotated_field_is_mapped_as_well_as_an_aligned_one_and_its_settings_reproduce_it():
    def evaluate_ridges(points):
        along, across = points.T
        return np.sin(across / 2) + np.cos(across / 3.3 + along / 25) + np.sin(along / 18)

    rotation = Rotation.from_euler("z", 35, degrees=True).as_matrix()[:2, :2].T
    inner_points, ratios = TEST_POINTS @ rotation, []
    for seed in range(2):
        points, values = sample_field(seed, 150, field=evaluate_ridges)
        aligned_rmse = compute_rmse(map_readings(points, values), evaluate_ridges)
        result = map_readings(points := points @ rotation, values)
        ratios.append(
            compute_rmse(result, lambda _: evaluate_ridges(TEST_POINTS), inner_points) / aligned_rmse
        )
    assert np.median(ratios) < 1.1
    assert result.chosen["basis"]["angle"] == pytest.approx(35, abs=5)
    settings = {
        f"{table}.{key}": value for table, keys in result.chosen.items() for key, value in keys.items()
    }
    means, stds = result.predict(inner_points)
    rerun_means = map_readings(points, values, overrides=settings).predict(inner_points)[0]
    assert np.sqrt(np.mean(((rerun_means - means) / stds) ** 2)) < 0.3


def test_angle_without_width_is_rejected():
    with pytest.raises(swarmsbl.BadInput, match=r"basis\.angle needs basis\.width"):
        map_readings(*sample_field(0, 20), overrides={"basis.angle": 30})


def test_dense_noise_free_survey_gains_from_finer_cells(monkeypatch):
    points, values = sample_field(5, 6000, 0)
    rmse = compute_rmse(map_readings(points, values))
    monkeypatch.setattr(local_fit, "_MAX_BIAS_RATIO", np.inf)
    assert rmse < 0.9 * compute_rmse(map_readings(points, values))


def test_coarsest_rounding_has_honest_error_bars():
    points, values = sample_field(6)
    means, stds = map_readings(points, values, overrides={"consensus.rounding": 0.9}).predict(TEST_POINTS)
    assert np.mean(np.abs(means - evaluate_field(TEST_POINTS)) < 1.96 * stds) > 0.9


def test_two_extreme_neighbours_are_kept_and_named():
    points, values = sample_field(7)
    points[1], values[:2] = points[0] + 1.5, (900, 400)
    result = map_readings(points, values)
    (warning,) = result.warnings
    assert "keeps 2 extreme reading(s)" in warning
    assert "row 1;" in warning
    assert result.predict(points[:2])[0] == pytest.approx([900, 400], rel=0.05)


def test_extreme_station_that_its_repeats_confirm_is_kept():
    stations, means = sample_field(8, 25)
    means[3] += 60
    noise = np.random.default_rng(8).normal(0, 0.1, 25 * 12)
    result = map_readings(np.tile(stations, (12, 1)), np.tile(means, 12) + noise)
    assert not result.outliers
    np.testing.assert_allclose(result.predict(stations)[0], means, atol=0.7)
