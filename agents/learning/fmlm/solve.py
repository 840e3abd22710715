"""Fast marginal likelihood maximisation from the statistics alone (Manss, Shutin and Leus, 2020)."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..linalg.gram import Array, CompactGram, DenseGram, GridGeometry, Indices, NotPositiveDefiniteError
from ..linalg.low_rank import LowRankFactor
from ..posterior import Posterior, compute_low_rank_posterior, posterior_at
from ..statistics import RELATIVE_RESOLUTION, Statistics, validate_noise_std, validate_vector
from .active_set import ITERATION_LIMIT, NormalizedProblem, SearchResult, maximize_evidence
from .block_coordinate import search_block_coordinate, should_use_tiles
from .greedy_init import initialize_greedily
from .intercept_init import initialize_on_grid
from .local_init import PatchInitializer, prune_duplicates, should_use_patches
from .noise import compute_residual_variance, estimate_initial_noise
from .working_set import search_working_set

MAX_NOISE_ITERATIONS = 100
MAX_AMPLIFIED_ERROR = 0.05
"""The maximum error in D, after amplification by γ, as a fraction of the noise variance."""
MIN_NOISE_STD = 1e-100  # the estimate where y is 0 or there are no readings
_MAX_EXPANDED_SIZE = 400  # up to which all of a compact D costs less than the rows that a search reads

type SearchStrategy = Callable[[Statistics, float, Array, Array], Posterior]
"""Maps the statistics, the noise's standard deviation, the bound on γ and the initial γ to a posterior."""


class ConvergenceWarning(RuntimeWarning):
    """The search stopped before it reached a fixed point."""


def fmlm(
    stats: Statistics,
    noise_std: float | None = None,
    *,
    max_variance: ArrayLike = np.inf,
    start: ArrayLike | Posterior | None = None,
    search: SearchStrategy | None = None,
) -> Posterior:
    """Find prior variances γ that maximise the evidence, equation (3), and return the posterior at them.

    `noise_std=None` estimates the noise. `max_variance` bounds γ, by a scalar or one value per basis.
    `start`, a γ or an earlier posterior, initializes the search. The default is the empty model.
    `search` replaces `stats.default_search`, or else `search_active_set`. It needs a `noise_std`.
    """
    if not isinstance(stats, Statistics):
        raise TypeError(f"stats must be Statistics.from_data(Phi, y), not {type(stats).__name__}")
    bound = validate_max_variance(max_variance, stats.size)
    gamma = _validate_start(start, stats.size)
    if noise_std is not None:
        search = search or stats.default_search or search_active_set
        posterior = search(stats, validate_noise_std(noise_std), bound, gamma)
    elif search is None:
        posterior = _solve_with_unknown_noise(stats, bound, gamma)
    else:
        raise ValueError("search needs a noise_std: only search_active_set can estimate the noise")
    if not posterior.converged:
        warnings.warn(f"FMLM did not converge in {posterior.iterations} iterations", ConvergenceWarning, 2)
    return posterior


def _solve_with_unknown_noise(stats: Statistics, bound: Array, gamma: Array) -> Posterior:
    """Return the posterior from maximising the evidence alternately over γ and the noise, from `gamma`.

    A lower bound prevents the noise from collapsing to zero. It stops after `MAX_NOISE_ITERATIONS`.
    """
    if stats.yy <= MIN_NOISE_STD**2 or stats.count <= 0:
        return search_active_set(stats, MIN_NOISE_STD, np.zeros(stats.size), gamma)
    problem, _ = _normalize_problem(stats, float(np.sqrt(stats.yy)), bound)
    noise_std, min_noise_std = estimate_initial_noise(stats, problem)
    iterations = 0
    for _ in range(MAX_NOISE_ITERATIONS):
        posterior = search_active_set(stats, noise_std, bound, gamma)
        iterations += posterior.iterations
        next_noise_std = max(float(np.sqrt(compute_residual_variance(stats, posterior))), min_noise_std)
        rounding_error = RELATIVE_RESOLUTION * stats.yy / (stats.count * noise_std)
        if abs(next_noise_std - noise_std) < noise_std * 1e-3 + rounding_error:
            return replace(posterior, iterations=iterations)
        noise_std, gamma = next_noise_std, posterior.gamma
    return replace(posterior, stop_reason=ITERATION_LIMIT, converged=False, iterations=iterations)


def search_active_set(stats: Statistics, noise_std: float, bound: Array, initial_gamma: Array) -> Posterior:
    """Return the posterior at a fixed point of equation (11), found by adding and removing bases."""
    clamped_noise_std = clamp_noise_std(stats, noise_std)
    problem, gamma_unit = _normalize_problem(stats, clamped_noise_std, bound)
    factor = _scale_low_rank_factor(stats, problem, gamma_unit, clamped_noise_std)
    with np.errstate(over="ignore"):
        initial_gamma = np.minimum(initial_gamma / gamma_unit, np.minimum(problem.bound, 1e30))
    result = _solve_normalized(
        problem, stats.gram.grid, factor, np.where(initial_gamma > 1e-30, initial_gamma, 0.0)
    )
    gamma = result.gamma * gamma_unit
    # A γ at its bound must equal it exactly after rescaling.
    gamma = np.where(gamma > bound * (1 - 1e-14), bound, gamma)
    if factor and stats.low_rank_factor and np.count_nonzero(gamma) > 2 * len(factor.z):
        posterior = compute_low_rank_posterior(stats, stats.low_rank_factor, gamma, noise_std)
    else:
        posterior = posterior_at(stats, gamma, noise_std)
    converged = result.stop_reason != ITERATION_LIMIT
    return replace(
        posterior, stop_reason=result.stop_reason, converged=converged, iterations=result.iterations
    )


