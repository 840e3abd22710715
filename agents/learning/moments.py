"""Robust estimation of the mean and covariance of raw sensor rows, from which a vector network is learned.

The rows of the workers enter only sums, which secure aggregation can mask. Clean rows need few of these
collectives: cheap tests decide whether ranks, a second covariance, more passes or spectra are needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .precision.collectives import Collective, Communicator, run_locally
from .precision.columns import MAX_ROW_COUNT, Scaling, count_rows
from .precision.composition import reject_compositional_columns
from .precision.fit import SIGNIFICANCE_LEVEL, TOLERANCE, VectorNetwork, block_precision
from .precision.layout import Array, BlockLayout, Indices
from .precision.missing_data import COLD_START_ITERATIONS, compute_max_sum_count, estimate_covariance
from .precision.penalty import Inflation, compute_chi_squared_penalty
from .precision.preprocessing_report import PreprocessingReport
from .precision.problem import SINGULARITY_TOLERANCE, WhitenedProblem, quote_names
from .precision.screening import ScreenedRows, screen_rows
from .precision.shrinkage import estimate_shrinkage, fit_shrunk_precision
from .precision.variance_inflation import diagnose_rows, estimate_autocorrelation_inflation
from .statistics import convert_to_real

MAX_OUTLIER_PASSES = 3
"""Large outliers mask smaller ones, so detection is repeated, but each pass costs one covariance estimate."""


@dataclass(frozen=True)
class Moments:
    """The mean and covariance of rows that may have missing values, outliers and autocorrelation."""

    sizes: tuple[int, ...]
    count: int
    mean: Array
    covariance: Array
    """The covariance about `mean`, divided by `row_count`, in the units of the data."""
    score_covariance: Array | None
    """The covariance with the non-Gaussian columns replaced by normal scores, or None if there are none."""
    inflation: Inflation
    treatment: PreprocessingReport
    wild_rows: Indices
    """The indices of this worker's local rows that were rejected as outliers."""
    first_sum: list[Array]
    """This worker's copy of the first global sum of counts, rows and products, for verifying consensus."""

    @classmethod
    def from_rows(cls, rows: ArrayLike, sizes: Sequence[int]) -> Moments:
        """Return the moments of consecutive `rows`, for nodes of `sizes` columns. NaN is missing."""
        if not len(validate_rows(rows, sizes)):
            raise ValueError("rows is empty")
        return run_locally(partial(estimate_moments, sizes=sizes), [rows])[0]

    def fit(self, **options: Any) -> VectorNetwork:
        """Return the network that `block_precision` selects with `options`. Ω is shrunk unless λ is given."""
        column_names = quote_names("columns", options.get("columns"), len(self.mean))
        reject_compositional_columns(self.mean, self.covariance, self.count, self.sizes, column_names)
        options = {"inflation": self.inflation, **options}
        should_shrink = isinstance(options.get("penalty", "chi2"), str)
        if self.score_covariance is None:
            network = block_precision(self.covariance, self.count, self.sizes, **options)
            if not should_shrink:
                return network
        else:
            # Normal scores conceal collinear columns, so the raw covariance is validated too.
            names = options.get("columns"), options.get("nodes")
            raw_problem = WhitenedProblem(self.covariance, self.count, self.sizes, *names)
            network = block_precision(self.score_covariance, self.count, self.sizes, **options)
            raw_problem.check_bounded(network.adjacency)
        layout, adjacency = BlockLayout(self.sizes), network.adjacency
        # The median over pairs keeps one mostly missing column from increasing the shrinkage of all.
        inflation_ratios = self.inflation.first / Inflation.for_independent_rows(layout).first
        effective_count = self.count / max(1.0, float(np.median(inflation_ratios)))
        shrinkage = (
            estimate_shrinkage(self.covariance, layout, adjacency, effective_count) if should_shrink else 0.0
        )
        tolerance = options.get("tolerance", TOLERANCE)
        precision, converged = fit_shrunk_precision(
            self.covariance, self.count, layout, adjacency, shrinkage, tolerance
        )
        stop_reason = "refit limit" if network.stop == "converged" and not converged else network.stop
        return replace(network, precision=precision, shrinkage=shrinkage, stop=stop_reason)

    def faintest_edges(self) -> Array:
        """Return, for each pair of nodes a < b, the minimum edge strength that the χ² rule can detect.

        An edge's gain is the sum of its min(k_a, k_b) squared canonical correlations.
        """
        layout = BlockLayout(self.sizes)
        edge_cost = 2 * compute_chi_squared_penalty(layout, self.count, SIGNIFICANCE_LEVEL, self.inflation)
        squared_strengths = edge_cost / np.minimum.outer(layout.sizes, layout.sizes)
        return np.asarray(np.sqrt(np.minimum(squared_strengths[np.triu_indices(layout.node_count, 1)], 1)))


