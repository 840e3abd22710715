"""A distributed quantile sketch of each column, for outlier detection and normal scores.

The sketch is a global histogram, whose bins are divided until each spans a small range of normal scores
Φ⁻¹(rank / count). A reading's score is interpolated between the midpoints of the bins.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import ndtri

from .collectives import Collective, Communicator
from .histograms import Histogram, refine_histograms
from .layout import Array, Indices

MAX_SCORE = 2.75
"""Bins beyond this normal score are not divided. They hold 0.3% of the readings on each side."""
MAX_SCORE_GAP = 0.8
"""The maximum range of scores in a bin. Interpolation then errs by about 0.1 if log-normal."""
CENTRAL_SCORE = 1.5
"""The bins within this score determine the robust scale, so their widths are limited too."""
MIN_DIVISIBLE_COUNT = 10
"""A bin of fewer readings is not divided, so that the search never narrows in on a single one."""
MAX_REFINEMENT_ROUNDS = 5
"""Only tied values, which no division separates, need more. Their bins are narrow enough by then."""
MAX_TIED_FRACTION = 0.75
"""A column with more of its readings in one bin has no robust scale."""
CELL_OUTLIER_THRESHOLD = 8.0
"""In robust standard deviations. For Student's t with 4 degrees of freedom, 1 in 1,500 exceeds it."""
ROW_OUTLIER_THRESHOLD = 3.5
"""The same for a majority of a row's values. With identical columns, 1 Gaussian row in 2,000 exceeds it."""


@dataclass(frozen=True)
class QuantileSketch:
    """A piecewise-linear map from each column's values to normal scores."""

    curves: list[tuple[Array, Array]]
    """For each column, a value for each occupied bin, and the normal score of that bin's mid-rank."""
    is_mostly_tied: NDArray[np.bool_]
    """The mask of columns that are mostly one value, or a few."""

    @classmethod
    def from_histograms(cls, histograms: Sequence[Histogram]) -> QuantileSketch:
        """Return the sketch of `histograms`, which `refine_for_ranks` has refined."""
        curves, is_mostly_tied = [], []
        for histogram in histograms:
            ranks, counts = histogram.ranks, np.diff(histogram.ranks)
            bins = np.flatnonzero(counts)
            scores = ndtri((ranks[bins] + counts[bins] / 2) / histogram.total)
            curves.append((_estimate_bin_values(histogram, bins, scores), scores))
            is_mostly_tied.append(
                counts.max() > MAX_TIED_FRACTION * histogram.total
                or np.count_nonzero(np.abs(scores) < CENTRAL_SCORE) < 3
            )
        return cls(curves, np.array(is_mostly_tied))

    def compute_normal_scores(self, rows: Array) -> Array:
        """Return the interpolated normal score of each value in `rows`."""
        return np.column_stack([np.interp(x, *curve) for x, curve in zip(rows.T, self.curves, strict=True)])

    def detect_outliers(self, rows: Array) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return the mask of outlier `rows`, and the mask of single outliers in the other rows."""
        low, median, high = np.transpose([np.interp([-1, 0, 1], z, x) for x, z in self.curves])
        is_above = rows > median
        scale = np.where(is_above, high - median, median - low)
        opposite_scale = np.where(is_above, median - low, high - median)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            distance = np.abs(rows - median) / scale
            # A skewed column's long tail is not outlying: on that side, distance is measured as in Tukey's
            # g-distribution, x ∝ (e^(gz) − 1) / g, which is a shifted log-normal.
            g = np.maximum(np.log(scale / opposite_scale), 1e-9)
            distance = np.log1p(distance * np.expm1(g)) / g
        # A column that is mostly one value, such as rain or a switch, has no robust scale.
        distance[:, self.is_mostly_tied] = np.nan
        tested_counts = np.count_nonzero(~np.isnan(distance), axis=1)
        row_mask = np.count_nonzero(distance > ROW_OUTLIER_THRESHOLD, axis=1) > np.maximum(
            tested_counts / 2, 1
        )
        return row_mask, (distance > CELL_OUTLIER_THRESHOLD) & ~row_mask[:, None]


def refine_for_ranks(
    communicator: Communicator, sorted_columns: list[Array], histograms: list[Histogram]
) -> Collective[list[Histogram]]:
    """Return `histograms`, refined for a `QuantileSketch`. `sorted_columns` are this worker's readings."""
    return refine_histograms(communicator, sorted_columns, histograms, _select_bins, MAX_REFINEMENT_ROUNDS)


def _estimate_bin_values(histogram: Histogram, bins: Indices, scores: Array) -> Array:
    """Return a typical value for each of `bins`, whose mid-ranks have the normal `scores`.

    It is the bin's midpoint, or the finite edge of an unbounded one. But a tail bin with too few readings to
    divide may be many standard deviations wide, and its midpoint would inflate the robust scale. Its value is
    limited to the line through the median and its inner edge, whose rank is exact.
    """
    edges, ranks = histogram.edges.clip(histogram.edges[1], histogram.edges[-2]), histogram.ranks
    values = edges[bins] / 2 + edges[bins + 1] / 2
    lower_bin, upper_bin = histogram.quartile_bins
    is_sparse_tail = ((bins < lower_bin) | (bins > upper_bin)) & (np.diff(ranks)[bins] < MIN_DIVISIBLE_COUNT)
    inner_indices = (bins + (bins < lower_bin))[is_sparse_tail]
    inner_edges, median = edges[inner_indices], np.interp(0, scores, values)
    score_ratios = scores[is_sparse_tail] / ndtri(ranks[inner_indices] / histogram.total)
    with np.errstate(over="ignore"):
        extrapolated = median + (inner_edges - median) * score_ratios
    values[is_sparse_tail] = np.median([inner_edges, extrapolated, values[is_sparse_tail]], axis=0)
    return np.asarray(values)


def _select_bins(histogram: Histogram) -> list[int]:
    """Return the bins of `histogram` that span too many scores, or are central and too wide."""
    scores = ndtri(histogram.ranks / histogram.total).clip(-MAX_SCORE, MAX_SCORE)
    is_central = (scores[1:] > -CENTRAL_SCORE) & (scores[:-1] < CENTRAL_SCORE)
    is_wide = np.diff(histogram.edges) > (2 * histogram.min_interquartile_range or np.inf)
    is_coarse = (np.diff(scores) > MAX_SCORE_GAP) | (is_central & is_wide)
    return list(np.flatnonzero(is_coarse & (np.diff(histogram.ranks) >= MIN_DIVISIBLE_COUNT)))
