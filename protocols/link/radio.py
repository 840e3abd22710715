"""The transmit path of every frame."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..core.counters import TrafficCounters
from .duty_cycle import BudgetedTransmitter
from .frame import Frame
from .medium import SharedTransmitter, Transmitter
from .settings import EndpointSettings
from .wire import FRAGMENT_NUMBER_MODULUS


class FramesQueued(NamedTuple):
    """An event: `radio` has queued frames, which the shared channel must transmit and count."""

    radio: Radio


class Radio:
    """Allocates sequence numbers, delays each frame by its airtime, and counts it."""

    def __init__(
        self,
        settings: EndpointSettings,
        counters: TrafficCounters,
        emit: Callable[[Frame | FramesQueued], None],
    ) -> None:
        self.settings, self.counters, self._emit = settings, counters, emit
        self.transmitter = (
            SharedTransmitter(settings, lambda: emit(FramesQueued(self)))
            if settings.radio.has_shared_channel
            else BudgetedTransmitter(settings)
            if settings.radio.has_airtime_budget
            else Transmitter(settings)
        )
        self.uses_sequence_numbers = settings.is_lossy
        """False until a frame can have been lost, which saves header bytes."""
        self._sequence_number = self._next_fragment_number = 0
        self.last_broadcast_time = -math.inf
        """The time of the last frame sent to all out-neighbours."""

    def send_frame(self, frame: Frame, now: float) -> None:
        """Queue `frame` for transmission, or emit it at once if the radio has no bit rate."""
        if frame.purpose == "protocol":
            self.counters.protocol_bytes += frame.get_size(self.settings.encrypted)
        if not self.settings.radio.has_bit_rate:
            self._emit_frame(frame, now)
        else:
            self.transmitter.enqueue_frame(frame, now)

    def send_priority_frame(self, frame: Frame, now: float) -> None:
        """Send `frame` ahead of the queued frames."""
        frame.is_priority = True
        if isinstance(self.transmitter, SharedTransmitter | BudgetedTransmitter):
            self.transmitter.enqueue_priority_frame(frame, now)
        else:
            self.transmitter.delay_for_frame(frame)
            self._emit_frame(frame, now)

    def handle_timers(self, now: float) -> None:
        """Emit the frames whose transmission has ended by `now`."""
        for frame in self.transmitter.pop_due_frames(now):
            self._emit_frame(frame, now)

    def allocate_sequence_number(self) -> int:
        """Return the next sequence number, or 0 while sequence numbers are unused."""
        self._sequence_number += self.uses_sequence_numbers
        return self._sequence_number

    def allocate_fragment_numbers(self, fragment_count: int) -> int:
        """Reserve `fragment_count` consecutive fragment numbers, and return the first."""
        first_number = self._next_fragment_number
        self._next_fragment_number = (first_number + fragment_count) % FRAGMENT_NUMBER_MODULUS
        return first_number

    def count_frame(self, frame: Frame, now: float) -> None:
        """Add `frame`, which is transmitted at `now`, to the traffic counters."""
        counters, radio = self.counters, self.settings.radio
        part_sizes = frame.get_part_sizes(self.settings.encrypted)
        byte_count = sum(part_sizes)
        if radio.has_bit_rate:
            counters.frames += len(radio.split_frame_size(byte_count))
            counters.airtime_s += radio.compute_airtime_s(byte_count)
        counters.messages += 1
        counters.values += frame.value_count
        counters.broadcast_bytes += byte_count
        if frame.purpose == "repair":
            counters.repair_bytes += byte_count
        elif frame.purpose == "keepalive":
            counters.keepalive_bytes += byte_count
        # ZMTP 3.1 gives each part a flag byte, and a length of one byte or eight.
        link_bytes = byte_count + sum(9 if part_size > 255 else 2 for part_size in part_sizes)
        for receiver in frame.recipients:
            counters.links[receiver] = counters.links.get(receiver, 0) + link_bytes
        if frame.is_broadcast:
            self.last_broadcast_time = now

    def _emit_frame(self, frame: Frame, now: float) -> None:
        self.count_frame(frame, now)
        self._emit(frame)
