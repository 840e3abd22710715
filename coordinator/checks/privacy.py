"""Removes from a result what `privacy.epsilon` does not cover."""

import numpy as np

from ...agents.learning.maps.binning import Observations
from ...agents.missions.field import Readings
from ...scenarios.plan import RunPlan
from ..results.answers import FieldAnswer
from ..results.result import Result


def redact_result(result: Result, plan: RunPlan) -> None:
    """Remove the exact counts from `result`, in place, and add the warnings on its noise.

    Diagnostics of the readings that this process loaded move to `local_warnings`, which is never saved.
    """
    world = plan.world
    result.privacy.epsilon = plan.scenario.privacy.epsilon
    if world.input_report:
        result.local_warnings += [*map(str, world.input_report.set_aside), *world.input_report.notes]
    if world.shares:
        readings = Observations.concatenate([local_data.observations for local_data in world.shares])
        result.local_warnings += world.task.list_local_warnings(Readings(*readings))
    result.input = result.skipped_rows = None
    result.faulty_agents, result.outliers = [], []
    # Memory use and control bytes grow with an agent's reading count, so they would reveal it.
    result.load.control_bytes = None
    for agent_summary in result.agents:
        agent_summary.readings = agent_summary.peak_mb = agent_summary.pss_mb = None
        if agent_summary.load:
            agent_summary.load.control_bytes = None
    for answer in result.answers:
        if isinstance(answer, FieldAnswer) and answer.extent is None:
            answer.extent = np.array(plan.scenario.basis.region, dtype=float)

    details = result.estimate.details
    if details.get("noisy_sum_count", 1) != 1:
        result.warnings.append(
            "A failure made the swarm repeat its noisy sum. So the map is noisier: it has only "
            f"{details['sum_epsilon']:.3g} of privacy.epsilon = {result.privacy.epsilon:g}."
        )
    if details.get("has_significant_counts") is False:
        result.warnings.append(
            "Almost no cell has a count that stands out from the privacy noise, so the map shows little. "
            "Raise privacy.epsilon or basis.width, and check that basis.region contains the readings. If "
            "they all lie in one or two cells, reduce basis.width and basis.region instead."
        )
