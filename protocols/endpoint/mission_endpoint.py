"""The state machine of one agent's mission. A driver supplies frames and the time, and consumes events.

Every frame lists the agents and links that its sender considers failed. That set only grows, and an agent
that extends it or receives a larger one restarts the mission with the remaining agents and links. So a sum
never mixes two attempts, and no agent's input is counted twice or partially. An agent fails only if the
driver knows that it has exited, and a link only if it times out. Neither has an effect until an agent waits
on it.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from ..core.context import RandomSource
from ..core.counters import TrafficCounters
from ..core.requests import Exchange, Request, Sense, Slot, Work
from ..link.failure_detector import FailureDetector
from ..link.failures import FailedLink, Failures, get_failed_links, is_excluded
from ..link.frame import Frame
from ..link.radio import FramesQueued, Radio
from ..link.reassembly import ReassemblyBuffer
from ..link.receiver import FrameReceiver
from ..link.retransmission import NackScheduler
from ..link.sender import FrameSender
from ..link.settings import EndpointSettings
from ..link.timing import LinkTiming
from ..link.wire import (
    FIRST_KEY,
    Beacon,
    Bytes,
    Fragment,
    Header,
    InvalidFrameError,
    MessageKey,
    Nack,
    Packet,
    SuspicionBeacon,
)
from .attempt import Attempt
from .deadlock import AgentState
from .outcome import AgentExit, Mission, Outcome, Stopwatch

type Event = Frame | FramesQueued | Work | Sense | Outcome | AgentExit


class Endpoint:
    """Runs `mission` over the link layer, and restarts it after failures."""

    def __init__(
        self,
        settings: EndpointSettings,
        mission: Mission,
        counters: TrafficCounters,
        now: float,
        get_random_bytes: RandomSource | None = None,
    ) -> None:
        """`get_random_bytes` supplies the keys of secure aggregation."""
        self._get_random_bytes = get_random_bytes
        self.settings, self._mission, self.counters = settings, mission, counters
        self.timing = LinkTiming(settings)
        self.events: deque[Event] = deque()
        """Output events, which the driver consumes after each call."""
        self.has_exited = False
        self.progress = 0
        """A counter that increases with each mission step and each new packet, but never with a beacon."""
        self._radio = Radio(settings, counters, self.events.append)
        self._failure_detector = FailureDetector(self.timing, settings.in_neighbours, now)
        self._receiver = FrameReceiver(
            settings, counters, self._failure_detector, self._handle_frame, self._get_awaited_fragment
        )
        self._nack_scheduler = NackScheduler(self.timing)
        self._stopwatch = Stopwatch(now)
        self._last_sequence_numbers = dict.fromkeys(settings.in_neighbours, 0)
        """The latest sequence number received from each sender."""
        self._exited_peers: set[int] = set()
        """Neighbours known to have exited, whether or not that has caused a restart yet."""
        self._failures: Failures = frozenset()
        """All known failures. The restart waits for `handle_timers`, so many reports cause only one."""
        self._buffers: dict[Failures, ReassemblyBuffer] = {}
        """The buffers of this attempt, and of later attempts that other agents have started."""
        crash_rounds = (crash.round for crash in settings.radio.crash if crash.agent == settings.agent_id)
        self._crash_round = min(crash_rounds, default=math.inf)
        self._attempt = self._create_attempt(frozenset())
        self._run_until_blocked(partial(next, self._attempt.coroutine))

    @property
    def next_deadline(self) -> float:
        """The time at which `handle_timers` is next due."""
        if self.has_exited:
            return math.inf
        if self._failures != self._attempt.failures:
            return self._failure_detector.now
        nack_deadline = math.inf if self._radio.transmitter.is_busy else self._nack_scheduler.next_deadline
        return min(
            self._attempt.sender.next_deadline,
            self._receiver.impairments.next_deadline,
            self._failure_detector.next_deadline,
            nack_deadline,
        )

    @property
    def is_working(self) -> bool:
        """Whether the mission is blocked on a `Work` request."""
        return isinstance(self._attempt.request, Work)

    @property
    def is_sending(self) -> bool:
        """Whether a message is being transmitted, which can take arbitrarily long."""
        return self._radio.transmitter.has_queued_message

    def get_state(self) -> AgentState:
        """Return a snapshot of what the mission is blocked on."""
        return self._attempt.get_state()

    def receive_frame(self, parts: Sequence[Bytes], now: float) -> None:
        """Process the ZeroMQ `parts` of a frame that arrived at `now`."""
        self._failure_detector.advance_clock(now)
        self._receiver.receive_frame(parts)

    def handle_link_bytes(self, peer: int, link_bytes: int, now: float) -> None:
        """Record `link_bytes`, the total received from `peer`, since a slow frame can outlast the timeout."""
        self._failure_detector.advance_clock(now)
        self.progress += self._failure_detector.record_link_bytes(peer, link_bytes)

    def handle_peer_exit(self, peer: int, now: float) -> None:
        """Record that `peer` has exited permanently. All its frames must already have been delivered."""
        self._failure_detector.advance_clock(now)
        self._receiver.call_after_delay(peer, partial(self._record_peer_exit, peer))

    def handle_reconnect(self, peer: int, now: float) -> None:
        """Resynchronize the out-neighbour `peer`, whose connection was restored and may have lost frames."""
        self._failure_detector.advance_clock(now)
        if not self.has_exited:
            self._attempt.sender.resynchronize_peer(peer, now)

    def resume_mission(self, request: Work | Sense, get_result: Callable[[], Any], now: float) -> None:
        """Resume the mission with the result of `request`, unless that request is obsolete.

        An exception from `get_result` is raised inside the mission.
        """
        if request is not self._attempt.request or self.has_exited:
            return
        self._failure_detector.advance_clock(now)
        if isinstance(request, Work):
            self._stopwatch.end_work(now)
        try:
            step = partial(self._attempt.coroutine.send, get_result())
        except Exception as error:
            step = partial(self._attempt.coroutine.throw, error)
        self._run_until_blocked(step)

    def handle_timers(self, now: float) -> None:
        """Run the deliveries, restarts, beacons, NACKs and timeouts that are due at `now`.

        The driver must first deliver all received frames, or a busy agent would time out working links.
        """
        failure_detector = self._failure_detector
        failure_detector.advance_clock(now)
        for deliver in self._receiver.impairments.pop_due_items(now):
            deliver()
        if self._failures != self._attempt.failures and not self.has_exited:
            self._restart_after_failures(())
        if self.has_exited:
            return
        attempt = self._attempt
        attempt.sender.handle_timers(
            lambda: failure_detector.find_silent_peers(set(attempt.neighbours) - self._exited_peers), now
        )
        if not self._radio.transmitter.is_busy:
            for peer in self._nack_scheduler.poll_due_senders(now):
                missing_indices = attempt.buffer.get_missing_indices(peer, attempt.key)
                if not missing_indices and self._receiver.header_decompressor.has_pending_fragments(peer):
                    missing_indices = [0]  # its header identifies the buffered fragments
                is_still_needed = partial(self._is_awaiting, attempt, attempt.key, peer)
                attempt.sender.send_nack(
                    attempt.key,
                    peer,
                    self._last_sequence_numbers[peer],
                    missing_indices,
                    is_still_needed,
                    now,
                )
        if now >= failure_detector.next_deadline:
            # On directed links, failures propagate only downstream, so even an idle agent must detect them.
            watched_peers = attempt.neighbours if self.settings.directed_links else attempt.awaited_peers
            if timed_out_peers := failure_detector.find_timed_out_peers(watched_peers, attempt.suspects):
                self._restart_after_failures(
                    (self.settings.agent_id, peer)
                    for peer in timed_out_peers
                    if peer not in self._exited_peers
                )

    def _is_awaiting(self, attempt: Attempt, key: MessageKey, peer: int) -> bool:
        """Return whether `attempt` is current and still waits for the message `key` from `peer`."""
        return attempt is self._attempt and attempt.key == key and peer in attempt.awaited_peers

    def _get_awaited_fragment(self, sender: int) -> Fragment | None:
        """Return a full fragment header of the message awaited from `sender`, or None."""
        return self._attempt.buffer.get_fragment_header(sender, self._attempt.key)

    def _handle_frame(self, header: Header, body: Bytes | None) -> None:
        """Merge a decoded frame's failures, buffer its packet, and handle a NACK or an awaited message.

        A `body` of None marks a lost datagram, whose `header` may only be used to identify it.
        """
        sender, failures = header.sender, frozenset(header.failures)
        if self.has_exited:
            return
        if sender in self._failures:
            return self.counters.record_drop("stale")
        if body is not None:
            self._failure_detector.record_frame(sender)
            if header.sequence_number > self._last_sequence_numbers[sender]:
                self._last_sequence_numbers[sender] = header.sequence_number
            if failures:
                self._failures |= failures
        attempt = self._attempt
        is_current_attempt = failures == attempt.failures
        if (
            isinstance(header, SuspicionBeacon)
            and self._failures == attempt.failures
            and attempt.is_reported_silent(header, is_current_attempt)
        ):
            return self._restart_after_failures([(sender, self.settings.agent_id)])
        try:
            if not failures >= self._failures:
                raise InvalidFrameError("stale")
            buffer = self._get_buffer(failures)
            if isinstance(header, Packet):
                buffer.add_packet(header, body, attempt.key if is_current_attempt else FIRST_KEY)
                self.progress += 1
        except InvalidFrameError as error:
            return self.counters.record_drop(error.reason) if body is not None else None
        if body is not None:
            buffer.record_header(header)
        if is_current_attempt and isinstance(header, Nack):
            attempt.sender.handle_nack(header, self._failure_detector.now)
        elif is_current_attempt and sender in attempt.awaited_peers:
            self._check_awaited_message(header)

    def _check_awaited_message(self, header: Header) -> None:
        """Accept the awaited message from the sender of `header` if complete, or else update its NACK timer.

        The mission resumes once no sender is awaited.
        """
        attempt, sender, now = self._attempt, header.sender, self._failure_detector.now
        is_awaited_packet = isinstance(header, Packet) and header.key == attempt.key
        if attempt.try_accept_message(sender):
            attempt.awaited_peers.remove(sender)
            self._nack_scheduler.cancel_nack(sender)
            if not attempt.awaited_peers:
                self._run_until_blocked(self._prepare_response())
        elif not self._has_gap(sender):
            self._nack_scheduler.cancel_nack(sender)
        elif is_awaited_packet and header.next_key <= attempt.key:
            self._nack_scheduler.postpone_nack(sender, now)
        elif header.next_key > attempt.key and (is_awaited_packet or isinstance(header, Beacon)):
            self._nack_scheduler.schedule_now(sender, now)
        else:
            self._nack_scheduler.ensure_scheduled(sender, now)

    def _has_gap(self, sender: int) -> bool:
        """Return whether the message awaited from `sender` has lost packets that a NACK can request."""
        return self._attempt.is_message_lost(sender) and sender in self.settings.out_neighbours

    def _get_buffer(self, failures: Failures) -> ReassemblyBuffer:
        """Return the reassembly buffer for the attempt with `failures`, creating it if needed."""
        return self._buffers.get(failures) or self._buffers.setdefault(failures, ReassemblyBuffer())

    def _record_peer_exit(self, peer: int) -> None:
        """Record the exit of `peer`, and restart the mission if it is waiting for that peer."""
        self._exited_peers.add(peer)
        if peer in self._attempt.awaited_peers and not self.has_exited:
            self._restart_after_failures([peer])

    def _restart_after_failures(self, new_failures: Iterable[int | FailedLink]) -> None:
        """Record `new_failures` and restart the mission, or exit if this agent is excluded."""
        failures = self._failures = self._failures.union(new_failures, self._exited_peers)
        if is_excluded(self.settings, failures):
            return self._emit_exit(planned=False)
        self._attempt = self._create_attempt(failures)
        if self.settings.directed_links or any(
            self.settings.agent_id in link for link in get_failed_links(failures)
        ):
            self._attempt.sender.announce_failures(self._failure_detector.now)
        self._run_until_blocked(partial(next, self._attempt.coroutine))

    def _emit_exit(self, planned: bool) -> None:
        self.has_exited = True
        self._stopwatch.record_exchange(self._failure_detector.now)
        self.counters.exit_s = self._stopwatch.consensus_s
        self.events.append(AgentExit(planned))

    def _create_attempt(self, failures: Failures) -> Attempt:
        """Return a new attempt for `failures`, and discard the buffers of superseded attempts."""
        self._buffers = {
            buffer_failures: buffer
            for buffer_failures, buffer in self._buffers.items()
            if buffer_failures >= failures
        }
        sender = FrameSender(self._radio, self.timing, failures, self._failure_detector.now)
        return Attempt(
            self.settings,
            self._mission,
            self.counters,
            failures,
            self._get_buffer(failures),
            sender,
            self._get_random_bytes,
        )

    def _run_until_blocked(self, step: Callable[[], Request]) -> None:
        """Resume the mission by calling `step`, and run it until it blocks or finishes."""
        attempt, now = self._attempt, self._failure_detector.now
        self._nack_scheduler.clear_timers()
        self._failure_detector.begin_wait(check_immediately=bool(attempt.suspects))
        while True:
            self.progress += 1
            try:
                attempt.request = request = step()
            except StopIteration as stop:
                return self._finish_mission(stop.value)
            is_sending = _sends_message(request)
            if self.counters.rounds + is_sending >= self._crash_round:
                return self._emit_exit(planned=True)
            if isinstance(request, Work | Sense):
                attempt.sender.retransmission_buffer.release_acknowledged(
                    self.settings.out_neighbours, attempt.buffer.peer_keys
                )
                self._stopwatch.begin_work(now)
                return self.events.append(request)
            self.counters.rounds += is_sending
            attempt.start_request(request, now)
            if exited_peers := attempt.awaited_peers & self._exited_peers:
                return self._restart_after_failures(exited_peers)
            if attempt.awaited_peers:
                for peer in filter(self._has_gap, attempt.awaited_peers):
                    self._nack_scheduler.schedule_now(peer, now)
                return
            step = self._prepare_response()

    def _prepare_response(self) -> Callable[[], Request]:
        """Return a function that resumes the mission with the response to its current request."""
        self._stopwatch.record_exchange(self._failure_detector.now)
        return partial(self._attempt.coroutine.send, self._attempt.collect_response())

    def _finish_mission(self, agent_result: object) -> None:
        """Emit an `Outcome` with `agent_result`, or exit if this agent has a planned crash."""
        attempt, place = self._attempt, self._attempt.place
        attempt.request = None
        if self._crash_round < math.inf:
            return self._emit_exit(planned=True)
        times = self._stopwatch.consensus_s, self._stopwatch.solve_s
        self.events.append(Outcome(agent_result, place.members, attempt.failures, *times, place.trace.trace))


def _sends_message(request: Request) -> bool:
    """Return whether `request` sends a message to at least one recipient."""
    if isinstance(request, Exchange):
        return request.say is not None and bool(request.to)
    return isinstance(request, Slot) and bool(request.packets and request.to)
