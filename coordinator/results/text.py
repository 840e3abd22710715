"""Formats a result as a text summary."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import asdict

from ...agents.missions.estimators import Details
from ...agents.model_selection.payloads import build_payload
from ...protocols.channel.propagation import build_link_budget
from ...scenarios.config.schema import ConsensusSettings
from ...scenarios.errors import format_truncated_list
from ...scenarios.tables.column_names import escape_control_characters
from ...scenarios.tables.row_report import InputReport
from ...scenarios.topologies import format_agent_ids
from ..formatting import format_bytes, format_joules, format_seconds
from .change_text import describe_change
from .figures import AgentSummary, Check, Estimate, SelectedSettings
from .result import Result
lazy from ...agents.missions.explore.mission import sends_readings


def format_summary(result: Result) -> str:
    """Return the multi-line summary of `result` that the CLI prints."""
    saved = [("Saved", str(result.folder))] * bool(result.folder)
    lines = (f"{label:<10} {text}" for label, text in [*iter_summary_rows(result), *saved])
    return escape_control_characters("\n".join(lines), allowed_character="\n")


def format_payload_name(consensus: ConsensusSettings) -> str:
    """Return the payload's name in `consensus`, marked if it is quantized."""
    return "quantized " * bool(consensus.rounding) + str(consensus.payload)


def describe_network(result: Result) -> str:
    """Return the agent count, driver and source of the links of `result`."""
    settings, agent_count = result.settings, len(result.agents)
    driver = "one process each" if result.driver == "processes" else "in memory"
    topology_name = Path(settings.swarm.topology).name
    if not settings.radio.propagation:
        links_text = f"{topology_name} topology"
    elif settings.patrol or settings.replay or settings.explore:
        links_text = "links by path loss"
    else:
        links_text = f"{topology_name} layout, links by path loss"
    return f"{agent_count} agent{'s' * (agent_count > 1)} ({driver}), {links_text}"


def describe_swarm(result: Result) -> str:
    """Return one line with the network and protocol of `result`."""
    consensus = result.settings.consensus
    method = f"{consensus.protocol} protocol, {format_payload_name(consensus)} payload"
    if not result.needs_total:
        method = f"{result.settings.estimator.method} estimator"
    if uptime := result.settings.swarm.link_uptime:
        method += f", link uptime {uptime:g}"
    if live := result.settings.patrol or result.settings.replay:
        method = "live"
        if live.range is not None and not result.settings.radio.propagation:
            method += f", within a range of {live.range:g}"
    return f"{describe_network(result)}, {method}"


def iter_summary_rows(result: Result) -> Iterator[tuple[str, str]]:
    """Yield the label and text of each summary line. An empty label continues the previous line."""
    load, seconds = result.load, result.seconds
    yield "Status", result.status + (f": {result.error}" if result.error else "")
    for loss in result.lost:
        data_status = "is in the estimate" if loss.agent in result.contributors else "is not in the estimate"
        yield "Lost", f"agent {loss.agent} {loss.cause}; its data {data_status}"
    for faulty_agent in result.faulty_agents:
        yield "Faulty", f"agent {faulty_agent.agent} {faulty_agent.describe_fault()}"

    reading_count = sum(agent.readings or 0 for agent in result.agents)
    rejected_count = result.input.rows_read - result.input.rows_used if result.input else result.skipped_rows
    rejected_text = (
        f"; {rejected_count:,} row{'s' * (rejected_count > 1)} set aside" if rejected_count else ""
    )
    used_count = sum(result.agents[agent].readings or 0 for agent in result.contributors)
    owner_text = "the first part's" if result.parts else "the"
    used_text = f", {used_count:,} of them in {owner_text} estimate" if 0 < used_count < reading_count else ""
    has_counts = any(agent.readings is not None for agent in result.agents)
    yield "Data", result.data + f"; {reading_count:,} readings{used_text}" * has_counts + rejected_text
    yield from _iter_input_rows(result.input) if result.input and result.input.rows_read else ()
    if result.outliers:
        yield (
            "Outliers",
            f"the map leaves out {len(result.outliers):,} reading{'s' * (len(result.outliers) > 1)}",
        )
    yield "Swarm", describe_swarm(result)
    yield "Privacy", _describe_privacy(result)
    yield from _iter_noise_rows(result)
    if result.chosen:
        yield "Model", _describe_model(result.chosen, bool(result.estimate.time_range))
    yield from (("" if index else "Change", text) for index, text in enumerate(describe_change(result)))

    for part in result.parts or ():
        yield (
            "Part",
            f"agents {format_agent_ids(part.agents)}, with the data of {format_agent_ids(part.contributors)}",
        )
        yield from (("", text) for _, text in _iter_accuracy_rows(result, part.estimate, part.check))
    if result.contributors and not result.parts:
        yield from _iter_accuracy_rows(result, result.estimate, result.check)
        yield from _iter_agent_range_rows(result.agents)
    yield from _iter_live_rows(result.estimate.details) if result.timeline else ()

    yield (
        "Load",
        f"{format_bytes(load.broadcast_bytes)} broadcast: {load.values:,} values, "
        f"{load.messages:,} messages, {load.rounds:,} rounds",
    )
    kernel_text = "" if load.kernel_bytes is None else f"; the kernel counted {load.kernel_bytes:,}"
    yield "", f"{load.link_bytes:,} bytes on links{kernel_text}"
    if load.packets_lost or load.repair_bytes:
        yield (
            "",
            f"{load.packets_lost:,} packets lost; {format_bytes(load.repair_bytes)} spent on retransmission",
        )
    if not load.complete and result.contributors:
        yield "", "not counting what the lost agents sent"
    yield from _iter_radio_rows(result)
    stages = {"start-up": seconds.startup, "consensus": seconds.consensus, "solve": seconds.solve}
    if result.driver == "memory":
        stages = {"consensus by the radio's clock": seconds.consensus or None}
    stage_texts = [f"{name} {format_seconds(value)}" for name, value in stages.items() if value is not None]
    yield "Time", ", ".join([f"{format_seconds(seconds.total)} in all", *stage_texts])


