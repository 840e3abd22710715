"""Timeout-based detection of silent neighbours. Time in which this agent was suspended is excluded."""

import math
from collections.abc import Iterable, Set

from .timing import LinkTiming

_PAUSE_THRESHOLD_INTERVALS = 1.25
"""A clock jump of more than this many beacon intervals is a suspension. The excess over 1 allows for late
wake-ups.
"""


class FailureDetector:
    """Tracks when each in-neighbour was last received from, and reports timeouts."""

    def __init__(self, timing: LinkTiming, in_neighbours: Iterable[int], now: float) -> None:
        self._timing = timing
        self.now = now
        """The latest time supplied by the driver."""
        self._paused_s = 0.0
        """The total time that this agent was suspended. The times below are clock times minus this."""
        self._last_receive_times = dict.fromkeys(in_neighbours, now)
        self._wait_start_time = now
        self._next_check_time = math.inf
        self._link_byte_counts: dict[int, int] = {}
        """Each link's latest byte count, if one was recorded since its last complete frame."""

    @property
    def next_deadline(self) -> float:
        """The time at which `find_timed_out_peers` is next due."""
        return self._next_check_time + self._paused_s

    def advance_clock(self, now: float) -> None:
        """Set the clock to `now`, counting a long jump as a suspension."""
        # A running agent wakes for every beacon, so a longer gap was a suspension.
        if now - self.now > _PAUSE_THRESHOLD_INTERVALS * self._timing.beacon_interval_s:
            self._paused_s += now - self.now
        self.now = now

    def record_frame(self, peer: int) -> None:
        """Record that a frame from `peer` has just arrived."""
        self._last_receive_times[peer] = self.now - self._paused_s
        self._link_byte_counts.pop(peer, None)

    def record_link_bytes(self, peer: int, byte_count: int) -> bool:
        """Record `byte_count` for the link from `peer`, and return whether it has increased.

        An increase means that a long frame is in transit, which also proves that `peer` is alive.
        """
        has_increased = byte_count > self._link_byte_counts.get(peer, byte_count)
        if has_increased:
            self.record_frame(peer)
        self._link_byte_counts[peer] = byte_count
        return has_increased

    def begin_wait(self, check_immediately: bool) -> None:
        """Start a wait, in which only suspects can time out before a full link timeout has elapsed.

        `check_immediately` schedules the first check now instead of after that timeout.
        """
        self._wait_start_time = self.now - self._paused_s
        self._next_check_time = self._wait_start_time + (
            0 if check_immediately else self._timing.link_timeout_s
        )

    def find_timed_out_peers(self, watched: Iterable[int], suspects: Set[int]) -> list[int]:
        """Return the peers in `watched` whose link has timed out, and schedule the next check.

        The timeout of a peer in `suspects` runs from its last frame, even if that preceded the wait.
        """
        deadlines = {
            peer: self._timing.link_timeout_s
            + max(self._last_receive_times[peer], -math.inf if peer in suspects else self._wait_start_time)
            for peer in watched
        }
        self._next_check_time = min(deadlines.values(), default=math.inf)
        return [peer for peer, deadline in deadlines.items() if deadline + self._paused_s <= self.now]

    def find_silent_peers(self, peers: Iterable[int]) -> tuple[int, ...]:
        """Return the `peers` from which nothing has arrived for longer than the link timeout."""
        now = self.now - self._paused_s
        return tuple(
            peer for peer in peers if now - self._last_receive_times[peer] > self._timing.link_timeout_s
        )
