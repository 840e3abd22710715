"""Fragmentation and reassembly of gossip messages.

    topic (2 bytes) | checksum (4) | msgpack: sender, bytes [, the message's checksum, index, count]

A fragment is identified by its message's checksum, not by its sender or time. So each retransmission fills
the gaps of earlier ones, and a long message arrives even if no single transmission is complete.
"""

from collections.abc import Sequence
from typing import Annotated
from zlib import crc32

import msgspec
from msgspec import Meta, Struct

from ..link.wire import MAX_HEAD_BYTES, TOPIC_BYTES, Bytes, InvalidFrameError, compute_checksum
from .messages import encode_message
from .records import NonNegativeInt

FORMAT_ID = crc32(b"swarmsbl live 2")
"""Identifies the format of frames and cells."""
MAX_GOSSIP_MESSAGE_BYTES = 2**20
MAX_PENDING_BYTES = 2**23  # total for incomplete messages
_CHECKSUM_BYTES = 4
_FRAGMENT_OVERHEAD_BYTES = 200  # Python's memory overhead per fragment


class GossipFragment(Struct, array_like=True, forbid_unknown_fields=True):
    """Fragment `index` of the `count` fragments of the message with `message_checksum`."""

    sender: NonNegativeInt
    content: bytes
    message_checksum: NonNegativeInt = 0
    index: NonNegativeInt = 0
    count: Annotated[int, Meta(ge=1, le=2**16)] = 1


_decode = msgspec.msgpack.Decoder(GossipFragment).decode


def split_message(packed: bytes, sender: int, frame_bytes: float, checksum_seed: int) -> list[bytes]:
    """Return the encoded frames of the message `packed`, each at most `frame_bytes` including its topic."""
    max_fragment_bytes = int(min(frame_bytes, MAX_HEAD_BYTES)) - TOPIC_BYTES - _CHECKSUM_BYTES
    fragments = [encode_message((sender, packed))]
    if len(fragments[0]) > max_fragment_bytes:
        checksum, max_count = crc32(packed), len(packed) // 8
        largest_fragment = GossipFragment(
            sender, bytes(max(max_fragment_bytes, 0)), checksum, max_count, max_count
        )
        overhead_bytes = len(encode_message(largest_fragment)) - max_fragment_bytes
        capacity = max(8, max_fragment_bytes - overhead_bytes)
        chunks = [packed[offset : offset + capacity] for offset in range(0, len(packed), capacity)]
        fragments = [
            encode_message(GossipFragment(sender, chunk, checksum, index, len(chunks)))
            for index, chunk in enumerate(chunks)
        ]
    return [compute_checksum(fragment, b"", checksum_seed) + fragment for fragment in fragments]


def decode_fragment(frame: Sequence[Bytes], checksum_seed: int) -> GossipFragment:
    """Return the fragment in `frame`, verified with `checksum_seed`, or raise `InvalidFrameError`."""
    if sum(map(len, frame)) > MAX_HEAD_BYTES:
        raise InvalidFrameError("oversized")
    offset = TOPIC_BYTES + _CHECKSUM_BYTES
    if len(frame) != 1 or frame[0][TOPIC_BYTES:offset] != compute_checksum(
        frame[0][offset:], b"", checksum_seed
    ):
        raise InvalidFrameError("malformed")
    try:
        fragment = _decode(frame[0][offset:])
    except msgspec.DecodeError:
        raise InvalidFrameError("malformed") from None
    if fragment.index >= fragment.count:
        raise InvalidFrameError("malformed")
    return fragment


class Reassembler:
    """Buffers fragments until their message is complete. When full, it evicts the least recently updated."""

    def __init__(self) -> None:
        self._pending: dict[tuple[int, int], dict[int, bytes]] = {}
        self._pending_bytes = 0

    def add_fragment(self, fragment: GossipFragment) -> bytes | None:
        """Buffer `fragment`, and return its message if that is now complete, or else None."""
        if fragment.count == 1:
            return fragment.content
        if (fragment.count - 1) * len(fragment.content) > MAX_GOSSIP_MESSAGE_BYTES:
            raise InvalidFrameError("oversized")
        key = fragment.message_checksum, fragment.count
        fragments = self._pending[key] = self._pending.pop(key, {})
        if fragment.index not in fragments:
            fragments[fragment.index] = fragment.content
            self._pending_bytes += len(fragment.content) + _FRAGMENT_OVERHEAD_BYTES
        if len(fragments) == fragment.count:
            message = b"".join(content for _, content in sorted(self._pop_fragments(key).items()))
            if crc32(message) != fragment.message_checksum:
                raise InvalidFrameError("malformed")
            return message
        while self._pending_bytes > MAX_PENDING_BYTES:
            self._pop_fragments(next(iter(self._pending)))
        return None

    def _pop_fragments(self, key: tuple[int, int]) -> dict[int, bytes]:
        """Remove and return the buffered fragments of the message `key`, by index."""
        fragments = self._pending.pop(key)
        self._pending_bytes -= sum(len(content) + _FRAGMENT_OVERHEAD_BYTES for content in fragments.values())
        return fragments
