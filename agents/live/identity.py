"""Who a node is: its swarm, its quantity and the robots that it knows. They are stored in `swarm.json`."""

import secrets
from itertools import islice
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ...protocols.core.errors import Refusal
from .private_files import write_private_file

MAX_LABEL_LENGTH = 128
MAX_KNOWN_ROBOTS = 400  # more than a swarm's members, and few enough for one frame with the longest names
IDENTITY_FILE_NAME = "swarm.json"

type Label = Annotated[str, Meta(min_length=1, max_length=MAX_LABEL_LENGTH)]


class SwarmIdentity(Struct, frozen=True):
    """The swarm's name and the quantity that it maps. Each is None until set or adopted, then fixed."""

    swarm: Label | None = None
    quantity: Label | None = None

    def find_conflict(self, other: SwarmIdentity) -> tuple[str, str] | None:
        """Return descriptions of this identity and of `other` if they contradict each other, or else None."""
        if self.swarm and other.swarm and self.swarm != other.swarm:
            return f"is in the swarm {self.swarm!r}", f"is in the swarm {other.swarm!r}"
        # Column names are matched without regard to case, so quantities are too.
        if self.quantity and other.quantity and self.quantity.casefold() != other.quantity.casefold():
            return f"maps {self.quantity!r}", f"maps {other.quantity!r}"
        return None

    def complete_from(self, other: SwarmIdentity) -> SwarmIdentity:
        """Return this identity, with each unknown field taken from `other`."""
        return SwarmIdentity(self.swarm or other.swarm, self.quantity or other.quantity)


class _IdentityRecord(Struct, frozen=True):
    robot_id: Annotated[int, Meta(ge=0)]
    identity: SwarmIdentity
    known_robots: dict[int, Label]


class IdentityStore:
    """The identity of the node in a state directory. Each change is durable before it takes effect."""

    def __init__(self, directory: Path, name: str, configured: SwarmIdentity) -> None:
        """Load or create the identity of `name` in the locked `directory`, and merge `configured`.

        Raise `Refusal` if they conflict, since the stored readings would pass into another swarm.
        """
        self._path = path = directory / IDENTITY_FILE_NAME
        try:
            record = msgspec.json.decode(path.read_bytes(), type=_IdentityRecord)
        except FileNotFoundError:
            record = _IdentityRecord(secrets.randbits(53), SwarmIdentity(), {})
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Refusal(f"{path} is damaged: {error}. Delete it, and give --swarm and --peer.") from None
        if conflict := record.identity.find_conflict(configured):
            raise Refusal(
                f"{directory} is the state of a node that {conflict[0]}, but this one {conflict[1]}. "
                f"Use another state directory. If only the spelling has changed, correct it in {path}."
            )
        self.robot_id = record.robot_id
        """Random, so it distinguishes this robot from one of the same name in another swarm."""
        self.identity = record.identity
        self.known_robots = record.known_robots
        """The name of each robot that this one is known to share a swarm with, by ID."""
        self.merge_identity(configured, {self.robot_id: name})

    def merge_identity(self, identity: SwarmIdentity, robots: dict[int, str]) -> bool:
        """Adopt the unknown fields from `identity`, add `robots`, and return whether anything changed."""
        identity = self.identity.complete_from(identity)
        known_robots = dict(
            islice((self.known_robots | robots | self.known_robots).items(), MAX_KNOWN_ROBOTS)
        )
        if (identity, known_robots) == (self.identity, self.known_robots):
            return False
        content = msgspec.json.encode(_IdentityRecord(self.robot_id, identity, known_robots))
        write_private_file(self._path, msgspec.json.format(content) + b"\n", is_durable=True)
        self.identity, self.known_robots = identity, known_robots
        return True
