"""The report's sections and key figures of a mapped field."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from ..results.answers import FieldAnswer
from ..results.change_text import describe_change
from ..results.result import Result
from .map_axes import build_colour_norm
from .map_figures import MapFigures, get_height_label, list_slice_heights
from .page import (
    Block,
    Highlights,
    Section,
    Text,
)


def build_sections(answer: FieldAnswer, result: Result) -> Iterator[Section]:
    """Yield the map section, or one section per slice for a map in three dimensions."""
    figures = MapFigures(answer, result)
    slices = [copy(figures).evaluate_slice(z) for z in list_slice_heights(figures.extent)]
    introduction: list[Block] = [_build_map_highlights(slices, result)]
    if figures.time_label:
        introduction.append(Text(" ".join(map(_to_sentence, describe_change(result)))))
    if figures.extent.z_range is None:
        title = f"The map at {figures.time_label}" if figures.time_label else "The map"
        yield Section(title, [*introduction, *slices[0].build_figures()])
        return
    colour_norm = build_colour_norm(np.concatenate([layer.mean for layer in slices]))
    for slice_number, layer in enumerate(slices, 1):
        layer.colour_norm = colour_norm
        specs = [replace(spec, name=f"{spec.name}-{slice_number}") for spec in layer.build_figures()]
        title = f"The map at {get_height_label(result)} = {layer.z:.4g}"
        time_text = f", at {figures.time_label}" if figures.time_label else ""
        yield Section(title + time_text, [*introduction * (slice_number == 1), *specs])


def _to_sentence(line: str) -> str:
    """Return the summary `line` with a full stop, and a capital unless it starts with code."""
    return f"T{line[1:]}." if line.startswith("the ") else f"{line}."


def _build_map_highlights(layers: Sequence[MapFigures], result: Result) -> Highlights:
    """Return the range, the peak and the median standard deviation over `layers`."""
    peak_layer = max(layers, key=lambda layer: layer.mean.max())
    low, high = min(layer.mean.min() for layer in layers), peak_layer.mean.max()
    median_std = float(np.median([layer.std for layer in layers]))
    peak_coordinates = [
        f"{name} {_format_to_resolution(value, span / 300)}"
        for name, value, span in zip(
            peak_layer.axis_labels,
            peak_layer.peak_position,
            peak_layer.extent.upper - peak_layer.extent.lower,
            strict=False,
        )
    ] + [f"on the slice at {peak_layer.z or 0:.4g}"] * (peak_layer.z is not None)
    low_text, high_text, std_text = (
        _format_to_resolution(value, median_std / 10) for value in (low, high, median_std)
    )
    items = [(peak_layer.time_label, "the time mapped: the field changes")] * bool(peak_layer.time_label)
    items += [
        (
            f"{low_text} to {high_text}",
            f"range of {peak_layer.quantity} on the {'map' if peak_layer.z is None else 'slices'}",
        ),
        (high_text, f"peak, at {', '.join(peak_coordinates)}"),
    ]
    if peak_layer.has_error_bars:
        caption = "typical error: the standard deviation of a new reading, at its median over the map"
        items.append((f"± {std_text}", caption))
    if result.estimate.rmse is None:
        items.append(("no score", "on held-out readings: add --holdout 0.2, or --test FILE"))
    return Highlights(items)


def _format_to_resolution(value: float, resolution: float) -> str:
    """Format `value` with enough decimals to show a difference of `resolution`."""
    decimals = -int(np.floor(np.log10(resolution))) if 0 < resolution < np.inf else 3
    return f"{value:.3g}" if decimals > 12 or abs(value) > 1e12 else f"{value:z,.{max(decimals, 0)}f}"
