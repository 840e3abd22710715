"""A simulated robot in a live swarm: it takes readings on schedule, and gossips with the robots in range.

The logic is that of a real node. Only the clock, the range and the lack of a state directory are simulated.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct

from ...protocols.core.counters import TrafficCounters
from ...protocols.core.errors import GaveUp
from ...protocols.core.requests import Array, Sense, Work
from ...protocols.endpoint.deadlock import AgentState
from ...protocols.endpoint.interface import EndpointFactory
from ...protocols.endpoint.outcome import AgentExit, Outcome
from ...protocols.gossip.cell_store import CellStore
from ...protocols.gossip.endpoint import GossipEndpoint, compute_gossip_interval_s
from ...protocols.gossip.replica import Replica
from ...protocols.gossip.trickle import MAX_DOUBLINGS
from ...protocols.link.settings import EndpointSettings
from ...protocols.link.timing import LinkTiming
from ...protocols.link.wire import Bytes
from ..live.cell_codec import format_compatibility_key
from ..live.cell_map import LiveMap, fit_map
from ..live.local_cells import LocalCells
from ..live.snapshot import CellSnapshot, count_readings, decode_stored_cell
from ..model_selection.selection import MIN_READING_COUNT
from .estimators import Fit
from .field import FieldAgentResult, Readings
from .task import MissionKind, Task

MAX_INTERVALS_PER_STEP = 10
"""Updates still cross several hops in a step, and digests stay a small part of the load."""
_LATE_INTERVALS = 2
_SESSION_ID = 2**61  # takes as many bytes as a random one
_QUIESCENCE_INTERVALS = 2 ** (MAX_DOUBLINGS - 2)
"""After this many intervals without an update, no more cells of a lost robot are expected."""
_TIMEOUT_INTERVALS = 100 * 2**MAX_DOUBLINGS  # a hundred of the slowest digests
_MIN_FIT_S, _FIT_S_PER_CELL = 0.05, 4e-4  # about the duration of a static fit on a slow core


class TrackReadings(Readings, frozen=True, kw_only=True):
    """One robot's readings, in the order of their steps."""

    step_end_indices: np.ndarray
    """Per step, the number of readings taken by its end."""
    in_range: np.ndarray
    """Per step and robot, whether that robot can receive from this one."""


class Snapshot(Struct):
    """One robot's state at one time."""

    time_s: float
    readings: list[int]
    """The number of stored readings of each robot."""
    contiguous_counts: list[int]
    """The length of the complete prefix of each robot's readings."""
    broadcast_bytes: int
    mean: np.ndarray | None = None
    """The robot's own map at the probes and at `time_s`, once it has enough readings for one."""


class LiveAgentResult(FieldAgentResult):
    """A robot's final map, with its snapshots and cells."""

    snapshots: list[Snapshot]
    """The last one follows the final gathering."""
    cells: list[tuple[int, int, int]]
    """The robot, version and reading count of each cell stored at the end."""
    late_steps: int
    """The number of steps that began late because the processor was busy."""


class Live(Task[TrackReadings, LiveAgentResult], frozen=True):
    """The task of a simulated live swarm."""

    kind = MissionKind.LIVE

    width: tuple[float, ...]
    rounding: float
    step_s: float
    real_step_s: float
    """The wall time of a step when the agents are processes."""
    snapshot_steps: tuple[int, ...]
    """The steps after which each robot takes a snapshot."""
    reading_counts: tuple[int, ...]
    """Each robot's total. A real swarm never ends, but a run needs a stopping condition."""
    probes: Array
    start_time_s: float = 0.0
    """The start of the mission, on the scale of the readings' times."""

    @property
    def clock_speed(self) -> float:
        """The mission's seconds per second of wall time, when the agents are processes."""
        return self.step_s / self.real_step_s

    def start(self, data: TrackReadings) -> EndpointFactory:
        return EndpointFactory(partial(LiveRobot, self, data))


