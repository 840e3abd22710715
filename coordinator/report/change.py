"""A changing field's playback over the survey, and its mean over the area against time."""

from collections.abc import Callable, Iterator
from datetime import UTC
from functools import partial
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from ...protocols.core.requests import Array
from ...scenarios.tables.time_format import TimeFormat
from ...scenarios.tables.time_text import NANOSECONDS_PER_UNIT, SECONDS_PER_DAY
from ..parallel import run_parallel
from ..results.answers import FieldAnswer
from ..results.result import Result
from .map_axes import build_colour_norm
from .map_figures import (
    find_points_in_layer,
    get_axis_labels,
    get_figure_extent,
    get_height_label,
    list_slice_heights,
)
from .page import COLOURS, TEXT_COLOUR, FigureSpec, Section, Text, escape_label, render_template
from .playback import build_axis_data, encode_frames, get_canvas_shape

_FRAME_COUNT = 41
_MEAN_RASTER_SIZE, _STD_RASTER_SIZE = 40, 20
"""Pixels per axis, which the browser interpolates. Each takes about a second over all frames."""
_MAX_DOTS_PER_FRAME = 200
_SERIES_TIME_COUNT, _SERIES_RASTER_SIZE = 300, 8
"""The time series has more times than the playback, so that it resolves a month of daily cycles."""
_MIN_LABEL_STEPS = 4  # per interval between frames, so that rounded times stay evenly spaced


def build_sections(answer: FieldAnswer, result: Result) -> Iterator[Section]:
    """Yield the section on the field over time, if the map changes."""
    if not result.estimate.time_range:
        return
    history = _MapHistory(answer, result)
    explanation = (
        "The colours are the same at every time. Each frame is fitted to earlier and later readings."
    )
    caption = "The map's mean and range over a coarse grid of the area."
    if answer.reading_times is not None:
        explanation += " Dots are the readings nearest in time to the frame, in the colours of the estimate."
        caption += " Dots are readings."
    yield Section(
        "The field over time",
        [
            render_template("playback.html", mission=history.build_playback_data()),
            Text(explanation),
            FigureSpec("over-time", caption, history.draw_time_series, (11.2, 3.6), is_wide=True),
        ],
    )


