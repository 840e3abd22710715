"""Runs every protocol and payload, and on request the estimators that need no total, on the same data."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from textwrap import fill
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from ...agents.missions.estimators import ESTIMATORS
from ...scenarios.config.validation import validate_importable_by_workers
from ...scenarios.errors import BadInput
from ...scenarios.loader import ScenarioSource, load_scenario
from ...scenarios.object_store import ObjectStore
from ...scenarios.plan import RunPlan, build_plan, list_compatible_protocols
from ...scenarios.plugin_specs import distribute_plugin_options
from ...scenarios.worlds.mapping import MappingWorld, count_dense_values
from ..drivers.launcher import ensure_fork_server
from ..formatting import format_bytes, format_joules, format_seconds, format_table
from ..progress import Progress
from ..result_loader import decode_result
from ..results.figures import Estimate
from ..results.result import RESULT_FORMAT, Result
from ..results.store import save_result, write_json
from ..results.text import format_payload_name
from ..run import execute_plan
from .traffic_ratios import (
    describe_ratio_method,
    format_paper_suffix,
    is_paper_method,
    iter_traffic_ratios,
    match_paper_accuracy,
)

FLOAT_BYTES = 8
HEADINGS = ("protocol", "payload", "rounds", "messages", "values", "broadcast", "on links", "consensus")
RADIO_HEADINGS = ("airtime", "energy")
ERROR_HEADINGS = ("sum error", "central gap", "map gap", "accuracy", "status")


class FormulaCost(msgspec.Struct):
    """A cost that comes from a formula, and was not measured."""

    name: str
    formula: str
    values: int
    broadcast_bytes: int


class Comparison(msgspec.Struct):
    """The runs of `swarmsbl compare`, and the costs that formulas predict."""

    results: list[Result]
    formula_costs: list[FormulaCost]
    matched_paper_run: Result | None = None
    """The paper's method, at the loosest tolerance that is as accurate as the first run."""

    def list_runs(self) -> list[Result]:
        """Return the results, with any `matched_paper_run` inserted after the paper's method."""
        runs = []
        for result in self.results:
            runs.append(result)
            if (
                is_paper_method(result)
                and self.matched_paper_run
                and self.matched_paper_run.settings != result.settings
            ):
                runs.append(self.matched_paper_run)
        return runs

    def build_table(self) -> list[Sequence[str]]:
        """Return the headings, a row for each run, and a row for each formula."""
        has_bit_rate = any(result.load.energy_j is not None for result in self.results)
        rows: list[Sequence[str]] = [HEADINGS + RADIO_HEADINGS * has_bit_rate + ERROR_HEADINGS]
        for result in self.list_runs():
            consensus, load, seconds = result.settings.consensus, result.load, result.seconds.consensus
            count_cells = (f"{total:,}" for total in (load.rounds, load.messages, load.values))
            error_cells = (
                "-" if error is None else f"{error:.1e}"
                for error in (result.check.sum_error, result.check.central_gap, result.check.map_gap)
            )
            byte_cells = format_bytes(load.broadcast_bytes), format_bytes(load.link_bytes)
            duration = "-" if seconds is None else format_seconds(seconds)
            radio_cells = [
                format_seconds(load.airtime_s or 0),
                format_joules(load.energy_j or 0),
            ] * has_bit_rate
            rows.append(
                [
                    result.method_name,
                    format_payload_name(consensus) + format_paper_suffix(result)
                    if result.needs_total
                    else "(estimator)",
                    *count_cells,
                    *byte_cells,
                    duration,
                    *radio_cells,
                    *error_cells,
                    _format_accuracy(result.estimate),
                    result.status,
                ]
            )
        for cost in self.formula_costs:
            cells = {"protocol": cost.name, "values": f"{cost.values:,}", "status": "computed"}
            cells["broadcast"] = format_bytes(cost.broadcast_bytes)
            rows.append([cells.get(heading, "") for heading in rows[0]])
        return rows

    def format_summary(self) -> str:
        """Return the table, the formulas and the traffic ratios as text."""
        lines = format_table(self.build_table(), label_column_count=2)
        notes = [f"{cost.name} (computed, no headers): {cost.formula}" for cost in self.formula_costs]
        ratio_lines = [
            f"{ratio} {description}"
            for ratio, description in iter_traffic_ratios(self.results, self.matched_paper_run)
        ]
        return "\n".join(
            [
                *lines,
                "",
                *notes,
                *ratio_lines,
                fill(describe_ratio_method(self.results, self.matched_paper_run), 110),
            ]
        )


