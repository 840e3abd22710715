"""Decides when an agent exits after it has lost its coordinator, which would otherwise stop it."""

from ...protocols.core.counters import TrafficCounters
from ...protocols.core.errors import GaveUp
from ...protocols.endpoint.interface import EndpointInterface

_LINGER_S = 2.0  # how long a finished agent waits for retransmission requests
_LINGER_BEACON_INTERVALS = 3  # added on a lossy radio, where NACKs can be a beacon interval apart
_STALL_TIMEOUT_FACTOR = 10
"""Relative to the coordinator's stall timeout, since an agent cannot see whether a neighbour is computing."""


class OrphanMonitor:
    """Tracks how long an agent without a coordinator has been idle."""

    def __init__(self, endpoint: EndpointInterface, counters: TrafficCounters, now: float) -> None:
        self._endpoint, self._counters = endpoint, counters
        self._activity: object = None
        self._last_activity_time = now

    def may_exit(self, now: float) -> bool:
        """Return whether the agent has finished and lingered long enough at `now`.

        Raise `GaveUp` if it has stalled.
        """
        endpoint, timing = self._endpoint, self._endpoint.timing
        activity = endpoint.progress, self._counters.broadcast_bytes - self._counters.keepalive_bytes
        if activity != self._activity or endpoint.is_working or endpoint.is_sending:
            self._activity, self._last_activity_time = activity, now
        state, idle_s = endpoint.get_state(), now - self._last_activity_time
        if state.finished:
            loss_allowance_s = (
                _LINGER_BEACON_INTERVALS * timing.beacon_interval_s * endpoint.settings.is_lossy
            )
            return idle_s > _LINGER_S + timing.round_trip_s + loss_allowance_s
        if idle_s > _STALL_TIMEOUT_FACTOR * timing.stall_timeout_s:
            raise GaveUp(f"This agent {state.description}, and has made no progress for {idle_s:,.0f} s.")
        return False
