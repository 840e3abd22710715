"""Converts between the rows of outlier cells and the entries of `estimator.wild`."""

import numpy as np

from ..learning.maps.boxes import BoxEntry, match_boxes
from ..learning.maps.cells import Cells


def build_outlier_entries(cells: Cells, rows: list[int]) -> tuple[BoxEntry, ...]:
    """Return the box and the mean value of each of `rows` of `cells`."""
    lower = cells.origin + np.floor(cells.get_grid_coordinates()[rows]) * cells.side
    return tuple(map(tuple, np.column_stack([lower, lower + cells.side, cells.values[rows]]).tolist()))


def find_configured_rows(cells: Cells, entries: tuple[BoxEntry, ...]) -> list[int]:
    """Return, for each of `entries`, the row of `cells` in its box that can hold a reading of its value."""
    rows, entry_indices = match_boxes(cells.points, entries, cells.steps[:-1])
    tolerance = max(float(cells.steps[-1]), float(cells.values.std()) / 16)
    distances = np.abs(cells.values[rows] - np.array([entry[-1] for entry in entries])[entry_indices])
    order = np.argsort(distances, kind="stable")
    order = order[((distances <= tolerance) | (cells.counts[rows] > 1))[order]]
    return sorted(set(rows[order[np.unique(entry_indices[order], return_index=True)[1]]].tolist()))
