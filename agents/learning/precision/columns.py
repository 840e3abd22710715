"""Global per-column statistics: counts, a centre, a scale, and a normality test.

Raw sums of squares lose all precision if a mean is large, and a sum that is accurate only in its norm loses a
small column beside a large one. So rows are first standardized by a common `Scaling`. NaN is a missing value.

The normality test precedes the rejection of outliers, and is repeated after it. Exact sums would give a
rejected reading as their difference, so the test uses readings that are rounded and clipped to a coarse grid.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .collectives import Collective, Communicator, Integers
from .histograms import Histogram
from .layout import Array

NON_GAUSSIAN_Z_SCORE = 5.5
"""The z-score of skewness or log kurtosis that 1 in 100,000 Gaussian columns exceeds, at 1,000 rows."""
MAX_GRID_INDEX = 32
"""Readings are clipped at this many grid steps from the centre: 11 to 22 Gaussian standard deviations."""
MAX_ROW_COUNT = 1 << 36
"""The public bound on the first sum. It keeps the sums of fourth powers of grid indices within 64 bits."""
_DIFFERENCE_RESOLUTION = 16
"""Squared differences are summed in this fraction of a squared step, since slow series have small ones."""


@dataclass(frozen=True)
class Scaling:
    """The centre and scale of each column, which are identical at all workers."""

    centre: Array
    scale: Array
    """Zero for a constant column, whose variance is then exactly zero however inexact the sums."""

    def standardize_rows(self, rows: Array) -> Array:
        """Return `rows` minus `centre`, divided by `scale` where that is positive."""
        return (rows - self.centre) / np.where(self.scale > 0, self.scale, 1.0)


@dataclass(frozen=True)
class RowCounts:
    """The global numbers of rows and of missing values."""

    rows: int
    missing: Integers
    """The number of missing values in each column."""

    @property
    def reading_counts(self) -> Integers:
        """The number of readings in each column."""
        return self.rows - self.missing


@dataclass(frozen=True)
class ColumnSummary:
    """The global statistics of each column's readings, after rounding to a grid."""

    scaling: Scaling
    """The mean and standard deviation. Where `is_clipped`, the grid's centre and too small a scale."""
    is_clipped: NDArray[np.bool_]
    """The mask of columns with a reading beyond the grid."""
    is_non_gaussian: NDArray[np.bool_]
    """The mask of columns that are clipped, or whose skewness or kurtosis is not a Gaussian's."""


def count_rows(communicator: Communicator, rows: Array, names: Sequence[str]) -> Collective[RowCounts]:
    """Return the global counts, given this worker's `rows`. `names` are for error messages."""
    local_missing = np.count_nonzero(np.isnan(rows), axis=0)
    local_totals = np.array([[len(rows), local_missing.max()]])
    totals = yield from communicator.sum_integers(local_totals, 0, np.full((1, 2), MAX_ROW_COUNT))
    row_count, max_missing = totals[0].tolist()
    if not row_count:
        raise ValueError("No agent has any samples.")
    missing_counts = np.zeros((rows.shape[1], 1), dtype=np.int64)
    if max_missing:
        missing_counts = yield from communicator.sum_integers(
            local_missing[:, None], 0, missing_counts + max_missing
        )
    if missing_counts.max() >= row_count:
        raise ValueError(f"column {names[int(missing_counts.argmax())]} has no readings")
    return RowCounts(row_count, missing_counts[:, 0])


def build_grid(histograms: Sequence[Histogram]) -> Scaling:
    """Return each column's grid, with its step as the scale.

    The step is a power of two from 1/4 to 1/2 of the interquartile range, and the centre is the multiple of
    it nearest to the midhinge. If the quartiles are tied, the step is zero and the centre is their value.
    """
    lower, upper = np.transpose([histogram.estimate_quartiles() for histogram in histograms])
    step = _round_down_to_power_of_two(upper / 2 - lower / 2)
    midhinge = np.rint((lower / 2 + upper / 2) / np.where(step > 0, step, np.inf)) * step
    return Scaling(np.where(step > 0, midhinge, lower), step)


def summarize_columns(
    communicator: Communicator, rows: Array, grid: Scaling, present_counts: Integers
) -> Collective[ColumnSummary]:
    """Return the global statistics on `grid`, given this worker's `rows` and the global `present_counts`."""
    local_sums = yield from communicator.run_local_task(lambda: _sum_powers(rows, grid))
    max_terms = [1, 4 * _DIFFERENCE_RESOLUTION * MAX_GRID_INDEX**2, *MAX_GRID_INDEX ** np.arange(1, 5)]
    upper = np.outer(present_counts, max_terms)
    sums = yield from communicator.sum_integers(local_sums, -upper * [0, 0, 1, 0, 1, 0], upper)
    is_clipped = sums[:, 0] > 0
    squared_difference, mean, second_moment, third_moment, fourth_moment = sums[:, 1:].T / present_counts
    low_moments = np.array([mean, second_moment, squared_difference / _DIFFERENCE_RESOLUTION])
    fails_test = _detect_non_gaussian(present_counts, low_moments, np.array([third_moment, fourth_moment]))
    scaling = Scaling(
        grid.centre + grid.scale * np.where(is_clipped, 0, np.rint(mean)),
        grid.scale * np.sqrt(np.maximum(second_moment - mean * mean, 1)),
    )
    return ColumnSummary(scaling, is_clipped, is_clipped | (fails_test & (grid.scale > 0)))


