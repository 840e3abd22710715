"""NACK-based retransmission of packets lost to the radio, a broken connection or any other cause.

Links are FIFO. So once a frame shows that its sender is past a message, the missing packets of that message
are lost, and only then does the receiver send a NACK. The NACK carries the latest sequence number received,
and only packets with a lower one are retransmitted, so that no packet in transit is duplicated. There are no
explicit ACKs: a packet or NACK with a later key acknowledges all earlier keys.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from msgspec import Struct

from .failures import Failures
from .settings import EndpointSettings
from .timing import LinkTiming
from .wire import Bytes, Header, MessageKey

_MAX_ONE_WAY_BUFFER_BYTES = 2**24
"""The approximate buffer limit for a receiver that cannot send NACKs."""


@dataclass(slots=True)
class SentMessage:
    """A sent message's packets. Each header has the sequence number of its latest transmission."""

    key: MessageKey
    recipients: tuple[int, ...]
    packets: list[tuple[Header, Bytes]]


class SendHistory(Struct, array_like=True):
    """The keys of the messages sent to one receiver."""

    buffered_keys: list[MessageKey]
    last_released_key: MessageKey | None
    """The latest key that is no longer buffered."""

    def may_include(self, key: MessageKey) -> bool:
        """Return whether the message `key` may have been sent to this receiver."""
        return key in self.buffered_keys or (
            self.last_released_key is not None and key <= self.last_released_key
        )


class RetransmissionBuffer:
    """The sent messages that a receiver may still need."""

    def __init__(self, settings: EndpointSettings, failures: Failures) -> None:
        self.two_way_peers = frozenset(
            peer for peer in settings.in_neighbours if (settings.agent_id, peer) not in failures
        )
        """The receivers whose NACKs can reach this agent."""
        self._max_lag_messages = settings.agent_count + 2
        """The maximum lag of a receiver that cannot send NACKs: one message per hop of the return path."""
        self.messages: defaultdict[int, deque[SentMessage]] = defaultdict(deque)
        self._last_released_keys: dict[int, MessageKey] = {}

    def add_message(self, sent: SentMessage, peer_keys: Mapping[int, MessageKey]) -> None:
        """Buffer `sent` for each recipient, and release the messages that `peer_keys` acknowledges."""
        for peer in sent.recipients:
            buffered_messages = self.messages[peer]
            buffered_messages.append(sent)
            if peer not in self.two_way_peers:
                byte_count = 1 + sum(len(body) for _, body in sent.packets)
                while len(buffered_messages) > min(
                    self._max_lag_messages, 2 + _MAX_ONE_WAY_BUFFER_BYTES // byte_count
                ):
                    self._last_released_keys[peer] = buffered_messages.popleft().key
        self.release_acknowledged(sent.recipients, peer_keys)

    def release_acknowledged(self, peers: Iterable[int], peer_keys: Mapping[int, MessageKey]) -> None:
        """Discard the messages buffered for `peers` whose key is below the peer's entry in `peer_keys`."""
        for peer in peers:
            buffered_messages = self.messages[peer]
            while buffered_messages and buffered_messages[0].key < peer_keys[peer]:
                self._last_released_keys[peer] = buffered_messages.popleft().key

    def find_message(self, peer: int, key: MessageKey) -> SentMessage | None:
        """Return the message `key` buffered for `peer`, or None."""
        return next((sent for sent in self.messages[peer] if sent.key == key), None)

    def get_histories(self) -> dict[int, SendHistory]:
        """Return the send history of each receiver."""
        return {
            peer: SendHistory([sent.key for sent in buffered_messages], self._last_released_keys.get(peer))
            for peer, buffered_messages in self.messages.items()
        }


class NackScheduler:
    """Schedules NACKs, with exponential backoff, to each sender whose message has missing packets."""

    def __init__(self, timing: LinkTiming) -> None:
        self._timing = timing
        self._timers: dict[int, tuple[float, float]] = {}
        """For each sender, the time of the next NACK and the interval after it."""
        self._last_nack_times: dict[int, float] = {}

    @property
    def next_deadline(self) -> float:
        return min(self._timers.values())[0] if self._timers else math.inf

    def clear_timers(self) -> None:
        self._timers.clear()
        self._last_nack_times.clear()

    def schedule_now(self, sender: int, now: float) -> None:
        """Schedule a NACK to `sender` at `now`, or one round trip after the previous NACK if later."""
        round_trip_s = self._timing.round_trip_s
        self._timers[sender] = (
            max(now, self._last_nack_times.get(sender, -math.inf) + round_trip_s),
            round_trip_s,
        )

    def ensure_scheduled(self, sender: int, now: float) -> None:
        """Schedule a NACK to `sender` as `schedule_now` does, unless one is already scheduled."""
        if sender not in self._timers:
            self.schedule_now(sender, now)

    def postpone_nack(self, sender: int, now: float) -> None:
        """Defer the NACK to `sender` to one round trip after `now`, since missing packets are arriving."""
        self._timers[sender] = now + self._timing.round_trip_s, self._timing.round_trip_s

    def cancel_nack(self, sender: int) -> None:
        self._timers.pop(sender, None)

    def poll_due_senders(self, now: float) -> list[int]:
        """Return the senders whose NACK is due at `now`, and reschedule each with backoff."""
        timing = self._timing
        senders = [sender for sender, (nack_time, _) in self._timers.items() if nack_time <= now]
        for sender in senders:
            interval_s, self._last_nack_times[sender] = self._timers[sender][1], now
            max_interval_s = max(timing.round_trip_s, timing.beacon_interval_s)
            self._timers[sender] = now + interval_s, min(timing.backoff_factor * interval_s, max_interval_s)
        return senders
