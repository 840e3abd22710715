"""A dictionary's sparse D and c, derived from the sums on the finest level's lattice by coarsening."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ..linalg.dissection import EliminationTree
from ..linalg.gram import Array
from ..linalg.multifrontal import SparseGram
from .coarsening import CoarseningOperator, coarsen_axis
from .lattice import LatticeStatistics
from .lattice_index import NodeIndex
from .level_plan import LevelPlan, LinearSystem
from .levels import MultiscaleBasis


def build_from_lattice(plan: LevelPlan, lattice_statistics: LatticeStatistics, centred: bool) -> LinearSystem:
    """Return the system of the readings that `lattice_statistics` sums."""
    lattice = plan.lattice
    gram, c = lattice_statistics.compute_gram_windows(), lattice_statistics.c.ravel()
    shift = explained_sum_of_squares = 0.0
    if centred:
        # The sum of all the finest Gaussians is a constant.
        column_sums = gram.sum(axis=1) / lattice.basis_sum
        shift = float(c.sum() / column_sums.sum())
        explained_sum_of_squares = shift * float(c.sum()) / lattice.basis_sum
        c = c - shift * column_sums

    points = lattice_statistics.get_nodes()
    node_indices = np.flatnonzero(gram.any(axis=1) | (c != 0) | (plan.region is not None))
    nodes = NodeIndex(points[node_indices])
    node_indices = node_indices[np.argsort(nodes.inverse)]
    gram = gram[node_indices].reshape(-1, *[2 * lattice.overlap_radius + 1] * lattice.axis_count)
    c = c[node_indices]
    levels, level_c, level_windows = [], [], []
    gram_operator = _GramOperator(nodes, gram)
    for level in range(plan.level_count):
        operators = []
        for axis in range(lattice.axis_count if level else 0):
            nodes, gram, operator = coarsen_axis(nodes, gram, axis)
            c = operator.restrict(c)
            operators.append(operator)
        has_basis = plan.select_nodes(level, nodes.points, _get_window_centres(gram))
        levels.append(NodeIndex(nodes.points[has_basis]))
        gram_operator.levels.append((operators, has_basis))
        level_c.append(c[has_basis])
        level_windows.append(gram[has_basis])

    basis, tree = plan.order_bases(levels)
    return LinearSystem(
        basis,
        _MultiscaleGram(basis, level_windows, gram_operator, tree),
        np.concatenate(level_c)[basis.order],
        shift,
        explained_sum_of_squares,
    )


class _GramOperator:
    """D as the matrix-free product Bᵀ D_finest B."""

    def __init__(self, nodes: NodeIndex, windows: Array) -> None:
        self._nodes, self._windows = nodes, windows
        self.levels: list[tuple[list[CoarseningOperator], NDArray[np.bool_]]] = []
        """Per level, the operators that coarsen the previous one, and the mask of its nodes with a basis."""

    @cached_property
    def _finest_gram(self) -> sparse.csr_array:
        """D_finest, whose values are a view of the windows. An extra last column has the absent nodes."""
        nodes, side = self._nodes, self._windows.shape[-1]
        columns = nodes.find_indices(nodes.points - side // 2, side)
        columns[columns < 0] = len(nodes)
        index_type = np.int32 if columns.size < 2**31 else np.int64
        row_starts = np.arange(len(nodes) + 1, dtype=index_type) * columns.shape[1]
        return sparse.csr_array(
            (self._windows.ravel(), columns.astype(index_type).ravel(), row_starts),
            (len(nodes), len(nodes) + 1),
        )

    def multiply(self, weights: list[Array]) -> list[Array]:
        """Return D · `weights`. The argument and the result have one array per level."""
        values = np.zeros(len(self.levels[-1][1]))
        for (operators, has_basis), level_weights in zip(self.levels[::-1], weights[::-1], strict=True):
            values[has_basis] += level_weights
            for operator in reversed(operators):
                values = operator.prolong(values)
        values = self._finest_gram @ np.append(values, 0.0)
        products = []
        for operators, has_basis in self.levels:
            for operator in operators:
                values = operator.restrict(values)
            products.append(values[has_basis])
        return products


class _MultiscaleGram(SparseGram):
    """A `SparseGram` whose entries between levels are computed lazily. A smooth field needs few of them."""

    def __init__(
        self,
        basis: MultiscaleBasis,
        level_windows: list[Array],
        operator: _GramOperator,
        elimination_tree: EliminationTree,
    ) -> None:
        self._basis, self._level_windows, self.elimination_tree = basis, level_windows, elimination_tree
        self._operator = operator
        self._cached_restriction: tuple[NDArray[np.bool_], SparseGram] | None = None
        self._diagonal = np.concatenate(list(map(_get_window_centres, level_windows)))[basis.order]

    @cached_property
    def upper_triangle(self) -> sparse.csr_array:
        """The full upper triangle. Building it releases the windows and the cached submatrix."""
        triangle = self._build_upper_triangle(np.ones(self.size, bool))
        self._level_windows = []
        self._cached_restriction = None
        return triangle

    def multiply(self, vectors: Array) -> Array:
        if vectors.ndim > 1:
            return super().multiply(vectors)
        products = self._operator.multiply(
            [vectors[indices[:-1]] for indices in self._basis.node_basis_indices]
        )
        return np.concatenate(products)[self._basis.order]

    def restrict(self, keep_mask: NDArray[np.bool_]) -> SparseGram:
        if not self._level_windows or keep_mask.mean() > 0.8:
            return super().restrict(keep_mask)
        # Successive steps of the prior's fit mostly request the same mask.
        if not (self._cached_restriction and np.array_equal(self._cached_restriction[0], keep_mask)):
            self._cached_restriction = (
                keep_mask.copy(),
                SparseGram(self._build_upper_triangle(keep_mask), self.elimination_tree.restrict(keep_mask)),
            )
        return self._cached_restriction[1]

    def _build_upper_triangle(self, keep_mask: NDArray[np.bool_]) -> sparse.csr_array:
        """Return the upper triangle of D over the bases in `keep_mask`, from the per-level windows."""
        basis, basis_count = self._basis, int(keep_mask.sum())
        new_indices = np.append(np.where(keep_mask, keep_mask.cumsum() - 1, -1), -1).astype(np.int32)
        rows, columns, values = [new_indices[:0]], [new_indices[:0]], [np.empty(0)]
        for level, windows in enumerate(self._level_windows):
            row_indices = new_indices[basis.node_basis_indices[level][:-1]]
            points = basis.levels[level].points
            row_indices, points, windows = (
                row_indices[row_indices >= 0],
                points[row_indices >= 0],
                windows[row_indices >= 0],
            )
            for basis_indices, entries in (
                basis.iter_gram_rows(level, points, windows) if len(row_indices) else ()
            ):
                column_indices = (
                    basis_indices if basis_count == self.size else new_indices.take(basis_indices)
                )
                is_stored = (column_indices >= 0) & (entries != 0)
                entry_rows = np.repeat(row_indices, np.count_nonzero(is_stored, axis=1))
                entry_columns = column_indices[is_stored]
                rows.append(np.minimum(entry_rows, entry_columns))
                columns.append(np.maximum(entry_rows, entry_columns))
                values.append(entries[is_stored])
        coordinates = np.concatenate(rows), np.concatenate(columns)
        del rows, columns  # at the largest sizes, the next step needs their memory
        triangle = sparse.coo_array((np.concatenate(values), coordinates), shape=(basis_count, basis_count))
        # There are no duplicate entries, and sorting them would dominate the run time.
        triangle.has_canonical_format = True
        return triangle.tocsr()


def _get_window_centres(windows: Array) -> Array:
    """Return the central entry of each of `windows`, which for a window of D is the diagonal entry."""
    return windows[:, *np.array(windows.shape[1:]) // 2]
