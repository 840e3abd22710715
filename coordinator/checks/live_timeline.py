"""Scores each live robot's snapshots, and builds a result's `timeline` from them."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec import convert, structs
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from ...agents.missions.live import LiveAgentResult, Snapshot
from ...protocols.core.requests import Array
from ...scenarios.topologies import build_complete_topology
from ...scenarios.worlds.live import PLAYBACK_PIXELS_PER_SIDE, LiveWorld, PatrolWorld
from ..drivers.run_record import AgentRecord
from ..results.answers import LiveAnswer
from ..results.figures import TimelineEntry
from ..results.time_scales import find_current_readings
from .assessment import Assessment, compute_rmse

MAX_PLAYBACK_ROBOTS = 12
"""The number of robots whose maps are saved for the playback."""


def add_timeline(
    assessment: Assessment[LiveAnswer],
    world: LiveWorld,
    agent_results: Mapping[int, LiveAgentResult],
    agent_records: Sequence[AgentRecord],
) -> None:
    """Add to `assessment` the timeline of the robots in `agent_results`, and of planned crashes."""
    if not world.shares:
        return
    histories = {robot_id: agent_result.snapshots for robot_id, agent_result in agent_results.items()}
    total_bytes = {}
    for robot_id, agent_record in enumerate(agent_records):
        if not (report := agent_record.final_counters):
            continue
        total_bytes[robot_id] = report.counters.broadcast_bytes
        if report.history is None:
            continue
        histories[robot_id] = convert(report.history, list[Snapshot])
        taken_count = int(np.append(0, world.shares[robot_id].step_end_indices)[report.counters.rounds])
        if (mapped_count := assessment.reading_counts.setdefault(robot_id, taken_count)) < taken_count:
            assessment.warnings.append(
                f"Robot {robot_id} took {taken_count:,} readings before it was lost, "
                f"but only {mapped_count:,} reached the map."
            )
    references, truth_maps = _build_references(world, assessment)
    assessment.timeline = timeline = list(_build_timeline(world, histories, total_bytes, references))
    halfway_entry = min(timeline[:-1], key=lambda entry: abs(entry.step - world.live_settings.steps / 2))
    errors = [error for error in halfway_entry.rmse if error is not None]
    staleness_s = [age for entry in timeline[:-1] for age in entry.stale_s if age is not None]
    assessment.estimate.details = {
        **({"halfway_rmse": float(np.mean(errors))} if errors else {}),
        "mean_stale_s": float(np.mean(staleness_s)),
        "gathering_s": timeline[-1].time_s - timeline[-2].time_s,
    }
    maps = np.full(
        (
            len(timeline),
            min(world.agent_count, MAX_PLAYBACK_ROBOTS),
            PLAYBACK_PIXELS_PER_SIDE,
            PLAYBACK_PIXELS_PER_SIDE,
        ),
        np.nan,
        np.float32,
    )
    for robot_id in histories.keys() & range(MAX_PLAYBACK_ROBOTS):
        for entry, snapshot in enumerate(histories[robot_id]):
            if snapshot.mean is not None:
                maps[entry, robot_id].flat = snapshot.mean[-(PLAYBACK_PIXELS_PER_SIDE**2) :]
    assessment.answer = structs.replace(
        assessment.answer,
        tracks=world.tracks,
        robot_maps=maps,
        robot_extent=world.extent,
        truth_maps=truth_maps,
    )


def _build_references(
    world: LiveWorld, assessment: Assessment[LiveAnswer]
) -> tuple[Array, NDArray[np.float32] | None]:
    """Return the values that each snapshot is scored against, and the rasters of a true field that changes.

    The values are indexed by snapshot and evaluation point. A reading that is of another time is NaN.
    """
    assert world.shares
    task, (_, values, _, reading_times) = world.task, world.evaluation_set
    final_time = max(readings.times[-1] for readings in world.shares if readings.times is not None)
    times = [*(task.start_time_s + step * task.step_s for step in task.snapshot_steps), float(final_time)]
    if isinstance(world, PatrolWorld) and world.field.is_changing:
        truths, pixels = np.hsplit(
            np.array([world.field.evaluate(task.probes, t) for t in times]), [len(values)]
        )
        return truths, pixels.reshape(len(times), PLAYBACK_PIXELS_PER_SIDE, -1).astype(np.float32)
    if reading_times is None or not assessment.estimate.time_range:
        return np.tile(values, (len(times), 1)), None
    is_current = [find_current_readings(assessment.answer, reading_times, time) for time in times]
    return np.where(is_current, values, np.nan), None


def _build_timeline(
    world: LiveWorld,
    histories: Mapping[int, Sequence[Snapshot]],
    total_bytes: Mapping[int, int],
    references: Array,
) -> Iterator[TimelineEntry]:
    """Yield the state of the swarm at each snapshot step, and after the final gathering.

    A lost robot's history ends early. Its `total_bytes` count from then on, and everyone's in the last entry.
    """
    assert world.shares
    task = world.task
    # Readings that a lost robot never sent do not make the other maps stale.
    reachable_counts = np.max(
        [
            history[-1].contiguous_counts
            for history in histories.values()
            if len(history) > len(task.snapshot_steps)
        ],
        axis=0,
    )
    adjacency = np.zeros((world.agent_count,) * 2, bool)
    for robot_id, peers in enumerate((world.topology or build_complete_topology(world.agent_count)).tells):
        adjacency[robot_id, list(peers)] = True

    def compute_staleness_s(snapshot: Snapshot, step: int) -> float:
        """Return the age at `step` of the oldest reading that `snapshot` lacks, averaged over its peers."""
        assert world.shares
        lagging_robots = (
            robot_id
            for robot_id, contiguous_count in enumerate(snapshot.contiguous_counts)
            if contiguous_count < reachable_counts[robot_id]
        )
        first_missing_steps = (
            np.searchsorted(
                world.shares[robot_id].step_end_indices, snapshot.contiguous_counts[robot_id], "right"
            )
            for robot_id in lagging_robots
        )
        return (
            sum(max(step - int(first_missing_step), 0) for first_missing_step in first_missing_steps)
            * task.step_s
            / max(world.agent_count - 1, 1)
        )

    for index, step in enumerate([*task.snapshot_steps, world.live_settings.steps]):
        snapshots = [
            histories[robot_id][index] if index < len(histories.get(robot_id, ())) else None
            for robot_id in range(world.agent_count)
        ]
        scored_rows = np.flatnonzero(~np.isnan(references[index]))
        is_gathered = index == len(task.snapshot_steps)
        is_active = np.array([snapshot is not None for snapshot in snapshots])
        active_links = (
            adjacency
            & np.outer(is_active, is_active)
            & (is_gathered or np.array([local_data.in_range[step - 1] for local_data in world.shares]))
        )
        yield TimelineEntry(
            step=step,
            time_s=max(snapshot.time_s for snapshot in snapshots if snapshot),
            gathered=is_gathered,
            group=connected_components(active_links, directed=False)[1].tolist(),
            rmse=[
                compute_rmse(snapshot.mean[scored_rows], references[index, scored_rows])
                if snapshot and snapshot.mean is not None
                else None
                for snapshot in snapshots
            ],
            readings=[sum(snapshot.readings) if snapshot else None for snapshot in snapshots],
            stale_s=[compute_staleness_s(snapshot, step) if snapshot else None for snapshot in snapshots],
            broadcast_bytes=[
                snapshot.broadcast_bytes
                if snapshot and not is_gathered
                else total_bytes.get(robot_id)
                if is_gathered or robot_id in histories
                else None
                for robot_id, snapshot in enumerate(snapshots)
            ],
        )
