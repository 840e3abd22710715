"""CSV output that round-trips exactly and is safe against spreadsheet formula injection."""

import codecs
import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..files import open_atomic

_FORMULA_PREFIX_PATTERN = re.compile(r"[\t\r\n]|\s*[-+=@＝＋－＠]")
_SIGNED_NUMBER_PATTERN = re.compile(r"[-+](?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_BATCH_ROW_COUNT = 10_000


def write_csv(
    path: Path, header: Sequence[str] | None, rows: Iterable[Iterable[object]] | NDArray[Any]
) -> None:
    """Atomically write `header` and `rows` to `path`, or append `rows` if `header` is None.

    Floats keep full precision, None becomes an empty cell, and formula-like text is prefixed with an
    apostrophe.
    """
    with open_atomic(path, append=header is None) as file:
        stream = codecs.getwriter("utf-8")(file, "backslashreplace")
        writer = csv.writer(stream, lineterminator="\n")
        if header is not None:
            writer.writerow(map(_escape_formula, header))
        if isinstance(rows, np.ndarray) and rows.dtype.kind in "fiu":
            row_format = ",".join(["%r"] * rows.shape[1]) + "\n"
            for row_offset in range(0, len(rows), _BATCH_ROW_COUNT):
                batch = rows[row_offset : row_offset + _BATCH_ROW_COUNT]
                stream.write(row_format * len(batch) % tuple(batch.ravel().tolist()))
        else:
            writer.writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: object) -> object:
    """Return `cell`, prefixed with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if isinstance(cell, np.generic):
        cell = cell.item()
    if cell is None or isinstance(cell, int | float):
        return cell
    text = re.sub(r"\r\n?", "\n", str(cell))  # csv would leave a lone \r unquoted, to start a new row
    return (
        f"'{text}"
        if _FORMULA_PREFIX_PATTERN.match(text) and not _SIGNED_NUMBER_PATTERN.fullmatch(text)
        else text
    )
