"""The report of `swarmsbl sweep`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from ...protocols.core.requests import Array
from ...scenarios.config.serialization import to_jsonable, to_toml
from ..studies.sweep.design import format_value
from ..studies.sweep.journal import read_journal
from ..studies.sweep.runner import DRIVER_DESCRIPTIONS
from ..studies.sweep.summary import Statistic, Summary, summarise_journal
from .page import (
    COLOURS,
    TEXT_COLOUR,
    Code,
    FigureSpec,
    Section,
    Table,
    Text,
    escape_label,
    render_template,
    write_page,
)

MAX_CURVES = 14
_MARKERS = (("o", 11), ("s", 6), ("D", 8), ("^", 7), ("v", 7), ("x", 6), ("*", 8))
_DASHES = ("-", "--", "-.")
_LOG_SCALE_RATIO = 30
"""An axis is logarithmic if its values span more than this ratio."""
LOG_AXIS_CAPTION = "On a logarithmic axis, an interval that reaches zero shows only its upper half."


class CurvePoint(NamedTuple):
    """The statistic of a metric at one value of the varied key."""

    value: Any
    statistic: Statistic
    is_degraded: bool


Curve = Sequence[CurvePoint]


def write_report(directory: Path, figure_format: str = "png") -> Path:
    """Write the report of the sweep saved in `directory`, and return its path."""
    with read_journal(directory) as journal:
        return write_summary(directory, summarise_journal(journal), figure_format=figure_format)


def write_summary(
    directory: Path,
    summary: Summary,
    requested_metrics: Sequence[str] = (),
    x_metric: str | None = None,
    figure_format: str = "png",
) -> Path:
    """Write the report of `summary`, with figures of `requested_metrics`, also against `x_metric`."""
    design = summary.design
    title = f"A sweep over {', '.join(design.keys) or 'seeds'}"
    subtitle = (
        f"Runs: {design.run_count:,} ({design.seeds:,} of each setting), {DRIVER_DESCRIPTIONS[design.driver]}"
    )
    return write_page(
        directory, title, subtitle, _build_sections(summary, requested_metrics, x_metric), figure_format
    )


def build_alerts(summary: Summary) -> list[Text]:
    """Return the alerts for unfinished runs and for the notes in `summary`."""
    completed_count, run_count = (
        sum(setting_summary.runs for setting_summary in summary.setting_summaries),
        summary.design.run_count,
    )
    unfinished_notes = [f"Only {completed_count:,} of {run_count:,} runs are done."] * (
        completed_count < run_count
    )
    return [Text(note, is_alert=True) for note in [*unfinished_notes, *summary.notes]]


def build_curves(summary: Summary, metric: str, x_key_index: int) -> dict[str, Curve]:
    """Return `metric` against key `x_key_index`, as one curve per combination of the other keys."""
    curves: dict[str, list[CurvePoint]] = {}
    for setting_summary in summary.setting_summaries:
        if metric in setting_summary.results:
            name = ", ".join(
                format_value(value)
                for index, value in enumerate(setting_summary.values)
                if index != x_key_index
            )
            point = CurvePoint(
                setting_summary.values[x_key_index],
                setting_summary.results[metric],
                bool(setting_summary.degraded),
            )
            curves.setdefault(name, []).append(point)
    return dict(curves)


def build_flat_map_curves(summary: Summary, metric: str, x_key_index: int) -> dict[str, Curve]:
    """Return the curves of a flat map's NMSE if `metric` is the NMSE, or else none."""
    return build_curves(summary, "estimate.flat_nmse", x_key_index) if metric == "estimate.nmse" else {}


