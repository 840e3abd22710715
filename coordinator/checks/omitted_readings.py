"""Names the outliers and the faulty agents that a map leaves out or corrects."""

from collections.abc import Iterator, Mapping, Sequence

from ...agents.learning.maps.boxes import find_points_in_boxes
from ...agents.missions.field import FieldAgentResult, Readings
from ...agents.model_selection.reading_report import ReadingReport
from ...agents.model_selection.reading_review import ReviewOutcome
from ...scenarios.topologies import format_agent_ids
from ...scenarios.worlds.mapping import MappingWorld
from ..results.answers import FieldAnswer
from ..results.field_map import FieldMap
from ..results.figures import FaultyAgent, Outlier
from .assessment import Assessment

_MAX_LISTED_READINGS = 5


def report_omitted_readings(
    assessment: Assessment[FieldAnswer],
    world: MappingWorld,
    field_map: FieldMap,
    agent_readings: Mapping[int, Readings] | None,
    agent_results: Mapping[int, FieldAgentResult],
) -> None:
    """Record the outliers and the faults in `agent_results`, with a warning on each kind."""
    plan = next(iter(agent_results.values())).cell_plan
    review = plan.review if plan else ReviewOutcome()
    assessment.outliers = [
        outlier
        for agent in agent_readings or agent_results
        for outlier in _iter_outliers(
            world,
            field_map,
            agent,
            agent_readings[agent] if agent_readings else None,
            agent_results.get(agent),
        )
    ]
    assessment.faulty_agents = [
        FaultyAgent(agent, fault.kind.name.lower(), *[fault.offset, fault.scale] * fault.is_correctable)
        for agent, fault in review.faults
    ]
    assessment.warnings += _iter_outlier_warnings(assessment.outliers)
    assessment.warnings += _iter_peak_warnings(world, field_map, agent_readings)
    assessment.warnings += (
        f"Agent {faulty_agent.agent} {faulty_agent.describe_fault()}. "
        "To use its readings as they are, set estimator.detect_faults = false."
        for faulty_agent in assessment.faulty_agents
    )
    if review.has_disagreement:
        assessment.warnings.append(
            "Some agents' readings contradict the others' on the same ground, as an offset or a wrong unit "
            "would. No majority shows which are right, so the map uses all of them."
        )
    if plan and plan.has_long_time_bins:
        assessment.warnings.append(
            "consensus.max_bytes has limited the cells of this changing map, so it averages over long time "
            "bins, and no agent was tested for faults. Raise consensus.max_bytes."
        )
    has_outliers = (
        field_map.predictor.model.get_outlier_values() or review.replaced_count or review.withdrawn_count
    )
    unreported_agents = set(agent_readings or range(world.agent_count)) - agent_results.keys()
    if has_outliers and unreported_agents:
        assessment.warnings.append(
            "The map leaves out some readings, and this result lacks the report on them of agent(s) "
            f"{format_agent_ids(unreported_agents)}."
        )


def format_reading_list(descriptions: Sequence[str]) -> str:
    """Join the first `_MAX_LISTED_READINGS` of `descriptions`, with a suffix if any are omitted."""
    return "; ".join(descriptions[:_MAX_LISTED_READINGS]) + "; and more" * (
        len(descriptions) > _MAX_LISTED_READINGS
    )


def _iter_peak_warnings(
    world: MappingWorld, field_map: FieldMap, agent_readings: Mapping[int, Readings] | None
) -> Iterator[str]:
    """Yield a warning on the peaks that may be adjacent outliers, with their lines if those are known."""
    if not (peaks := field_map.predictor.model.get_doubtful_peaks()) or world.model_config.outliers == ():
        return
    descriptions = [
        Outlier(agent, *world.get_reading_location(agent, row)).format_location()
        for agent, readings in (agent_readings or {}).items()
        for row in find_points_in_boxes(readings.points, peaks).nonzero()[0].tolist()
    ] or [f"{value:g}" for value in field_map.to_original_units([peak[-1] for peak in peaks])]
    yield (
        f"The map keeps {len(descriptions):,} extreme reading(s) that support each other as a narrow peak: "
        f"{format_reading_list(descriptions)}. If they are glitches, drop their rows."
    )


def _iter_outliers(
    world: MappingWorld,
    field_map: FieldMap,
    agent: int,
    readings: Readings | None,
    agent_result: FieldAgentResult | None,
) -> Iterator[Outlier]:
    """Yield the omitted readings of `agent`. `readings` is None if it has read its own file."""
    report = agent_result.reading_report if agent_result else None
    if report is None:  # the model's boxes then show the readings of the excluded cells
        rows = field_map.predictor.model.get_outlier_rows(readings.observations).tolist() if readings else []
        report = ReadingReport(excluded_rows=tuple(rows))
    cell_mate_rows = set(report.cell_mate_rows)
    for index, row in enumerate(report.omitted_rows):
        if readings is None:
            assert agent_result
            location, value = agent_result.omitted_locations[index], None
        else:
            location = world.get_reading_location(agent, row)
            value = float(field_map.to_original_units(readings.values[row]))
        yield Outlier(agent, *location, value, is_cell_mate=row in cell_mate_rows)


def _iter_outlier_warnings(outliers: Sequence[Outlier]) -> Iterator[str]:
    """Yield the warnings that list `outliers`: first the contradicted ones, and then their cell mates."""
    if descriptions := [str(outlier) for outlier in outliers if not outlier.is_cell_mate]:
        yield (
            f"The map leaves out {len(descriptions):,} reading(s) that all those nearby contradict: "
            f"{format_reading_list(descriptions)}. The result's `outliers` lists all. "
            "To keep them, set estimator.wild = []."
        )
    if descriptions := [str(outlier) for outlier in outliers if outlier.is_cell_mate]:
        yield (
            f"The map also leaves out {len(descriptions):,} reading(s) that only share a cell with an "
            f"outlier: {format_reading_list(descriptions)}."
        )
