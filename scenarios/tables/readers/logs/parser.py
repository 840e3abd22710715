"""Parses a log's lines into readings, a batch at a time.

The survey reader validates a row against the surrounding rows, so each batch is parsed after the log's header
and a sample of its valid rows.
"""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from ....errors import BadInput
from ....files import decode_text
from ... import limits
from ...formats.cells import is_numeric_column
from ...formats.table import Table, parse_text_table
from ...inference.roles import find_time_columns
from ...options import TableOptions, TimeOptions
from ...projection import Projection
from ...row_report import ColumnRoles, RejectionReason, RowReport
from ..survey import NoReadingsError, Survey, build_survey
from .headers import find_second_header, iter_sections, split_names
from .log_file import NumberedLine
from .row_times import read_row_times

_CONTEXT_ROW_COUNT = 200  # the latest valid rows; enough to distinguish a sentinel from a reading
_EXTREME_ROW_COUNT = 8  # of all valid rows on each side, so that a value is judged against the whole range
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1f]")  # replaced, so that it spoils only its own cell


class ParserSettings(NamedTuple):
    """The requested columns and options of a log."""

    roles: ColumnRoles
    projection: Projection
    options: TableOptions
    time_options: TimeOptions


class ParsedLine(NamedTuple):
    """A line with its reading, or with the reason why it has none."""

    line: NumberedLine
    reading: NDArray[np.float64] | None
    """x, y and the value."""
    reason: str = ""
    time: float | None = None
    """In seconds. It is NaN if it cannot be read, and None if the log has no time column."""


