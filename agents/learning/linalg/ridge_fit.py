"""The interface of a factorized ridge regression, and of the matrices that it solves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .blas import call_routine
from .gram import Array, Gram, Indices


class LocalCovariance(NamedTuple):
    """The posterior covariance Σ of the bases that overlap one region."""

    indices: Indices
    compute_quadratic_forms: Callable[[Array, Indices], Array]
    """Returns φᵀΣφ for each row φ of its first argument. The second has the columns' offsets in `indices`."""

    @classmethod
    def from_lower_triangle(cls, indices: Indices, lower: Array) -> LocalCovariance:
        """Return the covariance of the bases `indices` whose lower triangle is `lower`."""
        return cls(
            indices,
            lambda rows, columns: compute_quadratic_forms(lower.take(columns, 0).take(columns, 1), rows),
        )


class Covariance(NamedTuple):
    """The parts of the posterior covariance Σ that predictions need."""

    variances: Array
    iter_regions: Callable[[Array], Iterator[tuple[Indices, LocalCovariance]]]
    """Partitions positions in lattice steps, and yields each region's indices among them with its Σ."""

    @classmethod
    def from_one_region(cls, variances: Array, covariance: LocalCovariance) -> Covariance:
        """Return the covariance with `variances` whose only region has `covariance`."""
        return cls(variances, lambda positions: iter([(np.arange(len(positions)), covariance)]))


class RidgeSolution(ABC):
    """The solution of equations (2) and (4) at positive `ratios` γ/σ², in units where σ² is 1.

    The weights' posterior covariance is Σ = (D + Γ⁻¹)⁻¹, with Γ = diag(`ratios`).
    """

    ratios: Array
    weights: Array
    penalized_residual: float  # the minimum of |y − Φw|² + Σ w²/ratio
    log_determinant: float  # of I + ΦΓΦᵀ

    def compute_log_evidence(self, reading_count: float, noise_variance: float) -> float:
        """Return the log evidence of `reading_count` readings with `noise_variance`."""
        return -0.5 * float(
            reading_count * np.log(2 * np.pi * noise_variance)
            + self.log_determinant
            + self.penalized_residual / noise_variance
        )

    @abstractmethod
    def compute_variances(self) -> Array:
        """Return the diagonal of Σ."""


class RidgeFit(RidgeSolution):
    """A solution that also gives blocks of Σ."""

    def estimate_variances(self) -> Array:
        """Return an unbiased estimate of the diagonal of Σ, which is accurate in sums over many bases."""
        return self.compute_variances()

    @abstractmethod
    def project_covariance(self, vectors: Array) -> Array:
        """Return VᵀΣV, where V is `vectors` and has a row per basis."""

    @abstractmethod
    def compute_covariance(self) -> Covariance:
        """Return Σ by region. It may overwrite the factorization, so this must be the fit's last use."""


class PrunableGram(Gram):
    """A D of many bases, whose submatrices can be solved without forming all of it."""

    grid = None

    @abstractmethod
    def restrict(self, keep_mask: NDArray[np.bool_]) -> PrunableGram:
        """Return the submatrix of the bases in `keep_mask`, reindexed."""

    @abstractmethod
    def fit_ridge(self, c: Array, yy: float, ratios: Array) -> RidgeSolution:
        """Return the solution at `ratios` for the readings with c = Φᵀy and `yy` = yᵀy."""


class FactorizableGram(PrunableGram):
    """A D whose solutions are exact factorizations."""

    @abstractmethod
    def restrict(self, keep_mask: NDArray[np.bool_]) -> FactorizableGram: ...

    @abstractmethod
    def fit_ridge(self, c: Array, yy: float, ratios: Array) -> RidgeFit: ...


def compute_quadratic_forms(lower: Array, rows: Array) -> Array:
    """Return xᵀMx for each x in `rows`. Using only M's lower triangle, `lower`, halves the arithmetic."""
    if not rows.size:
        return np.zeros(len(rows))
    rows = np.asfortranarray(rows)
    call_routine("dtrmm", "RUNN", *rows.shape, 2.0, np.asfortranarray(lower.T), products := rows.copy("F"))
    forms: Array = np.einsum("ij,ij->i", products, rows) - (rows * rows) @ lower.diagonal()
    return forms
