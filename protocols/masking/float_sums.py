"""Sums of floats under masks, in fixed point. The scale is public: a given bound, or a masked sum."""

import numpy as np
from numpy.typing import NDArray

from ..core.requests import Array, Talk
from ..encoding.integer_codec import Integers
from .magnitudes import ZERO_EXPONENT, find_sum_exponents
from .residues import MaskedSum

ENTRY_BYTES = 7
"""A sign, a bit of headroom and 54 bits below the bound: float64's precision, in one byte less."""
REUSED_SCALE_ENTRY_BYTES = 8
"""Under an earlier sum's scale, the bound is on each addend, so the total needs carry bits."""
MAX_SCALE_EXCESS_BITS = 7
"""How far an earlier sum's scale may exceed a total. The eighth byte makes up for about as many bits."""


class FloatSums:
    """One agent's masked sums of floats. Totals are bit-identical at all members and in every run."""

    def __init__(self, sum_masked: MaskedSum, member_count: int) -> None:
        self._sum_masked, self._member_count = sum_masked, member_count
        self._reusable_exponents: dict[int, int] = {}
        """The latest scale of a sum of one part, by length. It halves the messages of an iterative method."""

    def sum_parts(self, local_values: Array, part_boundaries: NDArray[np.intp]) -> Talk[Array]:
        """Return the total of the members' `local_values`, with one scale for each part.

        The parts are `np.split(local_values, part_boundaries)`.
        """
        if not len(local_values):
            return local_values
        if (
            not len(part_boundaries)
            and (total := (yield from self._try_previous_scale(local_values))) is not None
        ):
            return total
        parts = np.split(local_values, part_boundaries)
        magnitudes = np.array([np.abs(part).max(initial=0) for part in parts])
        exponents = yield from find_sum_exponents(self._sum_masked, magnitudes, self._member_count)
        if exponents is None:
            return (yield from self._sum_non_finite(local_values, part_boundaries))
        entry_exponents = np.repeat(exponents, list(map(len, parts)))
        total = yield from self._sum_fixed_point(local_values, entry_exponents, ENTRY_BYTES)
        assert total is not None
        if not len(part_boundaries) and _is_resolved(total, int(exponents[0])):
            self._reusable_exponents[len(local_values)] = int(exponents[0])
        return total

    def sum_bounded(
        self, local_values: Array, part_boundaries: NDArray[np.intp], bounds: Array
    ) -> Talk[Array]:
        """Return the total of `local_values`, scaled by `bounds`, or by `sum_parts` if those overflow."""
        if len(local_values) and np.isfinite(bounds).all():
            exponents = np.where(bounds > 0, np.frexp(bounds)[1], ZERO_EXPONENT).astype(np.int64)
            if (
                total := (yield from self._sum_fixed_point(local_values, exponents, ENTRY_BYTES))
            ) is not None:
                return total
        return (yield from self.sum_parts(local_values, part_boundaries))

    def _try_previous_scale(self, local_values: Array) -> Talk[Array | None]:
        """Return the total of `local_values` under the latest scale for that length, or None if it fails."""
        if (exponent := self._reusable_exponents.pop(len(local_values), None)) is None:
            return None
        carry_bits = (self._member_count - 1).bit_length()
        total = yield from self._sum_fixed_point(
            local_values, exponent + carry_bits, REUSED_SCALE_ENTRY_BYTES, carry_bits
        )
        if total is None or not _is_resolved(total, exponent):
            return None
        self._reusable_exponents[len(local_values)] = exponent
        return total

    def _sum_fixed_point(
        self, local_values: Array, exponents: Integers | int, entry_bytes: int, carry_bits: int = 0
    ) -> Talk[Array | None]:
        """Return the total of `local_values`, whose magnitudes must be below 2^(`exponents` + 1).

        Return None if a member's value exceeds that limit divided by 2^`carry_bits`.
        """
        sign_bit = 8 * entry_bytes - 1
        shifts = sign_bit - 1 - exponents
        with np.errstate(over="ignore"):
            scaled_values = np.rint(np.ldexp(local_values, shifts))
        # The fields are in offset binary, so that negative entries do not borrow from their neighbours.
        offsets = int.from_bytes(
            (1 << sign_bit).to_bytes(entry_bytes, "little") * len(local_values), "little"
        )
        offset, packed_integer = np.uint64(1 << sign_bit), None
        if np.abs(scaled_values).max() < 2.0 ** (sign_bit - carry_bits):
            words = (scaled_values.astype(np.int64).view(np.uint64) + offset).astype("<u8", copy=False)
            fields = words.view(np.uint8).reshape(-1, 8)[:, :entry_bytes]
            packed_integer = int.from_bytes(fields.tobytes(), "little") - offsets
        byte_count = len(local_values) * entry_bytes
        encoded_total = yield from self._sum_masked(
            packed_integer,
            byte_count,
            lambda total: (total + offsets).to_bytes(byte_count + 1, "little")[:byte_count],
            byte_count,
        )
        if encoded_total is None:
            return None
        octets = np.zeros((len(local_values), 8), np.uint8)
        octets[:, :entry_bytes] = np.frombuffer(encoded_total, np.uint8).reshape(-1, entry_bytes)
        units = (octets.view("<u8").ravel() - offset).view(np.int64)
        with np.errstate(over="ignore"):
            return np.asarray(np.ldexp(units.astype(np.float64), -shifts))

    def _sum_non_finite(self, local_values: Array, part_boundaries: NDArray[np.intp]) -> Talk[Array]:
        """Return the total of `local_values`, with the infinities and NaNs that float addition gives."""
        total = yield from self.sum_parts(
            np.where(np.isfinite(local_values), local_values, 0.0), part_boundaries
        )
        flags = np.array([local_values == np.inf, local_values == -np.inf]) | np.isnan(local_values)
        counts = yield from self.sum_parts(flags.ravel().astype(np.float64), np.array([len(local_values)]))
        is_positive, is_negative = counts.reshape(2, -1) > 0
        return np.select(
            [is_positive & is_negative, is_positive, is_negative], [np.nan, np.inf, -np.inf], total
        )


def _is_resolved(total: Array, exponent: int) -> bool:
    """Return whether the scale 2^`exponent` is fine enough for `total`."""
    magnitude = np.abs(total).max()
    return bool(magnitude > 0 and np.frexp(magnitude)[1] >= exponent - MAX_SCALE_EXCESS_BITS)
