"""One run of a sweep, wherever it happens: a line of JSON in, and a line of JSON out.

Run as a module, this is a local worker, which reads jobs from its standard input.
"""

import json
import os
import sys
import threading
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from itertools import chain
from queue import SimpleQueue
from typing import Any

from ....agents import plugins
from ....agents.runtime.control_messages import PACKAGE_VERSION
from ....protocols.core.errors import PluginFault
from ....scenarios.checksums import compute_file_checksum
from ....scenarios.config.serialization import to_jsonable
from ....scenarios.config.validation import activate_plugins
from ....scenarios.errors import BadInput
from ....scenarios.loader import load_scenario
from ...results.result import Result
from .design import Design, flatten_tables, iter_strings, list_plugin_specs
lazy from ...drivers.launcher import ensure_fork_server
lazy from ...run import run

RESULT_TABLES = ("estimate", "check", "load", "seconds")
RESULT_LISTS = ("contributors", "lost", "warnings", "steps")
_MAX_CELL_LENGTH = 30_000  # a spreadsheet's limit is 32,767

_job_lock = threading.Lock()
"""BLAS's thread count is process-wide, and Dask may run several tasks in one process."""


def encode_job(design: Design, run_index: int) -> str:
    """Return run `run_index` of `design` as one line of JSON."""
    setting, seed = design.get_run(run_index)
    strings = set(iter_strings(setting.scenario))
    files = {file: design.files[file] for file in strings & design.files.keys()}
    scenario = setting.scenario | {"seed": seed}
    job = {"version": PACKAGE_VERSION, "driver": design.driver, "files": files, "scenario": scenario}
    return json.dumps(job | {"plugins": design.plugins})


def run_encoded_job(encoded_job: str, plugin_argument: str = "[]") -> str:
    """Run `encoded_job`, and return its fields as JSON, or under "unfit" why this worker cannot run it.

    `plugin_argument` lists the plug-ins that the sweep's user passed. A job cannot name code to load.
    """
    try:
        with _job_lock, activate_plugins(plugins.deserialize_plugins(plugin_argument)):
            return _run_job(json.loads(encoded_job))
    except (BadInput, PluginFault) as error:
        return json.dumps({"unfit": f"A worker cannot load a plug-in. {error}"})


def _run_job(job: Mapping[str, Any]) -> str:
    """Verify the version, files and plug-ins of `job`, run it, and return its fields as JSON."""
    if job["version"] != PACKAGE_VERSION:
        return json.dumps(
            {"unfit": f"A worker has swarmsbl {PACKAGE_VERSION}, but the sweep {job['version']}."}
        )
    for file, expected_checksum in job["files"].items():
        if compute_file_checksum(file) != expected_checksum:
            return json.dumps({"unfit": f"A worker cannot read {file}, or finds it changed."})
    try:
        for name, digest in plugins.compute_checksums(
            list_plugin_specs([load_scenario(job["scenario"])])
        ).items():
            if job["plugins"].get(name, digest) != digest:
                return json.dumps({"unfit": f"A worker finds the {name} changed."})
        with warnings.catch_warnings(action="ignore"):
            overrides = {"consensus.trace_fits": 0}  # no column holds the trace
            return json.dumps(
                _flatten_result(run(job["scenario"], overrides, in_memory=job["driver"] == "memory"))
            )
    except Exception as error:
        return encode_failure(
            str(error) if isinstance(error, BadInput | PluginFault) else f"{type(error).__name__}: {error}"
        )


def encode_failure(cause: str) -> str:
    """Return the JSON fields of a run that failed with `cause`."""
    return json.dumps({"status": "failed", "error": cause})


def _flatten_result(result: Result) -> Mapping[str, Any]:
    """Return the fields of `result` under dotted names. A list becomes JSON text."""
    fields = to_jsonable(
        {name: result[name] for name in ("status", "error", *RESULT_TABLES, "chosen", *RESULT_LISTS)}
    )
    cells = {
        name: json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
        for name, value in flatten_tables(fields)
        if value is not None
    }
    return {name: cell for name, cell in cells.items() if len(str(cell)) <= _MAX_CELL_LENGTH}


def _serve_jobs() -> None:
    """Run the jobs from standard input, and write each response to standard output, until input closes."""
    jobs: SimpleQueue[str] = SimpleQueue()

    def read_jobs() -> None:
        for line in sys.stdin:
            jobs.put(line)
        os._exit(0)  # the sweep has ended, perhaps by kill -9: abort the current run

    threading.Thread(target=read_jobs, daemon=True).start()
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # send a plug-in's output to stderr
    first_job = jobs.get()
    # A fork server for each run would take longer to start than a small run takes.
    with ensure_fork_server() if json.loads(first_job)["driver"] == "processes" else nullcontext():
        for job in chain([first_job], iter(jobs.get, None)):
            try:
                print(run_encoded_job(job, sys.argv[1]), file=responses, flush=True)
            except BrokenPipeError:
                os._exit(0)


if __name__ == "__main__":
    _serve_jobs()
