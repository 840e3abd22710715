"""Stores a sample of a map's readings for its figures, and warns of remote ones."""

from collections.abc import Mapping

import numpy as np

from ...agents.learning.maps.binning import Observations
from ...agents.learning.maps.model import find_remote_points
from ...agents.learning.maps.peaks import Mask
from ...agents.missions.field import Readings
from ...scenarios.worlds.mapping import MappingWorld
from ..results.answers import FieldAnswer
from ..results.field_map import FieldMap
from ..results.figures import Outlier
from .assessment import Assessment
from .omitted_readings import format_reading_list

MAX_SAVED_READINGS = 20_000
"""The maximum number of readings stored for figures."""


def store_reading_sample(
    assessment: Assessment[FieldAnswer],
    agent_readings: Mapping[int, Readings],
    field_map: FieldMap,
    world: MappingWorld,
) -> None:
    """Store a sample of `agent_readings` and their bounding box, and warn of remote positions and times."""
    points, values, _, times = Observations.concatenate(
        [local_readings.observations for local_readings in agent_readings.values()]
    )
    agent_ids = np.repeat(
        list(agent_readings), [local_readings.row_count for local_readings in agent_readings.values()]
    )
    sample, answer = slice(None, None, 1 + len(values) // MAX_SAVED_READINGS), assessment.answer
    answer.reading_points, answer.reading_values, answer.reading_agents = (
        points[sample],
        field_map.to_original_units(values[sample]),
        agent_ids[sample],
    )
    if not len(points):
        return

    def describe_readings(is_listed: Mask) -> str:
        rows = np.concatenate([np.arange(readings.row_count) for readings in agent_readings.values()])
        return format_reading_list(
            [
                Outlier(agent, *world.get_reading_location(agent, row)).format_location()
                for agent, row in zip(agent_ids[is_listed].tolist(), rows[is_listed].tolist(), strict=True)
            ]
        )

    if times is not None and assessment.estimate.time_range:
        answer.reading_times = times[sample]
        if (is_remote := find_remote_points(times[:, None])).any():
            assessment.warnings.append(
                f"{is_remote.sum():,} reading(s) have times far from all others "
                f"({describe_readings(is_remote)}). If their clock was wrong, drop their rows."
            )
    distances = np.abs(points - np.median(points, axis=0))[:, :2].max(axis=1)
    is_outlier = field_map.predictor.find_outlier_positions(points)
    if is_outlier.any():
        assessment.warnings.append(
            f"{is_outlier.sum():,} reading(s) lie far outside the map "
            f"({describe_readings(is_outlier)}). Are they bad positions?"
        )
    elif 0 < np.quantile(distances, 0.8) < 0.005 * distances.max():
        assessment.warnings.append(
            "Most readings lie in under 1% of the map's length, so its pictures and its grid may show "
            "nothing of their detail. If the others are bad positions, drop their rows."
        )
    inliers = points if is_outlier.all() else points[~is_outlier]
    answer.extent = np.column_stack([inliers.min(axis=0), inliers.max(axis=0)])
