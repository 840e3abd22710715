"""The batched active-set search for the γ of maximum evidence, with unit noise and unit-norm bases.

It has the fixed points of the paper's Algorithm 1, equation (11). That algorithm updates one basis at a time,
whereas each step here updates every active γ and a batch of new ones by a damped, box-constrained Newton
step. Every step recomputes the Cholesky factor, so rounding errors do not accumulate at high SNR.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from ..linalg.gram import Array, Indices
from .newton import build_quadratic_model, solve_projected_newton_step

MIN_GAIN = 1e-9
"""The minimum increase in twice the log evidence for which a basis is added."""
MIN_S = 1e-13  # below this, S_n is rounding error
DUPLICATE_COSINE = 1 - 1e-9
"""The cosine above which two bases are duplicates."""
MAX_BATCH_CORRELATION = 0.5
"""Of two new bases with a higher correlation, only the one with the larger gain joins a batch."""
MIN_BATCH_GAIN_FRACTION = 0.01
"""The fraction of the best gain that a basis needs to join the same batch."""
SCREENING_DRIFT_FACTOR = 3.0
"""Screening assumes that Q/√S has risen by at most this multiple of Q's change since S was cached."""
SCREENING_THRESHOLD = 0.9
"""The estimated upper bound on Q²/S above which S is recomputed."""
EXTRAPOLATION_GAIN_FRACTION = 0.75
"""A step is doubled if it gains this fraction of its linear prediction. An exact Newton step gains 0.5."""
MAX_STEP_DOUBLINGS = 6
STEP_TOLERANCE = 1e-3  # a Newton step this short leaves an error of about its square
MAX_STALLED_ITERATIONS = 6
"""The number of consecutive steps with a gain below rounding error after which the search stops."""
MAX_STEPS = 2000
EPS = float(np.finfo(float).eps)

CONVERGED, PRECISION_LIMIT, ITERATION_LIMIT = "converged", "limit of precision", "iteration limit"


@dataclass(frozen=True)
class NormalizedProblem:
    """The statistics scaled to unit noise and unit-norm bases, with accessors for blocks and rows of D."""

    get_block: Callable[[Indices, Indices], Array]
    get_rows: Callable[[Indices], Array]
    diagonal: Array
    c: Array
    max_explained: float  # yᵀy with a margin for inexact statistics: no valid fit explains more
    bound: Array  # the upper bound on γ; 0 excludes a basis
    tie_breakers: Array  # factors near 1, which break ties independently of rounding errors


class InitialModel(NamedTuple):
    """An initial active set, with its γ and its rows of D."""

    active: Indices
    gamma: Array
    rows: Array


class SearchResult(NamedTuple):
    """The final γ of a search, its stop reason and its iteration count."""

    gamma: Array
    stop_reason: str
    iterations: int


class _ActiveSetFit:
    """Equation (4) at one γ. `objective` is twice the log evidence minus a constant, or −∞ if invalid."""

    def __init__(self, problem: NormalizedProblem, active: Indices, precision: Array, gamma: Array) -> None:
        """Factorize the posterior precision. `precision` is D over `active` on entry, and is overwritten."""
        self.active, self.gamma = active, gamma
        precision.ravel()[:: len(active) + 1] += 1 / gamma
        # Flags are positional throughout (lower, clean, overwrite, …): keywords cost more than small solves.
        self.factor, failed = lapack.dpotrf(precision.T, 1, 1, 1)
        self.objective = -np.inf
        if not failed:
            c = problem.c[active]
            self.mean = lapack.dpotrs(self.factor, c, 1)[0] if len(c) else c
            self.explained_sum_of_squares = self.mean @ c
            if self.explained_sum_of_squares <= problem.max_explained:
                log_determinant = np.log(self.factor.diagonal() ** 2 * gamma).sum()
                self.objective = self.explained_sum_of_squares - log_determinant


class _FreeBases(NamedTuple):
    """The bases whose γ a step may change. Off the diagonal, ΦᵀΣ⁻¹Φ is −whitened_rows · whitened_rowsᵀ."""

    indices: Indices  # into the active set for active bases, into all bases for entering ones
    S: Array
    Q: Array
    whitened_rows: Array


def maximize_evidence(
    problem: NormalizedProblem, initial_model: Array | InitialModel, max_steps: int | None = None
) -> SearchResult:
    """Return a fixed point of equation (11), from `initial_model`, or stop on a stall or at `max_steps`."""
    if not isinstance(initial_model, InitialModel):
        active = np.flatnonzero(initial_model)
        initial_model = InitialModel(active, initial_model[active], problem.get_rows(active))
    optimizer = _ActiveSetOptimizer(problem, initial_model)
    stop_reason, step_count, converged = ITERATION_LIMIT, 0, False
    best_objective, stalled_count = optimizer.fit.objective, 0
    while step_count < (max_steps or MAX_STEPS):
        step_count += 1
        skip_screening = converged or stalled_count > 0
        entering = optimizer.select_entering_bases(skip_screening)
        if converged and entering is None and not optimizer.can_leave_bound():
            stop_reason = CONVERGED
            break
        tolerance = optimizer.estimate_rounding_error()
        converged = optimizer.take_step(optimizer.select_free_bases(skip_screening), entering, tolerance)
        stalled_count = 0 if optimizer.fit.objective > best_objective + tolerance else stalled_count + 1
        best_objective = max(best_objective, optimizer.fit.objective)
        if stalled_count >= MAX_STALLED_ITERATIONS:
            stop_reason = PRECISION_LIMIT
            break
    gamma = np.zeros(len(problem.c))
    gamma[optimizer.fit.active] = optimizer.fit.gamma
    return SearchResult(gamma, stop_reason, step_count)


