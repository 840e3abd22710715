"""Parsing of delimited text: comment removal and delimiter detection."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from ...errors import BadInput
from .. import limits
from ..options import TableOptions
from ..row_report import RejectionReason, RowReport
from .body import MULTI_SPACE_DELIMITER, WHITESPACE_DELIMITER, RowSource
from .cells import MISSING_WORDS
from .geostatistics import parse_geoeas_header, strip_geosoft_records
from .header import HEADER_SEARCH_ROW_COUNT, HeaderRow, NumberedRow, find_header
from .splitting import LineReader, split_body, split_lines_leniently

# On equal scores, the earlier delimiter is selected.
_CANDIDATE_DELIMITERS = ("\t", ";", ",", "|", WHITESPACE_DELIMITER, MULTI_SPACE_DELIMITER)
_SPREADSHEET_ERROR_PATTERN = "|".join(
    re.escape(word) for word in sorted(MISSING_WORDS) if word.startswith("#")
)
_COMMENT_PATTERN = re.compile(rf"(?im)^[ \t]*(?!(?:{_SPREADSHEET_ERROR_PATTERN})(?![a-z]))(?:#+|%+|//)(.*)")
NumberedLine = tuple[int, str]  # its number, and its text
_MAX_SAMPLED_COMMENT_COUNT = 10_000
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")


def normalize_text(text: str, file: Path, suffix: str) -> str:
    """Return `text` with universal newlines and without NULs. `file` and its `suffix` are for errors."""
    if "\0" in text[:100]:
        hint = "Unpack it first" if suffix in _COMPRESSED_SUFFIXES else "Save it as CSV UTF-8 or as .xlsx"
        raise BadInput(f"{file}: this is not UTF-8 text: it has NUL bytes. {hint}.")
    if suffix in _JSON_LINES_SUFFIXES and text.lstrip().startswith(("{", "[")):
        raise BadInput(f"{file}: this is JSON, not a table. Save it as CSV UTF-8 or as .xlsx.")
    text = io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)
    # Concatenated files each have a byte order mark. "ï»¿" is UTF-8's, in a file that is not valid UTF-8.
    text = text.rstrip("\x1a\0").replace("\ufeff", "").replace("ï»¿", "")
    if "\0" in text:  # a power failure leaves runs of NUL bytes, which make a line malformed
        text = re.sub("\0+", "\ufffd", text)
    return strip_geosoft_records(text, suffix)


def parse_delimited(text: str, row_report: RowReport, options: TableOptions) -> RowSource:
    """Return the header and rows of `text`, detecting what `options` leaves unset.

    Skipped and malformed lines are recorded in `row_report`.
    """
    file = row_report.file
    line_count = text.count("\n") + 1
    limits.enforce_limit(file, line_count - 1, limits.MAX_ROW_COUNT, "lines")
    configured_header_row = options.header_row
    geoeas_header = configured_header_row is None and parse_geoeas_header(text, options.delimiter_character)
    text, comments = _strip_comments(text, configured_header_row)
    if geoeas_header:
        header, delimiter = geoeas_header
    else:
        header, delimiter = _detect_header_and_delimiter(file, text, comments, options)
        preamble_lines = islice(LineReader(file, text, 1), header.first_data_line - 1)
        header.report_preamble(split_lines_leniently(preamble_lines, 1, delimiter), row_report)
    row_report.skip_rows(
        RejectionReason.COMMENT, header.find_data_lines(_split_comments(comments, delimiter))
    )

    def reject_line(line: int, _text: str, error: csv.Error) -> None:
        if line == line_count > header.first_data_line and "end of data" in str(error):
            row_report.skip_rows(RejectionReason.TRUNCATED, [line])
        else:
            row_report.reject_malformed(
                line, f": a quotation mark is unmatched or a cell too long ({error})."
            )
            row_report.validate_malformed_rate(line_count)

    blocks = split_body(LineReader(file, text, header.first_data_line), delimiter, reject_line, header)
    return RowSource(header, blocks, delimiter, unterminated_line=None if text.endswith("\n") else line_count)


def _strip_comments(text: str, header_row: int | None) -> tuple[str, list[NumberedLine]]:
    """Return `text` with its comment lines emptied, which preserves line numbers, and the comments.

    A comment on line `header_row` loses only its prefix.
    """
    comments: list[NumberedLine] = []
    line_number, position = 1, 0

    def extract_comment(match: re.Match[str]) -> str:
        nonlocal line_number, position
        line_number, position = line_number + text.count("\n", position, match.start()), match.start()
        if line_number == header_row:
            return match[1]
        comments.append((line_number, match[1]))
        return ""

    if any(prefix[0] in text and prefix in text for prefix in ("#", "%", "//")):
        return _COMMENT_PATTERN.sub(extract_comment, text), comments
    return text, comments


def _detect_header_and_delimiter(
    file: Path, text: str, comments: list[NumberedLine], options: TableOptions
) -> tuple[HeaderRow, str]:
    """Return the header and the delimiter that give the best `SplitScore` on the first lines of `text`."""
    first_line_number = options.header_row or 1
    head_lines = _take_head_lines(LineReader(file, text, first_line_number))
    if options.header_row and not (head_lines and head_lines[0].strip()):
        raise BadInput(
            f"{file}: --header-row is {first_line_number}, but that line is empty or past the end."
        )
    head_comments = [comment for comment in comments if comment[0] < first_line_number + len(head_lines)][
        :_MAX_SAMPLED_COMMENT_COUNT
    ]
    candidates = []
    for delimiter in (options.delimiter_character,) if options.delimiter_character else _CANDIDATE_DELIMITERS:
        comment_rows = list(_split_comments(head_comments, delimiter))
        if header := find_header(
            split_lines_leniently(head_lines, first_line_number, delimiter), comment_rows, options.header_row
        ):
            candidates.append((header, delimiter))
    if not candidates:
        raise BadInput(
            f"{file}: the file holds no table, only empty lines or comments that begin with # or %."
        )
    # Prefer tabs: splitting at any whitespace would drop empty cells and split names.
    tab_candidates = [
        (header, delimiter)
        for header, delimiter in candidates
        if delimiter == "\t" and header.score.has_header
    ]
    return max(tab_candidates or candidates, key=lambda pair: pair[0].score)


def _take_head_lines(lines: Iterator[str]) -> list[str]:
    """Return enough of `lines` to search for the header, or fewer if they are long."""
    head_lines: list[str] = []
    filled_line_count = character_count = 0
    for line in lines:
        head_lines.append(line)
        filled_line_count += bool(line.strip(" \t\n,;"))
        character_count += len(line)
        if (
            filled_line_count >= HEADER_SEARCH_ROW_COUNT
            or (filled_line_count >= 30 and character_count > 50_000)
            or len(head_lines) > 10_000
        ):
            break
    return head_lines


def _split_comments(comments: Iterable[NumberedLine], delimiter: str) -> Iterator[NumberedRow]:
    """Return an iterator over `comments` as rows, split at `delimiter`."""
    return (row for line, text in comments for row in split_lines_leniently([text], line, delimiter))
