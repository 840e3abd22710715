"""Tests of distributed model selection on fields with a known ground truth."""

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter
from scipy.spatial.distance import cdist

from swarmsbl.agents.learning.fmlm.solve import fmlm
from swarmsbl.agents.learning.maps import local_kriging, prior
from swarmsbl.agents.learning.maps.binning import Observations
from swarmsbl.agents.learning.maps.bound import MAX_SIGNAL_VARIANCE_RATIO, compute_squared_basis_sum
from swarmsbl.agents.model_selection import cell_tree, level_selection
from swarmsbl.agents.model_selection.config import ModelConfig
from swarmsbl.agents.model_selection.payloads import CellSums, Compact
from swarmsbl.agents.model_selection.reading_review import ReviewSettings
from swarmsbl.agents.model_selection.selection import select_model
from swarmsbl.protocols.core.errors import Refusal
from swarmsbl.protocols.link.settings import EndpointSettings
from swarmsbl.protocols.plugins.registry import PROTOCOLS
from swarmsbl.protocols.simulation.network import MemoryNetwork

UNIT_SQUARE = ((0.0, 1.0), (0.0, 1.0))
TEST_POINTS = np.random.default_rng(99).random((600, 2))


def evaluate_smooth_field(points):
    """Return a sum of two plane waves at `points`."""
    x, y = points.T[:2]
    return np.sin(7 * x + 2 * y) + np.cos(3 * x - 8 * y)


def evaluate_rough_field(points, seed=0, length_scale=0.3):
    """Return a draw of a Gaussian process at `points`, approximated by random Fourier features."""
    rng = np.random.default_rng(seed + 50)
    frequencies = (
        rng.standard_normal((points.shape[1], 500)) / np.abs(rng.standard_normal(500)) / length_scale
    )
    return np.cos(points @ frequencies + rng.uniform(0, 2 * np.pi, 500)).sum(axis=1) / np.sqrt(250)


def sample_readings(field, count=120, noise=0.1, seed=0, axis_count=2):
    """Return `count` uniform random points and the values of `field` there, with noise of std `noise`."""
    rng = np.random.default_rng(seed)
    points = rng.random((count, axis_count))
    return points, field(points) + noise * rng.standard_normal(count)


def predict_by_kriging(points, values, test_points, noise=0.1, length_scale=0.3):
    """Return the kriging mean at `test_points` with the true kernel, which is optimal in expectation."""
    kernel = np.exp(-cdist(points, points) / length_scale) + noise**2 * np.eye(len(points))
    return np.exp(-cdist(test_points, points) / length_scale) @ np.linalg.solve(kernel, values)


class FittedMap(NamedTuple):
    """The first agent's fitted map and agreement count, and the model that each agent selected."""

    predictor: object
    posterior: object
    agreement_count: int
    models: list

    @property
    def model(self):
        return self.predictor.model

    def predict(self, points=TEST_POINTS):
        return self.predictor.predict(self.posterior, points)

    def compute_rmse(self, field, points=TEST_POINTS):
        """Return the RMSE of the predicted mean against `field` at `points`."""
        return compute_rms(self.predictor.mean(self.posterior, points) - field(points))

    def compute_coverage(self, field, points=TEST_POINTS, noise=0.1):
        """Return the fraction of noisy readings of `field` at `points` within the 95% interval."""
        mean, std = self.predict(points)
        readings = field(points) + noise * np.random.default_rng(1).standard_normal(len(points))
        return np.mean(np.abs(mean - readings) < 1.96 * std)


