"""Buffers packets until their message is complete and the mission has reached its step."""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from ..core.requests import Message
from .wire import (
    FIRST_KEY,
    MAX_MESSAGE_BYTES,
    Beacon,
    Bytes,
    Datagram,
    Fragment,
    Header,
    InvalidFrameError,
    Leave,
    MessageKey,
    Packet,
    SeriesBeacon,
    SeriesDatagram,
    unpack_body,
)

MAX_BUFFERED_MESSAGES = 4096
"""Per sender. On a directed ring, a sender can be as many steps ahead as the ring has agents."""


@dataclass(slots=True)
class PartialMessage:
    """The packets received so far for one step of one sender."""

    first_header: Packet
    fragments: dict[int, Bytes] = field(default_factory=dict)
    messages: dict[int, Message | None] = field(default_factory=dict)
    """An exchange's single message, once complete; or each datagram of a slot, with None if it was lost."""
    byte_count: int = 0
    is_complete: bool = False


class ReassemblyBuffer:
    """The incoming messages of one attempt, that is, of one set of failures."""

    def __init__(self) -> None:
        self._entries: defaultdict[int, dict[MessageKey, PartialMessage]] = defaultdict(dict)
        self._last_consumed_keys: dict[int, MessageKey] = {}
        self.peer_keys: defaultdict[int, MessageKey] = defaultdict(lambda: FIRST_KEY)
        """The latest key of each sender's packets and NACKs. The sender needs no message with an earlier key.
        """
        self.next_keys: defaultdict[int, MessageKey] = defaultdict(lambda: FIRST_KEY)
        """Each sender has sent all its messages below this key."""
        self._leave_keys: defaultdict[int, deque[MessageKey]] = defaultdict(lambda: deque(maxlen=2))
        """The keys at which each sender left its last two slot series. No sender can be further ahead."""
        self._sent_slot_ranges: dict[int, tuple[MessageKey, MessageKey]] = {}
        """The half-open key range of the slots that each sender has sent in its latest series."""

    def record_header(self, header: Header) -> None:
        """Update the sender's recorded progress from `header`."""
        sender, key, next_key = header.sender, header.key, header.next_key
        if next_key > self.next_keys[sender]:
            self.next_keys[sender] = next_key
        if key > self.peer_keys[sender] and not isinstance(header, Beacon):
            self.peer_keys[sender] = key
        if isinstance(header, Leave) and key not in self._leave_keys[sender]:
            self._leave_keys[sender].append(key)
        if isinstance(header, (SeriesDatagram, SeriesBeacon)):
            key_range = (header.agreement, header.first_step), next_key
            self._sent_slot_ranges[sender] = max(key_range, self._sent_slot_ranges.get(sender, key_range))

    def add_packet(self, packet: Packet, body: Bytes | None, current_key: MessageKey) -> None:
        """Store `packet` with its `body`, which is None for a datagram that the radio lost.

        Raise `InvalidFrameError` if it is a duplicate, older than `current_key`, oversized or malformed.
        """
        entries, key = self._entries[packet.sender], packet.key
        if key == self._last_consumed_keys.get(packet.sender):
            raise InvalidFrameError("repeated")
        if key < current_key:
            raise InvalidFrameError("stale")
        entry = entries.get(key) or PartialMessage(packet)
        byte_count = entry.byte_count + len(body or b"")
        if max(byte_count, packet.value_count, 16 * packet.count) > MAX_MESSAGE_BYTES:
            raise InvalidFrameError("oversized")
        first_header = entry.first_header
        if not packet.index < packet.count == first_header.count or type(packet) is not type(first_header):
            raise InvalidFrameError("malformed")
        if entry.is_complete or packet.index in entry.fragments or packet.index in entry.messages:
            raise InvalidFrameError("repeated")
        if len(entries) >= MAX_BUFFERED_MESSAGES and key != current_key:
            raise InvalidFrameError("oversized")

        if body is None or isinstance(packet, Datagram):
            entry.messages[packet.index] = None if body is None else unpack_body(body, packet)
            entry.is_complete = len(entry.messages) == packet.count
        elif len(entry.fragments) + 1 < packet.count:
            entry.fragments[packet.index] = body
        else:
            if entry.fragments:
                body = b"".join(entry.fragments.get(index, body) for index in range(packet.count))
            entry.messages[0] = unpack_body(body, packet)
            entry.fragments, entry.is_complete = {}, True
        entry.byte_count, entries[key] = byte_count, entry

    def is_ready(self, sender: int, key: MessageKey, series_start: MessageKey | None) -> bool:
        """Return whether the message `key` from `sender` is complete.

        A slot is also ready if the sender has left the series that began at `series_start`.
        """
        entry = self._entries[sender].get(key)
        if entry or series_start is None:
            return entry is not None and entry.is_complete
        return self.has_left(sender, key, series_start)

    def is_slot_over(self, sender: int, key: MessageKey) -> bool:
        """Return whether later frames show that `sender` has finished sending slot `key`.

        The slot's missing packets are then lost.
        """
        if key in self._entries[sender]:
            return self.next_keys[sender] > key
        first_key, next_key = self._sent_slot_ranges.get(sender, (FIRST_KEY, FIRST_KEY))
        return first_key <= key < next_key or any(
            leave_key[0] == key[0] and leave_key > key for leave_key in self._leave_keys[sender]
        )

    def has_left(self, sender: int, key: MessageKey, series_start: MessageKey) -> bool:
        """Return whether `sender` left its slot series at a key from `series_start` to `key`, inclusive."""
        return any(series_start <= leave_key <= key for leave_key in self._leave_keys[sender])

    def get_fragment_header(self, sender: int, key: MessageKey) -> Fragment | None:
        """Return a full header of the message `key` from `sender`, or None if no `Fragment` has arrived."""
        entry = self._entries[sender].get(key)
        return entry.first_header if entry and isinstance(entry.first_header, Fragment) else None

    def peek_message(self, sender: int, key: MessageKey) -> Message:
        """Return the complete exchange message `key` from `sender`, without removing it."""
        message = self._entries[sender][key].messages[0]
        assert message is not None
        return message

    def discard_message(self, sender: int, key: MessageKey) -> None:
        """Delete the message `key` from `sender`, so that it can be received again."""
        del self._entries[sender][key]

    def get_missing_indices(self, sender: int, key: MessageKey) -> list[int]:
        """Return the missing packet indices of the message `key` from `sender`; empty if none has arrived."""
        entry = self._entries[sender].get(key)
        if entry is None:
            return []
        return sorted(set(range(entry.first_header.count)).difference(entry.fragments, entry.messages))

    def pop_entry(self, sender: int, key: MessageKey) -> PartialMessage | None:
        """Remove and return the entry `key` from `sender`, or None. Older entries are discarded."""
        entries = self._entries[sender]
        entry = entries.pop(key, None)
        self._last_consumed_keys[sender] = key
        # Entries are in arrival order, so the unconsumed older ones come first.
        while entries and (oldest_key := next(iter(entries))) < key:
            del entries[oldest_key]
        return entry
