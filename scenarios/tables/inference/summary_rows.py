"""Detection of summary rows, whose values match a statistic of other rows with statistical significance.

Cheap searches propose a row and the rows that it may summarize. `_ColumnStatistics.is_summary_row` decides.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
Mask = NDArray[np.bool_]
RowIndices = NDArray[np.intp]

_TOP_DOWN, _BOTTOM_UP = 1, -1  # scan directions, since totals may precede their rows
_MAX_SAMPLED_COLUMN_COUNT = 12
_MIN_SUMMARIZED_ROW_COUNT = 3
_MAX_FOOTER_ROW_COUNT = 10  # enough for pandas' `describe` and a note
_MAX_FULL_SEARCH_ROW_COUNT = 20_000  # in longer tables, only a sum distorts enough to justify a full search
_SIGNIFICANCE_LEVEL = 1e-4  # the probability of so close a match in a file of ordinary rows
_TIE_SIGNIFICANCE_LEVEL = (
    0.2  # the same for extremes and quantiles, per column: the best that three can reach
)
_MIN_MATCHED_FRACTION = 0.75  # of a row's cells, since an ID or a year among them matches no statistic
_LABELLED_ROW_PROBABILITY = 0.01  # the probability that an ordinary row has an atypical label
_STALE_SUM_TOLERANCE = (
    0.1  # relative error of a sum that dominates every row, since rows may have been edited
)


def find_summary_rows(matrix: FloatArray, labelled_mask: Mask) -> Mask:
    """Return a mask of the summary rows of `matrix`, which has NaN for non-numeric cells.

    `labelled_mask` marks the rows with an atypical label, in any language.
    """
    matrix = matrix[:, :: math.ceil(matrix.shape[1] / _MAX_SAMPLED_COLUMN_COUNT)]
    summary_mask = np.zeros(len(matrix), bool)

    def run_search(find_candidates: Callable[[FloatArray, Mask], Iterator[int]], *directions: int) -> None:
        for direction in directions:
            rows = ~summary_mask if summary_mask.any() else slice(None)  # a view avoids a copy
            remaining_rows = matrix[rows][::direction]
            if len(remaining_rows) > _MIN_SUMMARIZED_ROW_COUNT and (
                indices := list(find_candidates(remaining_rows, labelled_mask[rows][::direction]))
            ):
                summary_mask[np.flatnonzero(~summary_mask)[::direction][indices]] = True

    run_search(_find_footer_summaries, _TOP_DOWN, _BOTTOM_UP)
    run_search(_find_subtotals, _TOP_DOWN, _BOTTOM_UP)
    run_search(_find_global_summaries, _TOP_DOWN)
    if summary_mask.any():  # subtotals mask a grand total, and vice versa
        run_search(_find_footer_summaries, _TOP_DOWN, _BOTTOM_UP)
        run_search(_find_global_summaries, _TOP_DOWN)
    return summary_mask


def _find_footer_summaries(matrix: FloatArray, labelled_mask: Mask) -> Iterator[int]:
    """Yield the indices of the trailing rows of `matrix` that summarize the rows before them."""
    row_count = len(matrix)
    for footer_start in range(max(row_count - _MAX_FOOTER_ROW_COUNT, _MIN_SUMMARIZED_ROW_COUNT), row_count):
        if row_count <= _MAX_FULL_SEARCH_ROW_COUNT or (
            labelled_mask[footer_start] and not labelled_mask[footer_start - 1]
        ):
            statistics = _ColumnStatistics(matrix[:footer_start])
            if statistics.is_summary_row(
                matrix, footer_start, labelled_mask[footer_start], comparison_count=_MAX_FOOTER_ROW_COUNT
            ):
                yield footer_start
                yield from (
                    k
                    for k in range(footer_start + 1, row_count)
                    if statistics.is_summary_row(matrix, k, True, comparison_count=1)
                )
                return


def _find_subtotals(matrix: FloatArray, labelled_mask: Mask) -> Iterator[int]:
    """Yield the indices of the rows of `matrix` that summarize the rows since the previous subtotal."""
    segment_start, window_size = 0, 64
    while segment_start + _MIN_SUMMARIZED_ROW_COUNT < len(matrix):
        for row_index in segment_start + _find_cumulative_matches(
            matrix[segment_start : segment_start + window_size]
        ):
            statistics = _ColumnStatistics(matrix[segment_start:row_index])
            if statistics.is_summary_row(
                matrix, row_index, labelled_mask[row_index], comparison_count=len(matrix)
            ):
                yield row_index
                segment_start = row_index + 1
                while segment_start < len(matrix) and statistics.is_summary_row(
                    matrix, segment_start, labelled_mask[segment_start], comparison_count=1
                ):
                    yield segment_start
                    segment_start += 1
                break
        else:
            if window_size >= min(_MAX_FULL_SEARCH_ROW_COUNT, len(matrix) - segment_start):
                return
            window_size *= 20


def _find_cumulative_matches(matrix: FloatArray) -> RowIndices:
    """Return the first few rows of `matrix` that approximate the sums or means of all preceding rows."""
    present_mask = ~np.isnan(matrix)
    zero_filled = np.where(present_mask, matrix, 0)
    sums = np.cumsum(zero_filled, axis=0) - zero_filled
    counts = np.maximum(np.cumsum(present_mask, axis=0) - present_mask, 1)
    resolution = _compute_decimal_resolution(matrix[:50]).min(axis=0)
    sum_matches = ~present_mask | (
        np.abs(zero_filled - sums) <= resolution * np.sqrt(counts) + 1e-3 * np.abs(sums)
    )
    mean_matches = np.abs(zero_filled - sums / counts) <= resolution + 0.01 * np.ptp(
        zero_filled[:_MIN_SUMMARIZED_ROW_COUNT], axis=0
    )
    eligible_mask = present_mask.any(axis=1) & (np.arange(len(matrix)) >= _MIN_SUMMARIZED_ROW_COUNT)
    candidates = [
        np.flatnonzero(eligible_mask & (matches.mean(axis=1) >= _MIN_MATCHED_FRACTION))[:5]
        for matches in (sum_matches, sum_matches | mean_matches)
    ]
    return np.union1d(*candidates)


def _find_global_summaries(matrix: FloatArray, labelled_mask: Mask) -> Iterator[int]:
    """Yield the indices of the rows, anywhere in `matrix`, that summarize all other rows.

    A sum of the other rows is half the sum of all rows, and their mean, median or extreme equals that of all
    rows.
    """
    if len(matrix) > _MAX_FULL_SEARCH_ROW_COUNT:
        match_counts = np.zeros(len(matrix), np.uint8)
        for column in matrix.T:
            half_sum = column.sum(where=~np.isnan(column)) / 2
            tolerance = _STALE_SUM_TOLERANCE * abs(half_sum)
            match_counts += (column > half_sum - tolerance) & (column < half_sum + tolerance)
        rows = np.flatnonzero(match_counts * 2 > matrix.shape[1])[:3].tolist()
    else:
        statistics = _ColumnStatistics(matrix)
        with np.errstate(all="ignore"):
            distances = [
                np.fmin(np.abs(matrix - target) / statistics.range, 1).sum(axis=1)
                for target in (statistics.sum / 2, statistics.mean, *statistics.quantiles[::2])
            ]
        rows = sorted({int(distance.argmin()) for distance in distances})
    for row_index in rows:
        if _ColumnStatistics(np.delete(matrix, row_index, axis=0)).is_summary_row(
            matrix, row_index, labelled_mask[row_index], comparison_count=len(matrix)
        ):
            yield row_index


class _ColumnStatistics:
    """The per-column count, sum, mean, sum of squares and quartiles of a set of rows, ignoring NaN."""

    def __init__(self, matrix: FloatArray) -> None:
        self.matrix = matrix
        self.count = np.maximum((~np.isnan(matrix)).sum(axis=0), 1)
        self.sum = np.nansum(matrix, axis=0)
        self.mean = self.sum / self.count
        self.sum_of_squares = np.nansum((matrix - self.mean) ** 2, axis=0)
        sorted_matrix = np.sort(matrix, axis=0)
        ranks = np.linspace(0, 1, 5)[:, None] * (self.count - 1)
        lower_values, upper_values = (
            np.take_along_axis(sorted_matrix, k.astype(int), axis=0)
            for k in (np.floor(ranks), np.ceil(ranks))
        )
        self.quantiles = lower_values + (upper_values - lower_values) * (ranks % 1)
        self.range = self.quantiles[-1] - self.quantiles[0]

    def is_summary_row(
        self, full_matrix: FloatArray, row_index: int, is_labelled: bool, comparison_count: int
    ) -> bool:
        """Return whether `full_matrix[row_index]` matches one of these statistics with significance.

        `comparison_count` is the number of rows that could have matched, for the Bonferroni correction.
        """
        cells = full_matrix[row_index]
        if (
            not is_labelled
            and 0 < row_index < len(full_matrix) - 1
            and _is_between(*full_matrix[row_index - 1 : row_index + 2])
        ):
            return False  # the midpoint of a straight track or a grid equals the mean of the other rows
        rounding_error = _compute_decimal_resolution(cells) / 2
        filled_count = int((~np.isnan(cells)).sum())
        if self._find_dominated_columns(cells).all():
            comparison_count = 1  # at most one row can dominate all the others
        for match_mask, error, is_tie in self._match_statistics(cells, rounding_error):
            if not filled_count or match_mask.sum() < _MIN_MATCHED_FRACTION * filled_count:
                continue
            p_values = self._compute_p_values(
                cells, np.maximum(error, rounding_error), match_mask, is_labelled
            )
            multiplicity = math.comb(filled_count, len(p_values)) * (
                _LABELLED_ROW_PROBABILITY if is_labelled else 1
            )
            if is_tie:
                # A grid's corner ties in x and y, and so does a symmetric field: one column proves nothing.
                threshold = _TIE_SIGNIFICANCE_LEVEL ** max(filled_count - 1, 2)
                if multiplicity * len(self.matrix) * p_values[1:].prod() < threshold:
                    return True
            elif multiplicity * comparison_count * p_values.prod() < _SIGNIFICANCE_LEVEL:
                return True
        return False

    def _match_statistics(
        self, cells: FloatArray, rounding_error: FloatArray
    ) -> Iterator[tuple[Mask, FloatArray, bool]]:
        """Yield, per statistic, the mask of matching `cells`, their errors, and an order-statistic flag."""
        # The statistic may have been taken before the rows were rounded.
        mean_rounding_error = _compute_decimal_resolution(self.matrix[:50]).min(axis=0) / np.sqrt(self.count)
        stale_tolerance = self._find_dominated_columns(cells) * _STALE_SUM_TOLERANCE * np.abs(self.sum)
        sum_error, mean_error = np.abs(cells - self.sum), np.abs(cells - self.mean)
        sum_matches = sum_error <= rounding_error + np.maximum(
            mean_rounding_error * self.count, stale_tolerance
        )
        # One row may hold the sums of some columns and the means of others.
        yield (
            sum_matches | (mean_error <= rounding_error + mean_rounding_error),
            np.where(sum_matches, sum_error, mean_error),
            False,
        )
        variances = [self.sum_of_squares / np.maximum(self.count - ddof, 1) for ddof in (0, 1)]
        for dispersion in (*variances, *np.sqrt(variances)):
            error = np.abs(cells - dispersion)
            yield error <= rounding_error + mean_rounding_error, error, False
        yield cells == self.count, np.zeros(len(cells)), False
        for k, quantile in enumerate(self.quantiles):
            error = np.abs(cells - quantile)
            yield error <= (rounding_error if 0 < k < 4 else 0), error, True

    def _compute_p_values(
        self, cells: FloatArray, tolerance: FloatArray, match_mask: Mask, is_labelled: bool
    ) -> FloatArray:
        """Return the probability that an ordinary row is within `tolerance` of `cells`.

        There is one value per column in `match_mask`, in ascending order.
        """
        close_mask = (np.abs(self.matrix - cells) <= tolerance)[:, match_mask]
        if not is_labelled and close_mask.sum(axis=1).max() > _MIN_MATCHED_FRACTION * match_mask.sum():
            return np.ones(match_mask.sum())  # another row is nearly identical
        minima, maxima = self.quantiles[[0, -1]]
        value_range = np.fmax(maxima, cells) - np.fmin(minima, cells)
        p_values = np.maximum(
            close_mask.mean(axis=0), (2 * tolerance / np.fmax(value_range, 2 * tolerance))[match_mask]
        )
        # At ordinary magnitudes, a column that is correlated with earlier ones adds little evidence.
        unexplained_fractions = np.where(
            self._find_dominated_columns(cells)[match_mask],
            1,
            self._compute_unexplained_fractions(match_mask),
        )
        return np.asarray(np.sort(p_values / np.maximum(unexplained_fractions, p_values)))

    def _find_dominated_columns(self, cells: FloatArray) -> Mask:
        """Return a mask of the `cells` whose magnitude exceeds three times their column's largest."""
        dominated_mask: Mask = np.abs(cells) > 3 * np.abs(self.quantiles).max(axis=0)
        return dominated_mask

    def _compute_unexplained_fractions(self, match_mask: Mask) -> FloatArray:
        """Return, per column in `match_mask`, the fraction of its centred norm that is unexplained.

        Only earlier columns count as explaining it.
        """
        centred_matrix = np.nan_to_num(self.matrix[:: len(self.matrix) // 200 + 1] - self.mean)[:, match_mask]
        residual_norms = np.abs(np.diag(np.linalg.qr(centred_matrix, mode="r")))[: len(centred_matrix) - 1]
        column_norms = np.linalg.norm(centred_matrix, axis=0)[: len(residual_norms)]
        # With few rows, further columns are fitted exactly, which is uninformative, so pad with the minimum.
        fractions = residual_norms / np.where(column_norms > 0, column_norms, 1)
        return np.asarray(np.pad(fractions, (0, int(match_mask.sum()) - len(residual_norms)), "minimum"))


def _is_between(previous_row: FloatArray, cells: FloatArray, next_row: FloatArray) -> bool:
    """Return whether each of `cells` lies between its values in `previous_row` and `next_row`."""
    return bool(
        ((cells >= np.minimum(previous_row, next_row)) & (cells <= np.maximum(previous_row, next_row))).all()
    )


def _compute_decimal_resolution(values: FloatArray) -> FloatArray:
    """Return the least significant decimal unit of each of `values`: 0.01 for 12.25, 1 for 1200 or NaN."""
    scales = 10.0 ** np.arange(13)
    scaled_values = np.abs(values[..., None]) * scales
    is_inexact = np.abs(scaled_values - np.rint(scaled_values)) > 1e-12 * scaled_values
    resolutions: FloatArray = 10.0 ** -is_inexact.sum(axis=-1)
    return np.fmax(resolutions, 1e-11 * np.abs(values))
