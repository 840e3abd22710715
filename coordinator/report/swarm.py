"""Figures of the traffic between agents."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.ticker import EngFormatter, MaxNLocator

from ...protocols.plugins.registry import PROTOCOLS
from ..formatting import format_joules, format_seconds
from ..results.result import Result
from .graph_drawing import (
    MAX_DRAWN_EDGES,
    MAX_NODE_LABELS,
    compute_spring_layout,
    draw_edges,
    hide_axes,
    set_agent_ticks,
)
from .page import COLOURS, GREY, TEXT_COLOUR, Block, FigureSpec, Section, Table, Text, set_margins

_OTHER_METHOD_COLOURS = ("#8c510a", GREY, "#000000", "#e7298a", "#54278f", "#66a61e")
_LOST_AGENT_COLOUR = COLOURS[1]
_PARTITION_COLOURS = (TEXT_COLOUR, *COLOURS[2:])


def build_swarm_sections(result: Result) -> Iterator[Section]:
    """Yield the traffic section: bytes per link and per agent, and any convergence curve."""
    if len(result.agents) == 1:
        yield Section("The swarm", [Text("A single agent has no neighbours, and sent nothing.")])
        return
    if not result.load.broadcast_bytes:
        yield Section("The swarm", [Text("No traffic between the agents was counted.")])
        return
    direction_note = "" if result.network.directed else ", both ways together"
    caption = f"Bytes on each link{direction_note}."
    if len(_sum_link_bytes(result)) > MAX_DRAWN_EDGES:
        caption += f" Only the busiest {MAX_DRAWN_EDGES:,} links are drawn."
    caption += " Orange agents were lost." * bool(result.lost) + " Each part has a colour." * bool(
        result.parts
    )
    if result.network.labels:
        caption += " Agents count from 0. “Every agent” gives each one's node in the edge list."
    blocks: list[Block] = [FigureSpec("topology", caption, partial(_draw_topology, result))]
    caption = "What each agent broadcast, headers included."
    if not result.load.complete:
        caption += " A cross marks an agent whose count was lost with it."
    blocks.append(FigureSpec("load", caption, partial(_draw_load, result)))
    if result.error_by_round and len(result.error_by_round) > 2:
        protocol = str(result.settings.consensus.protocol)
        blocks.append(
            build_convergence_figure({protocol: result.error_by_round}, result.settings.consensus.tolerance)
        )
    yield Section("The swarm", blocks)


def build_convergence_figure(
    traces: Mapping[str, Sequence[tuple[int, float]]], tolerance: float
) -> FigureSpec:
    """Return a figure of each protocol's error by round in `traces`, with a line at `tolerance`."""

    def draw_figure(axes: Axes) -> None:
        # Two protocols can follow one curve, so their dashes differ and a dot marks where each ends.
        for (name, trace), dashes in zip(traces.items(), cycle(("-", "-.", ":"))):
            rounds, errors = np.transpose([(round_index, max(error, 1e-16)) for round_index, error in trace])
            axes.plot(
                rounds, errors, f"o{dashes}", markevery=[-1], color=get_protocol_colour(name), label=name
            )
        axes.axhline(tolerance, color=GREY, linestyle="--", linewidth=1, label="tolerance")
        axes.set(
            title="Error by round", xlabel="round", ylabel="relative error", yscale="log", xlim=(0, None)
        )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(axis="y")
        axes.legend(loc="upper right")

    caption = (
        "The worst agent's error in the longest sum. "
        "Rounds count from that sum's start; a run also spends some on stopping, and on what a loss undoes."
    )
    return FigureSpec("convergence", caption, draw_figure, (11.2, 3.4), is_wide=True)


def get_protocol_colour(name: str) -> str:
    """Return the colour of the protocol `name`, which is the same in every figure."""
    return dict(zip(PROTOCOLS.list_builtin_names(), cycle(COLOURS))).get(name, GREY)


def assign_method_colours(results: Iterable[Result]) -> dict[str, str]:
    """Return a colour for the `method_name` of each of `results`. A built-in protocol keeps its own."""
    names, builtin_names = (
        dict.fromkeys(result.method_name for result in results),
        PROTOCOLS.list_builtin_names(),
    )
    other_colours = cycle(_OTHER_METHOD_COLOURS)
    return {
        name: get_protocol_colour(name) if name in builtin_names else next(other_colours) for name in names
    }


