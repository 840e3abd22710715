"""The check and the answer class of each mission kind. Imports are lazy, so that a run loads only its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...agents.missions.task import MissionKind
from ..results.answers import Answer, ExploreAnswer, FieldAnswer, LinearAnswer, LiveAnswer, NetworkAnswer
lazy from .assessment import Assessment
lazy from .explore import check_exploration
lazy from .field import check_map
lazy from .linear import check_linear
lazy from .live import check_live
lazy from .network import check_network

type CheckFunction = Callable[[Any, Sequence[int], Mapping[int, Any]], Assessment[Any]]
"""Takes the world, the contributing agents' ids and each agent's result."""


def get_check(kind: MissionKind) -> CheckFunction:
    """Import and return the function that assesses a run of `kind`."""
    match kind:
        case MissionKind.FIELD:
            return check_map
        case MissionKind.LINEAR:
            return check_linear
        case MissionKind.NETWORK:
            return check_network
        case MissionKind.EXPLORE:
            return check_exploration
        case MissionKind.LIVE:
            return check_live


def get_answer_type(kind: MissionKind) -> type[Answer]:
    """Return the class that holds the arrays of a result of `kind`."""
    match kind:
        case MissionKind.FIELD:
            return FieldAnswer
        case MissionKind.LINEAR:
            return LinearAnswer
        case MissionKind.NETWORK:
            return NetworkAnswer
        case MissionKind.EXPLORE:
            return ExploreAnswer
        case MissionKind.LIVE:
            return LiveAnswer
