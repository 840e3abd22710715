"""The file and line from which each retained row was read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .formats.columns import select_rows
from .row_report import MAX_REPORTED_LINE_COUNT, RejectedRows, RejectionReason, RowReport


class SourceLines(NamedTuple):
    """The line numbers of one file's retained rows. In a sequence of these, row indices span all files."""

    file: str
    row_label: str
    line_numbers: NDArray[np.int64]

    @classmethod
    def from_report(cls, row_report: RowReport) -> SourceLines:
        line_numbers = select_rows(row_report.line_numbers, row_report.keep_mask)
        return cls(str(row_report.file), row_report.row_label, line_numbers)


def locate_row(sources: Sequence[SourceLines], row_index: int) -> tuple[str, str, int]:
    """Return the file, the word for a line, and the line number of `row_index` in `sources`."""
    for file, row_label, line_numbers in sources:
        if row_index < len(line_numbers):
            return file, row_label, int(line_numbers[row_index])
        row_index -= len(line_numbers)
    raise IndexError("row_index is out of range")


def format_row_location(sources: Sequence[SourceLines], row_index: int) -> str:
    """Return the location of `row_index` in `sources` as text, such as `rain.csv, line 48`."""
    return "{}, {} {}".format(*locate_row(sources, row_index))


def report_rejected_rows(
    sources: Sequence[SourceLines],
    row_indices: NDArray[np.integer],
    reason: RejectionReason,
    detail: str = "",
) -> list[RejectedRows]:
    """Return an entry with `reason` and `detail` for each of `sources` that has any of `row_indices`."""
    entries = []
    for file, _, line_numbers in sources:
        if len(lines := line_numbers[row_indices[(row_indices >= 0) & (row_indices < len(line_numbers))]]):
            entries.append(
                RejectedRows(file, reason, len(lines), lines[:MAX_REPORTED_LINE_COUNT].tolist(), detail)
            )
        row_indices = row_indices - len(line_numbers)
    return entries
