"""Distributed construction of a spanning tree. The result is independent of message arrival order.

A breadth-first search (BFS) from the root gives the shallowest tree. But an agent only knows that the BFS has
not reached a neighbour if that neighbour reports so at every step, which takes K² messages on a long ring. So
each agent waits only for about as many steps as it has links. An agent that is unreached by then attaches to
a neighbour with a lower ID, and the resulting components merge as in Borůvka's algorithm.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from ..core.context import Place
from ..core.requests import Exchange, Message, Talk

MAX_WAIT_MESSAGES = 2550
"""The swarm's message budget for waiting on the BFS, beyond its link count. It always suffices for 50 agents.
"""


@dataclass
class TreeNode:
    """One agent's node in the spanning tree."""

    parent: list[int]
    """The parent's ID as a one-element list; empty for the root."""
    children: list[int] = field(default_factory=list)
    degrees: dict[int, int] = field(default_factory=dict)
    """The degree of each neighbour except the root."""
    next_step: int = 0
    """The first step after tree construction, equal at all agents."""


def build_spanning_tree(context: Place) -> Talk[TreeNode]:
    """Build the tree by message passing, and return the node of `context.me`. The lowest ID is the root."""
    member_count = len(context.members)
    max_wait_steps = MAX_WAIT_MESSAGES // member_count - 1
    node = yield from _run_bfs(context, min(max(max_wait_steps, len(context.hears) - 1, 1), member_count))
    if max_wait_steps < member_count - 1:  # the BFS may not have reached every agent
        while (components := (yield from _label_components(context, node))) is not None:
            yield from _merge_components(context, node, components)
    return node


def compute_tree_node(context: Place, links: Sequence[Sequence[int]]) -> TreeNode:
    """Return this agent's BFS tree node from all neighbour lists in `links`, without messages."""
    root = context.members[0]
    parents, frontier = {root: root}, {root}
    while frontier:
        # Later entries overwrite earlier ones, so the candidate parent with the highest degree wins.
        candidates = sorted(frontier, key=lambda agent_id: (len(links[agent_id]), -agent_id))
        new_parents = {
            child: agent_id for agent_id in candidates for child in links[agent_id] if child not in parents
        }
        parents, frontier = parents | new_parents, set(new_parents)
    return TreeNode(
        [parents[context.me]] * (context.me != root),
        [peer for peer in context.hears if parents[peer] == context.me],
        {peer: len(links[peer]) for peer in context.hears if peer != root},
    )


def _run_bfs(context: Place, last_step: int) -> Talk[TreeNode]:
    """Run the distributed BFS, and return this agent's node.

    At step d, the agents d hops from the root announce their parent. Each selects the candidate with the
    highest degree, so that fewer agents have children and the total is broadcast fewer times. An agent that
    is unreached at `last_step` attaches to a neighbour with a lower ID, if it has one.
    """
    agent_id, neighbours, root = context.me, context.hears, context.members[0]
    node = TreeNode([root] if root in neighbours else [], next_step=len(context.members) + 1)
    undecided_peers, has_announced = [peer for peer in neighbours if peer != root], agent_id == root
    for step in count(1):
        note: tuple[int, ...] | None = (node.parent[0], len(neighbours)) if node.parent else None
        if note is None and step == last_step and not has_announced:
            node.parent = [min(neighbours)] if min(neighbours) < agent_id else []
            note = [*node.parent, agent_id][0], -len(neighbours)  # a negative degree means unreached
        received = yield Exchange(
            step, None if has_announced else Message(note=note), neighbours, undecided_peers
        )
        announcements = {peer: message.note for peer, message in received.items() if message.note}
        node.children += [peer for peer, (parent, _) in announcements.items() if parent == agent_id]
        node.degrees |= {peer: abs(degree) for peer, (_, degree) in announcements.items()}
        undecided_peers = [peer for peer in undecided_peers if peer not in announcements]
        has_announced = has_announced or note is not None
        if has_announced and not undecided_peers:
            break
        if not has_announced and (
            reached_peers := [peer for peer, (_, degree) in announcements.items() if degree > 0]
        ):
            node.parent = [max(reached_peers, key=node.degrees.__getitem__)]
    return node


def _label_components(context: Place, node: TreeNode) -> Talk[dict[int, int] | None]:
    """Return the component roots of this agent and its neighbours, or None if there is one component."""
    up_step, down_step = node.next_step, node.next_step + 1
    node.next_step += 2
    child_messages = yield Exchange(up_step, hear=node.children)
    subtree_size = 1 + sum(message.note for message in child_messages.values())
    yield Exchange(up_step, Message(note=subtree_size), to=node.parent)
    component = None if subtree_size == len(context.members) else context.me
    for message in (yield Exchange(down_step, hear=node.parent)).values():
        component = message.note
    if component is None:
        yield Exchange(down_step, Message(), to=node.children)
        return None
    non_parents = [peer for peer in context.hears if peer not in node.parent]
    received = yield Exchange(down_step, Message(note=component), context.tells, non_parents)
    return dict.fromkeys([context.me, *node.parent], component) | {
        peer: reply.note for peer, reply in received.items()
    }


def _merge_components(context: Place, node: TreeNode, components: dict[int, int]) -> Talk[None]:
    """Attach each component to its lowest adjacent one in `components`, updating `node`.

    Two passes at least halve the component count.
    """
    agent_id, up_step, down_step = context.me, node.next_step, node.next_step + 1
    node.next_step += 2
    # A candidate edge is the adjacent component, followed by the two ends of a link to it.
    candidate_edges = {
        peer: [components[peer], agent_id, peer]
        for peer in context.hears
        if components[peer] < components[agent_id]
    }
    child_messages = yield Exchange(up_step, hear=node.children)
    candidate_edges |= {child: message.note for child, message in child_messages.items() if message.note}
    next_hop = min(candidate_edges, key=candidate_edges.__getitem__, default=None)
    yield Exchange(
        up_step, Message(note=None if next_hop is None else candidate_edges[next_hop]), to=node.parent
    )
    received = yield Exchange(down_step, hear=node.parent)
    # Reverse the path from the old root to the selected edge: each agent's next hop becomes its parent.
    if next_hop is not None and all(message.note == agent_id for message in received.values()):
        node.parent = [next_hop]
    remaining_peers = [peer for peer in context.hears if peer not in received]
    received |= yield Exchange(
        down_step, Message(note=[*node.parent, agent_id][0]), context.tells, remaining_peers
    )
    node.children = sorted(peer for peer, message in received.items() if message.note == agent_id)
