"""The interface of all log formats: topics, each a time series of named numeric fields."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import BadInput
from ..column_names import escape_control_characters
from ..row_report import RowReport

type Vector = NDArray[np.float64]

ANY_INDEX = "[N]"  # in a field's name, stands for every index of an array


class Field(NamedTuple):
    """A numeric field of a topic's messages."""

    topic: str  # "" in a format without topics
    name: str

    def __str__(self) -> str:
        return f"{self.topic}.{self.name}" if self.topic else self.name


class Topic(NamedTuple):
    """The messages of one name."""

    message_count: int
    fields: Sequence[str]
    alias: str = ""
    type_name: str = ""
    error: str = ""  # why the messages cannot be decoded

    def has_field(self, name: str) -> bool:
        """Return whether the messages have the field `name`."""
        pattern = re.sub(r"\[[0-9]{1,9}\]", ANY_INDEX, name)
        return ANY_INDEX not in name and (name in self.fields or pattern in self.fields)


class PositionSource(NamedTuple):
    """The fields of `topic` that give a position, with x to the east and y to the north."""

    topic: str
    fields: tuple[str, str]
    column_names: tuple[str, str]
    is_geographic: bool


@dataclass
class Series:
    """The requested fields of one topic, with one element per message. NaN is a missing value."""

    fields: dict[str, Vector]
    times: Vector | None  # when each message was logged, in seconds
    stamps: Vector | None = None  # when it was measured, in seconds of its sensor's clock
    corrupt_mask: NDArray[np.bool_] | None = None  # the messages that could not be decoded
    row_numbers: NDArray[np.int64] | None = None  # by default they count from 1
    robots: NDArray[np.intp] | None = None  # each message's robot, as an index into `robot_labels`
    robot_labels: Sequence[str] = ()
    units: dict[str, str] = field(default_factory=dict)
    time_unit: str = "s"  # "" if the file does not say, and `times` are its own numbers
    are_dates: bool = False  # whether `times` count from 1970, however small they are


_DEGREES, _PLANE = ("longitude", "latitude"), ("x", "y")
_POSE_PREFIXES = ("pose.pose.position.", "pose.position.", "position.")
# The fields x and y, their column names, and a further field that the topic must have. A message type is
# recognized by its fields, so custom types and PX4's messages in a bag need no entries of their own.
_POSITION_SIGNATURES = [
    *((f"{prefix}longitude", f"{prefix}latitude", _DEGREES, None) for prefix in ("", *_POSE_PREFIXES)),
    ("longitude_deg", "latitude_deg", _DEGREES, None),
    ("lon", "lat", _DEGREES, None),
    *(
        (f"{prefix}x", f"{prefix}y", _PLANE, None)
        for prefix in (*_POSE_PREFIXES, "point.", "transform.translation.")
    ),
    ("x", "y", _PLANE, "theta"),
    # PX4's local frame is north, east, down.
    ("y", "x", ("east", "north"), "xy_valid"),
    ("y", "x", ("east", "north"), "local_frame"),
    ("position[1]", "position[0]", ("east", "north"), "pose_frame"),
]


class Log(ABC):
    """An open log. Its losses and ambiguities go to `row_report`, and `exit_stack` closes its files."""

    row_label = "message"
    repair_hint = ""
    has_fix_status = True
    """Whether positions are messages of a receiver or an estimator, which may report that it has no fix."""
    has_robots = False
    """Whether the format itself can say which robot each reading is from."""
    needs_times = True
    """False under `--time none`, when only a log with several topics reads its times."""
    clock_names: tuple[str, str] | None = None
    """The names by which `--time` selects `Series.stamps` or `Series.times`."""
    topics: dict[str, Topic]
    """The topics that have messages."""

    def __init__(self, file: Path, exit_stack: ExitStack) -> None:
        self.file, self.row_report = file, RowReport(file, self.row_label)
        self.topics = self._read_topics(exit_stack)

    @abstractmethod
    def _read_topics(self, exit_stack: ExitStack) -> dict[str, Topic]:
        """Open the log in `exit_stack`, and return its topics that have messages."""

    @abstractmethod
    def read_series(self, fields_by_topic: Mapping[str, Sequence[str]]) -> dict[str, Series]:
        """Return the series of each topic in `fields_by_topic`. The very first field is the one to map.

        If there are several topics, each series has times.
        """

    def list_position_sources(self, value: Field) -> list[PositionSource]:
        """Return the position fields of each topic that could locate the readings of `value`."""
        sources: dict[str, PositionSource] = {}
        for name, topic in self.topics.items():
            for x, y, column_names, marker in _POSITION_SIGNATURES:
                if all(map(topic.has_field, (x, y, marker or x))):
                    sources.setdefault(
                        name, PositionSource(name, (x, y), column_names, column_names == _DEGREES)
                    )
        return list(sources.values())

    def list_value_fields(self) -> list[Field]:
        """Return the fields that could be readings: all but times, counters, covariances and positions."""
        positions = {
            Field(source.topic, name)
            for source in self.list_position_sources(Field("", ""))
            for name in source.fields
        }
        return [
            Field(topic_name, name)
            for topic_name, topic in self.topics.items()
            for name in topic.fields
            if Field(topic_name, name) not in positions
            and not re.search(r"^(header|layout)\.|^timestamp|covariance|_padding", name)
        ]

    def assign_topic(self, field: Field, value: Field) -> Field:
        """Return `field` in the topic from which it is read, when `value` is mapped."""
        return field

    def select_time_field(self, name: str) -> bool:
        """Read times from the clock `name`. Return False if there is none of that name."""
        return name in (self.clock_names or ())

    def create_error(self, cause: str) -> BadInput:
        """Return the error `cause` about this log. It may quote names from the file."""
        return BadInput(f"{self.file}: {escape_control_characters(cause)}")
