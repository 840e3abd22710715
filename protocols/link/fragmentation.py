"""Fragmentation of messages into packets, with header compression.

On a radio with a bit rate, only the first and last fragments identify their message. The middle ones carry
only a per-sender fragment number, and are buffered at the receiver if the first was lost.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import asdict, replace

from ..core.errors import GaveUp
from .failures import FailedLink
from .frame import CURVE_OVERHEAD_BYTES
from .settings import EndpointSettings
from .wire import (
    FRAGMENT_NUMBER_MODULUS,
    SHORT_HEADER_BYTES,
    TOPIC_BYTES,
    Bytes,
    Fragment,
    Header,
    Packet,
    ShortHeader,
    encode_head,
)

_WIDEST_FIELD_VALUE = 2**31
"""A placeholder whose encoding is as long as that of any header field in a run."""
_TYPICAL_HEADER_BYTES = 32
_CONTROL_FRAMES_PER_MESSAGE = 1.5
"""The beacons and NACKs that follow a message on a lossy radio, in units of a typical header."""
_EQUIVALENT_COLLISION_LOSS = {"csma": 0.04, "aloha": 0.12}
"""The loss rate that causes as many retransmissions as collisions do. This and the constant above were
measured with the tree protocol.
"""
_MIN_BODY_BYTES = 16
"""The minimum body size per frame, even if headers and encryption leave less capacity."""
_MAX_CACHED_HEADERS = 4
"""Per sender. A fragment of an older message is still accepted if that message is awaited."""
_MAX_PENDING_FRAGMENTS = 2**14


class Fragmenter:
    """Splits outgoing messages into packets that fit the radio's frame size."""

    def __init__(self, settings: EndpointSettings, failures: tuple[int | FailedLink, ...]) -> None:
        self._settings = settings
        self._frame_capacity = settings.radio.packet_bytes - 2 * CURVE_OVERHEAD_BYTES * settings.encrypted
        largest_header = Packet(
            settings.agent_count,
            failures,
            2**15,
            _WIDEST_FIELD_VALUE,
            _WIDEST_FIELD_VALUE,
            _WIDEST_FIELD_VALUE,
            _WIDEST_FIELD_VALUE,
            2**15,
            2**15,
        )
        self.body_capacity = self._compute_body_capacity(largest_header)
        """The number of body bytes that fit in a packet with the largest header."""
        self._middle_capacity = max(_MIN_BODY_BYTES, self._frame_capacity - SHORT_HEADER_BYTES)

    def split_message(
        self, header: Packet, body: Bytes, allocate_numbers: Callable[[int], int]
    ) -> list[tuple[Header, Bytes]]:
        """Return `body` as a list of (header, body) packets derived from `header`.

        `allocate_numbers(count)` reserves `count` consecutive fragment numbers and returns the first.
        """
        end_offsets = self._compute_end_offsets(header, len(body))
        if len(end_offsets) == 1:
            return [(header, body)]
        first_header = replace(header, count=len(end_offsets))
        if self._settings.radio.has_bit_rate:
            first_header = Fragment(
                **asdict(first_header), first_fragment_number=allocate_numbers(len(end_offsets))
            )
        spans = enumerate(zip([0, *end_offsets], end_offsets, strict=False))
        return [
            (replace(first_header, index=index), body[start_offset:end_offset])
            for index, (start_offset, end_offset) in spans
        ]

    def truncate_nack_indices(self, missing_indices: Sequence[int]) -> tuple[int, ...]:
        """Return the longest prefix of the ascending `missing_indices` that fits in one NACK."""
        # msgpack encodes an integer below 128 in one byte.
        is_single_byte = self._settings.radio.has_bit_rate and missing_indices and missing_indices[-1] < 128
        return tuple(missing_indices[: self.body_capacity // (1 if is_single_byte else 3)])

    def estimate_air_bytes(self, body_bytes: float) -> float:
        """Return the expected bytes transmitted for a body of `body_bytes`, including retransmissions.

        The estimate is equal at every agent.
        """
        settings = self._settings
        encryption_bytes = 2 * CURVE_OVERHEAD_BYTES * settings.encrypted
        air_bytes = body_bytes + _TYPICAL_HEADER_BYTES + encryption_bytes
        if settings.radio.has_bit_rate and body_bytes > self.body_capacity:
            air_bytes += (
                _TYPICAL_HEADER_BYTES
                + encryption_bytes
                + (body_bytes - self.body_capacity)
                / self._middle_capacity
                * (SHORT_HEADER_BYTES + encryption_bytes)
            )
        elif settings.is_lossy:
            air_bytes += body_bytes / self.body_capacity * (_TYPICAL_HEADER_BYTES + encryption_bytes)
        if not settings.is_lossy:
            return air_bytes
        collision_loss = _EQUIVALENT_COLLISION_LOSS.get(settings.radio.access, 0)
        loss = 1 - settings.min_arrival_probability * (1 - collision_loss)
        # A packet is retransmitted until all its receivers have it. This assumes two receivers.
        transmission_count = 2 / (1 - loss) - 1 / (1 - loss**2)
        control_bytes = _CONTROL_FRAMES_PER_MESSAGE * (_TYPICAL_HEADER_BYTES + encryption_bytes) / (1 - loss)
        return air_bytes * transmission_count + control_bytes

    def _compute_end_offsets(self, header: Packet, body_size: int) -> list[int]:
        """Return the end offset of each packet within a body of `body_size` bytes."""
        if not self._settings.radio.has_bit_rate:
            capacity = self.body_capacity - bool(header.dtype_index)  # a dtype index takes one header byte
            return (
                [*range(capacity, body_size, capacity), body_size] if self._settings.is_lossy else [body_size]
            )
        if body_size <= self._compute_body_capacity(replace(header, sequence_number=_WIDEST_FIELD_VALUE)):
            return [body_size]
        max_count = body_size // _MIN_BODY_BYTES + 2
        largest_header = replace(
            header, sequence_number=_WIDEST_FIELD_VALUE, index=max_count, count=max_count
        )
        outer_capacity = self._compute_body_capacity(
            Fragment(**asdict(largest_header), first_fragment_number=_WIDEST_FIELD_VALUE)
        )
        middle_count = -(-max(body_size - 2 * outer_capacity, 0) // self._middle_capacity)
        if middle_count > FRAGMENT_NUMBER_MODULUS // 2:
            raise GaveUp(
                f"A message of {body_size:,} bytes needs more than {FRAGMENT_NUMBER_MODULUS // 2:,} frames."
            )
        return [
            *(
                min(outer_capacity + self._middle_capacity * middle_index, body_size)
                for middle_index in range(middle_count + 1)
            ),
            body_size,
        ]

    def _compute_body_capacity(self, header: Packet) -> int:
        """Return the number of body bytes that fit in a frame with `header`."""
        return max(_MIN_BODY_BYTES, self._frame_capacity - TOPIC_BYTES - len(encode_head(header, b"", 0)))


class HeaderDecompressor:
    """Restores the full headers of incoming middle fragments."""

    def __init__(self) -> None:
        self._cached_headers: defaultdict[int, deque[Fragment]] = defaultdict(
            lambda: deque(maxlen=_MAX_CACHED_HEADERS)
        )
        self._pending_fragments: defaultdict[int, deque[tuple[ShortHeader, Bytes]]] = defaultdict(
            lambda: deque(maxlen=_MAX_PENDING_FRAGMENTS)
        )

    def has_pending_fragments(self, sender: int) -> bool:
        """Return whether fragments from `sender` are waiting for a full header."""
        return bool(self._pending_fragments[sender])

    def restore_header(
        self, short_header: ShortHeader, body: Bytes, awaited_header: Fragment | None
    ) -> Fragment | None:
        """Return the full header for `short_header`, derived from a cached header or `awaited_header`.

        If none matches, buffer the fragment with its `body` and return None.
        """
        for full_header in (*self._cached_headers[short_header.sender], awaited_header):
            if full_header and (fragment := _expand_header(full_header, short_header)):
                return fragment
        self._pending_fragments[short_header.sender].append((short_header, body))
        return None

    def add_full_header(self, full_header: Fragment) -> Iterator[tuple[Fragment, Bytes]]:
        """Cache `full_header`, and yield the buffered fragments of its message.

        The sender's other buffered fragments are discarded, since fragment numbers wrap around.
        """
        cached_headers = self._cached_headers[full_header.sender]
        message_id = full_header.first_fragment_number, full_header.key
        if (
            not cached_headers
            or (cached_headers[0].first_fragment_number, cached_headers[0].key) != message_id
        ):
            cached_headers.appendleft(full_header)
        for short_header, body in self._pending_fragments.pop(full_header.sender, ()):
            if fragment := _expand_header(full_header, short_header):
                yield fragment, body


def _expand_header(full_header: Fragment, short_header: ShortHeader) -> Fragment | None:
    """Return `full_header` with the index of `short_header`, or None unless that is a middle fragment."""
    index = (short_header.fragment_number - full_header.first_fragment_number) % FRAGMENT_NUMBER_MODULUS
    return replace(full_header, index=index) if 0 < index < full_header.count - 1 else None