def fit_map(points, values, std=None, times=None, agent_count=4, protocol="tree", **config):
    """Select a model with `config` on a ring of agents that hold consecutive rows, and fit its map."""
    model_config = ModelConfig(**config)
    if "payload" not in config and not model_config.is_grid:
        model_config = replace(model_config, payload=CellSums("auto"))

    review_settings = ReviewSettings(screens_spikes=model_config.outliers != (), detects_faults=True)

    def build_mission(rows):
        def run(swarm):
            readings = Observations(points, values, std, times).select_rows(rows)
            selected_map = yield from select_model(swarm, readings, model_config, False, review_settings)
            return selected_map.predictor, swarm.place.agreement_count

        return run

    ring = [tuple(sorted({(i - 1) % agent_count, (i + 1) % agent_count} - {i})) for i in range(agent_count)]
    endpoint_settings = [
        EndpointSettings(i, agent_count, peers, peers, protocol=protocol) for i, peers in enumerate(ring)
    ]
    missions = [build_mission(rows) for rows in np.array_split(np.arange(len(values)), agent_count)]
    results = [outcome.result for outcome in MemoryNetwork(endpoint_settings, missions).run().values()]
    predictor, agreement_count = results[0]
    posterior = fmlm(
        predictor.statistics,
        predictor.noise_std,
        max_variance=predictor.max_variances,
        start=predictor.initial_gamma,
    )
    return FittedMap(
        predictor, posterior, agreement_count, [agent_predictor.model for agent_predictor, _ in results]
    )


@pytest.fixture
def cell_sums(monkeypatch):
    """The precision of each sum of cells by the first agent's tree, in order."""
    precisions, sum_cells = [], cell_tree.CellTree.sum_cells

    def record_sum(tree, precision):
        if tree._swarm.swarm.me == 0:
            precisions.append(precision)
        return sum_cells(tree, precision)

    monkeypatch.setattr(cell_tree.CellTree, "sum_cells", record_sum)
    return precisions


@cache
def fit_baseline_map():
    """Return the map of the rough field from readings without defects."""
    return fit_map(*sample_readings(evaluate_rough_field))


def compute_baseline_rmse():
    return fit_baseline_map().compute_rmse(evaluate_rough_field)


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


def test_single_sum_matches_kriging_with_true_kernel(cell_sums):
    ratios, coverages = [], []
    for seed in range(4):
        field = partial(evaluate_rough_field, seed=seed)
        points, values = sample_readings(field, seed=seed)
        fitted_map = fit_map(points, values)
        kriging_rmse = compute_rms(predict_by_kriging(points, values, TEST_POINTS) - field(TEST_POINTS))
        ratios.append(fitted_map.compute_rmse(field) / kriging_rmse)
        coverages.append(fitted_map.compute_coverage(field))
        assert len(cell_sums) == seed + 1
        basis_count = fitted_map.predictor.basis.size
        assert len(fitted_map.posterior.support) < 0.4 * basis_count < 0.4 * 10 * len(points)
    assert np.mean(ratios) < 1.04
    assert max(ratios) < 1.1
    assert 0.94 < np.mean(coverages) < 0.98


@pytest.mark.parametrize(("noise", "max_rmse"), [(0.1, 0.08), (0.003, 0.012), (0.0, 0.012)])
def test_smooth_field_error_is_limited_by_noise(noise, max_rmse):
    fitted_map = fit_map(*sample_readings(evaluate_smooth_field, 200, noise))
    assert fitted_map.model.noise_std == pytest.approx(noise, rel=0.25, abs=2e-3)
    assert fitted_map.compute_rmse(evaluate_smooth_field) < max_rmse
    assert fitted_map.compute_coverage(evaluate_smooth_field, noise=noise) > 0.9


def test_predictive_std_follows_local_roughness():
    def evaluate_field(points):
        return evaluate_rough_field(points, length_scale=0.1) * np.where(points[:, 0] < 0.5, 0.1, 1)

    fitted_map = fit_map(*sample_readings(evaluate_field, 300, 0.01))
    west, east = TEST_POINTS[TEST_POINTS[:, 0] < 0.3], TEST_POINTS[TEST_POINTS[:, 0] > 0.7]
    assert fitted_map.predict(east)[1].mean() > 4 * fitted_map.predict(west)[1].mean()
    assert fitted_map.compute_coverage(evaluate_field, east, 0.01) > 0.9
    assert fitted_map.compute_coverage(evaluate_field, west, 0.01) > 0.9