def _format_accuracy(estimate: Estimate) -> str:
    """Return the RMSE or the edge F1 of `estimate`, or "-" if it has neither."""
    if estimate.rmse is not None:
        return f"RMSE {estimate.rmse:.4g}"
    return "-" if estimate.f1 is None else f"F1 {estimate.f1:.3f}"


def plan_variants(source: ScenarioSource, overrides: Mapping[str, Any]) -> list[RunPlan]:
    """Return a plan for each suitable protocol and each payload, unless `overrides` fixes one.

    The estimators that need no total follow, if the scenario names one or a plug-in has registered one.
    """
    scenario = load_scenario(source, overrides)
    estimator = scenario.estimator
    # The options may be meant for any of the protocols or estimators.
    base_plan = build_plan(
        replace(
            scenario,
            consensus=replace(scenario.consensus, protocol=None, options={}),
            estimator=replace(estimator, method=None, options={}),
        )
    )
    methods = _list_estimators_without_total(base_plan)
    if not estimator.needs_total:
        methods = list(dict.fromkeys([*methods, str(estimator.method)]))
    elif "estimator.method" in overrides or set(methods).issubset(ESTIMATORS.list_builtin_names()):
        methods = []
    if not (estimator.method and estimator.needs_total):
        scenario = replace(scenario, estimator=replace(estimator, method=base_plan.scenario.estimator.method))
    consensus = base_plan.scenario.consensus
    protocols = (
        [scenario.consensus.protocol]
        if "consensus.protocol" in overrides
        else list_compatible_protocols(base_plan.topology)
    )
    varies_payload = isinstance(base_plan.world, MappingWorld) and "consensus.payload" not in overrides
    payloads = ("compact", "dense") if varies_payload else (consensus.payload,)
    pairs = list(product(protocols, payloads))
    if varies_payload:  # cells and readings are not averaged, so one protocol is enough
        pairs += [(protocols[0], "cells"), (protocols[0], "readings")]
    scenarios = [
        replace(scenario, consensus=replace(scenario.consensus, protocol=protocol, payload=payload))
        for protocol, payload in pairs
    ]
    default_consensus = replace(scenario.consensus, protocol=consensus.protocol)
    scenarios += [
        replace(scenario, consensus=default_consensus, estimator=replace(estimator, method=method))
        for method in methods
    ]
    return list(map(build_plan, distribute_plugin_options(scenarios)))


def _list_estimators_without_total(plan: RunPlan) -> list[str]:
    """Return the names of the estimators that need no total, built-ins first, if `plan` can run them."""
    scenario = plan.scenario
    is_pooled = scenario.privacy.epsilon or scenario.consensus.payload == "readings"
    if plan.world.estimator_methods or plan.topology.directed or is_pooled:
        return []
    names = dict.fromkeys([*ESTIMATORS.list_builtin_names(), *ESTIMATORS])
    return [name for name in names if not ESTIMATORS.needs_total(name)]


