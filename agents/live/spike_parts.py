"""Finds the spikes among the parts of pooled cells, so that a spike costs no other reading of its cell."""

import numpy as np

from ..learning.maps.neighbours import find_nearest_rows
from ..learning.maps.peaks import Mask
from ..model_selection.spike_screening import MIN_HAMPEL_COUNT, find_contradicted_readings
from .cell_accumulator import MIN_GAP_RATIO, CellAccumulator
from .cell_table import CellTable

_RING_COUNT = 6  # one ring of cells in a plane


def find_spikes_among_bins(table: CellTable) -> Mask:
    """Return the mask of the rows that their robot would have rejected, had its cell been one time bin."""
    is_spike, is_small = np.zeros(len(table.counts), bool), table.counts < MIN_HAMPEL_COUNT
    groups = table.group_by_robot_cell()
    order = np.argsort(groups, kind="stable")
    starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    is_candidate = (
        (np.bincount(groups, table.counts) >= MIN_HAMPEL_COUNT)
        & (np.bincount(groups, is_small) > 0)
        & (
            np.maximum.reduceat(table.sequence_numbers[order], starts)
            > np.minimum.reduceat(table.sequence_numbers[order], starts)
        )
    )
    for start, end in np.column_stack([starts, np.append(starts[1:], len(order))])[is_candidate].tolist():
        rows, cells = order[start:end], list[CellAccumulator]()
        for row in rows[~is_small[rows]]:
            cells.append(
                CellAccumulator.from_moments(int(table.counts[row]), table.means[row], table.scatter[row])
            )
        rows = rows[is_small[rows]].repeat(table.counts[rows[is_small[rows]]].astype(int))
        moments = CellAccumulator.merge(cells, table.means[:0]).moments
        is_spike[rows[CellAccumulator(moments, table.means[rows]).find_spikes()]] = True
    return is_spike


def find_spike_rows(table: CellTable) -> Mask:
    """Return the mask of the rows of few readings that the rest of their cell and its ring contradict."""
    cells, groups = table.pool_cells()
    is_spike = np.zeros(len(groups), bool)
    rows = np.flatnonzero((table.counts < MIN_HAMPEL_COUNT) & (table.counts < cells.counts[groups]))
    if not len(rows) or len(cells.values) == 1:
        return is_spike
    values, counts, cell_rows = table.means[rows, 2], table.counts[rows], groups[rows]
    cell_values = cells.values[cell_rows]
    mate_means = cell_values + (cell_values - values) * counts / (cells.counts[cell_rows] - counts)
    # At a narrow peak the rest of the cell is raised too, so the local fit tests the whole cell.
    rings = find_nearest_rows(cells.points, cells.points[cell_rows], _RING_COUNT + 1)[:, 1:]
    mate_deviations = np.abs(mate_means - np.median(cells.values[rings], axis=1))
    is_spike[rows] = (
        np.abs(values - mate_means) > MIN_GAP_RATIO * mate_deviations
    ) & find_contradicted_readings(
        values, None, mate_means, cell_rows, cells.points, cells.values, cells.counts.astype(np.int64)
    )
    return is_spike
