"""The interface between a driver and an agent's state machine: an `Endpoint`, or a simulated live robot."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..core.context import RandomSource
from ..core.counters import TrafficCounters
from ..core.requests import Sense, Work
from ..link.settings import EndpointSettings
from ..link.timing import LinkTiming
from ..link.wire import Bytes
from .deadlock import AgentState
from .mission_endpoint import Endpoint, Event
from .outcome import Mission


class EndpointInterface(Protocol):
    """The members that a driver uses. `Endpoint` documents each."""

    settings: EndpointSettings
    timing: LinkTiming
    events: deque[Event]
    progress: int

    @property
    def next_deadline(self) -> float: ...
    @property
    def is_working(self) -> bool: ...
    @property
    def is_sending(self) -> bool: ...
    def get_state(self) -> AgentState: ...
    def receive_frame(self, parts: Sequence[Bytes], now: float) -> None: ...
    def handle_link_bytes(self, peer: int, link_bytes: int, now: float) -> None: ...
    def handle_peer_exit(self, peer: int, now: float) -> None: ...
    def handle_reconnect(self, peer: int, now: float) -> None: ...
    def resume_mission(self, request: Work | Sense, get_result: Callable[[], Any], now: float) -> None: ...
    def handle_timers(self, now: float) -> None: ...


@dataclass(frozen=True)
class EndpointFactory:
    """Replaces a mission that is not a sequence of agreements. `create_endpoint` calls `build`."""

    build: Callable[[EndpointSettings, TrafficCounters, float, bool], EndpointInterface]


def create_endpoint(
    settings: EndpointSettings,
    mission: Mission | EndpointFactory,
    counters: TrafficCounters,
    now: float,
    real_time: bool,
    get_random_bytes: RandomSource | None,
) -> EndpointInterface:
    """Return the endpoint that runs `mission` from time `now`. `real_time` is False on a virtual clock."""
    if isinstance(mission, EndpointFactory):
        return mission.build(settings, counters, now, real_time)
    return Endpoint(settings, mission, counters, now, get_random_bytes)
