"""ZeroMQ sockets with unbounded queues, event monitors and shared-secret authentication."""

import hmac
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address
from itertools import count

import zmq
from zmq.utils import z85

from .local_secret import LocalSecret, load_user_secret

type Socket = zmq.Socket[bytes]

_READABLE = int(zmq.POLLIN)
HANDSHAKE_FAILED_EVENTS = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class InvalidAddressError(ValueError):
    """An address cannot be used. The message gives the reason."""


class SecretRequiredError(InvalidAddressError):
    """A non-loopback `host` was given without a secret."""

    def __init__(self, host: str) -> None:
        super().__init__(
            f"{host} is not a loopback address, so the swarm needs a secret. Make one with "
            "`swarmsbl secret FILE`, copy it to every host, and pass --secret-file FILE."
        )


class SocketFactory:
    """Creates and owns all sockets of one process, so that `close` leaks none.

    Every socket admits only holders of the secret, by CURVE. The exception is an `is_metered` socket, whose
    bytes are compared with the kernel's count: under a `LocalSecret` it uses PLAIN, which adds no byte to a
    frame. PLAIN reveals its password to the server, so it suits only addresses from a trusted source.
    """

    def __init__(self, secret: bytes | None) -> None:
        """Use `secret`, or the user's own `LocalSecret` if it is None."""
        self._secret = load_user_secret() if secret is None else secret
        self.encrypted = not isinstance(self._secret, LocalSecret)
        """Whether the swarm has a secret file, which permits any address and adds CURVE's bytes to counts."""
        self._context: zmq.Context[Socket] = zmq.Context()
        self._sockets: list[Socket] = []
        self._monitor_ids = count()
        self._client_public_key = zmq.curve_public(self._derive_key(b"client"))
        credentials = {b"CURVE": z85.decode(self._client_public_key), b"PLAIN": self._derive_key(b"password")}
        handler = self._context.socket(zmq.REP)
        handler.linger = 0
        handler.bind("inproc://zeromq.zap.01")
        threading.Thread(
            target=_serve_authentication, args=(handler, credentials), name="swarmsbl ZAP", daemon=True
        ).start()

    def create_server(self, socket_type: int, is_metered: bool = False) -> Socket:
        """Return a socket of `socket_type` for binding."""
        socket = self._create_socket(socket_type)
        socket.backlog = 4096
        if is_metered and not self.encrypted:
            socket.plain_server = True
        else:
            socket.curve_server, socket.curve_secretkey = True, self._derive_key(b"server")
        # Unless the domain is enforced, a socket whose authenticator has stopped admits any key.
        socket.zap_domain, socket.zap_enforce_domain = b"swarm", True
        return socket

    def create_client(self, socket_type: int, is_metered: bool = False) -> Socket:
        """Return a socket of `socket_type` for connecting."""
        socket = self._create_socket(socket_type)
        if is_metered and not self.encrypted:
            socket.plain_username, socket.plain_password = b"agent", self._derive_key(b"password")
        else:
            socket.curve_secretkey = self._derive_key(b"client")
            socket.curve_publickey = self._client_public_key
            socket.curve_serverkey = zmq.curve_public(self._derive_key(b"server"))
        return socket

    def bind_socket(self, socket: Socket, host: str, port: int) -> int:
        """Bind `socket` to the IP address `host` and `port` (0 for any free one), and return the port."""
        self.validate_host(host)
        try:
            socket.bind(f"tcp://{host}:{port}")
        except zmq.ZMQError as error:
            raise InvalidAddressError(
                f"Cannot listen on {host}:{port}: {zmq.strerror(error.errno or 0)}."
            ) from None
        return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def validate_host(self, host: str) -> None:
        """Raise `SecretRequiredError` if `host` is not a loopback address and there is no secret."""
        if not self.encrypted and not ip_address(host).is_loopback:
            raise SecretRequiredError(host)

    def create_monitor(self, socket: Socket, event_mask: int) -> Socket:
        """Return a socket that receives the events of `socket` in `event_mask`.

        Its queue is unbounded, since a full one would block all traffic.
        """
        address = f"inproc://monitor-{next(self._monitor_ids)}"
        socket.monitor(address, event_mask)
        monitor = self._create_socket(zmq.PAIR)
        monitor.connect(address)
        return monitor

    def close_socket(self, socket: Socket) -> None:
        """Close `socket`, and discard its unsent messages."""
        self._sockets.remove(socket)
        socket.monitor(None, 0)
        socket.close(0)

    def close(self, linger_ms: int) -> None:
        """Close all sockets and the context, allowing `linger_ms` for unsent messages."""
        if self._context.closed:
            return
        for socket in self._sockets:
            socket.monitor(None, 0)
        for socket in self._sockets:
            socket.close(linger_ms)
        self._sockets.clear()
        # `Context.term` has no timeout, and nothing remains to wait for after the linger period.
        term_thread = threading.Thread(target=self._context.term, daemon=True)
        term_thread.start()
        term_thread.join(linger_ms / 1000 + 2)

    def _create_socket(self, socket_type: int) -> Socket:
        """Return a new socket of `socket_type` without high-water marks, and register it for `close`."""
        socket = self._context.socket(socket_type)
        # At a high-water mark ZeroMQ drops messages silently. The protocols bound the queues instead.
        socket.sndhwm = socket.rcvhwm = 0
        self._sockets.append(socket)
        return socket

    def _derive_key(self, role: bytes) -> bytes:
        """Return the Z85-encoded key for `role`, derived from the secret with HMAC-SHA256."""
        return z85.encode(
            hmac.digest(
                self._secret, (b"swarmsbl " if self.encrypted else b"swarmsbl local ") + role, "sha256"
            )
        )


def _serve_authentication(socket: Socket, credentials: dict[bytes, bytes]) -> None:
    """Answer ZAP requests (ZeroMQ RFC 27) on `socket` until its context is terminated.

    `credentials` holds the accepted key or password by mechanism. pyzmq's own handler would import asyncio.
    """
    with socket, suppress(zmq.ContextTerminated):
        while True:
            version, request_id, _, _, _, mechanism, *presented = socket.recv_multipart()
            is_valid = mechanism in credentials and hmac.compare_digest(presented[-1], credentials[mechanism])
            socket.send_multipart([version, request_id, b"200" if is_valid else b"400", b"", b"", b""])


def receive_pending(socket: Socket) -> Iterator[list[zmq.Frame]]:
    """Yield the multipart messages queued on `socket`, without blocking or copying."""
    while socket.getsockopt(zmq.EVENTS) & _READABLE:  # type: ignore[operator]
        parts = [socket.recv(copy=False)]
        while parts[-1].more:
            parts.append(socket.recv(copy=False))
        yield parts


def receive_events(monitor: Socket) -> Iterator[tuple[int, int, str]]:
    """Yield the type, value (often a file descriptor) and address of each event queued on `monitor`."""
    for head, address in receive_pending(monitor):
        kind, value = struct.unpack("=hi", head.bytes)  # pyzmq's parser would import asyncio
        yield kind, value, address.bytes.decode()
