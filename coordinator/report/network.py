"""Figures of a vector network."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from numpy.typing import ArrayLike
from scipy.sparse import coo_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from ...protocols.core.requests import Array
from ...scenarios.topologies import compute_circle_positions
from ..results.answers import IntArray, NetworkAnswer, NetworkDetails
from ..results.result import Result
from .graph_drawing import (
    EDGE_COLORMAP,
    MAX_DRAWN_EDGES,
    MAX_NODE_LABELS,
    compute_spring_layout,
    draw_edges,
    hide_axes,
)
from .labels import label_nodes
from .page import COLOURS, GREY, TEXT_COLOUR, Block, FigureSpec, Section, Table, Text, escape_label

_MAX_LISTED_EDGES = 500
_LABELLED_EDGE_COUNT = 8
_MAX_NODES_IN_NARROW_FIGURE = 10
_MAX_RASTER_SIZE = 600
_STOP_REASON_MESSAGES = {
    "too few samples": "Some nodes have all the neighbours that the samples can bear: edges may be missing.",
    "sweep limit": "The search reached its limit of sweeps, so edges may be missing.",
    "refit limit": "The precision was not refitted to its tolerance; some columns may be nearly collinear.",
}


def build_sections(answer: NetworkAnswer, result: Result) -> Iterator[Section]:
    """Yield the sections of a vector network: its graph, its edges and its nodes."""
    details, edges = (
        NetworkDetails.from_estimate(result.estimate),
        answer.get_named_edges(answer.get_node_titles()),
    )
    caption = "An edge joins two nodes that depend on each other, given all the others."
    if details.conclusive is False:
        caption = "These rows cannot support a graph, so the lack of edges is no finding."
    if len(edges) > MAX_DRAWN_EDGES:
        caption += f" Only the strongest {MAX_DRAWN_EDGES:,} are drawn."
    if answer.true_edges is not None:
        false_count, missed_count = (
            len(pairs) for pairs in _find_edge_errors(answer.edges, answer.true_edges)
        )
        caption += (
            " Against the planted graph, "
            f"{false_count} are false (orange) and {missed_count} missed (dotted)."
        )
    if len(answer.nodes) > MAX_NODE_LABELS:
        caption += " Only the ends of the strongest edges are named."
    # Labels among the nodes need more space than labels around a circle.
    is_wide = answer.positions is not None and len(answer.nodes) > _MAX_NODES_IN_NARROW_FIGURE
    size_inches = (11.2, 7.5) if is_wide else (5.6, 4.9)
    blocks: list[Block] = [FigureSpec("graph", caption, partial(_draw_graph, answer), size_inches, is_wide)]
    caption = (
        "Partial correlations between columns, from the precision matrix. White blocks are exactly zero."
    )
    blocks.append(FigureSpec("blocks", caption, partial(_draw_blocks, answer), (5.6, 4.9)))

    samples_note = f"The samples are worth about {details.effective_samples:,.0f} independent rows."
    notes = [
        *answer.iter_method_descriptions(result.estimate),
        samples_note,
        _STOP_REASON_MESSAGES.get(result.estimate.stop_reason or "", ""),
    ]
    if details.same_edges_as_central:
        notes.append("Every agent found the same edges as one fit of the pooled samples.")
    yield Section("The graph", [*blocks, Text(" ".join(filter(None, notes)))])

    strength_note = (
        "An edge's strength is the largest partial canonical correlation of its nodes, from 0 to 1."
    )
    if len(edges) > _MAX_LISTED_EDGES:
        strength_note += f" These are the strongest {_MAX_LISTED_EDGES} of {len(edges):,}."
    table = Table(
        ("a", "b", "strength"),
        [(a, b, f"{strength:.3f}") for a, b, strength in edges[:_MAX_LISTED_EDGES]],
        label_column_count=2,
    )
    yield Section("Edges", [Text(strength_note), table] if edges else [])
    columns = np.split(answer.columns, np.cumsum(answer.sizes)[:-1])
    rows = [
        (node, ", ".join(node_columns))
        for node, node_columns in zip(answer.get_node_titles(), columns, strict=True)
    ]
    rows += [("(ignored)", ", ".join(unused_columns))] if (unused_columns := details.set_aside) else []
    yield Section(
        "Nodes and their columns", [Table(("node", "columns"), rows, label_column_count=2)], is_collapsed=True
    )


def _find_edge_errors(
    edges: IntArray, true_edges: IntArray
) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """Return the false positives and the false negatives of `edges` against `true_edges`."""
    estimated_edges, planted_edges = ({(a, b) for a, b in pairs.tolist()} for pairs in (edges, true_edges))
    return sorted(estimated_edges - planted_edges), sorted(planted_edges - estimated_edges)


def _draw_graph(answer: NetworkAnswer, axes: Axes) -> None:
    """Draw the nodes and edges of `answer`, marking any errors against the planted graph."""
    edges, node_count = answer.edges, len(answer.nodes)
    is_circular = answer.positions is None and node_count <= MAX_NODE_LABELS
    positions = answer.positions
    if positions is None:
        positions = (
            _compute_circular_layout(node_count, edges)
            if is_circular
            else compute_spring_layout(node_count, edges.tolist())
        )

    def build_edge_paths(pairs: ArrayLike) -> Array:
        endpoints: Array = positions[np.array(pairs, dtype=int).reshape(-1, 2)]
        return _compute_arcs(endpoints) if is_circular else endpoints

    if len(edges):
        draw_edges(axes, build_edge_paths(edges), answer.strengths, Normalize(0, 1), "strength")
    if answer.true_edges is not None:
        for pairs, colour, dashes in zip(
            _find_edge_errors(answer.edges, answer.true_edges), (COLOURS[1], GREY), "-:", strict=True
        ):
            paths = list(build_edge_paths(pairs[:MAX_DRAWN_EDGES]))
            axes.add_collection(LineCollection(paths, colors=colour, linestyles=dashes, linewidths=1.2))
    axes.scatter(
        positions[:, 0],
        positions[:, 1],
        s=min(60, 2500 / node_count),
        c=TEXT_COLOUR,
        edgecolors="white",
        linewidths=0.5,
        zorder=2,
    )
    names = _get_short_labels(answer)
    hide_axes(axes, "Direct dependence", 0.08 + 0.022 * max(map(len, names)) if is_circular else 0.12)
    if not is_circular:
        other_nodes = range(node_count) if node_count <= MAX_NODE_LABELS else ()
        label_nodes(
            axes,
            positions,
            {node: names[node] for node in (*edges[:_LABELLED_EDGE_COUNT].ravel(), *other_nodes)},
        )
        return
    for name, (x, y) in zip(names, positions, strict=True):
        angle, side = np.degrees(np.arctan2(y, x)) + 180 * (x < 0), "right" if x < 0 else "left"
        axes.text(
            1.07 * x, 1.07 * y, name, rotation=angle, rotation_mode="anchor", ha=side, va="center", size=8
        )


def _get_short_labels(answer: NetworkAnswer) -> list[str]:
    """Return each node's label or name, truncated and escaped for matplotlib."""
    return [
        escape_label(name, 20) for name in (answer.nodes if answer.labels is None else answer.labels).tolist()
    ]


