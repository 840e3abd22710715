"""Assigns the robots of a table to the nodes of an edge list that have their IDs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from .config.schema import SwarmSettings
from .errors import BadInput
from .tables.inference.partitioning import RowIndices, Tracks
from .tables.row_report import InputReport, RejectionReason
from .tables.source_lines import SourceLines, report_rejected_rows
from .topologies import format_agent_ids
lazy from .edge_list import read_topology


def assign_rows_to_agents(
    tracks: Tracks,
    swarm: SwarmSettings,
    agent_count: int,
    input_report: InputReport,
    sources: Sequence[SourceLines],
) -> tuple[list[RowIndices], InputReport]:
    """Return the row indices of each agent, and `input_report` with any note or rejected rows.

    If an edge list names every robot, each robot's track goes to its node, and other nodes get no rows.
    Otherwise `tracks` is partitioned in order. `sources` has the line number of each row.
    """
    robot_ids = tracks.robot_ids
    if not (swarm.has_edge_list and robot_ids):
        return tracks.partition_rows(agent_count), input_report
    topology, file_name = read_topology(swarm), Path(swarm.topology).name
    node_ids = topology.labels or range(agent_count)
    if unknown_ids := set(robot_ids).difference(node_ids, topology.excluded_labels):
        note = (
            f"{file_name} has no node for robot(s) {format_agent_ids(unknown_ids)}, so the robots are "
            "assigned to its nodes in order, and not by their IDs."
        )
        return tracks.partition_rows(agent_count), replace(input_report, notes=[*input_report.notes, note])
    rows_by_robot = dict(zip(robot_ids, tracks.row_indices, strict=True))
    rows_by_agent = [rows_by_robot.pop(node_id, np.empty(0, np.intp)) for node_id in node_ids]
    if not any(map(len, rows_by_agent)):
        raise BadInput(f"{file_name}: no robot with readings has a link that passes swarm.min_delivery.")
    entries = []
    for robot_id, rows in rows_by_robot.items():
        entries += report_rejected_rows(sources, rows, RejectionReason.UNLINKED_ROBOT, f"number {robot_id}")
    return rows_by_agent, input_report.with_rejected_rows(entries)
