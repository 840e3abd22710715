"""One attempt at the mission, with the remaining agents and links. Each new failure starts another."""

from collections import Counter
from functools import partial
from typing import Any

from ..collectives import Swarm
from ..consensus.factory import build_masked_tree, get_protocol_factory
from ..consensus.flood import discover_members, find_strong_component, reverse_links
from ..core.context import Place, RandomSource
from ..core.counters import TrafficCounters
from ..core.link_schedule import LinkSchedule
from ..core.requests import Exchange, Request, Slot, Talk, Work
from ..core.trace import TraceRecorder
from ..link.failures import (
    Failures,
    filter_connected_peers,
    get_failed_links,
    get_suspects,
    remove_failed_links,
)
from ..link.reassembly import ReassemblyBuffer
from ..link.sender import FrameSender
from ..link.settings import EndpointSettings
from ..link.wire import FIRST_KEY, InvalidFrameError, MessageKey, SuspicionBeacon
from ..plugins.spec import describe_suspended_plugin
from .changing_links import ScheduledCoroutine
from .deadlock import AgentState
from .outcome import Mission

_MAX_DECODE_FAILURES = 3
"""The number of undecodable copies of one message after which it is no longer requested."""


class Attempt:
    """A mission's coroutine and its messaging state, for one set of `failures`."""

    def __init__(
        self,
        settings: EndpointSettings,
        mission: Mission,
        counters: TrafficCounters,
        failures: Failures,
        buffer: ReassemblyBuffer,
        sender: FrameSender,
        get_random_bytes: RandomSource | None,
    ) -> None:
        self.failures, self.buffer, self.sender = failures, buffer, sender
        self.suspects = get_suspects(failures)
        self.place = _build_context(settings, failures, counters)
        if settings.is_packetized:
            self.place.max_packet_value_count = sender.fragmenter.body_capacity // 8
        self.place.estimate_air_bytes = sender.fragmenter.estimate_air_bytes
        self.place.get_random_bytes = get_random_bytes
        self._infers_slot_loss = settings.infers_slot_loss
        self.neighbours = self.place.hears
        """The in-neighbours at the start of the attempt, unaffected by later movement."""
        self.coroutine = self._run_mission(settings, mission)
        if schedule := self.place.link_schedule:
            self.coroutine = ScheduledCoroutine(self.coroutine, schedule, counters)
        self.request: Request | None = None
        """The request that the mission is blocked on; None once it has finished."""
        self.key = FIRST_KEY
        """The key of the latest exchange or slot."""
        self.awaited_peers: set[int] = set()
        self._series_start: MessageKey | None = None
        self._decoded: dict[int, Any] = {}
        """The results of `Exchange.read` so far, by sender."""
        self._decode_failures: Counter[int] = Counter()

    @property
    def series_start(self) -> MessageKey | None:
        """The first key of the current slot series, or None unless the mission is blocked on a slot."""
        return self._series_start if isinstance(self.request, Slot) else None

    def get_state(self) -> AgentState:
        """Return a snapshot of what the mission is blocked on, for deadlock detection and error messages."""
        awaited_peers, leave = tuple(sorted(self.awaited_peers)), self.sender.last_leave
        if awaited_peers:
            peers = f"agent{'s' * (len(awaited_peers) > 1)} {', '.join(map(str, awaited_peers))}"
            description = f"waits for {peers} at step {self.key[1]} of agreement {self.key[0]}"
        elif self.request is None:
            description = "has finished"
        else:
            description = "computes" if isinstance(self.request, Work) else "waits for its sensor"
        return AgentState(
            description,
            describe_suspended_plugin(self.coroutine),
            self.failures,
            finished=self.request is None,
            awaited_peers=awaited_peers,
            key=self.key,
            series_start=self.series_start,
            send_histories=self.sender.retransmission_buffer.get_histories(),
            leave_key=leave.key if leave else None,
        )

    def is_reported_silent(self, beacon: SuspicionBeacon, is_current_attempt: bool) -> bool:
        """Return whether the sender of `beacon` must answer a NACK, but reports this agent as silent."""
        sender = beacon.sender
        needs_response = not is_current_attempt or max(beacon.key, self.buffer.next_keys[sender]) > self.key
        return sender in self.awaited_peers and self.place.me in beacon.silent_peers and needs_response

    def start_request(self, request: Exchange | Slot, now: float) -> None:
        """Send the outgoing messages of `request`, and set `awaited_peers` to the outstanding senders."""
        self.key = key = self.place.agreement_count, request.step
        peer_keys = self.buffer.peer_keys
        if isinstance(request, Slot):
            if self._series_start is None or self._series_start[0] != key[0]:
                self._series_start = key
            self.sender.send_datagrams(
                key, self._series_start[1], request.packets, request.to, peer_keys, now
            )
        elif request.say is not None:
            self.sender.send_message(key, request.say, request.to, peer_keys, now)
        self._decoded = {}
        self._decode_failures.clear()
        self.awaited_peers = {peer for peer in request.hear if not self.try_accept_message(peer)}

    def try_accept_message(self, peer: int) -> bool:
        """Decode the current message from `peer` if it is complete. Return whether the wait for it is over.

        A message that cannot be decoded is discarded, and counted as a drop.
        """
        if not self.buffer.is_ready(peer, self.key, self.series_start):
            return (
                self._infers_slot_loss
                and bool(self.series_start)
                and self.buffer.is_slot_over(peer, self.key)
            )
        if isinstance(self.request, Exchange) and self.request.read:
            try:
                self._decoded[peer] = self.request.read(self.buffer.peek_message(peer, self.key))
            except InvalidFrameError as error:
                self.place.counters.record_drop(error.reason)
                self.buffer.discard_message(peer, self.key)
                self._decode_failures[peer] += 1
                return False
        return True

    def is_message_lost(self, peer: int) -> bool:
        """Return whether `peer` has already sent the awaited message, so that a NACK can recover it."""
        return self.buffer.next_keys[peer] > self.key and self._decode_failures[peer] < _MAX_DECODE_FAILURES

    def collect_response(self) -> dict[int, Any]:
        """Remove the current request's messages from the buffer, and return them by sender."""
        request, counters = self.request, self.place.counters
        assert isinstance(request, Exchange | Slot)
        response: dict[int, Any] = dict.fromkeys(sorted(request.hear))
        for peer in response:
            if entry := self.buffer.pop_entry(peer, self.key):
                packet_count = entry.first_header.count if isinstance(request, Slot) else 1
                messages = list(map(entry.messages.get, range(packet_count)))
                response[peer] = (
                    messages if isinstance(request, Slot) else self._decoded.get(peer, messages[0])
                )
                if any(messages):
                    counters.rounds = max(counters.rounds, entry.first_header.round)
            elif isinstance(request, Slot) and not self.buffer.has_left(
                peer, self.key, self._series_start or FIRST_KEY
            ):
                response[peer] = [None] * len(request.packets)  # the packet count is unknown
        if isinstance(request, Slot) and not request.packets:
            self._series_start = None
        return response

    def _run_mission(self, settings: EndpointSettings, mission: Mission) -> Talk[object]:
        """Run `mission` and return its result, first discovering the members after an undirected failure."""
        place = self.place
        if self.failures and not settings.directed_links:
            place.members = yield from discover_members(place)
            place.agreement_count += 1
        protocol_factory = get_protocol_factory(settings.protocol, settings.protocol_options)
        if settings.secure_aggregation:
            if place.get_random_bytes is None:
                raise ValueError("secure_aggregation requires get_random_bytes, such as os.urandom")
            protocol_factory = partial(build_masked_tree, place.get_random_bytes)
        return (yield from mission(Swarm(place, protocol_factory)))


