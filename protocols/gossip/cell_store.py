"""A node's cell store: every known member, and the latest received cells of each of its sessions.

Merging records and storing cells are commutative and idempotent, and neither deletes a reading.
"""

from collections.abc import Iterable
from itertools import pairwise
from zlib import crc32

from ..link.wire import InvalidFrameError
from .messages import Digest, VersionRange, VersionSummary, encode_message
from .partition import Partition
from .records import MAX_MEMBERS, MAX_SESSIONS, Cell, CellIndex, MemberRecord, Session, merge_records

MAX_STORED_CELLS = 6_000_000  # 24 robots that each cover the largest map


class CellStore:
    """The records and partitions of all known members. This node is `name`."""

    def __init__(self, compatibility_key: str, name: str) -> None:
        self.compatibility_key, self.name = compatibility_key, name
        self.members: dict[str, MemberRecord] = {}
        """Ordered by name."""
        self.partitions: list[Partition] = []
        """Ordered by member name and session ID."""
        self.local_partition = Partition(name, Session(0))
        """The one that this node writes, after `start_session`. It joins `partitions` with its first cell."""
        self.membership_checksum = 0
        """A checksum of the compatibility key and the member records."""
        self.change_count = 0
        """Increases whenever the cells change, or which of them count."""
        self.unsaved_names: set[str] = set()
        self.unsaved_cells: dict[Partition, dict[CellIndex, Cell]] = {}
        """With `unsaved_names`, the changes since the owner of the store last cleared them."""
        self._partitions_by_key: dict[tuple[str, int], Partition] = {}
        self._open_partitions: list[Partition] = []
        self._mismatched_partitions: set[Partition] = set()
        """Those that differ from their seal."""
        self._cell_count = 0
        self.merge_members([MemberRecord(name)])

    def start_session(self, session_id: int) -> None:
        """Create `local_partition` for `session_id`, after all known readings under this node's name."""
        ends = (
            item.session.reading_offset + item.max_version for item in self.get_member_partitions(self.name)
        )
        self.local_partition = Partition(self.name, Session(session_id, max(ends, default=0)))
        self._partitions_by_key[self.name, session_id] = self.local_partition

    def get_partition(self, name: str, session_id: int) -> Partition:
        return self._partitions_by_key[name, session_id]

    def get_member_position(self, name: str) -> int:
        return list(self.members).index(name)

    def get_member_partitions(self, name: str) -> list[Partition]:
        """Return the partitions of the member `name`, ordered by reading offset."""
        partitions = (self.get_partition(name, session.id) for session in self.members[name].sessions)
        return sorted(partitions, key=lambda partition: partition.session.reading_offset)

    def has_forked(self, name: str) -> bool:
        """Return whether two sessions of `name` overlap, so that two state directories have had that name."""
        partitions = (item for item in self.get_member_partitions(name) if not item.session.is_prefix)
        return any(
            earlier.session.reading_offset + max(earlier.max_version, 1) > later.session.reading_offset
            for earlier, later in pairwise(partitions)
        )

    def build_digest(self, sender_name: str) -> Digest:
        """Return the digest that the member `sender_name` would send if it had this store."""
        return Digest(
            self.get_member_position(sender_name),
            self.membership_checksum,
            tuple(partition.summary for partition in self._open_partitions),
            tuple(
                sorted((partition.position, partition.summary) for partition in self._mismatched_partitions)
            ),
        )

    def read_digest(self, digest: Digest) -> dict[Partition, VersionSummary]:
        """Return the summaries in `digest` of the partitions that may differ; none if its members differ."""
        if digest.membership_checksum != self.membership_checksum:
            return {}
        if len(digest.open_summaries) != len(self._open_partitions):
            raise InvalidFrameError("malformed")
        mismatched_partitions = sorted(self._mismatched_partitions, key=lambda partition: partition.position)
        summaries: dict[Partition, VersionSummary] = {
            partition: partition.session.seal or 0 for partition in mismatched_partitions
        }
        summaries.update(zip(self._open_partitions, digest.open_summaries, strict=True))
        summaries.update(
            (self.get_partition_at(position), item) for position, item in digest.sealed_summaries
        )
        return summaries

    def get_partition_at(self, position: int) -> Partition:
        """Return the partition that a message names by `position`, or raise `InvalidFrameError`."""
        if position >= len(self.partitions):
            raise InvalidFrameError("malformed")
        return self.partitions[position]

    def merge_members(self, records: Iterable[MemberRecord], is_limited: bool = False) -> list[str]:
        """Merge `records` into the members, and return the names of those that changed.

        If `is_limited` and they add too many names or sessions, raise `InvalidFrameError` and change nothing.
        """
        members = dict(self.members)
        for record in records:
            if record != members.get(record.name):
                members[record.name] = merge_records(members.get(record.name, record), record)
        if not (names := [name for name, record in members.items() if record != self.members.get(name)]):
            return []
        session_count = sum(len(record.sessions) for record in members.values())
        if is_limited and (len(members) > MAX_MEMBERS or session_count > MAX_SESSIONS):
            raise InvalidFrameError("oversized")
        self.members, self.partitions = dict(sorted(members.items())), []
        for name, record in self.members.items():
            for session in record.sessions:
                if not (partition := self._partitions_by_key.get((name, session.id))):
                    partition = self._partitions_by_key[name, session.id] = Partition(name, session)
                self.change_count += partition.session.replay != session.replay
                partition.session, partition.position = session, len(self.partitions)
                self.partitions.append(partition)
                self._update_seal_mismatches(partition)
        self._open_partitions = [partition for partition in self.partitions if not partition.session.seal]
        self.membership_checksum = crc32(
            encode_message((self.compatibility_key, list(self.members.values())))
        )
        self.unsaved_names.update(names)
        return names

    def put_cells(
        self,
        partition: Partition,
        cells: Iterable[Cell],
        versions: VersionRange = (0, 0),
        is_limited: bool = False,
    ) -> bool:
        """Store `cells`, which include all of the range `versions`. Return whether `partition` changed.

        If `is_limited` and the store is full, update its cells but add none, and raise `InvalidFrameError`.
        """
        if partition is self.local_partition and not partition.cells:
            self.merge_members([MemberRecord(self.name, (partition.session,))])
        previous_state, is_full = (self.change_count, partition.watermark), False
        for cell in cells:
            is_new = cell.cell_index not in partition.cells
            if is_new and is_limited and self._cell_count >= MAX_STORED_CELLS:
                is_full = True
            elif partition.put_cell(cell):
                self._cell_count += is_new
                self.change_count += 1
                self.unsaved_cells.setdefault(partition, {})[cell.cell_index] = cell
        partition.mark_received(*((0, 0) if is_full else versions))
        self._update_seal_mismatches(partition)
        if is_full:
            raise InvalidFrameError("oversized")
        return previous_state != (self.change_count, partition.watermark)

    def _update_seal_mismatches(self, partition: Partition) -> None:
        if partition.session.seal in (None, partition.summary):
            self._mismatched_partitions.discard(partition)
        else:
            self._mismatched_partitions.add(partition)
