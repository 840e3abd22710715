"""One node's gossip state machine: it consumes messages and the time, and produces messages.

Neighbours exchange digests of their stored versions, and request newer ones (van Renesse et al., "Efficient
reconciliation and flow control for anti-entropy protocols", 2008). No single message is essential: the next
digest reveals any loss.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from random import Random

from msgspec.structs import replace

from ..link.wire import InvalidFrameError
from .cell_store import CellStore
from .messages import (
    CellBatch,
    CellRequest,
    Digest,
    GossipMessage,
    MemberList,
    MissingCells,
    VersionSummary,
    get_watermark,
)
from .partition import Partition
from .records import MAX_MEMBERS, MAX_SESSIONS, MAX_VERSION, Cell, MemberRecord, Session, unpack_cells
from .send_queue import SendQueue
from .trickle import TrickleTimer

ADDRESS_CLAIM_INCREMENT = 1000
"""A node overrides another address under its name only once, or two robots with one name would never stop.
So it must also outrank the later versions that it has not received yet."""
MAX_REQUESTS_PER_DIGEST = 3
"""Limits unanswered requests, since the digest's sender may have moved out of range."""
MAX_RESETS_PER_DIGEST = 4
"""Lets a lossy link retry soon, while a permanent difference, as over a one-way link, stays cheap."""
REQUEST_TIMEOUT_INTERVALS = 4
"""The gossip intervals without a cell after which a request times out."""
MAX_REQUEST_AGE_INTERVALS = 32
"""A request's maximum lifetime, even while other cells arrive. A duplicate request queues no cell twice."""

type _NeighbourKey = tuple[int, int]
"""A membership checksum, and a position in that member list."""


@dataclass(slots=True)
class _Neighbour:
    """A neighbour's latest digest, and the number of requests that may still be sent to it."""

    digest: Digest
    repeat_count: int
    """How often the same digest had arrived before."""
    remaining_requests: int = MAX_REQUESTS_PER_DIGEST


@dataclass(slots=True)
class _PendingRequest:
    """An outstanding request for one partition, which `responder` advertised as `summary`."""

    responder: _NeighbourKey
    summary: VersionSummary
    send_time: float
    deadline: float


