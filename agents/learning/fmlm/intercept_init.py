"""The initial model on a large grid, including the intercept, which is the weight of the constant basis.

The Gaussians can approximate a constant, so their γ adapt to any intercept and then resist changing it. A
free intercept therefore needs dozens of sweeps to converge. Instead it is fixed during each sweep of patches,
and the secant method finds its fixed point.
"""

from dataclasses import replace
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import lapack

from ..linalg.gram import Array, GridGeometry, NotPositiveDefiniteError
from .active_set import MIN_S, NormalizedProblem
from .local_init import PatchInitializer
from .schur import compute_coupling_radius

INITIAL_STEP_FACTOR = 3.0
"""The first step as a multiple of the intercept's free update, of which the γ cancel at least two thirds."""
MAX_STEP_FACTOR = 12.0
"""The maximum of that multiple, since adding or pruning a basis perturbs the secant slope."""
INTERCEPT_TOLERANCE = 0.01
"""The tolerance in standard deviations of the intercept. It changes no γ by more than about 0.1%."""
MAX_WEIGHT_ERROR = 0.05
"""The RMS error of the patches' weights, relative to √γ, above which only the tiled search is accurate."""
MAX_SWEEPS = 12
BATCH_ROW_COUNT = 64
"""Small compared with the bandwidth, so that most of each block lies inside the band."""


def initialize_on_grid(problem: NormalizedProblem, grid: GridGeometry) -> Array:
    """Return an initial γ for the Gaussians of `grid`, followed by the constant's if `problem` has one."""
    initializer = PatchInitializer(problem)
    if len(problem.c) == prod(grid.shape) or not problem.bound[-1]:
        return initializer.run_sweeps(exact_after_stall=False)
    constant_row = problem.get_rows(np.array([len(problem.c) - 1]))[0]
    gamma, intercept = _fit_single_basis(problem.diagonal[-1], problem.c[-1], problem.bound[-1])
    history: list[tuple[float, float]] = []
    inaccurate_count = 0
    for _ in range(MAX_SWEEPS):
        initializer.problem = centred_problem = replace(
            problem,
            c=problem.c - intercept * constant_row,
            max_explained=problem.max_explained - intercept * (2 * problem.c[-1] - intercept),
            bound=np.append(problem.bound[:-1], 0.0),
        )
        initializer.run_sweep(centred_problem.bound > 0)
        rhs = np.column_stack([centred_problem.c, constant_row])
        weights, constant_weights = _solve_banded_weights(problem, grid, initializer.gamma, rhs).T
        active, step = initializer.gamma > 0, 0.0
        errors = (weights - initializer.weights)[active] / np.sqrt(initializer.gamma[active])
        if errors @ errors > MAX_WEIGHT_ERROR**2 * len(errors):
            if (inaccurate_count := inaccurate_count + 1) == 2:
                break
        else:
            s = max(problem.diagonal[-1] - constant_row @ constant_weights, MIN_S)  # equation (13)
            q = centred_problem.c[-1] - constant_row @ weights + s * intercept
            gamma, free_intercept = _fit_single_basis(s, q, problem.bound[-1])
            if history and abs(free_intercept - intercept) * s**0.5 < INTERCEPT_TOLERANCE:
                break
            history.append((intercept, free_intercept - intercept))
            step = _compute_secant_step(history)
        intercept, initializer.weights = intercept + step, weights - step * constant_weights
    return np.append(initializer.gamma[:-1], gamma)


def _compute_secant_step(history: list[tuple[float, float]]) -> float:
    """Return the intercept's next step. `history` has each intercept so far, with its free update."""
    (previous_intercept, previous_update), (intercept, update) = (history * 2)[-2:]
    slope = (
        1 / INITIAL_STEP_FACTOR
        if intercept == previous_intercept
        else (previous_update - update) / (intercept - previous_intercept)
    )
    step = update / min(max(slope, 1 / MAX_STEP_FACTOR), 1)
    return step if (intercept + step) * intercept >= 0 else -intercept  # the prior has a cusp at 0


def _fit_single_basis(s: float, q: float, bound: float) -> tuple[float, float]:
    """Return one basis's optimal γ ≤ `bound` for `s` and `q` by equation (11), and its weight at that γ."""
    gamma = float(np.clip((q * q - s) / (s * s), 0, bound))
    return gamma, q * gamma / (1 + gamma * s)


def _solve_banded_weights(problem: NormalizedProblem, grid: GridGeometry, gamma: Array, rhs: Array) -> Array:
    """Return the Gaussians' weights by equation (4) at `gamma`, with each column of `rhs` as c.

    Sorted along the longest axis of `grid`, their D is a band matrix.
    """
    axis = int(np.argmax(grid.shape))
    coordinates = np.indices(grid.shape)[axis].ravel()
    weights = np.zeros(rhs.shape)
    active = np.flatnonzero(gamma)
    if not len(active):
        return weights
    active = active[coordinates[active].argsort(kind="stable")]
    ends = coordinates[active].searchsorted(coordinates[active] + compute_coupling_radius(grid, gamma)[axis])
    bandwidth = int((ends - np.arange(len(active))).max())
    band, padded_active = np.empty((len(active), bandwidth)), np.pad(active, (0, bandwidth))
    for start in range(0, len(active), BATCH_ROW_COUNT):
        rows = active[start : start + BATCH_ROW_COUNT]
        block = problem.get_block(rows, padded_active[start : start + len(rows) + bandwidth])
        band[start : start + len(rows)] = sliding_window_view(block.ravel(), bandwidth)[:: block.shape[1] + 1]
    band[:, 0] += 1 / gamma[active]
    _, weights[active], failed = lapack.dpbsv(band.T, rhs[active], lower=1, overwrite_ab=1)
    if failed:
        raise NotPositiveDefiniteError
    return weights
