"""Executes one run, from a scenario to its result."""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from ..agents.learning.progress import forward_progress
from ..agents.model_selection.payloads import reject_indefinite_sums
from ..agents.plugins import Plugins
from ..agents.runtime.control_messages import Failure
from ..protocols.core.errors import PluginFault, Refusal
from ..protocols.plugins.validation import attribute_fit_errors_to
from ..scenarios.checksums import compute_input_checksums
from ..scenarios.errors import BadInput
from ..scenarios.loader import ScenarioSource, load_scenario
from ..scenarios.object_store import ObjectStore, open_object_store
from ..scenarios.plan import RunPlan, build_plan
from ..scenarios.resource_limits import get_memory_limit_bytes
from .blas_threads import limit_blas_threads
from .checks.assemble import assemble_result, set_checksums
from .drivers.launcher import ensure_fork_server
from .drivers.memory import run_in_memory
from .drivers.sockets import RemoteAgents, run_over_sockets
from .progress import Progress
from .results.result import Result
from .results.store import create_output_directory, save_result


def run(
    scenario: ScenarioSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | PathLike[str] | None = None,
    in_memory: bool = False,
    plugins: Plugins = None,
) -> Result:
    """Run a built-in, a TOML file or a mapping of tables, with one process per agent.

    `overrides` maps dotted keys to values. Files are written only if `out` names a directory. `in_memory`
    gives the same result without processes. `plugins` names files or modules to load. Bad input raises
    `BadInput`; a failed run has `status == "failed"`.
    """
    start_time = time.monotonic()
    with open_object_store(plugins) as object_store, nullcontext() if in_memory else ensure_fork_server():
        plan = build_plan(
            load_scenario(object_store.convert_source(scenario), object_store.convert_tables(overrides))
        )
        with nullcontext() if out is None else create_output_directory(Path(out), "run") as directory:
            result = execute_plan(plan, start_time, in_memory=in_memory, object_store=object_store)
            if directory:
                save_result(result, directory)
    for warning in result.local_warnings:
        logging.getLogger("swarmsbl").warning(warning)
    return result


def execute_plan(
    plan: RunPlan,
    start_time: float,
    progress: Progress | None = None,
    *,
    in_memory: bool = False,
    remote: RemoteAgents | None = None,
    object_store: ObjectStore | None = None,
) -> Result:
    """Run the agents of `plan`, check their estimates, and return the result.

    `start_time` is the monotonic time at which the command began. With `remote`, agents are started
    elsewhere.
    """
    progress = progress or Progress()
    forces_in_memory = plan.scenario.radio.has_shared_channel and not in_memory
    in_memory |= forces_in_memory
    if not remote and (memory_bytes := get_memory_limit_bytes()) < math.inf:
        # The central check needs as much memory as an agent.
        process_count = 1 if in_memory else plan.agent_count + 1
        plan.world.set_memory_budget(memory_bytes / process_count)
    with limit_blas_threads(), forward_progress(progress.set_status):
        progress.set_status("Running in memory" if in_memory else "Starting the agents")
        run_record = run_in_memory(plan) if in_memory else run_over_sockets(plan, progress, remote)
        if run_record.failure and run_record.failure.bad_input:
            raise BadInput(run_record.failure.reason)
        if forces_in_memory:
            run_record.warnings.append("A shared channel needs one clock, so the agents ran in memory.")
        progress.set_status("Checking against a central fit")
        try:
            with (
                attribute_fit_errors_to(plan.get_agent_plugin_specs()[0]),
                reject_indefinite_sums(plan.scenario.consensus.rounding),
            ):
                result = assemble_result(plan, run_record, start_time)
        except Refusal as error:
            raise BadInput(str(error)) from None
        except PluginFault as fault:
            failure = Failure(f"In the coordinator's check: {fault}")
            result = assemble_result(plan, replace(run_record, outcomes={}, failure=failure), start_time)
    _enforce_byte_budget(result, raise_if_exceeded=remote is None)
    if object_store:
        result.settings = object_store.replace_function_with_samples(result.settings)
        result.scratch = object_store.scratch_directory
        if object_store.has_functions:  # the file of its samples stands for the function
            set_checksums(result, compute_input_checksums(result.settings))
    return result


def _enforce_byte_budget(result: Result, raise_if_exceeded: bool) -> None:
    """Raise `BadInput` or add a warning if `result` exceeds `consensus.max_bytes`.

    Agents coarsen a quantized sum to fit. The cost of any other run is known only after it has run. Only the
    bytes beyond retransmissions and beacons can raise, and only with `raise_if_exceeded`.
    """
    max_bytes, load = result.settings.consensus.max_bytes, result.load
    if max_bytes is None or load.broadcast_bytes <= max_bytes:
        return
    if raise_if_exceeded and load.broadcast_bytes - load.repair_bytes - load.keepalive_bytes > max_bytes:
        raise BadInput(
            f"consensus.max_bytes = {max_bytes:g} is below the minimum for this run, "
            "which cannot be coarsened to fit. "
            f"The minimum budget in bytes is {load.broadcast_bytes}."
        )
    result.warnings.append(
        f"The swarm broadcast {load.broadcast_bytes:,} bytes, more than consensus.max_bytes. "
        f"Retransmissions and beacons took {load.repair_bytes + load.keepalive_bytes:,} of them."
    )
