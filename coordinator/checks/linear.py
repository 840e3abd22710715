"""Checks a swarm's fit of a linear model against one fit of the pooled data."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from operator import add

import numpy as np
from msgspec import structs

from ...agents.learning.inexact import project_sum
from ...agents.learning.posterior import Posterior
from ...agents.learning.statistics import Statistics
from ...agents.missions.diffusion import describe_slow_columns
from ...agents.missions.estimators import (
    CENTRAL_ESTIMATORS,
    LinearAgentResult,
    Problem,
    has_error_bars,
    run_estimator,
    to_point_posterior,
)
from ...agents.missions.linear import FitLinear
from ...protocols.core.errors import GaveUp
from ...protocols.core.requests import Array
from ...protocols.simulation.network import run_single_agent
from ...scenarios.worlds.linear import LinearWorld
from ..results.answers import LinearAnswer
from ..results.figures import Check, Estimate
from .assessment import Assessment, TraceScorer, compute_disagreement, compute_rmse
from .recovery import score_recovery


def check_linear(
    world: LinearWorld, contributors: Sequence[int], agent_results: Mapping[int, LinearAgentResult]
) -> Assessment[LinearAnswer]:
    """Assess the linear fits in `agent_results`, against a central fit if `world` has the data."""
    assessment = assess_fit(agent_results)
    if world.shares:
        exact_sum, weights = _fit_pooled_data(world, contributors)
        compare_with_central(
            assessment,
            agent_results,
            exact_sum,
            weights,
            lambda: map(Statistics.pack, _iter_local_statistics(world, contributors)),
        )
        if world.task.estimator.method == "diffusion":
            squared_norms = sum((world.shares[agent_id].Phi ** 2).sum(axis=0) for agent_id in contributors)
            assessment.warnings += describe_slow_columns(
                np.asarray(squared_norms),
                world.task.estimator.options.get("rounds") or world.scenario.consensus.max_rounds,
            )
    if (true_weights := world.true_weights) is not None:
        agent_weights = {agent_id: result.fit.posterior.weights for agent_id, result in agent_results.items()}
        score_recovery(assessment, agent_weights, true_weights)
        assessment.trace_scorer = _build_trace_scorer(world.task, true_weights)
    return assessment


def _build_trace_scorer(task: FitLinear, true_weights: Array) -> TraceScorer:
    """Return the scorer of the iterates of `task` against `true_weights`."""
    score_weights = partial(compute_rmse, expected=true_weights)

    def score_sum(parts: list[Array]) -> float:
        template = Statistics.from_data(np.empty((0, len(true_weights))), [])
        statistics = project_sum(template, parts, task.estimator.fixed_noise_std)
        return score_weights(fit_centrally(task.build_problem(statistics, statistics)).weights)

    return TraceScorer(score_weights, score_sum if task.estimator.uses_only_total else None)


def _fit_pooled_data(world: LinearWorld, agent_ids: Sequence[int]) -> tuple[list[Array], Array]:
    """Return the exact sum of the statistics of `agent_ids`, and the central weights."""
    pooled_statistics = reduce(add, _iter_local_statistics(world, agent_ids))
    return pooled_statistics.pack(), fit_centrally(
        world.task.build_problem(pooled_statistics, pooled_statistics)
    ).weights


def _iter_local_statistics(world: LinearWorld, agent_ids: Sequence[int]) -> Iterable[Statistics]:
    """Return an iterator over the statistics of each of `agent_ids`."""
    local_data = world.shares
    assert local_data
    return (Statistics.from_data(local_data[agent_id].Phi, local_data[agent_id].y) for agent_id in agent_ids)


def assess_fit(agent_results: Mapping[int, LinearAgentResult]) -> Assessment[LinearAnswer]:
    """Return the part of the assessment that needs no data: the estimate and the agents' agreement."""
    fits = [agent_result.fit for agent_result in agent_results.values()]
    first_posterior, weights = fits[0].posterior, np.array([fit.posterior.weights for fit in fits])
    return Assessment(
        Estimate(
            nonzeros=int(np.count_nonzero(first_posterior.weights)),
            noise_std=None if np.isnan(first_posterior.noise_std) else first_posterior.noise_std,
            log_evidence=first_posterior.log_evidence if has_error_bars(first_posterior) else None,
            bases=len(first_posterior.weights),
            converged=all(fit.posterior.converged for fit in fits),
            stop_reason=first_posterior.stop_reason,
            details=fits[0].details,
        ),
        Check(
            disagreement=compute_disagreement(weights),
            same_support=all(np.array_equal(fit.posterior.support, first_posterior.support) for fit in fits),
        ),
        LinearAnswer(
            weights=weights,
            gamma=first_posterior.gamma,
            support=first_posterior.support,
            covariance=first_posterior.covariance,
        ),
    )


def fit_centrally(pooled_problem: Problem) -> Posterior:
    """Return the posterior of the configured estimator on `pooled_problem`, in a swarm of one agent.

    An estimator that needs no total may fail there, as when its step size suits only one agent's data. The
    weights are then NaN.
    """
    method = pooled_problem.settings.plugin_spec.name
    settings = structs.replace(pooled_problem.settings, method=CENTRAL_ESTIMATORS.get(method, method))
    mission = partial(run_estimator, problem=replace(pooled_problem, settings=settings))
    if settings.needs_total:
        return run_single_agent(mission).posterior
    with suppress(GaveUp), np.errstate(all="ignore"):
        return run_single_agent(mission).posterior
    return to_point_posterior(np.full(pooled_problem.size, np.nan), None)


def compare_with_central[AnswerType: LinearAnswer](
    assessment: Assessment[AnswerType],
    agent_results: Mapping[int, LinearAgentResult],
    exact_sum: Sequence[Array],
    central_weights: Array,
    get_local_sums: Callable[[], Iterable[Sequence[Array]]],
) -> None:
    """Record each agent's error against `exact_sum` and `central_weights` in `assessment`."""
    agent_sums = {agent_id: agent_result.global_sum for agent_id, agent_result in agent_results.items()}
    if all(agent_sums.values()):
        assessment.compare_sums(agent_sums, exact_sum, get_local_sums)
    if np.isnan(central_weights).any():
        return
    assessment.compare_fits(
        {agent_id: agent_result.fit.posterior.weights for agent_id, agent_result in agent_results.items()},
        central_weights,
    )
