"""Builds a `Result` from the agents' reports."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from msgspec import structs

from ...agents.missions.task import MissionKind
from ...agents.runtime.control_messages import PACKAGE_VERSION
from ...protocols.link.settings import RadioSettings
from ...scenarios.plan import RunPlan
from ...scenarios.plugin_specs import get_plugin_specs
from ...scenarios.tables.row_report import ColumnRoles, InputReport
from ...scenarios.topologies import format_agent_ids
from ..drivers.run_record import TIMEOUT_CAUSE, AgentRecord, RunRecord, decode_input_reports
from ..results.answers import Answer
from ..results.change_text import iter_map_time_warnings
from ..results.figures import (
    AgentSummary,
    Check,
    Estimate,
    Links,
    Load,
    LostAgent,
    Partition,
    Privacy,
    Step,
    Timings,
)
from ..results.result import Result
from .assessment import AgentAccuracy, Assessment
from .energy import EnergyByState, compute_energy_j
from .privacy import redact_result
from .registry import get_check
from .trace import add_trace
lazy from ...scenarios.worlds.live import LiveWorld
lazy from .live_timeline import add_timeline

_SUMMED_COUNTERS = (
    "messages",
    "values",
    "broadcast_bytes",
    "repair_bytes",
    "keepalive_bytes",
    "packets_lost",
)
_RADIO_COUNTERS = ("frames", "airtime_s", "collided_frames")


def assemble_result(plan: RunPlan, run_record: RunRecord, start_time: float) -> Result:
    """Check each partition of the swarm in `run_record`, and return the run's result."""
    agent_records, outcomes = run_record.agent_records, run_record.outcomes
    groups: defaultdict[tuple[int, ...], dict[int, object]] = defaultdict(dict)
    for agent, outcome in outcomes.items():
        groups[outcome.members][agent] = plan.world.task.decode_agent_result(outcome.result)
    # The partition with the most contributors comes first, and represents the run.
    ranked = sorted(groups.items(), key=lambda group: (-len(group[0]), group[0]))
    assessments = [
        _assess_partition(plan, contributors, agent_results, agent_records)
        for contributors, agent_results in ranked
    ]
    partitions = [
        Partition(list(agent_results), list(contributors), assessment.estimate, assessment.check)
        for (contributors, agent_results), assessment in zip(ranked, assessments, strict=True)
    ]
    main_assessment = assessments[0] if assessments else Assessment(Estimate(), Check(), Answer())
    accuracy = {
        agent: agent_accuracy
        for assessment in assessments
        for agent, agent_accuracy in assessment.agents.items()
    }
    lost_agents = _list_lost_agents(run_record, plan.scenario.radio)
    error = _describe_error(run_record, partitions)
    topology, row_report = plan.topology, plan.world.input_report or _merge_agent_row_reports(agent_records)
    link_bytes = [
        agent_record.final_counters.counters.links if agent_record.final_counters else {}
        for agent_record in agent_records
    ]
    energies_j = compute_energy_j(plan, run_record)
    needs_total = not get_plugin_specs(plan.scenario).get("estimator") or plan.scenario.estimator.needs_total
    result = Result(
        version=PACKAGE_VERSION,
        kind=plan.world.task.kind.value,
        title=plan.world.title,
        status="failed" if error else "degraded" if lost_agents else "ok",
        error=error,
        warnings=[*plan.warnings, *topology.warnings, *run_record.warnings, *main_assessment.warnings],
        driver=run_record.driver,
        data=plan.world.description,
        skipped_rows=row_report.lost_reading_count if row_report else None,
        input=row_report and row_report.with_rejected_rows(main_assessment.rejected_rows),
        settings=plan.scenario,
        chosen=main_assessment.selected_settings,
        privacy=Privacy(_was_masked(plan, agent_records, needs_total)),
        contributors=partitions[0].contributors if partitions else [],
        lost=lost_agents,
        faulty_agents=main_assessment.faulty_agents,
        outliers=main_assessment.outliers,
        parts=partitions if len(partitions) > 1 else None,
        estimate=main_assessment.estimate,
        check=main_assessment.check,
        load=_sum_load(agent_records, energies_j),
        channel=run_record.channel,
        agents=[
            _build_agent_summary(
                agent_id, agent_record, accuracy.get(agent_id, AgentAccuracy()), energies_j[agent_id]
            )
            for agent_id, agent_record in enumerate(agent_records)
        ],
        network=Links(
            topology.directed,
            [(a, b, link_bytes[a].get(b, 0)) for a, peers in enumerate(topology.tells) for b in peers],
            None if topology.positions is None else topology.positions.tolist(),
            None if topology.labels is None else list(topology.labels),
        ),
        needs_total=needs_total,
        steps=main_assessment.steps and _add_step_bytes(main_assessment.steps, agent_records),
        timeline=main_assessment.timeline,
        answers=[assessment.answer for assessment in assessments],
        seconds=_compute_timings(run_record, start_time),
    )
    for agent_id, reading_count in main_assessment.reading_counts.items():
        result.agents[agent_id].readings = reading_count
    if partitions:
        agent_traces = {agent: outcomes[agent].trace for agent in partitions[0].agents}
        add_trace(result, agent_traces, main_assessment.trace_scorer)
    if plan.world.task.hides_readings:
        redact_result(result, plan)
    result.warnings += iter_map_time_warnings(result)
    set_checksums(result, plan.checksums)
    return result


