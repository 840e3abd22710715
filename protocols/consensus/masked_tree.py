"""The tree protocol with secure aggregation: partial sums travel under pairwise masks.

Totals, maxima, broadcasts and all-gathers are not masked.
"""

from collections.abc import Callable
from operator import add

import numpy as np
from numpy.typing import NDArray

from ..core.context import Place, RandomSource
from ..core.requests import Array, Talk
from ..encoding.integer_sums import MaskableSum
from ..encoding.payloads import Reduction
from ..masking.float_sums import FloatSums
from ..masking.key_exchange import KEY_BYTES, KEY_EXCHANGE_STEP_COUNT, exchange_public_keys
from ..masking.magnitudes import ZERO_EXPONENT, find_sum_exponents
from ..masking.residues import ResidueCodec, SummaryCodec
from .tree import Tree
lazy from ..masking.pairwise_masks import PairwiseMasks

_CHECK_BYTES = 8
"""A field that sums to zero unless a member sent random bytes. That goes unnoticed once in 2⁶⁴ times."""


class MaskedTree(Tree):
    """A `Tree` whose sums are masked. Each instance draws a new private key from `get_random_bytes`."""

    is_masked = True

    def __init__(self, context: Place, get_random_bytes: RandomSource) -> None:
        super().__init__(context)
        self._get_random_bytes = get_random_bytes
        self._masks: PairwiseMasks | None = None
        self._float_sums = FloatSums(self._sum_checked, len(context.members))

    def sum(self, share: Array, cuts: NDArray[np.intp]) -> Talk[Array]:
        return self._float_sums.sum_parts(share, cuts)

    def sum_bounded(self, share: Array, cuts: NDArray[np.intp], bounds: Array) -> Talk[Array]:
        return self._float_sums.sum_bounded(share, cuts, bounds)

    def find_sum_bounds(self, values: Array) -> Talk[Array | None]:
        exponents = yield from find_sum_exponents(self._sum_checked, values, len(self._context.members))
        if exponents is None:
            return None
        with np.errstate(over="ignore"):
            return np.where(exponents > ZERO_EXPONENT, np.ldexp(1.0, exponents), 0.0)

    def allreduce[T](self, value: T, reduction: Reduction[T]) -> Talk[T]:
        if not isinstance(reduction, MaskableSum):
            return (yield from super().allreduce(value, reduction))
        bit_count = reduction.bit_count
        total = yield from self._convergecast_masked(reduction.to_integer(value), (bit_count + 7) // 8)
        if total is not None:
            value = reduction.from_integer(total & ((1 << bit_count) - 1), value)
        result: T = yield from self.broadcast(value, reduction)
        return result

    def _sum_checked(
        self, addend: int | None, byte_count: int, summarize: Callable[[int], bytes], summary_byte_count: int
    ) -> Talk[bytes | None]:
        """Implement `MaskedSum`. Random bytes replace an `addend` of None, and so hide the total."""
        check_bits, checked_byte_count = 8 * _CHECK_BYTES, byte_count + _CHECK_BYTES
        total = yield from self._convergecast_masked(
            int.from_bytes(self._get_random_bytes(checked_byte_count))
            if addend is None
            else addend << check_bits,
            checked_byte_count,
        )
        summary: bytes | None = bytes(summary_byte_count)
        if total is not None:
            summary = None if total & ((1 << check_bits) - 1) else summarize(total >> check_bits)
        summary = yield from self.broadcast(summary, SummaryCodec())
        self._context.agreement_count += 1
        return summary

    def _convergecast_masked(self, addend: int, byte_count: int) -> Talk[int | None]:
        """Return the members' total `addend` modulo 256^`byte_count` at the root, and None elsewhere."""
        node = yield from self._ensure_tree()
        if self._masks is None:
            self._masks = masks = PairwiseMasks(self._get_random_bytes(KEY_BYTES))
            masks.add_partners(
                (
                    yield from exchange_public_keys(
                        self._context.me, masks.public_key, node.parent, node.children, node.next_step
                    )
                )
            )
            node.next_step += KEY_EXCHANGE_STEP_COUNT
        addend += self._masks.generate_mask(byte_count)
        total = yield from self._convergecast(addend, add, ResidueCodec(byte_count))
        return None if node.parent else total & ((1 << 8 * byte_count) - 1)
