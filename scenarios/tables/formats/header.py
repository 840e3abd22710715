"""Detection of a table's header among its first rows, which may include titles, annotations and units."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from ..column_names import is_position_name, is_time_or_index_name, is_unit
from ..row_report import RejectionReason, RowReport
from .cells import is_missing, is_number, is_word

NumberedRow = tuple[int, list[str]]  # the line on which it starts, and its cells
HEADER_SEARCH_ROW_COUNT = 300  # the header must be within this many rows
_MAX_SAMPLED_COLUMN_COUNT = 60
_DIMENSIONLESS_UNITS = ("1", "1e-3", "0.001", "1e-6")  # how the CF conventions write the unit of a ratio


class SplitScore(NamedTuple):
    """The quality of one way to split lines into cells. Scores compare as tuples, and larger is better."""

    has_header: bool  # a header spans several columns, some of them of numbers
    numeric_character_count: int  # characters in numeric cells
    regular_row_count: int  # rows of the most common width


@dataclass(frozen=True)
class HeaderRow:
    """A table's detected column names and layout. `names` is None if it has no header."""

    names: list[str] | None
    column_count: int  # of the most common row
    first_data_line: int  # the first line that can hold data
    score: SplitScore
    numeric_columns: list[int]  # the columns that hold numbers, among the first ones
    annotation_lines: Sequence[int] = ()  # the text lines below the names, other than units
    descriptions: Sequence[str] = ()
    units: Sequence[str] = ()
    has_row_numbers: bool = False  # if so, the file lacks the first of `names`

    def matches_data_row(self, cells: list[str]) -> bool:
        """Return whether `cells`, from outside the table's body, looks like a data row."""
        # No column is known to be numeric if all the data rows are comments.
        numeric_columns = self.numeric_columns or list(range(self.column_count))
        return (
            _count_numeric_cells(_select_filled_cells(cells, numeric_columns)) * 2 > len(numeric_columns)
            and _get_filled_width(cells) * 2 > self.column_count
        )

    def find_data_lines(self, rows: Iterable[NumberedRow]) -> list[int]:
        """Return the line numbers of those `rows` that look like data, excluding the header."""
        return [
            line_number for line_number, cells in rows if cells != self.names and self.matches_data_row(cells)
        ]

    def report_preamble(self, preamble_rows: Iterable[NumberedRow], row_report: RowReport) -> None:
        """Record the data-like `preamble_rows` and the annotation lines as skipped in `row_report`.

        Titles, names and units are not data, and are not counted.
        """
        row_report.skip_rows(RejectionReason.ABOVE_HEADER, self.find_data_lines(preamble_rows))
        row_report.skip_rows(RejectionReason.ANNOTATION, self.annotation_lines)


