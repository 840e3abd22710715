"""A multiscale basis. Every level is a linear combination of the finest Gaussians, so one sum suffices."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from ..linalg.gram import Array, Indices
from .coarsening import KERNEL_RADIUS, get_coarsening_matrices, multiply_along_axis
from .lattice import Lattice, compute_row_outer
from .lattice_index import NodeIndex

CHUNK_POINT_COUNT = 2000  # the points per chunk, so that their basis values fit in the cache


@dataclass(frozen=True, eq=False)
class MultiscaleBasis:
    """Gaussians of several widths, placed only near the readings."""

    lattice: Lattice
    levels: list[NodeIndex]  # the nodes of level l, in units of 2^l steps
    order: Indices  # each basis's index in the concatenated nodes of all levels

    @property
    def size(self) -> int:
        return len(self.order)

    @cached_property
    def level_indices(self) -> Indices:
        """The level of each basis."""
        return np.repeat(np.arange(len(self.levels)), list(map(len, self.levels)))[self.order]

    @property
    def centres(self) -> Array:
        steps = np.concatenate([nodes.points * 2.0**level for level, nodes in enumerate(self.levels)])
        return self.lattice.from_lattice_coordinates(steps[self.order])

    def design(self, points: ArrayLike, indices: ArrayLike | None = None) -> Array:
        """Return the design matrix Φ with one row per point, restricted to the columns `indices` if given."""
        positions = np.asarray(points, dtype=np.float64)
        design = np.zeros((len(positions), self.size + 1))
        for basis_indices, values in self.evaluate_by_level(positions):
            np.put_along_axis(design, basis_indices, values, axis=1)
        return design[:, :-1] if indices is None else design[:, np.asarray(indices, dtype=np.intp)]

    def evaluate_surface(self, weights: Array, points: Array) -> Array:
        """Return Σ weights[n] · φ_n at `points`, by prolonging all `weights` to the finest Gaussians."""
        values, padded_weights = np.empty(len(points)), np.append(weights, 0.0)
        chunk_size = CHUNK_POINT_COUNT * 8 // self.lattice.axis_count**2
        for offset in range(0, len(points), chunk_size):
            first_nodes, factors = self._evaluate_finest_factors(points[offset : offset + chunk_size])
            windows = self._prolong_weights(
                padded_weights,
                first_nodes,
                tuple(factor.shape[1] for factor in factors),
                self._coarsening_steps,
            )
            for factor in reversed(factors):
                windows = windows.reshape(len(factor), -1, factor.shape[1]) @ factor[:, :, None]
            values[offset : offset + chunk_size] = windows.ravel()
        return values

    def find_basis_indices(self, other: MultiscaleBasis) -> Indices:
        """Return the index here of each basis of `other`, or −1 if absent. The lattices must be equal."""
        indices = [
            self.find_bases_in_boxes(level, nodes.points, 1)[:, 0] for level, nodes in enumerate(other.levels)
        ]
        return np.concatenate(indices)[other.order]

    def evaluate_by_level(self, points: Array) -> Iterator[tuple[Indices, Array]]:
        """Yield, per level, the basis indices around `points` and their values. −1 means no basis."""
        first_nodes, factors = self._evaluate_finest_factors(points)
        for axis, level in self._coarsening_steps:
            if axis is None:
                yield (
                    self.find_bases_in_boxes(
                        level, first_nodes, tuple(factor.shape[1] for factor in factors)
                    ),
                    compute_row_outer(factors),
                )
            else:
                first_nodes[:, axis], matrices = get_coarsening_matrices(
                    first_nodes[:, axis], factors[axis].shape[1]
                )
                factors[axis] = (factors[axis][:, None] @ matrices)[:, 0]

    def find_bases_in_boxes(self, level: int, corners: Indices, side: int | tuple[int, ...]) -> Indices:
        """Return the basis indices of `level` in the box of `side` at each of `corners`, or −1 for none."""
        return self.node_basis_indices[level].take(self.levels[level].find_indices(corners, side))

    def iter_gram_rows(self, level: int, points: Indices, windows: Array) -> Iterator[tuple[Indices, Array]]:
        """Yield the column indices and entries of some rows of D, for `level` and each coarser level.

        `windows` are those rows within `level`, centred on its nodes `points`. Of each symmetric pair of
        entries, only one is yielded.
        """
        first_nodes = points - np.array(windows.shape[1:]) // 2
        for axis, column_level in self._coarsening_steps[self._coarsening_steps.index((None, level)) :]:
            if axis is None:
                basis_indices = self.find_bases_in_boxes(column_level, first_nodes, windows.shape[1:])
                upper_part = np.s_[:, basis_indices.shape[1] // 2 if column_level == level else 0 :]
                yield basis_indices[upper_part], windows.reshape(basis_indices.shape)[upper_part]
            else:
                first_nodes[:, axis], matrices = get_coarsening_matrices(
                    first_nodes[:, axis], windows.shape[axis + 1]
                )
                windows = multiply_along_axis(windows, axis, matrices)

    @cached_property
    def node_basis_indices(self) -> list[Indices]:
        """Per level, the basis index of each node, followed by the sentinel −1."""
        ends = np.cumsum(list(map(len, self.levels)))[:-1]
        return [np.append(indices, -1).astype(np.int32) for indices in np.split(np.argsort(self.order), ends)]

    @cached_property
    def _coarsening_steps(self) -> list[tuple[int | None, int]]:
        """The pairs (axis to coarsen, level) from the lattice up. An axis of None marks a finished level."""
        axes = [*range(self.lattice.axis_count), None]
        return [(None, 0), *((axis, level) for level in range(1, len(self.levels)) for axis in axes)]

    def _evaluate_finest_factors(self, points: Array) -> tuple[Indices, list[Array]]:
        """Return `Lattice.evaluate_axis_factors` at `points`, which are clipped to `_support_bounds`."""
        return self.lattice.evaluate_axis_factors(
            self.lattice.to_lattice_coordinates(points).clip(*self._support_bounds)
        )

    @cached_property
    def _support_bounds(self) -> Array:
        """The lower and upper lattice coordinates at and beyond which every basis is zero."""
        extremes = [
            (reducer(nodes.points, axis=0) + sign * (KERNEL_RADIUS + self.lattice.support_radius + 1))
            << level
            for level, nodes in enumerate(self.levels)
            for reducer, sign in ((np.min, -1), (np.max, 1))
            if len(nodes)
        ] or [np.zeros(self.lattice.axis_count)]
        return np.array([np.min(extremes, axis=0), np.max(extremes, axis=0)], dtype=float)

    def _prolong_weights(
        self,
        weights: Array,
        first_nodes: Indices,
        sides: tuple[int, ...],
        coarsening_steps: list[tuple[int | None, int]],
    ) -> Array:
        """Return the `weights` of all levels in `coarsening_steps`, prolonged to the first step's nodes.

        The result has one window of shape `sides` at each of `first_nodes`.
        """
        (axis, level), *remaining_steps = coarsening_steps
        distinct_corners = NodeIndex(first_nodes)  # most boxes repeat, especially at coarse levels
        corners = distinct_corners.points.copy()
        if axis is None:
            windows = weights.take(self.find_bases_in_boxes(level, corners, sides)).reshape(-1, *sides)
            if remaining_steps:
                windows += self._prolong_weights(weights, corners, sides, remaining_steps)
        else:
            corners[:, axis], matrices = get_coarsening_matrices(corners[:, axis], sides[axis])
            coarse_sides = (*sides[:axis], matrices.shape[2], *sides[axis + 1 :])
            windows = multiply_along_axis(
                self._prolong_weights(weights, corners, coarse_sides, remaining_steps), axis, matrices.mT
            )
        return windows.take(distinct_corners.inverse, 0)
