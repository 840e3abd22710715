"""Finds the headers in a log by each line's own cells, so that no invalid line affects the result."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ....files import decode_text

_DELIMITERS = "\t;|,"  # by precedence, since a comma may be a decimal mark
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?")
_MIN_COLUMN_COUNT = 3  # x, y and the value
_MAX_SECTION_COUNT = 20  # each costs a pass over the lines


class Section(NamedTuple):
    """A line that may be a header, and the well-formed rows below it."""

    header: bytes
    rows: list[bytes]
    is_last: bool
    """Whether no later header replaces it."""


def split_names(line: bytes) -> list[str]:
    """Return the case-folded cells of `line`, or no cells if it is a comment or has a number."""
    names = _split_cells(line, _find_delimiter(line))
    return [] if not names or names[0].startswith("#") or any(map(_NUMBER.fullmatch, names)) else names


def find_second_header(lines: list[bytes], previous_header: list[bytes]) -> int | None:
    """Return the index of the first header that is below a row of `lines`, and changes their columns."""
    headers: list[list[str]] = []
    has_row = False
    for index, line in enumerate(lines):
        if not (names := split_names(line)):
            has_row |= line.lstrip()[:1] not in b"#"
        elif not has_row:
            headers.append(names)
        elif names not in (headers := headers or list(map(split_names, previous_header))) and any(
            _is_replacement(names, header) for header in headers
        ):
            return index
    return None


def iter_sections(lines: list[bytes]) -> Iterator[Section]:
    """Yield the section of each distinct line of `lines` that may be a header, in order."""
    line_names = list(map(split_names, lines))
    headers = {
        line: names for line, names in zip(lines, line_names, strict=True) if len(names) >= _MIN_COLUMN_COUNT
    }
    for header, names in list(headers.items())[:_MAX_SECTION_COUNT]:
        rows, is_current, delimiter = [], False, _find_delimiter(header)
        for line, other_names in zip(lines, line_names, strict=True):
            if other_names:
                is_current = other_names == names or (is_current and not _is_replacement(other_names, names))
            elif is_current and _is_well_formed(_split_cells(line, delimiter), len(names)):
                rows.append(line)
        yield Section(header, rows, is_current)


def _is_well_formed(cells: list[str], column_count: int) -> bool:
    number_count = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    return len(cells) == column_count and number_count >= _MIN_COLUMN_COUNT


def _is_replacement(names: list[str], header_names: list[str]) -> bool:
    """Return whether `names` share at least two names with `header_names`, as those of x and y."""
    return len({*names} & {*header_names}) > 1


def _find_delimiter(line: bytes) -> str | None:
    """Return the delimiter of `line`, or None for white space."""
    return next((delimiter for delimiter in _DELIMITERS if delimiter.encode() in line), None)


def _split_cells(line: bytes, delimiter: str | None) -> list[str]:
    text = decode_text(line).casefold().strip("\r\n")
    return [cell.strip(' "') for cell in text.split(delimiter)]
