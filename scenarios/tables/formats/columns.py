"""Access to the cells of a column, without an object per cell where that can be avoided.

A column of text is one string of cells joined by `CELL_SEPARATOR`. That takes a tenth of the memory of a list
of strings, and lets one search or replacement cover many cells. A parsed file leaves that string in
parts, since joining them would take a tenth of the time to read it.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import batched, chain, count, islice
from struct import Struct

import numpy as np
from numpy.typing import NDArray

from ..column_names import escape_control_characters

TextColumn = str | list[str]  # a list stands for its parts joined by `CELL_SEPARATOR`
Column = TextColumn | NDArray[np.float64]  # numbers only in a typed table
CELL_SEPARATOR = "\0"  # never occurs in decoded text
_CHUNK_LENGTH = 1 << 16


def iter_chunks(column: TextColumn) -> Iterator[str]:
    """Yield `column` in chunks of complete cells, short enough to fit in the CPU cache once split."""
    if isinstance(column, list):
        part_count = len(column) * _CHUNK_LENGTH // (sum(map(len, column)) + 1) + 1
        yield from map(CELL_SEPARATOR.join, batched(column, part_count, strict=False))
        return
    start_offset = 0
    while (end_offset := column.find(CELL_SEPARATOR, start_offset + _CHUNK_LENGTH)) >= 0:
        yield column[start_offset:end_offset]
        start_offset = end_offset + 1
    yield column[start_offset:]


def iter_raw_cells(column: TextColumn) -> Iterator[str]:
    """Return an iterator over the cells of `column`, as they were written."""
    return chain.from_iterable(chunk.split(CELL_SEPARATOR) for chunk in iter_chunks(column))


def sample_raw_cells(column: TextColumn, cell_count: int) -> list[str]:
    """Return up to `cell_count` evenly spaced cells of `column`."""
    data = CELL_SEPARATOR.join(["", *iter_chunks(column), ""]).encode(errors="backslashreplace")
    offsets = np.flatnonzero(np.frombuffer(data, np.uint8) == 0)
    step = (len(offsets) - 1) // cell_count + 1
    return [data[offsets[k] + 1 : offsets[k + 1]].decode() for k in range(0, len(offsets) - 1, step)]


def split_head_and_tail(column: Column, cell_count: int) -> list[str]:
    """Return the first and the last `cell_count` cells of `column`, which has over twice as many."""
    if isinstance(column, np.ndarray):
        return split_cells(np.r_[column[:cell_count], column[-cell_count:]])
    tail: list[str] = []
    for part in [column] if isinstance(column, str) else column[::-1]:
        if not (missing_count := cell_count - len(tail)):
            break
        tail[:0] = part.rsplit(CELL_SEPARATOR, missing_count)[-missing_count:]
    return [cell.strip() for cell in chain(islice(iter_raw_cells(column), cell_count), tail)]


def split_cells(column: Column) -> list[str]:
    """Return the cells of `column`, with whitespace normalized and control characters escaped.

    An integer is written without `.0`, and NaN as an empty cell.
    """
    if isinstance(column, np.ndarray):
        return [repr(value).removesuffix(".0").replace("nan", "") for value in column.tolist()]
    cells: list[str] = []
    for chunk in iter_chunks(column):
        if not chunk.isascii() or _contains_padding(chunk):
            chunk = escape_control_characters(" ".join(chunk.split()), allowed_character=CELL_SEPARATOR)
            chunk = chunk.replace(" \0", "\0").replace("\0 ", "\0")
        cells += chunk.split(CELL_SEPARATOR)
    return cells


def _contains_padding(chunk: str) -> bool:
    """Return whether the ASCII `chunk` may have a control character, or a blank that is not between words."""
    data = np.frombuffer(f"\0{chunk}\0".encode(), np.uint8)
    is_blank = data <= ord(" ")
    return bool((is_blank[1:] & is_blank[:-1]).any() or ((data > 0) & (data < 32) | (data == 127)).any())


def factorize_cells(column: Column) -> tuple[NDArray[np.int32 | np.intp], list[str]]:
    """Return `codes` and `labels`, such that `labels[codes[k]]` is `split_cells(column)[k]`."""
    if isinstance(column, np.ndarray):
        numbers, codes = np.unique(column, return_inverse=True)
        return codes, split_cells(numbers)
    code_by_cell: defaultdict[str, int] = defaultdict(count().__next__)
    packed_codes = b"".join(  # faster than np.fromiter
        Struct(f"{len(cells)}i").pack(*map(code_by_cell.__getitem__, cells))
        for cells in (chunk.split(CELL_SEPARATOR) for chunk in iter_chunks(column))
    )
    return np.frombuffer(packed_codes, np.int32), split_cells(CELL_SEPARATOR.join(code_by_cell))


def select_rows[T: np.generic](array: NDArray[T], row_mask: NDArray[np.bool_]) -> NDArray[T]:
    """Return the rows of `array` in `row_mask`, in column-major order, or `array` itself if that is all."""
    if row_mask.all():
        return array
    # A mask of the array's own shape copies entire runs, unlike `array[row_mask]` or `compress`.
    selected_values: NDArray[T] = array.T[np.broadcast_to(row_mask, array.T.shape)]
    return selected_values.reshape(*array.shape[1:], -1).T
