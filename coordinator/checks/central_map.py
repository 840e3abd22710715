"""Compares a swarm's sums and map with those of a central fit of the pooled readings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from ...agents.learning.maps.binning import Observations
from ...agents.learning.maps.cells import Cells
from ...agents.learning.maps.grid import GridModel
from ...agents.learning.maps.model import MapPredictor
from ...agents.missions.estimators import Fit, has_error_bars
from ...agents.missions.field import FieldAgentResult, MapField, Readings, build_problem
from ...agents.model_selection.cell_plan import replay_cell_plan
from ...agents.model_selection.grid_selection import build_grid_predictor
from ...agents.model_selection.payloads import RawReadings
from ...agents.model_selection.selection import AnyModel
from ...protocols.core.requests import Array
from ...scenarios.worlds.mapping import MappingWorld
from ..results.answers import FieldAnswer
from ..results.field_map import FieldMap
from .assessment import Assessment
from .linear import compare_with_central, fit_centrally
lazy from ...agents.missions.explore.mission import sends_readings

_MAP_GAP_POINT_COUNT = 2000
_MAP_GAP_WARNING_THRESHOLD = 0.3
"""A gap of this size adds 4% to the map's error."""


def compare_with_pooled_readings(
    assessment: Assessment[FieldAnswer],
    world: MappingWorld,
    agent_readings: Mapping[int, Readings],
    original_readings: Mapping[int, Readings],
    agent_results: Mapping[int, FieldAgentResult],
    swarm_map: FieldMap,
    live_cells: Cells | None,
) -> None:
    """Record the errors of `agent_results` against the central sum and fit, and the effect of quantization.

    `agent_readings` are `original_readings` as the agents received them. Nothing is recorded if an agent was
    lost before it reported which of its readings it had revised.
    """
    first_result, payload = next(iter(agent_results.values())), world.model_config.payload
    model, predictor, posterior = first_result.model, swarm_map.predictor, swarm_map.posterior
    partitions, replay_exact_cells = _get_summed_observations(world, agent_readings), None
    if first_result.cell_plan:
        observations = {
            agent: readings.observations.with_time_axis() if model.time_range else readings.observations
            for agent, readings in agent_readings.items()
        }
        reports = {
            agent: result.reading_report for agent, result in agent_results.items() if result.reading_report
        }
        if not (
            replay := replay_cell_plan(observations, reports, world.model_config, first_result.cell_plan)
        ):
            return
        cells, replay_exact_cells = replay
        # A sum of the entries of D and c lacks any trailing table of the cells.
        central_sum = model.compute_cell_statistics(cells)[: len(predictor.global_sum)]
    elif live_cells:
        # Without quantization, a marginal test for change or a time at a bin's edge can give other cells.
        if model.time_range and live_cells.points.shape[1] == len(predictor.width):
            return
        central_sum = model.compute_cell_statistics(live_cells)
        if model.time_range and central_sum[0].shape != predictor.global_sum[0].shape:
            return
    else:
        central_sum = model.compute_total_statistics(partitions)
    # These are deterministic, so a second search of the same sum would find the same weights.
    is_deterministic = world.scenario.estimator.method in ("fmlm", "r-ard")
    if not (is_deterministic and _are_sums_equal(central_sum, predictor.global_sum)):
        if (
            isinstance(model, GridModel) and not first_result.global_sum
        ):  # its noise and bound are one agent's
            predictor = build_grid_predictor(model, central_sum, world.model_config)
        else:
            predictor = model.build_predictor(central_sum)
        posterior = fit_centrally(
            build_problem(predictor, lambda: predictor.statistics, world.scenario.estimator)
        )
    compare_with_central(
        assessment,
        agent_results,
        central_sum,
        swarm_map.predictor.transfer_posterior(posterior, predictor).weights,
        lambda: (
            [central_sum]
            if replay_exact_cells or live_cells
            else map(model.compute_local_statistics, partitions)
        ),
    )

    assessment.is_quantized = bool(payload.rounding)
    if not has_error_bars(swarm_map.posterior):  # which are the unit of the map gap
        return
    exact_map = FieldMap(predictor, posterior)
    if payload.rounding and agent_readings is not original_readings:
        exact_map = _fit_unquantized_map(world, model, _get_summed_observations(world, original_readings)[0])
    elif payload.rounding and replay_exact_cells:
        exact_cells = replay_exact_cells()
        exact_model = model.extend_to_cells(exact_cells)
        exact_predictor = exact_model.build_predictor(
            exact_model.compute_cell_statistics(exact_cells)
            if model.pools_readings
            else model.compute_total_statistics(partitions)
        )
        posterior = exact_predictor.transfer_posterior(posterior, predictor)
        exact_map = FieldMap(
            exact_predictor, replace(posterior, weights=exact_predictor.solve_weights(posterior))
        )
    _compare_maps(assessment, replace(swarm_map, transform=None), exact_map, bool(payload.rounding))


