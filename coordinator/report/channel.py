"""Figures of the radio: the channel's occupancy over time, and the airtime and energy."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from ...protocols.channel.timeline import FRAME_KINDS, Timeline
from ..formatting import format_joules, format_seconds
from ..results.result import Result
from .graph_drawing import set_agent_ticks
from .page import COLOURS, Block, FigureSpec, Highlights, Section, split_axes

_COLOURS = COLOURS[0], COLOURS[4], "#c9cfd8", COLOURS[1]
_LABELS = "first transmissions", "retransmissions", "beacons", "collided"
_TIME_UNITS = ("h", 3600), ("min", 60)


def build_radio_sections(result: Result) -> Iterator[Section]:
    """Yield the radio section of `result`, if its radio has a bit rate."""
    load = result.load
    if not load.frames or load.airtime_s is None or load.energy_j is None:
        return
    highlights = [(format_seconds(load.airtime_s), f"of air, in {load.frames:,} frames")]
    if result.seconds.consensus:
        channel_note = ", with a channel for each" * (not result.settings.radio.has_shared_channel)
        highlights.insert(0, (format_seconds(result.seconds.consensus), f"to agree{channel_note}"))
    if result.settings.radio.has_shared_channel:
        highlights.append((f"{(load.collided_frames or 0) / load.frames:.1%}", "of frames collided"))
    blocks: list[Block] = [Highlights([*highlights, (format_joules(load.energy_j), "in all the radios")])]
    if result.channel:
        caption = (
            "Above, the mean number of frames on the air. Below, what each agent mostly sent in each step of "
            "time, if anything. A frame has collided if it met another at a radio that it was meant for."
        )
        blocks.append(
            FigureSpec(
                "channel",
                caption,
                partial(_draw_channel_timeline, result, result.channel),
                (11.2, 5.6),
                is_wide=True,
            )
        )
    yield Section("The radio", blocks)


def _draw_channel_timeline(result: Result, timeline: Timeline, axes: Axes) -> None:
    """Draw the frames on the air over `timeline`, above each agent's dominant frame kind."""
    upper_axes, lower_axes = split_axes(axes, 2, 1, sharex=True)
    unit, unit_s = next((pair for pair in _TIME_UNITS if timeline.seconds > 5 * pair[1]), ("s", 1))
    end_time = timeline.seconds / unit_s
    cumulative_counts = np.cumsum([timeline.on_air[kind] for kind in FRAME_KINDS], axis=0)
    edges = np.linspace(0, end_time, cumulative_counts.shape[1] + 1)
    for kind, top, bottom, colour, label in zip(
        FRAME_KINDS, cumulative_counts, [0, *cumulative_counts], _COLOURS, _LABELS, strict=False
    ):
        if any(timeline.on_air[kind]):
            upper_axes.stairs(top, edges, baseline=bottom, fill=True, color=colour, label=label)
    upper_axes.set(title="The channel", ylabel="frames on the air", ylim=(0, None))
    upper_axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, borderaxespad=0, columnspacing=1)
    upper_axes.grid(axis="y")

    kind_initials = " " + "".join(kind[0] for kind in FRAME_KINDS)
    lower_axes.imshow(
        [[kind_initials.find(letter) for letter in row] for row in timeline.agents],
        cmap=ListedColormap(["white", *_COLOURS]),
        vmin=-0.5,
        vmax=len(FRAME_KINDS) + 0.5,
        aspect="auto",
        interpolation="nearest",
        extent=(0, end_time, len(timeline.agents) - 0.5, -0.5),
    )
    lower_axes.set(xlabel=f"time on the radio's clock ({unit})", ylabel="agent", xlim=(0, end_time))
    set_agent_ticks(lower_axes.yaxis)
