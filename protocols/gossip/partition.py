"""The local replica of one session's cells.

Cells are transferred in the order of their versions, so one watermark describes a replica (van Renesse et
al., 2008). A version is a reading count, so a replica is complete if and only if its cells' counts sum to the
watermark. Replicas can differ at equal watermarks: a transfer was cut short, a stored record was damaged, or
a cell was computed twice with different rounding. They then compare checksums per bucket of cells.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from zlib import crc32

from .messages import (
    MAX_BUCKET_COUNT,
    MAX_REQUESTED_RANGES,
    MissingCells,
    VersionRange,
    VersionSummary,
    encode_message,
    get_watermark,
)
from .records import Cell, CellIndex, Session
from .version_ranges import merge_ranges

_CELLS_PER_BUCKET = 8  # whose checksum then costs a twentieth of their bytes


class Partition:
    """The stored cells of one `session` of the member `name`."""

    def __init__(self, name: str, session: Session) -> None:
        self.name, self.session = name, session
        self.position = 0
        """In the member list."""
        self.cells: dict[CellIndex, Cell] = {}
        self.ordered_cells: list[Cell] = []
        self.reading_count = self.checksum = 0
        self.watermark = 0
        """Every cell up to this version has been received, unless a later version of it exists."""
        self._later_ranges: list[VersionRange] = []
        """The ranges above the watermark of which the same holds."""
        self._bucket_checksums: dict[int, int] = {}

    @property
    def max_version(self) -> int:
        return self.ordered_cells[-1].version if self.ordered_cells else 0

    @property
    def is_complete(self) -> bool:
        """Whether the cells hold exactly the session's first `watermark` readings."""
        return self.reading_count == self.max_version == self.watermark

    @property
    def summary(self) -> VersionSummary:
        """The watermark, with the checksum unless the running session has computed every cell."""
        if self.is_complete and not (self.session.seal or self.session.is_migrated):
            return self.watermark
        return self.watermark, self.checksum

    def may_be_behind(self, summary: VersionSummary) -> bool:
        """Return whether a replica with `summary` may have a cell that this one lacks."""
        if get_watermark(summary) != self.watermark:
            return get_watermark(summary) > self.watermark
        return not self.is_complete if isinstance(summary, int) else summary[1] != self.checksum

    def get_missing_cells(self, summary: VersionSummary) -> MissingCells:
        """Return the request to a replica with `summary`."""
        if get_watermark(summary) == self.watermark:
            bucket_count = min(1 + len(self.cells) // _CELLS_PER_BUCKET, MAX_BUCKET_COUNT)
            return MissingCells(self.position, (), self._fold_checksums(bucket_count))
        bounds = [self.watermark, *(bound for pair in self._later_ranges for bound in pair), 0]
        return MissingCells(self.position, tuple(zip(bounds[::2], bounds[1::2], strict=True)))

    def iterate_range(self, start: int, end: int) -> Iterator[Cell]:
        """Yield the cells with versions above `start` and up to `end`, in order."""
        first, last = (bisect_left(self.ordered_cells, (version + 1,)) for version in (start, end))
        return map(self.ordered_cells.__getitem__, range(first, last))

    def find_differing_buckets(self, remote_checksums: Sequence[int]) -> list[list[Cell]]:
        """Return the cells of each bucket whose checksum is not that in `remote_checksums`."""
        count = len(remote_checksums)
        buckets: dict[int, list[Cell]] = {
            bucket: []
            for bucket, checksum in enumerate(self._fold_checksums(count))
            if checksum != remote_checksums[bucket]
        }
        for cell in self.ordered_cells if buckets else ():
            if (bucket := _get_bucket(cell) % count) in buckets:
                buckets[bucket].append(cell)
        return list(buckets.values())

    def put_cell(self, cell: Cell) -> bool:
        """Store `cell` unless an equal or greater one has its index. Return whether it was stored."""
        change = _hash_cell(cell)
        if previous := self.cells.get(cell.cell_index):
            if cell <= previous:
                return False
            del self.ordered_cells[bisect_left(self.ordered_cells, previous)]
            self.reading_count -= previous.reading_count
            change ^= _hash_cell(previous)
        self.cells[cell.cell_index], bucket = cell, _get_bucket(cell)
        insort(self.ordered_cells, cell)
        self.reading_count += cell.reading_count
        self.checksum ^= change
        self._bucket_checksums[bucket] = self._bucket_checksums.get(bucket, 0) ^ change
        return True

    def mark_received(self, start: int, end: int) -> None:
        """Record that the versions above `start` and up to `end` have arrived, and advance the watermark."""
        if self.reading_count == self.max_version:
            self.watermark = max(self.watermark, self.max_version)
        ranges = merge_ranges([(-1, self.watermark), (start, end), *self._later_ranges])
        self.watermark, self._later_ranges = ranges[0][1], ranges[1:MAX_REQUESTED_RANGES]

    def _fold_checksums(self, bucket_count: int) -> tuple[int, ...]:
        """Return the checksums of `bucket_count` buckets."""
        checksums = [0] * bucket_count
        for bucket, checksum in self._bucket_checksums.items():
            checksums[bucket % bucket_count] ^= checksum
        return tuple(checksums)


def _get_bucket(cell: Cell) -> int:
    return crc32(encode_message(cell.cell_index)) % MAX_BUCKET_COUNT


def _hash_cell(cell: Cell) -> int:
    """Return a 32-bit hash of `cell`. XORs of a linear hash, such as a CRC, would often collide."""
    return int.from_bytes(blake2b(encode_message(cell), digest_size=4).digest())