def _compute_circular_layout(node_count: int, edges: IntArray) -> Array:
    """Return node positions on a circle, in reverse Cuthill–McKee order, which keeps `edges` short."""
    adjacency = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(node_count, node_count)).tocsr()
    return np.asarray(compute_circle_positions(node_count)[np.argsort(reverse_cuthill_mckee(adjacency))])


def _compute_arcs(endpoints: Array) -> Array:
    """Return Bézier curves between `endpoints`, bent toward the centre so that they clear the circle."""
    a, b, t = endpoints[:, :1], endpoints[:, 1:], np.linspace(0, 1, 25)[:, None]
    return np.asarray((1 - t) ** 2 * a + 0.55 * t * (1 - t) * (a + b) + t**2 * b)


def _draw_blocks(answer: NetworkAnswer, axes: Axes) -> None:
    """Draw the absolute partial correlations between columns, with the nodes' block boundaries."""
    precision, sizes, nodes = answer.precision, answer.sizes, answer.nodes
    column_count, scales = len(precision), np.sqrt(precision.diagonal())
    partial_correlation = np.abs(precision / scales / scales[:, None])
    np.fill_diagonal(partial_correlation, 1)
    # Max pooling, so that no edge falls between two pixels.
    starts = np.arange(0, column_count, 1 + (column_count - 1) // _MAX_RASTER_SIZE)
    pooled_correlation = np.maximum.reduceat(np.maximum.reduceat(partial_correlation, starts), starts, axis=1)
    extent = (0, column_count, column_count, 0)
    masked_correlation = np.ma.masked_equal(pooled_correlation, 0)
    image = axes.imshow(
        masked_correlation, EDGE_COLORMAP, vmin=0, vmax=1, extent=extent, interpolation="nearest"
    )
    axes.figure.colorbar(image, ax=axes, label="|partial correlation|", shrink=0.7).outline.set_visible(False)
    axes.set_title("Block pattern")
    axes.spines[:].set_visible(True)
    if len(nodes) > MAX_NODE_LABELS:
        axes.set(xlabel="column", ylabel="column")
        return
    ends, names = np.cumsum(sizes), _get_short_labels(answer)
    font_size = min(8.0, 190 / len(nodes))
    # Names of small nodes are pushed apart, so that none overlap.
    min_offsets = font_size / 220 * column_count * np.arange(len(nodes))
    tick_positions = (
        np.minimum(np.maximum.accumulate(ends - sizes / 2 - min_offsets), column_count - min_offsets[-1])
        + min_offsets
    )
    axes.set_xticks(tick_positions, names, rotation=90, size=font_size)
    axes.set_yticks(tick_positions, names, size=font_size)
    axes.tick_params(length=0)
    for draw_rules in (axes.hlines, axes.vlines):
        draw_rules(ends[:-1], 0, column_count, color="#e3e7ed", linewidth=0.4)
