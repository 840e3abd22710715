"""Exact sums of bounded integers. The bounds are public, so secure aggregation can mask these sums."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from ..core.context import Place, Protocol
from ..core.requests import Message, Talk
from ..link.wire import InvalidFrameError
from .bit_fields import (
    BitReader,
    Bits,
    encode_golomb,
    encode_integer,
    from_zigzag,
    get_bit_lengths,
    pack_fields,
    to_zigzag,
    unpack_fields,
)
from .integer_codec import Integers
from .payloads import Reduction, allgather_by_maximum
from .varints import encode_varints, iter_varints, to_signed, to_unsigned

_FIXED, _UNSIGNED, _SIGNED, _DELTA = range(4)  # the codes of a column


class MaskableSum[T](Reduction[T]):
    """A sum that maps to the addition of integers modulo 2^`bit_count`.

    `encode` and `decode` compress the unmasked messages: the total, and partial sums without masks.
    """

    bit_count: int
    """The same at every member, whatever its value."""

    @abstractmethod
    def to_integer(self, value: T) -> int:
        """Return `value` as one integer, which may be negative."""

    @abstractmethod
    def from_integer(self, total: int, like: T) -> T:
        """Return the sum of the members' values, given `total`, their integers' sum modulo 2^`bit_count`."""

    def emulate_allreduce(self, value: T, protocol: Protocol, context: Place) -> Talk[T]:
        """All-gather the values and add them locally, because `protocol.sum` may be inexact."""
        blocks = yield from allgather_by_maximum(self.encode(value).values.tobytes(), protocol, context)
        total, *addends = (
            self.decode(Message(np.frombuffer(block, np.uint8)), value) for block in blocks.values()
        )
        for addend in addends:
            total = self.combine(total, addend)
        return total


class BigIntegerSum(MaskableSum[list[int]]):
    """The sum of a few signed integers of any size. Total i has a magnitude below 2^`widths[i]`."""

    def __init__(self, widths: Sequence[int]) -> None:
        self._widths = [width + 1 for width in widths]
        *self._offsets, self.bit_count = accumulate(self._widths, initial=0)

    def combine(self, left: list[int], right: list[int]) -> list[int]:
        return [a + b for a, b in zip(left, right, strict=True)]

    def to_integer(self, value: list[int]) -> int:
        return sum(entry << offset for entry, offset in zip(value, self._offsets, strict=True))

    def from_integer(self, total: int, like: list[int]) -> list[int]:
        entries = []
        for width in self._widths:
            half_modulus = 1 << width - 1
            entries.append((total + half_modulus) % (2 * half_modulus) - half_modulus)
            total = (total - entries[-1]) >> width
        return entries

    def encode(self, value: list[int]) -> Message:
        return Message(np.frombuffer(encode_varints(map(to_unsigned, value)), np.uint8))

    def decode(self, message: Message, like: list[int]) -> list[int]:
        entries = list(map(to_signed, iter_varints(message.values.tobytes())))
        if len(entries) != len(like):
            raise InvalidFrameError("malformed")
        return entries


class TableSum(MaskableSum[Integers]):
    """The sum of integer tables. All partial sums lie between `lower` and `upper`.

    The bounds are tables too, with `lower` ≤ 0 ≤ `upper` and a range below 2⁶¹. `row_counts` is the number of
    terms in each row's total, if the quotients of consecutive rows are similar.
    """

    def __init__(self, lower: ArrayLike, upper: Integers, row_counts: ArrayLike = 1) -> None:
        self._lower = np.broadcast_to(lower, upper.shape).astype(np.int64)
        self._widths = get_bit_lengths(upper - self._lower)
        self._row_counts = np.broadcast_to(row_counts, len(upper)).astype(np.int64)
        self.bit_count = int(self._widths.sum())

    def combine(self, left: Integers, right: Integers) -> Integers:
        return left + right

    def to_integer(self, value: Integers) -> int:
        return self._pack_integer(np.maximum(value, 0)) - self._pack_integer(np.maximum(-value, 0))

    def from_integer(self, total: int, like: Integers) -> Integers:
        shifted_total = (total + self._pack_integer(-self._lower)) % (1 << self.bit_count)
        octets = np.frombuffer(shifted_total.to_bytes((self.bit_count + 7) // 8, "little"), np.uint8)
        bits = np.unpackbits(octets, count=self.bit_count, bitorder="little")
        return unpack_fields(bits, self._widths.ravel()).reshape(like.shape) + self._lower

    def encode(self, value: Integers) -> Message:
        """Return the shorter of two layouts: every row, or the gaps between non-zero rows and those rows."""
        layouts = [[encode_integer(0, 1), *self._encode_rows(value, np.arange(len(value)))]]
        if len(rows := np.flatnonzero(value.any(axis=1))) < len(value):
            header = encode_integer(1, 1), encode_integer(len(rows), len(value).bit_length())
            gaps = encode_golomb(np.diff(rows, prepend=-1) - 1)
            layouts.append([*header, gaps, *self._encode_rows(value, rows)])
        return Message(np.packbits(min(map(np.concatenate, layouts), key=len), bitorder="little"))

    def decode(self, message: Message, like: Integers) -> Integers:
        if message.values.dtype != np.uint8:
            raise InvalidFrameError("malformed")
        reader, rows = BitReader(message.values), np.arange(len(like))
        if reader.read_integer(1):
            rows = np.cumsum(reader.read_golomb(reader.read_integer(len(like).bit_length())) + 1) - 1
            if not ((rows >= 0) & (rows < len(like))).all():
                raise InvalidFrameError("malformed")
        table, counts = np.zeros(like.shape, np.int64), self._row_counts[rows]
        for column in range(like.shape[1]):
            code = reader.read_integer(2)
            if code == _FIXED:
                entries = reader.read_fields(self._widths[rows, column]) + self._lower[rows, column]
            elif code == _UNSIGNED:
                entries = reader.read_golomb(len(rows))
            else:
                entries = from_zigzag(reader.read_golomb(len(rows)))
            if code == _DELTA:
                entries = np.cumsum(entries) * counts + reader.read_fields(get_bit_lengths(counts - 1))
            table[rows, column] = entries
        return table

    def _encode_rows(self, table: Integers, rows: Integers) -> list[Bits]:
        """Return each column of `table[rows]` in the shortest of three codes, after that code's number."""
        columns, counts = [], self._row_counts[rows]
        for entries, lower, widths in zip(
            table[rows].T, self._lower[rows].T, self._widths[rows].T, strict=True
        ):
            quotients, remainders = np.divmod(entries, counts)
            deltas = encode_golomb(to_zigzag(np.diff(quotients, prepend=0)))
            is_signed = entries.min(initial=0) < 0
            codes = {
                _FIXED: pack_fields(entries - lower, widths),
                _SIGNED if is_signed else _UNSIGNED: encode_golomb(
                    to_zigzag(entries) if is_signed else entries
                ),
                _DELTA: np.append(deltas, pack_fields(remainders, get_bit_lengths(counts - 1))),
            }
            code = min(codes, key=lambda code: len(codes[code]))
            columns += [encode_integer(code, 2), codes[code]]
        return columns

    def _pack_integer(self, table: Integers) -> int:
        """Return the non-negative `table` as one integer, with a bit field for each entry."""
        bits = pack_fields(table.ravel(), self._widths.ravel())
        return int.from_bytes(np.packbits(bits, bitorder="little").tobytes(), "little")


