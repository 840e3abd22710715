"""Tests of a robot's cells, their encoding, and the map of several robots' cells."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmsbl.agents.live.cell_accumulator import CellAccumulator
from swarmsbl.agents.live.cell_codec import decode_cell, encode_cell
from swarmsbl.agents.live.cell_map import fit_map
from swarmsbl.protocols.link.wire import InvalidFrameError

TEST_POINTS = np.random.default_rng(9).uniform(1, 19, (500, 2))


def evaluate_field(points):
    return 15 + 3 * np.sin(points[:, 0] / 3) * np.cos(points[:, 1] / 4)


def accumulate_rows(rows, batch_count=1):
    """Return the cell of `rows`, stored and read again after each of `batch_count` batches."""
    cell = CellAccumulator()
    for batch in np.array_split(rows, batch_count):
        cell = CellAccumulator.from_bytes(cell.add_readings(batch).to_bytes())
    return cell


def sample_robots(seed=0, robot_count=5, count=50):
    rng = np.random.default_rng(seed)
    tracks = rng.uniform(0, 20, (robot_count, count, 2))
    return {
        f"rover-{index}": (points, evaluate_field(points) + 0.05 * rng.standard_normal(count))
        for index, points in enumerate(tracks)
    }


def map_robots(robots, excluded_robots=()):
    """Return the map of the readings of `robots` in unit cells, and its RMSE."""
    robot_cells = []
    for name, (points, values) in robots.items():
        indices = np.floor(points).astype(int)
        for index in np.unique(indices, axis=0):
            cell = accumulate_rows(
                np.column_stack([points - index, values])[(indices == index).all(axis=1)]
            ).summarize()
            robot_cells.append((name, tuple(index), decode_cell(encode_cell(cell), cell.reading_count)))
    live_map = fit_map((1.0, 1.0), robot_cells, excluded_robots)
    return live_map, np.sqrt(np.mean((live_map.mean(TEST_POINTS) - evaluate_field(TEST_POINTS)) ** 2))


@given(
    st.integers(0, 2**32),
    st.integers(1, 200),
    st.integers(1, 7),
    st.sampled_from([1e-30, 1, 1e30]),
    st.sampled_from([0, -0.5, 1e7]),
)
def test_published_cell_has_the_moments_of_its_readings(seed, count, batch_count, scale, offset):
    rng = np.random.default_rng(seed)
    rows = np.column_stack([rng.random((count, 2)), scale * (offset + rng.permutation(count) / count)])
    cell = decode_cell(encode_cell(accumulate_rows(rows, batch_count).summarize()), count)
    assert (cell.rejected_count, cell.has_negative) == (0, offset < 0)
    np.testing.assert_allclose(cell.centroid, rows[:, :2].mean(axis=0), atol=1e-5)
    assert cell.value == pytest.approx(rows[:, 2].mean(), rel=1e-10, abs=1e-12 * scale)
    np.testing.assert_allclose(cell.scatter, count * rows.var(axis=0), rtol=0.012)


@given(st.integers(0, 2**32), st.integers(1, 6), st.sampled_from([100.0, -9999.0, 1e90]), st.integers(1, 9))
def test_spikes_in_a_cell_are_rejected_in_any_order(seed, spike_count, spike, batch_count):
    rng = np.random.default_rng(seed)
    rows = np.column_stack([rng.random((120, 2)), rng.normal(2, 0.1, 120)])
    spike_rows = rng.choice(120, spike_count, replace=False)
    rows[spike_rows, 2] = spike
    cell = accumulate_rows(rows, batch_count).summarize()
    assert (cell.reading_count, cell.rejected_count, cell.has_negative) == (120, spike_count, False)
    assert cell.value == pytest.approx(np.delete(rows[:, 2], spike_rows).mean())


@pytest.mark.parametrize("values", [[0.0] * 30 + [1.0], [*np.linspace(2, 2.1, 20), *np.linspace(50, 51, 20)]])
def test_rare_detection_and_lasting_change_stay_in_a_cell(values):
    cell = accumulate_rows(np.column_stack([np.full((len(values), 2), 0.5), values]), len(values)).summarize()
    assert cell.value == pytest.approx(np.mean(values))


@given(st.binary(max_size=24), st.integers(1, 1000))
def test_any_bytes_give_a_finite_cell_or_a_frame_error(body, reading_count):
    with suppress(InvalidFrameError):
        cell = decode_cell(body, reading_count)
        assert np.isfinite([*cell.centroid, cell.value, *cell.scatter]).all()
        assert cell.rejected_count < reading_count


def test_spike_is_named_and_leaves_the_map_unchanged():
    robots = sample_robots()
    clean_map, clean_rmse = map_robots(robots)
    points, values = robots["rover-2"]
    values[7] = -9999
    live_map, rmse = map_robots(robots)
    assert rmse < 1.25 * clean_rmse < 0.05
    assert np.median(live_map.predict(TEST_POINTS)[1] / clean_map.predict(TEST_POINTS)[1]) < 1.25
    outlier = min(live_map.outliers, key=lambda cell: cell.value)
    assert outlier.robot == "rover-2"
    assert np.abs(outlier.position - points[7]).max() < 1
    assert live_map.readings == dict.fromkeys(robots, 50)


@pytest.fixture(scope="module")
def fault_free_map():
    return map_robots(sample_robots(1))


@pytest.mark.parametrize(
    ("kind", "distort"),
    [("OFFSET", lambda v: v + 2), ("UNIT", lambda v: 1.8 * v + 32), ("STUCK", lambda v: 0 * v + 15)],
)
def test_faulty_robot_is_named(fault_free_map, kind, distort):
    robots = sample_robots(1)
    clean_map, clean_rmse = fault_free_map
    robots["rover-3"] = robots["rover-3"][0], distort(robots["rover-3"][1])
    live_map, rmse = map_robots(robots)
    assert not clean_map.faults
    assert {robot: fault.kind.name for robot, fault in live_map.faults.items()} == {"rover-3": kind}
    assert rmse < 1.3 * clean_rmse


def test_one_of_two_robots_is_not_accused_but_can_be_excluded():
    robots = sample_robots(2, 2, 120)
    robots["rover-1"] = robots["rover-1"][0], robots["rover-1"][1] + 5
    assert not map_robots(robots)[0].faults
    live_map, rmse = map_robots(robots, ["rover-1"])
    assert live_map.readings == {"rover-0": 120}
    assert rmse < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_robots_of_another_territory_are_no_witnesses(seed):
    rng, robots = np.random.default_rng(seed), {}
    for index in range(5):
        points = rng.uniform(0, [10, 20], (80, 2)) + np.array([10 * (index > 1), 0])
        robots[f"rover-{index}"] = points, evaluate_field(points) + rng.normal(2 * (index == 1), 0.05, 80)
    assert not map_robots(robots)[0].faults


@pytest.mark.parametrize(
    ("own_count", "other_count", "spike_count", "noise_std", "spike"),
    [
        (1, 0, 1, 0.05, 9999.0),
        (1, 0, 1, 0.05, -9999.0),
        (2, 0, 1, 0.05, 9999.0),
        (3, 0, 1, 0.05, -9999.0),
        (0, 1, 1, 0.05, 9999.0),
        (1, 40, 1, 0.05, -9999.0),
        (1, 0, 2, 0.05, 9999.0),
        (50, 0, 1, 0, -9999.0),
    ],
)
def test_spike_costs_no_other_reading_of_its_cell(own_count, other_count, spike_count, noise_std, spike):
    rng, robots = np.random.default_rng(0), sample_robots(3, 2, 100)

    def add_readings(name, values):
        points = rng.uniform((20, 10), (21, 11), (len(values), 2))  # in a cell that has no others
        robots[name] = np.vstack([robots[name][0], points]), np.append(robots[name][1], values)

    add_readings("rover-0", rng.normal(13.7, noise_std, own_count))
    add_readings("rover-1", rng.normal(13.7, noise_std, other_count))
    clean_map, _ = map_robots(robots)
    add_readings("rover-0", [spike] * spike_count)
    live_map, _ = map_robots(robots)
    np.testing.assert_allclose(live_map.predict(TEST_POINTS), clean_map.predict(TEST_POINTS), rtol=1e-3)
    outliers = [(cell.robot, cell.value, cell.reading_count) for cell in live_map.outliers]
    assert outliers == [("rover-0", spike, spike_count)]


def test_top_of_a_narrow_peak_is_no_spike():
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 20, (1200, 2))
    values = 100 * np.exp(-2 * np.sum((points - 10) ** 2, axis=1)) + rng.normal(0, 0.1, 1200)
    robots = {f"rover-{index}": (points[index::3], values[index::3]) for index in range(3)}
    assert not [cell for cell in map_robots(robots)[0].outliers if cell.value > 50]
