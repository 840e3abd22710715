"""One open log file, read in complete lines from a cursor."""

import gzip
import io
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ... import limits

type NumberedLine = tuple[int, bytes]

_CHUNK_BYTES = 2 * limits.MAX_LINE_LENGTH
_PRECEDING_BYTE_COUNT = 64


class Cursor(NamedTuple):
    """The position in a log at which reading resumes."""

    offset: int = 0
    line_number: int = 1
    preceding_bytes: bytes = b""
    """The bytes just before `offset`, which detect a rewritten file."""


class LogFile:
    """A log that stays open when it is renamed or deleted. A name that ends in `.gz` is decompressed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stream: io.BufferedIOBase | io.FileIO = (
            gzip.GzipFile(path) if path.suffix == ".gz" else io.FileIO(path)
        )
        self.inode = self.get_stat().st_ino
        self.cursor: Cursor | None = None
        """None until the file has shown a line that was not read before."""
        self.last_read_time = time.monotonic()

    def get_stat(self) -> os.stat_result:
        """Return the status of the open file, whatever its name is now."""
        return os.fstat(self._stream.fileno())

    def is_intact(self, cursor: Cursor) -> bool:
        """Return whether the bytes before `cursor` are unchanged."""
        length = len(cursor.preceding_bytes)
        return self._read_bytes(cursor.offset - length, length) == cursor.preceding_bytes

    def iter_lines(
        self, cursor: Cursor, end_offset: int | None = None
    ) -> Iterator[tuple[NumberedLine, Cursor]]:
        """Yield each complete line from `cursor` to `end_offset`, with the cursor after it.

        It stops where the file no longer continues what was read. Leading NULs, which a logger leaves after
        its file is truncated, are dropped, and a line over the limit is cut to it.
        """
        offset, line_number, preceding_bytes = cursor
        start = b""  # of a line that began in an earlier chunk
        if not offset and isinstance(self._stream, io.FileIO):
            with suppress(OSError):  # there is no data
                offset = os.lseek(self._stream.fileno(), 0, os.SEEK_DATA)
        while True:
            size = _CHUNK_BYTES if end_offset is None else min(_CHUNK_BYTES, end_offset - offset)
            # One read, so that a truncation cannot come between the check and the data.
            chunk = self._read_bytes(offset - len(preceding_bytes), len(preceding_bytes) + max(size, 0))
            # A final CR may be half of a line break.
            parts = chunk[len(preceding_bytes) :].removesuffix(b"\r").splitlines(keepends=True)
            if not parts or not chunk.startswith(preceding_bytes):
                return
            for part in parts:
                offset += len(part)
                preceding_bytes = (preceding_bytes + part[-_PRECEDING_BYTE_COUNT:])[-_PRECEDING_BYTE_COUNT:]
                start = (start + part).lstrip(b"\0")[: limits.MAX_LINE_LENGTH]
                if part.endswith((b"\n", b"\r")):
                    yield (line_number, start), Cursor(offset, line_number + 1, preceding_bytes)
                    start, line_number = b"", line_number + 1

    def close(self) -> None:
        self._stream.close()

    def _read_bytes(self, offset: int, size: int) -> bytes:
        self._stream.seek(offset)
        return self._stream.read(size) or b""
