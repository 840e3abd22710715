"""Connects a replica to the radio. As in `protocols.endpoint`, a driver supplies frames and the time."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from ..core.counters import TrafficCounters
from ..link.frame import CURVE_OVERHEAD_BYTES, Frame, FramePurpose
from ..link.medium import LinkImpairments
from ..link.radio import Radio
from ..link.settings import EndpointSettings
from ..link.timing import LinkTiming
from ..link.wire import Bytes, InvalidFrameError
from .fragmentation import FORMAT_ID, GossipFragment, Reassembler, decode_fragment, split_message
from .messages import Digest, decode_message, encode_message
from .replica import Replica

MIN_INTERVAL_S = 0.05
"""A hop takes up to two intervals, and three hops should take well under a second."""
_DIGEST_BYTES = 30  # plus three bytes per robot
_VALUES_PER_CELL = 4  # its count, centroid and mean
_MIN_BATCH_BYTES, _MAX_BATCH_BYTES = 100, 2**13
"""Between these, a batch fills one packet, so that a loss costs no other. Smaller ones are mostly headers."""
_BATCH_MARGIN_BYTES = 50  # for the headers, and the cell that exceeds the budget


def compute_gossip_interval_s(settings: EndpointSettings) -> float:
    """Return the minimum gossip interval for the radio in `settings`.

    It covers one frame's latency, and four times the airtime of one digest from every neighbour.
    """
    radio = settings.radio
    digest_s = radio.compute_airtime_s(_DIGEST_BYTES + 3 * settings.agent_count)
    digests_s = 4 * max(len(settings.in_neighbours), 1 / radio.duty_cycle) * digest_s
    frame_s = LinkTiming(settings).frame_interval_s + (radio.delay_ms + radio.jitter_ms) / 1000
    return max(MIN_INTERVAL_S, digests_s, frame_s)


class GossipEndpoint:
    """Fragments, transmits, reassembles and counts the messages of a `Replica`."""

    def __init__(self, settings: EndpointSettings, replica: Replica, counters: TrafficCounters) -> None:
        self.settings, self.replica, self.counters = settings, replica, counters
        self.events: deque[Any] = deque()
        """Output events, which the driver consumes after each call."""
        self.recipients: tuple[int, ...] = settings.out_neighbours
        """The nodes currently in range."""
        self._checksum_seed = FORMAT_ID ^ settings.run_id
        self._radio = Radio(settings, counters, self.events.append)
        self._impairments: LinkImpairments[GossipFragment] = LinkImpairments(settings)
        self._reassembler = Reassembler()
        self._pending_frames: deque[tuple[bytes, FramePurpose, int]] = deque()
        """The remaining frames of one message. The next message is selected only afterwards, so it is never
        stale.
        """

    @property
    def next_deadline(self) -> float:
        """The time at which `handle_timers` is next due."""
        transmitter = self._radio.transmitter
        return min(
            transmitter.next_deadline if transmitter.is_busy else self.replica.next_deadline,
            self._impairments.next_deadline,
        )

    def receive_frame(self, parts: Sequence[Bytes], now: float) -> None:
        """Process the ZeroMQ `parts` of a frame that arrived at `now`."""
        self._run_counting_drops(
            lambda: self._apply_impairments(decode_fragment(parts, self._checksum_seed), now)
        )

    def handle_reconnect(self, peer: int, now: float) -> None:
        """Notify the replica that a link came up at `now`."""
        self.replica.handle_link_up(now)

    def handle_timers(self, now: float) -> None:
        """Deliver the delayed fragments that are due at `now`, and send frames until the radio is busy."""
        for fragment in self._impairments.pop_due_items(now):
            self._run_counting_drops(lambda: self._handle_fragment(fragment, now))  # noqa: B023
        self._radio.handle_timers(now)
        while not self._radio.transmitter.is_busy and (self._pending_frames or self._queue_next_message(now)):
            head, purpose, value_count = self._pending_frames.popleft()
            is_broadcast = self.recipients == self.settings.out_neighbours or not self.settings.out_neighbours
            self._radio.send_frame(
                Frame(head, b"", self.recipients, is_broadcast, purpose, value_count, self.recipients), now
            )

    def _queue_next_message(self, now: float) -> bool:
        """Fragment the replica's next message into `_pending_frames`, and return whether there was one."""
        settings, radio = self.settings, self.settings.radio
        frame_bytes = (
            radio.packet_bytes - CURVE_OVERHEAD_BYTES * settings.encrypted
            if settings.is_packetized
            else math.inf
        )
        batch_bytes = int(min(max(frame_bytes - _BATCH_MARGIN_BYTES, _MIN_BATCH_BYTES), _MAX_BATCH_BYTES))
        previous_cell_count = self.replica.send_queue.sent_cell_count
        if (message := self.replica.poll_message(now, batch_bytes)) is None:
            return False
        purpose: FramePurpose = "keepalive" if isinstance(message, Digest) else "protocol"
        value_count = _VALUES_PER_CELL * (self.replica.send_queue.sent_cell_count - previous_cell_count)
        heads = split_message(encode_message(message), settings.agent_id, frame_bytes, self._checksum_seed)
        self._pending_frames.extend(
            (head, purpose, 0 if index else value_count) for index, head in enumerate(heads)
        )
        return True

    def _apply_impairments(self, fragment: GossipFragment, now: float) -> None:
        """Drop, delay or deliver `fragment` according to the simulated loss and delay."""
        settings = self.settings
        if fragment.sender >= settings.agent_count:
            raise InvalidFrameError("malformed")
        if settings.is_lossy and self._impairments.sample_loss(fragment.sender, False):
            self.counters.packets_lost += 1
        elif settings.radio.delay_ms or settings.radio.jitter_ms:
            self._impairments.delay_item(fragment.sender, fragment, now)
        else:
            self._handle_fragment(fragment, now)

    def _handle_fragment(self, fragment: GossipFragment, now: float) -> None:
        """Add `fragment` to the reassembler, and pass its message to the replica once it is complete."""
        if (packed := self._reassembler.add_fragment(fragment)) is None:
            self.replica.handle_fragment(now)
        else:
            self.replica.receive_message(decode_message(packed), now)

    def _run_counting_drops(self, action: Callable[[], None]) -> None:
        """Call `action`, and count an `InvalidFrameError` as a dropped frame."""
        try:
            action()
        except InvalidFrameError as error:
            self.counters.record_drop(error.reason)
