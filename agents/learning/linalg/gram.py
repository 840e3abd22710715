"""Dense and compact representations of the Gram matrix D = ΦᵀΦ. Solvers read only blocks of it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import ceil, prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[np.float64]
type Indices = NDArray[np.intp]

# Smaller factors count as zero, so that a product of three is never subnormal, which slows BLAS badly.
FLUSH_THRESHOLD = 1e-100


def evaluate_gaussian(exponent: Array) -> Array:
    """Return exp(−`exponent`), with values below `FLUSH_THRESHOLD` flushed to zero."""
    max_exponent = -np.log(FLUSH_THRESHOLD)
    values: Array = np.exp(-np.minimum(exponent, max_exponent))
    values[exponent >= max_exponent] = 0.0
    return values


def symmetrize_lower(lower: Array) -> Array:
    """Mirror the lower triangle of `lower` in place, and return the result. The upper part must be 0."""
    diagonal = lower.diagonal().copy()
    for row_offset in range(0, len(lower), 256):
        lower[row_offset : row_offset + 256, row_offset:] += lower[
            row_offset:, row_offset : row_offset + 256
        ].T
    np.fill_diagonal(lower, diagonal)
    return lower.T


class NotPositiveDefiniteError(ValueError):
    """A Cholesky factorization failed, because the statistics are too inexact for the noise level."""


@dataclass(frozen=True)
class GridGeometry:
    """The relative positions of Gaussian bases on a regular grid."""

    shape: tuple[int, ...]
    spacing: tuple[float, ...]  # per axis, the grid step divided by the Gaussians' width

    @property
    def overlap_radius(self) -> list[int]:
        """Per axis, the number of steps beyond which two bases overlap by less than rounding error."""
        return self.count_steps(12)

    def count_steps(self, distance_in_widths: float) -> list[int]:
        """Return, per axis, the number of steps that span `distance_in_widths`, at most the axis length."""
        axes = zip(self.shape, self.spacing, strict=True)
        return [
            n if n * step <= distance_in_widths else ceil(distance_in_widths / step - 1e-9)
            for n, step in axes
        ]


class Gram(ABC):
    """A symmetric N × N matrix that is linear in `get_values()`, so agents need to sum only those values."""

    grid: GridGeometry | None
    """The geometry of the bases if they are Gaussians on a grid, or else None."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The basis count N."""

    @property
    @abstractmethod
    def layout_key(self) -> tuple[Any, ...]:
        """A key that is equal for two matrices if their values can be added."""

    @abstractmethod
    def get_values(self) -> Array:
        """Return the distinct values that define the matrix, as a vector."""

    @abstractmethod
    def with_values(self, values: Array) -> Gram:
        """Return the matrix with the same layout whose `get_values()` is `values`."""

    @abstractmethod
    def diagonal(self) -> Array:
        """Return the diagonal of D as a new array."""

    @abstractmethod
    def get_block(self, row_indices: ArrayLike, column_indices: ArrayLike | None = None) -> Array:
        """Return D[`row_indices`, `column_indices`] as a new array. The columns default to the rows."""

    @abstractmethod
    def multiply(self, vectors: Array) -> Array:
        """Return the product of D with each row of `vectors`."""

    def columns(self, indices: ArrayLike) -> Array:
        """Return D[:, `indices`] as a new array."""
        return self.get_block(indices, np.arange(self.size)).T

    def to_dense(self) -> Array:
        """Return the full D as a new array."""
        return self.get_block(np.arange(self.size))


