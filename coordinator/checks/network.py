"""Checks a swarm's vector network against one fit of the pooled samples, and against a planted graph."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec import to_builtins

from ...agents.learning.moments import estimate_moments
from ...agents.learning.precision.collectives import run_locally
from ...agents.missions.network import STRONG_EDGE_THRESHOLD, NetworkAgentResult
from ...protocols.core.requests import Array
from ...scenarios.errors import BadInput
from ...scenarios.worlds.network import NetworkWorld
from ..results.answers import NetworkAnswer, NetworkDetails
from ..results.figures import Check, Estimate
from .assessment import Assessment, compute_disagreement

_EdgeSet = frozenset[tuple[float, float]]


def check_network(
    world: NetworkWorld, contributors: Sequence[int], agent_results: Mapping[int, NetworkAgentResult]
) -> Assessment[NetworkAnswer]:
    """Assess the graphs in `agent_results`, against a central fit and the planted graph where available."""
    results = list(agent_results.values())
    first_result = results[0]
    layout = first_result.layout
    graphs = {_to_edge_set(agent_result.edges.tolist()) for agent_result in results}
    stop_reason = next(
        (agent_result.stop_reason for agent_result in results if agent_result.stop_reason != "converged"),
        "converged",
    )
    estimate = Estimate(
        nonzeros=int(np.count_nonzero(first_result.precision)),
        edges=len(first_result.edges),
        converged=stop_reason == "converged",
        stop_reason=stop_reason,
    )
    check = Check(
        disagreement=compute_disagreement(
            np.array([agent_result.precision.ravel() for agent_result in results])
        ),
        same_support=len(graphs) == 1,
    )
    answer = NetworkAnswer(
        precision=first_result.precision,
        mean=first_result.mean,
        edges=first_result.edges,
        strengths=first_result.strengths,
        sizes=np.array(layout.sizes),
        nodes=np.array(layout.nodes),
        columns=np.array(layout.columns),
    )
    pair_count = len(layout.nodes) * (len(layout.nodes) - 1) // 2
    details = NetworkDetails(
        nodes=len(layout.nodes),
        set_aside=list(world.unused_columns),
        objective=first_result.objective,
        effective_samples=first_result.effective_samples,
        sweeps=first_result.sweeps,
        treatment=first_result.preprocessing,
        shrinkage=first_result.shrinkage,
        faintest_edge=first_result.detection_limit,
        blind_pairs=first_result.undetectable_pair_count,
        conclusive=len(first_result.edges) > 0 or first_result.undetectable_pair_count <= pair_count / 2,
    )
    assessment = Assessment(estimate, check, answer)
    assessment.rejected_rows = world.report_outlier_rows(
        {agent_id: agent_result.outlier_rows for agent_id, agent_result in agent_results.items()}
    )
    if first_result.undetectable_pair_count:
        hint = "If the columns drift, use their changes from row to row."
        assessment.warnings.append(
            f"The rows are worth about {first_result.effective_samples:,.0f} independent samples. For "
            f"{first_result.undetectable_pair_count:,} of {pair_count:,} pairs of nodes, "
            "that is too few to tell an edge of strength "
            f"{STRONG_EDGE_THRESHOLD} from chance, so a missing edge says little. "
            + (hint if first_result.preprocessing.memory > 2 else "More rows would help.")
        )
    if world.shares:
        exact_sum, precision, edges = _fit_pooled_samples(world, contributors)
        # The sum's parts hold a count and squares, so the summands cannot cancel.
        assessment.compare_sums(
            {agent_id: agent_result.global_sum for agent_id, agent_result in agent_results.items()},
            exact_sum,
            lambda: [exact_sum],
        )
        assessment.compare_fits(
            {agent_id: agent_result.precision for agent_id, agent_result in agent_results.items()}, precision
        )
        details.same_edges_as_central = graphs == {edges}
        if not details.same_edges_as_central:
            assessment.warnings.append("A central fit has other edges. Lower consensus.tolerance.")
    if world.truth:
        estimate.f1 = world.truth.edge_f1(first_result.edges.tolist())
        estimate.kl_loss = world.truth.kl_loss(first_result.precision)
        answer.true_edges = np.array(sorted(world.truth.edges), dtype=np.int64).reshape(-1, 2)
    try:
        if stations := world.load_stations(layout.nodes):
            answer.positions = stations.positions
            answer.labels = np.array(stations.names) if stations.names else None
    except BadInput as error:  # with local data files, the node names are known only now
        assessment.warnings.append(f"The graph is drawn without positions. {error}")
    estimate.details = to_builtins(details)
    return assessment


def _fit_pooled_samples(
    world: NetworkWorld, agent_ids: Sequence[int]
) -> tuple[Sequence[Array], Array, _EdgeSet]:
    """Return the first exact sum, the precision matrix and the edges for the samples of `agent_ids`."""
    assert world.shares
    samples = [world.shares[agent_id] for agent_id in agent_ids]
    moments = run_locally(
        lambda communicator, local_data: estimate_moments(
            communicator, local_data.rows, local_data.layout.sizes
        ),
        samples,
    )[0]
    fit = moments.fit(penalty=world.task.penalty)
    return moments.first_sum, fit.precision, _to_edge_set(fit.edges)


def _to_edge_set(edges: Iterable[Sequence[float]]) -> _EdgeSet:
    """Return the node pairs of `edges`, without their strengths."""
    return frozenset((edge[0], edge[1]) for edge in edges)
