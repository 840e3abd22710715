"""Detects a run over sockets that will never finish. Beacons and heartbeats show liveness, not progress."""

from collections.abc import Set

from ...protocols.endpoint.deadlock import AgentState, detect_deadlock, format_stall

_MIN_STALL_TIMEOUT_S = 10
"""Agents report progress about once a second, and less often on a busy machine."""


class StallDetector:
    """Aborts a run on a proven deadlock, or after `stall_timeout_s` without progress."""

    def __init__(self, stall_timeout_s: float, now: float) -> None:
        self._stall_timeout_s = max(stall_timeout_s, _MIN_STALL_TIMEOUT_S)
        self._last_progress_time = now
        self._states: dict[int, AgentState] = {}
        self._has_new_state = False
        """Whether a state has arrived since the last call of `get_abort_reason`."""

    def record_state(self, agent_id: int, state: AgentState) -> None:
        """Store the latest `state` of `agent_id`."""
        self._states[agent_id], self._has_new_state = state, True

    def record_progress(self, now: float) -> None:
        """Record that some agent made progress at time `now`."""
        self._last_progress_time = max(self._last_progress_time, now)

    def get_abort_reason(self, active_agents: Set[int], now: float) -> str | None:
        """Return the error message if `active_agents` are deadlocked or stalled at `now`, or else None."""
        has_new_state, self._has_new_state = self._has_new_state, False
        # A subset of the agents can prove a deadlock, but the message describes all of them.
        if has_new_state and active_agents <= self._states.keys():
            return detect_deadlock({agent_id: self._states[agent_id] for agent_id in active_agents})
        if now - self._last_progress_time > self._stall_timeout_s:
            unknown_state = AgentState("has not said what it waits for")
            return format_stall(
                {agent_id: self._states.get(agent_id, unknown_state) for agent_id in active_agents},
                now - self._last_progress_time,
            )
        return None
