"""Selects each agent's mask partners from the spanning tree, and exchanges public keys with them.

An agent's children form a path of partners that starts at the agent and ends at its parent, or at itself
for the root. These paths are an open ear decomposition, so the partner graph stays connected without any one
agent (Whitney, 1932). An agent has at most three partners, and one more for each child that has children.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from ..core.requests import Exchange, Message, Talk
from ..link.wire import InvalidFrameError

KEY_BYTES = 32
KEY_EXCHANGE_STEP_COUNT = 2


def exchange_public_keys(
    agent_id: int, public_key: bytes, parent: Sequence[int], children: Sequence[int], first_step: int
) -> Talk[set[bytes]]:
    """Return the public keys of this agent's mask partners. `parent` is empty for the root.

    Each agent sends `public_key` to its tree neighbours. Each agent with children then relays the path of its
    children and its parent, as the XOR of each two consecutive keys. Both of those agents know one of the two
    keys, so one block serves both.
    """
    neighbours = [*parent, *children]
    announcement = Message(np.frombuffer(public_key, np.uint8), True if children else None)
    announcements = yield Exchange(first_step, announcement, neighbours, neighbours, _decode_announcement)
    keys = {peer: key for peer, (key, _) in announcements.items()}
    relays = [*parent, *(child for child in children if announcements[child][1])]

    path = [*children, *parent]
    blocks = b"".join(_xor_keys(keys[first], keys[second]) for first, second in pairwise(path))
    local_path = Message(np.frombuffer(blocks, np.uint8), path) if children else None
    adjacent_keys = yield Exchange(
        first_step + 1, local_path, neighbours, relays, partial(_decode_adjacent_keys, agent_id, public_key)
    )
    partners = {keys[child] for child in children[:1]}
    if not parent:
        partners.update(keys[child] for child in children[-1:])
    for relay, (previous_key, next_key) in adjacent_keys.items():
        partners.add(previous_key or keys[relay])
        if relay in parent:
            partners.add(next_key or keys[relay])
    return partners


def _xor_keys(first: bytes, second: bytes) -> bytes:
    return (int.from_bytes(first) ^ int.from_bytes(second)).to_bytes(KEY_BYTES)


def _decode_announcement(message: Message) -> tuple[bytes, bool]:
    """Return the sender's key in `message`, and whether the sender has children."""
    if message.values.nbytes != KEY_BYTES:
        raise InvalidFrameError("malformed")
    return message.values.tobytes(), bool(message.note)


def _decode_adjacent_keys(agent_id: int, public_key: bytes, message: Message) -> list[bytes | None]:
    """Return the keys before and after `agent_id` on the path in `message`, with None beyond its ends."""
    path, body = message.note, message.values.tobytes()
    if not isinstance(path, list) or agent_id not in path or len(body) != (len(path) - 1) * KEY_BYTES:
        raise InvalidFrameError("malformed")
    offset = path.index(agent_id) * KEY_BYTES
    blocks = body[:offset][-KEY_BYTES:], body[offset:][:KEY_BYTES]
    return [_xor_keys(block, public_key) if block else None for block in blocks]
