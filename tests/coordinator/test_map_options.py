"""Tests of map options: a third coordinate, per-reading noise, held-out readings and warnings."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import swarmsbl
from swarmsbl.coordinator import progress
from swarmsbl.coordinator.run import execute_plan
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan
from swarmsbl.scenarios.worlds.survey import _sample_holdout_mask

RNG = np.random.default_rng(0)
X, Y, Z = RNG.random((3, 120))
NOISE = RNG.standard_normal(120)


def evaluate_field(x, y, z=0.0):
    return 20 + np.sin(4 * x) + y + np.cos(3 * z)


def write_csv(path, rows=slice(None), **columns):
    """Write the slice `rows` of `columns` to the CSV file at `path`, and return the path as a string."""
    np.savetxt(
        path,
        np.column_stack(list(columns.values()))[rows],
        delimiter=",",
        header=",".join(columns),
        comments="",
    )
    return str(path)


def run_map(file, overrides=None, **survey):
    """Map column "v" of `file` in memory, with three agents unless `overrides` sets another count."""
    return swarmsbl.map_survey(
        file, "v", overrides={"swarm.agents": 3} | (overrides or {}), in_memory=True, **survey
    )


def test_third_coordinate_is_mapped_validated_sliced_and_saved(cli, tmp_path):
    columns = {"x": X, "y": Y, "depth": 50 * Z, "v": evaluate_field(X, Y, Z) + 0.05 * NOISE}
    write_csv(tmp_path / "sea.csv", slice(70), **columns)
    write_csv(tmp_path / "test.csv", slice(70, None), **columns)
    options = "--z", "depth", "--test", "test.csv", "--at", "test.csv", "--agents", 3, "--in-memory"
    process = cli("map", "sea.csv", "--value", "v", *options, "--out", "out", "--json")

    table = np.genfromtxt(tmp_path / "out/predictions.csv", delimiter=",", names=True)
    assert table.dtype.names == ("x", "y", "z", "mean", "std")
    estimate, errors = json.loads(process.stdout)["estimate"], table["mean"] - columns["v"][70:]
    assert estimate["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert estimate["rmse"] < 0.15
    assert estimate["coverage"] == np.mean(np.abs(errors) <= 1.96 * table["std"])
    assert estimate["held_out"] == 50
    assert (tmp_path / "out/report.html").read_text(encoding="utf-8").count("The map at depth = ") >= 3
    reloaded_prediction = swarmsbl.open_result(tmp_path / "out").predict(np.column_stack([X, Y, 50 * Z])[70:])
    np.testing.assert_allclose(reloaded_prediction, (table["mean"], table["std"]), rtol=1e-9)


def test_selected_model_reproduces_map_with_noise_column_and_outlier(tmp_path):
    std = np.where(np.arange(120) % 5, 0.05, 2.0)
    values = evaluate_field(X, Y) + std * NOISE
    values[46] *= 10
    file = write_csv(tmp_path / "s.csv", x=X, y=Y, v=values, sigma=std)
    result = run_map(file, {"consensus.rounding": 0}, std="sigma")
    points = np.column_stack([X, Y])
    assert np.std(result.predict(points)[0] - evaluate_field(X, Y)) < 0.05
    assert ["s.csv, line 48" in warning for warning in result.warnings] == [True]
    assert result.check.sum_error < 1e-12
    assert result.check.central_gap < 1e-6
    assert run_map(file, std="sigma").warnings == result.warnings

    rerun = run_map(file, result.to_dict()["chosen"], std="sigma")
    np.testing.assert_allclose(rerun.predict(points), result.predict(points), rtol=1e-7)


@pytest.mark.parametrize("basis", [{"levels": 1}, {"grid": [8, 6]}, {"width": 0.3}, {"width": 100.0}])
def test_partly_configured_basis_is_calibrated_and_reproducible(tmp_path, basis):
    values, points = evaluate_field(X, Y) + 0.05 * NOISE, np.column_stack([X, Y])
    file = write_csv(tmp_path / "s.csv", slice(30), x=X, y=Y, v=values)
    result = run_map(file, {"basis": basis, "consensus.rounding": 0})
    mean, std = result.predict(points)
    assert np.median(np.abs(mean - values) / std) < 2
    np.testing.assert_allclose(run_map(file, result.to_dict()["chosen"]).predict(points), (mean, std))


def test_held_out_rows_are_excluded_from_fit(tmp_path):
    result = run_map(
        write_csv(tmp_path / "s.csv", x=X, y=Y, v=evaluate_field(X, Y) + 0.1 * NOISE), holdout=0.25
    )
    holdout_mask = ~np.isin(X, result.arrays["reading_points"][:, 0])
    assert holdout_mask.sum() == result.estimate.held_out == 30
    errors = (result.predict(np.column_stack([X, Y]))[0] - evaluate_field(X, Y) - 0.1 * NOISE)[holdout_mask]
    assert result.estimate.rmse == pytest.approx(np.sqrt(np.mean(errors**2)))


@given(st.integers(3, 3000), st.floats(0.2, 0.8), st.integers(0, 9))
def test_holdout_mask_has_requested_fraction_in_contiguous_blocks(row_count, fraction, seed):
    holdout_mask = _sample_holdout_mask(np.array_split(np.arange(row_count), 3), fraction, seed)
    assert holdout_mask.sum() == round(fraction * row_count)
    assert (np.diff(holdout_mask, prepend=False) & holdout_mask).sum() <= 20


def test_outlier_position_is_reported_and_excluded_from_extent(tmp_path):
    result = run_map(
        write_csv(
            tmp_path / "s.csv", slice(28), x=X + 900 * (np.arange(120) == 3), y=Y, v=evaluate_field(X, Y)
        )
    )
    assert "s.csv, line 5" in result.warnings[0]
    assert result.arrays["extent"].max() < 1


@pytest.mark.parametrize(
    "overrides",
    [
        {"consensus.payload": "dense"},
        {"estimator.method": "r-ard"},
        {"estimator.method": "d-r-ard", "estimator.admm_iterations": 30},
        {"consensus.protocol": "average", "consensus.tolerance": 1e-2},
        {"basis.grid": [9, 9]},
        {"basis.width": 0.3},
    ],
)
def test_other_settings_support_multiple_levels(tmp_path, overrides):
    result = run_map(
        write_csv(tmp_path / "s.csv", slice(25), x=X, y=Y, v=evaluate_field(X, Y) + 0.05 * NOISE), overrides
    )
    assert result.status == "ok"
    if result.scenario["consensus"]["rounding"]:
        assert result.check.map_gap < 0.15
    else:
        assert result.check.sum_error < overrides.get("consensus.tolerance", 1e-9)
    truth = evaluate_field(X, Y)
    assert np.std(result.predict(np.column_stack([X, Y]))[0] - truth) < 0.5 * truth.std()


@pytest.mark.parametrize(
    ("overrides", "survey", "message"),
    [
        ({}, {"x": "lon", "y": "lat"}, "too wide for one flat projection"),
        ({}, {"holdout": 0.001}, "leaves none to test on"),
        ({"basis.grid": [5, 5]}, {"z": "lat"}, "basis.grid has 2 entries, but the positions have 3 axes"),
        ({"estimator.wild": [[1, 2]]}, {}, "estimator.wild"),
    ],
)
def test_invalid_options_are_rejected_with_reason(tmp_path, overrides, survey, message):
    file = write_csv(
        tmp_path / "s.csv", x=X, y=Y, lon=360 * X - 180, lat=160 * Y - 80, v=evaluate_field(X, Y)
    )
    with pytest.raises(swarmsbl.BadInput, match=message):
        run_map(file, overrides, **{"x": "x", "y": "y"} | survey)


def test_map_exceeding_memory_limit_is_rejected(tmp_path, monkeypatch):
    file = write_csv(tmp_path / "s.csv", x=X, y=Y, v=evaluate_field(X, Y))
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 10_000, "SC_PAGE_SIZE": 1000}.get)
    with pytest.raises(swarmsbl.BadInput, match="GB in each agent"):
        run_map(file, {"swarm.agents": 1})


def test_long_solve_logs_progress(tmp_path, monkeypatch, capsys):
    plan = build_plan(
        load_scenario(
            {"survey": {"files": write_csv(tmp_path / "s.csv", slice(30), x=X, y=Y, v=evaluate_field(X, Y))}}
        )
    )
    for interval_s, expects_log in ((progress.LOG_INTERVAL_S, False), (-1, True)):
        monkeypatch.setattr(progress, "LOG_INTERVAL_S", interval_s)
        with progress.open_terminal_progress() as reporter:
            execute_plan(plan, 0.0, reporter, in_memory=True)
        stderr = capsys.readouterr().err
        assert ("Fitting the prior" in stderr) == ("FMLM, sweep 2" in stderr) == expects_log
