"""The swarm's map as readings accumulate: its sum, its model and its fit."""

from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np
from msgspec import structs

from ....protocols.collectives import Swarm
from ....protocols.core.requests import Array, Talk
from ....protocols.simulation.network import run_single_agent
from ...learning.basis import GridBasis
from ...learning.maps.binning import Observations
from ...learning.maps.bound import (
    MAX_SIGNAL_VARIANCE_RATIO,
    compute_reading_variance,
    compute_squared_basis_sum,
    select_noise_and_bound,
)
from ...learning.maps.grid import GridModel, GridPredictor
from ...learning.maps.model import MapPredictor
from ...learning.posterior import Posterior
from ...learning.statistics import Statistics
from ...model_selection.budget import MeteredSwarm
from ...model_selection.cell_plan import CellPlan
from ...model_selection.config import ModelConfig
from ...model_selection.data_summary import summarize_data
from ...model_selection.entry_sums import sum_entries
from ...model_selection.payloads import Compact
from ...model_selection.selection import select_model
from .fits import FitSummary, broadcast_fit_summary, run_final_fit, run_fmlm, solve_at_gamma
from .history import History, ReadingPool

REESTIMATION_GROWTH = 0.1
"""The growth in the readings at which γ, the noise and the bound are estimated again. That takes most of a
step's time and a third of its bytes, and a tenth more readings move the estimates by less than their error.
"""
MIN_SELECTION_READINGS = 40
MAX_PLANNING_BASES = 500  # on the finest level, until the last step: a plan takes time as their cube
MAX_EARLY_SIGNAL_RATIO = 4.0  # of the prior variance to the readings', until half of the region is covered


