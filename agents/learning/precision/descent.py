"""The search over graphs: sweeps select the edges, and exact refits estimate their values."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .initialization import find_chow_liu_forest, find_significant_partial_correlations
from .layout import Array, Graph
from .problem import WhitenedProblem
from .refit import refit_on_graph
from .solvers import Solver
from .sweep import BlockCoordinateDescent, Iterate

type StopReason = Literal["converged", "too few samples", "sweep limit", "refit limit"]


@dataclass(frozen=True)
class DescentSettings:
    """The block solver, whether to refit, and the stopping criteria of a `Descent`."""

    solve: Solver
    refit: bool
    tolerance: float
    max_sweeps: int


class Descent:
    """A monotone minimisation of the objective from `start`. A step that would increase it is rejected."""

    def __init__(
        self, problem: WhitenedProblem, penalty: Array, initial_estimate: Iterate, settings: DescentSettings
    ) -> None:
        self._problem = problem
        self.penalty = penalty
        self._settings = settings
        self._is_refit_converged = True
        self.estimate = initial_estimate
        self.history = [initial_estimate.evaluate_objective(penalty)]
        self.sweeps = 0
        self.stop_reason: StopReason = "sweep limit"

    def select_initial_graph(self, effective_samples: float) -> None:
        """Move to the better of the partial-correlation graph and the Chow–Liu forest, if it improves.

        The former uses S⁻¹, so it requires `effective_samples` ≥ 2d.
        """
        problem = self._problem
        if problem.is_full_rank and effective_samples >= 2 * problem.blocks.column_count:
            self._refit_if_better(
                find_significant_partial_correlations(problem, self.penalty, effective_samples), problem.S
            )
        forest, objective = find_chow_liu_forest(problem, self.penalty)
        if objective < self.history[-1] - self._settings.tolerance:
            self._refit_if_better(forest, problem.S)

    def run(self) -> None:
        """Alternate sweeps and refits until convergence or the sweep limit, and set `stop_reason`."""
        settings = self._settings
        sweeper = BlockCoordinateDescent(self._problem, self.penalty, settings.solve)
        while self.sweeps < settings.max_sweeps:
            has_graph_changed = sweeper.sweep_nodes(self.estimate, force_update=not settings.refit)
            self.sweeps += 1
            self.history.append(self.estimate.evaluate_objective(self.penalty))
            if settings.refit and has_graph_changed:
                self._refit_if_better(self.estimate.graph, self.estimate.covariance)
            elif not has_graph_changed and self.history[-2] - self.history[-1] <= settings.tolerance:
                stop_reason: StopReason = "converged" if self._is_refit_converged else "refit limit"
                self.stop_reason = "too few samples" if sweeper.is_sample_limited else stop_reason
                return

    def _refit_if_better(self, graph: Graph, initial_covariance: Array) -> None:
        """Refit on `graph` from `initial_covariance`, and accept the result if it lowers the objective."""
        refitted_estimate, converged = refit_on_graph(
            self._problem, graph, initial_covariance, self._settings.tolerance
        )
        if (
            refitted_estimate is not None
            and refitted_estimate.evaluate_objective(self.penalty) < self.history[-1]
        ):
            self.estimate = refitted_estimate
            self.history.append(refitted_estimate.evaluate_objective(self.penalty))
        if np.array_equal(graph, self.estimate.graph):
            self._is_refit_converged = converged


def run_descent(
    problem: WhitenedProblem,
    penalty: Array,
    settings: DescentSettings,
    effective_samples: float,
    warm_start: Iterate | None = None,
) -> Descent:
    """Return the completed search of `problem` under `penalty`. `warm_start`, if any, is not modified."""
    descent = Descent(problem, penalty, deepcopy(warm_start) or Iterate.from_empty_graph(problem), settings)
    if warm_start is None and settings.refit:
        descent.select_initial_graph(effective_samples)
    descent.run()
    return descent
