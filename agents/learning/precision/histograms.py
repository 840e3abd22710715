"""Global histograms of each column, refined adaptively by sums of counts.

The bin edges start from a fixed grid, and each round divides some bins into `BRANCHING_FACTOR` parts. Edges
thus depend only on earlier counts, and no reading is ever selected or sent. They are computed on *keys*, the
signed bit patterns of floats, which are linear within a binade and logarithmic across binades.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from .collectives import Collective, Communicator, Integers
from .layout import Array, Indices

BRANCHING_FACTOR = 8
"""More parts would save rounds, but cost bytes and locate a reading more finely than the search needs."""
_BINADE = 1 << 52
"""The difference between the keys of x and 2x."""
_UNIT_KEY, _INFINITY_KEY = 1023 * _BINADE, 2047 * _BINADE
_INITIAL_EDGES = np.array([-np.inf, -16, -1, 0, 1, 16, 256, 4096, np.inf])
"""Readings in common units need one or two further rounds, and any others a few more."""


@dataclass(frozen=True)
class Histogram:
    """The global counts of one column. Bin i is the interval [`edges[i]`, `edges[i + 1]`)."""

    edges: Array
    ranks: Integers
    """The number of readings below each edge."""

    @property
    def total(self) -> int:
        """The number of readings."""
        return int(self.ranks[-1])

    @cached_property
    def quartile_bins(self) -> Indices:
        """The indices of the bins that contain the lower and the upper quartile."""
        offset = (self.total - 1) // 4
        return np.searchsorted(self.ranks, [offset, self.total - 1 - offset], "right") - 1

    @property
    def min_interquartile_range(self) -> float:
        """The distance between the quartiles' bins, which is a lower bound on the interquartile range."""
        lower, upper = self.quartile_bins
        return float(self.edges[upper]) - float(self.edges[lower + 1]) if upper > lower else 0.0

    def get_width(self, bin_index: int) -> float:
        """Return the width of bin `bin_index`."""
        return float(self.edges[bin_index + 1]) - float(self.edges[bin_index])

    def estimate_quartiles(self) -> tuple[float, float]:
        """Return the interpolated quartiles. If they are tied, both are exactly that value."""
        lower, upper = self.quartile_bins
        if not self.min_interquartile_range:
            tied_value = float(self.edges[upper])
            return (tied_value, tied_value) if abs(_to_key(tied_value)) > _BINADE else (0.0, 0.0)
        offset = (self.total - 1) // 4 + 0.5
        return self._interpolate_value(lower, offset), self._interpolate_value(upper, self.total - offset)

    def _interpolate_value(self, bin_index: int, rank: float) -> float:
        """Return the value of `rank` if the readings of bin `bin_index` were uniformly distributed."""
        lower_rank, upper_rank = self.ranks[bin_index : bin_index + 2].tolist()
        return float(
            self.edges[bin_index]
            + self.get_width(bin_index) * ((rank - lower_rank) / (upper_rank - lower_rank))
        )


def sort_columns(rows: Array) -> list[Array]:
    """Return each column of `rows` in ascending order, without its missing values."""
    present_counts = np.count_nonzero(~np.isnan(rows), axis=0)
    return [
        column[:reading_count]
        for column, reading_count in zip(np.sort(rows.T, axis=1), present_counts, strict=True)
    ]


def locate_quartiles(
    communicator: Communicator, sorted_columns: list[Array], present_counts: Integers
) -> Collective[list[Histogram]]:
    """Return histograms in which no quartile's bin is wider than the interquartile range.

    `sorted_columns` are this worker's readings, and `present_counts` their global counts. If both quartiles
    of a column are the same value, that value is found exactly.
    """
    histograms = [
        Histogram(_INITIAL_EDGES[[0, -1]], np.array([0, reading_count])) for reading_count in present_counts
    ]
    # Each round resolves three bits of a key, or multiplies the range of its exponent by eight.
    return (yield from refine_histograms(communicator, sorted_columns, histograms, _select_quartile_bins, 32))


def refine_histograms(
    communicator: Communicator,
    sorted_columns: list[Array],
    histograms: list[Histogram],
    select_bins: Callable[[Histogram], Sequence[int]],
    max_rounds: int,
) -> Collective[list[Histogram]]:
    """Divide the bins that `select_bins` returns for each histogram, until none is left or `max_rounds`."""
    for _ in range(max_rounds):
        splits = yield from communicator.run_shared_task(partial(_plan_splits, histograms, select_bins))
        if not len(splits.edges):
            break
        local_counts = yield from communicator.run_local_task(partial(splits.count_readings, sorted_columns))
        upper = np.broadcast_to(splits.bin_counts[:, None], local_counts.shape)
        counts = yield from communicator.sum_integers(local_counts, 0, upper)
        histograms = yield from communicator.run_shared_task(partial(splits.insert_edges, histograms, counts))
    return histograms


