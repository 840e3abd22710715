"""The reader of a survey's times."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from ...errors import BadInput
from ..column_names import get_time_unit, is_absolute_time_name
from ..formats.cells import is_missing, is_number
from ..formats.columns import select_rows
from ..formats.table import Table
from ..inference.partitioning import RowIndices
from ..inference.roles import find_time_columns
from ..options import TimeOptions
from ..row_report import InvalidCellError
from ..source_lines import SourceLines, format_row_location
from ..time_format import TimeFormat, validate_compatible_formats
from ..time_numbers import CALENDAR_DIGITS, CLOCK_DIGITS, find_epoch_unit, infer_time_unit, may_be_ticks
from ..time_text import (
    SECONDS_PER_DAY,
    InvalidTimeError,
    infer_day_first,
    is_order_dependent,
    parse_time_text,
)

_UNIT_HINT = "--time-unit s, ms, us, ns, min, h, d or hhmmss (in a scenario, survey.time_unit)"
_TYPE_SAMPLE_COUNT = 9  # cells, whose majority decides between numbers and text


@dataclass(frozen=True)
class TimeCells:
    """The retained cells of one time column of one file, which outlive its table."""

    source: SourceLines
    name: str
    header: str  # the name with any unit from a row of units
    cells: NDArray[np.float64] | list[str]

    @classmethod
    def from_table(cls, table: Table, column: int) -> TimeCells:
        """Return the cells of `column` in the retained rows of `table`, of which there is at least one."""
        keep_mask = table.row_report.keep_mask
        sample = [
            cell for cell in table.get_head_and_tail(column, _TYPE_SAMPLE_COUNT)[1] if not is_missing(cell)
        ]
        cells: NDArray[np.float64] | list[str]
        if 2 * sum(map(is_number, sample)) > len(sample):
            cells = select_rows(table.parse_numeric_columns([column])[:, 0], keep_mask)
            sentinels = (table.options and table.options.sentinels) or []
            if (invalid_mask := ~np.isfinite(cells) | np.isin(cells, sentinels)).any():
                row = int(np.flatnonzero(keep_mask)[invalid_mask.argmax()])
                cause = _describe_invalid_cell(table.get_cells(column)[row], "is not a time.")
                raise InvalidCellError(
                    table.format_location(row), f", column {table.get_name(column)!r}: {cause}"
                )
        else:
            cells = table.get_cells(column)
            cells = cells if keep_mask.all() else list(compress(cells, keep_mask.tolist()))
        names = table.get_unique_name(column), table.get_name_with_unit(column)
        return cls(SourceLines.from_report(table.row_report), *names, cells)

    def create_error(self, error: InvalidTimeError) -> InvalidCellError:
        """Return `error` with the location and the content of its cell."""
        cell = self.cells[error.index]
        cause = _describe_invalid_cell(cell if isinstance(cell, str) else f"{cell:.16g}", str(error))
        location = format_row_location([self.source], error.index)
        return InvalidCellError(location, f", column {self.name!r}: {cause}")

    def parse_seconds(self, time_format: TimeFormat) -> NDArray[np.float64]:
        """Return the cells in seconds, or raise `InvalidCellError`."""
        try:
            if isinstance(self.cells, list):
                return time_format.parse_texts(self.cells)
            return time_format.parse_numbers(self.cells)
        except InvalidTimeError as error:
            raise self.create_error(error) from None


@dataclass(frozen=True)
class Times:
    """The outcome of reading a time column. Without a usable column, only `notes` may be set."""

    seconds: NDArray[np.float64] | None = None
    time_format: TimeFormat | None = None
    column: str | None = None  # a date and a time column are joined by a comma
    notes: Sequence[str] = ()


class TimeReader:
    """Collects the time columns of one table after another, and then parses them in one format.

    An unusable column raises `BadInput` if `options` requires times, and otherwise gives a note.
    """

    def __init__(self, options: TimeOptions) -> None:
        self._options = options
        self._columns_by_file: list[list[TimeCells]] = []  # none, a time, or a date and a time
        self._files: list[Path] = []
        self._error: BadInput | None = None

    def add_table(self, table: Table, used_columns: Sequence[int | None]) -> None:
        """Collect the times in the retained rows of `table`. `used_columns` have other roles."""
        if self._options.is_disabled or self._error or not table.row_report.keep_mask.any():
            return
        try:
            columns = find_time_columns(table, self._options, used_columns)
            self._columns_by_file.append([TimeCells.from_table(table, column) for column in columns])
            self._files.append(table.file)
        except BadInput as error:
            self._error = error

    def parse_times(self, tracks: Sequence[RowIndices] = ()) -> Times:
        """Return the times of all tables. Within each of `tracks`, times of day must not pass midnight."""
        try:
            if self._error:
                raise self._error
            return self._parse_columns(tracks)
        except BadInput as error:
            if self._options.is_required or self._options.needs_durations:
                raise
            if self._options.survey_format:
                return Times(notes=[f"{error} So this file's times are not used."])
            return Times(notes=[f"{error} So the map is static, as with --time none."])

    def _parse_columns(self, tracks: Sequence[RowIndices]) -> Times:
        options = self._options
        if not all(self._columns_by_file):
            is_optional = options.survey_format or not (options.is_required or options.needs_durations)
            if is_optional and not any(self._columns_by_file):
                return Times()
            file = self._files[self._columns_by_file.index([])]
            raise BadInput(
                f"{file}: no column has a usual name for times. Name one with --time or survey.time."
            )
        if not self._columns_by_file:
            return Times()
        time_columns = [columns[-1] for columns in self._columns_by_file]
        date_columns = [columns[0] for columns in self._columns_by_file if len(columns) == 2]
        if options.survey_format and not date_columns:
            formats = [_adapt_format(time_columns[0], options.survey_format, options)]
        else:
            formats = _infer_formats(time_columns, options)
        parts = list(map(TimeCells.parse_seconds, time_columns, formats, strict=True))
        times = Times(np.concatenate(parts), formats[0], time_columns[0].name)
        if len(date_columns) == len(time_columns) and formats[0].kind != "epoch":
            times = _add_dates(times, date_columns, options)
        assert times.time_format and times.seconds is not None
        if options.survey_format:
            validate_compatible_formats(
                {"the survey": options.survey_format, str(self._files[0]): times.time_format}
            )
        elif times.time_format.kind == "clock":
            if np.ptp(times.seconds) > SECONDS_PER_DAY:  # durations, such as 0:10:00 to 26:00:00
                return replace(times, time_format=TimeFormat("elapsed"))
            _validate_no_rollover(times.seconds, tracks, time_columns)
        elif options.needs_durations and times.time_format.unit is None:
            subject = f"{self._files[0].name}: the unit of column {times.column!r} is unknown"
            if may_be_ticks(parts):
                span = np.ptp(times.seconds)
                raise BadInput(f"{subject}, and its numbers span {span:,.0f}. Give {_UNIT_HINT}.")
            note = f"{subject}, so it was read as seconds. If that is wrong, give {_UNIT_HINT}."
            return replace(times, time_format=TimeFormat("elapsed"), notes=[note])
        return times


def _describe_invalid_cell(cell: str, predicate: str) -> str:
    """Return the sentence that `cell` is missing, or else `cell` followed by `predicate`."""
    return "the time is missing." if is_missing(cell) else f"{cell[:60]!r} {predicate}"


def _build_numeric_format(numbers: NDArray[np.float64], unit: str | None) -> TimeFormat:
    """Return the format of `numbers` in `unit`."""
    if unit in (CLOCK_DIGITS, CALENDAR_DIGITS):
        return TimeFormat("clock" if unit == CLOCK_DIGITS else "epoch", unit)
    if unit and unit == find_epoch_unit(numbers):
        return TimeFormat("epoch", unit, utc_offset_s=0)
    return TimeFormat("elapsed", unit)


def _infer_formats(columns: Sequence[TimeCells], options: TimeOptions) -> list[TimeFormat]:
    """Return the format of each of `columns`, one per file. All files are evidence for a unit or an order."""
    texts = [column.cells for column in columns if isinstance(column.cells, list)]
    day_first = options.day_first
    if day_first is None:
        day_first = infer_day_first(cell for cells in texts if is_order_dependent(cells[0]) for cell in cells)
    units = [options.unit or get_time_unit(column.header) for column in columns]
    unlabelled_numbers = [
        column.cells
        for column, unit in zip(columns, units, strict=True)
        if not (unit or isinstance(column.cells, list))
    ]
    is_absolute = is_absolute_time_name(columns[0].header)
    inferred_unit = infer_time_unit(unlabelled_numbers, is_absolute) if unlabelled_numbers else None
    formats = []
    for column, unit in zip(columns, units, strict=True):
        if isinstance(column.cells, list):
            try:
                first_time = parse_time_text(column.cells[0], day_first)
            except InvalidTimeError as error:
                raise column.create_error(error) from None
            formats.append(TimeFormat(first_time.kind, "s", day_first, first_time.utc_offset_s))
        else:
            formats.append(_build_numeric_format(column.cells, unit or inferred_unit))
    validate_compatible_formats(dict(zip((column.source.file for column in columns), formats, strict=True)))
    return formats


def _adapt_format(column: TimeCells, survey_format: TimeFormat, options: TimeOptions) -> TimeFormat:
    """Return the format of `column` in a table of points: the survey's, unless its header has a unit."""
    unit = get_time_unit(column.header)
    if isinstance(column.cells, list) or options.unit or not unit:
        return survey_format
    return _build_numeric_format(column.cells, unit)