def _are_sums_equal(left: Sequence[Array], right: Sequence[Array]) -> bool:
    return all(map(np.array_equal, left, right, strict=True))


def quantize_like_payload(
    world: MappingWorld, agent_readings: Mapping[int, Readings]
) -> Mapping[int, Readings]:
    """Return `agent_readings` as other agents decode them. Only the `readings` payload changes them."""
    if isinstance(payload := world.model_config.payload, RawReadings) and isinstance(world.task, MapField):
        return {
            agent: Readings(*payload.quantize_readings(local_readings.observations, len(agent_readings)))
            for agent, local_readings in agent_readings.items()
        }
    return agent_readings


def _get_summed_observations(
    world: MappingWorld, agent_readings: Mapping[int, Readings]
) -> list[Observations]:
    """Return the groups of readings whose statistics are summed: one per agent, or one if agents hold all."""
    observations = [local_readings.observations for local_readings in agent_readings.values()]
    payload = world.model_config.payload
    is_pooled = sends_readings(payload) if world.scenario.explore else isinstance(payload, RawReadings)
    return [Observations.concatenate(observations)] if is_pooled else observations


def _compare_maps(
    assessment: Assessment[FieldAnswer], swarm_map: FieldMap, exact_map: FieldMap, is_quantized: bool
) -> None:
    """Record the RMS gap between `swarm_map` and `exact_map`, in predictive standard deviations.

    It is measured at the basis centres, which cover the region of the readings.
    """
    centres = swarm_map.predictor.basis.centres
    points = centres[:: 1 + len(centres) // _MAP_GAP_POINT_COUNT]
    differences = (
        swarm_map.predict_mean(points) - exact_map.predict_mean(points)
    ) / swarm_map.predictor.noise_std
    if np.abs(differences).max() > 1e-6:  # a smaller gap is not worth the solve for the predictive variances
        differences *= swarm_map.predictor.noise_std / swarm_map.predict(points)[1]
    assessment.check.map_gap = gap = float(np.sqrt(np.mean(differences**2)))
    if is_quantized and gap > _MAP_GAP_WARNING_THRESHOLD:
        assessment.warnings.append(
            f"Quantization has moved the map by {gap:.2g} of its error bar. Lower consensus.rounding, or "
            "raise consensus.max_bytes."
        )


def _fit_unquantized_map(world: MappingWorld, model: AnyModel, readings: Observations) -> FieldMap:
    """Return the map of the unquantized `readings`, on the lattice of `model`."""
    config = world.model_config
    if not config.grid:
        config = replace(config, **model.get_layout_settings())
    result = MapField(config, world.scenario.estimator).fit_locally(readings)
    return FieldMap(result.model.build_predictor(result.global_sum), result.fit.posterior)


def convert_to_common_basis(
    agent_results: Mapping[int, FieldAgentResult], predictor: MapPredictor
) -> dict[int, FieldAgentResult]:
    """Return `agent_results` with every posterior in the basis of `predictor`.

    An agent with a slightly different sum may retain other bases at the boundary of the readings.
    """
    converted_results = dict(agent_results)
    for agent, agent_result in agent_results.items():
        if agent_result.global_sum and not _are_sums_equal(agent_result.global_sum, predictor.global_sum):
            posterior = predictor.transfer_posterior(
                agent_result.fit.posterior, agent_result.model.build_predictor(agent_result.global_sum)
            )
            converted_results[agent] = structs.replace(
                agent_result, fit=Fit(posterior, agent_result.fit.details)
            )
    return converted_results
