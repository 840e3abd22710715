"""Executes a run for the CLI, with progress, output files, a summary and an exit status."""

import gc
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NoReturn

from ...scenarios.files import FileWriteError
from ...scenarios.loader import ScenarioSource, load_scenario
from ...scenarios.plan import RunPlan, build_plan
from ..drivers.sockets import RemoteAgents
from ..parallel import run_in_background
from ..progress import open_terminal_progress
from ..results.result import Result
from ..results.store import create_output_directory, format_json, save_result
from ..results.text import format_summary
from ..run import execute_plan
from .options import RunOptions
from .stderr import print_warnings
lazy from ..report.page import load_templates
lazy from ..report.run import write_report

OutputPlanner = Callable[[RunPlan], Callable[[Result], None]]
"""Validates a command's own input before the run, and returns the function that writes its extra files."""


def run_and_exit(
    name: str,
    source: ScenarioSource,
    options: RunOptions,
    output_directory: Path | None,
    report: bool | None,
    in_memory: bool = False,
    plan_outputs: OutputPlanner | None = None,
    remote: RemoteAgents | None = None,
) -> NoReturn:
    """Run `source` with `options`, save the result, print its summary or JSON, and exit with its status.

    `name` prefixes the default for `output_directory`. It also writes the files from `plan_outputs`, and the
    HTML report if `report` is true, or if that is None and `options.figure_format` is set.
    """
    report = bool(options.figure_format) if report is None else report
    start_time = time.monotonic()
    result = None
    try:
        with open_terminal_progress() as progress:
            plan = build_plan(load_scenario(source, options.build_overrides()), remote=remote is not None)
            output_writer = plan_outputs(plan) if plan_outputs else None
            with (
                create_output_directory(output_directory, Path(name).stem) as directory,
                _preload_report_modules() if report else nullcontext(),
            ):
                result = execute_plan(plan, start_time, progress, in_memory=in_memory, remote=remote)
                save_result(result, directory)
            write_outputs = partial(output_writer, result) if output_writer and result.contributors else None
            if report:
                progress.set_status("Drawing the report")
                _write_outputs_and_report(
                    write_outputs, partial(write_report, result, options.figure_format or "png")
                )
            elif write_outputs:
                write_outputs()
    except FileWriteError:
        if result is not None:  # print the summary, although a file could not be written
            result.folder = None
            print(format_summary(result), file=sys.stderr)
        raise
    print_warnings([*result.local_warnings, *result.warnings])
    if options.json and result.status != "ok":
        print(format_summary(result), file=sys.stderr)
    print(format_json(result.to_dict()) if options.json else format_summary(result) + "\n", end="")
    sys.exit(result.exit_status)


def _write_outputs_and_report(
    write_outputs: Callable[[], None] | None, render_report: Callable[[], object]
) -> None:
    """Run `write_outputs` and `render_report` in parallel.

    The outputs are written even if the report fails.
    """
    with run_in_background(write_outputs) if write_outputs else nullcontext(lambda: None) as wait_for_outputs:
        try:
            render_report()
        except Exception:
            wait_for_outputs()
            raise
        wait_for_outputs()


@contextmanager
def _preload_report_modules() -> Iterator[None]:
    """Import the report's modules in a thread during the block: matplotlib loads as slowly as a small run."""

    def load_modules() -> object:
        gc.disable()  # imports create many objects and no garbage
        try:
            load_templates()
            return write_report  # resolves the lazy import
        finally:
            gc.freeze()
            gc.enable()

    with ThreadPoolExecutor(1) as executor:
        executor.submit(load_modules)  # any error recurs when the report is drawn
        yield
