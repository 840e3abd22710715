"""Multifrontal Cholesky factorization for local bases in nested dissection order.

All arithmetic is on small dense frontal matrices: N^1.5 operations in two dimensions, instead of N³.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from scipy.linalg import blas, lapack

from .blas import call_routine
from .dissection import EliminationTree, compute_nested_dissection
from .gram import Array, Gram, GridGeometry, Indices, NotPositiveDefiniteError
from .ridge_fit import Covariance, FactorizableGram, LocalCovariance, RidgeFit, compute_quadratic_forms

NEGLIGIBLE_SNR = 0.003
"""The γ·D_nn/σ² below which a basis is omitted: the readings determine less than this fraction of it."""
GRID_REACH_WIDTHS = 10.5  # the distance at which two Gaussians overlap by 1e-12
MIN_ENTRY = 1e-30  # products of smaller entries of D can be subnormal, which slows BLAS badly
_MAX_UNBLOCKED_SIZE = 100  # below which halving a matrix costs more in calls than it saves
_MAX_BLOCKED_SNR = 1e9
"""The largest γ·D_nn/σ² at which fronts are halved. Multiplying by an inverse is not backward stable: the
variances' relative error is 1e-5 here, and at 1e11 the factorization fails."""
PROBE_COUNT = 32
"""With this many, an estimate of d effective degrees of freedom has a standard deviation under √d / 4."""


class SparseGram(FactorizableGram):
    """A sparse D for bases in nested dissection order. Its values are the upper triangle's stored entries."""

    def __init__(self, upper_triangle: sparse.csr_array, elimination_tree: EliminationTree) -> None:
        self.upper_triangle, self.elimination_tree = upper_triangle, elimination_tree

    @property
    def size(self) -> int:
        return int(self.elimination_tree.fronts[-1].pivots.stop)

    @property
    def layout_key(self) -> tuple[Any, ...]:
        return ("sparse", self.upper_triangle.indptr.tobytes(), self.upper_triangle.indices.tobytes())

    def get_values(self) -> Array:
        return np.asarray(self.upper_triangle.data)

    def with_values(self, values: Array) -> SparseGram:
        entries = values, self.upper_triangle.indices, self.upper_triangle.indptr
        return SparseGram(sparse.csr_array(entries, self.upper_triangle.shape), self.elimination_tree)

    def diagonal(self) -> Array:
        return self._diagonal.copy()

    def get_block(self, row_indices: ArrayLike, column_indices: ArrayLike | None = None) -> Array:
        rows = np.asarray(row_indices, dtype=np.intp)
        columns = rows if column_indices is None else np.asarray(column_indices, np.intp)
        return np.asarray(self._symmetric_matrix[rows][:, columns].toarray())

    def multiply(self, vectors: Array) -> Array:
        return np.asarray(
            vectors @ self.upper_triangle + (self.upper_triangle @ vectors.T).T - vectors * self.diagonal()
        )

    def restrict(self, keep_mask: NDArray[np.bool_]) -> SparseGram:
        if keep_mask.all():
            return self
        submatrix = SparseGram(
            self.upper_triangle[keep_mask][:, keep_mask], self.elimination_tree.restrict(keep_mask)
        )
        submatrix._diagonal = self._diagonal[keep_mask]
        return submatrix

    def fit_ridge(self, c: Array, yy: float, ratios: Array) -> SparseFit:
        return SparseFit(self, c, yy, ratios)

    @cached_property
    def _diagonal(self) -> Array:
        return np.asarray(self.upper_triangle.diagonal())

    @cached_property
    def _symmetric_matrix(self) -> sparse.csr_array:
        return self.upper_triangle + sparse.triu(self.upper_triangle, 1).T


def dissect_grid(gram: Gram, grid: GridGeometry) -> tuple[Indices, SparseGram]:
    """Return an elimination order for the Gaussians of `grid`, and their part of `gram` in that order."""
    centres = np.indices(grid.shape).reshape(len(grid.shape), -1).T
    radius = (np.array(grid.count_steps(GRID_REACH_WIDTHS)) - 1) / 2
    order, tree = compute_nested_dissection(centres - radius, centres + radius)
    rows = []
    for front in tree.fronts:
        block = gram.get_block(order[front.pivots], order[front.indices])
        block[np.abs(block) < MIN_ENTRY] = 0.0
        upper = sparse.csr_array(np.triu(block))
        entries = upper.data, front.indices[upper.indices], upper.indptr
        rows.append(sparse.csr_array(entries, shape=(front.pivot_count, len(order))))
    return order, SparseGram(sparse.vstack(rows, format="csr"), tree)


