"""A live swarm's playback of each robot's map, and its errors, staleness and bytes over time."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.ticker import EngFormatter, MaxNLocator

from ...protocols.core.requests import Array
from ..formatting import format_bytes, format_seconds
from ..results.answers import LiveAnswer
from ..results.figures import TimelineEntry
from ..results.result import Result
from . import change, exceedance, field
from .page import TEXT_COLOUR, FigureSpec, Section, Text, render_template
from .playback import encode_frames, get_canvas_shape

Metric = Literal["rmse", "stale_s", "broadcast_bytes"]
_COLOUR_COUNT = 10
_TITLES = {
    "rmse": ("Each robot's own error", "RMSE"),
    "stale_s": ("How stale each map is", "seconds"),
    "broadcast_bytes": ("Bytes over time", "broadcast by each robot"),
}


def build_sections(answer: LiveAnswer, result: Result) -> Iterator[Section]:
    """Yield the sections of the final map, followed by the playback and the time series."""
    yield from field.build_sections(answer, result)
    yield from exceedance.build_sections(answer, result)
    yield from change.build_sections(answer, result)
    if not (timeline := result.timeline):
        return
    reference_name = (
        "the truth"
        if result.settings.field
        else "the held-out readings"
        if result.estimate.held_out
        else "all the logs' readings"
    )
    if answer.truth_maps is not None:
        reference_name += " of that moment"
    elif result.estimate.time_range and not result.settings.field:
        reference_name += " near that moment"
    track_name = "own track" if answer.truth_maps is None else "recent track"
    explanation = (
        f"Each robot's panel is its own map, with its {track_name}. Dots are the robots: those in its group, "
        "which it can reach directly or through others, are joined to it. After the last step all robots "
        "gather."
    )
    captions = {
        "rmse": f"Against {reference_name}.",
        "stale_s": "The age of the oldest reading that a robot lacks of another, on average over the others.",
        "broadcast_bytes": "All that each robot has sent so far. The dotted line marks the gathering.",
    }
    metrics: Sequence[Metric] = ("rmse", "stale_s", "broadcast_bytes")
    specs = [
        FigureSpec(f"live-{name}", captions[name], partial(_draw_metric, timeline, name)) for name in metrics
    ]
    groups_spec = FigureSpec(
        "live-groups", "The parts into which the swarm has fallen.", partial(_draw_groups, timeline)
    )
    yield Section(
        "The mission",
        [
            render_template("live.html", mission=build_playback_data(answer, timeline)),
            Text(explanation),
            *specs,
            groups_spec,
        ],
    )


def build_playback_data(answer: LiveAnswer, timeline: Sequence[TimelineEntry]) -> dict[str, Any]:
    """Return the data for the playback script. Positions are fractions of the region's sides."""
    assert answer.robot_maps is not None and answer.robot_extent is not None and answer.tracks is not None
    lower, sides = answer.robot_extent[:, 0], np.ptp(answer.robot_extent, axis=1)
    maps, robot_ids = answer.robot_maps.astype(float), range(answer.robot_maps.shape[1])
    scale_values: Array | None = maps[-1]
    if answer.truth_maps is not None:
        scale_values = answer.truth_maps.astype(float)
    elif answer.reading_times is not None or not np.isfinite(maps[-1]).any():
        scale_values = answer.reading_values  # the last map of a changing field may span too little
    assert scale_values is not None
    low, high = float(np.nanmin(scale_values)), float(np.nanmax(scale_values))
    truth_maps = answer.truth_maps
    return {
        "truth": None
        if truth_maps is None
        else encode_frames("Truth", truth_maps.astype(float), "viridis", low, high),
        "shape": get_canvas_shape(sides),
        "panels": [
            encode_frames(f"Robot {robot_id}", maps[:, robot_id], "viridis", low, high)
            for robot_id in robot_ids
        ],
        "tracks": ((answer.tracks - lower) / sides).round(3).swapaxes(0, 1).tolist(),
        "colours": [_get_robot_colour(robot_id) for robot_id in range(answer.tracks.shape[1])],
        "frames": [
            {
                "step": snapshot.step,
                "group": snapshot.group,
                "gathered": snapshot.gathered,
                "lost": [reading_count is None for reading_count in snapshot.readings],
                "text": _format_frame_caption(snapshot),
                "statuses": [_format_robot_status(snapshot, robot_id) for robot_id in robot_ids],
            }
            for snapshot in timeline
        ],
    }


