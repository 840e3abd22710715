"""Conversion of a table's columns to numbers, with each invalid row rejected for a recorded reason."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...errors import format_truncated_list
from .. import limits
from ..formats.cells import is_number
from ..formats.columns import CELL_SEPARATOR, select_rows
from ..formats.table import Table
from ..row_report import InvalidCellError, RejectionReason
from .sentinels import detect_sentinels
from .summary_rows import find_summary_rows

_SAMPLE_ROW_COUNT = 1000
_NUMERAL_PATTERN = re.compile(r"[-+−]?\d[\d.,eE+-]*")


def parse_columns_strictly(
    table: Table, columns: Sequence[int], parse_angles: bool = False
) -> NDArray[np.float64]:
    """Return `columns` of `table` as a matrix, with NaN for missing cells. Any malformed row raises.

    This is for points, links and positions, where every row is required. Only labelled summary rows are
    rejected.
    """
    matrix = table.parse_numeric_columns(columns, parse_angles)
    if (labelled_mask := _find_labelled_rows(table, columns, matrix)).any():
        finite_matrix = _mask_out_of_range(matrix)
        # The centre of a symmetric layout equals the mean, so reject only rows outside the others' range.
        extreme_mask = (np.abs(finite_matrix) > np.fmax.reduce(np.abs(finite_matrix[~labelled_mask]))).any(
            axis=1
        )
        removable_mask = labelled_mask & (extreme_mask | np.isinf(matrix).any(axis=1))
        table.row_report.reject_rows(
            RejectionReason.SUMMARY_ROW, removable_mask & find_summary_rows(finite_matrix, labelled_mask)
        )
    _reject_unparsable_rows(table, columns, matrix)
    table.row_report.validate_malformed_rate(row_count=0)
    return matrix


def parse_columns_and_filter_rows(
    table: Table, columns: Sequence[int], parse_angles: bool = False
) -> NDArray[np.float64]:
    """Return `columns` of `table` as a matrix, and reject summary rows and a truncated last row.

    Call `reject_invalid_cells` afterwards to validate the individual cells.
    """
    row_report = table.row_report
    matrix = table.parse_numeric_columns(columns, parse_angles)
    _validate_no_second_header(table, columns, matrix)
    if len(matrix):
        row_report.reject_rows(
            RejectionReason.SUMMARY_ROW,
            find_summary_rows(_mask_out_of_range(matrix), _find_labelled_rows(table, columns, matrix)),
        )
    if table.unterminated_column in columns and _is_last_cell_truncated(
        table, matrix[:, columns.index(table.unterminated_column)]
    ):
        row_report.reject_rows(
            RejectionReason.TRUNCATED, row_report.line_numbers == row_report.line_numbers[-1]
        )
    return matrix


def reject_invalid_cells(
    table: Table,
    columns: Sequence[int],
    matrix: NDArray[np.float64],
    are_readings: bool,
    allow_gaps: bool = False,
) -> None:
    """Reject the rows of `table` whose cells in `matrix`, parsed from `columns`, are invalid or missing.

    Sentinels and unparsable cells become NaN in place, and every retained row is finite. With `allow_gaps`, a
    row with any number is retained, NaN included. `are_readings` is passed to `detect_sentinels`.
    """
    row_report = table.row_report
    reduce_cells = np.all if allow_gaps else np.any
    sentinel_mask, sentinel_description = _find_sentinel_cells(table, columns, matrix, are_readings)
    matrix[sentinel_mask] = np.nan
    _reject_unparsable_rows(table, columns, matrix)
    row_report.validate_malformed_rate()
    if sentinel_mask.any():
        row_report.reject_rows(
            RejectionReason.SENTINEL,
            sentinel_mask.any(axis=1) & reduce_cells(np.isnan(matrix), axis=1),
            sentinel_description,
        )
    missing_mask = np.isnan(matrix) & row_report.keep_mask[:, None]
    if missing_mask.any():
        names = [table.get_name(columns[k]) for k in np.flatnonzero(missing_mask.any(axis=0)).tolist()]
        row_report.reject_rows(
            RejectionReason.MISSING,
            np.asarray(reduce_cells(missing_mask, axis=1)),
            f"in {format_truncated_list(names)}",
        )
    if allow_gaps and (sentinel_count := int(sentinel_mask[row_report.keep_mask].sum())):
        row_report.add_note(
            f"a no-data code is read as a gap in {sentinel_count:,} cell{'s' * (sentinel_count > 1)}: "
            f"{sentinel_description}."
        )


def _find_out_of_range(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return a mask of the `values` whose magnitude is above `MAX_MAGNITUDE`."""
    return (values > limits.MAX_MAGNITUDE) | (values < -limits.MAX_MAGNITUDE)