def set_checksums(result: Result, checksums: Mapping[str, str]) -> None:
    """Set `input.checksums` of `result`, if there are any. A run without tables reports no rows."""
    if checksums:
        input_report = result.input or InputReport(ColumnRoles(), 0, 0, [], [])
        result.input = structs.replace(input_report, checksums=dict(checksums))


def _was_masked(plan: RunPlan, agent_records: Sequence[AgentRecord], needs_total: bool) -> bool:
    """Return whether the run had masked sums, and no agent sent values through `Swarm.exchange`."""
    all_counters = [record.final_counters.counters for record in agent_records if record.final_counters]
    has_sums = needs_total or any(counters.values for counters in all_counters)
    return plan.is_masked and has_sums and not any(counters.exchange_count for counters in all_counters)


def _merge_agent_row_reports(agent_records: Sequence[AgentRecord]) -> InputReport | None:
    """Merge the reports of agents that read local files. Entries name the agent, as file names may repeat."""
    row_reports = decode_input_reports(agent_records)
    for agent, row_report in row_reports.items():
        for entry in row_report.set_aside:
            entry.file = f"agent {agent}'s {entry.file}"
    if not row_reports:
        return None
    merged_report = InputReport.merge_reports(list(row_reports.values()))
    untimed_agents = [
        agent for agent, report in row_reports.items() if report.rows_used and not report.time_format
    ]
    if untimed_agents and any(report.time_format for report in row_reports.values()):
        merged_report.columns = structs.replace(merged_report.columns, time=None)
        merged_report.notes.append(
            f"The files of agent(s) {format_agent_ids(untimed_agents)} have no times, so the map is static."
        )
    return merged_report


def _list_lost_agents(run_record: RunRecord, radio: RadioSettings) -> list[LostAgent]:
    """Return the agents without a final outcome. One that exits after the swarm finished is not lost."""
    # A result saved by one agent has no driver's records, only the failures in its outcome.
    excluded_agents = {agent for outcome in run_record.outcomes.values() for agent in outcome.failures}
    return [
        _describe_planned_crash(
            agent_record.loss or LostAgent(agent, False, TIMEOUT_CAUSE), agent_record, radio
        )
        for agent, agent_record in enumerate(run_record.agent_records)
        if agent not in run_record.outcomes and (agent_record.loss or agent in excluded_agents)
    ]


def _describe_planned_crash(loss: LostAgent, agent_record: AgentRecord, radio: RadioSettings) -> LostAgent:
    """Return `loss` with a cause that names the configured round, if it is a crash from `radio.crash`."""
    if not loss.planned or not agent_record.final_counters:
        return loss
    crash_round = min(crash.round for crash in radio.crash if crash.agent == loss.agent)
    if agent_record.final_counters.counters.rounds + 1 >= crash_round:
        return LostAgent(loss.agent, True, f"crashed at round {crash_round}, as the scenario asks")
    return LostAgent(
        loss.agent,
        True,
        f"crashed at its run's end, short of the round {crash_round} that the scenario gives",
    )


def _describe_error(run_record: RunRecord, partitions: Sequence[Partition]) -> str | None:
    """Return why the run failed, or None if it ended in exactly one partition."""
    if run_record.failure:
        return run_record.failure.reason
    if len(partitions) > 1:
        agent_lists = "; ".join(format_agent_ids(partition.agents) for partition in partitions)
        return f"The swarm split into {len(partitions)} parts: {agent_lists}."
    return None if partitions else "Every agent was lost."