class _MapHistory:
    """A changing map over the time range of its readings."""

    def __init__(self, answer: FieldAnswer, result: Result) -> None:
        map_time = result.get_map_time()
        assert result.estimate.time_range and map_time is not None
        self.answer, self.result, self.field_map = answer, result, result.get_field_map()
        self.time_range, self.map_time = result.estimate.time_range, map_time
        self.extent = get_figure_extent(result)
        self.axis_labels = get_axis_labels(answer, result)
        self.heights = list_slice_heights(self.extent)

    def build_playback_data(self) -> dict[str, Any]:
        """Return the data for the playback script: a panel per slice, and in two dimensions the std."""
        times, start_frame = self._select_frame_times()
        quantity, extent = self.axis_labels[2], self.extent
        # A point costs more in three dimensions, and the mean of a transformed map needs the variance.
        size = _MEAN_RASTER_SIZE // (2 if extent.z_range is not None or self.field_map.transform else 1)
        means = np.array(
            [self._evaluate_frames(self.field_map.predict_mean, times, size, z) for z in self.heights]
        )
        colour_norm = build_colour_norm(means)
        low, high = np.asarray(colour_norm.inverse([0.0, 1.0])).tolist()
        panels = []
        for z, frames in zip(self.heights, means, strict=True):
            slice_text = "" if z is None else f" at {get_height_label(self.result)} = {z:.4g}"
            panel = encode_frames(f"Estimate{slice_text}: {quantity}", frames, "viridis", low, high)
            panels.append(panel | {"dots": self._build_dots(times, z, low, high)})
        if extent.z_range is None and self.result.estimate.log_evidence is not None:
            frames = self._evaluate_frames(
                lambda *query: self.field_map.predict(*query)[1], times, _STD_RASTER_SIZE, None
            )
            title, (low, high) = "Standard deviation of a reading", np.quantile(frames, [0, 0.99])
            panels.append(encode_frames(title, frames, "YlOrBr", low, high))
        axes = [
            build_axis_data(*axis) for axis in zip(self.axis_labels, extent.lower, extent.upper, strict=False)
        ]
        if extent.projection.centre:
            axes[0]["ticks"] = [
                (fraction, f"{extent.expand_ticks([np.array([float(text)]), np.zeros(1)])[0, 0]:z.8g}")
                for fraction, text in axes[0]["ticks"]
            ]
        return {
            "shape": get_canvas_shape(extent.lengths),
            "panels": panels,
            "axes": axes,
            "frames": [{"text": self.result.time_format.format_time(time)} for time in times],
            "start": start_frame,
            "slider": "Time",
            "tracks": [],
        }

    def _select_frame_times(self) -> tuple[Array, int]:
        """Return round times across the survey, and the index of the frame that shows the map's time."""
        times, interval = np.linspace(*self.time_range, _FRAME_COUNT, retstep=True)
        max_step = interval / _MIN_LABEL_STEPS
        has_minutes = self.result.time_format.kind != "elapsed" and max_step >= 60
        step = 60.0 if has_minutes else 10 ** np.floor(np.log10(max_step))
        times[1:-1] = np.round(times[1:-1] / step) * step
        start_frame = int(np.abs(times - self.map_time).argmin())
        if times[0] < self.map_time < times[-1] and 0 < start_frame < len(times) - 1:
            times[start_frame] = self.map_time
        return times, start_frame

    def _evaluate_frames(
        self, predict: Callable[[Array, Array], Array], times: Array, size: int, z: float | None
    ) -> Array:
        """Return the rasters of `predict`, indexed by time, y and x. Two processes can share the times."""
        jobs = [partial(predict, *self._build_queries(half, size, z)) for half in np.array_split(times, 2)]
        return np.concatenate(run_parallel(jobs)).reshape(len(times), size, size)

    def _build_queries(self, times: Array, size: int, z: float | None) -> tuple[Array, Array]:
        """Return the points and times of a `size` × `size` raster at height `z`, at each of `times`."""
        extent = self.extent
        ticks = np.linspace(extent.lower, extent.upper, 2 * size + 1)[1::2].T  # the pixel centres
        points = extent.projection.to_plane(extent.expand_ticks(list(ticks)))
        points = points if z is None else np.insert(points, 2, z, axis=1)
        return np.tile(points, (len(times), 1)), np.repeat(times, len(points))

    def _build_dots(self, times: Array, z: float | None, low: float, high: float) -> list[list[Any]]:
        """Return, per frame, the position fractions and the colour of the readings nearest to it in time."""
        answer, extent = self.answer, self.extent
        if answer.reading_times is None:
            return [[] for _ in times]
        assert answer.reading_points is not None and answer.reading_values is not None
        fractions = (extent.from_plane(answer.reading_points) - extent.lower) / (extent.upper - extent.lower)
        colours = colormaps["viridis"]((answer.reading_values - low) / (high - low))
        frame_indices = np.searchsorted((times[1:] + times[:-1]) / 2, answer.reading_times)
        is_in_layer, dots = find_points_in_layer(answer.reading_points, extent, z), []
        for frame_index, time in enumerate(times):
            rows = np.flatnonzero(is_in_layer & (frame_indices == frame_index))
            rows = rows[np.abs(answer.reading_times[rows] - time).argsort()[:_MAX_DOTS_PER_FRAME]]
            # The nearest in time is drawn last, on top of a station's other readings.
            dots.append([[*fractions[row].round(3).tolist(), to_hex(colours[row])] for row in rows[::-1]])
        return dots

    def draw_time_series(self, axes: Axes) -> None:
        """Draw the map's mean and range over the area against time, with the readings and the mapped time."""
        times, answer = np.linspace(*self.time_range, _SERIES_TIME_COUNT), self.answer
        size = _SERIES_RASTER_SIZE if self.extent.z_range is None else _SERIES_RASTER_SIZE // 2
        means = np.hstack(
            [
                self.field_map.predict_mean(*self._build_queries(times, size, z)).reshape(len(times), -1)
                for z in self.heights
            ]
        )
        scale, offset = _configure_time_axis(axes, self.result.time_format)
        x = scale * times + offset
        band = means.min(axis=1), means.max(axis=1)
        axes.fill_between(x, *band, color=COLOURS[0], alpha=0.18, linewidth=0, label="range over the area")
        if answer.reading_times is not None and answer.reading_values is not None:
            axes.plot(
                scale * answer.reading_times + offset,
                answer.reading_values,
                ".",
                color=TEXT_COLOUR,
                alpha=0.5,
                markersize=float(np.clip(120 / np.sqrt(len(answer.reading_times)), 1, 6)),
                markeredgewidth=0,
                label="readings",
            )
        axes.plot(x, means.mean(axis=1), color=COLOURS[0], label="mean over the area")
        if times[0] <= self.map_time <= times[-1]:
            axes.axvline(
                scale * self.map_time + offset, color=COLOURS[1], linestyle="--", label="mapped time"
            )
        margin = 0.01 * (x[-1] - x[0])
        axes.set(title="Over time", ylabel=escape_label(self.axis_labels[2]))
        axes.set_xlim(x[0] - margin, x[-1] + margin)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, borderaxespad=0)


def _configure_time_axis(axes: Axes, time_format: TimeFormat) -> tuple[float, float]:
    """Label the x axis in `time_format`, and return the scale and the offset from seconds to its unit."""
    if time_format.kind == "elapsed":
        axes.set_xlabel(f"time ({time_format.unit})" if time_format.unit else "time")
        return 1e9 / NANOSECONDS_PER_UNIT[time_format.unit or "s"], 0.0
    utc_offset_s = time_format.utc_offset_s or 0
    locator = AutoDateLocator(UTC, minticks=3, maxticks=9)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    if time_format.kind == "epoch":
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, UTC))  # type: ignore[no-untyped-call]
    else:
        axes.xaxis.set_major_formatter(
            lambda days, _: time_format.format_time(days * SECONDS_PER_DAY - utc_offset_s)
        )
    zone_text = "" if time_format.utc_offset_s is None else f" (UTC{utc_offset_s / 3600:+g})"
    axes.set_xlabel("time" + zone_text.replace("+0)", ")"))
    return 1 / SECONDS_PER_DAY, utc_offset_s / SECONDS_PER_DAY
