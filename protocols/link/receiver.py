"""The receive path of every frame: decoding, simulated loss and delay, and header decompression."""

from collections.abc import Callable, Sequence
from functools import partial

from ..core.counters import TrafficCounters
from .failure_detector import FailureDetector
from .fragmentation import HeaderDecompressor
from .medium import LinkImpairments
from .settings import EndpointSettings
from .wire import Bytes, Datagram, Fragment, Header, InvalidFrameError, ShortHeader, decode_frame


class FrameReceiver:
    """Decodes incoming frames, and passes the valid ones to a callback."""

    def __init__(
        self,
        settings: EndpointSettings,
        counters: TrafficCounters,
        failure_detector: FailureDetector,
        on_frame: Callable[[Header, Bytes | None], None],
        get_awaited_fragment: Callable[[int], Fragment | None],
    ) -> None:
        """Create a receiver that passes each frame's header and body to `on_frame`.

        `get_awaited_fragment` returns a full header of the message awaited from a sender, or None.
        """
        self._settings, self._counters, self._failure_detector = settings, counters, failure_detector
        self._on_frame, self._get_awaited_fragment = on_frame, get_awaited_fragment
        self._senders, self._is_lossy = frozenset(settings.in_neighbours), settings.is_lossy
        self._has_delay = bool(settings.radio.delay_ms or settings.radio.jitter_ms)
        self.impairments: LinkImpairments[Callable[[], None]] = LinkImpairments(settings)
        self.header_decompressor = HeaderDecompressor()

    def receive_frame(self, parts: Sequence[Bytes]) -> None:
        """Decode `parts`, apply simulated loss and delay, and deliver the frame or count its drop."""
        try:
            header, body = decode_frame(parts, self._settings.run_id)
            has_valid_ids = isinstance(header, ShortHeader) or header.has_valid_agent_ids(
                self._settings.agent_count
            )
            if header.sender not in self._senders or not has_valid_ids:
                raise InvalidFrameError("malformed")
        except InvalidFrameError as error:
            return self._counters.record_drop(error.reason)
        if not (self._is_lossy and self.impairments.sample_loss(header.sender, isinstance(header, Datagram))):
            return self.call_after_delay(header.sender, partial(self._restore_header, header, body))
        self._counters.packets_lost += 1
        if isinstance(header, Datagram) and not self._settings.infers_slot_loss:
            self.call_after_delay(header.sender, partial(self._on_frame, header, None))

    def call_after_delay(self, sender: int, callback: Callable[[], None]) -> None:
        """Call `callback` after the simulated delay of the link from `sender`, or at once without one."""
        if self._has_delay:
            self.impairments.delay_item(sender, callback, self._failure_detector.now)
        else:
            callback()

    def _restore_header(self, header: Header | ShortHeader, body: Bytes) -> None:
        """Deliver the frame with its full header, after any buffered fragments that `header` identifies.

        A fragment whose full header is unknown is buffered instead.
        """
        if isinstance(header, ShortHeader):
            if full_header := self.header_decompressor.restore_header(
                header, body, self._get_awaited_fragment(header.sender)
            ):
                return self._on_frame(full_header, body)
            return self._failure_detector.record_frame(header.sender)
        if isinstance(header, Fragment):
            for buffered_fragment in self.header_decompressor.add_full_header(header):
                self._on_frame(*buffered_fragment)
        self._on_frame(header, body)
