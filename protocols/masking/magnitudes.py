"""Finds the binary exponents of sums of non-negative floats under masks. They scale fixed-point sums."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ..core.requests import Array, Talk
from ..encoding.integer_codec import Integers
from .residues import MaskedSum

ZERO_EXPONENT = -1074
"""The exponent of a sum that is zero. Every other float64 is at least 2 to this power."""


class _Window(NamedTuple):
    """A fixed-point format of `byte_count` bytes, whose unit is 2^`unit_exponent`."""

    unit_exponent: int
    byte_count: int

    @property
    def bit_length_dtype(self) -> np.dtype[np.unsignedinteger]:
        """The narrowest dtype for the bit length of a sum in this format."""
        return np.min_scalar_type(8 * self.byte_count).newbyteorder("<")


_NARROW_WINDOW = _Window(-56, 16)
"""From 1e-17 to 5e21, which holds sums of squares in most units, at 6% of the full window's size."""
_FULL_WINDOW = _Window(ZERO_EXPONENT, 264)
"""Every float64, with 14 bits to spare for the carries of a sum."""


def find_sum_exponents(sum_masked: MaskedSum, values: Array, member_count: int) -> Talk[Integers | None]:
    """Return for each of the non-negative `values` an e with the members' sum between 2^(e−2) and 2^e.

    Return None if a member has a non-finite value. Only the root learns more of the sums than e.
    """
    exponents = yield from _sum_in_window(sum_masked, values, member_count, _NARROW_WINDOW)
    if exponents is None:
        return (yield from _sum_in_window(sum_masked, values, member_count, _FULL_WINDOW))
    # Each member rounds up by less than a unit, which may dominate a sum of few units.
    min_exponent = _NARROW_WINDOW.unit_exponent + member_count.bit_length() + 2
    if (is_unresolved := (exponents > ZERO_EXPONENT) & (exponents < min_exponent)).any():
        refined = yield from _sum_in_window(sum_masked, values[is_unresolved], member_count, _FULL_WINDOW)
        assert refined is not None  # the values are finite, since they fitted the narrow window
        exponents[is_unresolved] = refined
    return exponents


def _sum_in_window(
    sum_masked: MaskedSum, values: Array, member_count: int, window: _Window
) -> Talk[Integers | None]:
    """Return the exponents of the sums of `values`, or None if a member's value does not fit in `window`."""
    packed_integer = None
    if np.isfinite(values).all():
        ratios = map(float.as_integer_ratio, values.tolist())
        units = [-((-numerator << -window.unit_exponent) // denominator) for numerator, denominator in ratios]
        if max(units) * member_count < 1 << 8 * window.byte_count:
            fields = b"".join(unit_count.to_bytes(window.byte_count, "little") for unit_count in units)
            packed_integer = int.from_bytes(fields, "little")
    summarize, dtype = partial(_encode_bit_lengths, window, len(values)), window.bit_length_dtype
    summary = yield from sum_masked(
        packed_integer, len(values) * window.byte_count, summarize, len(values) * dtype.itemsize
    )
    if summary is None:
        return None
    bit_lengths = np.frombuffer(summary, dtype).astype(np.int64)
    return np.where(bit_lengths > 0, bit_lengths + window.unit_exponent, ZERO_EXPONENT)


def _encode_bit_lengths(window: _Window, field_count: int, total: int) -> bytes:
    """Return the bit length of each of the `field_count` fields of `total`."""
    field_bytes = window.byte_count
    fields = total.to_bytes(field_count * field_bytes, "little")
    sums = (
        int.from_bytes(fields[offset : offset + field_bytes], "little")
        for offset in range(0, len(fields), field_bytes)
    )
    return np.array([units.bit_length() for units in sums], window.bit_length_dtype).tobytes()
