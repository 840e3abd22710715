"""Fit any linear model y = Φ w + noise, of which each agent holds some rows."""

import math
from functools import partial

import numpy as np

from ...protocols.collectives import Swarm
from ...protocols.core.errors import Refusal
from ...protocols.core.requests import Array, Talk
from ...protocols.plugins.spec import PluginSpec
from ..learning.inexact import project_sum
from ..learning.statistics import Statistics
from .estimators import EstimatorSettings, LinearAgentResult, Problem, run_estimator
from .task import LocalData, MissionKind, Task

_MIN_SQUARED_NORM = 2.0**-1000
"""The squares of a column may underflow to zero while its products with other columns do not."""
_MAX_ROW_COUNT = 2.0**52  # a public bound, under which a masked sum of integers is exact


class Equations(LocalData, frozen=True):
    """One agent's rows of Φ and y."""

    Phi: Array
    y: Array

    @property
    def row_count(self) -> int:
        return len(self.y)

    @property
    def layout_description(self) -> str:
        return f"Phi of {self.Phi.shape[1]} columns"


class FitLinear(Task[Equations, LinearAgentResult], frozen=True):
    """The task of fitting a general linear model."""

    kind = MissionKind.LINEAR

    estimator: EstimatorSettings
    is_sum_exact: bool = True
    """If false, a sum that no rows could have given is projected."""

    def list_plugin_specs(self) -> list[PluginSpec]:
        return [self.estimator.plugin_spec]

    def run(self, data: Equations, swarm: Swarm) -> Talk[LinearAgentResult]:
        local_statistics = yield from swarm.work(lambda: Statistics.from_data(data.Phi, data.y))
        if not self.estimator.needs_total:
            problem = self.build_problem(local_statistics, local_statistics)
            return LinearAgentResult((yield from run_estimator(swarm, problem)), [])
        global_sum = yield from _sum_statistics(swarm, local_statistics)
        if self.is_sum_exact:
            global_statistics = local_statistics.unpack(global_sum)
        else:
            project = partial(project_sum, local_statistics, global_sum, self.estimator.fixed_noise_std)
            global_statistics = yield from swarm.run_shared_task(project)
        problem = self.build_problem(global_statistics, local_statistics)
        return LinearAgentResult((yield from run_estimator(swarm, problem)), global_sum)

    def build_problem(self, global_statistics: Statistics, local_statistics: Statistics) -> Problem:
        """Return the estimator's input, from `global_statistics` and this agent's `local_statistics`."""
        # An automatic bound suits bases of one kind and scale. These columns may be anything.
        bound = math.inf if self.estimator.max_variance == "auto" else self.estimator.max_variance
        if isinstance(bound, tuple):
            raise Refusal(
                "estimator.max_variance is a list only for a map of several levels. Set one number."
            )
        noise_std = self.estimator.fixed_noise_std
        return Problem(
            global_statistics, lambda: local_statistics, noise_std, bound, self.estimator, is_map=False
        )


def _sum_statistics(swarm: Swarm, local_statistics: Statistics) -> Talk[list[Array]]:
    """Return the sum of the members' packed `local_statistics`.

    A masked sum is in fixed point, and the columns may differ in scale by any factor. So each entry is scaled
    by its Cauchy–Schwarz bound, |D_ij| ≤ √(D_ii D_jj) and |c_i| ≤ √(D_ii yᵀy).
    """
    parts, bounds = local_statistics.pack(), None
    diagonal = np.append(local_statistics.gram.diagonal(), local_statistics.yy)
    if (diagonal_bounds := (yield from swarm.find_sum_bounds(diagonal))) is not None:
        norms = np.sqrt(np.maximum(diagonal_bounds, _MIN_SQUARED_NORM))
        column_norms = norms[:-1]
        gram_bounds = np.concatenate([norm * column_norms[row:] for row, norm in enumerate(column_norms)])
        bounds = [gram_bounds, column_norms * norms[-1], diagonal_bounds[-1:], _MAX_ROW_COUNT]
    return (yield from swarm.sum(parts, bounds))
