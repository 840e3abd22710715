"""The task class of each mission kind. Imports are lazy, so that an agent loads only its own mission."""

from typing import Any

from .task import MissionKind, Task
lazy from .explore.mission import Explore
lazy from .field import MapField
lazy from .linear import FitLinear
lazy from .live import Live
lazy from .network import LearnNetwork


def get_task_type(kind: MissionKind) -> type[Task[Any, Any]]:
    """Import and return the task class of `kind`."""
    match kind:
        case MissionKind.FIELD:
            return MapField
        case MissionKind.LINEAR:
            return FitLinear
        case MissionKind.NETWORK:
            return LearnNetwork
        case MissionKind.EXPLORE:
            return Explore
        case MissionKind.LIVE:
            return Live
