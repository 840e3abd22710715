"""Tests of `survey.transform`: maps on logarithms, and the rejection of directions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import convert, structs
from scipy import integrate, stats

import swarmsbl
from swarmsbl.agents.learning.maps.binning import Observations
from swarmsbl.agents.learning.maps.log_transform import LogTransform
from swarmsbl.scenarios.config.schema import PrivacySettings, Scenario
from swarmsbl.scenarios.errors import BadInput
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan
from swarmsbl.scenarios.tables.row_report import InvalidCellError
from swarmsbl.scenarios.worlds.survey import SurveyWorld

RNG = np.random.default_rng(0)
POINTS, TEST_POINTS = RNG.random((2, 90, 2))
X, Y = POINTS.T
NOISE = RNG.standard_normal(90)


def evaluate_log_field(points):
    return 3 + 2 * np.sin(4 * points[:, 0]) + 2 * points[:, 1]


VALUES = np.exp(evaluate_log_field(POINTS) + 0.1 * NOISE)
VALUES_WITH_ZEROS = np.maximum(VALUES - 30, 0)


def map_values(values, overrides=None, transform="log", columns=None, **options):
    table = {"x": X, "y": Y, "v": values} | (columns or {})
    overrides = {"swarm.agents": 3} | (overrides or {})
    return swarmsbl.map_survey(
        table, "v", transform=transform, overrides=overrides, in_memory=True, **options
    )


@given(st.floats(-5, 8), st.floats(0.01, 6), st.sampled_from([0.0, 2.0]))
def test_inverted_prediction_matches_quadrature(log_mean, log_std, shift):
    def integrate_moment(function):
        max_score = (np.log((50 + shift) / 2) - log_mean) / log_std
        body = integrate.quad(
            lambda score: function(2 * np.exp(log_mean + log_std * score) - shift) * np.exp(-(score**2) / 2),
            -12,
            np.clip(max_score, -12, 24),
        )[0]
        return body / np.sqrt(2 * np.pi) + function(50) * stats.norm.sf(max_score)

    mean, std = LogTransform(shift, 2.0, 50.0).invert_prediction(np.array(log_mean), np.array(log_std))
    assert mean == pytest.approx(integrate_moment(lambda value: value), abs=1e-5)
    assert std**2 == pytest.approx(integrate_moment(lambda value: (value - mean) ** 2), rel=1e-4, abs=1e-6)


def test_reported_noise_becomes_a_relative_error():
    readings = Observations(POINTS[:2], np.array([95.0, 995.0]), np.array([1.0, 50.0]))
    np.testing.assert_allclose(LogTransform(5, 5, 1e3).transform_readings(readings).std, [0.01, 0.05], 1e-3)


def test_every_output_is_in_the_original_unit(tmp_path):
    truth = np.exp(evaluate_log_field(TEST_POINTS))
    test = {"x": TEST_POINTS[:, 0], "y": TEST_POINTS[:, 1], "v": truth}
    result = map_values(VALUES, test=test, out=tmp_path / "out")
    mean, std = result.predict(TEST_POINTS)
    assert np.median(np.abs(mean / truth - 1)) < 0.06
    assert 0.07 < np.median(std / mean) < 0.2
    assert result.estimate.rmse == pytest.approx(np.sqrt(np.mean((mean - truth) ** 2)))
    assert result.check.sum_error == 0
    assert result.check.map_gap < 0.1
    np.testing.assert_allclose(result.answer.reading_values, VALUES)
    np.testing.assert_allclose(result.get_field_map().predict_mean(TEST_POINTS), mean)
    np.testing.assert_allclose(swarmsbl.open_result(tmp_path / "out").predict(TEST_POINTS), (mean, std))


def test_map_with_zeros_is_bounded_and_independent_of_unit_and_partition():
    probes = np.vstack([TEST_POINTS, 1e3 * TEST_POINTS])
    result = map_values(VALUES_WITH_ZEROS)
    mean, std = result.predict(probes)
    shift = stats.gmean(VALUES_WITH_ZEROS[VALUES_WITH_ZEROS > 0])
    assert result.chosen["survey"] == {"transform": "log", "log_shift": pytest.approx(shift, 1e-3)}
    assert mean.min() >= 0
    assert max(mean.max(), std.max()) < 1.2 * VALUES_WITH_ZEROS.max()
    scaled_result = map_values(1e-200 * VALUES_WITH_ZEROS, {"swarm.agents": 5})
    np.testing.assert_allclose(np.multiply(scaled_result.predict(probes), 1e200), (mean, std), rtol=1e-3)


def test_outlier_is_reported_and_configured_in_the_original_unit():
    values = np.where(np.arange(90) == 41, 5e12, VALUES)  # alone in its cell, or its agent would replace it
    result = map_values(values)
    assert "5e+12" in " ".join(result.warnings)
    (entry,) = result.chosen["estimator"]["wild"]
    assert entry[-1] == pytest.approx(5e12, rel=0.01)
    repeated_result = map_values(values, result.chosen)
    np.testing.assert_allclose(repeated_result.predict(POINTS)[0], result.predict(POINTS)[0], rtol=0.02)


@pytest.mark.parametrize(
    "overrides",
    [
        {"basis.grid": [7, 7], "basis.width": 0.25},
        {"consensus.payload": "readings"},
        {"consensus.protocol": "chebyshev"},
        {"survey.std": "s"},
        {"estimator.noise_std": 0.1},
    ],
)
def test_transform_combines_with_other_settings(overrides):
    result = map_values(VALUES, overrides, columns={"s": 0.1 * VALUES})
    assert np.median(np.abs(np.log(result.predict(TEST_POINTS)[0]) - evaluate_log_field(TEST_POINTS))) < 0.08
    assert result.estimate.noise_std == pytest.approx(0.1, abs=0.04)
    assert result.check.map_gap < 0.3


def test_private_transform_depends_only_on_the_value_range():
    overrides = {"privacy.epsilon": 1e3, "privacy.value_range": [0, 2000], "basis.width": 0.1}
    result = map_values(VALUES - 10, overrides | {"basis.region": [[0, 1], [0, 1]]})
    assert (VALUES < 10).any()
    assert result.answer.log_transform.tolist() == [20, 20, 2000]
    assert np.median(np.abs(result.predict(POINTS)[0] / (VALUES - 10) - 1)) < 0.3


def test_configured_shift_allows_negative_values():
    result = map_values(VALUES - 50, log_shift=50)
    np.testing.assert_allclose(
        result.predict(POINTS)[0] + 50, map_values(VALUES).predict(POINTS)[0], rtol=0.02
    )


@pytest.mark.parametrize(
    ("values", "overrides", "message"),
    [
        (np.where(np.arange(90) == 4, -2.5, VALUES), {}, r"row 5: the value -2.5 has no .* above 2.5"),
        (VALUES_WITH_ZEROS, {"survey.log_shift": 0}, "0 has no logarithm with survey.log_shift = 0"),
        (0 * VALUES, {}, "needs a positive reading"),
        (VALUES, {"estimator.noise_std": 25}, "relative error"),
        (VALUES, {"survey.transform": "none", "survey.log_shift": 1}, "log_shift needs"),
        (VALUES, {"survey.transform": "sqrt"}, "survey.transform"),
    ],
)
def test_invalid_input_is_rejected(values, overrides, message):
    with pytest.raises(BadInput, match=message):
        map_values(values, overrides)


def write_survey(directory, name, values, **settings):
    """Write `values` as the column `name`, and return the scenario that maps them."""
    file = directory / "survey.csv"
    np.savetxt(file, np.column_stack([POINTS, values]), "%.6g", ",", header=f"x,y,{name}", comments="")
    return load_scenario({"survey": {"files": [str(file)], **settings}})


NORTHERLY = 40 * (X - 0.5) + 5 * NOISE


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("windDir", NORTHERLY % 360),
        ("v", NORTHERLY % 360),
        ("v", np.radians(NORTHERLY) % (2 * np.pi)),
        ("v", NORTHERLY % 360 - 180),
        ("v", (360 * X + 200 * Y + NOISE) % 360),
        ("phase (rad)", np.where(X < 0.5, 0.9, 5.5)),
        ("heading", np.where(X < 0.05, 340, 30) + NOISE),
    ],
)
def test_wrapped_directions_are_rejected_unless_transform_is_none(tmp_path, name, values):
    with pytest.raises(BadInput, match=r"components.*--transform none"):
        build_plan(write_survey(tmp_path, name, values))
    assert build_plan(write_survey(tmp_path, name, values, transform="none")).world.shares


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("wind_direction", NORTHERLY + 180),
        ("wind_direction", NORTHERLY),
        ("oven (°C)", 360 * X),
        ("aspect_ratio", 6.2 * X),
        ("v", 360 * X),
        ("v", 180 + 180 * np.sin(1e3 * NOISE)),
        ("v", np.where(X < 0.5, 0, 360)),
        ("v", np.where(X < 0.5, 10, 345) + NOISE),
        ("v", np.where(np.arange(90) < 2, 358, np.abs(5 * NOISE))),
    ],
)
def test_other_columns_are_not_taken_for_directions(tmp_path, name, values):
    assert build_plan(write_survey(tmp_path, name, values)).world.shares


@pytest.mark.parametrize("name", ["heading", "v"])
def test_spike_does_not_hide_wrapped_directions(name):
    values = np.where(np.arange(90) == 7, 777.7, NORTHERLY % 360)
    with pytest.raises(swarmsbl.BadInput, match="looks like directions"):
        swarmsbl.map_survey({"x": X, "y": Y, name: values}, name, in_memory=True)


def test_agent_rejects_named_direction_that_may_wrap_at_another_agent(tmp_path):
    with pytest.raises(BadInput, match="components"):
        SurveyWorld.read_share(write_survey(tmp_path, "heading", 340 + NOISE), tmp_path / "survey.csv")


def test_agent_clips_negative_value_under_privacy_and_otherwise_withholds_it(tmp_path):
    scenario, file = write_survey(tmp_path, "v", VALUES - 10, transform="log"), tmp_path / "survey.csv"
    with pytest.raises(InvalidCellError) as error:
        SurveyWorld.read_share(scenario, file)
    assert error.value.location.endswith(f"line {VALUES.argmin() + 2}")
    private_scenario = structs.replace(scenario, privacy=PrivacySettings(True, 1.0, (0, 2000)))
    source = SurveyWorld(private_scenario, 3).get_source_settings()
    assert SurveyWorld.read_share(convert(source, Scenario), file)[0].row_count == len(VALUES)
