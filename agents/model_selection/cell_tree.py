"""The `cells` payload: integer sums of the positions and values in each leaf of the occupancy tree.

A value is clipped to the summary's window, and any excess travels apart. When an agent revises its readings,
the leaves that hold them become stale, and only those are summed again.
"""

from math import ceil, floor, gcd, log2, prod
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from ...protocols.core.requests import Array, Talk
from ...protocols.encoding.integer_codec import Integers
from ...protocols.encoding.integer_sums import BigIntegerSum, PairedSum, TableSum
from ..learning.maps.binning import Observations, Weighting
from ..learning.maps.cells import Cells
from ..learning.maps.peaks import Mask
from .budget import SELECTION_BITS, MeteredSwarm
from .data_summary import DataSummary, compute_exact_dot
from .excess_code import ExcessCode
from .occupancy_tree import OccupancyTree
from .spike_screening import find_isolated_extremes

_SUM_BITS = 60
_WEIGHT_BITS = 20
_MIN_WEIGHT_BITS, _MAX_WEIGHT_SHIFT_BITS = 4, 64
"""A leaf whose mean weight is under 2⁴ units, as at 80 times the typical noise, is summed in a smaller unit.
The smallest unit resolves 10¹¹ times the typical noise."""
_FLOAT_BITS = 52


class Precision(Struct, frozen=True):
    """The quantization of a reading."""

    position_bits: tuple[int, ...]
    """Per axis: the cell's side is divided into 2 to this power."""
    value_exponent: int
    """The value's step is 2 to this power."""

    def add_bits(self, bit_count: int) -> Precision:
        """Return the precision with `bit_count` more bits in every column."""
        return Precision(
            tuple(bits + bit_count for bits in self.position_bits), self.value_exponent - bit_count
        )

    def refine_to(self, other: Precision) -> Precision:
        """Return the finer of this precision and `other` in each column."""
        position_bits = tuple(map(max, self.position_bits, other.position_bits, strict=True))
        return Precision(position_bits, min(self.value_exponent, other.value_exponent))


FINEST_PRECISION_BITS = 64
"""Adding so many bits to any precision gives the finest that `CellTree.limit_precision` allows."""


class LeafSums(NamedTuple):
    """Per leaf, sums over some included readings."""

    counts: Integers
    weights: Integers
    table: Integers
    """The weighted sums of the offsets and of the clipped values, in steps."""


