"""Evaluates and draws the rasters and readings of a mapped field."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from ...protocols.core.requests import Array
from ...scenarios.config.schema import SurveySettings
from ...scenarios.errors import BadInput
from ...scenarios.fields import KnownField, build_raster_field
from ...scenarios.map_extent import MapExtent
from ...scenarios.worlds.field import get_final_time_s, load_known_field
from ..results.answers import FieldAnswer
from ..results.result import Result, get_map_extent
from ..results.time_scales import find_current_readings
from .map_axes import MapAxes, build_colour_norm
from .page import (
    COLOURS,
    OVERLAY_GID,
    TEXT_COLOUR,
    FigureSpec,
    escape_label,
)
from .readout import Readout

_MEAN_RASTER_SIZE = 220
_STD_RASTER_SIZE = 80
"""Predictive variances cost ten times as much as means, and are smoother."""
_MAX_READOUT_READINGS = 1000  # positions of readings at which the page can show the map
_SLICE_COUNT = 3
"""Slices of a map in three dimensions, each drawn with the readings of its layer."""
_COLLINEARITY_THRESHOLD = 0.02
"""Readings are collinear if their extent across the line is below this fraction of its length."""


def get_figure_extent(result: Result) -> MapExtent:
    """Return the extent of the figures of `result`: a known field's region, or a margin around a survey."""
    return get_map_extent(result).add_margin(0 if result.settings.field else 0.03)


def list_slice_heights(extent: MapExtent) -> list[float | None]:
    """Return the third coordinate of each slice of `extent`, or only None in two dimensions."""
    return [None] if extent.z_range is None else list(extent.get_slice_heights(_SLICE_COUNT))


def get_height_label(result: Result) -> str:
    """Return the name of the third coordinate of `result`."""
    return escape_label((result.settings.survey and result.settings.survey.z) or "z")


def find_points_in_layer(points: Array, extent: MapExtent, z: float | None) -> NDArray[np.bool_]:
    """Return the mask of `points` in the layer of the slice at `z`. In two dimensions that is all of them."""
    if z is None or extent.z_range is None:
        return np.ones(len(points), bool)
    return np.asarray(np.abs(points[:, -1] - z) <= 1.000001 * np.ptp(extent.z_range) / (2 * _SLICE_COUNT))


def get_axis_labels(answer: FieldAnswer, result: Result) -> tuple[str, str, str]:
    """Return the labels of x, y and the value, with their units where known."""
    if true_field := get_true_field(answer, result):
        units = {"x": true_field.length_unit, "y": true_field.length_unit, "value": true_field.unit}
        x, y, value = (f"{name} ({unit})" if unit else name for name, unit in units.items())
        return x, y, value
    survey = result.settings.survey or SurveySettings()
    x, y = ("longitude", "latitude") if survey.centre else ("x", "y")
    return survey.x or x, survey.y or y, survey.quantity


