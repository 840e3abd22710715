"""Scores the iterates that the agents recorded, and builds a result's `trace` from them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from statistics import median

import numpy as np

from ...protocols.core.errors import GaveUp
from ...protocols.core.requests import Array
from ...protocols.core.trace import AgentTrace, SumSeries, TraceRecord
from ..parallel import run_parallel
from ..results.figures import TraceRow
from ..results.result import Result
from .assessment import TraceScorer, compute_relative_error

_MAX_FIT_COUNT, _MAX_FITS_PER_AGENT = 80, 8
_REFERENCE_BASIS_COUNT = 250
"""So many fits of so many bases take about a second. The default count falls with the square beyond it."""
_MIN_SCORED_ROW_COUNT = 3  # fewer would not draw a curve


def add_trace(result: Result, agent_traces: Mapping[int, AgentTrace], scorer: TraceScorer) -> None:
    """Set `trace` and `error_by_round` of `result`, from the `agent_traces` of its main partition."""
    traces, rows = list(agent_traces.values()), []
    # Lost agents and other partitions have no records, so all their bytes count from the first row.
    other_bytes = sum(
        agent.load.broadcast_bytes for agent in result.agents if agent.load and agent.id not in agent_traces
    )
    weight_series = [trace.get("weight_records") for trace in traces]
    if all_series := _get_common_sum_series(traces):
        sum_rows = _align_records([series.records for series in all_series])
        errors = _compute_sum_errors(all_series, sum_rows)
        result.error_by_round = [(iteration, errors[iteration]) for iteration in sum_rows]
        score_total = _build_total_scorer(all_series[0], scorer)
        # The result holds the fit of the final total.
        earlier_iterations = list(sum_rows)[:-1]
        row_count = _get_max_fitted_row_count(result, len(traces))
        if row_count < min(_MIN_SCORED_ROW_COUNT, len(earlier_iterations)) or score_total is None:
            score_total, row_count = None, len(earlier_iterations)
        indices = np.linspace(0, len(earlier_iterations) - 1, min(row_count, len(earlier_iterations)))
        jobs = [
            partial(_build_row, sum_rows[iteration], other_bytes, errors[iteration], score_total)
            for iteration in (earlier_iterations[round(index)] for index in indices.tolist())
        ]
        rows = run_parallel(jobs) if score_total else [job() for job in jobs]
    elif result.needs_total and weight_series.count(None) == len(traces):
        return
    for records in _align_records([series or [] for series in weight_series]).values():
        rows.append(_build_row(records, other_bytes, result.check.sum_error, scorer.score_weights))
    rmses = [rmse for agent in agent_traces if (rmse := result.agents[agent].rmse) is not None]
    load, median_rmse = result.load, median(rmses) if rmses else None
    result.trace = [
        *(row for row in rows if row.round < load.rounds),
        TraceRow(
            load.rounds, load.broadcast_bytes, result.check.sum_error, median_rmse, max(rmses, default=None)
        ),
    ]


def _get_max_fitted_row_count(result: Result, agent_count: int) -> int:
    """Return the number of rows of the trace of `result` in which `agent_count` totals may be fitted."""
    if (fit_count := result.settings.consensus.trace_fits) is not None:
        return fit_count // agent_count
    cost_ratio = max((result.estimate.bases or 0) / _REFERENCE_BASIS_COUNT, 1) ** 2
    return min(int(_MAX_FIT_COUNT / cost_ratio / agent_count), _MAX_FITS_PER_AGENT)


def _get_common_sum_series(traces: Sequence[AgentTrace]) -> list[SumSeries]:
    """Return the sum series in `traces`, or none unless all describe the same sum."""
    all_series = [trace["sum_series"] for trace in traces if "sum_series" in trace]
    sum_keys = {(series.agreement, series.local_values.size) for series in all_series}
    return all_series if len(all_series) == len(traces) and len(sum_keys) == 1 else []


def _align_records(all_series: Sequence[Sequence[TraceRecord]]) -> dict[int, list[TraceRecord]]:
    """Return every agent's record for each iteration at which all have one, in ascending order.

    An agent that has stopped keeps its last record.
    """
    if not all(all_series):
        return {}
    lookups = [({record.iteration: record for record in series}, series[-1]) for series in all_series]
    rows = {}
    for iteration in sorted({record.iteration for series in all_series for record in series}):
        records = [by_iteration.get(min(iteration, last.iteration)) for by_iteration, last in lookups]
        if len(available_records := list(filter(None, records))) == len(records):
            rows[iteration] = available_records
    return rows


def _compute_sum_errors(
    all_series: Sequence[SumSeries], rows: Mapping[int, Sequence[TraceRecord]]
) -> dict[int, float]:
    """Return, for each of `rows`, the worst agent's largest relative error among the parts of its total.

    If a member has reported no series, the mean of the final totals stands for the true one.
    """
    boundaries = all_series[0].part_boundaries
    if len(all_series) == all_series[0].member_count:
        true_total = np.sum([series.local_values for series in all_series], axis=0)
    else:
        true_total = np.mean([series.records[-1].values for series in all_series], axis=0)
    true_parts = np.split(true_total, boundaries)
    with np.errstate(all="ignore"):
        return {
            iteration: _replace_nan(
                [
                    compute_relative_error(part, true_part)
                    for record in records
                    for part, true_part in zip(np.split(record.values, boundaries), true_parts, strict=True)
                ]
            )
            .max()
            .item()
            for iteration, records in rows.items()
        }


def _build_total_scorer(series: SumSeries, scorer: TraceScorer) -> Callable[[Array], float] | None:
    """Return a function from a total of `series` to the RMSE of its fit, or None if it cannot be fitted."""
    if series.is_sampled or not (score_sum := scorer.score_sum):
        return None
    return lambda total: score_sum(np.split(total, series.part_boundaries))


def _build_row(
    records: Sequence[TraceRecord],
    other_bytes: int,
    sum_error: float | None,
    score_values: Callable[[Array], float] | None,
) -> TraceRow:
    """Return the row of the agents' `records`. An RMSE is None if it is not finite."""
    row = TraceRow(
        max(record.rounds for record in records),
        other_bytes + sum(record.broadcast_bytes for record in records),
        _keep_finite(sum_error),
    )
    if score_values:
        rmses = np.full(len(records), np.nan)
        for index, record in enumerate(records):
            with np.errstate(all="ignore"), suppress(ValueError, GaveUp):  # an early total may be indefinite
                rmses[index] = score_values(record.values)
        rmses = _replace_nan(rmses)
        row.median_rmse, row.max_rmse = _keep_finite(median(rmses.tolist())), _keep_finite(rmses.max())
    return row


def _replace_nan(errors: Sequence[float] | Array) -> Array:
    """Return `errors` with infinity for each NaN, so that it ranks as the worst."""
    return np.asarray(np.where(np.isnan(errors), np.inf, errors))


def _keep_finite(value: float | None) -> float | None:
    return float(value) if value is not None and np.isfinite(value) else None