def _scale_low_rank_factor(
    stats: Statistics, problem: NormalizedProblem, gamma_unit: Array, noise_std: float
) -> LowRankFactor | None:
    """Return D's low-rank factor in the units of `problem`, or None if the search should not use it.

    It applies where the bounds may distribute the fit over many bases, and γ does not amplify its error.
    """
    if not (factor := stats.low_rank_factor) or np.isinf(problem.bound).sum() > len(factor.z):
        return None
    max_gamma = np.where(np.isinf(problem.bound), problem.max_explained, problem.bound) * gamma_unit
    if factor.max_error * max_gamma.sum() > MAX_AMPLIFIED_ERROR * noise_std**2:
        return None
    scale = problem.diagonal * np.sqrt(gamma_unit) / noise_std
    return factor._replace(
        R=factor.R * scale, z=factor.z / noise_std, c_remainder=factor.c_remainder * scale / noise_std
    )


def _solve_normalized(
    problem: NormalizedProblem, grid: GridGeometry | None, factor: LowRankFactor | None, initial_gamma: Array
) -> SearchResult:
    """Search from `initial_gamma` with the method that suits `grid` and `factor`.

    If a specialized method fails to factorize D, the batched active-set search is the fallback.
    """
    with suppress(NotPositiveDefiniteError):
        if factor:
            return search_working_set(problem, factor, initial_gamma)
        if grid is not None and should_use_tiles(grid):
            if not initial_gamma.any() and should_use_patches(problem):
                initial_gamma = initialize_on_grid(problem, grid)
            return search_block_coordinate(problem, grid, initial_gamma)
        if grid is None and not initial_gamma.any() and should_use_patches(problem):
            initial_gamma = prune_duplicates(
                problem, PatchInitializer(problem).run_sweeps(exact_after_stall=True)
            )
    return maximize_evidence(problem, initial_gamma if initial_gamma.any() else initialize_greedily(problem))


def clamp_noise_std(stats: Statistics, noise_std: float) -> float:
    """Return `noise_std`, raised to the resolution of `stats` so that a search cannot fit rounding errors."""
    return max(noise_std, float(np.sqrt(RELATIVE_RESOLUTION * max(stats.yy, 0.0) / max(stats.count, 1.0))))


def find_usable_bases(diagonal: Array, noise_std: float, bound: Array) -> tuple[NDArray[np.bool_], Array]:
    """Return the mask of bases with a reliable `diagonal` of D, and `bound` limited by D's accuracy."""
    # A negative diagonal entry measures the error of the statistics. A usable entry must far exceed both
    # that error and the tails that were flushed to zero. The prior precision must exceed the error too.
    error = max(-float(diagonal.min()), 0.0)
    usable_mask = diagonal > max(1e3 * error, 1e-80 * diagonal.max(), 1e-300)
    return usable_mask, np.minimum(bound, MAX_AMPLIFIED_ERROR * noise_std**2 / error) if error else bound


def _normalize_problem(stats: Statistics, noise_std: float, bound: Array) -> tuple[NormalizedProblem, Array]:
    """Return the problem scaled to unit noise and unit-norm bases, and the unit of each normalized γ."""
    gram = stats.gram
    if isinstance(gram, CompactGram) and gram.size <= _MAX_EXPANDED_SIZE:
        gram = DenseGram(gram.to_dense())
    diagonal = gram.diagonal()
    usable_mask, bound = find_usable_bases(diagonal, noise_std, bound)
    diagonal = np.where(usable_mask, diagonal, 1.0)
    scale = usable_mask / np.sqrt(diagonal)
    gamma_unit = noise_std**2 / diagonal

    def scale_in_place(matrix: Array, row_scales: Array, column_scales: Array) -> Array:
        matrix *= column_scales
        matrix *= row_scales[:, None]
        return matrix

    def get_block(rows: Indices, columns: Indices) -> Array:
        return scale_in_place(gram.get_block(rows, columns), scale[rows], scale[columns])

    def get_rows(indices: Indices) -> Array:
        return scale_in_place(gram.columns(indices).T, scale[indices], scale)

    # Ties in gain go to the largest norm, then the lowest index. Rounding makes near ties exact.
    rank = np.argsort(np.argsort(-np.log(diagonal).round(6), kind="stable"))
    with np.errstate(over="ignore"):
        scaled_bound = np.where(usable_mask, bound / gamma_unit, 0.0)
    max_explained = max(stats.yy, 0.0) / noise_std**2 * (1 + 1e-3)
    c = stats.c * scale / noise_std
    tie_breakers = 1 - 1e-6 * rank / len(rank)
    problem = NormalizedProblem(
        get_block, get_rows, usable_mask.astype(float), c, max_explained, scaled_bound, tie_breakers
    )
    return problem, gamma_unit


def validate_max_variance(max_variance: ArrayLike, basis_count: int) -> Array:
    """Return `max_variance` broadcast to `basis_count` non-negative floats, or raise `ValueError`."""
    try:
        bound = np.broadcast_to(np.asarray(max_variance, dtype=np.float64), basis_count)
    except (TypeError, ValueError) as error:
        raise ValueError(f"max_variance must be a scalar or {basis_count} values, one per basis") from error
    if not (bound >= 0).all():
        raise ValueError("max_variance must not be negative or NaN")
    return bound


def _validate_start(start: ArrayLike | Posterior | None, basis_count: int) -> Array:
    """Return the initial γ of `basis_count` bases that `start` specifies. None gives zeros."""
    if start is None:
        return np.zeros(basis_count)
    gamma = validate_vector("start", start.gamma if isinstance(start, Posterior) else start, basis_count)
    if (gamma < 0).any():
        raise ValueError("start must not be negative")
    return gamma
