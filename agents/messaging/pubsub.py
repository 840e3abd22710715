"""The publish-subscribe sockets between an agent and its neighbours."""

from collections.abc import Iterator, Mapping
from itertools import islice

import zmq

from ...protocols.link.wire import BROADCAST_TOPIC, Bytes
from .sockets import HANDSHAKE_FAILED_EVENTS, SocketFactory, receive_pending

type SocketOptions = Mapping[zmq.SocketOption, int]

# A subscriber never sends, so only keepalive probes can reveal a reset that reached the other end alone.
KEEPALIVE_OPTIONS: SocketOptions = {
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 10,
    zmq.TCP_KEEPALIVE_INTVL: 10,
}


class PubSub:
    """A `publisher` bound to `port`, a `subscriber`, and a `monitor` of the subscriber's connections."""

    def __init__(
        self,
        sockets: SocketFactory,
        host: str,
        port: int,
        subscriber_options: SocketOptions,
    ) -> None:
        self.publisher = sockets.create_server(zmq.XPUB, is_metered=True)
        self.subscriber = sockets.create_client(zmq.SUB, is_metered=True)
        self.publisher.xpub_verbose = True
        for option, value in {**KEEPALIVE_OPTIONS, **subscriber_options}.items():
            self.subscriber.set(option, value)
        self.port = sockets.bind_socket(self.publisher, host, port)
        events = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self.monitor = sockets.create_monitor(self.subscriber, events | HANDSHAKE_FAILED_EVENTS)
        self.subscriber.subscribe(BROADCAST_TOPIC)

    def receive_frames(self, max_count: int) -> Iterator[list[Bytes]]:
        """Yield up to `max_count` pending frames, so that a flood cannot starve the event loop."""
        return (
            [part.buffer for part in parts] for parts in islice(receive_pending(self.subscriber), max_count)
        )

    def receive_subscriptions(self) -> Iterator[bytes]:
        """Yield each pending subscription (1, then its topic) or cancellation (0, then its topic)."""
        return (parts[0].bytes for parts in receive_pending(self.publisher))
