"""The paper's average consensus: x ← W x each round, with Metropolis weights W.

Each agent must know its neighbours and the member count in advance. The first rounds also flood each agent's
neighbour list and squared input norms, from which every agent can bound the true error (see `stopping`).
That bound needs a constant W. Where links change, W follows them, and `Gossip` decides when to stop.
"""

from collections.abc import Mapping
from itertools import count

import numpy as np
from numpy.typing import NDArray

from ..core.context import Place
from ..core.requests import Array, Exchange, Message, Talk
from ..plugins.registry import PROTOCOLS
from .flood import Flood
from .iterative import Gossip
from .stopping import (
    Contraction,
    Spectrum,
    compute_metropolis_weight,
    compute_squared_norms,
    is_within_tolerance,
)


@PROTOCOLS.register("average")
class Average(Gossip):
    """Average consensus for sums. Exact collectives run on a spanning tree."""

    follows_links = True
    """Whether W follows links that change. Otherwise every round waits for all links."""

    def __init__(self, context: Place) -> None:
        super().__init__(context)
        self._weights: dict[int, float] = {}
        self._spectrum: Spectrum | None = None

    def run_round(self, round_: int, values: Array) -> Talk[Array]:
        degree = len(self.place.get_neighbours(round_))
        received = yield from self.place.exchange(round_, Message(values, degree))
        self._weights = {
            peer: compute_metropolis_weight(degree, message.note) for peer, message in received.items()
        }
        return self._mix_neighbours(values, received) if received else values

    def accelerate_iterate(
        self, spectrum: Spectrum, round_: int, mixed: Array, current: Array, previous: Array
    ) -> Array:
        """Return the next iterate from `mixed` = W x and the iterates `current` and `previous`.

        `round_` counts from 1 once all agents know the topology. The base class applies no acceleration.
        """
        return mixed

    def _iterate_sum(self, share: Array, cuts: NDArray[np.intp]) -> Talk[Array]:
        context, member_count = self._context, len(self._context.members)
        if context.has_changing_links and self.follows_links:
            return (yield from super()._iterate_sum(share, cuts))
        flood = Flood(
            context.me,
            (compute_squared_norms(share, cuts).tolist(), None if self._spectrum else context.hears),
        )
        contraction: Contraction | None = None
        unaccelerated_rounds = 0  # until every agent is guaranteed to know the topology
        last_round = announced_last_round = None
        current = previous = share

        for round_ in count(1):
            note = (
                (flood.new_items, last_round)
                if flood.new_items or last_round != announced_last_round
                else None
            )
            announced_last_round = last_round
            received = yield Exchange(round_, Message(current, note), context.tells, context.hears)
            notes = [message.note for message in received.values() if message.note]
            flood.receive_items(items for items, _ in notes)
            last_round = min(
                filter(None, [last_round, *(stop_round for _, stop_round in notes)]), default=None
            )

            if not self._weights:
                degrees = {peer: len(flood.values[peer][1]) for peer in context.hears}
                self._weights = {
                    peer: compute_metropolis_weight(len(degrees), degree) for peer, degree in degrees.items()
                }
            if contraction is None and len(flood.values) == member_count:
                if self._spectrum is None:
                    self._spectrum = Spectrum({agent: links for agent, (_, links) in flood.values.items()})
                    unaccelerated_rounds = self._spectrum.diameter
                contraction = Contraction(self._spectrum, self.accelerate_iterate, unaccelerated_rounds)
                input_norms = np.sum([item[0] for _, item in sorted(flood.values.items())], axis=0)

            mixed = self._mix_neighbours(current, received)
            if self._spectrum and round_ > unaccelerated_rounds:
                mixed = self.accelerate_iterate(
                    self._spectrum, round_ - unaccelerated_rounds, mixed, current, previous
                )
            previous, current = current, mixed

            if contraction and last_round is None:
                # Announce the final round a diameter ahead, to reach all agents. A complete graph needs
                # no announcement, since all agents stop in the same round.
                diameter = contraction.spectrum.diameter
                stop_round = round_ + diameter if diameter > 1 else round_
                current_factor = contraction.compute_factor(round_)
                final_factor = contraction.compute_factor(stop_round)
                estimate_norms = compute_squared_norms(current, cuts)
                if diameter == 1 or is_within_tolerance(
                    estimate_norms, input_norms, member_count, current_factor, final_factor, context.tolerance
                ):
                    last_round = stop_round
            context.trace.record_total(current, member_count)
            if round_ in (last_round, context.max_rounds):
                break
        return member_count * current

    def _mix_neighbours(self, local: Array, received: Mapping[int, Message]) -> Array:
        """Return this agent's row of W x from `local` and `received`. Horner's rule avoids temporaries."""
        weights = [self._weights[peer] for peer in received]
        mixed = local * ((1 - sum(weights)) / weights[0])
        for message, weight, next_weight in zip(received.values(), weights, [*weights[1:], 1.0], strict=True):
            mixed += message.values
            if weight != next_weight:
                mixed *= weight / next_weight
        return mixed
