"""An exact sum over a spanning tree: one convergecast of partial sums, then one broadcast of the total.

Each agent must know its neighbours, the member count and the lowest member ID (the root) in advance.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..core.context import Place
from ..core.requests import Array, Exchange, Talk
from ..encoding.payloads import DENSE, BlockCodec, BytesCodec, Codec, Reduction
from ..plugins.registry import PROTOCOLS
from .backend import Backend
from .spanning_tree import TreeNode, build_spanning_tree, compute_tree_node


@PROTOCOLS.register("tree")
class Tree(Backend):
    """The default protocol. A plug-in can reuse its exact `maximum`."""

    def __init__(self, context: Place) -> None:
        super().__init__(context)
        self._node: TreeNode | None = None

    def sum(self, share: Array, cuts: NDArray[np.intp]) -> Talk[Array]:
        return (yield from self._reduce_and_broadcast(share, np.add, DENSE)).copy()

    def maximum(self, values: Array) -> Talk[Array]:
        return (yield from self._reduce_and_broadcast(values, np.maximum, DENSE)).copy()

    def allreduce[T](self, value: T, reduction: Reduction[T]) -> Talk[T]:
        return self._reduce_and_broadcast(value, reduction.combine, reduction)

    def broadcast[T](self, value: T, encoding: Codec[T]) -> Talk[T]:
        """Return the root's `value` as decoded from its message, so that the root holds the same bits."""
        node = yield from self._ensure_tree()
        down_step, decode = node.next_step + 1, partial(encoding.decode, like=value)
        if node.parent:
            received = yield Exchange(
                down_step, hear=node.parent, read=lambda message: (message, decode(message))
            )
            ((message, value),) = received.values()
        elif node.children:
            value = decode(message := encoding.encode(value))
        if node.children:
            yield Exchange(down_step, message, to=node.children)
        return value

    def broadcast_bytes(self, block: bytes) -> Talk[bytes]:
        return self.broadcast(block, BytesCodec())

    @property
    def broadcast_count(self) -> int:
        assert self._node
        return bool(self._node.parent) + bool(self._node.children)

    def use_links(self, links: Sequence[Sequence[int]]) -> None:
        self._node = compute_tree_node(self._context, links)

    def allgather(self, block: bytes) -> Talk[dict[int, bytes]]:
        """Return every member's `block`, by member.

        An agent with children broadcasts each block once, and a leaf broadcasts only its local block.
        """
        node = yield from self._ensure_tree()
        context, codec = self._context, BlockCodec(self._context.members)
        direct_step, up_step, down_step = range(node.next_step, node.next_step + 3)
        blocks_by_agent = {context.me: block}

        def receive_blocks(step: int, senders: list[int]) -> Talk[list[int]]:
            received = yield Exchange(step, hear=senders, read=codec.decode)
            new_blocks = {
                agent: block
                for peer_blocks in received.values()
                for agent, block in peer_blocks.items()
                if agent not in blocks_by_agent
            }
            blocks_by_agent.update(new_blocks)
            return list(new_blocks)

        def send_blocks(step: int, agents: Iterable[int], recipients: list[int]) -> Exchange:
            return Exchange(
                step, codec.encode({agent: blocks_by_agent[agent] for agent in agents}), recipients
            )

        # An agent adjacent to all others broadcasts directly, bypassing the tree.
        full_degree = len(context.members) - 1
        sends_directly = bool(node.parent) and len(context.hears) == full_degree
        yield send_blocks(direct_step, [context.me], list(context.tells) if sends_directly else [])
        yield from receive_blocks(
            direct_step, [peer for peer, degree in node.degrees.items() if degree == full_degree]
        )
        descendants = yield from receive_blocks(up_step, node.children)
        is_relay = len(node.parent + node.children) > 1
        yield send_blocks(
            up_step, [context.me] * (not sends_directly) + descendants * is_relay, node.parent + node.children
        )
        ids_from_parent = yield from receive_blocks(up_step, node.parent)
        ids_from_parent += yield from receive_blocks(down_step, node.parent)
        yield send_blocks(down_step, ids_from_parent, node.children)
        return dict(sorted(blocks_by_agent.items()))

    def _reduce_and_broadcast[T](self, value: T, combine: Callable[[T, T], T], codec: Codec[T]) -> Talk[T]:
        """Convergecast `value` to the root, combining in a fixed order, and broadcast the result."""
        value = yield from self._convergecast(value, combine, codec)
        return (yield from self.broadcast(value, codec))

    def _convergecast[T](self, value: T, combine: Callable[[T, T], T], codec: Codec[T]) -> Talk[T]:
        """Combine `value` with the children's results, send that to the parent, and return it."""
        node = yield from self._ensure_tree()
        up_step = node.next_step
        if node.children:
            received = yield Exchange(up_step, hear=node.children, read=partial(codec.decode, like=value))
            for child_value in received.values():
                value = combine(value, child_value)
            del received  # as large as `value` for each child, and the broadcast may take long
        if node.parent:
            yield Exchange(up_step, codec.encode(value), to=node.parent)
        return value

    def _ensure_tree(self) -> Talk[TreeNode]:
        """Return this agent's tree node, building the spanning tree on first use."""
        if self._node is None:
            self._node = yield from build_spanning_tree(self._context)
        return self._node
