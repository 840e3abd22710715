"""The Trickle timer (RFC 6206): digests are sent soon after a change, then with exponential backoff."""

import math
from collections.abc import Callable

# The intervals run from 50 ms to 51 s on a fast radio, so an idle node sends one digest in about a minute.
MAX_DOUBLINGS = 10
_DOUBLINGS_PER_INTERVAL = 2  # the RFC has 1; repeated digests would then be half of a patrol's bytes
REDUNDANCY_CONSTANT = 2  # consistent digests received in an interval that suppress the local one


class TrickleTimer:
    """Schedules one digest at a random time in the second half of each interval."""

    def __init__(self, min_interval_s: float, random: Callable[[], float], now: float) -> None:
        self._min_interval_s, self._random = min_interval_s, random
        self._doublings = self._consistent_count = 0
        self._transmit_time = self._interval_end_time = now
        self._start_interval(0, now)

    @property
    def next_deadline(self) -> float:
        return min(self._transmit_time, self._interval_end_time)

    def record_consistent(self) -> None:
        """Count a received digest that matches the local state."""
        self._consistent_count += 1

    def reset(self, now: float) -> None:
        """Restart at the minimum interval, unless a transmission is already pending in one.

        Otherwise a stream of changes would postpone the transmission indefinitely.
        """
        if self._doublings or self._transmit_time == math.inf:
            self._start_interval(0, now)

    def poll_transmit(self, now: float) -> bool:
        """Advance the timer to `now`, and return whether to send a digest.

        The minimum and maximum intervals are never suppressed, since this may be a neighbour's only link.
        """
        if now >= self._transmit_time:
            self._transmit_time = math.inf
            return self._consistent_count < REDUNDANCY_CONSTANT or self._doublings in (0, MAX_DOUBLINGS)
        if now >= self._interval_end_time:
            self._start_interval(min(self._doublings + _DOUBLINGS_PER_INTERVAL, MAX_DOUBLINGS), now)
        return False

    def _start_interval(self, doublings: int, now: float) -> None:
        """Start an interval at `now` that is `2**doublings` times the minimum length."""
        length_s = self._min_interval_s * 2**doublings
        self._doublings, self._consistent_count = doublings, 0
        self._transmit_time = now + length_s * (1 + self._random()) / 2
        self._interval_end_time = now + length_s
