"""Admits connecting agents until the swarm is complete, and assigns their ids."""

from ...agents.runtime.control_messages import PACKAGE_VERSION, Hello, compute_code_checksum
from ...scenarios.plan import RunPlan
from ...scenarios.topologies import format_agent_ids


class Admission:
    """The agents that have sent a `Hello`, by routing id."""

    def __init__(self, plan: RunPlan) -> None:
        self._agent_count, self._needs_data = plan.agent_count, plan.world.shares is None
        self.pending_agents: dict[bytes, Hello] = {}
        self.is_closed = False

    def admit_agent(self, routing_id: bytes, hello: Hello) -> str | None:
        """Add the agent that sent `hello`. Returns the reason for rejecting it, or None if it is admitted."""
        if hello.version != PACKAGE_VERSION:
            return f"The agent runs swarmsbl {hello.version:.40}, but the coordinator runs {PACKAGE_VERSION}."
        if self.is_closed or len(self.pending_agents) == self._agent_count:
            return f"The swarm already has its {self._agent_count} agents."
        if hello.requested_id is not None and not 0 <= hello.requested_id < self._agent_count:
            return (
                f"The agent asks for --id {hello.requested_id}, "
                f"but the agents are 0 to {self._agent_count - 1}."
            )
        if hello.requested_id is not None and any(
            other.requested_id == hello.requested_id for other in self.pending_agents.values()
        ):
            return f"Another agent has taken --id {hello.requested_id}."
        if not _is_on_loopback(hello) and any(
            other.address == hello.address for other in self.pending_agents.values()
        ):
            return f"Another agent is at {hello.address:.80} already. Check --advertise."
        if self._needs_data and not hello.has_data:
            return "The scenario names no files, so each agent needs --data FILE."
        if hello.has_data and not self._needs_data:
            return (
                "The agent has --data, but the scenario brings data of its own. "
                "Use a [survey], [matrices] or [samples] table with no files."
            )
        self.pending_agents[routing_id] = hello
        return None

    def describe_missing_agents(self) -> str:
        """Return a sentence that lists the unclaimed ids, or "" unless every agent requested one."""
        requested_ids = {hello.requested_id for hello in self.pending_agents.values()}
        if not requested_ids or None in requested_ids:
            return ""
        return f" Missing: --id {format_agent_ids(sorted(set(range(self._agent_count)) - requested_ids))}."

    def describe_unreachable_agent(self) -> str | None:
        """Return an error message if an agent listens on loopback while others are on another host."""
        external_hosts = {hello.host for hello in self.pending_agents.values() if not _is_on_loopback(hello)}
        for hello in self.pending_agents.values():
            if _is_on_loopback(hello) and external_hosts - {hello.host}:
                return (
                    f"An agent on {hello.host!r:.80} listens on loopback, where other hosts cannot call it. "
                    "Give it the coordinator's network address, or its own as --advertise."
                )
        return None

    def get_code_mismatch_warnings(self) -> list[str]:
        """Return a warning that names the hosts whose source checksum differs from the coordinator's."""
        hosts = {
            hello.host
            for hello in self.pending_agents.values()
            if hello.code_checksum and hello.code_checksum != compute_code_checksum()
        }
        host_list = ", ".join(sorted(map(repr, hosts)))
        warning = (
            f"The code on {host_list:.200} differs from the coordinator's, "
            f"though both are version {PACKAGE_VERSION}."
        )
        return [warning] if hosts else []

    def assign_agent_ids(self) -> dict[int, bytes]:
        """Close admission, and return the routing id for each agent id.

        Agents that requested no id get the free ones in order of host and pid.
        """
        self.is_closed = True
        routing_ids_by_requested_id = {
            hello.requested_id: routing_id
            for routing_id, hello in self.pending_agents.items()
            if hello.requested_id is not None
        }
        unassigned_agents = sorted(
            (hello.host, hello.pid, routing_id)
            for routing_id, hello in self.pending_agents.items()
            if hello.requested_id is None
        )
        free_ids = (
            agent_id for agent_id in range(self._agent_count) if agent_id not in routing_ids_by_requested_id
        )
        return routing_ids_by_requested_id | {
            agent_id: routing_id
            for agent_id, (*_, routing_id) in zip(free_ids, unassigned_agents, strict=False)
        }


def _is_on_loopback(hello: Hello) -> bool:
    """Return whether the agent that sent `hello` listens on a loopback address."""
    return hello.address.startswith("tcp://127.")
