"""The cells of all robots as arrays, and their pooling into the cells of one map."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...protocols.gossip.records import CellIndex
from ..learning.linalg.gram import Array, Indices
from ..learning.maps.cells import Cells, compute_group_means, sum_by_group
from ..learning.maps.lattice_index import NodeIndex
from .cell_codec import CellSummary

type RobotCell = tuple[str, CellIndex, CellSummary]
"""The index is the cell's lower corner, in cell sides from 0."""

_MAX_VARIANCE_RATIO, _VARIANCE_QUANTILE = 25.0, 0.9
"""A cell's variance counts up to this multiple of that quantile, or one spike would be all the noise."""


class CellTable(NamedTuple):
    """One row per time bin of a robot's cell, or part of one. Positions are in cell sides."""

    robots: NDArray[np.str_]
    indices: Indices
    counts: Array
    """Of the readings that their robot has not rejected."""
    means: Array
    """The centroid, from the cell's corner, and the value."""
    scatter: Array
    has_negative: NDArray[np.bool_]
    sequence_numbers: Array
    end_times: Array
    lags: Array
    """With the previous two, the fields of `Timestamp`. An unknown time is NaN."""

    @classmethod
    def from_cells(cls, robot_cells: Iterable[RobotCell]) -> CellTable:
        """Return the table of at least one cell."""
        robots, indices, cells, timestamps = zip(
            *(
                (robot, index, part, cell.timestamp)
                for robot, index, cell in robot_cells
                for part in cell.parts or (cell,)
            ),
            strict=True,
        )
        return cls(
            np.array(robots),
            np.array(indices, np.intp),
            np.array([cell.reading_count - cell.rejected_count for cell in cells], float),
            np.array([(*cell.centroid, cell.value) for cell in cells]),
            np.array([cell.scatter for cell in cells]),
            np.array([cell.has_negative for cell in cells]),
            *np.array(timestamps, float).T,
        )

    @property
    def points(self) -> Array:
        return np.asarray(self.indices + self.means[:, :-1])

    @property
    def values(self) -> Array:
        return self.means[:, -1]

    @property
    def robust_extent(self) -> float:
        """The longest side of the bounding box of all but the most remote `points`, or 1 if that is 0."""
        return float(np.ptp(np.quantile(self.points, [0.02, 0.98], axis=0), axis=0).max()) or 1.0

    def select_rows(self, rows: Indices | NDArray[np.bool_]) -> CellTable:
        """Return the table of `rows`."""
        return CellTable._make(column[rows] for column in self)

    def add_time_axis(self, bin_indices: Indices, unit_s: float) -> CellTable:
        """Return this table with a third axis: the mean time in units of `unit_s`, in `bin_indices`."""
        lags = self.lags / unit_s
        return self._replace(
            indices=np.column_stack([self.indices, bin_indices]),
            means=np.insert(self.means, 2, self.end_times / unit_s - lags - bin_indices, axis=1),
            scatter=np.insert(self.scatter, 2, self.counts * lags**2 / 3, axis=1),  # of uniform times
        )

    def group_by_cell(self) -> Indices:
        """Return each row's index among the distinct `indices`."""
        groups = NodeIndex(self.indices[:, :2]).inverse
        if self.indices.shape[1] > 2:  # in two steps, since three indices need not fit in one integer
            groups = NodeIndex(np.column_stack([groups, self.indices[:, 2]])).inverse
        return np.asarray(groups)

    def group_by_robot_cell(self) -> Indices:
        """Return each row's index among the distinct pairs of a cell and a robot."""
        robot_indices = np.unique_inverse(self.robots).inverse_indices
        return np.asarray(NodeIndex(np.column_stack([self.group_by_cell(), robot_indices])).inverse)

    def compute_pooled_moments(self, groups: Indices) -> tuple[Array, Array, Array]:
        """Return the count, the means and the scatter of the rows of each of `groups`, numbered from 0."""
        counts, means = compute_group_means(self.means, self.counts, groups)
        scatter = self.scatter + self.counts[:, None] * (self.means - means[groups]) ** 2
        return counts, means, sum_by_group(scatter, groups)

    def pool_cells(self, side: Array | None = None) -> tuple[Cells, Indices]:
        """Return the rows pooled by index into cells of `side`, by default 1, and each row's pooled cell."""
        groups, axis_count = self.group_by_cell(), self.indices.shape[1]
        indices = self.indices[np.unique(groups, return_index=True)[1]]
        side = np.ones(axis_count) if side is None else side
        counts, means, scatter = self.compute_pooled_moments(groups)
        scatter[:, -1] = limit_scatter(scatter[:, -1], counts)
        cells = Cells(
            origin=np.zeros(axis_count),
            side=side,
            points=(indices + means[:, :-1]) * side,
            values=means[:, -1],
            counts=counts,
            weights=counts,
            weighting=None,
            scatter=scatter.sum(axis=0) * np.append(side**2, 1),
            steps=np.zeros(axis_count + 1),
        )
        return cells, groups


def limit_scatter(scatter: Array, counts: Array) -> Array:
    """Return the `scatter` of the values in cells of `counts` readings, without the excess of any spikes."""
    if not len(variances := (scatter / np.maximum(counts - 1, 1))[scatter > 0]):
        return scatter
    max_variance = _MAX_VARIANCE_RATIO * np.quantile(variances, _VARIANCE_QUANTILE, method="lower")
    return np.asarray(np.minimum(scatter, max_variance * (counts - 1)))
