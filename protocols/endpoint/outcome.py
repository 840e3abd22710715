"""The ways in which an agent's mission ends, and the termination condition for the swarm."""

from collections.abc import Callable, Mapping, Set
from typing import Any

from msgspec import Struct

from ..collectives import Swarm
from ..core.requests import Talk
from ..core.trace import AgentTrace
from ..link.failures import Failures, get_suspects

type Mission = Callable[[Swarm], Talk[object]]


class Outcome(Struct, tag=True):
    """An agent's mission has finished. A later failure can restart it and produce another outcome."""

    result: Any
    """The mission's return value. Its task defines the type."""
    members: tuple[int, ...]
    failures: Failures
    consensus_s: float
    solve_s: float
    trace: AgentTrace


class AgentExit(Struct, tag=True):
    """An agent exits: by `radio.crash` if `planned`, or else because the other agents have excluded it."""

    planned: bool
    history: Any = None
    """What its mission has recorded for the report so far, if anything."""


class Stopwatch:
    """Divides an agent's elapsed time into consensus time and computation time."""

    def __init__(self, now: float) -> None:
        self._start_time = self._work_start_time = now
        self.consensus_s = self.solve_s = 0.0

    def begin_work(self, now: float) -> None:
        self._work_start_time = now

    def end_work(self, now: float) -> None:
        self.solve_s += now - self._work_start_time

    def record_exchange(self, now: float) -> None:
        """Set `consensus_s` to the time elapsed at `now`, excluding computation."""
        self.consensus_s = now - self._start_time - self.solve_s


def select_final_outcomes(
    outcomes: Mapping[int, Outcome], agent_count: int, exited_agents: Set[int]
) -> dict[int, Outcome] | None:
    """Return the survivors' `outcomes` once no later outcome can supersede any of them, or else None."""
    if len(outcomes.keys() | exited_agents) < agent_count:
        return None
    views = {(outcome.members, outcome.failures) for outcome in outcomes.values()}
    exclusions = [(get_suspects(failures).difference(members), failures) for members, failures in views]
    # An agent can be excluded after it finishes. Mutual exclusion means a network partition.
    final_outcomes = {
        agent_id: outcome
        for agent_id, outcome in sorted(outcomes.items())
        if agent_id not in exited_agents
        and not any(agent_id in excluded and failures > outcome.failures for excluded, failures in exclusions)
    }
    for members, failures in {(outcome.members, outcome.failures) for outcome in final_outcomes.values()}:
        if any(
            not final_outcomes[member].failures >= failures for member in members if member in final_outcomes
        ):
            return None
    return final_outcomes
