"""Randomized pairwise gossip (Boyd, Ghosh, Prabhakar and Shah, "Randomized Gossip Algorithms", 2006).

In each round one agent i, drawn uniformly, draws one of its neighbours j, and the two average their values:

    x ← W_ij x        W_ij = I − (e_i − e_j)(e_i − e_j)ᵀ / 2

All agents make the same draws, so the others send nothing. If the link is absent, the round is idle.
"""

from ..core.context import Place
from ..core.requests import Array, Exchange, Message, Talk
from ..plugins.registry import PROTOCOLS
from .iterative import Gossip


@PROTOCOLS.register("pairwise")
class Pairwise(Gossip):
    """Gossip in which one pair of neighbours averages in each round."""

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._neighbours_by_agent: dict[int, list[int]] = {}

    def run_round(self, round_: int, values: Array) -> Talk[Array]:
        place = self.place
        if not self._neighbours_by_agent:  # the first round shows each agent which draws select it
            received = yield Exchange(round_, Message(note=place.hears), place.tells, place.hears)
            self._neighbours_by_agent = {peer: message.note for peer, message in received.items()}
            self._neighbours_by_agent[place.me] = list(place.hears)
            return values
        caller_draw, callee_draw = place.shared_random_generator.random(2)
        caller, partners = place.members[int(caller_draw * len(place.members))], []
        if neighbours := self._neighbours_by_agent.get(caller):
            callee = neighbours[int(callee_draw * len(neighbours))]
            partners = {caller: [callee], callee: [caller]}.get(place.me, [])
        received = yield from place.exchange(round_, Message(values), partners)
        for message in received.values():
            values = (values + message.values) / 2
        return values
