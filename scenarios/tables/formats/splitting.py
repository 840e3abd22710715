"""Splitting of lines into cells at a known delimiter. An unbalanced quote invalidates only its own line."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np

from .. import limits
from .body import MULTI_SPACE_DELIMITER, WHITESPACE_DELIMITER, ColumnBlock, RowBlock, batch_rows
from .header import HeaderRow, NumberedRow

LineErrorHandler = Callable[[int, str, csv.Error], list[str] | None]
"""A function from a malformed line's number, text and error to replacement cells, or None to skip it."""

_CHUNK_LENGTH = 1 << 18  # characters, whose index arrays fit in the CPU cache
_MAX_CELL_BYTES = 256  # `_split_columns` copies every cell at the length of the longest


class LineReader(Iterator[str]):
    """An iterator over the lines of `text`. `file` is cited if one exceeds `MAX_LINE_LENGTH`."""

    def __init__(self, file: Path, text: str, first_line_number: int) -> None:
        self._file, self._text, self._offset = file, text, 0
        for _ in zip(range(first_line_number - 1), self, strict=False):
            pass

    def __next__(self) -> str:
        if not (line := self.read_lines(0)):
            raise StopIteration
        return line

    def read_lines(self, min_length: int) -> str:
        """Return the next lines as one string that is longer than `min_length`, unless the text ends."""
        start_offset = self._offset
        self._offset = self._text.find("\n", start_offset + min_length) + 1 or len(self._text)
        lines = self._text[start_offset : self._offset]
        last_line_length = len(lines) - lines.rfind("\n", 0, -1) - 2
        limits.enforce_limit(self._file, last_line_length, limits.MAX_LINE_LENGTH, "characters in one line")
        return lines


def split_body(
    reader: LineReader, delimiter: str, handle_error: LineErrorHandler, header: HeaderRow
) -> Iterator[RowBlock | ColumnBlock]:
    """Yield the lines of `reader`, which are those below `header`, as blocks of cells split at `delimiter`.

    Malformed lines go to `handle_error`. A multi-line cell that contains data rows is malformed too.
    """
    line_number = header.first_data_line
    while chunk := reader.read_lines(_CHUNK_LENGTH):
        if block := _split_columns(chunk, delimiter, line_number):
            yield block
            line_count = len(block.line_numbers)
        else:
            lines = list(io.StringIO(chunk, newline="\n"))
            yield from _split_lines(lines, reader, line_number, delimiter, handle_error, header)
            line_count = len(lines)  # with those that a multi-line cell appended
        line_number += line_count


def _split_columns(chunk: str, delimiter: str, first_line_number: int) -> ColumnBlock | None:
    """Return the columns that `csv` would find in `chunk`, or None unless each line is a row of one width.

    It creates no object per cell, which would take longer than all of pandas' `read_csv`.
    """
    if len(delimiter.encode()) > 1:
        return None
    chunk += "\n" * (chunk[-1] != "\n")
    if delimiter == WHITESPACE_DELIMITER:
        if not chunk.isascii() or any(space in chunk for space in "\v\f\x1c\x1d\x1e\x1f"):
            return None
        chunk = chunk.replace("\t", " ")
    data = np.frombuffer(chunk.encode() + bytes(_MAX_CELL_BYTES), np.uint8)
    is_terminator = (data == ord(delimiter)) | (data == ord("\n"))
    ends = np.flatnonzero(is_terminator)
    starts = np.append(0, ends[:-1] + 1)
    line_ends = np.flatnonzero(data.take(ends) == ord("\n"))
    if delimiter == WHITESPACE_DELIMITER:
        is_filled = starts < ends  # runs of blanks give empty cells
        line_ends = is_filled.cumsum()[line_ends] - 1
        starts, ends = starts[is_filled], ends[is_filled]
    elif " " in chunk and (data[starts] == ord(" ")).any():  # as `skipinitialspace` does
        offsets = np.flatnonzero(data != ord(" "))
        starts = offsets[np.searchsorted(offsets, starts)]
    column_count = line_ends[0] + 1
    if not column_count or (np.diff(line_ends) != column_count).any():
        return None
    if '"' in chunk:
        is_quote = data == ord('"')
        is_quoted = is_quote[starts] & is_quote[ends - 1] & (ends - starts > 1)
        if np.count_nonzero(is_quote) != 2 * np.count_nonzero(is_quoted):  # some are not around a whole cell
            return None
        starts, ends, is_terminator = starts + is_quoted, ends - is_quoted, is_terminator | is_quote
    starts, sizes = (array.reshape(-1, column_count).T.ravel() for array in (starts, ends - starts + 1))
    if (max_size := sizes.max()) > _MAX_CELL_BYTES:
        return None
    # Copy `max_size` bytes per cell in column-major order, so that each overwrites the last one's excess.
    data = data * (~is_terminator).view(np.uint8)  # each becomes `CELL_SEPARATOR`
    new_ends, transposed = sizes.cumsum(), np.empty_like(data)
    source, target = (
        np.ndarray(len(data) - max_size + 1, f"V{max_size}", buffer, strides=1)
        for buffer in (data, transposed)
    )
    target[new_ends - sizes] = source[starts]
    column_offsets = pairwise([0, *new_ends[len(line_ends) - 1 :: len(line_ends)].tolist()])
    return ColumnBlock(
        np.arange(first_line_number, first_line_number + len(line_ends)),
        [str(transposed.data[start : end - 1], "utf-8") for start, end in column_offsets],
    )


