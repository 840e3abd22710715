"""Ridge regression on a dense Φ of M rows and N columns, in the smaller of the two spaces.

In the weights' space it factorizes D + Γ⁻¹, which is N × N. In the readings' space it factorizes their
covariance C = I + ΦΓΦᵀ, which is M × M, and by Woodbury's identity

    w = ΓΦᵀC⁻¹y,    Σ = Γ − ΓΦᵀC⁻¹ΦΓ.

Neither cost depends on how the bases overlap, or on the number of axes.
"""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from scipy.linalg import blas

from .cholesky import DenseCholesky
from .dissection import EliminationTree, Front
from .gram import Array, DenseGram, Gram, Indices
from .multifrontal import SparseGram
from .ridge_fit import Covariance, FactorizableGram, LocalCovariance, RidgeFit


class DesignGram(FactorizableGram):
    """D = ΦᵀΦ, stored as `transposed_design` Φᵀ together with the readings' `values` y."""

    def __init__(self, transposed_design: Array, values: Array) -> None:
        self.transposed_design, self.values = transposed_design, values
        self._cached_restriction: tuple[NDArray[np.bool_], DesignGram] | None = None

    @property
    def size(self) -> int:
        return len(self.transposed_design)

    @property
    def layout_key(self) -> tuple[Any, ...]:
        return ("upper triangle", self.size)

    def get_values(self) -> Array:
        return DenseGram(self._matrix).get_values()

    def with_values(self, values: Array) -> Gram:
        """Return the matrix with the upper triangle `values`. It has no Φ, and so is one dense front."""
        rows, columns = np.triu_indices(self.size)
        tree = EliminationTree([Front(slice(0, self.size), np.empty(0, np.intp), None)])
        return SparseGram(sparse.csr_array((values, (rows, columns)), (self.size, self.size)), tree)

    def diagonal(self) -> Array:
        return self._diagonal.copy()

    def get_block(self, row_indices: ArrayLike, column_indices: ArrayLike | None = None) -> Array:
        rows = self.transposed_design[np.asarray(row_indices, dtype=np.intp)]
        columns = (
            rows if column_indices is None else self.transposed_design[np.asarray(column_indices, np.intp)]
        )
        return np.asarray(rows @ columns.T)

    def multiply(self, vectors: Array) -> Array:
        return np.asarray(vectors @ self.transposed_design @ self.transposed_design.T)

    def restrict(self, keep_mask: NDArray[np.bool_]) -> DesignGram:
        if keep_mask.all():
            return self
        if self._cached_restriction and np.array_equal(self._cached_restriction[0], keep_mask):
            return self._cached_restriction[1]
        submatrix = DesignGram(self.transposed_design[keep_mask], self.values)
        if "_matrix" in vars(self):
            submatrix._matrix = self._matrix[keep_mask].compress(keep_mask, 1)
        elif submatrix.size <= len(self.values):
            # Successive steps of the prior's fit mostly request the same mask, and can share its D.
            self._cached_restriction = keep_mask.copy(), submatrix
        return submatrix

    def fit_ridge(self, c: Array, yy: float, ratios: Array) -> RidgeFit:
        if self.size > len(self.values):
            return DualFit(self.transposed_design, self.values, yy, ratios)
        return PrimalFit(self._matrix, c, yy, ratios)

    @cached_property
    def _matrix(self) -> Array:
        return np.asarray(self.transposed_design @ self.transposed_design.T)

    @cached_property
    def _diagonal(self) -> Array:
        return np.asarray(np.vecdot(self.transposed_design, self.transposed_design))


class PrimalFit(RidgeFit):
    """The fit in the weights' space, from the dense `D`."""

    def __init__(self, D: Array, c: Array, yy: float, ratios: Array) -> None:
        precision = D.copy()
        precision.ravel()[:: len(D) + 1] += 1 / ratios
        factor = DenseCholesky(precision)
        self.ratios, (self.weights, explained_sum_of_squares) = ratios, factor.solve(c)
        self.penalized_residual = yy - explained_sum_of_squares
        self.log_determinant = factor.log_determinant + float(np.log(ratios).sum())
        self._factor = factor

    def compute_variances(self) -> Array:
        return self._covariance.diagonal().copy()

    def project_covariance(self, vectors: Array) -> Array:
        return np.asarray(vectors.T @ self._covariance @ vectors)

    def compute_covariance(self) -> Covariance:
        covariance = LocalCovariance.from_lower_triangle(np.arange(len(self.ratios)), self._covariance)
        return Covariance.from_one_region(self.compute_variances(), covariance)

    @cached_property
    def _covariance(self) -> Array:
        return self._factor.compute_inverse() if len(self.ratios) else np.empty((0, 0))


class DualFit(RidgeFit):
    """The fit in the readings' space. Any excess of `yy` over yᵀy adds to the residual, as in the others."""

    def __init__(self, transposed_design: Array, values: Array, yy: float, ratios: Array) -> None:
        self.ratios = ratios
        self._scaled_design = transposed_design * np.sqrt(ratios)[:, None]  # Γ^½ Φᵀ
        covariance = blas.dsyrk(1.0, self._scaled_design.T, lower=1).T
        covariance.ravel()[:: len(values) + 1] += 1
        self._factor = DenseCholesky(covariance)
        residuals, penalized_residual = self._factor.solve(values)
        self.weights = ratios * (transposed_design @ residuals)
        self.penalized_residual = penalized_residual + yy - float(values @ values)
        self.log_determinant = self._factor.log_determinant

    def compute_variances(self) -> Array:
        # Rounding must not make a well-determined weight's variance negative.
        unexplained_fractions = 1 - np.vecdot(self._whitened_design, self._whitened_design)
        return np.asarray(self.ratios * np.maximum(unexplained_fractions, np.finfo(float).eps))

    def project_covariance(self, vectors: Array) -> Array:
        scaled_vectors = vectors * np.sqrt(self.ratios)[:, None]
        whitened = scaled_vectors.T @ self._whitened_design
        return np.asarray(scaled_vectors.T @ scaled_vectors - whitened @ whitened.T)

    def compute_covariance(self) -> Covariance:
        scales, whitened_design = np.sqrt(self.ratios), self._whitened_design

        def compute_quadratic_forms(rows: Array, columns: Indices) -> Array:
            scaled_rows = rows * scales[columns]
            whitened = scaled_rows @ whitened_design[columns]
            return np.asarray(np.vecdot(scaled_rows, scaled_rows) - np.vecdot(whitened, whitened))

        covariance = LocalCovariance(np.arange(len(scales)), compute_quadratic_forms)
        return Covariance.from_one_region(self.compute_variances(), covariance)

    @cached_property
    def _whitened_design(self) -> Array:
        """Γ^½ Φᵀ L⁻ᵀ, for C = LLᵀ. It overwrites the scaled design."""
        return self._factor.solve_lower_in_place(self._scaled_design.T).T
