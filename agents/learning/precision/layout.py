"""The partition of a vector network's columns into nodes, and blockwise matrix operations."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.float64]
type Indices = NDArray[np.intp]
type Graph = NDArray[np.bool_]
"""A symmetric adjacency matrix with a false diagonal."""

MAX_COLUMNS = 10_000
"""A fit stores about ten d × d matrices, which take 8 GB at this size."""


class BlockLayout:
    """A partition of the columns in which node a has the next `sizes[a]` of them."""

    def __init__(self, sizes: Sequence[int]) -> None:
        size_array = np.asarray(sizes)
        if (
            size_array.ndim != 1
            or size_array.size == 0
            or size_array.dtype.kind not in "iu"
            or size_array.min() < 1
        ):
            raise ValueError("sizes must be a list of positive integers, one for each node")
        self.sizes: Indices = size_array.astype(np.intp)
        self.node_count = len(self.sizes)
        self.column_count = int(self.sizes.sum())
        if self.column_count > MAX_COLUMNS:
            raise ValueError(f"sizes add up to {self.column_count:,} columns; the limit is {MAX_COLUMNS:,}")
        self.starts: Indices = np.cumsum(self.sizes) - self.sizes
        self.spans = [
            slice(int(start), int(start + size)) for start, size in zip(self.starts, size_array, strict=True)
        ]
        self.column_nodes: Indices = np.repeat(np.arange(self.node_count), self.sizes)
        self.size_groups: list[tuple[Indices, Indices]] = []
        """Per node size, its nodes and one row of column indices for each, for batched linear algebra."""
        for size in np.unique(self.sizes):
            nodes = np.flatnonzero(self.sizes == size)
            self.size_groups.append((nodes, self.starts[nodes, None] + np.arange(size)))

    def get_columns(self, node_mask: Graph) -> Indices:
        """Return the column indices of the nodes in `node_mask`, such as one row of a graph."""
        return np.flatnonzero(node_mask[self.column_nodes])

    def build_entry_mask(self, graph: Graph) -> Graph:
        """Return the d × d mask of the diagonal blocks and the blocks of the edges of `graph`."""
        return (graph | np.eye(self.node_count, dtype=bool)).repeat(self.sizes, 0).repeat(self.sizes, 1)

    def sum_blocks(self, matrix: Array) -> Array:
        """Return the sum of each block of the symmetric `matrix`."""
        sums: Array = np.add.reduceat(np.add.reduceat(matrix, self.starts, axis=1), self.starts, axis=0)
        return (sums + sums.T) / 2

    def compute_whiteners(self, matrix: Array) -> list[Array]:
        """Return L⁻¹ for each diagonal block L Lᵀ of `matrix`, in one stack per entry of `size_groups`."""
        return [
            np.linalg.inv(np.linalg.cholesky(get_diagonal_blocks(matrix, rows)))
            for _, rows in self.size_groups
        ]

    def apply_congruence(self, matrix: Array, factors: Sequence[Array]) -> Array:
        """Return F · `matrix` · Fᵀ for a symmetric `matrix` and the block-diagonal F of `factors`.

        `factors` are stacked as in `compute_whiteners`.
        """
        for _ in range(2):
            product = np.empty(matrix.shape)
            for (_nodes, rows), stack in zip(self.size_groups, factors, strict=True):
                product[rows] = stack @ matrix[rows]
            matrix = product.T
        return (matrix + product) / 2

    def compute_coherence(self, matrix: Array) -> Array:
        """Return `matrix` whitened so that its diagonal blocks are identities.

        The singular values of the other blocks are then canonical correlations: marginal ones for a
        covariance, and partial ones for a precision.
        """
        return self.apply_congruence(matrix, self.compute_whiteners(matrix))


def get_diagonal_blocks(matrix: Array, rows: Indices) -> Array:
    """Return a stack of diagonal blocks of `matrix`, one for each row of column indices in `rows`."""
    return matrix[rows[:, :, None], rows[:, None, :]]