def remove_readings(
    communicator: Communicator, histograms: list[Histogram], sorted_columns: list[Array]
) -> Collective[list[Histogram]]:
    """Return `histograms` without every worker's readings in `sorted_columns`."""
    bin_counts = np.concatenate([np.diff(histogram.ranks) for histogram in histograms])[:, None]
    pairs = zip(sorted_columns, histograms, strict=True)
    local_counts = np.concatenate([np.diff(np.searchsorted(x, histogram.edges)) for x, histogram in pairs])
    is_occupied = bin_counts[:, 0] > 0
    bin_counts[is_occupied] -= yield from communicator.sum_integers(
        local_counts[is_occupied, None], 0, bin_counts[is_occupied]
    )
    offsets = np.cumsum([len(histogram.edges) - 1 for histogram in histograms[:-1]], dtype=np.intp)
    return [
        Histogram(histogram.edges, np.append(0, counts.cumsum()))
        for histogram, counts in zip(histograms, np.split(bin_counts, offsets), strict=True)
    ]


@dataclass(frozen=True)
class _Splits:
    """The bins that one round divides. Each array has one row per bin."""

    columns: list[int]
    edges: Array
    """The bin's lower edge, followed by its new inner edges."""
    lower_ranks: Integers
    bin_counts: Integers

    def count_readings(self, sorted_columns: list[Array]) -> Integers:
        """Return the number of local readings in each part of each bin, except its last part."""
        pairs = zip(self.columns, self.edges, strict=True)
        return np.diff([sorted_columns[column].searchsorted(edges) for column, edges in pairs])

    def insert_edges(self, histograms: list[Histogram], counts: Integers) -> list[Histogram]:
        """Return `histograms` with the new edges, given `counts`, the global sum of `count_readings`."""
        # Under an inexact protocol, the parts may add up to more than their bin.
        ranks = self.lower_ranks[:, None] + np.minimum(counts.cumsum(axis=1), self.bin_counts[:, None])
        refined_histograms = list(histograms)
        for column, new_edges, new_ranks in zip(self.columns, self.edges[:, 1:], ranks, strict=True):
            edges, indices = np.unique(
                np.append(refined_histograms[column].edges, new_edges), return_index=True
            )
            refined_histograms[column] = Histogram(
                edges, np.append(refined_histograms[column].ranks, new_ranks)[indices]
            )
        return refined_histograms


def _plan_splits(histograms: list[Histogram], select_bins: Callable[[Histogram], Sequence[int]]) -> _Splits:
    """Return the divisible bins among those that `select_bins` returns for `histograms`."""
    columns, edges, ranks = [], [], []
    for column, histogram in enumerate(histograms):
        for bin_index in select_bins(histogram):
            lower, upper = histogram.edges[bin_index : bin_index + 2].tolist()
            if inner_edges := _divide_interval(lower, upper):
                columns.append(column)
                edges.append([lower, *inner_edges])
                ranks.append(histogram.ranks[bin_index : bin_index + 2])
    lower_ranks, upper_ranks = np.array(ranks, dtype=np.int64).reshape(-1, 2).T
    return _Splits(columns, np.array(edges), lower_ranks, upper_ranks - lower_ranks)


def _select_quartile_bins(histogram: Histogram) -> list[int]:
    """Return the quartiles' bins that may be wider than the interquartile range."""
    max_width = histogram.min_interquartile_range
    indices = sorted(set(histogram.quartile_bins.tolist()))
    return [index for index in indices if histogram.get_width(index) > max_width]


def _divide_interval(lower: float, upper: float) -> list[float]:
    """Return the inner edges of the bin [`lower`, `upper`), or none if it can contain only one value."""
    if lower < 0 < upper:
        return list(_INITIAL_EDGES[1:-1])
    if lower < 0:
        return [-edge for edge in reversed(_divide_interval(-upper, -lower))]
    lower_key, upper_key, part_count = _to_key(lower), _to_key(upper), BRANCHING_FACTOR
    if upper_key - lower_key <= 1 or upper_key <= _BINADE:  # Subnormal readings count as zero.
        return []
    # Towards zero and infinity, an exponential search keeps the first parts as coarse as their neighbours.
    binade_count = max(4, (part_count - 1) * abs((lower_key or upper_key) - _UNIT_KEY) // _BINADE)
    indices = range(1, part_count)
    if not lower_key:
        lower_key, part_count = max(upper_key - binade_count * _BINADE, _BINADE), part_count - 1
        indices = range(part_count)
    elif upper_key == _INFINITY_KEY:
        upper_key = min(lower_key + binade_count * _BINADE, upper_key)
    keys = [lower_key + (upper_key - lower_key) * index // part_count for index in indices]
    return list(np.array(keys, dtype=np.int64).view(np.float64))


def _to_key(value: float) -> int:
    """Return the bit pattern of the magnitude of `value`, with its sign."""
    key = int(np.float64(abs(value)).view(np.int64))
    return -key if value < 0 else key
