"""The `Table` type and its reader for all supported formats."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...errors import BadInput, format_suggestion
from ...files import decode_text, get_display_path
from .. import limits
from ..column_names import (
    get_name_variants,
    have_different_units,
    is_time_or_index_name,
    normalize_name,
)
from ..log_formats import get_log_format
from ..options import TableOptions
from ..row_report import InvalidCellError, RowReport
from . import typed, workbook
from .body import RowSource, collect_columns
from .cells import is_missing, normalize_decimal_separators, parse_floats
from .columns import Column, iter_raw_cells, split_cells, split_head_and_tail
from .delimited import normalize_text, parse_delimited

_ROW_NUMBERS_NOTE = (
    "the header is one name short, so the first column was read as row numbers; if that is wrong, "
    "add the missing name."
)


class MissingColumnError(BadInput):
    """The table has no column of the requested name."""


@dataclass(frozen=True)
class Table:
    """The columns of one file, with their names and the source line number of each row."""

    header: list[str] | None
    columns: list[Column]
    row_report: RowReport
    options: TableOptions | None  # None for a kind of file to which no option applies
    delimiter: str | None = None
    is_typed: bool = False  # if so, the decimal separator is not inferred
    descriptions: Sequence[str] = ()  # longer names, which also identify the columns
    units: Sequence[str] = ()  # from a separate row of units
    position_columns: tuple[int, int] | None = None  # if the format defines them
    unterminated_column: int | None = None  # the last cell's column, if the final newline is missing
    header_hint: str = ""  # why the names may be wrong, with a leading space, for errors that list them

    @property
    def file(self) -> Path:
        return self.row_report.file

    @property
    def line_numbers(self) -> NDArray[np.int64]:
        return self.row_report.line_numbers

    def get_name(self, column: int) -> str:
        """Return the header's name for `column`, or `columnN`, counted from 1, if it has none."""
        return (self.header and self.header[column]) or f"column{column + 1}"

    def get_name_with_unit(self, column: int) -> str:
        """Return the name of `column`, followed by its entry in the row of units, if there is one."""
        return self.get_name(column) + "".join(
            f" ({unit})" for unit in self.units[column : column + 1] if unit
        )

    @cached_property
    def names(self) -> list[str]:
        return [self.get_name(column) for column in range(len(self.columns))]

    def get_unique_name(self, column: int) -> str:
        """Return the name of `column`, or `columnN` if another column has the same name."""
        return (
            self.get_name(column) if self.names.count(self.get_name(column)) == 1 else f"column{column + 1}"
        )

    def format_location(self, row: int) -> str:
        """Return the file and the line number of `row` as text."""
        return self.row_report.format_location(self.line_numbers[row])

    def format_option_hint(self, hint: str) -> str:
        """Return `hint` with a leading space, or "" if no options apply to this file."""
        return f" {hint}" if self.options else ""

    def match_columns(self, name: str, allow_column_number: bool = True) -> list[int]:
        """Return the indices of the columns that match `name` most closely.

        It tries an exact match, then ignores case, then units, and last tries `columnN` if
        `allow_column_number`.
        """
        name = normalize_name(name)
        for names in (self.names, self.descriptions):
            if name in names:
                return [column for column, other_name in enumerate(names) if other_name == name]
        column_variants = [get_name_variants(other_name) for other_name in self.names]
        _, folded_name, bare_name, _ = get_name_variants(name)
        for index, variant in enumerate((folded_name, bare_name, bare_name), 1):
            matches = [k for k, variants in enumerate(column_variants) if variants[index] == variant]
            if variant and matches:
                return [k for k in matches if not have_different_units(name, self.names[k])] or matches
        number_match = allow_column_number and re.fullmatch(r"column([1-9][0-9]{0,5})", folded_name)
        return [int(number_match[1]) - 1] if number_match and int(number_match[1]) <= len(self.names) else []

    def find_column(self, name: str) -> int:
        """Return the index of the only column that matches `name` and its unit, or raise `BadInput`."""
        matches = self.match_columns(name)
        if not matches:
            suggestion = format_suggestion(name, self.names)
            raise MissingColumnError(
                f"{self.file}: there is no column {name!r}. {suggestion}{self.header_hint}"
            )
        column = self.require_single_match(matches, repr(name))
        if name != self.get_name(column) and have_different_units(
            name, full_name := self.get_name_with_unit(column)
        ):
            raise BadInput(
                f"{self.file}: {full_name!r} is in another unit than {name!r}. Convert it, or rename it."
            )
        return column

    def require_single_match(self, matches: Sequence[int], description: str) -> int:
        """Return the only index in `matches`. Several matches raise `BadInput` citing `description`."""
        if len(matches) > 1:
            column_list = " and ".join(f"{column + 1} ({self.get_name(column)})" for column in matches[:5])
            hint = self.format_option_hint(
                f"Name one exactly, or by its number, as in column{matches[0] + 1}."
            )
            raise BadInput(
                f"{self.file}: columns {column_list} could each be {description}.{hint or ' Rename one.'}"
            )
        return matches[0]

    def get_cells(self, column: int) -> list[str]:
        """Return the cells of `column` as text, with whitespace normalized and control characters escaped."""
        return split_cells(self.columns[column]) if len(self.line_numbers) else []

    def get_head_and_tail(self, column: int, row_count: int) -> tuple[NDArray[np.intp], list[str]]:
        """Return the indices and cells of the first and last `row_count` rows of `column`.

        This avoids splitting the whole column.
        """
        total_row_count = len(self.line_numbers)
        if total_row_count <= 2 * row_count:
            return np.arange(total_row_count), self.get_cells(column)
        rows = np.r_[:row_count, total_row_count - row_count : total_row_count]
        return rows, split_head_and_tail(self.columns[column], row_count)

    def has_distinct_values(self, column: int) -> bool:
        """Return whether `column` has at least two distinct non-missing values."""
        cells = self.columns[column]
        if isinstance(cells, np.ndarray):
            return bool(np.fmin.reduce(cells, initial=np.inf) < np.fmax.reduce(cells, initial=-np.inf))

        def has_two_values(sample: Iterable[str]) -> bool:
            distinct_cells = (cell for cell in set(sample) if not is_missing(cell))
            return next(distinct_cells, None) is not None and next(distinct_cells, None) is not None

        return has_two_values(self.get_head_and_tail(column, 100)[1]) or has_two_values(iter_raw_cells(cells))

    def is_time_or_index(self, column: int) -> bool:
        """Return whether `column` is named as a time or a row index. `T`, often a temperature, is not."""
        return (
            self.header is not None
            and self.header[column] != "T"
            and is_time_or_index_name(self.header[column])
        )

    def parse_numeric_columns(
        self, columns: Sequence[int], parse_angles: bool = False
    ) -> NDArray[np.float64]:
        """Return `columns` as a matrix, with NaN for a missing cell and infinity for an invalid one.

        With `parse_angles`, the first two are a longitude and a latitude, optionally in degrees, minutes and
        seconds.
        """
        matrix = np.empty((len(self.line_numbers), len(columns)), order="F")
        if not len(matrix):
            return matrix
        options = self.options or TableOptions()
        texts = {k: cells for k in columns if not isinstance(cells := self.columns[k], np.ndarray)}

        def create_ambiguity_error(row: int, k: int, cell: str) -> BadInput:
            hint = "Save the file with commas between columns, decimal points and no thousands separators."
            option_hint = self.format_option_hint("Or give --decimal.")
            return InvalidCellError(
                self.format_location(row),
                f", column {self.get_name(list(texts)[k])!r}: {cell!r} could have a "
                f"decimal mark or a thousands separator. {hint}{option_hint}",
            )

        if options.decimal or not self.is_typed:
            normalized_texts = normalize_decimal_separators(
                list(texts.values()), options.decimal, self.delimiter == ";", create_ambiguity_error
            )
            texts = dict(zip(texts, normalized_texts, strict=True))
        for k, column in enumerate(columns):
            hemisphere_letters = ("EW", "NS")[k] if parse_angles and k < 2 else ""
            if column in texts:
                parse_floats(texts[column], options.missing_words, hemisphere_letters, matrix[:, k])
            else:
                matrix[:, k] = self.columns[column]
        return matrix


