"""The axes and colour bar that all figures of one map share."""

from math import floor, log10
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from ...protocols.core.requests import Array
from ...scenarios.map_extent import MapExtent
from .page import (
    TEXT_COLOUR,
    escape_label,
)

_MAX_ASPECT_RATIO = 4.0
"""A more elongated map is stretched to fill its axes."""
_AXES_BOUNDS = (0.1, 0.1, 0.69, 0.82)  # left, bottom, width and height, as fractions of the figure
_DIGIT_WIDTH_INCHES = 0.084  # in a tick label


class MapAxes:
    """Draws over `extent`. `axis_labels` name x, y and the value, and any `time_label` joins each title."""

    def __init__(self, extent: MapExtent, axis_labels: tuple[str, str, str], time_label: str = "") -> None:
        self.extent, self.axis_labels, self.time_label = extent, axis_labels, time_label
        self.quantity = axis_labels[2]
        self.aspect_ratio = extent.lengths[1] / extent.lengths[0]
        self.size_inches = (5.6, float(np.clip(0.9 + 4.0 * self.aspect_ratio, 2.6, 5.6)))
        self.is_to_scale = 1 / _MAX_ASPECT_RATIO <= self.aspect_ratio <= _MAX_ASPECT_RATIO

    def draw_std(self, axes: Axes, std: Array, coordinates: Array) -> None:
        """Draw the raster `std`, with a dot at each of the readings' `coordinates`."""
        self.draw_raster(axes, "Standard deviation of a reading", std, "YlOrBr", build_colour_norm(std))
        marker_size = float(np.clip(60 / np.sqrt(len(coordinates) + 1), 0.7, 4))
        axes.plot(
            *coordinates.T, "o", color=TEXT_COLOUR, alpha=0.7, markersize=marker_size, markeredgewidth=0
        )

    def draw_raster(
        self, axes: Axes, title: str, values: Array, colormap: str, colour_norm: Normalize, label: str = ""
    ) -> None:
        """Draw the raster `values` with `title`, and a colour bar whose `label` defaults to the quantity."""
        # Values lie at pixel centres, so the image extends half a pixel beyond the axes.
        half_pixel = (self.extent.upper - self.extent.lower) / (2 * np.subtract(values.shape[::-1], 1))
        (left, bottom), (right, top) = self.extent.lower - half_pixel, self.extent.upper + half_pixel
        image = axes.imshow(
            values,
            colormap,
            colour_norm,
            origin="lower",
            extent=(left, right, bottom, top),
            interpolation="bilinear",
            interpolation_stage="data",
        )
        self._configure_axes(axes, f"{title}\nat {self.time_label}" if self.time_label else title)
        self._add_colorbar(axes, image, label or self.quantity)

    def _scatter_readings(
        self, axes: Axes, title: str, coordinates: Array, **colour_options: Any
    ) -> ScalarMappable:
        """Scatter the reading `coordinates` with matplotlib's `colour_options`, and return the artist."""
        marker_size = float(np.clip(9000 / len(coordinates), 3, 40))
        x, y = coordinates.T
        scatter_artist: ScalarMappable = axes.scatter(x, y, s=marker_size, linewidths=0, **colour_options)
        self._configure_axes(axes, title)
        return scatter_artist

    def _configure_axes(self, axes: Axes, title: str) -> None:
        """Set the `title`, limits, labels, aspect ratio and ticks that all of the figures share."""
        (left, bottom), (right, top) = self.extent.lower, self.extent.upper
        axes.set(title=title, xlim=(left, right), ylim=(bottom, top), aspect="auto")
        axes.set(xlabel=escape_label(self.axis_labels[0]), ylabel=escape_label(self.axis_labels[1]))
        # A fixed position gives all maps of a field the same size, whatever their labels.
        axes.figure.set_layout_engine(None)  # type: ignore[union-attr]
        axes.set_position(_AXES_BOUNDS)
        axes.set_box_aspect(float(np.clip(self.aspect_ratio, 1 / _MAX_ASPECT_RATIO, _MAX_ASPECT_RATIO)))
        label_count = self._count_fitting_x_labels()
        # To reach `min_n_ticks`, matplotlib may halve the step.
        axes.locator_params(axis="x", nbins=min(label_count, 4), min_n_ticks=min(label_count // 2, 3) or 1)
        axes.locator_params(axis="y", nbins=3 if self.aspect_ratio < 0.5 else 5)
        if self.extent.projection.centre and (
            left < -180 or (right > 180 and self.extent.projection.min_longitude)
        ):
            axes.xaxis.set_major_formatter(
                lambda longitude, _: f"{180 - (180 - longitude) % 360:.8g}".replace("-", "−")
            )
        axes.spines[:].set_visible(True)

    def _count_fitting_x_labels(self) -> int:
        """Return how many tick labels fit side by side along x, which is at least 1."""
        left, right = self.extent.lower[0], self.extent.upper[0]
        decimal_count = max(1 - floor(log10((right - left) / 2 or 1.0)), 0)
        label_length = max(len(f"{x:.{decimal_count}f}") for x in (left, right))
        width_inches = min(
            _AXES_BOUNDS[2] * self.size_inches[0],
            _AXES_BOUNDS[3] * self.size_inches[1] / min(self.aspect_ratio, _MAX_ASPECT_RATIO),
        )
        return max(int(width_inches / (_DIGIT_WIDTH_INCHES * (label_length + 1))), 1)

    def _add_colorbar(self, axes: Axes, mappable: ScalarMappable, label: str, **options: Any) -> None:
        """Add a colour bar for `mappable` to the right of `axes`."""
        colorbar_axes = axes.inset_axes(
            (1.03, 0, 0.04 * float(np.clip(self.aspect_ratio, 1, _MAX_ASPECT_RATIO)), 1)
        )
        axes.figure.colorbar(
            mappable, cax=colorbar_axes, label=escape_label(label), **options
        ).outline.set_visible(False)


def build_colour_norm(values: Array) -> Normalize:
    """Return a colour scale for `values`. A flat map gets a margin, which hides rounding errors."""
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    margin = 0.0 if high - low > 1e-9 * abs(high) else 0.1 * abs(high) or 1.0
    return Normalize(low - margin, high + margin)
