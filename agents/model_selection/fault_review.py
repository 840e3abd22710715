"""The sums by which a swarm confirms that some agents are faulty, and corrects or omits their readings."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from math import log2

import numpy as np

from ...protocols.core.errors import Refusal
from ...protocols.core.requests import Array, Talk
from ...protocols.encoding.integer_sums import BigIntegerSum
from ...protocols.encoding.struct_codec import decode_struct, encode_struct
from ..learning.maps.binning import Observations
from ..learning.maps.cells import Cells
from ..learning.maps.neighbours import find_nearest_rows
from ..learning.maps.peaks import Mask
from .budget import MeteredSwarm
from .cell_samples import split_samples
from .cell_tree import CellTree, Precision
from .data_summary import resummarize_values
from .fault_detection import MIN_WITNESS_COUNT, Comparison, Fault, compare_with_others, limit_estimated_noise

_MIN_WITNESS_FRACTION = 1 / 3  # of the cells around the suspects'; adjacent territories have about a tenth
_FRACTION_LEVELS = 4095  # which resolves one member's fraction among a thousand
_MAX_SUSPENSION_COUNT = 3  # each removes the faults that hid smaller ones
_ERROR_LEVELS_PER_OCTAVE, _MAX_ERROR_LEVEL = 8, 255
_FAULT_BITS = 8 * 28  # an encoded `Fault` with every digit of its offset
_RING_COUNT = 8


class FaultReview:
    """One agent's part in the fault tests on `tree`, of which it has `readings`."""

    def __init__(
        self, swarm: MeteredSwarm, tree: CellTree, readings: Observations, screens_spikes: bool
    ) -> None:
        self._swarm, self._tree, self._readings, self._screens_spikes = swarm, tree, readings, screens_spikes
        self.faults: dict[int, Fault] = {}
        self.has_disagreement = False

    @property
    def is_left_out(self) -> bool:
        """Whether this agent has a fault that cannot be corrected."""
        fault = self.faults.get(self._swarm.swarm.me)
        return fault is not None and not fault.is_correctable

    def revise_cells(
        self,
        cells: Cells,
        comparison: Comparison,
        suspect_count: int,
        select_precision: Callable[[], Precision],
    ) -> Talk[Cells]:
        """Return `cells` without the confirmed faults, after `suspect_count` members failed their test."""
        revised_cells = yield from self._resolve_faults(cells, comparison, select_precision)
        if self.has_disagreement and suspect_count > MIN_WITNESS_COUNT:
            # A robot with over half of the weight in shared cells makes all others look worse than itself.
            fractions = self._tree.get_local_fractions()
            if 2 * np.sum((fractions > 0.5) & (fractions < 1)) <= np.count_nonzero(fractions):
                comparison = comparison._replace(fault=None)
            revised_cells = yield from self._resolve_faults(cells, comparison, select_precision)
            self.has_disagreement = revised_cells is None
        return revised_cells or cells

    def compare_readings(self, cells: Cells, initial_points: Array | None = None) -> Talk[Comparison]:
        """Return the test of all local readings against the other members' part of `cells`.

        `initial_points` is as in `compare_with_others`.
        """
        if not len(self._tree.values):
            return Comparison(False)

        def compare_samples() -> Comparison:
            local, others = split_samples(self._tree, self._readings, cells)
            if self._readings.std is None:
                residuals = self._tree.values - self._tree.compute_cell_mate_means()
                local, others = limit_estimated_noise(local, others, cells, residuals[np.isfinite(residuals)])
            return compare_with_others(local, others, initial_points)

        return (yield from self._swarm.swarm.work(compare_samples))

    def _resolve_faults(
        self, cells: Cells, comparison: Comparison, select_precision: Callable[[], Precision]
    ) -> Talk[Cells | None]:
        """Return the cells with each confirmed fault corrected or left out, or None if none is confirmed.

        One robot's fault distorts the test of every other. So the worst suspects suspend their readings, and
        every member repeats its test against the rest.
        """
        tree, me, members = self._tree, self._swarm.swarm.me, self._swarm.swarm.members
        snapshot, is_vacated = copy(tree), np.zeros(len(tree.counts), bool)
        suspects: list[int] = []
        initial_points = (
            split_samples(tree, self._readings, cells)[1].points if comparison.is_interleaved else None
        )
        for remaining_count in reversed(range(_MAX_SUSPENSION_COUNT + 1)):
            ranking = yield from self._rank_suspects(Comparison(False) if me in suspects else comparison)
            new_suspects = ranking[: (len(members) - 1) // 2 - len(suspects)] if remaining_count else []
            if not new_suspects:
                break
            suspects += new_suspects
            is_stale = yield from tree.find_leaves(
                np.full(len(tree.values), me in new_suspects), tree.counts > 0
            )
            is_vacated |= is_stale
            is_included = tree.is_included & (me not in suspects)
            cells = yield from self._revise_agents(
                tree.values, is_included, is_stale, me not in suspects, select_precision
            )
            comparison = yield from self.compare_readings(cells, initial_points)
        is_confirmed, self.has_disagreement = False, True
        if suspects and not ranking:
            has_fault, has_majority = yield from self._sum_retest_results(comparison, is_vacated)
            is_confirmed, self.has_disagreement = has_fault and has_majority, has_fault and not has_majority
        if not is_confirmed:
            tree.restore_snapshot(snapshot)
            return None
        self.faults = faults = yield from self._gather_faults(suspects, comparison.fault)
        if all(agent in faults and not faults[agent].is_correctable for agent in suspects):
            return cells
        values = faults[me].correct_values(tree.values) if me in faults else tree.values
        is_included = tree.is_included | (me in suspects and not self.is_left_out)
        return (
            yield from self._revise_agents(
                values, is_included, is_vacated, not self.is_left_out, select_precision
            )
        )

    def _rank_suspects(self, comparison: Comparison) -> Talk[list[int]]:
        """Return the members with a fault and at least half the largest error, from the largest down."""
        members, levels = self._swarm.swarm.members, np.zeros(len(self._swarm.swarm.members), np.int64)
        if comparison.fault:
            step_count = comparison.median_error / 2.0**self._tree.precision.value_exponent
            level = _ERROR_LEVELS_PER_OCTAVE * log2(1 + step_count)
            levels[members.index(self._swarm.swarm.me)] = np.clip(level, 1, _MAX_ERROR_LEVEL)
        levels = yield from self._swarm.sum_counts(levels, _MAX_ERROR_LEVEL)
        min_level = max(int(levels.max()) - _ERROR_LEVELS_PER_OCTAVE, 1)
        return [members[index] for index in np.argsort(-levels, kind="stable") if levels[index] >= min_level]

    def _sum_retest_results(self, comparison: Comparison, is_vacated: Mask) -> Talk[tuple[bool, bool]]:
        """Return whether any suspect still fails, and whether witnesses cover the leaves `is_vacated`.

        A witness is a member in or beside those leaves whose interleaved readings pass the test.
        """
        tree, swarm = self._tree, self._swarm.swarm
        leaves = np.flatnonzero(tree.included_counts)
        rings = find_nearest_rows(tree.centres[leaves], tree.centres[is_vacated], _RING_COUNT)
        fraction = float(tree.get_local_fractions()[rings].mean()) * comparison.is_interleaved
        member_bits = len(swarm.members).bit_length()
        fault_count, witness_count, witness_levels = yield from self._swarm.allreduce(
            [int(comparison.fault is not None), int(fraction > 0), round(_FRACTION_LEVELS * fraction)],
            BigIntegerSum([member_bits, member_bits, (2 * _FRACTION_LEVELS).bit_length()]),
        )
        return fault_count > 0, (
            witness_count >= MIN_WITNESS_COUNT and witness_levels >= _MIN_WITNESS_FRACTION * _FRACTION_LEVELS
        )

    def _gather_faults(self, suspects: list[int], fault: Fault | None) -> Talk[dict[int, Fault]]:
        """Return the `fault` of each of `suspects` that has one."""
        # The first byte is a length, and so never 0.
        code = int.from_bytes(encode_struct(fault)) if fault else 0
        codes = yield from self._swarm.allreduce(
            [code * (agent == self._swarm.swarm.me) for agent in suspects],
            BigIntegerSum([_FAULT_BITS] * len(suspects)),
        )
        return {
            agent: decode_struct(code.to_bytes(-(-code.bit_length() // 8)), Fault)
            for agent, code in sorted(zip(suspects, codes, strict=True))
            if code
        }

    def _revise_agents(
        self,
        values: Array,
        is_included: Mask,
        is_stale: Mask,
        is_trusted: bool,
        select_precision: Callable[[], Precision],
    ) -> Talk[Cells]:
        """Return the cells after a revision of whole agents, as in `CellTree.revise_readings`.

        If the values of the members for which `is_trusted` is true need a new window, every leaf is summed.
        """
        tree, swarm, precision = self._tree, self._swarm, self._tree.precision
        tree.revise_readings(values, is_included, is_stale)
        previous, trusted_values = tree.summary, values[: len(values) * is_trusted]
        summary = yield from resummarize_values(swarm, trusted_values, previous)
        is_beyond = np.abs(values) > previous.max_magnitude if previous.has_extremes else tree.excesses != 0
        (beyond_count,) = yield from swarm.sum_counts(
            np.array([is_trusted * is_beyond.sum()]), previous.reading_count
        )
        if beyond_count or summary.std[-1] < previous.std[-1] / 2:
            tree.replace_window(summary)
            precision = select_precision()
        else:
            tree.summary = replace(
                previous, has_negative=summary.has_negative, zero_fraction=summary.zero_fraction
            )
        if not swarm.fits_budget(*(bit_counts := tree.list_revision_bit_counts(precision))):
            raise Refusal(
                "An agent's readings contradict the others', and consensus.max_bytes leaves too few bytes to "
                f"revise them. Set basis.cells = {tree.divisions.tolist()} with a budget of "
                f"{2 * swarm.estimate_min_budget(*bit_counts):.0f}, or set estimator.detect_faults = false."
            )
        if self._screens_spikes:
            yield from tree.exclude_isolated_extremes()
        return (yield from tree.sum_cells(precision))