class IncrementalMap:
    """The map of the members' readings so far. Each attempt starts with an empty one."""

    predictor: MapPredictor
    cell_plan: CellPlan | None
    """The cells of the current sum, if the model was selected in this step."""

    def __init__(self, config: ModelConfig, basis: GridBasis) -> None:
        self._config, self._basis = config, basis
        self._grid = GridModel(basis, config.noise_std or 1.0, np.inf, is_sum_exact=config.is_sum_exact)
        self._gamma: Array | None = None
        self._next_selection_count = MIN_SELECTION_READINGS
        self._hyperparameters, self._last_estimation_count = (0.0, 0.0), 0
        self._is_selected = False
        self._pool = ReadingPool()
        self._pooled_readings: Observations | None = None

    def update_from_history(
        self, swarm: Swarm, history: History, is_last_step: bool, is_half_covered: bool
    ) -> Talk[Posterior]:
        """Update the map with this robot's readings in `history`, and return the posterior."""
        if self._config.payload.sends_cells:
            # Each new reading is a cell of its own at a public position, so the cell's sum is its value.
            self._pooled_readings = yield from self._pool.allgather_readings(swarm, history)
        local_readings = history.get_readings(swarm.me)
        reading_count = (history.step + 1) * len(swarm.members)
        return (
            yield from self.update_from_readings(
                swarm, local_readings, reading_count, is_last_step, is_half_covered
            )
        )

    def update_from_readings(
        self,
        swarm: Swarm,
        local_readings: Observations,
        reading_count: int,
        is_last_step: bool,
        is_half_covered: bool,
    ) -> Talk[Posterior]:
        """Update the sum, the model and the fit, and return the posterior.

        `reading_count` is the number of readings in the whole swarm.
        """
        is_selection_due = (
            reading_count >= MIN_SELECTION_READINGS
            if is_last_step
            else is_half_covered and reading_count >= self._next_selection_count
        )
        if is_selection_due and not self._config.is_grid:
            # An unconfigured basis is selected whenever the readings have doubled, and at the last step.
            self._next_selection_count, self._is_selected = 2 * reading_count, True
            step_config = (
                self._config
                if is_last_step
                else replace(self._config, max_selected_bases=MAX_PLANNING_BASES, outliers=())
            )
            predictor, _, self.cell_plan, _ = yield from select_model(
                swarm, local_readings, step_config, not is_last_step
            )
            self.predictor = predictor
            if is_last_step:
                return (yield from run_final_fit(swarm, predictor))
            _, gamma = yield from broadcast_fit_summary(
                swarm, lambda: FitSummary((), run_fmlm(predictor).gamma), predictor.statistics.size
            )
        else:
            gamma = yield from self._sum_and_search(
                swarm, local_readings, reading_count, is_last_step, is_half_covered
            )
            if is_last_step:
                return (yield from run_final_fit(swarm, self.predictor))
        self._gamma = gamma
        return (yield from solve_at_gamma(swarm, self.predictor, gamma))

    def _sum_and_search(
        self,
        swarm: Swarm,
        local_readings: Observations,
        reading_count: int,
        is_last_step: bool,
        is_half_covered: bool,
    ) -> Talk[Array]:
        """Update the sum in the current basis, and return γ, or zeros at the last step."""
        predictor = yield from self._sum_statistics(swarm, local_readings)
        self.cell_plan = None
        growth = reading_count - self._last_estimation_count
        if (
            self._gamma is not None
            and not is_last_step
            and growth < REESTIMATION_GROWTH * self._last_estimation_count
        ):
            self.predictor = self._apply_hyperparameters(predictor, *self._hyperparameters)
            return self._gamma
        self._last_estimation_count = reading_count

        def evaluate_fit() -> FitSummary:
            hyperparameters = self._hyperparameters
            if not self._is_selected:
                hyperparameters = self._estimate_noise_and_bound(predictor.statistics, is_half_covered)
            if is_last_step:
                return FitSummary(hyperparameters, np.zeros(predictor.statistics.size))
            # On the first grid, the last step's γ is nearly right.
            initial_gamma = None if self._is_selected else self._gamma
            return FitSummary(
                hyperparameters,
                run_fmlm(self._apply_hyperparameters(predictor, *hyperparameters), initial_gamma).gamma,
            )

        (noise_std, bound), gamma = yield from broadcast_fit_summary(
            swarm, evaluate_fit, predictor.statistics.size
        )
        self._hyperparameters = noise_std, bound
        self.predictor = self._apply_hyperparameters(predictor, noise_std, bound)
        return gamma

    def _sum_statistics(self, swarm: Swarm, local_readings: Observations) -> Talk[MapPredictor]:
        """Return the predictor for the swarm's current readings.

        A new reading may join an occupied cell, so the local statistics are recomputed from `local_readings`.
        """
        model, payload = self.predictor.model if self._is_selected else self._grid, self._config.payload
        if readings := self._pooled_readings:
            return (
                yield from swarm.run_shared_task(
                    lambda: model.build_predictor(model.compute_local_statistics(readings))
                )
            )
        metered_swarm = MeteredSwarm(swarm)
        summary = (yield from summarize_data(metered_swarm, local_readings)) if payload.rounding else None
        local_sums = model.compute_local_statistics(local_readings)
        global_sum, _ = yield from sum_entries(metered_swarm, payload, model, local_sums, summary)
        return (yield from swarm.run_shared_task(partial(model.build_predictor, global_sum)))

    def _apply_hyperparameters(self, predictor: MapPredictor, noise_std: float, bound: float) -> MapPredictor:
        """Return `predictor` with `noise_std` and `bound`.

        A selected model retains its values until the next selection.
        """
        if self._is_selected:
            return predictor
        model = structs.replace(self._grid, noise_std=noise_std, max_variance=bound)
        return GridPredictor(model, predictor.statistics, predictor.global_sum)

    def _estimate_noise_and_bound(self, stats: Statistics, is_half_covered: bool) -> tuple[float, float]:
        """Return `noise_std` and the bound on γ, each estimated from `stats` unless configured."""
        basis, max_variance = self._basis, self._config.max_variance
        configured_bound = None if max_variance == "auto" else float(np.max(max_variance))
        if self._config.noise_std and configured_bound is not None:
            return self._config.noise_std, configured_bound
        noise_std, bound = select_noise_and_bound(stats, self._config.noise_std, basis.constant)
        variance = compute_reading_variance(stats, basis.constant)
        # Huge weights can fit a cluster of readings, or detail below a configured noise, but not elsewhere.
        max_bound = (
            (MAX_SIGNAL_VARIANCE_RATIO if is_half_covered else MAX_EARLY_SIGNAL_RATIO)
            * variance
            / compute_squared_basis_sum(basis)
        )
        return noise_std, configured_bound or min(bound, max_bound)


class AllGatherMap:
    """An `IncrementalMap` for the `readings` payload: each robot fits all the readings by itself."""

    predictor: MapPredictor
    cell_plan: CellPlan | None

    def __init__(self, config: ModelConfig, basis: GridBasis) -> None:
        self._incremental_map = IncrementalMap(replace(config, payload=Compact()), basis)
        self._pool = ReadingPool()

    def update_from_history(
        self, swarm: Swarm, history: History, is_last_step: bool, is_half_covered: bool
    ) -> Talk[Posterior]:
        """All-gather the new values in `history`, update the map locally, and return the posterior."""
        all_readings = yield from self._pool.allgather_readings(swarm, history)
        incremental_map = copy(self._incremental_map)
        self._incremental_map, posterior = yield from swarm.run_shared_task(
            lambda: (
                incremental_map,
                run_single_agent(
                    lambda single_agent: incremental_map.update_from_readings(
                        single_agent, all_readings, len(all_readings.values), is_last_step, is_half_covered
                    )
                ),
            )
        )
        self.predictor, self.cell_plan = self._incremental_map.predictor, self._incremental_map.cell_plan
        return posterior
