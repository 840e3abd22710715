"""The readings of a log that is still being written, like `tail -F`, with a bookmark to resume from."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet, finalize

import msgspec
import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from ...errors import BadInput
from ...files import FileWriteError, decode_text, write_atomic
from ..column_names import escape_control_characters
from ..options import TableOptions, TimeOptions
from ..projection import Projection
from ..row_report import ColumnRoles
from .logs.log_file import Cursor, LogFile, NumberedLine
from .logs.parser import LogParser, ParserSettings
from .logs.rotation import Bookmark, RotatingLog

_HEAD_LINE_COUNT = 2000  # the lines first searched for the header and a reading
_MAX_MESSAGE_COUNT = 1000  # that are remembered, so as not to repeat them
_MAX_WARNING_COUNT = 20  # the latest, for the status
_MAX_NAMED_LINE_COUNT = 20  # of the rejected lines in one batch


class ReadingBatch(NamedTuple):
    """The new readings of a log, and the bookmark to store with them."""

    points: NDArray[np.float64]
    values: NDArray[np.float64]
    bookmark: bytes
    times: NDArray[np.float64]
    """In seconds, or NaN where they are unknown."""


def read_quantity(
    file: Path, roles: ColumnRoles, projection: Projection, options: TableOptions, time_options: TimeOptions
) -> str | None:
    """Return the name of the quantity in `roles`, or else in the log `file` if that has a reading yet."""
    if roles.value:
        return _format_quantity(roles)
    with suppress(BadInput, OSError):  # `LogFollower` reports the cause
        if file.is_file():
            settings = ParserSettings(roles, projection, options, time_options)
            with closing(LogFile(file)) as log:
                parser = _build_parser(log, settings, [], lambda _: None)
            return _format_quantity(parser.roles) if parser and parser.header else None
    return None


def _format_quantity(roles: ColumnRoles) -> str:
    """Return the value columns' names. Several give a vector's length, so their order does not matter."""
    return escape_control_characters(",".join(sorted(map(str.strip, roles.value_columns), key=str.casefold)))


def _build_parser(
    log: LogFile, settings: ParserSettings, previous_header: list[bytes], warn: Callable[[str], None]
) -> LogParser | None:
    """Return a parser for `log`, or None if it has no reading yet."""
    line_count = _HEAD_LINE_COUNT
    while True:
        lines = [text for (_, text), _ in islice(log.iter_lines(Cursor()), line_count)]
        if lines and lines[0].count(0) * 3 > len(lines[0]):
            raise BadInput(f"{log.path}: a followed log must be UTF-8 or Windows-1252, but has NUL bytes.")
        parser = LogParser(log.path, settings)
        if parser.read_head(lines, previous_header):
            return parser
        if len(lines) < line_count:
            if parser.head_error and len(lines) > 1:
                warn(f"Waiting for a valid row. {parser.head_error}")
            return None
        line_count *= 8  # a GPS receiver can log many lines before its first fix


def _apply_earlier_headers(log: LogFile, parser: LogParser, line_number: int) -> None:
    """Give `parser` the last header of `log` above `line_number`."""
    for (_, text), _ in islice(log.iter_lines(Cursor()), line_number - 1):
        parser.update_header(text)


class LogFollower:
    """A reader of the readings appended to `file`, which resumes from `bookmark`.

    It keeps the log's header and the hashes of its lines in `state_directory`. A reading whose x, y or value
    exceeds `max_magnitudes` is rejected. Without a time column, a row's time is when it is read, unless the
    row was there before the reader had caught up with the log.
    """

    def __init__(
        self,
        file: Path,
        roles: ColumnRoles,
        projection: Projection,
        options: TableOptions,
        bookmark: bytes | None,
        state_directory: Path,
        log_message: Callable[[str], None],
        max_magnitudes: tuple[float, float, float] = (math.inf,) * 3,
        time_options: TimeOptions | None = None,
    ) -> None:
        self._settings = ParserSettings(roles, projection, options, time_options or TimeOptions())
        self._file, self._has_caught_up = file, False
        self._log_message, self._max_magnitudes = log_message, max_magnitudes
        self._logged_messages: dict[str, None] = {}
        self._header_file = state_directory / "log-header.txt"
        self._header = (
            self._header_file.read_bytes().splitlines(True) if bookmark and self._header_file.exists() else []
        )
        self._parsers: WeakKeyDictionary[LogFile, LogParser] = WeakKeyDictionary()
        self._resumed_logs = WeakSet[LogFile]()
        """The logs whose parsers have the header that applies at their cursors."""
        self._has_read_a_log = bool(bookmark)
        self.has_more = False
        """Whether the last call of `read_batch` found lines, so that more may be waiting."""
        self.rejected_rows = Counter[str]()
        """The number of rejected lines by reason, since this object was created."""
        self.warnings = deque[str](maxlen=_MAX_WARNING_COUNT)
        """The latest messages about missing, skipped or changed rows."""
        try:
            stored = msgspec.msgpack.decode(bookmark, type=Bookmark | dict[int, Cursor]) if bookmark else None
        except msgspec.DecodeError:
            raise BadInput(
                f"{state_directory} has the bookmark of another program, so it cannot follow a log."
            ) from None
        with self._convert_read_errors():
            self._log = RotatingLog(
                file,
                stored if isinstance(stored, Bookmark) else None,
                state_directory / "log-lines.bin",
                self._log_warning,
            )
            finalize(self, self._log.close)
            self._stored_cursors = stored.cursors if isinstance(stored, Bookmark) else []
            # State format 1 has a cursor per log, and no hashes by which to find rows in a changed one.
            if isinstance(stored, dict) and not any(map(self._log.adopt_cursor, reversed(stored.values()))):
                self._log_warning(
                    f"{file} does not continue where this state left off, so it is read as a new log. "
                    "Any later rows of the last log are missing."
                )

    @property
    def quantity(self) -> str | None:
        """The name of the value columns, once the log has a reading below a header."""
        roles = self._settings.roles
        return _format_quantity(roles) if self._header and roles.value else None

    def read_batch(self) -> ReadingBatch | None:
        """Return the readings in the next batch of new lines, or None if there are no new lines.

        A batch is empty if only a cursor was dropped. Its bookmark keeps a restart from warning again.
        """
        with self._convert_read_errors():
            new_lines = self._log.read_lines(self._prepare_parser)
            self.has_more = new_lines is not None
            if not new_lines:
                self._has_caught_up = True
                is_changed = self._log.get_bookmark().cursors != self._stored_cursors
                return self._build_batch([]) if is_changed else None
            log, lines = new_lines
            is_first_batch = log not in self._resumed_logs
            # A copy that only its lines identify has not been parsed yet.
            parser = self._parsers[log] if log in self._parsers or self._prepare_parser(log) else None
            rows = [line for line in lines if parser and not parser.is_header(line)]
            if parser and is_first_batch:
                _apply_earlier_headers(log, parser, lines[0][0])
        readings, rejections, default_time = [], [], time.time() if self._has_caught_up else math.nan
        if parser:
            for line, reading, reason, row_time in parser.parse_lines(rows):
                if reading is not None and (np.abs(reading) < self._max_magnitudes).all():
                    readings.append(np.append(reading, default_time if row_time is None else row_time))
                else:
                    rejections.append((line, str(reason) or "a number out of range"))
            self._resumed_logs.add(log)
            self._store_header(log, parser)
            for warning in parser.time_warnings.values():
                self._log_warning(f"{log.path.name}: {warning}")
        self._report_rejections(log, rejections)
        return self._build_batch(readings)

    def _build_batch(self, readings: list[NDArray[np.float64]]) -> ReadingBatch:
        table, bookmark = np.reshape(readings, (-1, 4)), self._log.get_bookmark()
        self._stored_cursors = bookmark.cursors
        return ReadingBatch(table[:, :2], table[:, 2], msgspec.msgpack.encode(bookmark), table[:, 3])

    def _prepare_parser(self, log: LogFile) -> bool:
        """Return whether `log` has a parser, after making one if its lines are about to be matched anew."""
        if log.cursor and log in self._parsers:
            return True
        self._parsers.pop(log, None)
        self._resumed_logs.discard(log)
        try:
            parser = _build_parser(log, self._settings, self._header, self._log_warning)
        except BadInput as error:
            if not self._has_read_a_log and log.path == self._file:
                raise
            self._log_warning(f"The rows of {log.path} are missing. {error}")
            return False
        if parser:
            roles, self._parsers[log], self._has_read_a_log = parser.roles, parser, True
            if log.cursor:
                _apply_earlier_headers(log, parser, log.cursor.line_number)
                self._resumed_logs.add(log)
            self._store_header(log, parser)
            if log.path == self._file:
                # A later log need not have the time column.
                self._settings = self._settings._replace(roles=structs.replace(roles, time=None))
                start = f" from line {log.cursor.line_number:,}" if log.cursor else ""
                self._log_message_once(
                    f"Following {self._file}{start}: x is {roles.x!r}, y is {roles.y!r}, "
                    f"and the value {roles.value!r}." + f" The time is {roles.time!r}." * bool(roles.time)
                )
            for note in parser.notes:
                self._log_message_once(note)
        return parser is not None

    def _store_header(self, log: LogFile, parser: LogParser) -> None:
        """Keep the header of the current `log`, for a successor that has none."""
        if log.path == self._file and parser.header != self._header:
            write_atomic(self._header_file, b"".join(parser.header))
            self._header = parser.header

    def _report_rejections(self, log: LogFile, rejections: list[tuple[NumberedLine, str]]) -> None:
        """Count `rejections` by reason, and log the number and the first 80 characters of the first lines."""
        self.rejected_rows.update(reason for _, reason in rejections)
        for (line_number, line), reason in rejections[:_MAX_NAMED_LINE_COUNT]:
            text = decode_text(line.strip())[:80]
            self._log_message(
                escape_control_characters(
                    f"{log.path.name}, line {line_number}: rejected, {reason}: {text!r}"
                )
            )
        if unnamed := rejections[_MAX_NAMED_LINE_COUNT:]:
            self._log_message(
                f"{log.path.name}: rejected {len(unnamed):,} more lines, "
                f"from {unnamed[0][0][0]:,} to {unnamed[-1][0][0]:,}."
            )

    @contextmanager
    def _convert_read_errors(self) -> Iterator[None]:
        try:
            yield
        except FileWriteError:
            raise
        except OSError as error:
            raise BadInput(f"{error.filename or self._file} cannot be read: {error.strerror}.") from None

    def _log_warning(self, message: str) -> None:
        if message not in self._logged_messages:
            self.warnings.append(message)
        self._log_message_once(message)

    def _log_message_once(self, message: str) -> None:
        """Log `message`, unless it is among the last `_MAX_MESSAGE_COUNT`."""
        if message not in self._logged_messages:
            self._logged_messages[message] = None
            self._log_message(message)
            if len(self._logged_messages) > _MAX_MESSAGE_COUNT:
                del self._logged_messages[next(iter(self._logged_messages))]
