"""Integers of any size as LEB128 varints: seven bits per byte, least significant first."""

from collections.abc import Iterable, Iterator

from ..link.wire import InvalidFrameError

_MAX_BYTE_COUNT = 9  # for the 63 bits that a `VarintReader` accepts


def encode_varints(values: Iterable[int]) -> bytes:
    """Return the non-negative `values` as consecutive varints."""
    octets = bytearray()
    for value in values:
        while value > 0x7F:
            octets.append(value & 0x7F | 0x80)
            value >>= 7
        octets.append(value)
    return bytes(octets)


def iter_varints(data: Iterable[int]) -> Iterator[int]:
    """Yield the varints in the bytes of `data`. Raises `InvalidFrameError` if the last one is truncated."""
    value = shift = 0
    for octet in data:
        value, shift = value | (octet & 0x7F) << shift, shift + 7
        if octet < 0x80:
            yield value
            value = shift = 0
    if shift:
        raise InvalidFrameError("malformed")


def to_unsigned(value: int) -> int:
    """Map a `value` of any size from 0, −1, 1, −2, … to 0, 1, 2, 3, … (zigzag encoding)."""
    return 2 * value if value >= 0 else -2 * value - 1


def to_signed(code: int) -> int:
    """Invert `to_unsigned`."""
    return (code >> 1) ^ -(code & 1)


class VarintReader:
    """Reads `packed` from its start. Reading beyond its end raises `InvalidFrameError`."""

    def __init__(self, packed: bytes) -> None:
        self._packed, self._offset = packed, 0

    @property
    def remaining_bytes(self) -> int:
        return len(self._packed) - self._offset

    def read_integer(self) -> int:
        integer = 0
        for index, byte in enumerate(self._packed[self._offset : self._offset + _MAX_BYTE_COUNT]):
            integer |= (byte & 0x7F) << 7 * index
            if byte <= 0x7F:
                self._offset += index + 1
                return integer
        raise InvalidFrameError("malformed")

    def read_bytes(self, byte_count: int) -> bytes:
        start, self._offset = self._offset, self._offset + byte_count
        if self._offset > len(self._packed):
            raise InvalidFrameError("malformed")
        return self._packed[start : self._offset]