def _assess_partition(
    plan: RunPlan,
    contributors: Sequence[int],
    agent_results: Mapping[int, Any],
    agent_records: Sequence[AgentRecord],
) -> Assessment[Answer]:
    """Check the `agent_results` of one partition, whose estimate has the data of `contributors`."""
    assessment = get_check(plan.world.task.kind)(plan.world, contributors, agent_results)
    if plan.world.task.kind is MissionKind.LIVE:
        add_timeline(assessment, cast("LiveWorld", plan.world), agent_results, agent_records)
    assessment.answer.agents = np.array(list(agent_results))
    rmses = [accuracy.rmse for accuracy in assessment.agents.values() if accuracy.rmse is not None]
    assessment.estimate.max_rmse = max(rmses, default=None)
    assessment.warn_if_sum_inexact(plan.scenario.consensus)
    if assessment.estimate.converged is False:
        assessment.warnings.append(f"The estimator did not converge ({assessment.estimate.stop_reason}).")
    return assessment


def _build_agent_summary(
    agent_id: int, agent_record: AgentRecord, accuracy: AgentAccuracy, energy_j: EnergyByState | None
) -> AgentSummary:
    """Return the entry of `Result.agents` for agent `agent_id`."""
    hello, final_counters = agent_record.hello, agent_record.final_counters
    return AgentSummary(
        agent_id,
        hello.pid if hello else None,
        hello.host if hello else None,
        agent_record.ready.reading_count + len(final_counters.counters.sensed if final_counters else ())
        if agent_record.ready
        else None,
        final_counters.peak_mb if final_counters else None,
        final_counters.pss_mb if final_counters else None,
        _sum_load([agent_record], [energy_j]) if final_counters else None,
        **vars(accuracy),
    )


def _add_step_bytes(steps: Sequence[Step], agent_records: Sequence[AgentRecord]) -> list[Step]:
    """Return exploration `steps` with their byte counts.

    A step lasts from one reading of a robot to its next, so the steps add up to the total load.
    """
    totals = np.zeros(len(steps), dtype=int)
    for counters in (
        agent_record.final_counters.counters for agent_record in agent_records if agent_record.final_counters
    ):
        bytes_at_readings = [
            counters.sensed.get(step, counters.broadcast_bytes) for step in range(1, len(steps))
        ]
        totals += [*bytes_at_readings, counters.broadcast_bytes]
    return [
        {**step, "broadcast_bytes": int(step_bytes), "total_bytes": int(total)}
        for step, step_bytes, total in zip(steps, np.diff(totals, prepend=0), totals, strict=True)
    ]


def _sum_load(agent_records: Sequence[AgentRecord], energies_j: Sequence[EnergyByState | None]) -> Load:
    """Sum the traffic counters of `agent_records`. A killed agent reports none, so the load is incomplete."""
    all_counters = [
        agent_record.final_counters.counters for agent_record in agent_records if agent_record.final_counters
    ]
    kernel_bytes = [
        agent_record.kernel_count.kernel_bytes if agent_record.kernel_count else None
        for agent_record in agent_records
    ]
    control_bytes = [
        agent_record.control_bytes for agent_record in agent_records if agent_record.control_bytes is not None
    ]
    energy_by_state_j: EnergyByState = {}
    for agent_energy_j in filter(None, energies_j):
        for state, energy_j in agent_energy_j.items():
            energy_by_state_j[state] = energy_by_state_j.get(state, 0) + energy_j
    has_bit_rate = bool(energy_by_state_j)
    return Load(
        rounds=max((counters.rounds for counters in all_counters), default=0),
        link_bytes=sum(sum(counters.links.values()) for counters in all_counters),
        kernel_bytes=None if None in kernel_bytes else sum(filter(None, kernel_bytes)),
        control_bytes=sum(control_bytes) if control_bytes else None,
        dropped_frames=dict(sum((Counter(counters.dropped) for counters in all_counters), Counter())),
        complete=len(all_counters) == len(agent_records),
        energy_j=sum(energy_by_state_j.values()) if has_bit_rate else None,
        energy_by_state_j=energy_by_state_j or None,
        **{
            name: sum(getattr(counters, name) for counters in all_counters)
            for name in _SUMMED_COUNTERS + _RADIO_COUNTERS * has_bit_rate
        },
    )


def _compute_timings(run_record: RunRecord, start_time: float) -> Timings:
    """Return the duration of each phase, taking the slowest agent. `start_time` is the command's."""
    outcomes = run_record.outcomes.values()
    solve_s = max((outcome.solve_s for outcome in outcomes), default=None)
    return Timings(
        startup=run_record.start_time - start_time,
        consensus=max((outcome.consensus_s for outcome in outcomes), default=None),
        solve=solve_s if run_record.driver == "processes" else None,
        total=time.monotonic() - start_time,
    )
