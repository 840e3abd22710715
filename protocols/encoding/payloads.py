"""The encodings and reductions that parameterize the collectives."""

import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..core.context import Place, Protocol
from ..core.requests import Array, Message, Talk
from ..link.wire import InvalidFrameError

type Flags = NDArray[np.bool_]


class Codec[T](typing.Protocol):
    """Converts values of type `T` to and from messages."""

    def encode(self, value: T) -> Message:
        """Return `value` as a message."""

    def decode(self, message: Message, like: T) -> T:
        """Return the value in `message`, shaped as `like`. An `InvalidFrameError` drops the message."""
        ...


class Encoding[T](Codec[T], typing.Protocol):
    """A codec for broadcasts. A protocol with only `sum` and `maximum` sends the value as a float vector."""

    def to_floats(self, value: T) -> Array:
        """Return `value` as a flat float vector."""

    def from_floats(self, floats: Array, like: T) -> T:
        """Return the value that `floats` represents, shaped as `like`."""


class Reduction[T](Codec[T], typing.Protocol):
    """An associative operation for an all-reduce, and the codec of its operands."""

    may_be_approximate: ClassVar[bool] = False
    """Whether members may get different results, as from a mixing protocol's `sum`."""

    def combine(self, left: T, right: T) -> T:
        """Return the result of the operation on `left` and `right`."""

    def emulate_allreduce(self, value: T, protocol: Protocol, context: Place) -> Talk[T]:
        """Return the reduction of every member's `value`, using only `sum` and `maximum` of `protocol`."""
        ...


def sum_arrays(
    sum_vector: Callable[[Array, NDArray[np.intp]], Talk[Array]], parts: Sequence[ArrayLike]
) -> Talk[list[Array]]:
    """Return each of `parts` summed over the members, in one call of `sum_vector`, a protocol's `sum`."""
    arrays = [np.asarray(part, dtype=np.float64) for part in parts]
    if len(arrays) == 1:  # as in each of ADMM's thousands of sums, which splitting would slow by a fifth
        total = yield from sum_vector(arrays[0].flatten(), np.empty(0, np.intp))
        return [total.reshape(arrays[0].shape)]
    part_boundaries = np.cumsum([array.size for array in arrays])[:-1]
    total = yield from sum_vector(np.concatenate([array.ravel() for array in arrays]), part_boundaries)
    return [
        part.reshape(array.shape)
        for part, array in zip(np.split(total, part_boundaries), arrays, strict=True)
    ]


def allgather_by_maximum(block: bytes, protocol: Protocol, context: Place) -> Talk[dict[int, bytes]]:
    """Return every member's `block`, using only `protocol.maximum`, with four bytes in each float."""
    members = context.members
    rank = members.index(context.me)
    local_lengths = np.where(np.arange(len(members)) == rank, len(block), -np.inf)
    lengths = (yield from protocol.maximum(local_lengths)).astype(int)
    context.agreement_count += 1
    offsets = np.append(0, np.cumsum(-(-lengths // 4)))
    words = np.zeros(offsets[-1])
    words[offsets[rank] : offsets[rank + 1]] = np.frombuffer(block + bytes(-len(block) % 4), "<u4")
    data = (yield from protocol.maximum(words)).astype("<u4").tobytes()
    spans = zip(members, 4 * offsets, lengths, strict=False)
    return {
        member: data[start_offset : start_offset + byte_count] for member, start_offset, byte_count in spans
    }


class DenseEncoding:
    """Sends an array uncompressed."""

    def encode(self, value: NDArray[Any]) -> Message:
        return Message(value.ravel())

    def decode(self, message: Message, like: NDArray[Any]) -> NDArray[Any]:
        if (message.values.size, message.values.dtype) != (like.size, like.dtype):
            raise InvalidFrameError("malformed")
        return message.values.reshape(like.shape)

    def to_floats(self, value: Array) -> Array:
        return value.ravel()

    def from_floats(self, floats: Array, like: Array) -> Array:
        return floats.reshape(like.shape)


class TrimmedMaximum(Reduction[Array]):
    """The elementwise maximum. Trailing −∞ entries are not sent."""

    def combine(self, left: Array, right: Array) -> Array:
        return np.maximum(left, right)

    def encode(self, value: Array) -> Message:
        return Message(value.ravel()[: np.flatnonzero(value != -np.inf).max(initial=-1) + 1])

    def decode(self, message: Message, like: Array) -> Array:
        if message.values.size > like.size or message.values.dtype != np.float64:
            raise InvalidFrameError("malformed")
        return np.append(message.values, np.full(like.size - message.values.size, -np.inf)).reshape(
            like.shape
        )

    def emulate_allreduce(self, value: Array, protocol: Protocol, context: Place) -> Talk[Array]:
        return (yield from protocol.maximum(value.ravel())).reshape(value.shape)


class LogicalOr(Reduction[Flags]):
    """The elementwise OR, sent as one bit for each flag."""

    def combine(self, left: Flags, right: Flags) -> Flags:
        return left | right

    def encode(self, value: Flags) -> Message:
        return Message(np.packbits(value))

    def decode(self, message: Message, like: Flags) -> Flags:
        bits = DENSE.decode(message, np.packbits(like))
        return np.unpackbits(bits, count=like.size).astype(bool).reshape(like.shape)

    def emulate_allreduce(self, value: Flags, protocol: Protocol, context: Place) -> Talk[Flags]:
        return (yield from MAXIMUM.emulate_allreduce(value.astype(np.float64), protocol, context)).astype(
            bool
        )


DENSE, MAXIMUM, LOGICAL_OR = DenseEncoding(), TrimmedMaximum(), LogicalOr()


class BytesCodec:
    """Sends a byte string as it is."""

    def encode(self, value: bytes) -> Message:
        return Message(np.frombuffer(value, np.uint8))

    def decode(self, message: Message, like: bytes) -> bytes:
        return message.values.tobytes()


@dataclass(frozen=True)
class BlockCodec:
    """A codec for byte blocks, keyed by the ID of the member that produced each."""

    members: Sequence[int]

    def encode(self, blocks: dict[int, bytes]) -> Message:
        return Message(np.frombuffer(msgspec.msgpack.encode(blocks), np.uint8))

    def decode(self, message: Message) -> dict[int, bytes]:
        """Return the blocks in `message`. Raise `InvalidFrameError` if malformed or keyed by a non-member."""
        try:
            blocks = msgspec.msgpack.decode(message.values.tobytes(), type=dict[int, bytes])
        except msgspec.DecodeError:
            raise InvalidFrameError("malformed") from None
        if not blocks.keys() <= set(self.members):
            raise InvalidFrameError("malformed")
        return blocks
