"""Transposition of a table's data rows into columns, with every irregular row reported."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import limits
from ..row_report import MIN_ROWS_PER_MALFORMED_ROW, RejectionReason, RowReport
from .cells import is_number, is_word
from .columns import CELL_SEPARATOR
from .header import HeaderRow, NumberedRow

WHITESPACE_DELIMITER, MULTI_SPACE_DELIMITER = " ", "  "
BLOCK_ROW_COUNT = 256  # small enough to fit in the CPU cache and to avoid garbage collection
_EDGE_LIST_COLUMN_COUNT = 3  # the one ragged table whose first rows may all be narrower than a later one


class RowBlock(NamedTuple):
    """A batch of rows and their line numbers."""

    line_numbers: Sequence[int]  # the first line of each row
    rows: list[list[str]]


class ColumnBlock(NamedTuple):
    """A batch of rows of equal width, by column."""

    line_numbers: NDArray[np.int64]
    columns: list[str]  # cells joined by `CELL_SEPARATOR`


def _transpose_rows(line_numbers: Sequence[int], rows: list[list[str]]) -> ColumnBlock:
    """Return `rows`, which have equal widths, as columns."""
    columns = list(map(CELL_SEPARATOR.join, zip(*rows, strict=True)))
    return ColumnBlock(np.array(line_numbers, np.int64), columns)


def batch_rows(rows: Iterable[NumberedRow]) -> Iterator[RowBlock]:
    """Yield `rows` in blocks of at most `BLOCK_ROW_COUNT`."""
    rows = iter(rows)
    while block := list(islice(rows, BLOCK_ROW_COUNT)):
        yield RowBlock([line_number for line_number, _ in block], [cells for _, cells in block])


@dataclass(frozen=True)
class RowSource:
    """A detected header and an iterator over the data rows below it."""

    header: HeaderRow
    blocks: Iterator[RowBlock | ColumnBlock]
    delimiter: str | None = None
    unterminated_line: int | None = None  # the last line, if no line break ends it


def collect_columns(
    source: RowSource, row_report: RowReport, ragged: bool, include_option_hint: bool
) -> tuple[list[list[str]], int | None]:
    """Return the columns of `source`, and the last cell's column index if the final newline is missing.

    Irregular rows are recorded in `row_report`. With `ragged`, rows may lack trailing cells. With
    `include_option_hint`, errors suggest parsing options.
    """
    normalizer = _RowNormalizer(source, row_report, ragged)
    limits.enforce_limit(row_report.file, normalizer.column_count, limits.MAX_COLUMN_COUNT, "columns")
    column_chunks: list[list[str]] = [[] for _ in range(normalizer.column_count)]
    data_line_numbers = array("q")
    footer = RowBlock([], [])  # trailing rows that are a footer unless a data row follows

    def append_block(block: ColumnBlock) -> None:
        data_line_numbers.frombytes(block.line_numbers.tobytes())
        cell_count = len(data_line_numbers) * normalizer.column_count
        limits.enforce_limit(row_report.file, cell_count, limits.MAX_CELL_COUNT, "cells or more")
        for chunks, cells in zip(column_chunks, block.columns, strict=False):
            chunks.append(cells)

    for block in normalizer.iter_blocks():
        if isinstance(block, ColumnBlock):
            append_block(_transpose_rows(*footer))
            append_block(block)
            footer = RowBlock([], [])
            continue
        line_numbers, rows = [*footer.line_numbers, *block.line_numbers], footer.rows + block.rows
        data_row_count = len(rows)
        min_data_row_count = max(len(rows) - BLOCK_ROW_COUNT, 0 if data_line_numbers else 1)
        while data_row_count > min_data_row_count and _is_footnote(rows[data_row_count - 1], source.header):
            data_row_count -= 1
        footer = RowBlock(line_numbers[data_row_count:], rows[data_row_count:])
        append_block(_transpose_rows(line_numbers[:data_row_count], rows[:data_row_count]))

    row_report.set_line_numbers(data_line_numbers)
    row_report.skip_rows(RejectionReason.ANNOTATION, footer.line_numbers)
    normalizer.report_malformed_rows(include_option_hint)
    is_unterminated = bool(data_line_numbers) and data_line_numbers[-1] == source.unterminated_line
    unterminated_column = normalizer.unterminated_cell_count - 1 if is_unterminated else None
    return column_chunks, unterminated_column


class _RowNormalizer:
    """An adapter that pads or trims rows to the table's width, and records short and malformed rows."""

    def __init__(self, source: RowSource, row_report: RowReport, ragged: bool) -> None:
        self.source, self.header, self.row_report, self.ragged = source, source.header, row_report, ragged
        self.column_count = max(
            len(self.header.names or ()) or self.header.column_count, _EDGE_LIST_COLUMN_COUNT * ragged
        )
        self.unterminated_cell_count = self.column_count  # before padding
        self.short_row_lines = array("q")
        self.malformed_rows: list[NumberedRow] = []

    def iter_blocks(self) -> Iterator[RowBlock | ColumnBlock]:
        """Yield the source's blocks with `column_count` cells per row. No `ColumnBlock` has a footer."""
        for block in self.source.blocks:
            if isinstance(block, RowBlock) and set(map(len, block.rows)) == {self.column_count}:
                block = _transpose_rows(*block)
            if isinstance(block, ColumnBlock):
                if self._are_regular_columns(block.columns):
                    yield block
                    continue
                cells_by_row = zip(*(column.split(CELL_SEPARATOR) for column in block.columns), strict=True)
                block = RowBlock(block.line_numbers.tolist(), list(map(list, cells_by_row)))
            yield from batch_rows(
                (line_number, normalized_cells)
                for line_number, cells in zip(*block, strict=True)
                if (normalized_cells := self._normalize_row(line_number, cells))
            )
            if len(self.malformed_rows) * MIN_ROWS_PER_MALFORMED_ROW > limits.MAX_ROW_COUNT:
                return  # too many for any file, so `validate_malformed_rate` will raise

    def _are_regular_columns(self, columns: list[str]) -> bool:
        """Return True if a fast check shows that all rows of `columns` are data, as they are."""
        if len(columns) != self.column_count:
            return False
        is_separator = np.frombuffer(CELL_SEPARATOR.join(["", *columns[:2], ""]).encode(), np.uint8) == 0
        name = self.header.names[0] if self.header.names else ""
        return not (
            (is_separator[1:] & is_separator[:-1]).any()  # an empty cell, as a title or a blank row has
            or (name and name in columns[0] and f"\0{name}\0" in f"\0{columns[0]}\0")
            or _is_footnote([cells[cells.rfind(CELL_SEPARATOR) + 1 :] for cells in columns], self.header)
        )

    def _normalize_row(self, line_number: int, cells: list[str]) -> list[str] | None:
        """Return `cells` at the table's width, or None for a blank, title, header or malformed row."""
        missing_count = self.column_count - len(cells)
        if missing_count or not all(cells[:2]):
            if not "".join(cells).strip():
                return None
            if not self.ragged and _is_section_title(cells, self.header):
                self.row_report.skip_rows(RejectionReason.ANNOTATION, [line_number])
                return None
        if cells[: self.column_count] == self.header.names:  # concatenated files repeat their header
            self.row_report.skip_rows(RejectionReason.REPEATED_HEADER, [line_number])
            return None
        is_short = missing_count > 0 and not self.ragged
        # With a whitespace delimiter, it is ambiguous which cell a short row lacks.
        if "".join(cells[self.column_count :]).strip() or (
            is_short and self.source.delimiter in (WHITESPACE_DELIMITER, MULTI_SPACE_DELIMITER)
        ):
            self.malformed_rows.append((line_number, cells))
            return None
        if is_short:
            self.short_row_lines.append(line_number)
            if line_number == self.source.unterminated_line:
                self.unterminated_cell_count = len(cells)
        return cells[: self.column_count] + [""] * missing_count

    def report_malformed_rows(self, include_option_hint: bool) -> None:
        """Report malformed and short rows as annotations, truncated or malformed, and validate their rate."""
        row_report, data_line_numbers = self.row_report, self.row_report.line_numbers
        hint = " If the table was split wrongly, give --delimiter or --header-row." * include_option_hint
        if (count := self.header.column_count - self.column_count) > 0:
            hint = f" The header is {'one name' if count == 1 else f'{count} names'} short.{hint}"
        for line_number, cells in self.malformed_rows:
            is_after_data = len(data_line_numbers) and line_number > data_line_numbers[-1]
            if is_after_data and _is_footnote(cells, self.header, has_table_width=False):
                row_report.skip_rows(RejectionReason.ANNOTATION, [line_number])
            elif (
                is_after_data and line_number == self.malformed_rows[-1][0] and len(cells) < self.column_count
            ):
                row_report.skip_rows(RejectionReason.TRUNCATED, [line_number])
            else:
                row_report.reject_malformed(
                    line_number, f": {len(cells)} cells, but the table has {self.column_count} columns.{hint}"
                )
        # If nearly all rows are complete, a short row is truncated, possibly within its last cell.
        if len(data_line_numbers) > 2 and list(self.short_row_lines) == [self.source.unterminated_line]:
            row_report.reject_rows(
                RejectionReason.TRUNCATED, data_line_numbers == self.source.unterminated_line
            )
        elif self.short_row_lines and len(self.short_row_lines) * MIN_ROWS_PER_MALFORMED_ROW < len(
            data_line_numbers
        ):
            row_report.reject_malformed(
                self.short_row_lines[0],
                ": the row lacks its last cells.",
                np.isin(data_line_numbers, self.short_row_lines),
            )
        row_report.validate_malformed_rate()


