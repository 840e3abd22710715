"""An exploration's step-by-step playback, and its error against readings and bytes."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.ticker import EngFormatter

from ...agents.learning.basis import GridBasis
from ...agents.learning.maps.binning import Observations
from ...agents.learning.maps.grid import GridModel
from ...agents.learning.posterior import posterior_at
from ...agents.missions.explore.mission import predict_mean_and_field_std, sends_readings
from ...agents.model_selection.payloads import build_payload
from ...agents.model_selection.selection import AnyModel
from ...protocols.core.requests import Array
from ...scenarios.fields import compute_pixel_centres
from ..formatting import format_bytes
from ..results.answers import ExploreAnswer
from ..results.field_map import decode_model
from ..results.figures import Step
from ..results.result import Result
from . import field
from .map_figures import get_axis_labels
from .page import COLOURS, GREY, FigureSpec, Section, Text, escape_label, render_template
from .playback import build_axis_data, encode_frames, get_canvas_shape

MAX_PLAYBACK_FRAMES = 60
_RASTER_SIZE = 96
"""Pixels per axis. The browser interpolates them."""


def build_sections(answer: ExploreAnswer, result: Result) -> Iterator[Section]:
    """Yield the sections of the final map, followed by the playback and the error curves."""
    yield from field.build_sections(answer, result)
    explanation = (
        "Each dot is a reading, and each colour a robot. The colours of the maps are the same at every step. "
        "The uncertainty is one number a step: the root mean square of the second map. Neither holds noise."
    )
    if result.lost:
        explanation += " When a robot is lost, its readings leave the map."
    readings_caption = "The map's error beside the uncertainty, which leaves out detail that no basis holds."
    bytes_caption = "The same against all that the robots have sent to each other."
    yield Section(
        "The mission",
        [
            render_template("playback.html", mission=build_playback_data(result)),
            Text(explanation),
            FigureSpec("error-by-readings", readings_caption, partial(_draw_error, result, "readings")),
            FigureSpec("error-by-bytes", bytes_caption, partial(_draw_error, result, "total_bytes")),
        ],
    )


def predict_at_step(result: Result, step: int, points: Array) -> tuple[Array, Array]:
    """Return the mean and the field's standard deviation at `points` after `result.steps[step]`."""
    answer = result.answer
    assert result.steps and isinstance(answer, ExploreAnswer)
    record = result.steps[step]
    if record["basis"]:
        model: AnyModel = GridModel(msgspec.convert(record["basis"], GridBasis), record["noise_std"], np.inf)
    elif record is result.steps[-1]:
        final_map = result.get_field_map()
        return predict_mean_and_field_std(final_map.predictor, final_map.posterior, points)
    else:
        assert answer.step_models is not None
        model = decode_model(str(answer.step_models[step]))
    completed_steps, robot_ids = slice(record["step"]), np.flatnonzero(np.isfinite(answer.track_values[step]))
    observations = [
        Observations(answer.tracks[completed_steps, robot_id], answer.track_values[completed_steps, robot_id])
        for robot_id in robot_ids
    ]
    if sends_readings(build_payload(result.settings.consensus.payload)):
        observations = [Observations.concatenate(observations)]
    predictor = model.build_predictor(model.compute_total_statistics(observations))
    posterior = posterior_at(
        predictor.statistics, answer.step_gamma[step, : predictor.basis.size], predictor.noise_std
    )
    return predict_mean_and_field_std(predictor, posterior, points)


def build_playback_data(result: Result) -> dict[str, Any]:
    """Return the data for the playback script. Positions are fractions of the region's sides."""
    answer = result.answer
    assert result.steps and isinstance(answer, ExploreAnswer) and answer.extent is not None
    lower, upper = answer.extent.T
    points = lower + compute_pixel_centres(_RASTER_SIZE) * (upper - lower)
    frame_steps = np.unique(
        np.linspace(0, len(result.steps) - 1, MAX_PLAYBACK_FRAMES).round().astype(int)
    ).tolist()
    predictions = np.stack([predict_at_step(result, step, points) for step in frame_steps], axis=1)
    means, stds = predictions.reshape(2, -1, _RASTER_SIZE, _RASTER_SIZE)
    *names, quantity = get_axis_labels(answer, result)
    panels = [
        encode_frames(f"Estimate: {quantity}", means, "viridis", means[-1].min(), means[-1].max()),
        encode_frames(
            f"Standard deviation of the estimate: {quantity}", stds, "YlOrBr", 0.0, np.quantile(stds, 0.99)
        ),
    ]
    tracks = ((answer.tracks - lower) / (upper - lower)).round(4).swapaxes(0, 1)
    palette = colormaps["tab10" if len(tracks) <= 10 else "tab20"]
    return {
        "shape": get_canvas_shape(upper - lower),
        "panels": panels,
        "axes": [build_axis_data(*axis) for axis in zip(names, lower, upper, strict=True)],
        "frames": [
            {"step": step + 1, "text": _format_step_caption(result.steps, step)} for step in frame_steps
        ],
        "start": len(frame_steps) - 1,
        "slider": "Step",
        "tracks": [track[np.isfinite(track[:, 0])].tolist() for track in tracks],
        "colours": [to_hex(palette(robot_id % palette.N)) for robot_id in range(len(tracks))],
    }


def _format_step_caption(steps: list[Step], step_index: int) -> str:
    """Return the playback caption of `steps[index]`."""
    step = steps[step_index]
    return (
        f"Step {step['step']:,} of {len(steps):,}: {step['readings']:,} readings, RMSE {step['rmse']:.4g}, "
        f"uncertainty {step['uncertainty']:.4g}, {format_bytes(step['total_bytes'])} sent"
    )


def _draw_error(result: Result, x_quantity: Literal["readings", "total_bytes"], axes: Axes) -> None:
    """Draw the RMSE and the uncertainty of each step against `x_quantity`."""
    assert result.steps
    x = [step[x_quantity] for step in result.steps]
    rmse, uncertainty = zip(*((step["rmse"], step["uncertainty"]) for step in result.steps), strict=True)
    marker = "o" if len(x) < 20 else ""
    axes.plot(x, rmse, marker=marker, color=COLOURS[0], label="RMSE against the truth")
    axes.plot(x, uncertainty, marker=marker, color=COLOURS[1], label="uncertainty")
    if result.settings.explore and (target := result.settings.explore.target):
        axes.axhline(target, color=GREY, linestyle="--", linewidth=1, label="target")
    name = "readings" if x_quantity == "readings" else "bytes"
    axes.set(
        title=f"Error by {name}", xlabel="readings in the map" if x_quantity == "readings" else "broadcast"
    )
    if name == "bytes":
        axes.xaxis.set_major_formatter(EngFormatter("B"))
    assert isinstance(result.answer, ExploreAnswer)
    axes.set(xlim=(0, None), ylim=(0, None), ylabel=escape_label(get_axis_labels(result.answer, result)[2]))
    axes.grid(axis="y")
    axes.legend()
