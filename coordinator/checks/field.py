"""Checks a swarm's map against the pooled readings, and against the truth where there is one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ...agents.learning.maps.binning import EQUAL_WEIGHTING
from ...agents.learning.maps.cells import Cells
from ...agents.missions.estimators import has_error_bars
from ...agents.missions.field import FieldAgentResult, Readings
from ...protocols.core.requests import Array
from ...scenarios.worlds.field import GroundTruthWorld
from ...scenarios.worlds.mapping import MappingWorld
from ..results.answers import FieldAnswer
from ..results.field_map import FieldMap
from .assessment import Assessment, compute_relative_error, compute_rmse
from .central_map import compare_with_pooled_readings, convert_to_common_basis, quantize_like_payload
from .linear import assess_fit
from .map_trace import build_map_scorer
from .omitted_readings import report_omitted_readings
from .reading_sample import store_reading_sample
from .transform import transform_inputs

_TRUTH_RASTER_SIZE = 128
"""Nodes per side: enough for a figure, and few enough for a slow function."""
_Z95 = 1.959964


def check_map(
    world: MappingWorld, contributors: Sequence[int], agent_results: Mapping[int, FieldAgentResult]
) -> Assessment[FieldAnswer]:
    """Assess the maps in `agent_results`, which were fitted to the readings of `contributors`."""
    partitions = None if world.task.hides_readings else world.shares
    agent_readings = None if partitions is None else {agent: partitions[agent] for agent in contributors}
    return check_readings(world, agent_readings, agent_results)[0]


def check_readings(
    world: MappingWorld,
    agent_readings: Mapping[int, Readings] | None,
    agent_results: Mapping[int, FieldAgentResult],
    live_cells: Cells | None = None,
) -> tuple[Assessment[FieldAnswer], FieldMap]:
    """Return the assessment and the first agent's map.

    `agent_readings` is None if the coordinator has no readings. The central fit is then skipped.
    `live_cells` are the exact cells of those readings in a live swarm, which has no cell plan.
    """
    first_result = next(iter(agent_results.values()))
    world, agent_readings = transform_inputs(world, agent_readings, first_result.transform)
    model, predictor = first_result.model, first_result.build_predictor()
    agent_results, field_map = (
        convert_to_common_basis(agent_results, predictor),
        FieldMap(predictor, first_result.fit.posterior, transform=first_result.transform),
    )
    fit_assessment, payload, original_readings = (
        assess_fit(agent_results),
        world.model_config.payload,
        agent_readings,
    )
    agent_readings = original_readings and quantize_like_payload(world, original_readings)
    assessment = Assessment(
        fit_assessment.estimate,
        fit_assessment.check,
        field_map.to_answer(fit_assessment.answer, payload),
        selected_settings=field_map.to_selected_settings(world.model_config, first_result.cell_plan),
    )
    assessment.estimate.noise_std = predictor.get_reading_noise(first_result.fit.posterior)
    assessment.estimate.time_range = model.time_range
    max_noise_std = None if world.model_config.privacy else world.model_config.noise_std
    if model.fits_prior and model.noise_std > (max_noise_std or np.inf):
        assessment.warnings.append(
            f"The readings scatter about the map by {model.noise_std:.3g}, more than the noise of "
            f"{world.model_config.noise_std:.3g}: the field has detail that no basis holds. "
            "The map allows for that."
        )
    if not world.task.hides_readings:
        report_omitted_readings(assessment, world, field_map, agent_readings, agent_results)
    if original_readings and agent_readings:
        compare_with_pooled_readings(
            assessment, world, agent_readings, original_readings, agent_results, field_map, live_cells
        )
        store_reading_sample(assessment, agent_readings, field_map, world)
    if isinstance(world, GroundTruthWorld):
        # With unequal sensors, the error bars are those of a reading of weight 1.
        typical_std = None if model.weighting == EQUAL_WEIGHTING else model.weighting.typical
        points, truth, readings = world.sample_validation_set(typical_std)
        assessment.estimate.nmse = compute_relative_error(
            _score_maps(assessment, agent_results, field_map, points, truth, readings), truth
        )
        assessment.trace_scorer = build_map_scorer(world, field_map, points, truth)
        if agent_readings:
            mean_value = np.concatenate(
                [local_readings.values for local_readings in agent_readings.values()]
            ).mean()
            assessment.estimate.flat_nmse = compute_relative_error(np.full_like(truth, mean_value), truth)
        assessment.answer.extent = np.array(world.truth.region, dtype=float)
        if not world.truth.lasting:
            assessment.answer.truth = world.truth.sample_raster(_TRUTH_RASTER_SIZE)
    elif world.held_out:
        points, values, _, times = world.held_out
        test_times = world.map_time_s if times is None else times
        _score_maps(assessment, agent_results, field_map, points, values, values, test_times)
        assessment.estimate.held_out = len(values)
        assessment.trace_scorer = build_map_scorer(world, field_map, points, values, times)
    return assessment, field_map


def _score_maps(
    assessment: Assessment[FieldAnswer],
    agent_results: Mapping[int, FieldAgentResult],
    field_map: FieldMap,
    points: Array,
    truth: Array,
    readings: Array,
    times: ArrayLike | None = None,
) -> Array:
    """Record each agent's RMSE against `truth` at `points`, and the first agent's coverage of `readings`.

    Returns the first agent's mean, which represents the swarm.
    """
    mean, std = field_map.predict(points, times)
    assessment.estimate.rmse = compute_rmse(mean, truth)
    if has_error_bars(field_map.posterior):
        assessment.estimate.coverage = float(np.mean(np.abs(readings - mean) <= _Z95 * std))
    rmse_by_weights = {field_map.posterior.weights.tobytes(): assessment.estimate.rmse}
    for agent, agent_result in agent_results.items():
        if (weight_bytes := agent_result.fit.posterior.weights.tobytes()) not in rmse_by_weights:
            rmse_by_weights[weight_bytes] = compute_rmse(
                replace(field_map, posterior=agent_result.fit.posterior).predict_mean(points, times), truth
            )
        assessment.agents[agent].rmse = rmse_by_weights[weight_bytes]
    return mean
