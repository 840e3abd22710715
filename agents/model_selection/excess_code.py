"""The code for the excess of the extremes: the part of each value that lies outside the summary's window."""

from collections import Counter
from fractions import Fraction
from math import ceil, log2

import numpy as np

from ...protocols.core.requests import Array
from ...protocols.encoding.integer_codec import Integers
from ..learning.linalg.gram import Indices

_MIN_MANTISSA_BITS = 10  # beyond the window's steps, the rounding error is under a thousandth of the excess
_EXACT_WINDOW_BITS = 4  # an excess of up to 16 times the window's length has the step of any other value


class ExcessCode:
    """Maps excesses to integers that add up, one per leaf with any of `extreme_counts`.

    A leaf's only extreme has nothing added to it. So it is sent as a short float, whatever its size. Several
    are sent in fixed point, in steps of 2^`exponent`. `max_term` bounds an excess times its integer weight.
    """

    def __init__(
        self, extreme_counts: Integers, exponent: int, window_length: float, max_term: float
    ) -> None:
        self._extreme_counts, self._step = extreme_counts, Fraction(2) ** exponent
        self._term_bits = max(ceil(log2(max_term or 1.0)) - exponent, 0) + 1
        window_bits = ceil(log2(window_length)) - exponent if window_length else 0
        self._mantissa_bits = min(max(window_bits + _EXACT_WINDOW_BITS, _MIN_MANTISSA_BITS), self._term_bits)
        self._float_bits = self._mantissa_bits + (self._term_bits - self._mantissa_bits).bit_length()

    @property
    def widths(self) -> list[int]:
        """The bits of the magnitude of each total."""
        counts = self._extreme_counts[self._extreme_counts > 0].tolist()
        return [self._float_bits if count == 1 else self._term_bits + count.bit_length() for count in counts]

    def estimate_bits(self, extreme_count: int) -> float:
        """Return the bits for `extreme_count` extremes, if each is the only one in its leaf."""
        return extreme_count * (self._float_bits + 1)

    def encode(self, excesses: Array, weights: Integers, leaf_indices: Indices) -> list[int]:
        """Return this agent's addends, given each of its readings' excess, integer weight and leaf."""
        terms: Counter[int] = Counter()
        for row in np.flatnonzero((excesses != 0) & (weights > 0)):
            terms[int(leaf_indices[row])] += int(weights[row]) * round(Fraction(excesses[row]) / self._step)
        return [
            self._pack_float(terms[leaf]) if self._extreme_counts[leaf] == 1 else terms[leaf]
            for leaf in np.flatnonzero(self._extreme_counts).tolist()
        ]

    def decode(self, totals: list[int]) -> Array:
        """Return each leaf's weighted sum of excesses, given the `totals` of all members' addends."""
        sums = np.zeros(len(self._extreme_counts))
        for leaf, total in zip(np.flatnonzero(self._extreme_counts), totals, strict=True):
            sums[leaf] = (
                self._unpack_float(total) if self._extreme_counts[leaf] == 1 else total
            ) * self._step
        return sums

    def _pack_float(self, term: int) -> int:
        """Return the sign of `term` times its exponent followed by its mantissa. 0 stays 0."""
        shift = max(abs(term).bit_length() - self._mantissa_bits, 0)
        return (-1 if term < 0 else 1) * (shift << self._mantissa_bits | abs(term) >> shift)

    def _unpack_float(self, code: int) -> int:
        """Return the middle of the terms that `_pack_float` maps to `code`."""
        shift, mantissa = divmod(abs(code), 1 << self._mantissa_bits)
        return (-1 if code < 0 else 1) * ((2 * mantissa + 1 << shift) // 2)
