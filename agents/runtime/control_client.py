"""The agent's side of the control connection to the coordinator."""

import math
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress

import msgspec
import zmq

from ..messaging.sockets import (
    HANDSHAKE_FAILED_EVENTS,
    Socket,
    SocketFactory,
    receive_events,
    receive_pending,
)
from .control_channel import RECONNECT_TIMEOUT_S, ControlChannel
from .control_messages import Command, Heartbeat, Hello, Report, Shutdown, decode_command, encode_message

MIN_HEARTBEAT_TIMEOUT_S = 10
_MAX_HANDSHAKE_FAILURES = 3
"""The number of aborted handshakes that counts as a rejection.

A single one may come from a port forwarder just before the server starts.
"""


class ShutdownRequested(Exception):
    """The agent must exit. The message describes the error, and is empty on success."""


class ControlClient:
    """Sends reports and heartbeats to the coordinator, receives its commands, and polls all sockets."""

    def __init__(
        self, sockets: SocketFactory, host: str, port: int, timeout_s: float, is_remote: bool
    ) -> None:
        sockets.validate_host(host)
        self._address, self._coordinator_label = (host, port), f"The coordinator at {host}:{port}"
        self._socket = sockets.create_client(zmq.DEALER)
        self._socket.handshake_ivl = 0  # no timeout, or a slow response would look like a rejection
        self._channel = ControlChannel() if is_remote else None
        if is_remote:
            self._socket.routing_id = os.urandom(8).hex().encode()  # stable across reconnections
            # A coordinator that hangs or loses power does not close the connection. ZeroMQ answers these
            # pings from its I/O thread, so a coordinator that is only busy does not time out.
            self._socket.heartbeat_ivl = 2000
            self._socket.heartbeat_timeout = round(1000 * min(max(timeout_s, MIN_HEARTBEAT_TIMEOUT_S), 1e6))
        event_mask = zmq.EVENT_HANDSHAKE_SUCCEEDED | HANDSHAKE_FAILED_EVENTS | zmq.EVENT_DISCONNECTED
        self._monitor = sockets.create_monitor(self._socket, event_mask)
        self._socket.connect(f"tcp://{host}:{port}")
        self._deadline = time.monotonic() + timeout_s
        self._timeout_message = f"{self._coordinator_label} did not answer within {timeout_s:g} s."
        """The error message for when `_deadline` expires."""
        self._hello: Hello | None = None
        self._is_connected = self._has_connected = False
        self._handshake_failure_count = 0
        self.may_outlive_coordinator = False
        """Whether the agent continues if the coordinator is lost. A `Shutdown` command still stops it."""
        self.is_coordinator_lost = False
        self._poller = zmq.Poller()
        self.register_sockets(self._socket, self._monitor)
        self._ready_sockets: set[Socket | int] = set()
        self.heartbeat_interval_s = self._next_heartbeat_time = math.inf

    def register_sockets(self, *sockets: Socket | int) -> None:
        """Add `sockets`, which may be file descriptors, to the set that `poll_sockets` waits on."""
        for pollable in sockets:
            self._poller.register(pollable, zmq.POLLIN)

    def unregister_sockets(self, *sockets: Socket | int) -> None:
        """Remove `sockets` from the set that `poll_sockets` waits on."""
        for pollable in sockets:
            self._poller.unregister(pollable)

    def set_hello(self, hello: Hello) -> None:
        """Set the `hello` to send on each connection, unfragmented so that any version can read it."""
        self._hello = hello

    def send_report(self, report: Report) -> None:
        """Send `report` unless the coordinator is lost, and restart the heartbeat interval."""
        if self.is_coordinator_lost:
            pass
        elif self._channel:
            self._channel.send_message(encode_message(report))
            self._flush_channel()
        else:
            self._send_parts([encode_message(report)])
        self._next_heartbeat_time = time.monotonic() + self.heartbeat_interval_s

    def poll_sockets(self, deadline: float, heartbeat: Heartbeat) -> set[Socket | int]:
        """Send `heartbeat` if one is due, wait at most until `deadline`, and return the readable sockets.

        If the connection has timed out, raise `ShutdownRequested`, unless `may_outlive_coordinator` is set.
        """
        now = time.monotonic()
        if now >= self._next_heartbeat_time:
            self.send_report(heartbeat)
        timeout_s = min(deadline, self._next_heartbeat_time, self._deadline, now + 60) - now
        self._ready_sockets = {ready for ready, _ in self._poller.poll(max(0, math.ceil(1000 * timeout_s)))}
        if now >= self._deadline and self._monitor not in self._ready_sockets:
            if not self.may_outlive_coordinator:
                raise ShutdownRequested(self._timeout_message)
            # Disconnect, or a later coordinator on that port would treat this agent as a new one.
            self.unregister_sockets(self._socket, self._monitor)
            self._socket.disconnect("tcp://{}:{}".format(*self._address))
            self.is_coordinator_lost = True
            self._deadline = math.inf
            self._ready_sockets.discard(self._socket)
        return self._ready_sockets

    def receive_commands(self) -> Iterator[Command]:
        """Yield the commands that the last `poll_sockets` detected.

        Raise `ShutdownRequested` on a `Shutdown`, an undecodable command or a rejected handshake.
        """
        if self._monitor in self._ready_sockets:
            for event, _, _ in list(receive_events(self._monitor)):
                self._handle_monitor_event(event)
        if self._socket not in self._ready_sockets:
            return
        for parts in receive_pending(self._socket):
            if self._channel and len(parts) == 2:
                message = self._channel.receive_fragment(parts[0].buffer, parts[1].buffer)
                self._flush_channel()
                if message is not None:
                    yield self._decode_command(message)
            else:
                yield self._decode_command(parts[0].buffer)

    def _decode_command(self, message: bytearray | memoryview) -> Command:
        """Return the command in `message`. Raise `ShutdownRequested` if it is invalid or a `Shutdown`."""
        try:
            command: Command = decode_command(message)
        except msgspec.DecodeError as error:
            raise ShutdownRequested(
                f"{self._coordinator_label} sent a message that this agent cannot decode: {error}."
            ) from None
        if isinstance(command, Shutdown):
            raise ShutdownRequested(command.reason)
        return command

    def _handle_monitor_event(self, event: int) -> None:
        """Update the connection state for the ZeroMQ `event`.

        Raise `ShutdownRequested` on a rejected handshake.
        """
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._is_connected = self._has_connected = True
            self._deadline = math.inf
            if self._channel:
                self._channel.resume_session()
                self._flush_channel()
            if self._hello:
                self._send_parts([encode_message(self._hello)])
        elif self._is_connected:
            self._is_connected = False
            # The final message can arrive just after the event, so even a local agent waits briefly.
            self._deadline = time.monotonic() + (RECONNECT_TIMEOUT_S if self._channel else 0.1)
            self._timeout_message = f"{self._coordinator_label} has gone, or has stopped answering."
        elif not self._has_connected and event != zmq.EVENT_DISCONNECTED:
            # A wrong secret only closes the connection, as does a forwarded port with no server.
            is_ambiguous = event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
            self._handshake_failure_count += (
                _sends_greeting(self._address) if is_ambiguous else _MAX_HANDSHAKE_FAILURES
            )
            if self._handshake_failure_count >= _MAX_HANDSHAKE_FAILURES:
                raise ShutdownRequested(
                    f"{self._coordinator_label} refused the handshake: it has another secret, "
                    "it is another user's, or that port is another program's."
                )

    def _flush_channel(self) -> None:
        """Send the channel's outgoing fragments.

        While disconnected, discard them, since they are retransmitted later.
        """
        assert self._channel
        while self._channel.outgoing:
            parts = self._channel.outgoing.popleft()
            if self._is_connected:
                self._send_parts(parts)

    def _send_parts(self, parts: list[bytes | memoryview]) -> None:
        """Send the multipart message `parts` without blocking."""
        with suppress(zmq.Again):  # raised after a rejected handshake, which `receive_commands` reports
            self._socket.send_multipart(parts, zmq.NOBLOCK, copy=False)


def _sends_greeting(address: tuple[str, int]) -> bool:
    """Return whether the server at `address` sends data first on a new connection, as ZeroMQ does."""
    with suppress(OSError), socket.create_connection(address, timeout=2) as probe:
        return bool(probe.recv(1))
    return False
