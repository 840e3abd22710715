"""What a robot publishes of its readings in one time bin of a cell, and the bytes that encode it.

    centroid (2 × uint16) | [rejected count, flags (1 byte) | 3 × scatter (int16)] | mean value (4 to 8 bytes)

The part in brackets is left out for a cell of one reading. The count is sent beside these bytes. The value
is the leading bytes of its float64, so cells need no agreed offset or step. A cell of two parts is instead

    second part's centroid | split flag, its count (1 byte) | its length (1 byte) | rest of it | first part
"""

import struct
from collections.abc import Sequence
from math import ceil, floor, isfinite, log2
from typing import NamedTuple

import numpy as np

from ...protocols.link.wire import InvalidFrameError

MAX_VALUE = 1e100
DEFAULT_ROUNDING = 1e-6
"""A value's step over a ten-thousandth of its magnitude, since a field may vary that little."""
MIN_ROUNDING, MAX_ROUNDING = 1e-12, 0.1
_MIN_VARIATION_RATIO = 1e-4
_CENTROID, _SCATTER = struct.Struct("<2H"), struct.Struct("<B3h")
_CENTROID_STEPS = 2**16
_SCATTER_STEPS_PER_OCTAVE, _ZERO_SCATTER_CODE = 32, -(2**15)  # so a variance is right to 1%
_NEGATIVE_FLAG, _SPLIT_FLAG = 0x80, 0x40
_EXPONENT_BITS = 12  # of a float64, with its sign


class Timestamp(NamedTuple):
    """When the readings of a time bin were taken, by their robot's clock."""

    sequence_number: int = 0
    """The position of the last one among its robot's readings, which no clock affects."""
    end_time: float | None = None
    """Of the last one, in seconds. None if any has no time."""
    lag_s: float = 0.0
    """By which their mean time precedes `end_time`."""


NO_TIMESTAMP = Timestamp()


class CellSummary(NamedTuple):
    """One robot's readings in one time bin of a cell. All but the two counts omit its spikes."""

    reading_count: int
    centroid: tuple[float, float]
    """In cell sides from the cell's lower corner."""
    value: float
    """The mean."""
    scatter: tuple[float, float, float] = 0.0, 0.0, 0.0
    """The sums of squares about `centroid` and `value`."""
    rejected_count: int = 0
    has_negative: bool = False
    parts: tuple[CellSummary, ...] = ()
    """If a few readings lie far from the rest, the rest and then those, which a map tests separately."""
    timestamp: Timestamp = NO_TIMESTAMP

    @classmethod
    def from_parts(cls, first: CellSummary, second: CellSummary) -> CellSummary:
        """Return the cell that consists of `first` and `second`, of which only `first` has spikes."""
        count = first.reading_count - first.rejected_count
        fraction = second.reading_count / (count + second.reading_count)
        mean, other_mean = (np.array([*part.centroid, part.value]) for part in (first, second))
        x, y, value = (mean + fraction * (other_mean - mean)).tolist()
        scatter = np.add(first.scatter, second.scatter) + count * fraction * (other_mean - mean) ** 2
        return cls(
            first.reading_count + second.reading_count,
            (x, y),
            value,
            tuple(scatter.tolist()),
            first.rejected_count,
            first.has_negative or second.has_negative,
            (first, second),
            first.timestamp,
        )


def format_compatibility_key(width: Sequence[float], frame: str = "") -> str:
    """Return `width` and `frame` as text. Two nodes can pool their cells only if this text is equal."""
    return "width " + " × ".join(map(repr, dict.fromkeys(width))) + (frame and f" in {frame}")


def encode_cell(cell: CellSummary, rounding: float = DEFAULT_ROUNDING) -> bytes:
    """Return `cell` without `reading_count` and `timestamp`. `rounding` sets its value's bytes."""
    if cell.parts:
        first, second = (encode_cell(part, rounding) for part in cell.parts)
        head = bytes([_SPLIT_FLAG | cell.parts[1].reading_count, len(second)])
        return second[: _CENTROID.size] + head + second[_CENTROID.size :] + first
    body = _CENTROID.pack(
        *(min(max(floor(x * _CENTROID_STEPS), 0), _CENTROID_STEPS - 1) for x in cell.centroid)
    )
    if cell.reading_count > 1:
        codes = (
            max(round(_SCATTER_STEPS_PER_OCTAVE * log2(x)), _ZERO_SCATTER_CODE)
            if x > 0
            else _ZERO_SCATTER_CODE
            for x in cell.scatter
        )
        body += _SCATTER.pack(cell.rejected_count | _NEGATIVE_FLAG * cell.has_negative, *codes)
    byte_count = min(ceil((_EXPONENT_BITS - log2(rounding * _MIN_VARIATION_RATIO)) / 8), 8)
    dropped_bits = 8 * (8 - byte_count)
    bits = int.from_bytes(struct.pack(">d", cell.value + 0.0))
    # Trailing zeros are implied, so round values take fewer bytes.
    return body + (bits + (1 << dropped_bits >> 1) >> dropped_bits).to_bytes(byte_count).rstrip(b"\0")


def decode_cell(body: bytes, reading_count: int, timestamp: Timestamp = NO_TIMESTAMP) -> CellSummary:
    """Return the cell of `reading_count` readings in `body`. Raise `InvalidFrameError` if it is malformed."""
    start = _CENTROID.size
    if reading_count == 1 or len(body) < start + 2 or not body[start] & _SPLIT_FLAG:
        return _decode_part(body, reading_count, timestamp)
    count, length = body[start] ^ _SPLIT_FLAG, body[start + 1]
    if not 0 < count < reading_count:
        raise InvalidFrameError("malformed")
    body = body[:start] + body[start + 2 :]
    if (second := _decode_part(body[:length], count, timestamp)).rejected_count:
        raise InvalidFrameError("malformed")
    return CellSummary.from_parts(_decode_part(body[length:], reading_count - count, timestamp), second)


def _decode_part(body: bytes, reading_count: int, timestamp: Timestamp) -> CellSummary:
    """Return what `decode_cell` does, for a `body` that is not split."""
    value_start = _CENTROID.size + _SCATTER.size * (reading_count > 1)
    if not value_start <= len(body) <= value_start + 8:
        raise InvalidFrameError("malformed")
    x, y = _CENTROID.unpack_from(body)
    (value,) = struct.unpack(">d", body[value_start:].ljust(8, b"\0"))
    flags, x_scatter, y_scatter, value_scatter = 0, 0.0, 0.0, 0.0
    if reading_count > 1:
        flags, *codes = _SCATTER.unpack_from(body, _CENTROID.size)
        x_scatter, y_scatter, value_scatter = [
            0.0 if code == _ZERO_SCATTER_CODE else 2 ** (code / _SCATTER_STEPS_PER_OCTAVE) for code in codes
        ]
    rejected_count = flags & ~_NEGATIVE_FLAG
    if not (
        isfinite(value)
        and abs(value) <= 2 * MAX_VALUE
        and rejected_count < reading_count
        and max(x_scatter, y_scatter) <= reading_count
        and value_scatter <= reading_count * (2 * MAX_VALUE) ** 2
    ):
        raise InvalidFrameError("malformed")
    has_negative = value < 0 or bool(flags & _NEGATIVE_FLAG)
    scatter = x_scatter, y_scatter, value_scatter
    centroid = (x + 0.5) / _CENTROID_STEPS, (y + 0.5) / _CENTROID_STEPS
    return CellSummary(reading_count, centroid, value, scatter, rejected_count, has_negative, (), timestamp)
