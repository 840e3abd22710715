"""The message formats of a masked sum, and the interface of the agreement that computes one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..core.requests import Message, Talk
from ..link.wire import InvalidFrameError


@dataclass(frozen=True)
class ResidueCodec:
    """Sends an integer modulo 256^`byte_count`, always in `byte_count` bytes."""

    byte_count: int

    def encode(self, value: int) -> Message:
        residue = value & ((1 << 8 * self.byte_count) - 1)
        return Message(np.frombuffer(residue.to_bytes(self.byte_count, "little"), np.uint8))

    def decode(self, message: Message, like: int) -> int:
        if message.values.nbytes != self.byte_count:
            raise InvalidFrameError("malformed")
        return int.from_bytes(message.values.tobytes(), "little")


class SummaryCodec:
    """Sends a byte string that has the length of `like` in `decode`, or None as an empty message."""

    def encode(self, value: bytes | None) -> Message:
        return Message(np.frombuffer(value or b"", np.uint8))

    def decode(self, message: Message, like: bytes | None) -> bytes | None:
        if message.values.nbytes not in (0, len(like or b"")):
            raise InvalidFrameError("malformed")
        return message.values.tobytes() or None


class MaskedSum(Protocol):
    """One agreement that sums the members' integers under masks."""

    def __call__(
        self, addend: int | None, byte_count: int, summarize: Callable[[int], bytes], summary_byte_count: int
    ) -> Talk[bytes | None]:
        """Return `summarize` of the sum of the members' `addend` modulo 256^`byte_count`.

        Only the root calls `summarize`, which returns `summary_byte_count` bytes. If any `addend` is None,
        all members get None, and learn neither whose it was nor the sum of the others.
        """
        ...