def _describe_privacy(result: Result) -> str:
    """Return one line that says whether the sums of `result` were masked."""
    if sends_readings(build_payload(result.settings.consensus.payload), bool(result.settings.explore)):
        return "none: every agent has received every reading and its position"
    if not result.privacy.secure_aggregation and not result.needs_total:
        return "not masked: " + ("exchanges never are" if result.load.values else "the agents sent nothing")
    if not result.privacy.secure_aggregation:
        return "not masked" + ": a lone agent sends nothing" * (len(result.agents) == 1)
    member_counts = [len(part.contributors) for part in result.parts or ()] or [len(result.contributors)]
    if 2 in (len(result.agents), *member_counts) and not result.privacy.epsilon:
        return "masked sums, but a swarm of two hides nothing from the other agent"
    return "masked sums: the agents see the totals, but not each other's shares"


def _iter_noise_rows(result: Result) -> Iterator[tuple[str, str]]:
    """Yield the summary lines on differential privacy, if it was in force."""
    if not (result.privacy.epsilon and (value_range := result.settings.privacy.value_range)):
        return
    noise_std = result.estimate.details.get("cell_noise_std")
    noise_text = (
        f"; noise of {noise_std:.3g} in a typical cell, which the error bars include" if noise_std else ""
    )
    yield "", f"differential privacy with epsilon = {result.privacy.epsilon:g} per reading{noise_text}"
    yield ("", f"only readings in basis.region count, clipped to [{value_range[0]:g}, {value_range[1]:g}]")


def _iter_radio_rows(result: Result) -> Iterator[tuple[str, str]]:
    """Yield the summary lines on airtime and energy, if the radio has a bit rate."""
    load, radio = result.load, result.settings.radio
    if load.airtime_s is None or load.energy_j is None:
        return
    access = (
        f"{radio.access} on one channel" if radio.has_shared_channel else "a separate channel for each agent"
    )
    duty_cycle_text = f", duty cycle {100 * radio.duty_cycle:g}%" * (radio.duty_cycle < 1)
    duty_cycle_text += f" of any {radio.duty_cycle_window_s:,g} s" * radio.has_airtime_budget
    yield "Radio", f"{radio.preset or f'{radio.bits_per_second:,.0f} bit/s'}, {access}{duty_cycle_text}"
    if radio.propagation:
        budget = build_link_budget(radio)
        shadowing_text = f", with {radio.shadowing_db:g} dB of shadowing" if radio.shadowing_db else ""
        yield "", f"{budget.tx_power_dbm:g} dBm reaches {budget.range_m:,.0f} m{shadowing_text}"
    airtime_text = f"{load.frames:,} frames in {format_seconds(load.airtime_s)} of airtime"
    yield (
        "",
        airtime_text
        + (
            f"; {load.collided_frames:,} collided" if radio.has_shared_channel else ", which here can overlap"
        ),
    )
    max_energy_j = max(agent.load.energy_j or 0 for agent in result.agents if agent.load)
    yield (
        "",
        f"{format_joules(load.energy_j)} in all, and at most {format_joules(max_energy_j)} for one agent",
    )
    if energies_j := load.energy_by_state_j:
        yield (
            "",
            ", ".join(f"{state} {format_joules(joules)}" for state, joules in energies_j.items() if joules),
        )


