"""Construction of D = ΦᵀΦ from a design matrix, avoiding the full product where possible."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import blas

from .gram import Array, DenseGram, Gram, symmetrize_lower

MIN_BASIS_COUNT = 1000
"""Below this size, the full product is faster than the alternatives."""
MAX_BLOCK_ROW_COUNT = 400
"""A larger block request computes all of D, since more requests are likely to follow."""
NEGLIGIBLE_ENTRY_RATIO = 1e-17
"""An entry of Φ below this fraction of its column's norm is within the rounding error of D."""
BATCH_ROW_COUNT = 400
"""The rows of Φ per product. With fewer, accumulating the products costs more than computing them."""


def build_gram(design: Array, squared_norms: Array) -> Gram:
    """Return the Gram matrix of `design`, with diagonal `squared_norms`. It is lazy for a large, wide Φ."""
    reading_count, basis_count = design.shape
    if basis_count < MIN_BASIS_COUNT:
        return DenseGram(design.T @ design)
    if reading_count < basis_count:
        return LazyGram(design.copy(), squared_norms)
    return DenseGram(_compute_gram_matrix(design, squared_norms))


class LazyGram(Gram):
    """D for more bases than readings. A sparse fit reads few of its rows, so they are computed on demand."""

    grid = None

    def __init__(self, design: Array, squared_norms: Array) -> None:
        self._design, self._diagonal = design, squared_norms

    @property
    def size(self) -> int:
        return len(self._diagonal)

    @property
    def layout_key(self) -> tuple[Any, ...]:
        return ("dense", self.size)

    def get_values(self) -> Array:
        return self._dense_gram.get_values()

    def with_values(self, values: Array) -> DenseGram:
        return DenseGram.from_upper_triangle(values, self.size)

    def diagonal(self) -> Array:
        return self._diagonal.copy()

    def get_block(self, row_indices: ArrayLike, column_indices: ArrayLike | None = None) -> Array:
        if np.size(row_indices) > MAX_BLOCK_ROW_COUNT:
            return self._dense_gram.get_block(row_indices, column_indices)
        row_design = self._get_design_columns(row_indices)
        if column_indices is None or column_indices is row_indices:
            return np.asarray(row_design.T @ row_design)
        return np.asarray(row_design.T @ self._get_design_columns(column_indices))

    def columns(self, indices: ArrayLike) -> Array:
        rows = np.ascontiguousarray(self._get_design_columns(indices).T)
        # BLAS copies Φ before it multiplies by a matrix, which costs as much as three products with a vector.
        return np.asarray(((rows[:, None] @ self._design)[:, 0] if len(rows) <= 3 else rows @ self._design).T)

    def multiply(self, vectors: Array) -> Array:
        return np.asarray(vectors @ self._design.T @ self._design)

    def _get_design_columns(self, indices: ArrayLike) -> Array:
        return self._design.take(np.asarray(indices, dtype=np.intp), 1)

    @cached_property
    def _dense_gram(self) -> DenseGram:
        return DenseGram(_compute_gram_matrix(self._design, self._diagonal))


def _compute_gram_matrix(design: Array, squared_norms: Array) -> Array:
    """Return `design`ᵀ · `design`, whose diagonal is `squared_norms`.

    For local bases, each row is non-negligible only in a short range of columns, and the others are skipped.
    """
    basis_count, thresholds = len(squared_norms), NEGLIGIBLE_ENTRY_RATIO * np.sqrt(squared_norms)
    if len(design) <= BATCH_ROW_COUNT or (np.abs(design[:: len(design) // 16]) > thresholds).mean() > 0.5:
        return np.asarray(design.T @ design)
    # Chunks of 32 rows fit in the cache.
    chunks = (design[offset : offset + 32] for offset in range(0, len(design), 32))
    nonzero_mask = np.vstack([np.packbits(np.abs(chunk) > thresholds, axis=1) != 0 for chunk in chunks])
    starts, stops = 8 * nonzero_mask.argmax(1), 8 * (nonzero_mask.shape[1] - nonzero_mask[:, ::-1].argmax(1))
    D = np.zeros((basis_count, basis_count), order="F")
    for rows in np.array_split(np.argsort(starts + stops, kind="stable"), len(design) // BATCH_ROW_COUNT):
        columns = slice(starts[rows].min(), stops[rows].max())
        D[columns, columns] += blas.dsyrk(1.0, design[rows, columns].T, lower=1)
    return symmetrize_lower(D)
