"""Tests of agents with their own reading counts, noise, territories and nodes."""

import numpy as np
import pytest
from scipy.stats import ks_2samp

import swarmsbl
from swarmsbl.scenarios.loader import load_scenario
from swarmsbl.scenarios.plan import build_plan
from swarmsbl.scenarios.territories import sample_territories


def build_world(source, overrides=None):
    return build_plan(load_scenario(source, overrides)).world


def find_nearest(points, positions):
    """Return the index of the nearest of `positions` to each of `points`."""
    return np.linalg.norm(points[:, None] - positions, axis=2).argmin(axis=1)


def test_lists_set_agent_count_and_keep_readings():
    result = swarmsbl.run("sinc", {"field.readings": [5, 0, 85], "field.snr_db": [20] * 3}, in_memory=True)
    assert [agent.readings for agent in result.agents] == [5, 0, 85]
    assert result.estimate.nmse == pytest.approx(swarmsbl.run("sinc", in_memory=True).estimate.nmse)


def test_each_agent_has_its_own_noise():
    world = build_world("sinc", {"field.readings": 4000, "field.snr_db": [0, 40, 20]})
    for share, snr_db in zip(world.shares, [0, 40, 20], strict=True):
        truth = world.truth.at(share.points)
        noise_std = (share.values - truth).std()
        assert 10 * np.log10(np.mean(truth**2) / noise_std**2) == pytest.approx(snr_db, abs=0.5)
        np.testing.assert_allclose(share.std, noise_std, rtol=0.05)


def test_grid_fit_is_weighted_by_inverse_noise_variance():
    overrides = {"field.readings": [30, 60, 20], "field.snr_db": [30, 0, 15]}
    result, shares = swarmsbl.run("sinc", overrides, in_memory=True), build_world("sinc", overrides).shares
    answer, basis = result.answer, result.get_field_map().predictor.basis
    Phi = np.vstack([basis.design(share.points, answer.support) / share.std[:, None] for share in shares])
    y = np.concatenate([share.values / share.std for share in shares])
    expected = np.linalg.solve(Phi.T @ Phi + np.diag(1 / answer.gamma[answer.support]), Phi.T @ y)
    np.testing.assert_allclose(answer.weights[0, answer.support], expected, atol=2e-3)


def test_noisy_agent_does_not_spoil_selected_basis():
    overrides = {"basis.grid": None, "basis.width": None, "field.readings": 40, "field.snr_db": [40, 0]}
    estimate = swarmsbl.run("sinc", overrides, in_memory=True).estimate
    assert estimate.nmse < 0.1  # the mean of the two agents' readings would have a noise of 0.7
    assert estimate.coverage > 0.85


@pytest.mark.parametrize("seed", range(6))
def test_territories_are_uniform_in_voronoi_cells(seed):
    rng = np.random.default_rng(seed)
    positions = rng.uniform(0.05, 0.95, (1 + 2 * seed, 2))
    counts = [2000, *rng.integers(0, 20, len(positions) - 1).tolist()]
    points = sample_territories(positions, counts, rng)
    np.testing.assert_array_equal(find_nearest(points, positions), np.repeat(range(len(counts)), counts))
    candidates = rng.random((50_000, 2))
    expected = candidates[find_nearest(candidates, positions) == 0]
    assert ks_2samp(points[:2000], expected).pvalue.min() > 1e-3


@pytest.mark.parametrize("topology", ["grid", "random"])
def test_four_agents_get_one_quadrant_each(topology):
    world = build_world(
        "sinc", {"swarm.agents": 4, "swarm.topology": topology, "field.partition": "territory"}
    )
    centre = np.mean(world.truth.region, axis=1)
    quadrants = [np.unique(np.sign(share.points - centre), axis=0).tolist() for share in world.shares]
    assert quadrants == [[[-1, 1]], [[1, 1]], [[-1, -1]], [[1, -1]]]


@pytest.mark.parametrize("topology", ["ring", "line", "star", "geometric"])
@pytest.mark.parametrize("agent_count", [1, 2, 7])
def test_territories_exist_on_every_topology(topology, agent_count):
    overrides = {"swarm.agents": agent_count, "swarm.topology": topology, "field.partition": "territory"}
    assert [len(np.unique(share.points, axis=0)) for share in build_world("sinc", overrides).shares] == (
        [9] * agent_count
    )


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ("sinc", {"field.readings": [1, 2], "swarm.agents": 3}, "field.readings has 2 values.* 3 agents"),
        ("sinc", {"field.readings": [1, 2], "field.snr_db": [1, 2, 3]}, "field.snr_db has 3 values"),
        ("sinc", {"field.readings": [0, 0]}, "0 for every agent"),
        ("explore", {"field.snr_db": [10, 20]}, "field.snr_db.* robots that move"),
        ("patrol", {"field.partition": "territory"}, "field.partition.* robots that move"),
    ],
)
def test_invalid_agent_settings_are_rejected(source, overrides, message):
    with pytest.raises(swarmsbl.BadInput, match=message):
        build_world(source, overrides)


@pytest.fixture
def build_linked_world(tmp_path):
    """Return a function that builds the world of a `table` with `row_counts` by robot, on `links`."""

    def build_from_links(row_counts, links, table="survey"):
        rng = np.random.default_rng(0)
        labels = [label for label, count in row_counts.items() for _ in range(count)]
        rows = ["{},{},{},{}".format(label, *rng.random(3)) for label in labels]
        (tmp_path / "data.csv").write_text("\n".join(["robot,x,y,v", *rows, ""]))
        (tmp_path / "links.txt").write_text(links)
        return build_world(
            {table: {"files": tmp_path / "data.csv"}, "swarm": {"topology": tmp_path / "links.txt"}}
        )

    return build_from_links


@pytest.mark.parametrize("table", ["survey", "samples"])
@pytest.mark.parametrize(
    ("row_counts", "links", "expected"),
    [
        ({"9": 4, "2": 6}, "2 5\n5 9\n", [6, 0, 4]),
        ({"mote-02": 4, "mote-1": 6}, "0 1\n1 2\n", [0, 6, 4]),
        ({"10": 4, "9.0": 6}, "9 10\n10 11\n", [6, 4, 0]),
        ({"ada": 4, "bob": 6}, "2 5\n5 9\n", [4, 3, 3]),
    ],
)
def test_robots_are_at_nodes_with_their_ids(build_linked_world, table, row_counts, links, expected):
    world = build_linked_world(row_counts, links, table)
    assert [share.row_count for share in world.shares] == expected
    assert not world.input_report.notes


def test_robots_without_nodes_are_assigned_in_order_with_note(build_linked_world):
    world = build_linked_world({"0": 4, "1": 6}, "1 2\n")
    assert [share.row_count for share in world.shares] == [4, 6]
    assert "no node for robot(s) 0" in world.input_report.notes[0]


def test_rows_of_robot_without_links_are_set_aside(build_linked_world):
    world = build_linked_world({"1": 4, "2": 2, "3": 6}, "1 2 0.01\n1 3 0.9\n")
    assert [share.row_count for share in world.shares] == [4, 6]
    assert (world.input_report.rows_read, world.input_report.rows_used) == (12, 10)
    assert "(lines 6, 7): a robot without links, number 2" in str(world.input_report.set_aside[0])
