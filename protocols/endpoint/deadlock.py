"""Distinguishes a deadlocked swarm from a slow one, and reports what each agent is blocked on."""

from collections.abc import Mapping

from msgspec import Struct

from ..link.failures import Failures
from ..link.retransmission import SendHistory
from ..link.wire import MessageKey

_MAX_LISTED_AGENTS = 20
"""The maximum number of agents that one error message describes."""


class AgentState(Struct, tag=True):
    """A snapshot of one agent."""

    description: str
    """A phrase that completes a sentence such as "Agent 3 …"."""
    plugin: str | None = None
    """The plug-in in which the agent is suspended, with its traceback."""
    failures: Failures = frozenset()
    finished: bool = False
    awaited_peers: tuple[int, ...] = ()
    key: MessageKey = (0, 0)
    series_start: MessageKey | None = None
    """The first key of the current slot series, if the agent is blocked on a slot."""
    send_histories: dict[int, SendHistory] = {}
    leave_key: MessageKey | None = None

    def may_unblock(self, waiter_id: int, waiter_state: AgentState) -> bool:
        """Return whether this agent has sent anything that could unblock `waiter_id` in `waiter_state`."""
        has_left_series = (
            waiter_state.series_start is not None
            and self.leave_key is not None
            and self.leave_key >= waiter_state.series_start
        )
        return has_left_series or (
            waiter_id in self.send_histories and self.send_histories[waiter_id].may_include(waiter_state.key)
        )


def detect_deadlock(states: Mapping[int, AgentState]) -> str | None:
    """Return an error message if `states`, which need not be simultaneous, prove a deadlock, or else None.

    Consider a set of agents that each wait for an unsent message from an agent that has finished or is in the
    set. The first of them to proceed would need another to have proceeded earlier, so none ever does.
    """

    def is_unsent(peer: int, agent_id: int) -> bool:
        sender, waiter = states.get(peer), states[agent_id]
        return (
            sender is not None
            and sender.failures == waiter.failures
            and not sender.may_unblock(agent_id, waiter)
        )

    dependencies = {
        agent_id: {peer for peer in states[agent_id].awaited_peers if is_unsent(peer, agent_id)}
        for agent_id in states
    }
    finished_ids = {agent_id for agent_id, state in states.items() if state.finished}
    blocked_ids = set(dependencies) - finished_ids
    while True:
        inactive_ids = blocked_ids | finished_ids
        unblocked_ids = {
            agent_id for agent_id in blocked_ids if dependencies[agent_id].isdisjoint(inactive_ids)
        }
        if not unblocked_ids:
            break
        blocked_ids -= unblocked_ids
    return (
        f"The agents wait for each other: the protocol has a deadlock.\n{format_states(states)}"
        if blocked_ids
        else None
    )


def format_stall(states: Mapping[int, AgentState], seconds: float) -> str:
    """Return the error message for a swarm in `states` that has made no progress for `seconds`."""
    return f"The swarm has made no progress for {seconds:,.0f} s.\n{format_states(states)}"


def format_states(states: Mapping[int, AgentState]) -> str:
    """Return one line per agent in `states`, followed by each distinct plug-in traceback."""
    sorted_ids = sorted(states, key=lambda agent_id: (states[agent_id].finished, agent_id))
    lines = [
        f"Agent {agent_id} {states[agent_id].description}." for agent_id in sorted_ids[:_MAX_LISTED_AGENTS]
    ]
    if len(sorted_ids) > _MAX_LISTED_AGENTS:
        lines.append(f"{len(sorted_ids) - _MAX_LISTED_AGENTS:,} more agents are not listed.")
    first_agent_by_plugin = {
        states[agent_id].plugin: agent_id for agent_id in reversed(sorted_ids) if states[agent_id].plugin
    }
    for plugin, agent_id in sorted(first_agent_by_plugin.items(), key=lambda item: item[1]):
        lines.append(f"Agent {agent_id} is in {plugin}")
    return "\n".join(lines)