def complete_scaling(
    communicator: Communicator, rows: Array, summary: ColumnSummary, present_counts: Integers
) -> Collective[Scaling]:
    """Return the scaling of `summary`, with the scales of clipped columns from exact sums of squares.

    An outlier would dominate those sums, so this worker's `rows` must have been screened.
    """
    if not summary.is_clipped.any():
        return summary.scaling
    centre, scale, is_clipped = summary.scaling.centre, summary.scaling.scale.copy(), summary.is_clipped
    local_sums = yield from communicator.run_local_task(
        lambda: np.nansum((rows[:, is_clipped] - centre[is_clipped]) ** 2, axis=0)
    )
    sums = yield from communicator.sum(list(local_sums[:, None]))
    deviations = np.sqrt(np.maximum(np.concatenate(sums), 0) / present_counts[is_clipped])
    scale[is_clipped] = yield from communicator.maximum(_round_down_to_power_of_two(1.5 * deviations))
    return Scaling(centre, scale)


def _round_down_to_power_of_two(values: Array) -> Array:
    """Return the largest power of two up to each of `values`, or 0 for one that is not positive."""
    return np.where(values > 0, np.ldexp(0.5, np.frexp(values)[1]), 0.0)


def _sum_powers(rows: Array, grid: Scaling) -> Integers:
    """Return each column's sums of [is clipped, squared first differences, z, z², z³, z⁴], ignoring NaN.

    z is a reading's index on `grid`.
    """
    is_present = ~np.isnan(rows)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        z = (rows - grid.centre) / grid.scale
    z[np.isnan(z)] = 0
    clipped_counts = np.count_nonzero(np.abs(z) > MAX_GRID_INDEX, axis=0)
    z = z.clip(-MAX_GRID_INDEX, MAX_GRID_INDEX)
    is_pair_present = is_present[1:] & is_present[:-1]
    squared_differences = (np.diff(z, axis=0) ** 2 * is_pair_present).sum(axis=0)
    # Scale up for the differences that involve a missing value.
    squared_differences *= is_present.sum(axis=0) / np.maximum(is_pair_present.sum(axis=0), 1)
    indices = np.rint(z).astype(np.int64)
    squares = indices * indices
    # A column with no consecutive values gets the expected sum for independent rows.
    squared_differences = np.where(is_pair_present.any(axis=0), squared_differences, 2 * squares.sum(axis=0))
    return np.column_stack(
        [
            clipped_counts,
            np.rint(_DIFFERENCE_RESOLUTION * squared_differences).astype(np.int64),
            *(power.sum(axis=0) for power in (indices, squares, squares * indices, squares * squares)),
        ]
    )


def _detect_non_gaussian(
    present_counts: Integers, low_moments: Array, high_moments: Array
) -> NDArray[np.bool_]:
    """Return the mask of columns that fail a skewness or kurtosis test.

    `low_moments` are the means of z, z² and the squared first differences. `high_moments` of z³ and z⁴.
    """
    (mean, second_moment, mean_squared_difference), (third_moment, fourth_moment) = low_moments, high_moments
    variance = np.maximum(second_moment - mean**2, 1e-9)
    skewness = (third_moment - 3 * mean * second_moment + 2 * mean**3) / variance**1.5
    kurtosis = (
        fourth_moment - 4 * mean * third_moment + 6 * mean**2 * second_moment - 3 * mean**4
    ) / variance**2
    # Autocorrelation multiplies the variance of a Gaussian series' k-th sample moment by Σ ρ(lag)ᵏ.
    autocorrelation = np.clip(1 - mean_squared_difference / (2 * variance), 0, 1 - 1e-9)
    effective_counts = [
        present_counts * (1 - autocorrelation**power) / (1 + autocorrelation**power) for power in (3, 4)
    ]
    skewness_z_score = skewness * np.sqrt(effective_counts[0] / 6)
    kurtosis_z_score = np.log(np.maximum(kurtosis, 1) / 3) * np.sqrt(effective_counts[1] * 3 / 8)
    return np.asarray(np.abs([skewness_z_score, kurtosis_z_score]).max(axis=0) > NON_GAUSSIAN_Z_SCORE)
