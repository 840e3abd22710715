"""Tests of maps of fields that change, against the true field."""

import json

import numpy as np
import pandas as pd
import pytest

import swarmsbl

pytestmark = pytest.mark.usefixtures("coarse_map_gap")

START = np.datetime64("2024-05-17T08:00:00")
DURATION_S = 7200
GRID = np.indices((6, 6)).reshape(2, -1).T / 6 + 1 / 12
NOISE_STD = 0.1


def evaluate_field(points, seconds):
    """Return a fixed pattern, plus a common swing, plus a blob that crosses the unit square."""
    fraction = np.asarray(seconds) / DURATION_S
    blob = np.exp(-((points[:, 0] - fraction) ** 2 + (points[:, 1] - 0.5) ** 2) / 0.08)
    return 10 + np.sin(4 * points[:, 1]) + np.sin(7 * fraction) + 2 * blob


def sample_survey(seed=0, count=240, evaluate=evaluate_field, at_stations=False):
    """Return a table of readings at random positions or at `GRID`, by three robots in turn."""
    rng, seconds = np.random.default_rng(seed), np.linspace(0, DURATION_S, count).round()
    points = rng.choice(GRID, count) if at_stations else rng.random((count, 2))
    values = rng.normal(evaluate(points, seconds), NOISE_STD)
    columns = {"x": points[:, 0], "y": points[:, 1], "time": seconds, "value": values}
    return pd.DataFrame(columns | {"robot": np.arange(count) % 3})


def map_table(table, overrides=None, **survey):
    result = swarmsbl.map_survey(table, "value", in_memory=True, overrides=overrides, **survey)
    assert result.status == "ok", result.error
    return result


def compute_rmse(result, seconds=DURATION_S, **options):
    return np.sqrt(np.mean((result.predict(GRID, **options)[0] - evaluate_field(GRID, seconds)) ** 2))


@pytest.fixture(scope="module")
def changing_result():
    return map_table(sample_survey())


def test_map_is_of_the_latest_time_and_any_other_on_request(changing_result):
    assert changing_result.estimate.time_range == (0, DURATION_S)
    assert compute_rmse(changing_result) < 0.2 < 0.6 < compute_rmse(map_table(sample_survey(), time="none"))
    assert compute_rmse(changing_result, 2000, time=2000) < NOISE_STD * 1.2
    assert changing_result.check.sum_error == changing_result.check.disagreement == 0
    assert changing_result.check.map_gap < 0.1


def test_intervals_cover_new_readings_and_grow_into_the_future(changing_result):
    test = sample_survey(seed=1, count=1000)
    mean, std = changing_result.predict(test[["x", "y"]], time=test.time)
    assert 0.9 < np.mean(np.abs(mean - test.value) < 1.96 * std) < 0.99
    stds = [changing_result.predict(GRID, time=DURATION_S + lead)[1].mean() for lead in (0, 300, 1200, 1e9)]
    assert (np.diff(stds) > 0).all()
    assert 0.7 < stds[-1] < 4
    with pytest.raises(ValueError, match="one time or 36"):
        changing_result.predict(GRID, time=[1, 2])


@pytest.mark.parametrize("at_stations", [False, True])
def test_static_field_gets_the_static_map_for_few_more_bytes(at_stations):
    table = sample_survey(evaluate=lambda points, _: evaluate_field(points, 3000), at_stations=at_stations)
    timed, untimed = map_table(table), map_table(table, time="none")
    assert timed.estimate.time_range is None
    assert np.array_equal(timed.predict(GRID, time=5), untimed.predict(GRID))
    assert timed.load.broadcast_bytes < 2 * untimed.load.broadcast_bytes


def test_single_pass_proves_no_change():
    rows, steps = np.divmod(np.arange(400), 40)
    points = np.column_stack([np.where(rows % 2, 39 - steps, steps) / 39, rows / 9])
    values = np.random.default_rng(0).normal(evaluate_field(points, 3000), 0.01)
    table = pd.DataFrame({"x": points[:, 0], "y": points[:, 1], "time": np.arange(400), "value": values})
    assert map_table(table).estimate.time_range is None


def test_late_change_of_either_sign_is_mapped():
    def evaluate_step(points, seconds):
        return points[:, 1] + (np.asarray(seconds) > 0.85 * DURATION_S) * 2 * np.sin(2 * np.pi * points[:, 0])

    result = map_table(sample_survey(evaluate=evaluate_step, at_stations=True))
    assert np.std(result.predict(GRID)[0] - evaluate_step(GRID, DURATION_S)) < 0.5  # a static map has 1.2


def test_robots_that_each_take_one_snapshot_are_not_pooled():
    seconds, points = np.linspace(0, DURATION_S, 9).repeat(len(GRID)), np.tile(GRID, (9, 1))
    values = np.random.default_rng(0).normal(evaluate_field(points, seconds), NOISE_STD)
    columns = {"x": points[:, 0], "y": points[:, 1], "time": seconds, "value": values, "robot": seconds}
    result = map_table(pd.DataFrame(columns))
    assert compute_rmse(result, 900, time=900) < NOISE_STD
    assert result.predict(GRID, time=900)[1].max() < 2 * NOISE_STD


