"""The receiving halves of a live node's links: one subscriber socket for each known address."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Address
from itertools import islice

import msgspec
import zmq
from msgspec.structs import replace

from ...protocols.gossip.records import MAX_MEMBERS
from ...protocols.link.wire import MAX_HEAD_BYTES, Bytes
from ..messaging.pubsub import KEEPALIVE_OPTIONS, SocketOptions
from ..messaging.sockets import (
    HANDSHAKE_FAILED_EVENTS,
    Socket,
    SocketFactory,
    receive_events,
    receive_pending,
)
from .greeting import Greeting, LinkReply, LinkRequest
from .identity import IdentityStore
from .status import PeerStatus

MAX_QUEUED_FRAMES = 1000  # per link; further frames are dropped and requested again
MAX_LINK_COUNT = 4 * MAX_MEMBERS  # in each direction; a member may have had several addresses
KEEPALIVE_PROBE_COUNT = 5  # one a second
# A broken link does not close its connection, and TCP would keep retrying at intervals of up to two minutes.
# Linux ends an idle link at this timeout whatever the probe count is, so it must cover all the probes.
LINK_TIMEOUT_S = KEEPALIVE_OPTIONS[zmq.TCP_KEEPALIVE_IDLE] + KEEPALIVE_PROBE_COUNT
SOCKET_OPTIONS: SocketOptions = {
    **KEEPALIVE_OPTIONS,
    zmq.TCP_KEEPALIVE_INTVL: 1,
    zmq.TCP_KEEPALIVE_CNT: KEEPALIVE_PROBE_COUNT,
    zmq.TCP_MAXRT: 1000 * LINK_TIMEOUT_S,
    zmq.SNDHWM: MAX_QUEUED_FRAMES,
    zmq.RCVHWM: MAX_QUEUED_FRAMES,
    zmq.MAXMSGSIZE: 2 * MAX_HEAD_BYTES,  # between the two limits, a frame is dropped and counted
}
_SUBSCRIBER_OPTIONS: SocketOptions = {
    **SOCKET_OPTIONS,
    zmq.CONNECT_TIMEOUT: 2000,
    zmq.RECONNECT_IVL_MAX: 1000,
}
# A link that breaks during a handshake also causes one failure, but ZeroMQ retries it.
_MAX_HANDSHAKE_FAILURES = 3


@dataclass
class _DialledPeer:
    """The receiving half of a link."""

    status: PeerStatus
    expected_names: frozenset[str] | None
    """None if the user gave the address."""
    socket: Socket
    monitor: Socket | None
    socket_id: int = field(default_factory=lambda: secrets.randbits(64))
    request: LinkRequest | None = None
    start_id: int | None = None
    """Of the node that last answered at this address, or last called from it."""
    is_accepted: bool = False
    handshake_failure_count: int = 0


class Dialler:
    """Connects to peers with `greeting`. `match_greeting` returns why a peer's does not match, or ""."""

    def __init__(
        self,
        sockets: SocketFactory,
        poller: zmq.Poller,
        identity_store: IdentityStore,
        greeting: Greeting,
        match_greeting: Callable[[Greeting, dict[int, str]], str],
        warn: Callable[[str], None],
    ) -> None:
        self._sockets, self._poller, self._identity_store = sockets, poller, identity_store
        self._greeting, self._match_greeting, self._warn = greeting, match_greeting, warn
        self._peers: dict[str, _DialledPeer] = {}
        self.has_new_link = False

    def connect_peer(self, address: str, name: str | None = None) -> None:
        """Connect to `address`, with automatic reconnection.

        With `name`, only a known robot of that name is accepted there. An invalid address is ignored: one
        from another node is validated in the same way as one from the user.
        """
        if name is not None and name not in self._identity_store.known_robots.values():
            return
        names = None if name is None else frozenset([name])
        if peer := self._peers.get(address):
            if peer.expected_names is not None and names != peer.expected_names:
                peer.expected_names = names and names | peer.expected_names
                self._send_request(peer)
        elif address != self._greeting.address and len(self._peers) < MAX_LINK_COUNT:
            with suppress(ValueError):
                host, _, port = address.partition(":")
                self._sockets.validate_host(host)
                if not IPv4Address(host).is_unspecified and port.isdecimal() and 0 < int(port) < 2**16:
                    self._dial_peer(PeerStatus(name, address), names)

    def connect_back(self, caller: Greeting) -> None:
        """Connect to `caller`, with a new socket if the existing one has not reached this start of it."""
        peer = self._peers.get(caller.address)
        # ZeroMQ stops reconnecting after a protocol error, as when another program had the port for a while.
        if peer and peer.start_id != caller.start_id:
            for pollable in filter(None, (peer.socket, peer.monitor)):
                self._poller.unregister(pollable)
                self._sockets.close_socket(pollable)
            del self._peers[caller.address]
            self._dial_peer(peer.status, peer.expected_names)
        self.connect_peer(caller.address, caller.name)
        if peer := self._peers.get(caller.address):
            peer.start_id = caller.start_id

    def replace_greeting(self, greeting: Greeting) -> None:
        """Send `greeting` to every peer."""
        self._greeting = greeting
        for peer in self._peers.values():
            self._send_request(peer)

    def receive_frames(self, max_count: int) -> Iterator[list[Bytes]]:
        """Process pending replies and events, and yield up to `max_count` frames per accepted peer."""
        ready_sockets = dict(self._poller.poll(0))
        for peer in self._peers.values():
            if peer.monitor in ready_sockets:
                self._process_handshake_events(peer)
            if peer.socket in ready_sockets:
                for parts in islice(receive_pending(peer.socket), max_count):
                    if len(parts) > 1:
                        self._handle_reply(peer, parts[1].bytes)
                    elif peer.is_accepted:
                        peer.status.last_contact = time.time()
                        yield [parts[0].buffer]

    def list_peers(self, admitted_start_ids: set[int]) -> list[PeerStatus]:
        """Return each address's status. A connected peer is accepted, and among `admitted_start_ids`."""
        return [
            replace(peer.status, connected=peer.is_accepted and peer.start_id in admitted_start_ids)
            for peer in self._peers.values()
        ]

    def _dial_peer(self, status: PeerStatus, expected_names: frozenset[str] | None) -> None:
        """Open a subscriber socket to the address in `status`."""
        try:
            socket = self._sockets.create_client(zmq.SUB)
            # A monitor costs two descriptors, and a failed handshake matters only at the user's addresses.
            events = zmq.EVENT_HANDSHAKE_SUCCEEDED | HANDSHAKE_FAILED_EVENTS
            monitor = None if expected_names else self._sockets.create_monitor(socket, events)
        except zmq.ZMQError as error:
            self._warn(f"No socket can be opened for another peer: {error}. Raise `ulimit -n`.")
            return
        for option, value in _SUBSCRIBER_OPTIONS.items():
            socket.set(option, value)
        peer = self._peers[status.address] = _DialledPeer(status, expected_names, socket, monitor)
        socket.subscribe(b"")  # for the local filter only: the publisher selects what it sends
        self._send_request(peer)
        host, _, port = status.address.partition(":")
        socket.connect(f"tcp://{host}:{int(port)}")
        for pollable in filter(None, (socket, monitor)):
            self._poller.register(pollable, zmq.POLLIN)

    def _send_request(self, peer: _DialledPeer) -> None:
        """Replace the subscription at `peer` if it is outdated. ZeroMQ repeats it on each reconnection."""
        robots, names = self._identity_store.known_robots, peer.expected_names
        robot_ids = None if names is None else tuple(key for key, name in robots.items() if name in names)
        if (request := LinkRequest(peer.socket_id, self._greeting, robot_ids)) != peer.request:
            peer.socket.subscribe(msgspec.msgpack.encode(request))
            if peer.request:
                peer.socket.unsubscribe(msgspec.msgpack.encode(peer.request))
            peer.request = request

    def _handle_reply(self, peer: _DialledPeer, message: bytes) -> None:
        """Decide from the `LinkReply` in `message` whether to accept the frames that follow it."""
        assert peer.request
        was_accepted, peer.is_accepted, status = peer.is_accepted, False, peer.status
        try:
            reply = msgspec.msgpack.decode(message, type=LinkReply)
        except msgspec.DecodeError, UnicodeDecodeError:
            status.problem = f"The node at {status.address} runs an incompatible version."
        else:
            greeting = reply.greeting
            peer.start_id = greeting.start_id
            if peer.request.expects_robot(greeting.robot_id):
                status.name, status.last_contact = greeting.name, time.time()
                status.problem = self._match_greeting(greeting, reply.known_robots)
            else:
                status.problem = (
                    f"{status.address} was the address of {status.name!r}, but now belongs to another robot, "
                    f"called {greeting.name!r}. To join that one, give its address with --peer."
                )
        if status.problem:
            self._warn(status.problem)
        else:
            peer.is_accepted = True
            self.has_new_link |= not was_accepted

    def _process_handshake_events(self, peer: _DialledPeer) -> None:
        """Warn if `peer` rejects the handshake."""
        assert peer.monitor
        for event, _, _ in receive_events(peer.monitor):
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                peer.handshake_failure_count = 0
                continue
            is_ambiguous = event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
            peer.handshake_failure_count += 1 if is_ambiguous else _MAX_HANDSHAKE_FAILURES
            if peer.handshake_failure_count >= _MAX_HANDSHAKE_FAILURES:
                peer.status.problem = (
                    f"{peer.status.address} refused the handshake: it has another secret, "
                    "it is another user's, or that port is another program's."
                )
                self._warn(peer.status.problem)
