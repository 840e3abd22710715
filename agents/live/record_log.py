"""An append-only file of checksummed records, which is rewritten atomically to reclaim space.

    marker (4 bytes) | payload length (8) | payload's CRC-32 (4) | CRC-32 of those 16 bytes (4) | payload

It uses a bare file descriptor, so a forked child has no buffer to flush and nothing to clean up.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from zlib import crc32

from .private_files import sync_directory

_MARKER = b"\xf5sbl"
_FIELDS = struct.Struct("<4sQI")
_HEADER_BYTES = _FIELDS.size + 4


def read_records(path: Path) -> Iterator[bytes | None]:
    """Yield the payloads in `path`, and None for each damaged part. An unfinished last record is ignored."""
    data, offset = path.read_bytes(), 0
    while 0 <= offset <= len(data) - _HEADER_BYTES:
        _, length, checksum = _FIELDS.unpack_from(data, offset)
        start = offset + _HEADER_BYTES
        if data[offset:start] != _pack_header(length, checksum):
            yield None
            offset = data.find(_MARKER, offset + 1)
        elif (offset := start + length) <= len(data):
            payload = data[start:offset]
            yield payload if crc32(payload) == checksum else None


class RecordLog:
    """Writes a new file beside `path`, which replaces `path` at `commit`. It is not thread-safe."""

    def __init__(self, path: Path) -> None:
        self._path, self._new_path = path, path.with_suffix(".new")
        self._new_path.unlink(missing_ok=True)
        self._descriptor = os.open(self._new_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._is_committed = False
        self.size_bytes = 0

    def append_records(self, payloads: Iterable[bytes]) -> None:
        """Append `payloads`. If that raises `OSError`, none of them stays in the file."""
        offset = self.size_bytes
        try:
            for payload in payloads:
                remaining = memoryview(_pack_header(len(payload), crc32(payload)) + payload)
                while remaining:
                    written_count = os.pwrite(self._descriptor, remaining, offset)
                    remaining, offset = remaining[written_count:], offset + written_count
        except BaseException:
            os.ftruncate(self._descriptor, self.size_bytes)
            raise
        self.size_bytes = offset

    def sync_to_disk(self) -> None:
        """Make the appended records survive a power cut. It may run while another thread appends."""
        os.fsync(self._descriptor)

    def commit(self) -> None:
        """Durably replace the file at `path` by this one."""
        self.sync_to_disk()
        self._new_path.replace(self._path)
        self._is_committed = True
        sync_directory(self._path.parent)

    def close(self) -> None:
        """Close the file, and delete it unless it was committed."""
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)
            if not self._is_committed:
                with suppress(OSError):
                    self._new_path.unlink()


def _pack_header(length: int, checksum: int) -> bytes:
    fields = _FIELDS.pack(_MARKER, length, checksum)
    return fields + crc32(fields).to_bytes(4, "little")
