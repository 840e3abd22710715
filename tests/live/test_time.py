"""Tests of a node's time bins, and of its map of a field that changes."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import swarmsbl
from swarmsbl.agents.live import cell_map, time_bins
from swarmsbl.agents.live.cell_map import fit_map
from swarmsbl.agents.live.history_codec import decode_history
from swarmsbl.agents.live.local_cells import LocalCells
from swarmsbl.protocols.gossip.records import MAX_BODY_BYTES, Cell
from swarmsbl.protocols.link.wire import InvalidFrameError

WIDTH, DURATION_S, NOISE_STD = (1.0, 1.0), 3000.0, 0.05
TEST_POINTS = np.random.default_rng(9).uniform(0.5, 5.5, (200, 2))


def evaluate_field(points, times):
    return 15 + np.sin(points[:, 0] / 2) * np.cos(points[:, 1] / 2) + np.sin(times / 600)


def sample_survey(count=240, robot_count=4, field=evaluate_field):
    """Return the robots, points, times and values of readings at random positions, in time order."""
    rng = np.random.default_rng(0)
    points, times = rng.uniform(0, 6, (count, 2)), np.linspace(0, DURATION_S, count)
    return np.arange(count) % robot_count, points, times, rng.normal(field(points, times), NOISE_STD)


def map_survey(robots, points, times, values, **options):
    robot_cells = []
    for robot in np.unique(robots):
        rows = robots == robot
        cells = LocalCells(WIDTH, 1e-6).add_readings(np.column_stack([points, values])[rows], times[rows])
        robot_cells += [
            (str(robot), cell.cell_index, item) for cell in cells for item in decode_history(cell)
        ]
    return fit_map(WIDTH, robot_cells, **options)


def compute_rmse(live_map):
    """Return the error of the map's present."""
    return np.sqrt(np.mean((live_map.mean(TEST_POINTS) - evaluate_field(TEST_POINTS, DURATION_S)) ** 2))


@given(st.integers(0, 2**32), st.integers(1, 300), st.integers(1, 5), st.sampled_from([0.01, 3, 1000]))
def test_bins_divide_a_cell_alike_in_any_batches(seed, count, batch_count, interval_s):
    rng = np.random.default_rng(seed)
    rows, times = rng.random((count, 3)), 1.8e9 + rng.exponential(interval_s, count).cumsum()
    local_cells = LocalCells(WIDTH, 1e-6)
    for batch in np.array_split(np.arange(count), min(batch_count, count)):
        (cell,) = local_cells.add_readings(rows[batch], times[batch])
    bins = decode_history(cell)[::-1]
    ends = [item.timestamp.sequence_number for item in bins]
    (full_cell,) = LocalCells(WIDTH, 1e-6).add_readings(rows, times)
    assert ends == [item.timestamp.sequence_number for item in decode_history(full_cell)[::-1]]
    assert len(bins) <= 9
    assert np.ptp(times[-bins[-1].reading_count :]) < 4
    for item, indices in zip(bins, np.split(np.arange(count), ends[:-1]), strict=True):
        assert (item.reading_count, item.value) == (len(indices), pytest.approx(rows[indices, 2].mean()))
        assert item.timestamp.end_time - item.timestamp.lag_s == pytest.approx(
            times[indices].mean(), abs=0.06
        )


def test_absurd_time_merges_no_history_and_a_body_stays_small():
    rows, times = np.random.default_rng(0).random((20_000, 3)), 10.0 * np.arange(20_000)
    (expected_cell,) = LocalCells(WIDTH, 1e-12).add_readings(rows, times)
    times[[5, -3]] = -1e300, 1e300
    (cell,) = LocalCells(WIDTH, 1e-12).add_readings(rows, times)
    counts = [item.reading_count for item in decode_history(cell)]
    assert counts == [item.reading_count for item in decode_history(expected_cell)]
    assert (len(counts), counts[0]) == (15, 1)
    assert len(cell.body) < MAX_BODY_BYTES / 4


@given(st.binary(max_size=60), st.integers(1, 5))
def test_any_bytes_give_all_readings_or_a_frame_error(body, reading_count):
    with suppress(InvalidFrameError):
        bins = decode_history(Cell(100, (0, 0), reading_count, body))
        assert sum(item.reading_count for item in bins) == reading_count


def test_map_is_of_the_present_and_of_any_earlier_time():
    live_map = map_survey(*sample_survey())
    assert live_map.time == DURATION_S
    assert compute_rmse(live_map) < 0.1 < 0.7 < compute_rmse(map_survey(*sample_survey(), is_static=True))
    for times in (900, np.linspace(0, DURATION_S, len(TEST_POINTS))):
        mean, std = live_map.predict(TEST_POINTS, time=times)
        assert np.abs(mean - evaluate_field(TEST_POINTS, times)).mean() < 0.8 * NOISE_STD < std.mean() < 0.1
    with pytest.raises(ValueError, match="time must be one time or 200, but has shape"):
        live_map.predict(TEST_POINTS, time=[1, 2])


def test_static_field_gives_the_map_of_readings_without_times():
    robots, points, times, values = sample_survey(1200, field=lambda points, _: evaluate_field(points, 0))
    values[[7, 1000, 1190]] = 9999, -9999, 40
    live_map, expected_map = (map_survey(robots, points, item, values) for item in (times, np.nan * times))
    assert live_map.time is None
    np.testing.assert_allclose(live_map.predict(TEST_POINTS, 5), expected_map.predict(TEST_POINTS), rtol=0.01)
    assert sum(live_map.spike_counts.values()) + len(live_map.outliers) == 3