def find_header(
    rows: Sequence[NumberedRow],
    comments: Sequence[NumberedRow] = (),
    configured_header_row: int | None = None,
) -> HeaderRow | None:
    """Return the header of `rows`, or None if all are blank.

    The header is the row above the data with the most words in numeric columns. Failing that, it may be the
    last of `comments` above the data, as NumPy and many loggers write it. A positive `configured_header_row`
    selects the first of `rows`, and 0 means no header.
    """
    rows = [row for row in rows if any(cell.strip() for cell in row[1])]
    if not rows:
        return None
    sample_rows = [cells for _, cells in rows[len(rows) // 2 :]]
    width_counts = Counter(map(len, sample_rows))
    column_count = max(width_counts, key=lambda column_count: (width_counts[column_count], column_count))
    numeric_columns = [
        k for k in range(min(column_count, _MAX_SAMPLED_COLUMN_COUNT)) if _is_numeric_column(sample_rows, k)
    ]

    first_data_index = next(
        (i for i, (_, cells) in enumerate(rows) if _is_data_row(cells, numeric_columns)), len(rows)
    )
    if configured_header_row is None:
        header_index = _find_header_index(rows, first_data_index, column_count, numeric_columns)
    else:
        header_index = 0 if configured_header_row else None
    if header_index is not None:
        return _build_named_header(rows[header_index:], column_count, numeric_columns)
    # Rows above the first valid one are malformed data, not titles, if they contain numbers.
    first_numeric_index = next(
        (i for i, (_, cells) in enumerate(rows) if _count_numeric_cells(cells) * 2 >= column_count), 0
    )
    body = rows[min(first_numeric_index, first_data_index) :]
    first_data_line = body[0][0]
    comments_above = [cells for line_number, cells in comments if line_number < first_data_line]
    names = _find_names_in_comments(comments_above, column_count) if configured_header_row is None else None
    score = _score_split(names if numeric_columns else None, body, column_count)
    return HeaderRow(names, column_count, first_data_line, score, numeric_columns)


def _find_header_index(
    rows: Sequence[NumberedRow], first_data_index: int, column_count: int, numeric_columns: list[int]
) -> int | None:
    """Return the index of the header in `rows`, or None. `first_data_index` is the first data-like row."""
    if not numeric_columns:
        return _find_first_full_row(rows, column_count)
    header_index = _find_best_header_index(rows[:first_data_index], numeric_columns)
    if header_index is None and _has_numeric_header(rows[first_data_index:], numeric_columns):
        return first_data_index
    return header_index


def _build_named_header(
    rows: Sequence[NumberedRow], column_count: int, numeric_columns: list[int]
) -> HeaderRow:
    """Return the header whose names are `rows[0]`. Unit, separator and annotation rows may follow it."""
    names = _join_units(rows[0][1], column_count)
    continuation_rows = list(
        takewhile(lambda row: _is_header_continuation(row[1], numeric_columns), rows[1:])
    )
    annotation_lines = [
        line_number
        for line_number, cells in continuation_rows
        if not _is_unit_row(cells) and not _is_separator_row(cells)
    ]
    units = next(
        (cells for _, cells in continuation_rows if _is_unit_row(cells) and len(cells) == column_count), []
    )
    body = rows[1 + len(continuation_rows) :]
    has_row_numbers = (  # R and pandas print them with no name above them
        len(names) == column_count - 1
        and _are_consecutive_indices([cells[0] for _, cells in body])
        and any(_get_filled_width(cells) == column_count for _, cells in body)
    )
    names = [""] * has_row_numbers + names
    first_data_line = body[0][0] if body else rows[-1][0] + 1 + "".join(rows[-1][1]).count("\n")
    score = _score_split(names if numeric_columns else None, body or rows, column_count)
    return HeaderRow(
        names,
        column_count,
        first_data_line,
        score,
        numeric_columns,
        annotation_lines,
        units=units,
        has_row_numbers=has_row_numbers,
    )


def _find_names_in_comments(comments: list[list[str]], column_count: int) -> list[str] | None:
    """Return `column_count` names from the last textual row of `comments`, or None.

    Units, separator lines and commented-out data are skipped.
    """
    text_rows = [
        cells
        for cells in comments
        if any(map(is_word, cells)) and _count_numeric_cells(cells) * 2 < len(cells)
    ]
    name_rows = [cells for cells in text_rows if not _is_separator_row(cells) and not _is_unit_row(cells)]
    # Geosoft puts the flight and date between the names and the data.
    for skipped_count, cells in enumerate(reversed(name_rows[-3:])):
        names = _join_units(cells, column_count)
        if len(names) == column_count and (not skipped_count or any(map(is_position_name, names))):
            return names
    return None


def _score_split(names: list[str] | None, body: Sequence[NumberedRow], column_count: int) -> SplitScore:
    """Return the score of a split into the header `names` and the rows `body`, of `column_count` cells."""
    if column_count < 2:
        return SplitScore(False, 0, 0)
    rows = [cells for _, cells in body]
    return SplitScore(
        has_header=bool(
            names and _get_filled_width(names) <= column_count and _get_filled_width(rows[0]) <= len(names)
        ),
        numeric_character_count=sum(
            len(cell.strip())
            for cells in rows
            for cell in cells[:_MAX_SAMPLED_COLUMN_COUNT]
            if is_number(cell)
        ),
        regular_row_count=sum(len(cells) == column_count for cells in rows),
    )


def _get_filled_width(cells: list[str]) -> int:
    """Return the length of `cells` without its trailing blank cells."""
    return max((k + 1 for k, cell in enumerate(cells) if cell.strip()), default=0)


def _count_numeric_cells(cells: list[str]) -> int:
    return sum(map(is_number, cells))


def _is_numeric_column(rows: list[list[str]], column_index: int) -> bool:
    """Return whether at least half of the non-missing cells of `column_index` in `rows` are numbers."""
    cells = [
        cells[column_index]
        for cells in rows
        if column_index < len(cells) and not is_missing(cells[column_index])
    ]
    return bool(cells) and _count_numeric_cells(cells) * 2 >= len(cells)


def _select_filled_cells(cells: list[str], numeric_columns: list[int]) -> list[str]:
    """Return the non-blank `cells` at the indices `numeric_columns`."""
    return [cells[k] for k in numeric_columns if k < len(cells) and cells[k].strip()]


def _is_data_row(cells: list[str], numeric_columns: list[int]) -> bool:
    """Return whether `cells` fills most of `numeric_columns`, and has no word in any of them."""
    filled_cells = _select_filled_cells(cells, numeric_columns)
    return len(filled_cells) * 2 > len(numeric_columns) and not any(map(is_word, filled_cells))


def _find_best_header_index(rows: Sequence[NumberedRow], numeric_columns: list[int]) -> int | None:
    """Return the index of the most header-like of `rows`, or None if there is no candidate.

    Ties go to the last row, since titles precede the header. Rows of units or annotations, which follow it,
    score lower.
    """
    scores = []
    for i, (_, cells) in enumerate(rows):
        filled_cells = _select_filled_cells(cells, numeric_columns)
        spans_columns = len(filled_cells) * 2 > len(numeric_columns) or (
            bool(filled_cells) and not cells[0] and filled_cells == cells[1:]
        )
        has_year_names = (
            len(filled_cells) > 2
            and is_word(filled_cells[0])
            and all(cell.strip().isdigit() for cell in filled_cells[2:])
        )
        if spans_columns and (_count_numeric_cells(filled_cells) * 2 < len(filled_cells) or has_year_names):
            has_conventional_name = any(
                (is_position_name(cell) or is_time_or_index_name(cell)) and not is_unit(cell)
                for cell in _select_filled_cells(cells, [0, *numeric_columns])
            )
            word_count, distinct_count = sum(map(is_word, filled_cells)), len(set(filled_cells))
            scores.append((not _is_unit_row(cells), word_count, has_conventional_name, distinct_count, i))
    return max(scores)[-1] if scores else None


def _is_header_continuation(cells: list[str], numeric_columns: list[int]) -> bool:
    """Return whether `cells` continues the header with units, a separator or words in `numeric_columns`."""
    filled_cells = _select_filled_cells(cells, numeric_columns)
    is_mostly_text = sum(map(is_word, filled_cells)) * 2 > len(numeric_columns) or (
        bool(filled_cells) and all(map(is_word, filled_cells))
    )
    has_no_data_numbers = all(cell.strip() in _DIMENSIONLESS_UNITS for cell in cells if is_number(cell))
    return (
        bool(numeric_columns)
        and has_no_data_numbers
        and (is_mostly_text or _is_separator_row(cells) or _is_unit_row(cells))
    )


def _is_separator_row(cells: list[str]) -> bool:
    """Return whether `cells` is a horizontal rule, such as `--- ---`."""
    return all(re.fullmatch(r"[-=:_ ]*", cell) for cell in cells)


def _find_first_full_row(rows: Sequence[NumberedRow], column_count: int) -> int:
    """Return the index of an all-text table's header in `rows`.

    That is the first row that is at least as wide as the typical row, or as `column_count`.
    """
    width_counts = Counter(_get_filled_width(cells) for _, cells in rows[len(rows) // 2 :])
    [(typical_width, _)] = width_counts.most_common(1)
    return next(
        i for i, (_, cells) in enumerate(rows) if _get_filled_width(cells) >= min(typical_width, column_count)
    )


def _has_numeric_header(rows: Sequence[NumberedRow], numeric_columns: list[int]) -> bool:
    """Return whether `rows[0]` is a header of numbers, such as `time,101,102` or pandas' default `0,1,2`."""
    if len(rows) < 2:
        return False
    (_, first_row), (_, second_row) = rows[:2]
    names = _select_filled_cells(first_row, numeric_columns)
    next_cells = _select_filled_cells(second_row, numeric_columns)
    if is_word(first_row[0]) and is_time_or_index_name(first_row[0]) and first_row[0] != second_row[0]:
        return True
    has_unnamed_index = not first_row[0] and bool(second_row[0])
    return _are_consecutive_indices(names) and (
        has_unnamed_index or not any(cell.strip().isdigit() for cell in next_cells)
    )


def _are_consecutive_indices(cells: list[str]) -> bool:
    """Return whether `cells` are two or more consecutive integers that start at 0 or 1."""
    indices = [str(k) for k in range(len(cells) + 1)]
    return len(cells) > 1 and [cell.strip() for cell in cells] in (indices[:-1], indices[1:])


def _is_unit_row(cells: list[str]) -> bool:
    """Return whether most non-missing `cells` are units, and none is a number other than a ratio's unit."""
    filled_cells = [
        cell for cell in cells if not is_missing(cell) and cell.strip() not in _DIMENSIONLESS_UNITS
    ]
    return (
        len(filled_cells) > sum(cell.strip() in _DIMENSIONLESS_UNITS for cell in cells)
        and not _count_numeric_cells(filled_cells)
        and sum(map(is_unit, filled_cells)) * 2 > len(filled_cells)
    )


def _join_units(names: list[str], column_count: int) -> list[str]:
    """Rejoin names like `x (m)` that were split at a space, if there are more `names` than `column_count`."""
    if len(names) <= column_count:
        return names
    joined_names = names[:1]
    for name in names[1:]:
        if re.fullmatch(r"[(\[].*[)\]]", name):
            joined_names[-1] += f" {name}"
        else:
            joined_names.append(name)
    return joined_names
