"""The greetings that open each link between nodes, and the rule for whether the two may exchange."""

from msgspec import Struct

from .identity import Label, SwarmIdentity


class Greeting(Struct, frozen=True, array_like=True):
    """What a node states about itself on a link, before any gossip frame."""

    name: Label
    robot_id: int
    start_id: int
    """Random, and different for each start of a node."""
    address: Label
    compatibility_key: Label
    identity: SwarmIdentity

    def explain_mismatch(self, peer: Greeting) -> str:
        """Return why this node cannot exchange with `peer`, or "" if it can."""
        if not (conflict := self.identity.find_conflict(peer.identity)):
            if self.compatibility_key == peer.compatibility_key:
                return ""
            conflict = f"has {self.compatibility_key!r}", f"has {peer.compatibility_key!r}"
        return (
            f"Node {peer.name!r} {conflict[1]}, but this one {conflict[0]}. "
            "They exchange nothing until both have the same."
        )


class LinkRequest(Struct, frozen=True, array_like=True):
    """A subscriber's greeting, which is sent as its subscription."""

    socket_id: int
    """Identifies the subscriber socket, across its reconnections and changes of `greeting`."""
    greeting: Greeting
    expected_robot_ids: tuple[int, ...] | None
    """The robots that were known at the dialled address, or None if the user gave it and any will do."""

    def expects_robot(self, robot_id: int) -> bool:
        """Return whether the subscriber meant to call the robot `robot_id`."""
        return self.expected_robot_ids is None or robot_id in self.expected_robot_ids


class LinkReply(Struct, frozen=True, array_like=True):
    """A publisher's greeting. It precedes the frames, so a robot's ID is known before its address is."""

    greeting: Greeting
    known_robots: dict[int, Label]
    """Empty unless the subscriber is admitted."""
