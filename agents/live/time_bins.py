"""Pools all robots' cells into time bins that grow with their age, so that a fit's cost stays bounded.

The bins depend only on the stored cells, so every node has the same, also for robots that have left.
"""

from dataclasses import replace

import numpy as np

from ..learning.linalg.gram import Array, Indices
from ..learning.maps.binning import Weighting
from ..learning.maps.cells import Cells
from ..learning.maps.lattice_index import NodeIndex
from ..learning.maps.peaks import Mask
from .cell_history import PERIOD_S
from .cell_table import CellTable, limit_scatter

MAX_CELL_COUNT, MAX_BINS_PER_SITE = 2000, 2
"""A fit has the greater of these two: about two seconds' work, or a past and a present for a large map."""
_FINEST_BIN_S = PERIOD_S / 4  # so that pooling adds little to a robot's own bins
_MIN_STEP_RATIO = 2.0**-12  # to the age of the latest tenth, so that a fit's 16 levels span a steady mission
_BINS_PER_E_FOLD = 2.0 ** np.arange(10, -4, -0.5)  # of the age: the candidates, finest first
_FAULT_BIN_COUNT = 16  # over the survey; readings in one bin count as contemporary
_MIN_VARIANCE_RATIO = 1e-6  # of the largest, for the cells that are short


def _fill_times(table: CellTable) -> CellTable:
    """Return `table` with every row's mean time in the survey. Those without a time precede all others."""
    first_time, last_time = np.nanmin(table.end_times), np.nanmax(table.end_times)
    # A merged bin can reach back before every bin's end, but a bad timestamp in it can give any lag.
    min_time = first_time - (last_time - first_time) / 2
    end_times = np.nan_to_num(table.end_times, nan=min_time)
    return table._replace(end_times=end_times, lags=table.lags.clip(0, end_times - min_time))


def add_fault_time_axis(table: CellTable) -> CellTable:
    """Return `table` with a time axis as long as the area is wide, on which neighbours are contemporary."""
    table = _fill_times(table)
    times = table.end_times - table.lags
    fractions = np.searchsorted(np.sort(times), times) / len(times)
    ranked_table = table._replace(end_times=fractions * table.robust_extent, lags=np.zeros(len(times)))
    return ranked_table.add_time_axis((fractions * _FAULT_BIN_COUNT).astype(np.intp), 1.0)


def pool_timed_cells(table: CellTable, width: tuple[float, ...], is_apart: Mask) -> tuple[Cells, Indices]:
    """Return the cells of `table` with the time as their last axis, and each row's cell.

    Each row in `is_apart` stays a cell of its own.
    """
    has_time, table = ~np.isnan(table.end_times), _fill_times(table)
    ages = table.end_times.max() - (table.end_times - table.lags)
    site_indices = NodeIndex(table.indices).inverse
    max_count = max(MAX_CELL_COUNT, MAX_BINS_PER_SITE * (site_indices.max() + 1))
    for density in _BINS_PER_E_FOLD:
        bin_indices = (density * np.log1p(ages / (density * _FINEST_BIN_S))).astype(np.intp) + 1
        bin_indices *= has_time
        if len(NodeIndex(np.column_stack([site_indices, bin_indices]))) <= max_count:
            break
    bin_indices[is_apart] = -1 - np.arange(is_apart.sum())
    timed_table = table.add_time_axis(bin_indices, _FINEST_BIN_S)
    cells, groups = timed_table.pool_cells(np.array([*width, _FINEST_BIN_S]))
    cells = replace(
        cells, steps=np.array([0, 0, max(_FINEST_BIN_S, _MIN_STEP_RATIO * np.quantile(ages, 0.1)), 0])
    )
    counts, _, scatter = timed_table.compute_pooled_moments(groups)
    durations = _FINEST_BIN_S * np.sqrt(12 * scatter[:, 2] / counts)
    durations[groups[~has_time]] = np.inf
    site_counts, _, site_scatter = table.compute_pooled_moments(site_indices)
    total_variance = limit_scatter(site_scatter[:, -1], site_counts).sum() / max((site_counts - 1).sum(), 1)
    return _weight_by_duration(
        cells, durations, limit_scatter(scatter[:, -1], counts), total_variance
    ), groups


def _weight_by_duration(cells: Cells, durations: Array, scatter: Array, total_variance: float) -> Cells:
    """Return `cells`, whose long ones report the field's variance over their `durations` as noise.

    The model takes a cell for one moment, and its mean differs from that moment's value by about so much.
    That variance is pooled from the cells' `scatter` per octave of duration, up to `total_variance`.
    """
    is_long, dofs = durations > 2 * PERIOD_S, cells.counts - 1
    if not (is_long.any() and total_variance):
        return cells
    octaves = np.unique_inverse(np.floor(np.log2(durations[is_long]))).inverse_indices
    variances = np.full(len(durations), _MIN_VARIANCE_RATIO * total_variance)
    pooled_variances = np.bincount(octaves, scatter[is_long]) / np.bincount(octaves, dofs[is_long]).clip(
        min=1
    )
    variances[is_long] += pooled_variances[octaves].clip(max=total_variance)
    variances[np.isinf(durations)] = total_variance
    short_variance = scatter[~is_long].sum() / max(dofs[~is_long].sum(), 1)
    return replace(
        cells,
        weights=total_variance / variances,
        weighting=Weighting(total_variance**0.5, 0.0),
        scatter=np.append(cells.scatter[:-1], short_variance * dofs.sum()),
    )
