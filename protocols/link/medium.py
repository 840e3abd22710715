"""The simulated radio: bit rate and duty cycle at the transmitter; loss, delay and jitter at the receiver.

Each link delivers its frames in FIFO order.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from random import Random

from .frame import Frame
from .settings import EndpointSettings


class Transmitter:
    """A FIFO queue that delays each frame by its airtime and the duty cycle's off time."""

    def __init__(self, settings: EndpointSettings) -> None:
        self._settings = settings
        self._queue: deque[Frame] = deque()
        self.next_deadline = math.inf
        self._off_time_end = -math.inf

    @property
    def is_busy(self) -> bool:
        return bool(self._queue)

    @property
    def has_queued_message(self) -> bool:
        """Whether a frame of a message, as opposed to a beacon or NACK, is queued."""
        return any(frame.body or frame.purpose == "protocol" for frame in self._queue)

    def enqueue_frame(self, frame: Frame, now: float) -> None:
        """Append `frame` to the queue at time `now`."""
        if not self._queue:
            self.next_deadline = max(now, self._off_time_end) + self.compute_airtime_s(frame)
        self._queue.append(frame)

    def delay_for_frame(self, frame: Frame) -> None:
        """Delay the current transmission by the airtime and off time of `frame`, which preempts it."""
        self.next_deadline += self.compute_airtime_s(frame) / self._settings.radio.duty_cycle

    def pop_due_frames(self, now: float) -> Iterator[Frame]:
        """Remove and yield the frames whose transmission has ended by `now`."""
        while self.next_deadline <= now:
            frame = self._queue.popleft()
            self._off_time_end = self.next_deadline + self._settings.radio.compute_off_time_s(
                self.compute_airtime_s(frame)
            )
            self.next_deadline = (
                self._off_time_end + self.compute_airtime_s(self._queue[0]) if self._queue else math.inf
            )
            yield frame

    def compute_airtime_s(self, frame: Frame) -> float:
        """Return the airtime of `frame` in seconds."""
        return self._settings.radio.compute_airtime_s(frame.get_size(self._settings.encrypted))


class SharedTransmitter(Transmitter):
    """A queue that the shared channel drains. Its deadline is the time at which it became empty."""

    def __init__(self, settings: EndpointSettings, notify_channel: Callable[[], None]) -> None:
        super().__init__(settings)
        self._notify_channel = notify_channel
        self._is_being_served = False
        self._current_frame: Frame | None = None
        """The frame that may be in transmission."""
        self._priority_frame: Frame | None = None

    @property
    def is_busy(self) -> bool:
        return self._is_being_served or self.next_deadline < math.inf

    @property
    def has_queued_message(self) -> bool:
        return super().has_queued_message or bool(
            self._is_being_served and self._current_frame and self._current_frame.body
        )

    def enqueue_frame(self, frame: Frame, now: float) -> None:
        self._queue.append(frame)
        if not self._is_being_served:
            self._is_being_served, self.next_deadline = True, math.inf
            self._notify_channel()

    def enqueue_priority_frame(self, frame: Frame, now: float) -> None:
        """Put the beacon `frame` at the front of the queue, unless a priority frame is already there."""
        if not self._is_being_served:
            self.enqueue_frame(frame, now)
        elif not (self._queue and self._queue[0] is self._priority_frame):
            self._priority_frame = frame
            self._queue.appendleft(frame)

    def pop_due_frames(self, now: float) -> Iterator[Frame]:
        self.next_deadline = math.inf
        return iter(())

    def peek_frame(self) -> Frame | None:
        """Return the next frame without removing it, or None. Obsolete NACKs are discarded first."""
        while self._queue and (is_needed := self._queue[0].is_still_needed) and not is_needed():
            self._queue.popleft()
        return self._queue[0] if self._queue else None

    def pop_frame(self) -> Frame | None:
        """Remove and return the next frame that is still needed, or None."""
        self._current_frame = self._queue.popleft() if self.peek_frame() else None
        return self._current_frame

    def mark_drained(self, now: float) -> None:
        """Record that the channel emptied the queue at `now`."""
        self._is_being_served = False
        self._current_frame = self._priority_frame = None
        self.next_deadline = now


class GilbertElliottLoss:
    """Seeded loss on one link: a two-state Markov chain whose long-run rate is `loss`."""

    def __init__(self, loss: float, burst: float, seed: str) -> None:
        self._loss, self._burst = loss, burst
        self._random = Random(seed).random
        self._is_dropping = self._random() < loss

    def sample_loss(self) -> bool:
        """Advance the Markov chain, and return whether the next packet is lost."""
        if self._random() * self._burst < 1:
            self._is_dropping = self._random() < self._loss
        return self._is_dropping


class LinkImpairments[T]:
    """Simulates packet loss, delay and jitter on an agent's incoming links."""

    def __init__(self, settings: EndpointSettings) -> None:
        self._settings = settings
        self._loss_models: dict[tuple[int, bool], GilbertElliottLoss] = {}
        self._random = Random(f"{settings.seed} {settings.agent_id}").random
        self._last_delivery_times: dict[int, float] = {}
        self._delay_queue: list[tuple[float, int, T]] = []
        self._tie_breaker = count()

    @property
    def next_deadline(self) -> float:
        return self._delay_queue[0][0] if self._delay_queue else math.inf

    def sample_loss(self, sender: int, is_datagram: bool) -> bool:
        """Return whether the next packet from `sender` is lost.

        Datagrams (`is_datagram`) use a separate random stream, so their losses do not depend on beacon
        timing.
        """
        settings, link = self._settings, (sender, is_datagram)
        if link not in self._loss_models:
            loss = 1 - settings.get_arrival_probability(sender)
            self._loss_models[link] = GilbertElliottLoss(
                loss, settings.radio.burst, f"{settings.seed} {settings.agent_id} {link}"
            )
        return self._loss_models[link].sample_loss()

    def delay_item(self, sender: int, item: T, now: float) -> None:
        """Queue `item` from `sender` until `now` plus the delay and jitter, preserving the link's order."""
        radio = self._settings.radio
        delivery_time = now + (radio.delay_ms + radio.jitter_ms * self._random()) / 1000
        self._last_delivery_times[sender] = delivery_time = max(
            delivery_time, self._last_delivery_times.get(sender, delivery_time)
        )
        heapq.heappush(self._delay_queue, (delivery_time, next(self._tie_breaker), item))

    def pop_due_items(self, now: float) -> Iterator[T]:
        """Remove and yield the items whose delay has elapsed by `now`."""
        while self.next_deadline <= now:
            yield heapq.heappop(self._delay_queue)[2]
