"""The base classes of a mission's settings and of an agent's data."""

from enum import StrEnum
from functools import partial
from typing import Any, ClassVar, get_args

import msgspec
from msgspec import Struct

from ...protocols.collectives import Swarm
from ...protocols.core.requests import Talk
from ...protocols.endpoint.interface import EndpointFactory
from ...protocols.endpoint.outcome import Mission
from ...protocols.plugins.spec import PluginSpec


class MissionKind(StrEnum):
    """The values are stored as a result's `kind`. mypy reports each registry that lacks a member."""

    FIELD = "field"
    LINEAR = "linear"
    NETWORK = "network"
    EXPLORE = "explore"
    LIVE = "live"


class LocalData(Struct, frozen=True):
    """One agent's private data."""

    @property
    def row_count(self) -> int:
        """The number of readings."""
        return 0

    @property
    def layout_description(self) -> str | None:
        """A description of what must be equal for every agent, such as the columns."""
        return None


class Task[Data: LocalData, AgentResult](Struct, frozen=True):
    """A mission's settings, equal for all agents.

    A subclass declares the types of its data and its result.
    """

    kind: ClassVar[MissionKind]

    def run(self, data: Data, swarm: Swarm) -> Talk[AgentResult]:
        """Run one attempt on this agent's `data`. After a failure, the survivors start another."""
        raise NotImplementedError

    def start(self, data: Data) -> Mission | EndpointFactory:
        """Return the mission for `data`. Override this in place of `run` to keep state between attempts."""
        return partial(self.run, data)

    def list_plugin_specs(self) -> list[PluginSpec]:
        """Return the plug-ins, other than the protocol, that an agent must have registered."""
        return []

    @property
    def hides_readings(self) -> bool:
        """Whether no fact about an agent's data may reach the coordinator, not even its row count."""
        return False

    @property
    def clock_speed(self) -> float:
        """The mission's seconds per second of wall time, when the agents are processes."""
        return 1.0

    @property
    def needs_lazy_modules(self) -> bool:
        """Whether the agents are likely to use the parts of SciPy that are imported lazily."""
        return True

    def list_local_warnings(self, data: Data) -> list[str]:
        """Return the warnings on `data` that only its owner may see."""
        return []

    def decode_data(self, decoded: object) -> Data:
        """Convert the msgpack object `decoded` to this task's data type."""
        data: Data = msgspec.convert(decoded, self._get_type_arguments()[0])
        return data

    def decode_agent_result(self, decoded: object) -> AgentResult:
        """Convert the msgpack object `decoded` to this task's result type."""
        agent_result: AgentResult = msgspec.convert(decoded, self._get_type_arguments()[1])
        return agent_result

    @classmethod
    def compile_decoders(cls) -> None:
        """Make msgspec resolve and cache the annotations of this task and its data, which takes 10 ms."""
        msgspec.msgpack.Decoder(tuple[cls, cls._get_type_arguments()[0]])  # type: ignore[misc, valid-type]

    @classmethod
    def _get_type_arguments(cls) -> tuple[Any, ...]:
        """Return the data type and the result type that this subclass declares."""
        return get_args(cls.__orig_bases__[0])  # type: ignore[attr-defined]
