"""Each agent's review of its own readings against the total, and the further sums that revise them.

An agent subtracts its part from the summed cells, and so compares its readings with the others' in
private. One short vote shows whether any agent has found a spike or a fault. If so, the agents revise their
readings, and sum the leaves that have changed.
"""

from collections.abc import Callable
from copy import copy
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from ...protocols.core.requests import Talk
from ...protocols.encoding.integer_sums import BigIntegerSum
from ..learning.linalg.gram import Indices
from ..learning.maps.binning import Observations
from ..learning.maps.cells import Cells
from ..learning.maps.peaks import Mask
from .budget import SELECTION_BITS, MeteredSwarm
from .cell_tree import CellTree, Precision
from .fault_detection import Comparison, Fault
from .fault_review import FaultReview
from .reading_report import ReadingReport, find_causes
from .spike_screening import MIN_HAMPEL_COUNT, find_contradicted_readings, screen_crowded_cells

_MAX_SPIKE_FRACTION = 0.25  # of an agent's readings; more are one side of a disagreement
_VOTE_BITS = 48


class ReviewSettings(NamedTuple):
    """Which of its own readings an agent may revise."""

    screens_spikes: bool
    detects_faults: bool


NO_REVIEW = ReviewSettings(screens_spikes=False, detects_faults=False)


class ReviewOutcome(Struct, frozen=True):
    """What every member knows after the review."""

    faults: tuple[tuple[int, Fault], ...] = ()
    """Each faulty agent with its fault."""
    has_disagreement: bool = False
    """Whether some agents' readings contradict the others', but no majority shows which are right."""
    replaced_count: int = 0
    withdrawn_count: int = 0