class LogParser:
    """Parses the lines of one file, once `read_head` has found its header and a first reading."""

    def __init__(self, file: Path, settings: ParserSettings) -> None:
        self._file = file
        self.roles, self._projection, self._options, self._time_options = settings
        self.time_warnings: dict[str, str] = {}
        """The first of each kind, by its first word."""
        self.header: list[bytes] = []
        """The lines above the data."""
        self.notes: list[str] = []
        self.head_error: BadInput | None = None
        """Why `read_head` found no reading, if invalid rows may be the cause."""
        self._context_lines: deque[tuple[float, bytes]] = deque(maxlen=_CONTEXT_ROW_COUNT)
        self._extreme_lines: list[tuple[float, bytes]] = []
        self._has_value_columns = True

    def read_head(self, lines: list[bytes], previous_header: list[bytes]) -> bool:
        """Take the header and the columns from a file's first `lines`. Return whether they have a reading.

        A file without a header of its own, as truncation leaves it, continues `previous_header`. Raise
        `BadInput` only if well-formed rows cannot be read with the options.
        """
        first_lines = lines[: find_second_header(lines, previous_header)]
        header = previous_header if previous_header and not self._has_header(first_lines) else []
        try:
            if self._read_table_head(header, first_lines):
                return True
        except BadInput as error:
            self.head_error = error
        # Invalid rows can hide a table's structure, so each header is tried with only its well-formed rows.
        sections, errors = list(iter_sections(header + lines)), []
        for section in filter(lambda section: section.rows, sections):
            try:
                if self._read_table_head(self._pad_header(section.header), section.rows):
                    return True
            except BadInput as error:
                errors += [error] * section.is_last
        if errors and len(errors) == sum(section.is_last for section in sections if section.rows):
            raise errors[0]
        if self.head_error and not sections and self._has_numeric_column(lines):
            raise self.head_error
        return False

    def update_header(self, text: bytes) -> None:
        """Parse later rows by the line `text`, if it is a new header."""
        if self._is_new_header(text):
            self.header, self._extreme_lines, names = self._pad_header(text), [], split_names(text)
            self._context_lines.clear()
            self._has_value_columns = all(name.casefold() in names for name in self.roles.value_columns)

    def _is_new_header(self, text: bytes) -> bool:
        """Return whether `text` names the columns of x and y, and differs from `header`."""
        x, y = str(self.roles.x), str(self.roles.y)
        if not self.header or (x.isascii() and x.encode() not in text):
            return False
        names = split_names(text)
        return {x.casefold(), y.casefold()} <= set(names) and names not in map(split_names, self.header)

    def _pad_header(self, text: bytes) -> list[bytes]:
        """Return the lines of a header in which `text` has the line number `header_row` of the options."""
        return [b"\n"] * ((self._options.header_row or 1) - 1) + [text]

    def _read_table_head(self, header: list[bytes], lines: list[bytes]) -> bool:
        """Take the columns from `lines` if they have a reading. An empty `header` is taken from them too."""
        lines = header + lines
        try:
            table = self._parse_table(lines)
            first_row_numbers = [
                *table.line_numbers[:1].tolist(),
                *table.row_report.list_lines(RejectionReason.MALFORMED),
            ]
            survey = self._build_survey(table)
        except NoReadingsError:
            return False
        if survey.projection.centre and not self._projection.centre:
            longitude, latitude = survey.projection.centre
            raise BadInput(
                f"{self._file} has positions in degrees, which all nodes must project about one point. Give "
                f"each --centre {longitude:.1f},{latitude:.1f}, a new state directory, and a width in metres."
            )
        roles, self.notes = survey.input_report.columns, survey.input_report.notes
        time_name = ",".join(map(table.get_unique_name, self._find_time_columns(table, roles))) or None
        self.roles = ColumnRoles(x=roles.x, y=roles.y, value=roles.value, time=time_name)
        self.header = header or lines[: min(first_row_numbers) - 1]
        for line_number, value in zip(_get_line_numbers(survey), survey.values.tolist(), strict=True):
            self._add_context(value, lines[line_number - 1])
        return True

    def is_header(self, line: NumberedLine) -> bool:
        """Return whether `line` is the line of its number in `header`."""
        return self.header[line[0] - 1 : line[0]] == [line[1]]

    def parse_lines(self, lines: Sequence[NumberedLine]) -> Iterator[ParsedLine]:
        """Yield each of `lines` that is neither empty nor a new header, with its reading if it has one."""
        start_index = 0
        for index, (_, text) in enumerate(lines):
            if self._is_new_header(text):
                yield from self._parse_rows(lines[start_index:index])
                self.update_header(text)
                start_index = index + 1
        yield from self._parse_rows(lines[start_index:])

    def _parse_rows(self, lines: Sequence[NumberedLine]) -> Iterator[ParsedLine]:
        """Parse `lines` by the current header.

        A batch that fails to parse is bisected to isolate the cause, which must not stop the robot.
        """
        if not (lines and self._has_value_columns):
            yield from (ParsedLine(line, None, "a header without the value column") for line in lines)
            return
        new_texts = {text for _, text in lines}  # `read_head` has put the first batch in the context already
        self._context_lines = deque(
            (row for row in self._context_lines if row[1] not in new_texts), _CONTEXT_ROW_COUNT
        )
        self._extreme_lines = [row for row in self._extreme_lines if row[1] not in new_texts]
        prefix = [*self.header, *(text for _, text in (*self._extreme_lines, *self._context_lines))]
        try:
            table = self._parse_table([*prefix, *(text for _, text in lines)])
            survey = self._build_survey(table)
        except BadInput:
            if len(lines) > 1:
                yield from self._parse_rows(lines[: len(lines) // 2])
                yield from self._parse_rows(lines[len(lines) // 2 :])
            else:
                yield ParsedLine(lines[0], None, RejectionReason.MALFORMED)
            return
        readings = dict(
            zip(_get_line_numbers(survey), np.column_stack([survey.points, survey.values]), strict=True)
        )
        reasons = {
            number: reason for reason in RejectionReason for number in table.row_report.list_lines(reason)
        }
        times = self._parse_times(table, len(prefix) + 1)
        for number, line in enumerate(lines, len(prefix) + 1):
            if (reading := readings.get(number)) is not None:
                self._add_context(float(reading[2]), line[1])
                yield ParsedLine(line, reading, time=times.get(number))
            elif line[1].strip():
                reason = (
                    RejectionReason.MALFORMED if _is_malformed(line[1]) else reasons.get(number, "no reading")
                )
                yield ParsedLine(line, None, reason)

    def _find_time_columns(self, table: Table, roles: ColumnRoles) -> list[int]:
        """Return the columns of `table` that hold the time. Raise `BadInput` if a named one is absent."""
        if self._time_options.is_disabled:
            return []
        used_columns = [table.find_column(name) for name in (roles.x, roles.y, *roles.value_columns) if name]
        options = replace(self._time_options, column=self._time_options.column or roles.time)
        return find_time_columns(table, options, used_columns)

    def _parse_times(self, table: Table, first_line_number: int) -> dict[int, float]:
        """Return the time of each row of `table` from `first_line_number` on, by line number."""
        with suppress(BadInput):  # a later header may lack the column
            if columns := self._find_time_columns(table, self.roles):
                first_row = int(np.searchsorted(table.line_numbers, first_line_number))
                seconds, warning = read_row_times(table, columns, self._time_options, first_row)
                if warning:
                    self.time_warnings.setdefault(warning.split()[0], warning)
                return dict(zip(table.line_numbers.tolist(), seconds.tolist(), strict=True))
        return {}

    def _add_context(self, value: float, text: bytes) -> None:
        """Add the valid row `text` to the latest rows. The row that it displaces stays if it is extreme."""
        if len(self._context_lines) == _CONTEXT_ROW_COUNT:
            extremes = sorted([*self._extreme_lines, self._context_lines[0]])
            del extremes[_EXTREME_ROW_COUNT:-_EXTREME_ROW_COUNT]
            self._extreme_lines = extremes
        self._context_lines.append((value, text))

    def _has_header(self, lines: list[bytes]) -> bool:
        """Return whether `lines` start with names of columns, and not with a row or the end of one."""
        try:
            header = self._parse_table(lines).header
        except BadInput:
            return False
        return bool(header) and not any(is_numeric_column(name) for name in header or () if name)

    def _has_numeric_column(self, lines: list[bytes]) -> bool:
        try:
            return any(map(is_numeric_column, self._parse_table(lines).columns))
        except BadInput:
            return False

    def _build_survey(self, table: Table) -> Survey:
        time_name = None if self._time_options.is_disabled else self._time_options.column
        roles = structs.replace(self.roles, time=time_name)  # so that it is not taken for the value
        return build_survey([table], 1, roles, self._projection if self._projection.centre else None)

    def _parse_table(self, lines: Sequence[bytes]) -> Table:
        """Return `lines` as a table, in which they are numbered from 1."""
        lines = [(b"" if _is_malformed(line) else line.rstrip(b"\r\n")) + b"\n" for line in lines]
        # Runs of lines are decoded separately, so that a corrupt byte in a row cannot change the header.
        runs = (_CONTROL_CHARACTER.sub(b"~", b"".join(run)) for _, run in groupby(lines, bytes.isascii))
        return parse_text_table(
            "".join(map(decode_text, runs)),
            self._file,
            self._options,
            row_report=RowReport(self._file, allows_malformed=True),
        )


def _is_malformed(line: bytes) -> bool:
    """Return whether `line` would disturb the parsing of other lines."""
    return len(line) >= limits.MAX_LINE_LENGTH or line.count(b'"') % 2 == 1


def _get_line_numbers(survey: Survey) -> list[int]:
    return list(survey.sources[0].line_numbers.tolist())
