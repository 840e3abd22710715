"""Decides how far the swarm refines its cell tree, and with how many bits it sends each reading."""

from math import ceil, log2, prod

import numpy as np

from ...protocols.core.requests import Array, Talk
from ..learning.maps.cells import MIN_CELLS_PER_AXIS
from ..learning.maps.lattice import DEFAULT_SPACING
from .budget import SELECTION_BITS, MeteredSwarm
from .cell_tree import FINEST_PRECISION_BITS, CellTree, Precision
from .config import ModelConfig
from .lattice_planning import MIN_STEPS_PER_AXIS, get_target_box_count, interpolate_step
from .occupancy_tree import MAX_DIVISION_BITS
from .payloads import SMALL_SAMPLE_SIZE

DEFAULT_ROUNDING = 2.0**-7
"""The first step under `auto`: values to 1/16 of their standard deviation, and positions to 1/8 of a width.
Coarser positions cost up to 3% in RMSE, and coarser values often need a further sum."""
VALUE_STEP_RATIO, _POSITION_STEP_RATIO = 8, 16  # over `consensus.rounding`
MAX_QUANTIZATION_RATIO = 0.08
"""The largest ratio of the quantization's variance to the noise's. It adds 4% to `noise_std`."""
_HEAVY_TAIL_BITS = 3  # for the readings outside a heavy tail that no window separates
_EQUAL_VALUE_SCALE = 2.0**-8  # of their value, where the window has only equal readings: it resolves extremes
MAX_SUM_COUNT = 5  # the first, a finer lattice, and more bits for either
_SMALL_SAMPLE_BITS = 3  # per column: with few readings or bases, one near tie moves much of the map
_MIN_POSITION_BITS = 2  # under a budget: coarser centroids would degrade the map more than larger cells
_COLLECTIVE_ENTRY_COUNT = 128  # the counts that cost as much as the headers of one more collective
_MIN_GROWTH = 1.2  # of the occupied cells over two splits, below which the positions may all be resolved
_MAX_SCATTERED_FRACTION = 0.1  # of the cells and of the readings, which are then mostly at stations


