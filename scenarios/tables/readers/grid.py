"""The reader of a raster stored as a headerless numeric matrix, in text or in a workbook."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..formats.cells import is_word
from ..formats.table import read_table
from ..inference.row_validation import parse_columns_strictly
from ..inference.sentinels import detect_sentinels
from ..row_report import ColumnRoles, InputReport


def read_grid(file: Path) -> tuple[NDArray[np.float64], InputReport] | None:
    """Return the raster in `file`, with NaN for missing cells and sentinels, and its input report.

    Returns None if `file` has a header, text, fewer than two rows, or at most three columns (x, y and a
    value).
    """
    table = read_table(file)
    columns = range(len(table.columns))
    if table.header is not None or len(columns) <= 3 or len(table.line_numbers) < 2:
        return None
    if any(is_word(table.get_head_and_tail(column, 1)[1][0]) for column in columns):
        return None
    cells = parse_columns_strictly(table, columns)[table.row_report.keep_mask]
    sentinels = detect_sentinels(cells.ravel(), is_reading=True).confirmed
    cells[np.isin(cells, sentinels)] = np.nan
    table.row_report.add_note(
        f"it has no header, and was read as a raster of {len(cells):,} rows and {len(columns):,} columns. "
        "If it lists readings, set field.x, field.y and field.value, as in column1."
    )
    if gap_count := int(np.isnan(cells).sum()):
        gap_description = " or ".join(["missing", *(f"{sentinel:.10g}" for sentinel in sentinels)])
        table.row_report.add_note(
            f"cells that are {gap_description} were taken as gaps: {gap_count:,} of {cells.size:,}."
        )
    return cells, table.row_report.to_input_report(ColumnRoles(value=table.names))
