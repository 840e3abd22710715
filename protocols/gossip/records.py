"""The replicated records: members, their sessions, and the cells of each session.

A session is one run of a node in which it added readings. It has a random ID, and is the only writer of its
cells. So a restored backup or a second robot with the same name writes other cells than the original does,
and nothing has to be decided between them.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import astuple, replace

from ..encoding.varints import VarintReader, encode_varints, to_signed, to_unsigned
from ..link.wire import InvalidFrameError

MAX_MEMBERS = 250
MAX_SESSIONS = 30_000  # of all members; their list must fit in one message
MAX_CELL_COORDINATE = 6 * 2**27  # from the origin, so that a basis's two coordinates fit in one integer
MAX_VERSION = 2**62
MAX_BODY_BYTES = 2**11
INDEX_LENGTH = 2
"""The number of integers in a cell's index. This package gives them no meaning."""

type NonNegativeInt = Annotated[int, Meta(ge=0, le=MAX_VERSION)]
type NodeName = Annotated[str, Meta(min_length=1, max_length=64)]
type ShortText = Annotated[str, Meta(max_length=128)]
type CellIndex = tuple[int, ...]
type SessionVersions = tuple[tuple[NonNegativeInt, NonNegativeInt], ...]
"""Pairs of a session's ID and a version."""


class Cell(NamedTuple):
    """One version of a session's readings at `cell_index`. Of two at one index, the greater tuple is kept."""

    version: int
    """The position of the cell's latest reading among those of its session, from 1."""
    cell_index: CellIndex
    reading_count: int
    body: bytes


class Replay(NamedTuple):
    """States that some sessions of a member hold all readings of others. Of two, the greater is kept."""

    end_offset: NonNegativeInt
    """Of the last replayed reading, in the stream."""
    reading_count: NonNegativeInt
    replayed_versions: SessionVersions
    covering_versions: SessionVersions


class Session(Struct, frozen=True, array_like=True, omit_defaults=True):
    """One run of a node in which it added readings."""

    id: NonNegativeInt
    reading_offset: NonNegativeInt = 0
    """The number of readings under the node's name that preceded the session, as far as the node knew."""
    seal: tuple[NonNegativeInt, NonNegativeInt] | None = None
    """The session's final version and checksum. Digests omit a replica that has both."""
    stream_start: tuple[NonNegativeInt, Annotated[bytes, Meta(max_length=8)]] | None = None
    """The count and checksum of its directory's earlier readings, if they come from a log that another
    directory could read again. Each of its bodies then ends with such a checksum."""
    is_migrated: bool = False
    """Whether it stands for a state directory of format 1. Each of its bodies then holds a block of cells."""
    is_prefix: bool = False
    """Whether it is a copy of another session's first readings, from a backup."""
    replay: Replay | None = None


class MemberRecord(Struct, frozen=True, array_like=True, omit_defaults=True):
    """A member's name, sessions and latest address."""

    name: NodeName
    sessions: Annotated[tuple[Session, ...], Meta(max_length=MAX_SESSIONS)] = ()
    address_version: NonNegativeInt = 0
    address: ShortText = ""


def merge_records(left: MemberRecord, right: MemberRecord) -> MemberRecord:
    """Return the union of two records of one member. It is commutative, associative and idempotent."""
    sessions: dict[int, Session] = {}
    for session in (*left.sessions, *right.sessions):
        other = sessions.get(session.id, session)
        sessions[session.id] = session if session == other else _merge_sessions(session, other)
    return replace(
        max(left, right, key=lambda record: (record.address_version, record.address)),
        sessions=tuple(session for _, session in sorted(sessions.items())),
    )


def _merge_sessions(left: Session, right: Session) -> Session:
    """Return the session whose every field is the greater of those that `left` and `right` have set."""
    pairs = zip(astuple(left), astuple(right), strict=True)
    fields: list[Any] = [max((item for item in pair if item is not None), default=None) for pair in pairs]
    return Session(*fields)


def pack_cells(cells: Iterable[Cell], base_version: int = 0) -> bytes:
    """Return `cells`, which are ordered by version from `base_version` on, as LEB128 integers and bodies.

        body length, 2 flags | [version delta] | [reading count] | zigzag deltas of the index | body

    A flag is clear, and its field omitted, if the field is 1. A new cell on a track then adds three bytes.
    """
    packed, previous_version, previous_index = bytearray(), base_version, (0,) * INDEX_LENGTH
    for version, cell_index, reading_count, body in cells:
        fields = version - previous_version, reading_count
        deltas = (current - previous for current, previous in zip(cell_index, previous_index, strict=True))
        head = len(body) << 2 | (fields[0] != 1) << 1 | (fields[1] != 1)
        packed += encode_varints(
            [head, *(field for field in fields if field != 1), *map(to_unsigned, deltas)]
        )
        packed += body
        previous_version, previous_index = version, cell_index
    return bytes(packed)


def unpack_cells(packed: bytes, base_version: int = 0) -> Iterator[Cell]:
    """Invert `pack_cells`. Raise `InvalidFrameError` if `packed` is malformed."""
    reader, version = VarintReader(packed), base_version
    cell_index: CellIndex = (0,) * INDEX_LENGTH
    while reader.remaining_bytes:
        head = reader.read_integer()
        version += reader.read_integer() if head & 2 else 1
        reading_count = reader.read_integer() if head & 1 else 1
        cell_index = tuple([previous + to_signed(reader.read_integer()) for previous in cell_index])
        body = reader.read_bytes(head >> 2)
        if not (
            len(body) <= MAX_BODY_BYTES
            and 0 < reading_count <= version <= MAX_VERSION
            and max(map(abs, cell_index)) <= MAX_CELL_COORDINATE
        ):
            raise InvalidFrameError("malformed")
        yield Cell(version, cell_index, reading_count, body)