class LiveRobot:
    """The endpoint of one robot.

    After the last step all robots gather, and each finishes once it has every available cell.
    """

    def __init__(
        self,
        task: Live,
        data: TrackReadings,
        settings: EndpointSettings,
        counters: TrafficCounters,
        now: float,
        real_time: bool,
    ) -> None:
        self._task, self._data, self.settings, self._counters = task, data, settings, counters
        self.timing, self.progress = LinkTiming(settings), 0
        self._start_time, self._real_time = now, real_time
        self._speed = task.clock_speed if real_time else 1.0
        self._gossip_interval_s = max(
            compute_gossip_interval_s(settings), task.step_s / MAX_INTERVALS_PER_STEP
        )
        self._store = CellStore(format_compatibility_key(task.width), str(settings.agent_id))
        self._store.start_session(_SESSION_ID)
        self._replica = Replica(
            self._store,
            decode_stored_cell,
            self._gossip_interval_s,
            f"{settings.seed} {settings.agent_id}",
            0.0,
        )
        self._endpoint = GossipEndpoint(settings, self._replica, counters)
        self.events = self._endpoint.events
        self._local_cells = LocalCells(task.width, task.rounding)
        self._late_steps = 0
        self._step = 0
        """The number of steps that have begun."""
        crashes = (crash.round for crash in settings.radio.crash if crash.agent == settings.agent_id)
        self._crash_step = min((min(step, len(data.step_end_indices)) for step in crashes), default=math.inf)
        self._departed_peers = {crash.agent for crash in settings.radio.crash}
        self._snapshots: list[Snapshot] = []
        self._pending_fits: deque[tuple[Work, Callable[[Any], None]]] = deque()
        """Each fit with its callback."""
        self._is_fitting = self._is_finished = self._has_crashed = False
        self._change_count, self._last_change_time = 0, 0.0
        self._solve_s = self._work_start_time = 0.0
        self._last_fit_s = _MIN_FIT_S

    @property
    def next_deadline(self) -> float:
        if self._has_crashed:
            return math.inf
        deadline = self._endpoint.next_deadline
        if self._step <= len(self._data.step_end_indices):
            deadline = min(deadline, self._step * self._task.step_s)
        return self._start_time + deadline / self._speed

    @property
    def is_working(self) -> bool:
        """True until the final fit.

        The robot enforces its own timeout, as only it knows the gossip interval.
        """
        return not self._is_finished or bool(self._pending_fits)

    @property
    def is_sending(self) -> bool:
        return False

    def get_state(self) -> AgentState:
        return AgentState(
            "is on its way" if self.is_working else "has finished", finished=not self.is_working
        )

    def receive_frame(self, parts: Sequence[Bytes], now: float) -> None:
        if not self._has_crashed:
            self._endpoint.receive_frame(parts, self._to_mission_time(now))

    def handle_link_bytes(self, peer: int, link_bytes: int, now: float) -> None:
        """Do nothing: a live swarm has no link timeouts."""

    def handle_peer_exit(self, peer: int, now: float) -> None:
        self._departed_peers.add(peer)

    def handle_reconnect(self, peer: int, now: float) -> None:
        if not self._has_crashed:
            self._endpoint.handle_reconnect(peer, self._to_mission_time(now))

    def resume_mission(self, request: Work | Sense, get_result: Callable[[], Any], now: float) -> None:
        self._last_fit_s = now - self._work_start_time
        self._solve_s += self._last_fit_s
        self._is_fitting = False
        self._pending_fits.popleft()[1](get_result())
        self._start_next_fit(now)

    def handle_timers(self, now: float) -> None:
        mission_time, step_count = self._to_mission_time(now), len(self._data.step_end_indices)
        self.progress += self.is_working
        if self._has_crashed:
            return
        while self._step <= step_count and self._step * self._task.step_s <= mission_time:
            if self._step == self._crash_step:
                self._has_crashed = self._is_finished = True
                self._endpoint.counters.exit_s = mission_time
                return self._start_next_fit(now)
            self._begin_step(mission_time)
        self._endpoint.handle_timers(mission_time)
        if self._store.change_count != self._change_count:
            self._change_count, self._last_change_time, self._is_finished = (
                self._store.change_count,
                mission_time,
                False,
            )
        if self._step > step_count and not self._is_finished and self._has_all_cells(mission_time):
            self._schedule_final_fit(mission_time)
        self._start_next_fit(now)

    def _to_mission_time(self, now: float) -> float:
        """Convert the driver's time `now` to seconds on the mission's clock."""
        return (now - self._start_time) * self._speed

    def _begin_step(self, mission_time: float) -> None:
        """Take any snapshot that is due, update the robots in range, and publish this step's readings."""
        task, data, step, out_neighbours = self._task, self._data, self._step, self.settings.out_neighbours
        if step in task.snapshot_steps:
            self._snapshots.append(snapshot := self._take_snapshot(step * task.step_s))
            if sum(snapshot.readings) >= MIN_READING_COUNT:
                cell_snapshot, time_s = (
                    CellSnapshot.from_store(self._store),
                    task.start_time_s + snapshot.time_s,
                )
                work = Work(
                    lambda: fit_map(task.width, cell_snapshot).mean(task.probes, time_s).astype("f4"),
                    ("probes", cell_snapshot, time_s),
                )
                self._pending_fits.append((work, partial(setattr, snapshot, "mean")))
        self._late_steps += mission_time - step * task.step_s > _LATE_INTERVALS * self._gossip_interval_s
        self._step += 1
        if step == len(data.step_end_indices):
            self._endpoint.recipients, self._last_change_time = out_neighbours, mission_time
            return self._replica.handle_link_up(mission_time)
        self._counters.rounds = self._step
        self._endpoint.recipients = tuple(peer for peer in out_neighbours if data.in_range[step, peer])
        step_rows = slice(data.step_end_indices[step - 1] if step else 0, data.step_end_indices[step])
        readings = np.column_stack([data.points[step_rows], data.values[step_rows]])
        times = None if data.times is None else data.times[step_rows]
        self._replica.publish_cells(self._local_cells.add_readings(readings, times), mission_time)

    def _take_snapshot(self, time_s: float) -> Snapshot:
        """Return the stored reading counts and the bytes sent, stamped with `time_s`."""
        readings, contiguous_counts = [0] * self.settings.agent_count, [0] * self.settings.agent_count
        for partition in self._store.partitions:
            robot_id = int(partition.name)
            readings[robot_id], contiguous_counts[robot_id] = partition.reading_count, partition.watermark
        return Snapshot(time_s, readings, contiguous_counts, self._counters.broadcast_bytes)

    def _has_all_cells(self, mission_time: float) -> bool:
        """Return whether every reading is stored, or no more can arrive. Raises `GaveUp` on a timeout."""
        stored_counts, idle_intervals = (
            count_readings(self._store),
            (mission_time - self._last_change_time) / self._gossip_interval_s,
        )
        incomplete_robots = {
            robot_id
            for robot_id, expected_count in enumerate(self._task.reading_counts)
            if stored_counts.get(str(robot_id), 0) < expected_count
        }
        if incomplete_robots and idle_intervals > _TIMEOUT_INTERVALS:
            raise GaveUp(
                f"Robot {self.settings.agent_id} has received no update for "
                f"{idle_intervals * self._gossip_interval_s:,.0f} s, and lacks "
                "cells."
            )
        active_peers = set(self.settings.in_neighbours) - self._departed_peers
        return not incomplete_robots or (
            idle_intervals > _QUIESCENCE_INTERVALS
            and not active_peers & incomplete_robots
            and all(self._replica.is_in_sync_with(str(peer)) for peer in active_peers)
        )

    def _schedule_final_fit(self, mission_time: float) -> None:
        """Queue the final fit, whose callback reports the outcome.

        It is queued again if more cells arrive.
        """
        self._is_finished, task, store = True, self._task, self._store
        final_snapshot, cell_snapshot = (
            self._take_snapshot(self._last_change_time),
            CellSnapshot.from_store(store),
        )
        cell_records = [
            (int(partition.name), cell.version, cell.reading_count)
            for partition in store.partitions
            for cell in partition.ordered_cells
        ]
        members = tuple(
            robot_id
            for robot_id, reading_count in enumerate(final_snapshot.readings)
            if reading_count or not task.reading_counts[robot_id]
        )

        def report_outcome(live_map: LiveMap) -> None:
            final_snapshot.mean, predictor = live_map.mean(task.probes).astype("f4"), live_map.predictor
            agent_result = LiveAgentResult(
                Fit(live_map.posterior),
                predictor.global_sum,
                [*self._snapshots, final_snapshot],
                cell_records,
                self._late_steps,
                model=predictor.model,
            )
            self.events.append(
                Outcome(
                    agent_result, members, frozenset(), final_snapshot.time_s / self._speed, self._solve_s, {}
                )
            )

        self._pending_fits.append(
            (Work(partial(fit_map, task.width, cell_snapshot), ("map", cell_snapshot)), report_outcome)
        )

    def _start_next_fit(self, now: float) -> None:
        """Emit the next pending fit, if none is running and the schedule allows it.

        A crashed robot is silent, and exits once its snapshots have their maps.
        """
        if self._has_crashed and not self._pending_fits:
            self.events.append(AgentExit(planned=True, history=self._snapshots))
        elif (
            self._pending_fits
            and not self._is_fitting
            and (self._is_finished or not self._real_time or self._has_fit_slot())
        ):
            self._is_fitting, self._work_start_time = True, now
            self.events.append(self._pending_fits[0][0])

    def _has_fit_slot(self) -> bool:
        """Return whether a fit may start in this step of a real-time mission, rather than after the last.

        A fit that waits for a core holds the GIL, and so delays the radio. The robots therefore start theirs
        at staggered steps, and only if the cores can run one fit per robot between two snapshots.
        """
        period_steps, robot_count = self._task.snapshot_steps[0], self.settings.agent_count
        if (self._step - 1) % period_steps != self.settings.agent_id * period_steps // robot_count:
            return False
        cell_count = sum(len(partition.cells) for partition in self._store.partitions)
        fit_s = max(self._last_fit_s, _FIT_S_PER_CELL * cell_count)
        return robot_count * fit_s <= (os.process_cpu_count() or 1) * period_steps * self._task.real_step_s
