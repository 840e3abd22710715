"""One end of the reliable channel between a remote agent and the coordinator, over a slow or unreliable link.

A message is sent as numbered fragments with cumulative acknowledgements. So both ends receive traffic during
a long message, and unacknowledged fragments are retransmitted after a connection reset.
"""

import struct
from collections import deque

from ...protocols.link.wire import Bytes

RECONNECT_TIMEOUT_S = 3.0
"""How long either end waits for a reconnection. ZeroMQ retries ten times a second."""

_MIN_FRAGMENT_BYTES = 1024
"""Takes three seconds, the coordinator's minimum timeout, at 2,700 bit/s."""
_MAX_FRAGMENT_COUNT = 4096
"""Per message. A large message uses larger fragments, since each costs CPU time."""
_HEADER = struct.Struct("<BII")
"""The fragment's kind, its sequence number, and the count of fragments received."""
_MORE, _LAST, _ACK, _RESUME = range(4)


def is_resume_header(header: Bytes) -> bool:
    """Return whether `header` requests the resumption of a session after a connection."""
    return len(header) == _HEADER.size and header[0] == _RESUME


class ControlChannel:
    """Fragments, acknowledges and retransmits control messages. It performs no I/O."""

    def __init__(self) -> None:
        self.outgoing: deque[list[Bytes]] = deque()
        """Two-part ZeroMQ messages that the owner must send."""
        self._unacknowledged: deque[tuple[int, int, Bytes]] = deque()
        self._sent_count = self._received_count = 0
        self._partial_message = bytearray()

    def send_message(self, message: bytes) -> None:
        """Split `message` into fragments and append them to `outgoing`."""
        fragment_size = max(_MIN_FRAGMENT_BYTES, len(message) // _MAX_FRAGMENT_COUNT)
        for offset in range(0, len(message), fragment_size):
            kind = _LAST if offset + fragment_size >= len(message) else _MORE
            fragment = kind, self._sent_count, memoryview(message)[offset : offset + fragment_size]
            self._sent_count += 1
            self._unacknowledged.append(fragment)
            self._queue_fragment(*fragment)

    def resume_session(self) -> None:
        """Retransmit the unacknowledged fragments on a new connection, and request the same from the peer."""
        self._queue_fragment(_RESUME)
        self._retransmit_unacknowledged()

    def receive_fragment(self, header: Bytes, fragment: Bytes) -> bytearray | None:
        """Process `header` and `fragment`, and return the message that they complete, or None.

        Raise `ValueError` if `header` has the wrong size.
        """
        if len(header) != _HEADER.size:
            raise ValueError("a two-part message must begin with a fragment header")
        kind, sequence_number, acknowledged_count = _HEADER.unpack(header)
        while self._unacknowledged and self._unacknowledged[0][1] < acknowledged_count:
            self._unacknowledged.popleft()
        if kind == _RESUME:
            self._retransmit_unacknowledged()
        if kind > _LAST or sequence_number != self._received_count:
            return None
        self._received_count += 1
        self._partial_message += fragment
        self._queue_fragment(_ACK)
        if kind == _MORE:
            return None
        message, self._partial_message = self._partial_message, bytearray()
        return message

    def _retransmit_unacknowledged(self) -> None:
        for fragment in self._unacknowledged:
            self._queue_fragment(*fragment)

    def _queue_fragment(self, kind: int, sequence_number: int = 0, fragment: Bytes = b"") -> None:
        self.outgoing.append([_HEADER.pack(kind, sequence_number, self._received_count), fragment])
