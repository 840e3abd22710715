"""The cells that neighbours have requested. Each is sent in its latest version at send time."""

from collections import deque
from collections.abc import Callable, Iterable

from .messages import CellRun, MissingCells, VersionRange
from .partition import Partition
from .records import Cell, CellIndex, pack_cells
from .version_ranges import merge_ranges, subtract_ranges

MAX_RESPONSE_BYTES = 2**17
"""Keeps the response to a new node from overflowing a socket's queue."""
_CELL_OVERHEAD_BYTES, _RUN_OVERHEAD_BYTES = 4, 10  # typical


class SendQueue:
    """Merges requests, and omits the versions sent in the last `interval_s`, which may be in transit."""

    def __init__(self, interval_s: float, random: Callable[[], float]) -> None:
        self._interval_s, self._random = interval_s, random
        self._ranges: dict[Partition, list[VersionRange]] = {}
        self._repairs: dict[Partition, set[CellIndex]] = {}
        self._sent_ranges: deque[tuple[float, Partition, VersionRange]] = deque()
        self.sent_cell_count = 0

    def __bool__(self) -> bool:
        return bool(self._ranges or self._repairs)

    def add_request(self, requests: Iterable[tuple[Partition, MissingCells]], now: float) -> None:
        """Queue up to about `MAX_RESPONSE_BYTES` of the cells in `requests`."""
        while self._sent_ranges and now - self._sent_ranges[0][0] >= self._interval_s:
            self._sent_ranges.popleft()
        budget = _ByteBudget(MAX_RESPONSE_BYTES)
        for partition, missing in requests:
            watermark = partition.watermark
            for start, end in subtract_ranges(
                ((start, min(end or watermark, watermark)) for start, end in missing.ranges),
                (
                    versions
                    for _, sent_partition, versions in self._sent_ranges
                    if sent_partition is partition
                ),
            ):
                if budget.remaining_bytes > 0:
                    end = budget.take_range(partition, start, end)[1]
                    self._ranges[partition] = merge_ranges([*self._ranges.get(partition, ()), (start, end)])
            if missing.bucket_checksums:
                # In random order, or the buckets in which the requester is ahead could use up every response.
                buckets = partition.find_differing_buckets(missing.bucket_checksums)
                for bucket in sorted(buckets, key=lambda _: self._random()):
                    for cell in budget.take_cells(bucket):
                        self._repairs.setdefault(partition, set()).add(cell.cell_index)

    def pop_runs(self, max_bytes: int, now: float) -> list[CellRun]:
        """Remove and return the next runs, of about `max_bytes` in all."""
        budget, runs = _ByteBudget(max_bytes), []
        while self and budget.remaining_bytes > 0:
            partition = next(iter(self._ranges or self._repairs))
            if ranges := self._ranges.pop(partition, None):
                start = ranges[0][0]
                cells, end = budget.take_range(partition, *ranges[0])
                if ranges := subtract_ranges(ranges, [(start, end)]):
                    self._ranges[partition] = ranges
                self._sent_ranges.append((now, partition, (start, end)))
            else:
                indices, start, end = self._repairs.pop(partition), 0, 0
                cells = budget.take_cells(sorted(map(partition.cells.__getitem__, indices)))
                if indices := indices - {cell.cell_index for cell in cells}:
                    self._repairs[partition] = indices
            budget.remaining_bytes -= _RUN_OVERHEAD_BYTES
            self.sent_cell_count += len(cells)
            runs.append(CellRun(partition.position, start, end - start, pack_cells(cells, start)))
        return runs


class _ByteBudget:
    """Takes cells until `remaining_bytes` is used up. The last cell may exceed it."""

    def __init__(self, remaining_bytes: int) -> None:
        self.remaining_bytes = remaining_bytes

    def take_cells(self, cells: Iterable[Cell]) -> list[Cell]:
        taken_cells = []
        for cell in cells:
            if self.remaining_bytes <= 0:
                break
            taken_cells.append(cell)
            self.remaining_bytes -= len(cell.body) + _CELL_OVERHEAD_BYTES
        return taken_cells

    def take_range(self, partition: Partition, start: int, end: int) -> tuple[list[Cell], int]:
        """Return the first cells of `partition` in a range, and the version up to which they cover it."""
        cells = self.take_cells(partition.iterate_range(start, end))
        return cells, end if self.remaining_bytes > 0 else cells[-1].version
