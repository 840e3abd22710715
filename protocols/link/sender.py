"""Converts outgoing messages to numbered frames, and sends beacons, NACKs and retransmissions."""

import math
from collections.abc import Callable, Mapping, Sequence

from ..core.requests import Message
from .failures import FailedLink, Failures, get_failed_agents, get_failed_links
from .fragmentation import Fragmenter
from .frame import Frame, FramePurpose
from .radio import Radio
from .retransmission import RetransmissionBuffer, SentMessage
from .timing import LinkTiming
from .wire import (
    FIRST_KEY,
    Beacon,
    Bytes,
    Datagram,
    Header,
    Leave,
    MessageKey,
    Nack,
    Packet,
    SeriesBeacon,
    SeriesDatagram,
    SuspicionBeacon,
    describe_values,
    encode_head,
    get_next_key,
    is_middle_fragment,
    pack_body,
)


class FrameSender:
    """The sending side of one attempt at the mission."""

    def __init__(self, radio: Radio, timing: LinkTiming, failures: Failures, now: float) -> None:
        settings = radio.settings
        self._radio, self._settings, self._timing = radio, settings, timing
        self._failures: tuple[int | FailedLink, ...] = (
            *get_failed_agents(failures),
            *get_failed_links(failures),
        )
        self._recipients = tuple(peer for peer in settings.out_neighbours if peer not in failures)
        """Includes the peer of a failed link, so that it can learn of the failure."""
        self.retransmission_buffer = RetransmissionBuffer(settings, failures)
        self.last_leave: SentMessage | None = None
        """The latest `Leave` message that this agent sent."""
        self._next_key = FIRST_KEY
        """Every message below this key has been sent."""
        self._next_probe_time, self._probe_interval_s = math.inf, timing.round_trip_s
        """On a lossy radio, tail-loss probes (beacons) follow each message at growing intervals."""
        self._last_beacon_time = now
        """The last time that a beacon was due, even if it had no recipient."""
        self._series_first_step: int | None = None
        """The first step of the current slot series, if receivers need it to infer losses."""
        self.fragmenter = Fragmenter(settings, self._failures)

    @property
    def next_deadline(self) -> float:
        """The time at which `handle_timers` is next due."""
        transmitter = self._radio.transmitter
        return min(
            transmitter.next_deadline if transmitter.is_busy else self._next_probe_time,
            self._next_beacon_time,
        )

    def send_message(
        self,
        key: MessageKey,
        message: Message,
        recipients: Sequence[int],
        peer_keys: Mapping[int, MessageKey],
        now: float,
    ) -> None:
        """Fragment `message`, send it to `recipients` under `key`, and buffer it for retransmission."""
        body, rounds = pack_body(message), self._radio.counters.rounds
        value_count, dtype_index = describe_values(message)
        header = Packet(*self._get_header_fields(key), rounds, value_count, dtype_index=dtype_index)
        packets = self.fragmenter.split_message(header, body, self._radio.allocate_fragment_numbers)
        self._series_first_step = None
        self._send_and_buffer(SentMessage(key, tuple(map(int, recipients)), packets), peer_keys, now)

    def send_datagrams(
        self,
        key: MessageKey,
        first_step: int,
        messages: Sequence[Message],
        recipients: Sequence[int],
        peer_keys: Mapping[int, MessageKey],
        now: float,
    ) -> None:
        """Send `messages` to `recipients` as slot `key` of the series that began at `first_step`.

        If `messages` is empty, send a `Leave` to all out-neighbours instead.
        """
        self._series_first_step = first_step if messages and self._settings.infers_slot_loss else None
        packets: list[tuple[Header, Bytes]] = []
        rounds = self._radio.counters.rounds
        for index, message in enumerate(messages):
            value_count, dtype_index = describe_values(message)
            fields = *self._get_header_fields(key), rounds, value_count, index, len(messages), dtype_index
            header = (
                Datagram(*fields) if self._series_first_step is None else SeriesDatagram(*fields, first_step)
            )
            packets.append((header, pack_body(message)))
        sent = SentMessage(key, tuple(map(int, recipients)), packets)
        if not messages:
            sent = self.last_leave = SentMessage(
                key, self._recipients, [(Leave(*self._get_header_fields(key)), b"")]
            )
        self._send_and_buffer(sent, peer_keys, now)

    def announce_failures(self, now: float) -> None:
        """Broadcast the failure set, which discovery does not do on directed links or over a failed link."""
        self._send_frame(
            Beacon(*self._get_header_fields(self._next_key)), b"", self._recipients, "protocol", now
        )
        self._schedule_probe(now)

    def send_nack(
        self,
        key: MessageKey,
        sender: int,
        last_sequence_number: int,
        missing_indices: Sequence[int],
        is_still_needed: Callable[[], bool],
        now: float,
    ) -> None:
        """Request `missing_indices` of the message `key` from `sender`.

        `last_sequence_number` is the latest received from `sender`. A shared channel discards the queued NACK
        once `is_still_needed` returns False.
        """
        nack = Nack(
            *self._get_header_fields(key),
            last_sequence_number,
            self.fragmenter.truncate_nack_indices(missing_indices),
        )
        nack.sequence_number = self._radio.allocate_sequence_number()
        frame = self._build_frame(nack, b"", (sender,), "repair")
        frame.is_still_needed = is_still_needed
        self._radio.send_frame(frame, now)

    def handle_nack(self, nack: Nack, now: float) -> None:
        """Retransmit the packets that `nack` proves lost.

        If there are none, send a beacon, whose sequence number lets the next NACK prove the loss.
        """
        sent = self.retransmission_buffer.find_message(nack.sender, nack.key) or self.last_leave
        if sent is None or sent.key > nack.key or sent.key[0] < nack.agreement:
            return
        self._radio.uses_sequence_numbers = True
        requested_packets = [
            sent.packets[index] for index in nack.missing_indices if index < len(sent.packets)
        ] or sent.packets
        lost_packets = [
            (header, body)
            for header, body in requested_packets
            if header.sequence_number < nack.last_sequence_number
        ]
        recipients = sent.recipients if self._settings.is_lossy else (nack.sender,)
        for header, body in lost_packets:
            self._send_frame(header, body, recipients, "repair", now, is_response=True)
        if lost_packets and is_middle_fragment(lost_packets[-1][0]):  # which has no sequence number
            self._send_frame(self._build_beacon(), b"", recipients, "repair", now)
        if not lost_packets and not self._radio.transmitter.is_busy:
            self._send_frame(self._build_beacon(), b"", (nack.sender,), "repair", now, is_response=True)

    def resynchronize_peer(self, peer: int, now: float) -> None:
        """Send a beacon to the reconnected `peer`, after its buffered messages if it cannot send NACKs."""
        if peer not in self._recipients:
            return
        self._radio.uses_sequence_numbers = True
        if peer not in self.retransmission_buffer.two_way_peers:
            for sent in self.retransmission_buffer.messages[peer]:
                for header, body in sent.packets:
                    self._send_frame(header, body, (peer,), "repair", now)
        self._send_frame(Beacon(*self._get_header_fields(self._next_key)), b"", (peer,), "repair", now)
        if self._radio.transmitter.is_busy:  # the peer may also have missed a keepalive
            self._radio.send_priority_frame(
                self._build_frame(Beacon(*self._get_header_fields(FIRST_KEY)), b"", (peer,), "repair"), now
            )

    def handle_timers(self, find_silent_peers: Callable[[], tuple[int, ...]], now: float) -> None:
        """Emit the frames that are due at `now`, and send a beacon if a keepalive or probe is due.

        `find_silent_peers` returns the neighbours that have been silent for longer than the link timeout.
        """
        radio, timing = self._radio, self._timing
        was_busy = radio.transmitter.is_busy
        radio.handle_timers(now)
        is_busy = radio.transmitter.is_busy
        if was_busy and self._next_probe_time < math.inf:
            self._next_probe_time = now + self._probe_interval_s
        is_probe_due = now >= self._next_probe_time and not is_busy
        if not is_probe_due and now < self._next_beacon_time:
            return
        self._last_beacon_time = now
        self._probe_interval_s *= timing.backoff_factor
        keeps_probing = self._next_probe_time < math.inf and self._probe_interval_s < timing.beacon_interval_s
        self._next_probe_time = now + self._probe_interval_s if keeps_probing else math.inf
        if not self._recipients:
            return
        is_for_loss_recovery = is_probe_due or timing.beacon_interval_s < self._settings.radio.deadline_s / 4
        purpose: FramePurpose = "repair" if is_for_loss_recovery else "keepalive"
        # A slow radio can be busy beyond the timeout. A beacon that bypasses the queue reports no progress.
        fields = self._get_header_fields(FIRST_KEY if is_busy else self._next_key)
        silent_peers = find_silent_peers()
        beacon = (
            SuspicionBeacon(*fields, silent_peers)
            if silent_peers
            else Beacon(*fields)
            if is_busy
            else self._build_beacon()
        )
        if is_busy:
            frame = self._build_frame(beacon, b"", self._recipients, purpose)
            radio.send_priority_frame(frame, now)
            # Excluding the beacon's airtime from the interval keeps beacons from starving the queue.
            self._last_beacon_time += radio.transmitter.compute_airtime_s(frame)
        else:
            self._send_frame(beacon, b"", self._recipients, purpose, now)
            self._retransmit_leave(now)

    @property
    def _next_beacon_time(self) -> float:
        return max(self._radio.last_broadcast_time, self._last_beacon_time) + self._timing.beacon_interval_s

    def _send_and_buffer(self, sent: SentMessage, peer_keys: Mapping[int, MessageKey], now: float) -> None:
        """Send the packets of `sent`, buffer them for retransmission, and schedule a probe if needed."""
        if not sent.recipients:
            return
        for header, body in sent.packets:
            starts_message = isinstance(header, Datagram) or (isinstance(header, Packet) and not header.index)
            value_count = header.value_count if starts_message and isinstance(header, Packet) else 0
            self._send_frame(header, body, sent.recipients, "protocol", now, value_count)
        self._next_key = max(self._next_key, get_next_key(sent.key))
        self.retransmission_buffer.add_message(sent, peer_keys)
        if not isinstance(header, Datagram) or self._settings.infers_slot_loss:
            self._schedule_probe(now)

    def _schedule_probe(self, now: float) -> None:
        """Schedule a tail-loss probe one round trip after `now`, if the radio is lossy."""
        if self._settings.is_lossy:
            self._probe_interval_s = self._timing.round_trip_s
            self._next_probe_time = now + self._probe_interval_s

    def _retransmit_leave(self, now: float) -> None:
        """Resend the last `Leave` on a lossy radio, if a receiver that cannot send NACKs may need it."""
        if self.last_leave and self._settings.is_lossy:
            key, two_way_peers = self.last_leave.key, self.retransmission_buffer.two_way_peers
            if any(
                peer not in two_way_peers and self.retransmission_buffer.find_message(peer, key)
                for peer in self.last_leave.recipients
            ):
                # Sent to all: NACKs from peers that lack this sequence number could not prove its loss.
                self._send_frame(*self.last_leave.packets[0], self.last_leave.recipients, "repair", now)

    def _build_beacon(self) -> Beacon:
        """Return a beacon that reports this agent's progress, including its current slot series if any."""
        fields = self._get_header_fields(self._next_key)
        return (
            Beacon(*fields)
            if self._series_first_step is None
            else SeriesBeacon(*fields, self._series_first_step)
        )

    def _get_header_fields(self, key: MessageKey) -> tuple[int, tuple[int | FailedLink, ...], int, int, int]:
        """Return the base `Header` fields for `key`, with a placeholder sequence number."""
        return self._settings.agent_id, self._failures, *key, 0

    def _build_frame(
        self,
        header: Header,
        body: Bytes,
        recipients: tuple[int, ...],
        purpose: FramePurpose,
        value_count: int = 0,
    ) -> Frame:
        """Return the frame that carries `header` and `body` to `recipients`."""
        head = encode_head(header, body, self._settings.run_id)
        return Frame(head, body, recipients, len(recipients) == len(self._recipients), purpose, value_count)

    def _send_frame(
        self,
        header: Header,
        body: Bytes,
        recipients: tuple[int, ...],
        purpose: FramePurpose,
        now: float,
        value_count: int = 0,
        is_response: bool = False,
    ) -> None:
        """Assign `header` a new sequence number and send it with `body`, unless `recipients` is empty."""
        if recipients:
            header.sequence_number = self._radio.allocate_sequence_number()
            frame = self._build_frame(header, body, recipients, purpose, value_count)
            frame.is_response = is_response
            self._radio.send_frame(frame, now)
