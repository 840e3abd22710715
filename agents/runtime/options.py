"""The options that start an agent, and the record of its finished run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...protocols.endpoint.outcome import Outcome
from ..missions.task import LocalData
from . import control_messages as control


@dataclass(frozen=True)
class FinishedRun:
    """An agent's record of a run that it has completed."""

    hello: control.Hello
    assignment: control.Assignment
    ready: control.Ready
    start_time: float
    outcome: Outcome
    final_counters: control.FinalCounters


@dataclass(frozen=True)
class AgentOptions:
    """An agent's network addresses, credentials and callbacks. Hosts are IP addresses."""

    coordinator: tuple[str, int]
    listen: tuple[str, int] = ("127.0.0.1", 0)
    advertise: tuple[str, int] = ("", 0)
    """The address that neighbours connect to. An empty host or port 0 defaults to that of `listen`."""
    secret: bytes | None = None
    requested_id: int | None = None
    read_local_data: Callable[[dict[str, Any]], LocalData] | None = None
    """Reads the agent's local file, given the scenario's data source settings."""
    timeout_s: float = 120.0
    is_remote: bool = False
    """Whether it was started manually, so it has its own copy of the code and can outlive the coordinator."""
    log_message: Callable[[str], None] = lambda _: None
    """Receives status messages for the user."""
    describe_input: Callable[[], object] = lambda: None
    save_result: Callable[[FinishedRun], None] | None = None
    """Saves the agent's result locally. If set, an assigned agent continues without its coordinator."""
