"""Serialization of in-memory tables, such as data frames, to and from an .npz file.

The file holds `names`, then `column1`, `column2` and so on. Numbers are float64, with NaN for missing.
Text, the names included, is the UTF-8 bytes of its cells joined by NUL.
"""

import datetime
import decimal
import math
import numbers
import uuid
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import BadInput
from ...files import decode_text
from .. import limits
from .columns import CELL_SEPARATOR
from .npz_archive import load_array, open_archive, read_array_header

type TypedColumn = str | NDArray[np.float64]

NUMERIC_TYPES = (numbers.Real, decimal.Decimal, np.bool_)
TEXT_TYPES = (str, uuid.UUID, datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
_MAX_EXACT_INTEGER = 2**53  # above it, float64 cannot distinguish consecutive IDs
_ACCEPTED_TYPES_DESCRIPTION = (
    "a data frame, a mapping of columns, a structured array, a 2-D array or a list of rows"
)


def save_columns(path: Path, data: object) -> None:
    """Write `data`, a data frame, a mapping of columns, an array or a list of rows, to `path`.

    Equal data give equal bytes.
    """
    named_columns = _extract_named_columns(data)
    if not named_columns:
        raise BadInput("The data have no columns.")
    limits.enforce_limit("The data", len(named_columns), limits.MAX_COLUMN_COUNT, "columns")
    names = [name.replace(CELL_SEPARATOR, "") for name, _ in named_columns]
    labels = [name or f"column{k + 1}" for k, name in enumerate(names)]
    arrays = [_to_array(cells, label) for (_, cells), label in zip(named_columns, labels, strict=True)]
    row_count = len(arrays[0])
    for label, array in zip(labels, arrays, strict=True):
        if len(array) != row_count:
            raise BadInput(f"Column {label!r} has {len(array):,} rows, but {labels[0]!r} has {row_count:,}.")
    if not row_count:
        raise BadInput("The data have no rows.")
    limits.validate_table_size("The data", row_count, len(arrays))
    columns = [to_column(array, f"Column {label!r}") for array, label in zip(arrays, labels, strict=True)]
    members: dict[str, Any] = {"names": _encode_column(CELL_SEPARATOR.join(names))}
    members |= {f"column{k + 1}": _encode_column(column) for k, column in enumerate(columns)}
    limits.enforce_limit(
        "The data", sum(part.nbytes for part in members.values()), limits.MAX_FILE_BYTES, "bytes"
    )
    try:
        with path.open("wb") as stream:
            np.savez(stream, **members)
    except OSError as error:
        raise BadInput(f"{path}: cannot be written: {error.strerror}.") from error


def read_columns(file: Path) -> tuple[list[str], list[TypedColumn], int]:
    """Return the column names, which may be empty, the columns and the row count of the .npz `file`."""
    with open_archive(file, "Save the table again, or as CSV.") as archive:
        if "names.npy" not in archive.namelist():
            raise BadInput(f"{file}: this .npz file holds arrays, but no table. Save the table as CSV.")
        column_count = len(archive.namelist()) - 1
        limits.enforce_limit(file, column_count, limits.MAX_COLUMN_COUNT, "columns")
        members = ["names", *(f"column{k + 1}" for k in range(column_count))]
        byte_count = sum(_read_declared_bytes(archive, member) for member in members)
        limits.enforce_limit(file, byte_count, limits.MAX_FILE_BYTES, "bytes unpacked")
        names, *columns = (_decode_column(load_array(archive, member)) for member in members)
        lengths = {part.count(CELL_SEPARATOR) + 1 if isinstance(part, str) else len(part) for part in columns}
        if not isinstance(names, str) or names.count(CELL_SEPARATOR) + 1 != column_count or len(lengths) != 1:
            raise ValueError("its names and columns do not match")
    (row_count,) = lengths
    limits.validate_table_size(file, row_count, column_count)
    return names.split(CELL_SEPARATOR), columns, row_count


def to_column(array: NDArray[Any], location: str) -> TypedColumn:
    """Return `array` as float64 if every non-missing cell is numeric, else text. Errors cite `location`."""
    if array.dtype.kind in "fb" or (
        array.dtype.kind in "iu"
        and -_MAX_EXACT_INTEGER <= array.min(initial=0) <= array.max(initial=0) <= _MAX_EXACT_INTEGER
    ):
        return array.astype(np.float64)
    if array.dtype.kind in "mM":
        # `astype(str)` would truncate a duration to 21 characters.
        texts = map(str, array) if array.dtype.kind == "m" else array.astype(str).tolist()
        return CELL_SEPARATOR.join(texts).replace("NaT", "")
    cells = array.tolist()
    cell_types = set(map(type, cells))
    null_types = {
        cell_type for cell_type in cell_types if cell_type.__name__ in ("NoneType", "NAType", "NaTType")
    }
    valid_types = (*NUMERIC_TYPES, *TEXT_TYPES, *null_types)
    if not all(issubclass(cell_type, valid_types) for cell_type in cell_types):
        index = next(k for k, cell in enumerate(cells) if not isinstance(cell, valid_types))
        raise BadInput(
            f"{location}, row {index + 1}: a cell must be a real number, text or a time, "
            f"not {type(cells[index]).__name__}."
        )
    cells = [math.nan if type(cell) in null_types else cell for cell in cells]
    if not any(issubclass(cell_type, TEXT_TYPES) for cell_type in cell_types - null_types) and not any(
        isinstance(cell, int) and abs(cell) > _MAX_EXACT_INTEGER for cell in cells
    ):
        return np.array(cells, dtype=np.float64)
    return CELL_SEPARATOR.join(
        "" if cell != cell else str(cell).replace(CELL_SEPARATOR, "") for cell in cells
    )


def _extract_named_columns(data: Any) -> list[tuple[str, Any]]:
    """Return the (name, cells) pairs of `data`, with an empty name for an unnamed column."""
    if hasattr(data, "iloc") and hasattr(data, "columns"):  # pandas
        index_columns = [
            (str(name), data.index.get_level_values(level))
            for level, name in enumerate(data.index.names)
            if name is not None and name not in list(data.columns)
        ]
        return index_columns + _label_columns(
            list(data.columns), (data.iloc[:, k] for k in range(data.shape[1]))
        )
    if hasattr(data, "get_columns"):  # polars, whose default labels are column_0, column_1, …
        has_default_labels = data.columns == [f"column_{k}" for k in range(data.width)]
        return _label_columns(range(data.width) if has_default_labels else data.columns, data.get_columns())
    if isinstance(data, Mapping):
        return _label_columns(list(data), data.values())
    if isinstance(data, np.ndarray) and data.dtype.names:
        return [(name, data[name]) for name in data.dtype.names]
    if isinstance(data, np.ndarray):
        if data.ndim != 2:
            raise BadInput(f"The data have shape {data.shape}, but a table has rows and columns.")
        return [
            ("", column)
            for column in np.ma.asarray(data.view(np.ndarray) if isinstance(data, np.matrix) else data).T
        ]
    if isinstance(data, list | tuple):
        return _transpose_rows(data)
    raise BadInput(f"The data must be {_ACCEPTED_TYPES_DESCRIPTION}, not {type(data).__name__}.")


def _label_columns(labels: Sequence[object], columns: Iterable[object]) -> list[tuple[str, Any]]:
    """Pair `columns` with `labels` as text. The default labels 0, 1, 2, … become empty names."""
    has_default_labels = list(labels) == list(range(len(labels)))
    names = (
        "_".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)
        for label in labels
    )
    return [("" if has_default_labels else name, column) for name, column in zip(names, columns, strict=True)]


