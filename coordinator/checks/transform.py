"""Gives the checks of a map the readings and settings that its agents fitted after `survey.transform`."""

from collections.abc import Mapping
from copy import copy

from ...agents.learning.maps.log_transform import LogTransform
from ...agents.missions.field import Readings
from ...agents.model_selection.transform_selection import transform_config
from ...scenarios.worlds.mapping import MappingWorld


def transform_inputs(
    world: MappingWorld, agent_readings: Mapping[int, Readings] | None, transform: LogTransform | None
) -> tuple[MappingWorld, Mapping[int, Readings] | None]:
    """Return `world` and `agent_readings` under `transform`. The held-out readings keep their unit."""
    if transform is None:
        return world, agent_readings
    world = copy(world)
    world.model_config = transform_config(world.model_config, transform)
    return world, agent_readings and {
        agent: Readings(*transform.transform_readings(local_readings.observations))
        for agent, local_readings in agent_readings.items()
    }