def test_first_look_at_a_static_field_does_not_depend_on_its_unit(monkeypatch):
    monkeypatch.setattr(cell_map, "select_change", lambda problem: pytest.fail("The times showed change."))
    robots, points, times, _ = sample_survey(600)
    for scale in (1e-3, 1e3):
        assert map_survey(robots, points, times, scale * evaluate_field(points, 0)).time is None


CLOCK_FAULTS = {
    "starts at zero": lambda robots, times: times + 1.8e9 * (robots > 0),
    "is a day ahead": lambda robots, times: times + 86_400 * (robots == 0),
    "jumps ahead": lambda robots, times: times + 1e6 * ((robots == 0) & (times > 1500)),
    "restarts everywhere": lambda robots, times: times % 2000,
    "is absurd twice": lambda robots, times: np.where(np.isin(times, times[[50, -1]]), 1e14, times),
    "is missing at first": lambda robots, times: np.where(times < 1000, np.nan, times),
}


@pytest.mark.parametrize("name", CLOCK_FAULTS)
def test_map_is_of_the_present_if_a_clock(name):
    robots, points, times, values = sample_survey()
    assert compute_rmse(map_survey(robots, points, CLOCK_FAULTS[name](robots, times), values)) < 0.15


@pytest.mark.parametrize("survey_s", [0, 1200])
def test_map_is_of_the_second_of_two_surveys_a_month_apart(survey_s):
    fractions = np.linspace(0, 1, 400)
    track = np.column_stack([3 + 3 * np.sin(40 * fractions), 6 * fractions])
    points, is_second = np.vstack([track, track[:, ::-1]]), np.arange(800) >= 400
    times = np.tile(survey_s * fractions, 2) + 30 * 86_400 * is_second
    values = evaluate_field(points, DURATION_S) + ~is_second * (4 + 2 * np.sin(points[:, 0] / 2 + 1))
    live_map = map_survey(np.zeros(800), points, times, np.random.default_rng(0).normal(values, NOISE_STD))
    assert live_map.time == times[-1]
    assert compute_rmse(live_map) < NOISE_STD


def test_robots_that_come_later_keep_their_times_and_are_not_faulty():
    robots, points, times, values = sample_survey(robot_count=3)
    live_map = map_survey(np.where(times > 2200, 3, robots), points, times, values)
    assert (live_map.time, live_map.faults) == (DURATION_S, {})
    assert compute_rmse(live_map) < 0.1


def test_faulty_robot_and_spike_are_no_change():
    robots, points, times, values = sample_survey(300, 5)
    values[robots == 4] += 3
    values[-3] = 9999
    live_map = map_survey(robots, points, times, values)
    assert {robot: fault.offset for robot, fault in live_map.faults.items()} == {
        "4": pytest.approx(3, abs=0.1)
    }
    assert 9999 in [outlier.value for outlier in live_map.outliers]
    assert compute_rmse(live_map) < 0.1


def test_remote_position_still_gives_a_map():
    robots, points, times, values = sample_survey()
    points[5] = 7e8
    assert compute_rmse(map_survey(robots, points, times, values)) < 1.1


def test_robots_that_never_move_show_change():
    robots, _, times, _ = sample_survey(4000, 5)
    points = TEST_POINTS[robots]
    values = np.random.default_rng(0).normal(evaluate_field(points, times), NOISE_STD)
    mean = map_survey(robots, points, times, values).mean(points[:5])
    np.testing.assert_allclose(mean, evaluate_field(points[:5], DURATION_S), atol=0.1)


@pytest.mark.parametrize("station_count", [1, 2])
def test_few_stations_show_change_but_not_noise_or_a_spike(station_count):
    robots, _, times, _ = sample_survey(3000, station_count)
    points, noise = TEST_POINTS[robots], np.random.default_rng(0).normal(0, NOISE_STD, len(times))
    mean, std = map_survey(robots, points, times, evaluate_field(points, times) + noise).predict(points[:1])
    assert abs(mean - evaluate_field(points[:1], DURATION_S)) < 1.96 * std < 4 * NOISE_STD
    noise[-5] = 50
    assert map_survey(robots, points, times, evaluate_field(points, 0) + noise).time is None


def test_fit_pools_old_bins_of_robots_that_have_left(monkeypatch):
    monkeypatch.setattr(time_bins, "MAX_CELL_COUNT", 200)
    robots, points, times, values = sample_survey(1500)
    live_map = map_survey(robots + 4 * (times // 1001), points, times, values)
    assert live_map.predictor.global_sum[0].size <= 5 * 200  # five numbers per cell
    assert compute_rmse(live_map) < 0.1


def test_nodes_agree_on_the_present_and_report_its_time(start_node, wait_until, short_intervals):
    robots, points, times, values = sample_survey(160, 2)
    nodes = [first := start_node("first"), start_node("second", first)]
    for robot, node in enumerate(nodes):
        rows = np.random.default_rng(0).permutation(np.flatnonzero(robots == robot))
        node.add(points[rows], values[rows], times=times[rows])
    static_node = start_node("static", first, static=True)
    wait_until(lambda: all(sum(node.readings().values()) == 160 for node in (*nodes, static_node)))
    np.testing.assert_array_equal(*(node.map().predict(TEST_POINTS) for node in nodes))
    assert compute_rmse(first.map()) < 0.15
    assert static_node.map().time is None
    statuses = [node.get_status() for node in (first, static_node)]
    assert [(item["changing"], item["map_time"]) for item in statuses] == [(True, DURATION_S), (False, None)]


@pytest.mark.parametrize("times", [[1, 2, 3], np.nan, 1.8e18, "noon", np.datetime64("2027-01-08"), [[1, 2]]])
def test_invalid_times_add_nothing(start_node, times):
    with pytest.raises(swarmsbl.BadInput, match=r"^times must"):
        (node := start_node("rover")).add([(0, 0), (1, 1)], [1, 2], times=times)
    assert not node.readings()