def _transpose_rows(rows: Sequence[Any]) -> list[tuple[str, Any]]:
    """Return the (name, cells) pairs of `rows`, which are mappings or sequences of equal length."""
    if not rows:
        raise BadInput("The data have no rows.")
    if all(isinstance(row, Mapping) for row in rows):
        keys = list(dict.fromkeys(key for row in rows for key in row))
        return _label_columns(keys, ([row.get(key) for row in rows] for key in keys))
    for row_number, row in enumerate(rows, 1):
        if not (isinstance(row, list | tuple) or (isinstance(row, np.ndarray) and row.ndim == 1)):
            raise BadInput(f"Row {row_number} of the data must be a list of cells, not {type(row).__name__}.")
        if len(row) != len(rows[0]):
            raise BadInput(
                f"Row {row_number} of the data has {len(row)} cells, but row 1 has {len(rows[0])}."
            )
    return _label_columns(getattr(rows[0], "_fields", range(len(rows[0]))), zip(*rows, strict=True))


def _to_array(cells: Any, label: str) -> NDArray[Any]:
    """Return the `cells` of the column `label` as a 1-D array, with NaN for masked cells."""
    if isinstance(cells, list | tuple | range):
        return np.fromiter(cells, dtype=object)  # np.array would turn [1.5, "a", nan] into text
    array = np.asarray(cells)
    if array.ndim != 1:
        raise BadInput(f"Column {label!r} must be a sequence with one cell for each row.")
    if np.ma.is_masked(cells):
        array = np.where(cells.mask, np.nan, np.fromiter(array, dtype=object))
    return np.fromiter(map(cache(decode_text), array), object) if array.dtype.kind == "S" else array


def _encode_column(column: TypedColumn) -> NDArray[Any]:
    """Return `column` as an array to store: UTF-8 bytes for text, else float64."""
    if isinstance(column, str):
        return np.frombuffer(column.encode(errors="backslashreplace"), dtype=np.uint8)
    return np.where(np.isnan(column), np.nan, column)  # canonical NaN, so equal data give equal bytes


def _decode_column(array: NDArray[Any]) -> TypedColumn:
    """Return the column that `_encode_column` stored as `array`."""
    return array.tobytes().decode() if array.dtype == np.uint8 else array


def _read_declared_bytes(archive: zipfile.ZipFile, member: str) -> int:
    """Return the byte size that the header of `member` in `archive` declares, and validate its dtype."""
    shape, dtype = read_array_header(archive, member)
    if len(shape) != 1 or shape[0] < 0 or dtype not in (np.dtype(np.uint8), np.dtype(np.float64)):
        raise ValueError(f"{member} is neither a column of float64 nor text")
    return shape[0] * dtype.itemsize
