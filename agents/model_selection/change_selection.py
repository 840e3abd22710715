"""The sums by which a swarm maps a field that changes: a first look, and then its cells with a time axis."""

from dataclasses import replace
from functools import partial
from math import ceil, log2, log10
from typing import NoReturn

import numpy as np
from msgspec import structs

from ...protocols.core.errors import Refusal
from ...protocols.core.requests import Array, Talk
from ...protocols.encoding.integer_sums import BigIntegerSum
from ...protocols.encoding.struct_codec import encode_struct
from ..learning.maps.binning import Observations
from ..learning.maps.cells import Cells
from .budget import SELECTION_BITS, MeteredSwarm, broadcast_selection
from .cell_plan import CellPlan, SelectedMap
from .cell_planning import CellPlanner, get_cell_rounding
from .cell_tree import CellTree, Precision
from .change_detection import (
    CHANGE_STATISTIC_DEGREES,
    MAX_RESIDUAL,
    compute_bin_scatter,
    compute_change_statistics,
    find_used_statistics,
    fit_static_model,
    select_bin_level,
    shows_change,
)
from .changing_fit import ChangeSelection, build_changing_model, select_change
from .config import ModelConfig
from .data_summary import DataSummary, summarize_data
from .local_fit import SelectionInput, get_initial_weighting
from .reading_review import ReadingReview, ReviewSettings

MAX_CELL_COUNT = 30_000
"""Time bins stay wide enough for about so many cells, which an agent fits in under a minute."""
FIRST_LOOK_BIT_COUNTS = 400, 400, 400, 400, 400, 4000
"""About those of the first look's collectives, for which a budget keeps bytes in reserve."""
_FINAL_BIT_COUNTS = 2000, *[80] * 4  # the same for the selection, and the first and the last time
_RESIDUAL_BITS, _TERM_BITS = 12, 15  # a residual's resolution below the values' std, and its size in all
_TIME_WIDTH_FRACTION = 1 / 64  # of the survey: the widest temporal basis that times are quantized for
_EXTRA_VALUE_BITS = 2  # beyond a static map's first sum, so that no second sum and fit are needed
_TIME_UNIT_S = 1024.0  # in which a Unix time is no extreme value to `summarize_data`
_TIME_BITS = 44  # of the survey's duration: a millisecond in 500 years