class FrontalMatrix(NamedTuple):
    """The lower triangle of a symmetric matrix over a front's bases.

    It has two parts, so that LAPACK can update each in place. LAPACK is column-major, so it sees upper
    triangles.
    """

    pivot_columns: Array  # the columns of the pivots
    boundary_block: Array  # the rows and columns of the boundary

    def iter_child_blocks(self, runs: list[tuple[slice, int]]) -> Iterator[tuple[tuple[slice, slice], Array]]:
        """Yield the slices of a child's boundary block for its `runs`, each with its view in this matrix."""
        pivot_count = self.pivot_columns.shape[1]
        for index, (column_run, column_offset) in enumerate(runs):
            matrix, origin = (
                (self.pivot_columns, 0) if column_offset < pivot_count else (self.boundary_block, pivot_count)
            )
            columns = matrix[
                :, column_offset - origin : column_offset - origin + column_run.stop - column_run.start
            ]
            for row_run, row_offset in runs[index:]:
                yield (
                    (row_run, column_run),
                    columns[row_offset - origin : row_offset - origin + row_run.stop - row_run.start],
                )

    def gather_child_boundary(self, runs: list[tuple[slice, int]]) -> Array:
        """Return a copy of the boundary block of the child with `runs`."""
        block = np.zeros((runs[-1][0].stop if runs else 0,) * 2)
        for slices, view in self.iter_child_blocks(runs):
            block[slices] = view
        return block

    def to_dense(self) -> Array:
        """Return both parts as one square matrix, of which only the lower triangle is valid."""
        front_size, pivot_count = self.pivot_columns.shape
        matrix = np.zeros((front_size, front_size))
        matrix[:, :pivot_count], matrix[pivot_count:, pivot_count:] = self
        return matrix


_NO_PARENT = FrontalMatrix(np.empty((0, 0)), np.empty((0, 0)))


