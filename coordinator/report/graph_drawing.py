"""Draws nodes and edges, for a swarm's topology and for a learned graph."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.ticker import MaxNLocator
lazy import networkx as nx

from ...protocols.core.requests import Array
from ...scenarios.topologies import compute_circle_positions

MAX_DRAWN_EDGES = 4000
MAX_NODE_LABELS = 60
EDGE_COLORMAP = LinearSegmentedColormap.from_list("load", ["#c3d3e0", "#3d97cb", "#0b2f5e"])


def compute_spring_layout(node_count: int, edges: Iterable[Sequence[int]]) -> Array:
    """Return force-directed positions for the nodes in `edges`, with isolated nodes on an outer circle."""
    graph = nx.Graph(map(tuple, edges))
    positions = np.zeros((node_count, 2))
    isolated_nodes = sorted(set(range(node_count)).difference(graph))
    positions[isolated_nodes] = 1.2 * compute_circle_positions(len(isolated_nodes))
    # Each iteration is quadratic in the node count.
    iteration_count = int(np.clip(1e7 / (len(graph) + 1) ** 2, 3, 200))
    for node, position in nx.spring_layout(graph, seed=0, iterations=iteration_count).items():
        positions[node] = position
    return positions


def draw_edges(
    axes: Axes,
    edge_points: Array,
    weights: Array,
    colour_norm: Normalize,
    label: str,
    show_arrows: bool = False,
    **colorbar_options: Any,
) -> None:
    """Draw the polylines `edge_points`, styled by `weights`.

    Only the heaviest `MAX_DRAWN_EDGES` are drawn.
    """
    order = np.argsort(weights, kind="stable")[-MAX_DRAWN_EDGES:]
    edge_points, fractions = edge_points[order], np.asarray(colour_norm(weights[order]))
    widths = float(np.clip(22 / np.sqrt(len(order) + 1), 0.6, 3.5)) * (0.3 + 0.7 * fractions)
    axes.add_collection(
        LineCollection(list(edge_points), colors=EDGE_COLORMAP(fractions), linewidths=widths, zorder=1)
    )
    if show_arrows:
        starts, steps = edge_points[:, 0], 0.62 * (edge_points[:, 1] - edge_points[:, 0])
        width = 0.0025 * float(widths.max())
        style: dict[str, Any] = {
            "angles": "xy",
            "scale_units": "xy",
            "scale": 1,
            "width": width,
            "headwidth": 4,
        }
        axes.quiver(*starts.T, *steps.T, color=EDGE_COLORMAP(fractions), **style)
    colorbar = axes.figure.colorbar(
        ScalarMappable(colour_norm, EDGE_COLORMAP), ax=axes, label=label, shrink=0.7, **colorbar_options
    )
    colorbar.outline.set_visible(False)


def set_agent_ticks(axis: Axis) -> None:
    """Put ticks at agent ids on `axis`."""
    axis.set_major_locator(MaxNLocator(12, integer=True, steps=[1, 2, 5, 10]))


def hide_axes(axes: Axes, title: str, margin: float) -> None:
    """Show `title` without axis lines, with an equal aspect ratio and a relative `margin`."""
    axes.set_title(title)
    axes.set_aspect("equal", adjustable="datalim")
    axes.margins(margin)
    axes.set_axis_off()
