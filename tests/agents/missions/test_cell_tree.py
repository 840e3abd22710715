"""Tests of the data summary and the cell tree, against direct computation on the pooled readings."""

import os

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swarmsbl.agents.learning.maps.binning import Observations
from swarmsbl.agents.model_selection.budget import MeteredSwarm
from swarmsbl.agents.model_selection.cell_tree import CellTree, Precision
from swarmsbl.agents.model_selection.data_summary import summarize_data, tighten_bounds
from swarmsbl.protocols.link.settings import EndpointSettings
from swarmsbl.protocols.simulation.network import MemoryNetwork

AGENT_COUNT = 3


def run_masked(readings, mission):
    """Return the first result of `mission(swarm, local_readings)` on a masked triangle sharing `readings`."""
    peers = [tuple(peer for peer in range(AGENT_COUNT) if peer != agent) for agent in range(AGENT_COUNT)]
    endpoints = [
        EndpointSettings(agent, AGENT_COUNT, links, links, secure_aggregation=True)
        for agent, links in enumerate(peers)
    ]
    missions = [
        lambda swarm, rows=rows: mission(MeteredSwarm(swarm), readings.select_rows(rows))
        for rows in np.array_split(np.arange(len(readings.values)), AGENT_COUNT)
    ]
    return MemoryNetwork(endpoints, missions, get_random_bytes=os.urandom).run()[0].result


@settings(max_examples=15, deadline=None)
@given(st.integers(0, 999), st.integers(-100, 100), st.sampled_from([0, 1e3, -1e9]))
def test_summary_matches_numpy_at_any_scale_and_offset(seed, exponent, offset):
    table = (np.random.default_rng(seed).standard_t(2, (40, 3)) + offset) * 10.0**exponent

    def summarize_readings(swarm, readings):
        summary = yield from summarize_data(swarm, readings)
        return (yield from tighten_bounds(swarm, readings.points, summary))

    summary = run_masked(Observations(table[:, :2], table[:, 2]), summarize_readings)
    spread = np.ptp(table, axis=0)
    assert summary.reading_count == 40
    assert summary.has_negative == (table[:, 2] < 0).any()
    assert (np.abs(summary.mean - table.mean(axis=0)) < 1e-3 * spread).all()
    np.testing.assert_allclose(summary.std, table.std(axis=0), rtol=1e-3)
    margins = np.array([table.min(axis=0) - summary.lower, summary.upper - table.max(axis=0)]) / spread
    assert (margins > -1e-6).all()
    assert (margins[:, :2] < 1e-3).all()


@settings(max_examples=15, deadline=None)
@given(st.integers(0, 999), st.integers(1, 3), st.integers(0, 20))
def test_cells_match_grouped_readings_within_half_a_step(seed, axis_count, extra_bit_count):
    rng = np.random.default_rng(seed)
    points, values = rng.standard_normal((60, axis_count)) ** 3, rng.standard_normal(60)

    def sum_twice(swarm, readings):
        tree = CellTree(swarm, readings, (yield from summarize_data(swarm, readings)), None)
        for factor in (4, 3, 2):
            yield from tree.split_leaves((factor,) * axis_count)
        precision = Precision((2,) * axis_count, -3)
        yield from tree.sum_cells(precision)
        return (yield from tree.sum_cells(precision.add_bits(extra_bit_count)))

    cells = run_masked(Observations(points, values), sum_twice)
    table = pd.DataFrame(np.column_stack([points, values]))
    groups = table.groupby(list(np.floor((points - cells.origin) / cells.side).T))
    order = np.lexsort(np.floor(cells.get_grid_coordinates()).T[::-1])
    assert cells.counts[order].tolist() == groups.size().tolist()
    errors = np.column_stack([cells.points, cells.values])[order] - groups.mean().to_numpy()
    assert (np.abs(errors) <= 0.5001 * cells.steps).all()
    if extra_bit_count > 10:
        expected_scatter = ((table - groups.transform("mean")) ** 2).sum().to_numpy()
        assert cells.scatter == pytest.approx(expected_scatter, rel=1e-2, abs=1e-6)


def test_only_leaves_with_several_positions_are_scattered():
    stations = np.repeat([[0.0, 0.0], [10.0, 0.0]], 50, axis=0)
    site = [0, 10] + 1e-6 * np.random.default_rng(0).random((50, 2))

    def find_leaves(swarm, readings):
        tree = CellTree(swarm, readings, (yield from summarize_data(swarm, readings)), None)
        yield from tree.split_leaves((8, 8))
        return (yield from tree.find_scattered_leaves())

    readings = Observations(np.vstack([stations, site]), np.arange(150.0))
    assert run_masked(readings, find_leaves).tolist() == [False, True, False]
