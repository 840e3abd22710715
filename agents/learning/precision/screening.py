"""The univariate screening of rows, which rejects outliers before any exact moment is summed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from .collectives import Collective, Communicator
from .columns import RowCounts, Scaling, build_grid, complete_scaling, count_rows, summarize_columns
from .histograms import locate_quartiles, remove_readings, sort_columns
from .layout import Array, Indices
from .ranks import QuantileSketch, refine_for_ranks


@dataclass(frozen=True)
class ScreenedRows:
    """One worker's rows without their univariate outliers, and the global statistics of such rows."""

    rows: Array
    """The retained rows, with NaN for single outliers."""
    row_indices: Indices
    """The index of each retained row among the given ones."""
    rejected_cell_counts: Indices
    """The number of single outliers in each retained row."""
    has_outliers: bool
    """Whether any worker rejected a row or a cell."""
    counts: RowCounts
    scaling: Scaling
    is_non_gaussian: NDArray[np.bool_]
    sketch: QuantileSketch | None
    """None if all columns are Gaussian."""


def screen_rows(communicator: Communicator, rows: Array, names: Sequence[str]) -> Collective[ScreenedRows]:
    """Screen this worker's `rows`, of which none is empty. `names` are for error messages."""
    counts = yield from count_rows(communicator, rows, names)
    sorted_columns = yield from communicator.run_local_task(partial(sort_columns, rows))
    histograms = yield from locate_quartiles(communicator, sorted_columns, counts.reading_counts)
    grid = yield from communicator.run_shared_task(partial(build_grid, histograms))
    summary = yield from summarize_columns(communicator, rows, grid, counts.reading_counts)
    row_mask, cell_mask = np.zeros(len(rows), dtype=bool), np.zeros(rows.shape, dtype=bool)
    has_outliers, sketch = False, None

    if summary.is_non_gaussian.any():
        histograms = yield from refine_for_ranks(communicator, sorted_columns, histograms)
        sketch = yield from communicator.run_shared_task(partial(QuantileSketch.from_histograms, histograms))
        row_mask, cell_mask = yield from communicator.run_local_task(partial(sketch.detect_outliers, rows))
        local_count = np.array([[np.count_nonzero(row_mask | cell_mask.any(axis=1))]])
        outlier_count = yield from communicator.sum_integers(local_count, 0, np.array([[counts.rows]]))
        has_outliers = bool(outlier_count.any())

    if has_outliers:
        rejected_readings = np.where(cell_mask | row_mask[:, None], rows, np.nan)
        rows, sketch = np.where(cell_mask, np.nan, rows)[~row_mask], None
        counts = yield from count_rows(communicator, rows, names)
        summary = yield from summarize_columns(communicator, rows, grid, counts.reading_counts)
        if summary.is_non_gaussian.any():
            rejected_columns = yield from communicator.run_local_task(
                partial(sort_columns, rejected_readings)
            )
            histograms = yield from remove_readings(communicator, histograms, rejected_columns)
            sorted_columns = yield from communicator.run_local_task(partial(sort_columns, rows))
            histograms = yield from refine_for_ranks(communicator, sorted_columns, histograms)
            sketch = yield from communicator.run_shared_task(
                partial(QuantileSketch.from_histograms, histograms)
            )

    scaling = yield from complete_scaling(communicator, rows, summary, counts.reading_counts)
    return ScreenedRows(
        rows=rows,
        row_indices=np.flatnonzero(~row_mask),
        rejected_cell_counts=cell_mask[~row_mask].sum(axis=1),
        has_outliers=has_outliers,
        counts=counts,
        scaling=scaling,
        is_non_gaussian=summary.is_non_gaussian,
        sketch=sketch,
    )