class Replica:
    """Synchronizes `store` with the neighbours' stores.

    `interval_s` is the minimum Trickle interval. `validate_cell` raises `InvalidFrameError` for a cell with
    an invalid body.
    """

    def __init__(
        self,
        store: CellStore,
        validate_cell: Callable[[Session, Cell], object],
        interval_s: float,
        seed: int | str,
        now: float,
        warn: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.store = store
        self._validate_cell = validate_cell
        self._interval_s = interval_s
        self._warn = warn
        self._random = Random(seed).random
        self._trickle = TrickleTimer(interval_s, self._random, now)
        self._neighbours: dict[_NeighbourKey, _Neighbour] = {}
        """Ordered from least to most recently received from."""
        self._must_send_members = True
        self._next_request_time = math.inf
        self._pending_requests: dict[Partition, _PendingRequest] = {}
        self.send_queue = SendQueue(interval_s, self._random)
        self._address, self._has_claimed_address = store.members[store.name].address, False
        self._forked_names = set(filter(store.has_forked, store.members))

    @property
    def next_deadline(self) -> float:
        """The time at which `poll_message` is next due."""
        return 0.0 if self.send_queue else min(self._trickle.next_deadline, self._next_request_time)

    @property
    def is_replicated(self) -> bool:
        """Whether this node has no readings, or a neighbour's digest shows that it stores all of them."""
        store = self.store
        return not store.members[store.name].sessions or any(
            neighbour.digest.membership_checksum == store.membership_checksum
            and not any(
                partition.name == store.name and _is_behind(summary, partition.summary)
                for partition, summary in store.read_digest(neighbour.digest).items()
            )
            for neighbour in self._neighbours.values()
        )

    def is_in_sync_with(self, name: str) -> bool:
        """Return whether the latest digest from the neighbour `name` matches the local store."""
        neighbour = self._neighbours.get(self._get_key(name)) if name in self.store.members else None
        return neighbour is not None and self._matches_digest(neighbour.digest)

    def handle_link_up(self, now: float) -> None:
        """Reset the Trickle timer at `now`, so that the new neighbour soon receives a digest."""
        self._trickle.reset(now)

    def publish_cells(self, cells: list[Cell], now: float) -> None:
        """Store new versions of the local session's `cells`.

        A node that can restart must persist their readings before it sends another message.
        """
        if cells:
            is_first = not self.store.local_partition.cells
            self.store.put_cells(self.store.local_partition, cells)
            if is_first:
                self._must_send_members = True
                self._warn_of_fork(self.store.name)
            self._trickle.reset(now)

    def receive_message(self, message: GossipMessage, now: float) -> None:
        """Process `message`. Raise `InvalidFrameError` if it is invalid, stale or a duplicate."""
        match message:
            case CellBatch():
                self._handle_batch(message, now)
            case Digest():
                self._handle_digest(message, now)
            case CellRequest():
                store = self.store
                if (message.membership_checksum, message.responder) == self._get_key(store.name):
                    self.send_queue.add_request(
                        [(store.get_partition_at(item.position), item) for item in message.missing], now
                    )
            case MemberList():
                self._handle_member_list(message, now)

    def handle_fragment(self, now: float) -> None:
        """Extend the request deadlines for a fragment at `now`, since a response may be queued behind it."""
        self._extend_deadlines(self._pending_requests.values(), now)

    def poll_message(self, now: float, batch_bytes: int) -> GossipMessage | None:
        """Return the next message to send at `now`, or None. Call this only when the radio is idle.

        A batch of cells has about `batch_bytes`.
        """
        store = self.store
        if now >= self._next_request_time and (request := self._build_request(now)):
            return request
        if self._trickle.poll_transmit(now):
            digest = store.build_digest(store.name)
            if not self._must_send_members:
                return digest
            self._must_send_members = False
            return MemberList(store.name, store.compatibility_key, tuple(store.members.values()), digest)
        if runs := self.send_queue.pop_runs(batch_bytes, now):
            return CellBatch(store.membership_checksum, tuple(runs))
        return None

    def _handle_batch(self, batch: CellBatch, now: float) -> None:
        """Validate all of `batch`, store its cells, and update the pending requests for their partitions."""
        store, is_changed = self.store, False
        if batch.membership_checksum != store.membership_checksum:
            raise InvalidFrameError("stale")
        runs = [
            (
                store.get_partition_at(run.position),
                run,
                list(unpack_cells(run.packed_cells, run.base_version)),
            )
            for run in batch.runs
        ]
        for partition, _, cells in runs:
            for cell in cells:
                self._validate_cell(partition.session, cell)
        for partition, run, cells in runs:
            if partition is store.local_partition:
                continue
            try:
                versions = run.base_version, run.base_version + run.version_count
                if store.put_cells(partition, cells, versions, is_limited=True):
                    is_changed = True
                    self._handle_progress(partition, now)
            except InvalidFrameError:
                self._warn(f"This node is full, and drops new cells of {partition.name!r}.")
                raise
        if not is_changed:
            raise InvalidFrameError("repeated")

    def _handle_progress(self, partition: Partition, now: float) -> None:
        """Announce that `partition` has changed, and extend or complete the pending request for it."""
        self._trickle.reset(now)
        if partition.session.seal:
            self._warn_of_fork(partition.name)
        if request := self._pending_requests.get(partition):
            self._extend_deadlines(
                (other for other in self._pending_requests.values() if other.responder == request.responder),
                now,
            )
            if request.responder in self._neighbours:
                self._neighbours[request.responder].remaining_requests = MAX_REQUESTS_PER_DIGEST
            if not partition.may_be_behind(request.summary):
                del self._pending_requests[partition]
                self._schedule_request(now)

    def _warn_of_fork(self, name: str) -> None:
        """Warn once if two state directories have added readings under `name`."""
        if name not in self._forked_names and self.store.has_forked(name):
            self._forked_names.add(name)
            self._warn(
                f"Two state directories have added readings as {name!r}: one was lost or restored from a "
                "backup, or two robots have that name. The readings of both count, except those that "
                "are recognised as read again from the same log."
            )

    def _extend_deadlines(self, requests: Iterable[_PendingRequest], now: float) -> None:
        """Restart the timeout of each unexpired one of `requests` at `now`, up to its maximum lifetime."""
        for request in requests:
            if request.deadline > now:
                request.deadline = min(
                    now + REQUEST_TIMEOUT_INTERVALS * self._interval_s,
                    request.send_time + MAX_REQUEST_AGE_INTERVALS * self._interval_s,
                )

    def _handle_digest(self, digest: Digest, now: float) -> None:
        """Record a neighbour's `digest`, and schedule a request or the member list if the stores differ."""
        summaries = self.store.read_digest(digest)
        key = digest.membership_checksum, digest.sender
        previous = self._neighbours.pop(key, None)
        repeat_count = previous.repeat_count + 1 if previous and previous.digest == digest else 0
        self._neighbours[key] = _Neighbour(digest, repeat_count)
        if len(self._neighbours) > MAX_MEMBERS:
            del self._neighbours[next(iter(self._neighbours))]
        if self._matches_digest(digest):
            return self._trickle.record_consistent()
        if digest.membership_checksum != self.store.membership_checksum:
            self._must_send_members = True
        else:
            self._schedule_request(now)
            if not any(_is_behind(summary, partition.summary) for partition, summary in summaries.items()):
                return
        if repeat_count < MAX_RESETS_PER_DIGEST:
            self._trickle.reset(now)

    def _handle_member_list(self, member_list: MemberList, now: float) -> None:
        """Merge `member_list` if it is compatible, or else warn. Then process its digest."""
        store = self.store
        if member_list.compatibility_key != store.compatibility_key:
            self._warn(
                f"Node {member_list.sender!r} has {member_list.compatibility_key!r}, "
                f"but this one has {store.compatibility_key!r}. "
                "They exchange nothing until both have the same."
            )
            return self._handle_digest(member_list.digest, now)
        try:
            changed_names = store.merge_members(member_list.records, is_limited=True)
        except InvalidFrameError:
            self._warn(
                f"Node {member_list.sender!r} adds names beyond the limit of {MAX_MEMBERS}, "
                f"or sessions beyond that of {MAX_SESSIONS:,}."
            )
            raise
        for name in changed_names:
            self._warn_of_fork(name)
            self._must_send_members = True
            self._trickle.reset(now)
        record = store.members[store.name]
        if record.address != self._address and not self._has_claimed_address:
            self._has_claimed_address = True
            version = min(record.address_version + ADDRESS_CLAIM_INCREMENT, MAX_VERSION)
            store.merge_members([MemberRecord(store.name, (), version, self._address)])
        self._handle_digest(member_list.digest, now)

    def _build_request(self, now: float) -> CellRequest | None:
        """Expire old requests, and return one for the latest seen neighbour with newer cells, or None.

        The request is recorded as pending.
        """
        store = self.store
        self._pending_requests = {
            partition: request
            for partition, request in self._pending_requests.items()
            if request.deadline > now
        }
        self._next_request_time = min(
            (request.deadline for request in self._pending_requests.values()), default=math.inf
        )
        for responder, neighbour in reversed(self._neighbours.items()):
            missing: list[MissingCells] = []
            summaries = store.read_digest(neighbour.digest) if neighbour.remaining_requests else {}
            for partition, summary in summaries.items():
                if (
                    len(missing) < MAX_MEMBERS
                    and partition not in self._pending_requests
                    and partition is not store.local_partition
                    and partition.may_be_behind(summary)
                ):
                    missing.append(partition.get_missing_cells(summary))
                    self._pending_requests[partition] = _PendingRequest(
                        responder, summary, now, now + REQUEST_TIMEOUT_INTERVALS * self._interval_s
                    )
            if missing:
                neighbour.remaining_requests -= 1
                self._schedule_request(now)
                return CellRequest(neighbour.digest.sender, store.membership_checksum, tuple(missing))
        return None

    def _schedule_request(self, now: float) -> None:
        """Schedule a request within one interval of `now`.

        During the random delay, the response to another node's request often delivers the same cells.
        """
        self._next_request_time = min(self._next_request_time, now + self._interval_s * self._random())

    def _matches_digest(self, digest: Digest) -> bool:
        """Return whether `digest` has the same members and versions as the local store."""
        return digest == replace(self.store.build_digest(self.store.name), sender=digest.sender)

    def _get_key(self, name: str) -> _NeighbourKey:
        return self.store.membership_checksum, self.store.get_member_position(name)


def _is_behind(remote: VersionSummary, local: VersionSummary) -> bool:
    """Return whether a replica with the summary `remote` may lack a cell of the one with `local`."""
    return remote != local and get_watermark(remote) <= get_watermark(local)
