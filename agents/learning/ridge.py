"""The ridge model: one prior variance γ₀ for all bases, selected by maximum evidence."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh_tridiagonal, lapack

from .linalg.gram import Array
from .linalg.low_rank import LowRankFactor
from .statistics import RELATIVE_RESOLUTION, Statistics, validate_noise_std

MAX_EXACT_BASIS_COUNT = 3500
"""The largest N for which the full D is tridiagonalized, at a cost of O(N³)."""
LANCZOS_STEP_COUNT = 150
PROBE_COUNT = 2
"""The number of random probe vectors in the estimate of the log determinant."""

# Maps r = γ₀/σ² to log|I + rD| and cᵀ(D + I/r)⁻¹c, or to None if I + rD is not positive definite.
EvidenceTerms = Callable[[float], tuple[float, float] | None]


@dataclass(frozen=True)
class Ridge:
    """The common prior variance, the noise's standard deviation, and their log evidence by equation (2)."""

    gamma: float
    noise_std: float
    log_evidence: float


def fit_ridge(stats: Statistics, noise_std: float | None = None, constant: bool = False) -> Ridge:
    """Return the ridge model that maximises the evidence over γ₀, and over `noise_std` if that is None.

    If `constant` is true, the last basis is an offset with a flat prior. It is projected out, and the
    evidence is that of the remaining M − 1 contrasts, so the result is independent of the field's mean.

    Where the evidence is flat in γ₀/σ², the smallest ratio within 0.5 of the best log evidence is selected.

    The evidence is exact up to `MAX_EXACT_BASIS_COUNT` bases, and wherever D has a low rank. Otherwise only
    matrix-vector products with D are used, and its determinant is a Lanczos estimate from fixed random
    probes: γ₀ is then accurate to a few percent, and the log evidence to a few times √N.
    """
    fixed_variance = None if noise_std is None else validate_noise_std(noise_std) ** 2
    basis_count = stats.size - bool(constant)
    diagonal = stats.gram.diagonal()
    has_offset = bool(constant and diagonal[-1] > 0)
    yy = max(stats.yy - (stats.c[-1] ** 2 / diagonal[-1] if has_offset else 0.0), 0.0)
    degrees_of_freedom = max(stats.count - has_offset, 0.0)
    min_residual = max(RELATIVE_RESOLUTION * stats.yy, 1e-200)
    if stats.low_rank_factor:
        evaluate_terms = _build_low_rank_terms(stats.low_rank_factor, basis_count, has_offset)
    elif basis_count <= MAX_EXACT_BASIS_COUNT:
        evaluate_terms = _build_exact_terms(stats, basis_count, has_offset)
    else:
        evaluate_terms = _build_lanczos_terms(stats, basis_count, has_offset)
    max_diagonal = float(diagonal[:basis_count].max(initial=0.0)) or 1.0

    def fit_at_ratio(log_ratio: float) -> Ridge:
        """Return the model at γ₀/σ² = exp(`log_ratio`) / `max_diagonal`, with evidence −∞ if invalid."""
        ratio = float(np.exp(log_ratio)) / max_diagonal
        values = evaluate_terms(ratio)
        if values is None or values[1] > yy + 1e-6 * stats.yy + min_residual:
            return Ridge(0.0, 0.0, -np.inf)
        log_determinant, explained_sum_of_squares = values
        residual = max(yy - explained_sum_of_squares, min_residual)
        variance = fixed_variance or residual / max(degrees_of_freedom, 1.0)
        log_evidence = -0.5 * (
            degrees_of_freedom * np.log(2 * np.pi * variance) + log_determinant + residual / variance
        )
        return Ridge(float(ratio * variance), float(np.sqrt(variance)), float(log_evidence))

    def evaluate_objective(log_ratio: float) -> float:
        """Return the log evidence minus its rounding error, which causes spurious maxima at large ratios."""
        ridge = fit_at_ratio(log_ratio)
        if ridge.noise_std == 0:
            return -np.inf
        residual_scale = 0 if fixed_variance else stats.yy / ridge.noise_std**2
        rounding_error = RELATIVE_RESOLUTION * (basis_count * np.exp(log_ratio) + residual_scale)
        return float(ridge.log_evidence - 0.1 * rounding_error)

    return fit_at_ratio(_maximize_scalar(evaluate_objective, np.arange(-14.0, 31.0)))


def _maximize_scalar(objective: Callable[[float], float], grid: Array) -> float:
    """Return the maximiser of `objective`, by a search over `grid` and successive parabolic interpolation.

    Unlike a search that compares nearly equal values, the result varies smoothly with the statistics.
    """
    values = np.array([objective(x) for x in grid])
    near_optimal = grid[values >= values.max() - 0.5]
    if near_optimal[-1] - near_optimal[0] > 8:
        # The objective is flat, as when few readings cannot exclude zero noise: take the smallest value.
        return float(near_optimal[0])
    best_argument = float(grid[np.argmax(values)])
    for step in (1.0, 0.3, 0.1, 0.02):
        left_value, middle_value, right_value = (
            objective(best_argument - step),
            objective(best_argument),
            objective(best_argument + step),
        )
        curvature = 2 * middle_value - left_value - right_value
        if not 1e-6 * step**2 < curvature < np.inf:
            break
        best_argument += step * float(np.clip((right_value - left_value) / (2 * curvature), -1, 1))
    return best_argument