def _build_context(settings: EndpointSettings, failures: Failures, counters: TrafficCounters) -> Place:
    """Return the protocol context for `settings`, without the agents and links in `failures`."""
    agent_id = settings.agent_id
    in_neighbours = settings.in_neighbours
    out_neighbours = settings.out_neighbours
    members = tuple(member_id for member_id in range(settings.agent_count) if member_id not in failures)
    if failures and settings.directed_links:
        links = remove_failed_links(settings.directed_links, failures)
        members = find_strong_component(agent_id, links)
        in_neighbours, out_neighbours = (
            tuple(set(members).intersection(peers[agent_id])) for peers in (reverse_links(links), links)
        )
    elif failures:
        in_neighbours = filter_connected_peers(agent_id, in_neighbours, failures)
        out_neighbours = filter_connected_peers(agent_id, out_neighbours, failures)
    in_neighbours, out_neighbours = tuple(sorted(in_neighbours)), tuple(sorted(out_neighbours))
    schedule = None
    if settings.link_uptime < 1 or settings.neighbours_by_round:
        schedule = LinkSchedule(agent_id, settings.seed, settings.link_uptime, settings.neighbours_by_round)
    return Place(
        agent_id,
        members,
        in_neighbours,
        out_neighbours,
        settings.tolerance,
        counters=counters,
        trace=TraceRecorder(counters, settings.records_iterates),
        failed_links=tuple(get_failed_links(failures)),
        seed=settings.seed,
        max_rounds=settings.max_rounds,
        link_schedule=schedule,
        can_exchange=not (settings.directed_links and (settings.is_lossy or schedule)),
    )
