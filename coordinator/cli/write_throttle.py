"""Limits the mean rate at which a node rewrites `predictions.csv`, to spare a robot's flash memory."""

import math

MAX_BYTES_PER_S = 2500  # what the state and `status.json` leave of 20 kB/s, at ten readings a second
MAX_BURST_WRITE_COUNT = 6
QUIET_INTERVAL_S = 1.5  # longer than the period of a 1 Hz sensor
_BLOCK_BYTES = 4096


class WriteThrottle:
    """A token bucket in its virtual-scheduling form, whose burst is reserved for pauses in the readings."""

    def __init__(self) -> None:
        self._refill_time, self._cost_s = -math.inf, 0.0

    def allows_write(self, now: float, change_time: float) -> bool:
        """Return whether a write may start at `now`, if the readings last changed at `change_time`."""
        burst_s = MAX_BURST_WRITE_COUNT * self._cost_s if now >= change_time + QUIET_INTERVAL_S else 0
        return now >= self._refill_time - burst_s

    def record_write(self, now: float, size_bytes: int) -> None:
        """Charge a write of `size_bytes` at `now`, in whole disk blocks."""
        self._cost_s = math.ceil(size_bytes / _BLOCK_BYTES) * _BLOCK_BYTES / MAX_BYTES_PER_S
        self._refill_time = max(self._refill_time, now) + self._cost_s
