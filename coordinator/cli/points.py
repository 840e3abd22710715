"""Plans the outputs of `map`: the prediction points of `--at`, and the formats of `--export`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ...scenarios.errors import BadInput
from ...scenarios.export.formats import RasterFormat
from ...scenarios.plan import RunPlan
from ...scenarios.tables.projection import Projection
from ...scenarios.tables.readers.survey import read_points_and_times
from ..results.predictions import write_predictions
from ..results.result import Result
from .stderr import print_warnings


def plan_predictions(
    points_file: Path | None, formats: Sequence[RasterFormat], plan: RunPlan
) -> Callable[[Result], None]:
    """Validate `points_file` before the run, and return the writer of `predictions.csv` and of `formats`."""
    survey = plan.scenario.survey
    assert survey and plan.world.shares
    reading_points = np.concatenate([local_data.points for local_data in plan.world.shares])
    lower, upper = reading_points.min(axis=0), reading_points.max(axis=0)
    if len(reading_points) > 1 and (lower == upper).all():
        raise BadInput(
            f"All {len(reading_points):,} positions are the same, so there is nothing to map. "
            f"If {survey.x!r} and {survey.y!r} are the wrong columns, give --x and --y."
        )
    if points_file is None:
        return partial(write_predictions, formats=formats)
    warnings: list[str] = []
    assert plan.world.input_report
    time_options = plan.scenario.time_options.derive_for_points(plan.world.input_report)
    xy, times = read_points_and_times(
        points_file, survey.x, survey.y, survey.centre is not None, survey.z, warnings, time_options
    )
    print_warnings(warnings)
    try:
        points = Projection(survey.centre).to_plane(xy[:, :2])
    except BadInput as error:
        raise BadInput(f"{points_file}: {error}") from None
    lower, upper = lower[:2], upper[:2]
    if np.abs(points - np.clip(points, lower, upper)).max(axis=1).min() > (upper - lower).max():
        print_warnings(
            [f"Every point of {points_file} is far from the readings. Are they in the same coordinates?"]
        )
    return partial(write_predictions, xy=xy, times=times, formats=formats)
