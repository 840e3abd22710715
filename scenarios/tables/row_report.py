"""Row accounting for input tables: rows read equal rows used plus rows rejected."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path

import numpy as np
from msgspec import field
from msgspec.structs import replace
from numpy.typing import NDArray

from ..errors import BadInput
from ..files import get_display_path
from ..record import Record
from .column_names import escape_control_characters
from .time_format import TimeFormat

MAX_REPORTED_LINE_COUNT = 10
MIN_ROWS_PER_MALFORMED_ROW = 1000  # a higher rate indicates a wrong format, rather than corrupt lines


class InvalidCellError(BadInput):
    """An error at one row of a table. The message may quote a cell, but `location` never does."""

    def __init__(self, location: str, cause: str = "") -> None:
        super().__init__(location + cause)
        self.location = location


class RejectionReason(StrEnum):
    """Why a row was rejected. No value quotes a cell, so an agent can send them to the coordinator."""

    MISSING = "a missing cell"
    SENTINEL = "a no-data code"
    NO_GPS_FIX = "no GPS fix"
    NO_NEARBY_FIX = "no position fix near its time"
    CORRUPT = "a corrupt message"
    TRUNCATED = "a last line cut short"
    MALFORMED = "a garbled line"
    SUMMARY_ROW = "totals of other rows"
    ANNOTATION = "a note, not data"
    REPEATED_HEADER = "a repeat of the header"
    COMMENT = "data in a comment"
    ABOVE_HEADER = "data above the header"
    NOT_A_POINT = "not a point"
    OFF_TRACK = "a planned point beside a track"
    UNLINKED_ROBOT = "a robot without links"
    OUTLIER = "wild, by the spread of all rows"


_LOST_READING_REASONS = (
    RejectionReason.MISSING,
    RejectionReason.SENTINEL,
    RejectionReason.NO_GPS_FIX,
    RejectionReason.NO_NEARBY_FIX,
    RejectionReason.CORRUPT,
    RejectionReason.TRUNCATED,
    RejectionReason.MALFORMED,
)


class RejectedRows(Record):
    """The rows of one file that were rejected for one reason."""

    file: str
    reason: RejectionReason
    rows: int
    lines: list[int]  # the first line numbers, or row numbers in a format without lines
    detail: str = ""  # may quote cells

    def __str__(self) -> str:
        line_numbers = ", ".join(map(str, self.lines)) + ", …" * (self.rows > len(self.lines))
        plural = "s" * (self.rows > 1)
        detail = self.detail and f", {self.detail}"
        return escape_control_characters(
            f"{Path(self.file).name}: set aside {self.rows:,} row{plural} (line{plural} {line_numbers}): "
            f"{self.reason}{detail}."
        )


class ColumnRoles(Record):
    """The name of the column used for each role. Each name identifies its column uniquely."""

    x: str | None = None
    y: str | None = None
    z: str | None = None
    value: str | list[str] | None = None  # a list for a vector's length, and for samples
    std: str | None = None
    robot: str | None = None
    time: str | None = None  # a date and a time column are joined by a comma

    @property
    def value_columns(self) -> tuple[str, ...]:
        """The names in `value`, as a tuple."""
        return (self.value,) if isinstance(self.value, str) else tuple(self.value or ())


class InputReport(Record):
    """The column roles, row counts, rejected rows and notes of a run's input tables."""

    columns: ColumnRoles
    rows_read: int
    rows_used: int
    set_aside: list[RejectedRows]
    notes: list[str]  # ambiguities, each with the option that selects the alternative
    time_format: TimeFormat | None = None
    checksums: dict[str, str] = field(default_factory=dict)  # of the run's data files and plug-ins

    @classmethod
    def merge_reports(cls, reports: Sequence[InputReport]) -> InputReport:
        """Return the sum of `reports`, with the first one's roles and time format, and distinct notes."""
        return cls(
            reports[0].columns,
            sum(report.rows_read for report in reports),
            sum(report.rows_used for report in reports),
            [entry for report in reports for entry in report.set_aside],
            list(dict.fromkeys(note for report in reports for note in report.notes)),
            reports[0].time_format,
        )

    def with_rejected_rows(self, entries: Sequence[RejectedRows]) -> InputReport:
        """Return a copy in which the rows of `entries` are also rejected."""
        used_row_count = self.rows_used - sum(entry.rows for entry in entries)
        return replace(self, rows_used=used_row_count, set_aside=[*self.set_aside, *entries])

    def redact_cells(self) -> InputReport:
        """Return a copy that an agent may send to the coordinator, without cell contents or directories."""
        entries = [replace(entry, file=Path(entry.file).name, detail="") for entry in self.set_aside]
        return replace(self, set_aside=entries, notes=[])

    @property
    def lost_reading_count(self) -> int:
        """The number of rejected rows that were readings, unlike totals, annotations and comments."""
        return sum(entry.rows for entry in self.set_aside if entry.reason in _LOST_READING_REASONS)