def test_rough_strip_gets_wide_intervals_and_no_outliers():
    def evaluate_field(points):
        return evaluate_rough_field(points, length_scale=0.05) * np.where(points[:, 0] > 0.8, 1, 0.1)

    fitted_map = fit_map(*sample_readings(evaluate_field, 200, 0.01))
    assert fitted_map.compute_coverage(evaluate_field, TEST_POINTS[TEST_POINTS[:, 0] > 0.85], 0.01) > 0.9
    assert not fitted_map.model.wild


def test_intervals_are_calibrated_with_12_readings():
    coverages = []
    for seed in range(6):
        field = partial(evaluate_rough_field, seed=seed)
        coverages.append(fit_map(*sample_readings(field, 12, seed=seed)).compute_coverage(field))
    assert np.mean(coverages) > 0.92


def test_partly_duplicated_rows_keep_accuracy():
    points, values = sample_readings(evaluate_rough_field)
    fitted_map = fit_map(np.vstack([points, points[:40]]), np.append(values, values[:40]))
    assert fitted_map.predict()[1].mean() == pytest.approx(fit_baseline_map().predict()[1].mean(), rel=0.05)
    assert fitted_map.compute_rmse(evaluate_rough_field) < 1.05 * compute_baseline_rmse()


@settings(max_examples=4, phases=[Phase.generate], deadline=None)
@given(st.integers(0, 99), st.integers(1, 7), st.integers(1, 3), st.booleans())
def test_map_is_bit_identical_for_any_sharing_of_readings(seed, agent_count, axis_count, has_std):
    rng = np.random.default_rng(seed)
    points, values = sample_readings(evaluate_rough_field, 25, seed=seed, axis_count=axis_count)
    points[:8] = points[0] + 1e-3 * rng.standard_normal((8, axis_count))
    readings = Observations(points, values, rng.uniform(0.05, 0.5, 25) if has_std else None)
    expected = fit_map(*readings, agent_count=2)
    shuffled = fit_map(*readings.select_rows(rng.permutation(25)), agent_count=agent_count)
    np.testing.assert_array_equal(shuffled.predict(points), expected.predict(points))


def test_noise_is_estimated_from_repeated_readings_at_stations():
    rng = np.random.default_rng(0)
    points = np.repeat(rng.random((60, 2)), 5, axis=0)
    fitted_map = fit_map(points, evaluate_smooth_field(points) + 0.1 * rng.standard_normal(300))
    assert fitted_map.model.noise_std == pytest.approx(0.1, rel=0.15)


def test_widths_are_anisotropic_only_for_anisotropic_field():
    width_x, width_y = fit_map(*sample_readings(lambda points: np.sin(15 * points[:, 0]))).predictor.width
    assert width_y > 3 * width_x
    assert len(set(fit_baseline_map().predictor.width)) == 1


def test_finer_level_is_summed_only_for_detailed_field(monkeypatch):
    monkeypatch.setattr(level_selection, "INITIAL_BASIS_COUNT", 100)
    detailed = fit_map(*sample_readings(evaluate_rough_field, 1200))
    smooth = fit_map(*sample_readings(evaluate_smooth_field, 1200, noise=1.0))
    assert smooth.agreement_count < detailed.agreement_count
    assert 2 < smooth.predictor.width[0] / detailed.predictor.width[0] < 4


def test_autocorrelated_track_noise_keeps_error_bounded():
    track_position = np.linspace(0, 1, 3000)
    points = np.column_stack([np.abs(12 * track_position % 2 - 1), track_position])
    drift = lfilter([0.3 * np.sqrt(1 - 0.98**2)], [1, -0.98], np.random.default_rng(0).standard_normal(3000))
    fitted_map = fit_map(points, evaluate_smooth_field(points) + drift, max_selected_bases=1000)
    assert fitted_map.compute_rmse(evaluate_smooth_field) < 0.4
    assert fitted_map.compute_coverage(evaluate_smooth_field, noise=0.3) > 0.8