def split_lines_leniently(lines: Iterable[str], first_line_number: int, delimiter: str) -> list[NumberedRow]:
    """Return `lines` as rows, ignoring quoting errors, since `delimiter` may be only a candidate.

    If it is the right delimiter, the full parse reports the errors.
    """

    def split_non_strict(_line: int, text: str, _error: csv.Error) -> list[str] | None:
        with suppress(csv.Error):
            return next(_create_csv_reader([text], delimiter, strict=False))
        return None

    blocks = _split_lines(list(lines), iter(()), first_line_number, delimiter, split_non_strict, None)
    return [row for block in blocks for row in zip(*block, strict=True)]


def _split_lines(
    batch: list[str],
    remaining_lines: Iterator[str],
    first_line_number: int,
    delimiter: str,
    handle_error: LineErrorHandler,
    header: HeaderRow | None,
) -> Iterator[RowBlock]:
    """Yield the rows of the lines `batch`. Lines of `remaining_lines` are appended if a cell continues."""
    with suppress(csv.Error):
        if len(rows := list(_create_csv_reader(batch, delimiter))) == len(batch):
            yield RowBlock(range(first_line_number, first_line_number + len(batch)), rows)
            return
    start_index = end_index = 0

    def iter_next_lines() -> Iterator[str]:
        nonlocal end_index
        while True:
            if end_index == len(batch):
                if (text := next(remaining_lines, None)) is None:
                    return
                batch.append(text)
            end_index += 1
            yield batch[end_index - 1]

    numbered_rows: list[NumberedRow] = []
    while start_index < len(batch):
        try:
            cells = next(_create_csv_reader(iter_next_lines(), delimiter))
            if end_index > start_index + 1 and header and _contains_embedded_rows(cells, header, delimiter):
                raise csv.Error("the quoted cell contains the following rows")
            numbered_rows.append((first_line_number + start_index, cells))
        except csv.Error as error:
            yield from batch_rows(numbered_rows)  # first, so that rejections are recorded in line order
            numbered_rows = []
            if (
                replacement_cells := handle_error(first_line_number + start_index, batch[start_index], error)
            ) is not None:
                numbered_rows.append((first_line_number + start_index, replacement_cells))
            end_index = start_index + 1
        start_index = end_index
    yield from batch_rows(numbered_rows)


def _create_csv_reader(lines: Iterable[str], delimiter: str, strict: bool = True) -> Iterator[list[str]]:
    """Return a CSV reader of `lines`. `delimiter` may also be one of the two whitespace delimiters."""
    if delimiter == WHITESPACE_DELIMITER:
        lines = (line.strip().replace("\t", " ") for line in lines)
    elif delimiter == MULTI_SPACE_DELIMITER:
        lines, delimiter = (re.sub(r"\s{2,}", "\t", line.strip()) for line in lines), "\t"
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _contains_embedded_rows(cells: list[str], header: HeaderRow, delimiter: str) -> bool:
    """Return whether the multi-line `cells` contain lines that match the data rows of `header`.

    Two unrelated quotation marks, such as ditto marks, would merge all the rows between them into one cell.
    """
    # Whitespace-delimited cells never span lines, and their line breaks have already been stripped.
    if delimiter in (WHITESPACE_DELIMITER, MULTI_SPACE_DELIMITER):
        return True
    embedded_lines = [line for cell in cells for line in cell.split("\n")[1:]]
    return any(header.matches_data_row(line.split(delimiter)) for line in embedded_lines)
