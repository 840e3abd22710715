"""The GeoEAS (GSLIB) and Geosoft XYZ formats: tables with special headers."""

import re
from collections import Counter

from .body import WHITESPACE_DELIMITER
from .cells import is_number
from .header import HeaderRow, SplitScore

# A title line, then the column count, optionally followed by grid dimensions.
_GEOEAS_HEADER_PATTERN = re.compile(r".*\n[ \t]*([1-9]\d{0,3})(?:[ \t]+[-+\d.eE]+)*[ \t,;]*\n")
_GEOSOFT_RECORD_PATTERN = r"(?im)^[ \t]*(?:line|tie|trend|base|test|random|special)[ \t]+[\w.:-]+[ \t]*$"


def parse_geoeas_header(text: str, delimiter: str | None) -> tuple[HeaderRow, str] | None:
    """Return the GeoEAS or GSLIB header of `text` and its `delimiter`, which None detects, if it has one.

    The header is a title, the column count, and one line per column with its name and description.
    """
    if not (match := _GEOEAS_HEADER_PATTERN.match(text)):
        return None
    column_count = int(match[1])
    lines = text[match.end() :].split("\n", column_count + 1)[: column_count + 1]
    if len(lines) <= column_count:
        return None
    column_lines = [line.rstrip(" \t,;").split() for line in lines[:-1]]  # a spreadsheet pads every line
    first_rows = {
        candidate: lines[-1].split(None if candidate == WHITESPACE_DELIMITER else candidate)
        for candidate in ([delimiter] if delimiter else [WHITESPACE_DELIMITER, ",", ";"])
    }
    delimiter, first_row = max(
        first_rows.items(), key=lambda item: (len(item[1]) == column_count, sum(map(is_number, item[1])))
    )
    if (
        len(first_row) != column_count
        or not any(map(is_number, first_row))
        or any(not words or is_number(words[0]) for words in column_lines)
    ):
        return None
    first_word_counts = Counter(words[0] for words in column_lines)
    descriptions = [" ".join(words) for words in column_lines]
    names = [
        words[0].rstrip(",:;") if first_word_counts[words[0]] == 1 else " ".join(words)
        for words in column_lines
    ]
    numeric_columns = [k for k, cell in enumerate(first_row) if is_number(cell)]
    first_data_line, score = column_count + 3, SplitScore(True, 0, 0)
    header = HeaderRow(
        names, column_count, first_data_line, score, numeric_columns, descriptions=descriptions
    )
    return header, delimiter


def strip_geosoft_records(text: str, suffix: str) -> str:
    """Return `text` without Geosoft XYZ's records, such as `Line 10`, and with its / comments as # comments.

    Other formats are returned unchanged. The file's `suffix` is one of three indicators, of which two must
    match.
    """
    indicators = (suffix == ".xyz", text.startswith("/"), re.search(_GEOSOFT_RECORD_PATTERN, text[:10_000]))
    if sum(map(bool, indicators)) < 2:
        return text
    return re.sub(r"(?m)^/", "#", re.sub(_GEOSOFT_RECORD_PATTERN, "", text))
