"""Classification and parsing of cells: numbers in various locales, missing-value markers and text."""

import re
from array import array
from collections.abc import Callable, Sequence
from itertools import compress, filterfalse, islice

import msgspec
import numpy as np
from numpy.typing import NDArray

from .columns import CELL_SEPARATOR, Column, TextColumn, iter_chunks, iter_raw_cells, sample_raw_cells

AmbiguityErrorFactory = Callable[[int, int, str], Exception]  # takes a row, a column and the cell
# JSON's numbers are a subset of Python's, and msgspec rounds them correctly at several times `float`'s speed.
_decode_numbers = msgspec.json.Decoder(list[float], strict=False).decode
_MSGPACK_FLOAT = np.dtype([("tag", "u1"), ("value", ">f8")])
_MAX_REPLACED_COUNT = 4  # spellings of a missing cell, each of which costs two passes over a chunk
MISSING_WORDS = frozenset(
    {"", "-", "--", "---", "—", "?", ".", "*"}
    | {"na", "n/a", "n.a.", "n.a", "<na>", "nan", "-nan", "null", "none", "nil", "\\n"}
    | {"miss", "missing", "nd", "n/d", "n.d.", "nodata", "no data", "not available", "unknown"}
    | {"#n/a", "#na", "#nv", "#div/0!", "#value!", "#num!", "#null!", "#ref!"}
)

_ASCII_REPLACEMENTS = dict(zip("−–‐‑\xa0\u202f\u2009’－＋．，", "----   '-+.,", strict=True))
_ASCII_REPLACEMENTS |= {"\u200b": "", "\u200e": "", "\u200f": "", "\ufeff": ""}
_UNGROUPED_NUMBER_PATTERN = r"(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eEdD][-+]?\d+)?"
_NUMBER_PATTERN = re.compile(
    rf"[-+]?(?:{_UNGROUPED_NUMBER_PATTERN}|[1-9]\d{{0,2}}([.,' ])\d{{3}}(?:\1\d{{3}})*(?:(?!\1)[.,]\d+)?)"
)
# Matches cells such as (1.5), <0.1 and 12 mm.
_QUANTITY_PATTERN = re.compile(r"[(<>~$€£]?\s?[-+]?\d+(?:[.,]\d+)?\s?\D{0,5}")
_GROUPED_NUMBER_TEMPLATE = r"[-+]?[1-9]\d{{0,2}}(?:{0}\d{{3}})+"
_ANGLE_COMPONENT_PATTERN = r"(\d+(?:[.,]\d+)?)"
_ANGLE_PATTERN = re.compile(
    rf"([-+NSEW]?) ?{_ANGLE_COMPONENT_PATTERN} ?(?:(?:[°º˚d:]|deg| |-(?=\d)) ?"
    rf"(?:{_ANGLE_COMPONENT_PATTERN} ?(?:(?:['′m: ]|-(?=\d)) ?"
    rf"(?:{_ANGLE_COMPONENT_PATTERN} ?(?:[\"″”s]|'')?)?)?)?)? ?([NSEW]?)"
)


