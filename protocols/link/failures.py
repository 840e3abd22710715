"""A swarm's set of failures: agents that have exited, and links that have timed out.

A timeout cannot distinguish a failed neighbour from a failed link, so it only removes the link. An agent is
excluded when no link to it remains.
"""

from collections.abc import Iterable, Sequence

from .settings import EndpointSettings

type FailedLink = tuple[int, int]
"""A (receiver, sender) pair in which the receiver timed out."""
type Failures = frozenset[int | FailedLink]


def get_failed_links(failures: Iterable[int | FailedLink]) -> list[FailedLink]:
    """Return the links in `failures`, sorted."""
    return sorted(failure for failure in failures if isinstance(failure, tuple))


def get_failed_agents(failures: Iterable[int | FailedLink]) -> list[int]:
    """Return the agent IDs in `failures`, sorted."""
    return sorted(failure for failure in failures if isinstance(failure, int))


def get_suspects(failures: Failures) -> set[int]:
    """Return the agents in `failures` that have exited or are the sender of a failed link."""
    return {failure if isinstance(failure, int) else failure[1] for failure in failures}


def filter_connected_peers(agent_id: int, peers: Iterable[int], failures: Failures) -> tuple[int, ...]:
    """Return the `peers` that have not failed and whose link with `agent_id` works in both directions."""
    return tuple(peer for peer in peers if failures.isdisjoint((peer, (agent_id, peer), (peer, agent_id))))


def remove_failed_links(out_neighbours: Sequence[Sequence[int]], failures: Failures) -> list[list[int]]:
    """Return the directed adjacency lists `out_neighbours` without the agents and links in `failures`."""
    return [
        [peer for peer in peers if failures.isdisjoint((sender, peer, (peer, sender)))]
        for sender, peers in enumerate(out_neighbours)
    ]


def is_excluded(settings: EndpointSettings, failures: Failures) -> bool:
    """Return whether `failures` excludes the agent of `settings`: it has failed, or no peer receives from it.

    Two agents that timed out on each other are a network partition, not an exclusion.
    """
    agent_id, out_neighbours = settings.agent_id, settings.out_neighbours
    is_suspected = any(
        (peer, agent_id) in failures and (agent_id, peer) not in failures for peer in out_neighbours
    )
    remaining_receivers = (
        remove_failed_links(settings.directed_links, failures)[agent_id]
        if settings.directed_links
        else filter_connected_peers(agent_id, out_neighbours, failures)
    )
    return agent_id in failures or (is_suspected and not remaining_receivers)
