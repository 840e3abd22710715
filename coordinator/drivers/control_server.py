"""The coordinator's ROUTER socket, to which every agent connects."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import msgspec
import zmq

from ...agents.messaging.sockets import (
    HANDSHAKE_FAILED_EVENTS,
    InvalidAddressError,
    SocketFactory,
    receive_events,
    receive_pending,
)
from ...agents.runtime.control_channel import RECONNECT_TIMEOUT_S, ControlChannel, is_resume_header
from ...agents.runtime.control_messages import (
    MAX_COMMAND_BYTES,
    Command,
    Report,
    Shutdown,
    decode_report,
    encode_message,
)
from ...protocols.link.wire import Bytes
from ...scenarios.errors import BadInput

_MAX_POLL_INTERVAL_S = 0.5
"""A longer interval between two polls means that the coordinator itself was paused."""


class UndecodableReport(Exception):
    """Yielded in place of a report that could not be decoded."""


class ControlServer:
    """Sends commands to agents and receives their reports, keyed by routing id."""

    def __init__(self, host: str, port: int, secret: bytes | None) -> None:
        self._sockets = SocketFactory(secret)
        self.encrypted = self._sockets.encrypted
        self._router = self._sockets.create_server(zmq.ROUTER)
        self._router.router_mandatory, self._router.maxmsgsize = True, MAX_COMMAND_BYTES
        self._router.router_handover = True  # an agent may reconnect before its disconnection is detected
        self._monitor = self._sockets.create_monitor(
            self._router, zmq.EVENT_DISCONNECTED | HANDSHAKE_FAILED_EVENTS
        )
        try:
            self.port = self._sockets.bind_socket(self._router, host, port)
        except InvalidAddressError as error:
            self.close()
            raise BadInput(str(error)) from None
        self._poller = zmq.Poller()
        self._poller.register(self._router, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)
        self._routing_ids: dict[int, bytes] = {}
        """By file descriptor."""
        self._descriptors: dict[bytes, int] = {}
        self._channels: dict[bytes, ControlChannel] = {}
        """The reliable channels of remote agents."""
        self._disconnect_times: dict[bytes, float] = {}
        self._last_poll_time = time.monotonic()
        self.clock = 0.0
        """Seconds spent polling. Timeouts use it, so a pause of the coordinator counts against no agent."""
        self.last_receive_times: dict[bytes, float] = {}
        """On `clock`. A fragment of a report counts too."""
        self.last_fragment_time = 0.0
        """When a fragment of an incomplete report last arrived."""
        self.byte_counts: Counter[bytes] = Counter()
        """Bytes in both directions, by routing id."""
        self.failed_handshake_count = 0

    def send(self, routing_id: bytes, command: Command) -> None:
        """Send `command` to the agent with `routing_id`."""
        # A shutdown is the last command, and has no sequence number so that agents of any version decode it.
        if routing_id in self._channels and not isinstance(command, Shutdown):
            self._channels[routing_id].send_message(encode_message(command))
            self._flush_channel(routing_id)
        else:
            self._send_parts(routing_id, [encode_message(command)])

    def poll_reports(self, timeout_s: float) -> Iterator[tuple[bytes, Report | UndecodableReport | None]]:
        """Wait up to `timeout_s`, and yield each routing id with its report, or None if it disconnected."""
        self._poller.poll(round(1000 * timeout_s))
        now = time.monotonic()
        self.clock, self._last_poll_time = (
            self.clock + min(now - self._last_poll_time, _MAX_POLL_INTERVAL_S),
            now,
        )
        self._record_disconnections()
        # List these before receiving, so that their last reports are yielded first.
        disconnected_ids = self._list_disconnected()
        for id_frame, *parts in islice(receive_pending(self._router), 10_000):
            routing_id = id_frame.bytes
            if routing_id not in self._descriptors or is_resume_header(parts[0].buffer):
                self._record_connection(routing_id, int(parts[0].get(zmq.SRCFD)))
            self.last_receive_times[routing_id] = self.clock
            self.byte_counts[routing_id] += sum(map(len, parts))
            if (report := self._decode_report(routing_id, [part.buffer for part in parts])) is not None:
                yield routing_id, report
        for routing_id in disconnected_ids:
            if self._disconnect_times.pop(routing_id, None) is not None:
                yield routing_id, None

    def close(self) -> None:
        self._sockets.close(linger_ms=1000)

    def _decode_report(self, routing_id: bytes, parts: list[memoryview]) -> Report | UndecodableReport | None:
        """Return the report in the frames `parts`, or None if they are a fragment that completes none."""
        message: Bytes | bytearray | None = parts[0]
        try:
            if len(parts) == 2:
                channel = self._channels.setdefault(routing_id, ControlChannel())
                message = channel.receive_fragment(*parts)
                self._flush_channel(routing_id)
                if message is None and parts[1]:
                    self.last_fragment_time = self.clock
            report: Report | None = None if message is None else decode_report(message)
        except (msgspec.DecodeError, ValueError, TypeError) as error:
            return UndecodableReport(str(error))
        return report

    def _flush_channel(self, routing_id: bytes) -> None:
        """Send the queued fragments and acknowledgements for `routing_id`."""
        outgoing = self._channels[routing_id].outgoing
        while outgoing:
            self._send_parts(routing_id, outgoing.popleft())

    def _send_parts(self, routing_id: bytes, parts: list[Bytes]) -> None:
        """Send the frames `parts` to `routing_id`, and count their bytes."""
        with suppress(zmq.ZMQError):  # it has disconnected, which `poll_reports` reports
            self._router.send_multipart([routing_id, *parts], copy=False)
            self.byte_counts[routing_id] += sum(map(len, parts))

    def _record_connection(self, routing_id: bytes, descriptor: int) -> None:
        """Associate `routing_id` with its new file `descriptor`."""
        self._record_disconnections()  # before the descriptor is reassigned
        if self._routing_ids.get(self._descriptors.get(routing_id, -1)) == routing_id:
            del self._routing_ids[self._descriptors[routing_id]]
        self._routing_ids[descriptor], self._descriptors[routing_id] = routing_id, descriptor
        self._disconnect_times.pop(routing_id, None)

    def _record_disconnections(self) -> None:
        """Read the socket monitor, and record disconnections and failed handshakes."""
        for event, descriptor, _ in receive_events(self._monitor):
            if event != zmq.EVENT_DISCONNECTED:
                self.failed_handshake_count += 1
            elif descriptor in self._routing_ids:
                self._disconnect_times[self._routing_ids.pop(descriptor)] = self.clock

    def _list_disconnected(self) -> list[bytes]:
        """Return the routing ids of disconnected agents, remote ones only after the reconnect timeout."""
        return [
            routing_id
            for routing_id, disconnect_time in self._disconnect_times.items()
            if routing_id not in self._channels or self.clock - disconnect_time > RECONNECT_TIMEOUT_S
        ]