def _get_robot_colour(robot_id: int) -> str:
    """Return the hex colour of `robot_id`. Colours repeat after `_COLOUR_COUNT`."""
    return to_hex(colormaps["tab10"](robot_id % _COLOUR_COUNT))


def _count_groups(snapshot: TimelineEntry) -> int:
    """Return the number of connected groups at `snapshot`, without the lost robots."""
    return len(
        {group for group, count in zip(snapshot.group, snapshot.readings, strict=True) if count is not None}
    )


def _format_frame_caption(snapshot: TimelineEntry) -> str:
    """Return the playback caption of `snapshot`: its time, group count and bytes."""
    group_count = _count_groups(snapshot)
    step_text = "Gathered" if snapshot.gathered else f"After step {snapshot.step:,}"
    sent_text = format_bytes(sum(filter(None, snapshot.broadcast_bytes)))
    return (
        f"{step_text}, at {format_seconds(snapshot.time_s)}: {group_count} group{'s' * (group_count > 1)}, "
        f"{sent_text} sent"
    )


def _format_robot_status(snapshot: TimelineEntry, robot_id: int) -> str:
    """Return the error, staleness and bytes of `robot_id` at `snapshot`, as text."""
    rmse, staleness_s, sent_bytes = (
        snapshot.rmse[robot_id],
        snapshot.stale_s[robot_id],
        snapshot.broadcast_bytes[robot_id],
    )
    if sent_bytes is None:
        return "Lost, with its snapshots."
    if snapshot.readings[robot_id] is None:
        return f"Lost\n{format_bytes(sent_bytes)} sent"
    error_text = "No map yet" if rmse is None else f"RMSE {rmse:.4g}"
    staleness_text = f"{format_seconds(staleness_s)} stale" if staleness_s else "up to date"
    return (
        f"{error_text} from {snapshot.readings[robot_id]:,} readings\n{staleness_text}, "
        f"{format_bytes(sent_bytes)} sent"
    )


def _draw_metric(timeline: Sequence[TimelineEntry], metric: Metric, axes: Axes) -> None:
    """Draw `metric` over `timeline` for each robot, and their mean."""
    times, table = (
        [snapshot.time_s for snapshot in timeline],
        np.ma.masked_invalid(np.array([snapshot[metric] for snapshot in timeline], float)),
    )
    for robot_id, values in enumerate(table.T):
        axes.plot(times, values, color=_get_robot_colour(robot_id), linewidth=1, alpha=0.7)
    # Robots of one colour share an entry of the legend.
    robot_ids = range(table.shape[1])
    labels = [
        ", ".join(map(str, robot_ids[index::_COLOUR_COUNT][:2]))
        + ", …" * (index + 2 * _COLOUR_COUNT < len(robot_ids))
        for index in robot_ids[:_COLOUR_COUNT]
    ]
    axes.plot(times, table.mean(axis=1), color=TEXT_COLOUR, linewidth=2.2, marker="o", markersize=4)
    axes.legend(
        [*axes.lines[: len(labels)], axes.lines[-1]],
        [*labels, "mean"],
        title="robot",
        loc="upper left",
        bbox_to_anchor=(1, 1),
        handlelength=1.2,
    )
    if metric == "broadcast_bytes":
        axes.yaxis.set_major_formatter(EngFormatter("B"))
    _configure_axes(timeline, *_TITLES[metric], axes)


def _draw_groups(timeline: Sequence[TimelineEntry], axes: Axes) -> None:
    """Draw the number of connected groups over `timeline`."""
    axes.plot(
        [snapshot.time_s for snapshot in timeline],
        list(map(_count_groups, timeline)),
        marker="o",
    )
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    _configure_axes(timeline, "Splitting and joining", "groups", axes)


def _configure_axes(timeline: Sequence[TimelineEntry], title: str, quantity: str, axes: Axes) -> None:
    """Label the axes, and mark the start of the final gathering."""
    axes.axvline(timeline[-2].time_s, color=TEXT_COLOUR, linestyle=":", linewidth=1)
    axes.set(title=title, xlabel="mission time (s)", ylabel=quantity, xlim=(0, None), ylim=(0, None))
    axes.grid(axis="y")
