"""The axes that a map's figures share."""

from itertools import pairwise

import numpy as np
import pytest

from swarmsbl.coordinator.report.map_axes import MapAxes, build_colour_norm
from swarmsbl.coordinator.report.page import FigureSpec, render_figure
from swarmsbl.scenarios.map_extent import MapExtent
from swarmsbl.scenarios.tables.projection import Projection


@pytest.mark.full_figures
@pytest.mark.parametrize(
    ("left", "width", "height", "min_label_count"),
    [(0, 10, 10, 3), (-122.3456789, 9.5e-7, 1.3e-6, 2), (-122.34, 0.0095, 0.018, 2), (512_345, 900, 3000, 1)],
)
def test_x_labels_do_not_overlap(left, width, height, min_label_count):
    lower = np.array([left, 47.0])
    extent = MapExtent(Projection(), lower, np.add(lower, [width, height]), np.full(2, width / 100))
    map_axes, drawn_axes, values = MapAxes(extent, ("x", "y", "value")), [], np.eye(2)

    def draw_map(axes):
        map_axes.draw_raster(axes, "", values, "viridis", build_colour_norm(values))
        drawn_axes.append(axes)

    render_figure(FigureSpec("map", "", draw_map, map_axes.size_inches))
    labels = [
        label for label in drawn_axes[0].get_xticklabels() if 0 <= label.get_position()[0] - left <= width
    ]
    assert len(labels) >= min_label_count
    assert all(a.get_window_extent().x1 < b.get_window_extent().x0 for a, b in pairwise(labels))