def test_finest_level_does_not_overfit_detail_along_track(monkeypatch):
    track_position = np.linspace(0, 1, 3000)
    points = np.column_stack([np.abs(6 * track_position % 2 - 1), track_position])
    values = evaluate_smooth_field(points) + 0.3 * np.sin(150 * track_position)
    monkeypatch.setattr(local_kriging, "MIN_ANISOTROPY_CHI_SQUARE", 1e9)  # narrower bases resolve the detail
    bounded_rmse = fit_map(points, values, max_selected_bases=200).compute_rmse(evaluate_smooth_field)
    monkeypatch.setattr(prior, "MAX_GAIN", 1e5)
    assert (
        bounded_rmse
        < 0.25
        < fit_map(points, values, max_selected_bases=200).compute_rmse(evaluate_smooth_field)
    )


def build_irregular_survey(name):
    """Return the points and values of the baseline survey with the irregularity called `name`."""
    points, values = sample_readings(evaluate_rough_field)
    stationary_values = values[-1] + 0.1 * np.random.default_rng(2).standard_normal(1000)
    return {
        "duplicated rows": (np.repeat(points, 2, axis=0), np.repeat(values, 2)),
        "duplicated file": (np.tile(points, (2, 1)), np.tile(values, 2)),
        "same file on every agent": (np.tile(points, (4, 1)), np.tile(values, 4)),
        "stationary robot": (
            np.vstack([points, np.tile(points[-1], (1000, 1))]),
            np.append(values, stationary_values),
        ),
        "second site": (np.vstack([points, points[::-1] + 50]), np.append(values, values[::-1] + 3)),
    }[name]


@pytest.mark.parametrize(
    "name",
    ["duplicated rows", "duplicated file", "same file on every agent", "stationary robot", "second site"],
)
def test_irregular_survey_keeps_accuracy(name):
    fitted_map = fit_map(*build_irregular_survey(name))
    assert fitted_map.compute_rmse(evaluate_rough_field) < 1.06 * compute_baseline_rmse()
    assert fitted_map.compute_coverage(evaluate_rough_field) > 0.9
    assert fitted_map.predict()[1].mean() == pytest.approx(fit_baseline_map().predict()[1].mean(), rel=0.05)
    assert not fitted_map.model.wild


@pytest.mark.parametrize("distance", [30, 1e7])
@pytest.mark.parametrize("protocol", ["tree", "chebyshev"])
def test_one_outlier_position_in_28_keeps_accuracy(distance, protocol):
    points, values = sample_readings(evaluate_rough_field, 28)
    baseline_rmse = fit_map(points[1:], values[1:]).compute_rmse(evaluate_rough_field)
    points[0] += distance
    fitted_map = fit_map(points, values, protocol=protocol)
    assert fitted_map.compute_rmse(evaluate_rough_field) < 1.1 * baseline_rmse
    assert fitted_map.agreement_count <= 21


@pytest.mark.parametrize("offsets", [[-15], [1e6], [1e30], [1e30, 1e5], [20, -3000]])
def test_exactly_the_outliers_are_rejected(offsets):
    points, values = sample_readings(evaluate_rough_field)
    values[: len(offsets)] += offsets
    fitted_map = fit_map(points, values)
    assert fitted_map.model.get_outlier_rows(Observations(points, values)).tolist() == [*range(len(offsets))]
    assert fitted_map.compute_rmse(evaluate_rough_field) < 1.05 * compute_baseline_rmse()
    assert not fit_map(points, values, agent_count=1, outliers=()).model.wild


def test_peak_supported_by_two_readings_is_not_outlier():
    points, values = sample_readings(evaluate_rough_field)
    points[1], values[:2] = points[0] + 0.06, (60, 30)
    assert not fit_map(points, values).model.wild


def test_outlier_needs_no_further_sum(cell_sums):
    points, values = sample_readings(evaluate_rough_field, 500, noise=0.5)
    values[0] += 30
    assert fit_map(points, values, max_selected_bases=1500).model.wild
    assert len(cell_sums) == 1


