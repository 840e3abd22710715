"""The report of one run: its estimate, its accuracy and its communication cost."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from ...scenarios.config.serialization import to_toml
from ...scenarios.topologies import format_agent_ids
from ..blas_threads import limit_blas_threads
from ..formatting import format_bytes
from ..results.answers import ExploreAnswer, FieldAnswer, LinearAnswer, LiveAnswer, NetworkAnswer
from ..results.result import Result
from ..results.text import describe_swarm, iter_summary_rows
from . import channel, swarm
from .page import (
    Block,
    Code,
    DefinitionList,
    FigureSpec,
    Highlights,
    Section,
    Text,
    render_figure,
    render_template,
    to_data_url,
    write_page,
)
from .trace import build_trace_figures
lazy from . import change, exceedance, explore, field, live, network, weights


def write_report(result: Result, figure_format: str = "png") -> Path:
    """Write the report of a saved `result` into its directory, and return the page's path."""
    if result.folder is None:
        raise ValueError("This result was not saved, so there is no directory for its report. Give `out`.")
    with limit_blas_threads():
        return write_page(
            result.folder, result.title, describe_swarm(result), _build_sections(result), figure_format
        )


def render_notebook_cell(result: Result) -> str:
    """Return HTML for a notebook: the summary of `result`, and its first two figures."""
    with limit_blas_threads():
        first_section = next(iter(_build_mission_sections(result)), Section("", []))
        specs = [block for block in first_section.blocks if isinstance(block, FigureSpec)][:2]
        images = [(to_data_url(render_figure(spec).png), spec.caption) for spec in specs]
    rows = [*iter_summary_rows(result), *(("Warning", warning) for warning in result.warnings)]
    return render_template("cell.html", title=result.title, rows=rows, images=images).html


def _build_mission_sections(result: Result) -> Iterable[Section]:
    """Return the sections for the class of `result.answer`. Subclasses precede their base classes."""
    match answer := result.answer:
        case ExploreAnswer():
            return explore.build_sections(answer, result)
        case LiveAnswer():
            return live.build_sections(answer, result)
        case FieldAnswer():
            return chain(
                field.build_sections(answer, result),
                exceedance.build_sections(answer, result),
                change.build_sections(answer, result),
            )
        case LinearAnswer():
            return weights.build_sections(answer)
        case NetworkAnswer():
            return network.build_sections(answer, result)
    return ()


def _build_sections(result: Result) -> Iterator[Section]:
    """Yield all sections of the report of `result`, in page order."""
    mission_sections, highlights = list(_build_mission_sections(result)), list(_build_highlights(result))
    # The highlights move to the top of the page.
    if (
        mission_sections
        and mission_sections[0].blocks
        and isinstance(first_block := mission_sections[0].blocks[0], Highlights)
    ):
        mission_sections[0], highlights = (
            replace(mission_sections[0], blocks=mission_sections[0].blocks[1:]),
            [*first_block.items, *highlights],
        )
    yield Section("", [*_build_alerts(result), Highlights(highlights)])
    yield from mission_sections
    yield Section("Error against bytes", list(build_trace_figures({result.method_name: result})))
    yield from swarm.build_swarm_sections(result)
    yield from channel.build_radio_sections(result)
    yield Section("Summary", [DefinitionList(list(iter_summary_rows(result)))])
    if result.chosen:
        explanation = (
            "Paste this into a scenario to use the same model again, with no traffic spent on choosing it."
        )
        if result.estimate.time_range:
            explanation = (
                "Paste this into a scenario to use the same widths. The time scales are selected again."
            )
        if result.settings.survey and (centre := result.settings.survey.centre):
            explanation += f" Lengths are metres about survey.centre = {list(centre)}, so set that too."
        yield Section("The model", [Text(explanation), Code(to_toml(result.chosen))])
    yield Section("Every agent", [swarm.build_agent_table(result)], is_collapsed=True)
    yield Section("Every setting", [Code(to_toml(result.scenario))], is_collapsed=True)


def _build_alerts(result: Result) -> list[Block]:
    """Return the alerts for the failure, lost agents, missing data and warnings of `result`."""
    alerts = [f"The run failed. {result.error}"] if result.error else []
    alerts += describe_lost_agents(result)
    if result.contributors and len(result.contributors) < len(result.agents):
        reading_counts = [result.agents[agent_id].readings or 0 for agent_id in result.contributors]
        subject = (
            f"the largest part's estimate, held by {_format_agents(result.parts[0].agents)},"
            if result.parts
            else "the estimate"
        )
        alerts.append(
            f"This page shows {subject} from the data of {len(reading_counts)} of {len(result.agents)} "
            "agents "
            f"({format_agent_ids(result.contributors)})"
            + f": {sum(reading_counts):,} readings" * any(reading_counts)
            + "."
        )
    return [Text(alert, is_alert=True) for alert in (*alerts, *result.warnings)]


def describe_lost_agents(result: Result) -> Iterator[str]:
    """Yield one sentence per cause of loss in `result`, which names the agents."""
    for cause in dict.fromkeys(loss.cause for loss in result.lost):
        agent_ids = [loss.agent for loss in result.lost if loss.cause == cause]
        subject = _format_agents(agent_ids)
        if labels := result.network.labels:
            subject += f" ({format_agent_ids(labels[agent_id] for agent_id in agent_ids)} in the edge list)"
        yield f"Lost: {subject}, {'each of ' * (len(agent_ids) > 1)}which {cause}."


def _format_agents(agent_ids: Sequence[int]) -> str:
    """Return "agent" or "agents", followed by the ids in `agent_ids`."""
    return f"agent{'s' * (len(agent_ids) > 1)} {format_agent_ids(agent_ids)}"


def _build_highlights(result: Result) -> Iterator[tuple[str, str]]:
    """Yield the key figures of `result`, each with its caption."""
    load = result.load
    yield from result.answer.iter_highlights(result.estimate) if result.answer else ()
    yield format_bytes(load.broadcast_bytes), f"broadcast, in {load.rounds:,} rounds"
    if result.settings.consensus.rounding and result.check.map_gap is not None:
        yield f"{result.check.map_gap:.2g}", "of an error bar, moved by quantization"
    elif result.check.central_gap is not None:
        yield f"{result.check.central_gap:.1e}" if result.check.central_gap else "0", "from the central fit"