class _ActiveSetOptimizer:
    """The state of a search: the current fit, the damping, and the cached S and Q for screening."""

    def __init__(self, problem: NormalizedProblem, initial_model: InitialModel) -> None:
        self.problem = problem
        self.bound = problem.bound.copy()
        self.damping = 0.01
        self.cached_S, self.cached_Q = np.zeros((2, len(problem.c)))
        for active_count in (len(initial_model.active), 0):
            active, gamma, self.active_rows = (
                initial_model.active[:active_count],
                initial_model.gamma[:active_count],
                initial_model.rows[:active_count],
            )
            self.fit = _ActiveSetFit(problem, active, self.active_rows.take(active, 1), gamma)
            if self.fit.objective > -np.inf:
                break

    def estimate_rounding_error(self) -> float:
        """Return an upper estimate of the objective's rounding error."""
        return float(1e-11 + 8 * EPS * (self.fit.mean @ self.fit.mean + self.fit.explained_sum_of_squares))

    def select_entering_bases(self, skip_screening: bool) -> tuple[_FreeBases, Array] | None:
        """Return the inactive bases with the largest gains by equation (11), and their block of D.

        They are only weakly correlated with each other. Returns None if no basis gains. If `skip_screening`
        is true, S is recomputed for every inactive basis.
        """
        problem, fit = self.problem, self.fit
        Q = problem.c - fit.mean @ self.active_rows  # equation (13)
        # S is expensive. It changes only where the model does, which the change in Q indicates.
        max_Q = np.abs(Q) + SCREENING_DRIFT_FACTOR * np.abs(Q - self.cached_Q)
        max_Q[fit.active] = 0
        threshold = 0 if skip_screening else SCREENING_THRESHOLD * self.cached_S
        screened = (max_Q * max_Q > threshold).nonzero()[0]
        self.cached_Q[screened] = screened_Q = Q[screened]
        whitened_rows = self.active_rows.take(screened, 1).T
        if whitened_rows.size:
            whitened_rows = blas.dtrsm(1.0, fit.factor, whitened_rows, 1, 1, 1, 0, 1)
        self.cached_S[screened] = S = problem.diagonal[screened] - np.vecdot(whitened_rows, whitened_rows)
        Q_squared = screened_Q * screened_Q
        candidates = ((Q_squared > S) & (S > MIN_S)).nonzero()[0]
        if not len(candidates):
            return None

        indices, S = screened[candidates], S[candidates]
        ratio = Q_squared[candidates] / S
        x = np.minimum(ratio - 1, self.bound[indices] * S)  # γS at the best γ
        gain = (ratio * x / (1 + x) - np.log1p(x)) * problem.tie_breakers[indices]  # equation (7)
        gain[ratio > problem.max_explained - fit.explained_sum_of_squares] = 0
        cosines = np.abs(self.active_rows.take(indices, 1))
        if cosines.size and cosines.max() > DUPLICATE_COSINE:
            # A duplicate of an active basis gains nothing, unless that basis is at its bound.
            gain[(cosines[fit.gamma < self.bound[fit.active]] > DUPLICATE_COSINE).any(0)] = 0
        order = (-gain).argsort()[: max(16, len(fit.active))]
        order = order[gain[order] >= max(MIN_GAIN, MIN_BATCH_GAIN_FRACTION * gain[order[0]])]
        if not len(order):
            return None

        indices, S, whitened_rows = indices[order], S[order], whitened_rows[candidates[order]]
        block = problem.get_block(indices, indices)
        # A basis with a small bound on γ barely affects another, however correlated they are.
        regularized_S = S + 1 / self.bound[indices]
        max_squared_coupling = np.multiply.outer(MAX_BATCH_CORRELATION**2 * regularized_S, regularized_S)
        is_correlated = (block - whitened_rows @ whitened_rows.T) ** 2 >= max_squared_coupling
        is_correlated.ravel()[:: len(order) + 1] = True
        selected = (is_correlated.argmax(1) == np.arange(len(order))).nonzero()[0]
        indices = indices[selected]
        return _FreeBases(indices, S[selected], Q[indices], whitened_rows[selected]), block.take(
            selected, 0
        ).take(selected, 1)

    def take_step(
        self, free_active: _FreeBases, entering: tuple[_FreeBases, Array] | None, tolerance: float
    ) -> bool:
        """Take a damped Newton step in the γ of `free_active` and `entering`. Return whether it converged.

        A step is accepted unless it lowers the objective by more than `tolerance`.
        """
        fit = self.fit
        active, gamma, rows = fit.active, fit.gamma, self.active_rows
        free, S, Q, whitened_rows = free_active
        if entering is None:
            if not len(free):
                return True
            coupling = whitened_rows @ whitened_rows.T
        else:
            (indices, new_S, new_Q, new_whitened_rows), block = entering
            whitened_rows = np.concatenate([whitened_rows, new_whitened_rows])
            coupling = whitened_rows @ whitened_rows.T
            coupling[len(free) :, len(free) :] -= block
            S, Q = np.concatenate([S, new_S]), np.concatenate([Q, new_Q])
            free = np.concatenate([free, np.arange(len(active), len(active) + len(indices))])
            active = np.concatenate([active, indices])
            rows = np.concatenate([rows, self.problem.get_rows(indices)])
            gamma = np.concatenate([gamma, np.zeros(len(indices))])

        curvature, gradient, dx_dgamma = build_quadratic_model(coupling, S, Q)
        bound, free_gamma = self.bound[active[free]], gamma[free]
        lower, upper = -free_gamma * dx_dgamma, (bound - free_gamma) * dx_dgamma
        active_block = rows.take(active, 1)

        def evaluate_step(x: Array) -> tuple[_ActiveSetFit, Indices]:
            """Return the fit after the step `x`, and the indices into `active` of its retained bases."""
            new_gamma = gamma.copy()
            new_gamma[free] = np.where(x >= upper, bound, np.maximum(x - lower, 0) / dx_dgamma)
            retained = new_gamma.nonzero()[0]
            block = (
                active_block.copy()
                if len(retained) == len(active)
                else active_block.take(retained, 0).take(retained, 1)
            )
            return _ActiveSetFit(self.problem, active[retained], block, new_gamma[retained]), retained

        while self.damping < 1e4:
            curvature.ravel()[:: len(free) + 1] = 1 + self.damping
            x = solve_projected_newton_step(curvature, gradient, lower, upper)
            if x is not None:
                trial, retained = evaluate_step(x)
                if trial.objective >= fit.objective - tolerance:
                    converged = np.abs(x).max() * max(1, self.damping / STEP_TOLERANCE) < STEP_TOLERANCE
                    if trial.objective - fit.objective > EXTRAPOLATION_GAIN_FRACTION * (gradient @ x):
                        # Near a saddle point the damped step is too short, so extrapolate it.
                        for doubling in range(1, MAX_STEP_DOUBLINGS + 1):
                            extrapolated = evaluate_step(x * 2**doubling)
                            if extrapolated[0].objective <= trial.objective + tolerance:
                                break
                            trial, retained = extrapolated
                    self.active_rows = rows if len(retained) == len(rows) else rows.take(retained, 0)
                    self.fit, self.damping = trial, max(self.damping / 4, 1e-7)
                    return bool(converged)
            self.damping = max(3 * self.damping, 0.05)
        # No step is acceptable, so the statistics are inconsistent here: exclude the entering bases.
        self.bound[active[len(fit.active) :]] = 0
        self.damping = 1.0
        return False

    def can_leave_bound(self) -> bool:
        """Return whether decreasing some γ that is at its upper bound would increase the evidence."""
        at_bound = self.fit.gamma >= self.bound[self.fit.active]
        return bool(at_bound.any() and at_bound[self.select_free_bases(skip_screening=True).indices].any())

    def select_free_bases(self, skip_screening: bool) -> _FreeBases:
        """Return the active bases whose upper bound is not binding.

        S and Q are computed from Σ_w, since equation (13) cancels at high SNR. Unless `skip_screening` is
        true, bases whose bound is clearly binding are not evaluated.
        """
        fit = self.fit
        Q = fit.mean / fit.gamma
        below_bound = fit.gamma < self.bound[fit.active]
        if skip_screening or below_bound.all():
            screened = np.arange(len(Q))
        else:
            min_Q = np.maximum(np.abs(Q) - SCREENING_DRIFT_FACTOR * np.abs(Q - self.cached_Q[fit.active]), 0)
            may_leave_bound = SCREENING_THRESHOLD * min_Q * min_Q <= self.cached_S[fit.active]
            screened = (below_bound | may_leave_bound).nonzero()[0]
        alpha, Q, indices = 1 / fit.gamma[screened], Q[screened], fit.active[screened]
        whitened_rows = np.zeros((len(screened), len(below_bound)), order="F")
        whitened_rows[np.arange(len(screened)), screened] = -alpha
        if whitened_rows.size:
            whitened_rows = blas.dtrsm(1.0, fit.factor, whitened_rows, 1, 1, 1, 0, 1)
        S = np.maximum(alpha - np.vecdot(whitened_rows, whitened_rows), EPS * alpha)
        self.cached_S[indices], self.cached_Q[indices] = S, Q
        free = (below_bound[screened] | (Q * Q < S)).nonzero()[0]
        if len(free) == len(alpha):
            return _FreeBases(screened, S, Q, whitened_rows)
        return _FreeBases(screened[free], S[free], Q[free], whitened_rows[free])