def read_table(
    file: Path,
    options: TableOptions | None = None,
    ragged: bool = False,
    preprocess: Callable[[str], str] | None = None,
) -> Table:
    """Return the table in `file`, in any supported format, detecting what `options` leaves unset.

    In a `ragged` table, any row may lack trailing cells. `preprocess` rewrites a text file, and must preserve
    its line numbers.
    """
    if log_format := get_log_format(file):
        raise BadInput(f"{file}: a {log_format} can only be a survey to map. Save this table as CSV.")
    with limits.guard_file_read(file):
        limits.enforce_limit(file, file.stat().st_size, limits.MAX_FILE_BYTES, "bytes")
        is_workbook = workbook.is_workbook(file)
        if options and options.sheet is not None and not is_workbook:
            raise BadInput(f"{get_display_path(file)}: --sheet is given, but the file is not a workbook.")
        if typed_columns := typed.read_typed_file(file):
            names = list(map(normalize_name, typed_columns.names)) if any(typed_columns.names) else None
            return Table(
                names,
                list(typed_columns.columns),
                typed_columns.row_report,
                options,
                is_typed=True,
                position_columns=typed_columns.position_columns,
            )
        if is_workbook:
            row_report = RowReport(file)
            return _build_table(
                workbook.read_workbook(file, row_report, options), row_report, options, ragged
            )
        text = decode_text(file.read_bytes())
        return parse_text_table(text, file, options, ragged, preprocess, file.suffix.lower())


def parse_text_table(
    text: str,
    file: Path,
    options: TableOptions | None = None,
    ragged: bool = False,
    preprocess: Callable[[str], str] | None = None,
    suffix: str = "",
    row_report: RowReport | None = None,
) -> Table:
    """Parse the delimited `text`, with the options of `read_table`.

    `file` only names the table in messages, and is never opened. The lowercase `suffix` hints at the format.
    """
    row_report, text = row_report or RowReport(file), normalize_text(text, file, suffix)
    source = parse_delimited(preprocess(text) if preprocess else text, row_report, options or TableOptions())
    return _build_table(source, row_report, options, ragged)


def _build_table(
    source: RowSource, row_report: RowReport, options: TableOptions | None, ragged: bool
) -> Table:
    """Collect the rows of `source` into a table, recording skipped rows in `row_report`."""
    names = source.header.names and list(map(normalize_name, source.header.names))
    columns, unterminated_column = collect_columns(
        source, row_report, ragged, include_option_hint=options is not None
    )
    while not (names or ragged) and len(columns) > 1 and not any(part.strip("\0 ") for part in columns[-1]):
        columns.pop()  # an empty column left by a trailing delimiter
    header_hint = " If the file has a header, give --header-row." if options and not names else ""
    if source.header.has_row_numbers:
        header_hint = f" {_ROW_NUMBERS_NOTE.capitalize()}"
        row_report.add_note(_ROW_NUMBERS_NOTE)
    return Table(
        names and names + [""] * (len(columns) - len(names)),
        list(columns),
        row_report,
        options,
        source.delimiter,
        descriptions=list(map(normalize_name, source.header.descriptions)),
        units=source.header.units,
        unterminated_column=unterminated_column,
        header_hint=header_hint,
    )
