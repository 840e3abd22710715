"""The wire format of frames.

A frame is one or two ZeroMQ parts:

    topic (2 bytes) | checksum (4) | msgpack header        body, if there is one

A message's body is its values, raw and little-endian, and then its note in msgpack. A lossy radio splits it
into packets. The checksum is seeded with the run ID, so a frame of another run is malformed.

A radio with a bit rate has small frames, so those in the middle of a message have a shorter first part:

    topic (2 bytes) | checksum (2) | sender (11 bits) | fragment number (21 bits)
"""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, TypeGuard
from zlib import crc32

import msgpack
import msgspec
import numpy as np
from msgspec.structs import astuple

from ..core.errors import GaveUp
from ..core.requests import Message
from .failures import FailedLink

MAX_MESSAGE_BYTES = 2**28
MAX_HEAD_BYTES = 2**16
TOPIC_BYTES = 2
BROADCAST_TOPIC = bytes(TOPIC_BYTES)
SHORT_HEADER_BYTES = 8
FRAGMENT_NUMBER_MODULUS = 2**21
DTYPES = tuple(
    np.dtype(f"<{code}") for code in ("f8", "f4", "f2", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1", "b1")
)
"""The supported dtypes of a message's values. float64 has index 0, which the header omits."""

type Bytes = bytes | memoryview
type Count = Annotated[int, msgspec.Meta(ge=0)]
type MessageKey = tuple[int, int]
FIRST_KEY: MessageKey = (0, 0)
type DropReason = Literal["malformed", "oversized", "repeated", "stale"]


class InvalidFrameError(Exception):
    """The frame must be dropped, and counted under `reason`."""

    def __init__(self, reason: DropReason) -> None:
        self.reason = reason


class Header(msgspec.Struct, array_like=True, omit_defaults=True, forbid_unknown_fields=True):
    """The fields that all full frame headers have."""

    sender: Count
    # Not `Count`: msgspec crashes on a constraint in a union with a tuple.
    failures: tuple[int | FailedLink, ...]
    """The agents and links that the sender considers failed. Frames with equal sets belong to one attempt."""
    agreement: Count
    step: Count
    sequence_number: Count
    """Numbers the sender's frames; 0 until a frame can have been lost."""

    @property
    def key(self) -> MessageKey:
        return self.agreement, self.step

    @property
    def next_key(self) -> MessageKey:
        """The key below which, according to this frame, the sender has sent every message."""
        return self.key

    def has_valid_agent_ids(self, agent_count: int) -> bool:
        """Return whether every agent ID in `failures` is in `range(agent_count)`."""
        for failure in self.failures:
            if not all(
                0 <= agent_id < agent_count
                for agent_id in (failure if isinstance(failure, tuple) else [failure])
            ):
                return False
        return True


class Packet(Header, tag=0):
    """Packet `index` of the `count` packets of an `Exchange`'s message, which has `value_count` values."""

    round: Count
    value_count: Count
    index: Count = 0
    count: Count = 1
    dtype_index: Annotated[int, msgspec.Meta(ge=0, lt=len(DTYPES))] = 0
    """The index of the values' dtype in `DTYPES`."""

    @property
    def next_key(self) -> MessageKey:
        return self.agreement, self.step + (self.index + 1 == self.count)


class Datagram(Packet, tag=1):
    """One of the `count` unfragmented messages of a `Slot`."""


class Beacon(Header, tag=2):
    """The sender is alive, and has sent every message below this key."""


class Nack(Header, tag=3):
    """Requests the `missing_indices` of this key's message, or all its packets if that is empty.

    `last_sequence_number` is the latest one received from the message's sender.
    """

    last_sequence_number: Count
    missing_indices: tuple[Count, ...] = ()


class Leave(Header, tag=4):
    """The sender has left its slot series, starting with this slot."""

    @property
    def next_key(self) -> MessageKey:
        return get_next_key(self.key)


class SuspicionBeacon(Beacon, tag=5):
    """A beacon from an agent that has received nothing from `silent_peers` for a full link timeout."""

    silent_peers: tuple[Count, ...]


class Fragment(Packet, tag=6):
    """A packet on a radio with a bit rate. Only a message's first and last fragments carry this header."""

    first_fragment_number: Count = 0
    """The fragment number of the message's first fragment."""


class ShortHeader(NamedTuple):
    """The compressed header of a middle fragment."""

    sender: int
    fragment_number: int


class SeriesDatagram(Datagram, tag=7):
    """A datagram that also reports all slots since `first_step` as sent, so receivers can infer losses."""

    first_step: Count = 0


class SeriesBeacon(Beacon, tag=8):
    """A beacon that also reports the slots from `first_step` up to its key as sent."""

    first_step: Count


class _BytePacket(Header, tag=9):
    """The wire form of a `Packet` whose body is a whole message of bytes, which implies its other fields."""

    round: Count


_BYTE_DTYPE_INDEX = DTYPES.index(np.dtype(np.uint8))
_encode_header = msgspec.msgpack.Encoder().encode
_decode_header = msgspec.msgpack.Decoder(
    Packet
    | Datagram
    | Beacon
    | Nack
    | Leave
    | SuspicionBeacon
    | Fragment
    | SeriesDatagram
    | SeriesBeacon
    | _BytePacket
).decode


def get_next_key(key: MessageKey) -> MessageKey:
    """Return the key of the step after `key`, in the same agreement."""
    return key[0], key[1] + 1


def get_topic(agent_id: int) -> bytes:
    """Return the ZeroMQ topic of `agent_id`. Topics have a fixed width, since ZeroMQ matches prefixes."""
    return (agent_id + 1).to_bytes(TOPIC_BYTES, "big")


def is_middle_fragment(header: Header) -> TypeGuard[Fragment]:
    """Return whether `header` is a fragment other than its message's first and last."""
    return isinstance(header, Fragment) and 0 < header.index < header.count - 1


def encode_head(header: Header, body: Bytes, run_id: int) -> bytes:
    """Return the frame's first part without its topic: a checksum that covers `body`, then `header`."""
    if is_middle_fragment(header):
        fragment_number = (header.first_fragment_number + header.index) % FRAGMENT_NUMBER_MODULUS
        packed = (header.sender * FRAGMENT_NUMBER_MODULUS + fragment_number).to_bytes(4, "big")
        return compute_checksum(packed, body, run_id)[:2] + packed
    if type(header) is Packet and astuple(header)[-4:] == _get_implied_fields(body):
        header = _BytePacket(*astuple(header)[:-4])
    omits_dtype = isinstance(header, Packet) and not header.dtype_index and type(header) in (Packet, Datagram)
    packed = _encode_header((header.__struct_config__.tag, *astuple(header)[:-1]) if omits_dtype else header)
    return compute_checksum(packed, body, run_id) + packed


def decode_frame(parts: Sequence[Bytes], run_id: int) -> tuple[Header | ShortHeader, Bytes]:
    """Return the header and body in `parts`, or raise `InvalidFrameError` if invalid for `run_id`."""
    if not 1 <= len(parts) <= 2:
        raise InvalidFrameError("malformed")
    head, body = parts[0], parts[1] if len(parts) == 2 else b""
    if len(head) > MAX_HEAD_BYTES or len(body) > MAX_MESSAGE_BYTES:
        raise InvalidFrameError("oversized")
    if len(head) == SHORT_HEADER_BYTES:
        if head[TOPIC_BYTES:-4] != compute_checksum(head[-4:], body, run_id)[:2]:
            raise InvalidFrameError("malformed")
        return ShortHeader(*divmod(int.from_bytes(head[-4:], "big"), FRAGMENT_NUMBER_MODULUS)), body
    checksum, packed = head[TOPIC_BYTES : TOPIC_BYTES + 4], head[TOPIC_BYTES + 4 :]
    if checksum != compute_checksum(packed, body, run_id):
        raise InvalidFrameError("malformed")
    try:
        header = _decode_header(packed)
    except msgspec.DecodeError, UnicodeDecodeError:
        raise InvalidFrameError("malformed") from None
    if isinstance(header, _BytePacket):
        return Packet(*(astuple(header) + _get_implied_fields(body))), body
    return header, body


def _get_implied_fields(body: Bytes) -> tuple[int, int, int, int]:
    """Return the last four fields of the `Packet` that a `_BytePacket` with `body` represents."""
    return len(body), 0, 1, _BYTE_DTYPE_INDEX


def describe_values(message: Message) -> tuple[int, int]:
    """Return the number of values in `message`, and the index of their dtype in `DTYPES`."""
    values = np.asarray(message.values)
    if (dtype := values.dtype.newbyteorder("<")) not in DTYPES:
        raise TypeError(f"its values have dtype {values.dtype}, but only integers and floats are supported")
    return values.size, DTYPES.index(dtype)


def pack_body(message: Message) -> Bytes:
    """Return the serialized body of `message`.

    Without a note, this is a view of the values, so a protocol must not mutate an array that it has sent.
    """
    dtype = DTYPES[describe_values(message)[1]]
    values = np.ascontiguousarray(message.values, dtype).reshape(-1).view(np.uint8).data
    body = (
        values
        if message.note is None
        else b"".join((values, msgpack.packb(message.note, default=_convert_numpy)))
    )
    if len(body) > MAX_MESSAGE_BYTES:
        raise GaveUp(f"A message of {len(body):,} bytes exceeds the limit of {MAX_MESSAGE_BYTES:,}.")
    return body


def unpack_body(body: Bytes, packet: Packet) -> Message:
    """Return the read-only message that `body` encodes under `packet`, or raise `InvalidFrameError`."""
    dtype = DTYPES[packet.dtype_index]
    try:
        note = body[dtype.itemsize * packet.value_count :]
        values = np.frombuffer(body, dtype, packet.value_count)
        values.flags.writeable = False  # in memory, this aliases the sender's array
        return Message(values, msgpack.unpackb(note, strict_map_key=False) if note else None)
    except ValueError, OverflowError, TypeError:
        raise InvalidFrameError("malformed") from None


def _convert_numpy(value: object) -> object:
    """Return the NumPy `value` as built-in types for msgpack. Raise `TypeError` for any other type."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"its note contains a {type(value).__name__}, which msgpack cannot serialize")


def compute_checksum(header: Bytes, body: Bytes, run_id: int) -> bytes:
    """Return the 4-byte CRC-32 of `header` and `body`, seeded with `run_id`."""
    # A CRC of megabytes would cost more than sending them, so a long body's words are added up first.
    if len(body) > 4096:
        word_count = len(body) // 8
        total = np.frombuffer(body, "<u8", word_count).sum()
        body = b"%d %d %b" % (word_count, total, bytes(body[8 * word_count :]))
    return crc32(body, crc32(header, run_id)).to_bytes(4, "big")