def is_missing(cell: str) -> bool:
    """Return whether `cell` is empty or a missing-value marker, such as NA."""
    return _normalize_characters(cell).strip().lower() in MISSING_WORDS


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number, with either decimal separator and any thousands separators."""
    cell = _normalize_characters(cell).strip()
    return bool(_NUMBER_PATTERN.fullmatch(cell)) and not cell.endswith(",")


def is_word(cell: str) -> bool:
    """Return whether `cell` is neither a number nor missing."""
    return not is_number(cell) and not is_missing(cell)


def is_numeric_column(column: Column) -> bool:
    """Return whether over a quarter of the sampled non-missing cells of `column` look numeric.

    The threshold is low so that a column of malformed numbers is reported, rather than treated as text.
    """
    if isinstance(column, np.ndarray):
        return not np.isnan(column).all()
    sampled_cells = list(islice(filterfalse(is_missing, iter_raw_cells(column)), 30))
    sampled_cells += filterfalse(is_missing, sample_raw_cells(column, 30))
    numeric_cells = [
        cell for cell in sampled_cells if is_number(cell) or _QUANTITY_PATTERN.fullmatch(cell.strip())
    ]
    return len(numeric_cells) * 4 > len(sampled_cells)


def _normalize_characters(text: str) -> str:
    """Return `text` with Unicode signs and spaces replaced by ASCII, and zero-width characters removed."""
    if not text.isascii():
        for homoglyph, replacement in _ASCII_REPLACEMENTS.items():
            text = text.replace(homoglyph, replacement)
    return text


def parse_floats(
    column: TextColumn, missing_words: frozenset[str], hemisphere_letters: str, out: NDArray[np.float64]
) -> None:
    """Parse `column` into `out`. A missing cell or one of `missing_words` is NaN, an invalid one infinite.

    `hemisphere_letters` is "NS" or "EW" to also parse angles, or else empty.
    """
    # Python would read 1_2 as 12.
    chunks = (_normalize_characters(chunk).replace("_", "!") for chunk in iter_chunks(column))
    missing_words = MISSING_WORDS | {word.replace("_", "!") for word in missing_words}
    row_index = 0
    missing_cells: list[str] = []  # the spellings so far, which later chunks have replaced by "nan"
    has_infinity_words = not missing_words.isdisjoint(("inf", "-inf"))
    for chunk in chunks:
        # A comma or a quotation mark in a cell must not be JSON. The zeros put every cell between commas.
        text = f"[0\0{chunk}\0 0]".replace(",", "_").replace('"', "_").encode()
        data = np.frombuffer(text, np.uint8)
        text = (data + (data == 0).view(np.uint8) * ord(",")).tobytes()  # faster than `replace`
        for cell in missing_cells * 2:  # twice, since adjacent cells share a separator
            text = text.replace(f",{cell},".encode(), b',"nan",')
        try:
            packed = msgspec.msgpack.encode(numbers := _decode_numbers(text))  # faster than np.array
            offset = len(packed) - _MSGPACK_FLOAT.itemsize * len(numbers)
            values = np.frombuffer(packed, _MSGPACK_FLOAT, offset=offset)["value"][1:-1]
        except msgspec.DecodeError:
            cells = chunk.split(CELL_SEPARATOR)
            values = _parse_float_cells(cells, missing_words, hemisphere_letters)
            spellings = (cell for cell in compress(cells, np.isnan(values).tolist()) if "," not in cell)
            missing_cells = list(dict.fromkeys(spellings))[:_MAX_REPLACED_COUNT]
        if has_infinity_words:
            is_missing_word = [cell.strip().lower() in missing_words for cell in chunk.split(CELL_SEPARATOR)]
            values = np.where(is_missing_word, np.nan, values)
        out[row_index : row_index + len(values)] = values
        row_index += len(values)


def _parse_float_cells(
    cells: list[str], missing_words: frozenset[str], hemisphere_letters: str
) -> NDArray[np.float64]:
    """Parse `cells` as `parse_floats` does, one at a time."""
    values = array("d")
    remaining_cells = iter(cells)
    while len(values) < len(cells):
        try:
            values.extend(map(float, remaining_cells))
        except ValueError:
            cell = cells[len(values)].strip()
            if cell.lower() in missing_words:
                values.append(np.nan)
            elif is_number(cell) and cell.count(".") < 2 and "," not in cell:
                values.append(float(re.sub("[ ']", "", cell).lower().replace("d", "e")))
            else:
                values.append(_parse_angle(cell, hemisphere_letters) if hemisphere_letters else np.inf)
    return np.array(values)


def _parse_angle(cell: str, hemisphere_letters: str) -> float:
    """Return `cell` in decimal degrees, or infinity if it is invalid.

    It has degrees, optional minutes and seconds, and optionally a sign or one of `hemisphere_letters`.
    """
    if not (match := _ANGLE_PATTERN.fullmatch(cell)):
        return np.inf
    prefix, *components, suffix = match.groups()
    parts = [float(part.replace(",", ".")) for part in components if part]
    if prefix + suffix not in ("", "+", "-", *hemisphere_letters) or max(parts[1:], default=0) > 60:
        return np.inf
    if any(part % 1 for part in parts[:-1]):
        return np.inf
    magnitude = sum(part / 60**k for k, part in enumerate(parts))
    return -magnitude if prefix + suffix in ("-", hemisphere_letters[1]) else magnitude


def _search_cells(pattern: str, column: str) -> re.Match[str] | None:
    """Return the match of the first cell of `column` that fully matches `pattern`, or None."""
    return re.search(rf"\0\s*+({pattern})\s*+(?=\0)", f"\0{column}\0")


def _implies_decimal_separator(separator: str, column: str) -> bool:
    """Return whether a cell of `column` is valid only with `separator` as the decimal separator.

    For example, both 10,5 and 1.234.567 imply the comma.
    """
    decimal_pattern, grouping_pattern = re.escape(separator), re.escape("," if separator == "." else ".")
    ambiguous_pattern = rf"[-+]?[1-9]\d{{0,2}}{decimal_pattern}\d{{3}}\s*\0"
    fraction_pattern = rf"(?!{ambiguous_pattern})[-+]?[\d' ]*+{decimal_pattern}\d+(?:[eEdD][-+]?\d+)?"
    grouped_pattern = (
        _GROUPED_NUMBER_TEMPLATE.format(grouping_pattern)
        + rf"(?:{grouping_pattern}\d{{3}}|{decimal_pattern}\d+)"
    )
    return (separator in column or _has_repeated_thousands_separator(column)) and bool(
        _search_cells(f"{fraction_pattern}|{grouped_pattern}", column)
    )


def _has_repeated_thousands_separator(column: str) -> bool:
    """Return whether `column` has three digits between two points or between two commas."""
    for chunk in iter_chunks(column):
        for separator in filter(chunk.__contains__, ".,"):  # vectorized, since a regex stops at every point
            data = np.frombuffer(chunk.encode(), np.uint8)
            is_separator = data == ord(separator)
            if (is_pair := is_separator[:-4] & is_separator[4:]).any():
                groups = data[np.flatnonzero(is_pair)[:, None] + [1, 2, 3]]
                if np.strings.isdigit(groups.view("S1")).all(axis=1).any():
                    return True
    return False


def normalize_decimal_separators(
    text_columns: Sequence[TextColumn],
    configured_separator: str | None,
    is_semicolon_delimited: bool,
    create_ambiguity_error: AmbiguityErrorFactory,
) -> Sequence[TextColumn]:
    """Return `text_columns` with decimal commas as points and without thousands separators.

    Without `configured_separator`, the meaning of 1,234 is inferred from the other cells. If
    `is_semicolon_delimited`, 1.234 is ambiguous too. An unresolved cell raises the error from
    `create_ambiguity_error`.
    """
    chunks = (_normalize_characters(chunk) for column in text_columns for chunk in iter_chunks(column))
    if not (configured_separator or is_semicolon_delimited) and not any(
        "," in chunk or _has_repeated_thousands_separator(chunk) for chunk in chunks
    ):
        return text_columns
    columns = [_normalize_characters(CELL_SEPARATOR.join(iter_chunks(column))) for column in text_columns]
    if configured_separator:
        return [_normalize_column_decimals(column, {configured_separator}) for column in columns]
    column_separators = [
        {separator for separator in ".," if _implies_decimal_separator(separator, column)}
        for column in columns
    ]
    table_separators = set().union(*column_separators)
    normalized_columns = []
    for index, (column, decimal_separators) in enumerate(zip(columns, column_separators, strict=True)):
        # Other columns can imply the decimal separator, but must not turn a GPS's 48.123 into 48123.
        is_ambiguous = (
            "." in column if table_separators == {","} else is_semicolon_delimited and "," in column
        )
        if not decimal_separators and not is_ambiguous:
            decimal_separators = table_separators
        if len(decimal_separators) != 1 and (match := _search_cells(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", column)):
            raise create_ambiguity_error(column.count(CELL_SEPARATOR, 0, match.start()), index, match[1])
        normalized_columns.append(_normalize_column_decimals(column, decimal_separators))
    return normalized_columns


def _normalize_column_decimals(column: str, decimal_separators: set[str]) -> str:
    """Return `column` in decimal-point notation, given its possible `decimal_separators`."""
    if "," not in column and "," not in decimal_separators:
        return column
    if decimal_separators == {","} and "." not in column:
        return column.replace(",", ".")
    return CELL_SEPARATOR.join(
        _normalize_cell_decimals(cell, decimal_separators) for cell in column.split(CELL_SEPARATOR)
    )


def _normalize_cell_decimals(cell: str, decimal_separators: set[str]) -> str:
    """Return `cell` in decimal-point notation, given its column's possible `decimal_separators`."""
    if not is_number(cell):
        return cell
    if len(decimal_separators) == 1:
        (decimal_separator,) = decimal_separators
    else:
        decimal_separator = "," if _implies_decimal_separator(",", cell) else "."
    thousands_separator = "," if decimal_separator == "." else "."
    if thousands_separator in cell and not re.fullmatch(
        rf"{_GROUPED_NUMBER_TEMPLATE.format(f'[{thousands_separator}]')}(?:[{decimal_separator}]\d+)?",
        cell.strip(),
    ):
        return f"{cell}?"  # with a decimal comma, 3.5 must fail to parse rather than become 35
    return cell.replace(thousands_separator, "").replace(",", ".")
