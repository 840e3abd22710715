"""The reader of PX4's ULog files."""

import io
import mmap
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, redirect_stdout
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...extras import import_extra
from .. import limits
from ..time_numbers import is_unix_time
from .log import Log, Series, Topic

_FILE_HEADER_SIZE, _MESSAGE_HEADER_SIZE = 16, 3
_MAX_FIELD_COUNT = 2**16  # the size of a message is a 16-bit number


class Px4Log(Log):
    """A ULog file. A topic's further instances are named as by `ulog2csv`, such as `sensor_baro_1`."""

    clock_names = ("timestamp_sample", "timestamp")

    def _read_topics(self, exit_stack: ExitStack) -> dict[str, Topic]:
        ulog_type = import_extra("pyulog", f"{self.file}: a PX4 log").ULog
        limits.enforce_limit(self.file, self.file.stat().st_size, limits.MAX_FILE_BYTES, "bytes")
        # pyulog prints its warnings, which `_report_losses` replaces.
        with redirect_stdout(io.StringIO()), self.file.open("rb") as stream:
            # pyulog may stop early without an error. A stream that it cannot close shows where.
            proxy = SimpleNamespace(read=stream.read, seek=stream.seek, tell=stream.tell, close=lambda: None)
            self._validate_formats(ulog_type(proxy, parse_header_only=True).message_formats)
            stream.seek(0)
            ulog = ulog_type(proxy)
            self._report_losses(ulog, stream.tell())
        self._data_by_topic, topics = {}, {}
        for dataset in ulog.data_list:
            alias = f"{dataset.name}_{dataset.multi_id}"
            name = alias if dataset.multi_id else dataset.name
            if "timestamp" in dataset.data:
                self._data_by_topic[name] = dataset.data
                topics[name] = Topic(len(dataset.data["timestamp"]), list(dataset.data), alias)
        return dict(sorted(topics.items()))

    def _validate_formats(self, formats: Mapping[str, Any]) -> None:
        """Raise `BadInput` if one of `formats` nests more fields than a message can hold."""

        @cache
        def count_fields(name: str) -> int:
            if name not in formats:
                return 1
            return sum(count_fields(type_name) * max(size, 1) for type_name, size, _ in formats[name].fields)

        field_count = max(map(count_fields, formats), default=0)
        limits.enforce_limit(self.file, field_count, _MAX_FIELD_COUNT, "fields in one message")

    def _report_losses(self, ulog: Any, final_offset: int) -> None:
        """Add a note for each kind of data that `ulog`, which was read up to `final_offset`, has lost."""
        if ulog.dropouts:
            duration_s = sum(dropout.duration for dropout in ulog.dropouts) / 1e3
            self.row_report.add_note(
                f"the logger dropped messages {len(ulog.dropouts):,} time(s), for {duration_s:g} s in all."
            )
        if (unread_size := self.file.stat().st_size - final_offset) > 0:
            self.row_report.add_note(f"the log is corrupt: its last {unread_size:,} bytes could not be read.")
        elif ulog.file_corruption:
            self.row_report.add_note("the log is corrupt in parts, whose messages are lost.")
        elif not ulog.has_data_appended and self._is_truncated(ulog.SYNC_BYTES):
            self.row_report.add_note("the log is truncated within a message. All before it were read.")

    def _is_truncated(self, sync_bytes: bytes) -> bool:
        """Return whether the file ends within a message, counting from the last `sync_bytes`."""
        with self.file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            sync_offset, size = data.rfind(sync_bytes), len(data)
            offset = _FILE_HEADER_SIZE if sync_offset < 0 else sync_offset + len(sync_bytes)
            while offset + 1 < size:
                offset += _MESSAGE_HEADER_SIZE + data[offset] + 256 * data[offset + 1]
        return offset != size

    def _compute_boot_time(self) -> float:
        """Return the Unix time of timestamp 0 by the GPS, which all robots share, or 0 if it is unknown."""
        for data in self._data_by_topic.values():
            if "time_utc_usec" in data:
                utc_times = data["time_utc_usec"] / 1e6
                offsets = utc_times - data["timestamp"] / 1e6 - data.get("timestamp_time_relative", 0) / 1e6
                if (valid_mask := is_unix_time(utc_times) & (data.get("fix_type", 2) >= 2)).any():
                    return float(np.median(offsets[valid_mask]))
        return 0.0

    def read_series(self, fields_by_topic: Mapping[str, Sequence[str]]) -> dict[str, Series]:
        boot_time_s, series_by_topic = self._compute_boot_time(), {}
        for topic, names in fields_by_topic.items():
            data = self._data_by_topic[topic]
            stamps = data.get("timestamp_sample")
            with np.errstate(invalid="ignore"):  # a signalling NaN
                fields = {name: data[name].astype(np.float64) for name in names}
            series_by_topic[topic] = Series(
                fields,
                data["timestamp"] / 1e6 + boot_time_s,
                None if stamps is None else np.where(stamps > 0, stamps / 1e6 + boot_time_s, 0),
            )
        return series_by_topic