def _mask_out_of_range(matrix: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return `matrix` with NaN for each magnitude above `MAX_MAGNITUDE`."""
    invalid_mask = _find_out_of_range(matrix)
    return np.where(invalid_mask, np.nan, matrix) if invalid_mask.any() else matrix


def _validate_no_second_header(table: Table, columns: Sequence[int], matrix: NDArray[np.float64]) -> None:
    """Raise `InvalidCellError` if an unparsable cell of `matrix` is one of the column names of `table`.

    A second header is rare enough to pass as a malformed line, but changes the meaning of all later rows.
    """
    for column, values in zip(columns, matrix.T, strict=True):
        if table.header and (rows := np.flatnonzero(np.isinf(values)).tolist()):
            cells, names = table.get_cells(column), set(table.header)
            if header_rows := [row_index for row_index in rows if cells[row_index] in names]:
                cause = ": this header differs from the first. Save each table as a file of its own."
                raise InvalidCellError(table.format_location(header_rows[0]), cause)


def _reject_unparsable_rows(table: Table, columns: Sequence[int], matrix: NDArray[np.float64]) -> None:
    """Reject as malformed the rows with an unparsable or out-of-range cell, and set it to NaN in `matrix`."""
    for column, values in zip(columns, matrix.T, strict=True):
        invalid_mask = _find_out_of_range(values)
        if (row_mask := invalid_mask & table.row_report.keep_mask).any():
            row_index = int(row_mask.argmax())
            cell = table.get_cells(column)[row_index]
            description = _describe_parse_error(table, cell, values[row_index])
            cause = f", column {table.get_name(column)!r}: {cell[:60]!r} {description}"
            table.row_report.reject_malformed(table.line_numbers[row_index], cause, row_mask)
        values[invalid_mask] = np.nan


def _describe_parse_error(table: Table, cell: str, value: float) -> str:
    """Return the reason that `cell`, which was parsed as `value`, is invalid."""
    if np.isfinite(value):
        return f"is beyond the limit of {limits.MAX_MAGNITUDE:g}."
    if table.options and table.options.decimal and is_number(cell):
        return f"is not a number with the decimal mark {table.options.decimal!r}."
    hint = table.format_option_hint("If it means missing, name it with --missing.")
    return f"is neither a number nor a word for missing, such as NA.{hint}"


def _find_sentinel_cells(
    table: Table, columns: Sequence[int], matrix: NDArray[np.float64], are_readings: bool
) -> tuple[NDArray[np.bool_], str]:
    """Return a mask of the sentinel cells of `matrix`, and a description of the sentinels.

    Suspected sentinels are retained, and added to the notes of `table`.
    """
    configured_sentinels = table.options.sentinels if table.options else None
    sentinel_mask = np.zeros_like(matrix, bool)
    descriptions = []
    for k, values in enumerate(matrix.T):
        name = table.get_name(columns[k])
        sentinel_mask[:, k] = np.isin(values, _add_float32_equivalents(configured_sentinels or []))
        detected_sentinels = detect_sentinels(
            select_rows(values, table.row_report.keep_mask & ~sentinel_mask[:, k]), are_readings
        )
        if configured_sentinels is None:
            sentinel_mask[:, k], suspected_sentinels = (
                np.isin(values, detected_sentinels.confirmed),
                detected_sentinels.suspected,
            )
        else:
            suspected_sentinels = detected_sentinels.confirmed if configured_sentinels else []
        descriptions += [f"{sentinel:.10g} in {name}" for sentinel in np.unique(values[sentinel_mask[:, k]])]
        for sentinel in suspected_sentinels:
            table.row_report.add_note(
                f"{sentinel:.10g} in column {name!r} lies far from the other values, and was used."
                + table.format_option_hint(f"If it means no data, add --missing {sentinel:.10g}.")
            )
    hint = ", which --missing none would keep" if table.options and configured_sentinels is None else ""
    return sentinel_mask, format_truncated_list(descriptions) + hint


def _add_float32_equivalents(sentinels: list[float]) -> list[float]:
    """Return `sentinels` plus their float32 values: a float32 file stores -9999.9 as -9999.900390625."""
    return sentinels + [float(np.float32(sentinel)) for sentinel in sentinels if abs(sentinel) < 3.41e38]


def _find_labelled_rows(
    table: Table, columns: Sequence[int], matrix: NDArray[np.float64]
) -> NDArray[np.bool_]:
    """Return a mask of the rows with text in `matrix`, or with a rare format in the first cell of `table`.

    The mask is all false if at least half of the rows qualify.
    """
    labelled_mask: NDArray[np.bool_] = np.asarray(np.isinf(matrix).any(axis=1))
    if 0 not in columns and len(matrix):
        rows, cells = table.get_head_and_tail(0, _SAMPLE_ROW_COUNT)
        formats = _NUMERAL_PATTERN.sub("0", CELL_SEPARATOR.join(cells)).split(CELL_SEPARATOR)
        format_counts = Counter(formats)
        rare_mask = [format_counts[cell_format] <= max(1, len(formats) // 50) for cell_format in formats]
        if sum(rare_mask) * 2 < len(rare_mask):
            labelled_mask[rows] |= rare_mask
    return labelled_mask if labelled_mask.sum() * 2 < len(labelled_mask) else np.zeros_like(labelled_mask)


def _is_last_cell_truncated(table: Table, values: NDArray[np.float64]) -> bool:
    """Return whether the last cell of `table`, which lacks a final newline, is a prefix of a longer number.

    `values` is the parsed column of that cell.
    """
    assert table.unterminated_column is not None
    *cells, last_cell = table.get_head_and_tail(table.unterminated_column, _SAMPLE_ROW_COUNT)[1]
    if not np.isfinite(values[-1]):
        return bool(np.isinf(values[-1])) and is_number(last_cell + "0")
    cells = list(filter(is_number, cells))
    prefix = last_cell[: 1 + last_cell.startswith("-")]
    # A truncated cell is a prefix of a typical one: 0 and 7 are not prefixes of 12.5.
    if len(cells) < 5 or not any(cell.startswith(prefix) for cell in cells):
        return False

    def count_decimals(cell: str) -> int:
        return len(match[1]) if (match := re.search(r"[.,](\d*(?:[eE].*)?)$", cell)) else 0

    missing_decimal_count = min(map(count_decimals, cells)) - count_decimals(last_cell)
    # Trailing zeros imply a fixed number of decimals.
    is_zero_padded = any(count_decimals(cell) > 1 and cell.endswith("0") for cell in cells)
    if missing_decimal_count > 2 or (missing_decimal_count > 0 and is_zero_padded):
        return True
    magnitudes = np.abs(values[:-1][np.isfinite(values[:-1])])
    low_quantile, high_quantile = np.quantile(magnitudes, [0.1, 0.9]) if len(magnitudes) else (0, 0)
    has_fewer_digits = not count_decimals(last_cell) and len(last_cell) < min(map(len, cells))
    return has_fewer_digits and low_quantile - abs(values[-1]) > max(
        high_quantile - low_quantile, low_quantile / 2
    )
