"""Puts the times of all robots on one scale, whatever their clocks did.

A robot's bins are in the order of their sequence numbers, which no clock affects. A run is a stretch of them
over which its clock does not jump. Only the stored cells decide anything here, so all nodes agree.
"""

from collections.abc import Callable
from itertools import compress
from typing import NamedTuple

import numpy as np

from ..learning.linalg.gram import Array, Indices
from ..learning.maps.neighbours import find_nearest_rows
from .cell_history import PERIOD_S
from .cell_table import CellTable

_MIN_RUN_TIME_COUNT = 3  # distinct times; fewer may be bad timestamps, and cannot extend the survey
_MIN_SNAPSHOT_ROW_COUNT = 20  # which make a run with fewer times, if the clock is otherwise steady
_MIN_JUMP_RATIO = 50.0  # of a forward step to the one that the robot's usual rate of readings would give
_MIN_JUMP_FRACTION = 0.02  # of a robot's duration at that rate; smaller steps are jitter either way
_MIN_COMPARED_COUNT, _MAX_COMPARED_COUNT = 20, 300  # of a run's rows
_MAX_ALIGNED_RUN_COUNT = 64  # the largest ones, which bounds the time that alignment takes
_MIN_SHIFT_FRACTION = 0.02  # of the longest run; robots that stop together may differ by so much
_NEIGHBOUR_COUNT = 3
_MIN_CORRELATION_GAIN = 0.4
"""By which a shift must raise the correlation of a run's residuals with their neighbours', or with zero."""
_MAX_GAP_S = 10 * 365 * 86_400.0  # runs before a longer gap, as from 1970, count as having no time


class ClockRun(NamedTuple):
    """Rows of one robot that one setting of its clock has stamped."""

    rows: Indices
    start_time: float
    end_time: float
    shift_s: float
    """What must be added to its times, so that they precede its robot's later runs."""
    is_final: bool
    """Whether its robot has no later run."""


def find_clock_runs(table: CellTable) -> list[ClockRun]:
    """Return the runs of `table` that can be trusted, each in the order of its readings."""
    runs = []
    for robot in np.unique(table.robots):
        rows = np.flatnonzero((table.robots == robot) & ~np.isnan(table.end_times))
        rows = rows[np.argsort(table.sequence_numbers[rows], kind="stable")]
        steps, gaps = np.diff(table.end_times[rows]), np.diff(table.sequence_numbers[rows]).clip(min=1)
        if not (steps > 0).any():
            continue
        interval_s = np.quantile((steps / gaps)[steps > 0], 0.5, method="lower")
        tolerance_s = max(_MIN_JUMP_FRACTION * interval_s * len(rows), PERIOD_S)
        is_jump = (steps < -tolerance_s) | (
            steps > np.maximum(_MIN_JUMP_RATIO * interval_s * gaps, tolerance_s)
        )
        is_steady = steps.min() >= -tolerance_s and steps.max() <= _MAX_GAP_S
        parts = [
            part
            for part in np.split(rows, np.flatnonzero(is_jump) + 1)
            if len(np.unique(table.end_times[part])) >= _MIN_RUN_TIME_COUNT
            or (is_steady and len(part) >= _MIN_SNAPSHOT_ROW_COUNT)
        ]
        next_time = np.inf
        for part in reversed(parts):
            start_time, end_time = table.end_times[part].min(), table.end_times[part].max()
            shift_s = min(next_time - end_time, 0.0)
            runs.append(ClockRun(part, start_time, end_time, shift_s, part is parts[-1]))
            next_time = start_time + shift_s
    return runs


def align_clocks(
    table: CellTable, runs: list[ClockRun], compute_residuals: Callable[[Indices], Array]
) -> Array:
    """Return the end times of `table` on one scale, with NaN for those that fit none of `runs`.

    A run is shifted to end or to start with the others, if only that makes its residuals from the
    static map agree with theirs. So a robot that really came later or left earlier keeps its times.
    """
    times, in_run = table.end_times.copy(), np.zeros(len(table.end_times), bool)
    final_runs = sorted((run for run in runs if run.is_final), key=lambda run: run.end_time)
    reference = final_runs[len(final_runs) // 2]  # a majority's clock, or else the later one
    is_reference = [table.robots[run.rows[0]] == table.robots[reference.rows[0]] for run in runs]
    start_time = min(run.start_time + run.shift_s for run in compress(runs, is_reference))
    duration_s = max(PERIOD_S, *(run.end_time - run.start_time for run in runs))
    coordinates = table.points / table.robust_extent

    def compute_correlations(rows: Indices, shifts: Array) -> Array:
        """Return the uncentred correlation of the residuals of `rows` with their neighbours', per shift."""
        points = np.column_stack([coordinates, (times - table.lags - reference.end_time) / duration_s])
        shifted_points = points[rows] + np.outer(shifts / duration_s, (0, 0, 1))[:, None]
        neighbours = find_nearest_rows(points[in_run], shifted_points, _NEIGHBOUR_COUNT)
        residuals = compute_residuals(rows)
        nearby = compute_residuals(np.flatnonzero(in_run)[neighbours]).mean(axis=2)
        norms = np.linalg.norm(residuals) * np.linalg.norm(nearby, axis=1)
        return np.asarray(nearby @ residuals / np.where(norms > 0, norms, 1))

    order = sorted(
        range(len(runs)), key=lambda i: (runs[i] is not reference, not is_reference[i], -len(runs[i].rows))
    )
    for rank, run in enumerate(map(runs.__getitem__, order)):
        shift_s, rows = run.shift_s, run.rows[:: 1 + len(run.rows) // _MAX_COMPARED_COUNT]
        shifts = [reference.end_time - run.end_time, start_time - run.start_time, 0.0]
        shifts = [shift for shift in shifts if abs(shift - shift_s) > _MIN_SHIFT_FRACTION * duration_s]
        if (
            shifts
            and rank < _MAX_ALIGNED_RUN_COUNT
            and min(len(rows), int(in_run.sum())) >= _MIN_COMPARED_COUNT
        ):
            initial_correlation, *correlations = compute_correlations(rows, np.array([shift_s, *shifts]))
            if max(correlations) > _MIN_CORRELATION_GAIN + max(initial_correlation, 0.0):
                shift_s = shifts[np.argmax(correlations)]
        times[run.rows] += shift_s
        in_run[run.rows] = True
    run_times, margin_s = np.sort(times[in_run]), _MIN_JUMP_FRACTION * duration_s
    first_time = run_times[np.diff(run_times, prepend=-np.inf) > _MAX_GAP_S][-1]
    return np.where((times >= first_time - margin_s) & (times <= run_times[-1] + margin_s), times, np.nan)