def _starts_with_word(cells: list[str]) -> bool:
    """Return whether the first non-blank of `cells` is a word that does not begin with a number."""
    first_cell = next((cell.strip() for cell in cells if cell.strip()), "")
    return is_word(first_cell) and not first_cell.lstrip("-+−.")[:1].isdigit()


def _is_section_title(cells: list[str], header: HeaderRow) -> bool:
    """Return whether `cells` has only text in its first cell, in a numeric table described by `header`."""
    if not header.numeric_columns or header.column_count < 2 or "".join(cells[1:]).strip():
        return False
    is_mostly_text = sum(map(str.isdigit, cells[0])) * 3 < len(cells[0])
    return is_mostly_text and (len(cells) == 1 or header.numeric_columns[0] == 0) and _starts_with_word(cells)


def _is_footnote(cells: list[str], header: HeaderRow, has_table_width: bool = True) -> bool:
    """Return whether the final row `cells` has words and few numbers in the numeric columns of `header`."""
    if not header.numeric_columns or not _starts_with_word(cells):
        return False
    numeric_column_cells = [cells[k] for k in header.numeric_columns if k < len(cells)]
    number_count = sum(map(is_number, numeric_column_cells))
    # If the first column is numeric, no data row begins with a word.
    if header.numeric_columns[0] == 0 and (not has_table_width or is_word(cells[0])):
        return not has_table_width or number_count * 2 < len(header.numeric_columns)
    return not number_count and (not has_table_width or any(map(is_word, numeric_column_cells)))
