"""Delivers each line of a log once, through renaming, copying, truncation, trimming and restarts.

A file that the logger has written is read from its cursor. Any other file, and one whose cursor no longer
fits, is compared with the lines that were read before. docs/following-logs.md lists the cases.
"""

import gzip
import os
import re
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from ....errors import BadInput
from .history import LineHistory, hash_lines
from .log_file import Cursor, LogFile, NumberedLine

BATCH_LINE_COUNT = 20_000
_IDLE_TIMEOUT_S = 600.0  # without a new line, after which a renamed log is closed: its logger has moved on
_MAX_OPEN_LOG_COUNT = 8
_ROTATION_SUFFIX = r"[-._]\d[-\d._T]*"  # such as .1, or -20270108


class Bookmark(Struct, array_like=True):
    """What must be stored with the readings, to resume after them."""

    cursors: list[tuple[int, Cursor]]
    """Each open log's inode and cursor, oldest first."""
    line_count: int
    min_mtime_ns: int
    """Rotated files that are older were read before, or predate the following."""


class Version(NamedTuple):
    """What changes when a file does."""

    mtime_ns: int
    size: int
    inode: int


class NewLines(NamedTuple):
    """Lines that were not delivered before, and the file that has them."""

    log: LogFile
    lines: list[NumberedLine]


