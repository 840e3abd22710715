"""The body of a published cell: its time bins, newest first, each a `CellSummary` with a `Timestamp`.

    [reading count] | [version gap] | end time | [lag] | [length] | the bin, as `encode_cell` gives it

All but the last part are varints. The count is left out if one reading remains, the gap for the newest bin,
the lag for one reading or no time, and the length for the oldest bin.
"""

from collections.abc import Sequence

from ...protocols.encoding.varints import VarintReader, encode_varints, to_signed, to_unsigned
from ...protocols.gossip.records import Cell
from ...protocols.link.wire import InvalidFrameError
from .cell_codec import CellSummary, Timestamp, decode_cell

MAX_TIME_S = 1e15  # whose milliseconds fit in a varint
_NO_TIME_CODE = 0


def encode_history(bins: Sequence[tuple[int, Timestamp, bytes]]) -> bytes:
    """Return the body of `bins`, oldest first. Each is a reading count, a timestamp and a summary's bytes."""
    packed, remaining_count, later_version = bytearray(), sum(count for count, *_ in bins), None
    for count, (version, end_time, lag_s), body in reversed(bins):
        fields = [count] * (remaining_count > 1) + ([later_version - version] if later_version else [])
        fields.append(_encode_time(end_time))
        if count > 1 and end_time is not None:
            fields.append(_encode_time(round(lag_s, 1)))
        remaining_count, later_version = remaining_count - count, version
        packed += encode_varints(fields + [len(body)] * (remaining_count > 0)) + body
    return bytes(packed)


def decode_history(cell: Cell, reading_offset: int = 0) -> list[CellSummary]:
    """Return the bins of `cell`, newest first, or raise `InvalidFrameError`.

    Their sequence numbers are their versions plus `reading_offset`.
    """
    reader, bins = VarintReader(cell.body), list[CellSummary]()
    version, remaining_count = cell.version, cell.reading_count
    while remaining_count:
        count = reader.read_integer() if remaining_count > 1 else 1
        version -= reader.read_integer() if bins else 0
        if not 0 < count <= remaining_count <= version:
            raise InvalidFrameError("malformed")
        end_time = _decode_time(reader.read_integer())
        lag_s = _decode_time(reader.read_integer()) if count > 1 and end_time is not None else None
        remaining_count -= count
        body = reader.read_bytes(reader.read_integer() if remaining_count else reader.remaining_bytes)
        bins.append(decode_cell(body, count, Timestamp(reading_offset + version, end_time, lag_s or 0.0)))
    return bins


def _encode_time(time_s: float | None) -> int:
    """Return an odd code for whole seconds, which are shorter, and an even one for milliseconds."""
    if time_s is None:
        return _NO_TIME_CODE
    milliseconds = round(1000 * min(max(time_s, -MAX_TIME_S), MAX_TIME_S))
    return 2 * to_unsigned(milliseconds) if milliseconds % 1000 else 2 * to_unsigned(milliseconds // 1000) + 1


def _decode_time(code: int) -> float | None:
    """Invert `_encode_time`."""
    return None if code == _NO_TIME_CODE else to_signed(code >> 1) / (1 if code & 1 else 1000)