def test_spike_and_faulty_robot_are_not_taken_for_change():
    table = sample_survey(count=360)
    table.loc[359, "value"] = 731.4
    result = map_table(table)
    assert [outlier.value for outlier in result.outliers] == [731.4]
    assert compute_rmse(result) < 0.25
    table = sample_survey(count=360)
    table.loc[table.robot == 1, "value"] += 3
    result = map_table(table)
    assert [(fault.agent, round(fault.offset)) for fault in result.faulty_agents] == [(1, 3)]
    assert compute_rmse(result) < 0.25


@pytest.mark.parametrize(
    ("overrides", "survey"),
    [
        ({"consensus.payload": "readings"}, {}),
        ({"consensus.protocol": "average", "basis.width": 0.1}, {"transform": "log"}),
        ({"consensus.max_bytes": 1e5, "estimator.wild": [[2, 2, 3, 3, 0]]}, {"std": "s"}),
    ],
)
def test_change_is_mapped_with_other_options(overrides, survey):
    assert compute_rmse(map_table(sample_survey(count=150).assign(s=0.1), overrides, **survey)) < 0.35


def test_stray_timestamp_does_not_blur_the_survey():
    table = sample_survey()
    table["time"] += np.where(table.index == 100, 1e9, 1.7e9)
    result = map_table(table)
    assert compute_rmse(result) < 0.25
    assert any("times far" in warning and " 101" in warning for warning in result.warnings)


def test_command_maps_dates_and_saves_the_map(cli, tmp_path):
    def write_table(name, table):
        table.assign(time=START + table.time.to_numpy("timedelta64[s]")).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    test, options = sample_survey(seed=2, count=50), ["--in-memory", "--no-report", "--json"]
    files = write_table("survey.csv", sample_survey(count=150)), write_table("test.csv", test)
    output = cli("map", files[0], "--test", files[1], "--at", files[1], "--out", tmp_path / "out", *options)
    predictions = pd.read_csv(tmp_path / "out/predictions.csv")
    rmse = np.sqrt(np.mean((predictions["mean"] - test.value) ** 2))
    assert json.loads(output.stdout)["estimate"]["rmse"] == pytest.approx(rmse)
    assert rmse < 0.25

    options.append("--cell-size=0.05")
    cli("map", files[0], "--at-time", "2024-05-17 08:30", "--out", tmp_path / "earlier", *options)
    predictions = pd.read_csv(tmp_path / "earlier/predictions.csv").to_numpy()
    assert np.std(predictions[:, 2] - evaluate_field(predictions[:, :2], 1800)) < 0.2
    stored_result = swarmsbl.open_result(tmp_path / "earlier")
    prediction = stored_result.predict(predictions[::5, :2], time=START + np.timedelta64(30, "m"))
    assert np.transpose(prediction) == pytest.approx(predictions[::5, 2:])


def test_noise_free_laps_of_a_static_field_prove_no_change():
    angles = np.linspace(0, 24 * np.pi, 900)
    points = 0.5 + 0.45 * np.column_stack([np.sin(angles), np.sin(2 * angles)])
    columns = {"x": points[:, 0], "y": points[:, 1], "time": angles, "value": evaluate_field(points, 3000)}
    table, overrides = pd.DataFrame(columns), {"swarm.agents": 2}
    timed, untimed = map_table(table, overrides), map_table(table, overrides, time="none")
    assert timed.estimate.time_range is None
    assert timed.load.broadcast_bytes < 1.5 * untimed.load.broadcast_bytes


def test_error_bar_at_a_static_station_is_that_of_its_repeats():
    station_values = np.random.default_rng(3).normal(size=(6, 6))  # a field rougher than any basis

    def evaluate_stations(points, _):
        return station_values[tuple((6 * points.T).astype(int))]

    result = map_table(sample_survey(count=720, evaluate=evaluate_stations, at_stations=True))
    assert result.predict(GRID)[1] == pytest.approx(np.full(36, NOISE_STD), rel=0.5)
    assert result.predict(GRID[:5] + 1 / 12)[1].min() > 0.7


def test_single_station_gives_a_changing_map():
    table = sample_survey(evaluate=lambda points, seconds: evaluate_field(0 * points, seconds)).assign(
        x=0.0, y=0.0
    )
    mean, std = map_table(table).predict([(0, 0)])
    assert abs(mean - evaluate_field(np.zeros((1, 2)), DURATION_S)) < 1.96 * std < 4 * NOISE_STD


@pytest.mark.parametrize("max_bytes", [9000, 12_000, 16_000])
def test_tight_budget_gives_a_changing_map_or_names_the_cause(max_bytes):
    table, overrides = sample_survey(at_stations=True), {"consensus.max_bytes": max_bytes}
    result = swarmsbl.map_survey(table, "value", in_memory=True, overrides=overrides)
    assert result.load.broadcast_bytes <= max_bytes
    assert result.estimate.time_range or "too few bytes for the times" in result.error
    assert any("long time bins" in warning for warning in result.warnings) == (max_bytes == 9000)