class CellTree(OccupancyTree):
    """An occupancy tree with the sums of its leaves.

    No method changes an array in place, so a shallow copy is an independent snapshot.
    """

    included_counts: Integers
    """Per leaf, the readings that are in its sums."""
    extreme_counts: Integers
    """Per leaf, those of them that lie outside the window."""
    _is_stale: Mask
    _weight_shifts: Integers  # per leaf: the bits by which its weights are scaled up
    _sums: Integers
    _precision: Precision | None

    def __init__(
        self, swarm: MeteredSwarm, readings: Observations, summary: DataSummary, weighting: Weighting | None
    ) -> None:
        super().__init__(swarm, readings.points, summary)
        self.summary, self._weighting, self._std = summary, weighting, readings.std
        self.values = readings.values
        """The local readings' values, as revised. Assigning to it affects only the stale leaves' next sum."""
        self.is_included = np.ones(len(self.values), bool)
        self._reading_weights = np.ones(len(self.values), np.int64)
        self._has_exclusions = False
        self._discard_sums()

    @property
    def precision(self) -> Precision:
        """The precision of the last `sum_cells`."""
        assert self._precision
        return self._precision

    @property
    def value_offset(self) -> float:
        """A multiple of every step near the mean, so that 0 and other round values are quantized exactly."""
        mean, std = float(self.summary.mean[-1]), float(self.summary.std[-1])
        coarse_step = 2.0 ** ceil(log2(std)) if std else 0.0
        return round(mean / coarse_step) * coarse_step if coarse_step else mean

    @property
    def excesses(self) -> Array:
        """How far each local value lies outside the window."""
        deviations = self.values - self.value_offset
        return np.asarray(deviations - deviations.clip(*self._get_value_range()))

    def split_leaves(self, factors: tuple[int, ...]) -> Talk[None]:
        yield from super().split_leaves(factors)
        self._discard_sums()

    def replace_window(self, summary: DataSummary) -> None:
        """Quantize the values in the window of `summary` from now on. Every leaf becomes stale."""
        self.summary = summary
        self._discard_sums()

    def restore_snapshot(self, snapshot: CellTree) -> None:
        """Return to the state of `snapshot`, an earlier shallow copy of this tree."""
        vars(self).update(vars(snapshot))

    def revise_readings(self, values: Array, is_included: Mask, is_stale: Mask) -> None:
        """Replace the local `values` and `is_included`. All members must call this with the same `is_stale`.

        That is a mask of leaves, which must have every reading that any member changes.
        """
        self.values, self.is_included, self._is_stale = values, is_included, self._is_stale | is_stale
        self._has_exclusions, self._are_counts_current = True, False

    def find_leaves(self, is_marked: Mask, is_candidate: Mask) -> Talk[Mask]:
        """Return the mask of leaves where any member has a reading in `is_marked`, in one sum.

        Only the leaves in the public mask `is_candidate` can have one.
        """
        return (yield from self._count_readings(is_marked, is_candidate)) > 0

    def sum_reading_counts(self) -> Talk[None]:
        """Update `included_counts` and `extreme_counts` of the stale leaves, if they can have changed."""
        if self._are_counts_current:
            return
        is_counted = [self._is_stale & self._has_exclusions, self._is_stale & self.summary.has_extremes]
        is_marked = np.column_stack([~self.is_included, self.is_included & (self.excesses != 0)])
        counts = np.zeros((2, len(self.counts)), np.int64)
        if np.any(is_counted):
            counts[np.array(is_counted)] = yield from self._swarm.sum_counts(
                self._add_by_leaf(is_marked.astype(np.int64)).T[np.array(is_counted)],
                np.tile(self.counts, (2, 1))[np.array(is_counted)],
            )
        self.included_counts = np.where(self._is_stale, self.counts - counts[0], self.included_counts)
        self.extreme_counts = np.where(self._is_stale, counts[1], self.extreme_counts)
        self._are_counts_current = True

    def exclude_isolated_extremes(self) -> Talk[None]:
        """Exclude the isolated readings outside the window from the stale leaves, until their review."""
        yield from self.sum_reading_counts()
        if not self.extreme_counts.any():
            return
        is_selected = self._is_stale & (
            yield from self._swarm.swarm.run_shared_task(
                lambda: find_isolated_extremes(
                    self.centres, self.included_counts, self.extreme_counts, self.summary.extreme_count
                )
            )
        )
        self.is_included = self.is_included & ~(is_selected[self.leaf_indices] & (self.excesses != 0))
        self.included_counts = self.included_counts - is_selected * self.extreme_counts
        self.extreme_counts = self.extreme_counts * ~is_selected
        self._has_exclusions |= bool(is_selected.any())

    def limit_precision(self, precision: Precision) -> Precision:
        """Return `precision`, coarsened as far as the sums need to fit in 64 bits."""
        weight_bits = _WEIGHT_BITS * (self._weighting is not None)
        free_bits = min(_SUM_BITS - weight_bits - int(self.counts.max()).bit_length(), _FLOAT_BITS)
        limits = [min(free_bits, _FLOAT_BITS - int(span).bit_length()) for span in self._spans.max(axis=0)]
        position_bits = np.clip(precision.position_bits, 0, limits) * (self.extent > 0)
        max_value = max(np.abs(self._get_value_range()))
        min_exponent = ceil(log2(max_value)) + 1 - free_bits if max_value else precision.value_exponent
        return Precision(tuple(position_bits.tolist()), max(precision.value_exponent, min_exponent))

    def estimate_sum_bits(self, precision: Precision, factors: tuple[int, ...] = ()) -> float:
        """Return an upper bound on the bits of `sum_cells(precision)`, after any split by `factors`."""
        weight_bits = _WEIGHT_BITS * (self._weighting is not None)
        leaf_counts = np.minimum(self.counts, prod(factors))
        count_bits = leaf_counts * (np.log2(self.counts / leaf_counts) + 1)
        count_sum_count = (self._has_exclusions + self.summary.has_extremes) * (
            bool(factors) or not self._are_counts_current
        )
        if self._precision and not factors:
            precision = precision.refine_to(self._precision)
            stale_bits = count_bits + weight_bits, count_bits
            return float(
                self._build_reduction(precision).bit_count
                + self._is_stale @ np.dot([bool(weight_bits), count_sum_count], stale_bits)
            )
        term_bits = np.where(self.counts > 1, np.log2(self.counts / leaf_counts) + 1 + weight_bits, 0)
        value_bits = log2(np.ptp(self._get_value_range()) / 2.0**precision.value_exponent + 3) + 1
        span_bits = np.ceil(np.log2(self._spans * (factors or 1))).sum(axis=1) * (self.counts == 1)
        column_count = len(self.extent) + 1
        leaf_bits = value_bits + sum(precision.position_bits) + span_bits + column_count * term_bits
        leaf_bits += bool(weight_bits) * (weight_bits + term_bits)
        excess_bits = self._build_excess_code(precision).estimate_bits(self.summary.extreme_count)
        fixed_bits = sum(self._get_square_widths(precision, self.counts << weight_bits)) + column_count
        return float(leaf_counts @ leaf_bits + count_sum_count * count_bits.sum() + excess_bits + fixed_bits)

    def list_revision_bit_counts(self, precision: Precision) -> tuple[float, ...]:
        """Return the bits of the collectives from the next sum at `precision` to the selection."""
        small_sum_count = 1 + (self._std is not None)  # of the counts, and of any weights
        return self.estimate_sum_bits(precision), SELECTION_BITS, *[0] * small_sum_count

    def sum_cells(self, precision: Precision) -> Talk[Cells]:
        """Return the swarm's cells at `precision`. For a leaf that is not stale, only further bits are sent.

        The rows are the leaves with an included reading, in order.
        """
        yield from self.sum_reading_counts()
        yield from self._sum_weights()
        previous_precision = self._precision or precision
        precision = precision.refine_to(previous_precision)
        reduction, is_sent = self._build_reduction(precision), self._get_sent_leaves(precision)
        if self._weight_shifts.any():  # `estimate_sum_bits` omits the sums that rescaling took
            self._swarm.require_budget(reduction.bit_count, SELECTION_BITS)
        weights, integers = self._term_reading_weights, self._quantize_readings(precision)
        # The ratio 0 discards the earlier sums of a stale leaf.
        ratios = np.outer(~self._is_stale, _get_step_ratios(precision, previous_precision))
        deltas = integers - ratios[self.leaf_indices] * self._quantize_readings(previous_precision)
        has_scatter = self._scatter_mask[self.leaf_indices]
        squares = [
            compute_exact_dot(weights[has_scatter] * column, column) for column in integers[has_scatter].T
        ]
        excess_code = self._build_excess_code(precision)
        excess_codes = excess_code.encode(self.excesses, weights, self.leaf_indices)
        sums, totals = yield from self._swarm.allreduce(
            (self._add_by_leaf(weights[:, None] * deltas)[is_sent], squares + excess_codes), reduction
        )
        self._sums = ratios * self._sums
        self._sums[is_sent] += sums
        self._precision, self._is_stale = precision, np.zeros_like(self._is_stale)
        return self._build_cells(totals[: len(squares)], excess_code.decode(totals[len(squares) :]))

    def get_leaf_sums(self) -> tuple[LeafSums, LeafSums]:
        """Return the swarm's sums of the last `sum_cells`, and this agent's part in them."""
        weights = self._term_reading_weights
        local_table = self._add_by_leaf(
            np.column_stack(
                [self.is_included, weights, weights[:, None] * self._quantize_readings(self.precision)]
            )
        )
        return (
            LeafSums(self.included_counts, self._term_weights, self._sums),
            LeafSums(local_table[:, 0], local_table[:, 1], local_table[:, 2:]),
        )

    def compute_means(self, sums: LeafSums) -> tuple[Array, Array]:
        """Return each leaf's centroid and mean clipped value for `sums`. An empty leaf's are arbitrary."""
        return self._convert_means(sums.table / np.maximum(sums.weights, 1)[:, None])

    def compute_cell_mate_means(self) -> Array:
        """Return, per local reading, the mean clipped value of the other included readings in its leaf.

        It is NaN if there are none.
        """
        weights, integers = self._term_reading_weights, self._quantize_readings(self.precision)[:, -1]
        other_weights = self._term_weights[self.leaf_indices] - weights
        other_sums = self._sums[self.leaf_indices, -1] - weights * integers
        # The difference from the reading's own value is exactly 0 among equal readings.
        differences = (other_sums - other_weights * integers) / np.where(other_weights, other_weights, np.nan)
        return np.asarray(self.values - self.excesses + differences * self._steps[-1])

    def get_local_fractions(self) -> Array:
        """Return the fraction of each cell's weight that this agent's readings make."""
        total, local = self.get_leaf_sums()
        return np.asarray(local.weights[total.counts > 0] / total.weights[total.counts > 0])

    def _discard_sums(self) -> None:
        """Make every leaf stale."""
        self._is_stale, self._are_counts_current = np.ones(len(self.counts), bool), False
        self.included_counts, self._weight_sums = self.counts, self.counts
        self.extreme_counts = np.zeros_like(self.counts)
        self._weight_shifts = np.zeros_like(self.counts)
        self._sums = np.zeros((len(self.counts), len(self.extent) + 1), np.int64)
        self._precision = None

    def _count_readings(
        self, addends: Integers | Mask, is_candidate: Mask, bit_count: int = 0
    ) -> Talk[Integers]:
        """Return each leaf's sum of all members' `addends`, each at most 2^`bit_count`.

        It is 0 for the leaves that are not in `is_candidate`.
        """
        sums, local_sums = np.zeros_like(self.counts), self._add_by_leaf(addends.astype(np.int64)[:, None])
        if is_candidate.any():
            sums[is_candidate] = yield from self._swarm.sum_counts(
                local_sums[is_candidate, 0], self.counts[is_candidate] << bit_count
            )
        return sums

    def _sum_weights(self) -> Talk[None]:
        """Update the stale leaves' sums of integer weights, and rescale those too small to resolve."""
        if self._weighting is None:
            self._weight_sums = self.included_counts
            return
        assert self._std is not None
        relative_weights = self._weighting.compute_weights(self._std) / self._max_weight
        is_pending = self._is_stale & (self.included_counts > 0)
        for shift in range(0, _MAX_WEIGHT_SHIFT_BITS + 1, _WEIGHT_BITS - _MIN_WEIGHT_BITS):
            self._weight_shifts = np.where(is_pending, shift, self._weight_shifts)
            scaled_weights = np.ldexp(relative_weights, _WEIGHT_BITS + self._weight_shifts[self.leaf_indices])
            min_weight = int(shift == _MAX_WEIGHT_SHIFT_BITS)  # so that no leaf has a weight of 0
            self._reading_weights = (
                np.rint(scaled_weights * self.is_included)
                .clip(min_weight * is_pending[self.leaf_indices])
                .astype(np.int64)
            )
            sums = yield from self._count_readings(
                self._reading_weights * self.is_included, is_pending, _WEIGHT_BITS
            )
            self._weight_sums = np.where(is_pending, sums, self._weight_sums)
            is_pending = is_pending & (
                sums + self.included_counts <= self.included_counts << _MIN_WEIGHT_BITS
            )
            if not is_pending.any():
                break

    @property
    def _scatter_mask(self) -> Mask:
        """The leaves in the sum of squares: those with several readings, whose weights have the same unit."""
        return np.asarray((self.included_counts > 1) & (self._weight_shifts == 0))

    @property
    def _max_weight(self) -> float:
        assert self._weighting
        return float(self._weighting.compute_weights(np.zeros(1))[0])

    @property
    def _term_reading_weights(self) -> Integers:
        """The integer by which each local reading is multiplied. One that is alone needs no weight."""
        is_crowded = self.included_counts[self.leaf_indices] > 1
        return np.asarray(np.where(is_crowded, self._reading_weights, 1) * self.is_included)

    @property
    def _term_weights(self) -> Integers:
        """Each leaf's sum of all members' `_term_reading_weights`."""
        return np.where(self.included_counts > 1, self._weight_sums, self.included_counts)

    @property
    def _steps(self) -> Array:
        """The quantization step per axis, and last for the value."""
        position_bits, value_exponent = self.precision.position_bits, self.precision.value_exponent
        return np.append(np.ldexp(self.side, np.negative(position_bits)), 2.0**value_exponent)

    def _get_value_range(self) -> Array:
        """Return the bounds of the values, minus `value_offset` and widened to include 0."""
        bounds = np.array([self.summary.lower[-1], self.summary.upper[-1]]) - self.value_offset
        return np.array([min(bounds[0], 0.0), max(bounds[1], 0.0)])

    def _quantize_readings(self, precision: Precision) -> Integers:
        """Return each local reading's offset in its leaf and its value, in steps of `precision`."""
        offsets = np.ldexp(self._offsets * self._spans[self.leaf_indices], precision.position_bits)
        max_offsets = (self._spans[self.leaf_indices] << precision.position_bits) - 1
        deviations = (self.values - self.value_offset).clip(*self._get_value_range())
        values = np.rint(np.ldexp(deviations, -precision.value_exponent))
        return np.column_stack([np.minimum(offsets.astype(np.int64), max_offsets), values.astype(np.int64)])

    def _get_sent_leaves(self, precision: Precision) -> Mask:
        """Return the mask of the leaves that have a row in the message of `sum_cells(precision)`."""
        return np.asarray((self._is_stale | (precision != self._precision)) & (self.included_counts > 0))

    def _get_square_widths(self, precision: Precision, weights: Integers) -> list[int]:
        """Return the bits of each column's sum of squares, for leaves with the total `weights`."""
        max_value = np.abs(np.ldexp(self._get_value_range(), -precision.value_exponent)).max()
        magnitudes = [1 << bits for bits in precision.position_bits] + [ceil(max_value)]
        return [(sum(weights.tolist()) * magnitude**2).bit_length() for magnitude in magnitudes]

    def _build_excess_code(self, precision: Precision) -> ExcessCode:
        """Return the code for the excesses at `precision`."""
        max_weight = 2**_WEIGHT_BITS if self._weighting else 1
        max_excess = self.summary.max_magnitude + abs(self.value_offset)
        window = float(np.ptp(self._get_value_range()))
        return ExcessCode(self.extreme_counts, precision.value_exponent, window, max_excess * max_weight)

    def _build_reduction(self, precision: Precision) -> PairedSum[Integers, list[int]]:
        """Return the reduction for the leaves' sums at `precision`, the sums of squares and the excesses."""
        min_value, max_value = np.ldexp(self._get_value_range(), -precision.value_exponent)
        lower = np.zeros_like(self._sums)
        upper = np.column_stack([(self._spans << precision.position_bits) - 1, lower[:, -1]])
        lower[:, -1], upper[:, -1] = floor(min_value), ceil(max_value)
        # Of the further bits, offsets are truncated, and values are rounded to the nearest step.
        ratios, is_current = _get_step_ratios(precision, self._precision or precision), ~self._is_stale
        lower[is_current, -1] = -(ratios[-1] // 2)
        upper[is_current] = np.append(ratios[:-1] - 1, ratios[-1] // 2)
        weights, is_sent = self._term_weights[:, None], self._get_sent_leaves(precision)
        table_sum = TableSum((weights * lower)[is_sent], (weights * upper)[is_sent], weights[is_sent, 0])
        widths = self._get_square_widths(precision, self._term_weights)
        return PairedSum(table_sum, BigIntegerSum(widths + self._build_excess_code(precision).widths))

    def _convert_means(self, means: Array) -> tuple[Array, Array]:
        """Return the position and the value of each leaf, given its `means` in steps."""
        points = self.origin + self._corners * self.side + (means[:, :-1] + 0.5) * self._steps[:-1]
        return points, self.value_offset + means[:, -1] * self._steps[-1]

    def _build_cells(self, squares: list[int], excess_sums: Array) -> Cells:
        """Return the cells for the leaves' integer sums and their weighted `excess_sums`.

        `squares` is each column's sum of squares over the leaves in `_scatter_mask`.
        """
        sums, counts, has_scatter = self._sums, self.included_counts, self._scatter_mask
        weights = np.maximum(self._term_weights, 1)
        quotients, remainders = np.divmod(sums, weights[:, None])
        fractions = remainders / weights[:, None]
        points, values = self._convert_means(quotients + fractions)
        # Σ w q² − Σ S²/W, with the large terms in integers, since they nearly cancel.
        scatter = [
            square - compute_exact_dot(quotient, total + remainder) - remainder @ fraction
            for square, quotient, total, remainder, fraction in zip(
                squares,
                *(table[has_scatter].T for table in (quotients, sums, remainders, fractions)),
                strict=True,
            )
        ]
        # If every reading is stored several times, the copies are no further evidence.
        copy_count = gcd(int(np.gcd.reduce(np.column_stack([counts, sums]), axis=None)), *squares)
        unit_weight = np.ldexp(self._max_weight, -_WEIGHT_BITS) if self._weighting else 1.0
        return Cells(
            origin=self.origin,
            side=self.side,
            points=points,
            values=values + excess_sums / weights,
            counts=counts / copy_count,
            weights=np.ldexp(self._weight_sums / copy_count * unit_weight, -self._weight_shifts),
            weighting=self._weighting,
            scatter=np.maximum(np.array(scatter, float), 0) / copy_count * unit_weight * self._steps**2,
            steps=self._steps,
        ).select_rows(counts > 0)


def _get_step_ratios(precision: Precision, previous_precision: Precision) -> Integers:
    """Return how many steps of `precision` make one of `previous_precision`, per column."""
    position_bits = np.subtract(precision.position_bits, previous_precision.position_bits)
    return 1 << np.append(position_bits, previous_precision.value_exponent - precision.value_exponent).astype(
        np.int64
    )
