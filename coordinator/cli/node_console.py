"""`swarmsbl node`: feeds a node from a log, and writes its map into its state directory."""

import logging
import math
import threading
import time
from typing import Any

import numpy as np

from ...agents.live.cell_map import LiveMap
from ...agents.live.identity import MAX_LABEL_LENGTH, SwarmIdentity
from ...agents.live.service import FIT_IDLE_FACTOR, start_fit_timer
from ...agents.live.status import NodeStatus
from ...agents.model_selection.selection import MIN_READING_COUNT
from ...node import Node
from ...scenarios.errors import BadInput
from ...scenarios.tables.projection import Projection, is_valid_lon_lat
from ...scenarios.tables.readers.tail import LogFollower
from .node_outputs import NodeOutputs
from .stderr import print_message
from .write_throttle import WriteThrottle

_LOG_POLL_INTERVAL_S = 0.1
_MESSAGE_INTERVAL_S = 10.0


def parse_centre(text: str | None) -> Projection:
    """Return the projection for `--centre LON,LAT`, or the identity if `text` is None."""
    if text is None:
        return Projection()
    try:
        longitude, latitude = map(float, text.split(","))
    except ValueError:
        longitude = latitude = np.nan
    if not is_valid_lon_lat(np.array([[longitude, latitude]])).all():
        raise BadInput(f"--centre takes a longitude and a latitude, such as 8.5,47.4, but got {text!r:.80}.")
    return Projection((longitude, latitude))


class ConsoleNode(Node):
    """A node that follows a log, and keeps the files of its map up to date."""

    def __init__(self, outputs: NodeOutputs, *arguments: Any, **options: Any) -> None:
        """Start a `Node` with `arguments` and `options`, which writes `outputs`."""
        self._outputs = outputs
        self._rejected_rows: dict[str, int] = {}
        self._log_warnings: list[str] = []
        self._written_map: tuple[float, dict[str, int], float | None] | None = None
        """When `predictions.csv` was last written, and the reading counts and the time of its map."""
        self._map_error = ""
        self._next_map_time, self._write_throttle = -math.inf, WriteThrottle()
        super().__init__(*arguments, **options)

    def serve_forever(self, log: LogFollower | None, has_quantity: bool) -> None:
        """Add the new rows of `log` and update the map, until a signal or a fatal error.

        Unless `has_quantity`, the log's value column becomes the quantity before any reading is added.
        """
        # Errors are also raised, and would be printed twice.
        logging.getLogger("swarmsbl").addFilter(lambda record: record.levelno < logging.ERROR)
        counts = attempted_counts = logged_counts = dict[str, int]()
        change_time = next_message_time = 0.0
        map_thread = threading.Thread()
        while True:
            if log and (batch := log.read_batch()):
                if log.quantity and not has_quantity:
                    self._set_quantity(log.quantity)
                    has_quantity = True
                self._add_planar_readings(*batch)
            if log:
                self._rejected_rows, self._log_warnings = dict(log.rejected_rows), list(log.warnings)
            now = time.monotonic()
            if counts != (counts := self.readings()):
                change_time = now
            if (
                counts != attempted_counts
                and sum(counts.values()) >= MIN_READING_COUNT
                and not map_thread.is_alive()
                and now >= self._next_map_time
                and self._write_throttle.allows_write(now, change_time)
            ):
                # In a thread, so that the log never waits. As a daemon, it does not delay the exit.
                attempted_counts, map_thread = counts, threading.Thread(target=self._update_map, daemon=True)
                map_thread.start()
            if counts != logged_counts and now >= next_message_time:
                logged_counts, next_message_time = counts, now + _MESSAGE_INTERVAL_S
                print_message(
                    f"Holding {sum(counts.values()):,} readings of {len(counts)} "
                    f"robot{'s' * (len(counts) != 1)}."
                )
            if not (log and log.has_more):
                time.sleep(_LOG_POLL_INTERVAL_S)

    def close(self) -> None:
        """Wait for any files that are being written, so that all are of one map, and leave the swarm."""
        try:
            self._outputs.close()
        finally:
            super().close()

    def _set_quantity(self, quantity: str) -> None:
        """State the log's `quantity`. Raise `BadInput` if the node already has another."""
        if conflict := self._service.merge_identity(SwarmIdentity(quantity=quantity[:MAX_LABEL_LENGTH])):
            raise BadInput(
                f"This node {conflict[0]}, but its log's value column is {quantity!r}, so no row was added. "
                "Give --value, or use another swarm and state directory."
            )

    def _build_status(self) -> NodeStatus:
        """Return the status, in which the map is that of `predictions.csv`."""
        status = super()._build_status()
        status.rejected_rows, status.mapped, status.map_age_s = self._rejected_rows, {}, None
        status.map_time = None
        if self._written_map:
            write_time, status.mapped, status.map_time = self._written_map
            status.map_age_s = round(time.monotonic() - write_time, 3)
        status.changing = status.map_time is not None
        status.warnings += filter(None, [*self._log_warnings, self._map_error])
        return status

    def _update_map(self) -> None:
        """Fit the map and write it. A failure becomes a warning, so that gossip continues."""
        get_cpu_s = start_fit_timer()
        try:
            self._write_outputs(self._get_planar_map(wait=True))
            self._map_error = ""
        except (BadInput, OSError, MemoryError) as error:
            if (message := str(error) or "The map needs more memory than there is.") != self._map_error:
                print_message(f"warning: {message}")
            self._map_error = message
        self._next_map_time = time.monotonic() + FIT_IDLE_FACTOR * get_cpu_s()

    def _write_outputs(self, live_map: LiveMap) -> None:
        """Write the files of the planar `live_map`, and charge their size to the rate limit."""
        size_bytes = self._outputs.write_map(live_map, self._service.get_quantity(), self._log_warning)
        self._written_map = (now := time.monotonic()), live_map.readings, live_map.time
        self._write_throttle.record_write(now, size_bytes)