class ReadingReview:
    """One agent's part in the review of the readings in `tree`, of which it has `readings`."""

    def __init__(
        self, swarm: MeteredSwarm, tree: CellTree, readings: Observations, settings: ReviewSettings
    ) -> None:
        self._swarm, self._tree, self._readings = swarm, tree, readings
        self._screens_spikes = settings.screens_spikes
        self._detects_faults = settings.detects_faults and len(swarm.swarm.members) > 1
        self._replaced_rows: Indices = np.empty(0, np.intp)
        self._replacements, self._replaced_count = np.empty(0), 0
        self._fault_review = FaultReview(swarm, tree, readings, settings.screens_spikes)

    def list_reserved_bit_counts(self) -> tuple[float, ...]:
        """Return the bits of the collectives that a budget must allow for, beside the sum of the cells."""
        votes = (_VOTE_BITS,) * (self._screens_spikes or self._detects_faults)
        # The count of the extremes is a collective of its own, whose bits the cells' estimate includes.
        return votes + (0,) * self._tree.summary.has_extremes

    def sum_screened_cells(self, precision: Precision) -> Talk[Cells]:
        """Return the first cells at `precision`, without the spikes that need no comparison with others."""
        tree = self._tree
        if self._screens_spikes and tree.crowded_count:
            self._replaced_rows, self._replacements = screen_crowded_cells(
                tree.values, self._readings.std, tree.leaf_indices
            )
            tree.values = tree.values.copy()
            tree.values[self._replaced_rows] = self._replacements
            yield from tree.exclude_isolated_extremes()
        return (yield from tree.sum_cells(precision))

    def revise_cells(self, cells: Cells, select_precision: Callable[[], Precision]) -> Talk[Cells]:
        """Return the first `cells` after all revisions.

        `select_precision` gives the precision for a new window of values.
        """
        tree, is_crowded = self._tree, self._tree.counts > 1
        if not ((self._screens_spikes and is_crowded.any()) or self._detects_faults):
            return cells
        is_included = yield from self._swarm.swarm.work(self._select_readings)
        comparison = Comparison(False)
        if self._detects_faults:
            comparison = yield from self._fault_review.compare_readings(cells)
        suspect_count, change_count = yield from self._sum_votes(comparison, is_included)
        if suspect_count:
            cells = yield from self._fault_review.revise_cells(
                cells, comparison, suspect_count, select_precision
            )
            is_included = yield from self._swarm.swarm.work(self._select_readings)
            _, change_count = yield from self._sum_votes(Comparison(False), is_included)
        if not change_count or not self._swarm.fits_budget(
            np.log2(2 * tree.counts[is_crowded]).sum(), SELECTION_BITS
        ):
            return cells
        is_stale = yield from tree.find_leaves(is_included != tree.is_included, is_crowded)
        snapshot = copy(tree)
        tree.revise_readings(tree.values, is_included, is_stale)
        if self._swarm.fits_budget(*tree.list_revision_bit_counts(tree.precision)):
            return (yield from tree.sum_cells(tree.precision))
        tree.restore_snapshot(snapshot)
        return cells

    def get_outcome(self) -> ReviewOutcome:
        withdrawn_count = int((self._tree.counts - self._tree.included_counts).sum())
        return ReviewOutcome(
            tuple(self._fault_review.faults.items()),
            self._fault_review.has_disagreement,
            self._replaced_count,
            withdrawn_count,
        )

    def build_report(self, cells: Cells, outlier_rows: list[int]) -> ReadingReport:
        """Return the local readings that are omitted from a map of `cells` without its `outlier_rows`."""
        tree = self._tree
        cell_indices = (np.cumsum(tree.included_counts > 0) - 1)[tree.leaf_indices]
        rows = np.flatnonzero(tree.is_included & np.isin(cell_indices, outlier_rows))
        rows = np.setdiff1d(rows, self._replaced_rows)
        is_cause = (tree.included_counts[tree.leaf_indices[rows]] == 1) | (tree.excesses[rows] != 0)
        tested_rows = rows[~is_cause]
        is_cause[~is_cause] = find_causes(
            cells, outlier_rows, cell_indices[tested_rows], tree.values[tested_rows]
        )
        withdrawn_rows = np.flatnonzero(~(tree.is_included | self._fault_review.is_left_out))
        return ReadingReport(
            replaced_rows=tuple(self._replaced_rows.tolist()),
            replacements=tuple(self._replacements.tolist()),
            withdrawn_rows=tuple(withdrawn_rows.tolist()),
            excluded_rows=tuple(rows[is_cause].tolist()),
            cell_mate_rows=tuple(rows[~is_cause].tolist()),
        )

    def _select_readings(self) -> Mask:
        """Return the mask of the local readings to include, given the others in their leaves and around."""
        tree, std = self._tree, self._readings.std
        is_included = tree.is_included.copy()
        if not self._screens_spikes or self._fault_review.is_left_out:
            return is_included
        cell_mate_means = tree.compute_cell_mate_means()
        # An included extreme is alone or has others near it, so the local fit tests it.
        is_tested = np.isfinite(cell_mate_means) & ~(is_included & (tree.excesses != 0))
        is_tested[self._replaced_rows] = False
        if is_tested.any():
            total, is_occupied = tree.get_leaf_sums()[0], tree.included_counts > 0
            points, values = tree.compute_means(total)
            is_included[is_tested] = ~find_contradicted_readings(
                tree.values[is_tested],
                None if std is None else std[is_tested],
                cell_mate_means[is_tested],
                (np.cumsum(is_occupied) - 1)[tree.leaf_indices[is_tested]],
                points[is_occupied] / tree.units,
                values[is_occupied],
                total.counts[is_occupied],
            )
        if self._fault_review.has_disagreement and np.sum(
            tree.is_included & ~is_included
        ) > _MAX_SPIKE_FRACTION * len(is_included):
            return is_included | tree.is_included
        return is_included

    def _sum_votes(self, comparison: Comparison, is_included: Mask) -> Talk[tuple[int, int]]:
        """Return how many members find themselves faulty, and how many have spikes to withdraw or readmit."""
        tree, member_bits = self._tree, len(self._swarm.swarm.members).bit_length()
        votes = [int(comparison.fault is not None), int((is_included != tree.is_included).any())]
        max_replaced_count = int(tree.counts[tree.counts >= MIN_HAMPEL_COUNT].sum())
        suspect_count, change_count, self._replaced_count = yield from self._swarm.allreduce(
            [*votes, len(self._replaced_rows)],
            BigIntegerSum([member_bits, member_bits, max_replaced_count.bit_length()]),
        )
        return suspect_count, change_count
