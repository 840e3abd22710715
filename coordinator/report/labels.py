"""Positions the labels of a graph's nodes so that they overlap neither nodes nor each other."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from ...protocols.core.requests import Array
from .page import GREY

_FONT_SIZE = 8.5
_LABEL_OFFSETS = np.arange(6, 90, 9)
"""Candidate distances between a node and its label, in points, nearest first."""
_LABEL_ANGLES = np.radians([90, 270, 0, 180, 45, 135, 315, 225, 20, 160, 340, 200, 70, 110, 290, 250])
_NODE_RADIUS = 5
"""The clearance around a node's centre, in points."""


def label_nodes(axes: Axes, positions: Array, names: Mapping[int, str]) -> None:
    """Label the nodes at `positions` with `names`, greedily in order. Call it last: it freezes the layout.

    A distant label gets a leader line to its node. A label with no free position is omitted.
    """
    figure = axes.get_figure(root=True)
    assert figure
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    points_per_pixel = 72 / figure.dpi
    centres, bounds = (
        axes.transData.transform(positions) * points_per_pixel,
        axes.get_window_extent().get_points() * points_per_pixel,
    )
    directions = np.column_stack([np.cos(_LABEL_ANGLES), np.sin(_LABEL_ANGLES)])
    obstacle_centres, obstacle_half_sizes = centres, np.full(centres.shape, float(_NODE_RADIUS))
    background = {"boxstyle": "square,pad=0.08", "facecolor": "white", "alpha": 0.75, "linewidth": 0}
    for node, name in names.items():
        label = axes.annotate(
            name,
            positions[node],
            (0, 0),
            textcoords="offset points",
            ha="center",
            va="center",
            size=_FONT_SIZE,
            bbox=background,
        )
        half_size = np.array(label.get_window_extent().size) * points_per_pixel / 2 + 1
        # From the label's centre to the side that faces the node.
        edge_offsets = np.clip(2 * directions, -1, 1) * half_size
        offsets = (
            _LABEL_OFFSETS[:, None, None] * directions / np.abs(directions).max(axis=1, keepdims=True)
            + edge_offsets
        ).reshape(-1, 2)
        candidate_centres = centres[node] + offsets
        is_free = (
            (np.abs(candidate_centres[:, None] - obstacle_centres) >= half_size + obstacle_half_sizes - 1e-9)
            .any(axis=2)
            .all(axis=1)
        )
        is_free &= (
            (candidate_centres - half_size >= bounds[0]) & (candidate_centres + half_size <= bounds[1])
        ).all(axis=1)
        if not is_free.any():
            label.remove()
            continue
        best_index = int(is_free.argmax())
        label.xyann = offsets[best_index]
        obstacle_centres, obstacle_half_sizes = (
            np.vstack([obstacle_centres, candidate_centres[best_index]]),
            np.vstack([obstacle_half_sizes, half_size]),
        )
        if best_index >= len(_LABEL_ANGLES):
            leader_end = candidate_centres[best_index] - edge_offsets[best_index % len(_LABEL_ANGLES)]
            line = np.array(
                [positions[node], axes.transData.inverted().transform(leader_end / points_per_pixel)]
            )
            axes.plot(
                *line.T, color=GREY, linewidth=0.6, linestyle=":", scalex=False, scaley=False, zorder=1.5
            )