def draw_curves(
    axes: Axes,
    curves: Mapping[str, Curve],
    statistic_name: str = "mean",
    flat_curves: Mapping[str, Curve] | None = None,
) -> None:
    """Draw `curves` as lines with confidence bands, or as points with bars on a non-numeric axis.

    `statistic_name` is "mean" or "median". `flat_curves` has each curve's flat-map error; equal ones are
    drawn once.
    """
    ticks = list(
        {format_value(point.value): point.value for curve in curves.values() for point in curve}.values()
    )
    is_numeric = len(ticks) > 1 and all(map(_is_number, ticks))
    positions = {format_value(value): value if is_numeric else index for index, value in enumerate(ticks)}

    def to_columns(curve: Curve) -> Array:
        points = [
            [
                positions[format_value(value)],
                *(getattr(statistic, statistic_name + suffix) for suffix in ("", "_low", "_high")),
                degraded,
            ]
            for value, statistic, degraded in curve
        ]
        return np.array(sorted(points, key=lambda point: point[0]), dtype=float).T

    flat_columns = [to_columns(curve)[:2] for name, curve in (flat_curves or {}).items() if name in curves]
    central_values = [
        estimates
        for table in (*map(to_columns, curves.values()), *flat_columns)
        for estimates in table[1].tolist()
    ]
    is_logarithmic = _spans_decades(central_values)
    for index, (name, curve) in enumerate(curves.items()):
        x, estimates, low, high, degraded = to_columns(curve)
        low = np.where(is_logarithmic & (low <= 0), estimates, low)
        colour, style = COLOURS[index % len(COLOURS)], _get_line_style(index)
        if is_numeric:
            axes.plot(x, estimates, label=escape_label(name), **style)
            axes.fill_between(x, low, high, color=colour, alpha=0.12, linewidth=0)
        else:
            x += 0.6 * ((index + 0.5) / len(curves) - 0.5)
            axes.plot(x, estimates, label=escape_label(name), **style)[0].set_linestyle("")
            axes.vlines(x, low, high, color=colour)
        _mark_degraded(axes, zip(x[degraded > 0], estimates[degraded > 0], strict=True), colour)
    for index, (x, estimates) in enumerate(
        {flat_column.astype("f4").tobytes(): flat_column for flat_column in flat_columns}.values()
    ):
        dashes = ":" if is_numeric else "_"
        axes.plot(x, estimates, dashes, color=TEXT_COLOUR, markersize=40, label="" if index else "a flat map")
    if not is_numeric:
        axes.set_xticks(
            range(len(ticks)), [escape_label(text, 18) for text in positions], rotation=30 * (len(ticks) > 4)
        )
        axes.set_xlim(-0.5, len(ticks) - 0.5)
    elif _spans_decades(ticks) and np.median(ticks) < 0.3 * max(ticks):
        axes.set_xscale("log")
    if is_logarithmic:
        axes.set(yscale="log", ylim=(min(central_values) / 2, 2 * max(central_values)))
    elif axes.get_ylim()[0] < 0 < min(central_values, default=0):  # a band can reach where no run did
        axes.set_ylim(bottom=0)
    axes.grid(axis="y")


def _get_line_style(line_index: int) -> dict[str, Any]:
    """Return the style of curve `line_index`.

    Hollow markers and dashes differ, so that equal curves stay visible.
    """
    cycle_index, colour_index = divmod(line_index, len(COLOURS))
    line_style = {
        "color": COLOURS[colour_index],
        "linestyle": _DASHES[(colour_index + cycle_index) % len(_DASHES)],
        "linewidth": 1.6,
    }
    return line_style | {
        "marker": _MARKERS[colour_index][0],
        "markersize": _MARKERS[colour_index][1],
        "fillstyle": "none",
    }


def _mark_degraded(axes: Axes, positions: Iterable[tuple[float, float]], colour: str) -> None:
    """Draw an exclamation mark beside each of `positions`, clear of its marker and its error bar."""
    for position in positions:
        axes.annotate(
            "!", position, (-10, 4), textcoords="offset points", ha="center", weight="bold", color=colour
        )


def _describe_degraded_markers(summary: Summary) -> str:
    """Return the caption's sentence on exclamation marks, or "" if no run was degraded."""
    has_degraded_runs = any(setting_summary.degraded for setting_summary in summary.setting_summaries)
    return " An exclamation mark stands beside a point with degraded runs." * has_degraded_runs


