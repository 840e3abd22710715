"""Compression of a float table, either lossless or with one quantization step per column."""

from collections.abc import Sequence

import msgspec
import numpy as np

from ..core.requests import Array
from ..link.wire import Count, InvalidFrameError
from .integer_codec import Integers, LatticeCodec

MAX_DECIMALS = 12
MAX_ROW_COUNT = 20_000_000


class _Column(msgspec.Struct, array_like=True):
    """An encoded column. Its values are (`offset` + decoded integers) / `scale`.

    If `scale` is 0, those sums are the bit patterns of float64 values.
    """

    scale: int | float
    offset: int
    encoded: bytes


_Table = tuple[Count, list[_Column]]


def encode_table(rows: Array, steps: Sequence[float]) -> bytes:
    """Return `rows` compressed with one of `steps` per column, where a step of 0 is lossless.

    The rows are sorted by the first column if that gives a shorter encoding.
    """
    columns = [_quantize_column(column, step) for column, step in zip(rows.T, steps, strict=True)]
    codec = LatticeCodec.for_grid((len(rows),))

    def encode_in_order(order: np.ndarray) -> bytes:
        encoded_columns = [
            _Column(scale, int(integers[order[0]]), codec.encode(integers[order] - integers[order[0]]))
            for scale, integers in columns
        ]
        return msgspec.msgpack.encode((len(rows), encoded_columns))

    # Rows along a track are already correlated. Scattered rows are more correlated when sorted.
    return (
        min(
            encode_in_order(np.arange(len(rows))),
            encode_in_order(np.argsort(rows[:, 0], kind="stable")),
            key=len,
        )
        if len(rows)
        else b""
    )


def quantize_table(rows: Array, steps: Sequence[float]) -> Array:
    """Return `rows` as receivers decode them after quantization to `steps`, in their original order."""
    return np.column_stack(
        [_dequantize_column(*_quantize_column(*pair)) for pair in zip(rows.T, steps, strict=True)]
    )


def decode_table(block: bytes, column_count: int) -> Array:
    """Return the table of `column_count` columns encoded in `block`, or raise `InvalidFrameError`."""
    if not block:
        return np.empty((0, column_count))
    try:
        row_count, columns = msgspec.msgpack.decode(block, type=_Table)
    except msgspec.DecodeError:
        raise InvalidFrameError("malformed") from None
    if row_count > MAX_ROW_COUNT:
        raise InvalidFrameError("oversized")
    if len(columns) != column_count or any(abs(column.offset) >= 2**63 for column in columns):
        raise InvalidFrameError("malformed")
    codec, rows = LatticeCodec.for_grid((row_count,)), np.empty((row_count, column_count))
    for values, column in zip(rows.T, columns, strict=True):
        values[:] = _dequantize_column(column.scale, codec.decode(column.encoded) + column.offset)
    if not np.isfinite(rows).all():
        raise InvalidFrameError("malformed")
    return rows


def _dequantize_column(scale: float, integers: Integers) -> Array:
    """Return `integers` divided by `scale`, or reinterpreted as float64 if `scale` is 0."""
    return integers / scale if scale else integers.view(np.float64)


def _quantize_column(values: Array, step: float) -> tuple[int | float, Integers]:
    """Return a scale and the integers that represent `values` to within `step`.

    Values with few decimals, as in text files, are cheapest when kept exact with a power-of-ten scale. A
    scale of 0 means that the integers are float64 bit patterns.
    """
    max_magnitude = float(np.abs(values).max(initial=0))
    for scale in (10**decimals for decimals in range(MAX_DECIMALS + 1)):
        if step * scale > 1 or max_magnitude * scale > 2**53:
            break
        if np.array_equal((integers := np.rint(values * scale)) / scale, values):
            return scale, integers.astype(np.int64)
    if max_magnitude < 2**53 * step:
        return 1 / step, np.rint(values / step).astype(np.int64)
    return 0, np.ascontiguousarray(values + 0.0).view(np.int64)
