"""A node's first look at its times: the test of a batch map, with each robot's time bins as its readings."""

from collections.abc import Iterable

import numpy as np

from ..learning.linalg.gram import Array, Indices
from ..learning.maps.binning import Observations
from ..learning.maps.cells import Cells
from ..learning.maps.lattice_index import NodeIndex
from ..learning.maps.peaks import Mask
from ..model_selection.cell_analysis import CellAnalysis
from ..model_selection.change_detection import (
    MAX_TESTED_COUNT,
    compute_bin_scatter,
    compute_residuals,
    differs_between_boxes,
    select_bin_level,
    select_tested_rows,
    shows_change,
    sum_residual_terms,
)
from ..model_selection.fault_detection import Fault, FaultKind
from .cell_history import PERIOD_S
from .cell_table import CellTable
from .clock_runs import align_clocks, find_clock_runs
from .faulty_robots import correct_faults
from .spike_parts import find_spikes_among_bins

_MIN_DURATION_S = 3 * PERIOD_S  # below which a cell's bins cannot resolve a change
_FENCE_QUANTILE = 0.02  # values are clipped at one range beyond these quantiles, so a spike hides no change


def find_changing_times(
    raw_table: CellTable, faults: dict[str, Fault], static_cells: Cells, analysis: CellAnalysis
) -> CellTable | None:
    """Return `raw_table` with its times on one scale if they show change, and otherwise None.

    `faults`, `static_cells` and their `analysis` are those of the static map.
    """
    runs = find_clock_runs(raw_table)
    if not runs or np.nanmax(raw_table.end_times) - np.nanmin(raw_table.end_times) < _MIN_DURATION_S:
        return None
    table, is_usable = correct_faults(raw_table, _select_contemporary_faults(raw_table, faults))
    lower, upper = np.quantile(table.values[is_usable], [_FENCE_QUANTILE, 1 - _FENCE_QUANTILE])
    table.values[:] = table.values.clip(2 * lower - upper, 2 * upper - lower)
    if not (value_std := float(table.values[is_usable].std())):
        return None
    # A bin is one reading here. Its second part is left out, since the two would predict each other.
    keys = np.column_stack([table.indices, table.sequence_numbers])
    is_first_part = np.append(
        True, np.diff(keys, axis=0).any(axis=1) | (table.robots[1:] != table.robots[:-1])
    )
    is_used = is_usable & is_first_part
    bins = table._replace(counts=np.ones(len(keys)), scatter=np.zeros_like(table.scatter))
    cells = bins.select_rows(is_used).pool_cells(static_cells.side)[0]
    noise_variances = analysis.has_independent_errors * static_cells.repeat_variance / cells.counts
    readings = Observations(table.points * cells.side, table.values)
    residuals = np.full(len(table.values), np.nan)

    def get_residuals(rows: Indices) -> Array:
        if len(missing_rows := np.unique(rows[np.isnan(residuals[rows])])):
            residuals[missing_rows] = compute_residuals(
                cells, noise_variances, analysis.model, readings.select_rows(missing_rows)
            )
        return np.asarray(residuals[rows])

    get_residuals(np.arange(len(keys))[:: 1 + len(keys) // MAX_TESTED_COUNT])  # a small table's in one call
    end_times = align_clocks(table, runs, get_residuals)
    if np.nanmax(end_times) - np.nanmin(end_times) < _MIN_DURATION_S:
        return None
    # Ranks stand in for the times, so that a long pause does not put all readings in two periods.
    times = np.nan_to_num(end_times - table.lags, nan=-np.inf)
    fractions = np.searchsorted(np.sort(times), times) / len(times)

    def compute_statistics(masks: Iterable[Mask]) -> Array:
        """Return the statistics of the rows in `masks`, each of which stands for one robot."""
        tracks = [select_tested_rows(np.flatnonzero(mask), fractions) for mask in masks]
        rows, track_indices = np.concatenate(tracks), np.repeat(range(len(tracks)), list(map(len, tracks)))
        return sum_residual_terms(
            cells, readings.points[rows], get_residuals(rows), fractions[rows], value_std, track_indices
        )

    robots, are_stations = np.unique(table.robots), static_cells.are_stations
    statistics = compute_statistics(is_used & (table.robots == robot) for robot in robots)
    # Unlike an agent, a node can also pair one robot's visit with another's, which follows it much sooner.
    is_changing = shows_change(statistics, are_stations) or (
        len(robots) > 1 and shows_change(compute_statistics([is_used]), are_stations)
    )
    if not (is_changing or (are_stations and _differs_between_bins(table.select_rows(is_used)))):
        return None
    rows = np.flatnonzero(is_used & np.isfinite(times))
    bin_s = _select_bin_duration(table.select_rows(rows), times[rows], value_std, statistics)
    return _merge_survey_times(raw_table._replace(end_times=end_times), bin_s)


def _differs_between_bins(table: CellTable) -> bool:
    """Return whether the time bins of the stations in `table` differ by more than their scatter explains.

    A station has about ten bins, so with few stations only their readings are enough evidence.
    """
    table = table.select_rows(~find_spikes_among_bins(table))
    groups = table.group_by_robot_cell()
    residuals = table.values - table.compute_pooled_moments(groups)[1][groups, -1]
    square_sum = float(table.scatter[:, -1].sum() + table.counts @ residuals**2)
    return differs_between_boxes(table.counts, table.counts * residuals, square_sum, 0.0)


def _select_bin_duration(table: CellTable, times: Array, value_std: float, statistics: Array) -> float:
    """Return the seconds of the time bin that a batch map of `table` would have, or 0 if it has no span."""
    if not (len(times) and (duration_s := float(np.ptp(times)))):
        return 0.0
    fractions = ((times - times.min()) / duration_s).clip(max=np.nextafter(1, 0))
    scatter = compute_bin_scatter(table.values / value_std, NodeIndex(table.indices).inverse, fractions)
    return duration_s * 0.5 ** select_bin_level(scatter, statistics)


def _merge_survey_times(table: CellTable, bin_s: float) -> CellTable:
    """Return `table` with one time per survey, if pauses divide it into surveys all shorter than `bin_s`.

    Within one pass, the time is a function of the position. A fit to the exact times could therefore take
    the spatial pattern of a change between the surveys for a fast common swing, and extrapolate that.
    """
    times = np.sort(table.end_times[~np.isnan(table.end_times)])
    is_pause = np.diff(times) > bin_s
    start_times, end_times = times[np.append(True, is_pause)], times[np.append(is_pause, True)]
    if (end_times - start_times).max() >= bin_s:
        return table
    return table._replace(
        end_times=np.append(end_times, np.nan)[np.searchsorted(end_times, table.end_times)],
        lags=np.where(table.lags > bin_s, table.lags, 0.0),
    )


def _select_contemporary_faults(table: CellTable, faults: dict[str, Fault]) -> dict[str, Fault]:
    """Return `faults` but those of robots that came after all others, and may have seen a change."""
    times = np.nan_to_num(table.end_times, nan=-np.inf)
    healthy_times = times[~np.isin(table.robots, list(faults))]
    return {
        robot: fault
        for robot, fault in faults.items()
        if fault.kind == FaultKind.STUCK
        or np.quantile(times[table.robots == robot], 0.5, method="lower") <= healthy_times.max()
    }