class RowReport:
    """The row accounting of one file. The attribute `file` names it in messages, and is not for opening it.

    Skipped rows never enter the table. Of those that do, `keep_mask` marks the ones that are not rejected.
    If `allows_malformed`, any number of malformed rows is rejected without an error.
    """

    def __init__(self, file: Path, row_label: str = "line", allows_malformed: bool = False) -> None:
        self._allows_malformed = allows_malformed
        self.file, self.row_label = get_display_path(file), row_label
        self.line_numbers: NDArray[np.int64] = np.empty(0, np.int64)
        self.keep_mask: NDArray[np.bool_] = np.empty(0, bool)
        self.notes: list[str] = []
        self._skipped_row_count = 0
        self._rejected_lines: dict[RejectionReason, list[int]] = {}
        self._details: dict[RejectionReason, str] = {}
        self._first_error: tuple[int, str] | None = None

    def set_line_numbers(self, line_numbers: Sequence[int] | NDArray[np.int64]) -> None:
        """Set the `line_numbers` of the table's rows, and mark every row as retained."""
        self.line_numbers = np.asarray(line_numbers, np.int64)
        self.keep_mask = np.ones(len(line_numbers), bool)

    def format_location(self, line_number: int) -> str:
        """Return the file and `line_number` as text, such as `rain.csv, line 48`."""
        return f"{self.file}, {self.row_label} {line_number}"

    def add_note(self, text: str) -> None:
        """Record `text` as a note, prefixed with the file name."""
        self.notes.append(escape_control_characters(f"{self.file.name}: {text}"))

    def skip_rows(self, reason: RejectionReason, line_numbers: Iterable[int]) -> None:
        """Record `line_numbers`, which do not enter the table, as rejected for `reason`."""
        for line_number in line_numbers:
            self._rejected_lines.setdefault(reason, []).append(line_number)
            self._skipped_row_count += 1

    def reject_rows(self, reason: RejectionReason, row_mask: NDArray[np.bool_], detail: str = "") -> None:
        """Reject the rows in `row_mask` for `reason`. A row is counted once, under its first reason."""
        if (row_mask := row_mask & self.keep_mask).any():
            self._rejected_lines.setdefault(reason, []).extend(self.line_numbers[row_mask].tolist())
            self._details[reason] = "; ".join(filter(None, [self._details.get(reason), detail]))
            self.keep_mask &= ~row_mask

    def reject_malformed(
        self, line_number: int, cause: str, row_mask: NDArray[np.bool_] | None = None
    ) -> None:
        """Reject the rows in `row_mask` as malformed, or skip `line_number` if `row_mask` is None.

        `line_number` is the first malformed line, and `cause` follows its location in the error message.
        """
        if row_mask is None:
            self.skip_rows(RejectionReason.MALFORMED, [line_number])
        else:
            self.reject_rows(RejectionReason.MALFORMED, row_mask)
        self._first_error = min(self._first_error or (line_number, cause), (line_number, cause))

    def list_lines(self, reason: RejectionReason) -> list[int]:
        """Return the numbers of all lines that were rejected for `reason`."""
        return self._rejected_lines.get(reason, [])

    def validate_malformed_rate(self, row_count: int | None = None) -> None:
        """Raise `InvalidCellError` unless malformed rows are rare among `row_count` (default: all read)."""
        malformed_count = len(self._rejected_lines.get(RejectionReason.MALFORMED, ()))
        if (
            self._first_error
            and not self._allows_malformed
            and malformed_count * MIN_ROWS_PER_MALFORMED_ROW
            >= (self.read_row_count if row_count is None else row_count)
        ):
            line_number, cause = self._first_error
            raise InvalidCellError(self.format_location(line_number), cause)

    @property
    def read_row_count(self) -> int:
        """The number of rows read, including the skipped ones."""
        return len(self.line_numbers) + self._skipped_row_count

    @property
    def rejections(self) -> list[RejectedRows]:
        """The rejected rows, grouped by reason."""
        file, details = str(self.file), self._details
        return [
            RejectedRows(
                file, reason, len(lines), sorted(lines)[:MAX_REPORTED_LINE_COUNT], details.get(reason, "")
            )
            for reason, lines in self._rejected_lines.items()
        ]

    @property
    def messages(self) -> list[str]:
        """The rejections and notes as text, for a file that is not reported in a result's `input`."""
        return [*map(str, self.rejections), *self.notes]

    def to_input_report(self, columns: ColumnRoles) -> InputReport:
        """Validate the rate of malformed rows, and return the report with the roles `columns`."""
        self.validate_malformed_rate()
        return InputReport(
            columns, self.read_row_count, int(np.count_nonzero(self.keep_mask)), self.rejections, self.notes
        )