def _iter_input_rows(row_report: InputReport) -> Iterator[tuple[str, str]]:
    """Yield the summary lines on the columns, rejected rows and notes in `row_report`."""
    columns = row_report.columns
    roles = asdict(columns) | {"value": format_truncated_list(columns.value_columns)}
    yield "Columns", "; ".join(f"{role}: {name}" for role, name in roles.items() if name)
    yield from (("" if index else "Rows", str(entry)) for index, entry in enumerate(row_report.set_aside))
    yield from (("Note", note) for note in row_report.notes)


def _describe_model(selected_settings: SelectedSettings, is_changing: bool) -> str:
    """Return one line that describes the basis and the bound in `selected_settings`."""
    basis, bound = selected_settings["basis"], selected_settings["estimator"]["max_variance"]
    widths = " x ".join(dict.fromkeys(f"{width:.4g}" for width in basis["width"]))
    if is_changing:
        return f"splines in space and time near the readings, on levels from width {widths}"
    bound_text = f"gamma at most {max(bound) if isinstance(bound, list) else float(bound):.3g}"
    if (levels := basis.get("levels")) is None:
        grid = " x ".join(map(str, basis["grid"]))
        return f"{grid} Gaussians of width {widths}{' and a constant' * basis['constant']}; {bound_text}"
    scales = f"on {levels} levels from" if levels > 1 else "of"
    return f"Gaussians near the readings, {scales} width {widths}; {bound_text}"


def _iter_live_rows(details: Details) -> Iterator[tuple[str, str]]:
    """Yield the summary line on a live swarm's staleness, from the estimate's `details`."""
    stale, gathering = (format_seconds(float(str(details[name]))) for name in ("mean_stale_s", "gathering_s"))
    halfway = (
        f"; their mean RMSE halfway was {details['halfway_rmse']:.4g}" if "halfway_rmse" in details else ""
    )
    yield "On the way", f"the robots' maps were {stale} stale on average{halfway}; gathering took {gathering}"


def _iter_agent_range_rows(agents: Sequence[AgentSummary]) -> Iterator[tuple[str, str]]:
    """Yield the range of the `agents`' errors, if they differ, as under an approximate protocol."""
    formatted_errors = {
        "RMSE": [f"{rmse:.4g}" for rmse in sorted(agent.rmse for agent in agents if agent.rmse is not None)],
        "sum error": [
            f"{error:.1e}"
            for error in sorted(agent.sum_error for agent in agents if agent.sum_error is not None)
        ],
    }
    ranges = [
        f"{name} {values[0]} to {values[-1]}"
        for name, values in formatted_errors.items()
        if values and values[0] != values[-1]
    ]
    if ranges:
        yield "Agents", "; ".join(ranges)


def _iter_accuracy_rows(result: Result, estimate: Estimate, check: Check) -> Iterator[tuple[str, str]]:
    """Yield the summary lines on one partition's `estimate` and `check`."""
    assert result.answer
    yield "Estimate", f"{result.settings.estimator.method}: {result.answer.describe_estimate(estimate)}"
    yield from (("", sentence) for sentence in result.answer.iter_method_descriptions(estimate))
    coverage = "" if estimate.coverage is None else f"; the 95% intervals cover {estimate.coverage:.0%}"
    if estimate.nmse is not None:
        scores = f"NMSE {estimate.nmse:.3g}, RMSE {estimate.rmse:.4g}"
        yield "Truth", scores + coverage
    if estimate.held_out:
        scores = f"RMSE {estimate.rmse:.4g} on {estimate.held_out:,} readings"
        yield "Held out", scores + coverage
    if estimate.top_k_recall is not None:
        recall_text = f"{estimate.top_k_recall:.0%} of the true nonzeros are the largest weights"
        yield "Support", f"{recall_text}; F1 {estimate.f1:.3f}"
    elif estimate.f1 is not None:
        yield "Truth", f"edge F1 {estimate.f1:.3f}, KL loss {estimate.kl_loss:.4g}"
    agreement = "all agents hold the same bits"
    if check.disagreement:
        support = "the same support" if check.same_support else "different supports"
        agreement = f"agents differ by {check.disagreement:.1e}, with {support}"
    errors = [] if check.sum_error is None else [f"sum error {check.sum_error:.1e}"]
    errors += [] if check.central_gap is None else [f"{check.central_gap:.1e} from the central fit"]
    if result.settings.consensus.rounding and check.map_gap is not None:
        # Quantization changes the sums and FMLM's support by design, so only the map gap matters.
        errors = [f"quantization moved the map by {check.map_gap:.2g} of its error bar"]
    unchecked = [] if errors else ["the coordinator has no data to check them against"]
    if not errors and not result.needs_total:
        unchecked = ["no central fit"]
    if result.privacy.epsilon:
        unchecked = ["no central fit, which epsilon would not cover"]
    yield "Check", "; ".join([*errors, agreement, *unchecked])
