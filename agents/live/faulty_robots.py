"""Finds faulty robots from the cells that a node holds. Each cell names its robot, so any node can."""

from functools import partial

import numpy as np

from ..learning.linalg.gram import Indices
from ..learning.maps.cells import compute_group_means
from ..learning.maps.local_kriging import Samples
from ..learning.maps.neighbours import find_nearest_rows
from ..learning.maps.peaks import Mask
from ..model_selection.fault_detection import MIN_WITNESS_COUNT, Comparison, Fault, compare_with_others
from .cell_table import CellTable

_RING_COUNT, _MAX_WITNESS_FRACTION = 3, 0.75  # adjacent territories own about a tenth of the nearest cells


def find_faults(table: CellTable) -> tuple[dict[str, Fault], list[str]]:
    """Return the fault of each faulty robot of `table`, and the disputed robots.

    One robot's fault distorts the test of every other. So the worst suspects are suspended until the rest
    agree, and only then tested against those. They must be a minority. Otherwise the robots that fail their
    test are disputed, and their readings stay as they are.
    """
    robots, suspects = np.unique(table.robots).tolist(), []
    if len(robots) == 1:
        return {}, []
    compare_robot = partial(_compare_robot, table, table.group_by_cell())
    initial_comparisons = comparisons = {robot: compare_robot(robot, []) for robot in robots}
    disputed_robots = [robot for robot, comparison in comparisons.items() if comparison.fault]
    while failing_robots := [robot for robot, comparison in comparisons.items() if comparison.fault]:
        suspects.append(max(failing_robots, key=lambda robot: comparisons[robot].median_error))
        if 2 * len(suspects) >= len(robots):
            return {}, disputed_robots
        comparisons = {robot: compare_robot(robot, suspects) for robot in robots if robot not in suspects}
    faults = {robot: fault for robot in suspects if (fault := compare_robot(robot, suspects).fault)}
    witness_count = sum(initial_comparisons[robot].is_interleaved and robot not in faults for robot in robots)
    if witness_count < max(MIN_WITNESS_COUNT, len(faults) + 1) or any(
        _has_single_witness(table, robot, list(faults)) for robot in faults
    ):
        return {}, list(faults)
    return faults, []


def correct_faults(table: CellTable, faults: dict[str, Fault]) -> tuple[CellTable, Mask]:
    """Return `table` with `faults` corrected, and the mask of its rows but those that cannot be corrected."""
    table = table._replace(
        means=table.means.copy(), scatter=table.scatter.copy(), has_negative=table.has_negative.copy()
    )
    for robot, fault in faults.items():
        if fault.is_correctable:
            rows = table.robots == robot
            table.values[rows] = fault.correct_values(table.values[rows])
            table.scatter[rows, -1] /= fault.scale**2
            table.has_negative[rows] = table.values[rows] < 0
    uncorrected_robots = [robot for robot, fault in faults.items() if not fault.is_correctable]
    return table, ~np.isin(table.robots, uncorrected_robots)


def _has_single_witness(table: CellTable, robot: str, faulty_robots: list[str]) -> bool:
    """Return whether one healthy robot owns nearly all cells around `robot`'s, so neither is outvoted."""
    points, is_healthy = table.points, ~np.isin(table.robots, faulty_robots)
    rows = find_nearest_rows(points[is_healthy], points[table.robots == robot], _RING_COUNT)
    return bool(
        np.unique_counts(table.robots[is_healthy][rows]).counts.max() > _MAX_WITNESS_FRACTION * rows.size
    )


def _compare_robot(table: CellTable, groups: Indices, robot: str, suspects: list[str]) -> Comparison:
    """Return the test of `robot` against all other robots of `table` but the `suspects`.

    `groups` are those of `table.group_by_cell`.
    """

    def pool_samples(mask: Mask) -> Samples:
        _, first_rows, cell_rows, _ = np.unique_all(groups[mask])
        means = compute_group_means(table.means[mask], table.counts[mask], cell_rows)[1]
        return Samples(table.indices[mask][first_rows] + means[:, :-1], means[:, -1], np.zeros(len(means)))

    is_other = table.robots != robot
    if not suspects:
        return compare_with_others(pool_samples(~is_other), pool_samples(is_other))
    others = pool_samples(is_other & ~np.isin(table.robots, suspects))
    return compare_with_others(pool_samples(~is_other), others, pool_samples(is_other).points)