class MapFigures(MapAxes):
    """The figures of one map or slice, which share an extent and a colour scale."""

    def __init__(self, answer: FieldAnswer, result: Result) -> None:
        self.field_map = result.get_field_map()
        self.points = np.empty((0, 2)) if answer.reading_points is None else answer.reading_points
        self.values = np.empty(0) if answer.reading_values is None else answer.reading_values
        self.reading_agents = np.empty(0, int) if answer.reading_agents is None else answer.reading_agents
        true_field = get_true_field(answer, result)
        self.time = result.get_map_time()
        time_label = "" if self.time is None else result.time_format.format_time(self.time)
        super().__init__(get_figure_extent(result), get_axis_labels(answer, result), time_label)
        # A changing map's figures show only the readings near its time.
        self.is_current, self.period_text = np.full(len(self.values), self.time is None), ""
        if answer.reading_times is not None and self.time is not None:
            self.is_current = find_current_readings(answer, answer.reading_times, self.time)
            times = answer.reading_times[self.is_current]
            period = dict.fromkeys(map(result.time_format.format_time, (times.min(), times.max())))
            self.period_text = f" {'from' if len(period) > 1 else 'at'} {' to '.join(period)}"
        self.true_field, self.centres = (
            true_field,
            answer.centres[answer.support[answer.support < len(answer.centres)]],
        )
        self.is_subsampled = len(self.points) < sum(
            result.agents[agent_id].readings or 0 for agent_id in result.contributors
        )

    def evaluate_slice(self, z: float | None) -> MapFigures:
        """Evaluate the rasters at height `z`, which is None in two dimensions, and return `self`.

        This discards the readings and bases outside the slice, so call it on a copy for each height.
        """
        self.z, extent = z, self.extent
        if z is not None and extent.z_range is not None:
            is_in_layer = find_points_in_layer(self.points, extent, z)
            self.points, self.values, self.reading_agents, self.is_current = (
                self.points[is_in_layer],
                self.values[is_in_layer],
                self.reading_agents[is_in_layer],
                self.is_current[is_in_layer],
            )
            self.centres = self.centres[np.abs(self.centres[:, 2] - z) <= self.field_map.predictor.width[2]]

        def add_height(points: Array) -> Array:
            return points if z is None else np.insert(points, 2, z, axis=1)

        downsampling = 1 if z is None else 2  # a point costs seven times as much in three dimensions
        mean_ticks = extent.build_ticks(_MEAN_RASTER_SIZE // downsampling)
        std_ticks = replace(extent, resolution=2 * extent.resolution).build_ticks(
            _STD_RASTER_SIZE // downsampling
        )
        points, std_points = (
            add_height(extent.projection.to_plane(extent.expand_ticks(ticks)))
            for ticks in (mean_ticks, std_ticks)
        )
        self.mean = self.field_map.predict_mean(points, self.time).reshape(len(mean_ticks[1]), -1)
        self.truth = self.true_field.at(points).reshape(self.mean.shape) if self.true_field else None
        self.peak_position = extent.expand_ticks(mean_ticks)[self.mean.argmax()]
        self.reading_coordinates = coordinates = extent.from_plane(self.points)

        rows = np.flatnonzero(((extent.lower <= coordinates) & (coordinates <= extent.upper)).all(axis=1))
        rows = rows[np.unique(coordinates[rows], axis=0, return_index=True)[1]]
        rows = rows[:: 1 + len(rows) // _MAX_READOUT_READINGS]
        readout_points = np.vstack([std_points, add_height(self.points[rows, :2])])
        mean, std = self.field_map.predict(readout_points, self.time)
        truth = self.true_field.at(readout_points) if self.true_field else None
        self.readout = Readout(
            self.quantity, self.axis_labels[:2], extent, std_ticks, mean, std, truth, coordinates[rows]
        )
        self.std = std[: len(std_points)].reshape(len(std_ticks[1]), -1)
        self.colour_norm = build_colour_norm(
            self.mean if self.truth is None else np.append(self.mean, self.truth)
        )
        return self

    @property
    def has_error_bars(self) -> bool:
        """Whether the evaluated slice has standard deviations. Those of a point estimate are NaN."""
        return not np.isnan(self.std).all()

    def build_figures(self) -> Iterator[FigureSpec]:
        """Yield the figures that apply: profile, estimate, truth, uncertainty, error, readings and agents."""
        scale_note = "" if self.is_to_scale else " The axes are not to the same scale."
        if self.z is None and _is_collinear(self.points):
            caption = "The readings lie on one line. This is the map along it."
            caption += f" Dots are readings{self.period_text}." * bool(self.period_text)
            yield FigureSpec("profile", caption, self.draw_profile, (11.2, 3.6), is_wide=True)
        build_raster_spec = partial(FigureSpec, size_inches=self.size_inches, readout=self.readout)
        # Most bases of a changing map belong to other times, so their centres say nothing about this one.
        overlay_description = "the centre of each basis in use, as a cross" * (self.time is None)
        yield build_raster_spec(
            "map",
            f"The swarm's estimate.{scale_note}",
            self.draw_map,
            overlay_description=overlay_description,
        )
        if self.truth is not None:
            yield build_raster_spec("truth", "The true field, in the same colours.", self.draw_truth)
        if self.has_error_bars:
            readings_note = f" Dots are readings{self.period_text}." if self.is_current.any() else ""
            caption = f"The standard deviation of a new reading, noise included.{readings_note}"
            yield build_raster_spec("uncertainty", caption, self.draw_uncertainty)
        if self.truth is not None:
            yield build_raster_spec("error", "The estimate less the truth.", self.draw_error)
        elif self.is_current.any():
            subject = (
                f"An even sample of {self.is_current.sum():,} readings"
                if self.is_subsampled
                else "The readings"
            )
            caption = f"{subject}{self.period_text}, in the map's colours."
            yield FigureSpec("readings", caption, self.draw_readings, self.size_inches)
        if self.truth is None and len(set(self.reading_agents)) > 1:
            caption = f"Who read where{' at any time' * bool(self.time_label)}, with one colour per agent."
            yield FigureSpec("owners", caption, self.draw_reading_agents, self.size_inches)

    def draw_map(self, axes: Axes) -> None:
        """Draw the estimated mean, with a cross at each active basis of a static map."""
        self.draw_raster(axes, "Estimate", self.mean, "viridis", self.colour_norm)
        if self.time is not None:
            return
        active_centres = self.extent.from_plane(self.centres)
        marker_size = float(
            np.clip(125 * (self.field_map.predictor.width[:2] / self.extent.lengths).min(), 1.2, 6.5)
        )
        # A pale outline keeps the paper's black crosses visible on dark colours.
        axes.plot(
            *active_centres.T,
            "x",
            color="white",
            alpha=0.55,
            markersize=1.1 * marker_size,
            markeredgewidth=0.42 * marker_size,
        )
        axes.plot(
            *active_centres.T, "x", color="black", markersize=marker_size, markeredgewidth=0.23 * marker_size
        )
        for marker_line in axes.lines:
            marker_line.set_gid(OVERLAY_GID)

    def draw_truth(self, axes: Axes) -> None:
        """Draw the true field, in the estimate's colours."""
        assert self.truth is not None
        self.draw_raster(axes, "Truth", self.truth, "viridis", self.colour_norm)

    def draw_uncertainty(self, axes: Axes) -> None:
        """Draw the predictive standard deviation, with a dot at each current reading."""
        self.draw_std(axes, self.std, self.reading_coordinates[self.is_current])

    def draw_error(self, axes: Axes) -> None:
        """Draw the estimate minus the truth, on a symmetric colour scale."""
        assert self.truth is not None
        error = self.mean - self.truth
        self.draw_raster(axes, "Error", error, "RdBu_r", build_colour_norm(np.append(error, -error)))

    def draw_readings(self, axes: Axes) -> None:
        """Draw the current readings as dots, in the estimate's colours."""
        values, coordinates = self.values[self.is_current], self.reading_coordinates[self.is_current]
        title = f"Readings nearest\nto {self.time_label}" if self.time_label else "Readings"
        scatter_artist = self._scatter_readings(
            axes, title, coordinates, c=values, cmap="viridis", norm=self.colour_norm
        )
        min_colour_value, max_colour_value = scatter_artist.get_clim()
        has_values_below, has_values_above = values.min() < min_colour_value, values.max() > max_colour_value
        self._add_colorbar(
            axes,
            scatter_artist,
            self.quantity,
            extend=("neither", "min", "max", "both")[has_values_below + 2 * has_values_above],
        )

    def draw_reading_agents(self, axes: Axes) -> None:
        """Draw the readings as dots, with one colour per agent."""
        agent_ids = self.reading_agents
        agent_count = int(agent_ids.max()) + 1
        categorical_colormap = colormaps["tab10" if agent_count <= 10 else "tab20"]
        colormap = (
            ListedColormap(categorical_colormap(np.arange(agent_count)))
            if agent_count <= 20
            else colormaps["turbo"]
        )
        scatter_artist = self._scatter_readings(
            axes,
            "Readings by agent",
            self.reading_coordinates,
            c=agent_ids,
            cmap=colormap,
            vmin=-0.5,
            vmax=agent_count - 0.5,
        )
        self._add_colorbar(axes, scatter_artist, "agent", ticks=MaxNLocator(integer=True, min_n_ticks=1))

    def draw_profile(self, axes: Axes) -> None:
        """Draw the mean and its 95% interval along the line of collinear readings."""
        points = self.points
        centroid = points.mean(axis=0)
        direction = _compute_principal_axes(points)[1][0]
        direction = direction * np.sign(direction[np.abs(direction).argmax()])
        reading_offsets = (points - centroid) @ direction
        offsets = np.linspace(reading_offsets.min(), reading_offsets.max(), 800)
        mean, std = self.field_map.predict(centroid + offsets[:, None] * direction, self.time)
        distance, band = offsets - offsets[0], (mean - 1.96 * std, mean + 1.96 * std)
        axes.fill_between(distance, *band, color=COLOURS[0], alpha=0.18, linewidth=0, label="95% interval")
        readings = reading_offsets[self.is_current] - offsets[0], self.values[self.is_current]
        axes.plot(*readings, ".", color=TEXT_COLOUR, markersize=3, label="readings")
        axes.plot(distance, mean, color=COLOURS[0], label="estimate")
        unit = " (m)" if self.extent.projection.centre else ""
        title = f"Profile at {self.time_label}" if self.time_label else "Profile"
        axes.set(title=title, xlabel=f"distance along the line{unit}", ylabel=escape_label(self.quantity))
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0)


def get_true_field(answer: FieldAnswer, result: Result) -> KnownField | None:
    """Return the true field at the run's end, from the stored raster or the scenario, or else None."""
    if answer.truth is not None and answer.extent is not None:
        (west, east), (south, north) = answer.extent.tolist()
        return build_raster_field(answer.truth, ((west, east), (south, north)))
    with suppress(BadInput):  # its file may have moved since the run
        if result.settings.field:
            return load_known_field(result.settings.field).freeze_time(get_final_time_s(result.settings))
    return None


def _compute_principal_axes(points: Array) -> tuple[Array, Array]:
    """Return the singular values of the centred `points`, and their directions as rows."""
    return np.linalg.svd(points - points.mean(axis=0), full_matrices=False)[1:]


def _is_collinear(points: Array) -> bool:
    """Return whether `points` lie close to one line."""
    if len(points) < 2 or not np.ptp(points, axis=0).any():
        return False
    major_spread, minor_spread = _compute_principal_axes(points)[0]
    return bool(minor_spread < _COLLINEARITY_THRESHOLD * major_spread)