class CellPlanner:
    """Refines `tree` toward a cell size, as far as the byte budget of `swarm` allows."""

    def __init__(self, swarm: MeteredSwarm, tree: CellTree, config: ModelConfig) -> None:
        self._swarm, self._tree, self._config = swarm, tree, config
        self._occupancy = [(float(tree.extent.max()) or 1.0, 1)]
        self._is_resolved = not tree.extent.any()
        self.is_budget_limited = False
        """Whether the budget has prevented or reduced a split."""

    def measure_width(self, max_bases: float) -> Talk[Array]:
        """Refine until the occupancy shows how wide `max_bases` bases would be, and return that per axis."""
        tree = self._tree
        target_count = get_target_box_count(tree.summary.reading_count, max_bases)
        while len(tree.counts) < target_count and not self._is_resolved:
            factors = self._plan_factors(np.full(len(tree.side), tree.side.max() / 2**8), is_final=False)
            if not (yield from self._split_within_budget(factors, tree.side.max() / max(factors))):
                break
            self._is_resolved = yield from self._are_positions_resolved()
        if self._is_resolved:
            target_count = get_target_box_count(len(tree.counts), max_bases)
        step = interpolate_step(self._occupancy, target_count, tree.extent)
        steps = np.where(tree.extent > 0, np.minimum(step, tree.extent / MIN_STEPS_PER_AXIS), step)
        return np.asarray(steps / DEFAULT_SPACING)

    def refine_to_side(self, side: Array, width: Array) -> Talk[None]:
        """Refine until the cells are about `side` across, or as configured, for bases of `width`."""
        tree, divisions = self._tree, self._config.cell_divisions
        side = tree.extent / divisions if divisions else np.minimum(side, tree.extent / MIN_CELLS_PER_AXIS)
        while divisions or (tree.crowded_count and not self._is_resolved):
            factors = self._plan_factors(np.where(side > 0, side, np.inf), is_final=True)
            if not (yield from self._split_within_budget(factors, width)):
                break

    def get_initial_precision(self, width: Array | float, factors: tuple[int, ...] = ()) -> Precision:
        """Return the precision for bases of `width`, after any split by `factors`."""
        rounding, summary = self._config.payload.cell_rounding, self._tree.summary
        step = DEFAULT_ROUNDING if rounding in ("auto", 0) else float(rounding)
        value_std = float(summary.std[-1] or _EQUAL_VALUE_SCALE * abs(summary.mean[-1])) or 1.0
        sides = self._tree.side / (factors or 1)
        with np.errstate(divide="ignore"):
            position_bits = np.ceil(np.log2(sides / (_POSITION_STEP_RATIO * step * width)) - 0.5).clip(0)
        # A step over the standard deviation could round all readings to one value, with no error to show it.
        value_exponent = round(log2(min(VALUE_STEP_RATIO * step, 1) * value_std))
        if rounding == "auto":
            value_exponent -= _HEAVY_TAIL_BITS * summary.has_heavy_tail + summary.has_moderate_tail
        precision = Precision(tuple(position_bits.astype(int).tolist()), value_exponent)
        return self._tree.limit_precision(precision.add_bits(FINEST_PRECISION_BITS * (rounding == 0)))

    def select_precision(self, width: Array, sample_size: int) -> Precision:
        """Return `get_initial_precision(width)`, with fewer position bits if the budget requires that.

        It has more bits if `sample_size`, the number of readings or bases, is small.
        """
        precision = self.get_initial_precision(width)
        while max(precision.position_bits) > _MIN_POSITION_BITS and not self._swarm.fits_budget(
            self._tree.estimate_sum_bits(precision), SELECTION_BITS
        ):
            max_bits = max(precision.position_bits) - 1
            position_bits = tuple(min(bits, max_bits) for bits in precision.position_bits)
            precision = Precision(position_bits, precision.value_exponent)
        return self.add_precision(precision, _SMALL_SAMPLE_BITS * (sample_size < SMALL_SAMPLE_SIZE))

    def add_precision(self, precision: Precision, bit_count: int) -> Precision:
        """Return `precision` with up to `bit_count` more bits, as far as the budget and 64 bits allow."""
        for extra_bits in range(bit_count * (self._config.payload.cell_rounding == "auto"), 0, -1):
            finer_precision = self._tree.limit_precision(precision.add_bits(extra_bits))
            if self._swarm.fits_budget(self._tree.estimate_sum_bits(finer_precision), SELECTION_BITS):
                return finer_precision
        return precision

    def _plan_factors(self, side: Array, is_final: bool) -> tuple[int, ...]:
        """Return the factor per axis of the next split toward cells of `side`.

        The longest sides are split first. Halvings are combined while their counts cost less than another
        collective. If `is_final`, one split may be ternary.
        """
        tree = self._tree
        factors = np.ones(len(side), np.int64)
        while True:
            ratios = tree.side / factors / side * (tree.divisions * factors < 2**MAX_DIVISION_BITS)
            is_split = (ratios > 2**0.5) & (ratios > ratios.max() / 2**0.5)
            # 2.45 and 3.46 are the geometric means of 2, 3 and 4.
            is_ternary = is_final & (ratios > 2.45) & (ratios < 3.46) & (tree.divisions * factors % 3 > 0)
            extra_factors = np.where(is_split, np.where(is_ternary, 3, 2), 1)
            entry_count = max(tree.crowded_count, 1) * int((factors * extra_factors).prod())
            if not is_split.any() or (factors.max() > 1 and entry_count > _COLLECTIVE_ENTRY_COUNT):
                return tuple(factors.tolist())
            factors *= extra_factors

    def _split_within_budget(self, factors: tuple[int, ...], width: Array | float) -> Talk[bool]:
        """Split by `factors`, or by less if the sum for bases of `width` would then exceed the budget.

        Returns whether it split.
        """
        tree = self._tree
        while prod(factors) > 1:
            precision = self.get_initial_precision(np.maximum(width, tree.side / factors), factors)
            bit_counts = tree.estimate_split_bits(factors), tree.estimate_sum_bits(precision, factors)
            if self._swarm.fits_budget(*bit_counts, SELECTION_BITS):
                yield from tree.split_leaves(factors)
                long_sides = tree.side[tree.side >= tree.side.max() / 2]
                self._occupancy.append((float(np.exp(np.log(long_sides).mean())), len(tree.counts)))
                return True
            self.is_budget_limited = True
            max_factor_axis = factors.index(max(factors))
            factors = tuple(ceil(f / 2) if axis == max_factor_axis else f for axis, f in enumerate(factors))
        return False

    def _are_positions_resolved(self) -> Talk[bool]:
        """Return whether further splits would separate few readings, because their positions repeat."""
        tree, (side, leaf_count) = self._tree, self._occupancy[-1]
        coarser_counts = [
            cell_count for coarser_side, cell_count in self._occupancy if coarser_side > 3 * side
        ]
        if not coarser_counts or leaf_count >= _MIN_GROWTH * coarser_counts[-1]:
            return False
        if 2 * tree.crowded_count < leaf_count and leaf_count > _COLLECTIVE_ENTRY_COUNT / 8:
            return True
        final_bits = tree.estimate_sum_bits(self.get_initial_precision(side))
        if not self._swarm.fits_budget(final_bits, final_bits, SELECTION_BITS):
            return False
        # Cells that do not divide are either stations or distant sites. Only a site's positions scatter.
        is_scattered = yield from tree.find_scattered_leaves()
        fractions = is_scattered.mean(), tree.counts[is_scattered].sum() / tree.counts.sum()
        return bool(max(fractions) < _MAX_SCATTERED_FRACTION)


def get_cell_rounding(rounding: float | str, tree: CellTree) -> float:
    """Return the `consensus.rounding` that gives at least the precision of the last sum of `tree`."""
    if not isinstance(rounding, str):
        return rounding
    value_std, value_step = tree.summary.std[-1], 2.0**tree.precision.value_exponent
    relative_step = value_step / (VALUE_STEP_RATIO * value_std) if value_std else DEFAULT_ROUNDING
    return float(min(2.0 ** round(np.log2(relative_step)), DEFAULT_ROUNDING))


def get_extra_bit_count(quantization_variance: float, noise_variance: float) -> int:
    """Return the further bits per reading that bring `quantization_variance` well below `noise_variance`.

    A fitted noise includes the quantization's, so the field's own may be far smaller.
    """
    if quantization_variance <= MAX_QUANTIZATION_RATIO * noise_variance:
        return 0
    field_noise = max(
        noise_variance - 2 * quantization_variance, max(noise_variance, quantization_variance) / 2**8
    )
    return ceil(log2(2 * quantization_variance / (MAX_QUANTIZATION_RATIO * field_noise)) / 2)