def validate_rows(rows: ArrayLike, sizes: Sequence[int]) -> Array:
    """Return `rows` as a float matrix, possibly empty, with `sum(sizes)` columns and no infinite value."""
    column_count = BlockLayout(sizes).column_count
    table = convert_to_real("rows", rows)
    if table.shape[:1] == (0,):
        return np.empty((0, column_count))
    if table.ndim != 2 or table.shape[1] != column_count:
        raise ValueError(
            f"rows must have {column_count} columns, the sum of sizes; their shape is {table.shape}"
        )
    if (infinite_cells := np.argwhere(np.isinf(table))).size:
        raise ValueError(
            f"rows must not be infinite, but row {infinite_cells[0, 0]} is in column {infinite_cells[0, 1]}"
        )
    return table


def estimate_moments(
    communicator: Communicator,
    samples: ArrayLike,
    sizes: Sequence[int],
    columns: Sequence[str] | None = None,
) -> Collective[Moments]:
    """Return the global moments, as one worker of a collective computation over `communicator`.

    `samples` are this worker's consecutive rows, possibly none. `columns` are names for error messages.
    """
    layout, rows = BlockLayout(sizes), validate_rows(samples, sizes)
    names = quote_names("columns", columns, layout.column_count)
    nonempty_indices = np.flatnonzero(~np.isnan(rows).all(axis=1))
    screened = yield from screen_rows(communicator, rows[nonempty_indices], names)
    scaling, sketch, counts = screened.scaling, screened.sketch, screened.counts
    scores = yield from communicator.run_local_task(partial(_compute_normal_scores, screened))
    fit_precision = partial(_fit_precision, sizes, scaling)
    inlier_indices = np.arange(len(scores))
    # The univariate screening counts as a pass. In a column of mostly tied values, every other value would
    # count as an outlier.
    last_pass = 0 if sketch and sketch.is_mostly_tied.any() else MAX_OUTLIER_PASSES - screened.has_outliers

    remaining_sum_count = compute_max_sum_count(counts.rows, layout.column_count)

    for pass_index in range(last_pass + 1):
        # Half of the sums are for the readings, if there are scores. A spare one is kept for a further pass.
        max_sum_count = max(1, remaining_sum_count // (2 if sketch else 1))
        max_sum_count -= max_sum_count > COLD_START_ITERATIONS
        score_estimate = yield from estimate_covariance(
            communicator, scores[inlier_indices], counts, fit_precision, max_sum_count, pass_index
        )
        remaining_sum_count -= score_estimate.iteration_count
        problem = yield from communicator.run_shared_task(
            partial(_build_whitened_problem, sizes, scaling, score_estimate.row_covariance, counts.rows)
        )
        diagnostics = yield from diagnose_rows(
            communicator, score_estimate.rows - score_estimate.mean, problem
        )
        # Without imputation, a missing value among correlated columns would make its row an outlier.
        is_last_pass = pass_index == last_pass or not remaining_sum_count or score_estimate.is_pairwise
        if diagnostics.outlier_mask is None or is_last_pass:
            break
        inlier_indices = inlier_indices[~diagnostics.outlier_mask]
        counts = yield from count_rows(communicator, screened.rows[inlier_indices], names)

    row_count, raw_estimate = counts.rows, score_estimate
    if sketch:
        raw_estimate = yield from estimate_covariance(
            communicator,
            scaling.standardize_rows(screened.rows[inlier_indices]),
            counts,
            fit_precision,
            max_sum_count,
            pass_index,
            stream_index=1,
        )
    covariance = yield from communicator.run_shared_task(
        lambda: raw_estimate.covariance * np.outer(scaling.scale, scaling.scale)
    )
    inflation = Inflation.for_independent_rows(layout)
    if diagnostics.is_autocorrelated:
        inflation = yield from estimate_autocorrelation_inflation(
            communicator, diagnostics.dct_coefficients, layout, row_count
        )
    outlier_indices = np.delete(nonempty_indices, screened.row_indices[inlier_indices])
    outlier_row_count = outlier_cell_count = 0
    if pass_index or screened.has_outliers:
        local_counts = np.array([[len(outlier_indices), screened.rejected_cell_counts[inlier_indices].sum()]])
        totals = yield from communicator.sum_integers(
            local_counts, 0, np.array([[MAX_ROW_COUNT, row_count * layout.column_count]])
        )
        outlier_row_count, outlier_cell_count = totals[0].tolist()

    # The fraction of rows that have both of two columns is the product of the columns' fractions.
    column_inflation = row_count / counts.reading_counts
    missing_inflation = np.add.reduceat(column_inflation, layout.starts) / layout.sizes
    report = PreprocessingReport(
        rows=row_count,
        wild_rows=outlier_row_count,
        wild_cells=outlier_cell_count,
        empty_cells=int(counts.missing.sum()) - outlier_cell_count,
        passes=raw_estimate.iteration_count,
        scored_columns=np.flatnonzero(screened.is_non_gaussian).tolist(),
        memory=inflation.get_mean_weight(layout),
        tails=diagnostics.kurtosis_ratio,
    )
    return Moments(
        sizes=tuple(sizes),
        count=row_count,
        mean=scaling.centre + scaling.scale * raw_estimate.mean,
        covariance=covariance,
        score_covariance=None if score_estimate is raw_estimate else score_estimate.covariance,
        inflation=inflation.scale_weights(
            diagnostics.kurtosis_ratio
            * (1 + score_estimate.weight_variance)
            * np.outer(missing_inflation, missing_inflation)
        ),
        treatment=report,
        wild_rows=outlier_indices,
        first_sum=raw_estimate.first_sum,
    )


def _compute_normal_scores(screened: ScreenedRows) -> Array:
    """Return the standardized rows, with the non-Gaussian columns replaced by their normal scores."""
    standardized = screened.scaling.standardize_rows(screened.rows)
    if not screened.sketch:
        return standardized
    scores = screened.sketch.compute_normal_scores(screened.rows)
    return np.where(screened.is_non_gaussian, scores, standardized)


def _regularize_covariance(
    sizes: Sequence[int], scaling: Scaling, S: Array, row_count: int
) -> tuple[Array, int, Sequence[int]]:
    """Return the arguments `(S, samples, sizes)` of `block_precision`, adjusted to pass its validation.

    Constant or collinear columns, and too small a `row_count`, are rejected later by `Moments.fit`, whose
    errors name the columns.
    """
    is_varying = scaling.scale > 0
    ridge = np.where(is_varying, 10 * SINGULARITY_TOLERANCE * S.diagonal(), 1.0)
    return S * np.outer(is_varying, is_varying) + np.diag(ridge), max(row_count, max(sizes) + 2), sizes


def _fit_precision(sizes: Sequence[int], scaling: Scaling, S: Array, row_count: int) -> Array:
    """Regularize the covariance `S` of `row_count` rows, and return its block-sparse precision matrix."""
    return block_precision(*_regularize_covariance(sizes, scaling, S, row_count)).precision


def _build_whitened_problem(
    sizes: Sequence[int], scaling: Scaling, S: Array, row_count: int
) -> WhitenedProblem:
    """Regularize the covariance `S` of `row_count` rows, and return its whitened problem."""
    return WhitenedProblem(*_regularize_covariance(sizes, scaling, S, row_count))
