"""Bit-level codes for arrays of non-negative integers: fixed-width fields and Exp-Golomb codes."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from ..link.wire import InvalidFrameError
from .integer_codec import Integers

type Bits = NDArray[np.uint8]
"""One bit per element, least significant first."""

_POWERS_OF_TWO = 1 << np.arange(63, dtype=np.int64)


def get_bit_lengths(values: Integers) -> Integers:
    """Return `int.bit_length` of each of the non-negative `values`."""
    return np.searchsorted(_POWERS_OF_TWO, values, "right").astype(np.int64)


def pack_fields(values: Integers, widths: Integers) -> Bits:
    """Return the lowest `widths` bits of each of `values`, concatenated."""
    max_width = int(widths.max(initial=0))
    octets = np.ascontiguousarray(values, "<i8").view(np.uint8).reshape(-1, 8)
    bits = np.unpackbits(octets, axis=1, count=max_width, bitorder="little")
    return bits[np.arange(max_width) < widths[:, None]]


def unpack_fields(bits: Bits, widths: Integers) -> Integers:
    """Invert `pack_fields`."""
    table = np.zeros((len(widths), 64), np.uint8)
    table[np.arange(64) < widths[:, None]] = bits
    return np.packbits(table, axis=1, bitorder="little").view("<i8").ravel().astype(np.int64)


def encode_golomb(values: Integers) -> Bits:
    """Return the non-negative `values` in the shortest Rice code or Exp-Golomb code (Teuhola, 1978).

    Rice's suits a geometric distribution, and the other a heavy tail. The layout is the code in 1 bit, its
    order in 6 bits, every unary prefix, and then every suffix.
    """
    median_length = int(np.median(get_bit_lengths(values))) if len(values) else 0

    def split_values(is_rice: bool, order: int) -> tuple[Integers, Integers, Integers]:
        """Return each value's count of prefix zeros, its suffix, and the suffix's width."""
        if is_rice:
            return values >> order, values, np.full(len(values), order)
        widths = get_bit_lengths(values + (1 << order)) - 1
        return widths - order, values + (1 << order), widths

    codes = product((False, True), range(max(median_length - 2, 0), min(median_length + 2, 62)))
    is_rice, order = min(codes, key=lambda code: np.sum(split_values(*code)[::2], dtype=float))
    zero_counts, suffixes, widths = split_values(is_rice, order)
    prefix_ends = np.cumsum(zero_counts + 1)
    prefixes = np.zeros(prefix_ends.max(initial=0), np.uint8)
    prefixes[prefix_ends - 1] = 1
    return np.concatenate([encode_integer(order << 1 | is_rice, 7), prefixes, pack_fields(suffixes, widths)])


def encode_integer(value: int, width: int) -> Bits:
    """Return the lowest `width` bits of `value`."""
    return pack_fields(np.array([value]), np.array([width]))


def to_zigzag(values: Integers) -> Integers:
    """Map `values` 0, −1, 1, −2, … to 0, 1, 2, 3, …"""
    return (values << 1) ^ (values >> 63)


def from_zigzag(codes: Integers) -> Integers:
    """Invert `to_zigzag`."""
    return (codes >> 1) ^ -(codes & 1)


class BitReader:
    """Reads codes from the start of `data`. Every method raises `InvalidFrameError` past its end."""

    def __init__(self, data: NDArray[np.uint8]) -> None:
        self._bits = np.unpackbits(data, bitorder="little")

    def read_fields(self, widths: Integers) -> Integers:
        """Return the next fields, of `widths` bits."""
        bit_count = int(widths.sum())
        if bit_count > len(self._bits) or widths.max(initial=0) > 63:
            raise InvalidFrameError("malformed")
        bits, self._bits = self._bits[:bit_count], self._bits[bit_count:]
        return unpack_fields(bits, widths)

    def read_integer(self, width: int) -> int:
        """Return the next field, of `width` bits."""
        return int(self.read_fields(np.array([width]))[0])

    def read_golomb(self, value_count: int) -> Integers:
        """Return the next `value_count` values that `encode_golomb` wrote."""
        order, is_rice = divmod(self.read_integer(7), 2)
        prefix_ends = np.flatnonzero(self._bits)[:value_count] + 1
        if len(prefix_ends) < value_count:
            raise InvalidFrameError("malformed")
        self._bits = self._bits[prefix_ends.max(initial=0) :]
        zero_counts = np.diff(prefix_ends, prepend=0) - 1
        if is_rice:
            return zero_counts << order | self.read_fields(np.full(value_count, order))
        suffix_widths = zero_counts + order
        return self.read_fields(suffix_widths) + (1 << suffix_widths) - (1 << order)
