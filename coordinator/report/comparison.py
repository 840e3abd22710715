"""The report of `swarmsbl compare`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, NullLocator

from ...scenarios.config.serialization import to_toml
from ..formatting import format_bytes, format_joules, format_seconds
from ..results.result import Result
from ..results.text import describe_network
from ..studies.compare import Comparison, open_comparison
from ..studies.traffic_ratios import describe_ratio_method, format_run_name, iter_traffic_ratios
from .page import (
    GREY,
    Block,
    Code,
    DefinitionList,
    FigureSpec,
    Highlights,
    Section,
    Table,
    Text,
    split_axes,
    write_page,
)
from .run import describe_lost_agents
from .swarm import assign_method_colours, build_convergence_figure
from .trace import build_trace_figures

_ROW_HEIGHT_INCHES = 0.4
"""A bar with its name above it, so that a phone shows the name and the value together."""
_BAR_HEIGHT = 0.36  # of a row


def write_report(directory: Path, figure_format: str = "png") -> Path:
    """Write the report of the comparison saved in `directory`, and return its path."""
    comparison = open_comparison(directory)
    first_result = comparison.results[0]
    subtitle = f"{first_result.data}; {describe_network(first_result)}"
    return write_page(
        directory,
        "Protocols and payloads, side by side",
        subtitle,
        _build_sections(comparison),
        figure_format,
    )


def _build_sections(comparison: Comparison) -> Iterator[Section]:
    """Yield the report sections of `comparison`: alerts, highlights, figures and the table of runs."""
    results = comparison.list_runs()
    alerts = [f"{format_run_name(result)} failed. {result.error}" for result in results if result.error]
    # An alert that applies to every run is listed once.
    alerts_by_run = {
        format_run_name(result): [*describe_lost_agents(result), *result.warnings] for result in results
    }
    for sentence in dict.fromkeys(chain(*alerts_by_run.values())):
        names = [name for name, run_alerts in alerts_by_run.items() if sentence in run_alerts]
        alerts.append(
            sentence if len(names) == len(alerts_by_run) else f"{sentence} That is in: {'; '.join(names)}."
        )
    traffic_ratios = list(iter_traffic_ratios(comparison.results, comparison.matched_paper_run))
    yield Section(
        "",
        [
            *(Text(alert, is_alert=True) for alert in alerts),
            *_build_highlights(results, traffic_ratios),
            Text(describe_ratio_method(comparison.results, comparison.matched_paper_run)),
        ],
    )

    size_inches = (5.6, 0.8 + _ROW_HEIGHT_INCHES * (len(results) + len(comparison.formula_costs)))
    caption = "All that the agents broadcast, headers included, on a logarithmic scale."
    if comparison.formula_costs:
        caption += " Hatched bars are computed from a formula, with no headers, and not measured."
    has_virtual_clock = any(result.driver == "memory" and result.seconds.consensus for result in results)
    clock_note = " Time is that of the radio's own clock." * has_virtual_clock
    cost_blocks: list[Block] = [
        *build_trace_figures({format_run_name(result): result for result in comparison.results}),
        FigureSpec("bytes", caption, partial(_draw_bytes, comparison), size_inches, save_pdf=True),
        FigureSpec(
            "costs",
            f"The same runs, by other measures.{clock_note}",
            partial(_draw_costs, results),
            (5.6, 0.45 + _ROW_HEIGHT_INCHES * len(results)),
        ),
    ]
    # The payload hardly changes the curve, so each protocol is drawn once.
    traces = {
        str(result.settings.consensus.protocol): result.error_by_round
        for result in comparison.results
        if result.error_by_round and len(result.error_by_round) > 2
    }
    if traces:
        cost_blocks.append(build_convergence_figure(traces, results[0].settings.consensus.tolerance))
    yield Section("What agreeing costs", cost_blocks)

    headings, *rows = comparison.build_table()
    formulas = DefinitionList([(cost.name, f"computed: {cost.formula}") for cost in comparison.formula_costs])
    yield Section("Every run", [Table(headings, rows, label_column_count=2), formulas])
    settings = f"Those of {format_run_name(results[0])}. The other runs differ only in what their names say."
    yield Section("Every setting", [Text(settings), Code(to_toml(results[0].scenario))], is_collapsed=True)


def _build_highlights(results: Sequence[Result], traffic_ratios: Sequence[tuple[str, str]]) -> list[Block]:
    """Return the key figures of `results`, with `traffic_ratios`. Only completed sums are ranked."""
    successful_results = [result for result in results if result.status != "failed" and result.needs_total]
    if not successful_results:
        return []
    by_bytes = sorted(successful_results, key=lambda result: result.load.broadcast_bytes)
    fastest_result = min(by_bytes, key=lambda result: result.load.rounds)
    items = [
        (format_bytes(results[0].load.broadcast_bytes), f"the first run: {_format_run_label(results[0])}"),
        *traffic_ratios,
        (format_bytes(by_bytes[0].load.broadcast_bytes), f"fewest bytes: {format_run_name(by_bytes[0])}"),
        (f"{fastest_result.load.rounds:,}", f"fewest rounds: {format_run_name(fastest_result)}"),
    ]
    worst_result = max(successful_results, key=lambda result: result.check.sum_error or 0)
    if (error := worst_result.check.sum_error) is not None:
        items.append((f"{error:.1e}", f"worst error in an agreed sum: {format_run_name(worst_result)}"))
    return [Highlights(items)]


def _draw_bytes(comparison: Comparison, axes: Axes) -> None:
    """Draw the broadcast bytes of each run and formula in `comparison`, on a logarithmic axis."""
    results, formula_costs = comparison.list_runs(), comparison.formula_costs
    measured_bytes = [result.load.broadcast_bytes for result in results]
    computed_bytes = [cost.broadcast_bytes for cost in formula_costs]
    _draw_bars(axes, "Bytes broadcast", results, measured_bytes, format_bytes)
    rows = len(results) + np.arange(len(formula_costs))
    bars = axes.barh(rows, computed_bytes, _BAR_HEIGHT, facecolor="white", edgecolor=GREY, hatch="///")
    axes.bar_label(bars, list(map(format_bytes, computed_bytes)), padding=4, size=9.5)
    _label_rows(
        axes, [*map(_format_run_label, results), *(f"{cost.name} (computed)" for cost in formula_costs)]
    )
    if byte_counts := list(filter(None, measured_bytes + computed_bytes)):
        low, high = 10 ** np.floor(np.log10(min(byte_counts) / 2)), max(byte_counts)
        axes.set(xscale="log", xlim=(low, high * (high / low) ** 0.2))  # with space for the values
        axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.grid(axis="x")


def _draw_costs(results: Sequence[Result], axes: Axes) -> None:
    """Draw one bar chart per metric of `results`: rounds, messages, and any time and energy."""
    metrics: dict[str, tuple[Sequence[float | None], Callable[[float], str]]] = {
        "Rounds": ([result.load.rounds for result in results], "{:,}".format),
        "Messages": ([result.load.messages for result in results], "{:,}".format),
    }
    if any(seconds := [result.seconds.consensus for result in results]):
        metrics["Time to agree"] = seconds, format_seconds
    if any(energies := [result.load.energy_j for result in results]):
        metrics["Energy"] = energies, format_joules
    panels = split_axes(axes, 1, len(metrics), sharey=True)
    for panel, (title, (values, format_value)) in zip(panels, metrics.items(), strict=True):
        _draw_bars(panel, title, results, values, format_value)
        panel.set_xlim(0, max(filter(None, values), default=1) / (1 - 0.13 * len(metrics)))
        panel.set_axis_off()
    _label_rows(panels[0], list(map(_format_run_label, results)))


def _format_run_label(result: Result) -> str:
    """Return the name of `result` for a figure, marked if the run failed."""
    return format_run_name(result) + " (failed)" * (result.status == "failed")


def _label_rows(axes: Axes, names: Sequence[str]) -> None:
    """Write each of `names` above its bar, with the first row at the top."""
    axes.set(yticks=[], ylim=(len(names) - 0.6, -0.7))
    axes.spines["left"].set_visible(False)
    for row, name in enumerate(names):
        axes.text(0, row - 0.3, name, transform=axes.get_yaxis_transform(), size=9.5, in_layout=False)


def _draw_bars(
    axes: Axes,
    title: str,
    results: Sequence[Result],
    values: Sequence[float | None],
    format_value: Callable[[float], str],
) -> None:
    """Draw `values` as labelled bars, coloured by protocol. Dense is paler if compact is also shown."""
    payloads, method_colours = (
        [result.settings.consensus.payload for result in results],
        assign_method_colours(results),
    )
    colours = [
        (method_colours[result.method_name], 0.5 if payload == "dense" and "compact" in payloads else 1.0)
        for result, payload in zip(results, payloads, strict=True)
    ]
    bars = axes.barh(range(len(values)), [value or 0 for value in values], _BAR_HEIGHT, color=colours)
    axes.bar_label(
        bars, ["-" if value is None else format_value(value) for value in values], padding=4, size=9.5
    )
    axes.set_title(title)
