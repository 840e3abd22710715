"""A batch agent's links to its neighbours: one publisher socket and one subscriber socket."""

from collections.abc import Mapping

import zmq

from ...protocols.link.frame import Frame
from ...protocols.link.settings import EndpointSettings
from ...protocols.link.wire import MAX_MESSAGE_BYTES, get_topic
from ..messaging.pubsub import PubSub
from ..messaging.sockets import SocketFactory, receive_events
from .system import read_tcp_received_bytes


class Transport(PubSub):
    """Connects to fixed neighbours, and tracks each connection's state and received bytes."""

    def __init__(self, sockets: SocketFactory, host: str, port: int) -> None:
        # ZeroMQ disconnects above this size. Between the two limits, a frame is only dropped and counted.
        super().__init__(sockets, host, port, {zmq.MAXMSGSIZE: 2 * MAX_MESSAGE_BYTES})
        self._agent_id = 0
        self.lost_agents: set[int] = set()
        """Agents that the coordinator has reported as failed."""
        self._peers_by_address: dict[str, int] = {}
        """The in-neighbours that have not exited, by address."""
        self._descriptors: dict[int, int] = {}
        self._disconnected_senders: set[int] = set()
        """The in-neighbours that currently have no connection."""
        self._subscribers_by_topic: dict[bytes, int] = {}
        """The out-neighbours, by the subscription message that identifies each."""
        self._pending_subscribers: set[int] = set()
        self._handshake_bytes: int | None = None
        """The bytes received while connecting; None once a connection has broken and its count is lost."""

    def connect_peers(self, settings: EndpointSettings, addresses: Mapping[int, str]) -> None:
        """Start connecting to the in-neighbours in `settings` at their `addresses`."""
        # This second subscription identifies the agent, which shows each neighbour that it is connected.
        self.subscriber.subscribe(get_topic(settings.agent_id))
        self._agent_id, self._disconnected_senders = settings.agent_id, set(settings.in_neighbours)
        self._subscribers_by_topic = {b"\x01" + get_topic(peer): peer for peer in settings.out_neighbours}
        self._pending_subscribers = set(settings.out_neighbours)
        self._peers_by_address = {address: peer for peer, address in addresses.items()}
        for address in self._peers_by_address:
            self.subscriber.connect(address)

    def poll_pending_links(self) -> set[tuple[int, int]]:
        """Return the (subscriber, publisher) links that are not yet up, on which a frame would be lost."""
        self._pending_subscribers.difference_update(self.poll_new_subscribers())
        self.process_monitor_events()
        incoming_links = {(self._agent_id, peer) for peer in self._disconnected_senders - self.lost_agents}
        return incoming_links | {
            (peer, self._agent_id) for peer in self._pending_subscribers - self.lost_agents
        }

    def poll_new_subscribers(self) -> list[int]:
        """Return the out-neighbours that have connected or reconnected since the last call."""
        return [
            self._subscribers_by_topic[subscription]
            for subscription in self.receive_subscriptions()
            if subscription in self._subscribers_by_topic
        ]

    def process_monitor_events(self) -> None:
        """Update each in-neighbour's connection state from the pending monitor events."""
        for event, descriptor, address in receive_events(self.monitor):
            if (peer := self._peers_by_address.get(address)) is None:
                continue
            if event == zmq.EVENT_CONNECTED:
                self._descriptors[peer] = descriptor
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._disconnected_senders.discard(peer)
            elif event == zmq.EVENT_DISCONNECTED:
                self._disconnected_senders.add(peer)
                self._descriptors.pop(peer, None)
                self._handshake_bytes = None

    def get_exited_peers(self) -> set[int]:
        """Return the in-neighbours that are both reported failed and disconnected.

        A disconnection alone may be a reset.
        """
        return self.lost_agents & self._disconnected_senders

    def disconnect_peer(self, peer: int) -> None:
        """Stop reconnecting to `peer`, since another process may reuse its port. Unread frames are lost."""
        self._disconnected_senders.discard(peer)
        self._handshake_bytes = None
        for address in [address for address, peer_id in self._peers_by_address.items() if peer_id == peer]:
            self.subscriber.disconnect(address)
            del self._peers_by_address[address]

    def send_frame(self, frame: Frame) -> None:
        """Publish `frame` once if it is a broadcast, or else once per recipient."""
        for receiver in frame.recipients[:1] if frame.is_broadcast else frame.recipients:
            *leading_parts, last_part = frame.to_parts(receiver)
            for part in leading_parts:
                self.publisher.send(part, zmq.SNDMORE)
            self.publisher.send(last_part, copy=False)

    def reset_counters(self) -> None:
        """Use the bytes received so far as the baseline for `read_kernel_bytes`."""
        self._handshake_bytes = self._read_total_bytes()

    def read_kernel_bytes(self) -> int | None:
        """Return the bytes that the kernel received on all links since `reset_counters`, or None."""
        received_bytes = self._read_total_bytes()
        return (
            None
            if received_bytes is None or self._handshake_bytes is None
            else received_bytes - self._handshake_bytes
        )

    def read_link_bytes(self) -> dict[int, int]:
        """Return the kernel's received-byte count per in-neighbour's current connection, where available."""
        byte_counts = {
            peer: read_tcp_received_bytes(descriptor) for peer, descriptor in self._descriptors.items()
        }
        return {peer: byte_count for peer, byte_count in byte_counts.items() if byte_count is not None}

    def _read_total_bytes(self) -> int | None:
        """Return the sum of `read_link_bytes`, or None unless every link has a count."""
        byte_counts = self.read_link_bytes()
        return sum(byte_counts.values()) if len(byte_counts) == len(self._peers_by_address) else None
