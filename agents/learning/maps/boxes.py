"""Boxes that identify single cells of a survey, whatever grid they are looked up in."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..linalg.gram import Array, Indices

type BoxEntry = tuple[float, ...]
"""A box's lower corner, its upper corner and the mean value in it, as in `estimator.wild`."""


def match_boxes(
    points: Array, entries: Sequence[BoxEntry], margin: Array | float = 0.0
) -> tuple[Indices, Indices]:
    """Return the row of `points` and the index in `entries` of each point within `margin` of a box."""
    axis_count = points.shape[1]
    table = np.reshape(entries, (-1, 2 * axis_count + 1))
    lower, upper = table[:, :axis_count] - margin, table[:, axis_count:-1] + margin
    if not len(table) or not len(points):
        return np.empty(0, np.intp), np.empty(0, np.intp)
    # Only the points in a box's slab along the axis with the most distinct coordinates are tested.
    axis = int(np.argmax([len(np.unique(column)) for column in lower.T]))
    order = np.argsort(points[:, axis], kind="stable")
    starts = np.searchsorted(points[order, axis], lower[:, axis], "left")
    counts = (np.searchsorted(points[order, axis], upper[:, axis], "right") - starts).clip(min=0)
    entry_indices = np.repeat(np.arange(len(table)), counts)
    rows = order[np.arange(counts.sum()) + (starts - counts.cumsum() + counts)[entry_indices]]
    is_inside = ((points[rows] >= lower[entry_indices]) & (points[rows] <= upper[entry_indices])).all(axis=1)
    return rows[is_inside], entry_indices[is_inside]


def find_points_in_boxes(points: Array, entries: Sequence[BoxEntry]) -> NDArray[np.bool_]:
    """Return the mask of `points` that lie in the box of any of `entries`."""
    is_inside = np.zeros(len(points), bool)
    is_inside[match_boxes(points, entries)[0]] = True
    return is_inside