class PairedSum[A, B](MaskableSum[tuple[A, B]]):
    """The sums `first` and `second` in one collective."""

    def __init__(self, first: MaskableSum[A], second: MaskableSum[B]) -> None:
        self.first, self.second = first, second
        self._shift = first.bit_count
        self.bit_count = self._shift + second.bit_count

    def combine(self, left: tuple[A, B], right: tuple[A, B]) -> tuple[A, B]:
        return self.first.combine(left[0], right[0]), self.second.combine(left[1], right[1])

    def to_integer(self, value: tuple[A, B]) -> int:
        return self.first.to_integer(value[0]) + (self.second.to_integer(value[1]) << self._shift)

    def from_integer(self, total: int, like: tuple[A, B]) -> tuple[A, B]:
        first = self.first.from_integer(total % (1 << self.first.bit_count), like[0])
        remainder = (total - self.first.to_integer(first)) >> self._shift
        return first, self.second.from_integer(remainder % (1 << self.second.bit_count), like[1])

    def encode(self, value: tuple[A, B]) -> Message:
        """Return the length of the second part, which is usually the shorter one, and then both parts."""
        first, second = self.first.encode(value[0]).values, self.second.encode(value[1]).values
        return Message(
            np.concatenate([np.frombuffer(encode_varints([len(second)]), np.uint8), second, first])
        )

    def decode(self, message: Message, like: tuple[A, B]) -> tuple[A, B]:
        octets = iter(message.values.tobytes())
        second_length = next(iter_varints(octets), 0)
        second, first = map(Message, np.split(np.frombuffer(bytes(octets), np.uint8), [second_length]))
        return self.first.decode(first, like[0]), self.second.decode(second, like[1])
