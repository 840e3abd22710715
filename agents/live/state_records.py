"""The records of a state directory's log, which docs/node-state.md outlines.

Each one is self-contained, so damage to one leaves the others usable.
"""

from collections.abc import Iterable, Iterator
from itertools import batched

import msgspec
import numpy as np
from msgspec import Struct

from ...protocols.gossip.partition import Partition
from ...protocols.gossip.records import Cell, CellIndex, MemberRecord, Session, pack_cells
from ..learning.linalg.gram import Array

LOG_FILE_NAME = "state.log"
STATE_FORMAT = 2
CELLS_PER_RECORD = 256  # bounds what one flipped bit costs to fetch again


class _Record(Struct, frozen=True, array_like=True):
    pass


class IdentityRecord(_Record, frozen=True, tag=0):
    """Whose directory this is. Later formats keep `format` as its first field."""

    format: int
    name: str = ""
    compatibility_key: str = ""
    width: tuple[float, ...] = ()


class MembersRecord(_Record, frozen=True, tag=1):
    members: list[MemberRecord]


class CellsRecord(_Record, frozen=True, tag=2):
    """Cells of a `session` of the member `name`, and its partition's `watermark` or 0."""

    name: str
    session: Session
    watermark: int
    packed_cells: bytes


class AccumulatorsRecord(_Record, frozen=True, tag=3):
    """The index, version and `CellHistory` of cells of the local `session`, at the last checkpoint."""

    session: Session
    accumulators: tuple[tuple[CellIndex, tuple[int, bytes]], ...]


class ReadingsRecord(_Record, frozen=True, tag=4):
    """The readings of one `add`, which follow `base_version` others of the local `session`."""

    session: Session
    base_version: int
    packed_rows: bytes
    packed_times: bytes
    bookmark: bytes | None

    @property
    def rows(self) -> Array:
        """One row of x, y and the value per reading."""
        return np.frombuffer(self.packed_rows, "<f8").reshape(-1, 3)

    @property
    def times(self) -> Array:
        """Each reading's time, or NaN. A log that is read again may give other times, but the same `rows`."""
        return np.frombuffer(self.packed_times, "<f8")


class BookmarkRecord(_Record, frozen=True, tag=5):
    """A second copy of the latest bookmark. With an older one, published readings would be added again."""

    bookmark: bytes | None


class StreamRecord(_Record, frozen=True, tag=6):
    """The fields of the directory's `ReadingStream`, at the last checkpoint."""

    reading_counts: dict[int, int]
    checksums: bytearray


type StateRecord = (
    IdentityRecord
    | MembersRecord
    | CellsRecord
    | AccumulatorsRecord
    | ReadingsRecord
    | BookmarkRecord
    | StreamRecord
)

decode_record = msgspec.msgpack.Decoder(StateRecord).decode


def build_cells_records(partition: Partition, cells: Iterable[Cell]) -> Iterator[CellsRecord]:
    """Yield the records of `cells` of `partition`. Only the last one has the watermark."""
    chunks = list(batched(sorted(cells), CELLS_PER_RECORD, strict=False))
    for chunk in chunks:
        watermark = partition.watermark if chunk is chunks[-1] else 0
        yield CellsRecord(partition.name, partition.session, watermark, pack_cells(chunk))