def _build_exact_terms(stats: Statistics, basis_count: int, has_offset: bool) -> EvidenceTerms:
    """Return the exact evidence terms of the first `basis_count` bases, at a cost of O(N) per ratio.

    D is reduced to a tridiagonal matrix whose first axis is c.
    """
    if basis_count == 0:
        return lambda ratio: (0.0, 0.0)
    bordered = np.zeros((basis_count + 1, basis_count + 1), order="F")
    bordered[1:, 1:] = stats.gram.get_block(np.arange(basis_count)).T
    bordered[1:, 0] = stats.c[:basis_count]
    if has_offset:
        offset_column = stats.gram.columns([basis_count])[:, 0]
        bordered[1:] -= np.outer(
            offset_column[:-1] / offset_column[-1], np.append(stats.c[-1], offset_column[:-1])
        )
    _, diagonal, off_diagonal, _, _ = lapack.dsytrd(
        bordered, lower=1, lwork=32 * (basis_count + 1), overwrite_a=1
    )
    c_norm = off_diagonal[0]
    # Reversed, so that the last pivot is that of c's axis. The leading zero handles N = 1.
    diagonal, off_diagonal = np.append(0.0, diagonal[:0:-1]), np.append(0.0, off_diagonal[:0:-1])

    def evaluate_terms(ratio: float) -> tuple[float, float] | None:
        pivots, _, failed = lapack.dpttrf(1 + ratio * diagonal, ratio * off_diagonal)
        return None if failed else (np.log(pivots).sum(), ratio * c_norm * c_norm / pivots[-1])

    return evaluate_terms


def _build_low_rank_terms(factor: LowRankFactor, basis_count: int, has_offset: bool) -> EvidenceTerms:
    """Return the evidence terms from `factor`. RRᵀ is small, and has the non-zero eigenvalues of D."""
    R = factor.R[:, :basis_count]
    if has_offset:
        offset_column = factor.R[:, -1]
        R = R - np.outer(offset_column / (offset_column @ offset_column), offset_column @ R)
    eigenvalues, eigenvectors = np.linalg.eigh(R @ R.T)
    eigenvalues = np.maximum(eigenvalues, 0)
    squared_projections = (factor.z @ eigenvectors) ** 2 * eigenvalues
    return lambda ratio: (
        np.log1p(ratio * eigenvalues).sum(),
        (squared_projections / (eigenvalues + 1 / ratio)).sum(),
    )


def _build_lanczos_terms(stats: Statistics, basis_count: int, has_offset: bool) -> EvidenceTerms:
    """Return estimated evidence terms of the first `basis_count` bases, by stochastic Lanczos quadrature.

    The quadratic form starts from c, and the log determinant from Rademacher probe vectors.
    """
    offset_column = stats.gram.columns([stats.size - 1])[:, 0]
    vectors = np.zeros((1 + PROBE_COUNT, stats.size))
    vectors[1:, :basis_count] = np.random.default_rng(0).choice([-1.0, 1.0], (PROBE_COUNT, basis_count))

    def project_out_offset(rows: Array) -> Array:
        if has_offset:
            rows = rows - np.outer(rows[:, -1] / offset_column[-1], offset_column)
        rows[:, basis_count:] = 0
        return rows

    vectors[0] = project_out_offset(stats.c[None].copy())
    basis = np.zeros((len(vectors), LANCZOS_STEP_COUNT, stats.size))
    diagonal, norms = np.zeros((2, len(vectors), LANCZOS_STEP_COUNT))
    for step in range(LANCZOS_STEP_COUNT):
        norms[:, step] = np.linalg.norm(vectors, axis=1)
        # Once the Krylov space is exhausted, the remaining vector is rounding error.
        is_active = norms[:, step] > 1e-10 * diagonal.max(axis=1)
        basis[is_active, step] = vectors[is_active] / norms[is_active, step, None]
        vectors = project_out_offset(stats.gram.multiply(basis[:, step]))
        diagonal[:, step] = np.einsum("ij,ij->i", vectors, basis[:, step])
        for vector, previous_vectors in zip(vectors, basis[:, : step + 1], strict=True):
            # The second pass is full reorthogonalization. Without it, rounding errors affect γ₀.
            for directions in (previous_vectors[-2:], previous_vectors):
                vector -= (directions @ vector) @ directions
    spectra = [eigh_tridiagonal(alphas, betas[1:]) for alphas, betas in zip(diagonal, norms, strict=True)]
    nodes = np.maximum([eigenvalues for eigenvalues, _ in spectra], 0)
    weights = (np.array([eigenvectors[0] for _, eigenvectors in spectra]) * norms[:, :1]) ** 2

    def evaluate_terms(ratio: float) -> tuple[float, float]:
        log_determinant = (weights[1:] * np.log1p(ratio * nodes[1:])).sum() / PROBE_COUNT
        return log_determinant, (weights[0] / (nodes[0] + 1 / ratio)).sum()

    return evaluate_terms