class MultifrontalCholesky:
    """The sparse factorization A = D + diag(`ridge`) = LLᵀ."""

    def __init__(self, gram: SparseGram, ridge: Array) -> None:
        self.elimination_tree, self.size = gram.elimination_tree, gram.size
        fronts = self.elimination_tree.fronts
        shapes = [(front.pivot_count + len(front.boundary), front.pivot_count) for front in fronts]
        # One allocation, which the system can map in large pages.
        ends = np.cumsum(np.prod(shapes, axis=1))
        buffers = np.split(np.zeros(ends[-1]), ends[:-1])
        self._columns = list(map(np.reshape, buffers, shapes, strict=True))  # per front: L₁₁⁻¹ above L₂₁
        is_ill_conditioned = (gram.diagonal() > _MAX_BLOCKED_SNR * ridge).any()
        self._max_unblocked_size = self.size if is_ill_conditioned else _MAX_UNBLOCKED_SIZE
        self._factorize_subtree(gram.upper_triangle, ridge, len(fronts) - 1)
        self.log_determinant = -2 * sum(float(np.log(block.diagonal()).sum()) for block in self._columns)

    def _factorize_subtree(self, triangle: sparse.csr_array, ridge: Array, index: int) -> Array:
        """Factorize the fronts of `triangle` plus `ridge` under `index`, and return its Schur complement."""
        tree, columns = self.elimination_tree, self._columns[index]
        front, pivot_count = tree.fronts[index], columns.shape[1]
        updates = tree.map_children(lambda child: self._factorize_subtree(triangle, ridge, child), index)
        block = FrontalMatrix(columns, np.zeros((len(front.boundary),) * 2))
        if updates:
            lower_runs, upper_runs = (tree.boundary_runs[child] for child in tree.children[index])
            for slices, view in block.iter_child_blocks(upper_runs):
                view[...] = updates[1][slices]
            for slices, view in block.iter_child_blocks(lower_runs):
                view += updates[0][slices]
            updates.clear()
        row_offsets = np.empty(self.size, np.intp)
        row_offsets[front.indices] = np.arange(len(columns)) * pivot_count
        starts = triangle.indptr[front.pivots.start : front.pivots.stop + 1]
        entries = slice(starts[0], starts[-1])
        offsets = row_offsets.take(triangle.indices[entries])
        offsets += np.repeat(np.arange(pivot_count), np.diff(starts))
        np.add.at(columns.ravel(), offsets, triangle.data[entries])
        columns.ravel()[: pivot_count * pivot_count : pivot_count + 1] += ridge[front.pivots]
        _eliminate_pivots(block, self._max_unblocked_size)
        return block.boundary_block

    def solve_lower(self, rhs: Array) -> Array:
        """Return L⁻¹ · `rhs`."""
        result = rhs.copy()
        for front, columns in zip(self.elimination_tree.fronts, self._columns, strict=True):
            result[front.pivots] = columns[: front.pivot_count] @ result[front.pivots]
            result[front.boundary] -= columns[front.pivot_count :] @ result[front.pivots]
        return result

    def solve(self, rhs: Array) -> Array:
        """Return A⁻¹ · `rhs`."""
        result = self.solve_lower(rhs)
        for front, columns in zip(self.elimination_tree.fronts[::-1], self._columns[::-1], strict=True):
            pivot_factor, cross_factor = _split_pivot_columns(columns)
            result[front.pivots] = pivot_factor @ (
                result[front.pivots] - cross_factor @ result[front.boundary]
            )
        return result

    def compute_inverse_diagonal(self) -> Array:
        """Return the diagonal of A⁻¹."""
        diagonal = np.empty(self.size)
        self._invert_subtree(len(self._columns) - 1, _NO_PARENT, diagonal, False)
        return diagonal

    def compute_selected_inverse(self) -> SelectedInverse:
        """Return the entries of A⁻¹ in the pattern of L. They overwrite the factor."""
        diagonal = np.empty(self.size)
        self._invert_subtree(len(self._columns) - 1, _NO_PARENT, diagonal, True)
        return SelectedInverse(self.elimination_tree, vars(self).pop("_columns"), diagonal)

    def _invert_subtree(self, index: int, parent: FrontalMatrix, diagonal: Array, overwrite: bool) -> None:
        """Fill `diagonal` for the fronts under `index` by Takahashi's recurrence, given A⁻¹ in its `parent`.

        If `overwrite` is true, the fronts' columns of A⁻¹ replace those of L.
        """
        tree, columns = self.elimination_tree, self._columns[index]
        front, boundary_block = tree.fronts[index], parent.gather_child_boundary(tree.boundary_runs[index])
        pivot_factor, cross_factor = _split_pivot_columns(columns)
        multipliers, (p, b) = cross_factor.copy("F"), cross_factor.shape
        if multipliers.size:
            call_routine("dtrmm", "LUNN", p, b, -1.0, pivot_factor, multipliers)
        if not (front.separator or overwrite):
            diagonal[front.pivots] = np.einsum("ij,ij->i", pivot_factor, pivot_factor)
            diagonal[front.pivots] += compute_quadratic_forms(boundary_block, multipliers)
            return
        block = FrontalMatrix(columns if overwrite else np.empty_like(columns), boundary_block)
        pivot_inverse, cross_inverse = _split_pivot_columns(block.pivot_columns)
        pivot_inverse[:] = pivot_factor @ pivot_factor.T
        if multipliers.size:
            call_routine("dsymm", "RU", p, b, 1.0, boundary_block.T, multipliers, 0.0, cross_inverse)
            call_routine("dgemm", "NT", p, p, b, 1.0, cross_inverse, multipliers, 1.0, pivot_inverse)
        diagonal[front.pivots] = pivot_inverse.diagonal()
        del multipliers
        tree.map_children(lambda child: self._invert_subtree(child, block, diagonal, overwrite), index)


def _eliminate_pivots(block: FrontalMatrix, max_unblocked_size: int) -> None:
    """Factorize the pivots of `block` in place, and leave the Schur complement in its boundary block."""
    pivot_factor, cross_factor = _split_pivot_columns(block.pivot_columns)
    p, b = cross_factor.shape
    if p:
        _invert_cholesky_factor(pivot_factor, max_unblocked_size)
    if cross_factor.size:
        call_routine("dtrmm", "LUTN", p, b, 1.0, pivot_factor, cross_factor)
        call_routine("dsyrk", "UT", b, p, -1.0, cross_factor, 1.0, block.boundary_block.T)


