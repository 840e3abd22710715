"""The reader of ROS 1 and ROS 2 bags."""

from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from math import nan
from pathlib import Path
from typing import Any
lazy from compression import zstd

import numpy as np

from ...extras import import_extra
from .. import limits
from ..log_formats import list_bag_files
from .log import Log, Series, Topic
from .ros_types import MessageType

_METADATA_NAME = "metadata.yaml"
# The fields of a message's own time, each with its length in seconds, after the prefix of the types that have
# them. PX4's messages have no header. In any other type, the unit of a `timestamp` is unknown.
_STAMP_SCALES = (
    ("", {"header.stamp.sec": 1.0, "header.stamp.nanosec": 1e-9}),
    ("", {"stamp.sec": 1.0, "stamp.nanosec": 1e-9}),
    ("px4_msgs/", {"timestamp": 1e-6}),
)


def _find_stamp_scales(topic: Topic) -> dict[str, float]:
    """Return the first entry of `_STAMP_SCALES` that applies to `topic`, or {} if it has no stamps."""
    for type_prefix, scales in _STAMP_SCALES:
        if topic.type_name.startswith(type_prefix) and all(map(topic.has_field, scales)):
            return scales
    return {}


class RosLog(Log):
    """A bag, which is streamed: only the messages of the requested topics are decoded."""

    clock_names = ("header.stamp", "receive_time")
    repair_hint = (
        "If its recording was interrupted, repair it with `mcap recover`, `ros2 bag reindex` or "
        "`rosbag reindex`."
    )

    def _read_topics(self, exit_stack: ExitStack) -> dict[str, Topic]:
        is_ros1 = self.file.suffix.lower() == ".bag" and not self.file.is_dir()
        module = import_extra(f"rosbags.rosbag{1 if is_ros1 else 2}", f"{self.file}: a ROS bag")
        self._parse_type = cache(lambda name, definition: MessageType(name, definition, is_ros1))
        try:
            readers = [exit_stack.enter_context(module.Reader(path)) for path in self._list_reader_paths()]
        except KeyError as error:
            raise self.create_error(
                f"a message definition has the encoding {error}, which rosbags cannot open. "
                "Remove its topic with `ros2 bag convert` or `mcap filter`."
            ) from None
        self._indexed_counts = Counter[str]()
        for connection in (connection for reader in readers for connection in reader.connections):
            self._indexed_counts[connection.topic] += connection.msgcount
        self._is_compressed = False
        if (self.file / _METADATA_NAME).is_file():
            # The directory's own reader omits a topic whose QoS profile the metadata spells differently.
            self._is_compressed = readers[0].compression_mode == "message"
            readers = readers[0].storage.storages
        self._readers = readers
        topics: dict[str, Topic] = {}
        for connection in (entry for reader in readers for entry in reader.connections if entry.msgcount):
            topic = topics.get(connection.topic) or self._describe_topic(connection)
            topics[connection.topic] = topic._replace(message_count=topic.message_count + connection.msgcount)
        return dict(sorted(topics.items()))

    def _list_reader_paths(self) -> list[Path]:
        """Return the bag itself, or its storage files if it lacks metadata, and report what is not read."""
        files = list_bag_files(self.file)
        for file in files or [self.file]:
            if file.suffix == ".db3":
                # SQLite reads zeros for the rest of a partial page. Its header has the page size at byte 16.
                with file.open("rb") as stream:
                    page_size = int.from_bytes(stream.read(18)[16:])
                if page_size.bit_count() == 1 and file.stat().st_size % page_size:
                    raise self.create_error(
                        f"the database is truncated. To recover it, run `sqlite3 {file.name} .recover`."
                    )
            journal = file.with_name(f"{file.name}-wal")
            if journal.exists() and journal.stat().st_size:
                self.row_report.add_note(
                    f"the messages in {journal.name} were not read. To merge them, run "
                    f"`sqlite3 {file.name} 'PRAGMA wal_checkpoint'`."
                )
        if not files or self.file / _METADATA_NAME in files:
            return [self.file]
        self.row_report.add_note(f"the bag has no {_METADATA_NAME}, so its recording may be incomplete.")
        return files

    def _describe_topic(self, connection: Any) -> Topic:
        """Return the topic of `connection` without messages. An invalid type matters only if it is used."""
        try:
            fields = self._parse_type(connection.msgtype, connection.msgdef).fields
            return Topic(0, fields, type_name=connection.msgtype)
        except Exception as error:
            return Topic(0, [], error=f"{str(error).partition(':\n')[0][:200]}.")

    def read_series(self, fields_by_topic: Mapping[str, Sequence[str]]) -> dict[str, Series]:
        for topic in fields_by_topic:
            self._validate_message_count(self.topics[topic].message_count)
        stamp_scales = {topic: _find_stamp_scales(self.topics[topic]) for topic in fields_by_topic}
        # A decoder takes at least two paths.
        paths = {
            topic: [*names, *(stamp_scales[topic] or names[:1])] for topic, names in fields_by_topic.items()
        }
        buffers = {topic: (array("d"), array("d"), array("q")) for topic in paths}
        for reader in self._readers:
            self._decode_messages(reader, paths, buffers)
        series_by_topic = {}
        for topic, (cells, receive_times, corrupt_indices) in buffers.items():
            columns = dict(zip(paths[topic], np.reshape(cells, (-1, len(paths[topic]))).T, strict=True))
            corrupt_mask = np.zeros(len(receive_times), bool)
            corrupt_mask[corrupt_indices] = True
            if (lost_count := self._indexed_counts[topic] - len(receive_times)) > 0:
                self.row_report.add_note(
                    f"{lost_count:,} of the {self._indexed_counts[topic]:,} messages that the bag's index "
                    f"lists for {topic} are missing."
                )
            stamps = [scale * columns[name] for name, scale in stamp_scales[topic].items()]
            series_by_topic[topic] = Series(
                {name: columns[name] for name in fields_by_topic[topic]},
                np.asarray(receive_times) / 1e9,
                np.sum(stamps, axis=0) if stamps else None,
                corrupt_mask,
            )
        return series_by_topic

    def _decode_messages(
        self,
        reader: Any,
        paths_by_topic: Mapping[str, Sequence[str]],
        buffers: Mapping[str, tuple[array[float], array[float], array[int]]],
    ) -> None:
        """Append the fields `paths_by_topic` of each message in `reader` to its topic's `buffers`.

        These are the fields, the receive times in nanoseconds, and the indices of the corrupt messages.
        """
        connections = [entry for entry in reader.connections if entry.topic in buffers and entry.msgcount]
        handlers = {
            entry.id: (
                self._parse_type(entry.msgtype, entry.msgdef).build_decoder(paths_by_topic[entry.topic]),
                *buffers[entry.topic],
            )
            for entry in connections
        }
        # An empty list would select all connections.
        for connection, receive_time, data in reader.messages(connections) if connections else ():
            decode_message, cells, receive_times, corrupt_indices = handlers[connection.id]
            try:
                values = decode_message(zstd.decompress(data) if self._is_compressed else data)
            except Exception:  # the generated decoders raise errors of many types
                values = [nan] * len(paths_by_topic[connection.topic])
                corrupt_indices.append(len(receive_times))
            cells.fromlist([*values])  # faster than `extend`, which grows the array by one number at a time
            receive_times.append(receive_time)
            if len(receive_times) > limits.MAX_ROW_COUNT:  # the index may understate the count
                self._validate_message_count(len(receive_times))

    def _validate_message_count(self, message_count: int) -> None:
        limits.enforce_limit(self.file, message_count, limits.MAX_ROW_COUNT, "messages in one topic")
