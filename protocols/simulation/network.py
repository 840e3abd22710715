"""Simulates a swarm in one process, on a virtual clock. Frames are byte-identical to those on sockets."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Container, Hashable, Sequence
from functools import partial
from itertools import count
from typing import Any

from msgspec.structs import replace

from ..channel.propagation import Propagation
from ..channel.shared import SharedChannel
from ..collectives import Swarm
from ..core.context import RandomSource
from ..core.counters import TrafficCounters
from ..core.errors import GaveUp
from ..core.requests import Sense, Talk, Work
from ..endpoint.deadlock import detect_deadlock, format_stall
from ..endpoint.interface import EndpointFactory, EndpointInterface, create_endpoint
from ..endpoint.outcome import AgentExit, Mission, Outcome, select_final_outcomes
from ..link.frame import Frame
from ..link.radio import FramesQueued
from ..link.settings import EndpointSettings
from ..link.timing import LinkTiming

Sensor = Callable[[int, Sense], float]


def run_single_agent[T](mission: Callable[[Swarm], Talk[T]]) -> T:
    """Run `mission` in a swarm of one agent, and return its result."""
    result: T = MemoryNetwork([EndpointSettings(0, 1, (), ())], [mission]).run()[0].result
    return result


class MemoryNetwork:
    """A discrete-event simulator of a swarm.

    Processing takes no time: only the radio settings advance the clock.
    """

    def __init__(
        self,
        endpoint_settings: Sequence[EndpointSettings],
        missions: Sequence[Mission | EndpointFactory],
        sensor: Sensor | None = None,
        get_random_bytes: RandomSource | None = None,
        propagation: Propagation | None = None,
    ):
        """`get_random_bytes` supplies the keys of secure aggregation."""
        self._get_random_bytes, self._propagation = get_random_bytes, propagation
        self.now = 0.0
        self.counters = [TrafficCounters() for _ in endpoint_settings]
        self.endpoints: list[EndpointInterface] = []
        self.exits: dict[int, AgentExit] = {}
        self.channel: SharedChannel | None = None
        if endpoint_settings[0].radio.has_shared_channel:
            self.channel = SharedChannel(
                endpoint_settings, self._call_at, self._transmit_frame, self._run_timers, propagation
            )
            period_frames = self.channel.access_period_frames
            endpoint_settings = [
                replace(settings, access_period_frames=period_frames) for settings in endpoint_settings
            ]
        self.timing = LinkTiming(endpoint_settings[0])
        self._agents = list(zip(endpoint_settings, missions, self.counters, strict=True))
        self._sensor = sensor
        self._outcomes: dict[int, Outcome] = {}
        self._ready_agents = deque(range(len(endpoint_settings)))
        """Agents that may have pending events."""
        self._event_queue: list[tuple[float, int, Callable[[], None]]] = []
        self._tie_breaker = count()
        self._timer_deadlines = [math.inf] * len(endpoint_settings)
        self._work_cache: dict[Hashable, Any] = {}
        """The latest results of `run_shared_task`, by key."""
        self._progress, self._last_progress_time = 0, 0.0

    def run(self) -> dict[int, Outcome]:
        """Run all missions to completion, and return the surviving agents' outcomes by agent ID."""
        self.endpoints = [
            create_endpoint(
                *endpoint_arguments, self.now, real_time=False, get_random_bytes=self._get_random_bytes
            )
            for endpoint_arguments in self._agents
        ]
        self._check_progress()
        while True:
            while self._ready_agents:
                self._dispatch_events(self._ready_agents.popleft())
            outcomes = select_final_outcomes(self._outcomes, len(self.endpoints), self.exits.keys())
            if outcomes is not None:
                return outcomes
            self.now, _, action = heapq.heappop(self._event_queue)
            action()

    def deliver_frame(self, sender: int, receiver: int, frame: Frame) -> None:
        """Pass `frame` from `sender` to the endpoint of `receiver`."""
        self._call_agent(receiver, partial(self.endpoints[receiver].receive_frame, frame.to_parts(receiver)))

    def _call_agent(self, agent_id: int, method: Callable[[float], None]) -> None:
        """Call `method` with the time, unless `agent_id` has exited."""
        if agent_id not in self.exits:
            method(self.now)
            self._ready_agents.append(agent_id)

    def _call_at(self, time: float, action: Callable[[], None]) -> None:
        """Schedule `action` at the virtual `time`, unless that is infinite."""
        if time < math.inf:
            heapq.heappush(self._event_queue, (time, next(self._tie_breaker), action))

    def _dispatch_events(self, agent_id: int) -> None:
        """Process the pending events of `agent_id`, and schedule its next timer."""
        endpoint = self.endpoints[agent_id]
        while (is_running := self._is_running(agent_id)) and endpoint.events:
            match event := endpoint.events.popleft():
                case Frame():
                    self._transmit_frame(agent_id, event)
                case FramesQueued(radio):
                    assert self.channel
                    self.channel.serve_radio(radio, self.now)
                case Work():
                    self._start_work(
                        agent_id, partial(endpoint.resume_mission, event, partial(self._run_work, event))
                    )
                case Sense():
                    assert self._sensor
                    if self._propagation:
                        self._propagation.move_agent(agent_id, event.position)
                    endpoint.resume_mission(event, partial(self._sensor, agent_id, event), self.now)
                case Outcome():
                    self._outcomes[agent_id] = event
                case AgentExit():
                    self._remove_agent(agent_id, event)
        if is_running and (deadline := endpoint.next_deadline) < self._timer_deadlines[agent_id]:
            self._timer_deadlines[agent_id] = deadline = max(deadline, self.now)
            self._call_at(deadline, partial(self._fire_timer, agent_id))

    def _is_running(self, agent_id: int) -> bool:
        return agent_id not in self.exits

    def _start_work(self, agent_id: int, resume: Callable[[float], None]) -> None:
        """Call `resume`, which runs the `Work` of `agent_id`, with the time at which that ends."""
        resume(self.now)

    def _fire_timer(self, agent_id: int) -> None:
        """Run the timers of `agent_id`, unless this timer event has been superseded."""
        if self._timer_deadlines[agent_id] == self.now:
            self._timer_deadlines[agent_id] = math.inf
            self._run_timers(agent_id)

    def _run_timers(self, agent_id: int) -> None:
        self._call_agent(agent_id, self.endpoints[agent_id].handle_timers)

    def _transmit_frame(self, sender: int, frame: Frame, lost_at: Container[int] = ()) -> None:
        """Deliver `frame` from `sender` to each recipient that is not in `lost_at`."""
        for receiver in (
            self.endpoints[sender].settings.out_neighbours if frame.is_broadcast else frame.recipients
        ):
            if receiver in lost_at:
                self.counters[receiver].packets_lost += receiver not in self.exits
            elif receiver not in self.exits:
                self.deliver_frame(sender, receiver, frame)

    def _remove_agent(self, agent_id: int, cause: AgentExit, is_detected: bool = True) -> None:
        """Record the exit of `agent_id`. Notify its out-neighbours if it `is_detected`."""
        self.exits.setdefault(agent_id, cause)
        if self.channel:
            self.channel.stop_radio(agent_id, self.counters[agent_id], self.now)
        for receiver in self.endpoints[agent_id].settings.out_neighbours if is_detected else ():
            self._call_agent(receiver, partial(self.endpoints[receiver].handle_peer_exit, agent_id))

    def _run_work(self, work: Work) -> Any:
        """Return the result of `work`, cached by its key if it has one."""
        if work.key is None:
            return work.task()
        if work.key not in self._work_cache:
            if len(self._work_cache) >= 8:
                del self._work_cache[next(iter(self._work_cache))]
            self._work_cache[work.key] = work.task()
        return self._work_cache[work.key]

    def _check_progress(self) -> None:
        """Raise `GaveUp` on a deadlock or stall, or else schedule the next check."""
        timing = self.timing
        running_endpoints = {
            agent_id: endpoint
            for agent_id, endpoint in enumerate(self.endpoints)
            if agent_id not in self.exits
        }
        progress = sum(endpoint.progress for endpoint in self.endpoints)
        is_busy = any(endpoint.is_working or endpoint.is_sending for endpoint in running_endpoints.values())
        if is_busy or progress != self._progress:
            self._progress, self._last_progress_time = progress, self.now
        else:
            states = {agent_id: endpoint.get_state() for agent_id, endpoint in running_endpoints.items()}
            if message := detect_deadlock(states):
                raise GaveUp(message)
            if self.now - self._last_progress_time > timing.stall_timeout_s:
                raise GaveUp(format_stall(states, self.now - self._last_progress_time))
        self._call_at(self.now + timing.link_timeout_s, self._check_progress)