def run_comparison(
    plans: Sequence[RunPlan],
    directory: Path | None,
    progress: Progress,
    in_memory: bool,
    object_store: ObjectStore | None = None,
) -> Comparison:
    """Execute `plans`. With `directory`, save each run in a subdirectory, beside `comparison.json`."""
    if not in_memory:  # fail before any run is wasted
        validate_importable_by_workers(
            (spec for plan in plans for spec in plan.get_agent_plugin_specs()), "pass in_memory=True"
        )
    results = []
    with nullcontext() if in_memory else ensure_fork_server():
        for run_number, plan in enumerate(plans, 1):
            name = f"{plan.scenario.consensus.protocol}-{plan.scenario.consensus.payload}"
            if not plan.scenario.estimator.needs_total:
                name = f"estimator-{plan.scenario.estimator.method}"
            progress.log_message(f"Run {run_number} of {len(plans)}: {name}")
            results.append(
                execute_plan(plan, time.monotonic(), progress, in_memory=in_memory, object_store=object_store)
            )
            if directory:
                (directory / name).mkdir(exist_ok=True)
                save_result(results[-1], directory / name)
    formula_costs = list(_compute_formula_costs(plans[0], results))
    matched_paper_run = match_paper_accuracy(plans, results, progress, object_store)
    if directory:
        saved_fields = {"format": RESULT_FORMAT, "results": [result.to_dict() for result in results]}
        saved_fields |= {
            "computed": msgspec.to_builtins(formula_costs),
            "matched": matched_paper_run and matched_paper_run.to_dict(),
        }
        write_json(directory / "comparison.json", saved_fields)
    return Comparison(results, formula_costs, matched_paper_run)


def open_comparison(directory: Path) -> Comparison:
    """Load the comparison saved in `directory`. Its results have no arrays."""
    try:
        saved_fields = json.loads((directory / "comparison.json").read_bytes())
        results = [decode_result(fields, directory) for fields in saved_fields["results"]]
        matched_paper_run = (
            decode_result(saved_fields["matched"], directory) if saved_fields.get("matched") else None
        )
        return Comparison(
            results, msgspec.convert(saved_fields["computed"], list[FormulaCost]), matched_paper_run
        )
    except BadInput:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise BadInput(f"{directory} does not hold a complete comparison: {error}.") from None


def _compute_formula_costs(plan: RunPlan, results: Sequence[Result]) -> Iterator[FormulaCost]:
    """Yield the costs by the paper's formula and by flooding the raw data, where they apply."""
    if plan.scenario.explore:  # both formulas assume one global sum of fixed readings
        return
    agent_count, out_neighbours = plan.agent_count, plan.topology.tells
    sum_results = [result for result in results if result.settings.consensus.payload != "readings"]
    average_results = [result for result in sum_results if result.settings.consensus.protocol == "average"]
    # The rounds of the first sum are the paper's I_cons; a trace ends with its sum's last round.
    if (
        average_results
        and (basis_count := average_results[-1].estimate.bases)
        and (trace := average_results[-1].error_by_round)
    ):
        rounds = trace[-1][0]
        value_count = agent_count * rounds * count_dense_values(basis_count)
        formula = (
            f"K x I_cons x N(N+3)/2 values, with K = {agent_count}, I_cons = {rounds} and N = {basis_count}"
        )
        yield FormulaCost("paper's formula", formula, value_count, FLOAT_BYTES * value_count)

    # For a map, the readings are a run of their own.
    all_data = [] if isinstance(plan.world, MappingWorld) else plan.world.shares or []
    local_value_counts = [
        sum(getattr(item, "size", 0) for item in astuple(local_data)) for local_data in all_data
    ]
    value_count = 0
    for source_id, local_value_count in enumerate(local_value_counts):
        covered_ids = {source_id, *out_neighbours[source_id]}
        value_count += local_value_count * (
            bool(out_neighbours[source_id])
            + sum(not covered_ids.issuperset(peers) for peers in out_neighbours)
        )
    if value_count:
        formula = "each agent's raw data, broadcast once by every agent that can reach someone new"
        yield FormulaCost("flooding readings", formula, value_count, FLOAT_BYTES * value_count)