def _invert_cholesky_factor(matrix: Array, max_unblocked_size: int) -> None:
    """Overwrite the column-major `matrix` = UᵀU, given by its upper triangle, with U⁻¹.

    Halving it down to `max_unblocked_size` leaves nearly all the work to matrix products, which OpenBLAS runs
    far faster than solves.
    """
    size = len(matrix)
    if size <= max_unblocked_size:
        # LAPACK's lower forms are the faster ones.
        factor, failed = lapack.dpotrf(matrix.T, lower=1)
        if failed:
            raise NotPositiveDefiniteError
        matrix[:] = blas.dtrsm(
            1.0, factor, np.eye(size, order="F"), side=1, lower=1, trans_a=1, overwrite_b=1
        )
        return
    m, n = size // 2, size - size // 2
    leading, cross, trailing = matrix[:m, :m], matrix[:m, m:], matrix[m:, m:]
    _invert_cholesky_factor(leading, max_unblocked_size)
    call_routine("dtrmm", "LUTN", m, n, 1.0, leading, cross)
    call_routine("dsyrk", "UT", n, m, -1.0, cross, 1.0, trailing)
    _invert_cholesky_factor(trailing, max_unblocked_size)
    call_routine("dtrmm", "LUNN", m, n, -1.0, leading, cross)
    call_routine("dtrmm", "RUNN", m, n, 1.0, trailing, cross)
    matrix[m:, :m] = 0


def _split_pivot_columns(columns: Array) -> tuple[Array, Array]:
    """Return column-major views of the pivot rows and the boundary rows of a front's pivot `columns`."""
    pivot_count = columns.shape[1]
    return columns[:pivot_count].T, columns[pivot_count:].T


class SelectedInverse(NamedTuple):
    """The entries of A⁻¹ between each front's pivots and its bases."""

    elimination_tree: EliminationTree
    columns: list[Array]
    diagonal: Array

    def iter_regions(self, positions: Array) -> Iterator[tuple[Indices, LocalCovariance]]:
        """Yield, for each leaf whose region has any of `positions`, their indices and A⁻¹ over its bases."""
        tree = self.elimination_tree
        stack = [(len(tree.fronts) - 1, _NO_PARENT, np.arange(len(positions)))]
        while stack:
            index, parent, indices = stack.pop()
            if not len(indices):
                continue
            front = tree.fronts[index]
            block = FrontalMatrix(
                self.columns[index], parent.gather_child_boundary(tree.boundary_runs[index])
            )
            if front.separator:
                is_below = positions[indices, front.separator[0]] < front.separator[1]
                lower_child, upper_child = tree.children[index]
                stack += [(lower_child, block, indices[is_below]), (upper_child, block, indices[~is_below])]
            else:
                yield indices, LocalCovariance.from_lower_triangle(front.indices, block.to_dense())


class SparseFit(RidgeFit):
    """The fit by a multifrontal factorization. Its regions are the leaves of the elimination tree."""

    def __init__(self, gram: SparseGram, c: Array, yy: float, ratios: Array) -> None:
        self.ratios, self.factor = ratios, MultifrontalCholesky(gram, 1 / ratios)
        self.weights = self.factor.solve(c)
        self.penalized_residual = yy - float(c @ self.weights)
        self.log_determinant = self.factor.log_determinant + float(np.log(ratios).sum())

    def compute_variances(self) -> Array:
        return self.factor.compute_inverse_diagonal()

    def estimate_variances(self) -> Array:
        # Hutchinson's estimator of the diagonal of Γ^-½ Σ Γ^-½, whose eigenvalues are between 0 and 1.
        scales = np.sqrt(self.ratios)[:, None]
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (len(scales), PROBE_COUNT))
        return np.asarray(np.vecdot(probes * scales, self.factor.solve(probes / scales)) / PROBE_COUNT)

    def project_covariance(self, vectors: Array) -> Array:
        whitened = self.factor.solve_lower(vectors)
        return np.asarray(whitened.T @ whitened)

    def compute_covariance(self) -> Covariance:
        inverse = self.factor.compute_selected_inverse()
        return Covariance(inverse.diagonal, inverse.iter_regions)
