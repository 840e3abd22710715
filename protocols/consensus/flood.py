"""Flooding of one small value per agent, and discovery of the remaining members after a failure."""

from collections.abc import Iterable, Sequence, Set
from itertools import count
from typing import Any

from ..core.context import Place
from ..core.requests import Exchange, Message, Talk


class Flood:
    """One agent's flooding state. Each round, it forwards the items that were new in the previous round."""

    def __init__(self, agent_id: int, value: Any) -> None:
        self.values = {agent_id: value}
        self.new_items: list[Any] = [(agent_id, value)]

    def receive_items(self, received: Iterable[Sequence[Any]]) -> None:
        """Merge the (agent, value) lists in `received`, and set `new_items` to the unseen pairs."""
        new_values = {
            agent_id: value for items in received for agent_id, value in items if agent_id not in self.values
        }
        self.values |= new_values
        self.new_items = list(new_values.items())


def discover_members(context: Place) -> Talk[tuple[int, ...]]:
    """Return the agents that `context.me` can reach over bidirectional links, by flooding.

    Round t discovers the agents t hops away, so a round with no new agent ends the search.
    """
    flood, active_peers = Flood(context.me, None), context.hears
    for step in count(1):
        outgoing_items = flood.new_items
        received = yield Exchange(step, Message(note=outgoing_items), active_peers, active_peers)
        if not outgoing_items:
            break
        flood.receive_items(message.note for message in received.values())
        active_peers = tuple(peer for peer in active_peers if received[peer].note)
    return tuple(sorted(flood.values))


def find_reachable(
    source_id: int, out_neighbours: Sequence[Sequence[int]], excluded: Set[int] = frozenset()
) -> set[int]:
    """Return `source_id` and the agents that it reaches via `out_neighbours`, avoiding `excluded`."""
    visited, frontier = {source_id}, {source_id}
    while frontier:
        frontier = {peer for agent_id in frontier for peer in out_neighbours[agent_id]} - visited - excluded
        visited |= frontier
    return visited


def reverse_links(out_neighbours: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return each agent's in-neighbours, given each agent's `out_neighbours`."""
    in_neighbours: list[list[int]] = [[] for _ in out_neighbours]
    for sender, receivers in enumerate(out_neighbours):
        for receiver in receivers:
            in_neighbours[receiver].append(sender)
    return in_neighbours


def find_strong_component(agent_id: int, out_neighbours: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Return the sorted strong component of `agent_id` in `out_neighbours`."""
    ancestors = find_reachable(agent_id, reverse_links(out_neighbours))
    return tuple(sorted(ancestors & find_reachable(agent_id, out_neighbours)))
