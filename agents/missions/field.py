"""Map a field from readings at known positions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec import structs

from ...protocols.collectives import Swarm
from ...protocols.core.errors import Refusal
from ...protocols.core.requests import Array, Talk
from ...protocols.endpoint.outcome import Mission
from ...protocols.plugins.spec import PluginSpec
from ...protocols.simulation.network import run_single_agent
from ..learning.maps.binning import Observations
from ..learning.maps.grid import GridModel
from ..learning.maps.log_transform import LogTransform
from ..learning.maps.model import MapPredictor
from ..learning.statistics import Statistics
from ..model_selection.budget import MeteredSwarm
from ..model_selection.cell_plan import CellPlan
from ..model_selection.config import ModelConfig
from ..model_selection.payloads import Compact, RawReadings, reject_indefinite_sums
from ..model_selection.private_selection import select_private_model
from ..model_selection.private_sums import PrivacyAccountant, PublicGrid
from ..model_selection.reading_report import ReadingReport
from ..model_selection.reading_review import ReviewSettings
from ..model_selection.selection import AnyModel, get_model, select_model
from ..model_selection.transform_selection import LogSettings, select_log_transform, transform_config
from .estimators import EstimatorSettings, Fit, LinearAgentResult, Problem, run_estimator, to_point_posterior
from .local_grid import build_local_predictor, build_placeholder_sum
from .task import LocalData, MissionKind, Task


class ReadingLocation(NamedTuple):
    """Where a reading came from."""

    file: str | None
    unit: str
    """What `number` counts from 1: a file's "line" or "row", or an agent's "reading"."""
    number: int


class Readings(LocalData, frozen=True):
    """One agent's readings of a field."""

    points: Array
    values: Array
    std: Array | None = None
    """Each reading's own noise, where that is known."""
    times: Array | None = None
    """In seconds, where they are known."""
    locate_reading: Callable[[int], ReadingLocation] | None = None
    """Returns the location of a row. Only an agent that has read its own file has it."""

    @property
    def observations(self) -> Observations:
        return Observations(self.points, self.values, self.std, self.times)

    @property
    def row_count(self) -> int:
        return len(self.values)


class FieldAgentResult(LinearAgentResult, kw_only=True):
    """What an agent reports of a map: its fit, its global sum and its model."""

    model: AnyModel
    cell_plan: CellPlan | None = None
    """The cells from which the model was selected, if any."""
    reading_report: ReadingReport | None = None
    omitted_locations: tuple[ReadingLocation, ...] = ()
    """Those of the report's `omitted_rows`, from an agent that has read its own file."""
    transform: LogTransform | None = None
    """If set, the other fields describe the transformed values."""

    def build_predictor(self) -> MapPredictor:
        """Return the predictor of `global_sum`, or without a sum one that can predict only the mean."""
        if self.global_sum:
            return self.model.build_predictor(self.global_sum)
        assert isinstance(self.model, GridModel)
        return self.model.build_predictor(build_placeholder_sum(self.model, self.fit.posterior.weights))


