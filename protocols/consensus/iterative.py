"""The base class of the protocols that average by rounds of messages between neighbours."""

import math
from itertools import count

import numpy as np
from numpy.typing import NDArray

from ..core.context import Place
from ..core.requests import Array, Talk
from ..encoding.payloads import Encoding, Reduction
from .backend import Backend
from .stopping import MACHINE_EPSILON, SAFETY_FACTOR, Sketch, compute_squared_norms
from .tree import Tree

_FIRST_CHECK_ROUNDS_PER_MEMBER = 2
_MAX_CHECK_GROWTH = 3
"""The largest ratio of the rounds of two successive checks. A check costs two passes over the tree."""
_MIN_CHECK_GROWTH = 1.05
_MAX_STALLED_GROWTH = 8
"""A sum has stalled or diverged if its disagreement has not fallen in so many times the rounds."""
_MIN_TOLERANCE = 100 * MACHINE_EPSILON  # rounding error keeps the agents about so far apart


class Gossip(Backend):
    """A protocol whose rounds preserve the members' mean. A subclass implements `run_round`.

    This class records the trace, decides when to stop, and runs the exact collectives on a spanning tree.
    With `consensus.max_rounds` it runs exactly so many rounds, and spends no bytes on stopping.
    """

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.place = place
        self._tree = Tree(place)

    def start_sum(self, share: Array, cuts: NDArray[np.intp]) -> None:
        """Reset any state for a new sum of `share`. The default does nothing."""

    def run_round(self, round_: int, values: Array) -> Talk[Array]:
        """Return this agent's estimate of the mean after `round_`, which counts from 1, given `values`."""
        raise NotImplementedError("A subclass of Gossip must implement run_round")

    def sum(self, share: Array, cuts: NDArray[np.intp]) -> Talk[Array]:
        place, member_count = self.place, len(self.place.members)
        if member_count == 1:
            return share
        return (yield from place.record_sum(self._iterate_sum(share, cuts), share, cuts))

    def maximum(self, values: Array) -> Talk[Array]:
        return self._tree.maximum(values)

    def allreduce[T](self, value: T, reduction: Reduction[T]) -> Talk[T]:
        if reduction.may_be_approximate:
            return super().allreduce(value, reduction)
        return self._tree.allreduce(value, reduction)

    def broadcast[T](self, value: T, encoding: Encoding[T]) -> Talk[T]:
        return self._tree.broadcast(value, encoding)

    def broadcast_bytes(self, block: bytes) -> Talk[bytes]:
        return self._tree.broadcast_bytes(block)

    def allgather(self, block: bytes) -> Talk[dict[int, bytes]]:
        return self._tree.allgather(block)

    def _iterate_sum(self, share: Array, cuts: NDArray[np.intp]) -> Talk[Array]:
        """Return the total of `share` after `max_rounds`, or else once it converges or stalls."""
        place, member_count = self.place, len(self.place.members)
        self.start_sum(share, cuts)
        values, sketch = share, None if place.max_rounds else Sketch(share, cuts)
        check_round = _FIRST_CHECK_ROUNDS_PER_MEMBER * member_count
        best_round, min_disagreement = 0, math.inf
        for round_ in count(1):
            values = yield from self.run_round(round_, values)
            place.trace.record_total(values, member_count)
            if round_ == place.max_rounds:
                break
            if sketch is None or round_ < check_round:
                continue
            disagreement, excess = yield from self._measure_disagreement(values, share, cuts, sketch)
            has_stalled = disagreement >= min_disagreement and round_ > _MAX_STALLED_GROWTH * best_round
            if has_stalled or not 1 < excess < math.inf:
                break
            check_round = _MAX_CHECK_GROWTH * round_
            if disagreement < min_disagreement:
                if best_round:  # extrapolate the linear convergence
                    decay = math.log(min_disagreement / disagreement) / (round_ - best_round)
                    check_round = min(check_round, int(_MIN_CHECK_GROWTH * round_ + math.log(excess) / decay))
                best_round, min_disagreement = round_, disagreement
        return member_count * values

    def _measure_disagreement(
        self, values: Array, share: Array, cuts: NDArray[np.intp], sketch: Sketch
    ) -> Talk[tuple[float, float]]:
        """Return a bound on every member's error: over the largest share, and over the tolerated error.

        Each projection of the mean lies between the members' smallest and largest. All get the same bits.
        """
        projections = sketch.project_parts(values)
        norms, local_norms = (np.sqrt(compute_squared_norms(vector, cuts)) for vector in (values, share))
        self.place.agreement_count += 1  # the tree's steps start again in each agreement
        table = np.column_stack([projections, -projections, -norms, local_norms])
        maxima = (yield from self.maximum(table.ravel())).reshape(table.shape)
        self.place.agreement_count += 1
        upper, negated_lower = np.hsplit(maxima[:, :-2], 2)
        errors = np.array([math.hypot(*ranges) for ranges in upper + negated_lower])
        min_norms, max_local_norms = -maxima[:, -2], np.where(maxima[:, -1], maxima[:, -1], 1)
        # Shares that cancel cannot be summed beyond machine precision.
        limits = np.maximum(
            min_norms * max(self.place.tolerance / SAFETY_FACTOR, _MIN_TOLERANCE),
            MACHINE_EPSILON * max_local_norms,
        )
        return float(np.max(errors / max_local_norms)), float(np.max(errors / limits))