@dataclass(frozen=True, eq=False)
class DenseGram(Gram):
    """An arbitrary D, stored in full. Its values are the upper triangle in row-major order."""

    matrix: Array
    grid: GridGeometry | None = None

    @classmethod
    def from_upper_triangle(
        cls, values: Array, basis_count: int, grid: GridGeometry | None = None
    ) -> DenseGram:
        """Return the symmetric matrix of order `basis_count` with the row-major upper triangle `values`."""
        matrix, upper = np.empty((basis_count, basis_count)), cls._build_upper_mask(basis_count)
        matrix[upper] = matrix.T[upper] = values
        return cls(matrix, grid)

    @property
    def size(self) -> int:
        return len(self.matrix)

    @property
    def layout_key(self) -> tuple[Any, ...]:
        return ("dense", self.size)

    def get_values(self) -> Array:
        return self.matrix[self._build_upper_mask(self.size)]

    def with_values(self, values: Array) -> DenseGram:
        return self.from_upper_triangle(values, self.size, self.grid)

    def diagonal(self) -> Array:
        return self.matrix.diagonal().copy()

    def get_block(self, row_indices: ArrayLike, column_indices: ArrayLike | None = None) -> Array:
        rows = np.asarray(row_indices, dtype=np.intp)
        columns = rows if column_indices is None else np.asarray(column_indices, dtype=np.intp)
        block = np.empty((len(rows), len(columns)))
        chunk_size = max(1, 2**16 // self.size)
        for row_offset in range(0, len(rows), chunk_size):  # as many full rows as fit in the cache
            block[row_offset : row_offset + chunk_size] = self.matrix.take(
                rows[row_offset : row_offset + chunk_size], 0
            ).take(columns, 1)
        return block

    def multiply(self, vectors: Array) -> Array:
        return np.asarray(vectors @ self.matrix)

    def columns(self, indices: ArrayLike) -> Array:
        return self.matrix.take(np.asarray(indices, dtype=np.intp), axis=0).T

    @staticmethod
    def _build_upper_mask(basis_count: int) -> NDArray[np.bool_]:
        """Return the mask of the upper triangle of a matrix of order `basis_count`, diagonal included."""
        return ~np.tri(basis_count, k=-1, dtype=bool)


@dataclass(frozen=True, eq=False)
class CompactGram(Gram):
    """D for Gaussians of one width on a regular grid, in about 2ᵈN values.

    A product of two Gaussians is a Gaussian at their midpoint, so

        D[i, j] = exp(−‖μ_i − μ_j‖² / 4σ²) · h((μ_i + μ_j) / 2),    h(m) = Σ_x exp(−‖x − m‖² / σ²),

    and the midpoints lie on a grid of half the step.
    """

    grid: GridGeometry
    h: Array  # flattened over the grid of midpoints
    constant_column: Array  # the column of a constant basis, which comes last; empty without one

    @property
    def size(self) -> int:
        return len(self.constant_column) or prod(self.grid.shape)

    @property
    def layout_key(self) -> tuple[Any, ...]:
        return ("compact", self.size, self.grid)

    def get_values(self) -> Array:
        return np.concatenate([self.h, self.constant_column])

    def with_values(self, values: Array) -> CompactGram:
        return replace(self, h=values[: len(self.h)], constant_column=values[len(self.h) :])

    def diagonal(self) -> Array:
        return np.concatenate([self.h[2 * self._midpoint_offsets], self.constant_column[-1:]])

    def get_block(self, row_indices: ArrayLike, column_indices: ArrayLike | None = None) -> Array:
        rows = np.asarray(row_indices, dtype=np.intp)
        columns = rows if column_indices is None else np.asarray(column_indices, dtype=np.intp)
        # The constant basis is clipped to the last Gaussian's index. Its entries are overwritten below.
        row_offsets = self._midpoint_offsets.take(rows, mode="clip")
        column_offsets = self._midpoint_offsets.take(columns, mode="clip")
        block = np.empty((len(rows), len(columns)))
        chunk_size = max(1, 2**15 // max(1, len(columns)))  # temporaries that stay in the cache
        for row_offset in range(0, len(rows), chunk_size):
            chunk_offsets = row_offsets[row_offset : row_offset + chunk_size, None]
            overlap = self._overlaps.take(chunk_offsets + len(self.h) // 2 - column_offsets)
            np.multiply(
                self.h.take(chunk_offsets + column_offsets),
                overlap,
                out=block[row_offset : row_offset + chunk_size],
            )
        if len(self.constant_column):
            block[rows == self.size - 1] = self.constant_column[columns]
            block[:, columns == self.size - 1] = self.constant_column[rows, None]
        return block

    def multiply(self, vectors: Array) -> Array:
        # The block of D between slabs i and i + d is the matrix of midpoint 2i + d times one overlap.
        slabs, midpoint_matrices, overlaps = self._slab_decomposition
        slab_count, radius = len(slabs), len(overlaps) // 2
        padded = np.pad(vectors.T[slabs].transpose(0, 2, 1), ((radius, radius), (0, 0), (0, 0)))
        half_radius = (radius + 1) // 2
        neighbours = padded[
            np.arange(len(midpoint_matrices))[:, None] // 2
            + np.arange(-half_radius, half_radius + 1)
            + radius
        ]
        products = (
            neighbours.reshape(len(midpoint_matrices), -1, slabs.shape[1]) @ midpoint_matrices
        ).reshape(neighbours.shape)
        slab_products = np.zeros((slab_count, *neighbours.shape[2:]))
        for d, overlap in enumerate(overlaps, start=-radius):
            first_slab, end_slab = max(0, -d), min(slab_count, slab_count - d)
            slab_products[first_slab:end_slab] += (
                overlap * products[2 * first_slab + d : 2 * end_slab + d - 1 : 2, (d + 1) // 2 + half_radius]
            )
        result = np.empty_like(vectors)
        result.T[slabs] = slab_products.transpose(0, 2, 1)
        if len(self.constant_column):
            result[:, :-1] += np.outer(vectors[:, -1], self.constant_column[:-1])
            result[:, -1] = vectors @ self.constant_column
        return result

    @cached_property
    def _slab_decomposition(self) -> tuple[Indices, Array, Array]:
        """The grid sliced along its longest axis: the slabs' indices, midpoints' matrices and overlaps."""
        shape = self.grid.shape
        axis = int(np.argmax(shape))
        slabs = np.moveaxis(np.arange(prod(shape)).reshape(shape), axis, 0).reshape(shape[axis], -1)
        stride = prod(2 * n - 1 for n in shape[axis + 1 :])
        offsets = self._midpoint_offsets[slabs[0]]
        centre = len(self.h) // 2
        starts = stride * np.arange(2 * shape[axis] - 1)
        midpoint_matrices = np.stack([self.h[start + offsets[:, None] + offsets] for start in starts])
        midpoint_matrices *= self._overlaps[centre + offsets[:, None] - offsets]
        radius = min(self.grid.overlap_radius[axis], shape[axis] - 1)
        return slabs, midpoint_matrices, self._overlaps[centre + stride * np.arange(-radius, radius + 1)]

    @cached_property
    def _midpoint_offsets(self) -> Indices:
        """Half of each centre's index in `h`. The sum of two offsets is the index of their midpoint."""
        grid_indices = np.indices(self.grid.shape).reshape(len(self.grid.shape), -1)
        return np.asarray(np.ravel_multi_index(tuple(grid_indices), [2 * n - 1 for n in self.grid.shape]))

    @cached_property
    def _overlaps(self) -> Array:
        """exp(−‖μ_i − μ_j‖² / 4σ²) for every displacement, laid out like `h` with zero at the centre."""
        axes = zip(self.grid.shape, self.grid.spacing, strict=True)
        factors = [evaluate_gaussian((np.arange(1 - n, n) * step / 2) ** 2) for n, step in axes]
        return reduce(lambda left, right: np.outer(left, right).ravel(), factors)
