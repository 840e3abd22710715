"""Figures of the probability that a mapped field exceeds each of `survey.threshold`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from ...protocols.core.requests import Array
from ...scenarios.fitted_map import format_exceedance_name, format_threshold, parse_thresholds
from ..results.answers import FieldAnswer
from ..results.result import Result
from .map_axes import MapAxes
from .map_figures import MapFigures, get_height_label, list_slice_heights
from .page import TEXT_COLOUR, FigureSpec, Section, escape_label

_RASTER_SIZE, _SLICE_RASTER_SIZE = 120, 50  # a point costs seven times as much in three dimensions
_LINE_STYLES = {0.1: "dotted", 0.9: "solid"}  # by the contour's probability


def build_sections(answer: FieldAnswer, result: Result) -> Iterator[Section]:
    """Yield a section with a figure per threshold and slice, unless the map has no error bars."""
    survey = result.settings.survey
    if not (survey and survey.threshold) or result.estimate.log_evidence is None:
        return
    figures, thresholds, specs = MapFigures(answer, result), parse_thresholds(survey.threshold), []
    field_map, extent = figures.field_map, figures.extent
    ticks = extent.build_ticks(_RASTER_SIZE if extent.z_range is None else _SLICE_RASTER_SIZE)
    for slice_number, z in enumerate(list_slice_heights(extent), 1):
        positions = extent.expand_ticks(ticks if z is None else [*ticks, np.array([z])])
        layers = field_map.predict_layers(field_map.project_positions(positions), figures.time, thresholds)
        slice_text = "" if z is None else f"\nat {get_height_label(result)} = {z:.4g}"
        for threshold in thresholds:
            spec = build_figure(figures, ticks, layers, threshold, slice_text)
            specs.append(spec if z is None else replace(spec, name=f"{spec.name}-{slice_number}"))
    yield Section("Exceedance", specs)


def build_figure(
    map_axes: MapAxes, ticks: list[Array], layers: Mapping[str, Array], threshold: float, slice_text: str = ""
) -> FigureSpec:
    """Return the figure of `threshold`, from the predicted `layers` at the nodes of `ticks`."""
    name, threshold_text = format_exceedance_name(threshold), format_threshold(threshold)
    probabilities = layers[name].reshape(len(ticks[1]), -1)

    def draw_figure(axes: Axes) -> None:
        title = f"{escape_label(map_axes.quantity)} above {threshold_text}{slice_text}"
        map_axes.draw_raster(axes, title, probabilities, "coolwarm", Normalize(0, 1), "probability")
        for level, style in _LINE_STYLES.items():
            if probabilities.min() < level < probabilities.max():
                axes.contour(
                    *ticks, probabilities, [level], colors=TEXT_COLOUR, linestyles=style, linewidths=0.9
                )

    caption = (
        f"The probability that {map_axes.quantity} exceeds {threshold_text}, without sensor noise. "
        f"It is above 90% (solid line) on {np.mean(probabilities > 0.9):.0%} of this area, "
        f"and below 10% (dotted line) on {np.mean(probabilities < 0.1):.0%}."
    )
    return FigureSpec(name, caption, draw_figure, map_axes.size_inches)