def build_agent_table(result: Result) -> Table:
    """Return a table with each agent's traffic, and its radio costs and errors where known."""
    headings = [
        "agent",
        "host",
        "readings",
        "messages",
        "values",
        "bytes broadcast",
        "on links",
        "retransmitted",
    ]
    rows = []
    for agent in result.agents:
        names = ("messages", "values", "broadcast_bytes", "link_bytes", "repair_bytes")
        counts = [agent.readings, *(agent.load[name] if agent.load else None for name in names)]
        rows.append(
            [str(agent.id), agent.host or "-", *("-" if count is None else f"{count:,}" for count in counts)]
        )
    if result.load.frames is not None:
        headings += ["frames", "collided", "airtime", "energy"]
        for row, load in zip(rows, (agent.load for agent in result.agents), strict=True):
            if load and load.airtime_s is not None and load.energy_j is not None:
                row += [f"{load.frames:,}", f"{load.collided_frames:,}"]
                row += [format_seconds(load.airtime_s), format_joules(load.energy_j)]
            else:
                row += ["-"] * 4
    for heading, name in {"RMSE": "rmse", "sum error": "sum_error", "central gap": "central_gap"}.items():
        values = [agent[name] for agent in result.agents]
        if any(value is not None for value in values):
            headings.append(heading)
            for row, value in zip(rows, values, strict=True):
                row.append("-" if value is None else f"{value:.4g}")
    if labels := result.network.labels:
        for row, cell in zip([headings, *rows], ["node", *map(str, labels)], strict=True):
            row.insert(1, cell)
    return Table(headings, rows, label_column_count=2 + bool(labels))


def _sum_link_bytes(result: Result) -> Counter[tuple[int, int]]:
    """Return the bytes on each link, with both directions summed in an undirected topology."""
    bytes_by_link: Counter[tuple[int, int]] = Counter()
    for a, b, byte_count in result.network.links:
        bytes_by_link[(a, b) if result.network.directed or a < b else (b, a)] += byte_count
    return bytes_by_link


def _draw_topology(result: Result, axes: Axes) -> None:
    """Draw the agents and their links, which are coloured by bytes."""
    network, agent_count, bytes_by_link = result.network, len(result.agents), _sum_link_bytes(result)
    positions = (
        np.array(network.positions)
        if network.positions
        else compute_spring_layout(agent_count, bytes_by_link)
    )
    set_margins(axes, left=0.01, right=0.98, bottom=0.01)
    if bytes_by_link:
        byte_counts = np.array(list(bytes_by_link.values()), dtype=float)
        colour_norm, edge_points = (
            Normalize(0, max(byte_counts.max(), 1)),
            positions[np.array(list(bytes_by_link))],
        )
        draw_edges(
            axes, edge_points, byte_counts, colour_norm, "", network.directed, format=EngFormatter("B")
        )
    fill_colours = np.full(agent_count, TEXT_COLOUR)
    for index, partition in enumerate(result.parts or ()):
        fill_colours[partition.agents] = _PARTITION_COLOURS[index % len(_PARTITION_COLOURS)]
    fill_colours[[loss.agent for loss in result.lost]] = _LOST_AGENT_COLOUR
    marker_area = min(330, 6500 / agent_count if agent_count <= MAX_NODE_LABELS else 3000 / agent_count)
    axes.scatter(
        positions[:, 0],
        positions[:, 1],
        s=marker_area,
        c=fill_colours,
        edgecolors="white",
        linewidths=0.05 * marker_area**0.5,
        zorder=2,
    )
    if agent_count <= MAX_NODE_LABELS:
        for agent_id, (x, y) in enumerate(positions):
            axes.text(
                x,
                y,
                str(agent_id),
                color="white",
                ha="center",
                va="center_baseline",
                size=0.53 * marker_area**0.5,
            )
    hide_axes(axes, "Load per link", 0.07)


def _draw_load(result: Result, axes: Axes) -> None:
    """Draw each agent's broadcast bytes as a bar, split into first transmissions and retransmissions."""
    sent_bytes, retransmitted_bytes = (
        np.array([agent.load[name] if agent.load else 0 for agent in result.agents])
        for name in ("broadcast_bytes", "repair_bytes")
    )
    # One outline for all bars, since hundreds of rectangles are slow to draw.
    half_width = 0.4 if len(sent_bytes) <= MAX_NODE_LABELS else 0.5
    edges = (np.arange(len(sent_bytes))[:, None] + [-half_width, half_width]).ravel()
    for heights, colour, label in (
        (sent_bytes, COLOURS[4], "retransmissions"),
        (sent_bytes - retransmitted_bytes, COLOURS[0], "first transmissions"),
    ):
        if retransmitted_bytes.any() or label != "retransmissions":
            axes.stairs(np.kron(heights, [1, 0])[:-1], edges, fill=True, color=colour, label=label)
    if unreported_agents := [agent.id for agent in result.agents if agent.load is None]:
        axes.plot(
            unreported_agents,
            np.zeros(len(unreported_agents)),
            "X",
            color=_LOST_AGENT_COLOUR,
            markersize=9,
            clip_on=False,
            zorder=3,
        )
    set_margins(axes, left=0.125, right=0.98, bottom=0.12)
    axes.set(title="Load per agent", xlabel="agent", ylim=(0, 1.05 * max(sent_bytes.max(), 10)))
    set_agent_ticks(axes.xaxis)
    axes.yaxis.set_major_formatter(EngFormatter("B"))
    axes.margins(x=0.01)
    axes.grid(axis="y")
    if retransmitted_bytes.any():
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0, columnspacing=1)
