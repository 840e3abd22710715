"""The reader of Excel and LibreOffice workbooks."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from itertools import filterfalse, islice
from pathlib import Path

lazy from python_calamine import CalamineWorkbook, SheetVisibleEnum

from ...errors import BadInput, format_suggestion
from .. import limits
from ..column_names import escape_control_characters
from ..options import TableOptions
from ..row_report import RejectionReason, RowReport
from .body import RowSource, batch_rows
from .header import HEADER_SEARCH_ROW_COUNT, NumberedRow, find_header

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
Sheet = Sequence[Sequence[object]]


def is_workbook(file: Path) -> bool:
    """Return whether `file` is a workbook. An .xls may be an instrument's text, so check its magic bytes."""
    if file.suffix.lower() != ".xls":
        return file.suffix.lower() in WORKBOOK_SUFFIXES
    with file.open("rb") as stream:
        return stream.read(2) in (b"\xd0\xcf", b"PK")


def read_workbook(file: Path, row_report: RowReport, options: TableOptions | None) -> RowSource:
    """Return the rows of the workbook `file`, recording skipped rows in `row_report`.

    The sheet is `options.sheet`, or else the first visible one with named numeric columns, or else the first
    non-empty one.
    """
    effective_options = options or TableOptions()
    decimal_separator = effective_options.decimal or "."
    first_line_number = effective_options.header_row or 1
    candidates = []
    for name, sheet in _iter_sheets(file, effective_options.sheet):
        head_rows = list(
            islice(
                filterfalse(_is_comment, _iter_rows(sheet, first_line_number, decimal_separator)),
                HEADER_SEARCH_ROW_COUNT,
            )
        )
        if header := find_header(head_rows, configured_header_row=effective_options.header_row):
            candidates.append((name, sheet, header))
            if sum(header.score.has_header for *_, header in candidates) == 2:
                break
    if not candidates:
        range_text = f" from row {first_line_number} on" if effective_options.header_row else ""
        container = "sheet" if effective_options.sheet else "workbook"
        raise BadInput(f"{row_report.file}: the {container} is empty{range_text}.")
    (name, sheet, header), *other_candidates = [
        entry for entry in candidates if entry[2].score.has_header
    ] or candidates[:1]
    for other_name, *_ in other_candidates:
        hint = f" To read it, add --sheet {other_name!r}." if options else ""
        row_report.add_note(f"sheet {name!r} was read, but {other_name!r} holds a table too.{hint}")
    header.report_preamble(_iter_rows(sheet[: header.first_data_line - 1], 1, decimal_separator), row_report)

    def iter_data_rows() -> Iterator[NumberedRow]:
        for row in _iter_rows(sheet, header.first_data_line, decimal_separator):
            if not _is_comment(row):
                yield row
            elif header.matches_data_row([row[1][0][2:], *row[1][1:]]):
                row_report.skip_rows(RejectionReason.COMMENT, [row[0]])

    return RowSource(header, batch_rows(iter_data_rows()))


def _is_comment(row: NumberedRow) -> bool:
    """Return whether the first cell of `row` starts with `# `."""
    return bool(row[1]) and row[1][0].startswith("# ")


def _iter_sheets(file: Path, requested_sheet: str | None) -> Iterator[tuple[str, Sheet]]:
    """Yield the name and cells of `requested_sheet` in `file`, or of each visible sheet if that is None."""
    with limits.convert_parser_errors(file, f"{file.suffix} workbook"):
        if zipfile.is_zipfile(file):  # the older .xls holds at most 65,536 × 256 cells
            _validate_workbook_size(file)
        with CalamineWorkbook.from_path(file) as workbook:
            names = [
                metadata.name
                for metadata in workbook.sheets_metadata
                if metadata.visible == SheetVisibleEnum.Visible
            ]
            for name in (
                names
                if requested_sheet is None
                else [_find_sheet(file, workbook.sheet_names, requested_sheet)]
            ):
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
                yield name, sheet.to_python(skip_empty_area=False)


def _find_sheet(file: Path, names: list[str], requested_sheet: str) -> str:
    """Return the entry of `names` that `requested_sheet` gives by case-insensitive name or 1-based index."""
    names_by_key = {str(k): name for k, name in enumerate(names, 1)} | {
        name.casefold(): name for name in names
    }
    if requested_sheet.casefold() not in names_by_key:
        suggestion = format_suggestion(requested_sheet, map(escape_control_characters, names))
        raise BadInput(f"{file}: there is no sheet {requested_sheet!r}. {suggestion}")
    return names_by_key[requested_sheet.casefold()]


def _validate_workbook_size(file: Path) -> None:
    """Raise `BadInput` if `file` has too many decompressed bytes or cells.

    Calamine allocates each sheet's entire bounding rectangle, however sparse it is.
    """
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        limits.enforce_limit(
            file, sum(member.file_size for member in members), limits.MAX_FILE_BYTES, "bytes unpacked"
        )
        for member in members:
            if "worksheets/" in member.filename or member.filename == "content.xml":
                count_cells = _count_ods_cells if member.filename == "content.xml" else _count_xlsx_cells
                cell_count = count_cells(archive.read(member))
                limits.enforce_limit(
                    file, cell_count, limits.MAX_WORKBOOK_CELL_COUNT, "cells out to the farthest one"
                )


def _count_xlsx_cells(xml: bytes) -> int:
    """Return the number of cells in the bounding rectangle of the worksheet `xml`."""
    letters = set(re.findall(rb" r=[\"']([A-Za-z]+)\d", xml))
    row_count = max(map(int, set(re.findall(rb" r=[\"'][A-Za-z]*(\d+)", xml))), default=0)
    return row_count * max(map(_parse_column_letters, letters), default=0)


def _count_ods_cells(xml: bytes) -> int:
    """Return the total size of the bounding rectangles of all sheets in `xml`, which calamine loads together.

    One element may represent many repeated rows or cells.
    """
    cell_count = row_number = column_number = row_count = column_count = 0
    for match in re.finditer(rb"<table:(table|table-row|(?:covered-)?table-cell)(?=[\s/>])([^<>]*)", xml):
        repeat_match = re.search(rb"-repeated=.(\d{1,18})", match[2])
        repeat_count = int(repeat_match[1]) if repeat_match else 1
        if match[1] == b"table":
            cell_count, row_number, row_count, column_count = cell_count + row_count * column_count, 0, 0, 0
        elif match[1] == b"table-row":
            row_number, column_number = row_number + repeat_count, 0
        else:
            column_number += repeat_count
            if b"value" in match[2]:
                row_count, column_count = row_number, max(column_count, column_number)
    return cell_count + row_count * column_count


def _parse_column_letters(letters: bytes) -> int:
    """Return the 1-based index of the spreadsheet column `letters`, such as 27 for AA."""
    return sum((letter - 64) * 26**exponent for exponent, letter in enumerate(reversed(letters[:8].upper())))


def _iter_rows(sheet: Sheet, first_line_number: int, decimal_separator: str) -> Iterator[NumberedRow]:
    """Yield the numbered rows of `sheet` as text, starting at `first_line_number`."""
    for line_number, row in enumerate(sheet[first_line_number - 1 :], first_line_number):
        yield line_number, [_format_cell(cell, decimal_separator) for cell in row]


def _format_cell(cell: object, decimal_separator: str) -> str:
    """Return `cell` as text. Floats are written with `decimal_separator`, to match the sheet's text cells."""
    if not isinstance(cell, float):
        return str(cell).replace("\0", "")
    return repr(cell).removesuffix(".0").replace(".", decimal_separator)
