"""Checks an exploration's final map against its pooled readings, and each step's map against the truth."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from msgspec import structs

from ...agents.learning.maps.model import Basis
from ...agents.missions.explore.history import StepFit
from ...agents.missions.explore.mission import ExploreAgentResult
from ...agents.missions.field import Readings
from ...protocols.core.requests import Array
from ...scenarios.config.serialization import to_jsonable
from ...scenarios.worlds.explore import ExploreWorld
from ..results.answers import ExploreAnswer, FieldAnswer
from ..results.field_map import encode_model
from ..results.figures import Step
from .assessment import Assessment, compute_relative_error, compute_rmse
from .field import check_readings

_STEP_BATCH_SIZE = 50
"""The number of steps whose maps are in memory at once."""


def check_exploration(
    world: ExploreWorld, contributors: Sequence[int], agent_results: Mapping[int, ExploreAgentResult]
) -> Assessment[FieldAnswer]:
    """Assess an exploration. Robots report no readings, so `world` regenerates them along the tracks."""
    first_result = next(iter(agent_results.values()))
    tracks, values = first_result.tracks, world.read_sensors_along_tracks(first_result.tracks)
    agent_readings = {
        agent_id: Readings(tracks[:, agent_id], values[:, agent_id]) for agent_id in contributors
    }
    assessment, field_map = check_readings(world, agent_readings, agent_results)

    points, truth, _ = world.sample_validation_set()
    steps = []
    # Until the last step, the bases cover the region, and follow from the model alone.
    fit_groups = [list(fits) for _, fits in groupby(first_result.fits[:-1], lambda fit: fit.model.basis_key)]
    fits_by_basis = [
        *((fits[0].model.build_region_basis(), fits) for fits in fit_groups),
        (field_map.predictor.basis, first_result.fits[-1:]),
    ]
    step_means = (mean for basis, fits in fits_by_basis for mean in _predict_step_means(basis, fits, points))
    gamma = np.zeros((len(first_result.fits), max(basis.size for basis, _ in fits_by_basis)))
    for step, (fit, mean) in enumerate(zip(first_result.fits, step_means, strict=True)):
        robot_count = int(np.isfinite(values[step]).sum())
        mean = mean if fit.model.floor is None else np.maximum(mean, fit.model.floor)
        gamma[step, fit.support] = fit.gamma
        steps.append(
            Step(
                step=step + 1,
                robots=robot_count,
                readings=robot_count * (step + 1),
                rmse=compute_rmse(mean, truth),
                nmse=compute_relative_error(mean, truth),
                uncertainty=first_result.uncertainties[step],
                nonzeros=len(fit.support),
                noise_std=fit.model.noise_std,
                basis=to_jsonable(fit.model.fixed_grid),
                broadcast_bytes=0,  # set later, from the traffic counters
                total_bytes=0,
            )
        )
    encoded_models = np.array([encode_model(fit.model) for fit in first_result.fits])
    answer = ExploreAnswer(
        **structs.asdict(assessment.answer),
        tracks=tracks,
        track_values=values,
        step_gamma=gamma,
        step_models=None if all(step["basis"] for step in steps) else encoded_models,
    )
    return replace(assessment, answer=answer, steps=steps)


def _predict_step_means(basis: Basis, fits: list[StepFit], points: Array) -> Iterator[Array]:
    """Yield the mean at `points` of each of `fits`. Φ is costly, so a batch of steps shares one."""
    for batch_offset in range(0, len(fits), _STEP_BATCH_SIZE):
        batch = fits[batch_offset : batch_offset + _STEP_BATCH_SIZE]
        weights = np.zeros((len(batch), basis.size))
        for row, fit in zip(weights, batch, strict=True):
            row[fit.support] = fit.weights
        active_indices = np.flatnonzero(weights.any(axis=0))
        chunks = np.array_split(points, 1 + len(points) // 1000)
        means = np.hstack(
            [weights[:, active_indices] @ basis.design(chunk, active_indices).T for chunk in chunks]
        )
        yield from (fit.offset + row for fit, row in zip(batch, means, strict=True))