class ChangeSelector:
    """One agent's part in testing `readings` for change, and in mapping it.

    `static_tree` has summed those readings without their times, for bases of `width`.
    """

    def __init__(
        self,
        swarm: MeteredSwarm,
        readings: Observations,
        config: ModelConfig,
        review_settings: ReviewSettings,
        static_tree: CellTree,
        width: Array,
    ) -> None:
        self._swarm, self._readings, self._review_settings = swarm, readings, review_settings
        self._config = replace(config, cell_divisions=None)
        self._static_tree, self._width, summary = static_tree, width, static_tree.summary
        self._value_std = float(summary.std[-1]) or summary.max_magnitude or 1.0
        assert readings.times is not None
        self._times = readings.times
        self._has_long_bins = False
        """Whether the budget has prevented the time bins that the map needs."""

    def select_map(self, static_cells: Cells, is_budget_limited: bool) -> Talk[SelectedMap | None]:
        """Return the changing map, or None if the first look or the evidence shows a static field."""
        swarm, times = self._swarm, self._times[:, None]
        # As values, the times get a window that leaves out a few from a wrong clock.
        time_window = yield from summarize_data(
            swarm, Observations(times[:, :0], self._times / _TIME_UNIT_S), separates_extremes=True
        )
        if not time_window.std[0]:
            return None
        statistics = yield from self._sum_change_statistics(static_cells, time_window)
        if not shows_change(statistics, static_cells.are_stations):
            return None
        if is_budget_limited:
            self._reject_budget()
        time_summary = yield from summarize_data(swarm, Observations(times, np.zeros(len(times))))
        bin_level = yield from self._select_bin_level(time_summary, statistics)
        tree, review, cells = yield from self._sum_timed_cells(time_summary, bin_level)
        problem = SelectionInput(
            cells, self._config, tree.summary.has_negative, 0, zero_fraction=tree.summary.zero_fraction
        )
        swarm.reserved_bit_counts = ()
        selection, _ = yield from broadcast_selection(
            swarm.swarm,
            lambda: (select_change(problem, tree.extent[-1] / 2**bin_level), None),
            ChangeSelection,
        )
        swarm.record_message(max(SELECTION_BITS, 4 * len(encode_struct(selection))))
        if not selection.products:
            if self._has_long_bins:
                self._reject_budget()
            return None
        cell_times, margin = cells.points[:, -1], float(cells.steps[-2])
        first_time = -(
            yield from self._sum_maximum(-self._times, -cell_times.min() - margin, tree.extent[-1])
        )
        last_time = yield from self._sum_maximum(self._times, cell_times.max() - margin, tree.extent[-1])
        model = structs.replace(
            build_changing_model(problem, selection, (first_time + 0.0, last_time)),
            rounding=get_cell_rounding(self._config.payload.cell_rounding, tree),
        )
        predictor = yield from swarm.swarm.run_shared_task(
            lambda: model.build_predictor(model.compute_cell_statistics(cells))
        )
        return SelectedMap(
            predictor,
            partial(predictor.compute_cell_statistics, replace(cells, fractions=tree.get_local_fractions())),
            CellPlan(tree.splits, tree.precision, tree.summary, review.get_outcome(), self._has_long_bins),
            review.build_report(cells, selection.outlier_rows),
        )

    def _reject_budget(self) -> NoReturn:
        """Raise `Refusal`. It names no minimum, since the static cells take more of a larger budget."""
        raise Refusal(
            f"The field changes with time, and consensus.max_bytes = {self._config.payload.max_bytes:g} "
            "leaves too few bytes for the times. Raise it, or add --time none for a map of the average."
        )

    def _get_time_fractions(self, time_summary: DataSummary, unit_s: float = 1.0) -> Array:
        """Return the local times, from 0 to 1 between the bounds of `time_summary`, which are in `unit_s`."""
        lower, upper = time_summary.lower[0], time_summary.upper[0]
        return np.asarray((self._times / unit_s - lower) / (upper - lower)).clip(0, np.nextafter(1, 0))

    def _sum_change_statistics(self, cells: Cells, time_window: DataSummary) -> Talk[Array]:
        """Return the sum of the members' statistics of their residuals from the static `cells`."""
        model = yield from self._swarm.swarm.run_shared_task(partial(fit_static_model, cells))
        fractions = self._get_time_fractions(time_window, _TIME_UNIT_S)
        statistics = yield from self._swarm.swarm.work(
            partial(compute_change_statistics, cells, model, self._readings, fractions, self._value_std)
        )
        is_used = find_used_statistics(cells)
        statistics[is_used] = yield from self._sum_terms(
            statistics[is_used], CHANGE_STATISTIC_DEGREES[is_used]
        )
        return statistics

    def _sum_terms(self, sums: Array, degrees: np.ndarray) -> Talk[Array]:
        """Return the total of `sums`, each of at most one product of `degrees` residuals per reading."""
        widths = self._static_tree.summary.reading_count.bit_length() + _TERM_BITS * degrees
        integers = list(map(round, np.ldexp(sums, _RESIDUAL_BITS * degrees).tolist()))
        total = yield from self._swarm.allreduce(integers, BigIntegerSum(widths.tolist()))
        return np.ldexp(np.array(total, float), -_RESIDUAL_BITS * degrees)

    def _sum_maximum(self, times: Array, lower_bound: float, duration: float) -> Talk[float]:
        """Return the maximum of all members' `times`, which is under `duration` above `lower_bound`.

        A maximum cannot be masked. So the bound rises to the mean of the times above it, until it stays.
        """
        unit = 2.0 ** (ceil(log2(duration)) - _TIME_BITS)
        offsets = np.rint((times[times >= lower_bound] - lower_bound) / unit).astype(np.int64).tolist()
        count_bits, bound = self._static_tree.summary.reading_count.bit_length(), 0
        while True:
            offsets = [offset for offset in offsets if offset >= bound]
            count, total = yield from self._swarm.allreduce(
                [len(offsets), sum(offsets)], BigIntegerSum([count_bits, count_bits + _TIME_BITS + 1])
            )
            if total == count * bound or not self._swarm.fits_budget(*_FINAL_BIT_COUNTS[-2:]):
                return round(float(lower_bound + unit * bound), -ceil(log10(4 * unit)))
            bound = -(-total // count)

    def _select_bin_level(self, time_summary: DataSummary, statistics: Array) -> Talk[int]:
        """Return how often to halve the survey for a time bin.

        A member's scatter shows no change beyond its own time span. So if the members measure one after
        another, as with a file per day, a bin is at most their mean span or their share of the survey.
        """
        summary, fractions = self._static_tree.summary, self._get_time_fractions(time_summary)
        scores = (self._readings.values - summary.mean[-1]) / self._value_std
        scatter = compute_bin_scatter(
            scores.clip(-MAX_RESIDUAL, MAX_RESIDUAL), self._static_tree.leaf_indices, fractions
        )
        total = yield from self._sum_terms(
            np.append(scatter, len(fractions) and len(fractions) * np.ptp(fractions)),
            np.append(np.repeat([0, 2, 0], scatter.shape[1]), 1),
        )
        max_bin_fraction = max(total[-1] / summary.reading_count, 1 / len(self._swarm.swarm.members))
        return max(
            select_bin_level(total[:-1].reshape(scatter.shape), statistics), ceil(-log2(max_bin_fraction))
        )

    def _sum_timed_cells(
        self, time_summary: DataSummary, bin_level: int
    ) -> Talk[tuple[CellTree, ReadingReview, Cells]]:
        """Return the tree with a time axis that is halved `bin_level` times, its review, and its cells."""
        swarm, config, static_tree = self._swarm, self._config, self._static_tree
        summary, readings = static_tree.summary.append_axis(time_summary), self._readings.with_time_axis()
        tree = CellTree(swarm, readings, summary, get_initial_weighting(summary.typical_std, config))
        planner = CellPlanner(swarm, tree, config)
        review = ReadingReview(swarm, tree, readings, self._review_settings)
        swarm.reserved_bit_counts = review.list_reserved_bit_counts() + _FINAL_BIT_COUNTS
        duration = float(tree.extent[-1])
        width = np.append(self._width, duration * min(2.0 ** (2 - bin_level), _TIME_WIDTH_FRACTION))
        level = 0
        while level < bin_level and tree.crowded_count and len(tree.counts) < MAX_CELL_COUNT / 1.5:
            # Each halving at most doubles the cells.
            cell_count = max(len(tree.counts), len(static_tree.counts))
            level = min(bin_level, level + max(int(np.log2(MAX_CELL_COUNT / cell_count)), 1))
            side = np.append(static_tree.side.clip(self._width / 4, self._width), duration * 2.0**-level)
            yield from planner.refine_to_side(side, width)
        # The review takes the survey's duration for as long a distance as its extent.
        tree.unit_ratios[-1] = tree.divisions[-1] / tree.divisions[:-1].max()

        def select_precision() -> Precision:
            precision = planner.select_precision(width, summary.reading_count)
            extra_bits = _EXTRA_VALUE_BITS * (config.payload.cell_rounding == "auto")
            finer_precision = Precision(precision.position_bits, precision.value_exponent - extra_bits)
            fits_budget = swarm.fits_budget(tree.estimate_sum_bits(finer_precision), SELECTION_BITS)
            return tree.limit_precision(finer_precision) if fits_budget else precision

        if not swarm.fits_budget(tree.estimate_sum_bits(precision := select_precision()), SELECTION_BITS):
            self._reject_budget()
        self._has_long_bins = planner.is_budget_limited
        if self._has_long_bins:  # in which change would look like faults
            review = ReadingReview(
                swarm, tree, readings, self._review_settings._replace(detects_faults=False)
            )
        swarm.reserved_bit_counts = _FINAL_BIT_COUNTS
        cells = yield from review.sum_screened_cells(precision)
        return tree, review, (yield from review.revise_cells(cells, select_precision))
