"""A live node's dynamic links: a publisher socket that admits subscribers, and a `Dialler`.

A subscription carries its node's greeting. The publisher gives that connection its own topic (`XPUB_MANUAL`),
and replies with a greeting, in two parts where a gossip frame has one. It sends frames on the topic only
while both nodes have the same identity, so no frame goes to another swarm. It also connects back.
"""

import math
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import msgspec
import zmq
from msgspec.structs import replace

from ...protocols.link.frame import Frame
from ...protocols.link.wire import TOPIC_BYTES, Bytes
from ..messaging.sockets import SocketFactory, receive_pending
from .dialler import MAX_LINK_COUNT, SOCKET_OPTIONS, Dialler
from .greeting import Greeting, LinkReply, LinkRequest
from .identity import IdentityStore
from .status import PeerStatus


@dataclass
class _Subscriber:
    """The sending half of a link."""

    request: LinkRequest
    topic: bytes
    subscription_count: int = 0
    """Exceeds one while a replaced subscription or a broken connection has yet to end."""
    is_admitted: bool = False


class NodeTransport:
    """Connects to peers, and transfers frames with those of the same swarm. It is not thread-safe."""

    def __init__(
        self,
        sockets: SocketFactory,
        listen: tuple[str, int],
        advertise: tuple[str, int],
        compatibility_key: str,
        identity_store: IdentityStore,
        warn: Callable[[str], None],
    ) -> None:
        """Bind to `listen`, and announce the address `advertise`, where port 0 means the listening port."""
        self._identity_store, self._warn = identity_store, warn
        self._publisher = sockets.create_server(zmq.XPUB)
        for option, value in {**SOCKET_OPTIONS, zmq.XPUB_MANUAL: 1}.items():
            self._publisher.set(option, value)
        port = sockets.bind_socket(self._publisher, *listen)
        self.greeting = Greeting(
            identity_store.known_robots[identity_store.robot_id],
            identity_store.robot_id,
            secrets.randbits(64),
            f"{advertise[0]}:{advertise[1] or port}",
            compatibility_key,
            identity_store.identity,
        )
        self._poller = zmq.Poller()
        self._poller.register(self._publisher, zmq.POLLIN)
        self._dialler = Dialler(
            sockets, self._poller, identity_store, self.greeting, self._match_greeting, warn
        )
        self.connect_peer = self._dialler.connect_peer
        self._subscribers: dict[int, _Subscriber] = {}
        """By socket ID."""
        self._link_ids: dict[str, int] = {}
        """By the subscriber's address."""
        self._topic_index = 0

    @property
    def recipients(self) -> tuple[int, ...]:
        """The link ID, which keys the traffic counters, of each subscriber that receives frames."""
        return tuple(
            self._link_ids.setdefault(subscriber.request.greeting.address, len(self._link_ids))
            for subscriber in self._subscribers.values()
            if subscriber.is_admitted
        )

    def wait_for_events(self, timeout_s: float) -> None:
        """Block until any socket is readable, or for `timeout_s`."""
        self._poller.poll(math.ceil(1000 * max(timeout_s, 0)))

    def receive_frames(self, max_count: int) -> Iterator[list[Bytes]]:
        """Process pending greetings and events, and yield up to `max_count` frames per accepted peer."""
        if self.greeting.identity != self._identity_store.identity:
            self._announce_identity()
        yield from self._dialler.receive_frames(max_count)
        for parts in islice(receive_pending(self._publisher), MAX_LINK_COUNT):
            self._handle_subscription(parts[0].bytes)

    def pop_new_link_flag(self) -> bool:
        """Return whether a link has come up since the last call."""
        has_new_link, self._dialler.has_new_link = self._dialler.has_new_link, False
        return has_new_link

    def send_frame(self, frame: Frame) -> None:
        """Send `frame`, which has no body, to each admitted subscriber."""
        for subscriber in self._subscribers.values():
            if subscriber.is_admitted:
                self._publisher.send(subscriber.topic + frame.head)

    def list_peers(self) -> list[PeerStatus]:
        """Return the status of each peer, ordered by name. One with several addresses is listed once."""
        callers = [(item.request.greeting, item.is_admitted) for item in self._subscribers.values()]
        admitted_start_ids = {greeting.start_id for greeting, is_admitted in callers if is_admitted}
        statuses = self._dialler.list_peers(admitted_start_ids)
        statuses += [
            PeerStatus(greeting.name, greeting.address, problem=problem)
            for greeting, _ in callers
            if (problem := self.greeting.explain_mismatch(greeting))
        ]
        statuses.sort(key=lambda status: (status.connected, status.last_contact or 0))
        latest_statuses = {status.name or status.address: status for status in statuses}
        return [latest_statuses[key] for key in sorted(latest_statuses)]

    def _handle_subscription(self, message: bytes) -> None:
        """Process a subscription (1, then a `LinkRequest`) or its cancellation (0, then the same)."""
        try:
            request = msgspec.msgpack.decode(message[1:], type=LinkRequest)
        except msgspec.DecodeError, UnicodeDecodeError:
            if message.startswith(b"\x01@"):
                self._warn("A node of swarmsbl 0.2 has called. It must be upgraded to join this swarm.")
            return
        subscriber = self._subscribers.get(request.socket_id)
        if message[0] == 0:
            if subscriber:
                subscriber.subscription_count -= 1
                if not subscriber.subscription_count:
                    del self._subscribers[request.socket_id]
            return
        if not subscriber:
            if len(self._subscribers) >= MAX_LINK_COUNT:
                return
            subscriber = self._subscribers[request.socket_id] = _Subscriber(request, self._allocate_topic())
        subscriber.request = request
        subscriber.subscription_count += 1
        self._publisher.subscribe(subscriber.topic)  # applies to the connection that `message` came from
        caller = request.greeting
        if request.expects_robot(self.greeting.robot_id) and (problem := self._match_greeting(caller, {})):
            self._warn(problem)
        self._send_reply(subscriber)
        if subscriber.is_admitted:
            self._dialler.has_new_link = True
            self._dialler.connect_back(caller)

    def _send_reply(self, subscriber: _Subscriber) -> None:
        """Decide whether `subscriber` receives frames, and send it this node's greeting."""
        caller = subscriber.request.greeting
        subscriber.is_admitted = (
            subscriber.request.expects_robot(self.greeting.robot_id)
            and caller.start_id != self.greeting.start_id
            and not self.greeting.explain_mismatch(caller)
            # A caller with an unknown field could still adopt another swarm's, so it must adopt first.
            and caller.identity.complete_from(self.greeting.identity) == caller.identity
        )
        reply = LinkReply(self.greeting, self._identity_store.known_robots if subscriber.is_admitted else {})
        self._publisher.send_multipart([subscriber.topic, msgspec.msgpack.encode(reply)])

    def _match_greeting(self, greeting: Greeting, known_robots: dict[int, str]) -> str:
        """Return why `greeting` does not match. If it does, adopt its identity and `known_robots`."""
        if problem := self.greeting.explain_mismatch(greeting):
            return problem
        store = self._identity_store
        if store.merge_identity(greeting.identity, {greeting.robot_id: greeting.name} | known_robots):
            self._announce_identity()
        return ""

    def _announce_identity(self) -> None:
        """Greet every peer again, with the stored identity and known robots."""
        self.greeting = replace(self.greeting, identity=self._identity_store.identity)
        self._dialler.replace_greeting(self.greeting)
        for subscriber in self._subscribers.values():
            self._send_reply(subscriber)

    def _allocate_topic(self) -> bytes:
        """Return a topic that no subscriber has."""
        used_topics = {subscriber.topic for subscriber in self._subscribers.values()}
        while True:
            self._topic_index = (self._topic_index + 1) % 256**TOPIC_BYTES
            topic: bytes = self._topic_index.to_bytes(TOPIC_BYTES)
            if topic not in used_topics:
                return topic