def _add_dates(times: Times, columns: Sequence[TimeCells], options: TimeOptions) -> Times:
    """Return the times of day `times` on the dates in `columns`. One constant date need not be readable."""
    assert times.time_format and times.seconds is not None
    survey_order = options.survey_format.day_first if options.survey_format else None
    options = replace(
        options, unit=None, day_first=options.day_first if survey_order is None else survey_order
    )
    try:
        formats = _infer_formats(columns, options)
        if (formats[0].kind, times.time_format.kind) != ("epoch", "clock"):
            raise BadInput(
                f"{columns[0].source.file}: columns {columns[0].name!r} and {times.column!r} are not a date "
                "and a time of day, such as 2024-05-17 and 14:30. Name one of them with --time."
            )
        dates = np.concatenate(list(map(TimeCells.parse_seconds, columns, formats, strict=True)))
    except BadInput:
        if len({cell for column in columns for cell in column.cells}) > 1:
            raise
        return times
    time_format = structs.replace(formats[0], unit="s", utc_offset_s=times.time_format.utc_offset_s)
    midnights = dates + (formats[0].utc_offset_s or 0)
    midnights -= midnights % SECONDS_PER_DAY
    return Times(midnights + times.seconds, time_format, f"{columns[0].name},{times.column}")


def _validate_no_rollover(
    seconds: NDArray[np.float64], tracks: Sequence[RowIndices], columns: Sequence[TimeCells]
) -> None:
    """Raise `InvalidCellError` if the times of day `seconds` of `columns` pass midnight in any track."""
    for track in tracks:
        if (rollover_mask := np.diff(seconds[track]) < -SECONDS_PER_DAY / 2).any():
            row_index = int(track[rollover_mask.argmax() + 1])
            raise InvalidCellError(
                format_row_location([column.source for column in columns], row_index),
                ": the time of day falls by over 12 hours, as at midnight. "
                "Write the times with their dates, as in 2024-05-17T14:30:00.",
            )
