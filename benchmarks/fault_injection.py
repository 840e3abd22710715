"""An in-memory network that injects faults, in addition to the radio's packet loss.

Each starts once the swarm has sent `after_frames` frames, so that a schedule is independent of the bit rate.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from swarmsbl.protocols.endpoint.outcome import AgentExit
from swarmsbl.protocols.simulation.network import MemoryNetwork


@dataclass(frozen=True)
class Pause:
    """`agent_ids` are suspended for `duration_s`, as by SIGSTOP. Their incoming frames are buffered."""

    after_frames: int
    agent_ids: tuple[int, ...]
    duration_s: float


@dataclass(frozen=True)
class Outage:
    """One direction of a link drops all frames for `duration_s`.

    The sender is then notified, as after a TCP reset.
    """

    after_frames: int
    sender: int
    receiver: int
    duration_s: float = math.inf


@dataclass(frozen=True)
class FrameDrop:
    """The next frame from `sender` to `receiver` is dropped, without notifying either."""

    after_frames: int
    sender: int
    receiver: int


@dataclass(frozen=True)
class AgentCrash:
    """`agent` stops permanently."""

    after_frames: int
    agent: int
    is_detected: bool = True
    """Whether neighbours are notified: true for a killed process, false for a power failure."""


@dataclass(frozen=True)
class SlowWork:
    """Each subsequent `Work` request of `agent` takes `duration_s`."""

    after_frames: int
    agent: int
    duration_s: float


type InjectedFault = Pause | Outage | FrameDrop | AgentCrash | SlowWork


class FaultyNetwork(MemoryNetwork):
    """A `MemoryNetwork` that injects `faults`."""

    def __init__(self, *arguments, faults=(), **options):
        super().__init__(*arguments, **options)
        self.frame_count = 0
        self._pending_faults = deque(sorted(faults, key=lambda fault: fault.after_frames))
        self._pauses: Counter[int] = Counter()
        self._deferred_calls: defaultdict[int, list[Callable[[float], None]]] = defaultdict(list)
        """The pending calls of each suspended agent."""
        self._outages: Counter[tuple[int, int]] = Counter()
        self._drops: set[tuple[int, int]] = set()
        self._work_durations_s: dict[int, float] = {}

    def deliver_frame(self, sender, receiver, frame):
        if (sender, receiver) in self._drops:
            self._drops.remove((sender, receiver))
        elif (sender, receiver) not in self._outages:
            super().deliver_frame(sender, receiver, frame)

    def _transmit_frame(self, *arguments):
        self.frame_count += 1
        super()._transmit_frame(*arguments)

    def _is_running(self, agent_id):
        """Inject the due faults, and return whether `agent_id` is neither suspended nor stopped."""
        while self._pending_faults and self._pending_faults[0].after_frames <= self.frame_count:
            self._inject_fault(self._pending_faults.popleft())
        return agent_id not in self._pauses and super()._is_running(agent_id)

    def _call_agent(self, agent_id, method):
        if agent_id in self._pauses:
            self._deferred_calls[agent_id].append(method)
        else:
            super()._call_agent(agent_id, method)

    def _run_timers(self, agent_id):
        if agent_id not in self._pauses:
            super()._run_timers(agent_id)

    def _start_work(self, agent_id, resume):
        if agent_id in self._work_durations_s:
            self._call_at(
                self.now + self._work_durations_s[agent_id], partial(self._call_agent, agent_id, resume)
            )
        else:
            resume(self.now)

    def _check_progress(self):
        if self._pauses:  # a suspension is no stall
            self._progress = -1
        super()._check_progress()

    def _inject_fault(self, fault: InjectedFault) -> None:
        """Apply `fault` now, and schedule its end if it has a duration."""
        match fault:
            case Pause():
                self._pauses.update(fault.agent_ids)
                self._call_at(self.now + fault.duration_s, partial(self._resume_agents, fault.agent_ids))
            case Outage():
                self._outages[fault.sender, fault.receiver] += 1
                self._call_at(
                    self.now + fault.duration_s, partial(self._restore_link, fault.sender, fault.receiver)
                )
            case FrameDrop():
                self._drops.add((fault.sender, fault.receiver))
            case AgentCrash():
                if fault.agent not in self.exits:
                    self.counters[fault.agent].exit_s = self.now
                self._remove_agent(fault.agent, AgentExit(planned=False), fault.is_detected)
            case SlowWork():
                self._work_durations_s[fault.agent] = fault.duration_s

    def _resume_agents(self, agent_ids: Sequence[int]) -> None:
        """End one suspension of `agent_ids`, and run their timers and deferred calls."""
        self._pauses -= Counter(agent_ids)
        for agent_id in agent_ids:
            # The timers run first: a suspended process can resume anywhere in its loop.
            for method in (self.endpoints[agent_id].handle_timers, *self._deferred_calls.pop(agent_id, ())):
                self._call_agent(agent_id, method)

    def _restore_link(self, sender: int, receiver: int) -> None:
        """End one outage of the link from `sender` to `receiver`, and notify `sender` if none remains."""
        self._outages -= Counter([(sender, receiver)])
        if (sender, receiver) not in self._outages:
            self._call_agent(sender, partial(self.endpoints[sender].handle_reconnect, receiver))