class RotatingLog:
    """The log at `path`, with the files beside it into which it is rotated.

    `bookmark` is an earlier `get_bookmark()`, or None to start at the top of `path`.
    """

    def __init__(
        self, path: Path, bookmark: Bookmark | None, history_file: Path, warn: Callable[[str], None]
    ) -> None:
        self._path, self._warn = path, warn
        self._history = LineHistory(history_file, bookmark.line_count if bookmark else 0)
        stem, suffix = map(re.escape, (path.stem, path.suffix))
        self._rotated_name = re.compile(rf"{stem}{suffix}{_ROTATION_SUFFIX}(\.gz)?")
        self._logs: list[LogFile] = []
        self._copy: tuple[LogFile, int | None] | None = None
        """A file that no logger is known to write, and the offset up to which it is being read."""
        self._seen_versions: dict[int, Version] = {}
        """By inode: the version in which a file had nothing new."""
        self._rotation_templates: set[str] = set()
        self._min_mtime_ns = (
            bookmark.min_mtime_ns
            if bookmark
            else 1 + max((version.mtime_ns for version in self._list_siblings().values()), default=0)
        )
        if not self._history.is_complete:
            warn(f"{history_file} is incomplete, so rows may count twice if {path} is trimmed or copied.")
        lost_cursors = []
        for inode, cursor in bookmark.cursors if bookmark else ():
            if log := self._open_inode(inode):
                log.cursor = cursor
                self._logs.append(log)
            else:
                lost_cursors.append(cursor)
        for cursor in lost_cursors:
            if not self._resume_at(cursor):
                self._report_lost_cursor(cursor)

    def get_bookmark(self) -> Bookmark:
        """Return the state after all lines that `read_lines` has returned."""
        cursors = [(log.inode, log.cursor) for log in self._logs if log.cursor]
        return Bookmark(cursors, self._history.line_count, self._min_mtime_ns)

    def adopt_cursor(self, cursor: Cursor) -> bool:
        """Take the lines of the log before `cursor` as read, if it fits. Return whether it does."""
        if not self._resume_at(cursor):
            return False
        lines = takewhile(lambda item: item[1].offset <= cursor.offset, self._logs[-1].iter_lines(Cursor()))
        self._history.add_hashes(hash_lines(text for (_, text), _ in lines))
        return True

    def read_lines(self, is_ready: Callable[[LogFile], bool]) -> NewLines | None:
        """Return up to `BATCH_LINE_COUNT` new lines of one file for which `is_ready`, or None."""
        # A copy is read only as far as it reached before the logs were drained, so none of its lines can
        # come from a log later.
        siblings = self._list_siblings()
        return self._continue_copy() or self._read_logs(is_ready) or self._read_siblings(siblings, is_ready)

    def close(self) -> None:
        for log in [*self._logs, *(self._copy or ())[:1]]:
            log.close()

    def _read_logs(self, is_ready: Callable[[LogFile], bool]) -> NewLines | None:
        """Return the next lines of the open logs, oldest first."""
        self._open_current_log()
        for log, status in [(log, log.get_stat()) for log in self._logs]:
            if log.cursor and not log.is_intact(log.cursor):
                self._report_lost_cursor(log.cursor)
                log.cursor = None
            elif self._seen_versions.get(log.inode) == _get_version(status):
                continue
            if is_ready(log) and (lines := self._read_batch(log, status.st_size)):
                return NewLines(log, lines)
            self._seen_versions[log.inode] = _get_version(status)
        self._close_idle_logs()
        return None

    def _read_siblings(
        self, siblings: dict[Path, Version], is_ready: Callable[[LogFile], bool]
    ) -> NewLines | None:
        """Return the next lines of those `siblings` that were part of the log, by their names or lines."""
        open_inodes = {log.inode for log in self._logs}
        for path, version in siblings.items():
            is_seen = version.inode in open_inodes or self._seen_versions.get(version.inode) == version
            if is_seen or version.mtime_ns < self._min_mtime_ns:
                continue
            try:
                log = LogFile(path)
            except FileNotFoundError:
                return None
            except PermissionError:
                self._warn(f"{path} cannot be read, so any rows that only it has are missing.")
                continue
            if log.inode != version.inode:  # it was rotated again, and is listed under its new name next time
                log.close()
                return None
            self._seen_versions[version.inode] = version
            self._copy = log, None if path.suffix == ".gz" else version.size
            is_rotated = (
                self._rotated_name.fullmatch(path.name)
                or _get_name_template(path) in self._rotation_templates
            )
            if new_lines := self._continue_copy(not is_rotated, is_ready):
                return new_lines
        mtimes = [version.mtime_ns for version in siblings.values() if version.inode not in open_inodes]
        # A listing during a rotation may omit a file.
        if max(mtimes, default=0) > self._min_mtime_ns and siblings == self._list_siblings():
            self._min_mtime_ns = max(mtimes)
        return None

    def _resume_at(self, cursor: Cursor) -> bool:
        """Open the log at `cursor` if that fits, as after its disk was copied. Return whether it does."""
        if self._open_current_log() and (log := self._logs[-1]).cursor is None and log.is_intact(cursor):
            log.cursor = cursor
            return True
        return False

    def _open_inode(self, inode: int) -> LogFile | None:
        """Return the file of `inode`, if it is the log or lies beside it."""
        for path in [
            self._path,
            *(Path(entry) for entry in self._list_directory() if entry.inode() == inode),
        ]:
            with suppress(FileNotFoundError):
                if path.is_file():
                    if (log := LogFile(path)).inode == inode:
                        return log
                    log.close()
        return None

    def _open_current_log(self) -> bool:
        """Make the file at the log's path the last open log, and return whether there is one."""
        try:
            inode = self._path.stat().st_ino
            if not self._path.is_file() and self._path.exists():
                raise BadInput(f"--follow takes a file, which {self._path} is not.")
            log = next((log for log in self._logs if log.inode == inode), None) or LogFile(self._path)
        except FileNotFoundError:
            self._warn(f"Waiting for {self._path} to appear.")
            return False
        except PermissionError:
            if not self._logs:
                raise
            # logrotate creates the new file before it sets the owner and the mode.
            self._warn(f"Waiting for permission to read the new {self._path}.")
            return False
        self._logs = [*(other for other in self._logs if other is not log), log]
        return True

    def _close_idle_logs(self) -> None:
        """Close the former logs that have been idle for long, or are too many."""
        for log in self._logs[:-1]:
            if (
                len(self._logs) > _MAX_OPEN_LOG_COUNT
                or time.monotonic() > log.last_read_time + _IDLE_TIMEOUT_S
            ):
                self._logs.remove(log)
                log.close()

    def _read_batch(
        self, log: LogFile, end_offset: int | None, needs_known_lines: bool = False
    ) -> list[NumberedLine]:
        """Return the next lines of `log` up to `end_offset`, and record them as read.

        If `needs_known_lines`, a file that shares no row with the log gives none.
        """
        lines = (
            log.iter_lines(log.cursor, end_offset)
            if log.cursor
            else self._skip_known_lines(log, end_offset, needs_known_lines)
        )
        batch = list(islice(lines, BATCH_LINE_COUNT))
        if batch:
            log.cursor, log.last_read_time = batch[-1][1], time.monotonic()
            self._history.add_hashes(hash_lines(text for (_, text), _ in batch))
        return [line for line, _ in batch]

    def _skip_known_lines(
        self, log: LogFile, end_offset: int | None, needs_known_lines: bool
    ) -> Iterator[tuple[NumberedLine, Cursor]]:
        """Yield the lines of `log` after those that were read before, as `LogFile.iter_lines` does."""
        hashes = hash_lines(text for (_, text), _ in log.iter_lines(Cursor(), end_offset))
        is_known = self._history.find_known_prefix(hashes)
        has_known_rows = is_known.sum() > 1  # beside the header
        if needs_known_lines:
            if not has_known_rows:
                return
            self._rotation_templates.add(_get_name_template(log.path))
        if len(changed_numbers := 1 + np.flatnonzero(~is_known)):
            self._warn(
                f"{log.path} differs from what was read of it in {len(changed_numbers):,} line(s), from "
                f"line {changed_numbers[0]:,} to {changed_numbers[-1]:,}. They are not added."
            )
        if has_known_rows and log in self._logs:
            self._warn(f"{log.path} starts with lines that were read before. They are not added again.")
        lines = zip(log.iter_lines(Cursor(), end_offset), hashes, strict=False)
        for (line, cursor), expected_hash in islice(lines, len(is_known), None):
            if hash_lines([line[1]])[0] != expected_hash:  # the file was rewritten meanwhile
                return
            yield line, cursor

    def _continue_copy(
        self, needs_known_lines: bool = False, is_ready: Callable[[LogFile], bool] = bool
    ) -> NewLines | None:
        """Return the next new lines of the copy that is being read, or close it."""
        if not self._copy:
            return None
        log, end_offset = self._copy
        try:
            if (needs_known_lines or is_ready(log)) and (
                lines := self._read_batch(log, end_offset, needs_known_lines)
            ):
                return NewLines(log, lines)
        except EOFError, zlib.error, gzip.BadGzipFile:
            self._warn(f"{log.path} is incomplete or damaged. Its rows are missing until it can be read.")
        log.close()
        self._copy = None
        return None

    def _report_lost_cursor(self, cursor: Cursor) -> None:
        self._warn(
            f"{self._path} was truncated, rewritten or deleted after its line {cursor.line_number - 1:,} was "
            "read. Any later rows that are in neither it nor a copy beside it are missing."
        )

    def _list_directory(self) -> list[os.DirEntry[str]]:
        return list(os.scandir(self._path.parent)) if self._path.parent.is_dir() else []

    def _list_siblings(self) -> dict[Path, Version]:
        """Return the other files whose names start like the log's, oldest first."""
        siblings = []
        for entry in self._list_directory():
            if entry.name.startswith(self._path.stem) and entry.name != self._path.name and entry.is_file():
                with suppress(FileNotFoundError):
                    siblings.append((_get_version(entry.stat()), Path(entry)))
        return {path: version for version, path in sorted(siblings)}


def _get_version(status: os.stat_result) -> Version:
    return Version(status.st_mtime_ns, status.st_size, status.st_ino)


def _get_name_template(path: Path) -> str:
    """Return the name of `path` without its numbers, which all files of one rotation have in common."""
    return re.sub(r"\d+", "#", path.name).removesuffix(".gz")
