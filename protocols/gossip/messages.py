"""The gossip messages of live nodes. Every message is broadcast, and none is acknowledged.

MemberList     the swarm's members and their sessions; sent only while neighbours' lists differ
Digest         the sender's version of each session's partition
CellRequest    requests from one neighbour the cells that its digest showed to be missing
CellBatch      cells of any number of partitions

A message names a member or a partition by its position in the member list, whose checksum it carries.
"""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ..link.wire import InvalidFrameError
from .records import MAX_MEMBERS, MAX_SESSIONS, MemberRecord, NodeName, NonNegativeInt, ShortText

MAX_REQUESTED_RANGES = 64
MAX_BUCKET_COUNT = 1024

# msgspec 0.23 crashes on a constrained number beside a tuple of fixed length.
type VersionSummary = NonNegativeInt | Annotated[tuple[NonNegativeInt, ...], Meta(min_length=2, max_length=2)]
"""A partition's watermark, paired with the checksum of its cells unless the watermark determines them."""
type VersionRange = tuple[NonNegativeInt, NonNegativeInt]
"""The versions above the first, up to and including the second."""


class _Message(Struct, frozen=True, array_like=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Digest(_Message, frozen=True, tag=1):
    """A summary of the sender's cell store."""

    sender: NonNegativeInt
    membership_checksum: NonNegativeInt
    """A checksum of the compatibility key and the member records."""
    open_summaries: Annotated[tuple[VersionSummary, ...], Meta(max_length=MAX_SESSIONS)]
    """Those of the sessions without a seal, in order."""
    sealed_summaries: Annotated[
        tuple[tuple[NonNegativeInt, VersionSummary], ...], Meta(max_length=MAX_SESSIONS)
    ] = ()
    """The position and summary of each partition that differs from its session's seal."""


class MemberList(_Message, frozen=True, tag=0):
    """The record of every member that `sender` knows, and its digest."""

    sender: NodeName
    compatibility_key: ShortText
    """The settings that all members must have in common, such as the width, as text."""
    records: Annotated[tuple[MemberRecord, ...], Meta(max_length=MAX_MEMBERS)]
    digest: Digest


class MissingCells(Struct, frozen=True, array_like=True, omit_defaults=True):
    """Requests a partition's cells in `ranges`, and those in each bucket whose checksum differs."""

    position: NonNegativeInt
    ranges: Annotated[tuple[VersionRange, ...], Meta(max_length=MAX_REQUESTED_RANGES)]
    """A range that ends at 0 has no upper bound."""
    bucket_checksums: Annotated[tuple[NonNegativeInt, ...], Meta(max_length=MAX_BUCKET_COUNT)] = ()


class CellRequest(_Message, frozen=True, tag=2):
    """Requests the `missing` cells from the member `responder`."""

    responder: NonNegativeInt
    membership_checksum: NonNegativeInt
    missing: Annotated[tuple[MissingCells, ...], Meta(max_length=MAX_MEMBERS)]


class CellRun(Struct, frozen=True, array_like=True):
    """Cells of one partition. They include all that the sender has in the next `version_count` versions."""

    position: NonNegativeInt
    base_version: NonNegativeInt
    version_count: NonNegativeInt
    packed_cells: bytes


class CellBatch(_Message, frozen=True, tag=3):
    """The response to one or more requests."""

    membership_checksum: NonNegativeInt
    runs: tuple[CellRun, ...]


type GossipMessage = MemberList | Digest | CellRequest | CellBatch

encode_message = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(GossipMessage).decode


def decode_message(packed: bytes) -> GossipMessage:
    """Return the gossip message in `packed`, or raise `InvalidFrameError`."""
    try:
        message: GossipMessage = _decode(packed)
    except msgspec.DecodeError, UnicodeDecodeError:
        raise InvalidFrameError("malformed") from None
    return message


def get_watermark(summary: VersionSummary) -> int:
    """Return the watermark in `summary`."""
    return summary if isinstance(summary, int) else summary[0]
