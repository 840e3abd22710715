"""The message types of a ROS bag: their validation, their numeric fields and their decoders."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from itertools import islice
from math import nan
from operator import attrgetter, itemgetter
from typing import Any

lazy from rosbags import typesys
lazy from rosbags.interfaces import MessageDefinitionFormat, Nodetype
lazy from rosbags.typesys.base import normalize_fieldname
lazy from rosbags.typesys.msg import normalize_msgtype

from .. import limits
from .log import ANY_INDEX

_NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_]*(/[A-Za-z][A-Za-z0-9_]*)*")
_IDL_HEADER_PATTERN = re.compile(r"^={80}\nIDL: .*\n", re.MULTILINE)


class MessageType:
    """The type of a bag's connection. The constructor raises if its definition is missing or invalid."""

    def __init__(self, name: str, definition: Any, is_ros1: bool) -> None:
        name = normalize_msgtype(name)
        self._name, self._is_ros1 = name, is_ros1
        self._parsed_types: dict[str, Any] = {}
        if definition.format == MessageDefinitionFormat.IDL:
            for text in filter(str.strip, _IDL_HEADER_PATTERN.split(definition.data)):
                self._parsed_types |= typesys.get_types_from_idl(text)
        elif definition.data:
            self._parsed_types = typesys.get_types_from_msg(definition.data, name)
        self._used_types: dict[str, Any] = {}
        leaves = list(islice(self._walk_type(name, ""), limits.MAX_COLUMN_COUNT + 1))
        if len(leaves) > limits.MAX_COLUMN_COUNT:
            raise ValueError(f"{name} has more than {limits.MAX_COLUMN_COUNT:,} fields")
        self.fields = list(dict.fromkeys(filter(None, leaves)))
        """The paths of the numeric fields, such as `pose.position.x` and `ranges[N]`."""

    def _walk_type(self, name: str, prefix: str) -> Iterator[str]:
        """Validate the type `name`, and yield the path of each numeric field after `prefix`, or else "".

        rosbags pastes the names and sizes of a definition into Python source, and executes it. So they must
        be identifiers and integers, and constants are dropped.
        """
        # Bags have embedded their definitions since the release after Humble.
        definition = self._parsed_types.get(name) or (
            typesys.get_typestore(typesys.Stores.ROS2_HUMBLE).fielddefs.get(name)
        )
        if not definition:
            raise ValueError(
                f"the bag has no definition of {name}. To embed it, `ros2 bag convert` the bag to MCAP"
            )
        self._used_types[_validate_name(name)] = ([], definition[1])
        yield ""
        for field_name, description in definition[1]:
            yield from self._walk_field(prefix + _validate_name(field_name), *description)

    def _walk_field(self, path: str, node_type: Any, detail: Any) -> Iterator[str]:
        """Yield as `_walk_type` does, for the field `path` of rosbags' `node_type` and `detail`."""
        if node_type == Nodetype.NAME:
            yield from self._walk_type(detail, f"{path}.")
            return
        element, size = detail
        if type(size) is not int:
            raise ValueError(f"the size of {path} is not an integer")
        if node_type == Nodetype.BASE:
            yield "" if _validate_name(element).endswith("string") else path
            return
        # rosbags generates code for each element of a fixed array, unless they are numbers.
        is_unrolled = node_type == Nodetype.ARRAY and (
            element[0] == Nodetype.NAME or "string" in element[1][0]
        )
        leaves = list(islice(self._walk_field(path + ANY_INDEX, *element), limits.MAX_COLUMN_COUNT + 1))
        for _ in range(max(size, 1) if is_unrolled else 1):
            yield from leaves

    @cached_property
    def _deserialize(self) -> Any:
        store = typesys.get_typestore(typesys.Stores.EMPTY)
        store.register(
            {name: entry for name, entry in self._used_types.items() if name not in store.fielddefs}
        )
        return store.deserialize_ros1 if self._is_ros1 else store.deserialize_cdr

    def build_decoder(self, paths: Sequence[str]) -> Callable[[bytes], Sequence[float]]:
        """Return a function from a serialized message to its fields `paths`, of which there are several."""
        deserialize, name = self._deserialize, self._name
        paths = [re.sub(r"\w+", lambda word: normalize_fieldname(word[0]), path) for path in paths]
        if not any("[" in path for path in paths):
            get_fields = attrgetter(*paths)
            return lambda data: get_fields(deserialize(data, name))
        getters = list(map(_build_element_getter, paths))

        def decode_message(data: bytes) -> list[float]:
            message = deserialize(data, name)
            return [get_field(message) for get_field in getters]

        return decode_message


def _validate_name(name: str) -> str:
    """Return `name`, or raise `ValueError` unless it consists of identifiers and slashes."""
    if not _NAME_PATTERN.fullmatch(name):
        raise ValueError(f"{name[:60]!r} is not a valid name")
    return name


def _build_element_getter(path: str) -> Callable[[Any], Any]:
    """Return a function from a message to its field `path`, which is NaN beyond the end of an array."""
    if "[" not in path:
        return attrgetter(path)
    steps: list[Callable[[Any], Any]] = [
        itemgetter(int(index)) if index else attrgetter(name)
        for index, name in re.findall(r"\[(\d+)\]|(\w+)", path)
    ]

    def get_element(message: Any) -> Any:
        try:
            return reduce(lambda item, step: step(item), steps, message)
        except IndexError:
            return nan

    return get_element
