"""End-to-end tests of model selection on degenerate surveys."""

import numpy as np
import pytest

import swarmsbl

RNG = np.random.default_rng(0)
POINTS, NOISE, LINE_COORDINATES = RNG.random((40, 2)), 0.05 * RNG.standard_normal(40), np.linspace(0, 1, 40)
FIELD_VALUES, PROFILE_VALUES = np.sin(4 * POINTS[:, 0]) + POINTS[:, 1], np.sin(6 * LINE_COORDINATES)

# Each entry holds the positions, the ground truth there, the noise and the maximum RMSE.
SURVEYS = {
    "ordinary": (POINTS, FIELD_VALUES, NOISE, 0.05),
    "constant": (POINTS, np.full(40, 7.3), 0, 1e-9),
    "zero": (POINTS, np.zeros(40), 0, 1e-9),
    "single position": (np.full((40, 2), 3.0), np.ones(40), NOISE, 0.02),
    "repeated positions": (np.tile(POINTS[:10], (4, 1)), np.tile(FIELD_VALUES[:10], 4), NOISE, 0.05),
    "along an axis": (np.column_stack([LINE_COORDINATES, np.full(40, 2.0)]), PROFILE_VALUES, NOISE, 0.05),
    "along a diagonal": (np.column_stack([LINE_COORDINATES, LINE_COORDINATES]), PROFILE_VALUES, NOISE, 0.05),
    "fewer rows than agents": (POINTS[:3], FIELD_VALUES[:3], NOISE[:3], FIELD_VALUES[:3].std() + 0.05),
    "national grid": (100 * POINTS + 6e6, FIELD_VALUES + 5e4, NOISE, 0.05),
    "mismatched units": (POINTS * [1e4, 1], FIELD_VALUES, NOISE, 0.05),
}


def write_survey_scenario(directory, points, values, protocol="tree"):
    """Write `points` and `values` to a CSV file in `directory`, and return a scenario that maps it."""
    file = directory / "survey.csv"
    np.savetxt(file, np.column_stack([points, values]), delimiter=",", header="x,y,value", comments="")
    return {
        "survey": {"files": [str(file)], "value": ["value"]},
        "swarm": {"agents": 4},
        "consensus": {"protocol": protocol, "trace_fits": 0},
    }


@pytest.mark.parametrize("protocol", ["tree", "push-sum"])
@pytest.mark.parametrize("name", SURVEYS)
@pytest.mark.usefixtures("coarse_map_gap")
def test_map_is_accurate_and_selected_model_reproduces_it(tmp_path, name, protocol):
    points, truth, noise, max_rmse = SURVEYS[name]
    scenario = write_survey_scenario(tmp_path, points, truth + noise, protocol)
    result = swarmsbl.run(scenario, in_memory=True)
    mean, std = result.predict(points)
    assert np.sqrt(np.mean((mean - truth) ** 2)) < max_rmse
    assert np.isfinite(std).all()
    assert (std > 0).all()

    chosen = result.to_dict()["chosen"]
    rerun = swarmsbl.run(
        scenario | chosen | {"consensus": scenario["consensus"] | chosen["consensus"]}, in_memory=True
    )
    if result.chosen["consensus"]["rounding"]:  # the positions' steps may differ
        assert np.sqrt(np.mean((np.subtract(rerun.predict(points), (mean, std)) / std) ** 2)) < 0.15
    else:
        np.testing.assert_allclose(rerun.predict(points), (mean, std), rtol=1e-6, atol=1e-7)
    assert rerun.load.broadcast_bytes < 1.1 * result.load.broadcast_bytes


@pytest.mark.parametrize("name", ["constant", "zero", "along an axis"])
def test_fully_configured_basis_handles_degenerate_surveys(tmp_path, name):
    points, truth, noise, max_rmse = SURVEYS[name]
    basis = {"grid": [7, 7], "width": 0.3, "region": [[-0.3, 1.3], [0, 2]]}
    result = swarmsbl.run(
        write_survey_scenario(tmp_path, points, truth + noise) | {"basis": basis}, in_memory=True
    )
    assert np.sqrt(np.mean((result.predict(points)[0] - truth) ** 2)) < max_rmse


def test_too_few_readings_exit_with_status_2(tmp_path, cli):
    file = write_survey_scenario(tmp_path, POINTS[:2], FIELD_VALUES[:2])["survey"]["files"][0]
    assert "at least 3 readings" in cli("map", file, "--value", "value", status=2).stderr


@pytest.mark.parametrize("seed", [1, 7])
def test_quantization_does_not_hide_noise(tmp_path, seed):
    """With these seeds, a coarse sum cancels the residual, so the map would interpolate the readings."""
    rng = np.random.default_rng(seed)
    points = rng.random((100, 2))
    values = np.sin((3 + seed % 4) * points[:, 0]) + points[:, 1] ** 2 + 0.05 * rng.standard_normal(100)
    result = swarmsbl.run(write_survey_scenario(tmp_path, points, values), in_memory=True)
    assert result.estimate.noise_std == pytest.approx(0.05, rel=0.3)
    assert result.check.map_gap < 0.15


@pytest.mark.parametrize("seed", [2, 9])
def test_quantization_preserves_residual_of_small_survey(tmp_path, seed):
    rng = np.random.default_rng(seed)
    points = rng.random((20, 2))
    values = np.sin((3 + seed % 4) * points[:, 0]) + points[:, 1] ** 2 + 0.06 * rng.standard_normal(20)
    assert swarmsbl.run(write_survey_scenario(tmp_path, points, values), in_memory=True).check.map_gap < 0.15
