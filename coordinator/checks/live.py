"""Checks a live swarm's final map against the replicated readings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from ...agents.learning.maps.cells import Cells
from ...agents.live.cell_map import pool_map_cells
from ...agents.live.cell_table import CellTable
from ...agents.live.faulty_robots import correct_faults, find_faults
from ...agents.live.local_cells import LocalCells
from ...agents.missions.field import Readings
from ...agents.missions.live import LiveAgentResult
from ...scenarios.topologies import format_agent_ids
from ...scenarios.worlds.live import LiveWorld
from ..results.answers import FieldAnswer, LiveAnswer
from .assessment import Assessment
from .field import check_readings

_MAX_LATE_STEP_FRACTION = 0.1
"""More late steps than this get a warning."""


def check_live(
    world: LiveWorld, contributors: Sequence[int], agent_results: Mapping[int, LiveAgentResult]
) -> Assessment[FieldAnswer]:
    """Assess the final map of the robots that match the first one's cells."""
    first_result = next(iter(agent_results.values()))
    matching_results = {
        robot_id: agent_result
        for robot_id, agent_result in agent_results.items()
        if agent_result.cells == first_result.cells
    }
    agent_readings = (
        {robot_id: _get_replicated_readings(world, robot_id, first_result) for robot_id in contributors}
        if world.shares
        else None
    )
    is_changing = bool(first_result.model.time_range)
    assessment, _ = check_readings(
        world,
        agent_readings,
        matching_results,
        _pool_exact_cells(world, agent_readings, is_changing) if agent_readings else None,
    )
    if agent_readings and (time_range := assessment.estimate.time_range):
        # The model starts at the mean time of its oldest bin, which may be much later.
        first_times = (
            item.times.min(initial=np.inf) for item in agent_readings.values() if item.times is not None
        )
        assessment.estimate.time_range = float(min(first_times, default=time_range[0])), time_range[1]
    if diverged_robots := agent_results.keys() - matching_results.keys():
        assessment.warnings.append(
            f"Robots {format_agent_ids(diverged_robots)} were cut off, "
            "and ended with other readings than these."
        )
    if world.shares and (
        np.mean([agent_result.late_steps for agent_result in agent_results.values()])
        > _MAX_LATE_STEP_FRACTION * world.live_settings.steps
    ):
        assessment.warnings.append(
            "The processes could not keep up with the mission's clock, so the robots exchanged less on "
            "the way than they could have. Raise real_step_s, or use --in-memory."
        )
    assessment.reading_counts = {
        robot_id: first_result.snapshots[-1].readings[robot_id] for robot_id in contributors
    }
    return replace(assessment, answer=LiveAnswer(**structs.asdict(assessment.answer)))


def _pool_exact_cells(world: LiveWorld, agent_readings: Mapping[int, Readings], is_changing: bool) -> Cells:
    """Return the cells of `agent_readings` as a robot pools them, but without gossip or quantization."""
    robot_cells = []
    for robot_id, readings in agent_readings.items():
        local_cells = LocalCells(world.task.width, world.task.rounding)
        times = readings.times if is_changing else None
        local_cells.add_readings(np.column_stack([readings.points, readings.values]), times)
        robot_cells += [(str(robot_id), *item) for item in local_cells.iter_summaries()]
    if is_changing:
        return pool_map_cells(world.task.width, robot_cells)
    table = CellTable.from_cells(robot_cells)
    table, is_sound = correct_faults(table, find_faults(table)[0])
    return table.select_rows(is_sound).pool_cells(np.array(world.task.width))[0]


def _get_replicated_readings(world: LiveWorld, robot_id: int, agent_result: LiveAgentResult) -> Readings:
    """Return the readings of `robot_id` that are in the cells of `agent_result`.

    A cell holds the robot's first readings in its area. A robot that left may have sent only some.
    """
    assert world.shares
    local_readings = world.shares[robot_id]
    if agent_result.snapshots[-1].readings[robot_id] == local_readings.row_count:
        return Readings(*local_readings.observations)
    cell_indices = np.floor(local_readings.points / world.task.width)
    is_replicated = np.zeros(local_readings.row_count, bool)
    for owner_id, version, _ in agent_result.cells:
        if owner_id == robot_id:
            is_replicated[:version] |= (cell_indices[:version] == cell_indices[version - 1]).all(axis=1)
    return Readings(*local_readings.observations.select_rows(is_replicated))
