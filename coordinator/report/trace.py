"""The figure of error against bytes, for one run or for all runs of a comparison."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogFormatter, LogLocator, NullLocator

from ..results.figures import TraceRow
from ..results.result import Result
from .page import FigureSpec, split_axes
from .swarm import assign_method_colours

_PANEL_TITLES = {"max_rmse": "The worst agent's RMSE", "sum_error": "The worst agent's sum error"}
_MAX_ERROR_GROWTH = 1000
_PAYLOAD_MARKERS = {"dense": ("s", 6), "cells": ("^", 9), "readings": ("x", 8)}
"""The shape and size by payload, as the colour gives the protocol. Hollow markers can overlap."""
_MIN_SUM_ERROR = 1e-16  # so that an exact sum has a position on the logarithmic axis


def build_trace_figures(results_by_label: Mapping[str, Result]) -> Iterator[FigureSpec]:
    """Yield the figure of the traces in `results_by_label`, unless none has several rows with an error."""
    results_by_label = {label: result for label, result in results_by_label.items() if result.contributors}
    all_rows = [_get_rows(result) for result in results_by_label.values()]
    columns = [
        name for name in _PANEL_TITLES if any(row[name] is not None for rows in all_rows for row in rows)
    ]
    if columns and any(len(rows) > 1 for rows in all_rows):
        caption = (
            "Each line is one run, and its marker is the result. A method that does not iterate has only the "
            "marker, and one that sends nothing is a horizontal line."
        )
        draw = partial(_draw_traces, results_by_label, columns)
        yield FigureSpec("trace", caption, draw, (11.2, 4.6), is_wide=True, save_pdf=True)


def _get_rows(result: Result) -> Sequence[TraceRow]:
    """Return the trace of `result`, or one row of its final figures if it has none."""
    load, max_rmse = result.load, result.estimate.max_rmse or result.estimate.rmse
    return result.trace or [
        TraceRow(load.rounds, load.broadcast_bytes, result.check.sum_error, None, max_rmse)
    ]


def _draw_traces(results_by_label: Mapping[str, Result], columns: Sequence[str], axes: Axes) -> None:
    """Draw a panel for each of `columns` of the traces, against the broadcast bytes."""
    colours, panels = assign_method_colours(results_by_label.values()), split_axes(axes, 1, len(columns))
    has_compact = any(result.settings.consensus.payload == "compact" for result in results_by_label.values())
    legend_lines = {}
    for panel, column in zip(panels, columns, strict=True):
        for label, result in results_by_label.items():
            rows = [row for row in _get_rows(result) if row[column] is not None]
            errors = [max(row[column], _MIN_SUM_ERROR) for row in rows]
            if not rows or (column == "sum_error" and not result.needs_total):
                continue
            is_dashed = has_compact and result.settings.consensus.payload == "dense"
            style = {"color": colours[result.method_name], "linestyle": "--" if is_dashed else "-"}
            if rows[-1].broadcast_bytes:
                byte_counts = [row.broadcast_bytes for row in rows]
                marker, size = _PAYLOAD_MARKERS.get(str(result.settings.consensus.payload), ("o", 6))
                (line,) = panel.plot(byte_counts, errors, marker=marker, markevery=[-1], **style)  # type: ignore[arg-type]
                line.set(markersize=size, markeredgewidth=1.6, fillstyle="full" if marker == "o" else "none")
            else:
                line = panel.axhline(errors[-1], color=style["color"], linestyle=":")
            legend_lines[label] = line
        panel.set(title=_PANEL_TITLES[column], xlabel="bytes broadcast", xscale="log", yscale="log")
        panel.xaxis.set_major_locator(LogLocator(numticks=6))
        panel.xaxis.set_minor_locator(NullLocator())
        panel.xaxis.set_major_formatter(EngFormatter("B"))
        if column == "max_rmse":
            panel.yaxis.set_major_formatter(_PlainLogFormatter())
            panel.yaxis.set_minor_formatter(_PlainLogFormatter(minor_thresholds=(2, 1)))
        # A run that diverges leaves the panel, so that it does not flatten the other lines.
        initial_errors = [_get_rows(result)[0][column] for result in results_by_label.values()]
        if max_initial_error := max(filter(None, initial_errors), default=0):
            min_error = min(np.asarray(line.get_ydata()).min() for line in panel.lines)
            if panel.get_ylim()[1] > (top := _MAX_ERROR_GROWTH * max_initial_error):
                panel.set_ylim(min_error / 2, top)
        panel.grid()
    panels[-1].legend(
        legend_lines.values(), legend_lines, loc="upper left", bbox_to_anchor=(1, 1), fontsize=9
    )


class _PlainLogFormatter(LogFormatter):
    """Labels the same ticks as `LogFormatter`, as in 0.3."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""
