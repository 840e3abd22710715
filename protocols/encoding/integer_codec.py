"""Lossless compression of integers on a lattice. Zeros and smooth regions cost almost nothing.

The values are delta-encoded along every axis, repeatedly while that reduces their bit count, and then
zigzag-encoded. Each byte plane, from the least significant up, is one raw deflate stream:

    difference order (4 bits) and stream count (4 bits) | stream | stream | …

A linear predictor fitted to each message saves another 10% on the sums of real surveys, but cannot be
inverted by `cumsum`, and takes ten times as long.
"""

import zlib

import numpy as np
from numpy.typing import NDArray

from ..link.wire import InvalidFrameError

type Integers = NDArray[np.int64]

MAX_DIFFERENCE_ORDER = 6  # Gaussians that are six nodes wide still benefit from this order
_RAW_DEFLATE_WBITS = -15  # deflate with no header or checksum: the frame has a checksum


class LatticeCodec:
    """A codec for integers at `points`: rows of integer coordinates known to both sender and receiver."""

    def __init__(self, points: NDArray[np.integer]) -> None:
        self.size = len(points)
        self._axes = [_AxisRuns(points, axis) for axis in range(points.shape[1])]
        self._scan_order = self._axes[-1].order if self._axes else np.arange(self.size)

    @classmethod
    def for_grid(cls, shape: tuple[int, ...]) -> LatticeCodec:
        """Return a codec for a dense array of `shape`."""
        return cls(np.indices(shape).reshape(len(shape), -1).T)

    @classmethod
    def for_list(cls, entry_count: int) -> LatticeCodec:
        """Return a codec for `entry_count` uncorrelated values, without delta encoding."""
        return cls(np.empty((entry_count, 0), np.intp))

    def encode(self, values: Integers) -> bytes:
        """Return `values`, one per point, as compressed bytes."""
        values, order = values.ravel(), 0
        bit_count = _count_bits(values)
        while self._axes and order < MAX_DIFFERENCE_ORDER:
            deltas = values
            for runs in self._axes:
                deltas = runs.compute_differences(deltas)
            if (delta_bit_count := _count_bits(deltas)) >= bit_count:
                break
            values, bit_count, order = deltas, delta_bit_count, order + 1
        values = values[self._scan_order]
        zigzag = ((values << 1) ^ (values >> 63)).astype("<u8")  # 0, −1, 1, −2, …
        stream_count = (int(zigzag.max(initial=0)).bit_length() + 7) // 8
        planes = zigzag.view(np.uint8).reshape(-1, 8).T[:stream_count]
        return bytes([order << 4 | stream_count]) + b"".join(
            _deflate_plane(plane.tobytes()) for plane in planes
        )

    def decode(self, encoded: bytes) -> Integers:
        """Return the values in `encoded`, decompressing at most `size`, or raise `InvalidFrameError`."""
        order, stream_count = divmod(encoded[0], 16) if encoded else (16, 0)
        if order > MAX_DIFFERENCE_ORDER or stream_count > 8:
            raise InvalidFrameError("malformed")
        planes, remaining_bytes = np.zeros((self.size, 8), np.uint8), encoded[1:]
        for stream in range(stream_count):
            plane, remaining_bytes = inflate_stream(remaining_bytes, self.size)
            if len(plane) < self.size:
                raise InvalidFrameError("malformed")
            planes[:, stream] = np.frombuffer(plane, np.uint8)
        if remaining_bytes:
            raise InvalidFrameError("malformed")
        zigzag = planes.view("<u8").ravel()
        values = np.empty(self.size, np.int64)
        values[self._scan_order] = (zigzag >> 1).astype(np.int64) ^ -(zigzag & 1).astype(np.int64)
        for _ in range(order):
            for runs in reversed(self._axes):
                values = runs.compute_prefix_sums(values)
        return values


class _AxisRuns:
    """The contiguous runs of points along one axis. Arithmetic wraps on overflow, so it is invertible."""

    def __init__(self, points: NDArray[np.integer], axis: int) -> None:
        self.order = np.lexsort(np.roll(points, -axis, axis=1).T)
        unit_step = np.eye(points.shape[1], dtype=int)[axis]
        is_adjacent = (np.diff(points[self.order], axis=0) == unit_step).all(axis=1)
        self._starts = np.flatnonzero(np.append(True, ~is_adjacent))[: len(points)]
        self._lengths = np.diff(self._starts, append=len(points))
        self._first_indices = self.order[self._starts]
        self._previous_indices = self._restore_order(np.roll(self.order, 1))

    def compute_differences(self, values: Integers) -> Integers:
        """Return the first differences of `values` within each run. A run's first value is unchanged."""
        differences = values - values.take(self._previous_indices)
        differences[self._first_indices] = values[self._first_indices]
        return differences

    def compute_prefix_sums(self, differences: Integers) -> Integers:
        """Return the prefix sums of `differences` within each run, which inverts `compute_differences`."""
        ordered = differences[self.order]
        sums = ordered.cumsum()
        return self._restore_order(sums - np.repeat((sums - ordered)[self._starts], self._lengths))

    def _restore_order(self, ordered: Integers) -> Integers:
        """Return `ordered`, which is in run order, permuted back into point order."""
        values = np.empty_like(ordered)
        values[self.order] = ordered
        return values


def inflate_stream(encoded: bytes, max_bytes: int) -> tuple[bytes, bytes]:
    """Decompress the first deflate stream in `encoded`, and return it with the remaining bytes.

    Raise `InvalidFrameError` if it is malformed or decompresses to more than `max_bytes`.
    """
    inflater = zlib.decompressobj(_RAW_DEFLATE_WBITS)
    try:
        decompressed = inflater.decompress(encoded, max_bytes + 1)
    except zlib.error:
        raise InvalidFrameError("malformed") from None
    if len(decompressed) > max_bytes:
        raise InvalidFrameError("oversized")
    if not inflater.eof:
        raise InvalidFrameError("malformed")
    return decompressed, inflater.unused_data


def _deflate_plane(plane: bytes) -> bytes:
    """Return `plane` deflated with run-length or Huffman-only coding, whichever is shorter.

    Run-length coding wins on sparse data. On other data, string matching only degrades the Huffman code.
    """

    def compress_with(strategy: int) -> bytes:
        deflater = zlib.compressobj(wbits=_RAW_DEFLATE_WBITS, memLevel=9, strategy=strategy)
        return deflater.compress(plane) + deflater.flush()

    return min(compress_with(zlib.Z_RLE), compress_with(zlib.Z_HUFFMAN_ONLY), key=len)


def _count_bits(values: Integers) -> int:
    """Return the total bit length of `values`. The sum is an integer, so it is equal on every processor."""
    return int(np.frexp(values)[1].sum())