def test_readings_are_weighted_by_noise_std():
    points, values = sample_readings(evaluate_smooth_field, 200, noise=0)
    std = np.where(np.arange(200) < 40, 3.0, 0.05)
    values += std * np.random.default_rng(1).standard_normal(200)
    weighted_rmse = fit_map(points, values, std).compute_rmse(evaluate_smooth_field)
    assert weighted_rmse < 1.1 * fit_map(points[40:], values[40:]).compute_rmse(evaluate_smooth_field)
    assert weighted_rmse < 0.2 * fit_map(points, values).compute_rmse(evaluate_smooth_field)
    grid_config = {"grid": (9, 9), "width": (0.15, 0.15), "region": UNIT_SQUARE}
    unweighted_grid_rmse = fit_map(points, values, **grid_config).compute_rmse(evaluate_smooth_field)
    weighted_grid_rmse = fit_map(points, values, std, **grid_config).compute_rmse(evaluate_smooth_field)
    assert weighted_grid_rmse < 0.3 * unweighted_grid_rmse


def test_underestimated_noise_std_keeps_accuracy():
    points, values = sample_readings(evaluate_rough_field, noise=0.3)
    std = np.where(np.arange(120) % 4, 1e-2, 1e-5)
    baseline_rmse = fit_map(points, values).compute_rmse(evaluate_rough_field)
    assert fit_map(points, values, std).compute_rmse(evaluate_rough_field) < 1.03 * baseline_rmse
    assert fit_map(points, values, noise_std=0.001).compute_rmse(evaluate_rough_field) < 1.03 * baseline_rmse


@pytest.mark.parametrize("depth", [1.0, 1e-3, 1e3])
def test_third_coordinate_may_have_any_scale(depth):
    def evaluate_field(points):
        return np.sin(3 * points[:, 0] + 4 * points[:, 2] / depth) + np.cos(3 * points[:, 1])

    points = np.random.default_rng(0).random((400, 3)) * [1, 1, depth]
    values = evaluate_field(points) + 0.1 * np.random.default_rng(1).standard_normal(400)
    fitted_map = fit_map(points[:150], values[:150], max_selected_bases=700)
    assert fitted_map.compute_rmse(evaluate_field, points[150:]) < 0.12
    assert fitted_map.compute_coverage(evaluate_field, points[150:]) > 0.9


def test_unsampled_region_reverts_to_mean_with_wider_intervals():
    _, values = sample_readings(evaluate_rough_field)
    mean, std = fit_baseline_map().predict(TEST_POINTS + np.array([1.0, 0]))
    far_mask = TEST_POINTS[:, 0] > 0.7
    assert np.abs(mean[far_mask] - values.mean()).max() < 0.3 * values.std()
    assert std[far_mask].min() > max(0.8 * values.std(), 1.5 * fit_baseline_map().predict()[1].mean())


def test_predictions_are_clipped_only_for_nonnegative_field():
    points, values = sample_readings(evaluate_smooth_field)
    assert fit_map(points, np.maximum(values, 0)).predict()[0].min() == 0
    assert fit_baseline_map().predict()[0].min() < 0


def test_prior_variance_is_bounded_for_wide_configured_basis():
    points, values = sample_readings(lambda points: ((points - 0.4) ** 2).sum(axis=1), noise=1e-3)
    model = fit_map(points, values, grid=(4, 4), width=(2.0, 2.0), region=UNIT_SQUARE).model
    signal_variance = model.max_variance * compute_squared_basis_sum(model.basis)
    assert signal_variance < 1.3 * MAX_SIGNAL_VARIANCE_RATIO * values.var()


@pytest.mark.parametrize("protocol", PROTOCOLS.list_builtin_names())
def test_every_protocol_gives_same_model_and_map(protocol):
    fitted_map = fit_map(*sample_readings(evaluate_rough_field), protocol=protocol, payload=Compact("auto"))
    assert len({repr(model) for model in fitted_map.models}) == 1
    # The baseline is fitted from its cells, whose Gaussians are truncated unlike those in the summed entries.
    np.testing.assert_allclose(fitted_map.predict(), fit_baseline_map().predict(), atol=5e-4)