class MapField(Task[Readings, FieldAgentResult], frozen=True):
    """The task of mapping a field from fixed readings."""

    kind = MissionKind.FIELD

    config: ModelConfig
    estimator: EstimatorSettings
    log_settings: LogSettings | None = None

    def list_plugin_specs(self) -> list[PluginSpec]:
        return [self.estimator.plugin_spec]

    @property
    def hides_readings(self) -> bool:
        return self.config.privacy is not None

    @property
    def needs_lazy_modules(self) -> bool:
        return not self.config.is_grid

    def list_local_warnings(self, data: Readings) -> list[str]:
        if not self.config.privacy:
            return []
        return PublicGrid.from_config(self.config).describe_excluded_readings(data.observations)

    def start(self, data: Readings) -> Mission:
        return partial(self._run_attempt, data, PrivacyAccountant())

    def _run_attempt(
        self, data: Readings, accountant: PrivacyAccountant, swarm: Swarm
    ) -> Talk[FieldAgentResult]:
        """Transform `data` if that is configured, and map it with or without differential privacy."""
        task, transform, privacy, readings = self, None, self.config.privacy, data.observations
        if self.log_settings:
            if privacy:
                readings = readings._replace(values=readings.values.clip(*privacy.value_range))
            transform = yield from select_log_transform(
                swarm, readings.values, self.log_settings, self.config
            )
            task = MapField(transform_config(self.config, transform), self.estimator)
            readings = transform.transform_readings(readings)
        result = yield from (
            task._fit_private_map(readings, accountant, swarm)
            if privacy
            else task.run(Readings(*readings), swarm)
        )
        if data.locate_reading and (report := result.reading_report):
            # The coordinator has none of these readings, so it learns their locations and no values.
            result = structs.replace(
                result,
                reading_report=structs.replace(report, replacements=()),
                omitted_locations=tuple(map(data.locate_reading, report.omitted_rows)),
            )
        return structs.replace(result, transform=transform)

    def run(self, data: Readings, swarm: Swarm) -> Talk[FieldAgentResult]:
        assert not self.config.privacy
        if self.config.has_times is None:
            is_untimed = np.array([data.times is None and data.row_count > 0], np.int64)
            (untimed_count,) = yield from MeteredSwarm(swarm).sum_counts(is_untimed, len(swarm.members))
            task = structs.replace(self, config=replace(self.config, has_times=not untimed_count))
            times = np.empty(0) if data.times is None else data.times
            return (yield from task.run(structs.replace(data, times=None if untimed_count else times), swarm))
        if isinstance(payload := self.config.payload, RawReadings):
            all_readings = yield from payload.allgather_readings(swarm, data.observations)
            result = yield from swarm.run_shared_task(lambda: self.fit_locally(all_readings))
            if (report := result.reading_report) and report.omitted_rows:
                local_readings = payload.quantize_readings(data.observations, len(swarm.members))
                report = report.select_matches(all_readings, local_readings)
            return structs.replace(result, reading_report=report)
        with reject_indefinite_sums(payload.rounding):
            return (yield from self._fit_map(data.observations, swarm))

    def fit_locally(self, readings: Observations) -> FieldAgentResult:
        """Return the map of `readings` in a swarm of one agent, without quantization."""
        exact_task = structs.replace(self, config=replace(self.config, payload=Compact(), is_sum_exact=True))
        return run_single_agent(partial(exact_task._fit_map, readings))

    def _fit_map(self, readings: Observations, swarm: Swarm) -> Talk[FieldAgentResult]:
        """Select the model with `swarm`, run the estimator, and return this agent's result."""
        if self.config.is_grid and not self.estimator.needs_total:
            local_predictor = yield from build_local_predictor(swarm, readings, self.config)
            problem = build_problem(local_predictor, lambda: local_predictor.statistics, self.estimator)
            return FieldAgentResult(
                (yield from _estimate_map(swarm, problem)), [], model=local_predictor.model
            )
        review_settings = ReviewSettings(
            self.config.outliers != (), self.estimator.detect_faults is not False
        )
        predictor, compute_local_statistics, cell_plan, report = yield from select_model(
            swarm, readings, self.config, review_settings=review_settings
        )
        problem = build_problem(predictor, compute_local_statistics, self.estimator)
        model = get_model(predictor)
        if not model.pools_readings:
            problem = replace(problem, split=partial(_split_statistics, predictor, Readings(*readings)))
        fit = yield from _estimate_map(swarm, problem)
        return FieldAgentResult(
            fit, predictor.global_sum, model=model, cell_plan=cell_plan, reading_report=report
        )

    def _fit_private_map(
        self, readings: Observations, accountant: PrivacyAccountant, swarm: Swarm
    ) -> Talk[FieldAgentResult]:
        """Like `_fit_map`, from one noisy sum that `accountant` pays for."""
        predictor, report = yield from select_private_model(swarm, readings, self.config, accountant)
        fit = yield from run_estimator(swarm, build_problem(predictor, _reject_local_use, self.estimator))
        fit = Fit(fit.posterior, fit.details | report._asdict())
        return FieldAgentResult(fit, predictor.global_sum, model=get_model(predictor))


def _estimate_map(swarm: Swarm, problem: Problem) -> Talk[Fit]:
    """Run the estimator. A map's error bars come from the sum, so they do not apply if it needs none."""
    fit = yield from run_estimator(swarm, problem)
    if problem.settings.needs_total:
        return fit
    return Fit(to_point_posterior(fit.posterior.weights, fit.posterior.noise_std), fit.details)


def _reject_local_use() -> Statistics:
    """Raise `Refusal`, in place of returning an agent's local statistics."""
    raise Refusal("privacy.epsilon does not cover an estimator that uses an agent's local statistics.")


def _split_statistics(predictor: MapPredictor, data: Readings, block_count: int) -> list[Statistics]:
    """Return the statistics of `data` in `block_count` consecutive blocks of readings."""
    return [
        predictor.statistics.unpack(
            predictor.model.compute_local_statistics(data.observations.select_rows(rows))
        )
        for rows in np.array_split(np.arange(data.row_count), block_count)
    ]


def build_problem(
    predictor: MapPredictor, get_local_statistics: Callable[[], Statistics], settings: EstimatorSettings
) -> Problem:
    """Return the estimator's input for the statistics, noise and bounds of `predictor`."""
    return Problem(
        predictor.statistics,
        get_local_statistics,
        predictor.noise_std,
        predictor.max_variances,
        settings,
        predictor.initial_gamma,
    )