def _is_number(value: Any) -> bool:
    """Return whether `value` is an int or a float, and not a bool."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def _spans_decades(values: Sequence[float]) -> bool:
    """Return whether `values` are positive and span enough for a logarithmic axis."""
    return bool(values) and max(values) > _LOG_SCALE_RATIO * min(values) > 0


def _build_sections(
    summary: Summary, requested_metrics: Sequence[str], x_metric: str | None
) -> Iterator[Section]:
    """Yield the alerts, figures, interactive plot and tables of `summary`."""
    design = summary.design
    yield Section("", build_alerts(summary))
    x_key_index = max(range(len(design.keys)), key=partial(_score_as_x_axis, summary), default=0)
    if x_metric and x_metric in summary.list_metrics():
        names = [
            name
            for name in summary.list_headline_metrics(requested_metrics)
            if name != x_metric and (name in requested_metrics or not requested_metrics)
        ]
        yield Section(
            f"Against {x_metric}",
            [_build_trade_off_figure(summary, name, x_metric, x_key_index) for name in names],
        )
        requested_metrics = [*requested_metrics, x_metric]
    if design.keys:
        yield Section(
            "Main results",
            [
                _build_metric_figure(summary, name, x_key_index)
                for name in summary.list_headline_metrics(requested_metrics)
            ],
        )
        data = {
            "keys": design.keys,
            "along": x_key_index,
            "results": list(
                dict.fromkeys([*summary.list_headline_metrics(requested_metrics), *summary.list_metrics()])
            ),
            "settings": to_jsonable(summary.setting_summaries),
            "colours": COLOURS,
        }
        yield Section("Any result against any key", [render_template("sweep.html", data=data)])
    headings, *rows = summary.build_table(requested_metrics)
    note = (
        "Means over the runs that did not fail, with 95% confidence intervals. summary.csv has every result."
    )
    yield Section("Every setting", [Text(note), Table(headings, rows, len(design.keys))])
    yield Section(
        "The first setting in full", [Code(to_toml(design.settings[0].scenario))], is_collapsed=True
    )


def _score_as_x_axis(summary: Summary, key_index: int) -> tuple[bool, int]:
    """Return a sort key for key `key_index` as the x axis: numeric keys first, then by number of values."""
    values = [setting_summary.values[key_index] for setting_summary in summary.setting_summaries]
    distinct_value_count = len(set(map(format_value, values)))
    return distinct_value_count > 1 and all(map(_is_number, values)), distinct_value_count


def _build_metric_figure(summary: Summary, metric: str, x_key_index: int) -> FigureSpec:
    """Return the figure of `metric` against key `x_key_index`."""
    keys, curves = summary.design.keys, build_curves(summary, metric, x_key_index)
    caption = f"The mean of {metric}, with its 95% confidence interval.{_describe_degraded_markers(summary)}"
    flat_curves = build_flat_map_curves(summary, metric, x_key_index)
    caption += " A flat map has the readings' mean everywhere." * bool(flat_curves)
    if any(point.statistic.mean > 0 >= (point.statistic.mean_low or 1) for point in chain(*curves.values())):
        caption += f" {LOG_AXIS_CAPTION}"
    if len(curves) > MAX_CURVES:
        caption += f" These are the first {MAX_CURVES} of {len(curves):,} curves."

    def draw_figure(axes: Axes) -> None:
        draw_curves(axes, dict(list(curves.items())[:MAX_CURVES]), flat_curves=flat_curves)
        axes.set(xlabel=escape_label(keys[x_key_index]), ylabel=escape_label(metric))
        if flat_curves or (len(keys) > 1 and curves):
            other_keys = ", ".join(key for index, key in enumerate(keys) if index != x_key_index)
            axes.legend(
                title=escape_label(other_keys, 60), ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1)
            )

    return FigureSpec(_sanitize_file_name(metric), caption, draw_figure, save_pdf=True)


def _build_trade_off_figure(summary: Summary, metric: str, x_metric: str, x_key_index: int) -> FigureSpec:
    """Return the figure of `metric` against `x_metric`.

    A line joins settings that differ in `x_key_index`.
    """
    keys, curves = summary.design.keys, defaultdict(list)
    for setting_summary in summary.setting_summaries:
        if {metric, x_metric} <= setting_summary.results.keys():
            values = list(map(format_value, setting_summary.values))
            name, point_label = (
                ", ".join(values[:x_key_index] + values[x_key_index + 1 :]),
                "".join(values[x_key_index : x_key_index + 1]),
            )
            curves[name].append(
                (
                    point_label,
                    setting_summary.results[x_metric],
                    setting_summary.results[metric],
                    setting_summary.degraded,
                )
            )
    visible_curves = dict(list(curves.items())[:MAX_CURVES])

    def draw_figure(axes: Axes) -> None:
        for index, (name, points) in enumerate(visible_curves.items()):
            point_labels, x_statistics, y_statistics, degraded = zip(
                *sorted(points, key=lambda point: point[1].mean), strict=True
            )
            x, y = ([statistic.mean for statistic in axis] for axis in (x_statistics, y_statistics))
            half_intervals = [
                (statistic.mean_high or statistic.mean) - statistic.mean for statistic in y_statistics
            ]
            colour_index = index % len(COLOURS)
            axes.errorbar(
                x, y, half_intervals, label=escape_label(name), elinewidth=0.8, **_get_line_style(index)
            )
            _mark_degraded(axes, compress(zip(x, y, strict=True), degraded), COLOURS[colour_index])
            for point_label, position in zip(point_labels, zip(x, y, strict=True), strict=True):
                axes.annotate(
                    escape_label(point_label, 12),
                    position,
                    (5, 5),
                    textcoords="offset points",
                    size=8,
                    color=COLOURS[colour_index],
                )
        if not visible_curves:
            return
        _, x_statistics, y_statistics, _ = zip(*chain(*visible_curves.values()), strict=True)
        for set_scale, statistics in (axes.set_xscale, x_statistics), (axes.set_yscale, y_statistics):
            if _spans_decades([statistic.mean for statistic in statistics]):
                set_scale("log")
        if x_metric.endswith("_bytes"):
            axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.set(xlabel=escape_label(x_metric), ylabel=escape_label(metric))
        axes.margins(0.1)
        axes.grid()
        if len(visible_curves) > 1:
            axes.legend(title=escape_label(", ".join(keys[:x_key_index] + keys[x_key_index + 1 :]), 60))

    caption = f"Means, with the 95% confidence interval of {metric}.{_describe_degraded_markers(summary)}"
    caption += f" Each point is marked with its {keys[x_key_index]}." if keys else ""
    return FigureSpec(
        _sanitize_file_name(f"{metric} against {x_metric}"), caption, draw_figure, save_pdf=True
    )


def _sanitize_file_name(text: str) -> str:
    """Return `text` with an underscore for each non-alphanumeric character."""
    return "".join(character if character.isalnum() else "_" for character in text)