def test_fully_configured_basis_needs_one_sum():
    fitted_map = fit_map(
        *sample_readings(evaluate_smooth_field), grid=(9, 9), width=(0.15, 0.15), region=UNIT_SQUARE
    )
    assert fitted_map.agreement_count == 1
    assert fitted_map.model.noise_std == pytest.approx(0.1, rel=0.3)


def test_binning_keeps_accuracy_for_configured_width():
    points, values = sample_readings(evaluate_smooth_field, 2000, 0.01)
    fitted_map = fit_map(points, values, agent_count=1, width=(0.15, 0.15))
    assert fitted_map.compute_rmse(evaluate_smooth_field) < 0.02


def test_configured_values_are_preserved():
    readings = sample_readings(evaluate_smooth_field, 60)
    single_level_map = fit_map(*readings, width=(0.2, 0.3))
    assert (single_level_map.model.levels, single_level_map.model.lattice.width) == (1, (0.2, 0.3))
    assert single_level_map.compute_rmse(evaluate_smooth_field) < 0.3
    assert fit_map(*readings, width=(0.05, 0.05), levels=3).predictor.basis.level_indices.max() == 2
    grid_model = fit_map(*readings, grid=(11, 21), region=UNIT_SQUARE).model
    assert grid_model.lattice.step == (0.1, 0.05)
    assert grid_model.levels > 1
    two_level_map = fit_map(*readings, grid=(11, 11), width=(0.1, 0.1), levels=2)
    assert two_level_map.compute_rmse(evaluate_smooth_field) < 0.3
    assert fit_map(*readings, noise_std=0.123).model.noise_std == 0.123
    assert np.isinf(fit_map(*readings, max_variance=np.inf).predictor.max_variances).all()
    assert fit_map(*readings, constant=False).predict(TEST_POINTS + 99)[0].tolist() == [0] * len(TEST_POINTS)


@settings(max_examples=3, phases=[Phase.generate])
@given(st.integers(0, 99), st.integers(-6, 6), st.integers(-9, 9), st.floats(-1e6, 1e6), st.floats(-1e7, 0))
def test_map_is_invariant_to_units_and_offsets(
    seed, length_exponent, value_exponent, position_offset, value_offset
):
    length_scale, value_scale = 10.0**length_exponent, 10.0**value_exponent
    points, values = sample_readings(lambda points: np.sin(4 * points.sum(axis=1)), 50, seed=seed)
    mean, std = fit_map(points, values).predict(points)
    transformed_points = (points + position_offset) * length_scale
    transformed_map = fit_map(transformed_points, (values + value_offset) * value_scale)
    transformed_mean, transformed_std = transformed_map.predict(transformed_points)
    # The maps differ slightly, because the lattice stays anchored at the origin.
    assert compute_rms(transformed_mean / value_scale - value_offset - mean) < 0.04
    assert compute_rms(transformed_std) / value_scale == pytest.approx(compute_rms(std), rel=0.2)


@pytest.mark.parametrize(
    ("count", "scale", "config", "message"),
    [
        (0, 1, {}, "No agent has any readings"),
        (0, 1, {"grid": (3, 3), "width": (1.0, 1.0), "region": UNIT_SQUARE}, "No agent has any readings"),
        (2, 1, {}, "at least 3 readings"),
        (20, 1e200, {}, "overflow"),
        (20, 1, {"width": (1e-12, 1e-12)}, "Set a larger basis.width"),
        (20, 1, {"memory_bytes": 1e5}, "GB in each agent"),
        (20, 1, {"grid": (5, 5), "width": (0.01, 0.01), "levels": 2}, "Set only one"),
        (20, 1, {"levels": 3, "max_variance": (1.0, 2.0)}, "2 bounds for 3 levels"),
    ],
)
def test_invalid_data_or_config_is_rejected(count, scale, config, message):
    points, values = sample_readings(evaluate_smooth_field, count)
    with pytest.raises(Refusal, match=message):
        fit_map(points, scale * values, **config)
